"""The proposals study at toy size, and its verdicts on made-up records."""

import math
from collections import defaultdict
from itertools import product

import pytest

from uws_crop.lab.sweeps.study import find_study
from uws_crop.studies.proposals import plan, rankings

study = find_study("proposals")
SMALL = {"width": 8, "depth": 2, "rank": 2}
TOY = {
    "rankings": SMALL | {"proxy_width": 4, "steps": 2, "warm_up": 2, "sources": 3, "every": 3, "labelled": 0.4},
    "costs": SMALL | {"tokens": (4, 2)},
    "confidence": {"steps": 30, "sources": 6, "rank": 2, "width": 16, "layers": "0.weight"},
    "spectra": {"steps": 14, "sources": 4, "rank": 2, "width": 16, "on_weights": (plan.PENALTY,), "on_change": (3,)},
}


def test_a_toy_run_measures_every_claim_and_judges_none():
    records = {arm: {1000: study.run(config.but(seed=1000, **TOY[arm]))} for arm, config in study.arms.items()}
    values = plan.Values(records)
    assert values.complete and all(math.isfinite(claim.effect(values).mean) for claim in plan.PRIMARY + plan.CRITERIA)
    assert set(study.verdicts(records).verdict) == {"unresolved"}
    sweep = plan.sweep(records).set_index(["strength", "target", "penalty"])
    assert sweep.change[0, "change", 3] < sweep.change[0, "change", 0] == 0 == sweep.accuracy[0, "weights", 0]
    following = records["rankings"][1000]["result"]["following"]
    rho = [row["rho"] for row in following if (row["scorer"], row["by"]) == ("stale", "share")]
    assert rho[::3] == pytest.approx([1, 1])
    assert values("amortised.stale.share.rolling")[1000] == pytest.approx(sum(rho) / 6)
    assert values("amortised.stale.share.drift")[1000] == pytest.approx((2 - rho[2] - rho[5]) / 2)
    seconds = records["costs"][1000]["result"]["seconds"]["long"]
    quicker = min(seconds["batched"], seconds["one by one"])
    assert values("gate.long.time")[1000] == pytest.approx(100 * (quicker - seconds["gated"]) / quicker)


def test_each_baseline_keeps_what_its_name_says(monkeypatch):
    config, rules = study.arms["rankings"].but(**TOY["rankings"]), {}
    family = rankings._Family(config, 8, 2)
    monkeypatch.setattr(rankings, "selections", lambda *given: rules.update(given[3]) or defaultdict(float))
    rankings._selection(family, family)
    for name, weight in family.mean.named_parameters():
        assert weight.allclose(sum(source.get_parameter(name) for source in family.sources) / 3, atol=1e-6)
    own, mean, *theirs = (
        rankings.losses(model, family.pool).detach() for model in (family.student, family.mean, *family.sources)
    )
    assert rules["source loss"].allclose(-sum(theirs) / 3) and rules["loss gap"].allclose(own - mean, atol=1e-5)
    kept = set(family.keep(rules["trimmed loss"].to_frame("value"), "value", 0.6))
    for label in range(10):
        ranked = [row in kept for row in own.argsort().tolist() if family.pool.labels[row] == label]
        low, high = ranked.index(True), ranked[::-1].index(True)
        assert abs(low - high) <= 2 and all(ranked[low:-high])


def test_a_rule_is_judged_at_its_better_fraction_paired_by_seed():
    def record(seed):
        levels = {"sdef@0.6": 3, "sdef@0.8": 9 * (seed == 0) - 1, "all data": 0, "source loss@0.6": 0}
        levels |= {"source loss@0.8": 5, "trimmed loss@0.6": 3 + (-1) ** seed}
        return {"result": {"measures": {f"accuracy.{name}": 10 * seed + level for name, level in levels.items()}}}

    board = study.verdicts({"rankings": {seed: record(seed) for seed in range(4)}})
    board = board[board.claim.str.contains("all data|trimmed|source")]
    assert list(board.verdict) == ["met", "unresolved", "not met", "not run"]
    assert list(board.measured.str[:5])[:3] == ["+3.00", "+0.00", "−2.00"]


def test_ssers_criterion_takes_the_most_accurate_run_that_reaches_the_rank():
    runs = [(0, -9, 9), (1, 1, 5), (2, 0, -0.2), (3, -2, -2)]
    sweep = [
        {"strength": strength, "target": "change", "penalty": penalty, "accuracy": gain}
        | {"change": rank + 10 * strength, "weights": 1}
        for strength, (penalty, rank, gain) in product([0, 0.3], runs)
    ]
    board = plan.criteria({"spectra": {0: {"result": {"measures": {}, "sweep": sweep}}}})
    [passed] = board[board.passes].itertuples()
    assert passed.proposal == "SSER, strength 0" and "change" in passed.needs and passed.measured.startswith("−0.20")
