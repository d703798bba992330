import json
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from commands import ROOT, copy_project, run, start, wait_until

from uws_crop.lab.config import Config
from uws_crop.lab.errors import InputError
from uws_crop.lab.records import make_record, read_record
from uws_crop.lab.sweeps import workers
from uws_crop.lab.sweeps.study import find_study, plan, read_study
from uws_crop.lab.sweeps.sweep import Sweep, run_sweep
from uws_crop.testbed.recipe import Recipe

COMMAND = "papermill nbs/study.ipynb -p study coins -p out out"


@pytest.fixture
def project(tmp_path):
    shutil.copy(Path(__file__).with_name("coins.py"), copy_project(tmp_path) / "uws_crop/studies")
    return tmp_path


@pytest.fixture
def coins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parent)
    return __import__("coins")


def waiting(project, count):
    return wait_until(
        lambda: pids if len(pids := [int(path.stem) for path in project.glob("*.pid")]) >= count else None
    )


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_failed_runs_are_reported_last_and_stop_nothing(project):
    output = run(project, f"{COMMAND} -p arms dies,raises,fair -p workers 1", status=1)
    report = output[output.index("Error: 2 records are usable") :]
    assert "raises-s0, raises-s1 failed: RuntimeError: it rolled away" in report
    assert "dies-s0, dies-s1 failed: Its process died" in report
    assert sorted(path.name for path in (project / "out").glob("[!.]*")) == ["fair-s0.json", "fair-s1.json"]


def test_only_sound_records_are_reused_and_none_is_overwritten(coins, tmp_path, capsys):
    sweep, out = Sweep(arms="fair", seeds="0-3", out="out", workers=1), tmp_path / "out"
    first = run_sweep(coins, sweep)
    assert len({record["result"]["pid"] for record in first.all()}) == 1  # one worker, so it would compile once

    (out / "fair-s1.json").write_text(json.dumps(first.records["fair"][1] | {"result": {"pid": 0}}))
    (out / "fair-s2.json").write_text((out / "fair-s2.json").read_text()[:50])
    shutil.copy(out / "fair-s0.json", out / "fair-s3.json")
    before = {path: path.read_bytes() for path in out.glob("*.json")}
    found = run_sweep(coins, sweep)
    assert found.records == {"fair": {0: first.records["fair"][0]}} == read_study(coins, out).records
    for problem, cause in zip(
        found.problems, ["s1.json does not match", "s2.json is not a readable", "seed is 0, not 3"], strict=True
    ):
        assert cause in problem
    assert "1 records reused" in capsys.readouterr().err
    assert "steps is 1, not 5" in run_sweep(coins, sweep.but(steps=5)).problems[0]
    assert {path: path.read_bytes() for path in out.glob("*.json")} == before


@pytest.fixture
def recipes(tmp_path, monkeypatch):
    """A study of two recipes that trains nothing, in this process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    monkeypatch.setattr("uws_crop.lab.sweeps.sweep.executor", lambda *_: ThreadPoolExecutor(1))
    Path("sweep_policy.py").write_text("def long(view): return view.visible >= 6")
    Path("settings.ini").write_text("[uws-crop]\nprecision = float32")
    arms = {"all": Recipe(steps=1), "mine": Recipe(steps=1, policy="sweep_policy:long")}
    yield SimpleNamespace(arms=arms, seeds=[0], run=lambda recipe: make_record("crop", recipe, {}, {}, {}))
    sys.modules.pop("sweep_policy", None)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("sweep_policy.py", "6", "5", r": mine-s0 \(its policy differs"),
        ("settings.ini", "float32", "bfloat16", r": all-s0, mine-s0 \(its precision differs"),
    ],
)
def test_records_from_before_a_change_are_neither_reused_nor_joined(recipes, file, old, new, message):
    first = run_sweep(recipes, Sweep(out="out")).records
    assert run_sweep(recipes, Sweep(out="out")).records == first
    Path(file).write_text(Path(file).read_text().replace(old, new))
    del sys.modules["sweep_policy"]
    for sweep in (Sweep(out="out"), Sweep(out="out", arms="all", seeds=7)):
        with pytest.raises(InputError, match=message):
            run_sweep(recipes, sweep)
    assert read_study(recipes, "out").records == first


def test_a_worker_with_another_precision_adds_no_record(recipes, monkeypatch):
    def elsewhere(threads):
        Path("settings.ini").write_text("[uws-crop]\nprecision = bfloat16")

    monkeypatch.setattr("torch.set_num_threads", elsewhere)
    found = run_sweep(recipes, Sweep(out="out"))
    assert not found.records and "its precision differs" in found.problems[0]


def test_only_a_study_that_uses_a_gpu_gets_one_worker_for_each(recipes, coins, monkeypatch):
    started = []
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    monkeypatch.setattr("uws_crop.lab.sweeps.sweep.executor", workers.executor)
    monkeypatch.setattr(workers, "LocalWorkers", lambda *sizes: started.append(sizes) or ThreadPoolExecutor(1))
    run_sweep(coins, Sweep(arms="fair", out="coins"))
    run_sweep(recipes, Sweep(out="recipes"))
    assert started == [(2, 0), (1, 1)]  # workers and GPUs


def test_records_of_the_first_release_are_read_but_not_added_to(tmp_path):
    shutil.copy(ROOT / "data/planted/model-s0.json", tmp_path)
    with pytest.raises(InputError, match=r"model-s0 \(its code"):
        run_sweep(find_study("planted"), Sweep(study="planted", seeds=1, out=str(tmp_path)))
    assert len(read_study(find_study("planted"), tmp_path).all()) == 1


@pytest.mark.parametrize("sign", [signal.SIGINT, signal.SIGKILL])
def test_stopping_a_sweep_leaves_no_worker(project, sign):
    process = start(project, f"{COMMAND} -p arms fair,slow -p workers 2")
    pids = waiting(project, 2)
    wait_until(lambda: len(list(project.glob("out/*.json"))) == 2)
    os.killpg(process.pid, sign)
    process.communicate(timeout=60)
    assert process.returncode == (130 if sign == signal.SIGINT else -sign)
    wait_until(lambda: all(map(gone, pids)), seconds=20)


@contextmanager
def slow_sweep_on_a_cluster(project, count):
    """The scheduler's process and the sweep's, once `count` workers have a run each, and those workers' ids."""
    quiet, loopback = {"stdout": None}, "--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0"
    cluster = [start(project, f"dask scheduler {loopback} --port 0 --scheduler-file cluster.json", **quiet)]
    try:
        about = wait_until(lambda: "".join(path.read_text() for path in project.glob("cluster.json")))
        address, options = json.loads(about)["address"], f"{loopback} --nthreads 1 --no-nanny"
        cluster += [start(project, f"dask worker {address} {options}", **quiet) for _ in range(count)]
        cluster.append(start(project, f"{COMMAND} -p arms slow -p seeds 0-5 -p scheduler {address}"))
        yield cluster[0], cluster[-1], waiting(project, count)
    finally:
        for process in cluster:
            process.kill()
            process.wait()


def test_a_lost_scheduler_is_named(project):
    with slow_sweep_on_a_cluster(project, 1) as (scheduler, sweep, _):
        scheduler.kill()
        output = sweep.communicate(timeout=120)[0]
    assert sweep.returncode == 1 and "Traceback" not in output, output
    assert "was lost. Start it again" in output.splitlines()[-1]


def test_a_dask_cluster_survives_a_killed_worker(project):
    with slow_sweep_on_a_cluster(project, 2) as (_, sweep, (victim, survivor)):
        os.kill(victim, signal.SIGKILL)
        (project / "go").touch()
        output = sweep.communicate(timeout=120)[0]
        assert sweep.returncode == 0, output
    records = [read_record(project / f"out/slow-s{seed}.json") for seed in range(6)]
    assert [(record["config"]["seed"], record["result"]["pid"]) for record in records] == [
        (seed, survivor) for seed in range(6)
    ]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"arms": "fare"}, "Did you mean 'fair'"),
        ({"seeds": "0,x"}, "Bad `seeds`"),
        ({"seeds": "0,3-1"}, "a range goes upwards"),
        ({"seeds": "0-999999"}, "at most 10,000"),
    ],
)
def test_bad_parameters(coins, parameters, message):
    with pytest.raises(InputError, match=message):
        run_sweep(coins, Sweep(**parameters))


def test_steps_are_refused_for_a_study_that_has_none():
    with pytest.raises(InputError, match="no `steps` to shorten"):
        plan(SimpleNamespace(arms={"only": Config()}), steps=5)
