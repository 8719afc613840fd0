"""Where the GPU is busy without replay, its copies would only add to the time."""

import copy
import warnings
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import normswap
from normswap import patcher
from normswap.replay import capture, feature, gain, graphs, runner, stack, verification
from normswap.replay.reasons import ReplayReason
from tests.replay.support import (
    WIDTH,
    Block,
    Tower,
    assert_refused,
    assert_replayed,
    assert_same_bits,
    finish,
    in_every_mode,
    inputs,
    reasons,
    replays,
    trained,
    with_and_without_checkpoints,
)
from tests.support import DEVICE, needs_gpu

HOUR = 3600.0


def by_default(model):
    """What `replay=None` gives on a GPU, on any device."""
    if found := stack.Stack.of(model):
        found.is_forced, found.is_on = False, lambda owner: True
    return model


@pytest.fixture
def captures(monkeypatch):
    lengths, capture_block = [], graphs.Graphs.__init__

    def counted(self, arena, tape, call, *rest):
        capture_block(self, arena, tape, call, *rest)
        type(self).lengths.append(call.tensors[0].shape[1])

    monkeypatch.setattr(graphs.Graphs, "lengths", lengths, raising=False)
    monkeypatch.setattr(graphs.Graphs, "__init__", counted)
    return lengths


def step_at(model, length, is_slow, **kwargs):
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(capture.Pool, "seconds", staticmethod(lambda replay: HOUR * is_slow))
        return finish(model, model(inputs(length), **kwargs))


def declining(block=Block, **kwargs):
    model = by_default(normswap.patch(Tower(block), replay=True))
    for _ in range(3):
        step_at(model, 16, True, **kwargs)
    assert_refused(model, ReplayReason.NO_GAIN)
    return model


@in_every_mode
def test_only_the_batches_that_gain_are_replayed(reentrant, captures):
    lengths, found = [20, 20, 20, 8, 8, 20, 16, 16, 8, 16], []

    def script(model, step):
        result = step_at(model, lengths[step], lengths[step] >= 16)
        found.extend(set(reasons(model)) if replays(model) else [])
        return result

    assert_same_bits(Tower(reentrant=reentrant), script, len(lengths), by_default)
    busy, new = str(ReplayReason.NO_GAIN), str(ReplayReason.NEW_SHAPE)
    assert found[2:] == [busy, new, "", busy, new, busy, "", busy]
    # One block speaks for its class.
    assert (captures.count(20), captures.count(16)) == (1, 1)


def test_a_batch_that_keeps_the_gpu_busy_is_not_even_timed(captures, monkeypatch):
    # By this speed a block's matmuls take 0.5 ms for each position.
    monkeypatch.setattr(gain, "flops_per_second", lambda *_: 6 * 4 * WIDTH**2 * 2 / 5e-4)
    model = by_default(normswap.patch(Tower(), replay=True))
    for length in (20, 20, 20, 30, 30):
        step_at(model, length, False)
    assert_refused(model, ReplayReason.NO_GAIN)
    assert not captures
    for _ in range(2):
        step_at(model, 12, False)
    assert_replayed(model)


@pytest.mark.parametrize(
    ("gpu", "copying", "is_unpadded", "pays"),
    [
        (0.9, 0.1, False, True),
        (1.1, 0.001, False, False),
        (1.1, 0.1, True, False),
        (2.9, 0.02, True, True),
        (2.9, 0.04, True, False),
        (3.1, 0.001, True, False),
    ],
)
def test_an_unpadded_block_whose_copies_are_cheap_gets_the_benefit_of_the_doubt(
    gpu, copying, is_unpadded, pays, monkeypatch
):
    monkeypatch.setattr(gain, "bytes_per_second", lambda _: 2)
    verification = mock.Mock(host_seconds=lambda: 1.0, replay_seconds=lambda _: gpu)
    verification.call.bucket = is_unpadded
    assert gain.is_faster(mock.Mock(copied=copying), verification) == pays


class Pair(nn.Module):
    """A block of blocks, as a UNet has."""

    def __init__(self, index):
        super().__init__()
        self.parts = nn.ModuleList([Part(), Part()])

    def forward(self, x):
        return self.parts[1](self.parts[0](x))


class Part(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.linear(x).tanh()


@pytest.mark.parametrize("is_slow", [False, True])
def test_inner_blocks_are_not_examined_while_the_one_around_them_is_timed(is_slow):
    """That would count as its own Python, and make a replay seem to pay."""
    model = normswap.patch(Tower(Pair, reentrant=None), replay=True)
    for module in model.modules():
        by_default(module)
    for _ in range(3):
        step_at(model, 16, is_slow)
    assert all(not r.guards for r in stack.Stack.of(model.layers[0]).runners.values()) != is_slow
    if is_slow:
        assert str(ReplayReason.KEEPS_CHANGING) not in reasons(model)
    else:
        assert set(reasons(model)) == {"", str(ReplayReason.INSIDE)}


def test_replay_that_was_asked_for_is_used_anyway():
    model = normswap.patch(Tower(), replay=True)
    for _ in range(3):
        step_at(model, 16, True)
    assert_replayed(model)


def test_a_slow_run_at_a_small_size_leaves_a_larger_one_that_gained():
    model = by_default(normswap.patch(Tower(), replay=True))
    for length in (16, 16, 16, 8, 8, 16):
        step_at(model, length, length == 8)
    assert_replayed(model)


def test_every_argument_counts_towards_the_size():
    class Attends(Block):
        def extra(self, h, memory):
            return h + memory.mean()

    model = declining(Attends, memory=torch.ones(100, WIDTH, device=DEVICE))
    for _ in range(2):
        step_at(model, 16, False, memory=torch.ones(2, WIDTH, device=DEVICE))
    assert_replayed(model)


def test_a_block_that_had_a_hook_meanwhile_is_replayed_with_the_others():
    model = declining()
    with model.layers[1].up.register_forward_hook(lambda *_: None):
        step_at(model, 16, True)
    for length in (16, 16, 16, 8, 8):
        step_at(model, length, length == 16)
    assert_replayed(model)


def test_replaced_weights_and_the_pool_are_freed(monkeypatch):
    pools, make = [], capture.Pool.__init__
    monkeypatch.setattr(
        capture.Pool,
        "__init__",
        lambda pool, *args: pools.append(weakref.ref(pool)) or make(pool, *args),
    )
    model = declining()
    assert [pool() for pool in pools] == [None]
    weight = weakref.ref(model.layers[1].up.weight)
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    for _ in range(2):
        step_at(model, 16, True)
    assert weight() is None


def test_a_block_that_its_audit_found_unfit_is_audited_again_only_once_it_changes(monkeypatch):
    class Waits(Block):
        def extra(self, h):
            return h * h.mean().item() if self.drop.p else h

    audits, audit = [], verification.audit
    monkeypatch.setattr(verification, "audit", lambda *args: audits.append(1) or audit(*args))
    model = trained(normswap.patch(Tower(Waits), replay=True), 12)
    assert_refused(model, ReplayReason.WAITS)
    assert len(audits) == 3
    for layer in model.layers:
        layer.drop.p = 0.0
    assert_replayed(trained(model, 2))


def test_shapes_that_do_not_recur_are_never_captured(captures):
    model = normswap.patch(Tower(), replay=True)
    for length in range(4, 12):
        finish(model, model(inputs(length)))
    assert_refused(model, ReplayReason.NEW_SHAPE)
    assert not captures


@with_and_without_checkpoints
def test_the_number_of_graphs_is_bounded(reentrant, captures, monkeypatch):
    monkeypatch.setattr(runner, "MOST_GRAPHS", 3)
    model = trained(normswap.patch(Tower(reentrant=reentrant), replay=True))
    for length in [7] * 3 + [6] * 4 + [5] * 6:
        finish(model, model(inputs(length)))
    assert_refused(model, ReplayReason.TOO_MANY_GRAPHS)
    assert len(captures) == 3 * 3


@pytest.mark.parametrize("lengths", [[4, 5, 6, 7, 8, 9, 10, 11], [4, 5, 6, 7, 8, 8, 10, 11]])
def test_the_callback_waits_for_a_shape_to_recur_before_it_warns(lengths, monkeypatch):
    monkeypatch.setattr(patcher, "GPU", DEVICE)
    monkeypatch.setattr(feature, "_PATIENCE", 6)
    model, callback = Tower(), patcher.Patcher(replay=True)
    callback._patch(model, is_main=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in lengths:
            finish(model, model(inputs(length)))
            callback._after_step(torch.device(DEVICE), is_main=True)
    assert sum(str(ReplayReason.NEW_SHAPE) in str(w.message) for w in caught) == (9 in lengths)


@needs_gpu
@pytest.mark.parametrize(("host_seconds", "reason"), [(0, str(ReplayReason.NO_GAIN)), (HOUR, "")])
def test_the_gpus_own_clock_decides(host_seconds, reason, monkeypatch):
    monkeypatch.setattr(gain.Verification, "host_seconds", lambda _: host_seconds)
    assert reasons(trained(normswap.patch(Tower()))) == [reason] * 3
