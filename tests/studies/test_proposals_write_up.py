"""What the write-up of the proposals and the manual say in words is true of the committed records."""

import pytest
from commands import ROOT

from uws_crop.lab.sweeps.study import read_study
from uws_crop.studies import proposals
from uws_crop.studies.proposals import plan
from uws_crop.studies.shared.estimates import estimate, judge
from uws_crop.studies.shared.tidying import tidy

RECORDS = read_study(proposals, ROOT / "data/proposals").records
values = plan.Values(RECORDS)


def mean(measure, rival=None):
    return values(measure, rival).mean()


def test_the_primary_verdicts():
    assert proposals.verdicts(RECORDS).groupby("proposal").verdict.agg(list).to_dict() == {
        "gate": ["met"],
        "amortised": ["met"],
        "SDEF selects well": ["met"] * 3,
        "SDEF adds": ["unresolved", "unresolved", "not met"],
        "confidence": ["unresolved"],
        "SSER": ["met"] * 2,
    }


def test_sdef_is_the_loss_gap_and_the_untrained_mean_beats_every_rule():
    assert mean("sdef.loss gap.spearman") > 0.98 and mean("sdef.share.spearman") < 0.5
    assert all(abs(mean(f"accuracy.{rule}", "accuracy.no junk")) < 0.5 for rule in ("sdef", "loss gap", "source loss"))
    assert values.table.filter(regex="^accuracy").mean().idxmax() == "accuracy.sources' mean@untrained"
    assert mean("accuracy.sources' mean@trained", "accuracy.sdef") < 0


def test_only_agreement_carries_over_from_the_proxy():
    passes = plan.criteria(RECORDS).groupby("proposal").passes.all()
    assert passes["proxy, by agreement"] and not passes["proxy, by share"]
    assert mean("accuracy.sdef", "accuracy.proxy agreement") > 0 > mean("cost.sdef", "cost.proxy")
    assert estimate(values("accuracy.proxy agreement", "accuracy.all data")).low > 0


def test_the_authors_verdicts():
    passes = plan.criteria(RECORDS).groupby("proposal").passes.all()
    assert set(passes.index[passes]) == {"gate", "proxy, by agreement", "SSER, strength 0"}
    assert mean("accuracy.gate share@0.6", "accuracy.random@0.6") < 0


def test_the_amortised_scorer_drifts_only_while_the_exact_scores_do():
    rows = tidy({"rankings": RECORDS["rankings"]}, lambda result: result["following"], ["scorer", "by", "step", "rho"])
    rho = rows[rows.by == "share"].pivot_table("rho", "step", "scorer")
    ours, stale = rho["with the error"], rho["stale"]
    assert stale[0] - stale[249] > ours[0] - ours[249] > 0.3 and abs(ours[250] - ours[499]) < 0.05
    assert mean("amortised.with the error.share.drift") > 0.1
    assert mean("amortised.with the error.agreement.rolling", "amortised.loss.agreement.rolling") < 0


@pytest.mark.parametrize("form", ["weighted", "confident"])
@pytest.mark.parametrize("measure", ["accuracy", "auroc"])
def test_confidence_changes_nothing(form, measure):
    assert judge(estimate(values(f"confidence.{measure}.{form}", f"confidence.{measure}.plain"))) == "unresolved"
    assert mean("confidence.fell_back") == 0 and mean("confidence.noise_passes", "confidence.passes") >= 0


def test_sser_does_not_repair_the_constraint():
    accuracy = plan.sweep(RECORDS).pivot_table("accuracy", ["strength", "target"], "penalty")
    assert (accuracy.max(axis=1) - accuracy[0]).max() < 0.1
    for rank in plan.RANKS:
        weak = estimate(values(f"sser.{rank}.0.3"))
        assert weak.mean < -0.5 < weak.high
    assert values("sser.weights.0.9").isna().all() and mean("sser.change") > 0


def test_the_manuals_figures():
    ours, subspace = ((ROOT / f"docs/{page}.md").read_text() for page in ("proposals", "subspace"))
    assert f"{mean('accuracy.sdef', 'accuracy.all data'):.1f} points better than training" in ours
    assert f"saved {mean('gate.long.time'):.0f}% of a CPU's step" in ours and -100 < mean("gate.short.time") < -80
    assert f"correlation of {mean('amortised.with the error.share.rolling'):.2f} with" in ours
    assert f"[of {mean('confidence.auroc.plain'):.2f}]" in subspace
    assert f"`agreement` had {mean('confidence.auroc.agreement'):.2f}" in subspace
