"""Tiny transformers of the common families, with padding, against a backward pass for each example."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from score_oracle import any_basis, assert_exact, by_loop, singles

from uws_crop.lab.errors import InputError
from uws_crop.subspace.gradients.graph import Graph
from uws_crop.subspace.gradients.plans import make_plan
from uws_crop.subspace.scores import score

pytestmark = pytest.mark.filterwarnings("ignore:The model.s hidden units")  # these bases are made up

SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 12}
TEXT = {"vocab_size": 13, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def texts():
    mask = (torch.arange(5) < torch.tensor([[5], [2], [4], [3]])).long()
    return {"input_ids": torch.randint(1, 13, (4, 5)) * mask, "attention_mask": mask}


def next_token(model, batch):
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return F.cross_entropy(model(**batch).logits[:, :-1].mT, labels[:, 1:], reduction="none").sum(1)


def first_class(model, batch):
    return -model(**batch).logits.log_softmax(1)[:, 0]


def translation(model, batch):
    return next_token(model, batch | {"decoder_input_ids": batch["input_ids"]})


def images():
    return {"pixel_values": torch.randn(4, 3, 4, 4).double()}


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES, **TEXT, n_positions=8))


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, **TEXT, num_key_value_heads=1))


def t5():
    return hf.T5ForConditionalGeneration(hf.T5Config(d_model=8, d_kv=4, d_ff=12, num_layers=2, num_heads=2, **TEXT))


FAMILIES = {
    "gpt2": (gpt2, texts, next_token),
    "llama": (llama, texts, next_token),
    "t5": (t5, texts, translation),
    "bert": (lambda: hf.BertForSequenceClassification(hf.BertConfig(**SIZES, **TEXT)), texts, first_class),
    "vit": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(**SIZES, image_size=4, patch_size=2)),
        images,
        first_class,
    ),
}


@pytest.mark.parametrize("kind", ["model", "feature"])
@pytest.mark.parametrize("family", FAMILIES)
def test_family_is_exact_with_no_loop(family, kind):
    torch.manual_seed(0)
    build, draw, loss_fn = FAMILIES[family]
    model, batches = build().double(), [draw(), draw()]
    basis = any_basis(model, kind)
    expected = by_loop(model, basis, singles(batches[0]) + singles(batches[1]), loss_fn)
    assert_exact(score(model, basis, batches, loss_fn), expected)
    plan, _ = make_plan(Graph(loss_fn(model.eval(), batches[0])), dict(model.named_parameters()))
    assert plan.reusable and not plan.looped


def adapted(model, **options):
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False, **options)
    return peft.get_peft_model(copy.deepcopy(model), config).double()


def test_a_lora_model_scores_as_its_merged_weights():
    torch.manual_seed(0)
    base, batch = gpt2().double(), texts()
    model, basis = adapted(base), any_basis(base)
    merged = copy.deepcopy(model).merge_and_unload()
    assert_exact(score(model, basis, [batch], next_token), by_loop(merged, basis, singles(batch), next_token))


def test_a_basis_over_the_adapter_itself():
    torch.manual_seed(0)
    model, batch = adapted(gpt2()), texts()
    basis = any_basis(model, keep=lambda name: "lora" in name)
    assert_exact(score(model, basis, [batch], next_token), by_loop(model, basis, singles(batch), next_token))


def test_an_adapter_that_is_no_plain_sum_is_refused():
    base = gpt2().double()
    with pytest.raises(InputError, match="merge_and_unload"):
        score(adapted(base, use_dora=True), any_basis(base), [texts()], next_token)


def test_a_tokenizers_batch():
    model, batch = gpt2().double(), texts()
    basis = any_basis(model)
    scores = score(model, basis, [hf.BatchEncoding(batch)], lambda model, batch: next_token(model, batch.data))
    assert_exact(scores, by_loop(model, basis, singles(batch), next_token))
