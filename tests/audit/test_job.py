"""The notebook as the manual runs it, and what a folder is protected from."""

import json
import shutil

import nbformat
import pytest
from commands import ROOT, run

from uws_crop.audit.job import Audit, audit_in_folder
from uws_crop.lab.errors import InputError
from uws_crop.lab.reading.rows import RowFile
from uws_crop.lab.records import read_record

MARKUP = "<img src=x>$a$ `b`"


@pytest.fixture
def corpus(tmp_path):
    rows = [{"text": f"{MARKUP} " * size, "label": [MARKUP, "all labels", 7][size % 3]} for size in range(1, 9)]
    (path := tmp_path / "notes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_the_notebook_declares_the_configs_parameters():
    cells = nbformat.read(ROOT / "nbs/audit.ipynb", 4).cells
    [source], defaults = [cell.source for cell in cells if "parameters" in cell.metadata.get("tags", [])], {}
    exec(source, {}, defaults)
    assert defaults == dict(Audit()) | {"out": None}


def test_the_notebook_leaves_its_record_and_keeps_text_as_text(corpus, tmp_path):
    shutil.copy(ROOT / "nbs/audit.ipynb", tmp_path)
    assert "Use `" in run(tmp_path, "papermill audit.ipynb -p corpus notes.jsonl -p window 32 -p out result")
    assert set(read_record(tmp_path / "result/audit.json")["result"]["corpus"]["labels"]) == {MARKUP, "all labels", "7"}
    cells = nbformat.read(tmp_path / "result/audit.ipynb", 4).cells
    rendered = json.dumps([output.get("data") for cell in cells for output in cell.get("outputs", [])])
    assert rendered.count("&lt;img src=x&gt;&#36;a&#36;") > 5
    assert "<img" not in rendered and "$a$" not in rendered


def test_a_folder_holds_one_audit(corpus, tmp_path):
    config, out = Audit(corpus=corpus, window=32), tmp_path / "my results"
    record = audit_in_folder(config, out)[1]
    assert audit_in_folder(config.but(corpus=shutil.copy(corpus, tmp_path / "moved.jsonl")), out)[1] == record
    with pytest.raises(InputError, match="packing is random, not chunks"):
        audit_in_folder(config.but(packing="chunks"), out)
    corpus.write_text(corpus.read_text() * 2)
    with pytest.raises(InputError, match="its corpus differs"):
        audit_in_folder(config, out)
    assert read_record(out / "audit.json") == record

    (out / "audit.json").write_text('{"mine": 1}')
    with pytest.raises(InputError, match="not a readable record"):
        audit_in_folder(config, out)
    assert (out / "audit.json").read_text() == '{"mine": 1}'


def test_a_change_in_how_the_file_is_read_makes_another_audit(corpus, tmp_path, monkeypatch):
    audit_in_folder(config := Audit(corpus=corpus, window=32), tmp_path / "out")
    rows = RowFile.__iter__
    monkeypatch.setattr(RowFile, "__iter__", lambda file: iter(list(rows(file))[1:]))  # which no hash of a file can see
    with pytest.raises(InputError, match="its corpus differs"):
        audit_in_folder(config, tmp_path / "out")


def test_with_no_out_each_audit_has_its_own_folder(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = audit_in_folder(Audit(corpus=corpus))[0]
    corpus.write_text(corpus.read_text() * 2)
    assert len({first, audit_in_folder(Audit(corpus=corpus))[0], audit_in_folder(Audit())[0]}) == 3


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"window": 0}, "Bad `window`"),
        ({"window": 10**20}, "Bad `window`"),
        ({"windows": "64,0"}, "Bad `windows`"),
        ({"windows": "64-512"}, "Bad `windows`"),
        ({"packing": "chunk"}, "Did you mean 'chunks'"),
        ({"packing": "wrapped"}, "An audit of chats needs"),
        ({"policy": "nowhere:mine"}, "Cannot load"),
        ({"corpus": ""}, "Bad `corpus`"),
        ({"corpus": "missing.jsonl"}, "no file at missing.jsonl"),
        ({"corpus": __file__}, r"`corpus` must be .*\.jsonl"),
        ({"tokenizer": __file__}, "is a file"),
    ],
)
def test_a_bad_parameter_is_named_and_nothing_is_written(parameters, message, tmp_path):
    with pytest.raises(InputError, match=message):
        audit_in_folder(Audit(**parameters), tmp_path / "out")
    assert not (tmp_path / "out").exists()
