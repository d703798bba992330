"""Every kind of model against a backward pass for each example, in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from score_oracle import any_basis, assert_exact, by_loop, classify, singles
from torch import nn
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint

from uws_crop.subspace.gradients import per_example, rules
from uws_crop.subspace.gradients.graph import Graph
from uws_crop.subspace.gradients.plans import make_plan
from uws_crop.subspace.scores import score

N = 4  # examples, steps and features alike, so that no shape gives the batch's axis away


class Net(nn.Module):
    """`forward(self, inputs)` over the given layers, and a parameter for each shape."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, part if isinstance(part, nn.Module) else nn.Parameter(torch.randn(part)))

    def forward(self, inputs):
        outputs = self.function(self, inputs)
        return outputs.sin().reshape(len(inputs), -1, N).sum(1)


def chain(*layers):
    return Net(lambda m, x: m.layers(x), layers=nn.Sequential(*layers))


def linear():
    return nn.Linear(N, N)


def experts(m, x):
    tokens = x.flatten(0, 1)
    gate, choice = m.router(tokens).softmax(1).max(1)
    mixed = torch.zeros_like(tokens)
    for number, expert in enumerate(m.experts):
        [rows] = torch.where(choice == number)
        mixed = mixed.index_add(0, rows, expert(tokens[rows]) * gate[rows, None])
    return mixed


def sorted_by_value(m, x):
    order = x[:, 0, 0].argsort()
    return m.a(x[order])[order.argsort()]


def sorted_in_python(m, x):
    order = x[:, 0, 0].argsort()
    outputs = m.a(x[order])
    return torch.stack([outputs[i] for i in order.argsort().tolist()])


def sorted_by_matrix(m, x):
    order = x[:, 0, 0].argsort()
    return F.one_hot(order).T.to(x) @ m.a(x[order]).flatten(1)


def packed(m, x):
    lengths = 1 + (x[:, :3, 0] > 0).sum(1)
    states, _ = m.rnn(rnn.pack_padded_sequence(m.a(x), lengths, batch_first=True, enforce_sorted=False))
    return rnn.pad_packed_sequence(states, batch_first=True, total_length=N)[0]


def written_in_place(m, x):
    y = m.a(x)
    y[:, 0] += m.b
    return y


def gradient_penalty(m, x):
    x = x.requires_grad_()
    return torch.autograd.grad(m.b(m.a(x).tanh()).square().sum(), x, create_graph=True)[0]


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, output_grads):
        return 3 * output_grads * ctx.saved_tensors[0] ** 2


def ids(x):
    return (x[..., 0].abs() * 4).long() % 7


def image(x):
    return x[:, None].repeat(1, N, 1, 1) * torch.arange(1, N + 1)[:, None, None]


def on_images(*layers):
    return Net(lambda m, x: m.layers(image(x)), layers=nn.Sequential(*layers))


def encoder(**options):
    return nn.TransformerEncoderLayer(N, 2, 8, **options)


def trained_batch_norm():
    norm = nn.BatchNorm2d(N)
    norm(3 * torch.randn(5, N, 2, 2) + 1)
    return norm


def looked_up(**options):
    return Net(lambda m, x: m.table(ids(x)), table=nn.Embedding(7, N, **options))


BY_RULE = {
    "in place": lambda: chain(nn.LeakyReLU(0.5, inplace=True), linear(), nn.ReLU(inplace=True), linear()),
    "dropout": lambda: chain(linear(), nn.Dropout(), linear()),
    "norms": lambda: chain(linear(), nn.LayerNorm(N), nn.RMSNorm(N), nn.LayerNorm([N, N]), nn.GroupNorm(2, N)),
    "batch norm": lambda: on_images(nn.Conv2d(N, N, 1), trained_batch_norm()),
    "instance norm": lambda: on_images(nn.Conv2d(N, N, 1), nn.InstanceNorm2d(N, affine=True)),
    "conv1d": lambda: chain(nn.Conv1d(N, N, 2, dilation=2, padding="same"), nn.Conv1d(N, N, 3, groups=N)),
    "conv2d": lambda: on_images(nn.Conv2d(N, 8, (3, 2), 2, 1, groups=2, padding_mode="reflect")),
    "wide conv": lambda: on_images(nn.Conv2d(N, 40, 3, padding=1), nn.Conv2d(40, 40, 3, 2, 2, 2), nn.Conv2d(40, N, 1)),
    "long conv": lambda: chain(nn.Conv1d(N, 16, 1, padding=30), nn.Conv1d(16, N, 3, 2, 1)),
    "conv3d": lambda: Net(lambda m, x: m.a(image(x)[:, None]), a=nn.Conv3d(1, N, 2)),
    "transposed conv": lambda: on_images(nn.ConvTranspose2d(N, 8, 3, 2, 1, 1, groups=2)),
    "frames": lambda: Net(lambda m, x: m.a(x.view(-1, 1, N)), a=nn.Conv1d(1, N, 2)),
    "padding row": lambda: looked_up(padding_idx=1),
    "sparse": lambda: looked_up(sparse=True),
    "tied": lambda: Net(lambda m, x: F.linear(m.e(ids(x)).tanh(), m.e.weight)[..., :N], e=nn.Embedding(7, N)),
    "positions": lambda: Net(lambda m, x: x + m.e(torch.arange(N)) + m.p[:, :N], e=nn.Embedding(6, N), p=(1, 6, N)),
    "sparse positions": lambda: Net(lambda m, x: x + m.e(torch.arange(N)), e=nn.Embedding(6, N, sparse=True)),
    "class token": lambda: Net(
        lambda m, x: torch.cat([m.a.expand(len(x), 1, N), x, m.b.repeat(len(x), 2, 1)], 1).cumsum(1),
        a=(1, 1, N),
        b=(N,),
    ),
    "called twice": lambda: Net(lambda m, x: m.a(m.a(x).tanh().sum(1)) @ m.a.weight, a=linear()),
    "scalars": lambda: Net(lambda m, x: (m.a * x - m.b) / m.c.exp() + m.b / (2 + x**2), a=(), b=(N, 1), c=(1,)),
    "mask token": lambda: Net(lambda m, x: torch.where(x > 0, m.a, x) + x.where(x > 1, m.b), a=(N,), b=(N, 1)),
    "scaled addmm": lambda: Net(lambda m, x: torch.addmm(m.b, x[:, 0], m.w, beta=2, alpha=-3), w=(N, N), b=(N,)),
    "weight on the left": lambda: Net(lambda m, x: (m.w @ x[:, 0].T).T + (m.w.T @ x).sum(1), w=(N, N)),
    "einsum": lambda: Net(lambda m, x: torch.einsum("bti,oi->bto", x, m.w), w=(N, N)),
    "heads": lambda: Net(
        lambda m, x: torch.einsum("bhi,hoi->bho", x, m.v) + torch.einsum("hoi,bhi->bho", m.w, x),
        v=(N, N, N),
        w=(N, N, N),
    ),
    "weight norm": lambda: chain(parametrizations.weight_norm(linear()), parametrizations.spectral_norm(linear())),
    "merged adapter": lambda: Net(lambda m, x: x @ (m.w + m.b @ m.a), w=(N, N), b=(N, 2), a=(2, N)),
    "attention": lambda: chain(encoder(batch_first=True)),
    "time first": lambda: Net(lambda m, x: m.a(x.transpose(0, 1)).transpose(0, 1), a=encoder()),
    "gru": lambda: Net(lambda m, x: m.a(x)[0], a=nn.GRU(N, N, 2, batch_first=True, bidirectional=True)),
    "lstm": lambda: Net(lambda m, x: m.a(x)[0], a=nn.LSTM(N, N, batch_first=True)),
    "packed": lambda: Net(packed, a=linear(), rnn=nn.GRU(N, N)),
    "experts": lambda: Net(experts, router=nn.Linear(N, 3), experts=nn.ModuleList(linear() for _ in range(3))),
    "sorted by value": lambda: Net(sorted_by_value, a=linear()),
    "sorted in python": lambda: Net(sorted_in_python, a=linear()),
    "sorted by matrix": lambda: Net(sorted_by_matrix, a=linear()),
    "one at a time": lambda: Net(lambda m, x: torch.stack([m.a(row) for row in x]), a=nn.Linear(N, N, bias=False)),
    "unused": lambda: Net(lambda m, x: m.a(x) + m.b(x).detach(), a=linear(), b=linear()),
    "gradient penalty": lambda: Net(gradient_penalty, a=linear(), b=linear()),
    "checkpoint": lambda: Net(lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=False), a=linear(), b=chain(linear())),
}
BY_LOOP = {
    "prelu": lambda: chain(linear(), nn.PReLU(N), linear()),
    "bag": lambda: Net(lambda m, x: m.a(ids(x)), a=nn.EmbeddingBag(7, N)),
    "by frequency": lambda: looked_up(scale_grad_by_freq=True),
    "written in place": lambda: Net(written_in_place, a=linear(), b=(N,)),
    "custom backward": lambda: Net(lambda m, x: Cube.apply(m.a(x)), a=linear()),
    "reentrant": lambda: Net(lambda m, x: checkpoint(m.b, m.a(m.b(x)), use_reentrant=True), a=linear(), b=linear()),
    "mixed only backwards": lambda: Net(lambda m, x: (y := m.a(x)) + (y.mean(0) - y.mean(0).detach()), a=linear()),
}
ANY_WAY = {
    "bilinear": lambda: Net(lambda m, x: m.a(x, x.cos()), a=nn.Bilinear(N, N, N)),
    "complex": lambda: Net(
        lambda m, x: torch.fft.ifft(torch.fft.fft(x) * torch.view_as_complex(m.w)).real, w=(N, N, 2)
    ),
    "weight decay": lambda: Net(lambda m, x: m.a(x) + m.a.weight.square().sum(), a=linear()),
    "use on use": lambda: Net(lambda m, x: (x * m.w).tanh()[..., None, :].mul(m.w).sum(2) + m.w.sum(), w=(N,)),
}
MODELS = BY_RULE | BY_LOOP | ANY_WAY


def labelled(size):
    return torch.randn(size, N, N, dtype=torch.float64), torch.randint(N, (size,))


@pytest.mark.parametrize("name", MODELS)
def test_scores_equal_the_loop(name):
    torch.manual_seed(0)
    model = MODELS[name]().double()
    batches = [labelled(size) for size in (N, N, N, 2, 1)]
    batches[0][0][:, 0, 0] = torch.arange(N)  # a first batch that sorting leaves as it is
    examples = [example for batch in batches for example in singles(batch)]
    for kind in ("model", "feature"):
        if (basis := any_basis(model, kind)).names:
            scores = score(model, basis, batches, classify)
            expected = by_loop(model, basis, [(x.clone(), y) for x, y in examples], classify)
            assert_exact(scores, expected)


@pytest.mark.parametrize("name", BY_RULE | BY_LOOP)
def test_only_unusual_operations_are_looped(name):
    torch.manual_seed(0)
    model = MODELS[name]().double().eval()
    plan, _ = make_plan(Graph(classify(model, labelled(N))), dict(model.named_parameters()))
    assert bool(plan.looped) == (name in BY_LOOP)


class Listed:
    """A node that shows only the saved values that its rule is listed with."""

    def __init__(self, node):
        self.node = node

    def __getattr__(self, name):
        assert (
            not name.startswith("_saved_") or name.removeprefix("_saved_") in rules._RULES[self.node.name()][1].split()
        )
        return getattr(self.node, name)


def test_rules_read_only_what_they_are_listed_with(monkeypatch):
    monkeypatch.setattr(per_example, "rule_for", lambda node, slot: rules._RULES[node.name()][0](Listed(node), slot))
    for build in BY_RULE.values():
        model = build().double()
        assert len(score(model, any_basis(model), [labelled(2)], classify)) == 2


@given(st.lists(st.sampled_from(sorted(MODELS)), min_size=2, max_size=3), st.integers(1, 6), st.integers(0, 2**16))
def test_stacks_of_them_with_any_parameters_covered(names, size, seed):
    def stacked(m, x):
        for block in m.blocks:
            x = x + block(x.clone())[:, None] / 4
        return x

    torch.manual_seed(seed)
    model = Net(stacked, blocks=nn.ModuleList([chain(linear()), *(MODELS[name]() for name in names)])).double()
    basis = any_basis(model, keep=lambda name: name.startswith("blocks.0") or torch.rand(()) < 0.7)
    batches = [labelled(size), labelled(size)]
    expected = by_loop(model, basis, singles(batches[0]) + singles(batches[1]), classify)
    assert_exact(score(model, basis, batches, classify), expected)


@pytest.mark.parametrize("name", ["time first", "positions", "experts"])
def test_more_examples_than_one_probe_can_tell_apart(name):
    torch.manual_seed(0)
    model, batch = MODELS[name]().double(), labelled(70)
    basis = any_basis(model)
    assert_exact(score(model, basis, [batch], classify), by_loop(model, basis, singles(batch), classify))


def test_a_first_batch_with_one_gradient_does_not_fix_the_layout():
    def weighted(model, batch):
        return classify(model, batch[:2]) * batch[2]

    torch.manual_seed(0)
    model = MODELS["positions"]().double()
    basis = any_basis(model)
    batches = [(*labelled(N), weights) for weights in (torch.zeros(N), torch.eye(N)[0], torch.ones(N))]
    examples = [example for batch in batches for example in singles(batch)]
    assert_exact(score(model, basis, batches, weighted), by_loop(model, basis, examples, weighted))


def test_shared_rows_whose_output_grads_cancel_are_still_shared():
    def signed(model, batch):
        return ((batch[0] + model.w.exp()) * batch[1]).sum(1)

    model = Net(None, w=(N,)).double()
    batch = torch.randn(2, N).double(), torch.tensor([[1.0], [-1.0]])
    basis = any_basis(model)
    assert_exact(score(model, basis, [batch], signed), by_loop(model, basis, singles(batch), signed))


def test_a_pair_of_near_copies_keeps_its_digits():
    def preference(model, batch):
        return (model(batch[0]) - model(batch[1])).sum(1)

    torch.manual_seed(0)
    model, inputs = nn.Linear(64, 64, bias=False), torch.randn(N, 64)
    batch = inputs, inputs + 1e-3 * torch.randn(N, 64)
    basis = any_basis(model, "feature")
    expected = by_loop(model, basis, singles(batch), preference)
    assert score(model, basis, [batch], preference).grad_norm.to_numpy() == pytest.approx(expected[:, 1], rel=1e-3)


def test_gradients_too_large_to_write_at_once():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(N, 40_000, 2), nn.Flatten(), nn.AdaptiveAvgPool1d(N)).double()
    basis, batch = any_basis(model, rank=1), labelled(3)
    assert_exact(score(model, basis, [batch], classify), by_loop(model, basis, singles(batch), classify))
