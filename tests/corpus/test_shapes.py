"""Each annotation tool's export gives the spans that were marked."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from uws_crop.corpus import make_corpus, read_corpus
from uws_crop.lab.errors import InputError

TEXT = "Mira Holt left Oslo"
TRIPLES = [[0, 9, "PER"], [15, 19, "LOC"]]
FOUND = [("PER", "Mira Holt"), ("LOC", "Oslo")]
SPANS = [{"start": start, "end": end, "label": label} for start, end, label in TRIPLES]
VALUES = [{"start": start, "end": end, "text": TEXT[start:end], "labels": [label]} for start, end, label in TRIPLES]
RESULTS = [{"type": "labels", "value": value} for value in VALUES]
OFFSETS = [{"start_offset": start, "end_offset": end, "label": label} for start, end, label in TRIPLES]
BIO = ["B-PER", "I-PER", "O", "B-LOC"]


def task(*annotations):
    return {"data": {"text": TEXT}, "annotations": list(annotations), "predictions": [{"result": RESULTS[:1]}]}


FLAT = {
    "Label Studio, short": {"text": TEXT, "label": VALUES},
    "doccano": {"text": TEXT, "label": TRIPLES},
    "doccano, older": {"text": TEXT, "labels": TRIPLES},
    "doccano, with relations": {"text": TEXT, "entities": OFFSETS, "relations": []},
    "Prodigy": {"text": TEXT, "spans": [*SPANS, SPANS[0] | {"label": "ORG", "answer": "reject"}], "answer": "accept"},
    "BIO": {"tokens": TEXT.split(), "ner_tags": BIO},
    "BIO, beside the text": {"text": TEXT, "tokens": TEXT.split(), "labels": BIO},
    "IOB1": {"tokens": TEXT.split(), "tags": ["I-PER", "I-PER", "O", "I-LOC"]},
    "BILOU": {"tokens": TEXT.split(), "tags": ["B-PER", "L-PER", "O", "U-LOC"]},
}
NESTED = {
    "Label Studio": task({"result": [*RESULTS, {"type": "relation"}]}, {"result": [], "was_cancelled": True}),
    "two who agree": task({"result": RESULTS}, {"result": RESULTS[::-1]}),
    "a ground truth": task({"result": RESULTS[:1]}, {"result": RESULTS, "ground_truth": True}),
}


def spans_of(corpus):
    tape = corpus.tape
    return [
        (corpus.labels[label], tape.tokens[start:end].tobytes().decode())
        for label, start, end in zip(tape.label, tape.start, tape.end, strict=True)
    ]


@pytest.mark.parametrize("tool", FLAT | NESTED)
def test_the_same_spans(tmp_path, tool):
    (tmp_path / "a.json").write_text(json.dumps([(FLAT | NESTED)[tool]]))
    assert spans_of(read_corpus(tmp_path / "a.json")) == FOUND


@pytest.mark.parametrize("tool", FLAT)
def test_the_same_spans_from_csv(tmp_path, tool):
    pd.DataFrame([FLAT[tool]]).to_csv(tmp_path / "a.csv")
    assert spans_of(read_corpus(tmp_path / "a.csv")) == FOUND


def test_columns_with_other_names():
    tagged = [{"words": TEXT.split(), "ner": BIO}, {"words": [], "ner": []}]
    assert spans_of(make_corpus(tagged, text_column="words", spans_column="ner")) == FOUND
    assert spans_of(make_corpus([{"text": TEXT, "ner": VALUES}], label_column="ner")) == FOUND
    assert spans_of(make_corpus([FLAT["doccano"]], spans_column="label")) == FOUND
    with pytest.raises(InputError, match="neither `sentiment` nor `spans`"):
        make_corpus([FLAT["doccano, with relations"]], label_column="sentiment")


def test_tags_keep_neighbouring_spans_apart():
    row = {"tokens": [*"abcde"], "tags": ["B-X", "B-X", "I-Y", "E-Y", "I-Y"]}
    assert spans_of(make_corpus([row])) == [("X", "a"), ("X", "b"), ("Y", "c d"), ("Y", "e")]


def test_annotations_that_disagree_are_refused():
    with pytest.raises(InputError, match="Document 0 has annotations that disagree"):
        make_corpus([task({"result": RESULTS}, {"result": RESULTS[:1]})])


@pytest.mark.parametrize(
    ("row", "labels"),
    [
        ({"label": ["news", "E-commerce"]}, ["news", "E-commerce"]),
        ({"label": '{"choices": ["news"]}'}, ["news"]),
        ({"label": "cafe\u0301"}, ["café"]),
        ({"label": "[PAD]"}, ["[PAD]"]),
        ({"accept": ["news"], "answer": "accept"}, ["news"]),
        ({"label": "news", "answer": "reject"}, []),
        ({"spans": SPANS, "answer": "ignore"}, []),
        ({"answer": "accept"}, []),
        (task({"result": [{"type": "choices", "value": {"choices": ["news"]}}]}), ["news"]),
        (task(), []),
    ],
)
def test_labels_of_the_whole_text(row, labels):
    corpus = make_corpus([{"text": TEXT} | row])
    assert spans_of(corpus) == [(label, TEXT) for label in labels]
    assert corpus.tape.tokens.tobytes().decode() == TEXT + "\n"


@pytest.mark.parametrize(("given", "labels"), [([0, -1, 2], "0 2"), ([-1, 1], "-1 1"), ([-1, 0, 1], "-1 0 1")])
def test_minus_one_is_no_label_unless_the_labels_are_signs(given, labels):
    assert make_corpus({"text": TEXT, "label": label} for label in given).labels == tuple(labels.split())


def test_a_file_that_names_its_classes(tmp_path):
    tags = {"_type": "List", "feature": {"_type": "ClassLabel", "names": ["O", "B-PER", "I-PER", "B-LOC"]}}
    features = {"ner_tags": tags, "label": {"_type": "ClassLabel", "names": ["sport", "news"]}}
    table = pa.table({"tokens": [TEXT.split()] * 2, "ner_tags": [[1, 2, 0, 3], [0] * 4], "label": [-1, 1]})
    noted = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(noted), tmp_path / "a.parquet")
    assert spans_of(read_corpus(tmp_path / "a.parquet", spans_column="ner_tags")) == [*FOUND, ("news", TEXT)]


def test_lists_as_numpy_prints_them():
    printed = {name: str(np.array(items)) for name, items in {"tokens": TEXT.split(), "tags": BIO}.items()}
    assert spans_of(make_corpus([printed])) == FOUND
    labels = ["price", "it's, good"]
    assert spans_of(make_corpus([{"text": "a", "label": str(np.array(labels))}])) == [(name, "a") for name in labels]
    for broken in np.array([0, 2]), np.array(SPANS), np.array(["a"] * 2000):
        with pytest.raises(InputError):
            make_corpus([{"text": TEXT, "label": str(broken)}])


def test_label_studios_short_form_has_a_row_for_each_annotation():
    first = {"id": 1, "annotator": 1, "annotation_id": 1, "text": TEXT, "label": VALUES}
    unmarked = {"id": 2, "annotator": 1, "annotation_id": 2, "text": TEXT}
    assert spans_of(make_corpus([first, unmarked, first | {"annotation_id": 3, "label": VALUES[::-1]}])) == FOUND
    with pytest.raises(InputError, match="disagrees"):
        make_corpus([first, first | {"annotation_id": 3, "label": VALUES[:1]}])
