"""What happens to adapted experts between a forward and its backward, and in a second one."""

import contextlib
import copy
import functools
import gc
import weakref

import pytest
import torch
from accelerate.hooks import attach_execution_device_hook
from torch.utils.checkpoint import checkpoint

from normswap.experts import layer
from tests.experts.support import (
    BF16,
    CHECKPOINTS,
    FP16,
    FP32,
    GPT_OSS,
    Mixture,
    assert_same_bits,
    inputs,
    outcomes,
    patched,
    selective,
    with_lora,
)
from tests.support import DEVICE, randn

LORA = "LoRA on experts"


def gradients(model, given, how=None, between=lambda model: None):
    x, choices, weights = given
    leaves = [x.clone().requires_grad_(), weights.clone().requires_grad_()]
    call = functools.partial(checkpoint, model, **how) if how else model
    y = call(leaves[0], choices, leaves[1])
    between(model)
    y.square().sum().backward()
    return [y, *[t.grad for t in (*leaves, *model.parameters()) if t.grad is not None]]


def assert_close(found, due):
    for ours, stock in zip(found, due, strict=True):
        assert (ours - stock).norm() <= 1e-5 * stock.norm()


def merge_and_unmerge(model):
    model.merge_adapter()
    model.unmerge_adapter()


def write_through_data(model):
    model.experts.get_base_layer().down_proj.data.mul_(2)


def write_in_place(model):
    with torch.no_grad():
        model.experts.get_base_layer().gate_up_proj.zero_()


def run_pefts_code(model):
    model.base_model.set_adapter(["default", "teacher"])
    with torch.no_grad():
        model(*inputs(model))
    model.set_adapter("default")


CHANGES = [merge_and_unmerge, write_through_data, write_in_place, run_pefts_code]


@pytest.mark.parametrize(
    ("change", "how"),
    [(change, None) for change in [*CHANGES, lambda model: model.merge_adapter()]]
    + [(change, how) for change in CHANGES[1::2] for how in ("plain", "reentrant")],
)
def test_a_base_weight_may_change_before_the_backward(change, how):
    stock = with_lora(Mixture())
    stock.add_adapter("teacher", copy.deepcopy(stock.peft_config["default"]))
    ours, given = patched(stock), inputs(stock)
    assert_close(*[gradients(m, given, CHECKPOINTS.get(how), change) for m in (ours, stock)])


@pytest.mark.parametrize("how", CHECKPOINTS)
def test_a_checkpoint_copies_no_base_weight(how, monkeypatch):
    ours, copies, snapshot = patched(with_lora(Mixture())), [], layer.snapshot

    def spy(weight):
        copies.append((result := snapshot(weight)) is not weight)
        return result

    monkeypatch.setattr(layer, "snapshot", spy)
    gradients(ours, inputs(ours), CHECKPOINTS[how])
    assert copies and not any(copies)


@pytest.mark.parametrize("how", [*CHECKPOINTS, "saves everything"])
def test_passes_with_and_without_gradients_have_the_same_bits(how):
    stock = with_lora(Mixture(**GPT_OSS).to(BF16), r=3)
    given = inputs(stock, dtype=BF16)
    # transformers' own code writes in place, so it needs this option too.
    everything = selective(lambda *_, **__: True, allow_cache_entry_mutation=True)
    options = CHECKPOINTS.get(how, everything)
    found = gradients(ours := patched(stock), given, options)
    assert_same_bits(found, gradients(patched(stock), given))
    with torch.no_grad():
        assert_same_bits(ours(*given), found[0])


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("frozen", ["nothing", "lora_A"])
@pytest.mark.parametrize("changed", ["lora_A", "lora_B"])
def test_a_changed_adapter_raises_where_it_does_in_peft(changed, frozen, dtype):
    def raises(model):
        for name, parameter in model.named_parameters():
            parameter.requires_grad &= frozen not in name
        loss = model(*given).square().sum()
        loss.backward(retain_graph=True)
        with torch.no_grad():
            getattr(model.experts, changed)["default"].weight.add_(1)
        with contextlib.suppress(RuntimeError):
            loss.backward()
            return False
        return True

    stock = with_lora(Mixture().to(dtype))
    given = inputs(stock, dtype=dtype)
    assert raises(patched(stock)) == raises(stock)


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_a_token_that_is_not_finite_spoils_what_it_does_in_peft(dtype, value):
    def spoilt(model):
        x = given[0].clone().requires_grad_()
        (y := model(x, *given[1:])).backward(torch.ones_like(y))
        return [~t.isfinite().all(1) for t in (y, x.grad)]

    stock = with_lora(Mixture(**GPT_OSS).to(dtype))
    given = inputs(stock, dtype=dtype)
    given[0][3, 5] = value
    assert_same_bits(spoilt(patched(stock)), spoilt(stock))


@pytest.mark.parametrize("how", [None, "plain"])
@pytest.mark.parametrize(("flags", "rank"), [({}, 8), (GPT_OSS, 3), ({"is_transposed": True}, 1)])
def test_second_derivatives_of_the_adapter(flags, rank, how):
    def penalty(model):
        trained = [p for p in model.parameters() if p.requires_grad]
        y = checkpoint(model, *given, **CHECKPOINTS[how]) if how else model(*given)
        first = torch.autograd.grad(y.square().sum(), trained, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), trained)

    stock = with_lora(Mixture(**flags), r=rank)
    given = inputs(stock)
    assert_close(penalty(ours := patched(stock)), penalty(stock))
    assert outcomes(ours, LORA) == {"triton"}


def test_under_a_device_map_nothing_is_recognised_twice():
    stock = Mixture()
    attach_execution_device_hook(stock, DEVICE)
    ours, classes = patched(with_lora(stock)), []
    inner = ours.experts.get_base_layer()
    inner.register_forward_pre_hook(lambda module, _: classes.append(weakref.ref(type(module))))
    for _ in range(5):
        ours(*inputs(stock))
    gc.collect()
    assert sum(cls() is not None for cls in classes) <= 1
    assert (outcomes(ours), outcomes(ours, "gated activation")) == ({"triton"}, set())


@pytest.mark.parametrize("rank", [3, 8], ids=["padded", "whole"])
def test_batched_gradients(rank):
    stock = with_lora(Mixture(), r=rank)
    given, dy, found = inputs(stock, 5), randn(2, 5, 32), []
    for model in (stock, ours := patched(stock)):
        leaves = [weight for weight in model.parameters() if weight.requires_grad]
        found.append(torch.autograd.grad(model(*given), leaves, dy, is_grads_batched=True))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert outcomes(ours, "LoRA on experts") == {"triton"}
