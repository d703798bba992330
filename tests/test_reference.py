"""The reference shows signatures and docstrings, so between them they must explain all that a caller passes."""

import ast
import re
import runpy

import pytest
from commands import ROOT

reference = runpy.run_path(str(ROOT / "website/reference.py"))
signature, docstring = reference["signature"], reference["docstring"]


def unexplained(written: str, prose: str) -> list[str]:
    """The arguments or the field in `written` that have no comment on their line, and no `mention` in the prose."""
    is_function = re.search(r"^def ", written, re.MULTILINE)
    [node] = ast.parse(written.removesuffix(" ...") + "\n    pass" * bool(is_function)).body
    if is_function:
        lines = {each.arg: each.lineno for each in ast.walk(node.args) if isinstance(each, ast.arg)}
    else:
        lines = {written.partition(":")[0]: node.end_lineno}
    alone = {line for line in lines.values() if list(lines.values()).count(line) == 1}
    commented = {line for line in alone if re.search(r"  # (?!noqa|type:)", written.splitlines()[line - 1])}
    mentioned = {"self", "cls", *re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", prose)))}
    return [name for name, line in lines.items() if name not in mentioned and line not in commented]


def test_only_a_mention_in_code_or_a_comment_of_its_own_explains():
    assert unexplained("def f(rows, row, *rest, **more):", "`rows` and a row, with `**more`.") == ["row", "rest"]
    assert unexplained("def f(\n    a,  # the first\n    b,  # noqa\n    c, d,  # which?\n):", "") == ["b", "c", "d"]
    assert unexplained("size: int = 3", "Its size.") == ["size"]
    assert unexplained("size: int = 3  # in bytes", "") == []


@pytest.mark.parametrize("definition", reference["public"]().values(), ids=lambda each: f"{each.module}.{each.name}")
def test_a_public_name_explains_itself_and_its_arguments(definition):
    if not isinstance(definition.node, ast.FunctionDef | ast.ClassDef):
        assert "  # " in signature(definition), "A constant needs a comment on its line."
        return
    prose = docstring(definition)
    assert prose, "It has no docstring."
    missing = unexplained(signature(definition), prose) if isinstance(definition.node, ast.FunctionDef) else []
    for name, member in reference["members"](definition).items():
        # A class's docstring may speak for its fields and its constructor.
        shared = prose if name == "__init__" or isinstance(member.node, ast.AnnAssign) else ""
        missing += [f"{name}: {each}" for each in unexplained(signature(member), shared + docstring(member))]
    assert missing == []
