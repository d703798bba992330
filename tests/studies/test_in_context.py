"""The oracle is what its plan says, and the records bear out the write-up."""

import numpy as np

from uws_crop.policies import weigh
from uws_crop.sampler import sample
from uws_crop.studies import in_context
from uws_crop.testbed.grammars import find_grammar
from uws_crop.testbed.grammars.contexts import posterior


def test_the_oracle_reads_only_what_the_window_shows():
    batch = sample(find_grammar("in-context").tape, rows=120, window=29, rng=np.random.default_rng(0), padded_share=0.5)
    visits = batch.visits
    weight, pool_from = weigh(in_context.oracle, visits)
    for i, (row, origin, label) in enumerate(zip(visits.row, visits.origin, visits.label, strict=True)):
        seen, expected = [], None
        for column in range(origin, origin + 18, 6):
            if column >= 0 and column + 5 <= 29 and batch.real[row, column] and expected is None:
                seen.append([*batch.inputs[row, column : column + 5], 0])
                expected = column + 4 - origin if posterior(np.array([seen]))[0, label] >= 0.5 else None
        assert (pool_from[i] if weight[i] else None) == expected
    assert 0.3 < weight.mean() < 0.7 and set(pool_from[weight > 0]) == {4, 10, 16}
