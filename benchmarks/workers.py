"""A sweep's throughput with one worker and with one for each core, once the workers have started.

python benchmarks/workers.py
"""

import time

import torch

from uws_crop.lab.settings import Settings
from uws_crop.lab.workers import executor
from uws_crop.model.engine import choose_engine
from uws_crop.recipe import Recipe
from uws_crop.train import Trainer


def train(steps: int) -> None:
    torch.set_num_threads(1)
    trainer = Trainer(Recipe(), choose_engine(Settings(device="cpu")))
    for _ in range(steps):
        trainer.step()


def steps_per_second(workers: int, steps: int = 400) -> float:
    with executor(workers, device="cpu") as pool:
        list(pool.map(train, [1] * workers))
        start = time.perf_counter()
        list(pool.map(train, [steps] * workers))
        return workers * steps / (time.perf_counter() - start)


if __name__ == "__main__":
    rates = {workers: steps_per_second(workers) for workers in (1, torch.get_num_threads())}
    print("| workers | steps a second | ratio |\n|---|--:|--:|")
    for workers, rate in rates.items():
        print(f"| {workers} | {rate:.1f} | {rate / rates[1]:.2f}× |")
