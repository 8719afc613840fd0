"""Blocks whose result is right on packed tokens, but which do more than return it."""

import random

import pytest
import torch
from torch import nn

import normswap
from normswap.unpad.reasons import UnpadReason
from tests.support import DEVICE
from tests.unpad.support import (
    WIDTH,
    Block,
    Tower,
    assert_middle_padded,
    assert_same_step,
    loss_of,
    reasons,
    text,
    train_beside,
)


class WithLoss(torch.autograd.Function):
    """How DeepSeek's own code and Megatron add a router's loss: only the backward knows of it."""

    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, upstream):
        return upstream, upstream.new_ones(())


class Balanced(Block):
    def __init__(self):
        super().__init__()
        self.router, self.alpha = nn.Linear(WIDTH, 4, bias=False), 0.1

    def extra(self, h):
        scores = self.router(h).softmax(-1)
        h = h * scores.amax(-1, keepdim=True)
        if not (self.training and self.alpha):
            return h
        return WithLoss.apply(h, self.alpha * 4 * scores.mean(1).square().sum(-1).mean())


@pytest.mark.parametrize("job", ["a batch of one", "packed rows"])
def test_a_loss_inside_a_block_in_a_job_without_padding(job):
    batch = text((19,) if job == "a batch of one" else (32, 32))
    if job == "packed rows":
        document = torch.arange(32, device=DEVICE) // 10
        batch["mask"] = (document[:, None] == document).tril().expand(2, 1, 32, 32)
    assert_middle_padded(train_beside(Tower(Balanced), [batch] * 3), UnpadReason.SUMMARISES)


class Detached(Balanced):
    """The loss trains the router alone, so the input's gradient does not show it."""

    def extra(self, h):
        scores = self.router(h.detach()).softmax(-1)
        return WithLoss.apply(h, self.alpha * 4 * scores.mean(1).square().sum(-1).mean())


def test_a_loss_inside_a_block_that_reaches_only_its_weights():
    first, middle, _ = reasons(train_beside(Tower(Detached), [text()] * 3))
    assert (first, middle) == (str(UnpadReason.LATER_BLOCK), str(UnpadReason.SUMMARISES))


def test_a_loss_inside_a_block_that_is_switched_on_after_a_warmup():
    """Stock's gradients, or the error that names `unpad=False`."""
    stock = Tower(Balanced)
    stock.layers[1].alpha = 0.0
    ours = train_beside(stock, [text()] * 3)
    ours.layers[1].alpha = stock.layers[1].alpha = 0.1
    try:
        assert_same_step(ours, stock, text())
    except RuntimeError as error:
        assert "unpad=False" in str(error)


_ROUTER_SCORES = []


def save_router_scores(scores):
    """MegaBlocks' `save_load_balancing_loss` has this form."""
    _ROUTER_SCORES.append(scores)


class Saving(Balanced):
    def forward(self, x, attention_mask=None):
        save_router_scores(self.router(x).softmax(-1).flatten(0, 1))
        return super().forward(x, attention_mask)

    def extra(self, h):
        return h


@pytest.mark.parametrize("lengths", [(19, 5, 12), (19,)], ids=["padded", "a batch of one"])
def test_a_block_whose_helper_appends_to_a_global(lengths):
    def loss(model, batch):
        _ROUTER_SCORES.clear()
        return loss_of(model, batch) + torch.cat(_ROUTER_SCORES).mean(0).square().sum()

    assert reasons(train_beside(Tower(Saving), [text(lengths)] * 3, loss))[1]


class Draws(Block):
    def extra(self, h):
        return h if random.random() > 0.01 else torch.zeros_like(h)


def test_a_block_whose_method_draws_from_pythons_generator():
    after = []
    for unpad in (True, False):
        model = normswap.patch(Tower(Draws), kernel="pytorch", unpad=unpad)
        random.seed(0)
        loss_of(model, text())
        after.append(random.random())
    assert after[0] == after[1]
