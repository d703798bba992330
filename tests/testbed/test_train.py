import math
import runpy

import numpy as np
import oracle
import pytest
import torch
from commands import ROOT

from uws_crop.lab.machine.settings import Settings
from uws_crop.run_folder import load_model
from uws_crop.testbed.engine import KERNEL_STEPS, Engine, choose_engine
from uws_crop.testbed.ops import Ops
from uws_crop.testbed.recipe import Recipe, schedule
from uws_crop.testbed.train import Trainer

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
ARMS = {
    "all": {},
    "tied": {"tied": True, "policy": "whole"},
    "masked": {"newline_mask": True, "policy": "knowable"},
    "short": {"window": 32, "policy": "scaled"},
    "odd sizes": {"width": 20, "depth": 3, "window": 19, "policy": "half", "tau": 0.3},
    "cut-only": {"policy": "cut-only", "op": "mix"},
    "control": {"anchor": False},
}
ENGINES = [
    pytest.param("cpu", "float32", 1, id="plain"),
    pytest.param("cpu", "float32", KERNEL_STEPS, id="kernels"),
    pytest.param("cpu", "bfloat16", KERNEL_STEPS, id="kernels-bfloat16"),
    pytest.param("cuda", "float32", KERNEL_STEPS, id="cuda", marks=needs_cuda),
    pytest.param("cuda", "bfloat16", KERNEL_STEPS, id="cuda-bfloat16", marks=needs_cuda),
]


def errors_against_oracle(recipe, engine, s_qk):
    trainer = Trainer(recipe, engine)
    trainer.done = 1000
    generator = torch.Generator().manual_seed(1)
    for name, weight in trainer.model.named_parameters():  # so that the readout and the scalars are not special
        weight.data += (0.03 * torch.randn(weight.shape, generator=generator)).to(weight.device)
        if name.endswith("s_qk"):
            weight.data.fill_(s_qk / math.sqrt(8 * recipe.width))
    batch, labelled = trainer.draw()
    assert not batch.real.all() and (labelled.visible < 6).any() and (labelled.visible == 6).any()
    loss = trainer.losses(batch, labelled)[1]
    loss.backward()

    weights = oracle.in_float64(trainer.model)
    lines = list(zip(labelled.row, labelled.origin, strict=True))
    expected = oracle.loss(weights, batch.inputs, batch.targets, lines, recipe, *schedule(recipe, 1000)[1:])
    expected.backward()
    # A scalar's gradient is a sum that may cancel, so the scalars are compared as one vector.
    pairs = {name: (weight.grad.cpu(), weights[name].grad) for name, weight in trainer.model.named_parameters()}
    scalars = [pairs.pop(name) for name in list(pairs) if weights[name].ndim == 0]
    pairs["scalars"] = tuple(torch.stack(side) for side in zip(*scalars, strict=True))
    return abs(loss.item() - expected.item()), {
        name: ((a - b).norm() / b.norm()).item() for name, (a, b) in pairs.items()
    }


@pytest.mark.parametrize(("device", "precision", "steps"), ENGINES)
@pytest.mark.parametrize(("arm", "s_qk"), [*((arm, 8**0.5) for arm in ARMS), ("all", 50), ("masked", 50)])
def test_loss_and_every_gradient_agree_with_the_oracle(arm, s_qk, device, precision, steps):
    recipe = Recipe(batch=17, label_rate=1, anchor_weight=1, seed=2, **ARMS[arm])
    engine = choose_engine(Settings(device=device, precision=precision), steps)
    loss_error, errors = errors_against_oracle(recipe, engine, s_qk)
    tolerance = 1e-4 if precision == "float32" else 0.03
    if precision == "bfloat16" and s_qk == 50:
        # On untrained weights sharp attention magnifies any rounding, so the bar is plain PyTorch's error in bfloat16.
        plain = Engine(engine.device, Ops(torch.bfloat16))
        tolerance = 1.5 * max(errors_against_oracle(recipe, plain, s_qk)[1].values())
    assert loss_error < (1e-5 if precision == "float32" else 2e-3)
    assert max(errors.values()) < tolerance, errors


def test_arms_at_one_seed_share_their_start_windows_and_labels():
    changes = [{}, {"policy": "whole"}, {"anchor": False}, {"tied": True}, {"newline_mask": True}, {"seed": 1}]
    first, *same, other = (Trainer(Recipe(label_rate=0.5, width=8, depth=1, **change)) for change in changes)
    for trainer in same:
        assert all(
            torch.equal(weight, first.model.state_dict()[name]) for name, weight in trainer.model.state_dict().items()
        )
    for _ in range(3):
        batch, labelled = first.draw()
        for trainer in same:
            assert np.array_equal(trainer.draw()[0].inputs, batch.inputs)
            assert np.array_equal(trainer.draw()[1].origin, labelled.origin)
        assert not np.array_equal(other.draw()[0].inputs, batch.inputs)
        for trainer in (first, *same, other):
            trainer.step()
        assert not np.array_equal(first.draw()[0].inputs, batch.inputs)


def test_a_step_has_about_one_and_a_third_labelled_lines():
    trainer, counts = Trainer(Recipe(width=8, depth=1)), []
    for trainer.done in range(2000):
        counts.append(len(trainer.draw()[1]))
    assert np.mean(counts) == pytest.approx(64 * 67.95 / 6 / 11 * 0.02, abs=0.08)


def test_bfloat16_gradients_on_trained_weights_with_sharp_attention():
    model, recipe = load_model(ROOT / "data/crop/all-s0.safetensors")
    assert max(block.s_qk.item() for block in model.blocks) * 8 * 8**0.5 > 40
    trainer = Trainer(recipe.but(batch=16), choose_engine(Settings(device="cpu", precision="bfloat16")))
    trainer.model, weights, (batch, labelled) = model, oracle.in_float64(model), trainer.draw()
    trainer.losses(batch, labelled)[0].backward()
    oracle.loss(weights, batch.inputs, batch.targets, [], recipe, 0, 0).backward()
    for name, weight in model.named_parameters():
        assert weight.ndim == 0 or (weight.grad - weights[name].grad).norm() < 0.06 * weights[name].grad.norm(), name


def test_twenty_steps_follow_the_textbook_implementation():
    yardstick = runpy.run_path(str(ROOT / "benchmarks/yardstick.py"))
    recipe, textbook = Recipe(steps=20, batch=4, label_rate=1, learning_rate=0.002), yardstick["Model"]()
    trainer = Trainer(recipe, choose_engine(Settings(device="cpu", precision="float32")))
    theirs = {name.removesuffix(".weight"): weight for name, weight in textbook.named_parameters()}
    for name, weight in trainer.model.named_parameters():
        theirs[name].data.copy_(weight)
    optimiser = torch.optim.Adam(textbook.parameters(), betas=(0.9, 0.95))
    for step in range(recipe.steps):
        (batch, labelled), rates = trainer.draw(), schedule(recipe, step)
        pool = torch.zeros(len(labelled), 4, 64, dtype=torch.bool)
        for line, (row, origin) in enumerate(zip(labelled.row, labelled.origin, strict=True)):
            pool[line, row, max(origin, 0) : origin + 6] = True
        pool, tokens = (
            (pool & torch.tensor(batch.real)).flatten(1),
            torch.tensor(np.c_[batch.inputs, batch.targets[:, -1]]),
        )
        optimiser.param_groups[0]["lr"] = rates.learning_rate
        expected = yardstick["step"](textbook, optimiser, tokens, pool, torch.ones(len(pool)), *rates[1:])
        assert trainer.step()[0].item() == pytest.approx(expected, abs=1e-4)
    for name, weight in trainer.model.named_parameters():
        assert (weight - theirs[name]).norm() < 1e-3 * weight.norm(), name


def test_tied_and_untied_models_start_as_one_function():
    tokens = torch.arange(12).view(2, 6)
    torch.testing.assert_close(
        *(model.logits(model(tokens)[-1]) for model in (Recipe(tied=tied).new_model() for tied in (True, False)))
    )


@pytest.mark.parametrize(
    ("share", "expected"),
    [
        (0, (1e-4, 0, 0.25)),
        (0.05, (0.00505, 0.05, 0.25 - 0.22 * 0.0015745)),
        (0.45, (1e-4 + 0.0099 * math.cos(math.pi * 7 / 36) ** 2, 0.1, 0.14)),
        (0.9, (1e-4 + 0.0099 * math.cos(math.pi * 4 / 9) ** 2, 0.1, 0.03)),
        (0.95, (1e-4 + 0.0099 * math.cos(math.pi * 17 / 36) ** 2, 0.055, 0.0165)),
        (1, (1e-4, 0.01, 0.003)),
    ],
)
def test_schedules(share, expected):
    assert schedule(Recipe(steps=100), round(100 * share)) == pytest.approx(expected, rel=1e-4)


def test_the_loss_and_its_gradients_never_read_a_value_back():
    trainer = Trainer(Recipe(newline_mask=True, policy="knowable", label_rate=1))
    trainer.engine = Engine(torch.device("meta"), Ops(torch.bfloat16))  # its tensors have no values to read
    trainer.model.to("meta")
    trainer.optimiser = torch.optim.Adam(trainer.model.parameters())
    assert trainer.step().is_meta


@needs_cuda
def test_a_cuda_step_does_not_synchronise():
    trainer = Trainer(Recipe(newline_mask=True, label_rate=1), choose_engine(Settings(device="cuda")))
    trainer.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = trainer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses.is_cuda and losses.isfinite().all()
