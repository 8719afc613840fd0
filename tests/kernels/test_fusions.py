"""Each fused site's kernels against its original, under the accuracy rule."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import normswap
from normswap import functional
from tests.blocks import ROTATIONS, Attention, Gated, Modulated, NormThen, sites_on_triton
from tests.support import DEVICE, DTYPES, check, check_module, randn, randomize

BF16, FP32 = torch.bfloat16, torch.float32


def pair(module, dtype=FP32, **options):
    stock = randomize(module).to(DEVICE, dtype)
    holder = nn.Sequential(copy.deepcopy(stock), nn.LayerNorm(2))
    return normswap.patch(holder, kernel="triton", **options)[0], stock


def check_rotary(module, dtype, tables, autocast=False, batch=2):
    ours, stock = pair(module, FP32 if autocast else dtype)
    ours.tables = stock.tables = tables
    inputs = [randn(batch, 5, heads * stock.head, dtype=dtype) for heads in stock.heads]
    results = check_module(ours, stock, *inputs, autocast=autocast)
    with torch.autocast(DEVICE, BF16, enabled=autocast):
        assert [y.stride() for y in results[:2]] == [y.stride() for y in stock(*inputs)]
        q, k = ours(*[t.requires_grad_() for t in inputs])
    assert q.grad_fn.plan.spec.rotation == k.grad_fn.plan.spec.rotation
    assert sites_on_triton(ours) == ["rotary embedding"]
    return q.grad_fn.plan.spec


@pytest.mark.sampled(3)
@pytest.mark.parametrize("spelling", ROTATIONS)
@pytest.mark.parametrize("norm", [None, "head", "layer", "all heads", "each head"])
def test_every_pairing_alone_and_after_each_kind_of_norm(spelling, norm):
    module = Attention(spelling, norm)
    spec = check_rotary(module, BF16, list(randn(2, 2, 5, module.columns, dtype=BF16)))
    assert (spec.normalize is not None) == (norm is not None and spelling != "unzipped")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("table_dtype", [BF16, FP32])
@pytest.mark.parametrize("samples", [1, 2])
def test_tables_that_are_broadcast_or_of_another_dtype(dtype, table_dtype, samples):
    check_rotary(
        Attention("halves", "head"), dtype, list(randn(2, samples, 5, 32, dtype=table_dtype))
    )


@pytest.mark.parametrize("head", [2, 24, 80, 256])
def test_heads_of_any_even_size(head):
    check_rotary(
        Attention("halves", "head", head), BF16, list(randn(2, 1, 5, head)), autocast=True, batch=1
    )


ACTIVATIONS = [nn.SiLU(), nn.GELU(), nn.GELU("tanh"), nn.Sigmoid(), nn.ReLU()]


@pytest.mark.sampled(4)
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [96, 2048, 50])
def test_a_gated_activation_saves_only_its_two_inputs(activation, dtype, width):
    (ours, stock), x = pair(Gated(activation), dtype), 3 * randn(3, 7, 2 * width, dtype=dtype)
    check_module(ours, stock, x)
    y = ours(x.requires_grad_())
    saved = y.grad_fn.saved_tensors
    torch.testing.assert_close(saved, x.chunk(2, -1), rtol=0, atol=0)
    # Sigmoid and ReLU save their output, which leaves the caller free to change their input.
    is_shared = [
        t.data_ptr() == half.data_ptr() for t, half in zip(saved, x.chunk(2, -1), strict=True)
    ]
    assert is_shared == [not isinstance(activation, (nn.Sigmoid, nn.ReLU)), True]
    assert sites_on_triton(ours) == ["gated activation"]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("norm", [lambda: nn.LayerNorm(8), lambda: nn.GroupNorm(2, 6)])
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_an_activation_after_a_norm(activation, norm, dtype):
    ours, stock = pair(NormThen(norm(), activation), dtype)
    check_module(ours, stock, randn(3, 6, 5, 8, dtype=dtype))
    assert sites_on_triton(ours) == ["activation after a norm"]


@pytest.mark.parametrize("widens", [False, True])
@pytest.mark.parametrize(
    "shape", [(3, 1), (3, 7), (1, 1), (1, 7)], ids=["sample", "token", "channel", "position"]
)
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_modulation_and_the_gated_residual(widens, shape, dtype):
    ours, stock = pair(Modulated(48, widens), dtype)
    inputs = [
        *randn(2, 3, 7, 48, dtype=dtype),
        randn(*shape, 3 * 48, dtype=FP32 if widens else dtype),
    ]
    check_module(ours, stock, *inputs)
    assert sites_on_triton(ours) == ["modulation"]
    assert [entry.backend for entry in normswap.report(ours).fused] == ["triton"]


GROUPS = [
    ((2, 12, 5, 7), 3),
    ((3, 8), 2),
    ((1, 64, 40, 70), 32),
    ((2, 6, 3, 4, 5), 1),
    ((5, 20, 300), 2),
    ((2, 4, 9), 4),
]


@pytest.mark.sampled(7)
@pytest.mark.parametrize(("shape", "groups"), GROUPS)
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_group_norm(shape, groups, channels_last, dtype):
    x, parameters = randn(*shape, dtype=dtype) + 2, randn(2, shape[1], dtype=dtype)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x
    y, *_ = check(
        lambda x, *p: functional.group_norm(x, groups, *p, kernel="triton"),
        lambda x, *p: F.group_norm(x, groups, *p),
        [x, *parameters],
    )
    assert y.stride() == F.group_norm(x, groups).stride()


@pytest.mark.exhaustive
@pytest.mark.parametrize("samples", [1, 70])
@pytest.mark.parametrize("trained", [(0,), (1,), (2,)])
def test_group_norm_far_from_zero_with_one_gradient(samples, trained):
    tensors = [randn(samples, 4, 130) + 1000, *randn(2, 4)]

    def only(function):
        return lambda t: function(
            *[t if i in trained else o.to(t.dtype) for i, o in enumerate(tensors)]
        )

    ours = only(lambda x, *p: functional.group_norm(x, 2, *p, kernel="triton"))
    check(ours, only(lambda x, *p: F.group_norm(x, 2, *p)), [tensors[trained[0]]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((4,), "6 channels, which 4 groups do not divide"),
        ((2, torch.ones(5)), r"weight has shape \(5,\)"),
    ],
)
def test_a_bad_group_norm_names_the_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        functional.group_norm(torch.ones(2, 6, 3), *arguments)


def test_the_group_norm_layer_is_an_nn_group_norm():
    stock, ours = (
        randomize(nn.GroupNorm(2, 6)).to(DEVICE),
        normswap.FusedGroupNorm(2, 6, kernel="triton"),
    )
    ours.to(DEVICE).load_state_dict(stock.state_dict())
    check_module(ours, stock, randn(2, 6, 9), autocast=True)
    assert isinstance(ours, nn.GroupNorm)
    assert isinstance(normswap.patch(stock), normswap.FusedGroupNorm)
    assert normswap.report(ours).swapped[0].backend == "triton"


class UnitLength(nn.Module):
    def __init__(self, axis, shape):
        super().__init__()
        self.axis, self.gain = axis, nn.Parameter(torch.ones(shape))

    def forward(self, x):
        return F.normalize(x, dim=self.axis, eps=1e-2) * 12**0.5 * self.gain


class OnTheSphere(nn.Module):
    def forward(self, x):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return (wide * torch.rsqrt(wide.pow(2).sum(-1, keepdim=True) + 1e-4)).type_as(x)


class Radius(nn.Module):
    def forward(self, x):
        return F.normalize(x, dim=-1, eps=1e-2) * 3


@pytest.mark.parametrize("scale", [0.0, 3e-3, 1.0])
def test_a_unit_length_norm_with_eps_under_the_root_follows_its_width(scale):
    ours, stock = pair(OnTheSphere())
    for width in (12, 40, 12):
        check_module(ours, stock, scale * randn(2, 5, width))
        (entry,) = normswap.report(ours).swapped
        assert (entry.computes, entry.backend) == ("unit length", "triton")


@pytest.mark.parametrize("width", [12, 70_000])
@pytest.mark.parametrize("length", [0.0, 5e-3, 2e-2, 1.0])
def test_a_norm_to_another_length_keeps_its_factor_and_its_clamp(width, length):
    ours, stock = pair(Radius())
    check_module(ours, stock, length * width**-0.5 * randn(3, width))
    (entry,) = normswap.report(ours).swapped
    assert (entry.computes, entry.backend) == ("unit length", "triton")


@pytest.mark.parametrize(("axis", "shape"), [(-1, (12,)), (1, (12, 1, 1))])
@pytest.mark.parametrize("scale", [0.0, 1e-3, 3e-3, 1.0])
def test_a_unit_length_norm_keeps_its_clamp(axis, shape, scale):
    ours, stock = pair(UnitLength(axis, shape))
    check_module(ours, stock, scale * randn(2, 12, 5, 12))
    assert normswap.report(ours).swapped[0].backend == "triton"
