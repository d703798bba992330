"""Time `score` against `vmap(grad)`, Opacus and a loop, and on distilgpt2 against a training step.

    python benchmarks/scores.py [WORD ...]    # only the rows whose model's name holds one of the words

Every contender runs on one thread in a process of its own, and must return the same scores. A time is the median CPU
time of the batches after the first. Memory is how far the process's peak rose above what the model and basis took.
The median leaves out the two single-example forward passes with which `score` checks every eighth batch.
"""

import itertools
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import opacus
import torch
import torch.nn.functional as F
from measure import apart, peak_bytes
from torch import Tensor, nn

from uws_crop.subspace.basis import Basis, Kind
from uws_crop.subspace.scores import score

Batch = tuple[Tensor, Tensor]
RANKS: dict[Kind, int] = {"model": 8, "feature": 16}
SECONDS, LEAST_BATCHES = 0.7, 3


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(1000, width), nn.Embedding(32, width)
        self.blocks, self.head = nn.Sequential(Block(width), Block(width)), nn.Linear(width, 10)

    def forward(self, ids: Tensor) -> Tensor:
        positions = torch.arange(ids.shape[1]).expand_as(ids)  # Opacus needs a row for each example
        return self.head(self.blocks(self.tokens(ids) + self.positions(positions)).mean(1))


def convolutions(*channels: int) -> list[nn.Module]:
    pairs = itertools.pairwise(channels)
    return [layer for a, b in pairs for layer in (nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))]


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))


def dense_headed() -> nn.Module:
    return nn.Sequential(*convolutions(1, 16, 32), nn.Flatten(), nn.Linear(1568, 128), nn.ReLU(), nn.Linear(128, 10))


def convolution_only() -> nn.Module:
    return nn.Sequential(*convolutions(3, 16, 32, 64), nn.Conv2d(64, 10, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def distilgpt2() -> nn.Module:
    """Its architecture, with random weights: the time does not depend on them."""
    import transformers

    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, use_cache=False))


MODELS: dict[str, tuple[Callable[[], nn.Module], Callable[[int], Tensor]]] = {
    "MLP 784-512-512-10": (mlp, lambda size: torch.randn(size, 784)),
    "CNN with a dense head": (dense_headed, lambda size: torch.randn(size, 1, 28, 28)),
    "small transformer": (Transformer, lambda size: torch.randint(1000, (size, 32))),
    "convolution-only CNN": (convolution_only, lambda size: torch.randn(size, 3, 32, 32)),
    "distilgpt2": (distilgpt2, lambda size: torch.randint(50257, (size, 128))),
}
UNTUNED: dict[str, tuple[Callable[[], nn.Module], Callable[[int], Tensor]]] = {  # for wide.py
    "MLP 300-2048-10": (
        lambda: nn.Sequential(nn.Linear(300, 2048), nn.GELU(), nn.Linear(2048, 10)),
        lambda size: torch.randn(size, 300),
    ),
    "CNN of 24 and 96 channels": (
        lambda: nn.Sequential(*convolutions(3, 24, 96), nn.Flatten(), nn.Linear(2400, 10)),
        lambda size: torch.randn(size, 3, 20, 20),
    ),
    "transformer of width 192": (partial(Transformer, 192), lambda size: torch.randint(1000, (size, 24))),
}


def classify(model: Any, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def next_token(model: Any, batch: Batch) -> Tensor:
    ids = batch[0]
    targets = F.pad(ids[:, 1:], (0, 1), value=-100)
    return F.cross_entropy(model(ids).logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(ids).mean(1)


def random_basis(model: nn.Module, kind: Kind, within: str) -> Basis:
    def columns(length: int) -> Tensor:
        return torch.linalg.qr(torch.randn(length, min(length, RANKS[kind]))).Q

    weights = {name: p.detach() for name, p in model.named_parameters() if within in name}
    factors: dict[str, tuple[Tensor, ...]]
    if kind == "model":
        factors = {name: (columns(w.numel()).T.contiguous(),) for name, w in weights.items()}
    else:
        factors = {name: tuple(map(columns, w.flatten(1).shape)) for name, w in weights.items() if w.ndim > 1}
    return Basis(kind, factors, {name: weights[name] + 0.01 * torch.randn_like(weights[name]) for name in factors})


def measurer(model: nn.Module, basis: Basis) -> Callable[[Tensor, dict[str, Tensor]], Tensor]:
    """The scores from written-out gradients, with no copy of them made. Every peer uses it."""
    offsets = {name: (model.get_parameter(name).detach() - basis.mean[name]).flatten() for name in basis.names}
    distance = torch.cat(list(offsets.values())).double().norm().item()

    @torch.no_grad()
    def measure(losses: Tensor, gradients: dict[str, Tensor]) -> Tensor:
        squares, along, inside = torch.zeros(3, len(losses))
        for name, factors in basis.factors.items():
            flat = gradients[name].flatten(1)
            squares += torch.linalg.vector_norm(flat, dim=1).square()
            along += flat @ offsets[name]
            if basis.kind == "model":
                inside += (flat @ factors[0].T).square().sum(1)
            else:
                inside += (factors[0].T @ (gradients[name].flatten(2) @ factors[1])).square().sum((1, 2))
        return torch.stack([losses, squares.sqrt(), inside / squares, along / squares.sqrt() / distance], 1)

    return measure


def by_vmap(model: nn.Module, basis: Basis, batches: Iterable[Batch]) -> Iterator[Tensor]:
    weights = {name: p.detach() for name, p in model.requires_grad_(False).named_parameters() if name in basis.factors}

    def loss(weights: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return classify(partial(torch.func.functional_call, model, weights), (x[None], y[None]))[0]

    measure, gradients = measurer(model, basis), torch.vmap(torch.func.grad_and_value(loss), (None, 0, 0))
    for batch in batches:
        yield measure(*reversed(gradients(weights, *batch)))


def by_opacus(model: nn.Module, basis: Basis, batches: Iterable[Batch]) -> Iterator[Tensor]:
    parameters: dict[str, Any] = {name: p.requires_grad_(name in basis.factors) for name, p in model.named_parameters()}
    measure, wrapped = measurer(model, basis), opacus.GradSampleModule(model, loss_reduction="sum")
    for batch in batches:
        wrapped.zero_grad(set_to_none=True)
        losses = classify(wrapped, batch)
        losses.sum().backward()
        yield measure(losses, {name: parameters[name].grad_sample for name in basis.names})


def by_loop(model: nn.Module, basis: Basis, batches: Iterable[Batch]) -> Iterator[Tensor]:
    measure, parameters = measurer(model, basis), [model.get_parameter(name) for name in basis.names]

    def one(example: Batch) -> Tensor:
        loss = classify(model, example)
        found = zip(basis.names, torch.autograd.grad(loss, parameters), strict=True)
        return measure(loss, {name: gradient[None] for name, gradient in found})

    for inputs, labels in batches:
        yield torch.cat([one(example) for example in zip(inputs.split(1), labels.split(1), strict=True)])


def by_score(model: nn.Module, basis: Basis, batches: Iterable[Batch], loss_fn: Any = classify) -> Iterator[Tensor]:
    yield torch.tensor(score(model, basis, batches, loss_fn).to_numpy())


def training(model: nn.Module, basis: Basis, batches: Iterable[Batch], whole: bool) -> Iterator[Tensor]:
    """A whole step, with dropout and AdamW; or only its two passes, with neither."""
    optimiser = torch.optim.AdamW(model.train(whole).parameters(), lr=1e-5, fused=True)
    for batch in batches:
        optimiser.zero_grad()
        loss = next_token(model, batch).mean()
        loss.backward()
        if whole:
            optimiser.step()
        yield loss.detach()[None]


class Result(NamedTuple):
    seconds: float
    megabytes: float
    scores: np.ndarray


def run(contender: Callable[..., Iterator[Tensor]], name: str, kind: Kind, size: int) -> Result:
    warnings.simplefilter("ignore")  # Opacus's, about its own hooks
    torch.manual_seed(0)
    build, draw = (MODELS | UNTUNED)[name]
    model = build()
    basis = random_basis(model, kind, within=".h." if name == "distilgpt2" else "")
    times: list[float] = []

    def batches() -> Iterator[Batch]:
        generator = torch.Generator().manual_seed(1)
        while len(times) <= LEAST_BATCHES or sum(times[1:]) < SECONDS:
            torch.manual_seed(len(times))
            batch = draw(size), torch.randint(10, (size,), generator=generator)
            start = time.process_time()
            yield batch
            times.append(time.process_time() - start)

    before = peak_bytes()
    scores = torch.cat(list(contender(model, basis, batches())))
    return Result(statistics.median(times[1:]), (peak_bytes() - before) / 2**20, scores.numpy())


def row(*cells: object) -> None:
    shown = (f"{c.seconds * 1e3:,.1f} ms, {c.megabytes:,.0f} MB" if isinstance(c, Result) else c for c in cells)
    print("|", " | ".join(map(str, shown)), "|", flush=True)


def contest(name: str, kind: Kind, size: int) -> tuple[Result, dict[str, Result]]:
    """Our result and each peer's, after checking that they agree."""
    contenders = {"`vmap(grad)`": by_vmap, "Opacus": by_opacus, "loop": by_loop}
    ours = apart(run, by_score, name, kind, size)
    peers = {label: apart(run, contender, name, kind, size) for label, contender in contenders.items()}
    for peer in peers.values():  # a rounding error can flip a ReLU, so a rare example may differ
        assert np.isclose(ours.scores[: 2 * size], peer.scores[: 2 * size], 1e-3, 1e-6).mean() > 0.98
    return ours, peers


def against_peers(names: list[str]) -> None:
    row("model", "basis", "batch", "`score`", "`vmap(grad)`", "Opacus", "loop", "speed-up over the fastest")
    row(*["---"] * 8)
    for name, kind, size in itertools.product(names, RANKS, (32, 256)):
        ours, peers = contest(name, kind, size)
        ratio = min(peer.seconds for peer in peers.values()) / ours.seconds
        row(name, f"{kind}, rank {RANKS[kind]}", size, ours, *peers.values(), f"**{ratio:.1f}×**")


def against_training() -> None:
    ours = apart(run, partial(by_score, loss_fn=next_token), "distilgpt2", "feature", 4)
    row("distilgpt2, 4 × 128 tokens, rank-16 feature basis over its blocks", "cost", "`score` takes")
    row(*["---"] * 3)
    row("`score`", ours, "")
    for label, whole in ("training step, with dropout and fused AdamW", True), ("forward and backward alone", False):
        step = apart(run, partial(training, whole=whole), "distilgpt2", "feature", 4)
        row(label, step, f"**{ours.seconds / step.seconds:.2f}** of it")


if __name__ == "__main__":
    wanted = [name for name in MODELS if any(word in name for word in sys.argv[1:] or [""])]
    if small := [name for name in wanted if name != "distilgpt2"]:
        against_peers(small)
        print()
    if "distilgpt2" in wanted:
        against_training()
