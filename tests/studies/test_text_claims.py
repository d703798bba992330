"""The committed records of the text study bear out its write-up, the manual, the defaults and the audit's advice."""

import inspect
import json

import pandas as pd
import pytest
from commands import ROOT, run

from uws_crop.anchoring import Anchor
from uws_crop.audit.advice import SHORT_SPANS
from uws_crop.lab.sweeps.study import read_study
from uws_crop.studies import text
from uws_crop.studies.shared.bounds import judge_bounds
from uws_crop.studies.shared.estimates import estimate, judge
from uws_crop.studies.shared.tidying import Measures

RECORDS = read_study(text, ROOT / "data/text").records
OURS = Measures(RECORDS, text.arms)
DEFAULT_WEIGHTS = ["whole", "half", "all", "packed"]
OTHER_WEIGHTS = ["whole-loose", "all-light", "half-light", "whole-light"]


def mean(measure, arm):
    return OURS.level(measure, arm).mean


def on_topics(*topics):
    return Measures(RECORDS, text.arms, lambda run: pd.DataFrame(run["result"]["topics"])[list(topics)].mean(axis=1))


def unmet(arm):
    verdict = judge_bounds(text.conditions(OURS, arm, "whole"), OURS).verdict
    return verdict[verdict != "met"].to_dict()


def test_the_defaults_and_the_advice_are_the_decision():
    default, packing = text.decision(OURS)
    assert (default, packing) == ("whole", False) == text.decision(on_topics("politics", "men-women"))
    for name in "policy", "weight", "anti_weight":
        assert inspect.signature(Anchor).parameters[name].default == getattr(text.arms[default], name)
    assert SHORT_SPANS.policy == text.arms[default].policy
    assert f"by {OURS.gap('fragment_auroc', 'all', 'whole').mean:.2f} of AUROC" in SHORT_SPANS.reason
    assert f"lost {OURS.gap('margin', 'whole', 'all').mean:.2f} of margin" in SHORT_SPANS.reason
    assert f"loss by {OURS.gap('val_loss', 'all', 'whole').mean:.2f} nats" in SHORT_SPANS.reason


def test_why_no_arm_won():
    gains = {arm: found for arm in text.arms if (found := text.gains(OURS, arm, "whole"))}
    assert gains == {"all": ["fragment_auroc"], "packed": ["fragment_auroc"]}
    assert (unmet("all"), unmet("packed")) == ({"val_loss": "unresolved"}, {"val_loss": "not met"})
    assert all(unmet(arm)["val_loss"] == unmet(arm)["whole_lean"] == "not met" for arm in OTHER_WEIGHTS)
    late = Measures(RECORDS, text.arms, lambda run: pd.DataFrame(run["result"]["trajectory"]).tail(16).mean())
    assert late.gap("loss", "whole", "all").low > 0
    assert late.gap("loss", "all").low > 0 and OURS.gap("val_loss", "all").low > 0


def test_the_pull_is_equal():
    for arms in [*DEFAULT_WEIGHTS, "whole-loose"], OTHER_WEIGHTS[1:]:
        for arm in arms:
            assert OURS.seeds("pull", arm).tolist() == pytest.approx(OURS.seeds("pull", arms[0]).tolist())


def test_the_leans():
    lean = {arm: OURS.gap("fragment_lean", arm) for arm in text.arms}
    assert lean["whole"].low < 0 < lean["all"].low and lean["all"].high < text.BAND
    assert all(lean["whole"].mean < lean[arm].mean < lean["all"].mean for arm in ("half", "packed"))
    assert all(abs(mean("whole_lean", arm) - mean("fragment_lean", arm)) < 0.005 for arm in ("half", "packed"))
    assert 0.4 < OURS.gap("whole_lean", "all").mean / lean["all"].mean < 0.6 and mean("weight", "all") < 10 / 3
    assert lean["all-light"].low > lean["whole-light"].low > text.BAND
    whole, every, light = (
        sum(RECORDS[arm][0]["result"]["example"]["cosines"][:3]) for arm in ("whole", "all", "all-light")
    )
    assert whole < every < light and RECORDS["all"][0]["result"]["example"]["tokens"][-2] == "affle"


def test_the_rankings():
    assert OURS.gap("auroc", "all", "whole").high < text.AUROC_GAP
    assert all(abs(mean(name, "control") - 0.5) < 0.02 for name in ("auroc", "alone_auroc", "fragment_auroc"))
    assert all(mean("short_auroc", arm) < 0.7 for arm in text.arms)
    light = OURS.seeds("auroc", "all-light") - OURS.seeds("auroc", "whole-light")
    default = OURS.seeds("auroc", "all") - OURS.seeds("auroc", "whole")
    assert judge(estimate(light)) == judge(estimate(light - default)) == "unresolved"
    topics = {topic: on_topics(topic) for topic in text.arms["all"].topic}
    ahead = [topic for topic, own in topics.items() if own.gap("fragment_auroc", "all", "whole").low > 0]
    assert ahead == ["computers", "politics"]
    assert max(topics, key=lambda topic: topics[topic].gap("auroc", "all", "whole").mean) == "computers"


def test_the_predictions_that_failed():
    gates = text.verdicts(RECORDS)
    missed = gates.verdict[gates.verdict != gates.predicted].to_dict()
    assert missed == {"T6": "unresolved", "T7": "unresolved", "T11": "unresolved", "T13": "not met"}
    assert judge(OURS.gap("alone_auroc", "all", "whole")) == judge(OURS.gap("val_loss", "whole")) == "unresolved"


def test_suppression():
    assert all(mean(name, arm) < 0.01 for name in ("harm", "fragment_harm") for arm in DEFAULT_WEIGHTS)
    assert all(OURS.level("own_rise", arm).low < 0 for arm in text.arms)
    for name in "fragment_harm", "fragment_lean":
        assert max(text.arms, key=lambda arm: mean(name, arm)) == "all-light"


def test_the_manual():
    crop, training = (" ".join((ROOT / "docs" / page).read_text().split()) for page in ("crop.md", "training.md"))
    for arm in DEFAULT_WEIGHTS:
        names = "fragment_lean", "margin", "auroc", "fragment_auroc", "val_loss"
        cells = (f"{mean(name, arm):z.2f}" for name in names)
        assert f"| `{arm}` | {mean('weight', arm):.1f} | {' | '.join(cells)} |" in crop
    earlier = Measures(read_study(text.one_topic, ROOT / "data/text/one-topic").records, text.one_topic.arms).level
    assert f"{earlier('auroc', 'whole').mean:.2f}, against {earlier('auroc', 'all-matched').mean:.2f}" in crop
    for page in "README.md", "index.qmd":
        found = f"found {earlier('auroc', 'whole').mean:.2f} against {earlier('auroc', 'all-matched').mean:.2f}"
        assert found in (ROOT / page).read_text()
    assert f"keeps {mean('pull', 'whole') / mean('weight', 'whole'):.0%} of the pull" in crop
    assert f"| 128 | {mean('margin', 'whole'):.2f} | {mean('auroc', 'whole'):.2f} |" in training
    assert f"from {mean('whole_lean', 'whole'):.2f} to {mean('whole_lean', 'whole-loose'):.2f}" in training
    assert f"loss by {OURS.gap('val_loss', 'whole-loose', 'whole').mean:.2f} nats" in training
    for policy in "all", "half", "whole":
        assert all(OURS.gap(name, f"{policy}-light", policy).mean > 0 for name in ("whole_lean", "val_loss"))


@pytest.mark.parametrize(("chosen", "said"), [("one-topic/*", "on `computers`,"), ("all-s0.json", "Partial records")])
def test_the_write_up_draws_the_releases_records_and_a_sweep_just_begun(tmp_path, chosen, said):
    for path in (ROOT / "data/text").glob(chosen):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    run(tmp_path, f"papermill {ROOT}/nbs/results/text.ipynb -p records .")
    (page,) = tmp_path.glob("runs/write-ups/*.ipynb")
    cells = json.loads(page.read_text())["cells"]
    shown = str([cell.get("outputs") for cell in cells])
    assert said in shown and "plotly" in shown and "keeps its defaults" not in shown
