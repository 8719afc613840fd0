"""The fast path takes only tensors and modes that it knows. The original gets the rest."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import normswap
from tests.blocks import RMS, PreNorm
from tests.support import DEVICE, randn, randomize


class Tagged(torch.Tensor):
    pass


def in_inference_mode(x):
    with torch.inference_mode():
        return x.clone()


UNUSUAL = {
    "nested": lambda x: torch.nested.nested_tensor([x, x[:2]]),
    "jagged": lambda x: torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged),
    "sparse": lambda x: x.to_sparse(),
    "compressed": lambda x: x.to_sparse_csr(),
    "lazily negated": lambda x: torch.complex(x, x).conj().imag,
    "a subclass": lambda x: x.as_subclass(Tagged),
    "from inference mode": in_inference_mode,
    "complex": lambda x: x.cfloat(),
    "empty": lambda x: x[:0],
}


def outcome(module, x):
    try:
        y = module(x)
    except (RuntimeError, TypeError) as error:
        return type(error), []
    return type(y), [t.detach().to_dense() for t in (y.unbind() if y.is_nested else [y])]


@pytest.mark.parametrize("name", UNUSUAL)
@pytest.mark.parametrize("make", [nn.LayerNorm, RMS])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_unusual_input_after_a_usual_one(name, make):
    stock, x = randomize(make(16)).to(DEVICE), randn(4, 16)
    norm = normswap.patch(copy.deepcopy(stock), kernel="triton")
    norm(x)
    (ours, values), (theirs, expected) = [outcome(m, UNUSUAL[name](x)) for m in (norm, stock)]
    assert ours is theirs
    torch.testing.assert_close(values, expected, rtol=0, atol=0)
    (entry,) = normswap.report(norm).swapped
    assert (entry.backend, bool(entry.reason)) == ("pytorch", True)


@pytest.mark.parametrize("name", ["lazily negated", "a subclass"])
def test_an_unusual_gradient_after_a_usual_one(name):
    stock, (x, dy), results = randomize(PreNorm(16)).to(DEVICE), randn(2, 4, 16), []
    for model in (normswap.patch(copy.deepcopy(stock), kernel="triton"), stock):
        for y in (model.first(x.requires_grad_()), model(x)):
            results += [
                torch.autograd.grad(y, x, g, retain_graph=True)[0] for g in (dy, UNUSUAL[name](dy))
            ]
    torch.testing.assert_close(results[:4], results[4:], rtol=1e-4, atol=1e-4)


class HalvesRoots(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result / 2 if function is torch.ops.aten.rsqrt.default else result


class HalvesSilu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result / 2 if function is nn.functional.silu else result


@pytest.mark.parametrize("mode", [HalvesRoots, HalvesSilu])
def test_an_unknown_mode_sees_the_originals_operators(mode):
    stock, x = randomize(PreNorm(16)).to(DEVICE), randn(4, 16)
    model = normswap.patch(copy.deepcopy(stock), kernel="triton")
    model(x)
    with mode():
        assert torch.equal(model(x), stock(x))
    report = normswap.report(model)
    assert all(mode.__name__ in entry.reason for entry in (*report.swapped, *report.sites))


def test_a_sum_of_frozen_inputs_needs_no_gradient():
    y, total = normswap.FusedRMSNorm(16, device=DEVICE, kernel="triton")(
        randn(4, 16), residual=randn(4, 16)
    )
    assert (y.requires_grad, total.requires_grad) == (True, False)
