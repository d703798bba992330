"""`papermill nbs/run.ipynb` from start to exit, beside as many textbook steps on as many threads.

    python benchmarks/run.py [--out FOLDER]

The first run has an empty compiler cache and the second reuses it.
They are the `all` and `whole` arms, which cost the same.
"""

import argparse
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch
from step import yardstick_ms

from uws_crop.recipe import Recipe

NOTEBOOK = Path(__file__).parents[1] / "nbs/run.ipynb"


def timed_run(policy: str, out: Path, cache: str) -> tuple[float, float]:
    """Seconds, and the peak resident gigabytes of papermill and its kernel together."""
    command = [sys.executable, "-m", "papermill", NOTEBOOK, "-p", "policy", policy, "-p", "out", out]
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(command, env=os.environ | {"NUMBA_CACHE_DIR": cache}, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children()]))
        time.sleep(0.2)
    if process.returncode:
        sys.exit(f"The run failed. To see why: {' '.join(map(str, command))}")
    return time.perf_counter() - start, peak / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="a new folder in which to keep the two runs")
    threads, kept = torch.get_num_threads(), parser.parse_args().out
    if kept and kept.exists():
        parser.error(f"{kept} exists, and a finished run would not be timed.")
    textbook = yardstick_ms(threads) * Recipe().steps / 1000
    print(
        f"| {threads} threads | whole command | yardstick's steps alone | ratio | peak memory |\n|---|--:|--:|--:|--:|"
    )
    with TemporaryDirectory() as scratch:
        for name, policy in (("cold", "all"), ("kernels cached", "whole")):
            seconds, peak = timed_run(policy, (kept or Path(scratch)) / policy, scratch)
            print(f"| {name} | {seconds:.0f} s | {textbook:.0f} s | {textbook / seconds:.1f}× | {peak:.2f} GB |")


if __name__ == "__main__":
    main()
