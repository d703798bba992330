"""The sidebars. The lists below give an order; a page that they leave out still appears, after those that they name."""

from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]

RESULTS = {
    "Crop": ["crop", "first-operand", "red", "in-context", "text", "long-spans", "orphans"],
    "Subspace": ["cleaning", "digits", "models", "planted", "proposals", "tasks"],
}
MANUAL = {
    "Start": ["docs/notebooks.md", "nbs/anchor*.ipynb"],
    "Crop": ["docs/crop.md", "docs/corpus.md", "docs/chats.md", "docs/training.md", "docs/studies.md"],
    "Cleaning and filtering": [
        *("docs/cleaning.md", "docs/filter.md", "docs/subspace.md"),
        *("docs/sources.md", "docs/scores.md", "docs/proposals.md"),
    ],
    "Files": ["docs/files.md", "docs/formats.md", "docs/basis-format.md", "data/README.md"],
    "The project": ["docs/clusters.md", "docs/speed.md", "docs/*.md", "CHANGELOG.md"],
}
READING_PATH = [
    "tape",
    "sampler",
    "policies",
    "anchor",
    "testbed/ngpt",
    "testbed/train",
    "probes/alignment",
    "subspace/basis",
    "subspace/scores",
    "subspace/gradients/per_example",
    "subspace/stability",
    "filtering/cleaning/index",
]
LIBRARY = {
    "Your model": ["anchoring/*"],
    "Your corpus": ["corpus/*"],
    "The audit": ["audit/*"],
    "Probes": ["probes/*"],
    "Subspace": ["subspace/*"],
    "Sources of a basis": ["subspace/sources/*"],
    "Per-example gradients": ["subspace/gradients/*"],
    "Proposals": ["subspace/proposals/*"],
    "Cleaning": ["filtering/cleaning/*"],
    "The filter job": ["filtering/*"],
    "The test bed": ["*", "testbed/*", "testbed/grammars/*"],
    "Studies": ["studies/*", "studies/**/*"],
    "Figures": ["figures/*"],
    "Kernels": ["testbed/kernels/*"],
    "Plumbing": ["lab/*", "**/*"],
}


def sections(patterns: dict[str, list[str]], form: str = "{}") -> list[dict[str, Any]]:
    """Each page goes in the first section that has a pattern for it. A package's own page leads its modules'."""
    placed: set[Path] = set()
    found = []
    for title, own in patterns.items():
        pages = []
        for pattern in own:
            matches = {page for page in ROOT.glob(form.format(pattern)) if ".ipynb_checkpoints" not in page.parts}
            pages += sorted(matches - placed, key=lambda page: (page.parent, page.stem != "index", page.stem))
            placed |= matches
        if pages:
            found.append({"section": title, "contents": [page.relative_to(ROOT).as_posix() for page in pages]})
    return found


def sidebars() -> list[dict[str, Any]]:
    """What Quarto takes as `website.sidebar`."""
    path, *rest = sections({"Read these in order": READING_PATH} | LIBRARY, "nbs/lib/{}.ipynb")
    return [
        {"title": "Results", "contents": sections(RESULTS | {"Further studies": ["*"]}, "nbs/results/{}.ipynb")},
        {"title": "Manual", "contents": sections(MANUAL)},
        {"title": "Library", "contents": [path, {"section": "The other modules", "contents": rest}]},
    ]
