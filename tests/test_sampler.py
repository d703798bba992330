import math
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from uws_crop.anchor import anchor_loss, make_pools
from uws_crop.lab.errors import InputError
from uws_crop.policies import POLICIES, pull_kept, weigh
from uws_crop.sampler import cut, pack_whole, sample, visit_patterns
from uws_crop.tape import Tape

spans = st.lists(st.tuples(st.integers(0, 59), st.integers(1, 40)), max_size=12).map(sorted)


def make_tape(spans):
    start, length = np.array(spans, int).reshape(-1, 2).T
    return Tape(np.arange(100), start, length, np.arange(len(start)), np.stack([length // 3, length // 2], 1))


@given(spans, st.integers(1, 30), st.integers(0, 99), st.sampled_from(["random", "whole"]))
def test_visits_against_a_scan_of_every_token(spans, window, seed, packing):
    batch = sample(make_tape(spans), 8, window, np.random.default_rng(seed), padded_share=0.5, packing=packing)
    expected = []
    for row, (tokens, real) in enumerate(zip(batch.inputs, batch.real, strict=True)):
        for label, (start, length) in enumerate(spans):
            if seen := [token - start for token in tokens[real] if start <= token < start + length]:
                expected.append((row, label, seen[0], seen[-1], length, start - tokens[real][0] + real.argmax()))
    v = batch.visits
    assert list(zip(v.row, v.label, v.first, v.last, v.length, v.origin, strict=True)) == expected
    both = batch.real & batch.scored
    assert np.array_equal(batch.targets[both], batch.inputs[both] + 1)


@given(spans, st.integers(1, 30))
def test_whole_packing_against_a_search_of_every_cut(spans, window):
    kept = [(start, length if length <= window else math.ceil(window / 2)) for start, length in spans]
    inside = {at for start, length in kept for at in range(start + 1, start + length)}
    free = [at for at in range(101) if at not in inside]
    free += [at for a, b in pairwise(free) if b - a > window for at in range(a, b)]  # runs that cannot fit
    edges = [0]
    while edges[-1] < 100:
        edges.append(max(at for at in free if at <= edges[-1] + window))
    begin, end = pack_whole(make_tape(spans), window)
    assert (begin.tolist(), end.tolist()) == (edges[:-1], edges[1:])


@given(st.lists(st.integers(1, 20), min_size=1, max_size=5), st.integers(1, 12))
def test_whole_packing_lets_opening_pull_every_span(lengths, window):
    tape = make_tape(list(zip(np.cumsum(lengths) - lengths, lengths, strict=True)))
    begin, end = pack_whole(tape, window)
    visits = cut(tape, begin, np.zeros_like(begin), window, stop=end - begin).visits
    assert visits.label[weigh("opening", visits).weight > 0].tolist() == list(range(len(lengths)))


@given(st.integers(1, 60), st.integers(1, 25))
def test_the_long_span_policies_against_their_definitions(length, window):
    view, _ = visit_patterns(length, window)
    for first, visible, whole, enough, opening in zip(
        view.first, view.visible, *(weigh(name, view).weight for name in ("whole", "enough", "opening")), strict=True
    ):
        if 2 * length <= window:
            assert enough == opening == whole
        else:
            assert (enough, opening) == (2 * visible >= window, 2 * visible >= window and first == 0)


def test_padding_is_a_mask_and_token_zero_is_real():
    batch = cut(make_tape([(0, 9)]), np.array([0, 0]), np.array([0, 2]), window=4, fill=7)
    assert batch.inputs.tolist() == [[0, 1, 2, 3], [7, 7, 2, 3]]
    assert batch.real.tolist() == [[True] * 4, [False, False, True, True]]
    assert batch.scored.tolist() == [[True] * 4, [False, True, True, True]]


def test_padding_lengths():
    padding = (~sample(make_tape([]), 20_000, 64, np.random.default_rng(0)).real).sum(1)
    assert set(padding) == set(range(21)) and (padding > 0).mean() == pytest.approx(0.1, abs=0.01)


@given(st.integers(1, 25), st.integers(1, 20))
def test_exact_shares_against_every_offset_and_padding(length, window):
    counts, most = Counter(), window // 3 - 1
    for padding in range(max(most, 0) + 1):
        for offset in range(-window, length):
            if seen := [at for at in range(offset + padding, offset + window) if 0 <= at < length]:
                counts[seen[0], seen[-1]] += 0.1 / most if padding else 0.9
    view, share = visit_patterns(length, window)
    measured = dict(zip(zip(view.first, view.last, strict=True), share, strict=True))
    assert measured == pytest.approx({pattern: count / counts.total() for pattern, count in counts.items()})


@pytest.mark.parametrize(
    ("window", "kept"),
    [(64, [1, 0.85283, 0.91170, 0.92642, 0.92642, 0.14717]), (32, [1, 0.72603, 0.83562, 0.86301, 0.86301, 0.27397])],
)
def test_pull_kept(window, kept):
    names = ["all", "whole", "half", "scaled", "knowable", "cut-only"]
    assert [pull_kept(name, window) for name in names] == pytest.approx(kept, abs=1e-5)


@pytest.mark.parametrize(
    "policy", [lambda view: view.visible, lambda view: 1.0, lambda view: view.first * np.nan, "hole", "no:such"]
)
def test_a_bad_policy_is_refused(policy):
    with pytest.raises(InputError, match=r"policy|Cannot load"):
        weigh(policy, visit_patterns(6, 64)[0])


def test_knowable_needs_evidence():
    with pytest.raises(InputError, match="where the evidence is"):
        pull_kept("knowable", evidence=None)


@pytest.mark.parametrize(
    ("spans", "fault"), [([(90, 20)], "runs off"), ([(5, 2), (3, 2)], "sort them"), ([(1, 0)], "is empty")]
)
def test_a_bad_tape_is_refused(spans, fault):
    with pytest.raises(InputError, match=fault):
        make_tape(spans)


@given(spans, st.integers(2, 30), st.sampled_from(list(POLICIES)))
def test_the_anchor_on_spans_of_any_length_and_in_micro_batches(spans, window, policy):
    visits = sample(make_tape(spans), 6, window, np.random.default_rng(0), padded_share=0.5).visits
    cosines = torch.rand(3, 6, window, generator=torch.Generator().manual_seed(0), dtype=torch.float64) * 2 - 1
    expected = 0
    for i, weight in enumerate(weigh(policy, visits).weight):
        first = max(visits.first[i], visits.evidence[i, 0]) if policy in ("knowable", "grounded") else visits.first[i]
        if weight:
            pooled = cosines[:, visits.row[i], visits.origin[i] + first : visits.origin[i] + visits.last[i] + 1]
            expected += weight * -0.1 * ((pooled - 1) / 0.1).exp().mean(1).log().mean().item() / len(visits)
    assert anchor_loss(cosines, make_pools(visits, policy)).item() == pytest.approx(expected)
    halves = (make_pools(visits[chosen], policy, len(visits)) for chosen in (visits.row < 2, visits.row >= 2))
    assert sum(anchor_loss(cosines, pools).item() for pools in halves) == pytest.approx(expected)


early = st.tuples(st.integers(1, 12), st.integers(-20, 11), st.integers(0, 15)).map(
    lambda drawn: (drawn[0], min(drawn[1], drawn[0] - 1), min(drawn[1] + drawn[2], drawn[0] - 1))
)  # a span's length, and the first and last position of evidence that may come before it


@given(early, st.integers(1, 25))
def test_evidence_before_its_span_against_every_offset_and_padding(shape, window):
    length, opens, closes = shape
    tape = Tape(np.arange(100), np.array([50]), np.array([length]), np.array([0]), np.array([[opens, closes]]))
    evidence, most = set(range(50 + opens, 51 + closes)), window // 3 - 1
    pulls, counts = Counter(), Counter()
    for padding in range(max(most, 0) + 1):
        batch = cut(tape, offset := np.arange(20, 70), np.full_like(offset, padding), window)
        shown, chance = [set(row[padding:]) for row in batch.inputs[batch.visits.row]], 0.1 / most if padding else 0.9
        expected = {
            "grounded": [evidence <= each for each in shown],
            "knowable": [bool(evidence & each) for each in shown],
        }
        for policy, weights in expected.items():
            assert weigh(policy, batch.visits).weight.tolist() == weights
            pulls[policy] += chance * sum(weights)
        for pattern in zip(batch.visits.first, batch.visits.last, batch.visits.lead, strict=True):
            counts[pattern] += chance
    view, share = visit_patterns(length, window, (opens, closes))
    measured = dict(zip(zip(view.first, view.last, view.lead, strict=True), share, strict=True))
    assert measured == pytest.approx({pattern: count / counts.total() for pattern, count in counts.items()})
    for policy, pull in pulls.items():
        assert pull_kept(policy, window, length, (opens, closes)) == pytest.approx(pull / counts.total())


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6)), min_size=1, max_size=8), st.integers(12, 30))
def test_whole_packing_keeps_each_question_with_its_answer(sizes, window):
    asked, length = np.array(sizes).T
    start = np.cumsum(asked + length) - length
    tape = Tape(np.arange(100), start, length, np.arange(len(start)), np.stack([-asked, 0 * asked - 1], 1))
    begin, end = pack_whole(tape, window)
    visits = cut(tape, begin, np.zeros_like(begin), window, stop=end - begin).visits
    assert weigh("grounded", visits).weight.tolist() == [1] * len(sizes)


def test_grounded_is_whole_where_no_evidence_is_given():
    view, _ = visit_patterns(9, 16)
    assert np.array_equal(weigh("grounded", view), weigh("whole", view))


@pytest.mark.parametrize(("evidence", "fault"), [((-6, -1), "before the tape"), ((0, 3), "after"), ((-1, -2), "ends")])
def test_impossible_evidence_is_refused(evidence, fault):
    with pytest.raises(InputError, match=fault):
        Tape(np.arange(20), np.array([5]), np.array([3]), np.array([0]), np.array([evidence]))


def test_a_long_window_costs_no_more_than_its_patterns():
    assert pull_kept("whole", 2**20, 2**18, padded_share=0) == pytest.approx((3 * 2**18 + 1) / (5 * 2**18 - 1))
    assert len(visit_patterns(2**15, 2**17)[1]) == 2**16 - 1
    with pytest.raises(InputError, match="GB of memory"):
        visit_patterns(10**8, 10**6)
