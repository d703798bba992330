"""Fitted bases against a plain SVD of the stacked sources."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from uws_crop.lab.errors import InputError
from uws_crop.lab.machine import memory
from uws_crop.subspace import directions, effective_rank, explained_variance, fit_basis, layer, spectral_entropy


def normal(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape))


def as_sources(stack):
    return [{"w": weights} for weights in stack]


def span(matrix, rank):
    vectors = np.linalg.svd(matrix.numpy(), full_matrices=False).U[:, :rank]
    return torch.from_numpy(vectors @ vectors.T)


def side_stacks(updates):
    return torch.cat([u.flatten(1) for u in updates], 1), torch.cat([u.flatten(1).T for u in updates], 1)


shapes = st.lists(st.integers(3, 9), min_size=2, max_size=4)


@given(shapes, st.integers(3, 6), st.integers(1, 2), st.booleans(), st.sampled_from(["model", "feature"]))
def test_projection_is_that_of_an_svd(shape, count, rank, with_origin, kind):
    stack, origin, g = normal(count, *shape), normal(*shape, seed=1), normal(*shape, seed=2)
    updates = stack - (origin if with_origin else stack.mean(0))
    if kind == "model":
        expected = span(updates.flatten(1).T, rank) @ g.flatten()
    else:
        outputs, inputs = side_stacks(updates)
        expected = span(outputs, rank) @ g.flatten(1) @ span(inputs, rank)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layer, "_BLOCK", 50)
        basis = fit_basis(as_sources(stack), rank, kind, {"w": origin} if with_origin else None)
    torch.testing.assert_close(basis.project({"w": g})["w"], expected.reshape(shape), atol=1e-10, rtol=0)
    torch.testing.assert_close(basis.mean["w"], stack.mean(0), atol=1e-14, rtol=0)


@pytest.mark.parametrize("shape", [(300, 4), (300, 120), (6, 300)])
@pytest.mark.parametrize("cut", [{"rank": 3}, {"variance": 0.9}])
def test_long_sides_agree_with_the_direct_solution(monkeypatch, shape, cut):
    stack = normal(shape[0], 3) @ normal(5, 3, 3, seed=1) @ normal(3, shape[1], seed=2) + normal(5, *shape, seed=3) / 9
    exact = fit_basis(as_sources(stack), kind="feature", **cut)
    monkeypatch.setattr(directions, "_DIRECT", 8)
    monkeypatch.setattr(directions, "_PASSES", 6)
    found = fit_basis(as_sources(stack), kind="feature", **cut)
    assert found.ranks == exact.ranks and found.energy == pytest.approx(exact.energy)
    for a, b, matrix in zip(exact.factors["w"], found.factors["w"], side_stacks(stack - stack.mean(0)), strict=True):
        torch.testing.assert_close(a @ a.T, span(matrix, a.shape[1]), atol=1e-9, rtol=0)
        torch.testing.assert_close(b @ b.T, a @ a.T, atol=1e-6, rtol=0)


def test_iteration_holds_nearly_the_most_energy_in_a_flat_spectrum():
    stack = normal(3, 1100, 400).float()
    u = fit_basis(as_sources(stack), 8, "feature").factors["w"][0]
    outputs = side_stacks(stack - stack.mean(0))[0]
    assert (u.T @ outputs).square().sum() > 0.99 * torch.linalg.svdvals(outputs)[:8].square().sum()
    torch.testing.assert_close(u.T @ u, torch.eye(8))


def test_weak_directions_stay_orthonormal():
    stack = normal(5, 5) * torch.logspace(0, -5, 5).double() @ normal(5, 200, seed=1)
    [rows] = fit_basis(as_sources(stack), 5, origin={"w": torch.zeros(200)}).factors["w"]
    torch.testing.assert_close(rows @ rows.T, torch.eye(5).double(), atol=1e-13, rtol=0)


@pytest.mark.parametrize("kind", ["model", "feature"])
def test_rounding_is_not_a_direction(kind):
    updates = normal(20, 2) @ (normal(10, 2, 1, seed=1) * normal(2, 30, seed=2))
    basis = fit_basis(as_sources((normal(20, 30, seed=3) + 1e-4 * updates).float()), 8, kind)
    assert set(basis.ranks["w"]) == {2} and basis.factors["w"][0].dtype == torch.float32


@pytest.mark.parametrize(("variance", "cap", "rank"), [(0.5, None, 1), (0.8, None, 2), (1, None, 4), (1, 3, 3)])
def test_rank_by_explained_variance(variance, cap, rank):
    stack = torch.eye(4, 30) * torch.tensor([[4.0], [3], [2], [1]])
    basis = fit_basis(as_sources(stack), cap, origin={"w": torch.zeros(30)}, variance=variance)
    table = explained_variance(basis)
    assert basis.ranks["w"] == (rank,) and table.kept.sum() == rank
    assert list(table.explained) == pytest.approx([16 / 30, 9 / 30, 4 / 30, 1 / 30])
    assert table.cumulative.iloc[-1] == pytest.approx(1)


def test_what_is_left_out_is_listed():
    models = [nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 2)) for _ in range(4)]
    for model in models:
        model(torch.randn(5, 6))
        model.register_buffer("average", torch.randn(9))
    basis = fit_basis(models, rank=2)
    assert basis.names == ["0.weight", "0.bias", "2.weight"]
    assert basis.left_out["1.weight"] == "unchanged" and basis.left_out["2.bias"] == "no more entries than the rank"
    assert basis.left_out["average"] == basis.left_out["1.running_var"] == "a buffer"
    assert {*basis.names, *basis.left_out} == set(models[0].state_dict())
    assert fit_basis(models, 2, "feature").left_out["0.bias"] == "a vector"
    assert fit_basis(models, 2, layers=["0", "2", "!*.bias"]).names == ["0.weight", "2.weight"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rank": 4}, "Rank 4 is not identifiable.*at least 5 sources, or lower `rank` to 3"),
        ({"rank": 5, "origin": {"w": torch.zeros(5, 5)}}, "not identifiable.*at most 4"),
        ({"rank": 0.9}, "use `variance`"),
        ({"rank": 0}, "whole number"),
        ({"variance": 90}, "at most 1"),
        ({"kind": "Model"}, "'model' or 'feature'"),
        ({"rank": 2, "layers": "v"}, "`v` matches none of `w`"),
        ({"sources": as_sources(torch.ones(3, 5)), "rank": 1}, "1 unchanged"),
        ({"sources": as_sources(torch.ones(1, 5, 5)), "kind": "feature"}, "at least 2 sources"),
        ({"sources": "folder"}, "must be a list"),
        ({"sources": []}, "empty"),
        ({"sources": [3]}, "source 0 is a int"),
    ],
)
def test_bad_requests_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        fit_basis(**{"sources": as_sources(normal(4, 5, 5))} | arguments)


def test_a_basis_that_cannot_fit_is_refused_before_it_is_allocated(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 10**9)
    sources = [{"w": torch.full((1, 1), float(i)).expand(100_000, 100_000)} for i in range(3)]
    with pytest.raises(InputError, match=r"needs 120.0 GB.*1.0 GB is free.*kind='feature'"):
        fit_basis(sources, rank=2)


def test_spectral_measures():
    matrix = torch.diag(torch.tensor([2.0, 1, 1, 0]))
    assert spectral_entropy(matrix) == pytest.approx(1.5)
    assert effective_rank(matrix) == pytest.approx(1.5 ** (2 / 3) * 6 ** (1 / 3))
