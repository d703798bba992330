"""Other devices and versions of PyTorch. Only the tests marked `cuda` need a GPU; the rest stand in for one."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from accelerate import dispatch_model
from score_oracle import any_basis, assert_exact, by_loop, classify, singles
from torch import nn

from uws_crop.lab.errors import InputError
from uws_crop.subspace import ImportanceSampler, constrain, score
from uws_crop.subspace.gradients import graph, plans, rules
from uws_crop.subspace.gradients.graph import Graph, routes_rows
from uws_crop.subspace.gradients.independence import rounding_step
from uws_crop.subspace.proposals.sdef import entropy_gap

aten = torch.ops.aten
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class Call(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, inputs):
        return self.function(self.layer, inputs)


def around(*layers):
    """A float64 classifier of `[example, 4, 4]`, with no parameter or statistic at its default."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(4, 4, 1), *layers, nn.Tanh(), nn.Flatten(), nn.Linear(16, 3)).double().eval()
    for tensor in filter(torch.is_floating_point, model.state_dict().values()):
        tensor += torch.rand_like(tensor) / 4
    return model


def labelled(size=6):
    return torch.randn(size, 4, 4).double(), torch.randint(3, (size,))


def looped(model, batch, loss_fn=classify):
    return plans.make_plan(Graph(loss_fn(model, batch)), dict(model.named_parameters()))[0].looped


def assert_scores(model, batch, tolerance=1e-9):
    basis = any_basis(model)
    assert_exact(score(model, basis, [batch], classify), by_loop(model, basis, singles(batch), classify), tolerance)


@pytest.fixture
def device_kernels():
    """CPU kernels for operations that only GPUs have, so that autograd records its real nodes for them."""

    def batch_norm(x, gain, shift, mean, variance, training, momentum, eps):
        return *aten.native_batch_norm(x, gain, shift, mean, variance, training, momentum, eps), torch.empty(0).byte()

    def rms_norm(x, shape, gain, eps):
        scale = (x.square().mean(tuple(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
        return x * scale * gain, scale

    def rms_norm_backward(grads, x, shape, scale, gain, mask):
        unit, pulled, axes = x * scale, grads * gain, tuple(range(-len(shape), 0))
        return scale * (pulled - unit * (pulled * unit).mean(axes, keepdim=True)), (grads * unit).sum_to_size(shape)

    def linear_backward(x, grads, weight, mask):
        return grads @ weight, grads.flatten(0, -2).T @ x.flatten(0, -2), grads.flatten(0, -2).sum(0)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("cudnn_batch_norm", batch_norm, "CPU")
        library.impl("miopen_batch_norm", lambda *args: batch_norm(*args)[:3], "CPU")
        library.impl("_fused_rms_norm", rms_norm, "CPU")
        library.impl("_fused_rms_norm_backward", rms_norm_backward, "CPU")
        library.impl("linear", lambda x, weight, bias=None: x @ weight.T + bias, "CPU")
        library.impl("linear_backward", linear_backward, "CPU")
        yield


def batch_norm_by(operation):
    def forward(norm, x):
        return operation(x, norm.weight, norm.bias, norm.running_mean, norm.running_var, False, 0.1, 0.3)[0]

    return Call(nn.BatchNorm1d(4), forward)


ON_DEVICES = {
    "CudnnBatchNormBackward0": lambda: batch_norm_by(aten.cudnn_batch_norm),
    "MiopenBatchNormBackward0": lambda: batch_norm_by(aten.miopen_batch_norm),
    "FusedRmsNormBackward0": lambda: Call(nn.RMSNorm(4), lambda m, x: aten._fused_rms_norm(x, [4], m.weight, 0.3)[0]),
    "LinearBackward0": lambda: nn.Linear(4, 4),
}


@pytest.mark.parametrize("node", ON_DEVICES)
def test_operations_of_other_devices_have_exact_rules(node, device_kernels):
    model, batch = around(ON_DEVICES[node]()), labelled()
    assert node in {found.name() for found in Graph(classify(model, batch)).nodes}
    assert not looped(model, batch)
    assert_scores(model, batch)


def test_a_node_that_lacks_what_its_rule_reads_sends_only_its_parameters_to_the_loop(monkeypatch):
    monkeypatch.setitem(rules._RULES, "NativeGroupNormBackward0", (pytest.fail, "input renamed"))
    model, batch = around(nn.GroupNorm(2, 4)), labelled()
    assert looped(model, batch) == ["1.weight", "1.bias"]
    assert_scores(model, batch)


def test_a_graph_that_cannot_be_read_sends_every_parameter_to_the_loop(monkeypatch):
    monkeypatch.setattr(rules, "output_shape", lambda node: node._renamed)
    model, batch = around(), labelled()
    assert len(looped(model, batch)) == 4
    assert_scores(model, batch)


def test_a_position_that_cannot_be_read_is_probed_in_every_batch(monkeypatch):
    losses = torch.ones(3, 2, requires_grad=True)[:, 0]
    assert not routes_rows(Graph(losses))
    monkeypatch.setitem(graph._POSITIONS, "SelectBackward0", "_saved_renamed")
    assert routes_rows(Graph(losses))


def jittered(_, x):
    """Its backward pass differs in the last digits from run to run, as one with atomic additions does."""
    x = x.clone()
    x.register_hook(lambda grads: grads + 1e-11 * grads.abs().amax((1, 2), keepdim=True) * torch.randn_like(grads))
    return x


@pytest.mark.parametrize("size", [6, 70])
def test_a_backward_pass_that_does_not_repeat_needs_no_loop_and_hides_no_shared_row(size):
    positions = Call(nn.Embedding(4, 4), lambda table, x: x + table(torch.arange(4)))
    model, batch = around(positions, nn.LayerNorm(4), Call(None, jittered)), labelled(size)
    assert not looped(model, batch)
    assert_scores(model, batch, 1e-7)


def test_recurrent_layers_are_scored_without_cudnn():
    seen = []
    model = around(Call(nn.LSTM(4, 4), lambda _, x: seen.append(torch.backends.cudnn.enabled) or x))
    score(model, any_basis(model), [labelled()], classify)
    assert set(seen) == {False} and torch.backends.cudnn.enabled


@pytest.mark.parametrize(
    ("matmul", "shape", "like"),
    [("ieee", (4, 4), torch.float32), ("tf32", (4, 4), torch.float16), ("ieee", (4, 4, 3), torch.float16)],
)
def test_tf32_is_allowed_for_only_where_it_is_used(matmul, shape, like, request):
    settings = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, settings, "fp32_precision", settings.fp32_precision))
    settings.fp32_precision = matmul
    with torch._subclasses.FakeTensorMode():
        weight = torch.empty(shape, device="cuda")
    losses = torch.ones(2, requires_grad=True) * 2
    assert rounding_step(SimpleNamespace(parameters=lambda: [weight]), Graph(losses)) == torch.finfo(like).eps


def test_the_samplers_weights_go_where_the_losses_are():
    rows, weights = ImportanceSampler([1, 2], device="meta").draw(3)
    assert rows.is_cpu and weights.is_meta and weights.dtype == torch.float32


@pytest.mark.parametrize("scorer", [score, entropy_gap])
def test_an_offloaded_model_is_refused(scorer, tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3))
    basis = any_basis(model)
    dispatch_model(model, {"0": "cpu", "1": "disk"}, offload_dir=tmp_path)
    with pytest.raises(InputError, match=r"`1\.weight`.*device_map"):
        scorer(model, basis, [(torch.randn(2, 4), torch.arange(2))], classify)


def on_gpu(model, batch):
    return classify(model, [tensor.cuda() for tensor in batch])


ON_CUDA = {
    "batch norm": lambda: nn.BatchNorm1d(4),
    "rms norm": lambda: nn.RMSNorm(4),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "lstm": lambda: Call(nn.LSTM(4, 4, 2, batch_first=True, dropout=0.5), lambda lstm, x: lstm(x)[0]),
    "atomic additions": lambda: Call(
        None, lambda _, x: F.interpolate(x, 400, mode="linear").unfold(2, 100, 100).mean(3)
    ),
}


@pytest.mark.cuda
@needs_cuda
@pytest.mark.parametrize("layer", ON_CUDA)
def test_a_gpu_scores_as_the_cpu_does(layer):
    model, batch = around(ON_CUDA[layer]()), labelled()
    basis, moved = any_basis(model), copy.deepcopy(model).cuda()
    assert_exact(score(moved, basis, [batch], on_gpu), by_loop(model, basis, singles(batch), classify), 1e-7)
    assert layer == "lstm" or not looped(moved, batch, on_gpu)


@pytest.mark.cuda
@needs_cuda
def test_a_slight_dependence_is_refused_on_a_gpu():
    model, (inputs, labels) = around().float().cuda(), labelled()
    with pytest.raises(InputError, match="affect each other"):
        score(
            model,
            any_basis(model),
            [(inputs.float(), labels)],
            lambda m, b: on_gpu(m, (b[0] - b[0].mean(0) / 30, b[1])),
        )


@pytest.mark.cuda
@needs_cuda
def test_sampled_and_constrained_steps_on_a_gpu():
    model, (inputs, labels) = around(), labelled()
    basis, start = any_basis(model), model.cuda()[0].weight.detach().clone()
    optimiser = constrain(torch.optim.Adam(model.parameters()), model, basis)
    rows, weights = ImportanceSampler(torch.rand(6).cuda()).draw(4)
    (weights * on_gpu(model, (inputs[rows], labels[rows]))).mean().backward()
    optimiser.step()
    change = {"0.weight": model[0].weight.detach() - start}
    torch.testing.assert_close(basis.project(change), change)
