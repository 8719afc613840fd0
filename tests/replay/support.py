"""Running one script with and without replay, and comparing every bit."""

import copy
import functools
import random

import numpy
import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

import normswap
from tests import models
from tests.support import DEVICE

WIDTH = 32
MODES = {False: "plain", True: "reentrant", None: "none"}
"""The kinds of checkpointing, by the value of `reentrant`."""

in_every_mode = pytest.mark.parametrize("reentrant", MODES, ids=MODES.get)
with_and_without_checkpoints = pytest.mark.parametrize("reentrant", [False, None], ids=MODES.get)


class Block(GradientCheckpointingLayer):
    """Subclasses misbehave in `extra`."""

    def __init__(self, index):
        super().__init__()
        self.index, self.norm, self.drop = index, nn.LayerNorm(WIDTH), nn.Dropout(0.1)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def extra(self, h, **kwargs):
        return h

    def forward(self, x, **kwargs):
        return x + self.drop(self.down(self.extra(self.up(self.norm(x)).tanh(), **kwargs)))


class Tower(nn.Module):
    """With `reentrant=None`, it does not checkpoint."""

    def __init__(self, block=Block, depth=3, reentrant=False):
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(block(index) for index in range(depth))
        for layer in () if reentrant is None else self.layers:
            layer.gradient_checkpointing = True
            layer._gradient_checkpointing_func = functools.partial(
                checkpoint, use_reentrant=reentrant
            )
        self.to(DEVICE)

    def forward(self, x, **kwargs):
        x = self.stem(x).float()
        for layer in self.layers:
            x = layer(x, **kwargs)
        return x.square().mean()


class Headless(Tower):
    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers:
            x = layer(x)
        return x


def inputs(length=8):
    return torch.randn(2, length, WIDTH, device=DEVICE)


def autocast(enabled=True):
    return torch.autocast(DEVICE, torch.bfloat16, enabled=enabled)


def checkpointed(model, reentrant=False):
    enable = getattr(model, "activation_checkpointing_enable", None)
    if reentrant is not None:
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": reentrant})
    return model.train()


def generators():
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if DEVICE == "cuda" else [])]
    return [*states, torch.tensor([hash(random.getstate()[1]), numpy.random.get_state()[2]])]


def finish(model, loss, **options):
    """Runs the backward and an update, and returns all that must have the same bits."""
    loss.backward(**options)
    gradients = {name: g.clone() for name, g in models.gradients(model).items()}
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.sub_(parameter.grad, alpha=0.01)
    model.zero_grad()
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    return {"loss": loss.detach(), "gradients": gradients, "buffers": buffers, "rng": generators()}


def plain_step(model, step):
    return finish(model, model(inputs()))


def trained(model, steps=3):
    """Three steps take a block to its first replay."""
    for step in range(steps):
        plain_step(model, step)
    return model


def replays(model):
    """Whether this is the copy that was patched with replay."""
    return any("normswap.replay" in module._forward_pre_hooks for module in model.modules())


def assert_same_bits(model, script=plain_step, steps=5, prepare=None, **options):
    """Calls `script(model, step)` on two patched copies. Returns the one with replay."""
    results = []
    for replay in (False, True):
        patched = normswap.patch(copy.deepcopy(model), replay=replay, **options)
        for seed in (torch.manual_seed, random.seed, numpy.random.seed):
            seed(1)
        called = prepare(patched) if prepare else patched
        results.append([script(called, step) for step in range(steps)])
    torch.testing.assert_close(results[1], results[0], rtol=0, atol=0)
    return patched


def reasons(model):
    """For each block, "" if it was replayed."""
    entries = [entry for entry in normswap.report(model).sites if entry.computes == "replay"]
    assert entries
    assert all((entry.backend == "graph") == (not entry.reason) for entry in entries)
    return [entry.reason for entry in entries]


def assert_replayed(model):
    assert set(reasons(model)) == {""}, reasons(model)


def assert_refused(model, reason):
    start = str(reason).partition("{")[0]
    assert all(text.startswith(start) and text for text in reasons(model)), reasons(model)


class Bare(Block):
    """Without a norm or dropout."""

    def __init__(self, index):
        super().__init__(index)
        del self.norm

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def llama():
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        attn_implementation="eager",
    )
    return transformers.LlamaForCausalLM(config).to(DEVICE).train()


def tokens(length=8):
    return torch.randint(64, (2, length), device=DEVICE)


def language_step(model, step=0):
    ids = tokens()
    return finish(model, model(ids, labels=ids).loss)
