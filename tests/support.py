"""Oracles and the accuracy rule. Nothing here uses normswap's own formulas."""

import copy
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from normswap import functional

ROOT = Path(__file__).parent.parent
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")

ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
"""The environment of a child process that runs the kernels in the interpreter."""

KINDS = ("layer", "rms", "swish")
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
OURS = {
    "layer": functional.layer_norm,
    "rms": functional.rms_norm,
    "swish": functional.swish_layer_norm,
}


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def formula(kind, x, weight=None, bias=None, eps=1e-5, axes=(-1,)):
    """The contract, in the dtype of `x`, or in fp32 with one rounding if that is a half type."""
    h = x.to(torch.promote_types(x.dtype, torch.float32))
    u = h if kind == "rms" else h - h.mean(axes, keepdim=True)
    y = u / torch.sqrt(u.square().mean(axes, keepdim=True) + eps)
    trailing = (None,) * (x.ndim - 1 - axes[-1] % x.ndim)
    if weight is not None:
        y = y * weight[(..., *trailing)]
    if bias is not None:
        y = y + bias[(..., *trailing)]
    return (h * torch.sigmoid(y) if kind == "swish" else y).to(x.dtype)


def ulp(tensor, dtype):
    """One unit in the last place of the tensor's largest value."""
    info = torch.finfo(dtype)
    return info.eps * 2 ** math.floor(math.log2(max(tensor.abs().max().item(), info.tiny)))


def assert_accurate(ours, eager, exact, what=""):
    """At most twice the error of the eager code, plus one unit in the last place."""
    assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype), what
    if exact.numel():
        error, allowed = [(t.double() - exact).abs().max().item() for t in (ours, eager)]
        assert error <= 2 * allowed + ulp(exact, ours.dtype), f"{what}: {error} vs eager {allowed}"


def evaluate(function, inputs, cotangents):
    """The outputs, and then the gradient of each input."""
    leaves = [t if t is None else t.detach().requires_grad_() for t in inputs]
    outputs = function(*leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    if not cotangents:
        cotangents += [randn(*o.shape, dtype=o.dtype) for o in outputs]
    pairs = [(o, c.to(o.dtype)) for o, c in zip(outputs, cotangents, strict=True) if c is not None]
    present = [t for t in leaves if t is not None]
    used, weights = zip(*pairs, strict=True)
    gradients = torch.autograd.grad(used, present, weights, materialize_grads=True)
    return [t.detach() for t in (*outputs, *gradients)]


def check(ours, eager, inputs, cotangents=(), exact=None):
    """Holds `ours` to the accuracy rule, against `eager` and its float64 evaluation."""
    cotangents = list(cotangents)
    doubles = [t if t is None else t.double() for t in inputs]
    runs = ((ours, inputs), (eager, inputs), (exact or eager, doubles))
    results = [evaluate(function, tensors, cotangents) for function, tensors in runs]
    for position, triple in enumerate(zip(*results, strict=True)):
        assert_accurate(*triple, what=f"result {position}")
    return results[0]


def check_norm(kind, x, weight=None, bias=None, eps=1e-5, axis=None, cotangents=()):
    axes = tuple(range(-(1 if weight is None else weight.ndim), 0)) if axis is None else (axis,)
    return check(
        lambda *t: OURS[kind](*t, eps, "triton", axis=axis),
        lambda *t: formula(kind, *t, eps, axes),
        [x, weight, bias],
        cotangents,
    )


class InFloat64(torch.overrides.TorchFunctionMode):
    """Turns the casts inside a model into casts to float64, for an exact evaluation."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        def widen(a):
            return torch.float64 if isinstance(a, torch.dtype) and a.is_floating_point else a

        func = torch.Tensor.double if func is torch.Tensor.float else func
        return func(*map(widen, args), **{k: widen(v) for k, v in (kwargs or {}).items()})


def check_module(patched, stock, *inputs, autocast=False):
    """Holds a patched module to the accuracy rule, its parameters' gradients included."""
    names = [name for name, _ in stock.named_parameters()]

    def caller(module, context):
        def call(*tensors):
            parameters = dict(zip(names, tensors[len(inputs) :], strict=True))
            with context():
                return torch.func.functional_call(module, parameters, tensors[: len(inputs)])

        return call

    def context():
        return torch.autocast(DEVICE, torch.bfloat16, enabled=autocast)

    tensors = [*inputs, *stock.parameters()]
    exact = caller(copy.deepcopy(stock).double(), InFloat64)
    return check(caller(patched, context), caller(stock, context), tensors, exact=exact)


def randomize(module):
    """Fresh norms have weights of one and biases of zero, which would hide mistakes."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.ndim == 1 or not list(module.children()):
                parameter.add_(0.3 * torch.randn_like(parameter))
    return module


def aten(kind, x, weight=None, bias=None, eps=1e-5):
    if kind == "rms":
        return F.rms_norm(x, x.shape[-1:], weight, eps)
    y = F.layer_norm(x, x.shape[-1:], weight, bias, eps)
    return y if kind == "layer" else x * torch.sigmoid(y)


def python(*arguments, env=None, cwd=ROOT, succeeds=True):
    """Runs a fresh interpreter. A value of `None` in `env` unsets that variable."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    merged = {**os.environ, "PYTHONPATH": path, **(env or {})}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={key: value for key, value in merged.items() if value is not None},
        cwd=cwd,
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode == 0) == succeeds, done.stdout[-3000:] + done.stderr[-6000:]
    return done
