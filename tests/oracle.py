"""The recipe's loss in float64, one window and one line at a time. It shares no code with the package."""

import math

import torch

NEWLINE, FIRST_OP = 229, 217
WEIGHTS = {
    "all": lambda roles: 1,
    "whole": lambda roles: len(roles) == 6,
    "half": lambda roles: len(roles) >= 4,
    "scaled": lambda roles: len(roles) / 6,
    "cut-only": lambda roles: len(roles) < 6,
    "knowable": lambda roles: 1 in roles,
}


def unit(x):
    return x / x.norm(dim=-1, keepdim=True)


def rotate(x):
    angle = torch.arange(len(x), dtype=torch.float64)[:, None] / 10_000 ** (torch.arange(4, dtype=torch.float64) / 4)
    turned = torch.complex(x[:, :4], x[:, 4:]) * torch.exp(1j * angle)
    return torch.cat([turned.real, turned.imag], 1)


def forward(weights, tokens, mask=False, gamma=0):
    """The slices [slice, time, width] and logits of one sequence."""
    depth, width = sum(name.endswith("qkv") for name in weights), weights["embedding"].shape[1]
    line = [list(tokens[:i]).count(NEWLINE) if mask else 0 for i in range(len(tokens))]
    hidden = torch.tensor([[j > i or line[j] != line[i] for j in range(len(tokens))] for i in range(len(tokens))])
    e1 = torch.eye(width, dtype=torch.float64)[0]
    h = unit(weights["embedding"][list(tokens)])
    states = [h := unit(h - gamma * h[:, :1] * e1)]
    for block in range(depth):
        qkv, out, up, down, s_qk, s_u = (
            weights[f"blocks.{block}.{name}"] for name in ("qkv", "out", "up", "down", "s_qk", "s_u")
        )
        heads = []
        for q, k, v in zip(*(part.split(8, 1) for part in (h @ qkv.T).chunk(3, 1)), strict=True):
            scores = unit(rotate(q)) @ unit(rotate(k)).T * s_qk * math.sqrt(8 * width)
            heads.append(scores.masked_fill(hidden, -math.inf).softmax(1) @ v)
        h = unit(h + (unit(torch.cat(heads, 1) @ out.T) - h) / depth)
        u = h @ up.T * s_u * math.sqrt(width)
        h = unit(h + (unit(u * (1 + torch.erf(u / math.sqrt(2))) / 2 @ down.T) - h) / depth)
        states.append(h := unit(h - gamma * h[:, :1] * e1))
    return torch.stack(states), h @ weights.get("readout", weights["embedding"]).T * weights["s_z"] * math.sqrt(width)


def loss(weights, inputs, targets, lines, recipe, anchor_weight, anti_weight):
    """`lines` holds the row, and the column of role 0, of each labelled line. Token 0 is padding."""
    task, squares, cosines = [], [], []
    for tokens, following in zip(inputs.tolist(), targets.tolist(), strict=True):
        states, logits = forward(weights, tokens, recipe.newline_mask)
        task.append(-logits.log_softmax(1)[range(len(tokens)), following][torch.tensor(following) != 0])
        squares.append(states[:, torch.tensor(tokens) != 0, 0] ** 2)
        cosines.append(states[..., 0])
    anchor = 0
    for row, origin in lines:
        roles = [role for role in range(6) if 0 <= origin + role < recipe.window and inputs[row, origin + role]]
        if weight := WEIGHTS[recipe.policy](roles):
            pooled = [origin + role for role in roles if role >= 1 or recipe.policy != "knowable"]
            ease = torch.exp(-(1 - cosines[row][:, pooled]) / recipe.tau).mean(1)
            anchor += weight * (-recipe.tau * ease.log()).sum() / ((recipe.depth + 1) * len(lines))
    return torch.cat(task).mean() + anchor_weight * anchor + anti_weight * torch.cat(squares, 1).mean()


def in_float64(model):
    return {name: weight.detach().cpu().double().requires_grad_() for name, weight in model.named_parameters()}
