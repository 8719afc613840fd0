"""Where the GPU is busy without replay, its copies would only add to the time."""

import types

import pytest

import normswap
from normswap.reasons import Reason
from normswap.replay import capture, graphs, stack
from tests.replay.stand_in import Timer
from tests.replay.support import (
    Tower,
    assert_refused,
    assert_replayed,
    assert_same_bits,
    finish,
    inputs,
    plain_step,
    reasons,
)
from tests.support import needs_gpu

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
        if model._forward_pre_hooks:
            found.append(reasons(model))
        return result

    assert_same_bits(Tower(reentrant=reentrant), script, steps=len(lengths))
    assert found[2:] == [[str(Reason.NO_GAIN) * (length >= 16)] * 3 for length in lengths[2:]]
    assert captures == [20, 8, 16, 8, 12]


def test_a_gpu_that_was_busy_with_other_work_gets_another_chance(monkeypatch):
    monkeypatch.setattr(stack, "_LONGEST_WAIT", 6)
    model = normswap.patch(Tower(), replay=True)
    for step in range(5):
        monkeypatch.setattr(Timer, "seconds", HOUR * (step < 3))
        plain_step(model, step)
    assert_refused(model, Reason.NO_GAIN)
    plain_step(model, 5)
    assert_replayed(model)


@needs_gpu
@pytest.mark.parametrize(("host_seconds", "reason"), [(0, str(Reason.NO_GAIN)), (HOUR, "")])
def test_the_gpus_own_clock_decides(host_seconds, reason, monkeypatch):
    ticks = (host_seconds * tick for tick in range(1000))
    monkeypatch.setattr(graphs, "time", types.SimpleNamespace(perf_counter=ticks.__next__))
    monkeypatch.setattr(capture.Pool, "timer", capture.Timer)
    assert reasons(assert_same_bits(Tower())) == [reason] * 3
