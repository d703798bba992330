from collections import Counter

import numpy as np
import pytest
import torch
from datasets import ClassLabel, Dataset
from peft import LoraConfig, PeftModel
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, TrainerCallback
from trl import SFTConfig, SFTTrainer

from uws_crop.anchoring import Anchor
from uws_crop.anchoring.sft import AnchorSFTTrainer
from uws_crop.lab.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:The anchor has not landed")
# Every word occurs once, so a token says which chat it is from and where.
SIZES, LABELS = [3, 14, 5, 2, 9, 21, 4, 6], ["food", "food", "law", None, "food", "law", "sport", "law"]
WORDS = [[f"{chat}-{place}" for place in range(size)] for chat, size in enumerate(SIZES)]
VOCABULARY = ["pad", "end", "user", "assistant", *(word for words in WORDS for word in words)]
CHATS = Dataset.from_list(
    [
        {
            "messages": [{"role": "user", "content": words[0]}, {"role": "assistant", "content": " ".join(words[1:])}],
            "label": label,
        }
        for words, label in zip(WORDS, LABELS, strict=True)
    ]
)


def tokenizer():
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(VOCABULARY)}, "pad"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}{{ m.role }} {{ m.content }} end {% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="pad", eos_token="end", chat_template=template)


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(VOCABULARY), **sizes))


def arguments(folder, **options):
    return SFTConfig(folder, **{"use_cpu": True, "bf16": False, "max_length": 12, "max_steps": 1} | options)


def trainer(folder, dataset=CHATS, labels=("food", "law"), more=None, **options):
    model = llama()
    anchor = Anchor(model, "model.layers.1", labels, "scaled")
    given = {"train_dataset": dataset, "processing_class": tokenizer(), **(more or {})}
    return AnchorSFTTrainer(model, arguments(folder, **options), anchor=anchor, **given)


CUTS = [
    {},
    {"max_length": None, "pad_to_multiple_of": 8},
    {"truncation_mode": "keep_end"},
    *({"packing": True, "packing_strategy": strategy} for strategy in ("bfd", "bfd_split", "wrapped")),
    {"packing": True, "shuffle_dataset": True, "pad_to_multiple_of": 8},
]


@pytest.mark.parametrize("cut", CUTS, ids=str)
def test_the_batch_is_trls_own_and_each_visit_lies_on_its_chat(cut, tmp_path):
    ours = trainer(tmp_path, **cut)
    plain = SFTTrainer(llama(), arguments(tmp_path, **cut), train_dataset=CHATS, processing_class=tokenizer())
    batch, expected = (each.data_collator(list(each.train_dataset)) for each in (ours, plain))
    visits, real = batch.pop("visits"), batch.pop("real")
    torch.testing.assert_close(batch, expected)
    assert torch.equal(real, batch["input_ids"] != 0)

    spans = [[words[0], "end", "assistant", *words[1:], "end"] for words in WORDS]  # the shared `user` is left out
    shown = [[VOCABULARY[token] for token in row] for row in batch["input_ids"]]
    covered = Counter()
    for row, origin, first, last, length, label in zip(
        visits.row, visits.origin, visits.first, visits.last, visits.length, visits.label, strict=True
    ):
        seen = shown[row][origin + first : origin + last + 1]
        assert (label, length, seen) in [(LABELS[i], len(span), span[first : last + 1]) for i, span in enumerate(spans)]
        covered.update(word for word in seen if "-" in word)
    words = [word for row in shown for word in row if "-" in word]
    assert covered == Counter(word for word in words if LABELS[int(word[0])] in ("food", "law"))
    firsts = Counter(zip(visits.row, visits.origin, visits.length, strict=True))
    assert max(firsts.values()) == 1  # no visit was split in two


def first_gradient(trainer):
    gradients = []

    class Keep(TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            gradients.append(torch.cat([each.grad.flatten() for each in model.parameters()]))

    trainer.add_callback(Keep)
    trainer.train()
    return gradients[0]


@pytest.mark.parametrize("packing", [False, True])
def test_the_gradient_is_trls_plus_the_anchors_on_each_chat_alone(packing, tmp_path):
    options = {"max_length": 32, "max_grad_norm": 0, "save_strategy": "no", "packing": packing}
    options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    ours = trainer(tmp_path, **options)
    plain = SFTTrainer(llama(), arguments(tmp_path, **options), train_dataset=CHATS, processing_class=tokenizer())

    model, anchor, loss = llama(), ours.anchor, 0
    chats = [tokenizer().apply_chat_template(chat, return_tensors="pt")["input_ids"] for chat in CHATS["messages"]]
    kept = []
    model.model.layers[1].register_forward_hook(lambda _, inputs, state: kept.append(state[0]))
    for ids, label in zip(chats, LABELS, strict=True):
        model(ids)
        for name, direction in zip(anchor.labels, anchor.directions(16), strict=True):
            cosines = torch.cosine_similarity(kept[-1], direction.float(), dim=-1)
            loss += anchor.anti_weight * cosines.square().sum() / sum(chat.numel() for chat in chats)
            if name == label:
                loss += anchor.weight * -0.1 * ((cosines[1:] - 1) / 0.1).exp().mean().log() / LABELS.count(name)
    parts = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    expected = first_gradient(plain) + torch.cat([part.flatten() for part in parts])
    assert (first_gradient(ours) - expected).norm() < 1e-4 * expected.norm()


def test_trl_may_add_the_adapter_and_evaluate_and_the_anchor_is_saved(tmp_path):
    more = {"peft_config": LoraConfig(r=2, target_modules="all-linear"), "eval_dataset": CHATS.remove_columns("label")}
    ours = trainer(
        tmp_path, CHATS.cast_column("label", ClassLabel(names=["sport", "law", "food"])), more=more, learning_rate=0.1
    )
    ours.train()
    assert np.isfinite(ours.evaluate()["eval_loss"]) and set(ours.anchor.pull_kept()) == {"food", "law"}
    assert ours.anchor.pull_kept()["food"] == pytest.approx((1 + 11 / 17 + 11 / 12) / 3)
    folder, ids = tmp_path / "checkpoint-1", torch.tensor([[2, 4, 5]])
    loaded = Anchor.load(folder, PeftModel.from_pretrained(llama(), folder))
    torch.testing.assert_close(loaded.read(ids), ours.anchor.read(ids))


def test_a_stream_may_be_anchored(tmp_path):
    ours = trainer(tmp_path, CHATS.to_iterable_dataset(), max_length=32)
    ours.train()
    assert ours.anchor.pull_kept() == {"food": 1, "law": 1}


def test_labels_that_are_not_there_are_refused(tmp_path):
    with pytest.raises(InputError, match="no column 'label'"):
        trainer(tmp_path, CHATS.rename_column("label", "topic"))
    with pytest.raises(InputError, match="No example has the label 'Food'"):
        trainer(tmp_path, labels="Food")
