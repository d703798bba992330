"""Leave-one-out measurements against refitting, and the null against real noise."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from scipy.linalg import subspace_angles
from torch import nn

from uws_crop.lab.errors import InputError
from uws_crop.subspace import fit_basis, leave_one_out, summarise_stability
from uws_crop.subspace.cost import count_flops
from uws_crop.subspace.layer import dense_layer
from uws_crop.subspace.refits import model_refits


def noise(count, *shape):
    torch.manual_seed(0)
    return [{"w": torch.randn(shape).double()} for _ in range(count)]


@pytest.mark.parametrize("kind", ["model", "feature"])
@pytest.mark.parametrize("with_origin", [False, True])
@pytest.mark.parametrize(("count", "shape"), [(7, (9, 7)), (15, (9, 7)), (7, (40, 4))])
def test_each_row_is_a_refit_without_that_source(kind, with_origin, count, shape):
    *sources, start = noise(count, *shape)
    origin = start if with_origin else None
    everyone = fit_basis(sources, 3, kind, origin)
    for i, row in leave_one_out(sources, 3, kind, origin).iterrows():
        others = fit_basis(sources[:i] + sources[i + 1 :], 3, kind, origin)
        pairs = zip(everyone.factors["w"], others.factors["w"], strict=True)
        angles = np.degrees(
            [subspace_angles(*(f.numpy().T if kind == "model" else f.numpy() for f in p)) for p in pairs]
        )
        update = sources[i]["w"] - (origin or others.mean)["w"]
        captured = float(others.project({"w": update})["w"].norm() / update.norm()) ** 2
        assert [row.worst_angle, row.mean_angle, row.captured] == pytest.approx([angles.max(), angles.mean(), captured])


@pytest.mark.parametrize("kind", ["model", "feature"])
def test_adapters_agree_with_their_merged_models(kind):
    def adapted(seed):
        torch.manual_seed(0)
        base = nn.ModuleDict({"q": nn.Linear(12, 10, bias=False)}).double()
        torch.manual_seed(seed)
        return get_peft_model(base, LoraConfig(r=2, target_modules=["q"], init_lora_weights=False))

    factored = leave_one_out([adapted(seed) for seed in range(1, 6)], 3, kind)
    dense = leave_one_out([adapted(seed).merge_and_unload() for seed in range(1, 6)], 3, kind, adapted(0).unload())
    columns = ["worst_angle", "mean_angle", "captured"]
    np.testing.assert_allclose(factored[columns], dense[columns], atol=1e-6)
    assert 0.3 < factored.captured.mean() / factored.null_captured.mean() < 3


@pytest.mark.parametrize(("kind", "shape"), [("model", (40, 50)), ("model", (3, 3)), ("feature", (20, 30))])
def test_the_null_is_what_noise_gives(kind, shape):
    torch.manual_seed(0)
    sources = [{f"w{i}": torch.randn(shape) for i in range(20)} for _ in range(10)]
    table = summarise_stability(leave_one_out(sources, 5, kind)).mean()
    for measure in "worst_angle", "mean_angle", "captured":
        assert table[measure] == pytest.approx(table[f"null_{measure}"], rel=0.15)


def test_ten_noise_sources_give_a_worst_angle_near_ninety_degrees():
    trials = leave_one_out(noise(10, 64, 64), 8)
    assert trials.worst_angle.max() > 87 and trials.null_worst_angle.max() > 87


def test_shared_directions_beat_the_null():
    planted = noise(1, 500, 3)[0]["w"]
    sources = [{"w": planted @ torch.randn(3).double() + torch.randn(500) / 100} for _ in range(10)]
    row = summarise_stability(leave_one_out(sources, variance=0.99)).loc["w"]
    assert row["rank"] == 3 and row.worst_angle < 2 < 30 < row.null_worst_angle
    assert row.captured > 0.99 and row.null_captured < 0.05


def test_a_holdout_costs_one_rank():
    assert fit_basis(noise(10, 50), 9).ranks == {"w": (9,)}
    with pytest.raises(InputError, match=r"Rank 9 is not identifiable.*less one held out.*at least 11 sources"):
        leave_one_out(noise(10, 50), 9)
    assert set(leave_one_out(noise(10, 50), variance=1)["rank"]) == {8}


@pytest.mark.parametrize("kind", ["model", "feature"])
def test_a_change_in_one_source_alone_is_wholly_unstable(kind):
    origin = {"w": torch.zeros(5, 4)}
    trials = leave_one_out([{"w": torch.ones(5, 4)}, origin, origin], 1, kind, origin)
    assert list(trials.worst_angle) == pytest.approx([90, 0, 0], abs=1e-3)
    assert trials.captured[0] == 0 and trials.captured[1:].isna().all()


@given(st.lists(st.tuples(st.integers(0, 7), st.sampled_from([0, 1, -1, 2, 0.01])), min_size=8), st.data())
def test_refits_hold_as_much_as_an_svd_through_ties_and_zeros(sources, data):
    mixed = data.draw(st.integers(0, 3))
    torch.manual_seed(mixed)
    axes = torch.stack([size * torch.eye(10)[axis] for axis, size in sources])
    updates = torch.cat([axes, torch.ones(1, 10), torch.randn(mixed, 10)]).double()
    rank, centred = data.draw(st.integers(1, 4)), data.draw(st.booleans())
    [(_, refits, turned)] = model_refits(dense_layer(updates.unsqueeze(1), centred), rank)
    for i, refit in enumerate(refits):
        others = torch.cat([turned[:i], turned[i + 1 :]])
        others = others - centred * others.mean(0)
        best = torch.linalg.svdvals(others)[:rank].square().sum()
        assert float((others @ refit.T).square().sum()) == pytest.approx(float(best), abs=1e-9)
        torch.testing.assert_close(refit.T @ refit @ refit.T, refit.T)


@pytest.mark.parametrize("kind", ["model", "feature"])
def test_no_source_costs_a_pass_over_all_the_others(kind, monkeypatch):
    def arithmetic(count):
        sizes, eigh = [], torch.linalg.eigh
        with monkeypatch.context() as patch:
            patch.setattr(torch.linalg, "eigh", lambda gram: sizes.append(gram.numel()) or eigh(gram))
            flops = count_flops(lambda: leave_one_out(noise(count, 12, 12), 2, kind))
        return np.array([flops, sum(sizes)])

    # A model basis needs the sources' Gram matrix, so it grows as their square (16), but not as their cube (64).
    assert (arithmetic(80) / arithmetic(20) < (32 if kind == "model" else 4.5)).all()
