"""PyTorch's own test inputs for the operators and modules that we replace."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import settings
from torch import nn

import normswap
from normswap import functional
from tests.models import backends
from tests.support import DEVICE, randomize

pytest.importorskip("expecttest", reason="PyTorch's test inputs need expecttest")

MOST_ELEMENTS = math.inf if DEVICE == "cuda" else 20_000
"""Two inputs of `logit` have a million, too many for Triton's interpreter."""


@pytest.fixture(scope="module")
def database():
    """Importing it freezes the flags in `torch.backends`, and loads a profile for Hypothesis."""
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.testing._internal.common_modules import module_db
    settings.load_profile("seeded")
    operators = {(op.name, op.variant_test_name): op for op in op_db}
    return operators | {module.module_cls: module for module in module_db}


def results(function, tensors):
    """The output, and the gradient of each of `tensors`."""
    y = function()
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y)
    return y, torch.autograd.grad(y, tensors, dy, materialize_grads=True)


def assert_agree(ours, theirs, what):
    """A negative `eps` makes some rows NaN, and those must be the same."""
    torch.testing.assert_close(
        ours, theirs, rtol=1e-4, atol=1e-4, equal_nan=True, msg=lambda text: f"{what}: {text}"
    )


def layer_norm(x, shape, weight=None, bias=None, eps=1e-5):
    axes = tuple(range(-len(shape), 0))
    return functional.layer_norm(x, weight, bias, eps, "triton", axis=axes)


def rms_norm(x, shape, weight=None, eps=None):
    axes = tuple(range(-len(shape), 0))
    return functional.rms_norm(x, weight, None, eps, "triton", axis=axes)


def group_norm(x, groups, weight=None, bias=None, eps=1e-5):
    return functional.group_norm(x, groups, weight, bias, eps, "triton")


def logit(x, eps=None):
    return functional.logit_(x.clone(), eps, kernel="triton")


OPERATORS = {
    "nn.functional.layer_norm": (layer_norm, F.layer_norm),
    "nn.functional.rms_norm": (rms_norm, F.rms_norm),
    "nn.functional.group_norm": (group_norm, F.group_norm),
    "logit": (logit, torch.logit),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", OPERATORS)
def test_operators(name, database):
    samples = list(database[name, ""].sample_inputs(DEVICE, torch.float32, requires_grad=True))
    assert len(samples) >= 4
    for sample in (*samples, samples[0].noncontiguous()):
        arguments = (sample.input, *sample.args)
        tensors = [t for t in (*arguments, *sample.kwargs.values()) if isinstance(t, torch.Tensor)]
        pair = [
            results(lambda: function(*arguments, **sample.kwargs), tensors)  # noqa: B023
            for function in OPERATORS[name]
        ]
        assert_agree(*pair, sample.summary())


def test_logit_on_its_reference_inputs(database):
    """They have extreme values, empty shapes and odd strides."""
    samples = database["logit", ""].reference_inputs(DEVICE, torch.float32)
    samples = [sample for sample in samples if sample.input.numel() <= MOST_ELEMENTS]
    assert len(samples) > 20
    for sample in samples:
        expected = torch.logit(sample.input, *sample.args, **sample.kwargs)
        assert_agree(logit(sample.input, *sample.args, **sample.kwargs), expected, sample.summary())


def normal(mean, std, size=None, **options):
    if size is None:
        return functional.normal(mean, std, kernel="triton")
    return functional.normal_(torch.empty(size, **options), mean, std, kernel="triton")


@pytest.mark.parametrize("variant", ["", "number_mean", "in_place"])
def test_normal(variant, database):
    """The streams differ, so a result must be our own standard draws, scaled and shifted."""
    samples = list(database["normal", variant].sample_inputs(DEVICE, torch.float32))
    assert len(samples) >= 2
    for sample in samples:
        torch.manual_seed(0)
        if variant == "in_place":
            mean, std = sample.args
            ours = functional.normal_(sample.input.clone(), mean, std, kernel="triton")
            theirs = sample.input.clone().normal_(mean, std)
        else:
            mean, std, *size = sample.input, *sample.args
            ours = normal(mean, std, *size, **sample.kwargs)
            theirs = torch.normal(mean, std, *size, **sample.kwargs)
        torch.manual_seed(0)
        standard = functional.normal_(torch.empty_like(theirs), kernel="triton")
        assert_agree(ours, mean + std * standard, sample.summary())


@pytest.mark.parametrize(
    ("key", "ours"),
    [
        (("nn.functional.group_norm", ""), group_norm),
        (("normal", "in_place"), functional.normal_),
    ],
    ids=["group_norm", "normal_"],
)
def test_what_pytorch_refuses_we_refuse(key, ours, database):
    samples = [each.sample_input for each in database[key].error_inputs(DEVICE)]
    assert samples
    for sample in samples:
        with pytest.raises(ValueError):
            ours(sample.input, *sample.args, **sample.kwargs)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("how", ["patched", "built"])
@pytest.mark.parametrize("stock_class", [nn.LayerNorm, nn.RMSNorm, nn.GroupNorm])
def test_modules(stock_class, how, database):
    info = database[stock_class]
    samples = info.module_inputs_func(info, DEVICE, torch.float32, True, True)
    assert len(samples) >= 6
    for sample in samples:
        arguments, options = sample.constructor_input.args, sample.constructor_input.kwargs
        stock = randomize(stock_class(*arguments, **options)).to(DEVICE)
        if how == "patched":
            ours = normswap.patch(copy.deepcopy(stock), kernel="triton", strict=True)
        else:
            fused_class = getattr(normswap, f"Fused{stock_class.__name__}")
            ours = fused_class(*arguments, **options, kernel="triton").to(DEVICE)
            ours.load_state_dict(stock.state_dict())
        (x,) = sample.forward_input.args
        if DEVICE == "cpu":
            # The interpreter is slow for each row, and some batches have 150 samples.
            x = x[: 4 if how == "patched" else 1]
        pair = [results(lambda: m(x), [x, *m.parameters()]) for m in (ours, stock)]  # noqa: B023
        assert_agree(*pair, sample.desc)
        assert backends(ours) == {"triton"} or not x.numel(), normswap.report(ours)
