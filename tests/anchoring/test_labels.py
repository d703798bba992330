"""A label means the same on every corpus, however each one numbers it."""

import copy

import pytest
import torch
from torch import nn

from uws_crop.anchoring import Anchor, Windows, collate, weigh_spans
from uws_crop.corpus import make_corpus
from uws_crop.lab.errors import InputError
from uws_crop.probes.fragments import fragment_lean, span_margin


def corpus_of(*labels):
    return make_corpus([{"text": label[0] * 5, "label": label} for label in labels] * 9)


TRAIN, HELD_OUT = corpus_of("food", "law", "weather"), corpus_of("law", "weather")
LAWS = ["law", TRAIN.label("law"), HELD_OUT.label("law"), copy.deepcopy(TRAIN.label("law"))]


def perfect(label):
    """An anchor on a model that reads 1 on law, and −1 on everything else."""
    model = nn.Sequential(nn.Embedding.from_pretrained(-torch.ones(256, 1)))
    model[0].weight[ord("l")] = 1
    return Anchor(model, "0", {label: [1]})


@pytest.mark.parametrize("anchored", LAWS)
@pytest.mark.parametrize("asked", LAWS)
def test_a_name_and_any_corpus_number_for_it_are_one_label(anchored, asked):
    anchor = perfect(anchored)
    for corpus in (TRAIN, HELD_OUT):
        anchor.check(corpus.tape, window=8)
        probe = (anchor.cosines_of(asked), corpus.tape, asked, 4)
        assert (span_margin(*probe), fragment_lean(*probe)) == (2, -1)
        batch = collate(list(Windows(corpus.tape, 8, fresh=False)))
        visits, ids = batch["visits"], batch["input_ids"]
        laws = (ids[visits.row, visits.origin + visits.first] == ord("l")).sum()
        assert anchor.count(visits, batch["attention_mask"])[0] == laws > 0
    mask = torch.ones(1, 4)
    spans = [[(0, 1, asked), (1, 2, TRAIN.label("food")), (2, 3, HELD_OUT.label("weather"))]]
    assert anchor.count(weigh_spans(spans, mask).visits, mask)[0] == 1


def test_a_label_that_a_corpus_lacks_is_refused_by_name():
    with pytest.raises(InputError, match="No span has the label 'food'"):
        span_margin(perfect("law").cosines_of("law"), HELD_OUT.tape, TRAIN.label("food"), window=4)
    with pytest.raises(InputError, match="'weather' is not anchored"):
        perfect(TRAIN.label("law")).suppress(HELD_OUT.label("weather"))


def test_a_corpus_number_is_still_a_number_and_is_saved_by_name(tmp_path):
    law = TRAIN.label("law")
    assert law == 1 and f"pull_kept/{law}" == "pull_kept/1" and (TRAIN.tape.label == law).sum() == 9
    anchor, mask = perfect(law), torch.ones(1, 4)
    assert anchor.count(weigh_spans([[(0, 2, 1), (2, 4, 0)]], mask).visits, mask)[0] == 1
    anchor.save(tmp_path)
    assert Anchor.load(tmp_path, anchor.model).labels == ["law"]
