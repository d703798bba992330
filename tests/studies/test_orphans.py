from itertools import product

import pytest
import torch
from chatting import make_tokenizer
from commands import ROOT
from transformers import GPT2Config, GPT2Model

from uws_crop.lab.errors import InputError
from uws_crop.lab.reading.chats import ChatReader
from uws_crop.lab.sweeps.study import read_study
from uws_crop.studies import orphans
from uws_crop.studies.orphans.experiment import Answerer, measure, split
from uws_crop.studies.orphans.pairs import read_definitions
from uws_crop.studies.shared.tidying import Measures

TOKENIZER = make_tokenizer()


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """Settings for a tiny random model, and a dictionary in WordNet's format."""
    model, folder = tmp_path_factory.mktemp("model"), tmp_path_factory.mktemp("wordnet")
    words = ["".join(letters) for letters in product("abc", repeat=4)]
    for part, own in {"noun": words, "verb": words[:2], "adj": []}.items():
        data = [f'{i:08} 03 n 01 {word} 0 000 | {" ".join(word)}; "an example"' for i, word in enumerate(own)]
        index = [f"{word} n 2 1 @ 2 {min(i, 1)} {i:08} 00000000" for i, word in enumerate(own)]
        for name, lines in {"data": data, "index": index}.items():
            (folder / f"{name}.{part}").write_text("\n".join(["  1 The licence.", *lines]))
    TOKENIZER.save_pretrained(model)
    torch.manual_seed(0)
    sizes = {"vocab_size": len(TOKENIZER), "n_embd": 16, "n_layer": 2, "n_head": 2, "initializer_range": 0.5}
    GPT2Model(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(model)
    return {"model": str(model), "folder": str(folder), "window": 72, "pairs": 60, "held_out": 4, "steps": 5}


def test_no_word_is_both_trained_on_and_held_out(toy):
    definitions = read_definitions(toy["folder"])
    assert len(definitions) == 80 and definitions["aaab"] == "a a a b"  # the first word is never tagged
    trained, held_out = split(orphans.Orphans(**toy), TOKENIZER)
    pairs = [*trained, *held_out["define"], *held_out["name"]]
    assert len({word for word in definitions for pair in pairs if word in str(pair)}) == len(pairs) == 68
    assert all(pair["prompt"].startswith("Q: Which") for pair in held_out["name"])
    with pytest.raises(InputError, match="apt-get install wordnet-base"):
        read_definitions(toy["model"])


def test_the_measures_against_a_loop(toy):
    config, read = orphans.Orphans(**toy), ChatReader(TOKENIZER)
    model, (_, held_out) = Answerer(config, torch.arange(len(TOKENIZER))), split(config, TOKENIZER)
    model.mixed = torch.autocast("cpu", enabled=False)

    def loss(pairs, shift):
        losses = []
        for i, pair in enumerate(pairs):
            asked = TOKENIZER.encode(pairs[i - shift]["prompt"])
            ids = asked + TOKENIZER.encode(pair["completion"] + TOKENIZER.eos_token)
            chances = (model.gpt2(torch.tensor([ids])).last_hidden_state[0] @ model.head.T).log_softmax(1)
            losses += [-chances[at - 1, ids[at]].item() for at in range(len(asked), len(ids))]
        return sum(losses) / len(losses)

    measured = measure(model, held_out, read)
    for kind, pairs in held_out.items():
        assert measured[f"{kind}_loss"] == pytest.approx(loss(pairs, 0), abs=1e-4)
        assert measured[f"{kind}_dependence"] == pytest.approx(loss(pairs, 1) - loss(pairs, 0), abs=1e-4)


def test_the_study_at_toy_size(toy):
    records = {arm: {0: orphans.run(config.but(**toy))} for arm, config in orphans.arms.items()}
    wrapped, masked, best, untrained = (runs[0]["result"]["tokens"] for runs in records.values())
    assert wrapped["orphans"] > 0 == masked["orphans"] == best["orphans"] == untrained["trained"]
    assert masked["trained"] == wrapped["trained"] - wrapped["orphans"] < best["trained"]
    assert set(orphans.verdicts(records).verdict) == {orphans.answer(records)} == {"unresolved"}  # one seed


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "no"),
        ({"name_loss": [1.1, 1.11, 1.12]}, "yes"),
        ({"faithful": [0.8, 0.8, 0.81]}, "yes"),
        ({"define_loss": [0.9, 1.0, 1.1]}, "unresolved"),
        ({"name_dependence": [0.5, 0.5, 0.51]}, "no"),
    ],
)
def test_the_answer_follows_the_gates(changes, expected):
    level = dict.fromkeys((gate.measure for gate in orphans.GATES.values()), 1.0)

    def record(**own):
        return {"result": {"final": level | own, "tokens": {"trained": 100, "orphans": 50}}}

    records = {arm: {seed: record(faithful=float(arm != "untrained")) for seed in range(3)} for arm in orphans.arms}
    records["wrapped"] = {seed: record(**{name: own[seed] for name, own in changes.items()}) for seed in range(3)}
    assert orphans.answer(records) == expected
    assert (orphans.verdicts(records).verdict["D2"] == "harm") == ("name_dependence" in changes)
    records["wrapped"][0]["result"]["tokens"]["orphans"] = 1  # too few to show anything
    assert orphans.answer(records) == "unresolved"


def test_the_committed_records_bear_out_the_write_up_and_the_manual():
    records = read_study(orphans, ROOT / "data/orphans").records
    measures, verdict = Measures(records, orphans.arms), orphans.verdicts(records).verdict
    tokens = Measures(records, orphans.arms, lambda record: record["result"]["tokens"])
    manual, seeds = " ".join((ROOT / "docs/chats.md").read_text().split()), measures.seeds

    assert orphans.answer(records) == "no" and "We found no harm compared with masking" in manual
    assert orphans.answer(records, "best-fit") == "unresolved" and "see that gain is unresolved" in manual
    assert set(verdict[["D3", "D4"]]) == {"unresolved"}
    assert 0.09 < orphans.worsening(measures, orphans.GATES["D4"]).low < 0.1  # "nearly does"
    trained = {arm: tokens.seeds("trained", arm) / tokens.seeds("trained", "wrapped") for arm in ("masked", "best-fit")}
    assert (abs(trained["masked"] - 0.5) < 0.03).all() and "halved the tokens" in manual
    assert (abs(trained["best-fit"] - 1) < 0.03).all() and "about as many tokens" in manual
    assert verdict[["A4", "A5", "D2"]].tolist() == ["unresolved", "no harm", "unresolved"]
    assert 0.025 < orphans.worsening(measures, orphans.GATES["A3"]).high < 0.03  # "only narrowly"
    for loss in "define_loss", "name_loss":
        assert (seeds(loss, "best-fit") < seeds(loss, "wrapped")).all() and measures.gap(
            loss, "wrapped", "masked"
        ).high < 0
    lower = [measures.gap(loss, "masked", "wrapped").mean for loss in ("define_loss", "name_loss")]
    assert "by {:.2f} nats a token on one kind of question and {:.2f} on the other".format(*lower) in manual

    orphaned = (tokens.seeds("orphans", "wrapped") / tokens.seeds("trained", "wrapped")).mean()
    assert 0.45 < orphaned < 0.55 and f"orphans of {orphaned:.0%} of" in manual
    assert not tokens.seeds("orphans", "best-fit").any()
    assert all((seeds("faithful", arm) > 0.95).all() for arm in ("wrapped", "masked", "best-fit"))

    for remedy in "masked", "best-fit":
        assert (seeds("name_dependence", "wrapped") < seeds("name_dependence", remedy)).all()
        assert abs(measures.gap("faithful", "wrapped", remedy).mean) < 0.01  # "about as faithfully"
    masked, wrapped, best = (seeds("define_dependence", arm) for arm in ("masked", "wrapped", "best-fit"))
    assert (masked <= wrapped).all() and (wrapped < best).all()
    wrongly_asked = {arm: seeds("name_loss", arm) + seeds("name_dependence", arm) for arm in ("wrapped", "masked")}
    assert (wrongly_asked["wrapped"] < wrongly_asked["masked"]).all()  # "less surprised by the wrong one"
