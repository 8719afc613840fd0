"""Several passes through one LoRA layer: which agree, what they share, and when they raise."""

import copy
import functools
import itertools
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import normswap
from tests.lora.layers import (
    BF16,
    FP16,
    FP32,
    OUT,
    WIDTH,
    an_input,
    assert_is_peft,
    assert_same_bits,
    cotangent,
    layer_of,
    no_norms,
    pair,
    reason,
    run,
    with_lora,
)
from tests.lora.test_layer import checkpointed, hooked, prepared
from tests.models import build
from tests.support import DEVICE, randn

pytestmark = no_norms
aten = torch.ops.aten
POLICIES = {
    "nothing": [],
    "matmuls": [aten.mm.default, aten.addmm.default],
    "everything": lambda *args, **kwargs: True,
}
precisions = pytest.mark.parametrize(
    "precision", ["bf16, autocast", "fp32, autocast", "bf16", "bf16, fp32 adapters", "fp32"]
)


def selectively(policy, **options):
    contexts = functools.partial(create_selective_checkpoint_contexts, POLICIES[policy])
    return lambda model, x: checkpoint(
        model, x, use_reentrant=False, context_fn=contexts, **options
    )


@pytest.mark.sampled(7)
@precisions
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("p", [0, 0.3])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_selective_checkpoint_changes_no_bit(has_bias, p, policy, precision):
    model, _, x, autocast = prepared(precision, has_bias=has_bias, lora_dropout=p)
    torch.manual_seed(2)
    with torch.no_grad(), torch.autocast(DEVICE, autocast, enabled=autocast is not None):
        without_gradients = model(x)
    found = run(model, x, autocast, selectively(policy))
    assert reason(model) == ""
    assert_same_bits(found, run(model, x, autocast))
    assert_same_bits(found[0]["y"], without_gradients)


def test_nor_does_one_around_a_base_layer_that_is_called():
    model, x = pair(base=hooked().to(DEVICE, BF16))[0], an_input()
    assert_same_bits(run(model, x, BF16, selectively("matmuls")), run(model, x, BF16))


def test_a_policy_that_keeps_the_draw_needs_no_generator_state():
    model, _, x, autocast = prepared("bf16, autocast", lora_dropout=0.3)
    call = selectively("everything", preserve_rng_state=False)
    assert_same_bits(run(model, x, autocast, call), run(model, x, autocast))


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_policy_that_keeps_matmuls_saves_the_wide_one(has_bias):
    model, _, x, _ = prepared("bf16", has_bias=has_bias)
    counts = []
    for policy in ("nothing", "matmuls"):
        y = selectively(policy)(lambda x: model(x).mul_(2).sin(), x)
        cpu = [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=cpu, record_shapes=True) as profile:
            y.sum().backward()
        shapes = [event.input_shapes for event in profile.events() if "addmm" in event.name]
        counts.append(sum([WIDTH, OUT] in each for each in shapes))
    assert counts[0] > counts[1] == counts[1] * has_bias


def outcome_of_a_step_before_the_backward(model, x, autocast, changed, calls):
    with torch.autocast(DEVICE, autocast, enabled=autocast is not None):
        losses = [model(x).float().square().sum() for _ in range(calls)]
    with torch.no_grad():
        getattr(layer_of(model), changed)["default"].weight.mul_(2)
    try:
        return torch.autograd.grad(
            losses[-1], [t for t in (x, *model.parameters()) if t.requires_grad]
        )
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
        return None


@pytest.mark.sampled(3)
@precisions
@pytest.mark.parametrize("calls", [1, 2])
def test_a_changed_adapter_raises_exactly_where_it_does_in_peft(calls, precision):
    for changed, for_x, for_a in itertools.product(["lora_A", "lora_B"], *[[False, True]] * 2):
        model, stock, x, autocast = prepared(precision)
        x.requires_grad_(for_x)
        found = []
        for each in (model, stock):
            layer_of(each).lora_A.requires_grad_(for_a)
            found.append(outcome_of_a_step_before_the_backward(each, x, autocast, changed, calls))
        assert (found[0] is None) == (found[1] is None)
        for ours, expected in zip(found[0] or (), found[1] or (), strict=True):
            assert (ours - expected).norm() <= 2**-6 * expected.norm()


@pytest.mark.parametrize("calls", [1, 2])
def test_a_change_that_bumps_no_version_reaches_the_backward_as_in_peft(calls):
    x, found = an_input(FP32), []
    for model in pair(FP32, out=WIDTH):
        y = looped(model, x, calls)
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        for weight in weights:
            weight.data.mul_(2)
        found.append(torch.autograd.grad(y.sum(), [x, *weights]))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_fused", [False, True])
def test_repeated_calls_agree_after_a_step_inside_one_autocast(is_fused):
    model, _, x, autocast = prepared("bf16, autocast")
    optimizer = torch.optim.SGD(layer_of(model).lora_B.parameters(), 0.1, fused=is_fused)
    with torch.autocast(DEVICE, autocast):
        for _ in range(2):
            ys = [model(x), model(x)]
            assert_same_bits(*ys)
            assert_same_bits(*[torch.autograd.grad(y.sum(), x, retain_graph=True) for y in ys])
            sum(ys).sum().backward()
            optimizer.step()


@pytest.mark.parametrize("is_quantised", [False, True])
@pytest.mark.parametrize("precision", ["bf16, autocast", "fp32, autocast"])
def test_each_call_has_the_gradient_of_its_own_result(precision, is_quantised):
    """Like a fused optimizer's step, a write through `.data` changes no version."""
    model, _, x, autocast = prepared(precision)
    if is_quantised:
        from tests.lora.test_quantised import linear, patched

        model = patched(linear(shape=(OUT, WIDTH)))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    ys, twins = [], []
    with torch.autocast(DEVICE, autocast):
        for _ in range(3):
            ys.append(model(x))
            twins.append(copy.deepcopy(model))
            for weight in weights:
                weight.data.mul_(2)
    for y, twin in zip(ys, twins, strict=True):
        due = run(twin, x, autocast)
        found = torch.autograd.grad(y, [*weights, x], cotangent(y).to(y.dtype))
        assert_same_bits([*found, y], [*due[0].values()])


@pytest.mark.parametrize("changes_version", [False, True])
def test_so_has_a_call_on_few_rows_which_shares_its_casts(changes_version):
    model, _, x, autocast = prepared("bf16, autocast", (2, WIDTH))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    ys, twins = [], []
    with torch.autocast(DEVICE, autocast):
        for _ in range(3):
            ys.append(model(x))
            twins.append(copy.deepcopy(model))
            for weight in weights:
                (weight.detach() if changes_version else weight.data).mul_(2)
    if not changes_version:
        # The second call's casts are stale by now, as PEFT's are.
        twins[2] = twins[1]
    for y, twin in zip(ys, twins, strict=True):
        found = torch.autograd.grad(y, [*weights, x], cotangent(y).to(y.dtype))
        assert_same_bits([*found, y], [*run(twin, x, autocast)[0].values()])


def test_a_differentiable_backward_in_fp16_scales_before_it_overflows():
    x, found = an_input(FP16, 256, 64), []
    for model in pair(FP16, width=64, r=16, lora_alpha=1):
        with torch.autocast(DEVICE, FP16):
            y = model(x)
        b = layer_of(model).lora_B["default"].weight
        found += torch.autograd.grad(y, b, torch.full_like(y, 2**14), create_graph=True)
    assert (found[0] - found[1]).norm() < 2**-8 * found[1].norm()


def test_a_large_adapters_part_of_an_fp32_gradient_is_not_rounded_again():
    model, stock = pair(width=200, out=264, r=128, lora_alpha=512, lora_dropout=0.1)
    x = an_input(FP32, 65, 200)
    assert_is_peft(model, stock, x, BF16)
    dx = run(model, x, BF16)[0]["x"]
    assert not dx.equal(dx.to(BF16).float())


def looped(model, x, count=4):
    for _ in range(count):
        x = model(x).tanh()
    return x


@precisions
@pytest.mark.parametrize("rows", [2, 21])
def test_a_checkpoint_around_a_loop_changes_no_bit(rows, precision):
    model, _, x, autocast = prepared(precision, (rows, WIDTH), out=WIDTH, lora_dropout=0.3)
    found = run(model, x, autocast, lambda m, x: checkpointed(functools.partial(looped, m), x))
    assert_same_bits(found, run(model, x, autocast, looped))


def test_batched_second_derivatives_of_a_loop():
    x, results = an_input(FP32), []
    for model in pair(FP32, out=WIDTH):
        leaves = [x, *model.requires_grad_().parameters()]
        first = torch.autograd.grad(looped(model, x).sum(), leaves, create_graph=True)
        penalty, batch = sum(g.square().sum() for g in first), x.new_tensor([1, -2])
        results.append(torch.autograd.grad(penalty, leaves, batch, is_grads_batched=True))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


@precisions
@pytest.mark.parametrize("trains_base", [False, True])
def test_calls_in_a_loop_keep_about_what_pefts_keep(trains_base, precision):
    *models, x, autocast = prepared(precision, (1, 256), width=256, out=256, r=16)
    sizes = []
    for model in models:
        layer_of(model).base_layer.requires_grad_(trains_base)
        storages = {}

        def pack(tensor, storages=storages):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        noting = torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
        with noting, torch.autocast(DEVICE, autocast, enabled=autocast is not None):
            looped(model, x, 30)
        sizes.append(sum(storage.nbytes() for storage in storages.values()))
    assert sizes[0] <= 1.25 * sizes[1]


def test_a_forward_that_was_never_differentiated_leaves_nothing_stale():
    model, stock, x, autocast = prepared("bf16, autocast")
    with torch.autocast(DEVICE, autocast):
        kept = model(x)
    for each in (model, stock):
        layer_of(each).lora_A["default"].weight.data.mul_(3)
    fresh = normswap.patch(stock, kernel="triton")
    assert_same_bits(run(model, x, autocast), run(fresh, x, autocast))
    assert kept.requires_grad


def test_inactive_adapters_add_no_python_call():
    def python_calls(inactive):
        model = with_lora(build("qwen3", num_hidden_layers=1))
        for number in range(inactive):
            model.add_adapter(f"user{number}", model.peft_config["default"])
        mlp = normswap.patch(model, kernel="triton").base_model.model.model.layers[0].mlp
        x, calls = randn(1, 64), []
        mlp(x), mlp(x)
        sys.setprofile(lambda frame, event, _: calls.append(frame.f_globals.get("__name__", "")))
        try:
            mlp(x)
        finally:
            sys.setprofile(None)
        return sum(name.startswith(("normswap", "peft")) for name in calls)

    assert python_calls(20) == python_calls(0)
