"""Whatever wrote a file, the reader gives the rows that were written, or an error."""

import csv
import json
import tempfile
import tracemalloc
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from uws_crop.lab.errors import InputError
from uws_crop.lab.reading.rows import RowFile

TEXTS = ["Café €3, “to go”", ' she said "no"\nand left', "NA", "=1+1", "007", "text"]
ROWS = [{"text": text, "label": f"n{n}"} for n, text in enumerate(TEXTS)]
TABLE = pd.DataFrame(ROWS)


def rows_of(path):
    return [row for _, row in RowFile(Path(path), "data", ["text"])]


def json_lines(table, path):
    table.to_json(path, orient="records", lines=True)


def zstd(path):
    with pa.output_stream(path, compression="zstd") as file:
        file.write(TABLE.to_json(orient="records", lines=True).encode())


def shards(path):
    path.mkdir()
    for part, rows in {"2": TABLE[:2], "9": TABLE[:0], "10": TABLE[2:]}.items():
        rows.to_parquet(path / f"train-{part}.parquet")
    for name in "README.md", "_SUCCESS", ".gitattributes":
        (path / name).write_text("Not rows.")


def saved_to_disk(path):
    path.mkdir()
    for name, rows in {"data-0.arrow": ROWS[:2], "data-1.arrow": ROWS[2:], "cache-0.arrow": ROWS}.items():
        table = pa.Table.from_pylist(rows)
        with pa.ipc.new_stream(path / name, table.schema) as file:
            file.write_table(table)
    (path / "state.json").write_text(json.dumps({"_data_files": [{"filename": f"data-{n}.arrow"} for n in (0, 1)]}))


WRITERS = {
    **dict.fromkeys(["a.jsonl.gz", "a.json.bz2", "a.ndjson.xz"], lambda path: json_lines(TABLE, path)),
    **dict.fromkeys(["a.json", "array.json.gz"], lambda path: TABLE.to_json(path, orient="records", indent=2)),
    **dict.fromkeys(["a.csv.gz", "a.csv.zip"], lambda path: TABLE.to_csv(path, index=False)),
    "powershell.json": lambda path: path.write_text(json.dumps(ROWS, ensure_ascii=False), "utf-16"),
    "a.jsonl.zst": zstd,
    "unicode.txt": lambda path: TABLE.to_csv(path, index=False, sep="\t", encoding="utf-16"),
    "windows.csv": lambda path: TABLE.to_csv(path, index=False, sep=";", encoding="cp1252"),
    "a.xlsx": lambda path: TABLE.to_excel(path, index=False, startrow=2),
    "shards": shards,
    "saved": saved_to_disk,
}


@pytest.mark.parametrize("name", WRITERS)
def test_the_same_rows(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert rows_of(tmp_path / name) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", "text,type,lang\nMorning,text,en\nPagi,text,id\n", ["Morning", "Pagi"]),
        ("a.csv", "text\nfirst\ntext\nlast\n", ["first", "text", "last"]),
        ("a.csv", 'text,"city, state"\n  indented,x\n', ["  indented"]),
        ("a.tsv", "text\nOne, two\n", ["One, two"]),
        ("a.tsv", 'text\tn\n"Hello"\t1\n', ['"Hello"']),
        ("a.tsv", 'text\tn\n"Good.\t1\nA 5" nail\t2\nGo."\t3\n', ['"Good.', 'A 5" nail', 'Go."']),
    ],
)
def test_no_row_or_character_is_lost_to_a_guess(tmp_path, name, content, texts):
    (tmp_path / name).write_text(content)
    assert [row["text"] for row in rows_of(tmp_path / name)] == texts


@given(
    st.lists(st.text('a é",;|\t\n\r', max_size=6), min_size=1, max_size=5),
    st.sampled_from(",;|\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_wrote_is_read_back(texts, separator, quoting):
    rows = [{"n": str(n), "text": text} for n, text in enumerate(texts)]
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "a.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, delimiter=separator, quoting=quoting)
            writer.writerows([rows[0].keys(), *(row.values() for row in rows)])
        try:
            assert rows_of(file.name) == rows
        except InputError as error:
            assert separator == "\t" and "one row or several" in str(error)


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_is_read_as_json_reads_it(tmp_path, indent):
    rows = [{"text": '"], \ud83d' * (n * 7919 % 20_000), "id": 2**70 + n, "x": [float("inf"), 0.1]} for n in range(20)]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=indent))
    assert rows_of(tmp_path / "a.json") == rows


def test_a_workbook_gives_the_one_sheet_that_has_the_columns(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Exported today"])
    sheet = book.create_sheet("train")
    for row in ["Reviews"], ["text", "stars"], ["One_x000D_\ntwo", 4], [], ["Three"]:
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    assert rows_of(tmp_path / "a.xlsx") == [{"text": "One\r\ntwo", "stars": 4}, {"text": "Three", "stars": None}]
    book.copy_worksheet(sheet).title = "test"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="the sheets `train`, `test`"):
        rows_of(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    ("other", "message"),
    [("test-0.jsonl", "several splits"), ("train-1.jsonl.7z", "several formats"), ("more/a.jsonl", "folders `more`")],
)
def test_a_folder_that_is_not_one_data_set_is_refused(tmp_path, other, message):
    for path in tmp_path / "train-0.jsonl", tmp_path / other:
        path.parent.mkdir(exist_ok=True)
        json_lines(TABLE, path)
    with pytest.raises(InputError, match=message):
        rows_of(tmp_path)
    assert rows_of(tmp_path / "train-*.jsonl") == ROWS


def test_the_digest_and_the_places_cover_every_shard(tmp_path):
    for part in "ab":
        json_lines(TABLE, tmp_path / f"{part}.jsonl")
    file = RowFile(tmp_path, "data")
    places = [file.where(number) for number, _ in list(file)]
    assert places == [f"{tmp_path / part}.jsonl, line {line}" for part in "ab" for line in range(1, 7)]
    before = file.digest()
    json_lines(TABLE[::-1], tmp_path / "b.jsonl")
    assert file.digest() != before


@pytest.mark.parametrize("name", ["a.json", "a.jsonl.gz", "a.csv.gz"])
def test_a_file_is_streamed(tmp_path, name):
    table = pd.DataFrame({"text": ["é" + "tea " * 2000] * 1000})
    path = tmp_path / name
    table.to_csv(path) if "csv" in name else table.to_json(path, orient="records", lines="jsonl" in name)
    tracemalloc.start()
    count = sum(1 for _ in RowFile(path, "data", ["text"]))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 1000 and peak < 2_000_000  # of eight million characters


def test_a_folder_that_lacks_a_shard_is_refused(tmp_path):
    for number in 0, 2:
        json_lines(TABLE, tmp_path / f"train-0000{number}-of-00003.jsonl")
    (tmp_path / "~$open.xlsx").touch()
    with pytest.raises(InputError, match="2 of 3 shards"):
        rows_of(tmp_path)
    assert rows_of(tmp_path / "*") == 2 * ROWS
