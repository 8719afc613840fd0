"""Whole models with LoRA: the order of patching, copies, memory, QLoRA and DPO."""

import copy
import gc
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import normswap
from tests.folders import offline  # noqa: F401
from tests.integrations.neighbours import folder, inputs, load, on_triton  # noqa: F401
from tests.lora.layers import (
    BF16,
    FP32,
    assert_same_bits,
    generator_state,
    no_norms,
    peft,
    with_lora,
)
from tests.models import batch, build, step
from tests.support import DEVICE, randn

pytestmark = pytest.mark.usefixtures("offline")


def reasons(model):
    entries = [entry for entry in normswap.report(model).sites if entry.computes == "LoRA layer"]
    assert entries
    assert all(entry.backend or entry.reason for entry in entries)
    return [entry.reason for entry in entries]


def seeded_step(model, inputs, autocast=False):
    torch.manual_seed(4)
    return step(model, inputs, autocast), generator_state()


@pytest.mark.sampled(3)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", ["bert", "qwen3", "gpt2"])
def test_patching_before_or_after_peft_is_the_same(family):
    base, inputs, options = build(family, num_hidden_layers=1), batch(family), {"lora_dropout": 0.2}
    stock = with_lora(copy.deepcopy(base), **options)
    after = normswap.patch(copy.deepcopy(stock), kernel="triton")
    # A copy of a patched model watches for LoRA layers too.
    before = with_lora(copy.deepcopy(normswap.patch(base, kernel="triton")), **options)
    ours = seeded_step(before, inputs)
    assert_same_bits(ours, seeded_step(after, inputs))
    torch.testing.assert_close(ours, seeded_step(stock, inputs), rtol=1e-3, atol=1e-4)
    assert set(reasons(before)) == set(reasons(after)) == {""}

    assert b"normswap" not in pickle.dumps(normswap.unpatch(before))
    assert_same_bits(seeded_step(before, inputs), seeded_step(stock, inputs))


@no_norms
def test_a_late_layer_follows_exclude_and_other_models_are_left_alone():
    stock = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(DEVICE)
    model = with_lora(normswap.patch(copy.deepcopy(stock), kernel="triton", exclude="1"))
    model(randn(2, 8))
    assert reasons(model) == ["", "excluded by '1'"]
    assert b"normswap" not in pickle.dumps(with_lora(stock))


def test_a_late_layer_on_the_model_itself_is_reported():
    model = with_lora(
        normswap.patch(build("llama", num_hidden_layers=1), kernel="triton"), ["lm_head"]
    )
    assert "added after `patch`" in reasons(model)[0]
    step(normswap.patch(model, kernel="triton"), batch("llama"))
    assert reasons(model) == [""]


def held_bytes(model, autocast):
    """The memory of the tensors that a forward pass leaves alive, wherever they are held."""
    gc.collect()
    with torch.profiler.profile(profile_memory=True) as profile:
        with torch.autocast(DEVICE, BF16, enabled=autocast):
            loss = model(**batch("qwen3", length=32)).loss
        gc.collect()
    assert loss.requires_grad
    events = profile.profiler.kineto_results.events()
    return sum(event.nbytes() for event in events if event.name() == "[memory]")


@pytest.mark.sampled(6)
@pytest.mark.parametrize("p", [0.2, 0])
@pytest.mark.parametrize(("dtype", "autocast"), [(BF16, True), (BF16, False), (FP32, True)])
def test_recompute_keeps_no_input_of_an_adapter(dtype, autocast, p):
    base = build("qwen3", num_hidden_layers=1).to(dtype)
    base.enable_input_require_grads()
    stock, inputs = with_lora(base, lora_dropout=p), batch("qwen3")
    keeping, model = [
        normswap.patch(copy.deepcopy(stock), kernel="triton", recompute=flag)
        for flag in (False, True)
    ]
    ours, expected = [seeded_step(each, inputs, autocast) for each in (model, keeping)]
    assert_same_bits(ours, expected)

    config, saved = base.config, held_bytes(keeping, autocast) - held_bytes(model, autocast)
    elements = 2 * 32 * (5 * config.hidden_size + config.intermediate_size)
    # Recomputing takes a copy of each norm's weight.
    assert saved >= 0.95 * elements * (2 if autocast else 4)


@pytest.mark.exhaustive
def test_a_pickled_model_is_fused_again(folder):  # noqa: F811
    model = with_lora(load(folder, dtype=BF16).to(DEVICE), lora_dropout=0.2)
    normswap.patch(model, kernel="triton", strict=True, recompute=True)
    twin = pickle.loads(pickle.dumps(model))
    assert_same_bits(seeded_step(twin, inputs(), True), seeded_step(model, inputs(), True))
    assert reasons(twin) == [""] * 7
    assert on_triton(twin) == on_triton(model)
    assert on_triton(twin)["recompute"]


def quantised(folder, bits, dtype):  # noqa: F811
    pytest.importorskip("bitsandbytes")
    options = {f"load_in_{bits}bit": True, "bnb_4bit_compute_dtype": dtype}
    config = transformers.BitsAndBytesConfig(**options)
    return load(folder, quantization_config=config, device_map=DEVICE, dtype=dtype)


def distance(ours, theirs):
    flat = [torch.cat([t.float().flatten() for t in each.values()]) for each in (ours, theirs)]
    return ((flat[0] - flat[1]).norm() / flat[1].norm()).item()


@pytest.mark.sampled(6)
@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize(("dtype", "autocast"), [(BF16, True), (FP32, False), (FP32, True)])
@pytest.mark.parametrize("bits", [4, 8])
def test_qlora(bits, dtype, autocast, folder, monkeypatch):  # noqa: F811
    # PEFT's layers for bitsandbytes ask only about CUDA's autocast, and then cast nothing.
    is_enabled = torch.is_autocast_enabled
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device=DEVICE: is_enabled(device))
    model, stock = [with_lora(quantised(folder, bits, dtype), lora_dropout=0.3) for _ in range(2)]
    normswap.patch(model, kernel="triton", strict=True)
    (ours, state), (expected, their_state) = [
        seeded_step(each, inputs(), autocast) for each in (model, stock)
    ]
    assert torch.equal(state, their_state)
    # The 8-bit layers round their inputs, which turns a last bit into a whole step.
    assert distance(ours, expected) <= (0.04 if autocast or bits == 8 else 2e-5)
    assert reasons(model) == [""] * 7


@pytest.mark.sampled(3)
@pytest.mark.parametrize("base", ["bf16", "fp32", "4 bits"])
def test_dpos_first_loss_is_exactly_log_2(base, folder):  # noqa: F811
    if base == "4 bits":
        model = quantised(folder, 4, BF16)
    else:
        model = load(folder, dtype=BF16 if base == "bf16" else FP32).to(DEVICE)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = with_lora(model, init_lora_weights=True, lora_dropout=0.1)
    normswap.patch(model, kernel="triton", strict=True)
    ids = torch.randint(3, 30, (2, 9), device=DEVICE)

    def preference():
        with torch.autocast(DEVICE, BF16):
            logits = model(ids, use_cache=False).logits[:, :-1].float()
        chosen, rejected = logits.log_softmax(-1).gather(-1, ids[:, 1:, None]).sum((1, 2))
        return chosen - rejected

    policy = preference()
    with torch.no_grad(), model.disable_adapter():
        reference = preference()
    loss = -F.logsigmoid(policy - reference)
    assert loss.item() == torch.tensor(math.log(2)).item()
    loss.backward()
    assert all(p.grad.any() for name, p in model.named_parameters() if "lora_B" in name)
    assert reasons(model) == [""] * 7


@pytest.mark.sampled(2)
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_diffusers_block(when):
    attention = pytest.importorskip("diffusers.models.attention")
    stock = attention.BasicTransformerBlock(16, 2, 8, cross_attention_dim=8).to(DEVICE)
    model, x, context = copy.deepcopy(stock), randn(2, 5, 16), randn(2, 3, 8)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=0.2)
    results = []
    for each in (model, stock):
        if each is model and when == "before":
            normswap.patch(model, kernel="triton")
        torch.manual_seed(0)
        peft.inject_adapter_in_model(copy.deepcopy(config), each)
        if each is model and when == "after":
            normswap.patch(model, kernel="triton")
        torch.manual_seed(0)
        y = each(x, encoder_hidden_states=context)
        trained = [p for p in each.parameters() if p.requires_grad]
        results.append([y, *torch.autograd.grad(y.sin().sum(), trained)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    assert reasons(model) == [""] * 10


def test_a_module_with_rows_but_nothing_fused_still_sees_a_later_adapter():
    flux = pytest.importorskip("diffusers.models.transformers.transformer_flux")
    model = copy.deepcopy(
        normswap.patch(flux.FluxSingleTransformerBlock(16, 1, 16), kernel="triton")
    )
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["to_q", "to_v"]), model)
    model.to(DEVICE).attn(randn(2, 5, 16))
    assert reasons(model) == ["", ""]
