"""A user's own file: lines `a ± b = c ⏎` on digits, a policy, and a study."""

import numpy as np

from uws_crop.run_folder import run  # noqa: F401
from uws_crop.tape import Tape
from uws_crop.testbed.grammars import Grammar
from uws_crop.testbed.recipe import Recipe


def sums(count=2000, seed=0):
    rng = np.random.default_rng(seed)
    a, b = rng.integers(10, size=(2, count))
    minus = 1 * (rng.random(count) < 0.25)
    lines = np.stack(np.broadcast_arrays(a, 10 + minus, b, 12, (a + b * (1 - 2 * minus)) % 10, 13), 1)
    spans = 6 * np.arange(count), np.full(count, 6), minus, np.ones((count, 2), int)
    return Tape(lines.ravel(), *spans, names=("plus", "minus"))


def long_spans():
    return Tape(sums().tokens, 60 * np.arange(200), np.full(200, 60), np.arange(200) % 2)


def probed():
    def probes(subject):
        return {"shape": np.array(subject.logits([[1, 10]]).shape), "undefined": np.float32("nan")}

    return Grammar(sums(), "minus", validation=sums(200, seed=1), separator=13, probes=probes)


def started(view):
    return view.first == 0


_base = Recipe(grammar="sums:sums", label="minus", width=8, depth=1, batch=4, window=16, steps=3, label_rate=1)
arms = {"control": _base.but(anchor=False), "all": _base}
seeds = range(2)
