"""Projection, the random control and the saved file."""

import hashlib
import json
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from uws_crop.lab.errors import InputError
from uws_crop.subspace import Basis, fit_basis


@pytest.fixture(params=["model", "feature"])
def basis(request):
    torch.manual_seed(0)
    return fit_basis([nn.Sequential(nn.Conv1d(3, 8, 4), nn.Linear(9, 3)).double() for _ in range(5)], 3, request.param)


def test_projection_is_orthogonal_for_fitted_and_random_bases(basis):
    g = {name: torch.randn(shape).double() for name, shape in basis.shapes.items()}
    for each in basis, basis.randomised(1):
        inside = each.project(g)
        torch.testing.assert_close(each.project(inside), inside)
        assert all(abs((inside[name] * (g[name] - inside[name])).sum()) < 1e-12 for name in g)


def test_projection_keeps_keys_and_types_and_names_what_it_cannot_project(basis):
    assert basis.project({"module.1.weight": torch.ones(3, 9).half()})["module.1.weight"].dtype == torch.half
    with pytest.raises(InputError, match=r"does not cover `1\.bias`"):
        basis.project({"1.bias": torch.ones(3)})
    with pytest.raises(InputError, match=r"\[9, 3\], but \[3, 9\]"):
        basis.project({"1.weight": torch.ones(9, 3)})


def test_a_random_basis_holds_its_share_of_any_direction(basis):
    g = basis.project({"0.weight": torch.randn(8, 3, 4).double()})
    shares = [basis.randomised(s).project(g)["0.weight"].norm() ** 2 / g["0.weight"].norm() ** 2 for s in range(200)]
    assert sum(shares) / 200 == pytest.approx((3 if basis.kind == "model" else 9) / 96, rel=0.15)
    assert basis.randomised(0).ranks == basis.ranks and basis.randomised(0).mean is basis.mean
    torch.testing.assert_close(basis.randomised(3).factors, basis.randomised(3).factors)


def test_a_saved_basis_comes_back_exactly(basis, tmp_path):
    basis.save(path := tmp_path / "new folder" / "basis.safetensors")
    loaded = Basis.load(path)
    torch.testing.assert_close((loaded.factors, loaded.mean), (basis.factors, basis.mean), atol=0, rtol=0)
    for attribute in "kind", "names", "left_out", "singular_values", "energy":
        assert getattr(loaded, attribute) == getattr(basis, attribute)
    assert list(path.parent.iterdir()) == [path]
    with pytest.raises(InputError, match=r"(?i)cannot"):
        basis.save(path.parent)


def reseal(path, header, tensors):
    """Write a file by the recipe in docs/basis-format.md."""
    text = json.dumps(header)
    parts = [f"\n{k} float64 {list(t.shape)}\n".encode() + t.numpy().tobytes() for k, t in sorted(tensors.items())]
    save_file(tensors, path, {"header": text, "sha256": hashlib.sha256(text.encode() + b"".join(parts)).hexdigest()})


def test_the_schema(basis, tmp_path):
    basis.save(path := tmp_path / "basis")
    header, tensors, other = json.loads(safe_open(path, "pt").metadata()["header"]), load_file(path), tmp_path / "other"
    parts = ["directions", "mean"] if basis.kind == "model" else ["u", "v", "mean"]
    assert set(tensors) == {f"{name}/{part}" for name in basis.names for part in parts}
    assert list(header) == ["format", "kind", "parameters", "left_out", "origin"]
    assert list(header["parameters"]["0.weight"]) == ["shape", "singular_values", "energy", "fingerprint"]
    reseal(other, header, tensors)
    assert Basis.load(other).ranks == basis.ranks
    reseal(other, header | {"format": 2}, tensors)
    with pytest.raises(InputError, match="another format"):
        Basis.load(other)
    for part in parts:
        reseal(other, header, tensors | {f"0.weight/{part}": torch.ones(2, 2).double()})
        with pytest.raises(InputError, match="do not fit its shape"):
            Basis.load(other)


def test_damage_is_noticed(basis, tmp_path):
    basis.save(path := tmp_path / "basis")
    good = path.read_bytes()
    for bad, message in [
        (good[:-1] + bytes([good[-1] ^ 1]), "SHA-256"),
        (good.replace(b"singular_values", b"singular_valueS"), "SHA-256"),
        (good[:-8], "cannot be read"),
    ]:
        path.write_bytes(bad)
        with pytest.raises(InputError, match=message):
            Basis.load(path)
    save_file({"weight": torch.ones(2)}, path)
    with pytest.raises(InputError, match="not a basis"):
        Basis.load(path)


def test_importing_loads_no_heavy_library():
    code = "import sys, uws_crop.subspace; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"pandas", "scipy", "sklearn", "plotly", "transformers", "peft", "pydantic"} & set(loaded)
