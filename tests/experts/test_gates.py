"""Gates are known by what they compute, and those that only resemble one are left."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from normswap.experts.feature import foresee_gate
from normswap.experts.gate import ExpertGate, GateNumbers
from tests.experts.support import BF16, FP32, Mixture, check, clamped, inputs, outcomes, patched
from tests.support import DEVICE, check_module, randn


def halves(function):
    return lambda module, x: function(*x.chunk(2, -1))


def gate(function="silu", layout="halves", is_up_first=False, **numbers):
    return ExpertGate(layout, function, is_up_first, GateNumbers(**numbers))


KNOWN = {
    "gpt-oss": (
        clamped,
        gate(layout="interleaved", alpha=1.702, offset=1, gate_high=2, up_low=-2, up_high=2),
    ),
    "clamped after": (
        halves(lambda g, u: F.silu(g).clamp(max=1.5) * u.clamp(min=-1)),
        gate(result_high=1.5, up_low=-1),
    ),
    "up first": (
        halves(lambda u, g: (u - 0.5) * F.gelu(g)),
        gate("gelu", "halves", True, offset=-0.5),
    ),
    "squared ReLU": (halves(lambda g, u: g.relu() ** 2 * u), gate("relu2")),
    "in fp32": (halves(lambda g, u: (F.silu(g.float()) * u.float()).to(g.dtype)), gate()),
    "ReLU": (halves(lambda g, u: g.clamp_max(3).relu() * u), gate("relu", gate_high=3)),
    "a far clamp": (
        halves(lambda g, u: g.sigmoid() * u.clamp(max=1e9)),
        gate("sigmoid", up_high=1e9),
    ),
    "pairs": (
        lambda m, x: (
            F.gelu((p := x.unflatten(-1, (-1, 2)))[..., 1], approximate="tanh") * p[..., 0]
        ),
        gate("gelu_tanh", "interleaved", True),
    ),
}


@pytest.mark.parametrize("name", KNOWN)
def test_known_gates(name):
    assert foresee_gate(Mixture(KNOWN[name][0]).experts) == KNOWN[name][1]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("name", KNOWN)
def test_known_gates_meet_the_accuracy_rule(name, dtype):
    stock = Mixture(KNOWN[name][0]).to(dtype)
    check(ours := patched(stock), stock, inputs(stock, 30, dtype=dtype))
    assert (outcomes(ours), outcomes(ours, "gated activation")) == ({"triton"}, set())


def counts_calls(module, x):
    module.limit += 1
    return clamped(module, x)


LOOKALIKES = {
    "clamps the product": halves(lambda g, u: (F.silu(g) * u).clamp(max=1e30)),
    "clamps one use of two": halves(lambda g, u: g * torch.sigmoid(g.clamp(max=5)) * u),
    "clamps after the offset": halves(lambda g, u: F.silu(g) * (u + 1).clamp(max=1e3)),
    "clamps twice": halves(lambda g, u: F.silu(g) * u.clamp(max=9).clamp(max=1e9)),
    "a far ReLU": halves(lambda g, u: F.silu(g) * (u + (u - 1e12).relu())),
    "detaches": halves(lambda g, u: F.silu(g) * u.detach()),
    "scales": halves(lambda g, u: F.silu(g) * u * 1.0001),
    "mixes rows": halves(lambda g, u: F.silu(g) * u[:1]),
    "counts rows": halves(lambda g, u: F.silu(g) * u if len(g) < 1000 else g),
    "drops out": halves(lambda g, u: F.dropout(F.silu(g) * u, 0.001)),
    "counts calls": counts_calls,
    "clamps to NaN": halves(lambda g, u: F.silu(g) * u.clamp(max=float("nan"))),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_are_left(name):
    model = patched(Mixture(LOOKALIKES[name]))
    assert not isinstance(foresee_gate(model.experts), ExpertGate)
    assert len(outcomes(model, "gated activation")) == 1 and model.experts.limit == 2


def test_a_new_limit_or_activation_takes_effect():
    for formula, name, value in ((clamped, "limit", 0.5), (None, "act_fn", nn.GELU())):
        stock = Mixture(formula)
        ours, given = patched(stock), inputs(stock)
        ours(*given)
        for model in (ours, stock):
            setattr(model.experts, name, value)
        check(ours, stock, given)
        assert not outcomes(ours, "gated activation")


def test_a_value_on_a_bound_has_pytorchs_gradient():
    stock = Mixture(clamped, has_bias=True)
    stock.experts.gate_up_proj.data.zero_()
    stock.experts.gate_up_proj_bias.data = torch.tensor([2.0, 2, 2, -2], device=DEVICE).repeat(
        4, 12
    )
    check(patched(stock), stock, inputs(stock))


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.norm = (
            nn.Linear(40, 1, bias=False),
            nn.LayerNorm(40, elementwise_affine=False),
        )

    def forward(self, x, y):
        return F.sigmoid(self.gate(x)) * y


@pytest.mark.parametrize(("dtype", "autocast"), [(BF16, False), (FP32, False), (FP32, True)])
def test_a_shared_experts_gate(dtype, autocast):
    stock = Shared().to(DEVICE, dtype)
    ours = patched(stock)
    check_module(ours, stock, *randn(2, 3, 7, 40, dtype=dtype), autocast=autocast)
    assert outcomes(ours, "gated activation") == {"triton"}


def test_other_broadcasts_keep_the_original():
    stock = Shared().to(DEVICE)
    ours, x = patched(stock), randn(7, 40)
    for y in (randn(3, 7, 40), randn(1, 40), randn(40, 7).T, randn(7, 40).long()):
        found, due = ours(x, y), stock(x, y)
        assert found.equal(due) and found.stride() == due.stride()
        assert outcomes(ours, "gated activation") != {"triton"}
