"""The whole training step (sampling, losses, optimiser) beside the textbook one, on one thread and on all.

    python benchmarks/step.py [--window W] [--device cuda] [--avx2]

Each timing has a process of its own: interleaved in one, the yardstick runs slower, which flatters the ratio.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from measure import apart

from uws_crop.lab.machine.device import has_bfloat16
from uws_crop.lab.machine.settings import Settings
from uws_crop.testbed.engine import choose_engine
from uws_crop.testbed.recipe import Recipe
from uws_crop.testbed.train import Trainer

# Each library's own switch. Together they bring a newer processor near to one that has AVX2 alone.
AVX2_ALONE = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "NUMBA_CPU_NAME": "znver3",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma",
}
ROUNDS = 3


def yardstick_ms(recipe: Recipe, threads: int = 1, device: str = "cpu", steps: int = 30) -> float:
    settings = recipe.model_dump(include={"window", "width", "depth"}) | {"threads": threads, "steps": steps}
    options = [f"--{name}={value}" for name, value in (settings | {"device": device}).items()]
    return float(subprocess.check_output([sys.executable, Path(__file__).with_name("yardstick.py"), *options]))


def median_seconds(function: Callable[[], torch.Tensor], repeats: int) -> float:
    seconds = []
    for _ in range(repeats + 5):
        start = time.perf_counter()
        function().flatten()[0].item()  # waits for a GPU
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[5:])


def measure(precision: str, window: int, device: str, threads: int) -> tuple[float, float]:
    """Milliseconds a step, and those that its weight products would take at the speed of one that stays in cache."""
    torch.set_num_threads(threads)
    recipe, engine = Recipe(window=window), choose_engine(Settings(precision=precision, device=device))
    trainer = Trainer(recipe, engine)
    step = median_seconds(trainer.step, 60)
    weights = sum(w.numel() for name, w in trainer.model.named_parameters() if w.ndim and name != "embedding")
    dtype = getattr(torch, precision)
    x, weight = torch.randn(recipe.rows, window, 256).to(device, dtype), torch.randn(256, 256).to(device, dtype)
    product = median_seconds(lambda: engine.ops.linear(x, weight), 30)
    return 1000 * step, 1000 * product * 3 * weights / weight.numel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--window", type=int, default=64)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--avx2", action="store_true", help="use no newer instructions")
    args = parser.parse_args()
    if args.avx2 and not AVX2_ALONE.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | AVX2_ALONE)

    print(f"{torch.cpu.get_capabilities().get('cpu_name')}, with {torch.backends.cpu.get_cpu_capability()}\n")
    print("| products | threads | step | yardstick | ratio | its products alone |\n|---|--:|--:|--:|--:|--:|")
    precisions = ["bfloat16"] * has_bfloat16(torch.device(args.device)) + ["float32"]
    for threads in sorted({1, torch.get_num_threads()}):
        textbook, timings = [], {precision: [] for precision in precisions}
        for _ in range(ROUNDS):  # in turn, so that a slow minute falls on all alike
            textbook.append(yardstick_ms(Recipe(window=args.window), threads, args.device, steps=15))
            for precision in precisions:
                timings[precision].append(apart(measure, precision, args.window, args.device, threads))
        for precision, rounds in timings.items():
            ours, products = map(statistics.median, zip(*rounds, strict=True))
            theirs = statistics.median(textbook)
            times = f"{ours:.1f} ms | {theirs:.1f} ms | {theirs / ours:.1f}× | {products:.1f} ms"
            print(f"| {precision} | {threads} | {times} |")


if __name__ == "__main__":
    main()
