"""Gradients that do not come contiguous, as after `cat`, `transpose` or `sum`."""

import pytest
import torch
from torch import nn

from normswap.replay.graphs import Graphs
from normswap.replay.reasons import ReplayReason
from tests.replay.support import (
    WIDTH,
    Bare,
    Headless,
    assert_replayed,
    assert_same_bits,
    autocast,
    finish,
    in_every_mode,
    inputs,
    reasons,
    with_and_without_checkpoints,
)
from tests.support import DEVICE, needs_gpu


def beside(x, columns):
    return torch.cat([x.new_ones(*x.shape[:2], columns), x], -1).square().mean()


LOSSES = {
    "contiguous": lambda x: x.square().mean(),
    "expanded": torch.sum,
    "partly expanded": lambda x: x.sum(1).square().mean(),
    "transposed": lambda x: x.transpose(1, 2).contiguous().square().mean(),
    "with gaps": lambda x: beside(x, 8),
}


def training(loss_at):
    return lambda model, step: finish(model, loss_at(step)(model(inputs())) / 64)


@in_every_mode
@pytest.mark.parametrize("name", LOSSES)
def test_the_backward_is_captured_again_for_the_layout_that_comes(name, reentrant):
    script = training(lambda step: LOSSES[name])
    assert_replayed(assert_same_bits(Headless(reentrant=reentrant), script, steps=6))


@with_and_without_checkpoints
def test_a_layout_that_changes_is_followed(reentrant):
    script = training(lambda step: LOSSES["with gaps" if step < 6 else "contiguous"])
    assert_replayed(assert_same_bits(Headless(reentrant=reentrant), script, steps=11))


def test_layouts_that_keep_changing_cost_few_captures(monkeypatch):
    captures, capture = [], Graphs.__init__
    monkeypatch.setattr(Graphs, "__init__", lambda *a: captures.append(1) or capture(*a))
    losses = list(LOSSES.values())
    assert_same_bits(Headless(depth=2), training(lambda step: losses[step % len(losses)]), steps=64)
    assert 2 <= len(captures) <= 20


@with_and_without_checkpoints
def test_a_misaligned_gradient_is_recomputed(reentrant):
    script = training(lambda step: lambda x: beside(x, 1))
    assert "in the backward" in reasons(assert_same_bits(Headless(reentrant=reentrant), script))[-1]


@pytest.mark.exhaustive
def test_a_unet_keeps_its_backwards_graphs():
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 32, 32, 32),
        layers_per_block=1,
        cross_attention_dim=16,
        norm_num_groups=4,
    )

    def script(model, step):
        image, text = [torch.randn(s, device=DEVICE) for s in ((2, 4, 16, 16), (2, 5, 16))]
        return finish(model, model(image, 3, text)[0].square().mean())

    found = reasons(assert_same_bits(model.to(DEVICE).train(), script, steps=7))
    # A down block returns its layers' results too, so those layers are replayed one by one.
    assert set(found) == {"", str(ReplayReason.NOT_CALLED), str(ReplayReason.INNER_RESULT)}


def noise(*shape):
    return torch.randn(shape, device=DEVICE)


@needs_gpu
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_a_unet_with_two_shapes(is_channels_last):
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.UNet2DModel(
        block_out_channels=(16, 16),
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        layers_per_block=1,
        norm_num_groups=2,
        add_attention=False,
    ).to(DEVICE)
    if is_channels_last:
        model.to(memory_format=torch.channels_last).enable_gradient_checkpointing()

    def script(model, step):
        with autocast(is_channels_last):
            loss = model(noise(2, 3, 8, 8 - 4 * (step % 2)), 3)[0].float().square().mean()
        return finish(model, loss)

    found = reasons(assert_same_bits(model.train(), script, 12))
    assert "" in found and not any("backward" in text or "first replay" in text for text in found)


@needs_gpu
def test_fluxs_two_results_with_gaps_in_their_gradients():
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=2,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    )

    def script(model, step):
        given = noise(2, 8, 4), noise(2, 4, 8), noise(2, 8), noise(2), noise(8, 3), noise(4, 3)
        return finish(model, model(*given)[0].square().mean())

    assert reasons(assert_same_bits(model.to(DEVICE).train(), script, 7))[:2] == ["", ""]


class EndsInANorm(Bare):
    """So that our backward's kernel is the one to read the gradient."""

    def __init__(self, index):
        super().__init__(index)
        self.norm = nn.RMSNorm(WIDTH)

    def forward(self, x):
        return self.norm(x + self.down(self.up(x).tanh()))


@needs_gpu
@with_and_without_checkpoints
@pytest.mark.parametrize("name", LOSSES)
def test_our_norm_is_captured_again_for_a_strided_gradient(name, reentrant):
    model, script = Headless(EndsInANorm, 2, reentrant), training(lambda step: LOSSES[name])
    assert_replayed(assert_same_bits(model, script, 7, kernel="triton"))
