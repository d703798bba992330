"""Time and peak memory of `fit_basis` on synthetic checkpoints, beside loading, stacking and a plain SVD.

    python benchmarks/basis.py [PART OF A CASE'S NAME ...]

Each fit runs in a process of its own, on one thread. All the cases together need about 10 GB of temporary disk space,
16 GB of memory (for the plain SVD) and ten minutes.
"""

import json
import math
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
from measure import apart, peak_bytes
from safetensors.torch import load_file, save_file

from uws_crop.subspace import fit_basis


def dense(prefix, matrices):
    weights = {f"{prefix}{name}.weight": shape for name, shape in matrices.items()}
    return weights | {f"{prefix}{name}.bias": shape[-1:] for name, shape in matrices.items()}


def gpt2_block(i):
    attention = {"ln_1": (768,), "attn.c_attn": (768, 2304), "attn.c_proj": (768, 768)}
    return dense(f"h.{i}.", attention | {"ln_2": (768,), "mlp.c_fc": (768, 3072), "mlp.c_proj": (3072, 768)})


def llama(blocks, width, hidden):
    block = {f"self_attn.{name}_proj": (width, width) for name in "qkvo"}
    block |= {"mlp.gate_proj": (hidden, width), "mlp.up_proj": (hidden, width), "mlp.down_proj": (width, hidden)}
    return {f"model.layers.{i}.{name}.weight": shape for i in range(blocks) for name, shape in block.items()}


MLP = dense("", {"0": (512, 784), "2": (512, 512), "4": (10, 512)})
GPT2 = {"wte.weight": (50257, 768), "wpe.weight": (1024, 768)} | dense("", {"ln_f": (768,)})
GPT2 |= {name: shape for i in range(12) for name, shape in gpt2_block(i).items()}


class Case(NamedTuple):
    shapes: dict
    count: int
    form: str  # "safetensors", "pt" or "lora"
    kind: str
    rank: int
    peer: bool = True  # False where the plain SVD would take hours


CASES = {
    "10 MLPs of 0.7M": Case(MLP, 10, "safetensors", "model", 8),
    "100 MLPs of 0.7M": Case(MLP, 100, "safetensors", "model", 8),
    "10 MLPs of 0.7M, by feature": Case(MLP, 10, "safetensors", "feature", 16),
    "10 GPT-2": Case(GPT2, 10, "safetensors", "model", 8),
    "10 GPT-2 in .pt files": Case(GPT2, 10, "pt", "model", 8, peer=False),
    "10 GPT-2, by feature": Case(GPT2, 10, "safetensors", "feature", 16, peer=False),
    "one block of 10 GPT-2, by feature": Case(gpt2_block(0), 10, "safetensors", "feature", 16),
    "12 adapters of a block of width 512": Case(llama(1, 512, 1376), 12, "lora", "feature", 16),
    "12 adapters of a 7B model": Case(llama(32, 4096, 11008), 12, "lora", "feature", 16, peer=False),
}


def write_zeros(path, shapes):
    """A safetensors file of bfloat16 zeros that takes no space on disk."""
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def write_sources(case, folder):
    """Gaussian weights: a flat spectrum, which is the slowest case for an iterative solver."""
    torch.manual_seed(0)
    paths = [folder / f"{i}.{case.form}" for i in range(case.count)]
    if case.form != "lora":
        for path in paths:
            weights = {name: torch.randn(shape) for name, shape in case.shapes.items()}
            (torch.save if case.form == "pt" else save_file)(weights, path)
        return paths
    write_zeros(base := folder / "base.safetensors", case.shapes)
    for path in paths:
        factors = {}
        for name, (rows, columns) in case.shapes.items():
            factors[name.replace("weight", "lora_A.weight")] = torch.randn(16, columns)
            factors[name.replace("weight", "lora_B.weight")] = torch.randn(rows, 16)
        path.mkdir()
        save_file(factors, path / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "r": 16, "lora_alpha": 16, "base_model_name_or_path": str(base)}
        (path / "adapter_config.json").write_text(json.dumps(config))
    return paths


def ours(case, paths):
    basis = fit_basis(paths, case.rank, case.kind)
    mean = getattr(basis.mean, "parts", None) or {name: (tensor,) for name, tensor in basis.mean.items()}
    return [tensor for parts in (*basis.factors.values(), *mean.values()) for tensor in parts]


def plain(case, paths):
    models = [load_file(path / "adapter_model.safetensors" if case.form == "lora" else path) for path in paths]
    kept = []
    for name in case.shapes:
        if case.form == "lora":
            a, b = (name.replace("weight", f"lora_{factor}.weight") for factor in "AB")
            stack = torch.stack([model[b] @ model[a] for model in models])
        else:
            stack = torch.stack([model[name] for model in models])
            stack -= stack.mean(0)
        if case.kind == "model":  # tall, which LAPACK does faster than wide
            kept.append(torch.linalg.svd(stack.flatten(1).T, full_matrices=False).U[:, : case.rank].clone())
        elif stack.ndim == 3:
            for tall in stack.flatten(0, 1), stack.mT.flatten(0, 1):
                kept.append(torch.linalg.svd(tall, full_matrices=False).Vh[: case.rank].clone())
    return kept


def measure(fit, case, paths):
    """CPU seconds, the process's peak GB (PyTorch and mapped files included), and the GB of the result."""
    start = time.process_time()
    result = fit(case, paths)
    seconds = time.process_time() - start
    return seconds, peak_bytes() / 1e9, sum(tensor.nbytes for tensor in result) / 1e9


def main(wanted):
    print("| sources | basis | seconds | basis, GB | peak beyond it, GB | plain SVD: seconds | peak, GB | speed-up |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for name, case in CASES.items():
        if wanted and not any(part in name for part in wanted):
            continue
        with tempfile.TemporaryDirectory() as folder:
            paths = apart(write_sources, case, Path(folder))
            seconds, peak, size = apart(measure, ours, case, paths)
            peer = apart(measure, plain, case, paths) if case.peer else None
        versus = f"{peer[0]:.2f} | {peer[1]:.2f} | {peer[0] / seconds:.1f}×" if peer else "not run | | "
        basis = f"{case.kind}, rank {case.rank}"
        print(f"| {name} | {basis} | {seconds:.2f} | {size:.2f} | {peak - size:.2f} | {versus} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
