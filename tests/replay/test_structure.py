"""Blocks that are not transformers' layers, and that their callers may checkpoint."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from normswap.replay.reasons import ReplayReason
from tests.replay.support import (
    WIDTH,
    assert_refused,
    assert_replayed,
    assert_same_bits,
    autocast,
    finish,
    inputs,
    reasons,
)
from tests.support import DEVICE

plainly = functools.partial(checkpoint, use_reentrant=False)


class OwnModel(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call, self.stem = call, nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1))
            for _ in range(3)
        )
        self.to(DEVICE)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + self.call(block, x)
        return x.square().mean()


def two_forwards(model, step):
    return finish(model, model(inputs()) - model(inputs()))


@pytest.mark.parametrize("call", [plainly, lambda block, x: plainly(block.__call__, x)])
def test_a_block_that_is_all_of_its_callers_checkpoint_is_replayed(call):
    assert_replayed(assert_same_bits(OwnModel(call), two_forwards))


@pytest.mark.parametrize(
    "call",
    [
        lambda block, x: plainly(lambda x: block(x.sin()).tanh(), x),
        functools.partial(checkpoint, use_reentrant=True),
        functools.partial(plainly, preserve_rng_state=False),
        functools.partial(plainly, context_fn=lambda: (torch.enable_grad(), torch.enable_grad())),
        lambda block, x: plainly(lambda x: plainly(block, x.sin()).tanh(), x),
    ],
)
def test_any_other_checkpoint_is_left_alone(call):
    assert_refused(assert_same_bits(OwnModel(call), two_forwards), ReplayReason.NESTED)


def test_a_hook_inside_the_callers_checkpoint():
    def script(model, step):
        if step == 3:
            model.blocks[1].register_forward_hook(lambda module, args, output: output.tanh())
        return two_forwards(model, step)

    found = reasons(assert_same_bits(OwnModel(plainly), script))
    assert found == ["", str(ReplayReason.NESTED), ""]


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_diffusion_transformer(is_checkpointed):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 32}
    counts = {"num_layers": 3, "num_single_layers": 2, "axes_dims_rope": (4, 4, 8)}
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, pooled_projection_dim=32, **sizes, **counts
    ).to(DEVICE)
    if is_checkpointed:
        model.enable_gradient_checkpointing()

    def script(model, step):
        image, text, pooled, times, image_ids, text_ids = [
            torch.rand(shape, device=DEVICE)
            for shape in [(2, 16, 4), (2, 8, 32), (2, 32), (2,), (16, 3), (8, 3)]
        ]
        with autocast():
            loss = model(image, text, pooled, times, image_ids, text_ids).sample.square().mean()
        return finish(model, loss)

    # The last double block's gradients are slices, and a single block returns two of one tensor.
    assert reasons(assert_same_bits(model.train(), script, steps=8))[:2] == ["", ""]
