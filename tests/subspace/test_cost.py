"""The cost model, against counted operations."""

import math

import pytest
import torch

from uws_crop.lab.errors import InputError
from uws_crop.subspace.cost import break_even, count_flops, forward_flops, scale_table


def test_the_table_is_the_published_one():
    found = [float(f"{flops / 1e12:.3g}") for row in scale_table().values() for flops in row.values()]
    assert found == [0.41, 1.23, 4.1, 12.3, 28.7, 86.0]


def test_a_transformer_costs_2pt_and_its_attention():
    block = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    weights, tokens = sum(p.numel() for p in block.parameters() if p.ndim > 1), torch.randn(1, 10, 16)
    assert count_flops(lambda: block(tokens)) == forward_flops(weights, 10) + 2 * (2 * 10 * 10 * 16)


@pytest.mark.parametrize("cost", [0, 0.25, 1.25, 2.75, 3, 5])
def test_break_even_divides_saving_from_loss(cost):
    for kept in (tenths / 10 for tenths in range(11)):
        assert (cost + 3 * kept < 3) == (kept < break_even(cost))


@pytest.mark.parametrize("cost", [-1, math.nan])
def test_a_cost_must_be_a_count(cost):
    with pytest.raises(InputError, match="0 or more"):
        break_even(cost)
