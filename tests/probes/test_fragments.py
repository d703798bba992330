import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from uws_crop.lab.errors import InputError
from uws_crop.probes.fragments import fragment_lean, span_margin
from uws_crop.tape import Tape


def causal(ids):
    return ids.double().cumsum(1).sin()[None]


def make_tape(spans, evidence):
    start, length = np.array(sorted([(0, 30), (1, 30), *spans])).T
    where = np.stack([length // 4, length // 3], 1) if evidence else None
    return Tape(np.arange(100) * 7 % 11, start, length, np.arange(len(start)) % 2, where)


def best(cosines):
    return [max(cosines)]


def looped(tape, own, window, part, pool=list):
    cosines = []
    for span in np.flatnonzero((tape.label == 0) == own):
        start, length = tape.start[span], tape.length[span]
        after = 1 if tape.evidence is None or tape.evidence[span, 1] == length - 1 else tape.evidence[span, 1] + 1
        firsts = {"opening": [0], "fragment": range(after, length), "middle": range(1, length - window + 1)}
        for first in firsts[part]:
            cosines += pool(np.sin(tape.tokens[start + first : start + length][:window].cumsum()))
    return np.mean(cosines)


spans = st.lists(st.tuples(st.integers(2, 60), st.integers(1, 40)), max_size=8)


@given(spans, st.booleans(), st.integers(1, 15), st.sampled_from(["opening", "fragment", "middle"]))
def test_against_a_loop_over_every_view(spans, evidence, window, part):
    tape = make_tape(spans, evidence)
    assert fragment_lean(causal, tape, 0, window) == pytest.approx(looped(tape, False, window, "fragment"))
    margin = looped(tape, True, window, part, best) - looped(tape, False, window, part, best)
    assert span_margin(causal, tape, 0, window, part) == pytest.approx(margin)


def test_a_sample_does_not_fall_in_step_with_spans_of_one_length():
    tape = Tape(np.tile(np.arange(5), 4000), np.arange(4000) * 5, np.full(4000, 5), np.arange(4000) % 2)
    exact = fragment_lean(causal, tape, 0, 8, count=10**6)
    assert fragment_lean(causal, tape, 0, 8, count=2000) == pytest.approx(exact, abs=0.02)


@pytest.mark.parametrize(
    ("label", "part", "cause"), [("0", "opening", "No span has"), (0, "middle", "no middle view"), (0, "end", "part")]
)
def test_what_cannot_be_measured_is_refused(label, part, cause):
    with pytest.raises(InputError, match=cause):
        span_margin(causal, make_tape([], False), label, 64, part)
