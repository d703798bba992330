"""Chats, a small chat tokenizer, and what the installed SFTTrainer makes of them."""

import re
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import trl
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

TEMPLATES = Path(trl.__file__).parent / "chat_templates"


def make_tokenizer(template="smollm2", suffix=""):
    """Bytes, and the control tokens of one of the templates that TRL ships. With a `suffix`, TRL does not know it."""
    text = (TEMPLATES / f"{template}.jinja").read_text()
    raw = Tokenizer(models.BPE({byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    raw.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    raw.decoder = decoders.ByteLevel()
    raw.add_special_tokens(sorted(set(re.findall(r"<\|\w+\|>|</?think>|</?tool_call>|<\w+_of_turn>", text))))
    raw.add_tokens(["assistant", "You are a helpful AI assistant named SmolLM, trained by Hugging Face"])
    specials = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return PreTrainedTokenizerFast(tokenizer_object=raw, chat_template=text + suffix, **specials)


def said(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def make_chats(count, seed=0, longest=30, exchanges=3):
    """Questions are `{...}` and answers `[...]`, and the two halves of an exchange hold the same number."""
    rng = np.random.default_rng(seed)
    rows = []
    for row in range(count):
        texts = []
        for turn in range(rng.integers(1, exchanges + 1)):
            asked, answered = rng.integers(longest, size=2)
            texts += [f"{{{row}.{turn}{'?' * (asked // 2)}}}", f"[{row}.{turn}{'!' * answered}]"]
        rows.append({"messages": said(*texts)})
    return rows


def as_completions(rows):
    return [{"prompt": row["messages"][:-1], "completion": row["messages"][-1:]} for row in rows]


def as_texts(rows):
    return [{"prompt": row["messages"][0]["content"], "completion": row["messages"][1]["content"]} for row in rows]


def tiny_model(tokenizer):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))


def sft_trainer(rows, tokenizer, **options):
    dataset = rows if isinstance(rows, Dataset) else Dataset.from_list(rows)
    with tempfile.TemporaryDirectory() as folder:
        args = trl.SFTConfig(folder, use_cpu=True, bf16=False, report_to="none", pad_to_multiple_of=None, **options)
        return trl.SFTTrainer(tiny_model(tokenizer), args, train_dataset=dataset, processing_class=tokenizer)


def loss_options(rows, loss):
    """The settings of SFTTrainer that `loss` stands for."""
    if loss == "all":
        return {"completion_only_loss": False}
    return {"assistant_only_loss": "messages" in rows[0]}


def sequences(trainer):
    """What the model is given, from the trainer's own collator: each sequence's tokens, and which are predicted."""
    for row in trainer.train_dataset:
        batch = trainer.data_collator([row])
        ids, labels = batch["input_ids"][0].tolist(), batch["labels"][0].tolist()
        starts = np.flatnonzero(batch["position_ids"][0] == 0) if "position_ids" in batch else [0]
        for start, end in pairwise([*starts, len(ids)]):
            yield ids[start:end], [at > start and labels[at] != -100 for at in range(start, end)]


def count_trained(trainer, tokenizer):
    """How many tokens are predicted, and how many of those come before any `{` in their sequence.

    In `make_chats` every question opens with `{`, so with a loss on answers alone those are the orphans.
    """
    trained = orphans = 0
    for ids, predicted in sequences(trainer):
        asked = [*tokenizer.convert_ids_to_tokens(ids), "{"].index("{")
        trained, orphans = trained + sum(predicted), orphans + sum(predicted[:asked])
    return trained, orphans


def packing_options(packing, window):
    """The settings of SFTTrainer that a packing stands for."""
    return {"max_length": window} | ({} if packing == "truncate" else {"packing": True, "packing_strategy": packing})
