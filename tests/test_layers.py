import copy
import pickle

import pytest
import torch
from torch import nn

import normswap
from normswap import FusedLayerNorm, FusedRMSNorm, Kernel, Quant, SwishLayerNorm, functional
from tests.support import DEVICE, check_module, formula, randn, randomize

LAYERS = {"layer": FusedLayerNorm, "rms": FusedRMSNorm, "swish": SwishLayerNorm}


@pytest.mark.parametrize(
    ("ours", "theirs"), [(FusedLayerNorm, nn.LayerNorm), (FusedRMSNorm, nn.RMSNorm)]
)
@pytest.mark.parametrize("arguments", [(48,), ((6, 48), 1e-3), ((6, 48), 1e-3, False)])
def test_a_layer_stands_in_for_torchs(ours, theirs, arguments):
    stock, layer = theirs(*arguments, device=DEVICE), ours(*arguments, device=DEVICE)
    assert isinstance(layer, theirs)
    assert layer.eps == stock.eps
    torch.testing.assert_close(layer.state_dict(), stock.state_dict(), rtol=0, atol=0)
    layer.load_state_dict(randomize(stock).state_dict())
    x = randn(9, 6, 48)
    assert torch.equal(layer(x), stock(x))
    layer.kernel = "triton"
    check_module(layer.bfloat16(), stock.bfloat16(), x.bfloat16())


def test_swish_and_biased_rms_start_at_ones_and_zeros():
    for layer in (SwishLayerNorm(4), FusedRMSNorm(4, bias=True)):
        assert {k: v.tolist() for k, v in layer.state_dict().items()} == {
            "weight": [1] * 4,
            "bias": [0] * 4,
        }


@pytest.mark.parametrize("kind", LAYERS)
def test_residual_quant_and_dropout_in_training_only(kind):
    layer = LAYERS[kind](
        96, 1e-5, kernel="triton", quant=Quant(torch.int8), dropout=0.5, device=DEVICE
    )
    x, residual = randn(2, 8, 96)
    assert 0.3 < (layer(x, residual=residual)[1] == residual).float().mean() < 0.7
    y, total = randomize(layer).eval()(x, residual=residual)
    assert torch.equal(total, x + residual)
    assert (
        (y.dequantize() - formula(kind, total, layer.weight, layer.bias)).abs() <= 0.501 * y.scale
    ).all()
    with pytest.raises(TypeError):
        layer(x, residual)


def test_a_layer_reports_what_it_ran_and_can_be_copied():
    layer = SwishLayerNorm(96, kernel="TRITON", device=DEVICE)
    assert normswap.report(layer).swapped[0].backend is None
    y = layer(x := randn(8, 96))
    assert normswap.report(layer).swapped[0].backend == "triton"
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(twin(x), y)


def test_kernel_takes_strings_in_any_case():
    assert Kernel("PyTorch") is Kernel.PYTORCH == "pytorch"


X = torch.ones(2, 768)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: functional.rms_norm(X, torch.ones(1024)),
            ValueError,
            "768 wide, but weight has 1024",
        ),
        (lambda: functional.layer_norm(X, None, torch.ones(7)), ValueError, "bias has 7"),
        (lambda: FusedLayerNorm(7, elementwise_affine=False)(X), ValueError, "normalized_shape"),
        (
            lambda: functional.rms_norm(X, torch.ones(768, device="meta")),
            ValueError,
            "weight is on meta",
        ),
        (lambda: functional.rms_norm(X.long()), TypeError, "x must be float.*int64"),
        (lambda: functional.rms_norm([1.0]), TypeError, "x must be a tensor"),
        (lambda: functional.rms_norm(None), TypeError, "x must be a tensor"),
        (lambda: functional.rms_norm(X[0, 0]), ValueError, "too few axes"),
        (lambda: functional.rms_norm(X, kernel="cuda"), ValueError, "kernel must be"),
        (lambda: FusedRMSNorm(8, kernel="fast"), ValueError, "kernel must be"),
        (lambda: functional.rms_norm(X, residual=X[0]), ValueError, "residual"),
        (lambda: functional.rms_norm(X, axis=2), ValueError, r"axis 2 is out of range \[-2, 1\]"),
        (lambda: functional.rms_norm(X[None], axis=(0, 2)), ValueError, "adjacent"),
        (lambda: functional.rms_norm(X, eps=torch.ones(2)), TypeError, "eps"),
        (lambda: functional.layer_norm(X, eps=float("nan")), ValueError, "eps"),
        (lambda: functional.rms_norm(X, dropout=1.5), ValueError, "dropout"),
        (lambda: SwishLayerNorm(8, dropout=-0.1), ValueError, "dropout"),
        (lambda: functional.rms_norm(X, quant=torch.int8), TypeError, "quant"),
        (lambda: Quant(torch.int16), ValueError, "dtype"),
        (lambda: Quant(torch.int8, rounding="up"), ValueError, "rounding"),
        *[
            (lambda scale=scale: Quant(torch.int8, scale), ValueError, "scale")
            for scale in (0.0, -1.0, torch.inf, torch.nan, torch.zeros(1), torch.ones(2))
        ],
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
