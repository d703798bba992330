import colorsys
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from uws_crop.testbed.grammars import colours

CEILINGS = [0.422, 0.556, 0.556, 1, 1, 1, 0.556, 0.394, 0.831, 0.704, 0.705]


def test_best_possible_exact_match_is_the_published_one():
    op, a, b = np.indices((11, 216, 216))
    assert (colours.answer_chances(op, a, b) ** 2).sum(-1).prod(-1).mean((1, 2)) == pytest.approx(CEILINGS, abs=6e-4)


@given(st.integers(0, 215), st.integers(0, 215))
def test_ops_against_their_rules(a, b):
    x, y = ([colour // 36 / 5, colour // 6 % 6 / 5, colour % 6 / 5] for colour in (a, b))
    (h, s, v), (h2, s2, v2) = colorsys.rgb_to_hsv(*x), colorsys.rgb_to_hsv(*y)
    east, north = (s * v * f(math.tau * h) + s2 * v2 * f(math.tau * h2) for f in (math.cos, math.sin))
    hue = math.atan2(north, east) / math.tau % 1 if math.hypot(east, north) > 1e-9 else h
    by_channel = [
        [(p + q) / 2, 1 - (1 - p) * (1 - q), p * q, max(p, q), min(p, q), abs(p - q), p + q - 2 * p * q]
        for p, q in zip(x, y, strict=True)
    ]
    in_hsv = [(hue, (s + s2) / 2, (v + v2) / 2), (h2, s, v), (h, s2, v), (h, s, v2)]
    expected = [*zip(*by_channel, strict=True), *(colorsys.hsv_to_rgb(*hsv) for hsv in in_hsv)]
    assert np.allclose(colours.exact_answers()[:, a, b] / 5, expected)


def test_a_fifth_of_the_unordered_pairs_are_held_out_of_both_tapes():
    held = colours.held_out()
    assert np.array_equal(held, held.swapaxes(1, 2)) and (np.triu(held).sum((1, 2)) == 4687).all()
    training, validation = colours.corpus()
    assert (len(training.start), len(validation.start)) == (270_000, 30_000)
    for tape in (training, validation):
        a, op, b, equals, _, newline = tape.tokens.reshape(-1, 6).T
        assert not held[op - 217, a - 1, b - 1].any()
        assert (equals == 228).all() and (newline == 229).all() and np.array_equal(tape.label, op - 217)
    assert np.bincount(training.label) / 270_000 == pytest.approx(1 / 11, abs=0.003)


def test_rounding_is_unbiased_and_goes_to_a_neighbouring_level():
    a, op, b, _, answer, _ = colours.corpus()[0].tokens.reshape(-1, 6).T
    exact = colours.exact_answers()[op - 217, a - 1, b - 1]
    error = colours.RGB[answer - 1] * 5 - exact
    assert abs(error).max() < 1
    for fraction in (0.2, 0.5, 0.8):
        assert abs(error[np.isclose(exact % 1, fraction)].mean()) < 0.01
