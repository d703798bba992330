"""The language, vision, shift and diverse studies at toy size, and the learning curves that they share."""

import gzip
import math
import random
import struct
import time
from dataclasses import replace
from itertools import count, islice

import numpy as np
import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

from uws_crop.lab.errors import InputError
from uws_crop.lab.sweeps.study import find_study
from uws_crop.studies import diverse, language
from uws_crop.studies.shared.trials import claims as trial_claims
from uws_crop.studies.shared.trials import selection
from uws_crop.studies.shared.trials.training import FlippedLabels, Trial, in_batches, shuffled
from uws_crop.studies.shared.zoo.digits import split_digits
from uws_crop.studies.shared.zoo.gpt2 import load_gpt2
from uws_crop.studies.shared.zoo.mlp import accuracy, losses, mlp

TOY = {"seed": 1000, "sources": 4, "rank": 2, "source_steps": 4, "warm_up": 1, "steps": 6, "points": 2, "batch": 8}
SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
WORDS = "abcdefghijklmnopqrst"


def tiny_gpt2(folder, words=WORDS):
    tokens = Tokenizer(models.WordLevel({word: n for n, word in enumerate("?" + words)}, "?"))
    tokens.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    hf.PreTrainedTokenizerFast(tokenizer_object=tokens).save_pretrained(folder)
    hf.GPT2Model(hf.GPT2Config(**SIZES, vocab_size=21, bos_token_id=0, eos_token_id=0)).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def toys(tmp_path_factory):
    """Each study's toy settings, with tiny random models and made-up data in folders."""
    root, rng = tmp_path_factory.mktemp("toys"), random.Random(0)
    torch.manual_seed(0)
    (root / "fortunes").mkdir()
    for topic in range(6):
        texts = (" ".join(rng.choices(WORDS, k=rng.randint(4, 12))) for _ in range(20 + 4 * topic))
        (root / f"fortunes/topic{topic}").write_text("\n%\n".join(texts))
    for part in "train", "t10k":
        images = struct.pack(">4I", 0x803, 100, 28, 28) + rng.randbytes(78_400)
        (root / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        labels = struct.pack(">2I", 0x801, 100) + bytes(range(10)) * 10
        (root / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    hf.Dinov2Model(hf.Dinov2Config(**SIZES, patch_size=14)).save_pretrained(root / "dinov2")
    text = {"model": tiny_gpt2(root / "a"), "target": tiny_gpt2(root / "b"), "fortunes": str(root / "fortunes")}
    text |= {"length": 6, "vocabulary": 16, "source_passages": 8, "pool": 40, "test": 10, "transfer": 20}
    vision = {"model": str(root / "dinov2"), "fashion": str(root), "source_images": 8, "pool": 40, "test": 20}
    return {"language": TOY | text, "vision": TOY | vision, "shift": TOY, "diverse": TOY}


def untimed(result):
    return {method: [(point[0], point[2]) for point in each["curve"]] for method, each in result["methods"].items()}


@pytest.mark.parametrize("name", ["language", "vision", "shift", "diverse"])
def test_each_study_runs_and_depends_on_its_seed_alone(name, toys):
    study = find_study(name)
    records = {arm: {1000: study.run(config.but(**toys[name]))} for arm, config in study.arms.items()}
    table = trial_claims.readings(records)
    assert set(table.index.unique("method")) == {"all data", "no junk", *selection.METHODS}
    assert table.map(math.isfinite).all(axis=None)
    verdicts = study.verdicts(records)
    assert set(verdicts.arm) == set(study.arms) and set(verdicts.verdict) == {"unresolved"} and study.verdicts({}).empty
    assert all(set(claims) <= set(trial_claims.CLAIMS) for claims in study.PREDICTIONS.values())
    arm = list(study.arms)[-1]
    torch.manual_seed(5)
    assert untimed(study.run(study.arms[arm].but(**toys[name]))["result"]) == untimed(records[arm][1000]["result"])


def test_a_ranking_transfers_perfectly_to_the_same_model_only(toys):
    config = language.Language(**toys["language"])
    same, other = (language.run(config.but(target=target))["result"] for target in (config.model, config.target))
    for name in "share", "agreement", "loss":
        assert same["transfer"][name] == pytest.approx({"spearman": 1, "recall": 1}) == same["transfer_clean"][name]
        assert other["transfer"][name]["spearman"] < 0.9


def test_no_passage_is_used_twice_and_only_the_junk_is_changed(toys):
    config = language.Language(**toys["language"])
    clean, spoiled = (language.split_fortunes(load_gpt2(config.model)[1], config.but(junk=junk)) for junk in (0, 0.3))
    assert len(torch.cat([*clean.sources.values(), clean.pool, clean.test]).unique(dim=0)) == 4 * 8 + 40 + 10
    assert ((clean.pool != spoiled.pool).any(1).numpy() == (spoiled.junk != "")).all()
    assert [(spoiled.junk == kind).sum() for kind in language.JUNK] == [4, 4, 4]


def test_sizes_and_models_that_cannot_work_are_refused(toys, tmp_path):
    other = tiny_gpt2(tmp_path, WORDS[::-1])
    for name, change, cause in [
        ("language", {"pool": 500}, "too few texts"),
        ("language", {"sources": 7}, "too few texts"),
        ("language", {"length": 100}, "too few texts"),
        ("language", {"target": other}, "different tokens"),
        ("vision", {"pool": 90}, "122 images of 100"),
        ("shift", {"steps": 3}, "warm-up"),
    ]:
        study = find_study(name)
        with pytest.raises(InputError, match=cause):
            study.run(next(iter(study.arms.values())).but(**toys[name] | change))


@pytest.fixture(scope="module")
def digits():
    (theirs, clean, test), draws = split_digits(0), torch.Generator().manual_seed(0)
    start, trial = mlp(16, draws), FlippedLabels(selection.Selection(**TOY), clean, test, 0.3, draws)
    sources = [trial.trained(start, part, TOY["seed"], 150) for part in in_batches(theirs, 150)]
    return Trial(**vars(trial)), start, sources, test


def test_a_curve_is_that_of_a_plain_loop(digits):
    trial, start, sources, test = digits
    config, model = trial.config.but(steps=60, warm_up=20, keep=1), mlp(16, torch.Generator().manual_seed(0))
    curves = untimed(selection.compare(replace(trial, config=config), start, sources, None))
    assert all(curves[method] == curves["all data"] for method in selection.METHODS)  # each keeps everything
    optimiser = torch.optim.Adam(model.parameters(), config.learning_rate)
    warm_up = shuffled(torch.arange(747), 8, config.seed)
    without_junk = shuffled(torch.tensor(trial.junk == "").nonzero()[:, 0], 8, 1000 + 2**31)
    for rows, _ in [*islice(warm_up, 20), *islice(without_junk, 40)]:
        optimiser.zero_grad()
        losses(model, trial.pool.take(rows)).mean().backward()
        optimiser.step()
    assert curves["no junk"][-1] == pytest.approx((480, accuracy(model, test)))


def test_time_counts_a_methods_own_scoring_and_no_testing(digits, monkeypatch):
    trial, start, sources, _ = digits
    clock = count()  # every reading takes a second, so each timed piece of work does too
    monkeypatch.setattr(time, "process_time", lambda: next(clock))
    methods = selection.compare(replace(trial, test=lambda model: next(clock)), start, sources, None)["methods"]
    assert [point[:2] for point in methods["all data"]["curve"]] == [[0, 0], [8, 1], [8, 1], [24, 2], [48, 3]]
    assert [point[:2] for point in methods["share"]["curve"]] == [[0, 0], [8, 1], [8, 2], [24, 3], [48, 4]]


def test_detection_and_selection_point_the_same_way(digits):
    trial, start, sources, _ = digits
    result = selection.compare(trial, start, sources, start)
    auroc, kept = {row["method"]: row["auroc"] for row in result["detection"]}, result["methods"]
    assert auroc["agreement"] > 0.75 and kept["agreement"]["junk_kept"] < 15 and kept["no junk"]["junk_kept"] == 0
    assert auroc["low loss"] + auroc["high loss"] == pytest.approx(1) and 20 < kept["random"]["junk_kept"] < 40


@pytest.mark.parametrize(("sign", "verdict"), [(1, "supported"), (-1, "contradicted")])
def test_a_lead_is_paired_by_seed_and_signed(sign, verdict):
    def record(seed):
        line = np.array([[0, 0, 10 * seed], [5, 1, 10 * seed + 1], [10, 2, 10 * seed + 2]])
        methods = {method: {"curve": line.tolist()} for method in ["all data", *selection.METHODS]}
        methods["share"] = {"curve": (line + np.array([0, 0, 3 + seed / 10])).tolist()}
        return {"config": {"steps": 10, "batch": 1}, "result": {"methods": methods}}

    records = {"arm": {seed: record(seed) for seed in range(3)}}
    assert set(trial_claims.judge_selection(records, ["arm"], {("arm", "share"): []}, sign).verdict) == {verdict}
    assert set(trial_claims.judge_selection(records, ["arm"], {("arm", "agreement"): []}, sign).verdict[:-1]) == {
        "unresolved"
    }


def test_diverse_sources_get_half_the_images_or_half_the_digits():
    images, draws = split_digits(0)[0], torch.Generator().manual_seed(0)
    alike, apart = (diverse.half(images, same_task, draws).labels for same_task in (True, False))
    assert len(alike) == 300 and len(alike.unique()) == 10
    assert len(apart.unique()) == 5 and len(apart) == torch.isin(images.labels, apart).sum()
