import itertools

import pytest
import torch

from normswap import functional
from tests.support import DEVICE, DTYPES, KINDS, OURS, aten, check, check_norm, formula, randn


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "weight_dtype"), list(itertools.product(DTYPES, DTYPES)))
def test_every_pair_of_dtypes(kind, dtype, weight_dtype):
    weight, bias = randn(2, 96, dtype=weight_dtype)
    check_norm(kind, randn(3, 37, 96, dtype=dtype), weight, bias)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("has_weight", "has_bias"), [(True, False), (False, True), (False, False)])
def test_weight_and_bias_are_optional(kind, has_weight, has_bias):
    weight, bias = randn(2, 64)
    check_norm(kind, randn(50, 64), weight if has_weight else None, bias if has_bias else None)


@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kernel", ["triton", "pytorch"])
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_autocast_gives_the_dtype_that_torch_gives(kind, dtype, kernel):
    x, weight = randn(50, 96, dtype=dtype), randn(96)
    with torch.autocast(DEVICE, torch.bfloat16):
        ours, theirs = OURS[kind](x, weight, kernel=kernel), aten(kind, x, weight)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("kind", KINDS)
def test_float64_passes_gradcheck(kind):
    inputs = [randn(*shape).double().requires_grad_() for shape in ((2, 5), (5,), (5,), (2, 5))]

    def function(x, weight, bias, residual):
        return OURS[kind](x, weight, bias, 1e-5, "triton", residual=residual)

    expected = formula(kind, inputs[0] + inputs[3], *inputs[1:3])
    torch.testing.assert_close(function(*inputs)[0], expected, rtol=0, atol=1e-14)
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize(("width", "mean"), [(100, 50.0), (768, 1e4), (1024, 1e4)])
def test_rows_far_from_zero_lose_nothing(width, mean):
    check(
        lambda *t: functional.layer_norm(*t, kernel="triton"),
        lambda *t: aten("layer", *t),
        [randn(20, width) + mean, *randn(2, width)],
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_extreme_rows_stay_finite(kind, dtype):
    x = randn(4, 96, dtype=dtype)
    x[0], x[1], x[2] = 6e4 * x[0].sign(), 0, 3.3
    results = check_norm(kind, x, *randn(2, 96, dtype=dtype), eps=1e-3)
    assert all(result.isfinite().all() for result in results)


@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_stays_in_its_row(kind):
    x = randn(9, 96)
    x[4, 7] = torch.nan
    is_nan = OURS[kind](x, *randn(2, 96), kernel="triton").isnan()
    assert is_nan[4].all()
    assert is_nan.sum() == 96


def test_zero_eps_keeps_the_weight_gradient_finite():
    check_norm("rms", randn(37, 64), randn(64), eps=0.0)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_rms_eps_of_none_means_what_it_does_in_torch(dtype):
    x = (1e-3 if dtype != torch.float64 else 1e-8) * randn(4, 64, dtype=dtype)
    ours = functional.rms_norm(x, eps=None, kernel="triton")
    torch.testing.assert_close(ours, torch.nn.functional.rms_norm(x, (64,)))


def test_swish_is_not_silu_of_the_norm():
    x = 3 * randn(8, 64) + 2
    normed = torch.nn.functional.layer_norm(x, (64,))
    ours = functional.swish_layer_norm(x, kernel="triton")
    torch.testing.assert_close(ours, x * normed.sigmoid())
    assert not torch.allclose(ours, torch.nn.functional.silu(normed), atol=0.1)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize("width", [100, 768])
def test_bits_repeat_and_do_not_depend_on_the_batch(kind, width):
    x, (weight, bias) = randn(300, width, dtype=torch.bfloat16), randn(2, width)
    cotangents = [torch.randn_like(x)]
    first, second = [check_norm(kind, x, weight, bias, cotangents=cotangents) for _ in range(2)]
    assert all(map(torch.equal, first, second))
    for rows in (slice(0, 1), slice(7, 8), slice(3, 40)):
        assert torch.equal(OURS[kind](x[rows], weight, bias, kernel="triton"), first[0][rows])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_pytorch_path_computes_the_same(kind, dtype):
    x, residual = randn(2, 20, 48, dtype=dtype)
    weight, bias = randn(2, 48, dtype=dtype)
    y, total = OURS[kind](x, weight, bias, kernel="pytorch", residual=residual)
    assert torch.equal(total, x + residual)
    torch.testing.assert_close(y, formula(kind, total, weight, bias))
