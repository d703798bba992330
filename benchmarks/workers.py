"""A sweep's throughput with one worker and with one for each core, once the workers have started.

    python benchmarks/workers.py

The control is a bare Python loop, which shows how well the machine's cores scale whatever they run.
"""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import Executor
from functools import cache

import torch

from uws_crop.lab.machine.settings import Settings
from uws_crop.lab.sweeps.workers import executor
from uws_crop.testbed.engine import choose_engine
from uws_crop.testbed.recipe import Recipe
from uws_crop.testbed.train import Trainer


@cache
def trainer() -> Trainer:
    torch.set_num_threads(1)
    return Trainer(Recipe(), choose_engine(Settings(device="cpu")))


def train() -> None:
    for _ in range(60):
        trainer().step()


def loop() -> None:
    sum(number % 7 for number in range(20_000_000))


def jobs_per_second(pool: Executor, job: Callable[[], None], at_once: int) -> float:
    start = time.perf_counter()
    for future in [pool.submit(job) for _ in range(at_once)]:
        future.result()
    return at_once / (time.perf_counter() - start)


if __name__ == "__main__":
    cores = torch.get_num_threads()
    print(f"| job | {cores} workers against 1, median | range |\n|---|--:|--:|")
    with executor(cores, device="cpu") as pool:
        for name, job in {"training steps": train, "a bare loop": loop}.items():
            jobs_per_second(pool, job, cores)
            ratios = [jobs_per_second(pool, job, cores) / jobs_per_second(pool, job, 1) for _ in range(7)]
            print(f"| {name} | {statistics.median(ratios):.2f}× | {min(ratios):.2f}× to {max(ratios):.2f}× |")
