"""PEFT's `target_parameters` on experts."""

import copy

import peft
import pytest
import torch
from torch.nn.utils import parametrize

import normswap
from normswap.replay.audit import audit
from normswap.replay.call import BlockCall, Checkpointing
from normswap.replay.guards import Guards
from tests.experts.support import (
    BF16,
    BOTH,
    FP32,
    GPT_OSS,
    Mixture,
    assert_same_bits,
    check,
    inputs,
    outcomes,
    patched,
    results,
    unknown,
    with_lora,
)
from tests.support import randn

LORA = "LoRA on experts"
MANY = 128
"""Tokens. With few, one large value sets the largest error, and the BLAS decides whose it is."""


@pytest.fixture
def merges(monkeypatch):
    """The name of each parameter that PEFT has merged an adapter into."""
    names, register = [], parametrize.register_parametrization

    def spy(module, name, *args, **kwargs):
        if hasattr(module, "config"):
            names.append(name)
        return register(module, name, *args, **kwargs)

    monkeypatch.setattr(parametrize, "register_parametrization", spy)
    return names


CASES = {
    "plain": ({}, {}),
    "transposed": ({"is_transposed": True, "has_bias": True}, {"r": 3, "use_rslora": True}),
    "square": ({"width": 48}, {"targets": BOTH[:1]}),
    "down alone": ({"inner": 32, "is_transposed": True}, {"targets": BOTH[1:], "r": 20}),
    "unknown gate": ({"gate": unknown}, {}),
    "one expert": ({"count": 1, "inner": 32, "is_transposed": True}, {"targets": BOTH[1:]}),
}


@pytest.mark.parametrize("dtype", [BF16, pytest.param(FP32, marks=pytest.mark.exhaustive)], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_adapters_meet_the_accuracy_rule_and_merge_nothing(case, dtype, merges):
    stock = with_lora(Mixture(**CASES[case][0]).to(dtype), **CASES[case][1])
    ours, given = patched(stock), inputs(stock, 40, min(2, stock.sizes[0]), dtype)
    ours(*given).sum().backward()
    assert not merges and outcomes(ours, LORA) == outcomes(ours) == {"triton"}
    for name, parameter in ours.named_parameters():
        assert parameter.grad.any() if "lora" in name else parameter.grad is None
    check(ours, stock, given)


def test_patch_may_come_first(merges):
    stock = Mixture(**GPT_OSS)
    ours, stock = with_lora(patched(stock)), with_lora(stock)
    given = inputs(stock, MANY)
    ours(*given)
    assert not merges and outcomes(ours, LORA) == {"triton"}
    check(ours, stock, given)
    merged = ours.merge_and_unload()
    torch.testing.assert_close(merged(*given), stock(*given), rtol=1e-4, atol=1e-4)
    assert outcomes(merged) == {"triton"}


def test_an_expert_without_tokens_has_a_zero_gradient():
    stock = with_lora(Mixture().to(BF16))
    x, choices, weights = inputs(stock, dtype=BF16)
    for name, gradient in check(patched(stock), stock, [x, 1 + choices % 2, weights]).items():
        if "lora" in name:
            by_expert = gradient.view(4, -1) if "lora_A" in name else gradient.view(-1, 4).T
            assert by_expert.any(1).tolist() == [False, True, True, False]


def test_a_fresh_adapter_has_the_bits_of_a_disabled_one():
    model = patched(with_lora(Mixture().to(BF16), init_lora_weights=True))
    given = inputs(model, dtype=BF16)
    with model.disable_adapter():
        due = model(*given)
    assert (outcomes(model, LORA), outcomes(model)) == ({"its adapters are disabled"}, {"triton"})
    assert_same_bits(model(*given), due)


def test_second_order_gradients():
    def penalty(model, x, *rest):
        return torch.autograd.grad(model(x, *rest).square().sum(), x, create_graph=True)[0]

    stock = with_lora(Mixture())
    given = inputs(stock)
    due = results(stock, given, penalty)
    for name, tensor in results(patched(stock), given, penalty).items():
        assert (tensor - due[name]).norm() <= 1e-5 * due[name].norm(), name


def test_an_adapter_passes_replays_audit(merges):
    model = patched(with_lora(Mixture(**GPT_OSS)))
    given = inputs(model)
    call = BlockCall(model, given, {}, Checkpointing.NONE)
    with (guards := Guards(model, True, lambda: None)).following():
        model(*given)
    audit(call, guards, call.tensors, lambda: None)
    assert not merges


def two_adapters(model):
    torch.manual_seed(2)
    model.add_adapter("second", copy.deepcopy(model.peft_config["default"]))
    model.base_model.set_adapter(["default", "second"])


def double_result(model):
    model.experts.get_base_layer().register_forward_hook(lambda module, args, y: 2 * y)


LEFT = {
    "merged": lambda model: model.merge_adapter(),
    "2 of its adapters": two_adapters,
    "has hooks": double_result,
    "`batched_mm`": lambda model: setattr(
        model.experts.get_base_layer().config, "_experts_implementation", "batched_mm"
    ),
}


@pytest.mark.parametrize("reason", LEFT)
def test_what_is_not_covered_runs_pefts_code(reason):
    stock = with_lora(Mixture())
    ours, given = patched(stock), inputs(stock)
    for model in (ours, stock):
        LEFT[reason](model)
    torch.testing.assert_close(results(ours, given), results(stock, given), rtol=1e-4, atol=1e-4)
    assert [reason in outcome for outcome in outcomes(ours, LORA)] == [True]


def test_an_adapter_on_a_bias_is_merged_by_peft():
    stock = with_lora(Mixture(**GPT_OSS), [*BOTH, "experts.down_proj_bias"])
    check(ours := patched(stock), stock, inputs(stock, MANY))
    assert any("down_proj_bias" in outcome for outcome in outcomes(ours, LORA))


def test_a_new_scale_and_trained_base_weights():
    stock = with_lora(Mixture())
    ours, given = patched(stock), inputs(stock)
    ours(*given)
    for model in (ours, stock):
        model.requires_grad_().experts.set_scale("default", 0.3)
    check(ours, stock, given)
    assert outcomes(ours, LORA) == {"triton"}


def test_excluded_experts_keep_pefts_code_and_a_saved_adapter_is_stocks(tmp_path):
    stock = Mixture()
    ours = with_lora(patched(stock, exclude="experts"))
    given = [randn(13, 32), *inputs(stock)[1:]]
    due = ours(*given)
    assert outcomes(ours, LORA) == {"excluded by 'experts'"}
    normswap.patch(normswap.unpatch(ours), kernel="triton").save_pretrained(tmp_path)
    assert_same_bits(peft.PeftModel.from_pretrained(stock, tmp_path)(*given), due)


def test_a_gate_that_reads_an_adapted_weight_sees_it_merged():
    stock = with_lora(Mixture(lambda m, x: unknown(m, x) * m.down_proj.square().mean()))
    check(ours := patched(stock), stock, inputs(stock, MANY))
    assert "its own code reads `down_proj`, which has an adapter" in outcomes(ours, LORA)


@pytest.mark.parametrize("patch_first", [False, True])
def test_pefts_wrapper_of_experts_that_are_trained_whole_gets_no_row(patch_first):
    def wrap(model):
        return with_lora(model, None, target_modules=["side"], modules_to_save=["experts"])

    stock = Mixture()
    stock.side = torch.nn.Linear(4, 4)
    ours = wrap(patched(stock)) if patch_first else patched(wrap(copy.deepcopy(stock)))
    normswap.patch(ours, kernel="triton")
    check(ours, wrap(stock), inputs(stock))
    assert outcomes(ours) == {"triton"}


@pytest.mark.exhaustive
def test_adapted_experts_compile_as_stocks_do():
    stock = with_lora(Mixture().to(BF16))
    given = inputs(stock, dtype=BF16)
    found = []
    for model in (stock, patched(stock)):
        torch.compiler.reset()
        model.compile(backend="eager")
        found.append(results(model, given))
    torch.testing.assert_close(*found, rtol=0.02, atol=0.05)
