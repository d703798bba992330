"""In every study, a typo in a gate is an error, and only an arm with no records reads as "not run"."""

import pickle
from functools import cache

import pytest
from commands import ROOT

from uws_crop.lab.errors import InputError
from uws_crop.lab.sweeps.study import find_study, read_study
from uws_crop.studies import crop, long_spans, orphans, shift, tasks, text
from uws_crop.studies.crop import gates as crop_gates
from uws_crop.studies.digits import gates as digits
from uws_crop.studies.proposals import plan
from uws_crop.studies.shared.tidying import Measures
from uws_crop.studies.shared.trials.claims import all_but

STUDIES = [
    "crop",
    "first-operand",
    "red",
    "in-context",
    "long-spans",
    "text",
    "fragments",
    "planted",
    "digits",
    "proposals",
    "language",
    "vision",
    "shift",
    "diverse",
    "tasks",
    "orphans",
    "cleaning",
]


@cache
def survey(name):
    return read_study(find_study(name), ROOT / "data" / name)


def refused(study, typo):
    with pytest.raises(InputError, match=f"Unknown \\w+ '{typo}'"):
        find_study(study).verdicts(survey(study).records)


@pytest.mark.parametrize(("key", "typo"), [(("leen", "all"), "leen"), (("lean", "hole"), "hole")])
def test_crop(monkeypatch, key, typo):
    measures = Measures({"all": survey("crop").records["all"]}, crop.arms, crop_gates.scalars)
    with pytest.raises(InputError, match=typo):
        measures.level(*key)
    monkeypatch.setitem(crop_gates.GATES, "H1", lambda means: str(means[key] > 0))
    refused("crop", typo)


def test_any_other_error_in_a_gate_is_raised(monkeypatch):
    monkeypatch.setitem(crop_gates.GATES, "H1", lambda means: {"pass": "pass"}["pas"])
    with pytest.raises(KeyError, match="pas"):
        crop.verdicts(survey("crop").records)


def test_long_spans(monkeypatch):
    monkeypatch.setattr(long_spans, "standing", lambda arm, means: means["opening_margn", arm])
    refused("long-spans", "opening_margn")


@pytest.mark.parametrize("field", ["measure", "arm", "rival"])
def test_text(monkeypatch, field):
    monkeypatch.setitem(text.GATES, "T1", text.GATES["T1"]._replace(**{field: "typo"}))
    refused("text", "typo")


@pytest.mark.parametrize("field", ["regime", "against", "measure", "arm"])
def test_digits(monkeypatch, field):
    monkeypatch.setattr(digits, "CLAIMS", [digits.CLAIMS[0]._replace(**{field: "typo"})])
    refused("digits", "typo")


@pytest.mark.parametrize(("arm", "claim"), [("typo", "random"), ("test", "typo")])
def test_predictions_about_selection(monkeypatch, arm, claim):
    monkeypatch.setitem(shift.PREDICTIONS, (arm, "share"), [claim])
    refused("shift", "typo")
    with pytest.raises(InputError, match="typo"):
        all_but("typo")


@pytest.mark.parametrize("field", ["measure", "remedy"])
def test_orphans(monkeypatch, field):
    monkeypatch.setitem(orphans.GATES, "A1", orphans.GATES["A1"]._replace(**{field: "typo"}))
    refused("orphans", "typo")


@pytest.mark.parametrize("field", ["measure", "rival"])
def test_proposals(monkeypatch, field):
    monkeypatch.setattr(plan, "PRIMARY", [plan.PRIMARY[0]._replace(**{field: "typo"})])
    refused("proposals", "typo")


@pytest.mark.parametrize("field", ["method", "rival"])
def test_tasks(monkeypatch, field):
    monkeypatch.setattr(tasks, "PRIMARY", [tasks.PRIMARY[0]._replace(**{field: "typo"})])
    refused("tasks", "new mix/typo")


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_that_has_only_begun_is_not_an_error(name):
    study, records = find_study(name), survey(name).records
    first = next(iter(records))
    assert len(study.verdicts({})) <= len(study.verdicts({first: dict([min(records[first].items())])})) > 0
    assert pickle.loads(pickle.dumps(study.run)) is study.run  # a sweep sends it to its workers
