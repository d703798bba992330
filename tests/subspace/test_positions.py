"""A score reaches `select` with the position of its own example, or not at all."""

import pandas as pd
import pytest
import torch
from score_oracle import any_basis, classify
from torch import nn
from torch.utils import data
from tqdm import tqdm

from uws_crop.lab.errors import InputError
from uws_crop.subspace import score, select
from uws_crop.subspace.positions import by_position
from uws_crop.subspace.proposals.proxy import transfer
from uws_crop.subspace.proposals.sdef import entropy_gap

torch.manual_seed(0)
MODEL, DATA = nn.Linear(5, 3), data.TensorDataset(torch.randn(12, 5), torch.randint(3, (12,)))
BASIS = any_basis(MODEL)


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(DATA)


def scored(loader):
    return score(MODEL, BASIS, loader, classify)


OUT_OF_ORDER = {
    "shuffled": lambda: data.DataLoader(DATA, 4, shuffle=True),
    "behind a bar": lambda: tqdm(data.DataLoader(DATA, 4, shuffle=True), disable=True),
    "weighted": lambda: data.DataLoader(DATA, 4, sampler=data.WeightedRandomSampler([1] * 12, 12)),
    "one shard": lambda: data.DataLoader(DATA, 4, sampler=data.DistributedSampler(DATA, 2, 0, shuffle=False)),
    "bucketed": lambda: data.DataLoader(DATA, batch_sampler=[[0, 1, 3], [2]]),
    "used once": lambda: data.DataLoader(DATA, 4, sampler=iter(range(12))),
    "first come": lambda: data.DataLoader(DATA, 4, num_workers=2, in_order=False),
    "interleaved": lambda: data.DataLoader(Stream(), 4, num_workers=2),
}
IN_ORDER = {
    "sampler": lambda: data.DataLoader(DATA, 4, sampler=range(12)),
    "uneven": lambda: data.DataLoader(DATA, batch_sampler=[[0, 1], list(range(2, 12))]),
    "whole batches": lambda: data.DataLoader(DATA, None, sampler=data.BatchSampler(range(12), 5, False)),
    "stream": lambda: data.DataLoader(Stream(), 4),
}


@pytest.mark.parametrize("scorer", [score, entropy_gap])
@pytest.mark.parametrize("loader", OUT_OF_ORDER.values(), ids=OUT_OF_ORDER)
def test_a_loader_out_of_order_is_refused(loader, scorer):
    with pytest.raises(InputError, match="shuffle=False"):
        scorer(MODEL, BASIS, loader(), classify)


@pytest.mark.parametrize("loader", IN_ORDER.values(), ids=IN_ORDER)
def test_a_loader_in_order_gives_every_row(loader):
    assert list(scored(loader()).loss) == pytest.approx(classify(MODEL, DATA.tensors).tolist(), rel=1e-5)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda table: table.sort_values("share").reset_index(drop=True),
        lambda table: table.sort_values("share", ignore_index=True),
        lambda table: table.drop(3).reset_index(),
        lambda table: table[["share"]][1:].reset_index(drop=True),
        lambda table: pd.concat([table, table]),
    ],
)
def test_a_table_that_has_lost_its_positions_is_refused(spoil):
    table = scored([DATA[:]])
    with pytest.raises(InputError, match="ignore_index"):
        select(spoil(table), "share")
    with pytest.raises(InputError, match="ignore_index"):
        transfer(table, spoil(table))


def test_a_table_that_keeps_its_positions_selects_the_same_examples(tmp_path):
    table = scored([DATA[:]])
    best = table.agreement.idxmax()
    table.to_parquet(tmp_path / "scores.parquet", index=False)
    for same in (
        table.sort_values("share"),
        table[table.agreement > table.agreement.median()],
        table[: best + 1],
        table.reset_index(drop=True),
        pd.read_parquet(tmp_path / "scores.parquet"),
        pd.concat([scored([DATA[:6]]), scored([DATA[6:]])], ignore_index=True),
    ):
        assert select(same, keep=0.01) == [best]


def test_groups_beside_a_reordered_table_must_be_its_column():
    table, labels = scored([DATA[:]]), DATA.tensors[1]
    with pytest.raises(InputError, match="as a column"):
        select(table.sort_values("share"), keep=0.6, groups=labels)
    reordered = table.assign(y=labels.numpy()).sort_values("share")
    assert list(select(reordered, keep=0.6, groups="y")) == list(select(table, keep=0.6, groups=labels))


def test_joining_chunks_keeps_the_mark_of_a_misleading_score():
    chunks = [pd.DataFrame({"loss": [value], "agreement": [value]}) for value in (1.0, 2.0)]
    for chunk in chunks:
        chunk.attrs["misleading"] = {"agreement": "It misleads."}
    with pytest.raises(InputError, match="misleads"):
        select(pd.concat([by_position(chunk, "loss") for chunk in chunks], ignore_index=True))
