"""The filter judges a common start as the library does."""

import torch
from torch import nn

from uws_crop.filtering.gradients import against_agreement
from uws_crop.subspace import fit_basis


def network(seed, shift=0.0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 128)).requires_grad_(False)
    for weight in model.parameters():
        weight += shift
    return model


def basis_around(start, distance):
    weights = start.state_dict().items()
    return fit_basis([{name: w + distance * w.std() * torch.randn_like(w) for name, w in weights} for _ in range(2)], 1)


def test_a_start_that_the_sources_have_left_far_behind_is_accepted():
    basis = basis_around(start := network(0), distance=14)
    assert torch.cosine_similarity(start[0].weight.flatten(), basis.mean["0.weight"].flatten(), 0) < 0.15
    assert against_agreement(start, basis) is None


def test_a_stranger_whose_rows_all_resemble_the_sources_is_refused():
    basis, stranger = basis_around(network(0, shift=0.1), distance=0.1), network(1, shift=0.1)
    assert torch.cosine_similarity(stranger[0].weight.flatten(), basis.mean["0.weight"].flatten(), 0) > 0.7
    assert "common start" in against_agreement(stranger, basis)
