"""What `auto` leaves to ATen."""

import copy
import types

import pytest
import torch
from torch import nn

import normswap
from normswap.runtime import backend
from tests.models import backends, batch, pair, step
from tests.support import DEVICE, needs_gpu, randn, randomize

NATIVE = [
    lambda: nn.LayerNorm(24, eps=0.1),
    lambda: nn.LayerNorm((5, 24), bias=False),
    lambda: nn.LayerNorm(24, elementwise_affine=False),
    lambda: nn.RMSNorm(24),
    lambda: nn.RMSNorm((5, 24), eps=0.1, elementwise_affine=False),
    lambda: nn.utils.parametrize.register_parametrization(nn.LayerNorm(24), "bias", nn.Tanh()),
    lambda: nn.utils.parametrize.register_parametrization(nn.RMSNorm(24), "weight", nn.Tanh()),
]


@needs_gpu
def test_auto_leaves_small_inputs_to_aten_and_says_so():
    norm = normswap.patch(nn.LayerNorm(1024, device=DEVICE))
    for rows, expected in ((8, "pytorch"), (32768, "triton"), (16, "pytorch")):
        norm(randn(rows, 1024))
        (entry,) = normswap.report(norm).swapped
        assert (entry.backend, "faster" in entry.reason) == (expected, expected == "pytorch")


@pytest.mark.parametrize("make", NATIVE)
@pytest.mark.parametrize("autocast", [False, True])
def test_small_inputs_get_stocks_own_bits(make, autocast):
    stock, x = randomize(make()).to(DEVICE), randn(3, 5, 24)
    norm = normswap.patch(copy.deepcopy(stock))
    assert norm._normswap.small_width
    with torch.autocast(DEVICE, enabled=autocast):
        results = [norm(x), norm(x)]
        torch.testing.assert_close(results, [stock(x)] * 2, rtol=0, atol=0)


def test_wider_rows_and_slower_cards_go_to_triton_sooner(monkeypatch):
    def smallest(width, kilohertz, bits):
        card = types.SimpleNamespace(memory_clock_rate=kilohertz, memory_bus_width=bits)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
        return backend.smallest_input.__wrapped__(width)

    h100, t4 = (2_619_000, 5120), (5_001_000, 256)
    assert 64 * 197 * 768 < smallest(768, *h100) < 80 * 197 * 768
    assert smallest(4096, *h100) < smallest(1024, *h100) < smallest(96, *h100)
    assert smallest(768, *t4) < smallest(768, *h100) / 10


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_checkpointed_batches_on_either_side_of_the_limit(reentrant, autocast, monkeypatch):
    model, stock = pair("bert", layer_norm_eps=1e-7, hidden_dropout_prob=0.0)
    monkeypatch.setattr(backend, "why_not_triton", lambda kernel, device: "")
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
