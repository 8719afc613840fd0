"""A fused LoRA layer against PEFT's code."""

import copy
import functools
import itertools

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode
from transformers.pytorch_utils import Conv1D

import normswap
from normswap.lora import launches
from tests.lora.layers import (
    BF16,
    FP16,
    FP32,
    FP64,
    OUT,
    WIDTH,
    adapted,
    an_input,
    assert_is_peft,
    assert_same_bits,
    cotangent,
    layer_of,
    no_norms,
    pair,
    peft,
    reason,
    run,
    with_lora,
)
from tests.support import DEVICE, needs_gpu, randn

pytestmark = no_norms

PRECISIONS = {
    "bf16, autocast": (BF16, FP32, BF16, BF16),
    "fp16, autocast": (FP16, FP32, FP16, FP16),
    "fp32, autocast": (FP32, FP32, FP32, BF16),
    "fp32 input, autocast": (BF16, FP32, FP32, BF16),
    "bf16 under fp16 autocast": (BF16, FP32, BF16, FP16),
    "bf16, fp32 adapters": (BF16, FP32, BF16, None),
    "bf16": (BF16, BF16, BF16, None),
    "fp16": (FP16, FP16, FP16, None),
    "fp32": (FP32, FP32, FP32, None),
}
"""The dtypes of the base layer, the adapter, the input and autocast."""
precisions = pytest.mark.parametrize("precision", PRECISIONS)
dropouts = pytest.mark.parametrize("p", [0, 0.3])


def prepared(precision, shape=(), **options):
    base, adapter, dtype, autocast = PRECISIONS[precision]
    models = pair(base, **options)
    for model in models:
        layer_of(model).lora_A.to(adapter)
        layer_of(model).lora_B.to(adapter)
    return *models, an_input(dtype, *shape), autocast


def checkpointed(model, x):
    return checkpoint(model, x, use_reentrant=False)


@pytest.mark.sampled(5)
@precisions
@dropouts
@pytest.mark.parametrize("has_bias", [False, True])
def test_the_result_and_the_gradients_are_pefts(precision, p, has_bias):
    model, stock, x, autocast = prepared(
        precision, has_bias=has_bias, lora_dropout=p, use_rslora=True
    )
    assert_is_peft(model, stock, x, autocast)
    assert_same_bits(run(model, x, autocast, checkpointed), run(model, x, autocast))
    for each in (model, stock):
        each.requires_grad_()
    assert_is_peft(model, stock, x, autocast)


@needs_gpu
@precisions
@pytest.mark.parametrize(("rows", "width", "rank"), [(1531, 1032, 16), (700, 4096, 200)])
def test_at_sizes_that_fill_the_card(precision, rows, width, rank):
    assert_is_peft(*prepared(precision, (rows, width), width=width, r=rank, lora_dropout=0.05))


@pytest.mark.sampled(6)
@pytest.mark.parametrize(
    ("precision", "rank", "p"),
    [
        *[("bf16, autocast", *case) for case in ((5, 0.3), (16, 0), (16, 0.3), (64, 0.3))],
        ("fp16", 8, 0.3),
        ("fp32, autocast", 24, 0),
    ],
)
def test_sums_that_are_split_over_programs(precision, rank, p):
    """Every sum has several parts, of which the last is ragged. Their order is fixed."""
    rows, width, out = (
        (3001, 4096 if rank >= 16 else 4104, 4360) if DEVICE == "cuda" else (139, 264, 264)
    )
    options = {"width": width, "out": out, "r": rank, "lora_dropout": p}
    model, stock, x, autocast = prepared(precision, (rows, width), **options)
    shapes = [launches.down_partials(rows, width, rank)]
    shapes += launches.up_backward_partials(rows, out, rank)
    shapes += [launches.down_backward_partials(rows, width, rank)]
    assert all(shape.parts > 1 for shape in shapes)
    assert_is_peft(model, stock, x, autocast)
    assert_same_bits(run(model, x, autocast, checkpointed), run(model, x, autocast))


def test_a_tall_input():
    assert_is_peft(*prepared("bf16, autocast", (2050, 8), width=8, out=8, lora_dropout=0.3))


def test_in_float64():
    model, stock = [m.double() for m in pair(FP64, lora_dropout=0.3)]
    x = an_input(FP64)
    torch.testing.assert_close(run(model, x, BF16), run(stock, x, BF16), rtol=1e-12, atol=1e-12)
    assert reason(model) == ""


@pytest.mark.sampled(2)
@dropouts
@pytest.mark.parametrize("precision", ["fp32", "bf16, autocast"])
def test_any_of_its_tensors_may_be_frozen(precision, p):
    model, stock, x, autocast = prepared(precision, lora_dropout=p)
    for for_x, *flags in list(itertools.product([False, True], repeat=5))[1:]:
        for each in (model, stock):
            for parameter, flag in zip(each.parameters(), flags, strict=True):
                parameter.requires_grad_(flag)
        assert_is_peft(model, stock, x.requires_grad_(for_x), autocast)


LAYOUTS = {
    "a vector": lambda dtype: randn(WIDTH, dtype=dtype),
    "transposed": lambda dtype: randn(7, 3, WIDTH, dtype=dtype).transpose(0, 1),
    "channels first": lambda dtype: randn(3, WIDTH, 7, dtype=dtype).mT,
    "a slice": lambda dtype: randn(9, 2 * WIDTH, dtype=dtype)[:, :WIDTH],
    "misaligned": lambda dtype: randn(9 * WIDTH + 1, dtype=dtype)[1:].view(9, WIDTH),
    "broadcast": lambda dtype: randn(WIDTH, dtype=dtype).expand(5, WIDTH),
}


@pytest.mark.sampled(5)
@dropouts
@pytest.mark.parametrize("precision", ["bf16, autocast", "fp32, autocast", "bf16"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_the_input(layout, precision, p):
    model, stock, x, autocast = prepared(precision, lora_dropout=p)
    assert_is_peft(model, stock, LAYOUTS[layout](x.dtype).requires_grad_(), autocast)


@pytest.mark.parametrize(("width", "rank"), [(13, 4), (136, 1), (136, 24), (16, 130)])
def test_any_width_and_rank(width, rank):
    model, stock = pair(width=width, r=rank, lora_dropout=0.3)
    assert_is_peft(model, stock, an_input(BF16, 70, width), BF16)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def hooked():
    linear = nn.Linear(WIDTH, OUT)
    linear.register_forward_hook(lambda _, args, y: y.tanh())
    return linear


BASES = {
    "a subclass": lambda: Doubling(WIDTH, OUT),
    "hooked": hooked,
    "parametrised": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, OUT)),
    "Conv1D": lambda: Conv1D(OUT, WIDTH),
}


@pytest.mark.sampled(2)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(("dtype", "autocast"), [(BF16, BF16), (BF16, None), (FP32, BF16)])
@pytest.mark.parametrize("base", BASES)
def test_a_special_base_layer_is_called(base, dtype, autocast):
    model, stock = pair(base=BASES[base]().to(DEVICE, dtype), lora_dropout=0.3)
    assert_is_peft(model, stock, an_input(dtype), autocast)


def test_a_base_layer_that_returns_a_tensor_subclass():
    class Marked(torch.Tensor):
        pass

    model, stock = pair(lora_dropout=0.3)
    for each in (model, stock):
        layer_of(each).base_layer.register_forward_hook(lambda _, args, y: y.as_subclass(Marked))
    x = an_input()
    assert_same_bits(run(model, x, BF16), run(stock, x, BF16))
    assert "not a plain" in reason(model)


@precisions
@pytest.mark.parametrize("has_bias", [False, True])
def test_while_b_is_zero_the_bits_are_those_without_the_adapter(precision, has_bias):
    sizes = [(5, 64, 24)] + [(1, 4096, 1024), (40, 12288, 512), (999, 1024, 4096)] * (
        DEVICE != "cpu"
    )
    for rows, width, out in sizes:
        options = {"init_lora_weights": True, "lora_dropout": 0.1, "has_bias": has_bias}
        model, _, x, autocast = prepared(precision, (rows, width), width=width, out=out, **options)
        with torch.autocast(DEVICE, autocast, enabled=autocast is not None):
            enabled = model(x)
            assert reason(model) == ""
            with torch.no_grad(), model.disable_adapter():
                assert_same_bits(enabled, model(x))


def test_a_disabled_layer_is_its_base_layer():
    (model, stock), x = pair(FP32), an_input(FP32)
    for each in (model, stock):
        each.base_model.disable_adapter_layers()
        layer_of(each).base_layer.requires_grad_()
    torch.testing.assert_close(run(model, x), run(stock, x))
    assert "disabled" in reason(model)


@pytest.mark.skipif(DEVICE != "cpu", reason="cuBLAS may round its product before it adds")
def test_a_small_adapter_is_not_rounded_away():
    """PEFT rounds the base layer's result to bf16 before it adds the adapter's."""
    model, stock = pair(has_bias=False, width=256, out=256)
    x, kept = an_input(BF16, 256, 256), []
    for each in (model, stock):
        layer = layer_of(each)
        layer.scaling["default"] = 1e-3
        with torch.no_grad(), torch.autocast(DEVICE, BF16):
            part = (layer.lora_B["default"](layer.lora_A["default"](x)) * 1e-3).double()
            change = each(x).double() - layer.base_layer(x).double()
        kept.append(((change * part).sum() / part.square().sum()).item())
    assert kept[0] == pytest.approx(1, abs=0.1)
    assert kept[1] < 0.8


CHANGES = {
    "scale": lambda model: layer_of(model).scale_layer(0.25),
    "p": lambda model: setattr(layer_of(model).lora_dropout["default"], "p", 0.6),
    "no p": lambda model: setattr(layer_of(model).lora_dropout["default"], "p", 0),
    "eval": nn.Module.eval,
    "a write through data": lambda model: layer_of(model).lora_A["default"].weight.data.mul_(3),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_on_the_next_call(change):
    (model, stock), x = pair(lora_dropout=0.3), an_input()
    run(model, x, BF16)
    for each in (model, stock):
        CHANGES[change](each)
    assert_is_peft(model, stock, x, BF16)


@pytest.mark.parametrize("autocast", [BF16, None])
def test_the_input_cast_may_be_turned_off(autocast):
    """The dropout then runs in bf16. Without autocast, the fp32 adapter refuses that input."""
    (model, stock), x = pair(lora_dropout=0.3), an_input()
    run(model, x, autocast)
    for each in (model, stock):
        layer_of(each).cast_input_dtype_enabled = False
        if autocast is None:
            with pytest.raises(RuntimeError, match="dtype"):
                run(each, x)
    if autocast:
        assert_is_peft(model, stock, x, autocast)


def with_second_adapter(model):
    torch.manual_seed(3)
    model.add_adapter("second", copy.deepcopy(model.peft_config["default"]))
    model.base_model.set_adapter(["default", "second"])


def with_hook_on(part):
    def add(model):
        getattr(layer_of(model), part)["default"].register_forward_hook(lambda _, args, y: 1.5 * y)

    return add


def with_dropout(dropout):
    return lambda model: layer_of(model).lora_dropout.update({"default": dropout})


@pytest.mark.parametrize(
    ("options", "change", "why"),
    [
        ({"use_dora": True}, None, "variant"),
        ({"lora_bias": True}, None, "bias"),
        ({"lora_dropout": 1.0}, None, "dropout"),
        ({}, with_dropout(nn.AlphaDropout(0.3)), "dropout"),
        ({}, with_dropout(nn.Dropout(0.3, inplace=True)), "dropout"),
        ({}, with_second_adapter, "2 of its adapters"),
        ({}, lambda model: model.merge_adapter(), "merged"),
        *[({}, with_hook_on(part), "hooks") for part in ("lora_A", "lora_B", "lora_dropout")],
        ({}, lambda m: nn.utils.parametrizations.weight_norm(layer_of(m).lora_A.default), "plain"),
    ],
)
def test_what_is_not_covered_runs_pefts_code_and_says_why(options, change, why):
    (model, stock), x = pair(**options), an_input()
    for each in (model, stock) if change else ():
        change(each)
    assert_same_bits(run(model, x, BF16), run(stock, x, BF16))
    assert why in reason(model)


def test_a_batch_of_mixed_adapters():
    (model, stock), x = pair(), an_input()
    names = ["default", "__base__", "default"]
    assert_same_bits(*[each.eval()(x, adapter_names=names) for each in (model, stock)])
    assert "mixed adapters" in reason(model)


def test_a_convolution_is_reported():
    model, stock = pair(base=nn.Conv1d(7, 8, 3, device=DEVICE))
    x = an_input(FP32)
    assert_same_bits(model(x), stock(x))
    assert "only PEFT's linear layers" in reason(model)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        *[(cls, "forward") for cls in (peft.tuners.lora.Linear, nn.Linear, nn.Dropout)],
        *[(nn.functional, name) for name in ("linear", "dropout")],
        (peft.tuners.lora.Linear, "_cast_input_dtype"),
    ],
)
def test_a_replaced_function_runs(owner, name, monkeypatch):
    (model, stock), original, x = pair(lora_dropout=0.3), getattr(owner, name), an_input()
    monkeypatch.setattr(owner, name, lambda *args: 3 * original(*args))
    assert_same_bits(run(model, x, BF16), run(stock, x, BF16))
    assert reason(model)


def test_a_hook_on_the_base_layer_may_change_the_adapter():
    (model, stock), x = pair(FP32), an_input(FP32)
    for layer in map(layer_of, (model, stock)):
        layer.base_layer.register_forward_pre_hook(lambda *_, own=layer: own.scale_layer(3))
    torch.testing.assert_close(run(model, x), run(stock, x))


@pytest.mark.parametrize("precision", ["bf16, autocast", "bf16, fp32 adapters"])
def test_a_large_bias_that_the_matmul_cancels(precision):
    model, stock, x, autocast = prepared(precision, (32, 256), width=256)
    for layer in map(layer_of, (model, stock)):
        layer.base_layer.bias.data = -64 * layer.base_layer.weight.sum(1)
        layer.scale_layer(0.01)
    assert_is_peft(model, stock, x.detach() + 64, autocast)


def test_a_reference_rounds_as_a_policy_under_a_selective_checkpoint_does():
    model = pair(init_lora_weights=True, width=64, out=64)[0]
    x = an_input(BF16, 4, 8, 64).transpose(0, 1)
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    policy = checkpoint(model, x, use_reentrant=False, context_fn=contexts)
    with torch.no_grad(), model.disable_adapter():
        assert_same_bits(policy, model(x))


def test_forward_mode_over_the_backward():
    model, stock, x, autocast = prepared("bf16, autocast")
    results = []
    for each in (model, stock):
        torch.manual_seed(0)
        with torch.autocast(DEVICE, autocast):
            y = each(x)
        leaves = [x, *[t for t in each.parameters() if t.requires_grad]]
        with forward_ad.dual_level():
            dy = forward_ad.make_dual(torch.ones_like(y), cotangent(y))
            gradients = torch.autograd.grad(y, leaves, dy)
            results.append([forward_ad.unpack_dual(g).tangent for g in gradients])
    for ours, expected in zip(*results, strict=True):
        assert (ours - expected).norm() < 2**-6 * expected.norm()


def test_an_input_that_peft_would_copy_may_change_before_the_backward():
    def overwriting(model, x):
        y = model(x := (x * 1).transpose(0, 1))
        x.zero_()
        return y

    (model, stock), x = pair(FP32), an_input(FP32)
    torch.testing.assert_close(*[run(each, x, call=overwriting) for each in (model, stock)])


@pytest.mark.parametrize("shape", [(0, WIDTH), (2, 0, WIDTH)])
def test_an_empty_input(shape):
    (model, stock), x = pair(lora_dropout=0.3), an_input(BF16, *shape)
    assert_same_bits(run(model, x, BF16), run(stock, x, BF16))


@pytest.mark.parametrize(
    ("dtype", "width"), [(FP32, WIDTH), (BF16, WIDTH // 2), (torch.int64, WIDTH)]
)
def test_a_wrong_input_raises_what_peft_raises(dtype, width):
    errors = []
    for model in pair():
        with pytest.raises(RuntimeError) as caught:
            model(randn(4, width, dtype=dtype))
        errors.append(str(caught.value))
    assert errors[0] == errors[1]


def test_flops_are_counted():
    totals = []
    for model in pair():
        with FlopCounterMode(display=False) as counter:
            run(model, an_input(), BF16)
        totals.append(counter.get_total_flops())
    assert totals[0] == totals[1] > 0


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"kernel": "pytorch"}, "was asked for"),
        ({"kernel": "triton", "fuse": False}, "`fuse` is off"),
        ({"kernel": "triton", "exclude": "0"}, "excluded"),
        ({}, "not on a CUDA device"),
    ],
)
def test_pefts_code_runs_unless_ours_is_asked_for(options, why):
    stock, x = adapted(lora_dropout=0.3), an_input()
    if not options:
        stock, x = stock.cpu(), x.cpu()
    model = normswap.patch(copy.deepcopy(stock), **options)
    outputs = [(torch.manual_seed(0), each(x))[1] for each in (model, stock)]
    assert_same_bits(*outputs)
    assert why in reason(model)


def test_on_the_meta_device():
    model = pair()[0].to("meta")
    assert model(torch.empty(5, WIDTH, dtype=BF16, device="meta")).shape == (5, OUT)
    assert "meta" in reason(model)


@dropouts
@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("precision", ["bf16, autocast", "bf16, fp32 adapters", "fp32, autocast"])
def test_what_peft_would_not_save_may_change_before_the_backward(precision, is_checkpointed, p):
    def overwriting(model, x):
        y = model(x := x * 1)
        x.data.fill_(float("nan"))
        return y.mul_(2) * y.new_ones((), requires_grad=True)

    def call(model, x):
        if is_checkpointed:
            return checkpoint(overwriting, model, x, use_reentrant=False)
        return overwriting(model, x)

    model, stock, x, autocast = prepared(precision, lora_dropout=p)
    assert all(t.isfinite().all() for t in run(stock, x, autocast, call)[0].values())
    undisturbed = run(model, x, autocast, lambda model, x: model(x) * 2)
    assert_same_bits(run(model, x, autocast, call), undisturbed)


@dropouts
def test_a_checkpoint_does_not_repeat_its_last_wide_matmul(p):
    counts = []
    for model in pair(lora_dropout=p):
        with torch.autocast(DEVICE, BF16):
            y = checkpointed(model, an_input())
        cpu = [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=cpu, record_shapes=True) as profile:
            y.sum().backward()
        matmuls = [event.input_shapes for event in profile.events() if "addmm" in event.name]
        counts.append(sum([WIDTH, OUT] in shapes for shapes in matmuls))
    assert counts == [0, 1]


@dropouts
@pytest.mark.parametrize("call", [lambda model, x: model(x), checkpointed])
@pytest.mark.parametrize("base", [None, hooked])
def test_second_derivatives(base, call, p):
    x, results = an_input(FP32), []
    for model in pair(FP32, base=base and base().to(DEVICE), lora_dropout=p):
        leaves = [x, *model.requires_grad_().parameters()]
        torch.manual_seed(0)
        first = torch.autograd.grad(call(model, x).sin().sum(), leaves, create_graph=True)
        results.append(torch.autograd.grad(sum(g.square().sum() for g in first), leaves))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


@dropouts
def test_second_derivatives_through_the_kernels(p):
    """Against PEFT's code in fp32, which draws the same masks."""
    model, stock, x, autocast = prepared("fp32, autocast", lora_dropout=p)
    results = []
    for each, dtype in ((model, autocast), (stock, autocast), (stock, None)):
        leaves = [x, *each.requires_grad_().parameters()]
        torch.manual_seed(0)
        with torch.autocast(DEVICE, dtype, enabled=bool(dtype)):
            y = each(x)
        first = torch.autograd.grad(y.float().sin().sum(), leaves, create_graph=True)
        results.append(torch.autograd.grad(sum(g.square().sum() for g in first), leaves))
    for ours, expected, truth in zip(*results, strict=True):
        assert (ours - truth).norm() <= 2 * (expected - truth).norm()


def test_each_adapter_of_one_input_draws_its_own_mask():
    class Three(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(WIDTH, OUT, device=DEVICE) for _ in range(3))

        def forward(self, x):
            return torch.stack([layer(x) for layer in self.layers])

    stock, x = with_lora(Three(), lora_dropout=0.5), an_input(FP32)
    model = normswap.patch(copy.deepcopy(stock), kernel="triton", replay=False)
    torch.testing.assert_close(run(model, x), run(stock, x))
    assert [entry.reason for entry in normswap.report(model).sites] == [""] * 3


@pytest.mark.exhaustive
def test_compiled():
    (model, stock), x = pair(FP32), an_input(FP32)
    compiled = torch.compile(layer_of(model), fullgraph=True, backend="aot_eager")
    assert_same_bits(run(model, x, call=lambda _, x: compiled(x)), run(stock, x))
    assert "torch.compile" in reason(model)
