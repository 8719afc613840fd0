"""Gradients that do not come contiguous, as after `cat`, `transpose` or `sum`."""

import pytest
import torch

from normswap.replay.graphs import Graphs
from normswap.replay.reasons import ReplayReason
from tests.replay.support import (
    Tower,
    assert_replayed,
    assert_same_bits,
    finish,
    in_every_mode,
    inputs,
    reasons,
    with_and_without_checkpoints,
)
from tests.support import DEVICE


def beside(x, columns):
    return torch.cat([x.new_ones(*x.shape[:2], columns), x], -1).square().mean()


LOSSES = {
    "contiguous": lambda x: x.square().mean(),
    "expanded": torch.sum,
    "partly expanded": lambda x: x.sum(1).square().mean(),
    "transposed": lambda x: x.transpose(1, 2).contiguous().square().mean(),
    "with gaps": lambda x: beside(x, 8),
}


class Open(Tower):
    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers:
            x = layer(x)
        return x


def training(loss_at):
    return lambda model, step: finish(model, loss_at(step)(model(inputs())) / 64)


@in_every_mode
@pytest.mark.parametrize("name", LOSSES)
def test_the_backward_is_captured_again_for_the_layout_that_comes(name, reentrant):
    script = training(lambda step: LOSSES[name])
    assert_replayed(assert_same_bits(Open(reentrant=reentrant), script, steps=6))


@with_and_without_checkpoints
def test_a_layout_that_changes_is_followed(reentrant):
    script = training(lambda step: LOSSES["with gaps" if step < 6 else "contiguous"])
    assert_replayed(assert_same_bits(Open(reentrant=reentrant), script, steps=11))


def test_layouts_that_keep_changing_cost_few_captures(monkeypatch):
    captures, capture = [], Graphs.__init__
    monkeypatch.setattr(Graphs, "__init__", lambda *a: captures.append(1) or capture(*a))
    losses = list(LOSSES.values())
    assert_same_bits(Open(depth=2), training(lambda step: losses[step % len(losses)]), steps=64)
    assert 2 <= len(captures) <= 20


@with_and_without_checkpoints
def test_a_misaligned_gradient_is_recomputed(reentrant):
    script = training(lambda step: lambda x: beside(x, 1))
    assert "in the backward" in reasons(assert_same_bits(Open(reentrant=reentrant), script))[-1]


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
