"""`papermill nbs/run.ipynb` from start to exit, beside as many textbook steps on as many threads.

    python benchmarks/run.py [--out FOLDER]

The first run has an empty compiler cache and the second reuses it.
They are the `all` and `whole` arms, which cost the same.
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
    parser.add_argument("--out", type=Path, help="a new folder in which to keep the two runs")
    threads, kept = torch.get_num_threads(), parser.parse_args().out
    if kept and kept.exists():
        parser.error(f"{kept} exists, and a finished run would not be timed.")
    textbook = yardstick_ms(Recipe(), threads) * Recipe().steps / 1000
    print(
        f"| {threads} threads | whole command | yardstick's steps alone | ratio | peak memory |\n|---|--:|--:|--:|--:|"
    )
    with TemporaryDirectory() as scratch:
        for name, policy in (("cold", "all"), ("kernels cached", "whole")):
            cache = os.environ | {"NUMBA_CACHE_DIR": scratch}
            seconds, peak = notebook("run", env=cache, policy=policy, out=(kept or Path(scratch)) / policy)
            print(f"| {name} | {seconds:.0f} s | {textbook:.0f} s | {textbook / seconds:.1f}× | {peak / 1e9:.2f} GB |")


if __name__ == "__main__":
    main()
