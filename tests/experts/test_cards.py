"""LoRA on experts where a grouped matmul is a loop over the experts."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from normswap.experts import interface
from normswap.runtime import backend
from tests.experts.support import (
    BF16,
    CHECKPOINTS,
    FP16,
    FP32,
    GPT_OSS,
    Mixture,
    assert_same_bits,
    check,
    inputs,
    outcomes,
    patched,
    results,
    with_lora,
)
from tests.support import DEVICE, needs_gpu, randn

LORA = "LoRA on experts"


@pytest.fixture(autouse=True)
def auto_takes_the_interpreter(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(backend, "why_not_triton", lambda kernel, device: None)


def count_operators(model, given):
    """The grouped matmuls and the merges of a forward and backward."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results(model, given)
    names = [event.name for event in profile.events()]
    return names.count("aten::_grouped_mm"), names.count("aten::baddbmm")


@pytest.mark.parametrize("flags", [{}, GPT_OSS], ids=["plain", "gpt-oss"])
def test_in_fp16_peft_merges_and_the_experts_stay_fused(flags):
    stock = with_lora(Mixture(**flags).to(FP16))
    ours, given = patched(stock, kernel="auto"), inputs(stock, 40, dtype=FP16)
    check(ours, stock, given)
    assert outcomes(ours) == {"triton"}
    assert ["float16 on this device" in reason for reason in outcomes(ours, LORA)] == [True]
    assert count_operators(ours, given) == count_operators(stock, given) != (0, 0)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("how", CHECKPOINTS)
def test_a_checkpoint_changes_no_bit_of_a_merged_adapters_gradients(how):
    model = patched(with_lora(Mixture().to(FP16)), kernel="auto")
    (x, *rest), found = inputs(model, dtype=FP16), []
    for call in (model, functools.partial(checkpoint, model, **CHECKPOINTS[how])):
        model.zero_grad()
        call(x.clone().requires_grad_(), *rest).sum().backward()
        found.append([p.grad for p in model.parameters() if p.requires_grad])
    assert_same_bits(*found)


@pytest.mark.parametrize(("kernel", "is_loop"), [("auto", False), ("triton", True)])
def test_a_single_kernel_or_asking_for_triton_merges_nothing(kernel, is_loop, monkeypatch):
    monkeypatch.setattr(interface, "is_matmul_a_loop", lambda dtype, device: is_loop)
    model = patched(with_lora(Mixture().to(BF16)), kernel=kernel)
    model(*inputs(model, dtype=BF16))
    assert outcomes(model, LORA) == {"triton"}


@needs_gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_we_know_whether_the_grouped_matmul_waits_on_this_card(dtype):
    """A loop reads the offsets on the host."""
    x, weight = randn(32, 16, dtype=dtype), randn(2, 16, 16, dtype=dtype)
    ends = torch.tensor([16, 32], dtype=torch.int32, device=DEVICE)
    torch.cuda.set_sync_debug_mode("error")
    try:
        interface.grouped_matmul()(x, weight, ends)
        waits = False
    except RuntimeError as error:
        waits = "synchronizing" in str(error)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert interface.is_matmul_a_loop(dtype, x.device) == waits
