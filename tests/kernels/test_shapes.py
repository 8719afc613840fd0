import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from normswap import functional
from normswap.runtime import cache, direct
from tests.support import DEVICE, KINDS, OURS, check_norm, formula, needs_gpu, randn

BF16 = torch.bfloat16

LAYOUTS = {
    "transposed rows": lambda: randn(5, 3, 7, 64, dtype=BF16).transpose(1, 2),
    "transposed columns": lambda: randn(64, 48, dtype=BF16).t(),
    "sliced": lambda: randn(4, 9, 192, dtype=BF16)[..., 64:128],
    "sliced off alignment": lambda: randn(4, 9, 192, dtype=BF16)[..., 1:65],
    "every other column": lambda: randn(36, 128, dtype=BF16)[:, ::2],
    "expanded": lambda: randn(1, 9, 64, dtype=BF16).expand(4, 9, 64),
    "channels last": lambda: randn(2, 6, 3, 64, dtype=BF16).to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_input_straight_after_a_contiguous_one(kind, layout):
    x, (weight, bias) = LAYOUTS[layout](), randn(2, 64, dtype=BF16)
    check_norm(kind, x.contiguous(), weight, bias)
    assert check_norm(kind, x, weight, bias)[0].is_contiguous()


def test_parameters_that_are_odd_views_into_a_flat_buffer():
    x, flat = randn(20, 64, dtype=BF16), randn(300, dtype=BF16)
    check_norm("layer", x, flat[:64], flat[64:128])
    check_norm("layer", x, flat[3:67], flat[100:228:2])


def test_two_axes_that_no_single_stride_covers():
    check_norm("layer", randn(9, 5, 4).transpose(1, 2), *randn(2, 4, 5))
    x = randn(9, 5, 4).transpose(1, 2)
    y = functional.rms_norm(x, axis=(1, 2), kernel="triton")
    assert y.stride() == x.stride()
    torch.testing.assert_close(y, formula("rms", x, axes=(1, 2)))


@pytest.mark.sampled(5)
@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize("width", [3, 50, 128, 576, 1152, 3584, 5120, 16384, 100_000])
def test_any_width(kind, width):
    check_norm(kind, randn(7, width, dtype=BF16), *randn(2, width, dtype=BF16))


@pytest.mark.exhaustive
def test_a_wide_fp32_swish_norm():
    check_norm("swish", randn(5, 40_000) + 3, *randn(2, 40_000))


@pytest.mark.sampled(4)
@pytest.mark.parametrize("shape", [(1, 64), (64,), (9, 1), (70_000, 8)])
@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_edge_shapes(kind, shape):
    check_norm(kind, randn(*shape, dtype=BF16), *randn(2, shape[-1], dtype=BF16), eps=1e-2)


@pytest.mark.parametrize("kind", KINDS)
def test_no_rows_give_a_zero_weight_gradient(kind):
    y, _, dweight, dbias = check_norm(kind, randn(0, 3, 64), *randn(2, 64))
    assert y.shape == (0, 3, 64)
    assert not dweight.any()
    assert not dbias.any()


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_any_axis_keeps_dtype_and_layout_without_a_copy(axis, memory_format):
    x = randn(4, 24, 6, 8, dtype=BF16).to(memory_format=memory_format)
    assert check_norm("rms", x, axis=axis)[0].stride() == x.stride()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        functional.rms_norm(x, axis=axis, kernel="triton")
    assert not {"aten::clone", "aten::contiguous"} & {event.name for event in profile.events()}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("shape", [(2, 96, 7, 7), (3, 768, 16), (2, 5000, 24)])
def test_channels_first_with_parameters(shape):
    check_norm("layer", randn(*shape, dtype=BF16), *randn(2, shape[1], dtype=BF16), axis=1)


@settings(max_examples=25)
@given(data=st.data())
def test_generated_views(data):
    torch.manual_seed(0)
    shape = data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=4))
    x = randn(*[2 * n + 1 for n in shape]).double()
    cuts = [slice(data.draw(st.integers(0, 1)), None, data.draw(st.integers(1, 2))) for _ in shape]
    x = x[tuple(cuts)].permute(data.draw(st.permutations(range(len(shape)))))
    axis, kind = data.draw(st.integers(0, x.ndim - 1)), data.draw(st.sampled_from(KINDS))
    weight = randn(x.shape[axis]).double()
    y = OURS[kind](x, weight, axis=axis, kernel="triton")
    torch.testing.assert_close(y, formula(kind, x, weight, axes=(axis,)))


def test_the_plan_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "LIMIT", 5)
    for rows in range(1, 20):
        functional.rms_norm(randn(1, 12), eps=1 / rows, kernel="triton")
    assert len(direct._callers) <= 5
    for rows in range(1, 20):
        functional.rms_norm(randn(rows, 12), eps=0.3, kernel="triton")
    assert len([*direct._callers.values()][-1].routes.entries) <= 5


@needs_gpu
def test_more_than_two_billion_elements():
    x = torch.empty(2**31 // 512 + 1000, 512, dtype=BF16, device=DEVICE).normal_().requires_grad_()
    y = functional.swish_layer_norm(x, kernel="triton")
    (dx,) = torch.autograd.grad(y, x, x.detach())
    tail = x.detach()[-2000:].clone()
    expected = check_norm("swish", tail, cotangents=[tail])
    assert torch.equal(y[-2000:], expected[0])
    assert torch.equal(dx[-2000:], expected[1])


@needs_gpu
def test_new_lengths_compile_nothing():
    from normswap.launch.compile import _compile

    weight = randn(64, dtype=BF16).requires_grad_()
    compiled = set()
    for length in range(1, 201):
        x = randn(2, length, 64, dtype=BF16).requires_grad_()
        functional.rms_norm(x, weight, kernel="triton").backward(x.detach())
        compiled.add(_compile.cache_info().misses)
    assert len(compiled) == 1


@needs_gpu
def test_a_side_stream_and_graph_capture():
    x, weight, stream = (
        randn(40, 64).requires_grad_(),
        randn(64).requires_grad_(),
        torch.cuda.Stream(),
    )

    def step():
        y = functional.rms_norm(x, weight, kernel="triton")
        return [y.detach(), *torch.autograd.grad(y, (x, weight), x.detach())]

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    x.detach().normal_()
    graph.replay()
    expected = check_norm("rms", x, weight, cotangents=[x.detach()])
    assert all(map(torch.equal, captured, expected))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_another_gpu_than_the_current_one():
    x, dy = randn(2, 40, 64).to("cuda:1")
    check_norm("rms", x, randn(64).to("cuda:1"), cotangents=[dy])
