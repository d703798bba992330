import json
import os
import pty
import runpy
import shutil
import signal
import subprocess
import sys

import click
import nbformat
import pytest
from bs4 import BeautifulSoup
from commands import ROOT, copy_project, run, start, wait_until, weights_hash
from papermill.cli import papermill

from uws_crop.lab.notebook import hook
from uws_crop.lab.records import read_record
from uws_crop.lab.sweeps.sweep import Sweep
from uws_crop.testbed.recipe import Recipe

COMMAND = "papermill nbs/run.ipynb -p policy whole -p steps 160 -p width 8 -p depth 1"


@pytest.fixture
def project(tmp_path):
    yield copy_project(tmp_path)
    assert (tmp_path / "nbs/run.ipynb").read_bytes() == (ROOT / "nbs/run.ipynb").read_bytes()


def in_a_terminal(project, command):
    ours, theirs = pty.openpty()
    process = start(project, command, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = b""
    try:
        while chunk := os.read(ours, 4096):
            shown += chunk
    except OSError:  # how Linux says that the other end has closed
        pass
    os.close(ours)
    assert process.wait() == 0, shown
    return shown.decode()


def test_in_a_terminal_with_piped_input_after_kills_and_after_an_edit(project):
    assert "step/s" in in_a_terminal(project, COMMAND)
    (folder,) = (project / "runs").iterdir()
    assert folder.name.startswith("run_policy-whole_steps-160")
    assert {path.name for path in folder.glob("[!.]*")} == {
        "record.json",
        "run.ipynb",
        "run.json",
        "weights.safetensors",
    }
    outputs = [output for cell in nbformat.read(folder / "run.ipynb", 4).cells for output in cell.get("outputs", [])]
    assert sum("application/vnd.plotly.v1+json" in output.get("data", {}) for output in outputs) == 3
    assert run(project, f"jupyter nbconvert --to html --log-level WARN --output-dir . {folder}/run.ipynb") == ""
    page = BeautifulSoup((project / "run.html").read_text(), "html.parser")
    assert sum("Plotly.newPlot(element, " in script.text for script in page.select("script")) == 3
    assert sum("* plotly.js v" in script.text for script in page.select("script")) == 1
    assert "skip_exec" not in page.body.text and not page.select('[data-mime-type$="stderr"]')
    unbroken = read_record(folder / "record.json")

    assert "already finished" in run(project, COMMAND, stdin=subprocess.PIPE)

    checkpoint = project / "broken/checkpoint.safetensors"
    process = start(project, f"{COMMAND} -p out broken")
    wait_until(checkpoint.exists)
    os.killpg(process.pid, signal.SIGINT)
    assert "Interrupted" in process.communicate()[0] and process.returncode == 130
    saved = checkpoint.stat().st_mtime_ns
    process = start(project, f"{COMMAND} -p out broken")
    wait_until(lambda: checkpoint.stat().st_mtime_ns != saved)
    os.killpg(process.pid, signal.SIGKILL)
    assert "Resuming" in process.communicate()[0]
    run(project, f"{COMMAND} -p out broken")
    assert read_record(project / "broken/record.json")["result"] == unbroken["result"]
    assert weights_hash(project / "broken") == weights_hash(folder)

    for path in (project / "nbs/lib/anchor.ipynb", project / "uws_crop/anchor.py"):
        path.write_text(path.read_text().replace("(-tau * (", "(-9 * tau * ("))
        if path.suffix == ".ipynb":
            assert "make export" in run(project, COMMAND, status=1)
    run(project, COMMAND)
    (edited,) = set((project / "runs").iterdir()) - {folder}
    assert read_record(edited / "record.json")["result"] != unbroken["result"]
    assert read_record(folder / "record.json") == unbroken


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run.ipynb -p policy hole", "Did you mean 'whole'? The choices are: all, whole, half"),
        ("run.ipynb -p newline-mask true", "Did you mean 'newline_mask'? The choices are: policy, seed"),
        ("study.ipynb -p study crpo", "Did you mean 'crop'?"),
        ("audit.ipynb -p corpus rows.jsonl -p tokenizer any -p text_column txt", "`txt`"),
        ("filter.ipynb -p data rows.jsonl -p model any -p basis any -p text_column txt", "no column `txt`"),
        ("filter.ipynb -p data rows.jsonl -p model any -p basis any -p groups lable", "Did you mean 'label'?"),
    ],
)
def test_a_mistake_is_one_line_needs_no_torch_and_leaves_nothing(project, command, message):
    (project / "rows.jsonl").write_text('{"text": "Some words.", "label": "plain"}\n')
    for slow in ("torch", "transformers"):
        (project / f"{slow}.py").write_text("raise RuntimeError('imported too soon')")
    (line,) = run(project, f"papermill nbs/{command}", status=1).strip().splitlines()
    assert message in line
    assert not (project / "runs").exists()


def test_a_write_up_of_other_records_replaces_no_earlier_one(project):
    source = """from pathlib import Path
from types import SimpleNamespace
from uws_crop.lab.notebook.parameters import keep_notebook  # and no read_parameters()
from uws_crop.lab.sweeps.study import read_study
from uws_crop.testbed.recipe import Recipe
read_study(SimpleNamespace(arms={"all": Recipe()}, seeds=[0]), ".")
keep_notebook(Path("pages"))"""
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)]), project / "page.ipynb")
    pages = []
    for seed in (0, 1, 1):
        shutil.copy(ROOT / f"data/crop/all-s{seed}.json", project)
        run(project, "papermill page.ipynb -k python3 -l python")
        pages.append({path.name: path.read_bytes() for path in project.glob("pages/*.ipynb")})
    assert [len(found) for found in pages] == [1, 2, 2]
    assert pages[2]["page.ipynb"] == pages[0]["page.ipynb"]


def test_other_notebooks_are_left_to_papermill(tmp_path):
    nbformat.write(nbformat.v4.new_notebook(), tmp_path / "other.ipynb")
    assert hook.complete([str(tmp_path / "other.ipynb")]) == [str(tmp_path / "other.ipynb")]
    assert hook.complete([str(ROOT / "nbs/run.ipynb"), "mine.ipynb"])[-1] == "mine.ipynb"


@pytest.mark.parametrize("arguments", [[""], ["train.py", str(ROOT / "nbs/run.ipynb"), *"abcdefgh"]])
def test_another_programs_worker_can_import_papermill(monkeypatch, arguments):
    monkeypatch.setattr(sys, "orig_argv", ["python", "-c", "spawn_main()", "--multiprocessing-fork"])
    monkeypatch.setattr(sys, "argv", list(arguments))
    runpy.run_path(hook.__file__, run_name="uws_crop.lab.notebook.again")
    assert sys.argv == arguments


def parsed(*arguments):
    return papermill.make_context("papermill", hook.complete([str(ROOT / "nbs/run.ipynb"), *arguments])).params


def test_slips_on_the_command_line_cost_no_file():
    with pytest.raises(SystemExit, match=r"tuned/b\.pt. belongs to no option"):  # an unquoted tuned/*
        parsed("-p", "sources", "tuned/a.pt", "tuned/b.pt")
    with pytest.raises(click.UsageError, match="requires 2 arguments"):
        parsed("-p", "out")
    options = parsed("-p", "out", "2026_01", "-p", "seed", "1")
    assert (options["parameters_raw"], options["parameters"]) == ((("out", "2026_01"),), (("seed", "1"),))


def test_a_killed_kernel_is_one_line_and_the_notebooks_folder_can_be_out(project):
    (project / "fatal.py").write_text("import os\nos.kill(os.getpid(), 9)")
    last = run(project, "papermill nbs/run.ipynb -p policy fatal:policy", status=1).splitlines()[-1]
    assert last.startswith("Error: The notebook's process was killed")
    run(project, "papermill nbs/run.ipynb -p steps 2 -p width 8 -p depth 1 -p out nbs")
    assert (project / "nbs/run.executed.ipynb").exists()  # and the fixture checks the source


def test_the_hook_knows_every_option_of_papermill_that_takes_values():
    valued = [option for option in papermill.params if option.param_type_name == "option" and not option.is_flag]
    assert {name: option.nargs for option in valued for name in option.opts} == hook._VALUES_TAKEN


@pytest.mark.parametrize(("notebook", "config"), [("run", Recipe()), ("study", Sweep())])
def test_a_notebook_declares_every_field_with_its_default(notebook, config):
    cells = json.loads((ROOT / f"nbs/{notebook}.ipynb").read_text())["cells"]
    (cell,) = (cell for cell in cells if "parameters" in cell["metadata"].get("tags", []))
    declared = {}
    exec("".join(cell["source"]), {}, declared)
    assert declared == dict(config) | {"out": None}
