"""Files as people save them give the same rows, or a message that names the cause."""

import csv
import gzip
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from uws_crop.filtering.config import Filter
from uws_crop.filtering.layout import check_data
from uws_crop.filtering.rows import Rows
from uws_crop.filtering.writing import outputs, write_rows
from uws_crop.lab.errors import InputError
from uws_crop.lab.reading.rows import RowFile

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
    "quoted.tsv": '"id"\t"text"\n7\t"one, two; three"\n8\t"she said ""no""\nand left"\n9\t"NA"\n',
    "details.csv": "# Exported: today\n# Source: here\n" + PLAIN,
    "array.json": json.dumps([{"text": text} for text in TEXTS], indent=2),
    "plain.jsonl": JSON,
    "windows.jsonl": "\ufeff" + JSON.replace("}\n", "}\r\n\r\n"),
}


def texts_of(path):
    return list(Rows(path, ["text"]).column("text", "text_column"))


def write(rows, numbers, path, numbered):
    return write_rows(rows, np.isin(range(len(rows)), numbers), path, numbered)


@pytest.mark.parametrize("name", SAME)
def test_the_same_texts(tmp_path, name):
    (tmp_path / name).write_bytes(SAME[name].encode())
    assert texts_of(tmp_path / name) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"id,text\n1,one, two\n", "line 2 has 3 cells, and the header on line 1 has 2"),
        ("a.csv", b'id,text\n1,ok\n2,"open\n3,next\n', "line 3 is not valid CSV"),
        ("a.csv", b"text,text\n1,2\n", "two columns named `text`"),
        ("a.csv", b"id,body\n1,a\n", "no column `text`; it has `id`, `body`. Set `text_column`"),
        ("a.csv", "id,text\n1,Привет, как дела у вас\n".encode("cp1251"), "line 2 is not UTF-8"),
        ("a.csv", b"id,text\n1,caf\xc3\xa9\n2,caf\xe9\n", "line 3 is not UTF-8"),
        ("a.jsonl", b'{"text": "caf\xe9"}', "line 1 is not UTF-8"),
        ("a.csv", b"id,text\n1,a\nid,text\n2,b\n", "line 3 repeats the header"),
        ("a.csv", b"body,kind\nHello,text\nBye,text\n", "no column `text`; it has `body`, `kind`"),
        ("a.csv", b"body\nHello\ntext\nBye\n", "no column `text`; it has `body`"),
        ("a.csv", b"text\nDear Sir,\n", "line 2 has 2 cells"),
        ("a.tsv", b'text\tid\n"Good.\t1\nDull.\t2\nGo."\t3\n', "line 2 opens a quotation that closes on line 4"),
        ("a.csv.gz", gzip.compress(PLAIN.encode(), mtime=0)[:-12], "Cannot read"),
        ("a.json", b'[{"text": "a"}, {"text": "b', "not one JSON array"),
        ("a.json", b'[{"text": "a"}]\n[{"text": "b"}]', "not one JSON array"),
        ("a.json", b'{"rows": [{"text": "a"}]}', "no column `text`; it has `rows`"),
        ("a.csv", b"id,text\n", "no rows"),
        ("a.jsonl", b"", "no rows"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3 is not JSON"),
        ("a.json", b'[{"text": "a"}, "b"]', "row 1 is not a JSON object"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "line 2 has no `text`"),
        ("a.jsonl", b'{"Text": "a", "TEXT": "b"}', "Name the one you mean"),
        ("a.parquet", b"PAR1 cut short", "Cannot read"),
        ("a.xlsx", b"", "Cannot read"),
        ("a.xls", b"", r"must be a file that ends in \.jsonl"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        texts_of(tmp_path / name)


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
        rows = Rows(source, ["text"])
        quoted = write(rows, odd, kept, numbered=True)
        assert list(Rows(outputs(rows, kept)[-1], ["text"])) == [{"id": n} | records[n] for n in odd]
        written = zip(texts_of(kept), texts[::2], strict=True)
        changed = [new == f"'{old}" for new, old in written if new != old]
        assert changed == [True] * quoted


def test_no_cell_of_a_kept_csv_file_is_a_formula(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=A1", " =A1", "- a list item", "-1\n+A1"]
    plain = ["-3.5", "+1e-4", "-", "a=b", "'tis", ""]
    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("=name", "text"), *(("x", text) for text in formulas + plain)])
    rows = Rows(tmp_path / "in.csv", ["text"])
    assert write(rows, range(len(rows)), tmp_path / "kept.csv", numbered=False) == 1 + len(formulas)
    kept = Rows(tmp_path / "kept.csv", ["text"])
    assert kept.names == ["'=name", "text"]
    assert list(kept.column("text", "")) == [f"'{text}" for text in formulas] + plain
    assert list(Rows(tmp_path / "kept.jsonl")) == list(rows)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("suffix", "content"), [(".csv", "text;n\r\nCafé €3;1,5\r\n"), (".txt", 'text\tn\r\nA 5" crêpe\t1\r\n')]
)
def test_keeping_every_row_of_a_spreadsheet_gives_the_same_bytes(tmp_path, encoding, suffix, content):
    source, kept = tmp_path / f"in{suffix}", tmp_path / f"kept{suffix}"
    source.write_bytes(content.encode(encoding))
    write(Rows(source, ["text"]), [0], kept, numbered=False)
    assert kept.read_bytes() == source.read_bytes()


@given(st.text("a1 ,,\n\n\r\x1f", max_size=12), st.sampled_from(["text", "text,a", "Title\n\ntext,a,"]))
def test_a_table_with_no_quotes_is_held_as_it_is_streamed(body, header):
    def outcome(read):
        try:
            return read()
        except InputError as error:
            return str(error)

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "a.csv")).write_bytes(f"{header}\n{body}".encode())
        held = outcome(lambda: list(zip((rows := Rows(path, ["text"])).lines, rows, strict=True)))
        assert held == outcome(lambda: list(RowFile(path, "data", ["text"])))


def test_an_array_is_kept_as_an_array(tmp_path):
    (tmp_path / "in.json").write_text(SAME["array.json"])
    write(Rows(tmp_path / "in.json"), [0, 2], tmp_path / "kept.json", numbered=False)
    assert json.loads((tmp_path / "kept.json").read_text()) == [{"text": TEXTS[0]}, {"text": TEXTS[2]}]


def test_shards_are_kept_as_one_file_with_their_schema(tmp_path):
    (tmp_path / "data").mkdir()
    for part, note in enumerate([None, "late"]):
        table = pa.table({"text": [TEXTS[part]], "note": [note]}).replace_schema_metadata({"made": "today"})
        pq.write_table(table, tmp_path / f"data/part-{part}.parquet")
    rows = Rows(tmp_path / "data")
    write(rows, [0, 1], kept := tmp_path / f"kept{rows.file.suffix}", numbered=False)
    assert pq.read_table(kept).to_pydict() == {"text": TEXTS[:2], "note": [None, "late"]}
    assert pq.read_schema(kept).metadata == {b"made": b"today"}


def test_columns_are_checked_from_the_first_row_and_without_torch(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "a", "text": "b"}\nnever read')
    config = Filter(data=tmp_path / "a.jsonl", model="unused", basis="unused")
    assert check_data(config).loss == "causal_lm"
    with pytest.raises(InputError, match="Set `completion_column`"):
        check_data(config.but(loss="completion"))
    code = "import sys, uws_crop.filtering.layout, uws_crop.corpus; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
