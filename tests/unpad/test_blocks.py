"""Blocks that are written to break unpadding. Each must give stock's result."""

import random
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import normswap
from normswap.unpad import verdicts
from normswap.unpad.reasons import UnpadReason
from tests.support import DEVICE
from tests.unpad.support import (
    WIDTH,
    Block,
    Tower,
    assert_middle_padded,
    assert_padded,
    assert_same_step,
    assert_unpadded,
    backward,
    language_model,
    loss_of,
    patched,
    reasons,
    started,
    text,
    train_beside,
    update,
)

CALLS = []


class Convolution(Block):
    def extra(self, h):
        return h + 0.5 * F.pad(h, (0, 0, 1, -1))


class ClosedGate(Block):
    """Nothing crosses until the gate has been trained."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(()), requires_grad=False)

    def extra(self, h):
        return h + self.gate * h.mean(1, keepdim=True)


class HidesNans(Block):
    def extra(self, h):
        return h + 0.5 * F.pad(h, (0, 0, 1, -1)).nan_to_num()


class Position(Block):
    def extra(self, h):
        return h * (1 + 1e-9 * torch.arange(h.shape[1], device=h.device)[:, None]).to(h)


class PositionTable(Block):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(4096, WIDTH))

    def extra(self, h):
        return h + self.table[: h.shape[1]]


class FirstToken(Block):
    def extra(self, h):
        return torch.cat([2 * h[:, :1], h[:, 1:]], 1)


class ScalesByLength(Block):
    def extra(self, h):
        return h * h.shape[1] ** -0.1


class Capacity(Block):
    """An expert takes the first few tokens that ask for it."""

    def extra(self, h):
        asks = h[..., 0].flatten() > 0
        return h * (1 + (asks & (asks.cumsum(0) <= 22)).view(*h.shape[:2], 1))


class CountsInBuffer(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("tokens", torch.zeros(()))

    def extra(self, h):
        self.tokens += (h.detach() > 0).sum()
        return h


class RunningStatistics(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH))
        self.register_buffer("variance", torch.ones(WIDTH))

    def extra(self, h):
        F.batch_norm(h.detach().flatten(0, 1), self.mean, self.variance, training=True)
        return h


class CountsInAttribute(Block):
    calls = 0

    def extra(self, h):
        self.calls += 1
        return h * (1 + 0.1 * self.calls)


class KeepsLoss(Block):
    def extra(self, h):
        if torch.is_grad_enabled():
            self.kept = h.square().mean()
        return h


class DropsPaths(Block):
    def extra(self, h):
        return h * (torch.rand(len(h), 1, 1, device=h.device) > 0.3)


class DropsPathsByDropout(Block):
    def extra(self, h):
        return h * F.dropout(h.new_ones(len(h), 1, 1), 0.3)


class AddsMask(Block):
    def attend(self, q, k, v, mask):
        return (q @ k.mT).masked_fill(~mask, -1e9).softmax(-1) @ v


class IgnoresMask(Block):
    def attend(self, q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class HasPrefix(Block):
    def attend(self, q, k, v, mask):
        k, v = [F.pad(t, (0, 0, 1, 0)) for t in (k, v)]
        return F.scaled_dot_product_attention(q, k, v, F.pad(mask, (1, 0), value=True))


class WritesToInput(Block):
    def forward(self, x, attention_mask):
        return super().forward(x.mul_(2), attention_mask)


UNFIT = {
    Convolution: UnpadReason.MIXES,
    ClosedGate: UnpadReason.MIXES,
    HidesNans: UnpadReason.DIFFERS,
    Position: UnpadReason.POSITIONS,
    PositionTable: UnpadReason.POSITIONS,
    FirstToken: UnpadReason.DIFFERS,
    ScalesByLength: UnpadReason.DIFFERS,
    DropsPaths: UnpadReason.RANDOM,
    DropsPathsByDropout: UnpadReason.RANDOM,
    AddsMask: UnpadReason.MASK_USE,
    IgnoresMask: UnpadReason.MASK_USE,
    HasPrefix: UnpadReason.MASK_USE,
}


@pytest.mark.parametrize("block", UNFIT, ids=lambda block: block.__name__)
def test_an_unfit_block_runs_padded_between_unpadded_ones(block):
    assert_middle_padded(train_beside(Tower(block), [text()] * 3), UNFIT[block])


@pytest.mark.parametrize(
    "block",
    [Capacity, CountsInBuffer, RunningStatistics, CountsInAttribute, KeepsLoss, WritesToInput],
)
def test_a_block_that_counts_padding_gets_stocks_padding(block):
    reason = UnpadReason.COUNTS if block is Capacity else UnpadReason.CHANGES_STATE
    ours = train_beside(Tower(block), [text((5, 19, 12))] * 3)
    assert reasons(ours) == [str(UnpadReason.LATER_BLOCK), str(reason), ""]


@pytest.mark.parametrize("block", [Convolution, Position, PositionTable, ScalesByLength])
def test_the_verdict_does_not_depend_on_the_batch_or_the_precision(block):
    """One right-padded row would hide each of these."""
    batch = text((60,), length=64)
    ours = started(Tower(block).bfloat16(), batch)
    loss_of(ours, batch)
    assert_middle_padded(ours, UNFIT[block])


def test_a_convolution_that_reads_left_padding_keeps_the_whole_job_padded():
    ours = train_beside(Tower(Convolution), [text(side="left")] * 3)
    assert_padded(ours, UnpadReason.READS_PADDING)


def test_a_scale_that_starts_at_a_length_which_comes_late():
    class Late(Block):
        def extra(self, h):
            return 2 * h if h.shape[1] > 300 else h

    stock = Tower(Late)
    ours = train_beside(stock, [text()] * 2)
    assert_unpadded(ours)
    assert_same_step(ours, stock, text((200, 150, 100)))
    assert_middle_padded(ours, UnpadReason.DIFFERS)


def test_a_block_that_fails_on_some_packed_sizes_runs_padded():
    class Picky(Block):
        def extra(self, h):
            assert h.shape[1] != 64
            return h

    assert_middle_padded(train_beside(Tower(Picky), [text()] * 3), UnpadReason.FAILED)


def test_a_block_that_draws_from_pythons_generator():
    class Draws(Block):
        def forward(self, x, attention_mask):
            return super().forward(x, attention_mask) * (random.random() < 2)

    ours = started(Tower(Draws))
    random.seed(0)
    loss_of(ours, text())
    assert random.random() == [(source := random.Random(0)).random(), source.random()][1]
    assert_middle_padded(ours, UnpadReason.RANDOM)


def test_a_block_that_appends_to_a_global():
    class Appends(Block):
        def forward(self, x, attention_mask):
            CALLS.append(x.shape)
            return super().forward(x, attention_mask)

    ours = started(Tower(Appends))
    CALLS.clear()
    loss_of(ours, text())
    assert CALLS == [(3, 19, WIDTH)]


def test_a_block_that_writes_to_a_dictionary_that_it_is_given():
    class Shares(Block):
        def extra(self, h, shared):
            shared["h"] = h
            return h

    def loss(model, batch):
        shared = {}
        return model(**batch, shared=shared) + shared["h"][0].mean()

    assert reasons(train_beside(Tower(Shares), [text()] * 3, loss))[1]


def test_a_block_that_catches_every_error_in_reading_an_object():
    class Forgiving(Block):
        def extra(self, h, options):
            try:
                return h * options.scale
            except Exception:
                return h

    batch = {**text(), "options": types.SimpleNamespace(scale=2.0)}
    assert reasons(train_beside(Tower(Forgiving), [batch] * 3))[1]


@pytest.mark.parametrize("shape", [(3, 19), (1, 19, WIDTH), (19,), (3, 19, 19)])
def test_an_argument_whose_size_equals_the_length_by_chance(shape):
    class Conditioned(Block):
        def extra(self, h, condition):
            rows = condition.reshape(len(condition) if condition.ndim > 1 else 1, -1)
            return h * rows.mean(1)[:, None, None]

    batch = {**text(), "condition": 1 + torch.rand(shape, device=DEVICE)}
    first, middle, last = reasons(train_beside(Tower(Conditioned), [batch] * 3))
    assert middle and not first and not last


@pytest.mark.parametrize("choice", [torch.relu, F.silu, nn.ReLU])
def test_a_function_or_a_class_that_is_compared_by_identity(choice):
    class Choosing(Block):
        def extra(self, h, activation):
            return h.relu() if activation is choice else h

    ours = train_beside(Tower(Choosing), [{**text(), "activation": choice}] * 3)
    assert_padded(ours, UnpadReason.CALLABLE)


def test_an_argument_for_each_token_gets_its_gradient():
    class Gated(Block):
        def extra(self, h, gate):
            return h * gate

    def loss(model, batch):
        return model(**batch, gate=model.embed(batch["input_ids"]).sin())

    assert_unpadded(train_beside(Tower(Gated), [text()] * 3, loss))


def test_a_blocks_hooks_and_its_caller_see_padded_tensors():
    ours, shapes = started(Tower()), []
    block = ours.layers[1]
    block.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    block.register_forward_hook(lambda _, args, y: shapes.append(y.shape))
    block.register_full_backward_hook(lambda _, dx, dy: shapes.extend([dx[0].shape, dy[0].shape]))
    for _ in range(12):
        backward(ours, loss_of(ours, text()))
    assert shapes == [(3, 19, WIDTH)] * 48
    assert_unpadded(ours)


def test_a_caller_may_write_to_a_blocks_output():
    class Writes(Tower):
        def call(self, layer, x, mask):
            return layer(x, mask).mul_(1.5)

    assert_unpadded(train_beside(Writes(), [text()] * 3))


def test_a_hook_on_an_inner_module_that_comes_late_and_goes_again():
    ours, shapes = started(Tower()), []
    loss_of(ours, text())
    handle = ours.layers[1].out.register_forward_hook(lambda _, args, y: shapes.append(y.shape))
    for _ in range(12):
        loss_of(ours, text())
    assert shapes == [(3, 19, WIDTH)] * 12
    assert_middle_padded(ours, UnpadReason.HOOKED("`out`"))
    handle.remove()
    loss_of(ours, text())
    assert_unpadded(ours)


def test_a_hook_on_every_module():
    ours, shapes = started(Tower()), set()
    hook = nn.modules.module.register_module_forward_hook(lambda _, x, y: shapes.add(y.shape[:2]))
    with hook:
        loss_of(ours, text())
    assert shapes == {(3, 19), ()}


class Switched(Block):
    mixes = False

    def extra(self, h):
        return Convolution.extra(self, h) if self.mixes else h


class Shift(nn.Linear):
    def forward(self, h):
        return super().forward(Convolution.extra(self, h))


CHANGES = {
    "attribute": lambda block: setattr(block, "mixes", True),
    "method": lambda block: setattr(block, "extra", Convolution().extra),
    "child": lambda block: setattr(block, "qkv", Shift(WIDTH, 3 * WIDTH, device=DEVICE)),
    "class": lambda block: setattr(block.qkv, "__class__", Shift),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_block_that_changes_after_it_was_verified(change):
    stock = Tower(Switched)
    ours = train_beside(stock, [text()] * 3)
    assert_unpadded(ours)
    for model in (ours, stock):
        CHANGES[change](model.layers[1])
    assert_same_step(ours, stock, text())
    assert_middle_padded(ours, UnpadReason.MIXES)


def test_a_block_is_verified_once_unless_it_keeps_changing(monkeypatch):
    calls, verify = [], verdicts.verify
    monkeypatch.setattr(verdicts, "verify", lambda *args: calls.append(None) or verify(*args))
    ours = started(Tower().checkpoint_layers(reentrant=False))
    for step in range(20):
        ours.layers[1].adapter = ["policy", "reference"][step % 2]
        ours.checkpoint_layers(reentrant=False)
        loss_of(ours, text((19, 1 + step % 17, 4)))
    assert len(calls) == 3 + 2
    for step in range(20):
        ours.layers[1].temperature = step / 20
        loss_of(ours, text())
    assert len(calls) <= 12
    assert_middle_padded(ours, UnpadReason.KEEPS_CHANGING)


def test_verifying_leaves_no_trace():
    """Under autocast a block is verified again. That pass gives the bits of the next one."""
    ours, results = started(language_model(attention_dropout=0.2)), []
    for _ in range(2):
        torch.manual_seed(0)
        with torch.autocast(DEVICE, torch.bfloat16):
            ours.zero_grad()
            loss = loss_of(ours, text())
            assert torch.is_autocast_cache_enabled()
        assert all(parameter.grad is None for parameter in ours.parameters())
        results.append({**backward(ours, loss), "next": torch.rand(4, device=DEVICE)})
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert_unpadded(ours)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_caller_that_checkpoints_its_blocks_itself(reentrant):
    class Checkpoints(Tower):
        def call(self, layer, x, mask):
            return checkpoint(layer, x, mask, use_reentrant=reentrant)

    assert_padded(train_beside(Checkpoints(), [text()] * 3), UnpadReason.OUTER_CHECKPOINT)


def test_pytorchs_checkpoint_wrapper():
    def wrap(model):
        model.layers = nn.ModuleList(map(checkpoint_wrapper, model.layers))

    assert_unpadded(train_beside(Tower(), [text()] * 3, prepare=wrap))


def test_blocks_of_a_users_own_class():
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.Linear(WIDTH, WIDTH)

        def forward(self, x, mask):
            h = self.attention(x)[:, None]
            return x + F.scaled_dot_product_attention(h, h, h, mask)[:, 0]

    stock = Tower()
    stock.layers = nn.ModuleList([Own(), Own()]).to(DEVICE)
    assert_unpadded(train_beside(stock, [text()] * 3))


def test_an_excluded_block():
    ours = train_beside(Tower(), [text()] * 3, exclude="layers.1")
    assert_middle_padded(ours, "excluded by 'layers.1'")


def test_nothing_stays_on_a_block_after_a_pass_or_an_error():
    class Fails(Block):
        def extra(self, h, fails=False):
            if fails:
                raise ValueError("the block's own")
            return h

    ours = patched(Tower(Fails))
    before = [dict(vars(layer)) for layer in ours.layers]
    backward(ours, loss_of(ours, text()))
    update(ours)
    with pytest.raises(ValueError, match="the block's own"):
        ours(**text(), fails=True)
    assert [vars(layer) for layer in ours.layers] == before
    assert not normswap.unpatch(ours)._forward_pre_hooks
