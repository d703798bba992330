"""`papermill nbs/run.ipynb` from start to exit, beside as many textbook steps on as many threads.

    python benchmarks/run.py [--out FOLDER]

The first run has an empty compiler cache and the second reuses it.
They are the `all` and `whole` arms, which cost the same. The last row is a trial of 50 steps.
"""

import argparse
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from measure import notebook
from step import yardstick_ms

from uws_crop.testbed.recipe import Recipe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="a new folder in which to keep the runs")
    threads, kept = torch.get_num_threads(), parser.parse_args().out
    if kept and kept.exists():
        parser.error(f"{kept} exists, and a finished run would not be timed.")
    step = yardstick_ms(Recipe(), threads) / 1000
    print(f"| {threads} threads | whole command | in yardstick steps | speed-up | peak memory |")
    print("|---|--:|--:|--:|--:|")
    runs = ("cold", "all", Recipe().steps), ("kernels cached", "whole", Recipe().steps), ("a trial", "half", 50)
    with TemporaryDirectory() as scratch:
        for name, policy, steps in runs:
            cache = os.environ | {"NUMBA_CACHE_DIR": scratch}
            seconds, peak = notebook("run", env=cache, policy=policy, steps=steps, out=(kept or Path(scratch)) / policy)
            ratios = f"{seconds / step:,.0f} | {steps * step / seconds:.1f}×"
            print(f"| {name}, {steps:,} steps | {seconds:.0f} s | {ratios} | {peak / 1e9:.2f} GB |")


if __name__ == "__main__":
    main()
