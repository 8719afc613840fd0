"""LoRA layers as PEFT makes them, and their float64 oracle."""

import copy

import pytest
import torch
from torch import nn

import normswap
from tests.support import DEVICE, assert_accurate, randn

peft = pytest.importorskip("peft")

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
WIDTH, OUT = 24, 40
no_norms = pytest.mark.filterwarnings("ignore:normswap. no norm was swapped")


def with_lora(model, targets="all-linear", **options):
    """PEFT keeps the adapters of a half-precision model in fp32."""
    torch.manual_seed(1)
    options = {"r": 4, "lora_alpha": 6, "init_lora_weights": False, **options}
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, **options)).train()


def adapted(dtype=BF16, base=None, has_bias=True, width=WIDTH, out=OUT, **options):
    torch.manual_seed(0)
    linear = base or nn.Linear(width, out, has_bias, device=DEVICE, dtype=dtype)
    return with_lora(nn.Sequential(linear), "0", **options)


def layer_of(model):
    return model.base_model.model[0]


def pair(*args, **options):
    stock = adapted(*args, **options)
    return normswap.patch(copy.deepcopy(stock), kernel="triton"), stock


def reason(model):
    (entry,) = normswap.report(model).sites
    assert entry.backend or entry.reason, "it has not run"
    return entry.reason


def generator_state():
    return torch.cuda.get_rng_state() if DEVICE == "cuda" else torch.get_rng_state()


def cotangent(y):
    """Exact in every dtype."""
    return torch.arange(y.numel(), device=DEVICE).sin().to(BF16).mul(64).round().view(y.shape) / 64


def run(model, x, autocast=None, call=lambda model, x: model(x)):
    """The output, each gradient, and the generator's state afterwards."""
    torch.manual_seed(2)
    x = x.detach().requires_grad_(x.requires_grad)
    model.zero_grad()
    with torch.autocast(DEVICE, autocast, enabled=autocast is not None):
        y = call(model, x)
    y.backward(cotangent(y).to(y.dtype))
    found = {name: p.grad for name, p in model.named_parameters()} | {"x": x.grad, "y": y.detach()}
    return {name: t for name, t in found.items() if t is not None}, generator_state()


def assert_same_bits(ours, stock):
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)


def assert_is_peft(model, stock, x, autocast=None, call=lambda model, x: model(x)):
    """The accuracy rule, against PEFT's code in float64 under the mask that `stock` drew."""
    exact, masks = copy.deepcopy(stock).double(), []
    dropout, twin = [layer_of(m).lora_dropout["default"] for m in (stock, exact)]
    hook = dropout.register_forward_hook(lambda _, args, y: masks.append((y != 0) | (args[0] == 0)))
    (expected, state), (actual, our_state) = [run(m, x, autocast, call) for m in (stock, model)]
    hook.remove()
    keep = 1 - getattr(dropout, "p", 0) * dropout.training
    twin.register_forward_hook(lambda _, args, y: args[0] * masks[0] / keep)
    truth = run(exact, x.double(), None, call)[0]
    assert torch.equal(our_state, state)
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_accurate(actual[name], expected[name], truth[name], name)
    assert reason(model) == ""


def an_input(dtype=BF16, *shape):
    return randn(*shape or (3, 7, WIDTH), dtype=dtype).requires_grad_()
