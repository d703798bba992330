"""The committed records are whole, and the figures that the README and the manual quote are theirs."""

from functools import cache

import pytest
from commands import ROOT

from uws_crop.lab.sweeps.study import find_study, read_study
from uws_crop.studies import text
from uws_crop.studies.crop.prose import Findings
from uws_crop.studies.digits import gates as digits
from uws_crop.studies.shared.trials.claims import reached, readings

README = " ".join((ROOT / "README.md").read_text().split())


@cache
def survey(name):
    return read_study(find_study(name), ROOT / "data" / name)


@pytest.mark.parametrize("name", sorted(folder.name for folder in (ROOT / "data").iterdir() if folder.is_dir()))
def test_no_run_is_missing_or_damaged(name):
    assert (list(survey(name).missing), survey(name).problems) == ([], [])


def test_the_crop_figures():
    ours = Findings(survey("crop").records)
    for arm in ("all", "whole", "control"):
        assert f"| `{arm}` | {ours.level('fragment_lean', arm):.2f} | {ours.level('op_margin', arm):.2f} |" in README
    assert ours.reproduction().value_counts().to_dict() == {"reproduces": 2, "too noisy to call": 4}
    lean = text.gates.measures(survey("text").records).fragment_lean.groupby("arm").mean()
    assert f"lean {lean['all']:.2f} under `all`, and {lean['whole']:.2f} under `whole`" in README


def test_the_digits_figures():
    records = survey("digits").records
    gain = digits.difference(digits.outcomes(records), digits.Claim("filtering", "baseline", "matched_iid"))
    assert f"changes accuracy by {gain:+.2f} points" in README
    auroc = digits.detection(records).pivot_table("auroc", ["arm", "start", "score"], "step")
    share, agreement = (auroc.loc[("flipped", "same", score), 10] for score in ("share", "agreement"))
    assert f"AUROC of {share:.2f}, and `agreement` {agreement:.2f}" in README
    rows = [("flipped", "same", score) for score in ("share", "agreement", "loss", "source_loss")]
    for row in [*rows, ("all-flipped", "same", "agreement"), ("flipped", "other", "agreement")]:
        cells = " | ".join(f"{value:.3f}" for value in auroc.loc[row, [0, 10, 100, 300]])
        assert f"| {cells} |" in (ROOT / "docs/subspace.md").read_text(), row


@pytest.mark.parametrize(("name", "arm"), [("language", "junk"), ("vision", "flipped")])
def test_the_figures_of_pretrained_models(name, arm):
    ours, unselected = (reached(readings(survey(name).records), arm, method) for method in ("agreement", "all data"))
    assert f"{ours.mean:.0f}% [{ours.low:.0f}, {ours.high:.0f}]" in README and f" {unselected.mean:.0f}%" in README


@pytest.mark.parametrize("name", ["language", "vision", "shift", "diverse"])
def test_no_score_clearly_wins_in_equal_time(name):
    claims = find_study(name).verdicts(survey(name).records)
    outcomes = set(claims.verdict[claims.claim.str.endswith("in equal time")])
    assert outcomes and "supported" not in outcomes
