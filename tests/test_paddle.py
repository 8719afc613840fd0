import numpy as np
import pytest
import torch

from normswap.compat.paddle import fused_layer_norm, fused_rms_norm
from tests.support import DEVICE, check, formula, randn

both_kernels = pytest.mark.parametrize("kernel", ["triton", "pytorch"])


@both_kernels
@pytest.mark.parametrize("begin", [1, -1])
@pytest.mark.parametrize(("has_bias", "has_residual"), [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_fused_rms_norm(begin, has_bias, has_residual, kernel):
    x, residual = randn(2, 5, 3, 16, dtype=torch.bfloat16)
    rows = x.shape[:begin]
    weight, norm_bias, bias = randn(3, x.numel() // rows.numel(), dtype=x.dtype)
    bias, residual = bias if has_bias else None, residual if has_residual else None
    out, total, inv_var = fused_rms_norm(
        x, weight, norm_bias, 1e-5, begin, bias, residual, kernel=kernel
    )

    h = (x + residual if has_residual else x).reshape(*rows, -1)
    h = h + bias if has_bias else h
    assert torch.equal(total, h.view_as(x)) if has_bias or has_residual else total is None
    torch.testing.assert_close(out, formula("rms", h, weight, norm_bias).view_as(x))
    torch.testing.assert_close(inv_var, (h.double().square().mean(-1) + 1e-5).rsqrt().float())


@both_kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_layer_norm(dtype, kernel):
    x, residual = randn(2, 5, 3, 16, dtype=dtype)
    weight, norm_bias, bias = randn(3, 16, dtype=dtype)
    out, total, mean, variance = fused_layer_norm(
        x, weight, norm_bias, 1e-5, 0.7, 2, bias, residual, kernel=kernel
    )
    h = (x + 0.7 * residual) + bias
    assert torch.equal(total, h)
    torch.testing.assert_close(out, formula("layer", h, weight, norm_bias))
    torch.testing.assert_close(mean, h.double().mean(-1).flatten().float())
    torch.testing.assert_close(variance, h.double().var(-1, correction=0).flatten().float())


@pytest.mark.sampled(2)
@pytest.mark.parametrize("width", [48, 40_000])
def test_every_input_has_a_gradient(width):
    def eager(x, weight, norm_bias, bias, residual):
        total = (x + 0.7 * residual) + bias
        return formula("layer", total, weight, norm_bias), total

    def ours(x, weight, norm_bias, *rest):
        return fused_layer_norm(x, weight, norm_bias, 1e-5, 0.7, 1, *rest, kernel="triton")[:2]

    x, residual = randn(2, 6, width, dtype=torch.bfloat16)
    check(ours, eager, [x, *randn(3, width, dtype=x.dtype), residual])
    small = [
        randn(*shape).double().requires_grad_() for shape in ((2, 4), (4,), (4,), (4,), (2, 4))
    ]
    assert torch.autograd.gradgradcheck(ours, small, fast_mode=True)


@both_kernels
def test_without_parameters_layer_norm_returns_the_sum(kernel):
    x, residual = randn(2, 5, 16)
    out = fused_layer_norm(x, None, None, 1e-5, 2.0, residual=residual, kernel=kernel)[0]
    assert torch.equal(out, x + 2 * residual)


@both_kernels
@pytest.mark.parametrize("round_type", [0, 1])
@pytest.mark.parametrize(("high", "low"), [(127, -127), (127, -128), (448, -448)])
def test_quantisation_multiplies_and_clips_to_both_bounds(round_type, high, low, kernel):
    multiplier = np.float32(high * 0.013)
    y = (np.arange(-600, 600, dtype=np.float32) + 0.5) / multiplier
    bias = torch.from_numpy(y).to(DEVICE)
    quant = (0.013, round_type, high, low)
    out = fused_rms_norm(
        randn(1, 1200), 0 * bias, bias, 1e-5, 1, None, None, *quant, kernel=kernel
    )[0]

    scaled = np.clip(y * multiplier, low, high).astype(np.float64)
    if high == 448:
        expected = torch.from_numpy(scaled).to(torch.float8_e4m3fn)
    else:
        away = np.sign(scaled) * np.floor(np.abs(scaled) + 0.5)
        expected = torch.from_numpy(away if round_type else np.rint(scaled)).to(torch.int8)
    assert out.dtype == expected.dtype
    assert torch.equal(out[0].float().cpu(), expected.float())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"begin_norm_axis": 2}, r"begin_norm_axis 2 is out of range \[-2, 1\]"),
        ({"begin_norm_axis": 0}, "norm_weight has 8 elements"),
        ({"quant_scale": 1.0, "quant_max_bound": 100}, "quant_max_bound"),
        ({"quant_scale": 1.0, "quant_max_bound": 127, "quant_min_bound": -200}, "quant_min_bound"),
        ({"quant_scale": 1.0, "quant_max_bound": 127, "quant_round_type": 2}, "quant_round_type"),
    ],
)
@pytest.mark.parametrize("function", [fused_rms_norm, fused_layer_norm])
def test_bad_arguments_are_named(function, options, message):
    with pytest.raises(ValueError, match=message):
        function(randn(3, 8), randn(8), None, 1e-5, **options)
