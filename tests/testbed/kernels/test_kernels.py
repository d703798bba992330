import os
import subprocess
import sys

import numba
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from uws_crop.lab.machine.settings import Settings
from uws_crop.testbed import engine, ops
from uws_crop.testbed.kernels import launch
from uws_crop.testbed.kernels.attention import Attend
from uws_crop.testbed.kernels.pointwise import Gelu, Mix, TokenLosses
from uws_crop.testbed.kernels.products import multiply

precisions = st.sampled_from([torch.float32, torch.bfloat16])


def assert_matches_float64(fast, plain, dtype, inputs, *rest):
    inputs = [x.requires_grad_() for x in inputs]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    out, expected = fast(*inputs, *rest), plain(*exact, *rest)
    grad = torch.randn_like(out)
    measured = [out, *torch.autograd.grad(out, inputs, grad)]
    for a, b in zip(measured, [expected, *torch.autograd.grad(expected, exact, grad.double())], strict=True):
        assert (a - b).norm() <= (1e-4 if dtype == torch.float32 else 5e-3) * b.norm() + 1e-4


@given(
    st.integers(1, 7),
    st.integers(1, 70),
    st.integers(1, 9),
    st.sampled_from([-3.0, 2.8, 50.0]),
    st.integers(1, 80),
    precisions,
)
def test_attention(rows, length, heads, scale, line, dtype):
    torch.manual_seed(0)
    time = torch.arange(length)
    first = (time - (time + torch.arange(rows)[:, None]) % line).clamp(min=0)
    qkv = torch.randn(rows, length, 24 * heads).to(dtype)
    assert_matches_float64(Attend.apply, ops.attend, dtype, [qkv, torch.tensor(scale)], first)


@given(st.integers(1, 40), st.sampled_from([20, 64]), st.floats(0.05, 0.9), precisions)
def test_mix(rows, width, share, dtype):
    torch.manual_seed(0)
    h, update = torch.randn(width, rows).T, torch.randn(rows, width).to(dtype)
    assert_matches_float64(Mix.apply, ops.mix, dtype, [h, update], share)


@given(st.integers(1, 40), st.sampled_from([80, 256]), st.sampled_from([0.1, 3, 100]), precisions)
def test_gelu(rows, width, spread, dtype):
    torch.manual_seed(0)
    x = (spread * torch.randn(rows, width)).to(dtype)
    assert_matches_float64(lambda x: Gelu.apply(x.clone()), torch.nn.functional.gelu, dtype, [x])


@given(st.integers(1, 700), st.sampled_from([16, 20, 48, 64, 272]), st.sampled_from([16, 64, 192]), st.booleans())
def test_products(rows, inputs, outputs, transposed):
    torch.manual_seed(0)
    x = torch.randn(inputs, rows).T if transposed else torch.randn(rows, 1, inputs)
    assert_matches_float64(multiply, torch.nn.functional.linear, torch.float32, [x, torch.randn(outputs, inputs)])


@given(st.integers(1, 40), st.sampled_from([0.1, 5, 200]), precisions)
def test_token_losses(rows, spread, dtype):
    torch.manual_seed(0)
    logits, targets = (spread * torch.randn(rows, 3, 256)).to(dtype), torch.randint(256, (rows, 3))
    assert_matches_float64(TokenLosses.apply, ops.token_losses, dtype, [logits], targets)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_is_never_swallowed(dtype):
    x = torch.randn(1, 2, 256).to(dtype)
    x[0, 0, 0] = torch.nan
    assert TokenLosses.apply(x, torch.tensor([[5, 5]]))[0, 0].isnan()
    assert Mix.apply(torch.ones(1, 2, 64), x[..., :64], 0.25)[0, 0].isnan().all()
    assert Attend.apply(x[..., :24], torch.tensor(3.0), torch.zeros(1, 2, dtype=torch.long))[0, 0].isnan().all()


def test_a_target_outside_the_vocabulary_is_refused():
    with pytest.raises(IndexError):
        TokenLosses.apply(torch.zeros(1, 256), torch.tensor([256]))


def test_without_bfloat16_the_engine_falls_back_and_says_why(monkeypatch):
    monkeypatch.setattr(engine, "has_bfloat16", lambda _: False)
    chosen = engine.choose_engine(Settings(device="cpu"))
    assert chosen.precision == "float32" and "no bfloat16" in chosen.note


def test_the_kernels_can_be_switched_off():
    on, off = (engine.choose_engine(Settings(device="cpu", kernels=value)) for value in ("on", "Off"))
    assert off.ops.attend is ops.attend is not on.ops.attend
    assert on.routines != off.routines


def test_if_the_kernels_cannot_be_compiled_the_engine_falls_back_and_says_why():
    script = """
from uws_crop.lab.machine.settings import Settings
from uws_crop.testbed.engine import EAGER, choose_engine
engine = choose_engine(Settings(device="cpu", precision="float32"))
assert engine.ops == EAGER.ops and "cannot be compiled" in engine.note and "\\n" not in engine.note, engine
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, check=True)


def test_if_a_kernel_cannot_be_cached_it_still_runs_and_that_is_said_once(monkeypatch, capsys):
    def double(x):
        for i in numba.prange(len(x)):
            x[i] *= 2

    monkeypatch.setattr(numba.core.caching.CacheImpl, "_locator_classes", [])  # as when no folder can be written
    x = torch.ones(3)
    launch.kernel(double)
    launch.kernel(double)(x)
    assert x.tolist() == [2, 2, 2]
    assert capsys.readouterr().err.count("NUMBA_CACHE_DIR") == 1


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the other tests use eight lanes here")
def test_eight_lanes_agree_with_the_oracle_too():
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "test_attention or test_products or test_gelu"]
    subprocess.run(command, env=os.environ | {"ATEN_CPU_CAPABILITY": "avx2"}, check=True)


def test_starting_the_kernels_keeps_the_thread_count():
    script = """
import torch
from uws_crop.testbed.kernels.pointwise import Mix
torch.set_num_threads(1)
Mix.apply(torch.ones(1, 64), torch.ones(1, 64), 0.25)
assert torch.get_num_threads() == 1
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"NUMBA_NUM_THREADS": "2"}, check=True)


def test_the_kernels_give_the_same_numbers_on_any_number_of_threads():
    qkv, scale = torch.randn(40, 20, 96, requires_grad=True), torch.tensor(9.0, requires_grad=True)
    weight = torch.randn(64, 64, requires_grad=True)
    before, results = torch.get_num_threads(), []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        mixed = Attend.apply(qkv, scale, torch.zeros(40, 20, dtype=torch.long))
        out = Gelu.apply(multiply(Mix.apply(mixed.repeat(1, 1, 2), qkv[..., :64], 0.25), weight))
        results.append([out, *torch.autograd.grad(out, (qkv, scale, weight), torch.ones_like(out))])
    torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)
