"""The job with only a model and a file: what it finds, what it writes, and where it runs."""

import csv
import datetime
import json
import os
import re
import shutil
import tracemalloc
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from uws_crop.figures.filter_page import write_report
from uws_crop.filtering import example, rows, saved, spread, work
from uws_crop.filtering.cleaning import Embedded, find_wrong_rows
from uws_crop.filtering.config import Filter
from uws_crop.filtering.job import run_filter
from uws_crop.filtering.layout import check_data
from uws_crop.filtering.models import scored_model
from uws_crop.filtering.tasks import make_task
from uws_crop.lab.errors import InputError

NAMES = np.array(["=cmd()", "<script>alert(1)</script>", "plain"])
WORDS = ["?", "<s>", "</s>", "user", "assistant", *"abcdef"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def clusters(path, count=300, wrong=30, seed=0, ways=2):
    """Three clusters of points. The first `wrong` have one of `ways` other labels."""
    true = np.arange(count) % 3
    points = np.random.default_rng(seed).normal(size=(count, 3)) + 9 * np.eye(3)[true]
    shifts = np.where(np.arange(count) < wrong, 1 + np.arange(count) % ways, 0)
    table = pd.DataFrame(points.round(3)).add_prefix("x").assign(label=NAMES[(true + shifts) % 3])
    table.assign(reason="mine").to_csv(path, index=False)
    return path


def overlap(found, wrong):
    """The F1 of the rows `found`, when the first `wrong` are the wrong ones."""
    return 2 * sum(row < wrong for row in found) / (len(found) + wrong)


@pytest.fixture
def points(tmp_path):
    data = clusters(tmp_path / "points.csv")
    return Filter(data=data, model="torch.nn:Identity", feature_columns="x*", out=tmp_path / "out")


def with_tokenizer(model, folder):
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = (
        "<s>{% for m in messages %} {{ m.role }} {{ m.content }} </s>{% endfor %}"
        "{% if add_generation_prompt %} assistant{% endif %}"
    )
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


class Page(HTMLParser):
    def __init__(self, result):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(write_report(result).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.text += text


def test_the_bundled_example_drops_its_wrong_answers(tmp_path):
    result = run_filter(Filter(out=tmp_path))
    kept, dropped = (pd.read_json(result.path(name), lines=True) for name in ("kept", "dropped"))
    assert (dropped.quality == "false").mean() > 0.95 and (kept.quality == "false").mean() < 0.01
    assert sorted([*kept.id, *dropped.id]) == list(result.scores.id)


def test_wrong_labels_are_dropped_with_the_right_one_suggested(points):
    result = run_filter(points)
    dropped = pd.read_json(points.folder() / "dropped.jsonl", lines=True)
    assert overlap(dropped.id, 30) > 0.9 and list(dropped.suggested_label[:25]) == list(NAMES[dropped.id[:25] % 3])
    saved = pd.read_parquet(points.folder() / "scores.parquet")
    np.testing.assert_allclose(dropped.suspicion, saved.suspicion[saved.wrong])
    assert set(dropped.reason) == {"mine"} and set(dropped.filter_reason) == {"looks wrong"}
    with result.path("dropped").open(newline="") as file:
        cells = {cell for line in csv.reader(file) for cell in line}
    assert "'=cmd()" in cells and "=cmd()" not in cells


@pytest.mark.parametrize("seed", range(4))
def test_a_model_that_is_sure_of_every_right_label_still_finds_the_wrong_ones(points, seed):
    true = np.arange(200) % 4
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.normal(size=(200, 400)) + 5 * random.normal(size=(4, 400))[true]).add_prefix("x")
    table.assign(label=(true + (np.arange(200) < 24) * random.integers(1, 4, 200)) % 4).to_csv(points.data, index=False)
    assert overlap(np.flatnonzero(~run_filter(points).choice.kept), 24) > 0.8


def test_the_job_gives_the_librarys_verdict_with_the_files_names(points):
    table = pd.read_csv(points.data)
    table.loc[99, "label"] = "plian"
    table.to_csv(points.data, index=False)
    result = run_filter(points.but(keep=0.5))
    x, labels = torch.tensor(table.filter(like="x").to_numpy()), result.classes
    verdict = find_wrong_rows(None, Embedded(lambda _, rows: x[rows], labels.codes), names=list(labels.categories))
    assert (verdict.wrong == result.verdict.wrong).all() and str(verdict) in (
        text := " ".join(Page(result).text.split())
    )
    assert "perhaps misspelt: `plian`" in text and "by suspicion within each class" in text and "pool" not in text


def test_the_report_is_in_order_and_stands_alone_and_text_stays_text(points):
    page = Page(run_filter(points.but(trial=True)))
    parts = ["of 300 rows look wrong", "planted errors", "The scores", "By class", "The worst", "Just dropped"]
    places = [page.text.index(part) for part in [*parts, "Just kept", "A trial"]]
    assert places == sorted(places) and "The basis" not in page.text
    assert NAMES[1] in page.text and "script" not in page.tags and not page.links


@pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs Debian's chromium-driver")
def test_the_report_reads_on_a_phone(points):
    webdriver = pytest.importorskip("selenium.webdriver")
    options = webdriver.ChromeOptions()
    for flag in ["headless", "disable-gpu", "disable-component-update", *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        phone = {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
        browser.get(write_report(run_filter(points)).as_uri())
        assert browser.execute_script("return document.documentElement.scrollWidth") <= 390
        assert browser.find_element("css selector", "svg text").rect["height"] >= 11
        assert browser.find_element("css selector", "td:has(.text)").rect["width"] >= 300


def test_nothing_is_dropped_from_clean_rows_or_when_nothing_can_be_told(points, tmp_path):
    clean = run_filter(points.but(data=clusters(tmp_path / "clean.csv", wrong=0)))
    assert clean.choice.kept.all() and "No rows look wrong" in Page(clean).text
    table = pd.read_csv(points.data)
    table.assign(label=np.random.default_rng(0).permutation(table.label)).to_csv(points.data, index=False)
    hopeless = run_filter(points.but(out=tmp_path / "other"))
    assert hopeless.choice.kept.all() and "cannot be told" in Page(hopeless).text


def test_labels_that_are_merged_are_named(points):
    table = pd.read_csv(points.data)
    table.loc[[200, 203], "label"] = ["Plain", None]
    table.to_csv(points.data, index=False)
    assert "written back as they are: `Plain`." in " ".join(run_filter(points).notes)


def test_trusted_rows_overrule_a_majority(points, tmp_path):
    good = pd.read_csv(clusters(tmp_path / "good.csv", 90, wrong=0, seed=1)).rename(columns=str.upper)
    good.to_json(tmp_path / "good.jsonl", orient="records", lines=True)
    config = points.but(
        data=clusters(tmp_path / "bad.csv", wrong=180, ways=1), trusted=tmp_path / "good.jsonl", trial=True
    )
    result = run_filter(config)
    assert overlap(np.flatnonzero(~result.choice.kept), 180) > 0.97 and " of 300 rows" in str(result.verdict)
    assert result.trial.accuracy["kept"] > 0.95 > 0.5 > result.trial.accuracy["all"]
    good[good.LABEL != "plain"].to_json(config.trusted, orient="records", lines=True)
    with pytest.raises(InputError, match="`trusted` differs"):
        run_filter(config)
    with pytest.raises(InputError, match="No trusted row has the label 'plain'"):
        run_filter(config.but(out=tmp_path / "other"))


def test_a_backbone_gets_a_head_and_is_not_loaded_again(tmp_path, monkeypatch):
    torch.manual_seed(0)
    folder = with_tokenizer(hf.BertModel(hf.BertConfig(vocab_size=len(WORDS), **SIZES)), tmp_path / "bert")
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(list(("abc", "def")[n % 2]), 4 + n % 9)) for n in range(200)]
    records = [{"text": text, "label": 3 + (n + (n < 20)) % 2} for n, text in enumerate(texts)]
    config = Filter(data=jsonl(tmp_path / "a.jsonl", records), model=folder, out=tmp_path / "out")
    dropped = pd.read_json(run_filter(config).path("dropped"), lines=True)
    assert overlap(dropped.id, 20) > 0.9 and list(dropped.suggested_label) == list(7 - dropped.label)
    monkeypatch.setattr(work, "scored_model", None)
    assert run_filter(config).choice.kept.sum() == 200 - len(dropped)
    assert run_filter(config.but(keep=0.5)).choice.kept.sum() == 100
    (folder / "tokenizer.json").write_text((folder / "tokenizer.json").read_text().replace('"f"', '"g"'))
    with pytest.raises(InputError, match="`tokenizer` or `processor` differs"):
        run_filter(config)


def test_an_image_folder(tmp_path):
    torch.manual_seed(0)
    hf.ViTModel(hf.ViTConfig(image_size=8, patch_size=4, **SIZES)).save_pretrained(tmp_path / "vit")
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 8}}
    (tmp_path / "vit/preprocessor_config.json").write_text(json.dumps(settings))
    random, photos = np.random.default_rng(0), tmp_path / "photos"
    for n in range(120):
        pixels = random.integers(60, size=(10, 12, 3)) + 190 * np.eye(3)[n % 2]
        (folder := photos / ("red", "train")[(n + (n < 12)) % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{n}.png")
    (photos / "red/notes.txt").write_text("Not a picture.")
    result = run_filter(config := Filter(data=photos, model=tmp_path / "vit", out=tmp_path / "out"))
    dropped = [int(re.findall(r"\d+", name)[0]) for name in pd.read_csv(result.path("dropped")).image]
    assert overlap(dropped, 12) > 0.9
    assert len(links := Page(result).links) > 20 and all(link.startswith("data:image/jpeg") for link in links)

    cells = [{"bytes": (photos / row["image"]).read_bytes(), "path": None} for row in result.rows]
    pq.write_table(pa.table({"image": cells, "label": list(result.classes)}), tmp_path / "photos.parquet")
    same = run_filter(config.but(data=tmp_path / "photos.parquet", out=tmp_path / "table"))
    assert same.scores.equals(result.scores) and Page(same).links == links

    (photos / "red/12.png").write_bytes((photos / "red/12.png").read_bytes()[:80])
    with pytest.raises(InputError, match="its data differs"):
        run_filter(config)
    with pytest.raises(InputError, match=r"12\.png, that cannot be read"):
        run_filter(config.but(out=tmp_path / "other"))
    with pytest.raises(InputError, match="holds the splits `test`, `train`"):
        (photos / "red").rename(photos / "test")
        check_data(config)


@pytest.mark.parametrize("shared", [False, True])
def test_a_chat_is_scored_on_the_assistants_tokens(tmp_path, shared):
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=len(WORDS), initializer_range=0.5, **SIZES)).eval()
    column, role, content = ("conversations", "from", "value") if shared else ("messages", "role", "content")
    roles = ("human", "gpt") if shared else ("user", "assistant")
    chats = [["a b", "c", "d", "e f"], ["f", "a"]]
    records = [{column: [{role: roles[n % 2], content: text} for n, text in enumerate(chat)]} for chat in chats]
    config = Filter(data=jsonl(tmp_path / "a.jsonl", records), model=with_tokenizer(model, tmp_path / "llama"))

    def summed(text):
        """Tokens after a * carry the loss."""
        ids = torch.tensor([WORDS.index(word.lstrip("*")) for word in text.split()])
        log_p = model(ids[None]).logits[0].log_softmax(1)
        return -sum(log_p[n - 1, ids[n]] for n, word in enumerate(text.split()) if word[0] == "*")

    task = make_task(config, check_data(config), [rows.Rows(tmp_path / "a.jsonl")], scored_model(config), tmp_path)
    pool, first, second = task.pool(np.arange(2)), np.array([0]), np.array([1])
    long, short = (
        "<s> user {} </s> assistant *c *</s> user {} </s> assistant *e *f *</s>",
        "<s> user {} </s> assistant *a *</s>",
    )
    with torch.no_grad():
        for found, expected in [
            (task.loss_fn(model, [0, 1]), [summed(long.format("a b", "d")) / 5, summed(short.format("f")) / 2]),
            (pool.losses(model, first, second), [summed(long.format("f", "f"))]),
            (pool.losses(model, second, first), [summed(short.format("a b"))]),
            (pool.baselines(model, np.arange(2)), [summed(long.format("", "")), summed(short.format(""))]),
        ]:
            torch.testing.assert_close(found, torch.stack(expected))


def line():
    return torch.nn.Linear(1, 1)


def squared_error(model, records):
    assert all(isinstance(record["day"], datetime.date) for record in records)
    x, y = (torch.tensor([[record[name]] for record in records]) for name in "xy")
    return (model(x) - y).square()[:, 0]


def test_a_loss_of_ones_own_on_a_parquet_file(tmp_path, monkeypatch):
    monkeypatch.setattr(example, "line", line, raising=False)
    monkeypatch.setattr(example, "squared_error", squared_error, raising=False)
    x, other = np.random.default_rng(0).normal(size=(2, 400))
    y = np.where(np.arange(400) < 60, other, x) / 2
    pq.write_table(pa.table({"x": x, "y": y, "day": [datetime.date(2020, 1, 2)] * 400}), tmp_path / "a.parquet")
    functions = {"model": f"{example.__name__}:line", "loss": f"{example.__name__}:squared_error"}
    config = Filter(data=tmp_path / "a.parquet", out=tmp_path / "out", steps=400, **functions)
    with pytest.raises(InputError, match="Set `label_column`"):
        run_filter(config)
    dropped = pq.read_table(run_filter(config.but(label_column="y")).path("dropped"))
    assert dropped.column_names == ["id", "x", "y", "day", "reason", "suspicion"]
    assert len(dropped) > 45 and (dropped["id"].to_numpy() < 60).mean() > 0.95


@pytest.mark.parametrize(
    ("row", "given", "expected"),
    [
        ({"text": "a"}, {}, ("causal_lm", "text")),
        ({"Text": "a", "Label": 1}, {}, ("classification", "text")),
        ({"text": "a", "label": 1}, {"basis": "b"}, ("causal_lm", "text")),
        ({"q": "a", "completion": "b", "label": 1}, {"prompt_column": "q"}, ("completion", "pair")),
        ({"prompt": [], "completion": []}, {}, ("completion", "chat")),
        ({"prompt": "a", "messages": []}, {}, ("completion", "chat")),
        ({"chosen": [], "messages": []}, {"text_column": "chosen"}, ("completion", "chat")),
        ({"messages": []}, {"loss": "causal_lm"}, ("causal_lm", "chat")),
        ({"image": "a.png", "label": 1}, {}, ("classification", "image")),
        ({"text": "a", "messages": []}, {}, "would suit completion or causal_lm"),
        ({"prompt": "a", "completion": "b", "label": True}, {}, "Set `loss`"),
        ({"text": "a", "label": 1}, {"label_column": "lable"}, "no column `lable`"),
        ({"text": "a", "messages": []}, {"text_column": "txt"}, "no column `txt`"),
        ({"question": "a", "answer": "b"}, {}, "Set `prompt_column` and `completion_column`"),
        ({"x": 1, "label": 1}, {}, "`feature_columns`"),
    ],
)
def test_the_loss_is_inferred_only_where_the_columns_leave_no_doubt(tmp_path, row, given, expected):
    config = Filter(data=jsonl(tmp_path / "a.jsonl", [row]), model="any", **given)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            check_data(config)
    else:
        assert ((layout := check_data(config)).loss, layout.form) == expected


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1] * 5, "10 rows are too few"),
        (["a"] * 30, "the same label"),
        ([n / 7 for n in range(30)], "too many to be classes"),
        ([-1, 1] * 15, "could be a class"),
        (["a", ["a", "b"]] * 15, "line 2 has the labels"),
    ],
)
def test_labels_that_cannot_be_judged_are_refused(points, tmp_path, labels, message):
    data = jsonl(tmp_path / "a.jsonl", ({"x": n, "label": label} for n, label in enumerate(labels)))
    with pytest.raises(InputError, match=message):
        run_filter(points.but(data=data))


def test_a_stop_after_any_piece_loses_no_other(points, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(work, "rows_in_a_piece", lambda rows, work: 100)
    expected, names, save = run_filter(points.but(out=tmp_path / "whole")).scores, [], saved.Store.__setitem__

    def save_and_stop(store, name, tensors):
        save(store, name, tensors)
        names.append(name)
        raise KeyboardInterrupt

    monkeypatch.setattr(saved.Store, "__setitem__", save_and_stop)
    for _ in range(20):
        try:
            resumed = run_filter(points).scores
            break
        except KeyboardInterrupt:
            continue
    assert len(set(names)) == len(names) > 5 and resumed.equals(expected)
    assert "Pieces done: 1." in (said := capfd.readouterr().err) and "scores that are saved" not in said
    run_filter(points.but(keep=0.5))
    assert "scores that are saved" in capfd.readouterr().err


def test_workers_and_a_cluster_give_the_same_scores_and_a_small_job_starts_none(points, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "settings.ini").write_text("[uws-crop]\nworkers = 2\n")
    (tmp_path / "noting_model.py").write_text(
        f"import os, torch\ndef make():\n    open({str(tmp_path / 'loaded-')!r} + str(os.getpid()), 'a').write('x')\n"
        "    return torch.nn.Linear(3, 3)"
    )
    config = points.but(model="noting_model:make", steps=40, data="points.csv")
    with monkeypatch.context() as patch:
        patch.setattr(spread, "executor", None)
        expected = run_filter(config).scores
    pd.testing.assert_frame_equal(run_filter(config.but(workers=2, out="local")).scores, expected)
    assert [path.read_text() for path in tmp_path.glob("loaded-*") if path.name != f"loaded-{os.getpid()}"] == ["x"] * 2
    distributed = pytest.importorskip("distributed")
    options = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        found = run_filter(config.but(scheduler=cluster.scheduler_address, out="cluster")).scores
        assert cluster.scheduler.n_tasks > 5
    pd.testing.assert_frame_equal(found, expected)


def test_memory_does_not_grow_with_what_the_rows_hold(tmp_path):
    def peak(count):
        records = ({"x": [n % 2 + n % 7 / 50], "label": n % 2, "note": "a" * 5000} for n in range(count))
        config = Filter(
            data=jsonl(tmp_path / f"{count}.jsonl", records), model="torch.nn:Identity", feature_columns="x"
        )
        tracemalloc.start()
        write_report(run_filter(config.but(out=tmp_path / str(count))))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    few = peak(1000)
    assert peak(4000) - few < 3000 * 300


def test_a_file_that_changes_under_the_job_is_refused(points):
    held = rows.Rows(path := points.folder().parent / "points.csv")
    path.write_text(path.read_text().replace("plain", "other") + "\n")
    with pytest.raises(InputError, match="changed while"):
        list(held)
