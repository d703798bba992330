"""The cleaning study runs, and its records bear out its write-up."""

from functools import partial
from pathlib import Path

import pytest
from transformers import GPT2Config, GPT2LMHeadModel

from uws_crop.studies import cleaning
from uws_crop.studies.cleaning import answers
from uws_crop.studies.cleaning.wordnet import WORDNET


@pytest.mark.skipif(not Path(WORDNET).exists(), reason="needs Debian's wordnet-base")
def test_the_answers_and_the_timing_run_with_a_tiny_model(monkeypatch):
    monkeypatch.setattr(answers, "_model", lambda _: GPT2LMHeadModel(GPT2Config(n_embd=2, n_layer=1, n_head=1)).eval())
    monkeypatch.setattr(answers, "find_wrong_rows", partial(answers.find_wrong_rows, steps=2))
    swapped = cleaning.run(answers.Answers(wrong=0.2, pool=20, test=4))
    rules = swapped["result"]["rules"]
    assert (rules["oracle"]["dropped"], rules["oracle"]["f1"], rules["trimmed loss"]["dropped"]) == (0.2, 1, 0.4)
    assert rules["ours"] == rules["all rows"]  # a model that knows nothing
    assert len(cleaning.verdicts({"speed": {0: cleaning.run(answers.Speed(rows=4))}})) == 2
