"""The planted and digits studies at toy size."""

import math

import pytest
import torch

from uws_crop.lab.errors import InputError
from uws_crop.lab.sweeps.study import find_study
from uws_crop.studies.digits import experiment, gates
from uws_crop.studies.shared.trials.training import shuffled
from uws_crop.studies.shared.zoo.digits import split_digits


def test_planted_recovers_what_it_can_and_no_more():
    study = find_study("planted")
    toy = {"seed": 1000, "sources": (4, 24), "noise": (0, 0.1, 50)}
    records = {arm: {1000: study.run(config.but(**toy))} for arm, config in study.arms.items()}
    found = study.cells(records).set_index(["arm", "sources", "noise"]).recovered
    assert [found["model", 4, 0], found["feature", 4, 0], found["model", 24, 0]] == [3, 8, 8]
    assert not found[:, :, 50].any()
    assert list(study.verdicts(records).verdict) == ["met"] * 4
    assert study.verdicts({}).empty


TOY = {"seed": 1000, "steps": 14, "matched": 12, "sources": 4, "rank": 2, "width": 16, "checkpoints": (0, 10)}


@pytest.fixture(scope="module")
def records():
    return {arm: {1000: experiment.run(experiment.arms[arm].but(**TOY))} for arm in ("clean", "flipped")}


def test_digits_gives_every_measure_and_verdict(records):
    table = gates.outcomes(records)
    assert set(table.regime) == set(experiment.REGIMES) and table.value.map(math.isfinite).all()
    assert len(gates.detection(records)) == 2 * 2 * len(experiment.SUSPICION)
    assert list(gates.accuracy_curves(records).examples.unique()) == [12 * 60, 14 * 60]
    verdicts = find_study("digits").verdicts(records)
    assert set(verdicts.verdict[: len(gates.CLAIMS)]) == {"unresolved"}
    assert not records["clean"][1000]["result"]["next_rank_identifiable"]
    assert "not run" in set(gates.verdicts({"flipped": records["flipped"]}).verdict)


def test_regimes_differ_in_nothing_but_their_rule():
    config = experiment.Digits(**TOY, keep=1, strength=0)
    regimes = experiment.run(config)["result"]["regimes"]
    assert [name for name, outcome in regimes.items() if outcome != regimes["baseline"]] == ["importance sampling"]
    hard = experiment.run(config.but(strength=1))["result"]["regimes"]
    assert hard["constraint"]["final"]["alignment"] == pytest.approx(100, abs=0.01)


def test_a_job_depends_on_its_seed_alone(records):
    torch.manual_seed(5)
    assert experiment.run(experiment.arms["flipped"].but(**TOY))["result"] == records["flipped"][1000]["result"]
    with pytest.raises(InputError, match="warm-up"):
        experiment.Digits(steps=10)


def test_the_images_are_kept_apart_and_each_epoch_sees_all_of_them():
    parts = split_digits(3)
    assert [len(part.labels) for part in parts] == [600, 747, 450]
    assert len(torch.cat([part.pixels for part in parts]).unique(dim=0)) == 1797
    batches = shuffled(torch.arange(10), 4, seed=0)
    assert torch.cat([next(batches)[0] for _ in range(5)]).bincount().tolist() == [2] * 10
