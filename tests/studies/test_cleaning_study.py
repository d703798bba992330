"""The cleaning study runs, and its records bear out its write-up."""

from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import pytest
from commands import ROOT
from transformers import GPT2Config, GPT2LMHeadModel

from uws_crop.lab.sweeps.study import read_study
from uws_crop.studies import cleaning
from uws_crop.studies.cleaning import answers
from uws_crop.studies.cleaning.gates import by_rule, seconds
from uws_crop.studies.cleaning.wordnet import WORDNET
from uws_crop.studies.shared.zoo.map_digits import read_map_digits


@pytest.mark.skipif(not Path(WORDNET).exists(), reason="needs Debian's wordnet-base")
def test_the_answers_and_the_timing_run_with_a_tiny_model(monkeypatch):
    monkeypatch.setattr(answers, "_model", lambda _: GPT2LMHeadModel(GPT2Config(n_embd=2, n_layer=1, n_head=1)).eval())
    monkeypatch.setattr(answers, "find_wrong_rows", partial(answers.find_wrong_rows, steps=2))
    swapped = cleaning.run(answers.Answers(wrong=0.2, pool=20, test=4))
    rules = swapped["result"]["rules"]
    assert (rules["oracle"]["dropped"], rules["oracle"]["f1"], rules["trimmed loss"]["dropped"]) == (0.2, 1, 0.4)
    assert rules["ours"] == rules["all rows"]  # a model that knows nothing
    assert len(cleaning.verdicts({"speed": {0: cleaning.run(answers.Speed(rows=4))}})) == 2


@pytest.mark.skipif(not find_spec("mvlearn"), reason="needs mvlearn's file of digits")
def test_the_digits_from_maps():
    pixels, labels = read_map_digits()
    assert (pixels.shape, pixels.min(), pixels.max(), labels.bincount().tolist()) == ((2000, 240), 0, 1, [200] * 10)


@cache
def committed():
    return read_study(cleaning, ROOT / "data/cleaning").records


def wide(measure):
    return by_rule(committed()).pivot_table(measure, ["arm", "seed"], "rule")


def arms_where(holds):
    """The arms in which something holds for every seed."""
    always = holds.groupby("arm").all()
    return set(always.index[always])


def test_clean_pools_and_right_rows():
    dropped, least = wide("dropped").ours, wide("least_kept")
    assert dropped.filter(regex="(images|text).*clean").tolist() == [0] * 18
    assert sorted(dropped["answers-clean"]) == [0, 0, 0.05]
    outcomes = {
        arm: [run["result"]["outcome"] for run in runs.values()] for arm, runs in committed().items() if "clean" in arm
    }
    assert sorted(outcomes.pop("answers-clean")) == ["cannot tell", "found", "none found"]
    assert [arm for arm, own in outcomes.items() for each in own if each != "none found"] == ["text-clusters-clean"] * 2
    for arm in ("text-look-alike-30", "text-uniform-40"):
        assert f"{least.ours[arm].min():.0%} to {least.ours[arm].max():.0%}" in (ROOT / "docs/cleaning.md").read_text()
    assert least.ours.filter(like="rare-uniform").min() > 0.9
    assert least.cleanlab["text-rare-uniform-20"].max() < 0.5
    assert least.loc["text-look-alike-30", ["ours", "cleanlab"]].stack().between(0.55, 0.65).all()


def test_who_finds_the_wrong_rows():
    f1, dropped = wide("f1"), wide("dropped").ours
    ahead = (f1.ours - f1.cleanlab).dropna() > 0
    assert ahead[~ahead].index.get_level_values("arm").tolist() == ["images-rare-uniform-20"] * 2
    few, swapped = dropped["text-uniform-5"], dropped["answers-swapped-20"]
    assert (f1.ours["text-uniform-5"] * (few + 0.05) / 2 / few).mean() == pytest.approx(2 / 3, abs=0.04)  # precision
    caught = f1.ours["answers-swapped-20"] * (swapped + 0.2) / 2
    assert (caught / 0.2).agg(["min", "max"]).round(2).tolist() == [0.65, 0.88]
    assert (caught / swapped).mean() == pytest.approx(0.75, abs=0.02)


def test_scores_that_are_told_the_count():
    def told(arm):
        own = pd.DataFrame(record["result"]["other_f1"] for record in committed()[arm].values()).mean()
        return own["our score, told"], own["rival score, told"]

    f1 = wide("f1").groupby("arm").mean()
    assert told("answers-swapped-20") == pytest.approx((0.79, 0.69), abs=0.005)
    assert told("text-look-alike-30")[0] < f1.ours["text-look-alike-30"]
    assert told("text-uniform-5")[0] == pytest.approx(f1.ours["text-uniform-5"], abs=0.02)
    for arm in ("text-uniform-5", "images-uniform-5", "images-uniform-20", "images-uniform-40"):
        ours, rival = told(arm)
        assert ours - rival < (f1.ours - f1.cleanlab)[arm] / 2


def test_what_training_gains():
    quality = wide("quality")
    labelled = quality.dropna(subset="cleanlab")
    gains = (labelled.ours - labelled["all rows"]).groupby("arm").mean().filter(regex="uniform|alike")
    patterned = ["images-look-alike-30", "text-look-alike-30"]
    assert gains.min() > 0 and set(gains.nlargest(2).index) == set(patterned)
    lead = labelled.ours - labelled.cleanlab
    assert lead.groupby("arm").agg(["min", "max"]).loc[patterned].round().to_numpy().tolist() == [[1, 5], [8, 10]]
    assert abs(lead.filter(like="uniform").mean()) < 0.5
    assert arms_where(lead > 0) == {*patterned, "text-uniform-40", "text-rare-uniform-20"}
    assert arms_where(lead < 0) == {"text-uniform-20"}
    assert quality.filter(like="answers", axis=0).groupby("arm").mean().std(axis=1).max() < 0.02


def test_the_misses():
    gates = cleaning.verdicts(committed()).set_index(["arm", "gate"])
    assert list(gates.index[~gates.met]) == [
        ("images-rare-uniform-20", "F1 above cleanlab's"),
        ("text-clusters-clean", "share of cleanlab's time"),
        ("text-uniform-5", "F1"),
        ("text-rare-uniform-20", "F1"),
        ("answers-swapped-20", "F1, the goal"),
        ("speed", "times as fast as `score`, two passes"),
    ]
    assert gates.ours["text-clusters-clean", "share of cleanlab's time"] > 1


def test_the_manual_quotes_the_records():
    means = by_rule(committed()).pivot_table(["dropped", "f1", "quality"], "arm", "rule")
    page = (ROOT / "docs/cleaning.md").read_text()
    for arm in ("clean", "uniform-20", "look-alike-30"):
        for row in (means.loc[f"{data}-{arm}"] for data in ("images", "text")):
            cells = [f"{row.quality[rule]:.1f} ({row.dropped[rule]:.0%})" for rule in ("cleanlab", "ours")]
            assert f"| {row.quality['all rows']:.1f} | {' | '.join(cells)} |" in page
    f1 = means.f1.ours
    assert f"an F1 of {f1['answers-swapped-20']:.2f}" in page
    assert f"F1 was {f1['text-uniform-5']:.2f} with 5%" in page and f"{f1['text-rare-uniform-20']:.2f} with 20%" in page
    times = pd.DataFrame({arm: seconds(committed(), arm) for arm in committed() if "clusters" not in arm})
    images, text = (times.filter(like=data).mean(axis=1) for data in ("images", "text"))
    assert f"{images.ours / images.cleanlab:.2f} of cleanlab's time on the digits" in page
    assert f"{text.ours / text.cleanlab:.2f} on the texts'" in page
    assert f"that is {(text.ours + text.embedding) / (text.cleanlab + text.embedding):.2f}" in page
    assert f"only {times.speed['score'] / times.speed['two passes']:.1f}× as fast" in page
