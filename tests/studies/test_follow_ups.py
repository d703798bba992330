"""The three studies that continue the crop study: their own logic, and what their write-ups say in words."""

import numpy as np
import pytest
from commands import ROOT
from scipy.stats import t

from uws_crop.lab.records import read_record
from uws_crop.lab.sweeps.study import read_study
from uws_crop.policies import weigh
from uws_crop.sampler import sample
from uws_crop.studies import crop, first_operand, in_context, red
from uws_crop.studies.shared.tidying import Measures
from uws_crop.testbed.grammars import find_grammar
from uws_crop.testbed.grammars.contexts import posterior


def test_the_oracle_reads_only_what_the_window_shows():
    batch = sample(find_grammar("in-context").tape, rows=120, window=29, rng=np.random.default_rng(0), padded_share=0.5)
    visits = batch.visits
    weight, pool_from = weigh(in_context.oracle, visits)
    for i, (row, origin, label) in enumerate(zip(visits.row, visits.origin, visits.label, strict=True)):
        seen, expected = [], None
        for column in range(origin, origin + 18, 6):
            if column >= 0 and column + 5 <= 29 and batch.real[row, column] and expected is None:
                seen.append([*batch.inputs[row, column : column + 5], 0])
                expected = column + 4 - origin if posterior(np.array([seen]))[0, label] >= 0.5 else None
        assert (pool_from[i] if weight[i] else None) == expected
    assert 0.3 < weight.mean() < 0.7 and set(pool_from[weight > 0]) == {4, 10, 16}


def records(study, name):
    return read_study(study, ROOT / "data" / name).records


def test_in_context_the_task_was_learnt_and_the_anchor_did_not_land():
    ours = Measures(records(in_context, "in-context"), in_context.arms, in_context.scalars)
    margin = {arm: ours.seeds("op_margin", arm) for arm in in_context.arms}
    assert ours.seeds("skill", "control").min() > 0.7 and not in_context.readable(ours)
    assert ours.seeds("skill", "whole").astype(float).idxmin() == margin["whole"].astype(float).idxmin() == 0
    assert [arm for arm in margin if margin[arm].min() >= 0.1] == ["oracle"]
    assert max(margin["all"].max(), margin["half"].max()) < 0.06 and (margin["whole"] < 0.03).sum() == 1
    assert all(ours.gap("skill", arm).low < -0.05 < ours.gap("skill", arm).high for arm in ("all", "whole", "half"))
    assert ours.gap("blind_lean", "all", "whole").low > 0
    assert all(ours.seeds("removed", arm).min() < 0.5 for arm in in_context.arms)
    assert (ours.seeds("others_lost", "half") > 0.5).sum() == 2
    longer = read_record(ROOT / "data/in-context/longer/whole-s0.json")
    assert longer["config"]["seed"] == margin["whole"].astype(float).idxmin()
    assert longer["config"]["steps"] == 12_000 and longer["result"]["final"]["op_margin"] > 0.1


def test_the_first_operands_lean_comes_from_cuts_at_the_start():
    found = records(first_operand, "first-operand")
    verdict = first_operand.verdicts(found).verdict
    assert list(verdict.index[verdict == "met"]) == ["F2", "F3", "F4", "F7"]
    assert list(verdict.index[verdict == "unresolved"]) == ["F1", "F6"]
    assert Measures(found, first_operand.arms, first_operand.scalars).seeds("alone_only", "all").min() > 0


def test_ten_seeds_call_the_direction_and_the_halving_but_not_h1():
    pooled = first_operand.ten_seeds(records(first_operand, "first-operand"), records(crop, "crop"))
    assert {arm for arm in pooled if len(pooled[arm]) == 10} == {"control", "all", "whole"}
    assert first_operand.pooled_gap(pooled).low > 0
    assert tuple(crop.verdicts(pooled).loc["H1", ["verdict", "firm"]]) == ("pass", False)

    lean = {
        arm: np.array([runs[seed]["result"]["final"]["lean"] for seed in sorted(runs)]) for arm, runs in pooled.items()
    }
    long, short = lean["all"] - lean["whole"], lean["all-short"] - lean["whole-short"]
    a, b = long.var(ddof=1) / 10, short.var(ddof=1) / 5
    low = long.mean() - short.mean() - t.ppf(0.975, (a + b) ** 2 / (a**2 / 9 + b**2 / 4)) * np.sqrt(a + b)
    assert low > 0 and first_operand.halving(pooled).low == pytest.approx(low)


def test_red_the_readout_carries_about_half_of_what_whole_leaves():
    found = records(red, "red")
    ours, verdict = Measures(found, red.arms), red.verdicts(found).verdict
    assert ours.seeds("red_margin", "whole").min() > 0.2 and ours.seeds("lean", "whole").min() > 0.05
    assert all(ours.gap("red_margin", arm, "whole").mean > -0.02 for arm in ("whole-tied", "whole-mask"))
    assert list(verdict.index[verdict == "unresolved"]) == ["R4", "R6", "R7", "R10"]
    assert list(verdict.index[verdict == "not met"]) == ["R8", "R13"]
    lean = {arm: ours.level("lean", arm) for arm in red.arms}
    assert (
        0.4 < lean["whole"].mean / lean["all"].mean < 0.6 and 0.4 < lean["whole-tied"].mean / lean["whole"].mean < 0.6
    )
    assert all(lean[arm].low > theirs for arm, theirs in red.PUBLISHED["lean"].items())
    assert ours.seeds("unearned_lean", "whole-tied").min() > 0
    left = ours.level("lean_in_context", "whole-tied").mean / ours.level("lean_in_context", "whole").mean
    assert left == pytest.approx(2 / 3, abs=0.05)
