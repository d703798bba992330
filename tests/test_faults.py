"""Kills, full disks, locked folders and damaged files, for a run and for a sweep."""

import itertools
import multiprocessing
import os
import random
import resource
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from commands import ROOT, wait_until, weights_hash
from safetensors.torch import load_file, save_file

from uws_crop import run_folder
from uws_crop.lab.errors import InputError
from uws_crop.lab.jobs.files import claim, replacing
from uws_crop.lab.machine import memory
from uws_crop.lab.records import read_record
from uws_crop.lab.sweeps import sweep, workers
from uws_crop.lab.sweeps.sweep import Sweep, run_sweep
from uws_crop.run_folder import load_model, run_in_folder
from uws_crop.testbed.engine import KERNEL_STEPS
from uws_crop.testbed.recipe import Recipe

TINY = Recipe(steps=3, width=8, depth=1, batch=2)
OUT = Path("a folder/with spaces")


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    """A checkpoint at every step and no probes, so that most of a run is spent writing."""
    measures = {"fragment_lean": 0.0, "op_margin": 0.0}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run_folder, "POINT_STEPS", 1)
    monkeypatch.setattr(run_folder, "final_probes", lambda *_: measures)
    monkeypatch.setattr(run_folder, "quick_probes", lambda *_: measures)
    monkeypatch.setattr(sweep, "executor", lambda *_: ThreadPoolExecutor(1))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # a forked process has no other
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def coins(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/lab/sweeps")
    return __import__("coins")


def forked(job):
    """Start `job` in a copy of this process. Its `InputError`, if it has one, comes back through the pipe."""
    ours, theirs = multiprocessing.Pipe()

    def report():
        try:
            job()
        except InputError as error:
            theirs.send(str(error))

    process = multiprocessing.get_context("fork").Process(target=report)
    process.start()
    return process, ours


def refusal(job):
    process, pipe = forked(job)
    process.join()
    assert pipe.poll()
    return pipe.recv()


def kill_twenty_times(job):
    """Each time at a random moment after its third write. An alarm that nothing handles is as abrupt as SIGKILL."""

    def doomed(delay):
        fsync, writes = os.fsync, itertools.count(1)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        os.fsync = lambda file: fsync(file) or (next(writes) == 3 and signal.setitimer(signal.ITIMER_REAL, delay))
        job()

    rng = random.Random(0)
    for _ in range(20):
        process, _ = forked(partial(doomed, rng.uniform(1e-5, 5e-3)))
        process.join()
        assert process.exitcode == -signal.SIGALRM


def interrupted(recipe, out, monkeypatch):
    """Leave a run with its last checkpoint and no record."""
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(run_folder, "final_probes", lambda *_: 1 / 0)
        run_in_folder(recipe, out)
    return Path(out, "checkpoint.safetensors")


def test_a_run_survives_twenty_kills():
    recipe, checkpoint = TINY.but(steps=KERNEL_STEPS - 1), OUT / "checkpoint.safetensors"
    folder, unbroken = run_in_folder(recipe, "unbroken")
    kill_twenty_times(lambda: run_in_folder(recipe, OUT))
    assert load_file(checkpoint)["done"] >= 20
    assert run_in_folder(recipe, OUT)[1]["result"] == unbroken["result"]
    assert weights_hash(OUT) == weights_hash(folder)


def test_a_sweep_survives_twenty_kills(coins, monkeypatch):
    whole, run = Sweep(arms="fair", seeds="0-299", out=str(OUT)), coins.run

    def slowly():
        monkeypatch.setattr(coins, "run", wraps(run)(lambda coin: time.sleep(0.005) or run(coin)))
        run_sweep(coins, whole)

    kill_twenty_times(slowly)
    saved = {path: path.read_bytes() for path in OUT.glob("*.json")}
    found = run_sweep(coins, whole)
    assert (sorted(found.records["fair"]), found.problems) == (list(range(300)), [])
    assert len(saved) >= 20 and all(path.read_bytes() == content for path, content in saved.items())
    assert {path.name for path in OUT.glob(".*")} <= {".lock"}


def test_a_second_sweep_on_a_folder_is_refused(coins, monkeypatch):
    monkeypatch.setattr(sweep, "claim", lambda folder: claim(folder, patience=0))
    first, _ = forked(lambda: run_sweep(coins, Sweep(arms="slow", out="out")))
    try:
        wait_until(lambda: list(Path().glob("*.pid")))
        with pytest.raises(InputError, match="Another job is writing to out"):
            run_sweep(coins, Sweep(arms="fair", out="out"))
    finally:
        Path("go").touch()
        first.join()
    assert sorted(path.name for path in Path("out").glob("*.json")) == ["slow-s0.json", "slow-s1.json"]


def with_room_for(size, job):
    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        job()

    return limited


@pytest.mark.parametrize(("room", "file"), [(0, "the folder out"), (50, "out/run.json"), (5000, "out/checkpoint")])
def test_a_run_carries_on_after_a_full_disk(room, file):
    message = refusal(with_room_for(room, lambda: run_in_folder(TINY, "out")))
    assert file in message and "too large" in message
    assert not list(Path("out").glob(".*.part"))
    assert run_in_folder(TINY, "out")[1]["result"] == run_in_folder(TINY, "other")[1]["result"]


def test_a_sweep_on_a_full_disk_starts_no_run(coins):
    Path("go").touch()
    assert "the folder out" in refusal(with_room_for(0, lambda: run_sweep(coins, Sweep(arms="slow", out="out"))))
    assert not list(Path().glob("*.pid"))
    assert "out/fair-s" in refusal(with_room_for(50, lambda: run_sweep(coins, Sweep(arms="fair", out="out"))))
    assert len(run_sweep(coins, Sweep(arms="fair", out="out")).all()) == 2


@pytest.mark.parametrize("mode", [0o555, 0o000])
def test_a_folder_that_cannot_be_written_is_named(mode):
    def as_a_user(write):
        if os.geteuid() == 0:  # whom no permission stops
            os.seteuid(65534)
        with write:
            pass

    with TemporaryDirectory() as name:
        (folder := Path(name)).joinpath(".lock").touch()
        (folder / ".lock").chmod(0o666)
        folder.chmod(mode)
        assert f"{folder}: Permission denied" in refusal(lambda: as_a_user(claim(folder)))
        assert "Cannot write" in refusal(lambda: as_a_user(replacing(folder / "record.json")))
        folder.chmod(0o700)


def cut(content):
    return content[: len(content) // 2]


def flipped(content):
    return content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]


@pytest.mark.parametrize("damage", [cut, flipped, lambda _: b""], ids=["cut", "flipped", "empty"])
def test_a_damaged_file_is_named_and_left_alone(damage, monkeypatch):
    folder, _ = run_in_folder(TINY, "finished")
    readers = {
        interrupted(TINY, "stopped", monkeypatch): lambda: run_in_folder(TINY, "stopped"),
        folder / "weights.safetensors": lambda: load_model(folder / "weights.safetensors"),
        folder / "record.json": lambda: run_in_folder(TINY, folder),
    }
    for path, read in readers.items():
        path.write_bytes(damaged := damage(path.read_bytes()))
        with pytest.raises(InputError, match=f"{path}.*Restore it"):
            read()
        assert path.read_bytes() == damaged


def test_a_file_copied_from_another_run_is_refused(monkeypatch):
    ours = interrupted(TINY, "ours", monkeypatch)
    shutil.copy(interrupted(TINY.but(seed=1), "theirs", monkeypatch), ours)
    with pytest.raises(InputError, match=r"checkpoint\.safetensors is from another job: seed is 1, not 0"):
        run_in_folder(TINY, "ours")
    run_in_folder(TINY.but(seed=1), "theirs")
    shutil.copy("theirs/record.json", "ours")
    with pytest.raises(InputError, match=r"record\.json is from another job"):
        run_in_folder(TINY, "ours")
    assert ours.exists() and read_record("ours/record.json")["config"]["seed"] == 1


def test_weights_with_no_hash_open_and_a_wrong_path_is_named():
    weights = TINY.but(seed=5).new_model().state_dict()
    save_file(weights, "weights.safetensors", {"uws_crop": f'{{"config": {TINY.model_dump_json()}}}'})
    assert torch.equal(load_model("weights.safetensors")[0].embedding, weights["embedding"])
    with pytest.raises(InputError, match="cannot be read as a run's"):
        load_model(".")


@pytest.mark.parametrize(
    "recipe",
    [TINY.but(batch=65_536), TINY.but(window=8192, depth=64), Recipe(width=8, depth=1, batch=65_536, window=256)],
    ids=["logits", "masks", "kernels"],
)
def test_a_narrow_run_can_be_too_large(recipe, monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 16 * 10**9)
    with pytest.raises(InputError, match="GB of memory"):
        run_in_folder(recipe)


def test_a_sweep_starts_only_the_workers_that_fit(monkeypatch):
    for module in (memory, workers):
        monkeypatch.setattr(module, "available_bytes", lambda: 5 * 10**9)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(sweep, "executor", workers.executor)
    with workers.executor(device="cpu", job_bytes=10**9) as pool:
        assert pool._max_workers == 3
    with pytest.raises(InputError, match=r"4 workers needs 6\.0 GB.*Lower `workers` to 3"):
        workers.executor(4, device="cpu", job_bytes=10**9).__enter__()

    class Huge:
        arms, seeds, run = {"huge": Recipe(width=2048, depth=64)}, [0], run_folder.run

    Path("settings.ini").write_text("[uws-crop]\ndevice = cpu")
    with pytest.raises(InputError, match="One run needs"):
        run_sweep(Huge, Sweep())
