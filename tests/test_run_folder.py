import hashlib
import json
import shutil
import sys
from dataclasses import replace

import pytest
import torch
from commands import ROOT, weights_hash
from safetensors.torch import load_file, save_file

from uws_crop import run_folder
from uws_crop.lab.errors import InputError
from uws_crop.probes.alignment import quick_alignment
from uws_crop.run_folder import load_model, run_in_folder
from uws_crop.testbed.engine import KERNEL_STEPS
from uws_crop.testbed.recipe import Recipe
from uws_crop.testbed.train import Trainer

TINY = Recipe(steps=2, width=8, depth=1, batch=2)


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run_folder, "final_probes", run_folder.quick_probes)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def test_the_kernels_resume_exactly(monkeypatch):
    recipe, step = Recipe(steps=KERNEL_STEPS, depth=1, batch=4, label_rate=0.5), Trainer.step
    unbroken, expected = run_in_folder(recipe)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "step", lambda self: step(self) + 0 / (self.done - 120))
        run_in_folder(recipe, "broken")
    folder, record = run_in_folder(recipe, "broken")
    assert record["result"] == expected["result"] == run_folder.run(recipe)["result"]
    assert weights_hash(folder) == weights_hash(unbroken)


def test_a_run_is_resumed_only_by_the_routines_that_began_it(monkeypatch):
    run_in_folder(TINY, "out")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "another")
    with pytest.raises(InputError, match="choice of routines differs"):
        run_in_folder(TINY, "out")


def test_another_run_is_never_resumed_or_overwritten(tmp_path, monkeypatch):
    folder, _ = run_in_folder(TINY, "out")
    before = contents(folder)
    with pytest.raises(InputError, match=r"tau is 0\.1, not 0\.2"):
        run_in_folder(TINY.but(tau=0.2), "out")
    with monkeypatch.context() as patch:
        patch.setattr("uws_crop.lab.jobs.folder.fingerprint", lambda *_, **__: "edited")
        with pytest.raises(InputError, match="its code differs"):
            run_in_folder(TINY, "out")
    assert contents(folder) == before
    (folder / "run.json").unlink()
    with pytest.raises(InputError, match="files of another job"):
        run_in_folder(TINY, "out")


def test_a_subclass_with_its_own_tape_or_model_is_another_run():
    own = {"__module__": Recipe.__module__}  # as in a notebook, there is no file of its own to hash

    def tape(self):
        return replace(TINY.tape(), tokens=TINY.tape().tokens[::-1].copy())

    colours, record = run_in_folder(TINY)
    for name, method in {
        "tape": {"tape": tape},
        "model": {"new_model": lambda _: TINY.but(seed=9).new_model()},
    }.items():
        recipe = type("Mine", (Recipe,), own | method)(**dict(TINY))
        with pytest.raises(InputError, match=f"its {name} differs"):
            run_in_folder(recipe, colours)
        assert run_in_folder(recipe)[1]["result"] != record["result"]


def test_a_folder_of_the_first_release_is_left_alone(tmp_path):
    (folder := tmp_path / "old").mkdir()
    (folder / "run.json").write_text(json.dumps({"config": TINY.model_dump(), "training code": "0" * 64}))
    shutil.copy(ROOT / "data/crop/all-s0.safetensors", folder / "weights.safetensors")
    before = contents(folder)
    with pytest.raises(InputError, match="earlier release"):
        run_in_folder(TINY, folder)
    assert contents(folder) == before


def test_weights_of_the_first_release_open_and_are_verified():
    weights, about = load_file(ROOT / "data/crop/all-s0.safetensors"), {"config": Recipe().model_dump()}
    content = json.dumps(about).encode() + b"".join(weights[name].numpy().tobytes() for name in sorted(weights))
    metadata = {"uws_crop": json.dumps(about | {"sha256": hashlib.sha256(content).hexdigest()})}
    save_file(weights, "old.safetensors", metadata)
    for path in ("old.safetensors", ROOT / "data/crop/all-s0.safetensors"):
        torch.testing.assert_close(dict(load_model(path)[0].state_dict()), weights, rtol=0, atol=0)
    save_file(weights | {"embedding": -weights["embedding"]}, "edited.safetensors", metadata)
    with pytest.raises(InputError, match="does not match its SHA-256"):
        load_model("edited.safetensors")


def test_another_precision_is_another_run(tmp_path):
    for precision in ("float32", "bfloat16"):
        (tmp_path / "settings.ini").write_text(f"[uws-crop]\nprecision = {precision}")
        assert run_in_folder(TINY)[1]["environment"]["precision"] == precision


def test_editing_your_own_policy_gives_a_new_run(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    recipe, results = TINY.but(label_rate=1, batch=64), []
    for least in (6, 1):
        (tmp_path / "my_policies.py").write_text(f"def long(view): return view.visible >= {least}")
        results.append(run_in_folder(recipe.but(policy="my_policies:long"))[1]["result"])
        del sys.modules["my_policies"]
    assert results == [run_in_folder(recipe.but(policy=name))[1]["result"] for name in ("whole", "all")]
    assert results[0] != results[1]


def test_an_edit_to_a_policy_that_is_already_loaded_asks_for_a_restart(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "loaded_policy.py").write_text("def long(view): return view.visible >= 6")
    run_in_folder(recipe := TINY.but(policy="loaded_policy:long"))
    (tmp_path / "loaded_policy.py").write_text("def long(view): return view.visible >= 1")
    with pytest.raises(InputError, match="Restart the kernel"):
        run_in_folder(recipe)


def test_a_loss_that_is_not_finite_stops_the_run(tmp_path):
    with pytest.raises(InputError, match="stopped being finite between steps 0 and 50"):
        run_in_folder(TINY.but(steps=100, learning_rate=1e30), "out")
    assert not (tmp_path / "out/record.json").exists()


def test_saved_weights_are_the_trained_model():
    folder, record = run_in_folder(TINY.but(tied=True, newline_mask=True))
    model, recipe = load_model(folder / "weights.safetensors")
    assert model.readout is None and model.separator == 229
    assert quick_alignment(model, recipe.op) == record["result"]["final"]
    torch.save({}, folder / "weights.safetensors")
    with pytest.raises(InputError, match="cannot be read as a run's"):
        load_model(folder / "weights.safetensors")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("steps", 0),
        ("steps", 2.5),
        ("window", 5),
        ("label_rate", 1.5),
        ("tau", "nan"),
        ("tied", "maybe"),
        ("op", "add"),
        ("seed", -1),
    ],
)
def test_a_value_out_of_range_is_named(name, value):
    with pytest.raises(InputError, match=f"Bad `{name}`"):
        Recipe(**{name: value})


def test_a_run_that_cannot_fit_is_refused_before_it_starts(tmp_path):
    with pytest.raises(InputError, match="GB of memory"):
        run_in_folder(Recipe(width=2048, depth=64, batch=65_536))
    assert not (tmp_path / "runs").exists()
