import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from uws_crop.anchoring import Span, weigh_spans
from uws_crop.lab.errors import InputError


@st.composite
def batches(draw):
    time, spans, mask = draw(st.integers(1, 8)), [], []
    for _ in range(draw(st.integers(1, 3))):
        begin, end = sorted(draw(st.integers(0, time)) for _ in range(2))
        mask.append([begin <= column < end for column in range(time)])
        spans.append([])
        for _ in range(draw(st.integers(0, 4))):
            start, length = draw(st.integers(-6, time + 1)), draw(st.integers(1, 12))
            first, last = sorted(draw(st.integers(0, length - 1)) for _ in range(2))
            spans[-1].append(Span(start, start + length, "a", (start + first, start + last + 1)))
    return spans, mask


def by_hand(span, seen, policy, window):
    """A visit's weight, and the columns that share it, from sets of columns."""
    length = span.end - span.start
    enough = len(seen) == length or len(seen) >= window / 2
    weight = {
        "all": 1,
        "whole": len(seen) == length,
        "scaled": len(seen) / length,
        "opening": enough and span.start in seen,
        "knowable": bool(set(seen) & set(range(*span.evidence))),
    }[policy]
    return float(weight), [column for column in seen if policy != "knowable" or column >= span.evidence[0]]


@pytest.mark.parametrize("policy", ["all", "whole", "scaled", "opening", "knowable"])
@given(batches(), st.integers(0, 5))
def test_weights_agree_with_a_loop_over_columns(policy, batch, spare):
    spans, mask = batch
    window, expected, kept = len(mask[0]) + spare, np.zeros(np.shape(mask)), {}
    for index, (row, span) in enumerate((row, span) for row, each in enumerate(spans) for span in each):
        if seen := [column for column, real in enumerate(mask[row]) if real and span.start <= column < span.end]:
            kept[index], columns = by_hand(span, seen, policy, window)
            expected[row, columns] += kept[index] / max(len(columns), 1)

    weighed = weigh_spans(spans, torch.tensor(mask), policy, window=window)
    assert weighed.span.tolist() == list(kept)
    np.testing.assert_allclose(weighed.kept, list(kept.values()))
    np.testing.assert_allclose(weighed.weights, expected / max(len(kept), 1), atol=1e-6)


@given(batches())
def test_micro_batches_get_the_weights_of_the_whole_step(batch):
    spans, mask = batch
    whole = weigh_spans(spans, mask, "scaled")
    parts = [weigh_spans([s], [m], "scaled", count=len(whole.visits)) for s, m in zip(spans, mask, strict=True)]
    torch.testing.assert_close(torch.cat([part.weights for part in parts]), whole.weights)


@pytest.mark.parametrize(
    "spans",
    [
        [[{"start": -1, "end": 2, "label": 1}, {"start": 2, "end": 4, "label": 2}]],
        [zip(torch.tensor([-1, 2]), torch.tensor([2, 4]), torch.tensor([1, 2]), strict=True)],
        np.array([[[-1, 2, 1], [2, 4, 2]]]),
        torch.tensor([[[-1, 2, 1], [2, 4, 2], [-100, -100, -100]]]),  # as a collator pads them
    ],
)
def test_spans_may_come_in_any_usual_container(spans):
    weighed = weigh_spans(spans, torch.ones(1, 4))
    assert weighed.visits.label.tolist() == [1, 2]
    assert weighed.weights.tolist() == [[0, 0, 0.25, 0.25]]


@pytest.mark.parametrize(
    ("spans", "mask", "options", "message"),
    [
        ([(0, 2)], [[1, 1]], {}, "Row 0 has 0 where a span should be"),
        ([[(0.5, 2)]], [[1, 1]], {}, "whole-number"),
        ([[], [(3, 2)]], [[1, 1]] * 2, {}, "Row 1 .* ends before it starts"),
        ([[(0, 2, "a", (1, 3))]], [[1, 1]], {}, "evidence is empty or ends after it"),
        ([[(0, 2)]], [[1, 1]] * 2, {}, "1 rows and `mask` has 2"),
        ([[(0, 2)]], [[1, 0, 1]], {}, "padding between"),
        ([[(0, 2)]], [[464, 3290]], {}, "like an attention mask"),
        ([[(0, 2)]], [1, 1], {}, "like an attention mask"),
        ([[(0, 2)]], [[1, 1]], {"window": 1}, "`window` cannot be 1"),
        ([[(0, 1), (1, 2)]], [[1, 1]], {"count": 1}, "alone has 2 visits"),
        ([[(0, 2)]], [[1, 1]], {"policy": "knowable"}, "where the evidence is"),
    ],
)
def test_bad_input_is_named(spans, mask, options, message):
    with pytest.raises(InputError, match=message):
        weigh_spans(spans, mask, **options)


@pytest.mark.parametrize("padding", range(6))
def test_evidence_may_come_before_its_span(padding):
    mask, answer = (torch.arange(8) >= padding)[None], [[(4, 7, "answer", (1, 3))]]
    assert weigh_spans(answer, mask, "grounded").kept.tolist() == [padding <= 1]
    assert weigh_spans(answer, mask, "knowable").kept.tolist() == [padding <= 2]
