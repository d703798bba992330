"""What `score` promises beyond exactness: its table, the batches that it takes, its refusals and its tidiness."""

import copy
import gc
from collections import namedtuple
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from score_oracle import any_basis, assert_exact, by_loop, classify, singles
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from uws_crop.lab.errors import InputError
from uws_crop.subspace.scores import score


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(), nn.Linear(6, 3)).double()


@pytest.fixture
def basis(model):
    return any_basis(model)


@pytest.fixture
def batch(model):
    return torch.randn(7, 5).double(), torch.randint(3, (7,))


@pytest.fixture
def expected(model, basis, batch):
    return by_loop(model, basis, singles(batch), classify)


@pytest.mark.parametrize("size", [1, 2, 3, 5, 7])
def test_one_row_an_example_at_any_batch_size(model, basis, batch, expected, size):
    scores = score(model, basis, DataLoader(TensorDataset(*batch), size), classify)
    assert list(scores) == ["loss", "grad_norm", "share", "agreement"]
    assert list(scores.index) == list(range(7))
    assert_exact(scores, expected)


def test_no_examples(model, basis, batch):
    assert score(model, basis, [], classify).shape == (0, 4)
    assert score(model, basis, [(batch[0][:0], batch[1][:0])], classify).shape == (0, 4)


def test_other_bases_in_the_same_pass(model, basis, batch):
    scores = score(model, basis, [batch], classify, others={"random": basis.randomised(1)})
    assert scores.share_random.to_numpy() == pytest.approx(
        by_loop(model, basis.randomised(1), singles(batch), classify)[:, 2]
    )
    with pytest.raises(InputError, match="other parameters"):
        score(model, basis, [batch], classify, others={"feature": any_basis(model, "feature")})


@pytest.mark.parametrize("spoiler", [0.0, float("nan")])
def test_an_example_with_no_gradient_spoils_no_other(model, basis, batch, expected, spoiler):
    weights = torch.tensor([1, 1, spoiler, 1, 1, 1, 1])
    scores = score(model, basis, [(*batch, weights)], lambda model, batch: classify(model, batch[:2]) * batch[2])
    assert scores.loc[2, ["share", "agreement"]].isna().all()
    assert_exact(scores.drop(2), np.delete(expected, 2, 0))


def test_agreement_has_no_value_at_the_mean(model, basis, batch):
    at_mean = replace(basis, mean={name: p.detach() for name, p in model.named_parameters()})
    scores = score(model, at_mean, [batch], classify)
    assert scores.agreement.isna().all() and scores.share.notna().all()


Pair = namedtuple("Pair", "inputs labels")


@dataclass(frozen=True, slots=True)
class Fields:
    inputs: torch.Tensor
    labels: torch.Tensor


CONTAINERS = {  # how to pack inputs and labels, and how the loss function unpacks them
    "named tuple": (Pair, lambda b: (b.inputs, b.labels)),
    "data class": (Fields, lambda b: (b.inputs, b.labels)),
    "popped": (lambda x, y: {"x": x, "y": y, "task": "a", "scale": torch.ones(())}, lambda b: (b["x"], b.pop("y"))),
    "changed in place": (lambda x, y: (2 * x, y), lambda b: (b[0].div_(2), b[1])),
    "numpy": (lambda x, y: (x.numpy(), y.tolist()), lambda b: (torch.tensor(b[0]), torch.tensor(b[1]))),
    "texts": (lambda x, y: (x, [str(int(i)) for i in y]), lambda b: (b[0], torch.tensor(list(map(int, b[1]))))),
    "examples": (lambda x, y: list(zip(x, y, strict=True)), torch.utils.data.default_collate),
    "batch last": (lambda x, y: (x.T, y), lambda b: (b[0].T, b[1])),
}


@pytest.mark.parametrize("size", [2, 5, 7])
@pytest.mark.parametrize("container", CONTAINERS)
def test_batches_in_any_container(model, basis, batch, expected, container, size):
    pack, unpack = CONTAINERS[container]
    batches = [pack(batch[0][:size], batch[1][:size])] * 2
    scores = score(model, basis, batches, lambda model, batch: classify(model, unpack(batch)))
    assert_exact(scores, np.tile(expected[:size], (2, 1)))


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile, lambda model: model.requires_grad_(False)])
def test_wrapped_or_frozen(model, basis, batch, expected, wrap):
    assert_exact(score(wrap(model), basis, [batch], classify), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_called_with_gradients_off(model, basis, batch, expected, mode):
    with mode():
        assert_exact(score(model, basis, [(batch[0] + 0, batch[1])], classify), expected)


def test_a_parameters_hooks_apply(model, basis, batch):
    model[4].weight.register_hook(torch.zeros_like)
    masked = by_loop(model, any_basis(model, keep=lambda name: name != "4.weight"), singles(batch), classify)
    assert score(model, basis, [batch], classify).grad_norm.to_numpy() == pytest.approx(masked[:, 1])


@pytest.mark.parametrize("precision", ["float32", "autocast inside", "autocast outside", "bfloat16", "float16"])
def test_lower_precision_is_close(model, basis, batch, expected, precision):
    dtype = getattr(torch, precision, torch.float32)
    model, batches = model.to(dtype), [(batch[0].to(dtype), batch[1])] * 2
    loss_fn = torch.autocast("cpu")(classify) if precision == "autocast inside" else classify
    with torch.autocast("cpu", enabled=precision == "autocast outside"):
        scores = score(model, basis, batches, loss_fn)
    tolerance = 1e-5 if precision == "float32" else 2e-2
    np.testing.assert_allclose(scores[7:], expected, rtol=tolerance, atol=tolerance)


MIXING = {
    "batch statistics": lambda m, b: classify(m, (F.batch_norm(b[0], None, None, training=True), b[1])),
    "centred inputs": lambda m, b: classify(m, (b[0] - b[0].mean(0), b[1])),
    "in-batch negatives": lambda m, b: -(m(b[0]) @ m(b[0]).T).log_softmax(1).diagonal(),
    "divided by the count": lambda m, b: classify(m, b) / len(b[0]),
    "one example sees another": lambda m, b: classify(m, b) + 1e-6 * (torch.arange(len(b[0])) == 3) * b[0][0, 0],
    "random": lambda m, b: classify(m, (b[0] + torch.randn_like(b[0]), b[1])),
    "out of order": lambda m, b: classify(m, b).flip(0),
}


@pytest.mark.parametrize("loss_fn", MIXING.values(), ids=MIXING)
def test_examples_that_affect_each_other_are_refused(model, basis, batch, loss_fn):
    with pytest.raises(InputError, match="must not affect each other"):
        score(model, basis, [batch], loss_fn)


def test_a_dependence_that_the_first_batch_hides_is_refused(model, basis, batch):
    def loss_fn(model, examples):
        inputs, labels, counts = torch.utils.data.default_collate(examples)
        return classify(model, (inputs, labels)) / counts.mean()

    batches = [list(zip(*batch, counts, strict=True)) for counts in (torch.ones(7), torch.arange(1.0, 8))]
    with pytest.raises(InputError, match="in its batch and"):
        score(model, basis, batches, loss_fn)


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda m, b: classify(m, b).mean(), r"one loss per example, not shape \[\]"),
        (lambda m, b: m(b[0]), r"not shape \[7, 3\]"),
        (lambda m, b: m(b[0]).flatten(), "one loss per example"),
        (lambda m, b: classify(m, b).tolist(), "not a list"),
        (lambda m, b: classify(m, b).detach(), "do not depend"),
    ],
)
def test_a_wrong_loss_is_named(model, basis, batch, loss_fn, message):
    with pytest.raises(InputError, match=message):
        score(model, basis, [batch], loss_fn)


def test_a_wrong_model_or_a_bare_batch_is_named(model, basis, batch):
    with pytest.raises(InputError, match="one batch"):
        score(model, basis, batch[0], classify)
    with pytest.raises(InputError, match=r"no parameter `4\.weight`"):
        score(model[:3], basis, [batch], classify)
    model[4] = nn.Linear(6, 4)
    with pytest.raises(InputError, match=r"`4\.weight` has the shape \[4, 6\], but \[3, 6\]"):
        score(model, basis, [batch], classify)


class Restless(nn.Module):
    """Changes its own state in every forward pass, and runs a backward pass of its own."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.table = inner, nn.Embedding(2, 5, max_norm=0.1).double()
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("last", torch.zeros(1))

    def forward(self, inputs):
        self.calls += 1
        self.last = torch.rand(3)
        inputs = inputs + self.table(torch.tensor([0]))
        return torch.utils.checkpoint.checkpoint(self.inner, inputs, use_reentrant=True)


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_left_as_it_was(model, batch, fails):
    model = Restless(model)
    model.inner[1].eval()
    model.inner[0].bias.requires_grad_(False)
    model.inner[0].weight.grad = gathered = torch.ones(6, 5).double()
    steps = []
    model.inner[4].weight.register_post_accumulate_grad_hook(steps.append)
    basis, before, random = any_basis(model), copy.deepcopy(model), torch.get_rng_state()

    if fails:
        with pytest.raises(TypeError):
            score(model, basis, [batch, None], classify)
    else:
        score(model, basis, [batch], classify)

    assert torch.equal(torch.get_rng_state(), random)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in before.parameters()]
    assert [p.grad for p in model.parameters() if p.grad is not None] == [gathered] and (gathered == 1).all()
    assert not steps
    classify(model, batch).sum().backward()
    assert len(steps) == 1


def test_no_tensor_outlives_its_batch(model, basis, batch):
    counts = []

    def batches():
        for number in range(30):
            if number in (4, 29):
                counts.append(sum(type(thing) is torch.Tensor for thing in gc.get_objects()))
            yield batch[0][: 2 + number % 5], batch[1][: 2 + number % 5]

    gc.collect()
    gc.disable()  # nor may a graph wait in a reference cycle
    try:
        score(model, basis, batches(), classify)
    finally:
        gc.enable()
    assert counts[1] <= counts[0]
