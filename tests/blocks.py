"""Small blocks with each kind of site, spelled as real code bases spell them."""

import torch
import torch.nn.functional as F
from torch import nn

import normswap


def sites_on_triton(module):
    return [entry.computes for entry in normswap.report(module).sites if entry.backend == "triton"]


class RMS(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(shape))

    def forward(self, x):
        h = x.float()
        return self.weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class OnePlusRMS(nn.Module):
    """Gemma's norm, which saves neither its weight nor an input in half precision."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))

    def forward(self, x):
        h = x.float()
        h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
        return (h * (1 + self.weight.float())).type_as(x)


class TanhGELU(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)))


def turn_halves(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def turn_neighbours(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


def halves(x, cos, sin):
    return x * cos + turn_halves(x) * sin


def partial(x, cos, sin):
    extent = cos.shape[-1]
    return torch.cat([halves(x[..., :extent], cos, sin), x[..., extent:]], -1)


def half_tables(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def neighbours(x, cos, sin):
    return (x.float() * cos + turn_neighbours(x.float()) * sin).to(x.dtype)


def repeated_tables(x, cos, sin):
    return x * cos.repeat_interleave(2, -1) + turn_neighbours(x) * sin.repeat_interleave(2, -1)


def unzipped(x, cos, sin):
    a, b = x[..., 0::2], x[..., 1::2]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def backwards(x, cos, sin):
    return x * cos - turn_halves(x) * sin


ROTATIONS = {
    function.__name__: (function, share)
    for share, functions in {
        1: (halves, neighbours, backwards),
        2: (partial, half_tables, repeated_tables, unzipped),
    }.items()
    for function in functions
}
"""Each with the head's size over its tables' width."""


class Attention(nn.Module):
    """Norms and rotates q and k, which have three heads and two."""

    direction = 1

    def __init__(self, spelling, norm, head=32):
        super().__init__()
        self.one, share = ROTATIONS[spelling] if isinstance(spelling, str) else (spelling, 1)
        self.head, self.columns, self.heads, self.norm = head, head // share, (3, 2), norm
        make = {
            "layer": lambda heads: nn.LayerNorm(head),
            "all heads": lambda heads: RMS(heads * head),
            "each head": lambda heads: RMS(heads, head),
        }.get(norm, lambda heads: RMS(head))
        self.q_norm, self.k_norm = map(make, self.heads)

    def rotate(self, q, k, cos, sin):
        cos, sin = torch.cat([cos[:, None]]), self.direction * sin.unsqueeze(1)
        return self.one(q, cos, sin), self.one(k, cos, sin)

    def forward(self, q, k):
        shape = (*q.shape[:2], -1, self.head)
        if self.norm == "all heads":
            q, k = self.q_norm(q).view(shape), self.k_norm(k).view(shape)
        elif self.norm:
            q = self.q_norm(q.view(shape))
            k = self.k_norm(k.view(shape))
        else:
            q, k = q.view(shape), k.view(shape)
        cos, sin = self.tables
        return self.rotate(q.transpose(1, 2), k.transpose(1, 2), cos, sin)


class Gated(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.activation = activation

    def forward(self, x):
        a, b = x.chunk(2, -1)
        return self.activation(a) * b


class NormThen(nn.Module):
    def __init__(self, norm, activation):
        super().__init__()
        self.norm, self.activation = norm, activation

    def forward(self, x):
        x = self.norm(x)
        x = self.activation(x)
        return x


class Modulated(nn.Module):
    def __init__(self, width, widens):
        super().__init__()
        self.norm, self.widens = nn.LayerNorm(width, elementwise_affine=not widens), widens

    def forward(self, x, branch, table):
        gate, scale, shift = table.chunk(3, -1)
        if self.widens:
            x = (x.float() + branch * gate).type_as(x)
            y = (self.norm(x.float()) * (1 + scale) + shift).type_as(x)
        else:
            branch = gate * branch
            x = x + branch
            y = self.norm(x)
            y = y * (1 + scale) + shift
        return x + y


class PreNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), RMS(width)
        self.mix, self.gate, self.up, self.down = [nn.Linear(width, width) for _ in range(4)]

    def forward(self, x):
        x = x + self.mix(self.first(x))
        y = self.second(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


class PostNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.a, self.b, self.norm = (
            nn.Linear(width, width),
            nn.Linear(width, width),
            nn.LayerNorm(width),
        )

    def forward(self, x):
        return self.norm(self.a(x).tanh() * self.b(x).tanh() * 0.5 + x)


def plain_norm(x):
    return F.rms_norm(x, (x.size(-1),), eps=1e-5)


class Diffusion(nn.Module):
    """A GroupNorm with its activation, an inline norm, a gated residual and a modulation."""

    def __init__(self, width):
        super().__init__()
        self.group, self.activation = nn.GroupNorm(4, width), nn.SiLU()
        self.table, self.mix, self.out = (
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
            nn.Linear(width, width),
        )
        self.norm = nn.LayerNorm(width, elementwise_affine=False)

    def forward(self, x):
        gate, scale, shift = self.table(x[:, :1]).chunk(3, -1)
        x = self.activation(self.group(x.mT)).mT.contiguous()
        branch = self.mix(plain_norm(x))
        x = x + gate * branch
        y = self.norm(x) * (1 + scale) + shift
        return x + self.out(y)
