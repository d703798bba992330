"""The speed baseline: one training step of the crop recipe in textbook PyTorch.

Eager mode, float32, batch-first layout, `torch.optim.Adam`.
`python yardstick.py [--threads N] [--window W] [--width D] [--depth L]` prints the median milliseconds per step.
"""

import argparse
import statistics
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HEAD, VOCAB, LINE = 8, 256, 6


def unit(x: Tensor, dim: int = -1) -> Tensor:
    return F.normalize(x, dim=dim)


def rotate(x: Tensor) -> Tensor:
    """Rotary position encoding of [batch, head, time, 8], rotate-half form."""
    half = x.shape[-1] // 2
    speed = 10_000 ** (-torch.arange(half, device=x.device) / half)
    angle = torch.arange(x.shape[-2], device=x.device)[:, None] * speed
    a, b = x[..., :half], x[..., half:]
    return torch.cat([a * angle.cos() - b * angle.sin(), b * angle.cos() + a * angle.sin()], -1)


class Block(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.gain, self.share = width**0.5, 1 / depth
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)
        self.s_qk = nn.Parameter(torch.tensor(1 / self.gain))
        self.s_u = nn.Parameter(torch.tensor(1.0))

    def forward(self, h: Tensor) -> Tensor:
        batch, length, _ = h.shape
        q, k, v = self.qkv(h).view(batch, length, 3, -1, HEAD).permute(2, 0, 3, 1, 4)
        q = unit(rotate(q)) * (self.s_qk * self.gain * HEAD**0.5)
        future = torch.full((length, length), -torch.inf, device=h.device).triu(1)
        mixed = (q @ unit(rotate(k)).mT + future).softmax(-1) @ v
        h = unit(h.lerp(unit(self.out(mixed.transpose(1, 2).reshape_as(h))), self.share))
        return unit(h.lerp(unit(self.down(F.gelu(self.up(h) * (self.s_u * self.gain)))), self.share))


class Model(nn.Module):
    def __init__(self, width: int = 64, depth: int = 4) -> None:
        super().__init__()
        self.gain = width**0.5
        self.embedding = nn.Parameter(torch.rand(VOCAB, width) - 0.5)
        self.readout = nn.Parameter(self.embedding.detach().clone())
        self.blocks = nn.ModuleList(Block(width, depth) for _ in range(depth))
        self.s_z = nn.Parameter(torch.tensor(1 / self.gain))
        self.renormalise()

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cosines with e1, [slice, batch, time], and the logits."""
        states = [unit(F.embedding(tokens, self.embedding))]
        for block in self.blocks:
            states.append(block(states[-1]))
        return torch.stack([h[..., 0] for h in states]), states[-1] @ self.readout.T * (self.s_z * self.gain)

    @torch.no_grad()
    def renormalise(self) -> None:
        rows = [self.embedding, self.readout, *(m.weight for b in self.blocks for m in (b.qkv, b.up))]
        columns = [m.weight for b in self.blocks for m in (b.out, b.down)]
        for dim, weights in ((1, rows), (0, columns)):
            for weight in weights:
                weight.copy_(unit(weight, dim))


def step(
    model: Model,
    optimiser: torch.optim.Optimizer,
    tokens: Tensor,  # [batch, time + 1]; 0 is padding
    pool: Tensor,  # [labelled line, batch * time]: the positions each line is pooled over
    weight: Tensor,  # [labelled line]: the crop policy's weight
    anchor_weight: float,
    anti_weight: float,
) -> float:
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    cosines, logits = model(inputs)
    task = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=0)
    ease = (cosines.flatten(1)[:, None] - 1) / 0.1
    pooled = -0.1 * (ease.masked_fill(~pool, -torch.inf).logsumexp(-1) - pool.sum(-1).log())
    anchor = (pooled * weight).sum() / (len(cosines) * max(len(weight), 1))
    anti = cosines[:, inputs != 0].square().mean()
    optimiser.zero_grad()
    (task + anchor_weight * anchor + anti_weight * anti).backward()
    optimiser.step()
    model.renormalise()
    return task.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--window", type=int, default=64)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--depth", type=int, default=4)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    model = Model(args.width, args.depth).to(args.device)
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-3, betas=(0.9, 0.95))
    pool = (torch.arange(4096, device=args.device) < LINE)[None]
    weight = torch.ones(1, device=args.device)
    seconds = []
    for _ in range(args.steps + 5):
        start = time.perf_counter()
        tokens = torch.randint(1, 230, (4096 // args.window, args.window + 1)).to(args.device)
        step(model, optimiser, tokens, pool, weight, 0.1, 0.25)
        seconds.append(time.perf_counter() - start)
    print(f"{1000 * statistics.median(seconds[5:]):.1f}")


if __name__ == "__main__":
    main()
