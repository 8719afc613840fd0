"""A module that is nearly a norm either keeps its results, gradients included, or is skipped."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import normswap
from tests.models import backends
from tests.support import DEVICE, check_module, randn, randomize

WIDTH = 32


def inverse_rms(x, eps=1e-5):
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def rms(x):
    return x * inverse_rms(x)


def module_of(forward, **attributes):
    module = type("Mystery", (nn.Module,), {"forward": forward})()
    module.g = nn.Parameter(torch.ones(WIDTH))
    for name, value in attributes.items():
        setattr(module, name, value)
    return randomize(module).to(DEVICE)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, dy):
        return -dy


def frozen_statistic(self, x):
    with torch.no_grad():
        inverse = inverse_rms(x)
    return x * inverse * self.g


def running_buffer(self, x):
    self.seen.mul_(0.9)
    return rms(x) * self.g


def counts_calls(self, x):
    self.calls += 1
    return rms(x) * self.g


def keeps_input(self, x):
    self.log.append(x)
    return rms(x) * self.g


def hooks_gradient(self, x):
    y = rms(x) * self.g
    y.register_hook(lambda dy: dy.clamp(-1e3, 1e3))
    return y


ZOO = {
    "eps outside the root": (
        lambda s, x: x / (x.pow(2).mean(-1, True).sqrt() + 1e-6) * s.g,
        "eps outside",
    ),
    "tiny eps outside": (
        lambda s, x: x / (x.pow(2).mean(-1, True).sqrt() + 1e-20) * s.g,
        "eps outside",
    ),
    "unbiased": (
        lambda s, x: (x - x.mean(-1, True)) * (x.var(-1, keepdim=True) + 1e-5).rsqrt(),
        "unbiased",
    ),
    "extra factor": (lambda s, x: rms(x) * 1.001 * s.g, "extra factor"),
    "weight first": (lambda s, x: rms(x * s.g), "formula"),
    "tanh of the norm": (lambda s, x: F.tanh(F.layer_norm(x, (WIDTH,), s.g)), "formula"),
    "rare relu": (lambda s, x: rms((x + 1e14).relu() - 1e14) * s.g, "formula"),
    "clamped mean": (lambda s, x: x / x.square().mean(-1, True).sqrt().clamp_min(1e-9), "clamp"),
    "capped length": (lambda s, x: x / x.norm(dim=-1, keepdim=True).clamp(1e-9, 1e20), "clamp"),
    "rare clamp": (lambda s, x: rms(x.clamp(-1e8, 1e8)) * s.g, "clamp"),
    "nan to num": (lambda s, x: (rms(x) * s.g).nan_to_num(), "nan_to_num"),
    "partial statistic": (lambda s, x: x * inverse_rms(x[..., :16]) * s.g, "slice"),
    "detached statistic": (lambda s, x: x * inverse_rms(x).detach() * s.g, "detaches"),
    "statistic of .data": (lambda s, x: x * inverse_rms(x.data) * s.g, "detaches"),
    "statistic under no_grad": (frozen_statistic, "no_grad"),
    "own backward": (lambda s, x: Reverse.apply(rms(x) * s.g), "backward"),
    "gradient hook": (hooks_gradient, "hooks"),
    "dropout in training": (lambda s, x: F.dropout(rms(x) * s.g, 0.1, s.training), "operator"),
    "scale in training": (lambda s, x: rms(x) * s.g * (2 if s.training else 1), "training"),
    "python randomness": (lambda s, x: rms(x) * s.g if random.random() > 1e-9 else x, "random"),
    "running buffer": (running_buffer, "writes"),
    "writes its input": (lambda s, x: x.mul_(inverse_rms(x)) * s.g, "writes"),
    "counts calls": (counts_calls, "state"),
    "keeps its input": (keeps_input, "state"),
    "branch on a value": (lambda s, x: rms(x) * s.g if x.sum().item() < 1e30 else x, "value"),
    "hidden rounding": (lambda s, x: rms(x).half().float() * s.g, "float16"),
    "tuple result": (lambda s, x: (rms(x) * s.g, x), "tuple"),
    "only the statistic": (lambda s, x: inverse_rms(x), "shape"),
    "second argument": (lambda s, x, scale: rms(x) * scale, "formula"),
    "mish gate": (lambda s, x, gate: rms(x) * s.g * F.mish(gate), "mish"),
}


@pytest.mark.parametrize("name", ZOO)
def test_a_lookalike_is_skipped_with_its_reason(name):
    forward, reason = ZOO[name]
    module = module_of(forward, calls=0, log=[], seen=nn.Buffer(torch.ones(())))
    cls = type(module)
    with pytest.warns(UserWarning, match="no norm was swapped"):
        normswap.patch(module, kernel="triton")
    (entry,) = normswap.report(module).skipped
    assert reason in entry.reason
    assert (type(module), module.calls, module.log, module.seen) == (cls, 0, [], 1)


BRANCHES = {
    "length": lambda s, x: rms(x) * s.g if x.shape[1] < 100 else x * s.g,
    "eps by length": lambda s, x: x * inverse_rms(x, 1e-5 if len(x) < 4 else 1.0) * s.g,
    "element count": lambda s, x: rms(x) * s.g * (1 if x.numel() < 10_000 else 2),
    "one row": lambda s, x: rms(x) * s.g if x.size(0) > 1 else x * s.g,
    "device": lambda s, x: rms(x) * s.g * (2 if x.is_cuda else 1),
    "dtype": lambda s, x: rms(x) * s.g if x.dtype == torch.float32 else x.tanh() * s.g,
    "rank": lambda s, x: rms(x) * s.g if x.ndim == 3 else x * s.g,
    "layout": lambda s, x: rms(x) * s.g if x.is_contiguous() else -rms(x) * s.g,
    "autocast": lambda s, x: rms(x) * s.g * (3 if torch.is_autocast_enabled(DEVICE) else 1),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_that_the_probe_did_not_take_still_runs(name):
    stock = module_of(BRANCHES[name])
    module = normswap.patch(copy.deepcopy(stock), kernel="triton")
    inputs = [randn(*rows, WIDTH) for rows in ((2, 3), (5, 200), (1, 3), (4,), (2, 3, 4))]
    inputs += [randn(3, 2, WIDTH).transpose(0, 1), randn(2, 3, WIDTH, dtype=torch.bfloat16)]
    for x in inputs:
        for autocast in (False, True):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
                # In bf16 the original rounds at every step; a wrong branch is off by far more.
                slack = 1e-5 if x.dtype == torch.float32 else 0.05
                torch.testing.assert_close(module(x), stock(x), rtol=0, atol=slack)


def test_a_layer_norm_of_one_element_is_skipped_as_a_constant():
    model = normswap.patch(nn.Sequential(nn.LayerNorm(1), nn.LayerNorm(2)))
    (entry,) = normswap.report(model).skipped
    assert (entry.name, "does not depend on its input" in entry.reason) == ("0", True)


def test_further_arguments_go_to_the_original():
    def forward(self, hidden, residual=None, scale=1.0):
        return (
            rms(hidden) * self.g * scale if residual is None else (rms(hidden + residual), residual)
        )

    stock = module_of(forward)
    module, (x, other) = normswap.patch(copy.deepcopy(stock), kernel="triton"), randn(2, 4, WIDTH)
    calls = [((x,), {}, "triton"), ((), {"hidden": x}, "triton"), ((x, None), {}, "triton")]
    calls += [((x, other), {}, "pytorch"), ((x,), {"scale": 2.0}, "pytorch")]
    for args, kwargs, backend in calls:
        torch.testing.assert_close(module(*args, **kwargs), stock(*args, **kwargs))
        assert backends(module) == {backend}


def grouped(x, groups):
    return rms(x.unflatten(-1, (groups, -1))).flatten(-2)


REAL = {
    "swish": (lambda s, x: x * s.act(F.layer_norm(x, (WIDTH,), s.g, s.shift)), (9, WIDTH)),
    "ends in silu": (lambda s, x: F.silu(F.layer_norm(x, (WIDTH,), s.g)), (9, WIDTH)),
    "ends in relu": (lambda s, x: (rms(x) * s.g + s.shift).relu(), (9, WIDTH)),
    "gelu gate": (lambda s, x, z: rms(x) * s.g * F.gelu(z), (9, WIDTH)),
    "unit length": (lambda s, x: F.normalize(x, dim=-1) * WIDTH**0.5 * (s.g + 1), (9, WIDTH)),
    "sum of squares": (lambda s, x: x * (x.pow(2).sum(-1, True) + 1e-5).rsqrt() * s.g, (9, WIDTH)),
    "half offset": (lambda s, x: rms(x.float()).type_as(x) * (s.g + 0.5), (9, WIDTH)),
    "bias only": (lambda s, x: rms(x) + s.shift, (9, WIDTH)),
    "eps on the sum": (
        lambda s, x: x * (x.square().sum(-1, True) + 1e-4).rsqrt() * WIDTH**0.5,
        (9, WIDTH),
    ),
    "groups": (lambda s, x: grouped(x, 4) * s.g, (3, 9, WIDTH)),
    "gate after": (lambda s, x, z: rms(x) * s.g * z.sigmoid(), (9, WIDTH)),
    "gate before": (
        lambda s, x, z=None: grouped(x if z is None else x * F.silu(z), 2) * s.g,
        (9, WIDTH),
    ),
    "axis 1": (lambda s, x: rms(x.transpose(1, 2)).transpose(1, 2) * s.g[:, None], (3, WIDTH, 9)),
    "two axes": (lambda s, x: F.layer_norm(x, x.shape[-2:], s.plane), (9, 4, WIDTH)),
}


@pytest.mark.parametrize("name", REAL)
def test_a_users_own_spelling_is_swapped(name):
    forward, shape = REAL[name]
    stock = module_of(forward, act=nn.Sigmoid(), shift=nn.Parameter(torch.zeros(WIDTH)))
    if name == "two axes":
        del stock.g, stock.shift
        stock.plane = nn.Parameter(randn(4, WIDTH))
    stock = stock.bfloat16()
    module = normswap.patch(copy.deepcopy(stock), kernel="triton", strict=True)
    inputs = [randn(*shape, dtype=torch.bfloat16) for _ in range(1 + ("gate" in name))]
    assert check_module(module, stock, *inputs)[0].stride() == stock(*inputs).stride()
    assert backends(module) == {"triton"}


STAGES = [
    [lambda x: x, lambda x: x.float(), lambda x: x.clamp(max=500), lambda x: x + 1e-3],
    [
        lambda x: x,
        lambda x: x - x.mean(-1, True),
        lambda x: x - x.mean(-1, True).detach(),
        lambda x: x - x.mean(),
    ],
    [
        rms,
        lambda x: x / (x * x).mean(-1, True).add(1e-3).sqrt(),
        lambda x: x * (x.square().sum(-1, True) / WIDTH + 1e-6) ** -0.5,
        lambda x: x * (x.square().sum(-1, True) / (WIDTH - 1) + 1e-6) ** -0.5,
        lambda x: x / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt(),
        lambda x: x / (x.square().mean(-1, True).sqrt() + 1e-8),
        lambda x: x * inverse_rms(x).clamp(max=100),
        lambda x: x * inverse_rms(x, 0).mul(1.00001),
        lambda x: x * (x.square().mean(-2, True) + 1e-5).rsqrt(),
    ],
]
AFFINE = [
    lambda y, g: y * g,
    lambda y, g: y * (1 + g),
    lambda y, g: y + g,
    lambda y, g: y * g * g,
    lambda y, g: y / g,
]


@settings(max_examples=150)
@given(stages=st.tuples(*map(st.sampled_from, STAGES)), affine=st.sampled_from(AFFINE))
@pytest.mark.filterwarnings("ignore:normswap. no norm")
def test_generated_modules_keep_their_results(stages, affine):
    def forward(self, x):
        for stage in stages:
            x = stage(x)
        return affine(x, self.g)

    torch.manual_seed(0)
    stock = module_of(forward).double()
    module = normswap.patch(copy.deepcopy(stock), kernel="triton")
    report = normswap.report(module)
    assert len(report.swapped) == 1 or report.skipped[0].reason
    # The first two stages keep a norm a norm, and so do the first three ways to divide.
    is_norm = all(STAGES[i].index(stages[i]) < n for i, n in enumerate((1, 2, 3)))
    assert report.swapped or not (is_norm and AFFINE.index(affine) < 3)
    for scale in (1e-4, 1.0, 1e3):
        x, dy = (
            (scale * (randn(2, 5, WIDTH) + 1)).double().requires_grad_(),
            randn(2, 5, WIDTH).double(),
        )
        for a, b in zip(
            *[(y := m(x), *torch.autograd.grad(y, (x, m.g), dy)) for m in (module, stock)],
            strict=True,
        ):
            torch.testing.assert_close(a, b, rtol=0, atol=2e-6 * b.abs().max().item())
    assert backends(module) <= {"triton"} or stages[0] is STAGES[0][1]
