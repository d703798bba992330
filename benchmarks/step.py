"""The whole training step (sampling, losses, optimiser) beside the textbook one, on one thread each.

    python benchmarks/step.py [--window W] [--device cuda]

Each timing has a process of its own: interleaved in one, the yardstick runs slower, which flatters the ratio.
"""

import argparse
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


def measure(precision: str, window: int, device: str) -> tuple[float, float, float]:
    """Milliseconds a step, the GFLOP/s of its weight products, and the GFLOP/s of one large product."""
    recipe, engine = Recipe(window=window), choose_engine(Settings(precision=precision, device=device))
    trainer = Trainer(recipe, engine)
    step = median_seconds(trainer.step, 60)
    weights = sum(w.numel() for name, w in trainer.model.named_parameters() if w.ndim and name != "embedding")
    dtype = getattr(torch, precision)
    x, weight = torch.randn(64, 64, 1024).to(device, dtype), torch.randn(1024, 1024).to(device, dtype)
    peak = 2 * x.numel() * len(weight) / median_seconds(lambda: engine.ops.linear(x, weight), 5)
    return 1000 * step, 6 * weights * recipe.rows * window / step / 1e9, peak / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--window", type=int, default=64)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    print("| products | step | yardstick | ratio | product peak | share of it |\n|---|--:|--:|--:|--:|--:|")
    for precision in ["bfloat16"] * has_bfloat16(torch.device(args.device)) + ["float32"]:
        textbook = yardstick_ms(Recipe(window=args.window), device=args.device)
        ours, achieved, peak = apart(measure, precision, args.window, args.device)
        times = f"{ours:.1f} ms | {textbook:.1f} ms | {textbook / ours:.1f}×"
        print(f"| {precision} | {times} | {peak:.0f} GFLOP/s | {achieved / peak:.0%} |")


if __name__ == "__main__":
    main()
