"""The committed records bear out what five write-ups say in words. Their numbers are computed on the page."""

import re
import shutil
from functools import cache

import nbformat
import pytest
from commands import ROOT, run

from uws_crop.lab.sweeps.study import find_study, read_study
from uws_crop.studies import crop, fragments, long_spans, planted
from uws_crop.studies.crop import gates as crop_gates
from uws_crop.studies.crop.published import H2_MISSES, PUBLISHED
from uws_crop.studies.crop.tables import by_role
from uws_crop.studies.digits import gates as digits
from uws_crop.studies.shared.estimates import estimate
from uws_crop.studies.shared.tidying import Measures, tidy


@cache
def records(name):
    return read_study(find_study(name), ROOT / "data" / name).records


def unclear(difference):
    return difference.low < 0 < difference.high


@pytest.mark.parametrize(
    ("name", "chosen"),
    [
        ("crop", "*.json"),
        ("crop", "whole-s0.json"),
        ("first-operand", "end-cut-s5.json"),
        ("red", "whole-s0.json"),
        ("in-context", "half-s0.json"),
        ("long-spans", "enough-opening-s0.json"),
        ("fragments", "control-s0.json"),
        ("planted", "feature-s0.json"),
        ("digits", "flipped-s0.json"),
        ("tasks", "minilm-s0.json"),
    ],
)
def test_a_page_draws_from_any_part_of_a_readers_records_and_leaves_our_reading_out(tmp_path, name, chosen):
    for path in (ROOT / "data" / name).glob(chosen):
        shutil.copy(path, tmp_path)
    shutil.copytree(ROOT / "nbs/results", tmp_path / "results")
    run(tmp_path, f"papermill results/{name}.ipynb -p records .")
    cells = nbformat.read(tmp_path / f"runs/write-ups/{name}.ipynb", 4).cells
    outputs = [output.get("data", {}) for cell in cells for output in cell.get("outputs", [])]
    prose = "\n".join(output.get("text/markdown", "") for output in outputs)
    assert any("application/vnd.plotly.v1+json" in output for output in outputs)
    assert "<details>" in prose and not re.search(r"\bnan\b", prose)
    assert not re.search(r"(?m)^\*\*", prose)  # our answer opens in bold
    assert ("Partial records" in prose) == (chosen != "*.json")


@pytest.fixture(scope="module")
def cut():
    return Measures(records("crop"), crop.arms, crop_gates.scalars)


def test_crop_which_lines_to_pull(cut):
    lean = {arm: cut.gap("fragment_lean", arm) for arm in ("all", "scaled", "half", "knowable", "whole")}
    assert lean["all"].low > lean["scaled"].mean > lean["half"].mean > lean["half"].low > 0
    assert unclear(lean["whole"]) and unclear(lean["knowable"])
    assert abs(cut.level("fragment_lean", "all").mean - PUBLISHED["fragment_lean"]["all"]) < 0.02
    assert cut.gap("op_margin", "whole", "all").mean > 0


def test_crop_verdicts():
    board = crop.verdicts(records("crop"))
    assert list(board.index[board.verdict == board.published]) == ["H1", "H2", "H3", "H4", "H5"]
    assert list(board.index[board.firm]) == ["H2", "H3", "Q1"]
    assert board.verdict[["H1", "H5", "rule", "Q1", "Q2", "Q3"]].tolist() == [
        *("pass", "pass", "whole"),
        *("steps", "fragments", "pass"),
    ]
    main = [run for arm in ("all", "whole", "control") for run in records("crop")[arm].values()]
    assert len({run["environment"]["code"] for run in main}) == 1


def test_crop_hypotheses(cut):
    assert unclear(cut.gap("lean", "all")) and cut.gap("lean", "cut-only").low > 0

    means = cut.table.groupby(["measure", "arm"]).value.mean()
    assert [arm for arm in crop_gates.SOURCE_ARMS if not crop_gates.holds(means, arm)] == ["cut-only", "whole-tied"]
    assert H2_MISSES == ["cut-only", "all-short", "whole-short"]
    accuracy = means.unstack().filter(like="eem.", axis=0)
    harm = accuracy[list(crop_gates.SOURCE_ARMS)].sub(accuracy["control"], axis=0).abs().stack()
    assert list(harm.index[harm > crop_gates.TASK_GAP]) == [("eem.difference", "whole-tied")]
    margin, lost = cut.level("op_margin", "cut-only"), cut.gap("eem.difference", "control", "whole-tied")
    assert margin.low < crop_gates.MARGIN_KEPT * means["op_margin", "all"] < margin.high
    assert lost.low < crop_gates.TASK_GAP < lost.high

    for arm in ("control", "whole", "knowable"):
        assert (cut.seeds("fragment_lean", "all") > cut.seeds("fragment_lean", arm)).all()
    cosines = by_role(records("crop"), "fragments", ["all"]).groupby(["row", "column"]).value.mean()
    assert cosines.idxmax() == ("from ⏎", "⏎")
    assert means["contrast", "all"] < 0.05 * means["fragment_lean", "all"]

    long, short = (cut.gap("lean", f"all{window}", f"whole{window}") for window in ("", "-short"))
    theirs = PUBLISHED["lean"]
    assert long.low < short.mean < long.mean
    assert theirs["all-short"] - theirs["whole-short"] < theirs["all"] - theirs["whole"]
    assert cut.level("lean", "all-short").high < 0 < cut.gap("fragment_lean", "all-short", "control-short").low
    assert unclear(cut.gap("fragment_lean", "whole-short", "control-short"))

    assert all(unclear(cut.gap("lean", arm, "whole")) for arm in ("whole-tied", "whole-mask", "control"))
    assert all(cut.gap(lean, "all-tied", "whole-tied").low > 0 for lean in ("lean", "fragment_lean"))


def test_crop_open_questions(cut):
    assert unclear(cut.gap("eem.difference", "all-short")) and unclear(cut.gap("eem.difference", "control-short"))
    for arm in ("all-2500", "all-short-2500", "control-short-2500"):
        assert cut.gap("eem.difference", arm).low < -0.064 < cut.gap("eem.difference", arm).high < 0

    for arm in ("all", "whole"):
        assert cut.level("removed.1", arm).mean > 0.9 and abs(cut.level("others_lost.1", arm).mean) < 0.001
    assert abs(cut.level("fragments_lost.1", "whole").mean) < 0.01 and unclear(cut.level("fragments_lost.1", "all"))

    fragment, first = (cut.gap(lean, "all-packed", "control-packed") for lean in ("fragment_lean", "lean"))
    assert first.high < 0 < fragment.low and abs(fragment.mean + first.mean) < 0.01
    assert -0.05 < cut.gap("op_margin", "all-packed", "whole").high < 0
    assert 0 < cut.gap("eem.difference", "all-packed", "whole").mean < 0.02
    assert cut.gap("eem.difference", "control-packed").low > 0
    assert cut.gap("fragment_loss", "control-packed").low > 3


def test_crop_looking_inside(cut):
    pull = by_role(records("crop"), "pull_by_role", ["all"]).groupby("column").value.mean()
    assert pull["op"] > 0.9
    assert unclear(cut.gap("readout_gap", "all", "all-tied")) and unclear(cut.gap("margin_drift", "all", "all-tied"))
    assert all(cut.gap("newline_embedding", f"all{tied}", f"whole{tied}").low > 0.1 for tied in ("", "-tied"))


def test_long_spans():
    board, ours = long_spans.verdicts(records("long-spans")), Measures(records("long-spans"), long_spans.arms)
    meeting = board.index[board.verdict == "meets the goal"]
    assert list(meeting) == ["scaled-throughout", "enough-throughout", "opening-opening"]
    assert board.verdict[board.verdict != board.predicted].to_dict() == {"opening-throughout": "loses margin"}
    leaning = ["all-opening", "scaled-opening", "enough-opening"]
    assert list(board.index[board.firm]) == leaning and set(board.verdict[[*leaning, "all-throughout"]]) == {"leans"}
    for arm in leaning:
        assert abs(ours.gap("fragment_lean", arm, "all-opening").mean) < 0.03
        assert ours.level("peak_lean", arm).mean > 0.85
    assert ours.level("opening_margin", "scaled-opening").high < 0.02
    assert all(
        unclear(ours.gap("opening_margin", arm, "knowable-opening")) for arm in ("all-opening", "enough-opening")
    )
    assert unclear(ours.gap("fragment_lean", "all-throughout", "control-throughout"))
    assert board.support["all-throughout"] > 0.9  # "probably"
    lost, oracle = (ours.level("middle_margin", f"{policy}-throughout") for policy in ("opening", "knowable"))
    assert lost.high < oracle.low / 4
    assert ours.gap("fragment_lean", "opening-throughout", "control-throughout").high > crop_gates.BAND
    assert abs(ours.gap("opening_margin", "opening-opening", "knowable-opening").mean) < 0.02
    assert ours.gap("pull_kept", "enough-throughout", "scaled-throughout").low > 0
    assert ours.gap("peak_lean", "opening-opening", "control-opening").mean < 0
    for policy in (*long_spans.WINDOW_ONLY, "knowable"):
        assert ours.gap("peak_lean", f"{policy}-throughout", "control-throughout").low < 0
    for evidence in ("opening", "throughout"):
        control = ours.seeds("fragment_lean", f"control-{evidence}")
        assert crop_gates.BAND < control.max() - control.min() < 3 * crop_gates.BAND


def test_fragments():
    board = fragments.verdicts(records("fragments"))
    assert list(board.index[board.tells]) == [("all", "share"), ("whole", "share")]
    assert board.loc[["all", "whole"], ["beats loss", "beats loss_at_mean"]].all(axis=None)
    aurocs = fragments.aurocs(records("fragments")).query("lines == 'anchored'").drop(columns="lines")
    by_seed, by_length = (aurocs.groupby(["arm", by]).mean() for by in ("seed", "length"))
    assert estimate(by_seed.agreement["all"]).low > 0.5
    assert abs(by_seed.share_random["all"].mean() - 0.5) < 0.02 and aurocs.share_random.max() > fragments.TELLS
    assert fragments.aurocs(records("fragments")).query("arm == 'all' and lines == 'other'").share.mean() < 0.05
    runs = [run for by_seed in records("fragments").values() for run in by_seed.values()]
    assert {run["config"]["model"] for run in runs} == {"crop/control-s0.safetensors"}
    assert (by_seed[["loss", "loss_at_mean"]].groupby("arm").mean() < 0.5).all(axis=None)
    assert (by_seed.loc["all"] - by_seed.loc["whole"]).mean().abs().max() < 0.02
    at_mean, share = by_length.loss_at_mean["all"], by_length.share["all"]
    assert at_mean[2] >= share[2] and at_mean[[3, 4]].max() < 0.3 and share.min() > fragments.TELLS
    patterns = tidy(records("fragments"), lambda result: result["patterns"], ["lines", "first", "last", "share"])
    share = patterns.query("arm == 'all'").groupby(["lines", "first", "last"]).share.mean()
    assert share["anchored", 0, 1] > share["anchored", 4, 5] > share["other", 0, 1]


def test_planted():
    assert planted.verdicts(records("planted")).verdict.tolist() == ["met"] * 4
    recovered = planted.cells(records("planted")).groupby(["arm", "sources", "noise"]).recovered
    fewest, most = recovered.min(), recovered.max()
    assert (
        fewest["model", 16, 0.1] == fewest["model", 24, 0.3] == fewest["model", 10, 0.03] == 8
    )  # "two or three times"
    assert fewest["model", 24, 0.5] < 8 and most["model", 96, 2] < 8
    assert (fewest == 8).groupby(["arm", "noise"]).is_monotonic_increasing.all()  # so the counts are thresholds
    assert fewest["model", 10, 0.1] == most["model", 10, 0.1] == 7
    assert (fewest["feature"] >= fewest["model"]).all()


@cache
def outcomes():
    return digits.outcomes(records("digits"))


def gain(regime, measure, against="baseline", arm="clean"):
    return digits.difference(outcomes(), digits.Claim(regime, against, measure, arm=arm))


def test_digits_with_clean_labels():
    for measure in ("matched_iid", "matched_ood"):
        assert unclear(gain("filtering", measure)) and gain("filtering", measure).high < 0.67
    for measure in ("matched_iid", "final_iid", "final_ood"):
        assert unclear(gain("filtering", measure, "filtering, random basis"))
        assert not any(gain(regime, measure).low > 0 for regime in outcomes().regime.unique())
    assert gain("filtering", "final_iid").high < 0 and gain("filtering", "final_ood").high < 0
    early = outcomes().query("arm == 'clean' and measure == 'matched_iid'").pivot_table("value", "seed", "regime")
    triples = (early["filtering"] - early["baseline"]).to_numpy().reshape(10, 3).mean(1)
    assert (triples.round(2) >= 0.67).sum() == 1 and triples.min() < 0
    noisy = outcomes().query("arm == 'clean' and measure == 'final_ood'").pivot_table("value", "seed", "regime")
    change = noisy["filtering"] - noisy["baseline"]
    assert 0.74 - change.mean() > 3 * change.std() / 3**0.5  # too far for three seeds' luck

    assert gain("importance sampling", "matched_iid").high < 0 and gain("constraint", "final_iid").high < 0
    assert gain("constraint", "final_iid", "constraint, random basis").low > 0
    for measure in ("alignment", "effective_rank", "spectral_entropy", "weights_effective_rank"):
        assert gain("constraint", measure).low > 0


def test_digits_with_wrong_labels():
    auroc = digits.detection(records("digits")).groupby(["arm", "start", "step", "score"]).auroc.mean()
    early = auroc["flipped", "same", 10]
    assert list(early.nlargest(3).index) == ["source_loss", "agreement", "loss"]
    assert 0.48 < early["share"] <= early["share_random"]
    assert auroc["flipped", "same", 30, "loss"] < early["agreement"] < auroc["flipped", "same", 100, "loss"]
    assert auroc["all-flipped", "same", 10, "agreement"] > 0.95 > 0.8 > auroc["all-flipped", "same", 100, "agreement"]
    assert auroc["flipped", "other", 100, "agreement"] < 0.1
    assert not any(gain(regime, "final_iid", arm="flipped").low > 0 for regime in outcomes().regime.unique())
    planned = [claim for claim in digits.CLAIMS if claim.arm == "flipped"]
    assert [claim.measure for claim in planned] == ["final_iid"] * 3 and (
        "agreement",
        "source_loss",
    ) in digits.DETECTORS
    assert all(digits.difference(outcomes(), claim).high < 0 for claim in planned)
    assert gain("high agreement", "final_ood", arm="flipped").low > 0
    assert gain("high agreement", "final_iid").high < 0 and gain("high agreement", "final_ood").high < 0


def test_digits_stability_and_biases():
    stability = digits.stability(records("digits")).query("arm == 'clean'")
    assert stability.groupby("seed")[["worst_angle", "null_worst_angle"]].max().mean().min() > 88
    hidden = stability.query("name == '0.weight'")
    assert estimate(hidden.captured - hidden.null_captured).low > 0 and hidden.captured.mean() < 0.2
    assert gain("filtering", "matched_iid", "random selection", "clean-weights").high < 0
    assert unclear(gain("filtering", "matched_iid", "filtering, random basis", "clean-weights"))
