import numpy as np
import pandas as pd
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2Model, PreTrainedTokenizerFast

from uws_crop.lab.errors import InputError
from uws_crop.studies import text
from uws_crop.studies.text import tapes

WORDS = ["<end>", "chip", "soup", *"abcdefgh"]


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """Settings for a tiny random model, and for two topics that differ only in their first word."""
    model, folder, rng = tmp_path_factory.mktemp("model"), tmp_path_factory.mktemp("fortunes"), np.random.default_rng(0)
    for topic, word in {"computers": "chip", "food": "soup"}.items():
        texts = (" ".join([word, *rng.choice(WORDS[3:], rng.integers(3, 10))]) for _ in range(150))
        (folder / topic).write_text("\n%\n".join(texts))
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<end>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")
    tokenizer.save_pretrained(model)
    torch.manual_seed(0)
    sizes = {"vocab_size": len(WORDS), "n_embd": 16, "n_layer": 3, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    GPT2Model(GPT2Config(**sizes)).save_pretrained(model)
    small = {"window": 8, "steps": 60, "probes": 32, "learning_rate": 0.01}
    return tokenizer, small | {"model": str(model), "folder": str(folder), "others": ["food"]}


def test_spans_are_the_texts_and_none_is_on_both_tapes(toy):
    tokenizer, settings = toy
    train, held_out = (
        {
            tokenizer.decode(tape.tokens[start:end]): label
            for start, end, label in zip(tape.start, tape.end, tape.label, strict=True)
        }
        for tape in tapes(text.arms["all"].but(**settings), tokenizer)
    )
    assert not train.keys() & held_out.keys() and len(held_out) == (len(train) + len(held_out)) // 5
    for words, label in (train | held_out).items():
        assert words.startswith("chip" if label == "computers" else "soup") and 4 <= len(words.split()) <= 8
    with pytest.raises(InputError, match="Did you mean 'computers'"):
        tapes(text.arms["all"].but(**settings, topic="computer"), tokenizer)


def test_the_study_at_toy_size(toy):
    records = {arm: {0: text.run(config.but(**toy[1]))} for arm, config in text.arms.items()}
    final = pd.DataFrame({arm: runs[0]["result"]["final"] for arm, runs in records.items()}).T
    assert final.pull["control"] == 0 and final.pull["all"] == 5
    assert final.pull["all-matched"] == pytest.approx(final.pull["whole"], rel=0.15)
    assert final.margin["whole"] > final.margin["control"] + 0.3
    assert final.fragment_lean["all"] > final.fragment_lean["whole"] + 0.05  # here a fragment has lost all its evidence
    assert set(text.verdicts(records).verdict) == {"unresolved"}  # one seed


def test_gates_read_paired_differences():
    levels = {"control": (0, 0), "all": (0.3, 0.5), "all-matched": (0.1, 0.5), "whole": (0.1, 0.46)}

    def record(lean, margin, seed):
        shared = {"whole_lean": 0, "val_loss": 3 + seed}  # large differences between seeds, which pairing removes
        return {"result": {"final": shared | {"fragment_lean": lean + seed, "margin": margin}}}

    records = {arm: {seed: record(*level, seed) for seed in range(3)} for arm, level in levels.items()}
    records["all-matched"] = {seed: record(lean, 0.5, seed) for seed, lean in enumerate([0.05, 0.1, 0.2])}
    expected = ["met", "met", "unresolved", "met", "not met", "met", "met"]
    assert text.verdicts(records).verdict.tolist() == expected
    del records["control"]
    assert text.verdicts(records).measured["T1"] == "(not run)"
