"""Beside Hugging Face's Hub kernels, with Liger's real RMSNorm mapped as the Hub maps it."""

import copy
from unittest import mock

import accelerate
import pytest
import torch
import transformers
from torch import nn
from transformers.models.qwen3 import modeling_qwen3

import normswap
from tests.integrations.neighbours import folder, inputs, liger, load, on_triton, ran  # noqa: F401
from tests.models import assert_same_step
from tests.support import DEVICE

kernels = pytest.importorskip("kernels")
if not transformers.utils.is_kernels_available():
    pytest.skip("transformers refuses this version of kernels", allow_module_level=True)

from tests.integrations.hub import local_hub  # noqa: E402

THEIR_NORM = "LigerRMSNormFunction"
EVERYTHING = {"norm": 5, "add": 1, "rotary embedding": 1, "gated activation": 1}
either_order = pytest.mark.parametrize("when", ["before", "after"])


class FromHub(torch.autograd.Function):
    """Leaves its name in the graph."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        return dy


class Silu(nn.Module):
    def forward(self, input):
        return FromHub.apply(nn.functional.silu(input))


class Rotary(nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
        rotate_half = modeling_qwen3.rotate_half
        return tuple(FromHub.apply(x * cos + rotate_half(x) * sin) for x in (q, k))


@pytest.fixture(autouse=True)
def hub(liger):  # noqa: F811
    """kernels 0.16 maps a function for the whole process, so that is put back too."""
    with (
        local_hub(DEVICE, SiLU=Silu, rotary_pos_emb=Rotary),
        mock.patch.dict(vars(modeling_qwen3.apply_rotary_pos_emb)),
    ):
        yield


@pytest.fixture
def model(folder):  # noqa: F811
    return load(folder, use_kernels=False).to(DEVICE)


@pytest.fixture
def stock(folder):  # noqa: F811
    return load(folder, use_kernels=True, device_map=DEVICE).train()


def with_kernels(model):
    model.train().set_use_kernels(True)
    return model


def patched(model, when, other=with_kernels, **options):
    """Patches `model` before or after `other` changes it."""
    if when == "after":
        other(model)
    normswap.patch(model, kernel="triton", **options)
    return other(model) if when == "before" else model


def theirs(model):
    """How many of the Hub's norms run, and how many of its other kernels."""
    names = ran(model)
    return names[THEIR_NORM], names["FromHub"]


@either_order
def test_the_norms_stay_ours_across_modes_and_moves(when, model, stock):
    patched(model, when, strict=True)
    assert theirs(stock) == (5, 3)
    for change in (
        lambda m: m,
        lambda m: m.eval(),
        lambda m: m.cpu().train().to(DEVICE),
    ):
        assert_same_step(change(model), change(stock), inputs())
        assert theirs(model) == (0, 0)
        assert on_triton(model) == EVERYTHING


@either_order
def test_what_we_do_not_fuse_keeps_its_hub_kernel(when, model, stock):
    patched(model, when, fuse=False)
    assert_same_step(model, stock, inputs())
    assert theirs(model) == (0, 3)
    assert on_triton(model) == {"norm": 5}


@either_order
def test_exclude_leaves_a_norm_and_a_site_to_the_hub(when, model, stock):
    patched(model, when, exclude=["q_norm", "mlp"])
    assert_same_step(model, stock, inputs())
    assert (theirs(model), on_triton(model)["norm"]) == ((1, 1), 4)
    normswap.patch(model, kernel="triton", exclude="model.norm")
    assert (ran(model)[THEIR_NORM], on_triton(model)["norm"]) == (2, 3)


@either_order
def test_unpatch_gives_the_norms_back(when, model, stock):
    ran(patched(model, when))
    copied, expected = copy.deepcopy(model), ran(stock)
    assert ran(normswap.unpatch(model)) == expected
    assert ran(normswap.unpatch(copied)) == expected


@pytest.mark.filterwarnings(r"ignore:\s*No kernel mapping found")
def test_kernels_that_were_switched_off_stay_off_after_unpatch(model, stock):
    ran(patched(model, "after"))
    with kernels.use_kernel_mapping({}, inherit_mapping=False):
        for each in (model, stock):
            kernels.kernelize(each, mode=kernels.Mode.TRAINING)
    assert ran(normswap.unpatch(model)) == ran(stock)
    assert theirs(model) == (0, 0)


@either_order
def test_under_accelerates_hooks(when, model, stock):
    if not hasattr(transformers.integrations.accelerate, "keep_accelerate_hooks"):
        pytest.skip("this transformers drops the hooks when it maps kernels")
    calls = []

    class Hook(accelerate.hooks.ModelHook):
        def post_forward(self, module, output):
            calls.append(module)
            return output

    def hook_then_map(model):
        for module in model.model.modules():
            accelerate.hooks.add_hook_to_module(module, Hook())
        return with_kernels(model)

    patched(model, when, hook_then_map, strict=True)
    for mode in (True, False):
        assert_same_step(model.train(mode), stock, inputs())
        calls.clear()
        assert (ran(model)[THEIR_NORM], on_triton(model)["norm"]) == (0, 5)
        assert sum("RMSNorm" in type(module).__name__ for module in calls) == 5
    calls.clear()
    assert ran(normswap.unpatch(model)) == ran(stock)
    assert model.model.norm in calls
