"""Every recorded probe against its definition, on the oracle's model, one line at a time."""

import itertools

import numpy as np
import oracle
import pytest

from uws_crop.probes import alignment
from uws_crop.testbed import probe_lines as lines
from uws_crop.testbed import task_probes as task
from uws_crop.testbed.grammars import colours
from uws_crop.testbed.recipe import Recipe
from uws_crop.testbed.tape_probes import Subject, final_probes
from uws_crop.testbed.train import Trainer

RECIPE = Recipe(width=8, depth=2, steps=60, batch=8, label_rate=1, anchor_weight=1, learning_rate=0.05, policy="scaled")
DIFFERENCE = colours.OPS.index("difference")


@pytest.fixture(scope="module")
def model():
    trainer = Trainer(RECIPE)
    for _ in range(RECIPE.steps):
        trainer.step()
    return trainer.model


@pytest.fixture
def few_lines(monkeypatch):
    few = lines.probe_lines()[:, ::1500]
    monkeypatch.setattr(alignment, "probe_lines", lambda *_: few)
    alignment._rows.cache_clear()
    yield few
    alignment._rows.cache_clear()


def cosines(model, tokens):
    return oracle.forward(oracle.in_float64(model), tokens)[0][..., 0].detach().numpy()


def test_probe_lines():
    full, quick = lines.probe_lines().reshape(11, 216, 27, 6), lines.probe_lines(1)
    assert (full[..., 0] == np.arange(1, 217)[:, None]).all() and (np.arange(217, 228) == full[..., 1].T).all()
    assert (np.diff(np.sort(full[..., 2]), axis=-1) > 0).all()
    assert np.array_equal(quick, full[:, :, 0])
    a, b, answer = (colours.RGB[full[0, ..., role] - 1] for role in (0, 2, 4))
    assert np.allclose((a + b) / 2, answer)


def test_alignment(model, few_lines):
    whole = np.array([[cosines(model, line) for line in op] for op in few_lines])  # [op, line, slice, role]
    cut = np.array(
        [[np.hstack([cosines(model, line[start:])[-1] for start in (2, 3, 4, 5)]) for line in op] for op in few_lines]
    )
    margins = [
        max(whole[DIFFERENCE, :, s, role].mean() - whole[:, :, s, role].mean() for role in range(4)) for s in range(3)
    ]
    expected = {"lean": whole[:, :, 2, 0].mean(), "fragment_lean": cut.mean(), "op_margin": np.mean(margins)}
    assert alignment.quick_alignment(model, "difference") == pytest.approx(expected, abs=1e-5)

    measured = alignment.alignment(model, "difference")
    expected["contrast"] = cut[DIFFERENCE].mean() - np.delete(cut, DIFFERENCE, 0).mean()
    expected["newline_embedding"], expected["newline_alone"] = cosines(model, [229])[[0, -1], 0]
    assert {name: measured[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert np.allclose(measured["roles"], whole.mean((0, 1)), atol=1e-5)
    assert np.allclose(np.hstack(measured["fragments"]), cut.mean((0, 1)), atol=1e-5)


@pytest.mark.parametrize("policy", ["scaled", "knowable"])
def test_where_the_pull_lands(model, few_lines, policy):
    expected = np.zeros((3, 6))
    patterns = [range(6), *(range(n) for n in range(1, 6)), *(range(n, 6) for n in range(1, 6))]
    for roles, line in itertools.product(patterns, few_lines[DIFFERENCE]):
        if weight := oracle.WEIGHTS[policy](roles):
            ease = np.exp(cosines(model, line[list(roles)]) / 0.1) * [
                role >= 1 or policy != "knowable" for role in roles
            ]
            share = (57.95 if len(roles) == 6 else 1) / 67.95
            expected[:, list(roles)] += share * weight * ease / ease.sum(1, keepdims=True) / few_lines.shape[1]
    assert np.allclose(alignment.pull_by_role(model, RECIPE.but(policy=policy)), expected, atol=1e-5)


@pytest.mark.parametrize("gamma", [0, 0.5, 1])
def test_exact_match(model, monkeypatch, gamma):
    few = np.zeros((11, 216, 216), bool)
    few[:, [3, 77, 215], [140, 9, 100]] = True
    monkeypatch.setattr(colours, "held_out", lambda: few)
    measured = task.exact_match(model, gamma)
    for op, name in enumerate(colours.OPS):
        matches = []
        for a, b in np.argwhere(few[op]):
            p = oracle.forward(oracle.in_float64(model), [a + 1, op + 217, b + 1, 228], gamma=gamma)[1][-1].softmax(0)
            q = np.clip(1 - abs(colours.exact_answers()[op, a, b] - 5 * colours.RGB), 0, 1).prod(1)
            matches.append(p[1:217].detach().numpy() @ q)
        assert measured[name] == pytest.approx(np.mean(matches), rel=1e-4)


def test_losses_on_the_validation_tape(model, monkeypatch):
    tapes = colours.corpus(100)
    monkeypatch.setattr(colours, "corpus", lambda: tapes)
    tokens = tapes[1].tokens.tolist()

    def losses(row, gamma):
        logits = oracle.forward(oracle.in_float64(model), row[:-1], gamma=gamma)[1]
        return (-logits.log_softmax(1)[range(len(row) - 1), row[1:]]).tolist()

    expected = np.mean([losses(tokens[at : at + 13], 0) for at in range(0, 48, 13)])
    assert task.validation_loss(model, colours.corpus()[1], window=12) == pytest.approx(expected, abs=1e-5)

    last_op = tokens[-5]  # anchoring it leaves out the last line, which has no next token
    rows = [
        tokens[at + start : at + 7] for at in range(0, 60, 6) if tokens[at + 1] != last_op for start in (2, 3, 4, 5)
    ]
    expected = np.mean([loss for row in rows for loss in losses(row, 1)])
    assert task.fragment_loss(model, colours.OPS[last_op - 217], gamma=1) == pytest.approx(expected, abs=1e-5)


def test_readout_gap(model):
    weights, gaps = oracle.in_float64(model), []
    for colour in range(1, 217):
        states, (logits,) = oracle.forward(weights, [colour])
        without = logits - weights["s_z"] * 8**0.5 * states[-1, 0, 0] * weights["readout"][:, 0]
        gaps.append(np.subtract(*[(x[217:230].logsumexp(0) - x[1:217].logsumexp(0)).item() for x in (logits, without)]))
    assert task.readout_gap(model) == pytest.approx(np.mean(gaps), abs=1e-5)


def test_thinned_probes_say_so_and_stay_near(model):
    trial, fuller = (final_probes(Subject(model, RECIPE, thinning=thinning)) for thinning in (27, 9))
    assert (trial["thinning"], fuller["thinning"]) == (27, 9)
    for name in ("fragment_lean", "val_loss", "fragment_loss"):
        assert 0 < abs(trial[name] - fuller[name]) < 0.05, name


def test_the_lean_in_context(model):
    rows = colours.corpus()[1].tokens[:65_520].reshape(-1, 18)[::1000]
    expected = np.mean([cosines(model, row)[-1, [6, 12]] for row in rows])
    assert alignment.lean_in_context(model, window=20, thinning=1000) == pytest.approx(expected, abs=1e-5)
