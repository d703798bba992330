"""An adapter's update is what PEFT runs, and a source that is not what it seems is refused."""

import copy

import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

from uws_crop.lab.errors import InputError
from uws_crop.subspace import fit_basis

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
SIZES = {"vocab_size": 12, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
IDS = torch.arange(10)[None]


def trained(base, folder, **options):
    adapted = get_peft_model(copy.deepcopy(base), LoraConfig(r=2, lora_alpha=6, **options)).eval()
    for weight in adapted.parameters():
        weight.data += weight.requires_grad * torch.randn_like(weight) / 10
    adapted.save_pretrained(folder)
    return adapted


def llama(folder, tied):
    hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, tie_word_embeddings=tied)).save_pretrained(folder)
    return hf.LlamaForCausalLM.from_pretrained(folder)


def with_mean(model, basis, untie=True):
    model = copy.deepcopy(model)
    if untie:
        model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
    for name in basis.names:
        model.get_parameter(name).data = basis.mean[name]
    return model


@pytest.mark.parametrize("targets", [["a", "b"], ["b", "c"]])
def test_square_linear_and_conv1d_layers_in_one_adapter(tmp_path, targets):
    base = nn.ModuleDict({"a": nn.Linear(4, 4), "b": Conv1D(4, 4), "c": nn.Linear(4, 4)})
    adapted = trained(base, tmp_path, target_modules=targets)
    for source in adapted, tmp_path:
        merged = copy.deepcopy(base)
        merged.load_state_dict(fit_basis([source], 1, origin=base).mean, strict=False)
        for name in targets:
            torch.testing.assert_close(merged[name](torch.eye(4)), getattr(adapted, name)(torch.eye(4)))


def test_a_flag_that_may_be_wrong_is_not_trusted(tmp_path):
    base = nn.ModuleDict({"query": nn.Linear(4, 4), "c_attn": Conv1D(12, 4)})
    trained(base, tmp_path, target_modules=["query", "c_attn"])
    with pytest.raises(InputError, match=r"whether `query\.weight` is transposed"):
        fit_basis([tmp_path], 1, origin=base.state_dict())


def test_a_live_model_is_read_as_it_now_runs(tmp_path):
    adapted = trained(base := llama(tmp_path / "base", tied=False), tmp_path, target_modules=["q_proj", "v_proj"])
    adapted.get_base_model().model.layers[0].self_attn.v_proj.set_scale("default", 0.25)
    adapted.lm_head.weight.requires_grad_().data += 1
    torch.testing.assert_close(with_mean(base, fit_basis([adapted], 1))(IDS).logits, adapted(IDS).logits)
    with adapted.disable_adapter(), pytest.raises(InputError, match="switched off"):
        fit_basis([adapted], 1)


HEADS = {
    "adapted": {"target_modules": ["v_proj", "lm_head"]},
    "both adapted": {"target_modules": ["embed_tokens", "lm_head"]},
    "trained": {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]},
    "both trained": {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "embed_tokens"]},
    "adapted as one": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "trained as one": {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
}


@pytest.mark.parametrize("tokens", [12, 14, 11])
@pytest.mark.parametrize("case", HEADS)
def test_tied_heads_and_resized_embeddings(tmp_path, case, tokens):
    base = llama(tmp_path / "base", tied=True)
    base.resize_token_embeddings(tokens, mean_resizing=False)
    adapted = trained(base, tmp_path / "adapter", **HEADS[case])
    basis, as_one = fit_basis([tmp_path / "adapter"], 1), case.endswith("as one")
    assert not as_one or any(reason.startswith("tied to") for reason in basis.left_out.values())
    torch.testing.assert_close(with_mean(base, basis, untie=not as_one)(IDS).logits, adapted(IDS).logits)


def test_added_tokens_and_a_new_head_are_no_update(tmp_path):
    llama(tmp_path / "base", tied=False)
    for seed in range(2):
        base = hf.LlamaForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
        base.resize_token_embeddings(13, mean_resizing=False)
        trained(base, tmp_path / str(seed), target_modules=["v_proj"], task_type="SEQ_CLS")
    basis = fit_basis([tmp_path / "0", tmp_path / "1"], 2)
    assert basis.names == ["model.layers.0.self_attn.v_proj.weight"]
    assert basis.left_out == {"model.embed_tokens.weight": "unchanged", "score.weight": "new, so it has no update"}


def test_an_adapter_in_the_stored_spelling(tmp_path):
    hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**SIZES)).save_pretrained(tmp_path / "base")
    base = hf.GPTNeoXForCausalLM.from_pretrained(tmp_path / "base")
    adapted, file = trained(base, tmp_path, target_modules=["lm_head"]), tmp_path / "adapter_model.safetensors"
    save_file({key.replace("lm_head", "embed_out"): value.clone() for key, value in load_file(file).items()}, file)
    torch.testing.assert_close(with_mean(base, fit_basis([tmp_path], 1))(IDS).logits, adapted(IDS).logits)


@pytest.mark.parametrize(
    ("names", "shape", "message"),
    [
        (["q.lora_a", "q.lora_b"], (4, 4), "another tool's LoRA"),
        (["lora_unet_q.lora_down.weight", "lora_unet_q.lora_up.weight"], (4, 4), "another tool's LoRA"),
        (["q.lora.down.weight", "q.lora.up.weight"], (4, 4), "another tool's LoRA"),
        (["q.weight"], (0,), "empty tensors for `q.weight`"),
        (["q.lora_A.weight", "q.lora_B.weight"], (0,), "empty tensors"),
    ],
)
def test_tensors_that_are_no_weights_are_refused(names, shape, message):
    with pytest.raises(InputError, match=message):
        fit_basis([{name: torch.randn(shape) for name in names} for _ in range(3)], 1)


def test_sources_that_are_one_object_are_refused(tmp_path):
    model, other = nn.ModuleDict({"q": nn.Linear(4, 4)}), nn.ModuleDict({"q": nn.Linear(4, 4)})
    adapted = trained(model, tmp_path, target_modules=["q"])
    for sources in [other, model, model.state_dict()], [adapted, adapted], [tmp_path, f"{tmp_path}/."]:
        with pytest.raises(InputError, match="are one object"):
            fit_basis(sources, 1)
