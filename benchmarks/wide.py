"""Every feature, through the library and through its notebook, on small and large inputs.

    python benchmarks/wide.py [PART ...]

Each row is a ratio to a peer that was timed in the same run, or the growth from a job to one of ten times its size.
A library call has one PyTorch thread and a process of its own, and its memory is how far that process's peak rose.
A notebook has every core and is timed from start to exit, with the memory of all its processes. Use an idle machine.
"""

import argparse
import os
import platform
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anchor
import audit
import basis
import numpy as np
import pandas as pd
import psutil
import scores
import step
import torch
from measure import ROOT, Cost, apart, cost_of, notebook, peak_bytes

from uws_crop.filtering.config import Filter
from uws_crop.filtering.example import with_example
from uws_crop.lab.machine.device import has_bfloat16
from uws_crop.lab.machine.settings import Settings
from uws_crop.lab.records import make_record, write_record
from uws_crop.lab.sweeps.study import Records, find_study, read_study, record_path
from uws_crop.policies import pull_kept
from uws_crop.subspace import ImportanceSampler, constrain, leave_one_out, select
from uws_crop.testbed.engine import choose_engine
from uws_crop.testbed.recipe import Recipe
from uws_crop.testbed.train import Trainer

Rows = Iterator[list[str]]
PRECISION = "bfloat16" if has_bfloat16(torch.device("cpu")) else "float32"


def shown(cost: Cost) -> str:
    time = f"{cost.seconds:,.1f} s" if cost.seconds >= 1 else f"{1000 * cost.seconds:.3g} ms"
    return time if cost.bytes is None else f"{time}, {cost.bytes / 1e6:,.0f} MB"


def versus(feature: str, interface: str, given: str, ours: Cost, peer: str, theirs: Cost) -> list[str]:
    ratio = f"{theirs.seconds / ours.seconds:.2f}× as fast"
    return [feature, interface, given, shown(ours), f"{peer}: {shown(theirs)}", ratio]


def growth(feature: str, interface: str, given: str, size: int, cost: Callable[[int], Cost]) -> list[str]:
    small, large = cost(size), cost(10 * size)
    ratio = f"{large.seconds / small.seconds:.1f}× the time"
    return [feature, interface, given.format(10 * size), shown(large), f"a tenth of it: {shown(small)}", ratio]


# Crop

SHAPES = [
    Recipe(window=16, width=32, depth=2),
    Recipe(window=128, width=96, depth=3),
    Recipe(window=512, width=48, depth=6),
    Recipe(window=32, width=256, depth=2),
]
RUNS = [SHAPES[0].but(steps=200), SHAPES[1].but(steps=1000)]


def shape(recipe: Recipe) -> str:
    return f"window {recipe.window}, width {recipe.width}, depth {recipe.depth}"


def step_cost(recipe: Recipe) -> Cost:
    return Cost(step.median_seconds(Trainer(recipe, choose_engine(Settings(device="cpu"))).step, 10))


def training(scratch: Path) -> Rows:
    for recipe in SHAPES:
        textbook = Cost(step.yardstick_ms(recipe, steps=5) / 1000)
        yield versus("training step", "library", shape(recipe), apart(step_cost, recipe), "yardstick", textbook)


def run(scratch: Path) -> Rows:
    for recipe in RUNS:
        apart(step_cost, recipe)  # so that the kernels are compiled, whichever parts were chosen
        textbook = Cost(step.yardstick_ms(recipe, torch.get_num_threads(), steps=5) * recipe.steps / 1000)
        ours = notebook("run", cwd=scratch, **recipe.model_dump(exclude_defaults=True))
        given = f"{recipe.steps:,} steps, {shape(recipe)}"
        yield versus("a run, with its probes", "`run.ipynb`", given, ours, "yardstick's steps alone", textbook)


def keeping(window: int) -> Callable[[], Any]:
    return partial(pull_kept, "half", window, length=window // 4)


def policies(scratch: Path) -> Rows:
    yield growth("`pull_kept`", "library", "window {:,}", 4096, partial(apart, cost_of, keeping))


def anchoring(scratch: Path) -> Rows:
    for window, rows in (32, 2), (384, 1):
        plain, _, alone = map(Cost, apart(anchor.measure, PRECISION, window, rows, 3))
        given, share = f"distilgpt2, {rows} × {window} tokens", f"adds {alone.seconds / plain.seconds:.1%}"
        yield ["`Anchor`", "library", given, shown(alone), f"the step without it: {shown(plain)}", share]


def auditing(scratch: Path) -> Rows:
    tokenizer = "openai-community/gpt2"
    for megabytes in 2, 20:
        audit.write_corpus(path := scratch / f"{megabytes}.jsonl", "spans", megabytes)
        alone = Cost(apart(audit.tokenizer_alone, path, tokenizer))
        reading, audits = apart(audit.library, path, tokenizer)
        command = notebook("audit", cwd=scratch, corpus=path, tokenizer=tokenizer, window=audit.WINDOWS[0])
        for interface, ours in ("library", Cost(reading + audits[0])), ("`audit.ipynb`", command):
            yield versus("audit", interface, f"{megabytes} MB of text", ours, "the tokenizer alone", alone)


# Subspace

MLP = basis.dense("", {"0": (768, 300), "2": (96, 768)})
FITS = [
    *(
        (f"{count} MLPs of 0.3M", basis.Case(MLP, count, "safetensors", kind, rank))
        for kind, rank in (("model", 4), ("feature", 24))
        for count in (6, 60)
    ),
    ("8 adapters of a block of width 384", basis.Case(basis.llama(1, 384, 1024), 8, "lora", "feature", 24)),
]


def leaving_out(count: int) -> Callable[[], Any]:
    torch.manual_seed(0)
    return partial(leave_one_out, [{name: torch.randn(size) for name, size in MLP.items()} for _ in range(count)], 3)


def fit_cost(fit: Callable[..., Any], case: basis.Case, paths: list[Path]) -> Cost:
    before = peak_bytes()
    return Cost(basis.measure(fit, case, paths)[0], peak_bytes() - before)


def fitting(scratch: Path) -> Rows:
    for name, case in FITS:
        (folder := scratch / f"{name} {case.kind}").mkdir()
        paths = apart(basis.write_sources, case, folder)
        ours, plain = (apart(fit_cost, fit, case, paths) for fit in (basis.ours, basis.plain))
        yield versus("`fit_basis`", "library", f"{name}; {case.kind}, rank {case.rank}", ours, "plain SVD", plain)
    yield growth("`leave_one_out`", "library", "{} MLPs of 0.3M", 6, partial(apart, cost_of, leaving_out))


def scoring(scratch: Path) -> Rows:
    for name in scores.UNTUNED:
        for kind, size in ("model", 12), ("feature", 120):
            ours, peers = scores.contest(name, kind, size)
            best = min(peers, key=lambda peer: peers[peer].seconds)
            costs = [Cost(each.seconds, each.megabytes * 2**20) for each in (ours, peers[best])]
            yield versus("`score`", "library", f"{name}; {kind}, batch {size}", costs[0], best, costs[1])


def selecting(rows: int, peer: bool) -> Callable[[], Any]:
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"agreement": rng.random(rows), "class": rng.integers(100, size=rows)})
    if not peer:
        return partial(select, table, keep=0.6, groups=table["class"])

    def by_pandas() -> np.ndarray:
        ranks = table.groupby("class")["agreement"].rank(method="first", ascending=False, pct=True)
        return table["agreement"][ranks <= 0.6].sort_values(ascending=False).index.to_numpy()

    return by_pandas


def drawing(rows: int, peer: bool) -> Callable[[], Any]:
    sampler = ImportanceSampler(torch.rand(rows))
    return partial(torch.multinomial, sampler.probabilities, 256, True) if peer else partial(sampler.draw, 256)


def stepping(rows: int, peer: bool) -> Callable[[], Any]:
    build, draw = scores.UNTUNED["MLP 300-2048-10"]
    model, batch = build(), (draw(rows), torch.randint(10, (rows,)))
    optimiser = torch.optim.Adam(model.parameters(), fused=True)
    if not peer:
        constrain(optimiser, model, scores.random_basis(model, "feature", ""))

    def one_step() -> None:
        optimiser.zero_grad()
        scores.classify(model, batch).mean().backward()
        optimiser.step()

    return one_step


def using(scratch: Path) -> Rows:
    for feature, prepare, given, size, peer in (
        ("`select`", selecting, "{:,} rows in 100 groups", 100_000, "pandas"),
        ("`ImportanceSampler`", drawing, "256 of {:,} rows", 100_000, "`torch.multinomial`"),
        ("`constrain`", stepping, "MLP 300-2048-10; feature, batch {}", 48, "a free step"),
    ):
        for rows in size, 10 * size:
            ours, theirs = (apart(cost_of, prepare, rows, is_peer) for is_peer in (False, True))
            yield versus(feature, "library", given.format(rows), ours, peer, theirs)


def repeated(example: Filter, scratch: Path, rows: int) -> Cost:
    """The filter on a bundled pool, repeated to make so many rows."""
    lines = (pool := Path(str(example.data))).read_text().splitlines(keepends=True)
    (data := pool.with_stem(f"{pool.stem}-{rows}")).write_text("".join(lines[row % len(lines)] for row in range(rows)))
    given = example.model_dump(exclude_defaults=True) | {"data": data}
    return notebook(
        "filter", cwd=scratch, **given | ({"sources": ",".join(example.sources)} if example.sources else {})
    )


def filtering(scratch: Path) -> Rows:
    for feature, given, kind in (
        ("finding wrong rows", Filter(), "questions"),
        ("filtering by a basis", Filter(by="agreement", keep=0.6), "sentences"),
    ):
        example = with_example(given, scratch / kind)
        yield growth(feature, "`filter.ipynb`", f"{{:,}} {kind}", 10_000, partial(repeated, example, scratch))


# Studies


def sweeping(scratch: Path) -> Rows:
    def cost(count: int, workers: int) -> Cost:
        options = {"study": "planted", "arms": "feature", "seeds": f"100-{99 + count}", "workers": workers}
        return notebook("study", out=scratch / f"{count}-{workers}", **options)

    cores, one = torch.get_num_threads(), {count: cost(count, 1) for count in (3, 30)}
    yield growth("a sweep", "`study.ipynb`", "{} runs, 1 worker", 3, one.__getitem__)
    if cores > 1:
        yield versus("a sweep", "`study.ipynb`", f"30 runs, {cores} workers", cost(30, cores), "1 worker", one[30])


def copies(folder: Path, stored: Records, seeds: int) -> Path:
    """A folder of the crop study with that many seeds, each a copy of the first."""
    folder.mkdir()
    for arm, by_seed in stored.items():
        first = by_seed[min(by_seed)]
        for seed in range(seeds):
            config = Recipe(**first["config"] | {"seed": seed})
            record = make_record("crop", config, first["environment"], first["result"], first["timing"])
            write_record(record, record_path(folder, arm, seed))
    return folder


def reading(folder: Path) -> Callable[[], Any]:
    return partial(read_study, find_study("crop"), folder)


def records(scratch: Path) -> Rows:
    stored = read_study(find_study("crop"), ROOT / "data/crop").records
    folders = {seeds * len(stored): copies(scratch / str(seeds), stored, seeds) for seeds in (5, 50)}
    size = min(folders)
    yield growth("`read_study`", "library", "{} records", size, lambda n: apart(cost_of, reading, folders[n]))
    drawn = partial(notebook, "results/crop", cwd=scratch)
    yield growth("a write-up", "`results/crop.ipynb`", "{} records", size, lambda n: drawn(records=folders[n]))


PARTS = {
    "step": training,
    "run": run,
    "policies": policies,
    "anchor": anchoring,
    "audit": auditing,
    "basis": fitting,
    "scores": scoring,
    "selection": using,
    "filter": filtering,
    "sweep": sweeping,
    "records": records,
}


def hardware() -> str:
    processor = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return (
        f"{processor}, {torch.get_num_threads()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB; "
        f"{platform.system()}, Python {platform.python_version()}, PyTorch {torch.__version__}; "
        f"training in {PRECISION}. The load average was {psutil.getloadavg()[0]:.1f} at the start."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    parts = parser.parse_args().parts or PARTS
    if unknown := [name for name in parts if name not in PARTS]:
        parser.error(f"There is no part {unknown[0]!r}. The parts are: {', '.join(PARTS)}.")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the peers run on the CPU
    os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}  # out of the table
    print(f"{hardware()}\n\n| feature | interface | input | cost | beside | ratio |\n|---|---|---|--:|--:|--:|")
    for name in parts:
        with TemporaryDirectory() as scratch:
            for row in PARTS[name](Path(scratch)):
                print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
