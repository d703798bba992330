"""What the write-up of the ten settings says in words is true of the committed records."""

from functools import cache

import pandas as pd
from commands import ROOT

from uws_crop.lab.sweeps.study import find_study, read_study
from uws_crop.studies.shared.estimates import estimate
from uws_crop.studies.shared.tidying import tidy
from uws_crop.studies.shared.trials.claims import lead, reached, readings

STUDIES = "language", "vision", "shift", "diverse"
GOAL = "all data, given twice the examples"


@cache
def records():
    """No two of the studies have an arm of the same name."""
    surveys = [read_study(find_study(name), ROOT / "data" / name) for name in STUDIES]
    return {arm: runs for survey in surveys for arm, runs in survey.records.items()}


@cache
def table():
    return readings(records())


def test_only_language_comes_near_the_goal_and_then_overfits():
    near = {(arm, by): estimate(reached(table(), arm, by)) for arm in records() for by in ("share", "agreement")}
    assert len(near) == 20 and all(each.low < 100 for each in near.values())
    assert max(near, key=lambda key: near[key].mean) == ("junk", "agreement")
    assert all(lead(table(), arm, by, "all data").mean < 0.5 for arm, by in near if arm != "junk")
    loss = table().loc["junk"].groupby("method").mean()
    assert all(loss.end[method] > loss.half[method] + 0.2 for method in ("agreement", "random"))
    predictions = [claims for name in STUDIES for claims in find_study(name).PREDICTIONS.values()]
    assert sum(GOAL in claims for claims in predictions) == 5


def test_agreement_harms_a_clean_pool_and_costs_more_than_training_dinov2():
    assert all(lead(table(), arm, "agreement", "random").high < 0 for arm in ("test", "pool"))
    for run in records()["flipped"].values():
        methods = run["result"]["methods"]
        assert methods["agreement"]["scoring_s"] > methods["all data"]["curve"][-1][1]


def test_share_finds_flips_only_with_sources_on_different_tasks():
    found = tidy(records(), lambda result: result["detection"], ["method", "junk", "auroc"])
    auroc = found.pivot_table("auroc", ["arm", "junk"], "method")
    assert auroc.share.drop("tasks").between(0.4, 0.6).all()
    tasks = auroc.loc["tasks", "flipped"]
    assert 0.75 < tasks["share"] < tasks["low loss"] < tasks["agreement"]
    assert f"AUROC of {tasks['share']:.2f}" in (ROOT / "docs/subspace.md").read_text()
    assert lead(table(), "tasks", "share", "random basis").low > 0 > lead(table(), "tasks", "share", "all data").mean
    assert (auroc.agreement.drop(["starts", "both"]) > 0.8).all() and (auroc.agreement[["starts", "both"]] < 0.4).all()
    by_loss = auroc.loc["junk", ["low loss", "high loss"]].max(axis=1)
    assert by_loss.min() == auroc["high loss"]["junk", "repeated"] > 0.99


def test_what_the_sources_share():
    shared = find_study("diverse").shared({arm: records()[arm] for arm in find_study("diverse").arms})
    means = shared.groupby(["part", "kind", "arm"])[["captured", "noise", "scrambled"]].mean()
    assert (means.captured > means[["noise", "scrambled"]].max(axis=1)).all()
    beyond = means.captured["beyond the mean"]
    assert (beyond["feature"] > beyond["model"]).all() and beyond["model", "tasks"] > 3 * beyond["model", "alike"]


def test_every_ranking_carries_over_to_gpt2():
    transfer = pd.json_normalize([run["result"]["transfer"] for run in records()["junk"].values()]).mean()
    assert transfer.filter(like="spearman").min() > 0.4 and transfer.filter(like="recall").min() > 0.35
