import re

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import normswap
from normswap import Kernel, Quant, functional
from normswap.compat import paddle
from normswap.fx import fuse_norms, fused_rms_norm
from tests.support import DEVICE, KINDS, OURS, randn, randomize


class Wrap(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(randn(16))

    def forward(self, x):
        return self.function(x, self.weight)


def calls(graph_module):
    return [node.target for node in graph_module.graph.nodes if node.op.startswith("call")]


@pytest.mark.parametrize("kernel", [Kernel.TRITON, "pytorch"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_function_traces_as_one_node(kind, kernel):
    module, x = Wrap(lambda x, w: OURS[kind](x, w, None, 1e-5, kernel)), randn(4, 16)
    traced = torch.fx.symbolic_trace(module)
    assert calls(traced) == [OURS[kind]]
    assert torch.equal(traced(x), module(x))


TRACEABLE = {
    "residual and quant": lambda x, w: (
        functional.rms_norm(x, w, residual=x, quant=Quant(torch.int8))[0].values
    ),
    "normal": lambda x, w: functional.normal(x, 2.0),
    "normal_": lambda x, w: functional.normal_(x.clone()),
    "logit_": lambda x, w: functional.logit_(x.sigmoid(), 1e-3),
    "paddle rms": lambda x, w: paddle.fused_rms_norm(x, w, None, 1e-5, residual=x)[0],
    "paddle layer": lambda x, w: paddle.fused_layer_norm(x, w, w, 1e-5, 0.5, residual=x)[0],
}
LAYERS = [normswap.FusedLayerNorm, normswap.FusedRMSNorm, normswap.SwishLayerNorm]


@pytest.mark.parametrize("name", [*TRACEABLE, *range(3), "patched"])
def test_everything_else_traces(name):
    if name in TRACEABLE:
        module = Wrap(TRACEABLE[name])
    else:
        layer = (
            normswap.patch(Wrap(llama)) if name == "patched" else LAYERS[name](16, kernel="triton")
        )
        module = randomize(nn.Sequential(layer)).to(DEVICE)
    x, outputs = randn(4, 16), []
    for function in (module, torch.fx.symbolic_trace(module)):
        torch.manual_seed(1)
        outputs.append(function(x))
    assert torch.equal(*outputs)


def llama(x, w):
    h = x.to(torch.float32)
    return w * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


SPELLINGS = {
    "llama": llama,
    "square": lambda x, w: x * (x.square().mean(-1, True) + 1e-3).rsqrt(),
    "product": lambda x, w: torch.rsqrt(1e-3 + torch.mean(x * x, dim=1, keepdim=True)) * x,
    "division": lambda x, w: x / torch.sqrt((x**2).mean(-1, keepdim=True) + 1e-3) * w,
    "power": lambda x, w: x * (x.pow(2).mean((-2, -1), keepdim=True) + 1e-3) ** -0.5 * w,
    "t5": lambda x, w: x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-3),
    "type_as": lambda x, w: (
        x.float() * torch.rsqrt(x.float().pow(2).mean(-1, True) + 1e-3)
    ).type_as(x),
    "other axis": lambda x, w: x * torch.rsqrt(x.pow(2).mean(0, True) + 1e-3) * w,
}
TRACERS = {
    "trace": lambda module, x: torch.fx.symbolic_trace(module),
    "export": lambda module, x: torch.export.export(module, (x,)).module(),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", SPELLINGS)
def test_an_inline_norm_becomes_one_node(name, tracer, dtype):
    module, x = Wrap(SPELLINGS[name]).to(dtype), randn(3, 5, 16, dtype=dtype).requires_grad_()
    fused = fuse_norms(TRACERS[tracer](module, x), kernel="triton")
    assert calls(fused).count(fused_rms_norm) == 1
    assert not re.search("mean|sqrt|pow|square|mul|div", str(calls(fused)))
    results = [(y := m(x), torch.autograd.grad(y, x, y.detach().cos())) for m in (fused, module)]
    slack = 1e-5 if dtype == torch.float32 else 0.06
    torch.testing.assert_close(*results, rtol=slack, atol=slack)


def reads_variance(x, w):
    variance = x.pow(2).mean(-1, keepdim=True)
    return x * torch.rsqrt(variance + 1e-3) + variance


def writes_between(x, w):
    x = x.clone()
    inverse = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3)
    x.add_(1)
    return x * inverse


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize(
    "function",
    [
        reads_variance,
        writes_between,
        lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1, True) + w.abs()),
        lambda x, w: x * torch.rsqrt(x.pow(4).mean(-1, True) + 1e-3),
        lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1) + 1e-3),
        lambda x, w: (x + 1) * torch.rsqrt(x.pow(2).mean(-1, True) + 1e-3),
        lambda x, w: torch.sqrt(x.pow(2).mean(-1, True) + 1e-3) / x,
        lambda x, w: x * torch.rsqrt(torch.add(x.pow(2).mean(-1, True), 1e-3, alpha=2)),
    ],
)
def test_a_near_miss_is_left_alone(function, tracer):
    graph_module = TRACERS[tracer](Wrap(function), randn(16, 16))
    before = calls(graph_module)
    assert calls(fuse_norms(graph_module)) == before


@pytest.mark.parametrize("kernel", ["triton", "pytorch"])
def test_the_flop_counter_gets_the_cost(kernel):
    x = randn(3, 5, 16)
    with FlopCounterMode(display=False) as counter:
        functional.rms_norm(x, axis=1, kernel=kernel)
    assert counter.get_total_flops() == 2 * 3 * x.numel() + 3 * 16
