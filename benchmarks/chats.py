"""`chat_dataset` beside TRL's own preparation of the same chats, in CPU seconds of one thread.

    python benchmarks/chats.py [--chats 3000] [--window 128] [--tokenizer HuggingFaceTB/SmolLM2-135M-Instruct]

Each chat has one to three exchanges of Debian's fortunes. Both times run from a `Dataset` to an `SFTTrainer` that is
ready to train, so ours includes the trainer's pass over our rows. The model is a stand-in that takes no time to set up.
"""

import argparse
import os
import random
import time
from tempfile import TemporaryDirectory
from typing import Any

import datasets
from transformers import LlamaConfig, LlamaForCausalLM
from trl import SFTConfig, SFTTrainer

from uws_crop.anchoring.chats import chat_dataset
from uws_crop.audit.chats import audit_chats
from uws_crop.corpus.chats import read_chats
from uws_crop.corpus.pieces import CHAT_PACKINGS
from uws_crop.lab.reading.pretrained import pretrained_tokenizer
from uws_crop.studies.shared.zoo.fortunes import read_fortunes


def make_chats(count: int) -> datasets.Dataset:
    texts, rng = [text for each in read_fortunes().values() for text in each if len(text) < 300], random.Random(0)
    chats = [rng.choices(texts, k=2 * rng.randint(1, 3)) for _ in range(count)]
    said = [[{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(chat)] for chat in chats]
    return datasets.Dataset.from_dict({"messages": said})


def seconds(chats: datasets.Dataset, tokenizer: Any, window: int, packing: str, loss: Any, ours: bool) -> float:
    sizes = {"hidden_size": 2, "intermediate_size": 2, "num_hidden_layers": 1, "num_attention_heads": 1}
    model, settings = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)), {}
    start = time.process_time()
    if ours:
        chats = chat_dataset(chats, tokenizer, window, packing, loss=loss)
    else:
        settings = {"assistant_only_loss": loss == "answers"}
        settings |= {} if packing == "truncate" else {"packing": True, "packing_strategy": packing}
    with TemporaryDirectory() as folder:
        args = SFTConfig(folder, max_length=window, use_cpu=True, bf16=False, **settings)
        SFTTrainer(model, args, train_dataset=chats, processing_class=tokenizer)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, default=3000)
    parser.add_argument("--window", type=int, default=128)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    datasets.disable_progress_bars()
    chats, tokenizer = make_chats(options.chats), pretrained_tokenizer(options.tokenizer)
    for ours in False, True:  # the first call of each imports and compiles
        seconds(make_chats(10), tokenizer, options.window, "bfd", "answers", ours)
    print("| packing | loss | orphaned | never trained | padding | TRL | `chat_dataset` | ratio |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for loss, packings in ("answers", CHAT_PACKINGS), ("all", ["wrapped"]):
        audited = audit_chats(read_chats(chats, tokenizer, loss), options.window, windows=[])["packings"]
        for packing in packings:
            shares = " | ".join(f"{audited[packing][name]:.0%}" for name in ("orphaned", "never_trained", "padding"))
            theirs, own = (seconds(chats, tokenizer, options.window, packing, loss, ours) for ours in (False, True))
            print(f"| `{packing}` | {loss} | {shares} | {theirs:.1f} s | {own:.1f} s | {own / theirs:.2f}× |")


if __name__ == "__main__":
    main()
