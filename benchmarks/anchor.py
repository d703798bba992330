"""What the anchor adds to a training step of distilgpt2, on one thread.

    python benchmarks/anchor.py [--window W] [--rows R] [--repeats N]

Whole steps differ from one another by more than the anchor costs. So the anchor's own work is also timed alone, on the
same hidden states: watching them, the loss, and its gradient with respect to them.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from uws_crop.anchoring import Anchor, Windows, collate
from uws_crop.lab.machine.device import has_bfloat16
from uws_crop.tape import Tape

LABELS, SPAN = [0, 1, 2], 20


def cpu_seconds(function: Callable[[], None]) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


def measure(precision: str, window: int, rows: int, repeats: int) -> list[float]:
    """Median seconds of a plain step, of an anchored step, and of the anchor alone."""
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    optimiser = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    start, tokens = np.arange(0, 100 * window, SPAN), np.random.default_rng(0).integers(50_000, size=101 * window)
    tape = Tape(tokens, start, np.full(len(start), SPAN), np.arange(len(start)) % len(LABELS))
    batch = collate(list(Windows(tape, window, rows)))
    visits, mask = batch.pop("visits"), batch["attention_mask"]
    anchor = Anchor(model, model.transformer.h, LABELS)

    def step(anchored: bool) -> None:
        with torch.autocast("cpu", torch.bfloat16, precision == "bfloat16"):
            if anchored:
                with anchor.watch() as states:
                    loss = model(**batch).loss
                loss = loss + anchor.loss(states, visits, mask)
            else:
                loss = model(**batch).loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    with torch.no_grad(), anchor.watch() as states:
        model.transformer(batch["input_ids"])
    hidden = [state.requires_grad_() for (state,) in states.values()]
    stand_ins = nn.ModuleList(nn.Identity() for _ in hidden)
    twin = Anchor(stand_ins, stand_ins, LABELS)

    def alone() -> None:
        with twin.watch() as states:
            for layer, state in zip(stand_ins, hidden, strict=True):
                layer(state)
        twin.loss(states, visits, mask).backward()  # adds to the last round's gradient, as it would to the task's

    jobs = (lambda: step(False), lambda: step(True), alone)
    rounds = [[cpu_seconds(job) for job in jobs] for _ in range(repeats + 1)]
    return [statistics.median(each) for each in zip(*rounds[1:], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--window", type=int, default=128)
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print("| products | plain step | anchored step | the anchor alone | share of a plain step |\n|---|--:|--:|--:|--:|")
    for precision in ["bfloat16"] * has_bfloat16(torch.device("cpu")) + ["float32"]:
        plain, anchored, alone = (1000 * each for each in measure(precision, args.window, args.rows, args.repeats))
        print(f"| {precision} | {plain:,.0f} ms | {anchored:,.0f} ms | {alone:.1f} ms | {alone / plain:.1%} |")


if __name__ == "__main__":
    main()
