"""Saved models give the basis of the models themselves. Adapters are checked against PEFT's merge."""

import copy
import json
from argparse import Namespace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from safetensors.torch import save_file, save_model
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

from uws_crop.lab.errors import InputError
from uws_crop.subspace import Basis, fit_basis
from uws_crop.subspace.sources import checkpoints, updates
from uws_crop.subspace.sources.names import named_parameters

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def shaken(model, seed):
    torch.manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = (parameter.data + torch.randn_like(parameter) / 10).half().to(parameter.dtype)
    return model


def gpt2(tied=True):
    ends = {"bos_token_id": 0, "eos_token_id": 0, "tie_word_embeddings": tied}
    return shaken(GPT2LMHeadModel(GPT2Config(vocab_size=20, n_positions=6, n_embd=8, n_layer=1, n_head=2, **ends)), 99)


@pytest.fixture(scope="module")
def base():
    return gpt2()


@pytest.fixture(scope="module")
def tuned(base):
    return [shaken(copy.deepcopy(base), seed) for seed in range(3)]


def assert_same(found, expected, model):
    """The two bases cover the same parameters of the model, with the same projection and mean."""
    theirs = {parameter: name for name, parameter in named_parameters(model, expected.names).items()}
    assert len(found.names) == len(theirs)
    for name, parameter in named_parameters(model, found.names).items():
        g, other = torch.randn_like(parameter), theirs[parameter]
        torch.testing.assert_close(found.project({name: g})[name], expected.project({other: g})[other])
        torch.testing.assert_close(found.mean[name], expected.mean[other])


def renamed(model, prefix):
    return {prefix + name: value.half() for name, value in model.state_dict().items()}


EXTRAS = {"args": Namespace(output=Path("runs")), "metric": np.float64(0.9), "state_dict_ema": {"w": torch.ones(3)}}
SAVERS = {
    "folder": lambda model, path: model.save_pretrained(path),
    "shards": lambda model, path: model.save_pretrained(path, max_shard_size=1500),
    "headless": lambda model, path: model.transformer.save_pretrained(path),
    "head only.safetensors": lambda model, path: save_model(model, path),
    "half.SAFETENSORS": lambda model, path: save_file(renamed(model, "module._orig_mod."), path),
    "plain.pt": lambda model, path: torch.save(model.state_dict(), path),
    "old.bin": lambda model, path: torch.save(model.state_dict(), path, _use_new_zipfile_serialization=False),
    "lightning.ckpt": lambda model, path: torch.save({"epoch": 3, "state_dict": renamed(model, "net.")}, path),
    "loop.pth": lambda model, path: torch.save({"loss": torch.ones(()), "weights": model.state_dict()}, path),
    "timm.pth.tar": lambda model, path: torch.save(EXTRAS | {"state_dict": model.state_dict()}, path),
}


@pytest.mark.parametrize("form", SAVERS)
@pytest.mark.parametrize("saved", [[0], [1], [0, 1, 2], [3], [0, 1, 2, 3]], ids=str)
def test_saved_models_give_the_same_basis(base, tuned, tmp_path, monkeypatch, form, saved):
    if form == "old.bin" and torch.__version__ >= "2.16":
        pytest.skip("PyTorch no longer reads its old format safely")
    monkeypatch.setattr(checkpoints, "_MOST_PAGES", 0 if saved == [1] else 24)
    given = [*tuned, base]
    for i in saved:
        SAVERS[form](given[i], tmp_path / f"{i} {form}")
        given[i] = tmp_path / f"{i} {form}"
    assert_same(fit_basis(given[:3], 2, origin=given[3]), fit_basis(tuned, 2, origin=base), base)


def test_tied_weights_count_once_but_equal_biases_do_not(tuned):
    assert fit_basis(tuned, 2).left_out == {"lm_head.weight": "tied to transformer.wte.weight"}
    assert fit_basis([{"a": bias, "b": bias.clone()} for bias in torch.randn(3, 9)], 2).names == ["a", "b"]


def test_a_frozen_layer_saved_in_half_precision_is_unchanged():
    origin = {"frozen": torch.randn(50), "trained": torch.randn(50)}
    models = [{"frozen": origin["frozen"].bfloat16(), "trained": torch.randn(50).bfloat16()} for _ in range(2)]
    assert fit_basis(models, 2, origin=origin).left_out == {"frozen": "unchanged"}


@pytest.mark.parametrize("place", [0, 2])
@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"a": torch.full((9,), torch.nan), "b": torch.ones(9)}, "`a` in source {} holds NaN"),
        ({"a": torch.ones(9), "b": torch.full((9,), torch.inf)}, "`b` in source {} holds NaN or infinite"),
        ({"a": torch.ones(9)}, "source {} has no `b`"),
        ({"a": torch.ones(9), "b": torch.ones(9), "c": torch.ones(9)}, "no `c`, which source {} has"),
        ({"a": torch.ones(3, 3), "b": torch.ones(9)}, r"\[3, 3\] in source {}"),
        ({"a": torch.ones(9, device="meta")}, "source {} has no values for `a`"),
    ],
)
def test_an_odd_source_is_named(place, odd, message):
    models = [{"a": torch.randn(9), "b": torch.randn(9)} for _ in range(2)]
    models.insert(place, odd)
    with pytest.raises(InputError, match=message.format(place)):
        fit_basis(models, 1)


def test_bad_files_are_named(base, tmp_path):
    base.save_pretrained(tmp_path / "shards", max_shard_size=1500)
    (shard := sorted((tmp_path / "shards").glob("*.safetensors"))[1]).unlink()
    torch.save({"model": base.state_dict(), "arguments": Fraction(1, 3)}, tmp_path / "objects.pt")
    torch.save({"student": base.state_dict(), "teacher": base.state_dict()}, tmp_path / "two.pt")
    (tmp_path / "empty.pt").touch()
    expected = {"shards": shard.name, "objects.pt": "could run code", "two.pt": "`student`, `teacher`"}
    expected |= {"empty.pt": "cannot be read|no checkpoint", "nowhere": "does not exist", ".": "holds none of"}
    for form in "plain.pt", "half.SAFETENSORS":
        SAVERS[form](base, tmp_path / form)
        (tmp_path / form).write_bytes((tmp_path / form).read_bytes()[:-500])
        expected[form] = form
    for name, message in expected.items():
        with pytest.raises(InputError, match=message):
            fit_basis([base, tmp_path / name], 1)


def test_names_are_found_in_wrapped_models(base):
    names = ["transformer.h.0.attn.c_attn.weight", "lm_head.weight"]
    adapted = get_peft_model(copy.deepcopy(base), LoraConfig(target_modules=["c_attn"]))
    for model in nn.DataParallel(base), adapted, nn.ModuleDict({"_orig_mod": base}), nn.ModuleDict({"net": base}):
        found = named_parameters(model, names)
        assert all(torch.equal(found[name], base.get_parameter(name)) for name in names)
    for model, wanted, message in [
        (base, [*names, "other"], "no parameter `other`"),
        (base, [*names, "transformer.wte.weight"], "ties"),
        (nn.ModuleDict({"student": base, "teacher": gpt2()}), names, "`student.`, `teacher.`"),
    ]:
        with pytest.raises(InputError, match=message):
            named_parameters(model, wanted)


def small():
    layers = {"embed": nn.Embedding(9, 6), "conv": nn.Conv2d(3, 6, 2), "q": nn.Linear(6, 6), "head": nn.Linear(6, 5)}
    return shaken(nn.ModuleDict(layers), 99).double()


def adapt(base, folder, config, count=3):
    models = [shaken(get_peft_model(copy.deepcopy(base), copy.deepcopy(config)), seed) for seed in range(count)]
    for i, model in enumerate(models):
        model.save_pretrained(folder / str(i))
    return models, [folder / str(i) for i in range(count)]


def merged(models):
    return [copy.deepcopy(model).merge_and_unload() for model in models]


ADAPTERS = {
    "plain": (small, {"target_modules": ["q", "conv", "embed"]}),
    "rslora": (small, {"target_modules": ["q"], "use_rslora": True, "init_lora_weights": "gaussian"}),
    "patterns": (small, {"target_modules": ["q", "head"], "rank_pattern": {"q": 4}, "alpha_pattern": {"^he.d": 1}}),
    "whole": (small, {"target_modules": ["q"], "modules_to_save": ["head"], "bias": "lora_only"}),
    "Conv1D": (lambda: gpt2().double(), {"target_modules": ["c_attn", "c_proj"]}),
    "saved head": (lambda: gpt2(tied=False).double(), {"target_modules": ["lm_head"]}),
}


@pytest.mark.parametrize("kind", ["model", "feature"])
@pytest.mark.parametrize("case", ADAPTERS)
def test_an_adapter_is_its_merged_weights_less_the_base(tmp_path, case, kind):
    make, options = ADAPTERS[case]
    models, folders = adapt(base := make(), tmp_path, LoraConfig(r=2, lora_alpha=6, **options))
    expected = fit_basis(merged(models), 2, kind, base)
    assert_same(fit_basis(folders, 2, kind, base), expected, base)
    assert_same(fit_basis(models, 2, kind, base if case == "whole" else None), expected, base)


def test_adapters_may_target_different_layers(tmp_path):
    first, folders = adapt(base := small(), tmp_path / "a", LoraConfig(r=2, target_modules=["q"]))
    second, more = adapt(base, tmp_path / "b", LoraConfig(r=3, target_modules=["q", "head"]))
    expected = fit_basis(merged(first + second), 2, "feature", base)
    assert_same(fit_basis(folders + more, 2, "feature", base), expected, base)


@pytest.mark.parametrize(
    ("make", "config", "message"),
    [
        (small, LoraConfig(target_modules=["q"], use_dora=True), "use_dora"),
        (lambda: small().float(), LoraConfig(target_modules=["q"], r=2, init_lora_weights="pissa"), "pissa"),
        (small, LoraConfig(target_modules=["q"], lora_bias=True), "lora_bias"),
        (small, IA3Config(target_modules=["q"], feedforward_modules=[]), "IA3"),
        (small, LoraConfig(target_modules=["q"], modules_to_save=["head"]), "replaces `head.*` whole"),
        (lambda: gpt2(tied=False), LoraConfig(target_modules=["attn.c_proj", "lm_head"]), "transposed"),
    ],
)
def test_other_adapters_are_refused_by_name(tmp_path, make, config, message):
    _, folders = adapt(make(), tmp_path, config, count=1)
    with pytest.raises(InputError, match=message) as refusal:
        fit_basis(folders, 1)
    assert str(folders[0]) in str(refusal.value)


def test_adapters_that_do_not_belong_together_are_refused(tmp_path):
    config = LoraConfig(r=2, target_modules=["q"])
    models, folders = adapt(base := small(), tmp_path / "a", config)
    strangers, _ = adapt(shaken(small(), 1), tmp_path / "b", config)
    for i, folder in enumerate(folders):
        file = folder / "adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": f"no such base {i}"}))
    for given, message in [
        ([models[0], strangers[0]], "differ in `q.weight`"),
        (folders, "different bases"),
        ([models[0], base], "a whole model"),
        ([model.state_dict() for model in models], "no `adapter_config.json`"),
    ]:
        with pytest.raises(InputError, match=message):
            fit_basis(given, 1)


def test_a_large_base_is_read_on_demand_and_checked(base, tmp_path, monkeypatch):
    monkeypatch.setattr(updates, "_EAGER_BYTES", 0)
    base.save_pretrained(tmp_path / "base")
    models, folders = adapt(GPT2LMHeadModel.from_pretrained(tmp_path / "base"), tmp_path, LoraConfig(r=2))
    expected, file = fit_basis(merged(models), 2, "feature", base), tmp_path / "basis"
    fit_basis(folders, 2, "feature").save(file)
    assert_same(Basis.load(file), expected, base)
    (tmp_path / "base").rename(tmp_path / "moved")
    assert_same(Basis.load(file, origin=tmp_path / "moved"), expected, base)
    with pytest.raises(InputError, match=r"does not exist.*origin="):
        dict(Basis.load(file).mean)
    shaken(gpt2(), 1).save_pretrained(tmp_path / "base")
    with pytest.raises(InputError, match="not the weight that the basis was fitted on"):
        dict(Basis.load(file).mean)


def test_without_its_base_an_adapter_gives_directions_but_no_mean(tmp_path):
    models, folders = adapt(base := small(), tmp_path, LoraConfig(r=2, target_modules=["q"]))
    fit_basis(folders, 2, "feature").save(tmp_path / "basis")
    with pytest.warns(UserWarning, match="base is unknown"):
        assert Basis.load(tmp_path / "basis").mean["q.weight"].isnan().all()
    torch.save(base.state_dict(), tmp_path / "base.pt")
    assert_same(
        Basis.load(tmp_path / "basis", tmp_path / "base.pt"), fit_basis(merged(models), 2, "feature", base), base
    )
