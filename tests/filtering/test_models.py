"""The scored model is the one that its library would run."""

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn

from uws_crop.filtering import models
from uws_crop.filtering.config import Filter
from uws_crop.lab.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
SIZES = {"vocab_size": 12, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
IDS = torch.arange(1, 10)[None]


def scored(**parameters):
    return models.scored_model(Filter(data="unused", basis="unused", **parameters))


@pytest.fixture
def base(tmp_path):
    hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, tie_word_embeddings=True)).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def trained(model, folder, **options):
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, **options)).eval()
    for weight in adapted.parameters():
        weight.data += weight.requires_grad * torch.randn_like(weight) / 10
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.parametrize("tokens", [12, 13])
@pytest.mark.parametrize(
    ("options", "tied"),
    [
        ({"target_modules": ["v_proj"], "use_dora": True}, True),
        ({"target_modules": ["v_proj", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}, False),
    ],
)
def test_an_adapter_is_scored_as_peft_runs_it(base, tmp_path, options, tied, tokens):
    model = hf.LlamaForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(tokens, mean_resizing=False)
    adapted = trained(model, tmp_path / "adapter", task_type="CAUSAL_LM", **options)
    merged = scored(model=tmp_path / "adapter")
    torch.testing.assert_close(merged(IDS).logits, adapted(IDS).logits)
    assert (merged.lm_head.weight is merged.model.embed_tokens.weight) == tied


def test_an_adapter_brings_its_own_classes(base, tmp_path):
    model = hf.LlamaForSequenceClassification.from_pretrained(base, num_labels=3)
    adapted = trained(model, tmp_path / "adapter", task_type="SEQ_CLS")
    for loss in "classification", "mine:loss":
        torch.testing.assert_close(scored(model=tmp_path / "adapter", loss=loss)(IDS).logits, adapted(IDS).logits)
    with pytest.raises(InputError, match="trained as a model ForSequenceClassification"):
        scored(model=tmp_path / "adapter")


def test_an_adapter_that_leaves_weights_to_chance_is_refused(base, tmp_path):
    trained(hf.LlamaForCausalLM.from_pretrained(base), folder := tmp_path / "adapter")
    with pytest.raises(InputError, match=r"no weights for `score\.weight`"):
        scored(model=folder, loss="classification")
    file = folder / "adapter_model.safetensors"
    save_file({key: value.clone() for key, value in load_file(file).items() if "q_proj" in key}, file)
    with pytest.raises(InputError, match="missing adapter keys"):
        scored(model=folder)


def test_weights_are_converted_as_transformers_would(tmp_path):
    for name in "ab":
        model = hf.MixtralForCausalLM(hf.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=2))
        model.save_pretrained(tmp_path / name)
    torch.testing.assert_close(scored(model=tmp_path / "a", weights=tmp_path / "b").state_dict(), model.state_dict())
    bare = (tmp_path / "b/model.safetensors").rename(tmp_path / "bare.safetensors")
    torch.testing.assert_close(scored(model=tmp_path / "a", weights=bare).state_dict(), model.state_dict())


def test_a_function_that_only_builds_a_model_gets_the_origins_weights(tmp_path, monkeypatch):
    origin, warm = nn.Linear(3, 3), nn.Linear(3, 3)
    torch.save(origin.state_dict(), tmp_path / "origin.pt")

    def loaded():
        model = nn.Linear(3, 3)
        model.load_state_dict(warm.state_dict())
        return model

    for function, expected in (lambda: nn.Linear(3, 3), origin), (loaded, warm):
        monkeypatch.setattr(models, "make", function, raising=False)
        assert torch.equal(
            scored(model=f"{models.__name__}:make", origin=tmp_path / "origin.pt").weight, expected.weight
        )
