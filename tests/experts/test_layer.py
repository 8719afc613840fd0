"""One module of experts against its original."""

import copy
import functools
import gc
import inspect
import weakref
from unittest import mock

import pytest
import torch
from torch.utils import checkpoint as checkpoints
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from transformers.integrations import moe

import normswap
from normswap.experts import interface
from normswap.launch import compile as compiling
from tests.experts.support import (
    BF16,
    CHECKPOINTS,
    FP16,
    FP32,
    GPT_OSS,
    Mixture,
    assert_same_bits,
    check,
    in_float64,
    inputs,
    outcomes,
    patched,
    results,
    unknown,
)
from tests.support import DEVICE, assert_accurate, needs_gpu, randn

HAS_POST_NORM = (
    "has_post_expert_norm" in inspect.signature(moe.use_experts_implementation).parameters
)
KINDS = {
    "plain": {},
    "gpt-oss": GPT_OSS,
    "no gate": {"has_gate": False, "has_bias": True},
    "unknown gate": {"gate": unknown},
    "unknown gate with biases": {"gate": unknown, "has_bias": True},
    **({"post norm": {"has_post_expert_norm": True, "has_bias": True}} if HAS_POST_NORM else {}),
}
two_kinds = pytest.mark.parametrize("kind", ["plain", "gpt-oss"])


def pair(kind, dtype=FP32, **sizes):
    stock = Mixture(**KINDS[kind], **sizes).to(dtype)
    return patched(stock), stock


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", [BF16, FP32, FP16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_meets_the_accuracy_rule(kind, dtype):
    ours, stock = pair(kind, dtype)
    check(ours, stock, inputs(stock, dtype=dtype))
    assert outcomes(ours) == {"triton"}
    assert bool(outcomes(ours, "gated activation")) == ("unknown" in kind)


ROUTINGS = {
    "a single token": lambda choices: choices[:1],
    "all on one expert": lambda choices: torch.full_like(choices, 2),
    "one choice": lambda choices: choices[:, :1],
    "the outer experts are idle": lambda choices: 1 + choices % 2,
    "int32": lambda choices: choices.int(),
}


@two_kinds
@pytest.mark.sampled(3)
@pytest.mark.parametrize("routing", ROUTINGS)
def test_uneven_routings(kind, routing):
    ours, stock = pair(kind, BF16)
    x, choices, weights = inputs(stock, 70, dtype=BF16)
    choices = ROUTINGS[routing](choices)
    # What is allocated next and left unwritten would hold these.
    del [torch.full((n,), torch.nan, device=DEVICE) for n in (64, 512, 4096) * 8][:]
    found = check(
        ours, stock, [x[: len(choices)], choices, weights[: len(choices), : choices.shape[1]]]
    )
    idle = [e for e in range(4) if e not in choices]
    assert not any(g[idle].any() for name, g in found.items() if name.startswith("experts"))
    assert outcomes(ours) == {"triton"}


@two_kinds
def test_a_choice_past_the_last_expert_adds_nothing(kind):
    ours, stock = pair(kind)
    x, choices, weights = inputs(stock)
    found = results(ours, [x, choices.masked_fill(choices == 1, 4), weights])
    due = results(stock, [x, choices, weights], lambda m, x, c, w: m(x, c, w * (c != 1)))
    torch.testing.assert_close(found, due, rtol=1e-4, atol=1e-4)


@two_kinds
@pytest.mark.exhaustive
@pytest.mark.parametrize(("width", "inner", "top"), [(1096, 8, 3), (8, 1096, 1), (328, 360, 5)])
def test_widths_of_several_blocks(kind, width, inner, top):
    ours, stock = pair(kind, BF16, count=6, width=width, inner=inner)
    check(ours, stock, inputs(stock, 27, top, BF16))


@two_kinds
@pytest.mark.sampled(2)
@pytest.mark.parametrize("parameters", [BF16, FP32], ids=str)
def test_autocast_with_fp32_tokens_and_weights(kind, parameters):
    def call(model, x, *rest):
        with torch.autocast(DEVICE, BF16, enabled=x.dtype is FP32):
            return model(x, *rest)

    ours, stock = pair(kind, parameters)
    check(ours, stock, inputs(stock), call)
    assert outcomes(ours) == {"triton"}


@two_kinds
def test_strided_tensors_keywords_and_a_broadcast_gradient(kind):
    def call(model, x, choices, weights):
        return model.experts(x[:, 1:], top_k_weights=weights.T, top_k_index=choices.T).sum(0)

    ours, stock = pair(kind)
    _, choices, weights = inputs(stock)
    check(ours, stock, [randn(13, 33), choices.T.contiguous(), weights.T.contiguous()], call)
    assert outcomes(ours) == {"triton"}


@two_kinds
@pytest.mark.sampled(2)
@pytest.mark.parametrize("trained", [0, 2, "down_proj"])
def test_one_gradient_alone_has_the_same_bits(kind, trained):
    ours, stock = pair(kind)
    given = inputs(stock)
    due = results(ours, given)
    ours.requires_grad_(False)
    leaf = (given[trained] if trained in (0, 2) else ours.experts.down_proj).requires_grad_()
    dy = torch.randn(13, 32, generator=torch.Generator().manual_seed(1)).to(BF16).to(leaf)
    (found,) = torch.autograd.grad(ours(*given), leaf, dy)
    assert_same_bits(found, due[f"input {trained}" if trained in (0, 2) else "experts.down_proj"])
    with torch.inference_mode():
        assert_same_bits(ours(*given), due["output"])


@two_kinds
def test_second_order_and_batched_gradients(kind):
    def penalty(model, x, choices, weights):
        y = model(x, choices, weights)
        gradients = torch.autograd.grad(y.square().sum(), (x, weights), create_graph=True)
        return torch.cat(gradients, 1)

    ours, stock = pair(kind)
    x, choices, weights = given = inputs(stock)
    found, due = [results(model, given, penalty) for model in (ours, stock)]
    for name, tensor in found.items():
        assert (tensor - due[name]).norm() <= 1e-5 * due[name].norm(), name
    dy, weights = randn(2, 13, 32), weights.requires_grad_()
    found, due = [
        torch.autograd.grad(model(x, choices, weights), weights, dy, is_grads_batched=True)
        for model in (ours, stock)
    ]
    torch.testing.assert_close(found, due, rtol=1e-4, atol=1e-4)


@two_kinds
@pytest.mark.sampled(2)
@pytest.mark.parametrize("how", CHECKPOINTS)
def test_checkpointing_changes_no_bit(kind, how):
    ours, stock = pair(kind)
    x, choices, weights = inputs(stock)

    def gradients(call):
        leaves = [x.clone().requires_grad_(), weights.clone().requires_grad_()]
        ours.zero_grad()
        y = call(leaves[0], choices, leaves[1])
        # The second run has to repeat the first, which could skip this module.
        with ours.experts.act_fn.register_forward_hook(lambda *_: None):
            y.square().sum().backward() if how != "reentrant" else None
        y.square().sum().backward() if how == "reentrant" else None
        return [y, *[t.grad for t in (*leaves, *ours.parameters())]]

    due = gradients(ours)
    assert_same_bits(
        gradients(functools.partial(checkpoints.checkpoint, ours, **CHECKPOINTS[how])), due
    )


def test_a_checkpoint_skips_the_last_matmul_and_lets_go_of_its_input(monkeypatch):
    ours, stock = pair("plain")
    x, choices, weights = inputs(stock)
    finished, matmul = [], moe._grouped_mm

    def counted(*arguments):
        result = matmul(*arguments)
        finished.append(1)
        return result

    ours(x, choices, weights)
    monkeypatch.setattr(interface, "grouped_matmul", lambda: counted)
    y = checkpoints.checkpoint(ours, x, choices, weights, use_reentrant=False)
    x = weakref.ref(x)
    y.sum().backward(retain_graph=True)
    assert len(finished) == 3
    y.sum().backward()
    gc.collect()
    assert x() is None
    with pytest.raises(RuntimeError, match="second time"):
        y.sum().backward()


def test_the_caller_may_write_to_what_the_original_does_not_save():
    ours, stock = pair("gpt-oss")

    def call(model, x, choices, weights):
        x, choices = x.clone(), choices.clone()
        y = model(x, choices, weights).mul_(1)
        with torch.no_grad():
            for tensor in (
                x,
                choices,
                model.experts.gate_up_proj_bias,
                model.experts.down_proj_bias,
            ):
                tensor.zero_()
        return y

    given = inputs(stock)
    due = results(ours, given)
    assert_same_bits(results(ours, given, call), due)


@pytest.mark.parametrize("kind", KINDS)
def test_frozen_experts_save_nothing(kind):
    ours, stock = pair(kind)
    packed = []
    with torch.autograd.graph.saved_tensors_hooks(packed.append, lambda _: None):
        ours.requires_grad_(False)(*inputs(stock))
    assert not packed and outcomes(ours) == {"triton"}


def test_a_nan_stays_with_its_token():
    ours, stock = pair("gpt-oss")
    given = inputs(stock)
    given[0][3, 5] = torch.nan
    assert_same_bits(ours(*given).isnan(), stock(*given).isnan())


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **(kwargs or {}))


def test_a_flop_counter_sees_the_same_matmuls():
    ours, stock = pair("plain")
    given, counts = inputs(stock), []
    for model in (ours, stock):
        with FlopCounterMode(display=False) as counter:
            model(*given).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] and outcomes(ours) == {"triton"}


def replace_backend(model, monkeypatch):
    own = functools.wraps(moe.grouped_mm_experts_forward)(lambda self, x, *_: 2 * x)
    monkeypatch.setitem(moe.ALL_EXPERTS_FUNCTIONS._local_mapping, "grouped_mm", own)


def wrap_instance(model, monkeypatch):
    model.experts.forward = functools.partial(model.experts.forward)


LEFT = {
    "`batched_mm`": lambda m, _: setattr(m.experts.config, "_experts_implementation", "batched_mm"),
    "transformers' own": replace_backend,
    "several ranks": lambda m, _: setattr(m.experts, "_is_expert_parallel", True),
    "`forward` of its own": wrap_instance,
}


@pytest.mark.parametrize("reason", LEFT)
def test_what_is_not_covered_runs_the_original(reason, monkeypatch):
    ours, stock = pair("plain")
    given = inputs(stock)
    for model in (ours, stock):
        LEFT[reason](model, monkeypatch)
    assert_same_bits(ours(*given), stock(*given))
    assert [reason in outcome for outcome in outcomes(ours)] == [True]


def test_modes_and_other_kernels_run_the_original():
    ours, stock = pair("gpt-oss")
    given = inputs(stock)
    with Watching():
        assert_same_bits(ours(*given), stock(*given))
    assert outcomes(ours) == {"the mode Watching must see each operator"}
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(*given), stock(*given))
    assert "torch.compile" in outcomes(ours).pop()
    ours, stock, given = patched(stock, kernel="auto").cpu(), stock.cpu(), [t.cpu() for t in given]
    assert_same_bits(ours(*given), stock(*given))
    assert outcomes(ours) == {"the input is on cpu, not on a CUDA device"}


@pytest.mark.parametrize("position", [0, 1, 2])
def test_tensors_of_the_wrong_shape_never_reach_a_kernel(position, monkeypatch):
    # The original starts with this. On a GPU, it would go on to a fatal assertion.
    monkeypatch.setattr(torch, "sort", mock.Mock(side_effect=LookupError))
    ours, stock = pair("plain")
    given = inputs(stock)
    given[position] = given[position][:, :1] if position != 1 else given[position][:5]
    with pytest.raises(LookupError):
        ours(*given)
    assert "does not match" in outcomes(ours).pop()


def test_a_hook_on_the_activation_sees_its_call():
    ours, stock = pair("plain")
    given = inputs(stock)
    ours(*given)
    for model in (ours, stock):
        model.experts.act_fn.register_forward_hook(lambda module, args, y: y + 1)
    check(ours, stock, given)
    assert (outcomes(ours), outcomes(ours, "gated activation")) == (
        {"triton"},
        {"a module that it calls has hooks"},
    )


def test_unpatch_and_exclude():
    ours, stock = pair("plain")
    assert type(ours.experts) is not type(stock.experts)
    assert outcomes(patched(stock, exclude="experts")) == {"excluded by 'experts'"}
    assert type(patched(stock, fuse=False).experts) is type(stock.experts)
    normswap.unpatch(ours)
    assert [(type(m), *vars(m)) for m in ours.modules()] == [
        (type(m), *vars(m)) for m in copy.deepcopy(stock).modules()
    ]


@needs_gpu
@two_kinds
def test_new_counts_compile_nothing_and_nothing_waits(kind):
    ours, stock = pair(kind, BF16)
    results(ours, inputs(stock, dtype=BF16))
    before = compiling._compile.cache_info().misses
    for tokens in (1, 16, 333, 4096):
        given = [t.requires_grad_(t.is_floating_point()) for t in inputs(stock, tokens, dtype=BF16)]
        # Off Hopper, PyTorch's grouped matmul itself waits.
        torch.cuda.set_sync_debug_mode(2 * (torch.cuda.get_device_capability()[0] == 9))
        try:
            ours(*given).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode(0)
        assert_same_bits(results(ours, given), results(ours, given))
    assert compiling._compile.cache_info().misses == before


@needs_gpu
@two_kinds
@pytest.mark.exhaustive
def test_more_than_2_to_the_31_elements(kind):
    """Only the last tokens have a gradient, and they alone choose the last rows' experts."""
    if torch.cuda.mem_get_info()[0] < 50 * 2**30:
        pytest.skip("needs 50 GiB")
    ours, stock = pair(kind, BF16, width=1024, inner=1024)
    tokens, tail = 2**20 + 64, 48
    x = torch.randn(tokens, 1024, device=DEVICE, dtype=BF16)
    choices = torch.tensor([0, 1], device=DEVICE).repeat(tokens, 1)
    choices[-tail:] += 2
    weights = randn(tokens, 2, dtype=BF16)

    def call(model, *ends):
        return model(
            torch.cat([x[:-tail], ends[0]]), choices, torch.cat([weights[:-tail], ends[2]])
        )[-tail:]

    ends = [t[-tail:] for t in (x, choices, weights)]
    due = check(ours, stock, ends)
    for name, tensor in results(ours, ends, call).items():
        assert_accurate(tensor, due[name], due[name].double(), name)
    assert outcomes(ours) == {"triton"}


@pytest.mark.parametrize("weight", [1e4, 1e-6])
def test_fp16_keeps_the_range_that_stock_has(weight):
    stock = Mixture().to(FP16)
    stock.experts.down_proj.data *= 1e-3 if weight > 1 else 1e3
    x, choices, weights = inputs(stock, dtype=FP16, weights_dtype=FP32)
    given = x, choices, weights * weight
    exact = in_float64(stock)(x.double(), choices, given[2].double())
    assert_accurate(patched(stock)(*given), stock(*given), exact)
