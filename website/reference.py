"""The reference page, read from the package's source.

A name is public if a package's `__init__` exports it, or if the README or the manual shows it. The studies are run by
name and not imported, so they are left to their chapters.
"""

import ast
import re
import textwrap
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
# What users call on their own models comes first, and plumbing last.
ORDER = ["anchoring", "corpus", "audit", "filtering", "subspace", "tape", "sampler", "policies", "anchor", "probes"]
ORDER += ["run_folder", "testbed", "figures", "lab"]
# Inline code that can only be a name of the package: a call, or a word with a capital or an underscore.
MENTION = re.compile(r"`(?:\w+\.(?=[A-Z]))?([A-Z]\w+|[a-z]+_\w+|\w+(?=\())(?:\.\w+)?(?:\([^`]*)?`")


class Definition(NamedTuple):
    module: str
    name: str
    node: ast.stmt


@cache
def modules() -> dict[str, Path]:
    """Each module's file, by its dotted name."""
    files = sorted(ROOT.glob("uws_crop/**/*.py"))
    files = [file for file in files if file.stem != "_modidx" and not file.is_relative_to(ROOT / "uws_crop/studies")]
    names = (".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for file in files)
    return dict(zip(names, files, strict=True))


@cache
def source(module: str) -> list[str]:
    return modules()[module].read_text("utf-8").splitlines()


@cache
def statements(module: str) -> list[ast.stmt]:
    return ast.parse("\n".join(source(module))).body


def defined(node: ast.stmt) -> str | None:
    """The name that a statement defines."""
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return None


def find(module: str, name: str) -> Definition | None:
    """Where the package defines what `module` calls `name`."""
    for node in reversed(statements(module)) if module in modules() else []:
        unpacked = node.targets[0].elts if isinstance(node, ast.Assign) and hasattr(node.targets[0], "elts") else []
        if name in [defined(node), *map(ast.unparse, unpacked)]:
            return Definition(module, name, node)
        if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
            # nbdev makes every import within the package relative.
            above = modules()[module].relative_to(ROOT).parts[: -node.level]
            return find(".".join([*above, *filter(None, [node.module])]), name) if node.level else None
    return None


@cache
def exported(module: str) -> list[str]:
    names = find(module, "__all__")
    return ast.literal_eval(names.node.value) if names else []


def shown(text: str) -> Iterator[tuple[str, str]]:
    """The module and name of everything that a page imports, spells in full, or mentions and only one module has."""
    for module, names in re.findall(r"from (uws_crop\S*) import (\([^)]*|[\w, ]+)", text):
        yield from ((module, name) for name in re.findall(r"\w+", names))
    yield from re.findall(r"(uws_crop[a-z_.]*)\.(\w+)", text)
    for name in set(MENTION.findall(text)):
        apart = () if "_" in name else ("uws_crop.testbed",)  # its `Trainer` is not the one in the manual
        homes = [each for each in modules() if name in exported(each) and not each.startswith(apart)]
        if len({find(home, name) for home in homes}) == 1:
            yield homes[0], name


@cache
def public() -> dict[tuple[str, str], Definition]:
    """Each public name's definition, by the shortest module that offers it and the name."""
    packages = [module for module, file in modules().items() if file.stem == "__init__"]
    pages = [ROOT / "README.md", *(page for page in ROOT.glob("docs/*.md") if page.stem != "contributing")]
    names = {(package, name) for package in packages for name in exported(package)}
    names |= set(shown("\n".join(page.read_text("utf-8") for page in pages)))
    homes = {find(*place): place for place in sorted(names, key=lambda place: (-len(place[0]), place))}
    places = [(place, definition) for definition, place in homes.items() if definition]
    return dict(sorted(places, key=lambda item: (ORDER.index(item[0][0].split(".")[1]), item[0])))


def members(definition: Definition) -> dict[str, Definition]:
    """A class's fields and documented methods, with those of its bases in the package."""
    if not isinstance(definition.node, ast.ClassDef):
        return {}
    found: dict[str, Definition] = {}
    for base in reversed(definition.node.bases):
        if parent := find(definition.module, ast.unparse(base)):
            found |= members(parent)
    for node in definition.node.body:
        member = Definition(definition.module, defined(node) or "_", node)
        # A method with no docstring is a framework's hook, such as a validator or a part of the Trainer.
        is_told = isinstance(node, ast.AnnAssign) or docstring(member) or member.name == "__init__"
        if is_told and (member.name in ("__init__", "__call__") or not member.name.startswith("_")):
            found[member.name] = member
    return found


def signature(definition: Definition) -> str:
    """A definition as it is written, with its comments and without its body."""
    node, lines = definition.node, source(definition.module)
    if not isinstance(node, ast.FunctionDef | ast.ClassDef):
        return textwrap.dedent("\n".join(lines[node.lineno - 1 : node.end_lineno]))
    first = min(each.lineno for each in [node, *node.decorator_list])
    last = next(
        end for end in range(node.lineno, node.end_lineno + 1) if re.search(r":(\s+#.*| \.\.\.)?$", lines[end - 1])
    )
    return textwrap.dedent("\n".join(lines[first - 1 : last]))


def docstring(definition: Definition) -> str:
    """As Markdown. A shape, such as [batch, time], is escaped so that it is not taken for a link."""
    has_one = isinstance(definition.node, ast.FunctionDef | ast.ClassDef)
    text = (has_one and ast.get_docstring(definition.node)) or ""
    return re.sub(r"(`[^`]*`)|[\[<]", lambda found: found[1] or f"\\{found[0]}", text)


def entry(module: str, definition: Definition) -> Iterator[str]:
    """The paragraphs on one name."""
    name, own = definition.name, members(definition)
    notebook = modules()[definition.module].relative_to(ROOT / "uws_crop").with_suffix(".ipynb").as_posix()
    chapter = f"/nbs/lib/{notebook.replace('__init__', 'index')}"
    fields = [member for member in own.values() if isinstance(member.node, ast.AnnAssign)]
    constructor = [own.pop("__init__")] if "__init__" in own else []
    inside = [textwrap.indent(signature(member), "    ") for member in fields + constructor]
    yield f"## `{name}` {{#{module}.{name}}}"
    yield f"`from {module} import {name}` · [its chapter]({chapter})"
    yield "```python\n{}\n```".format("\n".join([signature(definition), *inside]))
    yield from map(docstring, [definition, *constructor])
    for member in own.values():
        if member not in fields:
            yield f"### `{name}.{member.name}` {{#{module}.{name}.{member.name}}}"
            yield f"```python\n{signature(member)}\n```"
            yield docstring(member)


def page() -> str:
    """An index of the public names by module, and then each one's entry."""
    names = public()
    links: dict[str, list[str]] = {}
    for module, name in names:
        links.setdefault(module, []).append(f"[`{name}`](#{module}.{name})")
    rows = [f"| `{module}` | {', '.join(own)} |" for module, own in links.items()]
    index = "\n".join(["| module | names |", "|--|---|", *rows])
    entries = (part for (module, _), definition in names.items() for part in entry(module, definition))
    return "\n\n".join([index, *filter(None, entries)])


def anchors() -> dict[str, str]:
    """Where on the page each name and member is, for those that mean only one thing."""
    found: dict[str, list[str]] = {}
    for (module, name), definition in public().items():
        methods = [key for key, member in members(definition).items() if isinstance(member.node, ast.FunctionDef)]
        for each in [name, *(f"{name}.{method}" for method in methods if method != "__init__")]:
            found.setdefault(each, []).append(f"{module}.{each}")
    return {name: places[0] for name, places in found.items() if len(places) == 1}
