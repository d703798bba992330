"""The built-in losses against Hugging Face's own, one unpadded row at a time."""

import json

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from uws_crop.filtering.config import Filter
from uws_crop.filtering.layout import check_data
from uws_crop.filtering.models import scored_model
from uws_crop.filtering.rows import Rows
from uws_crop.filtering.task import STATUSES
from uws_crop.filtering.tasks import make_task
from uws_crop.lab.errors import InputError

WORDS = {word: n for n, word in enumerate(["?", "<s>", "</s>", *"abcdef"])}
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 10}
SIZES |= {"vocab_size": len(WORDS), "bos_token_id": 1, "eos_token_id": 2}
CLASSES = {"id2label": {0: "bad", 1: "fair", 2: "good"}, "label2id": {"bad": 0, "fair": 1, "good": 2}}


def saved(model, folder, template="<s> $A"):
    words = Tokenizer(models.WordLevel(WORDS, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return saved(hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES)), tmp_path_factory.mktemp("gpt2"))


@pytest.fixture
def task_for(tmp_path):
    def make(records, **parameters):
        data = tmp_path / "rows.jsonl"
        data.write_text("\n".join(map(json.dumps, records)))
        config = Filter(data=data, basis="unused", **parameters)
        model = scored_model(config)
        return make_task(config, check_data(config), [Rows(data)], model, tmp_path), model

    return make


def statuses(task):
    return [STATUSES[status] for status in task.status]


def ids(text):
    return torch.tensor([[WORDS[word] for word in text.split()]])


def test_causal_lm(task_for, gpt2):
    texts = ["a b c", "f", "a b c d e f a b c d e f", "", None]
    task, model = task_for([{"text": text} for text in texts], model=gpt2)
    assert statuses(task) == ["whole", "whole", "truncated", "empty", "empty"]
    rows = [ids(f"<s> {text}")[:, :10] for text in texts[:3]]
    torch.testing.assert_close(task.loss_fn(model, [0, 1, 2]), torch.stack([model(x, labels=x).loss for x in rows]))


def test_completion_only(task_for, gpt2):
    pairs = [("a b", "c d"), ("", "e"), ("a b c", "d e f"), ("a b c d", "e"), ("a", " ")]
    records = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    task, model = task_for(records, model=gpt2, loss="completion", max_length=5)
    assert statuses(task) == ["whole", "whole", "truncated", "cut to nothing", "empty"]
    expected = []
    for prompt, completion in pairs[:3]:
        inputs = ids(f"<s> {prompt} {completion}")[:, :5]
        expected.append(
            model(inputs, labels=inputs.where(torch.arange(inputs.shape[1]) > len(prompt.split()), -100)).loss
        )
    torch.testing.assert_close(task.loss_fn(model, [0, 1, 2]), torch.stack(expected))
    with pytest.raises(InputError, match="Raise `max_length`"):
        task_for(records[2:], model=gpt2, loss="completion", max_length=2)


@pytest.mark.parametrize("family", ["Bert", "GPT2"])
def test_text_classification(task_for, tmp_path, family):
    model = hf.AutoModelForSequenceClassification.from_config(getattr(hf, f"{family}Config")(**SIZES, **CLASSES))
    end = " </s>" if family == "Bert" else ""
    folder = saved(model.eval(), tmp_path / "model", f"<s> $A{end}")
    records = [{"text": "a", "label": " Good"}, {"text": "b c", "label": 1.0}, {"text": "a b c d e f", "label": "0"}]
    task, loaded = task_for(records, model=folder, loss="classification", max_length=4)
    seen = [f"<s> a{end}", f"<s> b c{end}", f"<s> a b{end or ' c'}"]
    expected = F.cross_entropy(
        torch.cat([model(ids(text)).logits for text in seen]), torch.tensor([2, 1, 0]), reduction="none"
    )
    torch.testing.assert_close(task.loss_fn(loaded, [0, 1, 2]), expected)
    with pytest.raises(InputError, match=r"line 1 has the label '3'.*0 to 2, or by name `bad`"):
        task_for([{"text": "a", "label": 3}], model=folder, loss="classification")


@pytest.mark.parametrize("columns", ["x*", "x1,X2,x3", "vector", "*1,rest"])
def test_numbers_classification(task_for, columns):
    records = [{"id": 5, "x1": 1, "x2": "2.5", "x3": -1, "vector": [1, 2.5, -1], "rest": [2.5, -1], "label": 2}]
    options = {"model": "torch.nn:PReLU", "loss": "classification", "feature_columns": columns}
    task, model = task_for(records, **options)
    assert task.loss_fn(model, [0]).item() == pytest.approx(-torch.tensor([1, 2.5, -0.25]).log_softmax(0)[2].item())
    with pytest.raises(InputError, match="line 2 has None in"):
        task_for([*records, dict.fromkeys(records[0])], **options)


def test_a_row_with_no_label_has_nothing_to_score(task_for):
    records = [{"x": [1, 2, 3], "label": label} for label in (2, -1, None)]
    task, _ = task_for(records, model="torch.nn:PReLU", loss="classification", feature_columns="x")
    assert statuses(task) == ["whole", "unlabelled", "unlabelled"]


def test_an_adapter_is_merged_into_its_base(task_for, gpt2, tmp_path):
    lora = peft.LoraConfig(
        r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False, task_type="CAUSAL_LM"
    )
    adapted = peft.get_peft_model(hf.GPT2LMHeadModel.from_pretrained(gpt2), lora).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    task, model = task_for([{"text": "a b"}], model=tmp_path / "adapter")
    torch.testing.assert_close(task.loss_fn(model, [0])[0], adapted(ids("<s> a b"), labels=ids("<s> a b")).loss)


def test_a_model_that_would_give_meaningless_scores_is_refused(task_for, gpt2, tmp_path):
    records = [{"text": "a b", "label": 0}]
    with pytest.raises(InputError, match=r"no weights for `score\.weight`"):
        task_for(records, model=gpt2, loss="classification")
    masked = hf.BertForMaskedLM(hf.BertConfig(**SIZES, initializer_range=0.5))
    with pytest.raises(InputError, match="needs a causal language model"):
        task_for(records, model=saved(masked, tmp_path / "bert"))
    with pytest.raises(InputError, match="the id 98, and the model knows 9"):
        task_for(records, model=gpt2, tokenizer="builtins:str.encode")
    hf.GPT2LMHeadModel.from_pretrained(gpt2).save_pretrained(tmp_path / "bare")
    with pytest.raises(InputError, match="`tokenizer`"):
        task_for(records, model=tmp_path / "bare")
    with pytest.raises(InputError, match="line 2 has a list in `text`"):
        task_for([{"text": "a"}, {"text": [{"role": "user"}]}], model=gpt2)
    with pytest.raises(InputError, match="line 1 holds messages, but the tokenizer has no chat template"):
        task_for([{"messages": [{"role": "assistant", "content": "a"}]}], model=gpt2)
