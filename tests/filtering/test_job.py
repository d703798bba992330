"""The whole job with sources, on the bundled sentences: its results, resuming, and what it will not overwrite."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from score_oracle import by_loop

from uws_crop.filtering import example, work
from uws_crop.filtering.config import Filter
from uws_crop.filtering.gradients import against_random, basis_for
from uws_crop.filtering.job import run_filter
from uws_crop.filtering.models import scored_model
from uws_crop.filtering.task import UNLABELLED, WHOLE, count_rows
from uws_crop.lab.errors import InputError
from uws_crop.lab.notebook.parameters import assigned_names

NOTEBOOK = Path(__file__).parents[2] / "nbs/filter.ipynb"


@pytest.fixture(scope="module")
def bundled(tmp_path_factory):
    """The folder that the notebook leaves, run as the manual says."""
    folder = tmp_path_factory.mktemp("filter") / "my results"
    command = [
        sys.executable,
        "-m",
        "papermill",
        NOTEBOOK,
        "-p",
        "out",
        folder,
        "-p",
        "by",
        "agreement",
        "-p",
        "keep",
        "0.6",
    ]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    assert done.stderr.index("rows to score") < done.stderr.index("row/s")
    return folder


@pytest.fixture
def config(bundled, tmp_path):
    return example.with_example(
        Filter(out=tmp_path / "out", by="agreement", keep=0.6, stability=False), bundled / "example"
    )


def scores_of(config):
    return run_filter(config).scores


def pool(config):
    return pd.read_json(config.data, lines=True)


def own_loss(model, rows):
    texts = [torch.tensor(example.tokenizer(row.pop("text"))) for row in rows]
    ids = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=-100)
    each = F.cross_entropy(model(ids[:, :-1].clamp(0)).mT, ids[:, 1:], reduction="none")
    return each.sum(1) / (ids[:, 1:] >= 0).sum(1)


def test_the_notebook_declares_the_configs_parameters():
    [cell] = [cell for cell in nbformat.read(NOTEBOOK, 4).cells if "parameters" in cell.metadata.get("tags", [])]
    defaults = {}
    exec(cell.source, {}, defaults)
    assert defaults == dict(Filter()) and list(defaults) == assigned_names(cell.source)


def test_the_example_drops_its_spoilt_sentences(bundled, config):
    kept = pd.read_json(bundled / "kept.jsonl", lines=True)
    assert len(kept) == 1200 and (kept.quality == "clean").mean() > 0.97
    assert kept.equals(pool(config).set_index("id").loc[sorted(kept.id)].reset_index())
    assert "tells you something" in against_random(pd.read_parquet(bundled / "scores.parquet"))
    assert (bundled / "filter.ipynb").exists() and (bundled / "stability.parquet").exists()


def test_the_saved_scores_are_those_of_a_loop(bundled, config):
    rows = pool(config)[::100]
    expected = by_loop(
        scored_model(config), basis_for(config, bundled), [[row] for row in rows.to_dict("records")], own_loss
    )
    saved = pd.read_parquet(bundled / "scores.parquet").set_index("id").loc[rows.id]
    assert list(saved) == ["status", "length", "loss", "grad_norm", "share", "agreement", "share_random"]
    np.testing.assert_allclose(saved[["loss", "grad_norm", "share", "agreement"]], expected, 1e-4, 1e-6)


def test_the_report_has_the_basis_plots_and_their_script(bundled):
    page = (bundled / "report.html").read_text("utf-8")
    assert "1,200 of 2,000 rows are kept, by agreement" in page and page.count("Plotly.newPlot(  ") == 3
    assert "<script src" not in page


def test_a_cluster_scores_gradients_as_one_process_does(bundled, config):
    distributed = pytest.importorskip("distributed")
    options = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        found = scores_of(config.but(scheduler=cluster.scheduler_address))
    np.testing.assert_allclose(found.agreement, pd.read_parquet(bundled / "scores.parquet").agreement, 0, 1e-5)


def test_a_loss_of_ones_own_on_a_csv_file_with_a_saved_basis(bundled, config, tmp_path, monkeypatch):
    monkeypatch.setattr(example, "own_loss", own_loss, raising=False)
    pool(config)[:99].drop(columns="id").to_csv(tmp_path / "pool.csv", sep=";", index=False)
    changes = {"loss": f"{example.__name__}:own_loss", "sources": None, "basis": bundled / "basis.safetensors"}
    result = run_filter(config.but(data=tmp_path / "pool.csv", stability=True, **changes))
    scores = result.scores
    np.testing.assert_allclose(scores.agreement, pd.read_parquet(bundled / "scores.parquet").agreement[:99], 0, 1e-5)
    assert sorted(scores.agreement.nlargest(59).index) == pd.read_csv(result.path("kept"), sep=";").id.tolist()
    assert result.stability is None


def test_sources_of_noise_are_said_to_tell_nothing(config, tmp_path):
    torch.manual_seed(0)
    for n in range(10):
        noisy = {name: weight + torch.randn_like(weight) for name, weight in load_file(config.origin).items()}
        save_file(noisy, tmp_path / f"noise-{n}.safetensors")
    assert "no more than a random one" in against_random(scores_of(config.but(sources=f"{tmp_path}/noise-*")))


def test_agreement_is_refused_for_a_model_from_another_start(config, tmp_path):
    torch.manual_seed(1)
    save_file(example.Model().state_dict(), tmp_path / "stranger.safetensors")
    stranger = config.but(weights=tmp_path / "stranger.safetensors")
    with pytest.raises(InputError, match="look unrelated"):
        scores_of(stranger)
    assert scores_of(stranger.but(by="share")).share.notna().all()
    with pytest.raises(InputError, match="look unrelated"):
        run_filter(stranger.but(by=None))


def test_selecting_again_loads_no_model(bundled, config, tmp_path, monkeypatch):
    shutil.copytree(bundled, tmp_path / "moved")
    monkeypatch.setattr(work, "scored_model", None)
    again = Filter(out=tmp_path / "moved", by="loss", keep=0.1, groups="quality", batch_size=7)
    result = run_filter(again)
    scores = result.scores.assign(quality=pool(config).quality)
    expected = [group.nsmallest(int(0.1 * len(group) + 0.5), "loss").index for _, group in scores.groupby("quality")]
    assert list(np.flatnonzero(result.choice.kept)) == sorted(np.concatenate(expected))
    worst = run_filter(again.but(highest=True, groups=None)).choice.kept
    assert scores.loss[worst].min() == scores.loss.nlargest(200).min()


def test_with_sources_and_no_keep_only_rows_that_look_wrong_are_dropped(config, tmp_path):
    rows = pool(config)[:800]
    rows[rows.quality == "clean"].to_json(tmp_path / "clean.jsonl", orient="records", lines=True)
    clean = config.but(data=tmp_path / "clean.jsonl", keep=None, by=None)
    result = run_filter(clean)
    assert result.choice.kept.mean() > 0.98 and result.scores.agreement.notna().all()
    assert run_filter(clean.but(by="share")).choice.kept.sum() == result.choice.kept.sum()

    rows[rows.quality != "false"].to_json(tmp_path / "garbled.jsonl", orient="records", lines=True)
    result = run_filter(clean.but(data=tmp_path / "garbled.jsonl", out=tmp_path / "garbled", steps=30))
    assert (result.choice.kept == (rows.quality[rows.quality != "false"] == "clean")).mean() > 0.97


def test_a_truncated_stability_file_is_named(bundled, tmp_path):
    shutil.copytree(bundled, tmp_path / "moved")
    (tmp_path / "moved/stability.parquet").write_bytes(b"PAR1")
    with pytest.raises(InputError, match=r"stability\.parquet is damaged"):
        run_filter(Filter(out=tmp_path / "moved", by="agreement", keep=0.6))


def test_rows_with_nothing_to_score_are_counted_and_never_kept(config, tmp_path):
    pairs = [("the owl", "eats mice"), ("the owl eats mice", "."), ("the", ""), ("the bee", "lives in the hive")]
    rows = [{"id": id, "prompt": a, "completion": b} for id, (a, b) in zip([1, "b", None, 2**70], pairs, strict=True)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config = config.but(data=tmp_path / "pairs.jsonl", loss="completion", max_length=4, keep=1)
    result = run_filter(config)
    assert list(result.choice.kept) == [True, False, False, True]
    assert "2 of 4 rows can be scored. Truncated, and scored on what fits: 1." in result.notes[0]
    assert "after truncation (raise `max_length`): 1." in result.notes[0]
    assert list(pd.read_json(result.path("dropped"), lines=True).reason) == ["cut to nothing", "empty"]
    unasked = run_filter(config.but(keep=None, by=None))  # a row that is too long has nothing against it
    assert list(unasked.choice.kept) == [True, True, False, True] and "too few" in unasked.notes[0]


KILLED = """
import os, signal, sys
from uws_crop.filtering import job, saved, work

def save(self, name, tensors, save=saved.Store.__setitem__):
    if len(self) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    save(self, name, tensors)

saved.Store.__setitem__ = save
work.rows_in_a_piece = lambda rows, work: 400
job.run_filter(job.Filter.model_validate_json(sys.argv[1]))
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_killed_job_carries_on(bundled, config, capsys, monkeypatch):
    assert subprocess.run([sys.executable, "-c", KILLED, config.model_dump_json()]).returncode == -signal.SIGKILL
    monkeypatch.setattr(work, "rows_in_a_piece", lambda rows, work: 400)
    run_filter(config)
    assert "1,200 rows to score" in capsys.readouterr().err and not (config.folder() / ".rows").exists()
    saved, expected = (pd.read_parquet(folder / "scores.parquet") for folder in (config.folder(), bundled))
    pd.testing.assert_frame_equal(saved, expected, rtol=1e-4, atol=1e-6)


def test_scores_from_other_inputs_are_neither_reused_nor_lost(config, tmp_path, monkeypatch):
    data, weights = tmp_path / "pool.jsonl", tmp_path / "weights.safetensors"
    pool(config)[:30].to_json(data, orient="records", lines=True)
    shutil.copy(config.origin, weights)
    config = config.but(data=data, weights=weights)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(work, "score_gradients", None)
        run_filter(config.but(rank=2))
    assert basis_for(config, config.folder()).ranks["mix.weight"] == (2,)  # no scores yet, so no harm in a change
    before = scores_of(config)
    assert basis_for(config, config.folder()).ranks["mix.weight"] == (8,)

    for change, named in [
        ({"rank": 3}, "rank is None, not 3"),
        ({"max_length": 4}, "max_length is 512, not 4"),
        ({"sources": config.sources[1:]}, "`sources`"),
    ]:
        with pytest.raises(InputError, match=f"another job: .*{named}"):
            run_filter(config.but(**change))
    pd.testing.assert_frame_equal(scores_of(config), before)
    shutil.copy(config.sources[0], weights)
    with pytest.raises(InputError, match="its model's weights differs"):
        run_filter(config)


@pytest.fixture
def few(config, tmp_path):
    pool(config)[:30].to_json(tmp_path / "few.jsonl", orient="records", lines=True)
    return config.but(data=tmp_path / "few.jsonl")


def test_a_change_that_no_hash_sees_is_found_by_scoring_again(few, monkeypatch):
    scores_of(few)
    monkeypatch.setattr(F, "gelu", F.silu)
    with pytest.raises(InputError, match="its rows now get other scores"):
        run_filter(few)


def test_an_edit_that_no_checked_row_shows_is_found_by_its_hash(few, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "filter_model.py").write_text("from filter_parts import Model")
    (tmp_path / "filter_parts.py").write_text(source := "from uws_crop.filtering.example import Model\n")
    scores_of(few := few.but(model="filter_model:Model"))
    (tmp_path / "filter_parts.py").write_text(source + "RARE = 1")
    del sys.modules["filter_model"], sys.modules["filter_parts"]
    with pytest.raises(InputError, match="its own code differs"):
        run_filter(few)


def test_a_loss_that_draws_random_numbers_can_be_resumed(few, monkeypatch):
    def noisy(model, rows):
        return own_loss(model, rows) * next(draws)

    draws = iter(np.random.default_rng(0).uniform(1, 2, 10_000).tolist())
    monkeypatch.setattr(example, "noisy", noisy, raising=False)
    few = few.but(loss=f"{example.__name__}:noisy", batch_size=1)
    pd.testing.assert_frame_equal(scores_of(few), scores_of(few))


def test_an_edit_to_config_json_is_named(few, tmp_path):
    transformers = pytest.importorskip("transformers")
    settings = transformers.GPT2Config(vocab_size=40, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    for name in ("base", "tuned-a", "tuned-b", "tuned-c"):
        transformers.GPT2LMHeadModel(settings).save_pretrained(tmp_path / name)
    few = few.but(model=tmp_path / "base", weights=None, origin=None, sources=f"{tmp_path}/tuned-*", by="loss")
    scores_of(few)
    assert scores_of(few.but(model=shutil.copytree(tmp_path / "base", tmp_path / "moved"))).equals(scores_of(few))
    path = tmp_path / "base/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"layer_norm_epsilon": 1.0001e-5}))
    with pytest.raises(InputError, match=r"config\.json differs"):
        run_filter(few)


def test_part_of_a_checkpoint_is_not_loaded_as_the_whole(config, tmp_path):
    save_file(
        {name: w for name, w in load_file(config.origin).items() if "head" not in name}, tmp_path / "w.safetensors"
    )
    with pytest.raises(InputError, match=r"has no `head\.weight`"):
        run_filter(config.but(weights=tmp_path / "w.safetensors"))


def test_a_file_of_the_users_is_not_replaced(config, tmp_path):
    shutil.copy(config.data, tmp_path / "kept.jsonl")
    with pytest.raises(InputError, match="would be replaced"):
        run_filter(config.but(data=tmp_path / "kept.jsonl", out=tmp_path))
    with pytest.raises(InputError, match="files of another job"):
        run_filter(config.but(out=tmp_path))
    result = run_filter(config)
    for data in result.path("kept"), result.path("dropped"), config.folder() / "*.jsonl":
        with pytest.raises(InputError, match="would be replaced"):
            run_filter(config.but(data=data))


def test_columns_are_checked_by_name_or_pattern_and_unlabelled_rows_are_counted():
    config = Filter(data="x", model="m", basis="b", loss="classification", feature_columns="PIXEL*,a[0]", groups="Kind")
    config.check_columns(["pixel1", "a[0]", "kind"])
    with pytest.raises(InputError, match="Unknown column 'PIXEL"):
        config.check_columns(["pxl1", "a[0]", "kind"])
    assert "With no label, and not kept: 1." in count_rows(np.array([WHOLE, UNLABELLED]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": None}, "needs `data`"),
        ({"data": "absent.csv"}, "no file at absent.csv"),
        ({"sources": None}, "one of `sources`"),
        ({"sources": "absent/*"}, "matches nothing"),
        ({"loss": "causal"}, "Did you mean 'causal_lm'"),
        ({"keep": 60}, "Bad `keep`"),
        ({"groups": "topic"}, "Unknown column 'topic'"),
        ({"weights": "absent.pt"}, "absent.pt does not exist"),
        ({"model": "builtins:dict"}, "returned a dict"),
        ({"tokenizer": None}, "Give `tokenizer`"),
    ],
)
def test_a_bad_parameter_is_named_before_any_work(config, change, message):
    with pytest.raises(InputError, match=message):
        run_filter(config.but(**change))
    assert not config.folder().exists()
