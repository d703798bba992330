import copy
import pickle
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from uws_crop.anchoring import Windows, collate, weigh_spans
from uws_crop.lab.errors import InputError
from uws_crop.tape import Tape

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
START = np.arange(0, 10**6, 10)
TAPE = Tape(
    np.arange(10**6), START, 3 + START % 7, START % 3, np.tile([1, 2], (len(START), 1))
)  # a token is its offset


def offsets(windows, epochs=3, **options):
    loader, drawn = DataLoader(windows, 2, collate_fn=collate, **options), []
    for _ in range(epochs):
        torch.manual_seed(0)  # which gives each epoch's workers the same seeds
        drawn.append([offset for batch in loader for offset in batch["input_ids"][:, 0].tolist()])
    return drawn


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"},
    ],
    ids=["workers", "persistent", "spawned"],
)
def test_no_draw_repeats_and_workers_change_nothing(options):
    windows = copy.deepcopy(Windows(TAPE, 16, 8))
    drawn = offsets(windows, **options) + offsets(windows, 1)
    assert len(np.unique(drawn)) == 32
    assert drawn == offsets(Windows(TAPE, 16, 8), 4)


def test_ranks_and_seeds_have_their_own_draws_and_a_worker_keeps_its_rank():
    with patch.multiple("torch.distributed", is_initialized=lambda: True, get_rank=lambda: 1, get_world_size=lambda: 2):
        sent_to_a_worker = pickle.dumps(Windows(TAPE, 16, 8))
        second, pinned = offsets(Windows(TAPE, 16, 8)), offsets(Windows(TAPE, 16, 8, rank=0))
    assert pinned == offsets(Windows(TAPE, 16, 8))
    assert len(np.unique([pinned, second, offsets(Windows(TAPE, 16, 8, seed=1))])) == 72
    assert offsets(pickle.loads(sent_to_a_worker)) == second


def test_set_epoch_resumes_and_never_goes_back():
    expected, resumed = offsets(Windows(TAPE, 16, 8), 4), Windows(TAPE, 16, 8)
    resumed.set_epoch(2)
    assert offsets(resumed, 1) == expected[2:3]
    resumed.set_epoch(0)
    assert offsets(resumed, 1) == expected[3:]


def test_an_evaluation_set_stays_the_same():
    first, second = offsets(Windows(TAPE, 16, 8, fresh=False), 2)
    assert first == second and len(set(first)) == 8


@pytest.mark.parametrize("packing", ["random", "whole"])
def test_a_batchs_visits_are_those_of_its_tokens(packing):
    batch = collate(list(Windows(TAPE, 16, 20, packing=packing)))
    ids, mask = batch["input_ids"], batch["attention_mask"]
    spans, listed = [], []
    for offset in ids[:, 0].tolist():
        near = np.flatnonzero(abs(START - offset) < 30)
        spans.append([(s := START[i] - offset, s + TAPE.length[i], TAPE.label[i], (s + 1, s + 3)) for i in near])
        listed.extend(near)
    weighed = weigh_spans(spans, mask)
    for name, expected in (vars(weighed.visits) | {"span": np.take(listed, weighed.span)}).items():
        np.testing.assert_array_equal(getattr(batch["visits"], name), expected, err_msg=name)
    assert mask.all() == (packing == "random")
    target = (mask == 1) & (torch.arange(16) > 0)
    assert torch.equal(batch["labels"][target], ids[target]) and (batch["labels"][~target] == -100).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"window": 10**6}, "shorter"), ({"window": 0}, "above 0"), ({"window": 8, "packing": "hole"}, "Did you mean")],
)
def test_bad_settings_are_refused_at_once(options, message):
    with pytest.raises(InputError, match=message):
        Windows(TAPE, **options)
