"""A row's tokens are those that training would see."""

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from uws_crop.filtering.config import Filter
from uws_crop.filtering.labelled import INPUTS
from uws_crop.filtering.layout import check_data
from uws_crop.filtering.models import load_encoder
from uws_crop.filtering.rows import Rows
from uws_crop.filtering.task import outputs_of
from uws_crop.filtering.tokens import ANSWER, encode_pairs, encode_texts

PIECES = ["<unk>", "<s>", "</s>", "▁", "a", "b", "=", "▁a", "▁b"]
SIZES = {"vocab_size": len(PIECES), "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 12}


def sentencepiece(folder, template):
    pieces = Tokenizer(models.BPE({piece: n for n, piece in enumerate(PIECES)}, [("▁", "a"), ("▁", "b")]))
    pieces.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    pieces.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=pieces, bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained(folder)
    return tokenizer


def encoder_in(folder):
    return load_encoder(Filter(data="unused", model="unused", tokenizer=folder), None)


@pytest.mark.parametrize("template", ["$A", "<s> $A", "<s> $A </s>"])
def test_templated_text_gets_no_more_special_tokens(tmp_path, template):
    tokenizer, chat = sentencepiece(tmp_path, template), [{"role": "user", "content": "a b"}]
    tokenizer.chat_template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }} {% endfor %}"
    chatted, plain = encode_texts([tokenizer.apply_chat_template(chat, tokenize=False), "a b"], encoder_in(tmp_path))
    assert (chatted.ids, plain.ids) == (
        tokenizer.apply_chat_template(chat, return_dict=False),
        tokenizer("a b").input_ids,
    )


@pytest.mark.parametrize(
    ("template", "prompt", "completion", "unscored", "scored"),
    [
        ("<s> $A", "a=", "b", "<s> ▁a =", "b"),
        ("<s> $A", "a", "=b", "<s> ▁a", "= b"),
        ("<s> $A", "a ", "b", "<s> ▁a", "▁b"),
        ("<s> $A", "<s>a", " b", "<s> a", "▁b"),
        ("<s> $A </s>", "a", " b", "<s> ▁a", "▁b </s>"),
        ("<s> $A </s>", "a", " b</s>", "<s> ▁a", "▁b </s>"),
        ("<s> $A </s>", "", "b", "<s>", "▁b </s>"),
        ("$A </s>", "a", " b", "▁a", "▁b </s>"),
    ],
)
def test_nothing_comes_between_a_prompt_and_its_completion(tmp_path, template, prompt, completion, unscored, scored):
    sentencepiece(tmp_path, template)
    [row] = encode_pairs([(prompt, completion)], encoder_in(tmp_path))
    pieces, start = [PIECES[token] for token in row.ids], row.roles.index(ANSWER)
    assert (pieces[:start], pieces[start:]) == (unscored.split(), scored.split())


def llama(pad):
    return hf.LlamaForSequenceClassification(hf.LlamaConfig(**SIZES, pad_token_id=pad))


def gemma(pad):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.Gemma3Config(text_config=SIZES | {"pad_token_id": pad}, vision_config=vision)
    return hf.Gemma3ForSequenceClassification(config)


@pytest.mark.parametrize("pad", [None, -1, 0, 2])
@pytest.mark.parametrize("make", [llama, gemma])
def test_padding_changes_no_rows_logits(tmp_path, make, pad):
    tokenizer, model, texts = sentencepiece(tmp_path, "<s> $A </s>"), make(pad).eval(), ["a", "b a b"]
    alone = torch.cat([model(torch.tensor([tokenizer(text).input_ids])).logits for text in texts])
    (data := tmp_path / "rows.csv").write_text("text,label\n" + "".join(f"{text},0\n" for text in [*texts, "a " * 20]))
    config = Filter(data=data, model="unused", tokenizer=tmp_path)
    inputs = INPUTS["text"](config, check_data(config), [Rows(data)], model, tmp_path)
    torch.testing.assert_close(outputs_of(model, *inputs.batch(model, [0, 1])), alone)
    assert inputs.lengths[2] == 12
