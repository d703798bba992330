import json
from collections import Counter

import numpy as np
import pytest
import torch
from chatting import (
    as_completions,
    as_texts,
    count_trained,
    loss_options,
    make_chats,
    make_tokenizer,
    packing_options,
    said,
    sequences,
    sft_trainer,
    tiny_model,
)
from datasets import Dataset, DatasetDict
from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

from uws_crop.anchoring.chats import chat_dataset
from uws_crop.corpus import pieces
from uws_crop.corpus.pieces import CHAT_PACKINGS
from uws_crop.lab.errors import InputError

TOKENIZER = make_tokenizer()


def lessons(trainer, sound_only=False):
    """Each token that is trained on, with all that the model sees before it."""
    return [
        tuple(ids[: at + 1])
        for ids, predicted in sequences(trainer)
        for at in np.flatnonzero(predicted)
        if not sound_only or TOKENIZER.convert_tokens_to_ids("{") in ids[:at]
    ]


@pytest.mark.parametrize("form", [list, as_completions, as_texts])
@pytest.mark.parametrize("packing", CHAT_PACKINGS)
def test_sft_trainer_gets_its_own_dataset_less_the_orphans(packing, form):
    rows, window = form(make_chats(30)), 32 if form is as_texts else 64
    theirs = sft_trainer(rows, TOKENIZER, **packing_options(packing, window), **loss_options(rows, "answers"))
    ours = sft_trainer(chat_dataset(Dataset.from_list(rows), TOKENIZER, window, packing), TOKENIZER, max_length=window)
    assert lessons(ours) == lessons(theirs, sound_only=True) != []
    assert (count_trained(theirs, TOKENIZER)[1] > 0) == (packing in ("wrapped", "bfd_split"))


@pytest.mark.parametrize("packing", ["bfd_split", "wrapped"])
def test_with_a_loss_on_all_tokens_only_the_orphans_are_masked(packing):
    rows, options = make_chats(30), packing_options(packing, 64)
    answers = sft_trainer(rows, TOKENIZER, assistant_only_loss=True, **options)
    ours = sft_trainer(chat_dataset(rows, TOKENIZER, 64, packing, loss="all"), TOKENIZER, max_length=64)
    expected = Counter(lessons(sft_trainer(rows, TOKENIZER, **options)))
    assert Counter(lessons(ours)) == expected - (Counter(lessons(answers)) - Counter(lessons(answers, True)))


@pytest.mark.parametrize("packing", ["bfd_split", "wrapped"])
def test_chats_beyond_trls_first_thousand(packing, monkeypatch):
    monkeypatch.setattr(pieces, "_BLOCK", 2000)
    rows = as_texts(make_chats(2100, longest=12, exchanges=1))
    theirs = sft_trainer(rows, TOKENIZER, **packing_options(packing, 24))
    ours = sft_trainer(chat_dataset(rows, TOKENIZER, 24, packing), TOKENIZER, max_length=24)
    assert lessons(ours) == lessons(theirs, sound_only=True)


@pytest.mark.parametrize("packing", CHAT_PACKINGS)
def test_both_trainers_take_the_loss_of_each_piece_alone(packing, tmp_path):
    dataset = chat_dataset(make_chats(6, longest=10), TOKENIZER, 96, packing)
    step = {"max_steps": 1, "per_device_train_batch_size": len(dataset), "learning_rate": 0.0, "save_strategy": "no"}
    sft = sft_trainer(dataset, TOKENIZER, max_length=96, gradient_checkpointing=False, **step)
    model = tiny_model(TOKENIZER)
    for weight in model.parameters():
        weight.data.normal_()  # so that the context matters
    sft.model.load_state_dict(model.state_dict())
    losses = []
    for ids, predicted in sequences(sft):
        logits = model(torch.tensor([ids])).logits[0]
        losses += [-logits[at - 1].log_softmax(0)[ids[at]].item() for at in np.flatnonzero(predicted)]
    collator = DataCollatorForSeq2Seq(TOKENIZER) if packing == "truncate" else None
    plain = Trainer(model, TrainingArguments(tmp_path, use_cpu=True, **step), collator, dataset)
    for trainer in sft, plain:
        assert trainer.train().training_loss == pytest.approx(np.mean(losses), rel=1e-4)


def test_an_answer_to_no_question_is_never_masked():
    rows = [{"messages": said("", "Hello" * 20)[1:]}]
    assert (np.array(chat_dataset(rows, TOKENIZER, 32, "wrapped")["labels"])[1:-1, 1:] != -100).all()


def test_a_bad_row_is_named_by_its_line(tmp_path):
    (path := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, [*make_chats(2), {"messages": []}])))
    with pytest.raises(InputError, match=r"chats.jsonl, line 3 has \[\]"):
        chat_dataset(path, TOKENIZER)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_length": 8}, "Raise `max_length`"),
        ({"max_length": 8, "packing": "truncate"}, "Raise `max_length`"),
        ({"max_length": None}, "not None"),
        ({"packing": "ffd"}, "bfd"),
        ({"loss": "assistant"}, "answers"),
        ({"policy": "scaled", "max_length": 40}, "on or off"),
        ({"chats": []}, "no answer"),
        ({"chats": DatasetDict(train=Dataset.from_list(make_chats(1)))}, "one split"),
    ],
)
def test_bad_input_is_named(options, cause):
    with pytest.raises(InputError, match=cause):
        chat_dataset(**{"chats": make_chats(5), "tokenizer": TOKENIZER} | options)
