"""The committed records are whole, and they bear out the README, the landing page and the manual."""

from functools import cache

import pytest
from commands import ROOT

from uws_crop.figures.examples import line_cosines, lowest_scored
from uws_crop.lab.sweeps.study import find_study, read_study
from uws_crop.studies import cleaning, crop, text
from uws_crop.studies.cleaning.gates import by_rule
from uws_crop.studies.crop.gates import holds, scalars
from uws_crop.studies.crop.published import H2_MISSES, PUBLISHED
from uws_crop.studies.digits import gates as digits
from uws_crop.studies.proposals.plan import Values
from uws_crop.studies.shared.estimates import estimate, judge
from uws_crop.studies.shared.tidying import Measures

README, LANDING = (" ".join((ROOT / page).read_text().split()) for page in ("README.md", "index.qmd"))


@cache
def survey(name):
    return read_study(find_study(name), ROOT / "data" / name)


@pytest.mark.parametrize("name", sorted(folder.name for folder in (ROOT / "data").iterdir() if folder.is_dir()))
def test_no_run_is_missing_or_damaged(name):
    assert (list(survey(name).missing), survey(name).problems) == ([], [])


def said(sentence):
    return sentence in README and sentence in LANDING


def test_the_two_pictures():
    cosine = line_cosines(ROOT / "data/crop").set_index(["policy", "text", "word"]).cosine.map("{:.2f}".format)
    [marked] = set(cosine[:, "anchored", "difference"])
    pulled, skipped = (cosine[policy, "start cut off", "magenta"] for policy in ("all", "whole"))
    assert said(f"difference with {marked}.") and said(f"gives magenta {pulled}, and the other gives it {skipped}.")
    assert lowest_scored().groupby("score").wrong.sum().to_dict() == {"share": 3, "agreement": 10}
    assert said("three have a wrong label. Of those with the lowest agreement, all ten do")


def test_the_crop_figures():
    ours = Measures(survey("crop").records, crop.arms, scalars)
    pulled, skipped = (ours.level("fragment_lean", arm) for arm in ("all", "whole"))
    assert said(f"is {pulled:.2f} if all") and said(f"is {skipped:.2f} if only whole")
    assert said(f"the original study found {PUBLISHED['fragment_lean']['all']:.2f}")
    assert ours.gap("op_margin", "whole", "all").mean > 0 and said("anchors the concept just as well")


def test_only_one_crop_verdict_reproduces_firmly():
    board = crop.verdicts(survey("crop").records).query("published != 'open'")
    assert len(board) == 6 and list(board.index[board.firm]) == ["H2", "H3"]
    assert board.verdict["H3"] == board.published["H3"]
    means = Measures(survey("crop").records, crop.arms, scalars).table.groupby(["measure", "arm"]).value.mean()
    assert [arm for arm in H2_MISSES if not holds(means, arm)] == ["cut-only"]  # so H2 misses for other reasons
    assert said("None of the original's finer results reproduces firmly")


def test_real_text_is_compared_at_equal_pull():
    ours = Measures(survey("text").records, text.arms)
    lean, auroc = (
        {arm: ours.level(name, arm).mean for arm in text.arms} for name in ("fragment_lean", "fragment_auroc")
    )
    assert f"{lean['all']:.2f} if cut examples are pulled, and {lean['whole']:z.2f} if they are skipped" in README
    assert ours.gap("fragment_auroc", "all", "whole").low > 0
    assert ours.gap("val_loss", "all", "whole").low > 0 and said("skips cut examples predicts text better")
    assert said(f"AUROC of {auroc['whole']:.2f}, against {auroc['all']:.2f}")
    assert ours.gap("auroc", "all", "whole").high < text.AUROC_GAP and said("On whole texts it did about as well")
    earlier = Measures(read_study(text.one_topic, ROOT / "data/text/one-topic").records, text.one_topic.arms)
    assert said(f"a gap of {earlier.gap('auroc', 'all-matched', 'whole'):.2f}")


def test_the_published_effects_of_filtering():
    outcomes = digits.outcomes(survey("digits").records)
    claims = {claim.measure: claim for claim in digits.CLAIMS if claim.published}
    matched, final = (digits.difference(outcomes, claims[measure]) for measure in ("matched_iid", "final_iid"))
    theirs = claims["matched_iid"].published
    assert matched.low < 0 < matched.high < theirs
    assert said(f"We found no gain, and in our settings can rule out one as large as the published {theirs} points")
    assert final.low < claims["final_iid"].published < final.high < 0
    assert said(f"it costs {-final.mean:.1f} points, as published")
    assert judge(digits.difference(outcomes, claims["final_ood"]), claims["final_ood"].published) == "contradicted"
    assert "the published gain on noisy images turns into a loss" in README


def test_what_dropping_wrong_labels_does_to_accuracy():
    outcomes = digits.outcomes(survey("digits").records)

    def lead(regime, against, measure):
        return digits.difference(outcomes, digits.Claim(regime, against, measure, arm="flipped"))

    assert said(f"`agreement` cost {lead('baseline', 'high agreement', 'final_iid'):.1f} points")
    assert said(f"gained {lead('high agreement', 'baseline', 'final_ood').mean:.1f}, but that finding is post hoc")
    assert lead("low source loss", "high agreement", "final_iid").low > 0 and said("by it trains a better model")
    clean = outcomes.query("arm == 'clean' and measure == 'final_iid'")
    accuracy = clean.pivot_table("value", "seed", "regime")
    assert not any(estimate(accuracy[regime] - accuracy["baseline"]).low > 0 for regime in accuracy)
    quality = by_rule(survey("cleaning").records).pivot_table("quality", "arm", "rule")
    gains = (quality["ours"] - quality["all rows"]).filter(regex="(images|text).*-[34]0")
    assert len(gains) == 4 and (gains > 1).all()
    assert said("Dropping wrong labels helps when there are many") and said("If your data is clean, train on all of it")
    before, after = quality.loc["text-uniform-40", ["all rows", "ours"]]
    assert said(f"accuracy rose from {before:.1f}% to {after:.1f}%")
    ahead = quality["ours"] - quality["cleanlab"]
    assert ahead.filter(like="uniform").abs().max() < 2 < ahead.filter(like="look-alike").min()


def test_the_figures_for_flipped_labels():
    records = survey("digits").records
    auroc = digits.detection(records).pivot_table("auroc", ["arm", "start", "score"], "step")
    early = digits.detection(records).query("arm == 'flipped' and start == 'same' and step == 10")
    share, agreement, loss = (
        estimate(early.auroc[early.score == name]) for name in ("share", "agreement", "source_loss")
    )
    assert said(f"AUROC of {share:.2f}, and `agreement` {agreement:.2f}")
    assert loss.low > agreement.high and said(f"does better still, at {loss.mean:.3f}")
    rows = [("flipped", "same", score) for score in ("share", "agreement", "loss", "source_loss")]
    for row in [*rows, ("all-flipped", "same", "agreement"), ("flipped", "other", "agreement")]:
        cells = " | ".join(f"{value:.3f}" for value in auroc.loc[row, [0, 10, 100, 300]])
        assert f"| {cells} |" in (ROOT / "docs/subspace.md").read_text(), row


@pytest.mark.parametrize("score", ["share", "agreement"])
@pytest.mark.parametrize("rival", ["all data, given twice the examples", "all data, in equal time"])
def test_no_score_meets_the_goal_or_saves_time_in_any_of_ten_settings(score, rival):
    tables = [find_study(name).verdicts(survey(name).records) for name in ("language", "vision", "shift", "diverse")]
    found = [verdict for table in tables for verdict in table.verdict[table.claim == f"{score} beats {rival}"]]
    assert len(found) == 10 and "supported" not in found
    assert said("Neither score did, in any of [ten settings]") and said("neither saved time")


def test_no_proposal_gains_from_the_subspace_but_share_finds_flips_across_tasks():
    values = Values(survey("proposals").records)
    with_and_without = [
        ("accuracy.sdef", "accuracy.loss gap"),
        ("accuracy.gate share", "accuracy.random"),
        ("accuracy.proxy share", "accuracy.random"),
        ("confidence.accuracy.weighted", "confidence.accuracy.all data"),
    ]
    assert all(judge(estimate(values(*pair))) == "unresolved" for pair in with_and_without)
    assert said("trained a better model, and did as well without the subspace")
    assert judge(estimate(values("accuracy.sdef", "accuracy.all data"))) == "supported"
    assert said(f"without the biases, its AUROC there was {values('confidence.auroc.plain').mean():.2f}")


def test_the_cleaning_figures():
    records = survey("cleaning").records
    table = by_rule(records)
    f1, ours = table.pivot_table("f1", "arm", "rule"), table[table.rule == "ours"].set_index("arm")
    uniform = f1.filter(like="uniform", axis=0)
    clean = ours.dropped.filter(regex="(images|text).*clean")
    assert not clean.any() and said(f"dropped nothing from {len(clean)} sets of clean labels")
    assert sorted(ours.dropped["answers-clean"]) == [0, 0, 0.05]
    assert (uniform.ours > uniform.cleanlab).sum() == len(uniform) - 1 == 7
    assert f"F1 of {uniform.ours.min():.2f} to {uniform.ours.max():.2f}, above cleanlab's in seven of" in README
    assert f"other questions with an F1 of {f1.ours['answers-swapped-20']:.2f}" in README
    speed = cleaning.verdicts(records).set_index("gate").ours["times as fast as `score`, two passes"]
    assert f"Scoring an answer is {speed:.1f}× as fast" in README
