"""LoRA on the 4-bit layers of bitsandbytes, whose own dequantisation is the oracle."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import normswap
from normswap.lora.quantised import plan, weight
from normswap.spec import Kernel
from tests.lora.layers import (
    BF16,
    FP16,
    FP32,
    an_input,
    assert_same_bits,
    layer_of,
    no_norms,
    run,
    with_lora,
)
from tests.lora.test_passes import POLICIES, selectively
from tests.support import DEVICE, assert_accurate, needs_gpu

bnb = pytest.importorskip("bitsandbytes")
pytestmark = no_norms
WIDTH, OUT = 64, 40


@pytest.fixture(autouse=True)
def autocast_of_this_device(monkeypatch):
    """PEFT's layers for bitsandbytes ask only about CUDA's autocast."""
    is_enabled = torch.is_autocast_enabled
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device=DEVICE: is_enabled(device))


def linear(compute=BF16, stored=None, has_bias=False, shape=(OUT, WIDTH), **options):
    torch.manual_seed(0)
    layer = bnb.nn.Linear4bit(*shape[::-1], has_bias, compute)
    values = (torch.randn(shape) * torch.rand(shape[0], 1) / 4).to(stored or compute)
    layer.weight = bnb.nn.Params4bit(values, **{"quant_type": "nf4", **options})
    if has_bias:
        layer.bias.data = layer.bias.data.to(compute)
    return layer.to(DEVICE)


def adapted(base, **options):
    model = nn.Sequential(base)
    model.is_loaded_in_4bit = True
    return with_lora(model, "0", **options)


def patched(base, kernel="triton", **options):
    return normswap.patch(adapted(base, **options), kernel=kernel)


def reasons(model):
    """By what runs another library's code."""
    entries = normswap.report(model).sites
    assert all(entry.backend for entry in entries)
    return {entry.computes: entry.reason for entry in entries if entry.reason}


def dequantised(layer, dtype=None):
    state = copy.copy(layer.weight.quant_state)
    state.dtype = dtype or state.dtype
    return bnb.functional.dequantize_4bit(layer.weight.data, state)


def assert_dequantises_alike(layer):
    dtype = layer.compute_dtype
    ours = weight.weight_of(layer, an_input(dtype, 1, layer.in_features), Kernel.TRITON)
    assert isinstance(ours, weight.QuantisedWeight), str(ours)
    with torch.no_grad():
        found = ours.for_forward(), ours.for_backward()
    expected = dequantised(layer, dtype), dequantised(layer).to(dtype)
    assert_same_bits(*[[t.view(torch.uint8) for t in each] for each in (found, expected)])


@pytest.mark.sampled(8)
@pytest.mark.parametrize(("dtype", "stored"), [(BF16, BF16), (FP16, BF16), (FP32, FP32)])
@pytest.mark.parametrize("block", [32, 64, 256, pytest.param(4096, marks=needs_gpu)])
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_the_weight_has_the_librarys_bits(kind, is_nested, block, dtype, stored):
    options = {"quant_type": kind, "blocksize": block, "compress_statistics": is_nested}
    assert_dequantises_alike(linear(dtype, stored, shape=(259, block), **options))


@pytest.mark.parametrize("storage", [BF16, FP32])
def test_any_storage_and_a_partial_block(storage):
    # The library's CPU kernel needs rows of whole blocks.
    shape = (41, 72 if DEVICE == "cuda" else 64)
    assert_dequantises_alike(linear(shape=shape, quant_storage=storage))


def with_oracles(compute, has_bias=False):
    """A patched model, a stock one, and one with the dequantised weight in float64."""
    model, stock = [make(linear(compute, has_bias=has_bias)) for make in (patched, adapted)]
    dense = nn.Linear(WIDTH, OUT, has_bias, device=DEVICE)
    dense.weight.data = dequantised(layer_of(stock).base_layer, FP32)
    exact = with_lora(nn.Sequential(dense), "0")
    others = {name: p for name, p in stock.named_parameters() if "base_layer.weight" not in name}
    exact.load_state_dict(others, strict=False)
    return model, stock, exact.double()


PRECISIONS = {
    "bf16, autocast": (BF16, BF16, BF16),
    "bf16": (BF16, BF16, None),
    "fp32 input, autocast": (FP32, BF16, BF16),
    "fp32 compute, autocast": (BF16, FP32, BF16),
    "fp32 compute": (BF16, FP32, None),
    "fp32": (FP32, FP32, None),
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("has_bias", [False, True])
def test_the_accuracy_rule(has_bias, precision):
    dtype, compute, autocast = PRECISIONS[precision]
    model, stock, exact = with_oracles(compute, has_bias)
    for each in (model, stock, exact) if has_bias else ():
        layer_of(each).base_layer.bias.requires_grad_()
    x = an_input(dtype, 21, WIDTH)
    actual, expected = [run(each, x, autocast)[0] for each in (model, stock)]
    truth = run(exact, x.double())[0]
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_accurate(actual[name], expected[name], truth[name], name)
    assert reasons(model) == {}
    assert [entry.backend for entry in normswap.report(model).sites] == ["triton"]


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_zero_adapter_has_the_bits_of_a_disabled_one(has_bias, dtype):
    model = patched(linear(has_bias=has_bias), init_lora_weights=True)
    x = an_input(dtype, 3, 7, WIDTH)

    def in_place(model, x):
        return model(x).mul_(2)

    enabled = run(model, x, BF16, in_place)[0]
    with model.disable_adapter():
        disabled = run(model, x, BF16, in_place)[0]
    assert_same_bits(disabled["y"], enabled["y"])
    torch.testing.assert_close(disabled["x"], enabled["x"])


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("policy", [None, *POLICIES])
def test_a_checkpoint_changes_no_bit(policy, dtype):
    # The first call, and so the trial, lies inside the checkpoint.
    forget_trials()
    model, x = patched(linear(), lora_dropout=0.3), an_input(dtype, 3, 7, WIDTH)
    call = selectively(policy) if policy else lambda m, x: checkpoint(m, x, use_reentrant=False)
    assert_same_bits(run(model, x, BF16, call), run(model, x, BF16))
    assert reasons(model) == {}


def test_a_recomputation_finds_the_state_that_fsdp_has_dropped():
    model, x = patched(base := linear()), an_input(BF16, 7, WIDTH)
    base.quant_state = base.weight.quant_state

    def resharded(model, x):
        y = checkpoint(model, x, use_reentrant=False)
        base.weight = nn.Parameter(base.weight.data, requires_grad=False)
        return y

    assert_same_bits(run(model, x, BF16), run(model, x, BF16, resharded))


def test_a_disabled_layers_result_may_be_written_to_in_a_selective_checkpoint():
    model, x = patched(linear()), an_input(BF16, 3, 7, WIDTH)
    layer_of(model).enable_adapters(False)

    def in_place(model, x):
        return model(x).mul_(2).sin()

    def checkpointed(model, x):
        return selectively("matmuls")(lambda x: in_place(model, x), x)

    assert_same_bits(run(model, x, BF16, checkpointed), run(model, x, BF16, in_place))


@pytest.mark.parametrize("how", ["fused", "fp32 input", "disabled"])
def test_no_dequantised_weight_is_kept(how, monkeypatch):
    made, for_forward = [], weight.QuantisedWeight.for_forward

    def noted(self):
        made.append(weakref.ref((result := for_forward(self)).untyped_storage()))
        return result

    monkeypatch.setattr(weight.QuantisedWeight, "for_forward", noted)
    model, x = patched(linear()), an_input(FP32 if how == "fp32 input" else BF16, 7, WIDTH)
    layer_of(model).enable_adapters(how != "disabled")
    with torch.autocast(DEVICE, BF16):
        y = model(x)
        gc.collect()
        assert [reference() for reference in made] == [None]
    y.sum().backward()
    assert x.grad.any()


@pytest.mark.parametrize("p", [0, 0.5])
def test_a_recomputed_input_changes_no_bit(p):
    """The dropout is in bf16, so its scale must be exact there for a CPU to repeat it."""

    def step(recompute):
        model = nn.Sequential(nn.RMSNorm(WIDTH, device=DEVICE, dtype=BF16), linear())
        model.is_loaded_in_4bit = True
        model = with_lora(model, "1", lora_dropout=p)
        normswap.patch(model, kernel="triton", recompute=recompute)
        return run(model, an_input(BF16, 7, WIDTH), BF16)

    assert_same_bits(step(True), step(False))


def test_a_double_backward():
    def second(model, x):
        (dx,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), x)[0]

    (model, stock, exact), x = with_oracles(FP32), an_input(FP32, 7, WIDTH)
    assert_accurate(second(model, x), second(stock, x), second(exact, x.double()), "x")


def test_a_merge_is_the_librarys_and_the_next_call_reads_its_weight():
    models, x = (patched(linear(FP32)), adapted(linear(FP32))), an_input(FP32, 7, WIDTH)
    for model in models:
        model(x)
        model.merge_adapter()
        model.unmerge_adapter()
    assert_same_bits(*[model.state_dict() for model in models])
    torch.testing.assert_close(*[model(x) for model in models])
    assert reasons(models[0]) == {}


def forget_trials():
    plan._checked_table.cache_clear()
    weight._plans.clear()


def add_a_hook(layer, monkeypatch):
    layer.register_forward_hook(lambda module, args, y: y * 2)


def drop_the_compute_dtype(layer, monkeypatch):
    layer.compute_dtype, layer.compute_type_is_set = None, False


def replace_the_matmul(layer, monkeypatch):
    original = bnb.matmul_4bit
    monkeypatch.setattr(bnb, "matmul_4bit", lambda *args, **kwargs: original(*args, **kwargs) * 2)


def replace_the_backward(layer, monkeypatch):
    node = bnb.autograd._functions.MatMul4Bit
    original = node.backward
    monkeypatch.setattr(node, "backward", staticmethod(lambda ctx, dy: original(ctx, dy * 2)))


def replace_the_forward(layer, monkeypatch):
    node = bnb.autograd._functions.MatMul4Bit
    original = node.forward
    monkeypatch.setattr(node, "forward", staticmethod(lambda *args: original(*args) * 2))


def round_to_the_stored_dtype(layer, monkeypatch):
    """As the forward of bitsandbytes 0.49 does."""
    layer.weight.quant_state.dtype = BF16
    source = """lambda x, codes, quant_state, bias: torch.nn.functional.linear(
        x, F.dequantize_4bit(codes.view(-1, 1), quant_state).to(x.dtype), bias
    )"""
    monkeypatch.setattr(bnb, "matmul_4bit", eval(source, vars(bnb.autograd._functions)))


def change_the_scales(layer, monkeypatch):
    original = bnb.functional.dequantize_blockwise
    monkeypatch.setattr(bnb.functional, "dequantize_blockwise", lambda *a: original(*a) * 1.000001)


def change_the_layer(layer, monkeypatch):
    def triple(module):
        module.bias is None or module.bias.data.mul_(3)

    monkeypatch.setattr(bnb.nn.modules, "fix_4bit_weight_quant_state_from_module", triple)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (add_a_hook, "has hooks"),
        (drop_the_compute_dtype, "in this call"),
        (replace_the_matmul, "is not bitsandbytes'"),
        (replace_the_forward, "is not bitsandbytes'"),
        (replace_the_backward, "is not bitsandbytes'"),
        (round_to_the_stored_dtype, "other bits"),
        (change_the_scales, "other bits"),
        (change_the_layer, "does not compute"),
    ],
)
def test_what_is_not_covered_runs_the_librarys_code(change, reason, monkeypatch, request):
    forget_trials()
    request.addfinalizer(forget_trials)
    model, stock, x = patched(linear(FP32)), adapted(linear(FP32)), an_input(FP32, 7, WIDTH)
    for each in (model, stock):
        change(layer_of(each).base_layer, monkeypatch)
    torch.testing.assert_close(run(model, x), run(stock, x))
    assert reasons(model).keys() == {"4-bit linear layer"}
    assert reason in reasons(model)["4-bit linear layer"]


@needs_gpu
def test_a_single_row_takes_the_librarys_packed_matmul():
    model = patched(linear(), "auto")
    run(model, an_input(BF16, 1, WIDTH), BF16)
    assert "so few rows" in reasons(model)["4-bit linear layer"]
    run(model, an_input(BF16, 2000, WIDTH), BF16)
    assert reasons(model) == {}


@needs_gpu
def test_a_new_length_compiles_nothing():
    from normswap.launch.compile import _compile

    model, counts = patched(linear()), set()
    for rows in (7, 1, 16, 1000):
        run(model, an_input(BF16, rows, WIDTH), BF16)
        counts.add(_compile.cache_info().misses)
    assert len(counts) == 1


@needs_gpu
def test_a_cuda_graph_reads_the_state_where_it_lies():
    model, x = patched(linear()), an_input(BF16, 7, WIDTH)

    def step():
        with torch.autocast(DEVICE, BF16, cache_enabled=False):
            y = model(x)
        return y.detach(), *torch.autograd.grad(y, x, y.detach())

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    assert reasons(model) == {}
    layer_of(model).base_layer.weight.quant_state.offset.mul_(2)
    graph.replay()
    assert_same_bits(captured, step())
