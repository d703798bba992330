"""A folder is read as `from_pretrained` loads it.

By default one small family is tried for each kind of rule that several share. `ALL_FAMILIES=1` tries them all.
"""

import copy
import os
import re
from contextlib import suppress
from itertools import chain

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from transformers import conversion_mapping
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from uws_crop.lab.errors import InputError
from uws_crop.subspace import fit_basis, score
from uws_crop.subspace.sources.architecture import conversions
from uws_crop.subspace.sources.checkpoints import open_checkpoint

RULES = conversion_mapping._build_checkpoint_conversion_mapping()
SMALL = {r"\w*vocab_size\w*": 64, r"(\w+_)?(hidden_size|d_model|embed_dim)": 32, r"\w*(intermediate_size|ffn_dim)": 16}
SMALL |= {r"\w*_heads": 2, r"\w*(num|n)_(\w+_)?experts": 4, r"\w*(layers|depth)": 4, r"pad_token_id": 0}


def shrink(config, sizes):
    depth = getattr(config, "num_hidden_layers", None)
    for key, value in list(vars(config).items()):
        if isinstance(value, hf.PreTrainedConfig):
            shrink(value, sizes)
        elif value is None and re.fullmatch(r"vocab_size|pad_token_id|n_\w+_experts|num_experts_per_tok", key):
            setattr(config, key, 2)
        elif type(value) is int:
            setattr(config, key, min([value, *(size for name, size in sizes.items() if re.fullmatch(name, key))]))
    for value in vars(config).values():
        if isinstance(value, list) and len(value) == depth:
            del value[config.num_hidden_layers :]
    return config


def classes_of(family):
    """The classes that a family's rules are for: the one that it names, or its model with a head and without."""
    if family not in hf.CONFIG_MAPPING:
        return [family]
    stem = hf.CONFIG_MAPPING[family].__name__.removesuffix("Config")
    heads = ["ForCausalLM", "ForConditionalGeneration", "ForImageClassification", "Model"]
    return [*(stem + head for head in heads), str(MODEL_MAPPING_NAMES.get(family))]


def blanks(family):
    """Models of the family on the meta device, shrunk in each way that its default config allows."""
    for kept in "none", "layers", "size|heads", "size|heads|layers":
        sizes = {key: size for key, size in SMALL.items() if "vocab" in key or not re.search(kept, key)}
        for name in classes_of(family):
            with suppress(Exception):
                kind = getattr(hf, name)
                with torch.device("meta"):
                    model = kind(shrink(kind.config_class(), sizes))
                yield model
                break


def reloaded(model, folder):
    """What `from_pretrained` makes of the model, saved with random weights; `None` if it is large or invalid."""
    if model.num_parameters() > 2e7:
        return None
    with suppress(Exception):
        model = copy.deepcopy(model).to_empty(device="cpu")
        model.tie_weights()
        for tensor in model.state_dict().values():
            tensor.uniform_() if tensor.is_floating_point() else tensor.zero_()
        model.save_pretrained(folder)
        return type(model).from_pretrained(folder, output_loading_info=True)


def families():
    if os.environ.get("ALL_FAMILIES"):
        return [[family] for family in RULES if family != "legacy"]
    kinds = {}
    for family, rules in sorted(RULES.items(), key=lambda item: len(item[1])):
        for rule in rules * (family != "legacy"):
            for step in getattr(rule, "operations", [rule]):
                kinds.setdefault(type(step), {})[family] = None
    return list({next(iter(group)): list(group)[:3] for group in kinds.values() if len(group) > 3}.values())


def assert_read_as_loaded(folder, loaded, report):
    checkpoint, expected = open_checkpoint(folder, "folder"), loaded.state_dict(keep_vars=True)
    read = {id(expected[name]) for name in checkpoint.shapes if name in expected}
    assert {name for name, tensor in expected.items() if id(tensor) not in read} <= set(report["missing_keys"])
    for name in checkpoint.shapes.keys() & expected.keys():
        assert checkpoint.shapes[name] == expected[name].shape, name
        assert torch.equal(checkpoint.read(name).flatten().to(expected[name]), expected[name].flatten()), name


@pytest.mark.parametrize("group", families(), ids=lambda group: group[0])
def test_a_family_is_read_as_transformers_loads_it(group, tmp_path):
    first = None
    for model in chain.from_iterable(map(blanks, group)):
        first = first or model
        if loaded := reloaded(model, tmp_path):
            assert_read_as_loaded(tmp_path, *loaded)
            (tmp_path / "model.safetensors").unlink()
            return
    if first is None:
        pytest.skip("transformers cannot build it from its default config")
    stored = revert_weight_conversion(first, first.state_dict())  # too large for values, so names and shapes
    steps = set(conversions(stored, first, saved=True).values())
    shapes = {name: tensor.shape for step in steps for name, tensor in step(stored.get).items()}
    assert shapes == {name: tensor.shape for name, tensor in first.state_dict().items()}


SIZES = {"vocab_size": 12, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
OLD_SPELLINGS = {
    "BertForMaskedLM": ({}, {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}),
    "Wav2Vec2Model": (
        {"conv_dim": [4] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
        {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"},
    ),
}


@pytest.mark.parametrize("name", OLD_SPELLINGS)
def test_old_spellings(name, tmp_path):
    kind, (options, spellings) = getattr(hf, name), OLD_SPELLINGS[name]
    kind(kind.config_class(**SIZES, **options)).save_pretrained(tmp_path)
    tensors = {key: torch.rand_like(value) for key, value in load_file(tmp_path / "model.safetensors").items()}
    for new, old in spellings.items():
        tensors = {key.replace(new, old): value for key, value in tensors.items()}
        assert any(old in key for key in tensors)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    assert_read_as_loaded(tmp_path, *kind.from_pretrained(tmp_path, output_loading_info=True))


def family_of(name, folder):
    kind = getattr(hf, name)
    options = {"image_size": 4, "patch_size": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    models = [kind(kind.config_class(**SIZES, **options)).eval()]
    models += [copy.deepcopy(models[0]) for _ in range(2)]
    for i, model in enumerate(models):
        for weight in model.parameters():
            weight.data += torch.randn_like(weight) / 300
        model.save_pretrained(folder / str(i), max_shard_size=2000 if i == 1 else "1GB")
    return models, [folder / str(i) for i in range(3)]


@pytest.mark.parametrize(
    "name", ["GPTNeoXForCausalLM", "ViTForImageClassification", "Dinov2Model", "DINOv3ViTModel", "MixtralForCausalLM"]
)
def test_folders_bare_files_and_state_dicts_give_the_basis_of_the_models(name, tmp_path):
    (base, *tuned), (origin, *folders) = family_of(name, tmp_path)
    expected = fit_basis(tuned, 1, origin=base)
    bare = (folders[1] / "model.safetensors").rename(tmp_path / "bare.safetensors")
    for found in (
        fit_basis([folders[0], bare], 1, origin=origin),
        fit_basis([tuned[0].state_dict(), bare], 1, origin=base),
    ):
        torch.testing.assert_close(found.mean, expected.mean)
        torch.testing.assert_close(found.project(expected.mean), expected.project(expected.mean))


def test_a_basis_in_the_stored_spelling_scores(tmp_path):
    (base, *tuned), folders = family_of("GPTNeoXForCausalLM", tmp_path)
    stored = fit_basis([load_file(folder / "model.safetensors") for folder in folders[::2]], 1)
    assert "embed_out.weight" in stored.names
    ids = torch.randint(12, (2, 5))
    found, expected = (
        score(base, basis, [ids], lambda model, ids: model(ids).logits.square().mean((1, 2)))
        for basis in (stored, fit_basis([base, tuned[1]], 1))
    )
    torch.testing.assert_close(torch.tensor(found.values), torch.tensor(expected.values), atol=1e-5, rtol=1e-4)


def test_what_transformers_no_longer_loads_need_not_be_in_every_source(tmp_path):
    _, folders = family_of("GPTNeoXForCausalLM", tmp_path)
    old, file = "gpt_neox.layers.0.attention.rotary_emb.inv_freq", folders[0] / "model.safetensors"
    save_file({key: value.clone() for key, value in load_file(file).items()} | {old: torch.rand(4)}, file)
    assert fit_basis(folders, 1).left_out[old] == "not loaded by transformers"


def test_an_offloaded_model_is_refused(tmp_path):
    (base, *tuned), folders = family_of("GPTNeoXForCausalLM", tmp_path)
    places = {"gpt_neox": "disk", "lm_head": "cpu"}
    offloaded = type(base).from_pretrained(folders[0], device_map=places, offload_folder=tmp_path / "offload")
    for use in (
        lambda: fit_basis([offloaded, *tuned], 1),
        lambda: fit_basis(tuned, 1, origin=offloaded),
        lambda: score(offloaded, fit_basis(tuned, 1), [torch.ones(1, 2).long()], lambda m, b: m(b).logits.sum((1, 2))),
    ):
        with pytest.raises(InputError, match="offloaded"):
            use()
