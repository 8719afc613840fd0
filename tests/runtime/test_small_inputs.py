"""What `auto` leaves to ATen."""

import copy
import functools
import re
import types

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn

import normswap
from normswap.patched.subclass import is_swapped
from normswap.reasons import Reason
from normswap.runtime import backend
from tests.models import backends, batch, pair, step
from tests.support import DEVICE, needs_gpu, randn, randomize

NATIVE = [
    lambda: nn.LayerNorm(24, eps=0.1),
    lambda: nn.LayerNorm((5, 24), bias=False),
    lambda: nn.LayerNorm(24, elementwise_affine=False),
    lambda: nn.RMSNorm(24),
    lambda: nn.RMSNorm((5, 24), eps=0.1, elementwise_affine=False),
    lambda: nn.GroupNorm(1, 5, eps=0.1),
    lambda: nn.GroupNorm(5, 5, affine=False),
]


@needs_gpu
def test_auto_leaves_small_inputs_to_aten_and_says_so():
    norm = normswap.patch(nn.LayerNorm(1024, device=DEVICE))
    for rows, expected in ((8, "pytorch"), (32768, "triton"), (16, "pytorch")):
        norm(randn(rows, 1024))
        (entry,) = normswap.report(norm).swapped
        assert (entry.backend, "faster" in entry.reason) == (expected, expected == "pytorch")


class Added(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x):
        return F.silu(self.norm(x + x.flip(0)))


@pytest.fixture(params=["alone", "at a site"])
def small_pair(request, monkeypatch):
    """Makes a patched module that finds every input small, and its stock twin."""
    monkeypatch.setattr(backend, "is_small", lambda x, width: True)

    def make(norm):
        stock = nn.Sequential(norm) if request.param == "alone" else Added(norm)
        stock = randomize(stock).to(DEVICE)
        model = normswap.patch(copy.deepcopy(stock))
        assert is_swapped(model) == (request.param == "at a site")
        return model, stock

    return make


def assert_same_bits(model, stock):
    x, dy = randn(3, 5, 24).requires_grad_(), randn(3, 5, 24)
    results = []
    for module in (model, model, stock):
        y = module(x)
        results.append([y, *torch.autograd.grad(y, [x, *module.parameters()], dy.to(y.dtype))])
    torch.testing.assert_close(results[:2], [results[2]] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("make", NATIVE)
@pytest.mark.parametrize("autocast", [False, True])
def test_small_inputs_get_stocks_own_bits(make, autocast, small_pair):
    model, stock = small_pair(make())
    with torch.autocast(DEVICE, enabled=autocast):
        assert_same_bits(model, stock)
    assert [entry.reason for entry in normswap.report(model).swapped] == [str(Reason.TOO_SMALL)]


@pytest.mark.parametrize(
    "change",
    [
        lambda norm: setattr(norm, "eps", 0.5),
        lambda norm: setattr(norm, "bias", None),
        lambda norm: nn.utils.parametrize.register_parametrization(norm, "weight", nn.Tanh()),
        lambda norm: norm.register_forward_hook(lambda norm, inputs, y: y + 1),
        lambda norm: setattr(norm, "forward", lambda x: x * norm.weight + norm.bias),
        lambda norm: norm.register_forward_pre_hook(
            lambda norm, _: vars(norm).update(weight=norm._parameters["weight"] * 2)
        ),
    ],
)
def test_small_inputs_follow_a_change_to_the_norm(change, small_pair):
    model, stock = small_pair(nn.LayerNorm(24))
    assert_same_bits(model, stock)
    for module in (model, stock):
        change(next(module.children()))
    assert_same_bits(model, stock)


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize("what", ["function", "forward"])
def test_small_inputs_run_another_librarys_replacement(is_early, what, small_pair, monkeypatch):
    class Norm(nn.LayerNorm):
        pass

    owner, name = (F, "layer_norm") if what == "function" else (nn.LayerNorm, "forward")
    original = getattr(owner, name)

    @functools.wraps(original)
    def replacement(*args, **kwargs):
        # It is one operator on the fp32 input that recognition tries.
        y = original(*args, **kwargs)
        return y * 2 if y.dtype is torch.float64 else y

    if is_early:
        monkeypatch.setattr(owner, name, replacement)
    model, stock = small_pair(Norm(24))
    monkeypatch.setattr(owner, name, replacement)
    x = randn(3, 5, 24).double()
    assert torch.equal(model.double()(x), stock.double()(x))


def test_a_function_mode_sees_stocks_call_of_a_small_input(small_pair):
    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    (model, _), x, seen = small_pair(nn.LayerNorm(24)), randn(3, 24), []
    with Spy():
        model(x)
    assert F.layer_norm in seen


@pytest.mark.parametrize("shape", [(4,), (1, 4), (1, 4, 1, 1), (2, 6, 3)])
def test_a_small_group_norm_refuses_what_stock_refuses(shape, small_pair):
    model, stock = small_pair(nn.GroupNorm(4, 4))
    with pytest.raises((RuntimeError, ValueError)) as expected:
        stock(randn(*shape))
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        model(randn(*shape))


def test_wider_rows_and_slower_cards_go_to_triton_sooner(monkeypatch):
    def smallest(width, kilohertz, bits):
        card = types.SimpleNamespace(memory_clock_rate=kilohertz, memory_bus_width=bits)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
        return backend.smallest_input.__wrapped__(width)

    h100, t4 = (2_619_000, 5120), (5_001_000, 256)
    assert 64 * 197 * 768 < smallest(768, *h100) < 80 * 197 * 768
    assert smallest(4096, *h100) < smallest(1024, *h100) < smallest(96, *h100)
    assert smallest(768, *t4) < smallest(768, *h100) / 10


@pytest.mark.sampled(3)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_checkpointed_batches_on_either_side_of_the_limit(reentrant, autocast, monkeypatch):
    model, stock = pair("bert", layer_norm_eps=1e-7, hidden_dropout_prob=0.0)
    monkeypatch.setattr(backend, "why_not_triton", lambda kernel, device: None)
    monkeypatch.setattr(backend, "smallest_input", lambda width: 0)
    monkeypatch.setattr(backend, "is_small", lambda x, width: x.numel() < 2 * 10 * width)
    for module in (normswap.patch(model), stock):
        module.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    for length in (8, 12, 8, 12, 12):
        inputs, results = batch("bert", length=length), []
        for module in (model, stock):
            torch.manual_seed(1)
            results.append(step(module, inputs, autocast))
        assert backends(model) == {"pytorch" if length == 8 else "triton"}
        torch.testing.assert_close(*results, rtol=0, atol=2e-2 if autocast else 1e-5)


def test_the_first_call_of_a_copy_goes_where_its_recomputation_does(monkeypatch):
    """A copy recognises its norm only in that call."""
    monkeypatch.setattr(backend, "is_small", lambda x, width: True)
    monkeypatch.setattr(backend, "why_not_triton", lambda kernel, device: None)
    norm = copy.deepcopy(normswap.patch(nn.LayerNorm(24, device=DEVICE)))
    y = torch.utils.checkpoint.checkpoint(norm, randn(4, 24).requires_grad_(), use_reentrant=False)
    assert [entry.reason for entry in normswap.report(norm).swapped] == [str(Reason.TOO_SMALL)]
    y.sum().backward()
