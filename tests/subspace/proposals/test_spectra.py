"""Each direction's confidence, and the spectral penalty."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from score_oracle import classify, singles

from uws_crop.lab.errors import InputError
from uws_crop.subspace import Basis, fit_basis
from uws_crop.subspace.proposals.confidence import confident_basis, direction_confidence, score_with_confidence
from uws_crop.subspace.proposals.sser import spectral_penalty


@pytest.mark.parametrize("centred", [True, False])
def test_angles_and_bounds_are_those_of_refitting_and_scipys_bootstrap(centred):
    weights = np.random.default_rng(0).standard_normal((10, 40)) * np.geomspace(3, 0.1, 40)

    def directions(rows):
        return np.linalg.svd(rows - centred * rows.mean(0))[2][:4]

    lengths = [np.linalg.norm(directions(np.delete(weights, i, 0)) @ directions(weights).T, axis=0) for i in range(10)]
    angles = np.degrees(np.arccos(lengths))
    bounds = stats.bootstrap([angles], np.mean, alternative="less", method="percentile", rng=0).confidence_interval.high
    origin = None if centred else {"w": torch.zeros(40).double()}
    table = direction_confidence([{"w": torch.tensor(row)} for row in weights], 4, origin, within=15)
    np.testing.assert_allclose(table.angle, angles.mean(0), 1e-6)
    np.testing.assert_allclose(table.bound, bounds, 0.06)
    assert list(table.passes) == list(bounds <= 15) and table.passes.nunique() == 2
    for row in table.itertuples():
        lost = (1 - np.cos(np.radians(row.bound)) ** 2) / (1 - np.cos(np.radians(row.null_bound)) ** 2)
        assert row.weight == pytest.approx(max(0, 1 - lost) * row.passes)


def test_noise_passes_the_gate_but_seldom_beats_the_null():
    torch.manual_seed(0)
    sources = [{f"w{i}": torch.randn(2000) for i in range(8)} for _ in range(10)]
    table = direction_confidence(sources)
    assert table.passes.all() and 21 < table.bound.median() < 25 and table.beats_noise.sum() <= 3
    with pytest.raises(InputError, match="No direction"):
        confident_basis(fit_basis(sources), table.assign(beats_noise=False))
    with pytest.raises(InputError, match="not of this basis"):
        confident_basis(fit_basis(sources, 7), table)
    with pytest.raises(InputError, match="not identifiable"):
        direction_confidence(sources, 9)


def test_the_confident_basis_is_the_planted_one_and_can_be_saved(tmp_path):
    torch.manual_seed(0)
    planted = torch.randn(2, 500)
    sources = [{"w": torch.randn(2) @ planted + torch.randn(500) / 10, "noise": torch.randn(500)} for _ in range(10)]
    confident_basis(fit_basis(sources, 4), direction_confidence(sources, 4)).save(tmp_path / "basis")
    basis = Basis.load(tmp_path / "basis")
    assert basis.ranks == {"w": (2,)} and basis.left_out == {"noise": "no confident direction"}
    assert all(basis.project({"w": row})["w"].norm() > 0.99 * row.norm() for row in planted)


def test_the_weighted_share_is_that_of_a_loop_over_examples_and_directions():
    torch.manual_seed(0)
    model, batch = torch.nn.Linear(6, 5).double(), (torch.randn(7, 6).double(), torch.randint(5, (7,)))
    sources = [{name: w + torch.randn_like(w) / 20 for name, w in model.state_dict().items()} for _ in range(5)]
    basis, table = fit_basis(sources, 2), direction_confidence(sources, 2).assign(weight=[0.9, 0.2, 0, 0.5])
    expected = []
    for example in singles(batch):
        model.zero_grad()
        classify(model, example).backward()
        g = {name: parameter.grad.flatten() for name, parameter in model.named_parameters()}
        terms = (r.weight * (basis.factors[r.name][0][r.direction - 1] @ g[r.name]) ** 2 for r in table.itertuples())
        expected.append(sum(terms) / sum(each @ each for each in g.values()))
    found = score_with_confidence(model, basis, [batch], classify, table[::-1])
    np.testing.assert_allclose(found.share_weighted, expected)
    plain = score_with_confidence(model, basis, [batch], classify, table.assign(weight=1.0))
    np.testing.assert_allclose(plain.share_weighted, found.share)
    for wrong, cause in (
        (table.assign(weight=0), "not all 0"),
        (table.assign(weight=-1), "0 to 1"),
        (table[1:], "not of"),
    ):
        with pytest.raises(InputError, match=cause):
            score_with_confidence(model, basis, [batch], classify, wrong)


def test_a_direction_that_one_source_alone_has_is_lost_with_it():
    sources = [{"w": torch.eye(20)[0] * size + torch.eye(20)[1] * (size == 0)} for size in (0, 2, 3, 4, 5)]
    table = direction_confidence(sources, 2, origin={"w": torch.zeros(20)})
    np.testing.assert_allclose(table.angle, [0, 90 / 5], atol=1e-4)


def test_the_penalty_and_its_gradient_are_the_entropys():
    torch.manual_seed(0)
    weights = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(4, 6), (3, 2, 2), (5,)]]
    spectra = [np.linalg.svd(weight.detach().flatten(1), compute_uv=False) for weight in weights[:2]]
    assert spectral_penalty(iter(weights)).item() == pytest.approx(sum(stats.entropy(each, base=2) for each in spectra))
    assert torch.autograd.gradcheck(lambda *each: spectral_penalty(each), weights[:2])
    with pytest.raises(InputError, match="no matrix"):
        spectral_penalty(weights[0])


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    st.lists(st.sampled_from([0.0, 1.0, 2.0, 1e-30]), min_size=1, max_size=6),
    st.sampled_from([1, 1e-12, 1e-40, 1e12]),
    st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
    st.booleans(),
)
def test_the_gradient_is_finite_at_repeated_and_zero_values(values, scale, dtype, turned):
    matrix = torch.diag(torch.tensor(values).double() * scale)
    if turned:
        matrix = (
            torch.linalg.qr(torch.randn(matrix.shape, generator=torch.Generator().manual_seed(0))).Q.double() @ matrix
        )
    (penalty := spectral_penalty([matrix := matrix.to(dtype).requires_grad_()])).backward()
    assert penalty.isfinite() and matrix.grad.isfinite().all()
    if not any(values):
        assert penalty == 0 and not matrix.grad.any()
    elif scale == 1 and max(values) >= 1:
        assert penalty.item() == pytest.approx(stats.entropy(values, base=2), abs=0.02)
