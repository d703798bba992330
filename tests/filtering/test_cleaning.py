"""The cleaner, on pools whose wrong rows we know."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from scipy.stats import norm
from sklearn.datasets import load_diabetes, make_classification
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn
from transformers import BertConfig, BertForSequenceClassification, GPT2Config, GPT2LMHeadModel

from uws_crop.filtering.cleaning import (
    Embedded,
    Labelled,
    Paired,
    answer_losses,
    find_wrong_rows,
    judge_rows,
    pieces,
    score_rows,
)
from uws_crop.filtering.cleaning.cut import find_cut, wrong_share
from uws_crop.filtering.cleaning.heads import apply_head, fit_head, held_out_heads, with_nearness
from uws_crop.filtering.cleaning.sources import fine_tune, trained_weights
from uws_crop.lab.errors import InputError

KINDS = pytest.mark.parametrize("kind", [Labelled, Embedded])


def clusters(true, gap=5.0, seed=0):
    torch.manual_seed(seed)
    return torch.randn(len(true), 12) + gap * torch.eye(12)[true]


def read(x, model, rows):
    return model(x[rows])


def setting(kind, x, labels):
    model = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, int(labels.max()) + 1))
    return model if kind is Labelled else nn.Identity(), kind(partial(read, x), labels)


def spoiled(share, shift=None, rows=1500, classes=5):
    true = torch.arange(rows) % classes
    x, wrong = clusters(true), torch.rand(rows) < share
    others = (true + (shift or torch.randint(1, classes, true.shape))) % classes
    return x, others.where(wrong, true), true.numpy(), wrong.numpy()


@KINDS
@pytest.mark.parametrize(("share", "shift"), [(0.05, None), (0.4, None), (0.3, 1)])
def test_wrong_labels_are_found_and_mended(kind, share, shift):
    x, labels, true, wrong = spoiled(share, shift)
    verdict = find_wrong_rows(*setting(kind, x, labels))
    assert f1_score(wrong, verdict.wrong) > 0.85
    assert (verdict.suggested == true)[verdict.wrong & wrong].mean() > 0.95
    assert (verdict.suggested == labels.numpy())[verdict.kept].all()
    assert not shift or set(verdict.confusions) == {(c, (c + 1) % 5) for c in range(5)}


@KINDS
@pytest.mark.parametrize("gap", [0.5, 1.0, 1.5, 2.0, 3.0, 5.0])
@pytest.mark.parametrize("classes", [2, 5, 10])
def test_a_clean_pool_is_left_alone_however_hard_it_is(kind, gap, classes):
    true = torch.arange(2000) % classes
    assert find_wrong_rows(*setting(kind, clusters(true, gap), true)).wrong.mean() <= 0.02


@KINDS
def test_a_model_that_cannot_tell_drops_nothing_and_says_so(kind):
    x, labels, _, _ = spoiled(0.2)
    verdict = find_wrong_rows(*setting(kind, torch.randn_like(x), labels))
    assert (verdict.outcome, len(verdict.dropped)) == ("cannot tell", 0) and "cannot be told" in str(verdict)


@KINDS
@pytest.mark.parametrize("learnable", [True, False])
def test_rare_classes_keep_their_rows_in_a_noisy_pool(kind, learnable):
    x, labels, _, wrong = spoiled(0.2)
    rare = torch.tensor([6] * 30 + [7])  # and no row has the label 5
    more = clusters(rare if learnable else torch.arange(31) % 5, seed=1)
    verdict = find_wrong_rows(*setting(kind, torch.cat([x, more]), torch.cat([labels, rare])))
    assert verdict.wrong[-31:-1].mean() <= 0.25 and not verdict.wrong[-1]
    assert f1_score(wrong, verdict.wrong[:-31]) > 0.8


@pytest.mark.parametrize("common", [0.96, 0.9])
@pytest.mark.parametrize("seed", [0, 1, 8, 14, 22])
def test_a_clean_rare_class_with_several_clusters_keeps_its_rows(common, seed):
    x, labels = make_classification(2000, 10, n_informative=5, weights=[common], flip_y=0, random_state=seed)
    verdict = find_wrong_rows(*setting(Embedded, torch.tensor(x), labels))
    assert verdict.wrong[labels == 1].mean() <= 1 / 8 and verdict.wrong.mean() <= 0.02


@pytest.mark.parametrize(("classes", "clusters_each"), [(2, 2), (4, 3)])
def test_clean_classes_of_several_clusters_keep_their_rows(classes, clusters_each):
    shape = {"n_informative": 5, "n_classes": classes, "n_clusters_per_class": clusters_each}
    for seed in range(8):
        x, labels = make_classification(2000, 10, flip_y=0, random_state=seed, **shape)
        assert find_wrong_rows(*setting(Embedded, torch.tensor(x), labels)).wrong.mean() <= 0.02


@pytest.mark.parametrize("threshold", [100, 140, 200, 250])
def test_two_clean_classes_that_a_model_half_knows_keep_their_rows(threshold):
    x, progress = load_diabetes(return_X_y=True)
    assert find_wrong_rows(*setting(Embedded, torch.tensor(x), progress > threshold)).wrong.mean() <= 0.02


def test_wrong_labels_are_found_beside_a_rare_class():
    found = []
    for seed in range(10):
        x, true = make_classification(2000, 10, n_informative=5, weights=[0.9], flip_y=0, random_state=seed)
        wrong = np.random.default_rng(seed).random(2000) < 0.1
        found.append(f1_score(wrong, find_wrong_rows(*setting(Embedded, torch.tensor(x), true ^ wrong)).wrong))
    assert np.mean(found) > 0.6


def test_a_rare_class_that_is_left_whole_is_named_and_no_all_clear_is_given():
    true = torch.tensor([0] * 1900 + [1] * 100)
    labels = true.index_fill(0, torch.arange(20), 1)
    verdict = find_wrong_rows(*setting(Embedded, clusters(true, gap=8.0), labels), names=["usual", "odd"])
    assert (verdict.outcome, verdict.sheltered) == ("cannot tell", [1]) and "hard rows: `odd`" in str(verdict)


def test_a_label_that_the_model_is_sure_of_is_ranked_and_never_dropped():
    random, true = np.random.default_rng(0), np.arange(200) % 4
    x = torch.tensor(random.normal(size=(200, 400)) + 5 * random.normal(size=(4, 400))[true])
    wrong = np.arange(200) < 24
    verdict = find_wrong_rows(*setting(Embedded, x, (true + wrong * random.integers(1, 4, 200)) % 4))
    assert len(np.unique(verdict.scores)) == 200 and verdict.scores[verdict.wrong].min() >= np.log(2)
    assert f1_score(wrong, verdict.wrong) > 0.8


def test_the_verdict_names_classes():
    x, labels, _, _ = spoiled(0.3, shift=1)
    labels[7] = 5
    verdict = find_wrong_rows(*setting(Embedded, x, labels), names=[*"abcde", "typo"])
    assert f"{verdict.confusions[0, 1]} rows labelled `b` look like `a`" in str(verdict)
    assert verdict.too_rare == [5] and "too few rows to judge, and perhaps misspelt: `typo`." in str(verdict)


@pytest.mark.parametrize("seed", range(5))
def test_a_lone_label_is_named_and_never_suggested(seed):
    random, true = np.random.default_rng(seed), np.arange(400) % 5
    x = torch.tensor(random.normal(size=(400, 300)) + random.normal(size=(5, 300))[true] / 4)
    labels = (true + (np.arange(400) < 40) * random.integers(1, 5, 400)) % 5
    labels[-1] = 5
    verdict = find_wrong_rows(*setting(Embedded, x, labels))
    assert verdict.too_rare == [5] and verdict.wrong.sum() > 20 and 5 not in verdict.suggested[:-1]
    assert (verdict.suggested != labels)[verdict.wrong].all()


def judged(own, planted):
    return judge_rows({"score": own, "planted": planted, "group": np.zeros(1000, int), "trusted": np.zeros(1000, bool)})


def test_a_count_that_runs_low_does_not_leave_a_cut_among_the_errors():
    planted = np.linspace(5, 15, 1000)
    errors = np.concatenate([np.linspace(5, 11, 20), np.linspace(11, 12.4, 60), np.linspace(12.6, 15, 20)])
    own = np.append(np.linspace(-3, 3, 900), errors)
    assert f1_score(np.arange(1000) >= 900, judged(own, planted).wrong) > 0.95


def test_a_count_that_runs_high_does_not_take_right_rows_across_a_gap():
    own = np.repeat([0.0, 1, 8, 9], [800, 100, 40, 60])  # a large file may repeat a few rows many times
    planted = np.repeat([0.0, 8, 9], [60, 440, 500])
    assert find_cut(own, planted, share=0.11).at == 8


@pytest.mark.parametrize("seed", range(3))
def test_the_cut_is_the_best_by_brute_force(seed):
    random = np.random.default_rng(seed)
    own, planted = random.integers(0, 12, 200) ** 2 / 9, random.normal(12, 3, 150)
    gains = {at: 2.5 * 0.3 * (planted >= at).mean() - (own >= at).mean() for at in [np.inf, *own]}
    assert find_cut(own, planted, 0.3).at == max(gains, key=gains.get)


def test_a_rejected_cut_is_no_all_clear_if_many_rows_seem_wrong():
    normal = norm.ppf(np.linspace(0.001, 0.999, 1000))
    verdict = judged(1.2 * normal, 1.8 + normal)
    assert verdict.auroc > 0.85 and verdict.outcome == "cannot tell" and "may still be wrong" in str(verdict)


def test_a_small_network_does_not_learn_wrong_pairs_by_heart():
    torch.manual_seed(0)
    x = torch.randn(200, 6)
    y, wrong = x @ torch.randn(6, 4) / 3, np.arange(200) < 30
    y[wrong] = y[wrong].roll(1, 0)
    model = nn.Sequential(nn.Linear(6, 128), nn.ReLU(), nn.Linear(128, 4))
    pool = Paired(lambda model, inputs, targets: (model(x[inputs]) - y[targets]).square().sum(1), 200)
    assert f1_score(wrong, find_wrong_rows(model, pool).wrong) > 0.8


@pytest.mark.parametrize("scale", [0.1, 255.0])
def test_the_default_rate_suits_inputs_of_any_scale(scale):
    x, labels, _, wrong = spoiled(0.2)
    assert f1_score(wrong, find_wrong_rows(*setting(Labelled, scale * x, labels)).wrong) > 0.85


@KINDS
def test_trusted_rows_clean_a_pool_that_is_mostly_wrong(kind):
    x, labels, true, wrong = spoiled(0.7)
    labels[:200], wrong[:200] = torch.from_numpy(true[:200]), False
    verdict = find_wrong_rows(*setting(kind, x, labels), trusted=range(200))
    assert f1_score(wrong, verdict.wrong) > 0.9 and not verdict.wrong[:200].any()


def regression(share):
    torch.manual_seed(0)
    x = torch.randn(1000, 6)
    y, wrong = x @ torch.randn(6, 4) / 3 + torch.randn(1000, 4) / 10, np.arange(1000) < 1000 * share
    y[wrong] = y[wrong].roll(1, 0)
    return nn.Linear(6, 4), lambda model, inputs, targets: (model(x[inputs]) - y[targets]).square().sum(1), wrong


def test_any_loss_serves():
    model, loss, wrong = regression(0.2)
    assert f1_score(wrong, find_wrong_rows(model, Paired(loss, 1000)).wrong) > 0.9
    model, loss, _ = regression(0)
    assert find_wrong_rows(model, Paired(loss, 1000)).outcome == "none found"


def test_a_topic_that_the_model_does_not_understand_is_spared():
    model, loss, wrong = regression(0.2)
    verdict = find_wrong_rows(model, Paired(loss, 1000, groups=np.arange(1000) < 50), names=["plain", "odd"])
    assert "over 75% of their rows look wrong: `odd`." in str(verdict)
    assert verdict.spared == [1] and not verdict.wrong[:50].any() and verdict.wrong[50:][wrong[50:]].mean() > 0.9


def test_a_target_that_is_always_costly_is_not_suspect():
    model, loss, wrong = regression(0.2)
    cost = 100 * torch.rand(1000)
    pool = Paired(lambda m, i, t: loss(m, i, t) + cost[t], 1000, alone=lambda m, t: cost[t] + 0 * m.bias.sum())
    assert f1_score(wrong, find_wrong_rows(model, pool, steps=800).wrong) > 0.9


class Saved(dict):
    """A store that holds bytes, as a folder does, and is killed after `lives` pieces."""

    lives = 0

    def __setitem__(self, name, tensors):
        if not self.lives:
            raise KeyboardInterrupt
        self.lives -= 1
        super().__setitem__(name, save({key: tensor.contiguous() for key, tensor in tensors.items()}))

    def __getitem__(self, name):
        return load(super().__getitem__(name))


class Pickling(ThreadPoolExecutor):
    def submit(self, piece):
        return super().submit(pickle.loads(pickle.dumps(piece)))


@KINDS
def test_pieces_that_are_pickled_saved_and_killed_give_the_same_scores(kind):
    model, pool = setting(kind, *spoiled(0.2, rows=300)[:2])
    before = copy.deepcopy(model.state_dict())
    call = partial(score_rows, model, pool, steps=20, piece_rows=128)
    whole, store, kills = call(), Saved(), 0
    with Pickling(2) as executor:
        while True:
            store.lives = 1
            try:
                resumed = call(executor=executor, store=store)
                break
            except KeyboardInterrupt:
                kills += 1
    assert kills == len(store) - 1 >= 6
    np.testing.assert_equal(resumed, whole)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and all(weight.requires_grad and weight.grad is None for weight in model.parameters())


def test_a_frozen_model_reads_each_row_once_and_sources_see_only_a_sample(monkeypatch):
    monkeypatch.setattr(pieces, "SAMPLE", 200)
    x, labels, _, wrong = spoiled(0.2)
    seen, trained = [], set()
    verdict = find_wrong_rows(None, Embedded(lambda _, rows: seen.extend(rows) or x[rows], labels), piece_rows=400)
    assert sorted(seen) == list(range(1500)) and f1_score(wrong, verdict.wrong) > 0.85

    def logits(model, rows):
        trained.update(rows if torch.is_grad_enabled() else [])
        return model(x[rows])

    score_rows(nn.Linear(12, 5), Labelled(logits, labels), steps=20)
    assert len(trained) == 200


def test_no_row_is_scored_by_a_source_that_was_tuned_on_it(monkeypatch):
    monkeypatch.setattr(pieces, "warm_up", lambda *_: {})
    marks = lambda model, pool, warm, rows, *_: {"weight": torch.eye(53)[rows].sum(0)[:, None]}  # noqa: E731
    monkeypatch.setattr(pieces, "make_source", marks)
    pool = Paired(lambda model, i, t: model.weight[i, 0] + torch.tensor(t), 53, batch_size=2, lengths=np.arange(53) % 7)
    assert score_rows(nn.Embedding(53, 1), pool, piece_rows=17)["score"].tolist() == list(range(53))


def test_a_pretrained_model_trains_only_its_vectors_and_its_head(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    fresh = BertForSequenceClassification(BertConfig(vocab_size=9, **sizes))
    fresh.save_pretrained(tmp_path)
    loaded = BertForSequenceClassification.from_pretrained(tmp_path)
    assert [name for name, weight in trained_weights(loaded).items() if weight.ndim > 1] == ["classifier.weight"]
    assert len(trained_weights(fresh)) == len(list(fresh.parameters()))


def test_small_steps_are_not_lost_in_half_precision():
    model = nn.Linear(1, 1, bias=False).bfloat16()
    nn.init.ones_(model.weight)
    pool = Paired(lambda model, inputs, targets: model.weight[0].expand(len(inputs)), 64)
    tuned = fine_tune(model, pool, trained_weights(model), np.arange(64), steps=100, rate=1e-3, seed=0)
    assert tuned["weight"].item() == pytest.approx(1 - 0.0505, abs=1e-4)


def test_a_gradient_may_have_any_layout():
    model = nn.Linear(50, 3, bias=False)
    pool = Paired(lambda model, inputs, targets: model.weight.sum().expand(len(inputs)), 64)  # its strides are 0
    tuned = fine_tune(model, pool, trained_weights(model), np.arange(64), steps=1, rate=0.1, seed=0)
    torch.testing.assert_close(tuned["weight"], model.weight - 0.1)


def test_answer_losses_match_a_plain_loop():
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1)).eval()
    prompts, answers = [[1], [2, 3, 4], [5, 6]], [[7, 0, 8], [1], []]
    for found, prompt, answer in zip(answer_losses(model, prompts, answers), prompts, answers, strict=True):
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        torch.testing.assert_close(found, F.cross_entropy(logits, torch.tensor(answer).long(), reduction="sum"))


def test_the_head_agrees_with_scikit_learn():
    true = torch.arange(3000) % 5
    x = 7 + clusters(true, gap=2.0)
    theirs = LinearDiscriminantAnalysis().fit(x, true).predict(x)
    assert (apply_head(fit_head(x, true, 5), x).argmax(1).numpy() == theirs).mean() > 0.98


def test_each_head_is_scikit_learns_discriminant_on_the_other_parts():
    x, labels = map(torch.tensor, make_classification(3000, 10, n_informative=5, flip_y=0, random_state=0))
    parts = torch.arange(3000) % 3
    fitted = held_out_heads(x.float(), labels, 2, parts, seed=0)
    x = with_nearness(x.float(), fitted)
    for part, head in enumerate(fitted["heads"]):
        theirs = LinearDiscriminantAnalysis("lsqr", 0.12, [0.5, 0.5]).fit(x[parts != part], labels[parts != part])
        ours = apply_head(head, x[parts == part]).diff()[:, 0]
        assert np.corrcoef(ours, theirs.decision_function(x[parts == part]))[0, 1] > 0.998


@pytest.mark.parametrize("seed", range(5))
def test_the_cut_depends_only_on_ranks_and_its_auroc_is_exact(seed):
    random = np.random.default_rng(seed)
    scores, planted = random.integers(0, 20, 300) * 1.0, random.integers(10, 25, 200) * 1.0
    cut, stretched = (find_cut(*pair, wrong_share(*pair)) for pair in [(scores, planted), (2**scores, 2**planted)])
    assert (cut.wrong_share, cut.found) == (stretched.wrong_share, stretched.found)
    assert cut.auroc == pytest.approx(roc_auc_score(np.arange(500) >= 300, np.append(scores, planted)))


def test_equal_scores_drop_nothing():
    same = {"score": np.ones(99), "planted": np.ones(99), "group": np.zeros(99, int), "trusted": np.zeros(99, bool)}
    assert judge_rows(same).outcome == "cannot tell"


X, Y = torch.ones(40, 2), torch.arange(40) % 2


@pytest.mark.parametrize(
    ("pool", "options", "message"),
    [
        (lambda: Labelled(partial(read, X), Y[:10]), {}, "too few"),
        (lambda: Labelled(partial(read, X), Y), {"trusted": [0, 1]}, "too few"),
        (lambda: Labelled(partial(read, X), Y), {"trusted": [40]}, "row numbers below 40"),
        (lambda: Labelled(partial(read, X), Y), {"steps": 0}, "at least 1"),
        (lambda: Labelled(partial(read, X), Y * 0), {}, "two classes"),
        (lambda: Labelled(partial(read, X), Y * 2), {}, "gives 2 logits"),
        (lambda: Labelled(lambda model, rows: X[rows], Y), {}, "no gradient"),
        (lambda: Paired(lambda model, inputs, _: model(X[inputs]).mean(), 40), {}, "one number for each row"),
        (lambda: Embedded(partial(read, X.index_fill(0, torch.tensor(7), torch.nan)), Y), {}, "row 7 is not finite"),
        (lambda: Labelled(partial(read, X.index_fill(0, torch.tensor(7), torch.nan)), Y), {}, "row 7 is not finite"),
    ],
)
def test_bad_input_is_named(pool, options, message):
    with pytest.raises(InputError, match=message):
        find_wrong_rows(nn.Linear(2, 2), pool(), **options)
