"""What the site is made from. `website/test_site.py` tests the pages themselves, in `make site`."""

import ast
import inspect
import pkgutil
import re
import runpy

import pytest
import yaml
from commands import ROOT

sidebar, reference, notebooks = (
    runpy.run_path(str(ROOT / f"website/{name}.py")) for name in ("sidebar", "reference", "notebooks")
)


def pages(entry):
    return [entry] if isinstance(entry, str) else [page for each in entry["contents"] for page in pages(each)]


def test_every_page_is_rendered_and_in_a_sidebar_once():
    def matching(patterns):
        found = {page.relative_to(ROOT).as_posix() for pattern in patterns for page in ROOT.glob(pattern.lstrip("/"))}
        return {page for page in found if ".ipynb_checkpoints" not in page}

    listed = pages({"contents": sidebar["sidebars"]()})
    rendered = matching(yaml.safe_load((ROOT / "_quarto.yml").read_text())["project"]["render"])
    assert sorted(listed) == sorted(rendered - {"index.qmd", "website/reference.qmd"})
    assert matching(["docs/**/*.md", "nbs/anchor*.ipynb", "nbs/*/**/*.ipynb"]) <= rendered


def test_the_library_opens_with_the_reading_path_and_ends_with_plumbing():
    library = pages(sidebar["sidebars"]()[-1])
    assert library[:12] == [f"nbs/lib/{chapter}.ipynb" for chapter in sidebar["READING_PATH"]]
    assert library[-1].startswith("nbs/lib/lab/")


def test_the_reference_has_what_is_exported_or_shown():
    names = {f"{module}.{name}".removeprefix("uws_crop.") for module, name in reference["public"]()}
    assert {"subspace.fit_basis", "anchoring.Anchor", "tape.Tape", "lab.errors.InputError"} <= names
    assert not {"subspace.fit.fit_basis", "subspace.fit.prepare", "testbed.train.Trainer"} & names
    assert {"Anchor.load", "Anchor.suppress", "fit_basis"} <= set(reference["anchors"]())


def test_each_functions_entry_agrees_with_the_imported_function():
    entries = re.findall(r"(?ms)^## [^\n]*\{#(\S+)\}.*?```python\n(.*?)\n```(.*?)(?=^##|\Z)", reference["page"]())
    assert len(entries) == len(reference["public"]())
    for name, written, prose in entries:
        if inspect.isfunction(function := pkgutil.resolve_name(name)):
            arguments = ast.parse(f"{written}\n    pass").body[0].args
            found = {node.arg for node in ast.walk(arguments) if isinstance(node, ast.arg)}
            assert found == set(inspect.signature(function).parameters), name
            assert prose.replace("\\", "").strip() == (inspect.getdoc(function) or "").replace("\\", ""), name


@pytest.mark.parametrize(("opening", "subtitle"), [("# Title", ""), ("# Title\n\n> In\n> short.", "In\nshort.")])
def test_a_tutorial_is_shown_and_not_run(opening, subtitle):
    sources = [("raw", "---\nskip_exec: true\n---"), ("markdown", opening), ("code", "raise SystemExit")]
    cells = [{"cell_type": kind, "source": [text], "metadata": {"tags": ["parameters"]}} for kind, text in sources]
    front, body = ("".join(cell["source"]) for cell in notebooks["page"]({"cells": cells})["cells"])
    assert yaml.safe_load(front.strip("-")) == {"title": "Title", "subtitle": subtitle}
    assert body.strip() == "```python\nraise SystemExit\n```"
