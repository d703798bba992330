"""Every way of saving a corpus gives the same tape, and a bad row is named by its line."""

import json

import pandas as pd
import pytest

from uws_crop.corpus import make_corpus, read_corpus
from uws_crop.lab.errors import InputError
from uws_crop.lab.machine import memory

ROWS = [
    {"text": "Thé,\r\n3 €", "label": None, "spans": [{"start": 6, "end": 9, "label": "price", "evidence": [8, 9]}]},
    {"text": "NA", "label": 7, "spans": []},
    {"text": " none ", "label": None, "spans": None},
]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
WRITERS = {
    "plain.jsonl": lambda path: path.write_text(LINES),
    "capitals.jsonl": lambda path: path.write_text(LINES.replace('"label"', '"Label"').replace('"end"', '"END"')),
    "quoted.jsonl": lambda path: path.write_text(LINES.replace(": 6", ': "6"').replace(": 9", ": 9.0")),
    "mapping.jsonl": lambda path: path.write_text(LINES.replace("[8, 9]", '{"start": 8, "end": 9}')),
    "pandas.jsonl": lambda path: pd.DataFrame(ROWS).to_json(path, orient="records", lines=True),
    "pandas.csv": lambda path: pd.DataFrame(ROWS).to_csv(path),
    "pandas.parquet": lambda path: pd.DataFrame(ROWS).to_parquet(path),
    "flat.csv": lambda path: path.write_bytes(
        'Notes\n\nText;Start;End;Label;Evidence\n"Thé,\r\n3 €";6;9;price;[8, 9]\nNA;;;7 ;\n none ;;;;\n'.encode(
            "utf-8-sig"
        )
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_the_same_tape(tmp_path, name):
    WRITERS[name](tmp_path / name)
    corpus = read_corpus(tmp_path / name)
    tape = corpus.tape
    assert tape.tokens.tobytes().decode() == "Thé,\r\n3 €\nNA\n none \n"
    assert (corpus.labels, tape.label.tolist()) == (("7", "price"), [1, 0])
    assert (tape.start.tolist(), tape.length.tolist(), tape.evidence.tolist()) == ([7, 13], [5, 2], [[2, 4], [0, 1]])


def test_rows_that_are_spans_of_one_text_are_one_document():
    rows = [("tea", 0, 1, "a"), ("tea", 1, 3, "b"), ("pot", 0, 2, "a"), ("pot", None, None, "b")]
    corpus = make_corpus(pd.DataFrame(rows, columns=["text", "start", "end", "label"]).to_dict("records"))
    assert corpus.tape.tokens.tobytes() == b"tea\npot\npot\n"
    assert (corpus.tape.start.tolist(), corpus.lines.tolist()) == ([0, 1, 4, 8], [0, 2, 3])


def test_column_names_are_parameters():
    rows = [{"body": "tea", "ents": [{"from": 1, "to": 3, "type": "x", "cue": [2, 3]}]}]
    names = {"text": "body", "spans": "ents", "start": "from", "end": "to", "label": "type", "evidence": "cue"}
    tape = make_corpus(rows, **{f"{name}_column": own for name, own in names.items()}).tape
    assert (tape.start.tolist(), tape.length.tolist(), tape.evidence.tolist()) == ([1], [2], [[1, 1]])
    with pytest.raises(InputError, match="Did you mean 'text_column'"):
        make_corpus(rows, text_colum="body")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"text": "tea", "spans": [[1, 4, "x"]]}', r"from 1 to 4, which is outside the text \(0 to 3\)"),
        ('{"text": "tea", "spans": [[-1, 2, "x"]]}', "outside the text"),
        ('{"text": "tea", "spans": [[0, 1e30, "x"]]}', "outside the text"),
        ('{"text": "tea", "spans": [[2, 2, "x"]]}', "is empty"),
        ('{"text": "tea", "spans": [[0.5, 2, "x"]]}', "0.5 as a position"),
        ('{"text": "tea", "spans": [[false, 2, "x"]]}', "False as a position"),
        ('{"text": "tea", "spans": [{"start": 0, "label": "x"}]}', "needs `label`, `start`, `end`"),
        ('{"text": "tea", "spans": [{"start": 0, "end": 2, "label": null}]}', "needs `label`"),
        ('{"text": "tea", "spans": [[0, 2]]}', r"Write \{start, end, label\}"),
        ('{"text": "tea", "spans": {"start": 0}}', "Give a list of spans"),
        ('{"text": "tea", "spans": "[[0, 2"}', "which is not JSON"),
        ('{"text": "tea", "spans": [{"start": 0, "end": 2, "label": "x", "evidence": [1, 3]}]}', "outside its span"),
        ('{"text": "tea", "label": "x", "evidence": 1}', r"Give \[start, end\]"),
        ('{"text": "🙂 a b c", "spans": [{"start": 3, "end": 4, "label": "x", "text": "a"}]}', "own text is 'a'"),
        ('{"text": "tea", "label": [0, 1]}', "0 in a list of labels"),
        ('{"text": "tea", "label": {"x": 1.0}}', "a dict in `label`"),
        ('{"text": "tea pot", "labels": ["O", "B-X"]}', "tags beside `tokens`"),
        ('{"tokens": ["tea"], "ner_tags": [3]}', "has the tag 3. Give tags by name"),
        ('{"tokens": ["tea"], "ner_tags": ["O", "O"]}', "1 tokens and 2 tags"),
        ('{"text": "tea", "tokens": ["pot"], "tags": ["O"]}', "not in its text"),
        ('{"data": {"text": "tea"}, "annotations": [{"result": [{"type": "taxonomy"}]}]}', "of type 'taxonomy'"),
        ('{"data": {"text": "tea"}, "annotations": [1]}', "not as Label Studio writes them"),
        ('{"text": ["tea"], "label": "x"}', "a list in `text`"),
        ('{"text": "\\ud83d", "label": "x"}', "surrogate"),
        ('{"body": "tea", "label": "x"}', "has no `text`; it has `body`, `label`"),
        ('{"text": "tea", "lable": "x"}', "neither `label` nor `spans`"),
        ('{"Text": "tea", "TEXT": "tea", "label": "x"}', "Name the one you mean"),
        ('{"text": "tea", "label": "x"', "is not JSON"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, row, message):
    (tmp_path / "a.jsonl").write_text(f"{LINES}\n{row}\n{LINES}")
    with pytest.raises(InputError, match=rf"a\.jsonl, line 5 .*{message}"):
        read_corpus(tmp_path / "a.jsonl")


def test_lines_of_a_csv_file_count_those_inside_its_cells(tmp_path):
    (tmp_path / "a.csv").write_text('text,spans\n"one\ntwo",\ntea,"[[0, 9, ""x""]]"\n')
    with pytest.raises(InputError, match="line 4 has a span from 0 to 9"):
        read_corpus(tmp_path / "a.csv")


def test_a_document_too_long_for_memory_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 10**8)
    with pytest.raises(InputError, match=r"Document 0 needs .* Split it"):
        make_corpus([{"text": "." * 10**7, "label": "x"}])
