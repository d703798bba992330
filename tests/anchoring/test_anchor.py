import copy
import math
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from uws_crop.anchoring import Anchor, weigh_spans
from uws_crop.lab.errors import InputError
from uws_crop.tape import Tape

LAYERS = ["embed", "mix.0", "rnn"]
MASK = torch.tensor([[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]])
SPANS = [
    [(-1, 2, "cat"), (2, 5, "dog"), (3, 9, "cat"), (0, 6, "cat")],
    [(1, 4, "dog"), (4, 6, "other")],
    [(0, 2, "cat"), (2, 6, "other")],
]
IDS, VISITS = torch.arange(1, 19).view(3, 6) * MASK, weigh_spans(SPANS, MASK).visits


class Model(nn.Module):
    """Layers of three widths: one is 0 at padding, one is overwritten in place, and one returns a tuple."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.reentrant = nn.Embedding(19, 8, padding_idx=0), reentrant
        self.mix = nn.Sequential(nn.Linear(8, 12), nn.ReLU(inplace=True), nn.Dropout(0))
        self.rnn = nn.GRU(12, 10, batch_first=True)

    def forward(self, ids):
        x = self.embed(ids)
        x = self.mix(x) if self.reentrant is None else checkpoint(self.mix, x, use_reentrant=self.reentrant)
        return self.rnn(x)[0]


def anchored(anchor, ids=IDS, visits=VISITS, mask=MASK, totals=None):
    with anchor.watch() as states:
        anchor.model(ids)
    return anchor.loss(states, visits, mask, totals)


def gradient(model, *losses):
    model.zero_grad()
    for loss in losses:
        loss.backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def by_hand(model, anchor):
    """The loss under `scaled`, with no hook, one visit at a time."""
    embedded = model.embed(IDS)
    mixed = model.mix[0](embedded)
    total = 0
    for state in (embedded, mixed, model.rnn(mixed.relu())[0]):
        for label, direction in zip(anchor.labels, anchor.directions(state.shape[-1]), strict=True):
            cosine = torch.cosine_similarity(state, direction.float(), dim=-1)
            total += anchor.anti_weight * cosine[MASK == 1].square().mean()
            own = [(row, start, end) for row in range(3) for start, end, name in SPANS[row] if name == label]
            for row, start, end in own:
                seen = [column for column in range(6) if MASK[row, column] and start <= column < end]
                pooled = -0.1 * torch.exp((cosine[row, seen] - 1) / 0.1).mean().log()
                total += anchor.weight * pooled * len(seen) / (end - start) / len(own)
    return total / 3


@pytest.mark.parametrize("reentrant", [None, False], ids=["plain", "checkpointed"])
def test_the_loss_and_its_gradient_agree_with_a_loop(reentrant):
    model = Model(reentrant)
    anchor = Anchor(model, LAYERS, ["cat", "dog"], "scaled")
    ours, expected = anchored(anchor), by_hand(model, anchor)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(gradient(model, ours), gradient(model, expected), atol=1e-7, rtol=1e-4)
    assert anchor.pull_kept() == pytest.approx({"cat": (2 / 3 + 1 / 2 + 1 + 1) / 4, "dog": (1 + 2 / 3) / 2})


def test_micro_batches_with_unequal_visits_and_lengths_add_up():
    model = Model()
    anchor = Anchor(model, LAYERS, ["cat", "dog"], "scaled")
    cuts = [(slice(0, 1), 6), (slice(1, 2), 6), (slice(2, 3), 4)]
    parts = [(IDS[r, :t], weigh_spans(SPANS[r], MASK[r, :t], window=6).visits, MASK[r, :t]) for r, t in cuts]
    parts.append((IDS[:1], weigh_spans([[]], 0 * MASK[:1]).visits, 0 * MASK[:1]))  # nothing but padding
    totals = sum(anchor.count(visits, mask) for _, visits, mask in parts)
    accumulated = gradient(model, *(anchored(anchor, *part, totals) for part in parts))
    torch.testing.assert_close(accumulated, gradient(model, anchored(anchor)), atol=1e-7, rtol=1e-4)


def test_autocast_leaves_the_anchors_own_arithmetic_in_float32():
    anchor = Anchor(Model(), LAYERS[:2], ["cat", "dog"], "scaled")
    with torch.autocast("cpu", torch.bfloat16), anchor.watch() as states:
        anchor.model(IDS)
        inside = anchor.loss(states, VISITS, MASK)
    assert inside.dtype == torch.float32 and torch.equal(inside, anchor.loss(states, VISITS, MASK))
    assert 0 < abs(inside - anchored(anchor)) < 1e-3


def test_a_compiled_model_is_watched_without_recompiling():
    model, graphs = nn.Sequential(nn.Embedding(19, 8), nn.Linear(8, 8)), []
    anchor = Anchor(model, "1", "cat")
    compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph)
    for _ in range(3):
        with anchor.watch() as states:
            compiled(IDS)
        torch.testing.assert_close(anchor.loss(states, VISITS, MASK), anchored(anchor))
    assert len(graphs) == 1


@pytest.mark.parametrize("fails", [False, True])
def test_no_hook_outlives_the_block(fails):
    model = Model()
    anchor = Anchor(model, LAYERS, "cat")
    with pytest.raises(IndexError) if fails else nullcontext(), anchor.watch():
        model(IDS + 100 * fails)
    assert not any(module._forward_hooks for module in model.modules())
    assert copy.deepcopy(model).state_dict().keys() == Model().state_dict().keys()


def test_evaluation_is_not_counted_and_probing_restores_each_modules_mode():
    model = Model()
    model.mix[2].p, anchor = 0.9, Anchor(model, LAYERS, ["cat", "dog"])
    model.embed.eval()
    probed = anchor.cosines_of("dog")(IDS)
    assert model.mix.training and not model.embed.training
    with torch.no_grad():
        expected = torch.cosine_similarity(model.eval()(IDS), anchor.directions(10)[1].float(), dim=-1)
        assert anchored(anchor) > 0
    torch.testing.assert_close(probed[-1], expected)
    assert math.isnan(anchor.pull_kept()["cat"])


def test_directions_are_orthonormal_and_stay_when_a_label_is_added():
    few, more = (Anchor(Model(), "embed", labels).directions(8) for labels in (range(2), np.arange(5)))
    torch.testing.assert_close(more @ more.T, torch.eye(5).double())
    torch.testing.assert_close(more[:2], few)
    given = Anchor(Model(), "embed", {"cat": 3 * torch.eye(8)[2]})
    torch.testing.assert_close(
        given.cosines_of("cat")(IDS[:1])[0], nn.functional.normalize(given.model.embed(IDS[:1]), dim=-1)[..., 2]
    )


@pytest.mark.parametrize(
    ("policy", "window", "evidence", "pulled"),
    [
        ("whole", 9, None, False),
        ("whole", 10, None, True),
        ("half", 5, None, False),
        ("half", 6, None, True),
        ("enough", 2, None, True),
        ("knowable", 2, np.array([[0, 0], [4, 5], [0, 0]]), True),
    ],
)
def test_a_label_that_is_never_pulled_is_refused_from_the_tape(policy, window, evidence, pulled):
    tape = Tape(np.zeros(50), np.array([0, 5, 20]), np.array([2, 10, 30]), np.array(["cat", "dog", "dog"]), evidence)
    with nullcontext() if pulled else pytest.raises(InputError, match="never pulls the label 'dog'"):
        Anchor(Model(), "embed", ["cat", "dog"], policy).check(tape, window)
    with pytest.raises(InputError, match="No span has the label 'Cat'"):
        Anchor(Model(), "embed", "Cat", policy).check(tape, window)


def test_without_a_tape_the_visits_show_it():
    visits = weigh_spans([[(0, 2, "cat"), (0, 9, "dog")] * 100] * 3, MASK).visits
    anchor = Anchor(Model(), "embed", ["cat", "dog"])
    anchored(anchor, visits=visits)
    with pytest.raises(InputError, match="none of 600 visits of the label 'dog'"):
        anchored(anchor, visits=visits)
    with pytest.warns(UserWarning, match=r"label 'Cat'. This batch has \['cat', 'dog'\]"):
        anchored(Anchor(Model(), "embed", "Cat"), visits=visits)


@pytest.mark.parametrize(("cat", "other", "landed"), [(1, 0, True), (0, 0, False), (1, 1, False)])
def test_a_loop_of_ones_own_is_told_if_the_anchor_has_not_landed(cat, other, landed, tmp_path, recwarn):
    model = nn.Sequential(nn.Embedding.from_pretrained(torch.tensor([[cat, 1.0], [other, 1.0]]), freeze=False))
    anchor, ids, mask = Anchor(model, "0", {"cat": [1, 0]}), torch.tensor([[0, 0, 1, 1]]), torch.ones(1, 4)
    visits = weigh_spans([[(0, 2, "cat")]], mask).visits
    for _ in range(299):
        anchored(anchor, ids, visits, mask)
    assert anchor.margins() == pytest.approx({"cat": (cat - other) / 2**0.5}) and not recwarn
    for _ in range(4):  # two steps of two micro-batches
        anchored(anchor, ids, visits, mask, 2 * anchor.count(visits, mask))
    assert len(recwarn) == (not landed)
    with nullcontext() if landed else pytest.warns(UserWarning, match="has not landed for 'cat'"):
        anchor.save(tmp_path)
    assert len(recwarn) == (not landed)


def twice():
    layer = nn.Linear(8, 8)
    return nn.Sequential(nn.Embedding(19, 8), layer, layer)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Anchor(Model(), "mix.O", "cat"), "Unknown layer 'mix.O'. Did you mean"),
        (lambda: Anchor(Model(), Model().rnn, "cat"), "not part of this model"),
        (lambda: Anchor(Model(), [], "cat"), "`layers` is empty"),
        (lambda: Anchor(Model(), "rnn", ["cat", "cat"]), "each only once"),
        (lambda: Anchor(Model(), "rnn", "cat", "hole"), "Did you mean 'whole'"),
        (lambda: Anchor(Model(), "rnn", "cat", tau=0), "`tau` finite and above 0"),
        (lambda: Anchor(Model(), "rnn", {"cat": torch.zeros(10)}), "direction of 'cat'"),
        (lambda: Anchor(Model(), "rnn", "cat").cosines_of("dog"), "not anchored"),
        (lambda: anchored(Anchor(Model(), "rnn", {"cat": torch.ones(8)})), "8 entries, and a layer 10"),
        (lambda: anchored(Anchor(Model(), "embed", range(9))), "no room for 9"),
        (lambda: anchored(Anchor(Model(reentrant=True), "mix.0", "cat")), "use_reentrant=False"),
        (lambda: anchored(Anchor(Model().requires_grad_(False), "rnn", "cat")), "frozen"),
        (lambda: anchored(Anchor(twice(), "1", "cat")), "ran 2 times"),
        (lambda: anchored(Anchor(nn.Sequential(nn.Flatten()), "0", "cat")), r"shape \[3, 6\]"),
        (lambda: anchored(Anchor(Model(), "rnn", "cat"), ids=IDS.T), r"Both must be \[batch, time\]"),
        (lambda: anchored(Anchor(Model(), "rnn", "cat"), ids=IDS[:1], mask=MASK[:1]), "outside this batch"),
        (lambda: anchored(Anchor(Model(), "rnn", "cat"), totals=torch.tensor([1, 14])), "Sum the `count`s"),
    ],
)
def test_what_would_go_silently_wrong_is_refused(attempt, message):
    with pytest.raises(InputError, match=message):
        attempt()
