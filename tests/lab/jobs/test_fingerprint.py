import importlib
import os
import sys

import pytest
from commands import copy_project

from uws_crop.lab.errors import InputError
from uws_crop.lab.jobs import fingerprint


def test_the_hash_follows_logic_through_imports_and_ignores_prose(tmp_path, monkeypatch):
    package = copy_project(tmp_path) / "uws_crop"
    monkeypatch.setattr(fingerprint, "_ROOT", package)
    for name in [name for name in sys.modules if name.startswith("uws_crop.")]:
        monkeypatch.delitem(sys.modules, name)
    jobs = "uws_crop.run_folder", "uws_crop.audit.job"
    before = fingerprint.fingerprint(*jobs)

    for notebook in tmp_path.glob("nbs/lib/**/*.ipynb"):  # saved again, with no change to its code
        os.utime(notebook, (2**32, 2**32))
    assert fingerprint.fingerprint(*jobs, starting=True) == before

    def edit(name, old, new):
        text = (package / name).read_text()
        assert old in text
        (package / name).write_text(text.replace(old, new))
        os.utime(package / name, (2**32 + 1, 2**32 + 1))
        return fingerprint.fingerprint(*jobs)

    assert edit("anchor.py", "The visits that the anchor pulls.", "Other words.") == before
    assert edit("figures/style.py", "#0072B2", "#000000") == before
    assert edit("lab/notebook/progress.py", "ncols=80", "ncols=70") == before
    hashes = [edit(name, "\nimport ", "\nEDITED = 1\nimport ") for name in ("testbed/ngpt.py", "lab/reading/rows.py")]
    assert len({before, *hashes}) == 3


def test_your_own_modules_are_followed_and_an_edit_needs_a_restart(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_parts").mkdir()
    (tmp_path / "my_model.py").write_text("import json, pytest\nfrom my_parts import layers")
    (tmp_path / "my_parts/layers.py").write_text("from . import sizes")
    hashes = []
    for source in ("from math import sin as f", "from cmath import sin as f"):
        (tmp_path / "my_parts/sizes.py").write_text(source)
        hashes.append(fingerprint.fingerprint("my_model"))
    importlib.import_module("my_model")
    assert hashes[0] != hashes[1] == fingerprint.fingerprint("my_model", starting=True)

    (tmp_path / "my_parts/sizes.py").write_text("f = abs")
    assert fingerprint.fingerprint("my_model") == hashes[1]  # the code that would run
    with pytest.raises(InputError, match=r"sizes\.py has changed since it was imported"):
        fingerprint.fingerprint("my_model", starting=True)
    importlib.reload(sys.modules["my_parts.sizes"])
    assert fingerprint.fingerprint("my_model", starting=True) not in hashes
