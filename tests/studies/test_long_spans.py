import pytest
from commands import ROOT

from uws_crop.audit.advice import LONG_SPANS
from uws_crop.lab.sweeps.study import read_study
from uws_crop.studies import long_spans
from uws_crop.studies.shared.tidying import Measures

LEVELS = {"opening_margin": 0.8, "middle_margin": 0.8, "fragment_lean": 0.0}
MEANS = {(measure, arm): value for measure, value in LEVELS.items() for arm in long_spans.arms}


@pytest.mark.parametrize(
    ("arm", "changes", "expected"),
    [
        ("enough-throughout", {}, "meets the goal"),
        ("enough-throughout", {"middle_margin enough-throughout": 0.7}, "loses margin"),
        ("enough-throughout", {"middle_margin knowable-throughout": 0.1}, "unresolved"),
        ("enough-opening", {"middle_margin enough-opening": 0, "middle_margin knowable-opening": 0}, "meets the goal"),
        ("enough-opening", {"opening_margin enough-opening": 0.7}, "loses margin"),
        ("enough-opening", {"fragment_lean enough-opening": 0.06, "opening_margin enough-opening": 0}, "leans"),
        (
            "enough-opening",
            {"fragment_lean enough-opening": 0.06, "fragment_lean control-opening": 0.02},
            "meets the goal",
        ),
    ],
)
def test_every_branch(arm, changes, expected):
    assert long_spans.standing(arm, MEANS | {tuple(key.split()): value for key, value in changes.items()}) == expected


@pytest.mark.parametrize(("evidence", "longest_fragment"), [("throughout", 4), ("opening", 32)])
def test_the_study_at_toy_size(evidence, longest_fragment):
    names = ours, oracle, control = [f"{name}-{evidence}" for name in ("opening", "knowable", "control")]
    records = {arm: {0: long_spans.run(long_spans.arms[arm].but(steps=30, width=8, depth=1))} for arm in names}
    kept = {arm: Measures(records, names).level("pull_kept", arm).mean for arm in names}
    assert 0 == kept[control] < kept[ours] < kept[oracle] <= 1
    assert len(records[ours][0]["result"]["lean_by_position"]) == longest_fragment
    verdicts = long_spans.verdicts(records)["verdict"]
    assert list(verdicts.index[verdicts != "not run"]) == [ours]


def test_the_audits_advice_is_what_the_records_show():
    outcome = long_spans.verdicts(read_study(long_spans, ROOT / "data/long-spans").records)["verdict"]
    leaning = {arm.split("-")[0] for arm in outcome.index[outcome == "leans"]}
    assert set(long_spans.WINDOW_ONLY) - leaning == {LONG_SPANS.policy}
    assert (outcome["enough-throughout"], outcome["opening-throughout"]) == ("meets the goal", "loses margin")
