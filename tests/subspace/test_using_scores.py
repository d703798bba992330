"""Selection, importance sampling and the constraint."""

import copy
import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim

from uws_crop.lab.errors import InputError
from uws_crop.subspace import ImportanceSampler, constrain, fit_basis, select

values = st.sampled_from([math.nan, -math.inf, -1.0, 0.0, 0.5, 2.0])


@given(st.lists(st.tuples(values, st.sampled_from(["a", "b", None]))), st.floats(0.01, 1), st.booleans())
def test_select_is_a_sort_within_each_group(rows, keep, highest):
    scores, groups = zip((1.0, "a"), *rows, strict=True)
    known = [i for i, value in enumerate(scores) if not math.isnan(value)]
    order = sorted(known, key=scores.__getitem__, reverse=highest) + [i for i in range(len(scores)) if i not in known]
    kept = set()
    for group in set(groups):
        members = [i for i in order if groups[i] == group]
        kept |= set(members[: max(1, int(keep * len(members) + 0.5))])
    found = select(pd.DataFrame({"s": scores}), "s", keep, groups, highest=highest)
    assert list(found) == [i for i in order if i in kept]


@pytest.mark.parametrize(
    ("by", "best"), [("loss", 1), ("grad_norm", 1), ("delta_h", 1), ("agreement", 2), ("share_random", 2), ("mine", 2)]
)
def test_the_direction_follows_the_score_unless_it_is_given(by, best):
    scores = pd.DataFrame({by: [math.nan, 1, 3, 2]})
    assert [select(scores, by, 0.25, highest=highest).item() for highest in (None, False, True)] == [best, 1, 2]


@pytest.mark.parametrize("form", [list, np.array, torch.tensor, lambda labels: pd.Series(labels, index=[3, 2, 1, 0])])
def test_groups_go_by_position_and_the_result_by_index(form):
    scores = pd.DataFrame({"agreement": [4, 3, 1, 2]}, index=[10, 11, 12, 13])
    assert list(select(scores, keep=0.5, groups=form([0, 0, 1, 1]))) == [10, 13]
    assert list(select(scores, keep=0.5)) == [10, 11]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"keep": 60}, "fraction"),
        ({"keep": None}, "Give `keep`"),
        ({"keep": math.nan}, "fraction"),
        ({"by": "Share"}, "no column `Share`"),
        ({"by": "share"}, "Every `share` is NaN"),
        ({"by": "text"}, "does not hold numbers"),
        ({"groups": [1]}, "one label for each of the 2 rows"),
        ({"groups": torch.eye(2)}, "one label"),
    ],
)
def test_bad_selections_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        select(pd.DataFrame({"agreement": [1, 2], "share": math.nan, "text": "a"}), **{"keep": 0.5} | arguments)


@given(st.lists(st.floats(0, 1e308) | st.just(math.nan)), st.floats(0.01, 1))
def test_weights_undo_the_sampling(scores, uniform):
    sampler = ImportanceSampler([0.0, *scores], uniform)
    assert float(sampler.probabilities.sum()) == pytest.approx(1)
    assert (sampler.probabilities * sampler.weights).tolist() == pytest.approx(
        [1 / (len(scores) + 1)] * (len(scores) + 1)
    )
    assert sampler.weights.max() <= 1.000001 / uniform


def test_draws_follow_the_scores_and_keep_the_mean():
    rows, weights = ImportanceSampler(pd.Series([math.nan, 1, 0, 3]), uniform=0.2).draw(200_000)
    assert (rows.bincount() / len(rows)).tolist() == pytest.approx([0.05, 0.25, 0.05, 0.65], abs=0.005)
    assert float((weights * rows).mean()) == pytest.approx(1.5, abs=0.02)


@pytest.mark.parametrize("arguments", [([-1, 1],), ([math.inf],), ([],), ([math.nan],), ([[1]],), ([1], 0)], ids=str)
def test_bad_samplers_are_refused(arguments):
    with pytest.raises(InputError):
        ImportanceSampler(*arguments)


class Nested(optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


def network():
    return nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 2)).double()


def take_step(model, optimiser):
    def closure():
        optimiser.zero_grad()
        (loss := model(torch.eye(5).double()).sub(1).square().mean()).backward()
        return loss

    return optimiser.step(closure)


@pytest.mark.parametrize("kind", ["model", "feature"])
@pytest.mark.parametrize("strength", [0, 0.7, 1])
@pytest.mark.parametrize("make", [optim.SGD, optim.Adam, optim.AdamW, optim.LBFGS, Nested])
def test_the_step_itself_is_projected(make, strength, kind):
    torch.manual_seed(0)
    basis, model = fit_basis([network() for _ in range(3)], 2, kind), network()
    start, free = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    loss = take_step(model, constrain(make(model.parameters(), lr=0.1), model, basis, strength))
    assert loss == take_step(free, make(free.parameters(), lr=0.1))
    for name, moved in free.state_dict().items():
        step = moved - start[name]
        inside = basis.project({name: step})[name] if name in basis.names else step
        torch.testing.assert_close(model.state_dict()[name], moved - strength * (step - inside), atol=1e-12, rtol=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheduler_first", [True, False])
def test_schedulers_work_in_either_order(scheduler_first):
    basis, model = fit_basis([network() for _ in range(3)], 2), network()
    start, optimiser = model[0].weight.detach().clone(), optim.Adam(model.parameters(), lr=0.1)
    scheduler = optim.lr_scheduler.StepLR(optimiser, 1) if scheduler_first else None
    constrain(optimiser, model, basis)
    scheduler = scheduler or optim.lr_scheduler.StepLR(optimiser, 1)
    for _ in range(3):
        take_step(model, optimiser)
        scheduler.step()
    change = {"0.weight": model[0].weight.detach() - start}
    torch.testing.assert_close(basis.project(change), change)
    with pytest.raises(InputError, match="constrained already"):
        constrain(optimiser, model, basis)


def test_a_constraint_that_would_do_nothing_is_refused():
    basis, model = fit_basis([network() for _ in range(3)], 2), network()
    with pytest.raises(InputError, match="trains none"):
        constrain(optim.SGD(network().parameters()), model, basis)
    with pytest.raises(InputError, match="strength"):
        constrain(optim.SGD(model.parameters()), model, basis, 1.5)
