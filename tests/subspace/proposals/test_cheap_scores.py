"""The gate, the proxy, the amortised scorer and SDEF, against their definitions."""

import copy
import math
from itertools import product

import numpy as np
import pandas as pd
import peft
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from score_oracle import any_basis, assert_exact, by_loop, classify, singles
from sklearn.metrics.pairwise import rbf_kernel
from torch import nn

from uws_crop.lab.errors import InputError
from uws_crop.subspace import Basis, fit_basis
from uws_crop.subspace.cost import count_flops
from uws_crop.subspace.proposals.amortised import Amortised, features
from uws_crop.subspace.proposals.gate import Gate
from uws_crop.subspace.proposals.proxy import score_by_proxy, transfer
from uws_crop.subspace.proposals.ranks import compare_rankings
from uws_crop.subspace.proposals.sdef import entropy_gap, typology


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)).double()


def examples(count=10):
    return torch.randn(count, 6).double(), torch.randint(4, (count,))


def relatives(model, count=5):
    weights = model.state_dict()
    return [{name: weight + torch.randn_like(weight) / 20 for name, weight in weights.items()} for _ in range(count)]


def late(basis, *prefixes):
    return Basis(basis.kind, {name: f for name, f in basis.factors.items() if name.startswith(prefixes)}, basis.mean)


def gpt2():
    torch.manual_seed(0)
    sizes = {"n_embd": 8, "n_layer": 2, "n_head": 2, "vocab_size": 13, "bos_token_id": 0, "eos_token_id": 0}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes)).double(), {"input_ids": torch.randint(13, (4, 5))}


def next_token(model, batch):
    logits = model(**batch).logits[:, :-1]
    return nn.functional.cross_entropy(logits.mT, batch["input_ids"][:, 1:], reduction="none").sum(1)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 5) | st.just(math.nan), st.integers(0, 5)), min_size=2, max_size=20))
def test_rankings_are_compared_as_by_scipy_and_a_sort(pairs):
    a, b = np.nan_to_num(np.array(pairs, dtype=float).T, nan=-1)
    count = max(1, math.floor(0.2 * len(a) + 0.5))
    tops = [set(sorted(range(len(a)), key=lambda i: -values[i])[:count]) for values in (a, b)]
    expected = [0, 0.2]
    if np.ptp(a) and np.ptp(b):
        expected = [stats.spearmanr(a, b).statistic, len(tops[0] & tops[1]) / count]
    assert list(compare_rankings(*zip(*pairs, strict=True)).values()) == pytest.approx(expected)


@pytest.mark.parametrize("kind, by, column", [("model", "share", 2), ("feature", "agreement", 3)])
def test_a_gated_run_is_a_plain_one_on_the_best_examples(model, kind, by, column):
    basis = any_basis(model.eval(), kind)
    model[5].weight.requires_grad_(False)
    twin = copy.deepcopy(model)
    optimiser = torch.optim.SGD([*model.parameters(), *twin.parameters()], 0.1)
    gate = Gate(model, basis, classify, ["3", "5"], by, keep=0.4)
    for _ in range(3):
        expected = by_loop(twin, late(basis, "3", "5"), singles(batch := examples()), classify)
        rows = np.argsort(-expected[:, column])[:4]
        classify(twin, [part[rows] for part in batch]).mean().backward()
        kept = gate.backward(iter(singles(batch)))
        assert list(kept.index) == list(rows)
        assert_exact(kept, expected[rows])
        optimiser.step()  # and no `zero_grad`, so the gate must add to what is there
        torch.testing.assert_close(list(model.parameters()), list(twin.parameters()))
    assert model[5].weight.grad is None and not model[5].weight.requires_grad


@pytest.mark.filterwarnings("ignore:The model.s hidden units")
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_language_model_is_scored_and_trained_under_the_same_dropout(checkpointed):
    model, batch = gpt2()
    gate, twin = Gate(model, any_basis(model), next_token, "transformer.h.1", keep=0.5), copy.deepcopy(model)
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.manual_seed(1)
    kept = gate.backward(singles(batch))
    torch.manual_seed(1)
    losses = torch.cat([next_token(twin, example) for example in singles(batch)])[list(kept.index)]
    late_block = list(twin.transformer.h[1].parameters())
    gradients = (torch.autograd.grad(loss, late_block, retain_graph=True) for loss in losses)
    np.testing.assert_allclose(kept.grad_norm, [nn.utils.get_total_norm(each) for each in gradients])
    losses.mean().backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    assert model.training


def test_the_gate_goes_forward_once_and_all_the_way_back_only_for_those_it_keeps(model):
    gate, batch = Gate(model, any_basis(model, "feature", rank=1), classify, "5"), singles(examples(100))
    first, middle, last = 2 * 6 * 8, 2 * 8 * 8, 2 * 8 * 4  # each layer's product
    scoring = last + 2 * (8 * 4 + 8 * 4 + 4)  # the last layer's gradient; along the mean's direction, v and u
    backward = first + 2 * middle + 2 * last  # the inputs need no gradient
    assert count_flops(lambda: gate.backward(batch)) == 100 * (first + middle + last + scoring) + 60 * backward


def test_the_gate_names_what_is_wrong(model):
    gate = Gate(model, any_basis(model), classify, "5")
    for wrong in [], [examples()]:
        with pytest.raises(InputError, match="one example each"):
            gate.backward(wrong)
    with pytest.raises(InputError, match="no gradient"), torch.no_grad():
        gate.backward(singles(examples()))
    for layers in "9", "!*":
        with pytest.raises(InputError, match="`layers`"):
            Gate(model, any_basis(model), classify, layers)


def test_the_error_at_the_logits_is_the_prediction_less_the_label(model):
    inputs, labels = examples()
    found = features(model, "5", (inputs, labels), classify)
    assert model.training and all(p.grad is None for p in model.parameters())
    logits = model.eval()(inputs).detach()
    error = logits.softmax(1) - nn.functional.one_hot(labels, 4)
    length = error.norm(dim=1, keepdim=True)
    np.testing.assert_allclose(found, torch.cat([logits, error / length, length.log()], 1))
    model[1] = nn.ReLU(inplace=True)
    np.testing.assert_allclose(features(model, "0", (inputs, labels), classify)[:, :8], model[0](inputs).detach())


def test_a_language_models_features_are_means_over_its_tokens():
    model, batch = gpt2()
    found = features(model, "transformer.h.0", batch, next_token)
    output = model.eval()(**batch, output_hidden_states=True)
    loss = nn.functional.cross_entropy(output.logits[:, :-1].mT, batch["input_ids"][:, 1:], reduction="sum")
    [error] = torch.autograd.grad(loss, output.hidden_states[1])
    np.testing.assert_allclose(found[:, :8], output.hidden_states[1].mean(1).detach(), atol=1e-7)
    np.testing.assert_allclose(found[:, 8:16] * np.exp(found[:, 16:]), error.mean(1), atol=1e-7)


def test_a_proxy_is_scored_in_the_span_of_its_own_sources(model):
    sources, batch, factors, mean = relatives(model), examples(), {}, {}
    for name, weight in model.named_parameters():
        stack = torch.stack([source[name] for source in sources])
        factors[name], mean[name] = (torch.linalg.svd((stack - weight).flatten(1)).Vh[:2].detach(),), stack.mean(0)
    expected = by_loop(model, Basis("model", factors, mean), singles(batch), classify)
    assert_exact(score_by_proxy(model, sources, [batch], classify, rank=2, origin=model), expected, 1e-7)


def test_transfer_pairs_a_sample_by_its_index():
    proxy = pd.DataFrame({"share": [5, 1, 4, 2, 3], "loss": range(5), "text": "a"})
    target = pd.DataFrame({"share": [30, 50, 10], "loss": [0, 2, 1], "text": "a"}, index=[4, 0, 1])
    assert transfer(proxy, target).to_numpy() == pytest.approx(np.array([[1, 1], [-1, 0]]))
    with pytest.raises(InputError, match="lacks"):
        transfer(target, proxy)


@pytest.mark.parametrize("error", [False, True])
def test_the_amortised_scorer_is_the_best_kernel_ridge_fit_to_the_exact_ranks(model, error):
    basis, labelled, fresh = any_basis(model), examples(16), examples()
    amortised = Amortised(model, basis, classify, "4", error=error)
    amortised.refresh(iter([labelled]))
    ranks = stats.rankdata(by_loop(model, basis, singles(labelled), classify)[:, 0]) / 16
    seen, new = (features(model, "4", batch, classify, error) for batch in (labelled, fresh))
    seen, new = ((each - seen.mean(0)) / seen.std(0) for each in (seen, new))

    def predicted(alpha, known, values, at):
        """The last unknown is the intercept, which is not penalised."""
        ones = np.ones((len(known), 1))
        system = np.block([[rbf_kernel(known) + alpha * np.eye(len(known)), ones], [ones.T, 0]])
        *weights, intercept = np.linalg.solve(system, [*values, 0])
        return rbf_kernel(at, known) @ weights + intercept

    def held_out_error(alpha):
        guesses = (predicted(alpha, np.delete(seen, i, 0), np.delete(ranks, i), seen)[i] for i in range(16))
        return np.square(list(guesses) - ranks).sum()

    best = min(np.logspace(-3, 5, 9), key=held_out_error)
    np.testing.assert_allclose(amortised.scores(fresh).loss, predicted(best, seen, ranks, new), atol=1e-6)


@pytest.mark.parametrize(
    "schedule, expected",
    [({}, [[50, 100, 150, 200, 250], [300, 350, 400, 450, 500]]), ({"fraction": 0.01}, [[125, 250], [375, 500]])],
)
def test_it_is_refreshed_on_time_with_its_share_of_the_batches(model, monkeypatch, schedule, expected):
    amortised, refreshes, batch = Amortised(model, any_basis(model), classify, "0", **schedule), [], torch.zeros(1)
    monkeypatch.setattr(amortised, "refresh", lambda batches: refreshes.append([int(each) for each in batches]))
    for step in range(1, 700):
        amortised.step(batch.fill_(step))  # a loader may reuse its buffer
    assert refreshes == expected


def test_the_amortised_scorer_stops_early_and_names_what_is_wrong(model):
    basis, batch = any_basis(model), examples()
    assert count_flops(lambda: features(model, "0", batch, classify, error=False)) == 2 * 10 * 6 * 8
    model[0].unused = nn.Tanh()
    mistakes = {
        "Unknown layer": lambda: Amortised(model, basis, classify, "9").refresh([batch]),
        "never calls": lambda: Amortised(model, basis, classify, "0.unused").refresh([batch]),
        "two or more": lambda: Amortised(model, basis, classify, "0").refresh([]),
        "Call `refresh`": lambda: Amortised(model, basis, classify, "0").scores(batch),
        "from one batch": lambda: Amortised(model, basis, classify, "0", every=10),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(InputError, match=message):
            mistake()


def restricted_copy(model, basis, centre):
    twin = copy.deepcopy(model).eval()
    for name, inside in basis.project({name: twin.get_parameter(name) - centre[name] for name in basis.names}).items():
        twin.get_parameter(name).data = centre[name] + inside
    return twin


@pytest.mark.parametrize("kind, with_origin", list(product(["model", "feature"], [False, True])))
def test_the_gap_is_that_of_a_restricted_copy_and_may_be_negative(model, kind, with_origin):
    start, *sources = relatives(model)
    origin, batches, before = start if with_origin else None, [examples(), examples(20)], copy.deepcopy(model)
    basis = fit_basis(sources, 2, kind, origin)
    gaps = entropy_gap(model, basis, iter(batches), classify, origin)
    twins = before.eval(), restricted_copy(model, basis, origin or basis.mean)
    full, restricted = (torch.cat([classify(twin, b) for b in batches]).detach() / math.log(2) for twin in twins)
    np.testing.assert_allclose(gaps, torch.stack([full, restricted, restricted - full], 1), atol=1e-12)
    assert gaps.delta_h.min() < 0 < gaps.delta_h.max()
    assert model.training and all(map(torch.equal, model.parameters(), before.parameters()))


def test_an_adapted_model_with_tied_weights_has_the_gap_of_its_merged_self():
    model, batch = gpt2()
    basis = any_basis(model)
    lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    adapted = peft.get_peft_model(model, lora)
    found = entropy_gap(adapted, basis, [batch], next_token).restricted * math.log(2)
    expected = next_token(restricted_copy(adapted.merge_and_unload(), basis, basis.mean), batch)
    np.testing.assert_allclose(found, expected.detach(), 1e-7)


def test_autocast_does_not_keep_the_full_weights(model):
    basis, (inputs, labels) = any_basis(model.float()), examples()
    exact = entropy_gap(model, basis, [(inputs.float(), labels)], classify).delta_h
    with torch.autocast("cpu", torch.bfloat16):
        rough = entropy_gap(model, basis, [(inputs.float(), labels)], classify).delta_h
    assert (rough - exact).abs().max() < 0.2 * exact.abs().max()


def test_sdef_refuses_a_model_in_the_subspace_and_survives_an_error(model):
    sources, batch, before = relatives(model, 3), examples(), copy.deepcopy(model)
    with pytest.raises(InputError, match="not a source"):
        entropy_gap(model, fit_basis([model, *sources], 3), [batch], classify)
    with pytest.raises(InputError, match="not a source"):
        entropy_gap(model, fit_basis(sources, 2, origin=model), [batch], classify, origin=model)
    with pytest.raises(InputError, match="The origin lacks"):
        entropy_gap(model, fit_basis(sources, 2), [batch], classify, origin=model[:1])
    losses = iter([torch.zeros(10), torch.tensor(0.0)])
    with pytest.raises(InputError, match="one loss per example"):
        entropy_gap(model, fit_basis(sources, 2), [batch], lambda *_: next(losses))
    assert all(map(torch.equal, model.parameters(), before.parameters()))


def test_the_typology_names_the_nine_cells():
    gaps = pd.DataFrame(product([0.1, 1, 9], [0.5, 2, math.nan]), columns=["full", "restricted"])
    assert list(typology(gaps)) == ["core", "novel", "niche", *["novel"] * 5, "noise"]
