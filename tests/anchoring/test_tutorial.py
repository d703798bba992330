import nbformat
import torch
from commands import ROOT, run
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from uws_crop.anchoring.storage import read_anchor
from uws_crop.lab.notebook.command import init


def save_toy_model(folder):
    vocabulary = {token: i for i, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
    special = {"eos_token": "<end>", "pad_token": "<end>"}
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=257, eos_token_id=256, **sizes)).save_pretrained(folder)


def test_the_tutorial_that_init_copies_runs_at_toy_size(tmp_path):
    init(tmp_path)
    (tmp_path / "uws_crop").symlink_to(ROOT / "uws_crop")
    save_toy_model(tmp_path / "toy")
    toy = "-p model_name toy -p layers model.layers.1 -p sentences 1 -p steps 4"
    run(tmp_path, f"papermill nbs/anchor.ipynb {toy}")

    header, _ = read_anchor(tmp_path / "runs/anchor")
    assert (header.labels, header.layers, header.steps) == (["food"], ["model.layers.1"], 4)
    cells = nbformat.read(tmp_path / "runs/anchor/anchor.ipynb", 4).cells
    outputs = str([cell.get("outputs") for cell in cells])
    assert "has not landed" in outputs and "AUROC" in outputs and "steer to a random direction" in outputs
