"""Quarto's notebook filter: a notebook on standard input becomes a page on standard output.

A write-up is executed by papermill and shows only its results. A library notebook shows its code and stored outputs.
With `--prepare`, this writes what the pages share instead: plotly.js, and the landing page's findings.
"""

import json
import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
import papermill
from nbformat.v4 import new_markdown_cell, new_raw_cell
from plotly.offline import get_plotlyjs

HERE = Path(__file__).resolve().parent
PLOTLY = "application/vnd.plotly.v1+json"


def execute(notebook: nbformat.NotebookNode) -> nbformat.NotebookNode:
    with TemporaryDirectory() as folder:
        nbformat.write(notebook, path := Path(folder) / "write-up.ipynb")
        return papermill.execute_notebook(path, None, cwd=HERE.parent, progress_bar=False)


def as_markdown(output: nbformat.NotebookNode) -> str:
    """An output as Markdown. Left as they are, figures and tables make Quarto load scripts from a CDN."""
    data = output.get("data", {})
    if figure := data.get(PLOTLY):
        inert = json.dumps(figure).replace("<", "\\u003c")
        holder = f'<div style="height: {figure["layout"].get("height", 450)}px"></div>'
        script = f'<script type="application/json">{inert}</script>'
        data = {"text/html": f'<div class="plotly-figure">{holder}{script}</div>'}
    if "text/html" in data:
        return f"```{{=html}}\n{data['text/html']}\n```"
    text = data.get("text/plain") or (output.text if output.get("name") == "stdout" else "")
    return data.get("text/markdown") or (text and f"```text\n{text}\n```")


def page(notebook: nbformat.NotebookNode) -> nbformat.NotebookNode:
    is_write_up = any("parameters" in cell.metadata.get("tags", []) for cell in notebook.cells)
    parts = []
    for cell in (execute(notebook) if is_write_up else notebook).cells:
        if cell.cell_type == "markdown":
            parts.append(cell.source)
        elif cell.cell_type == "code":
            if module := re.match(r"#\s?\| default_exp (\S+)", cell.source):
                parts.append(f"Module `uws_crop.{module[1].removesuffix('.__init__')}`")
            elif not is_write_up:
                parts.append("```python\n{}\n```".format(re.sub(r"(?m)^#\s?\|.*\n", "", cell.source)))
            parts += map(as_markdown, cell.outputs)
    head = re.match(r"# (.*)\n*(?:> (.*(?:\n> .*)*))?", text := "\n\n".join(parts))
    front = json.dumps({"title": head[1], "subtitle": (head[2] or "").replace("\n>", "")}, ensure_ascii=False)
    notebook.cells = [new_raw_cell(f"---\n{front}\n---"), new_markdown_cell(text[head.end() :])]
    return notebook


def prepare() -> None:
    (HERE / "plotly.min.js").write_text(get_plotlyjs())
    notebook = nbformat.read(HERE.parent / "nbs/results/crop.ipynb", 4)
    last = next(index for index, cell in enumerate(notebook.cells) if "landing" in cell.metadata.get("tags", []))
    del notebook.cells[last + 1 :]
    (HERE / "_findings.md").write_text("\n\n".join(map(as_markdown, execute(notebook).cells[-1].outputs)))


if __name__ == "__main__":
    if "--prepare" in sys.argv:
        prepare()
    else:
        nbformat.write(page(nbformat.read(sys.stdin, 4)), sys.stdout)
