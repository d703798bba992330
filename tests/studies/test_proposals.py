"""The proposals study at toy size, its verdicts, and what the pages say of them."""

import json
import math
import re

import pandas as pd
import pytest
from commands import ROOT

from uws_crop.lab.sweeps.study import find_study, read_study
from uws_crop.studies.proposals import scoreboard
from uws_crop.studies.proposals.criteria import CRITERIA, Limit
from uws_crop.studies.shared.estimates import Estimate
from uws_crop.subspace.cost import scale_table

study = find_study("proposals")
SMALL = {"width": 8, "proxy_width": 4, "depth": 2, "rank": 2}
TOY = {
    "rankings": SMALL | {"steps": 2, "warm_up": 2, "sources": 3, "every": 3, "labelled": 0.4, "refreshes": 1},
    "spectra": {"steps": 14, "sources": 4, "rank": 2, "width": 16, "penalties": (0.1, 3), "layers": "0.weight"},
    "costs": SMALL | {"batch": 5, "batches": 1},
}


def test_a_toy_run_measures_every_criterion_and_judges_none():
    records = {arm: {1000: study.run(config.but(seed=1000, **TOY[arm]))} for arm, config in study.arms.items()}
    for by in "share", "agreement":
        board = study.verdicts(records, by)
        assert board.measured.str.fullmatch(r"(−?[\d.]+ \(one seed\)(; )?)+").all()
        assert set(board.verdict) == {"not judged"}
    assert list(scoreboard.fates(board)) == ["gate", "proxy", "amortised"]
    spectra, costs = (records[arm][1000]["result"] for arm in ("spectra", "costs"))
    assert spectra["sser"][-1]["change"] < spectra["constrained"]["change"]
    assert costs["arithmetic"]["scales"] == scale_table()
    assert scoreboard.scorer_costs(costs, "flops")["sdef"] == pytest.approx(2, abs=0.1)


def board_of(monkeypatch, broken=(), seeds=3):
    """The board if every measure is one unit on the safe side of its limit, but for those that are `broken`."""
    table = {}
    for limit in (limit for criterion in CRITERIA for limit in criterion.limits):
        name = limit.measure.format(by="share")
        value = limit.threshold + (-1 if (limit.broken == "above") != (name in broken) else 1)
        table[name] = [value + 0.01 * seed for seed in range(seeds)]
    monkeypatch.setattr(scoreboard, "lookup", lambda records: table.__getitem__)
    return study.verdicts({})


@pytest.mark.parametrize("criterion", CRITERIA, ids=lambda criterion: criterion.limits[0].measure)
def test_each_criterion_kills_its_own_method_once_all_its_limits_are_broken(monkeypatch, criterion):
    names = [limit.measure.format(by="share") for limit in criterion.limits]
    board = board_of(monkeypatch, names)
    assert set(board.method[board.verdict.str.startswith("killed")]) == {criterion.method}
    assert board.verdict[CRITERIA.index(criterion)] == "killed" + ", provisionally" * criterion.provisional
    for spared in names[: 2 * (len(names) - 1)]:
        assert board_of(monkeypatch, set(names) - {spared}).verdict.str.startswith("kept").all()


@pytest.mark.parametrize(
    "broken, seeds, expected",
    [
        ([], 3, {"gate": "kept, provisionally", "sser": "kept"}),
        (["gate.saving", "sser.weights.rank"], 3, {"gate": "killed, provisionally", "sser": "kept"}),
        (["gate.saving", "gate.share.recall"], 3, {"gate": "killed"}),
        (["sser.weights.rank", "sser.change.accuracy"], 3, {"sser": "killed"}),
        (["gate.share.recall"], 2, {"gate": "not judged", "sser": "not judged"}),
    ],
)
def test_a_proposals_fate(monkeypatch, broken, seeds, expected):
    assert scoreboard.fates(board_of(monkeypatch, broken, seeds)).items() >= expected.items()


def test_the_edges_of_a_limit():
    below, above, unclear = (Limit("", "", how, 1) for how in ("below", "above", "not clearly above"))
    assert [scoreboard.is_broken(each, Estimate(1, 0, 2, 3)) for each in (below, above)] == [False, False]
    assert [scoreboard.is_broken(unclear, Estimate(5, low, 9, 3)) for low in (0, 1, 2)] == [True, True, False]
    assert scoreboard.centre([1, 2, 3, 4, 5, 90, math.nan], below._replace(median=True)) == (3.5, 1, 90, 6)
    assert scoreboard.fate(["not judged", "fails"]) == "killed"
    assert scoreboard.fate(["not judged", "passes on a CPU"]) == "not judged"


def test_the_best_penalty_is_the_most_accurate_that_reaches_the_rank():
    rows = pd.DataFrame({"penalty": [0, 1, 2, 3], "rank": [-9, 1, 0, -2], "accuracy": [9, 0, -1, -2]})
    assert scoreboard.best_penalty(rows) == 2
    assert scoreboard.best_penalty(rows.assign(rank=rows["rank"] + 5)) == 3


@pytest.fixture(scope="module")
def committed():
    found = read_study(study, ROOT / "data/proposals")
    assert not found.missing and not found.problems
    return found.records


def test_measures_are_what_the_records_hold(committed):
    values, (rankings, spectra, costs) = scoreboard.lookup(committed), (committed[a][0]["result"] for a in study.arms)
    rho = [row["rho"] for row in rankings["following"] if (row["place"], row["by"]) == ("embedding", "share")]
    flops, seconds = costs["measured"]["flops"], costs["measured"]["seconds"]
    expected = {
        "amortised.embedding.share.rolling": sum(rho) / 6,
        "amortised.embedding.share.drift": (abs(rho[0] - rho[2]) + abs(rho[3] - rho[5])) / 2,
        "amortised.embedding.overhead": (102 * flops["embedding"] + 2 * flops["exact"]) / (0.8 * flops["forward"]),
        "proxy.share.gain.0.4": rankings["accuracy"]["proxy share.0.4"] - rankings["accuracy"]["random.0.4"],
        "gate.saving": 100 * (seconds["step"] - seconds["gated step"]) / seconds["step"],
        "confidence.passes": 100 * sum(row["bound"] <= 30 for row in spectra["confidence"]["sources"]) / 32,
    }
    assert {name: values(name)[0] for name in expected} == pytest.approx(expected)


def test_each_page_and_the_manual_give_the_recorded_verdict(committed):
    fates, by_agreement = (scoreboard.fates(study.verdicts(committed, by)) for by in ("share", "agreement"))
    manual = (ROOT / "docs/proposals.md").read_text()
    assert len(fates) == 6
    for name, fate in fates.items():
        verdicts = [fate, *([by_agreement[name]] if name in by_agreement else [])]
        page = json.loads((ROOT / f"nbs/lib/subspace/proposals/{name}.ipynb").read_text())["cells"][0]["source"]
        [row] = [line for line in manual.splitlines() if line.startswith("|") and f"/{name}.ipynb" in line]
        for text in "".join(page), row:
            assert re.findall(r"\*\*((?:kept|killed)[^*]*)\*\*", text.lower()) == verdicts, name
    recommended = set(re.findall(r"^from uws_crop\.subspace\.proposals\.(\w+)", manual, re.MULTILINE))
    assert recommended == {name for name, fate in fates.items() if "kept" in (fate, by_agreement.get(name))}
