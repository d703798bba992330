"""The real models and data sets: the cut models against the whole ones, and what a loader says when it cannot load."""

import gzip
import struct
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from uws_crop.lab.errors import InputError
from uws_crop.studies.shared.zoo import dinov2, gpt2
from uws_crop.studies.shared.zoo.digits import Images, split_digits
from uws_crop.studies.shared.zoo.fashion import FASHION, read_fashion
from uws_crop.studies.shared.zoo.fortunes import FORTUNES, read_fortunes
from uws_crop.studies.shared.zoo.mnist import shrink, small_mnist
from uws_crop.studies.shared.zoo.pretrained import from_pretrained

SIZES = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2, "initializer_range": 0.5}


@pytest.fixture(scope="module")
def whole():
    torch.manual_seed(0)
    return hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES, vocab_size=12, n_positions=8)).eval()


@given(st.integers(1, 3), st.integers(1, 12), st.lists(st.integers(2, 9), min_size=1, max_size=3), st.integers(0, 99))
def test_a_cut_gpt2_has_the_whole_models_loss_on_each_unpadded_row(whole, trained, size, lengths, seed):
    draws = torch.Generator().manual_seed(seed)
    tokens, kept = torch.randint(12, [len(lengths), 9], generator=draws), torch.randperm(12, generator=draws)[:size]
    passages = gpt2.Prefix(whole.transformer, kept, trained)(tokens, torch.arange(9) < torch.tensor(lengths)[:, None])
    found = gpt2.passage_losses(gpt2.Tail(whole.transformer, kept, trained), passages)
    for row, length, loss in zip(tokens, lengths, found, strict=True):
        logits = whole(row[None, : length - 1]).logits[0]
        each = [at[kept].logsumexp(0) - at[to] for at, to in zip(logits, row[1:length], strict=True) if to in kept]
        assert loss.item() == pytest.approx((sum(each) / len(each)).item() if each else 0, abs=1e-4)


def test_distilgpt2_from_the_hub_survives_the_cut_and_has_no_dropout():
    model, tokenizer = gpt2.load_gpt2()
    tokens = torch.tensor([tokenizer("Fortune favours the bold, and the bold favour fortune.").input_ids])
    kept = gpt2.commonest(tokens, 5)
    expected = model(tokens[:, :-1]).last_hidden_state @ model.wte.weight[kept].T
    torch.testing.assert_close(gpt2.Tail(model, kept).train()(gpt2.Prefix(model, kept)(tokens).hidden), expected)


def test_gpt2_refuses_what_it_cannot_do(whole):
    assert gpt2.commonest(torch.tensor([7, 3, 7, 5, 1, 5]), 3).tolist() == [5, 7, 1]
    with pytest.raises(InputError, match="has 3 blocks"):
        gpt2.Tail(whole.transformer, torch.arange(3), trained=4)
    with pytest.raises(InputError, match="at most 8 tokens"):
        gpt2.Prefix(whole.transformer, torch.arange(3))(torch.zeros(1, 10, dtype=torch.long))


def test_a_folder_must_hold_the_right_model_as_safetensors(whole, tmp_path):
    whole.save_pretrained(tmp_path)
    assert torch.equal(from_pretrained(str(tmp_path), "gpt2").wte.weight, whole.transformer.wte.weight)
    with pytest.raises(InputError, match="Give a dinov2 model"):
        from_pretrained(str(tmp_path), "dinov2")
    with pytest.raises(InputError, match="holds no tokenizer"):
        gpt2.load_gpt2(str(tmp_path))
    (tmp_path / "model.safetensors").unlink()
    torch.save(whole.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="safetensors"):
        from_pretrained(str(tmp_path), "gpt2")


def test_a_cut_dinov2_is_hugging_faces_classifier():
    whole = hf.Dinov2ForImageClassification(hf.Dinov2Config(**SIZES, patch_size=14, num_labels=10)).eval()
    images, cut = Images(torch.rand(5, 28, 28), torch.arange(5)), dinov2.Classifier(whole.dinov2)
    cut.head = whole.classifier
    mean, deviation = (
        torch.tensor(each).view(3, 1, 1)
        for each in (hf.image_utils.IMAGENET_DEFAULT_MEAN, hf.image_utils.IMAGENET_DEFAULT_STD)
    )
    expected = whole((images.pixels[:, None] - mean) / deviation).logits
    torch.testing.assert_close(cut(dinov2.encode(whole.dinov2, images, 28, batch=2).pixels), expected)
    with pytest.raises(InputError, match="patches of 14"):
        dinov2.encode(whole.dinov2, images, 30)


def test_fortunes_read_the_same_however_they_were_saved(tmp_path):
    (tmp_path / "law").write_bytes(b"\xef\xbb\xbf%\r\nOne\r\n  two\r\n% \r\n\r\n%\r\n_\bT_\bhree")
    (tmp_path / "law.dat").write_bytes(b"\xff\x00")
    (tmp_path / "off").mkdir()
    assert read_fortunes(tmp_path) == {"law": ["One two", "Three"]}
    (tmp_path / "art").write_bytes("café".encode("latin-1"))
    with pytest.raises(InputError, match="art is not UTF-8"):
        read_fortunes(tmp_path)


def test_loaders_name_the_package_that_is_missing(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="apt-get install fortunes"):
        read_fortunes(tmp_path / "absent")
    with pytest.raises(InputError, match="apt-get install dataset-fashion-mnist"):
        read_fashion("train", tmp_path)
    monkeypatch.setitem(sys.modules, "mlxtend.data", None)
    with pytest.raises(InputError, match=r"uws-crop\[studies\]"):
        small_mnist.__wrapped__()


IMAGES = gzip.compress(struct.pack(">4I", 0x803, 2, 1, 1) + bytes(2))


@pytest.mark.parametrize(
    "content",
    [b"", b"<html>", IMAGES[:-9], gzip.compress(gzip.decompress(IMAGES)[:-1], mtime=0), IMAGES],
    ids=["empty", "a page", "cut after zipping", "cut before zipping", "fewer than the labels"],
)
def test_damaged_fashion_files_are_refused(content, tmp_path):
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(content)
    (tmp_path / "t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(struct.pack(">2I", 0x801, 3) + bytes(3)))
    with pytest.raises(InputError, match="Install Fashion-MNIST"):
        read_fashion("t10k", tmp_path)


@pytest.mark.skipif(not Path(FORTUNES).is_dir(), reason="needs Debian's fortunes")
def test_debians_fortunes():
    topics = read_fortunes()
    texts = [text for each in topics.values() for text in each]
    assert list(topics) == sorted(topics) and {"law", "perl"} < topics.keys() and len(set(texts)) == len(texts) > 10_000


@pytest.mark.skipif(not Path(FASHION).is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_debians_fashion_mnist():
    pixels, labels = read_fashion("t10k")
    assert pixels.shape == (10_000, 28, 28) and pixels.max() == 1 and labels.bincount().tolist() == [1000] * 10


@given(st.integers(1, 20), st.integers(1, 20), st.integers(0, 8), st.integers(0, 8))
def test_a_digit_shrinks_the_same_wherever_it_stands(height, width, top, left):
    ink = torch.rand(height, width, generator=torch.Generator().manual_seed(top))
    ink[0, 0] = 1
    assert torch.equal(shrink(torch.nn.functional.pad(ink, (left, 8 - left, top, 8 - top))), shrink(ink))


def test_mnist_takes_the_form_of_the_digits():
    mnist, digits = small_mnist(), split_digits(0)[1]
    assert mnist.labels.bincount().tolist() == [500] * 10 and set((16 * mnist.pixels).unique().tolist()) == {*range(17)}
    ours, theirs = (torch.stack([it.pixels[it.labels == k].mean(0) for k in range(10)]) for it in (mnist, digits))
    assert torch.cdist(ours, theirs).argmin(1).eq(torch.arange(10)).sum() >= 9  # MNIST's ones are thin, and slant
