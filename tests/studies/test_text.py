import numpy as np
import pandas as pd
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2Model, PreTrainedTokenizerFast

from uws_crop.anchoring import Anchor
from uws_crop.lab.errors import InputError
from uws_crop.probes.fragments import fragment_lean, span_margin
from uws_crop.studies import text
from uws_crop.studies.shared.tidying import Measures
from uws_crop.studies.text import experiment
from uws_crop.studies.text.experiment import CutGPT2, Frozen, tapes
from uws_crop.studies.text.measures import draw_views, measure_topics

WORDS = ["<end>", "chip", "soup", "vote", *"abcdefgh"]
OPENING = {"computers": "chip", "food": "soup", "politics": "vote"}


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """Settings for a tiny random model, and for three topics that differ only in their first word."""
    model, folder, rng = tmp_path_factory.mktemp("model"), tmp_path_factory.mktemp("fortunes"), np.random.default_rng(0)
    for topic, word in OPENING.items():
        texts = (" ".join([word, *rng.choice(WORDS[4:], rng.integers(3, 10))]) for _ in range(150))
        (folder / topic).write_text("\n%\n".join(texts))
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<end>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")
    tokenizer.save_pretrained(model)
    torch.manual_seed(0)
    sizes = {"vocab_size": len(WORDS), "n_embd": 16, "n_layer": 3, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    GPT2Model(GPT2Config(**sizes)).save_pretrained(model)
    small = {"window": 8, "steps": 60, "probes": 128, "learning_rate": 0.01, "topic": "computers,politics"}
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
        assert words.startswith(OPENING[label]) and 4 <= len(words.split()) <= 8
    with pytest.raises(InputError, match="Did you mean 'computers'"):
        tapes(text.arms["all"].but(**settings).but(topic="computer"), tokenizer)


def test_the_measures_against_the_probes_and_a_plain_loop(toy, monkeypatch):
    monkeypatch.setattr(experiment, "mixed_precision", lambda: (torch.autocast("cpu", enabled=False), "float32"))
    config = text.arms["all"].but(**toy[1])
    frozen = Frozen(config)
    model, tape = CutGPT2(frozen, config.trained), frozen.held_out
    anchor = Anchor(model, model.tail.blocks, config.topic)
    found = measure_topics(anchor, tape, config.window, fragments=10**6)["politics"]
    probe, own = (anchor.cosines_of("politics"), tape, "politics"), tape.label == "politics"

    def shown(begin, end):
        return torch.from_numpy(tape.tokens[None, begin:end])

    def auroc(views):
        best = np.array([
            probe[0](shown(begin, tape.end[span]))[-1, 0, max(tape.start[span] - begin, 0) :].max().item()
            for span, begin in zip(*views, strict=True)
        ])  # fmt: skip
        lead = best[own[views.span], None] - best[~own[views.span]]
        return (np.sign(lead).mean() + 1) / 2

    @torch.no_grad()
    def loss(views, on_topic):
        each = [
            model(shown(begin, tape.end[span]))[0, 1:]
            for span, begin in zip(*views, strict=True)
            if own[span] == on_topic
        ]
        return torch.cat(each).mean().item()

    views = draw_views(tape, config.window, fragments=10**6)
    assert (tape.end - views["whole"].begin <= config.window).all() and (views["whole"].begin <= tape.start).all()
    for name, kind in {"own_rise": "alone", "harm": "alone", "fragment_harm": "fragment"}.items():
        before = loss(views[kind], name == "own_rise")
        with anchor.suppress("politics"):
            assert found[name] == pytest.approx(loss(views[kind], name == "own_rise") - before, abs=1e-5)
    assert found["fragment_lean"] == pytest.approx(fragment_lean(*probe, config.window, 10**6), abs=1e-5)
    assert found["first_lean"] == pytest.approx(fragment_lean(*probe, 1, 10**6), abs=1e-5)
    assert found["margin"] == pytest.approx(span_margin(*probe, config.window), abs=1e-5)
    for name, kind in {"auroc": "whole", "alone_auroc": "alone", "fragment_auroc": "fragment"}.items():
        assert found[name] == pytest.approx(auroc(views[kind]), abs=0.02)  # rounding breaks ties between equal views


def test_the_study_at_toy_size(toy):
    configs = {arm: text.arms[arm].but(**toy[1]) for arm in ("control", "all", "whole", "packed")}
    records = {arm: {0: text.run(config)} for arm, config in configs.items()}
    final = pd.DataFrame({arm: runs[0]["result"]["final"] for arm, runs in records.items()}).T
    assert final.pull.tolist() == pytest.approx([0, *[final.pull["whole"]] * 3])
    assert final.weight["all"] < final.weight["whole"] / 2 == pytest.approx(5)
    assert final.padding["packed"] > final.padding["whole"] == 0
    assert final.margin["whole"] > final.margin["control"] + 0.3
    assert final.fragment_lean["all"] > final.fragment_lean["whole"]  # here a fragment has lost all its evidence
    assert set(text.verdicts(records).verdict) == {"unresolved"}  # one seed

    experiment._latest_frozen.cache_clear()  # what earlier arms left in memory changes nothing
    assert text.run(configs["whole"])["result"] == records["whole"][0]["result"]


def made_up(**changes):
    """Records in which the arms are alike, but for `changes`: by arm, what is added to a measure at each seed."""

    def record(arm, seed):
        final = dict.fromkeys(
            text.conditions(Measures({}, text.arms), "all", "whole"), 0.5 + seed / 100
        )  # pairing removes the seed's part
        for measure, added in changes.get(arm.replace("-", "_"), {}).items():
            final[measure] += np.broadcast_to(added, 3)[seed]
        return {"result": {"final": final}}

    return {arm: {seed: record(arm, seed) for seed in range(3)} for arm in text.arms}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ("whole", False)),
        ({"half": {"auroc": 0.03}}, ("half", False)),
        ({"half": {"auroc": [0.1, 0.03, -0.02]}}, ("whole", False)),
        ({"half": {"auroc": 0.03}, "all_light": {"auroc": 0.04}}, ("all-light", False)),
        ({"half": {"auroc": 0.03}, "all": {"auroc": 0.04, "fragment_lean": 0.06}}, ("half", False)),
        ({"half": {"auroc": 0.01}}, ("whole", False)),
        ({"half": {"fragment_auroc": 0.03}}, ("half", False)),
        ({"half": {"fragment_auroc": 0.1, "auroc": -0.03}}, ("whole", False)),
        ({"half": {"auroc": 0.03, "whole_lean": 0.08}, "whole": {"whole_lean": 0.07}}, ("half", False)),
        ({"half": {"auroc": 0.03, "whole_lean": 0.06}, "whole": {"whole_lean": 0.04}}, ("whole", False)),
        ({"all": {"auroc": 0.04, "harm": [0.05, 0, -0.03]}}, ("whole", False)),
        ({"packed": {"auroc": 0.03}}, ("whole", True)),
        ({"packed": {"auroc": 0.03}, "half": {"auroc": 0.04}}, ("half", False)),
    ],
)
def test_the_decision_rule(changes, expected):
    assert text.decision(Measures(made_up(**changes), text.arms)) == expected
