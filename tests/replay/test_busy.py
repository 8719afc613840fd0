"""Where the GPU is busy without replay, its copies would only add to the time."""

import copy
import types
import warnings
import weakref

import pytest
import torch

import normswap
from normswap import patcher
from normswap.replay import capture, feature, graphs, stack
from normswap.replay.reasons import ReplayReason
from tests.replay.stand_in import Timer
from tests.replay.support import (
    WIDTH,
    Block,
    Tower,
    assert_refused,
    assert_replayed,
    assert_same_bits,
    finish,
    inputs,
    plain_step,
    reasons,
)
from tests.support import DEVICE, needs_gpu

HOUR = 3600.0


@pytest.fixture
def captures(monkeypatch):
    lengths, capture_block = [], graphs.Graphs.__init__

    def counted(self, pool, call, hidden):
        lengths.append(call.tensors[0].shape[1])
        capture_block(self, pool, call, hidden)

    monkeypatch.setattr(graphs.Graphs, "__init__", counted)
    return lengths


@pytest.mark.parametrize("reentrant", [False, True])
def test_only_the_batches_that_gain_are_replayed(reentrant, captures, monkeypatch):
    lengths, found = [20, 20, 20, 8, 30, 20, 16, 8, 16, 12], []

    def script(model, step):
        monkeypatch.setattr(Timer, "seconds", HOUR * (lengths[step] >= 16))
        result = finish(model, model(inputs(lengths[step])))
        if "normswap.replay" in model._forward_pre_hooks:
            found.append(reasons(model))
        return result

    assert_same_bits(Tower(reentrant=reentrant), script, steps=len(lengths))
    assert found[2:] == [[str(ReplayReason.NO_GAIN) * (length >= 16)] * 3 for length in lengths[2:]]
    assert captures == [20, 8, 16, 8, 12]


def test_a_gpu_that_was_busy_with_other_work_gets_another_chance(monkeypatch):
    monkeypatch.setattr(stack, "_LONGEST_WAIT", 8)
    model = normswap.patch(Tower(), replay=True)
    for step in range(7):
        monkeypatch.setattr(Timer, "seconds", HOUR * (step < 3))
        plain_step(model, step)
    assert_refused(model, ReplayReason.NO_GAIN)
    plain_step(model, 7)
    assert_replayed(model)


def step_at(model, length, is_slow, **kwargs):
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(Timer, "seconds", HOUR * is_slow)
        finish(model, model(inputs(length), **kwargs))


def declining(block=Block, **kwargs):
    model = normswap.patch(Tower(block), replay=True)
    for _ in range(3):
        step_at(model, 16, True, **kwargs)
    assert_refused(model, ReplayReason.NO_GAIN)
    return model


def test_a_slow_run_at_a_small_size_leaves_a_larger_one_that_gained():
    model = normswap.patch(Tower(), replay=True)
    for length in (16, 16, 16, 8, 16):
        step_at(model, length, length == 8)
    assert_replayed(model)


def test_every_argument_counts_towards_the_size():
    class Attends(Block):
        def extra(self, h, memory):
            return h + memory.mean()

    model = declining(Attends, memory=torch.ones(100, WIDTH, device=DEVICE))
    step_at(model, 16, False, memory=torch.ones(2, WIDTH, device=DEVICE))
    assert_replayed(model)


def test_a_block_that_is_examined_meanwhile_finds_its_siblings():
    model = declining()
    with model.layers[1].up.register_forward_hook(lambda *_: None):
        step_at(model, 16, True)
    for _ in range(3):
        step_at(model, 16, True)
    step_at(model, 8, False)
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


@pytest.mark.parametrize("lengths", [[16] * 8, [16] * 4 + [8] + [16] * 3])
def test_the_callback_waits_for_a_smaller_batch_before_it_warns(lengths, monkeypatch):
    monkeypatch.setattr(patcher, "GPU", DEVICE)
    monkeypatch.setattr(feature, "_PATIENCE", 6)
    model, callback = Tower(), patcher.Patcher(replay=True)
    callback._patch(model, is_main=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in lengths:
            step_at(model, length, length == 16)
            callback._after_step(torch.device(DEVICE), is_main=True)
    assert sum(str(ReplayReason.NO_GAIN) in str(w.message) for w in caught) == (8 not in lengths)


@needs_gpu
@pytest.mark.parametrize(("host_seconds", "reason"), [(0, str(ReplayReason.NO_GAIN)), (HOUR, "")])
def test_the_gpus_own_clock_decides(host_seconds, reason, monkeypatch):
    ticks = (host_seconds * tick for tick in range(1000))
    monkeypatch.setattr(graphs, "time", types.SimpleNamespace(perf_counter=ticks.__next__))
    monkeypatch.setattr(capture.Pool, "timer", capture.Timer)
    assert reasons(assert_same_bits(Tower())) == [reason] * 3
