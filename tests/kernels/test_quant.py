import numpy as np
import pytest
import torch

from normswap import Quant, functional
from tests.support import DEVICE, KINDS, OURS, formula, needs_gpu, randn

INT8, FP8 = torch.int8, torch.float8_e4m3fn
BOUND = {INT8: 127, FP8: 448}
FP8_GRID = torch.arange(127, dtype=torch.uint8).view(FP8).float()
both_kernels = pytest.mark.parametrize("kernel", ["triton", "pytorch"])
both_dtypes = pytest.mark.parametrize("dtype", [INT8, FP8])


def emit(values, quant, kernel):
    """Quantises exactly `values`: a weight of zero leaves the bias as the norm's output."""
    bias = torch.as_tensor(values, dtype=torch.float32, device=DEVICE)
    return functional.rms_norm(randn(1, len(bias)), 0 * bias, bias, kernel=kernel, quant=quant)


@both_kernels
@both_dtypes
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scale", [None, 0.02, "tensor"])
def test_values_times_scale_is_the_fp32_output(kind, dtype, scale, kernel):
    x, residual = randn(2, 3, 11, 96, dtype=torch.bfloat16)
    weight, bias = randn(2, 96, dtype=torch.bfloat16)
    quant = Quant(dtype, torch.tensor([0.02]) if scale == "tensor" else scale)
    y, total = OURS[kind](x, weight, bias, kernel=kernel, residual=residual, quant=quant)

    exact = formula(kind, (x + residual).double(), weight, bias)
    expected = exact.abs().amax(-1, keepdim=True) / BOUND[dtype] if scale is None else 0.02
    torch.testing.assert_close(y.scale, torch.as_tensor(expected, device=DEVICE).float())
    assert y.values.dtype == dtype
    assert torch.equal(total, x + residual)
    units = (exact / expected).clamp(-BOUND[dtype], BOUND[dtype])
    half_step = 0.5 if dtype == INT8 else 2 ** (units.abs().clamp(min=2**-6).log2().floor() - 4)
    assert ((y.values.double() - units).abs() <= half_step + 1e-3).all()
    assert torch.equal(y.dequantize(), y.values.float() * y.scale)


@both_kernels
@pytest.mark.parametrize("rounding", ["even", "away"])
@pytest.mark.parametrize("scale", [1.0, 3.0])
def test_int8_is_exact_on_ties_and_at_the_bounds(rounding, scale, kernel):
    ties = np.arange(-130, 130, dtype=np.float32) + 0.5
    units = np.concatenate(
        [ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), [1e30, -1e30]]
    )
    values = (units * scale).astype(np.float32)
    quotient = (values / np.float32(scale)).astype(np.float64)
    away = np.sign(quotient) * np.floor(np.abs(quotient) + 0.5)
    expected = np.clip(np.rint(quotient) if rounding == "even" else away, -127, 127)
    assert (
        emit(values, Quant(INT8, scale, rounding), kernel).values[0].tolist() == expected.tolist()
    )


@both_kernels
@pytest.mark.parametrize("fake", [False, True])
def test_fp8_is_exact_on_ties_and_saturates(fake, kernel):
    low, high = FP8_GRID[:-1], FP8_GRID[1:]
    ties, even = (low + high) / 2, torch.where(torch.arange(126) % 2 == 0, low, high)
    values = torch.cat(
        [FP8_GRID, ties, ties.nextafter(low), ties.nextafter(high), torch.tensor([465, 1e30])]
    )
    expected = torch.cat([FP8_GRID, even, low, high, torch.tensor([448, 448])])
    y = emit(torch.cat([values, -values]), Quant(FP8, 1.0, fake=fake), kernel)
    assert torch.equal((y if fake else y.values)[0].float().cpu(), torch.cat([expected, -expected]))


@both_kernels
@both_dtypes
@pytest.mark.parametrize("width", [96, 70_000])
def test_a_zero_row_and_an_outlier(dtype, width, kernel):
    x = randn(3, width)
    x[0], x[1, 5] = 0, 1e15
    y = functional.rms_norm(x, kernel=kernel, quant=Quant(dtype))
    assert not y.values[0].float().any()
    assert y.values[1, 5].float() == BOUND[dtype]
    assert y.dequantize().isfinite().all()


@both_kernels
def test_a_nan_row_does_not_come_back_as_numbers(kernel):
    x = randn(3, 96)
    x[1, 5] = torch.nan
    y = functional.rms_norm(x, kernel=kernel, quant=Quant(INT8)).dequantize()
    assert y.isnan().any(1).tolist() == [False, True, False]


@both_kernels
def test_only_the_total_carries_a_gradient(kernel):
    x, residual, weight = [t.requires_grad_() for t in (randn(4, 96), randn(4, 96), randn(96))]
    y, total = functional.rms_norm(x, weight, kernel=kernel, residual=residual, quant=Quant(FP8))
    assert not y.values.requires_grad
    assert not y.scale.requires_grad
    total.backward(dresidual_out := randn(4, 96))
    assert torch.equal(x.grad, dresidual_out)
    assert torch.equal(residual.grad, dresidual_out)
    assert weight.grad is None


@both_kernels
@both_dtypes
@pytest.mark.parametrize("scale", [None, 0.004])
def test_fake_quantisation_has_a_straight_through_gradient(dtype, scale, kernel):
    inputs = [t.requires_grad_() for t in (randn(20, 96), randn(96), randn(96))]
    y = functional.layer_norm(*inputs, kernel=kernel, quant=Quant(dtype, scale, fake=True))
    real = functional.layer_norm(*inputs, kernel=kernel, quant=Quant(dtype, scale))
    assert torch.equal(y, real.dequantize())

    plain, dy = formula("layer", *inputs), randn(20, 96)
    passes = plain.abs() <= (scale * BOUND[dtype] if scale else torch.inf)
    assert passes.all() == (scale is None)
    expected = torch.autograd.grad(plain, inputs, dy * passes)
    torch.testing.assert_close(torch.autograd.grad(y, inputs, dy), expected)


def test_a_scale_per_row_broadcasts_along_any_axis():
    x = randn(2, 24, 16)
    y = functional.rms_norm(x, axis=1, kernel="triton", quant=Quant(INT8))
    assert y.scale.shape == (2, 1, 16)
    assert ((y.dequantize() - formula("rms", x, axes=(1,))).abs() <= 0.501 * y.scale).all()


def test_int8_output_feeds_int_mm():
    values = functional.rms_norm(randn(2, 16, 96), kernel="triton", quant=Quant(INT8)).values
    weight = torch.randint(-127, 128, (32, 96), dtype=INT8, device=DEVICE)
    product = torch._int_mm(values.flatten(0, 1), weight.t())
    assert torch.equal(product.double(), values.flatten(0, 1).double() @ weight.t().double())


@pytest.mark.parametrize("scale", [pytest.param(None, marks=needs_gpu), 0.02])
def test_fp8_output_feeds_scaled_mm(scale):
    y = functional.rms_norm(randn(2, 16, 96), kernel="triton", quant=Quant(FP8, scale))
    weight = randn(32, 96).to(FP8)
    left = y.scale if scale else y.scale.flatten(0, 1)
    right = torch.ones(() if scale else (1, 32), device=DEVICE)
    product = torch._scaled_mm(
        y.values.flatten(0, 1), weight.t(), left, right, out_dtype=torch.bfloat16
    )
    expected = y.dequantize().flatten(0, 1) @ weight.float().t()
    torch.testing.assert_close(product, expected.bfloat16(), atol=0.02, rtol=2**-7)
