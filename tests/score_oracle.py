"""The scores by their definition, one example at a time, and bases to try them on."""

import copy

import numpy as np
import torch
import torch.nn.functional as F

from uws_crop.subspace.basis import Basis


def classify(model, batch):
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels, reduction="none")


def any_basis(model, kind="model", rank=3, keep=lambda name: True):
    """Random orthonormal directions and a nearby mean for the parameters that `keep` picks."""

    def columns(length, like):
        return torch.linalg.qr(torch.randn(length, min(rank, length), dtype=like.dtype)).Q

    factors, mean = {}, {}
    for name, parameter in model.named_parameters():
        if keep(name) and (kind == "model" or parameter.ndim > 1):
            weight = parameter.detach().to(torch.promote_types(parameter.dtype, torch.float32))
            mean[name] = weight + 0.1 * torch.randn_like(weight)
            sides = weight.flatten(1).shape if kind == "feature" else ()
            factors[name] = tuple(columns(n, weight) for n in sides) or (columns(weight.numel(), weight).T,)
    return Basis(kind, factors, mean)


def by_loop(model, basis, examples, loss_fn):
    """`[example, (loss, grad_norm, share, agreement)]`, from a backward pass for each batch of one."""
    model = copy.deepcopy(model).eval().requires_grad_(True)
    parameters = {name: model.get_parameter(name) for name in basis.names}

    def flat(tensors):
        return torch.cat([tensor.detach().flatten().double() for tensor in tensors])

    way = flat(basis.mean[name] - parameter for name, parameter in parameters.items())
    rows = []
    for example in examples:
        model.zero_grad()
        [loss] = loss_fn(model, example)
        loss.backward()
        found = {name: torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for name, p in parameters.items()}
        g, inside = flat(found.values()), flat(basis.project(found).values())
        rows.append([loss.item(), g.norm(), inside @ inside / (g @ g), -g @ way / (g.norm() * way.norm())])
    return np.array(rows)


def singles(batch):
    """The examples of a tuple or dictionary of batch-first tensors."""
    if isinstance(batch, dict):
        return [dict(zip(batch, values, strict=True)) for values in singles(tuple(batch.values()))]
    return list(zip(*(tensor.split(1) for tensor in batch), strict=True))


def assert_exact(scores, expected, tolerance=1e-9):
    np.testing.assert_allclose(scores.to_numpy()[:, :4], expected, rtol=tolerance, atol=tolerance / 1000)
