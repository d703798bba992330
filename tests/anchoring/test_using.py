"""Reading, editing, saving and loading."""

import json
from collections import OrderedDict, namedtuple
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from safetensors import safe_open
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.modeling_outputs import BaseModelOutput

from uws_crop.anchor import turn
from uws_crop.anchoring import Anchor, Windows, weigh_spans
from uws_crop.corpus import make_corpus
from uws_crop.figures.shading import shaded_text, text_cosines
from uws_crop.lab.errors import InputError
from uws_crop.lab.jobs.tensors import read_tensors, write_tensors

IDS = torch.tensor([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]])
LAYERS = ["model.layers.0", "model.layers.1.mlp.down_proj"]
GREEDY = {"max_new_tokens": 6, "do_sample": False, "attention_mask": torch.ones_like(IDS)}


def llama(width=16, depth=3):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 24, "num_hidden_layers": depth, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=30, eos_token_id=None, initializer_range=0.3, **sizes)).eval()


def lora(model):
    return get_peft_model(model, LoraConfig(r=2, target_modules=["down_proj"], init_lora_weights=False))


def table(width=8):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(256, width))


@given(st.integers(0, 99), st.floats(0, 2), st.floats(-2, 2))
def test_the_edit_is_its_formula_and_keeps_the_norm(seed, remove, add):
    state, direction = np.random.default_rng(seed).normal(size=(2, 7))
    direction /= np.linalg.norm(direction)
    moved = (np.eye(7) - remove * np.outer(direction, direction)) @ state + add * np.linalg.norm(state) * direction
    ours = turn(torch.tensor(state), torch.tensor(direction), remove, add)
    np.testing.assert_allclose(ours, moved * np.linalg.norm(state) / np.linalg.norm(moved), atol=1e-12)


def test_the_edit_survives_padding_and_states_too_large_to_square_in_float16():
    states = torch.tensor([[0, 0], [3e4, 4e4]]).half()
    assert turn(states, torch.tensor([1.0, 0]), remove=1).tolist() == [[0, 0], [0, pytest.approx(5e4, rel=1e-3)]]


def test_reading_a_frozen_model_agrees_with_its_own_hidden_states():
    model = llama().requires_grad_(False)
    anchor = Anchor(model, "model.layers.0", ["food", "law"])
    mask = torch.tensor([[0, 1, 1, 1, 1], [1, 1, 1, 1, 1]])
    with anchor.watch() as states:
        hidden = model(IDS, attention_mask=mask, output_hidden_states=True).hidden_states[1]
    expected = torch.cosine_similarity(hidden, anchor.directions(16).float()[:, None, None, None], dim=-1)
    torch.testing.assert_close(anchor.read(input_ids=IDS, attention_mask=mask), expected)
    torch.testing.assert_close(anchor.cosines(states), expected)


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("adapt", [lambda model: model, lora], ids=["plain", "lora"])
def test_generating_under_an_edit_is_a_loop_of_whole_passes(adapt, cache):
    model = adapt(llama())
    anchor = Anchor(model, LAYERS, ["food", "law"])
    untouched = model.generate(IDS, **GREEDY)
    with anchor.watch() as states, anchor.steer("law", 0.7), anchor.suppress("food"):
        written = model.generate(IDS, use_cache=cache, **GREEDY)
    with anchor.steer("law", 0.7), anchor.suppress("food"):
        ids = IDS
        for _ in range(6):
            ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], 1)
        read = anchor.read(ids[:, :-1])
    assert torch.equal(written, ids) and not torch.equal(written, untouched)
    torch.testing.assert_close(anchor.cosines(states), read, atol=1e-5, rtol=0)
    assert read[0].abs().max() < 1e-6 and read[1].mean() > 0.4 and not read.requires_grad
    assert torch.equal(model.generate(IDS, **GREEDY), untouched)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_an_edit_keeps_the_models_precision_and_each_norm(dtype):
    model, met = llama().to(dtype), []
    anchor = Anchor(model, "model.layers.0", "food")
    model.model.layers[1].register_forward_pre_hook(lambda _, inputs: met.append(inputs[0]))
    model(IDS)
    with anchor.suppress("food"):
        assert anchor.read(IDS).abs().max() < 0.01
    with anchor.suppress("food", strength=0):
        model(IDS)
    assert met[1].dtype == dtype and torch.equal(met[0], met[2])
    torch.testing.assert_close(met[1].double().norm(dim=-1), met[0].double().norm(dim=-1), rtol=0.01, atol=0)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: (x, "rest"),
        lambda x: [x, "rest"],
        lambda x: namedtuple("Pair", "state rest")(x, "rest"),
        lambda x: OrderedDict(state=x, rest="rest"),
        lambda x: BaseModelOutput(last_hidden_state=x, attentions="rest"),
    ],
)
def test_an_edit_keeps_the_kind_of_output(wrap):
    layer = nn.Module()
    layer.forward = wrap
    with Anchor(layer, layer, {"food": [1, 0]}).suppress("food"):
        output = layer(torch.tensor([[[3.0, 4.0]]]))
    state, rest = output.values() if isinstance(output, dict) else output
    assert type(output).__name__ == type(wrap(state)).__name__ and state.tolist() == [[[0, 5]]] and rest == "rest"
    assert getattr(output, "last_hidden_state", state) is state


@pytest.mark.parametrize("early", [True, False], ids=["made before the adapter", "made after it"])
def test_a_saved_anchor_reads_the_same_on_the_adapter_and_on_the_merged_model(early, tmp_path):
    base = llama()
    before = Anchor(base, LAYERS, ["food", 7], seed=5)
    model = lora(base)
    anchor = before if early else Anchor(model, LAYERS, ["food", 7], seed=5)
    anchor.save(tmp_path / "new")
    model.save_pretrained(tmp_path / "new")
    reloaded = PeftModel.from_pretrained(llama(), tmp_path / "new")
    loaded = Anchor.load(tmp_path / "new", reloaded)
    assert loaded.labels == ["food", 7] and torch.equal(loaded.read(IDS), anchor.read(IDS))
    merged = Anchor.load(tmp_path / "new/anchor.safetensors", reloaded.merge_and_unload())
    torch.testing.assert_close(merged.read(IDS), anchor.read(IDS), atol=1e-4, rtol=0)


def test_a_model_of_the_same_shape_with_other_weights_is_refused(tmp_path):
    model = lora(llama())
    Anchor(model, LAYERS, "food").save(tmp_path)
    for other in llama(), lora(lora(llama()).merge_and_unload()):
        with pytest.raises(InputError, match="with their adapter"):
            Anchor.load(tmp_path, other)
        assert torch.equal(
            Anchor.load(tmp_path, other, same_model=False).read(IDS), Anchor(other, LAYERS, "food").read(IDS)
        )
    assert Anchor.load(tmp_path, model.merge_and_unload().bfloat16()).labels == ["food"]


def test_saving_runs_no_model_that_other_processes_may_share(tmp_path, monkeypatch):
    anchor, passes = Anchor(table(), "0", "food"), []
    anchor.read(IDS)
    anchor.model.register_forward_hook(lambda *_: passes.append(1))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    anchor.save(tmp_path)
    assert not passes


def test_a_layer_that_token_ids_alone_do_not_reach_is_saved_and_loaded(tmp_path):
    model = nn.ModuleDict({"words": nn.Embedding(30, 4), "eyes": nn.Linear(4, 4)})
    model.forward = lambda ids, pixels=None: model.words(ids) + (0 if pixels is None else model.eyes(pixels))
    anchor, pixels = Anchor(model, "eyes", "food"), torch.randn(2, 5, 4)
    expected = anchor.read(IDS, pixels=pixels)
    anchor.save(tmp_path)
    assert torch.equal(Anchor.load(tmp_path, model).read(IDS, pixels=pixels), expected)


def test_a_new_folder_may_have_a_dot_in_its_name(tmp_path):
    model, folder = llama(), tmp_path / "Qwen2.5-food"
    Anchor(model, LAYERS, "food").save(folder)
    model.save_pretrained(folder)  # which only logs an error if a file has taken the name
    assert Anchor.load(folder, LlamaForCausalLM.from_pretrained(folder)).labels == ["food"]


def test_layers_are_found_under_every_wrapper():
    prompted = lambda model: get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))  # noqa: E731
    for wrap in (lora, prompted, nn.DataParallel, lambda model: torch.compile(lora(model), backend="eager")):
        model = llama()
        assert list(Anchor(wrap(model), "model.layers.1", 0).layers.values()) == [model.model.layers[1]]


def test_a_wrong_layer_gets_a_short_error():
    with pytest.raises(InputError, match=r"model.layers.0 to model.layers.29") as error:
        Anchor(lora(llama(depth=30)), "transformer.h.4", "food")
    assert len(str(error.value)) < 200


def test_the_file_keeps_directions_of_each_width_and_the_settings(tmp_path):
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 8))
    anchor, inputs = Anchor(model, ["0", "1"], "food", "half", weight=3, tau=0.2, seed=9), torch.randn(1, 2, 4)
    with pytest.raises(InputError, match="widths are not known"):
        anchor.save(tmp_path)
    expected = anchor.read(inputs)
    anchor.save(tmp_path)
    loaded = Anchor.load(tmp_path, model)
    assert torch.equal(loaded.read(inputs), expected) and (loaded.policy, loaded.weight, loaded.tau) == ("half", 3, 0.2)
    with safe_open(tmp_path / "anchor.safetensors", "pt") as file:
        assert file.keys() == ["directions.6", "directions.8"]


def rewrite(path, scale=1, **changes):
    tensors, header = read_tensors(path, "uws_crop_anchor", "", "")
    tensors = {name: scale * rows for name, rows in tensors.items()}
    write_tensors(path, tensors, "uws_crop_anchor", json.dumps(json.loads(header) | changes))


@pytest.mark.parametrize(
    ("spoil", "model", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\0"), table(), "SHA-256"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"food", b"fool")), table(), "SHA-256"),
        (lambda path: path.write_bytes(path.read_bytes()[:99]), table(), "cannot be read"),
        (lambda path: path.unlink(), table(), "cannot be read"),
        (lambda path: write_tensors(path, {"w": torch.eye(2)}, "other", "{}"), table(), "not an anchor"),
        (lambda path: rewrite(path, version=2), table(), "upgrade"),
        (lambda path: rewrite(path, labels=["food", "law"]), table(), "each of its labels"),
        (lambda path: rewrite(path, scale=torch.nan), table(), "unit direction"),
        (lambda path: None, table(width=12), "8 entries, and a layer 12"),
        (lambda path: None, llama(), "Unknown layer '0'"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(spoil, model, message, tmp_path):
    Anchor(table(), "0", "food").save(tmp_path)
    spoil(tmp_path / "anchor.safetensors")
    with pytest.raises(InputError, match=message):
        Anchor.load(tmp_path, model)


def test_a_file_never_names_code_to_import(tmp_path):
    Anchor(table(), "0", "food", "uws_crop.policies:enough").save(tmp_path / "a.safetensors")
    assert b"uws_crop.policies" not in (tmp_path / "a.safetensors").read_bytes()
    rewrite(tmp_path / "a.safetensors", policy="uws_crop.policies:enough")
    mask = torch.ones(2, 5)
    visits = weigh_spans([[(0, 5, "food")], []], mask).visits

    def loss(**options):
        anchor = Anchor.load(tmp_path / "a.safetensors", table(), **options)
        with anchor.watch() as states:
            anchor.model(IDS)
        return anchor.loss(states, visits, mask)

    assert loss(policy="enough") > 0
    with pytest.raises(InputError, match="policy of your own"):
        loss()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda anchor: anchor.suppress("fod"), "not anchored"),
        (lambda anchor: anchor.steer("food", float("nan")), "finite"),
        (lambda anchor: anchor.read([1, 2]), r"Give \[batch, time\]"),
        (lambda anchor: anchor.read("Soup."), "Give token ids"),
        (lambda anchor: anchor.read({"input_ids": IDS}), "Give token ids"),
        (lambda anchor: anchor.check(make_corpus([{"text": "Soup.", "label": "food"}]), 4), "corpus.tape"),
        (lambda anchor: Windows(make_corpus([{"text": "Soup.", "label": "food"}]), 4), "corpus.tape"),
        (lambda anchor: shaded_text(anchor, "a", "food", layer=1), "cannot be 1"),
    ],
)
def test_bad_arguments_are_refused(attempt, message):
    with pytest.raises(InputError, match=message):
        attempt(Anchor(table(), "0", "food"))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


@given(st.lists(st.sampled_from(["<i>", '"', "&lt;", "$x$", "`", "{{ 1 }}", "🍵", "é", "a", " ", "\n"])).map("".join))
def test_a_shaded_text_stays_text(text):
    label = "<i>$food$</i>"
    html = shaded_text(Anchor(table(), "0", label), text, label).data
    page = Page(html)
    assert set(page.tags) == {"div", "b", "span"} and label in page.text and page.text.endswith(text)
    assert not {"$", "`", "\n"} & set(html)


def test_each_piece_has_its_own_tokens_cosine():
    anchor = Anchor(table(), "0", ["law", "food"])
    by_byte = anchor.read([list("aé".encode())])[1, 0, 0].tolist()
    assert text_cosines(anchor, "aé", "food", None, -1) == [("a", by_byte[0]), ("é", max(by_byte[1:]))]


def test_a_model_with_a_vocabulary_of_its_own_is_not_shaded_by_bytes():
    model = table()
    model.config = SimpleNamespace(vocab_size=50_000)
    with pytest.raises(InputError, match="tokenizer"):
        shaded_text(Anchor(model, "0", "food"), "a", "food")
