"""The committed records are whole, and they bear out the README, the landing page and the manual."""

from functools import cache

import pytest
from commands import ROOT

from uws_crop.lab.sweeps.study import find_study, read_study
from uws_crop.studies import cleaning, proposals, text
from uws_crop.studies.cleaning.gates import by_rule
from uws_crop.studies.crop.prose import Findings
from uws_crop.studies.crop.published import H2_MISSES, LEAN_KEPT
from uws_crop.studies.digits import gates as digits
from uws_crop.studies.proposals import scoreboard
from uws_crop.studies.shared.estimates import judge
from uws_crop.studies.shared.tidying import Measures

README, LANDING = (" ".join((ROOT / page).read_text().split()) for page in ("README.md", "index.qmd"))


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


def test_only_h3_reproduces_firmly():
    ours = Findings(survey("crop").records)
    assert set(ours.failing()) & set(H2_MISSES) == {"cut-only"}
    assert ours.reproduction().to_dict() == dict.fromkeys(["H1", "H4", "H5", "rule"], "too noisy to call") | {
        "H2": "misses on other arms",
        "H3": "reproduces",
    }
    assert all("only this one (H3) reproduces firmly" in page for page in (README, LANDING))
    assert "only `cut-only` misses in both" in README
    assert f"`half` removed {1 - LEAN_KEPT['half']:.0%} of" in README
    assert f"Here it removes {1 - ours.gap('lean', 'half').mean / ours.gap('lean', 'all').mean:.0%}" in README


def test_real_text_is_compared_at_equal_pull():
    level = Measures(survey("text").records, text.arms).level
    lean, auroc = ({arm: level(measure, arm).mean for arm in text.arms} for measure in ("fragment_lean", "auroc"))
    assert (
        f"lean {lean['all-matched']:.2f} if every cut span is pulled, and {lean['whole']:.2f} under `whole`" in README
    )
    for page in README, LANDING:
        assert f"AUROC of {auroc['whole']:.2f}, against {auroc['all-matched']:.2f}" in page


@pytest.mark.parametrize(
    ("measure", "verdict", "sentence"),
    [
        (
            "matched_iid",
            "unresolved",
            "by {ours} points, so the published gain ({theirs}, from three seeds) is unresolved",
        ),
        ("final_iid", "supported", "{theirs}, did reproduce: {ours}"),
        ("final_ood", "contradicted", "{theirs}, did not: {ours}"),
    ],
)
def test_the_published_effects_of_filtering(measure, verdict, sentence):
    [claim] = [claim for claim in digits.CLAIMS if claim.published and claim.measure == measure]
    effect = digits.difference(digits.outcomes(survey("digits").records), claim)
    assert judge(effect, claim.published) == verdict
    assert sentence.format(ours=f"{effect:+.2f}", theirs=f"{claim.published:+.2f}".replace("-", "−")) in README
    if measure == "matched_iid":
        assert f"at equal examples by {effect:+.2f} points" in LANDING


def test_the_figures_for_flipped_labels():
    records = survey("digits").records
    auroc = digits.detection(records).pivot_table("auroc", ["arm", "start", "score"], "step")
    share, agreement = (auroc.loc[("flipped", "same", score), 10] for score in ("share", "agreement"))
    assert f"AUROC of {share:.2f}, and `agreement` {agreement:.2f}" in README
    rows = [("flipped", "same", score) for score in ("share", "agreement", "loss", "source_loss")]
    for row in [*rows, ("all-flipped", "same", "agreement"), ("flipped", "other", "agreement")]:
        cells = " | ".join(f"{value:.3f}" for value in auroc.loc[row, [0, 10, 100, 300]])
        assert f"| {cells} |" in (ROOT / "docs/subspace.md").read_text(), row


@pytest.mark.parametrize("score", ["share", "agreement"])
@pytest.mark.parametrize("rival", ["all data, with half its examples", "all data, in equal time"])
def test_no_score_meets_the_goal_or_saves_time_in_any_of_ten_settings(score, rival):
    tables = [find_study(name).verdicts(survey(name).records) for name in ("language", "vision", "shift", "diverse")]
    found = [verdict for table in tables for verdict in table.verdict[table.claim == f"{score} beats {rival}"]]
    assert len(found) == 10 and "supported" not in found
    assert all("Each score met it in none of [ten settings]" in page for page in (README, LANDING))


def test_the_one_proposal_that_is_kept_passes_a_gate_that_noise_passes():
    records = survey("proposals").records
    by_share, by_agreement = (scoreboard.fates(proposals.verdicts(records, by)) for by in ("share", "agreement"))
    assert [name for name, fate in by_share.items() if not fate.startswith("killed")] == ["confidence"]
    assert len(by_share) == 6 and by_agreement["proxy"] == "kept"
    real, noise = (scoreboard.lookup(records)(f"confidence.{name}").mean() for name in ("passes", "noise_passes"))
    assert noise >= real and f"admits {real:.0f}% of real directions, and {noise:.0f}% of pure noise's" in README
    assert all("The sixth passes a gate that noise passes too" in page for page in (README, LANDING))


def test_the_cleaning_figures():
    records = survey("cleaning").records
    gates, means = cleaning.verdicts(records), by_rule(records).groupby(["rule", "arm"])[["f1", "dropped"]].mean()
    ours, uniform = means.loc["ours"], [arm for arm in records if "uniform" in arm]
    assert not ours.dropped.filter(like="clean").any()
    assert (ours.f1[uniform] > means.loc["cleanlab"].f1[uniform]).sum() == len(uniform) - 1 == 5
    assert f"F1 of {ours.f1[uniform].min():.2f} to {ours.f1[uniform].max():.2f}, above cleanlab's in five of" in README
    assert f"swapped answers with {ours.f1['answers-swapped-20']:.2f}" in README
    assert f"met {gates.met.sum()} of its {len(gates)} planned" in README
