"""In half precision, a result is that of float32 to within rounding, or it is refused."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from score_oracle import any_basis, classify
from torch import nn

from uws_crop.lab.errors import InputError
from uws_crop.subspace import constrain, score, select
from uws_crop.subspace.kinship import mostly_rounding

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 4))


@pytest.fixture
def batch(model):
    return torch.randn(32, 16), torch.randint(4, (32,))


def cast(model, batch):
    return F.cross_entropy(model(batch[0].to(model[0].weight.dtype)).float(), batch[1], reduction="none")


def near(model, distance):
    mean = {name: p.detach().float() + distance * torch.randn(p.shape) for name, p in model.named_parameters()}
    return replace(any_basis(model), mean=mean)


@HALVES
@pytest.mark.parametrize("kind", ["model", "feature"])
@pytest.mark.parametrize("strength", [0.5, 1])
def test_constrained_weights_stay_within_one_rounding_of_the_exact_path(model, batch, dtype, kind, strength):
    basis, weight = any_basis(model, kind), model.to(dtype)[0].weight
    exact, optimiser, seen = weight.detach().double(), torch.optim.SGD([weight], lr=0.1), []
    optimiser.register_step_post_hook(lambda *_: seen.append(weight.detach().double()))
    constrain(optimiser, model, basis, strength)
    for _ in range(100):
        before = weight.detach().double()
        optimiser.zero_grad()
        cast(model, batch).mean().backward()
        optimiser.step()
        step = seen.pop() - before
        exact += step.lerp(basis.project({"0.weight": step})["0.weight"], strength)
    torch.testing.assert_close(weight.detach().double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=2e-7)


@HALVES
def test_agreement_that_would_measure_the_cast_has_no_value(model, batch, dtype):
    basis = near(model, torch.finfo(dtype).eps / 100)
    with pytest.warns(UserWarning, match="would measure rounding"):
        scores = score(model.to(dtype), basis, [batch], cast)
    assert scores.agreement.isna().all() and len(select(scores, "loss", keep=1)) == 32
    with pytest.raises(InputError, match="float32"):
        select(scores)


@HALVES
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("start_is_half", "steps"), [(True, 1e-3), (True, 0.03), (True, 1), (False, 1)])
def test_agreement_that_the_cast_does_not_blur_is_kept(model, batch, dtype, start_is_half, steps):
    model = model.to(dtype).float() if start_is_half else model
    basis = near(model, steps * torch.finfo(dtype).eps)
    exact, half = (score(each, basis, [batch], cast).agreement for each in (model, copy.deepcopy(model).to(dtype)))
    assert half.corr(exact) > 0.99


@pytest.mark.parametrize("distance", [1e-6, 1e-5, 1e-4])
def test_a_few_large_weights_neither_hide_a_cast_nor_fake_one(distance):
    torch.manual_seed(0)
    for start in torch.distributions.StudentT(2, scale=0.1).sample((20, 4096)):
        half, update = start.bfloat16(), distance * torch.randn(4096)
        assert mostly_rounding({"w": half}, {"w": half - (start + update)})
        assert not mostly_rounding({"w": half}, {"w": half - (half + update)})


SLIGHT = {
    "centred inputs": lambda m, b: cast(m, (b[0] - 0.1 * b[0].mean(0), b[1])),
    "divided by a count": lambda m, b: cast(m, b) / (100 + b[1].float().mean()) * 100,
    "random": lambda m, b: cast(m, (b[0] + torch.randn_like(b[0]) / 50, b[1])),
}


@pytest.mark.parametrize("precision", ["bfloat16", "float16", "autocast"])
@pytest.mark.parametrize("loss_fn", SLIGHT.values(), ids=SLIGHT)
def test_a_dependence_smaller_than_the_allowance_for_rounding_is_refused(model, batch, precision, loss_fn):
    basis, model = any_basis(model), model if precision == "autocast" else model.to(getattr(torch, precision))
    with torch.autocast("cpu", enabled=precision == "autocast"), pytest.raises(InputError, match="affect each other"):
        score(model, basis, [batch], loss_fn)


@pytest.mark.parametrize("longest", range(2))
def test_rounding_that_follows_the_padding_is_no_dependence(model, batch, longest):
    def loss_fn(model, rows):
        inputs = nn.utils.rnn.pad_sequence([torch.ones(9 if row == longest else 3, 16) for row in rows], True)
        rounding = 1 + inputs.shape[1] / 1000  # stands for a frozen layer's kernels, which change with the shape
        return classify(model, ((batch[0][rows] * rounding).bfloat16(), batch[1][rows])).float()

    assert len(score(model.bfloat16(), any_basis(model), [list(range(8))], loss_fn)) == 8


def test_a_dependence_is_found_in_texts_of_unequal_length(model):
    def loss_fn(model, texts):
        inputs = F.one_hot(nn.utils.rnn.pad_sequence(texts, True), 16).bfloat16().mean(1)
        return model(inputs).float().logsumexp(1) * (1 + sum(map(len, texts)) / len(texts) / 200)

    texts = [torch.randint(16, (length,)) for length in (3, 9, 4, 7)]
    with pytest.raises(InputError, match="in another"):
        score(model.bfloat16(), any_basis(model), [texts], loss_fn)
