"""The cleaning study runs, and its records bear out its write-up."""

from functools import partial
from pathlib import Path

import pytest
from commands import ROOT
from transformers import GPT2Config, GPT2LMHeadModel

from uws_crop.lab.sweeps.study import read_study
from uws_crop.studies import cleaning
from uws_crop.studies.cleaning import answers
from uws_crop.studies.cleaning.gates import by_rule
from uws_crop.studies.cleaning.wordnet import WORDNET
from uws_crop.studies.shared.estimates import estimate, judge


@pytest.mark.skipif(not Path(WORDNET).exists(), reason="needs Debian's wordnet-base")
def test_the_answers_and_the_timing_run_with_a_tiny_model(monkeypatch):
    monkeypatch.setattr(answers, "_model", lambda _: GPT2LMHeadModel(GPT2Config(n_embd=2, n_layer=1, n_head=1)).eval())
    monkeypatch.setattr(answers, "find_wrong_rows", partial(answers.find_wrong_rows, steps=2))
    swapped = cleaning.run(answers.Answers(wrong=0.2, pool=20, test=4))
    rules = swapped["result"]["rules"]
    assert (rules["oracle"]["dropped"], rules["oracle"]["f1"], rules["trimmed loss"]["dropped"]) == (0.2, 1, 0.4)
    assert rules["ours"] == rules["all rows"]  # a model that knows nothing
    assert len(cleaning.verdicts({"speed": {0: cleaning.run(answers.Speed(rows=4))}})) == 2


def committed():
    records = read_study(cleaning, ROOT / "data/cleaning").records
    return cleaning.verdicts(records).set_index(["arm", "gate"]), by_rule(records)


def test_the_opening_answer_and_the_misses():
    gates, table = committed()
    ours = table[table.rule == "ours"]
    assert ours.dropped[ours.arm.str.endswith("clean")].tolist() == [0] * 9
    ahead = gates.met.xs("F1 above cleanlab's", level="gate")
    assert (ahead.sum(), len(ahead)) == (5, 6)
    patterned = gates.xs("accuracy at least cleanlab's", level="gate")
    assert (patterned.ours > patterned.bar).tolist() == [True, True]
    times = gates.ours.xs("share of cleanlab's time", level="gate")
    assert times.filter(like="images").between(0.29, 0.38).all()
    assert [times.filter(like=data).mean() for data in ("images", "text")] == pytest.approx([1 / 3, 1 / 4], abs=0.025)
    swapped = ours[ours.arm == "answers-swapped-20"]
    assert (swapped.f1 * (swapped.dropped + 0.2) / 2 / 0.2).min() > 0.5  # recall
    assert gates.predicted[~gates.met].to_dict() == {
        ("images-clean", "share of cleanlab's time"): True,
        ("images-uniform-40", "F1 above cleanlab's"): True,
        ("images-uniform-40", "share of cleanlab's time"): True,
        ("text-uniform-5", "F1"): False,
        ("answers-swapped-20", "F1, the goal"): False,
        ("speed", "times as fast as `score`, two passes"): False,
    }
    assert ours.dropped[ours.arm == "images-uniform-40"].max() < 0.4


def test_what_training_gains():
    quality = committed()[1].pivot_table("quality", "arm", "rule")
    gains = (quality.ours - quality["all rows"]).nlargest(3)
    assert set(gains.index) == {"images-look-alike-30", "text-look-alike-30", "text-uniform-40"}
    assert (quality.cleanlab > quality.ours)[["images-uniform-20", "images-uniform-40"]].all()
    best = quality.idxmax(axis=1)
    assert best[["images-uniform-5", "text-clean", "text-uniform-5"]].tolist() == ["all rows", *["trimmed loss"] * 2]
    assert quality.loc[["answers-clean", "answers-swapped-20"]].std(axis=1).max() < 0.01


def test_which_leads_in_accuracy_are_clear():
    quality = committed()[1].pivot_table("quality", ["arm", "seed"], "rule")
    arms = ["images-look-alike-30", "text-uniform-40", "text-look-alike-30"]
    leads = [judge(estimate((quality.ours - quality.cleanlab)[arm])) for arm in arms]
    assert leads == ["supported", "supported", "unresolved"]
    assert judge(estimate((quality.cleanlab - quality.ours)["images-uniform-40"])) == "supported"


def test_the_manual_quotes_the_records():
    means = committed()[1].pivot_table(["dropped", "f1", "quality"], "arm", "rule")
    page = (ROOT / "docs/cleaning.md").read_text()
    for arm in ("clean", "uniform-20", "look-alike-30"):
        for row in (means.loc[f"{data}-{arm}"] for data in ("images", "text")):
            cells = [f"{row.quality[rule]:.1f} ({row.dropped[rule]:.0%})" for rule in ("cleanlab", "ours")]
            assert f"| {row.quality['all rows']:.1f} | {' | '.join(cells)} |" in page
    assert f"an F1 of {means.f1.ours['answers-swapped-20']:.2f}" in page
    gates, noisiest = committed()[0], means.quality.loc["images-uniform-40"]
    assert f"met {gates.met.sum()} of the study's {len(gates)} targets" in page
    assert f"{noisiest.cleanlab:.1f} against {noisiest.ours:.1f}" in page
