"""Character offsets become the right tokens, whatever the text and the tokenizer."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

import uws_crop.corpus
from uws_crop.corpus import make_corpus
from uws_crop.corpus.tokenizers import _IS_SPACE
from uws_crop.lab.errors import InputError

PIECES = ["tea", "café", "cafe\u0301", "🙂", "👩‍🔬", "漢字", "ﬁ", " ", "  ", "\r\n", "\n", "\u00a0", ".", "\x00"]
KINDS = ["gpt2", "roberta", "bert", "llama"]


@cache
def tiny(kind):
    """A tokenizer that treats offsets and special tokens as its namesake does."""
    own, special = Tokenizer(models.BPE(unk_token="<unk>")), ["<s>", "</s>", "<unk>"]
    if kind == "bert":
        own.normalizer, own.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
        own.post_processor = processors.BertProcessing(("</s>", 1), ("<s>", 0))
    elif kind == "llama":
        own.normalizer, own.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
        own.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    else:
        own.pre_tokenizer, own.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        if kind == "roberta":
            own.post_processor = processors.RobertaProcessing(("</s>", 1), ("<s>", 0), add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    own.train_from_iterator(["tea café tea café."], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=own, eos_token="</s>")


@st.composite
def documents(draw):
    text = "".join(draw(st.lists(st.sampled_from(PIECES), max_size=8)))
    edges = st.lists(st.integers(0, len(text)), min_size=2, max_size=2, unique=True).map(sorted)
    spans = draw(st.lists(edges, max_size=4)) if text else []
    return {"text": text, "label": draw(st.sampled_from([None, "page"])), "spans": [[*span, "part"] for span in spans]}


def spans_of(corpus):
    tape = corpus.tape
    return sorted(zip(tape.start.tolist(), tape.end.tolist(), (corpus.labels[i] for i in tape.label), strict=True))


def texts_of(corpus):
    return [corpus.tokenizer.decode(corpus.tape.tokens[start:end]) for start, end, _ in spans_of(corpus)]


@given(st.lists(documents(), min_size=1, max_size=5), st.booleans(), st.sampled_from([70, 2**20]))
def test_bytes_hold_exactly_the_spans_text(rows, separate, batch):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(uws_crop.corpus, "_BATCH", batch)
        corpus = make_corpus(rows, separate=separate)
    expected = [row["text"][start:end] for row in rows for start, end, _ in row["spans"]]
    assert sorted(texts_of(corpus)) == sorted(expected + [row["text"] for row in rows if row["label"] and row["text"]])
    pages = [corpus.tape.tokens[corpus.bounds[i] : corpus.bounds[i + 1]].tobytes() for i in range(len(rows))]
    assert pages == [row["text"].encode() + b"\n" * separate for row in rows]


def belongs(text, token, start, end):
    shared, own = text[max(start, token[0]) : min(end, token[1])], text[slice(*token)]
    return token[0] < end and token[1] > start and bool(shared.strip() or not own.strip())


@pytest.mark.parametrize("kind", KINDS)
@given(rows=st.lists(documents(), min_size=1, max_size=4))
def test_a_loop_over_tokens_finds_the_same_spans(kind, rows):
    tokens, spans, tokenless = [], [], []
    for number, row in enumerate(rows):
        found = tiny(kind)(row["text"], return_offsets_mapping=True, return_special_tokens_mask=True)
        plain = [i for i, special in enumerate(found.special_tokens_mask) if not special]
        inside = [
            ([i for i in plain if belongs(row["text"], found.offset_mapping[i], *span[:2])], "part")
            for span in row["spans"]
        ]
        for own, label in inside + [(plain, "page")] * bool(row["label"]):
            if own:
                spans.append((len(tokens) + own[0], len(tokens) + own[-1] + 1, label))
            else:
                tokenless.append(number)
        tokens += found.input_ids + [1] * (kind in ("gpt2", "llama"))
    corpus = make_corpus(rows, tiny(kind))
    assert corpus.tape.tokens.tolist() == tokens
    assert (spans_of(corpus), corpus.tokenless.tolist()) == (sorted(spans), tokenless)


def test_gpt2_on_the_awkward_cases():
    text = "Café au lait 🙂\r\nnext  line"
    parts = ["Café ", "au", "🙂", "\r\n", "next", " line"]
    spans = [[text.index(part), text.index(part) + len(part), "x"] for part in parts]
    spans[1] = {"start": 5, "end": 12, "label": "x", "evidence": [8, 12]}
    corpus = make_corpus([{"text": text, "spans": spans}], "distilbert/distilgpt2")
    assert texts_of(corpus) == ["Café", " au lait", " 🙂", "\r\n", "next", " line"]
    first, last = corpus.tape.start[1] + corpus.tape.evidence[1]
    assert corpus.tokenizer.decode(corpus.tape.tokens[first : last + 1]) == " lait"
    assert corpus.has_evidence.tolist() == [False, True, False, False, False, False]


def test_a_saved_truncation_neither_applies_nor_is_disturbed(tmp_path):
    own = tiny.__wrapped__("gpt2")
    own("tea", truncation=True, max_length=4, padding="max_length" if own.pad_token else False)
    own.save_pretrained(tmp_path)
    for tokenizer in own, tmp_path:
        assert make_corpus([{"text": " tea" * 20, "label": "x"}], tokenizer).tape.length.tolist() == [20]
    assert own.backend_tokenizer.truncation["max_length"] == 4


def test_a_tokenizer_with_no_offsets_is_refused():
    with pytest.raises(InputError, match="does not say where its tokens are"):
        make_corpus([{"text": "tea", "label": "x"}], ByT5Tokenizer())


def test_the_table_of_spaces_is_pythons():
    codes = np.arange(0x110000)
    assert _IS_SPACE.take(codes, mode="clip").tolist() == [chr(code).isspace() for code in codes.tolist()]
