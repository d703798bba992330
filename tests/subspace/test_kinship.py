"""`agreement` for a model that did not start where the sources did."""

import copy

import pytest
import torch
from torch import nn

from uws_crop.lab.errors import InputError
from uws_crop.studies.digits.experiment import Digits, Setting
from uws_crop.studies.shared.zoo.mlp import losses
from uws_crop.subspace import fit_basis, score, select
from uws_crop.subspace.kinship import from_another_start


@pytest.fixture(scope="module")
def setting():
    return Setting(Digits(seed=1000, sources=3, rank=2, steps=100, flips=0.2))


@pytest.mark.parametrize("steps", [0, 100])
def test_a_stranger_is_refused_and_a_relative_is_not(setting, steps, recwarn):
    basis, pool = setting.bases["fitted"], setting.pool
    relative, stranger = (setting.trained(start, pool, 0, steps) for start in (setting.start, setting.other_start))
    assert setting.wrong[select(score(relative, basis, [pool], losses), keep=0.6)].mean() < 0.05 and not recwarn
    with pytest.warns(UserWarning, match="do not line up"):
        scores = score(stranger, basis, [pool], losses)
    with pytest.raises(InputError, match="common start"):
        select(scores.assign(label=pool.labels)[:100], groups="label")
    assert len(select(scores, "loss", keep=1)) == len(pool.labels)


def test_the_same_function_with_its_units_shuffled_is_a_stranger(setting):
    model, order = copy.deepcopy(setting.sources[0]), torch.arange(64).roll(1)
    assert not from_another_start(model, setting.bases["fitted"])
    model[0].weight.data, model[2].weight.data = model[0].weight[order], model[2].weight[:, order]
    assert from_another_start(model, setting.bases["fitted"])


def test_weights_with_no_units_to_shuffle_are_not_judged(setting):
    model, *sources = (nn.Linear(20, 3) for _ in range(4))
    assert not from_another_start(model, fit_basis(sources, rank=2))
    assert not from_another_start(setting.other_start, setting.bases["fitted"].only("2"))
    blank = copy.deepcopy(setting.start).requires_grad_(False)
    for weight in blank.parameters():
        weight.zero_()
    assert not from_another_start(blank, setting.bases["fitted"])
