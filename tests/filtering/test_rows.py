"""Files as people save them give the same rows, or a message that names the cause."""

import csv
import json
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from uws_crop.filtering.rows import read_rows
from uws_crop.lab.errors import InputError

TEXTS = ["one, two; three", 'she said "no"\nand left', "NA"]
PLAIN = 'id,text\n007,"one, two; three"\n8,"she said ""no""\nand left"\n9,NA\n'
JSON = "".join(json.dumps({"id": i, "text": text}) + "\n" for i, text in enumerate(TEXTS))
SAME = {
    "plain.csv": PLAIN,
    "BOM.CSV": "\ufeff" + PLAIN,
    "semicolons.csv": 'id;text\r\n007;"one, two; three"\r\n8;"she said ""no""\nand left"\r\n9;NA\r\n',
    "hint.csv": 'sep=;\nid;text\n007;"one, two; three"\n8;"she said ""no""\nand left"\n9;NA',
    "tabs.tsv": 'id\ttext\n007\tone, two; three\n8\t"she said ""no""\nand left"\n9\tNA\n',
    "title.csv": "Notes, March, all sites\n\n" + PLAIN,
    "case.csv": PLAIN.replace("id,text", "ID,Text "),
    "spaces.csv": 'id, text\n007, "one, two; three"\n8, "she said ""no""\nand left"\n9, NA\n',
    "empty rows.csv": "\n" + PLAIN.replace("\n9", "\n,\n\n9") + ",\n",
    "empty columns.csv": 'id,text,,\n007,"one, two; three",,\n8,"she said ""no""\nand left",,\n9,NA,,\n',
    "joined.csv": PLAIN.replace("\n9", "\nid,text\n9"),
    "plain.jsonl": JSON,
    "windows.jsonl": "\ufeff" + JSON.replace("}\n", "}\r\n\r\n"),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_texts(tmp_path, name):
    (tmp_path / name).write_bytes(SAME[name].encode())
    assert read_rows(tmp_path / name, ["text"]).column("text", "text_column") == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"id,text\n1,one, two\n", "line 2 has 3 cells, and the header on line 1 has 2"),
        ("a.csv", b'id,text\n1,ok\n2,"open\n3,next\n', "line 3 is not valid CSV"),
        ("a.csv", b"text,text\n1,2\n", "two columns named `text`"),
        ("a.csv", b"id,body\n1,a\n", "no column `text`; it has `id`, `body`. Set `text_column`"),
        ("a.csv", b"id,text\n1,caf\xe9\n", "line 2 is not UTF-8"),
        ("a.csv", b"id,text\n", "no rows"),
        ("a.jsonl", b"", "no rows"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3 is not JSON"),
        ("a.json", b'[{"text": "a"}]', "line 1 is not a JSON object"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "line 2 has no `text`"),
        ("a.jsonl", b'{"Text": "a", "TEXT": "b"}', "Name the one you mean"),
        ("a.parquet", b"PAR1 cut short", "Cannot read"),
        ("a.xlsx", b"", r"must be one \.jsonl"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_rows(tmp_path / name, ["text"]).column("text", "text_column")


@given(
    st.lists(st.text(st.characters(codec="utf-8")), min_size=1, max_size=5),
    st.sampled_from(["csv", "jsonl", "parquet"]),
)
def test_any_text_comes_back_out_unchanged(texts, suffix):
    records = [{"n": str(n), "text": text} for n, text in enumerate(texts)]
    with tempfile.TemporaryDirectory() as folder:
        source, kept = Path(folder, f"in.{suffix}"), Path(folder, f"out.{suffix}")
        if suffix == "parquet":
            pq.write_table(pa.Table.from_pylist(records), source)
        elif suffix == "jsonl":
            source.write_bytes("\n".join(json.dumps(record, ensure_ascii=False) for record in records).encode())
        else:
            with source.open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows([("n", "text"), *(record.values() for record in records)])
        odd = list(range(len(texts)))[::2]
        rows = read_rows(source, ["text"])
        quoted = rows.write(odd, kept, numbered=True)
        assert read_rows(rows.outputs(kept)[-1], ["text"]).records == [{"id": n} | records[n] for n in odd]
        written = zip(read_rows(kept, ["text"]).column("text", ""), texts[::2], strict=True)
        changed = [new == f"'{old}" for new, old in written if new != old]
        assert changed == [True] * quoted


def test_no_cell_of_a_kept_csv_file_is_a_formula(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=A1", " =A1", "- a list item", "-1\n+A1"]
    plain = ["-3.5", "+1e-4", "-", "a=b", "'tis", ""]
    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("=name", "text"), *(("x", text) for text in formulas + plain)])
    rows = read_rows(tmp_path / "in.csv", ["text"])
    assert rows.write(range(len(rows)), tmp_path / "kept.csv", numbered=False) == 1 + len(formulas)
    kept = read_rows(tmp_path / "kept.csv", ["text"])
    assert kept.names == ["'=name", "text"]
    assert kept.column("text", "") == [f"'{text}" for text in formulas] + plain
    assert read_rows(tmp_path / "kept.jsonl").records == rows.records
