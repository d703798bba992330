"""A study that costs nothing, for testing sweeps."""

import os
import time
from pathlib import Path

from uws_crop.lab.config import Config
from uws_crop.lab.records import environment, make_record


class Coin(Config):
    seed: int = 0
    steps: int = 1
    fate: str = "land"


seeds = range(2)
arms = {"fair": Coin(), "slow": Coin(fate="wait"), "raises": Coin(fate="raise"), "dies": Coin(fate="die")}


def run(coin):
    if coin.fate == "wait":  # say who is running it, then wait to be let go
        Path(f"{os.getpid()}.pid").touch()
        while not Path("go").exists():
            time.sleep(0.02)
    if coin.fate == "raise":
        raise RuntimeError("it rolled away")
    if coin.fate == "die":
        os._exit(1)
    return make_record("coin", coin, environment("its own"), {"pid": os.getpid()}, {})


def verdicts(records):
    return sorted(records)
