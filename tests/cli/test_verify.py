"""The checks behind `inspect --verify` and the census, on code that no model at hand has."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from normswap.cli import accuracy, verify
from normswap.fuse.fusions.rotary import Arguments

ARGUMENTS = Arguments((..., ..., ..., 2), ("axis",))


def rotate_pairs(x, cos, sin, axis):
    cos, sin, a, b = cos.unsqueeze(axis), sin.unsqueeze(axis), x[..., ::2], x[..., 1::2]
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


def test_a_rotation_is_checked_in_a_layout_that_it_takes():
    check = verify.verify_rotation(rotate_pairs, ARGUMENTS, torch.bfloat16)
    assert check.passed
    assert check.output_error > 0


def test_a_look_alike_is_unchecked_and_not_passed():
    def clamped(x, cos, sin, axis):
        return rotate_pairs(x, cos, sin, axis).clamp(-1, 1)

    with pytest.raises(verify.Unchecked, match="clamp"):
        verify.verify_rotation(clamped, ARGUMENTS, torch.bfloat16)


@pytest.mark.parametrize("activation", [F.silu, torch.sigmoid, nn.GELU("tanh")])
def test_an_activation_may_be_a_function_or_a_module(activation):
    assert verify.verify_gated(activation, torch.float16).passed


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda t: [t], "it ran in PyTorch"),
        (lambda t: [t], None),
        (lambda t: [t * torch.nan], ""),
        (lambda t: [t.double()], ""),
        (lambda t: [t[:1]], ""),
        (lambda t: [], ""),
    ],
)
def test_a_fallback_or_a_gradient_of_another_kind_does_not_pass(spoil, reason):
    t = torch.ones(3)
    right, exact = accuracy.Evaluation([t], [t]), accuracy.Evaluation([t.double()], [t.double()])
    assert accuracy.judge(right, right, exact, "").passed
    assert not accuracy.judge(accuracy.Evaluation([t], spoil(t)), right, exact, reason).passed
