"""A classifier gets the classes and the numbers that the file means."""

import json
import time
import timeit
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from uws_crop.filtering.classes import labels_in, model_classes
from uws_crop.filtering.config import Filter
from uws_crop.filtering.features import feature_names, features_in
from uws_crop.filtering.rows import Rows
from uws_crop.lab.errors import InputError

CONFIG = Filter(data="unused", model="unused", basis="unused", loss="classification", feature_columns="x*")
NLI = {"CONTRADICTION": 0, "NEUTRAL": 1, "ENTAILMENT": 2}


def features(rows):
    return np.stack(list(features_in(rows, feature_names(rows, CONFIG), np.float32)))


@pytest.fixture
def classes_of(tmp_path):
    def read(labels, label2id, names=None, **columns):
        names_of = {"label": {"_type": "ClassLabel", "names": names}} if names else {}
        noted = {"huggingface": json.dumps({"info": {"features": names_of}})}
        pq.write_table(pa.table({"label": labels, **columns}).replace_schema_metadata(noted), tmp_path / "a.parquet")
        return model_classes(labels_in(Rows(tmp_path / "a.parquet"), "label"), len(label2id), label2id).tolist()

    return read


def test_the_names_of_the_classes_decide(classes_of):
    names = ["entailment", "neutral", "contradiction"]
    assert classes_of([0, 1, 2, -1], NLI, names) == [2, 1, 0, -1]
    assert classes_of([0, 1, -1], {f"LABEL_{n}": n for n in range(3)}, names) == [0, 1, -1]
    assert classes_of([1, 2], {"1": 0, "2": 1, "3": 2}, ["1", "2", "3"]) == [1, 2]
    assert classes_of([1, 2], {"1": 0, "2": 1, "3": 2}) == [0, 1]
    with pytest.raises(InputError, match="row 1 has the label 'not_entailment'"):
        classes_of([0, 1], NLI, ["entailment", "not_entailment"])


def test_rows_with_no_label(classes_of):
    assert classes_of([0, -1, None, 2], NLI) == [0, -1, -1, 2]
    assert classes_of([["neutral"], []], NLI) == [1, -1]
    assert classes_of([1, 1, 1], NLI, answer=["accept", "reject", "ignore"]) == [1, -1, -1]


def test_minus_one_that_may_be_a_class_is_never_dropped(classes_of):
    assert classes_of([-1, 1], {"-1": 0, "1": 1}) == [0, 1]
    for labels, label2id in ([-1, 1], {"bad": 0, "good": 1}), ([-1, 0, 1], NLI):
        with pytest.raises(InputError, match="could be a class or mean no label"):
            classes_of(labels, label2id)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("x1;note;x2\n1,750;Yes.;-7\n", [1.75, -7]),
        ("x1\tx2\n1,750\t-7,5\n", [1.75, -7.5]),
        ('x1,x2\n"1,75",-7\n', [1.75, -7]),
        ('note,x1,x2\n"Two\nlines #",1.75,-7e0\n', [1.75, -7]),
        ('x1;x2\n"[1, 2]";0,5\n', [1, 2, 0.5]),
        ('x1,x2\n"1,750",7\n', "has '1,750' in `x1`"),
        ("x1;x2\n1,750;7.5\n", "has '1,750' in `x1`"),
        ("x1,x2\n1,2\n3,nan\n", "line 3 has 'nan' in `x2`"),
        ("x1,note\n1,a\n,b\n", "line 3 has '' in `x1`"),
    ],
)
def test_numbers_as_spreadsheets_write_them(tmp_path, content, expected):
    (tmp_path / "a.csv").write_text(content)
    rows = Rows(tmp_path / "a.csv")
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            features(rows)
    else:
        assert features(rows).tolist() == [expected]


def test_a_table_of_numbers_costs_about_what_it_costs_pandas(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "a.csv"
    pixels = rng.integers(256, size=(500, 784)) * (rng.random((500, 784)) < 0.2)
    pd.DataFrame(pixels).add_prefix("x").assign(label=0).to_csv(path, index=False)

    def read():
        rows = Rows(path, ["label"])
        return np.fromiter(
            features_in(rows, feature_names(rows, CONFIG), np.float32), (np.float32, 784), 500
        ), model_classes(labels_in(rows, "label"), 10, {})

    def seconds(function):
        return min(timeit.repeat(function, timer=time.process_time, repeat=3, number=1))

    assert seconds(read) < 5 * seconds(lambda: pd.read_csv(path))
    tracemalloc.start()
    found, _ = read()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (found == pixels).all() and peak < 5 * path.stat().st_size
