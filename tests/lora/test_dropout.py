"""The kernels of LoRA's dropout, against ATen on a GPU and against Philox's definition anywhere."""

from collections import defaultdict

import numpy
import pytest
import torch
import torch.nn.functional as F

import normswap
from normswap.layout import meta_of
from normswap.lora import dropout, host, launches
from normswap.lora.mask import Mask
from normswap.runtime import philox
from normswap.runtime.cache import LayoutCache
from normswap.spec import Kernel
from tests.lora.layers import (
    BF16,
    FP16,
    FP32,
    an_input,
    assert_is_peft,
    assert_same_bits,
    generator_state,
    no_norms,
    pair,
    run,
)
from tests.support import DEVICE, assert_accurate, needs_gpu, randn

pytestmark = no_norms
TRITON = Kernel.TRITON


def philox_words(key, counter):
    """Philox4x32-10, from Salmon and others' "Parallel random numbers: as easy as 1, 2, 3"."""
    (k0, k1), (c0, c1, c2, c3) = key, counter
    for _ in range(10):
        (high0, low0), (high1, low1) = (
            divmod(0xD2511F53 * c0, 2**32),
            divmod(0xCD9E8D57 * c2, 2**32),
        )
        c0, c1, c2, c3 = high1 ^ c1 ^ k0, low1, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return c0, c1, c2, c3


def uniform(word):
    return numpy.float32(word) * numpy.float32(2**-32) + numpy.float32(2**-33)


def unpacked(bits):
    flat = numpy.unpackbits(bits.cpu().numpy().view(numpy.uint8), bitorder="little")
    return torch.from_numpy(flat).bool().to(DEVICE)


def packed(is_kept):
    flat = numpy.packbits(is_kept.cpu().numpy().ravel(), bitorder="little")
    return torch.from_numpy(flat.view(numpy.int8)).to(DEVICE)


def partials_for(*sizes):
    return torch.full(launches.down_partials(*sizes), torch.nan, device=DEVICE)


@pytest.mark.parametrize(("vector", "is_in_graph"), [(4, False), (8, True)])
def test_the_draw_is_philox(vector, is_in_graph):
    assert philox_words((0, 0), (0, 0, 0, 0)) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    # The counter passes 2³² on the way.
    key, offset, threads, p = (0xDEADBEEF, 0xFEDCBA98), 4 * (2**32 - 2), 64, 0.3
    x, expected = randn(19 * 136, dtype=BF16), []
    for element in range(0, len(x), 4):
        turn, thread = divmod(element // vector, threads)
        high, low = divmod(offset // 4 + turn * vector // 4 + element % vector // 4, 2**32)
        expected += [
            uniform(w) < numpy.float32(1 - p) for w in philox_words(key, (low, high, thread, 0))
        ]
    out, bits = torch.empty_like(x), x.new_empty(len(x) // 8, dtype=torch.int8)
    a, low = randn(5, 136, dtype=BF16), partials_for(19, 136, 5)
    settings = (19, 136, 5, BF16, BF16, True, True, 1.5, threads, vector)
    origin, numbers = torch.zeros(2, dtype=torch.int64, device=DEVICE), (*key, offset)
    if is_in_graph:
        origin[0], origin[1], numbers = (key[1] << 32 | key[0]) - 2**64, offset - 12, (0, 0, 12)
    host.bind(launches.down, TRITON, x.device, *settings)(
        (x, bits, out, a, low, origin), *numbers, philox.threshold_of(p)
    )
    assert unpacked(bits).tolist() == expected
    assert_same_bits(out, (x.float() * unpacked(bits) * 1.5).to(BF16))
    rows = out.view(19, 136)
    assert_accurate(low.sum(0).view(19, 5).to(BF16), rows @ a.t(), rows.double() @ a.double().t())


@pytest.mark.parametrize("p", [1e-9, 0.05, 0.1, 0.5, 0.999])
def test_the_threshold_is_the_first_word_that_drops(p):
    word = philox.threshold_of(p)
    assert word < 2**32
    assert uniform(word - 1) < numpy.float32(1 - p) <= uniform(word)


@pytest.mark.parametrize(("source", "dtype"), [(BF16, BF16), (FP16, FP32), (FP32, BF16)])
def test_a_mask_of_bits_is_applied_as_one_of_booleans(source, dtype):
    x, is_kept = randn(37, 72, dtype=source), randn(37, 72) > -0.5
    x[0] = float("inf")
    expected = (x.float() * is_kept * 1.25).to(dtype)
    for data in (is_kept, packed(is_kept)):
        mask = Mask(data, 1.25, TRITON)
        for result in (mask.apply(x, dtype), mask.apply_in_pytorch(x.float()).to(dtype)):
            torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize(("rows", "rank", "width"), [(1, 1, 8), (70, 16, 136), (9, 40, 256)])
def test_the_masked_product(rows, rank, width, dtype):
    low, a = randn(rows, rank, dtype=dtype), randn(rank, width, dtype=dtype)
    is_kept = randn(rows, width) > -0.5
    exact = low.double() @ a.double() * is_kept * 1.25
    for data in (is_kept, packed(is_kept)):
        result = Mask(data, 1.25, TRITON).masked_product(low, a)
        assert_accurate(result, low @ a * is_kept * 1.25, exact)


def test_atens_mask_is_kept_as_bits():
    every_byte = unpacked(torch.arange(256).to(torch.int8)).view(32, 64)
    for is_kept in (every_byte, every_byte.t()):
        assert_same_bits(Mask.of(is_kept, 1.25, TRITON).data, packed(is_kept))


@needs_gpu
@pytest.mark.parametrize(
    "dtypes",
    [(BF16, FP32, BF16), (BF16, FP32, FP32), (FP32, FP32, BF16), (BF16,) * 3, (FP16,) * 3],
    ids=str,
)
def test_our_kernel_draws_atens_masks(dtypes):
    source, dropout_dtype, dtype = dtypes
    shapes = [(1, 8), (33, 1000), (264, 4096), (528, 4096), (793, 4096), (3, 1111, 12288)]
    for seed, shape, p in zip([0, 1, 2**64 - 1, 2**40, 5, 6], shapes, [0.05, 0.5] * 3, strict=True):
        x, rank = randn(*shape, dtype=source), 16 * (dtype is not FP32)
        width, rows = shape[-1], x.numel() // shape[-1]
        a, partials = randn(rank, width, dtype=dtype), partials_for(rows, width, rank)
        settings = dropout.Settings(p, dropout_dtype, dtype, TRITON, rank)
        ours = dropout.Dropout(meta_of(x), settings)
        torch.manual_seed(seed)
        expected = (
            [F.dropout(x.to(dropout_dtype), p).to(dtype) for _ in range(2)],
            generator_state(),
        )
        torch.manual_seed(seed)
        drawn = [ours.on_triton(x, a, partials) for _ in range(2)]
        assert_same_bits(([dropped for dropped, _ in drawn], generator_state()), expected)
        assert_same_bits(Mask(drawn[1][1], ours.scale, TRITON).apply(x, dtype), expected[0][1])
        if rank:
            dropped, low = drawn[1][0].view(rows, -1), partials.sum(0).view(rows, rank).to(dtype)
            assert_accurate(low, dropped @ a.t(), dropped.double() @ a.double().t())
            # A checkpoint's first run writes less.
            torch.manual_seed(seed)
            for _ in range(2):
                ours.on_triton(x, a, again := partials_for(rows, width, rank), False, False)
            assert_same_bits(again, partials)


@needs_gpu
def test_a_draw_that_differs_from_atens_is_not_used(monkeypatch):
    monkeypatch.setattr("normswap.lora.layer._plans", defaultdict(LayoutCache))
    monkeypatch.setattr(philox, "threshold_of", lambda p: 2**31)
    monkeypatch.setattr(dropout, "_checked_grid", dropout._checked_grid.__wrapped__)
    model, stock = pair(lora_dropout=0.3)
    with pytest.warns(RuntimeWarning, match="does not draw the masks"):
        assert_is_peft(model, stock, an_input(), BF16)


@needs_gpu
def test_tritons_own_launcher_passes_the_seed(monkeypatch):
    monkeypatch.setattr("normswap.launch.driver.library", lambda: None)
    model, stock = pair(lora_dropout=0.35)
    assert_is_peft(model, stock, an_input(), BF16)
    assert normswap.report(model).sites[0].backend == "triton"


@needs_gpu
def test_a_new_length_compiles_nothing():
    from normswap.launch.compile import _compile

    model, counts = pair(lora_dropout=0.3)[0], set()
    for rows in (7, 1, 16, 1000, 4097):
        run(model, an_input(BF16, rows, 24), BF16)
        counts.add(_compile.cache_info().misses)
    assert len(counts) == 1


@needs_gpu
def test_a_cuda_graph_draws_anew_and_has_the_same_bits():
    model, x = pair(lora_dropout=0.3)[0], an_input()
    leaves = [x, *[p for p in model.parameters() if p.requires_grad]]

    def step():
        with torch.autocast(DEVICE, BF16, cache_enabled=False):
            y = model(x)
        return [y.detach(), *torch.autograd.grad(y, leaves, y.detach())]

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.manual_seed(0)
        expected = [step(), step()]
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    torch.manual_seed(0)
    for each in expected:
        graph.replay()
        assert_same_bits(results, each)
