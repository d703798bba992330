import os

from commands import copy_project

from uws_crop.lab.jobs import fingerprint


def test_the_hash_follows_logic_through_imports_and_ignores_prose(tmp_path, monkeypatch):
    package = copy_project(tmp_path) / "uws_crop"
    monkeypatch.setattr(fingerprint, "_ROOT", package)
    before = fingerprint.fingerprint("uws_crop.runs")

    for notebook in tmp_path.glob("nbs/lib/**/*.ipynb"):  # saved again, with no change to its code
        os.utime(notebook, (2**32, 2**32))
    for module in package.glob("**/*.py"):
        fingerprint._refuse_stale_export(module)

    def edit(name, old, new):
        text = (package / name).read_text()
        assert old in text
        (package / name).write_text(text.replace(old, new))
        os.utime(package / name, (2**32 + 1, 2**32 + 1))
        return fingerprint.fingerprint("uws_crop.runs")

    assert edit("anchor.py", "The visits that the anchor pulls.", "Other words.") == before
    assert edit("figures/style.py", "#0072B2", "#000000") == before
    assert edit("testbed/kernels/simd.py", "maximum(x, -40)", "maximum(x, -30)") != before
