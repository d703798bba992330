"""The audit of a large corpus, beside the tokenizer alone on the same texts.

    python benchmarks/audit.py [--megabytes 100] [--tokenizer openai-community/gpt2] [--kinds spans documents]

The text is Debian's fortunes, shuffled. Each measurement has a process of its own.
"""

import argparse
import json
import random
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from measure import apart, notebook

from uws_crop.audit import audit
from uws_crop.corpus import read_corpus
from uws_crop.corpus.tokenizers import find_tokenizer
from uws_crop.lab.reading.pretrained import pretrained_tokenizer
from uws_crop.studies.shared.zoo.fortunes import read_fortunes

WINDOWS = 128, 512, 8192, 131072


def write_corpus(path: Path, kind: str, megabytes: float) -> None:
    """`documents`: one labelled fortune a row. `spans`: up to 40 a row, each of them a span with evidence."""
    texts = [(topic, text) for topic, each in read_fortunes().items() for text in each]
    rng, size = random.Random(0), 0
    with path.open("w") as file:
        while size < megabytes * 1e6:
            if kind == "documents":
                row = dict(zip(("label", "text"), rng.choice(texts), strict=True))
            else:
                row = {"text": "", "spans": []}
                for label, text in rng.choices(texts, k=rng.randint(1, 40)):
                    start, end = len(row["text"]), len(row["text"]) + len(text)
                    cue = rng.randrange(start, end)
                    row["spans"].append({"start": start, "end": end, "label": label, "evidence": [cue, cue + 1]})
                    row["text"] += f"{text} — "
            size += len(row["text"].encode())
            file.write(json.dumps(row) + "\n")


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def tokenizer_alone(path: Path, name: str) -> float:
    """As `datasets.map` calls it: 1,000 texts at a time. Loading it and reading the file are not timed."""
    with path.open() as file:
        own, texts = pretrained_tokenizer(name), [json.loads(line)["text"] for line in file]
    batches = [texts[at : at + 1000] for at in range(0, len(texts), 1000)]
    return sum(timed(lambda batch=batch: own(batch, verbose=False)) for batch in batches)


def library(path: Path, name: str) -> tuple[float, list[float]]:
    """Seconds to read, and seconds to audit at each window."""
    tokenizer, start = find_tokenizer(name), time.perf_counter()
    corpus = read_corpus(path, tokenizer)
    reading = time.perf_counter() - start
    audits = [timed(lambda window=window: audit(corpus, window)) for window in WINDOWS]
    return reading, audits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=100)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--kinds", nargs="+", default=["spans", "documents"], choices=["spans", "documents"])
    options = parser.parse_args()
    sizes = ", ".join(f"{window:,}" for window in WINDOWS)
    print(f"| labels on | tokenizer alone | library | `audit.ipynb` | its peak memory | counting at {sizes} |")
    print("|---|--:|--:|--:|--:|--:|")
    with TemporaryDirectory() as folder:
        for kind in options.kinds:
            write_corpus(path := Path(folder, f"{kind}.jsonl"), kind, options.megabytes)
            alone = apart(tokenizer_alone, path, options.tokenizer)
            reading, audits = apart(library, path, options.tokenizer)
            command = notebook("audit", corpus=path, tokenizer=options.tokenizer, out=path.with_suffix(""))
            own = [f"{each:.1f} s ({each / alone:.2f}×)" for each in (reading + audits[1], command.seconds)]
            counting = ", ".join(f"{each:.1f}" for each in audits)
            print(f"| {kind} | {alone:.1f} s | {' | '.join(own)} | {command.bytes / 1e9:.2f} GB | {counting} s |")


if __name__ == "__main__":
    main()
