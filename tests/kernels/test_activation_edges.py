"""Each activation at zero, far from it, and at infinities and NaN, against PyTorch's."""

import copy
import functools
import itertools
import math

import pytest
import torch
from torch import nn

import normswap
from normswap.launch.compile import device_properties
from normswap.launch.plan import Bound, describe_backward, describe_forward
from normswap.layout import meta_of
from normswap.spec import Gate, Spec
from tests.blocks import RMS, Gated, NormThen, sites_on_triton
from tests.support import DEVICE, DTYPES, evaluate, randn, randomize

ACTIVATIONS = {
    "silu": nn.SiLU(),
    "gelu": nn.GELU(),
    "gelu_tanh": nn.GELU("tanh"),
    "sigmoid": nn.Sigmoid(),
    "relu": nn.ReLU(),
}
# The cube of 2e13 and the square of 2e19 overflow in fp32, and so does the exponential of 100.
SIZES = [0.0, 1e-30, 1.0, 30.0, 200.0, 6e4, 1e12, 2e13, 1e14, 1e18, 3e19, 1e30, math.inf]
VALUES = [*SIZES, *[-size for size in SIZES], math.nan]
FACTORS = [1.5, 0.0, math.inf, -math.inf, math.nan]

each_activation = pytest.mark.parametrize("name", ACTIVATIONS)


def pair(module, dtype):
    stock = module.to(DEVICE, dtype)
    holder = nn.Sequential(copy.deepcopy(stock), nn.LayerNorm(2))
    return normswap.patch(holder, kernel="triton")[0], stock


def crossed(dtype, *lists):
    """One row for each list, and one column for each combination."""
    return torch.tensor(list(itertools.product(*lists)), device=DEVICE).T.to(dtype).contiguous()


def assert_like_pytorch(name, ours, stock, inputs, dy):
    """ReLU has no arithmetic, so it must agree in every element.

    PyTorch's smooth ones overflow on the way to some finite results, and differently on each
    device. So an element may agree with its float64 evaluation instead.
    """
    doubles = [t.double() for t in inputs]
    wide = copy.deepcopy(stock).double()
    runs = [evaluate(f, t, [dy]) for f, t in ((ours, inputs), (stock, inputs), (wide, doubles))]
    for position, (got, eager, exact) in enumerate(zip(*runs, strict=True)):
        exact = exact.to(got.dtype)
        if name == "relu":
            torch.testing.assert_close(got, eager, rtol=0, atol=0, equal_nan=True)
            continue
        eps = torch.finfo(got.dtype).eps
        agrees = [
            # Where a slope underflows, an infinite factor gives NaN or infinity by chance.
            torch.where(want.isfinite(), got.isclose(want, 4 * eps, 4 * eps), ~got.isfinite())
            for want in (eager, exact)
        ]
        wrong = ~(agrees[0] | agrees[1])
        assert not wrong.any(), (position, wrong.nonzero(), got[wrong], eager[wrong], exact[wrong])


@each_activation
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_gated_activation(name, dtype):
    ours, stock = pair(Gated(ACTIVATIONS[name]), dtype)
    value, factor, dy = crossed(dtype, VALUES, FACTORS, FACTORS)
    assert_like_pytorch(name, ours, stock, [torch.cat([value, factor])[None]], dy[None])
    assert sites_on_triton(ours) == ["gated activation"]


class Shifted(nn.Module):
    """Takes the norm's bias as an input. With a weight of zero, the activation gets just that."""

    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, bias):
        is_grouped = isinstance(self.block.norm, nn.GroupNorm)
        x = torch.arange(len(bias), device=DEVICE).to(bias.dtype).sin()
        parameters = {"norm.weight": torch.zeros_like(bias), "norm.bias": bias}
        x = x.view(1, -1, 1) if is_grouped else x.view(1, -1)
        return torch.func.functional_call(self.block, parameters, x).flatten()


@each_activation
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "norm", [nn.LayerNorm, lambda n: nn.GroupNorm(1, n)], ids=["rows", "groups"]
)
def test_an_activation_after_a_norm(name, dtype, norm):
    bias, dy = crossed(dtype, VALUES, FACTORS)
    ours, stock = pair(NormThen(norm(len(bias)), ACTIVATIONS[name]), dtype)
    assert_like_pytorch(name, Shifted(ours), Shifted(stock), [bias], dy)
    assert sites_on_triton(ours) == ["activation after a norm"]


class GateKernels(torch.autograd.Function):
    @staticmethod
    def launch(describe, tensors, wanted):
        card = device_properties(device := tensors["x"].device)
        description = describe({name: meta_of(t) for name, t in tensors.items()}, card)
        bound = Bound(description, tensors, device, card)
        results = bound.run(list(tensors.values()))
        return [results[bound.places[name]] for name in wanted]

    @staticmethod
    def forward(ctx, spec, x, gate):
        ctx.spec, ctx.operands = spec, {"x": x, "gate": gate}
        describe = functools.partial(describe_forward, spec)
        return GateKernels.launch(describe, ctx.operands, ["y"])[0]

    @staticmethod
    def backward(ctx, dy):
        def describe(given, card):
            operands = {name: given[name] for name in ctx.operands}
            return describe_backward(ctx.spec, operands, given, list(operands), card)

        return None, *GateKernels.launch(describe, {**ctx.operands, "dy": dy}, ["dx", "dgate"])


class Product(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.activation = activation

    def forward(self, x, gate):
        return x * self.activation(gate)


@each_activation
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gate_stage(name, dtype):
    """No model's code is recognised as a norm with a ReLU gate, so this plans the call itself."""
    gate, x, dy = crossed(dtype, VALUES, FACTORS, FACTORS)[:, None]
    spec = Spec((1,), dtype, epilogue=(Gate(name),))

    def ours(x, gate):
        return GateKernels.apply(spec, x, gate)

    assert_like_pytorch(name, ours, Product(ACTIVATIONS[name]), [x, gate], dy)


class BiasedRMS(RMS):
    """Rounds before it adds the bias, so in a half type many sums are exactly zero."""

    def __init__(self, width):
        super().__init__(width)
        self.bias = nn.Parameter(torch.ones(width))

    def forward(self, x):
        h = x.float()
        h = (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
        return self.weight * h + self.bias


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "norm",
    [BiasedRMS, nn.LayerNorm, lambda _: nn.GroupNorm(2, 8)],
    ids=["rounding", "layer", "groups"],
)
def test_no_gradient_passes_where_relu_gave_zero(norm, dtype):
    """As in `sqrt(relu(norm(x)))`, whose incoming gradient is infinite exactly there."""
    ours, stock = pair(randomize(NormThen(norm(256), nn.ReLU())), dtype)
    x = randn(8, 8, 256, dtype=dtype).requires_grad_()
    for module in (stock, ours):
        y, leaves = module(x), [x, *module.parameters()]
        dy = torch.ones_like(y)
        poisoned, clean = [
            torch.autograd.grad(y, leaves, dy.masked_fill(y == 0, fill), retain_graph=True)
            for fill in (math.inf, 0)
        ]
        torch.testing.assert_close(poisoned, clean, rtol=0, atol=0)
    assert sites_on_triton(ours) == ["activation after a norm"]
