"""The wheel, outside the checkout, in an environment that has its core requirements and nothing else."""

import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib.metadata import PathDistribution, distribution
from pathlib import Path

import pytest
from commands import ROOT
from packaging.requirements import Requirement

from uws_crop.lab.notebook.command import main
from uws_crop.lab.records import read_record

STARTER = [*(f"nbs/{name}.ipynb" for name in ("anchor", "audit", "filter", "run", "study")), "settings.ini"]
IMPORT_ALL = """
import importlib, importlib.util, pkgutil, sys, uws_crop.lab.errors
assert uws_crop.__file__.startswith(sys.prefix), uws_crop.__file__
assert not any(map(importlib.util.find_spec, ["transformers", "peft", "mlxtend", "distributed", "nbdev", "fastcore"]))
for module in pkgutil.walk_packages(uws_crop.__path__, "uws_crop."):
    try:
        importlib.import_module(module.name)
    except uws_crop.lab.errors.InputError as error:
        print(module.name, error)
"""


def call(*command, status=0, **options):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(command, text=True, timeout=600, **streams, **options)
    assert done.returncode == status, done.stdout
    return done.stdout


def required_by(package, found, extras=()):
    """Add to `found` every installed distribution that `package` needs, directly or not."""
    for needed in map(Requirement, package.requires or []):
        if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            key = needed.name, frozenset(needed.extras)
            if key not in found:
                found[key] = distribution(needed.name)
                required_by(found[key], found, needed.extras)
    return found


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in ("nbs", "uws_crop"):
        shutil.copytree(ROOT / name, source / name, symlinks=True)
    for name in ("pyproject.toml", "settings.ini", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    call(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # by way of the source archive
    return next(source.glob("dist/*.whl"))


@pytest.fixture(scope="module")
def user(wheel, tmp_path_factory):
    """Run a command in a folder that `init` made. The requirements are links to ours, which spares a download."""
    home = tmp_path_factory.mktemp("home")
    venv.create(prefix := home / "env", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
    (metadata,) = (path for path in zipfile.Path(wheel).iterdir() if path.name.endswith(".dist-info"))
    for package in required_by(PathDistribution(metadata), {}).values():
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(package.locate_file(name))
    call(sys.executable, "-m", "pip", "--python", prefix / "bin/python", "install", "--no-index", "--no-compile", wheel)
    script = Path(sys.executable).with_name("papermill").read_text()
    (prefix / "bin/papermill").write_text(f"#!{prefix}/bin/python\n{script}")
    (prefix / "bin/papermill").chmod(0o755)

    environment = {"PATH": str(prefix / "bin"), "HOME": str(home), "OMP_NUM_THREADS": "1"}
    call("uws-crop", "init", "my work", cwd=home, env=environment)

    def run(command, status=0):
        return call(*shlex.split(command), status=status, cwd=run.folder, env=environment)

    run.folder = home / "my work"
    return run


def test_init_gives_the_checkouts_files_and_replaces_none(user):
    assert set(STARTER) == {str(path.relative_to(ROOT)) for path in [*ROOT.glob("nbs/*.ipynb"), ROOT / "settings.ini"]}
    assert all((user.folder / name).read_bytes() == (ROOT / name).read_bytes() for name in STARTER)
    (user.folder / "settings.ini").write_text("[uws-crop]\ndevice = cpu\n")
    (user.folder / "nbs/run.ipynb").unlink()
    output = user("uws-crop init .")
    assert "wrote nbs/run.ipynb" in output and "kept  settings.ini" in output
    assert (user.folder / "settings.ini").read_text() == "[uws-crop]\ndevice = cpu\n"


def test_init_works_in_the_checkout_and_names_a_bad_folder(tmp_path):
    main(["init", str(tmp_path)])
    assert all((tmp_path / name).read_bytes() == (ROOT / name).read_bytes() for name in STARTER)
    with pytest.raises(SystemExit, match=r"Cannot write .*settings\.ini/nbs.*Not a directory"):
        main(["init", str(tmp_path / "settings.ini")])


def test_every_module_imports_without_the_extras(user):
    lines = user(f"python -c {shlex.quote(IMPORT_ALL)}").splitlines()  # but for the subclasses of `Trainer`
    assert [line.split()[0] for line in lines] == ["uws_crop.anchoring.sft", "uws_crop.anchoring.trainer"]
    assert all(line.endswith('"uws-crop[hf]"') for line in lines)


def test_a_run(user):
    user("papermill nbs/run.ipynb -p policy whole -p steps 2 -p width 8 -p depth 1")
    (path,) = user.folder.glob("runs/run_*/record.json")
    assert read_record(path)["config"]["policy"] == "whole"


def test_a_study(user):
    user("papermill nbs/study.ipynb -p study planted -p arms model -p seeds 0")
    assert [read_record(path)["config"]["seed"] for path in user.folder.glob("runs/planted/*.json")] == [0]


def test_the_filter(user):
    assert "of 2,000 rows look wrong" in user("papermill nbs/filter.ipynb")


def test_the_audit_and_a_missing_extra(user):
    (user.folder / "my notes.jsonl").write_text('{"text": "Some words.", "label": "plain"}\n' * 20)
    command = "papermill nbs/audit.ipynb -p corpus 'my notes.jsonl' -p window 16"
    user(command)
    (path,) = user.folder.glob("runs/audit*/audit.json")
    assert read_record(path)["config"]["window"] == 16
    last = user(f"{command} -p tokenizer openai-community/gpt2", status=1).splitlines()[-1]
    assert last.endswith('pip install "uws-crop[hf]"')
