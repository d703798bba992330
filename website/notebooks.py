"""Quarto's notebook filter: a notebook on standard input becomes a page on standard output.

A write-up is executed by papermill and shows only its results. Any other notebook shows its code and stored outputs.
With `--prepare`, this writes what the pages share instead: plotly.js, the sidebars and the reference.
Quarto starts it once for each notebook, so it imports nothing heavy until that is needed.
"""

import json
import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

HERE = Path(__file__).resolve().parent
Json = dict[str, Any]


def execute(notebook: Json) -> list[Json]:
    import papermill

    with TemporaryDirectory() as folder:
        (path := Path(folder) / "write-up.ipynb").write_text(json.dumps(notebook))
        quiet = {"progress_bar": False, "extra_arguments": ["--log-level=CRITICAL"]}
        return papermill.execute_notebook(path, None, cwd=HERE.parent, **quiet).cells


def as_html(figure: Json) -> str:
    """A figure for `figures.js` to draw. Its title moves out into text, which wraps on a phone."""
    title = figure["layout"].pop("title", {})
    caption = f"<p><b>{title.get('text', '')}</b><br><small>{title.get('subtitle', {}).get('text', '')}</small></p>"
    inert = json.dumps(figure).replace("<", "\\u003c")
    return f'<div class="plotly-figure">{caption}<div></div><script type="application/json">{inert}</script></div>'


def as_markdown(output: Json) -> str:
    """An output as Markdown. Left as they are, figures and tables make Quarto load scripts from a CDN."""
    data = output.get("data", {})
    figure = data.get("application/vnd.plotly.v1+json")
    if html := as_html(figure) if figure else "".join(data.get("text/html", "")):
        return f"```{{=html}}\n{html}\n```"
    text = "".join(output["text"] if output.get("name") == "stdout" else data.get("text/plain", ""))
    return "".join(data.get("text/markdown", "")) or (text and f"```text\n{text}\n```")


def page(notebook: Json) -> Json:
    is_slow = "skip_exec" in "".join(notebook["cells"][0]["source"])  # as a tutorial is
    is_write_up = not is_slow and any("parameters" in cell["metadata"].get("tags", []) for cell in notebook["cells"])
    parts, module = [], None
    for cell in execute(notebook) if is_write_up else notebook["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] == "markdown":
            parts.append(source)
        elif directive := re.match(r"#\s?\| default_exp (\S+)", source):
            module = f"uws_crop.{directive[1].removesuffix('.__init__')}"
            parts.append(f"Module `{module}`")
        elif cell["cell_type"] == "code" and not is_write_up:
            parts.append("```python\n{}\n```".format(re.sub(r"(?m)^#\s?\|.*\n", "", source)))
        parts += map(as_markdown, cell.get("outputs", []))
    title, summary, body = re.fullmatch(r"# (.*)\n+((?:> .*\n)*)([\s\S]*)", "\n\n".join(parts)).groups()
    front = {"title": title, "subtitle": re.sub(r"(?m)^> ", "", summary).strip()}
    if module:  # the manual has a page called Scores too
        front["pagetitle"] = f"{title} ({module})"
    sources = {"raw": f"---\n{json.dumps(front, ensure_ascii=False)}\n---", "markdown": body}
    cells = [{"cell_type": kind, "id": kind, "metadata": {}, "source": [text]} for kind, text in sources.items()]
    return notebook | {"cells": cells}


def prepare() -> None:
    import reference
    from plotly.offline import get_plotlyjs
    from sidebar import sidebars

    (HERE / "_sidebar.yml").write_text(json.dumps({"website": {"sidebar": sidebars()}}))
    (HERE / "_reference.md").write_text(reference.page(), "utf-8")
    (HERE / "_anchors.json").write_text(json.dumps(reference.anchors()))
    (HERE / "plotly.min.js").write_text(get_plotlyjs(), "utf-8")


if __name__ == "__main__":
    if "--prepare" in sys.argv:
        prepare()
    else:
        json.dump(page(json.load(sys.stdin.buffer)), sys.stdout)
