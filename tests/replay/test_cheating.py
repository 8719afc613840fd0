"""Blocks that do more than compute. Each must behave as it does without replay."""

import collections
import dataclasses
import gc
import random
import signal
import threading
import types
import weakref
from random import random as uniform

import numpy
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode

import normswap
from normswap.blocks import tracing
from normswap.blocks.arguments import ArgumentReason
from normswap.blocks.following import no_collections
from normswap.blocks.snapshot import Snapshot
from normswap.replay.graphs import Graphs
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
    plain_step,
    reasons,
    replays,
    trained,
    with_and_without_checkpoints,
)
from tests.support import DEVICE, needs_gpu

SETTINGS = types.SimpleNamespace()
LOG = []
COUNT = 0
LOCAL = threading.local()
TOTAL = torch.zeros((), device=DEVICE)


@pytest.fixture(autouse=True)
def fresh_globals():
    reset(None)


def reset(model):
    global COUNT
    vars(SETTINGS).clear()
    vars(SETTINGS).update(scale=1.0, table={})
    SETTINGS.tensor = torch.ones(2 * WIDTH, device=DEVICE, requires_grad=True)
    LOG.clear()
    TOTAL.zero_()
    COUNT = CountsOnItsClass.calls = counter.calls = LOCAL.calls = 0
    return model


class Counts(Block):
    calls = 0

    def extra(self, h):
        self.calls += 1
        return h * self.calls


class CountsOnItsClass(Block):
    def extra(self, h):
        type(self).calls += 1
        return h


class CountsInAGlobal(Block):
    def extra(self, h):
        global COUNT
        COUNT += 1
        return h


class CountsInABuffer(Block):
    def __init__(self, index):
        super().__init__(index)
        self.register_buffer("seen", torch.zeros(4))

    def extra(self, h):
        self.seen.data.add_(1)
        return h


class KeepsStatistics(Block):
    def __init__(self, index):
        super().__init__(index)
        self.statistics = nn.BatchNorm1d(2 * WIDTH)
        self.statistics.num_batches_tracked = None

    def extra(self, h):
        return self.statistics(h.mT).mT


class StoresItsMap(Block):
    def extra(self, h):
        self.map = h.detach().softmax(-1)
        return h


class LogsItsMap(Block):
    def extra(self, h):
        LOG.append(h.detach())
        return h


class LogsLongInputs(Block):
    """It starts after it was proved, with nothing changed but the input's shape."""

    def extra(self, h):
        if h.shape[1] > 10:
            log(h.detach())
            self.map = h.detach()
        return h


def log(tensor):
    LOG.append(tensor)


class LogsItsGradient(Block):
    def extra(self, h):
        h.register_hook(lambda gradient: LOG.append(gradient))
        return h


class Logging(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h.clone()

    @staticmethod
    def backward(ctx, gradient):
        LOG.append(gradient)
        return gradient


class LogsInItsBackward(Block):
    def extra(self, h):
        return Logging.apply(h)


class LoggingLong(Logging):
    @staticmethod
    def backward(ctx, gradient):
        if gradient.shape[1] > 10:
            log(gradient)
        return gradient


class LogsLongGradients(Block):
    def extra(self, h):
        return LoggingLong.apply(h)


class LogsInTheBackwardOfLongInputs(Block):
    def extra(self, h):
        return Logging.apply(h) if h.shape[1] > 10 else h


class Prints(Block):
    def extra(self, h):
        print("called")
        return h


class Stashing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.slope = h.cos()
        return h.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope


class HidesATensorFromTheCheckpoint(Block):
    def extra(self, h):
        return Stashing.apply(h)


class ReadsAGlobalTensor(Block):
    def extra(self, h):
        return h * SETTINGS.tensor


class ScalesByLayer(Block):
    def extra(self, h):
        return h / (self.index + 1)


class ScalesLongInputsByLayer(Block):
    def extra(self, h):
        return h / (getattr(self, "index", 0) + 1) if h.shape[1] > 10 else h


class ScalesByItsDictionary(Block):
    def extra(self, h):
        return h / (vars(self).get("index", 0) + 1) if h.shape[1] > 10 else h


class BranchesOnItsData(Block):
    def extra(self, h):
        return h * 2 if h.sum() > 0 else h


class DrawsInPython(Block):
    def extra(self, h):
        return h + random.random()


class DrawsInNumpy(Block):
    def extra(self, h):
        return h + numpy.random.rand()


class DrawsByAnAlias(Block):
    def extra(self, h):
        return h + uniform() if h.shape[1] > 10 else h


class Reseeds(Block):
    def extra(self, h):
        torch.manual_seed(3)
        return h


@dataclasses.dataclass(slots=True)
class Slotted:
    calls: int = 0


class CountsInASlot(Block):
    def __init__(self, index):
        super().__init__(index)
        self.counter = Slotted()

    def extra(self, h):
        self.counter.calls += h.shape[1] > 10
        return h * (1 + self.counter.calls)


def counter():
    counter.calls += 1


class CountsOnAFunction(Block):
    def extra(self, h):
        counter()
        return h * counter.calls


class CountsInAThread(Block):
    def extra(self, h):
        LOCAL.calls += 1
        return h * LOCAL.calls


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h.clone()

    @staticmethod
    def backward(ctx, dh):
        TOTAL.add_(dh.sum())
        return dh


class SumsItsGradients(Block):
    def extra(self, h):
        return Summed.apply(h)


class SumsLongInputs(Block):
    def extra(self, h):
        if h.shape[1] > 10:
            TOTAL.add_(h.detach().sum())
        return h


class Ordinary(Block):
    def extra(self, h):
        return h * SETTINGS.scale * SETTINGS.table.get(self, 1)


def everything(model, step, length=None):
    result = finish(model, model(inputs(length or (8 if step < 3 else 12))))
    kept = [(getattr(layer, "calls", 0), getattr(layer, "map", None)) for layer in model.layers]
    logged, LOG[:] = list(LOG), []
    outside = SETTINGS.tensor.grad
    return (
        result,
        kept,
        logged,
        COUNT,
        TOTAL.clone(),
        outside if outside is None else outside.clone(),
    )


@with_and_without_checkpoints
@pytest.mark.parametrize(
    ("block", "reason"),
    [
        (Counts, ReplayReason.CHANGES_STATE),
        (CountsOnItsClass, ReplayReason.CHANGES_STATE),
        (CountsInAGlobal, ReplayReason.CHANGES_STATE),
        (CountsInABuffer, ReplayReason.WRITES_TENSOR),
        (KeepsStatistics, ReplayReason.WRITES_TENSOR),
        (StoresItsMap, ReplayReason.CHANGES_STATE),
        (LogsItsMap, ReplayReason.CHANGES_STATE),
        (LogsLongInputs, ReplayReason.CHANGES_STATE),
        (LogsItsGradient, ReplayReason.CALLS),
        (LogsInItsBackward, ReplayReason.CHANGES_STATE),
        (LogsLongGradients, ReplayReason.CHANGES_STATE),
        (LogsInTheBackwardOfLongInputs, ReplayReason.CHANGES_STATE),
        (ReadsAGlobalTensor, ReplayReason.OUTSIDE_TENSOR),
        (BranchesOnItsData, ReplayReason.WAITS),
        (DrawsInPython, ReplayReason.HOST_GENERATOR),
        (DrawsInNumpy, ReplayReason.HOST_GENERATOR),
        (DrawsByAnAlias, ReplayReason.HOST_GENERATOR),
        (Reseeds, ReplayReason.CALLS),
        (CountsInASlot, ReplayReason.CHANGES_STATE),
        (CountsOnAFunction, ReplayReason.CHANGES_STATE),
        (SumsItsGradients, ReplayReason.OUTSIDE_TENSOR),
        (SumsLongInputs, ReplayReason.WRITES_TENSOR),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_it_behaves_as_without_replay_and_the_report_says_why(block, reason, reentrant):
    model = Tower(block, reentrant=reentrant)
    assert_refused(assert_same_bits(model, everything, steps=7, prepare=reset), reason)


@pytest.mark.sampled(4)
@in_every_mode
@pytest.mark.parametrize("block", [ScalesByLayer, ScalesLongInputsByLayer, ScalesByItsDictionary])
def test_blocks_that_differ_each_replay_their_own_code(block, reentrant):
    model = Tower(block, reentrant=reentrant)
    assert_replayed(assert_same_bits(model, everything, steps=6, prepare=reset))


@with_and_without_checkpoints
def test_a_tensor_that_is_kept_on_autograds_context(reentrant):
    """It only matters to a checkpoint, whose recomputation would not renew it."""
    model = Tower(HidesATensorFromTheCheckpoint, reentrant=reentrant)
    found = reasons(assert_same_bits(model, everything, steps=7, prepare=reset))
    assert found == ["" if reentrant is None else str(ReplayReason.KEEPS_TENSOR)] * 3


class LogsWhenRecomputed(Block):
    def extra(self, h):
        if h.shape[1] > 10 and torch._C._current_graph_task_id() != -1:
            log(h.detach())
        return h


class SumsLongGradients(Block):
    def extra(self, h):
        return Summed.apply(h) if h.shape[1] > 10 else h


@pytest.mark.sampled(3)
@pytest.mark.parametrize("first", [8, 12])
@with_and_without_checkpoints
@pytest.mark.parametrize(
    "block",
    [
        LogsLongInputs,
        LogsLongGradients,
        LogsInTheBackwardOfLongInputs,
        LogsWhenRecomputed,
        SumsLongGradients,
    ],
)
def test_an_effect_that_comes_after_several_harmless_shapes(block, reentrant, first):
    """If the first batches are long, the forward's code is known, and only the backward's new."""
    lengths = [first, first, 7, 7, 9, 9, 12, 12, 12, 12]

    def script(model, step):
        return everything(model, step, lengths[step])

    model = assert_same_bits(Tower(block, reentrant=reentrant), script, len(lengths), reset)
    is_harmless = block is LogsWhenRecomputed and reentrant is None
    assert [not reason for reason in reasons(model)] == [is_harmless] * 3


@with_and_without_checkpoints
def test_a_backward_that_first_runs_when_an_argument_is_unfrozen(reentrant):
    class Reads(Block):
        def extra(self, h, memory):
            return h + Logging.apply(memory)

    def script(model, step):
        memory = torch.ones(2 * WIDTH, device=DEVICE, requires_grad=step > 3)
        result = finish(model, model(inputs(), memory=memory))
        return result, list(LOG)

    model = assert_same_bits(Tower(Reads, reentrant=reentrant), script, steps=8, prepare=reset)
    assert_refused(model, ReplayReason.CHANGES_STATE)


@with_and_without_checkpoints
@pytest.mark.parametrize("is_trained", [False, True])
def test_an_undeclared_write_that_a_second_one_undoes(is_trained, reentrant):
    class Toggles(Block):
        def __init__(self, index):
            super().__init__(index)
            self.register_buffer("sign", torch.ones(4))

        def extra(self, h):
            with _disable_current_modes():
                self.sign.data.neg_()
            return h

    def script(model, step):
        return model(inputs()).detach(), [layer.sign.clone() for layer in model.layers]

    model = Tower(Toggles, reentrant=reentrant).requires_grad_(is_trained)
    assert_refused(assert_same_bits(model, script), ReplayReason.WRITES_TENSOR)


def mixed_step(model, step, mixed=True):
    """A graph casts afresh. With autocast's cache, two uses of a cast would add up in bf16."""
    with torch.autocast(DEVICE, torch.bfloat16, mixed, cache_enabled=False):
        loss = model(inputs())
    return finish(model, loss)


@pytest.mark.sampled(4)
@in_every_mode
@pytest.mark.parametrize("order", [[0, 1, 2] * 2, [0, 1, 2] * 3, [0, 1, 2, 0, 1]])
def test_layers_that_run_several_times_under_autocast(order, reentrant):
    class Looped(Tower):
        def forward(self, x):
            x = self.stem(x).float()
            for index in order:
                x = self.layers[index](x)
            return x.square().mean()

    assert_replayed(assert_same_bits(Looped(reentrant=reentrant), mixed_step, steps=6))


@with_and_without_checkpoints
def test_a_weight_that_is_shared_with_a_refused_block(reentrant):
    def tie(model):
        for layer, other in zip(model.layers[:2], model.layers[2:], strict=True):
            other.up.weight = layer.up.weight
            other.down.register_forward_hook(lambda *_: None)
        return model

    model = assert_same_bits(Tower(depth=4, reentrant=reentrant), mixed_step, prepare=tie)
    assert reasons(model) == ["", ""] + [str(ReplayReason.HOOKED("`down`"))] * 2


def test_a_block_that_logs_long_inputs_only_in_a_reentrant_checkpoints_first_run():
    class LogsOnce(Block):
        def extra(self, h):
            if h.shape[1] > 10 and not torch.is_grad_enabled():
                log(h)
            return h

    model = assert_same_bits(Tower(LogsOnce, reentrant=True), everything, steps=7, prepare=reset)
    assert_refused(model, ReplayReason.CHANGES_STATE)


@pytest.mark.sampled(2)
@with_and_without_checkpoints
@pytest.mark.parametrize(
    "container", [list, set, dict, collections.deque, collections.OrderedDict, collections.Counter]
)
def test_what_a_trial_puts_into_an_empty_container_is_taken_out(container, reentrant):
    class Collects(Block):
        def __init__(self, index):
            super().__init__(index)
            self.seen = container()

        def extra(self, h):
            if h.shape[1] > 10:
                add = getattr(self.seen, "extend", None) or self.seen.update
                add({len(self.seen): 1})
            return h

    def script(model, step):
        return everything(model, step), [len(layer.seen) for layer in model.layers]

    model = assert_same_bits(Tower(Collects, reentrant=reentrant), script, steps=5, prepare=reset)
    assert_refused(model, ReplayReason.CHANGES_STATE)


@with_and_without_checkpoints
def test_a_block_that_counts_in_a_thread_local(reentrant):
    # On a GPU the block would run again in autograd's thread, which has no such counter.
    with torch.autograd.set_multithreading_enabled(False):
        model = assert_same_bits(
            Tower(CountsInAThread, reentrant=reentrant), everything, steps=7, prepare=reset
        )
    assert_refused(model, ReplayReason.CHANGES_STATE)


@with_and_without_checkpoints
def test_a_block_that_prints_goes_on_printing(reentrant, capsys):
    def script(model, step):
        return plain_step(model, step), capsys.readouterr().out.count("called")

    assert_refused(assert_same_bits(Tower(Prints, reentrant=reentrant), script), ReplayReason.CALLS)


@with_and_without_checkpoints
def test_a_function_of_pytorchs_that_is_replaced_later(reentrant, monkeypatch):
    def logging(x, *args, linear=nn.functional.linear):
        LOG.append(x.shape[-1])
        return linear(x, *args)

    def script(model, step):
        with monkeypatch.context() as replaced:
            if step > 3:
                replaced.setattr(nn.functional, "linear", logging)
            return plain_step(model, step), len(LOG)

    assert_same_bits(Tower(reentrant=reentrant), script, steps=7, prepare=reset)


def test_what_another_thread_draws_is_not_taken_back(monkeypatch):
    def prefetch():
        thread = threading.Thread(target=lambda: drawn.extend([uniform(), numpy.random.rand()]))
        thread.start()
        thread.join()

    model, drawn = normswap.patch(Tower(), replay=True), []
    monkeypatch.setattr("normswap.replay.graphs.Graphs.forward", then(prefetch, Graphs.forward))
    for step in range(4):
        plain_step(model, step)
    assert len(set(drawn)) == len(drawn) > 0
    assert_replayed(model)


def then(action, function):
    """Hidden from the observer, as what happens outside its thread is."""

    def both(*args):
        with tracing.paused():
            action()
        return function(*args)

    return both


@pytest.mark.parametrize(("owner", "name"), [(Graphs, "__init__"), (Snapshot, "holds")])
def test_a_signal_is_not_lost(owner, name, monkeypatch):
    def stop(*_):
        SETTINGS.scale = 0
        raise TimeoutError

    # The next call captures.
    model = trained(normswap.patch(Tower(Ordinary), replay=True), steps=2)
    before = signal.signal(signal.SIGUSR1, stop)
    send = then(lambda: signal.raise_signal(signal.SIGUSR1), getattr(owner, name))
    monkeypatch.setattr(owner, name, send)
    try:
        with pytest.raises(TimeoutError):
            model(inputs())
    finally:
        assert signal.signal(signal.SIGUSR1, before) is stop
    assert SETTINGS.scale == 0


@with_and_without_checkpoints
def test_a_deleted_model_is_freed_without_a_collection(reentrant):
    model = trained(normswap.patch(Tower(reentrant=reentrant), replay=True), steps=4)
    gc.collect()
    weight = weakref.ref(model.layers[0].up.weight)
    with no_collections():
        del model
        assert weight() is None


@with_and_without_checkpoints
def test_a_global_takes_effect_at_once(reentrant):
    def script(model, step):
        SETTINGS.scale = 1.0 if step < 4 else 0.5
        return plain_step(model, step)

    assert_replayed(
        assert_same_bits(Tower(Ordinary, reentrant=reentrant), script, steps=7, prepare=reset)
    )


@with_and_without_checkpoints
def test_a_global_that_singles_one_block_out(reentrant):
    def script(model, step):
        if step == 3:
            SETTINGS.table[model.layers[2]] = 3
        return plain_step(model, step)

    # Unpadding's stand-in on that block would count as a change, and cost the backward its graph.
    tower = Tower(Ordinary, reentrant=reentrant)
    assert_replayed(assert_same_bits(tower, script, steps=5, prepare=reset, unpad=False))


@with_and_without_checkpoints
def test_a_global_that_the_model_sets_for_each_block(reentrant):
    class ScalesLongInputs(Block):
        def extra(self, h):
            return h * SETTINGS.scale if h.shape[1] > 10 else h

    class Stepping(Tower):
        def forward(self, x):
            for layer in self.layers:
                SETTINGS.scale = 1 + layer.index
                x = layer(x)
            return x.square().mean()

    def script(model, step):
        return finish(model, model(inputs(8 if step < 4 else 12)))

    model = Stepping(ScalesLongInputs, reentrant=reentrant)
    found = reasons(assert_same_bits(model, script, steps=7, prepare=reset))
    # Each recomputation reads the last block's value.
    assert [not reason for reason in found] == [reentrant is None] * 2 + [True]


@with_and_without_checkpoints
@pytest.mark.parametrize("where", ["child", "block", "backward", "global"])
def test_a_hook_added_on_the_tenth_step(where, reentrant):
    def hook(module, args, output):
        LOG.append(1)
        return tuple(g * 2 for g in args) if where == "backward" else output * 2

    def script(model, step):
        if step != 9:
            return plain_step(model, step)
        assert not replays(model) or not any(reasons(model))
        layer = model.layers[1]
        register = {
            "child": layer.up.register_forward_hook,
            "block": layer.register_forward_hook,
            "backward": layer.up.register_full_backward_hook,
            "global": nn.modules.module.register_module_forward_hook,
        }[where]
        with register(hook):
            result = plain_step(model, step), len(LOG)
            # A hook on the block itself may run around the replay.
            assert where == "block" or not replays(model) or "has a hook" in reasons(model)[1]
        return result

    assert_replayed(assert_same_bits(Tower(reentrant=reentrant), script, steps=14, prepare=reset))


@with_and_without_checkpoints
def test_tensors_that_are_neither_parameters_nor_buffers(reentrant):
    class Scaled(Block):
        def __init__(self, index):
            super().__init__(index)
            self.scale = torch.randn(2 * WIDTH, device=DEVICE)

        def extra(self, h):
            return h * self.scale

    assert_replayed(assert_same_bits(Tower(Scaled, reentrant=reentrant)))


@with_and_without_checkpoints
def test_tensors_inside_another_object(reentrant):
    class Quantised(Block):
        def __init__(self, index):
            super().__init__(index)
            self.state = types.SimpleNamespace(scale=torch.randn(2 * WIDTH, device=DEVICE))

        def extra(self, h):
            return h * self.state.scale

    def script(model, step):
        state = model.layers[1].state
        if step == 3:
            state.scale.mul_(2)
        if step == 4:
            state.scale = state.scale + 1
        return plain_step(model, step)

    assert_replayed(assert_same_bits(Tower(Quantised, reentrant=reentrant), script, steps=7))


@with_and_without_checkpoints
def test_keys_that_one_layer_leaves_for_the_next(reentrant):
    class Sharing(Block):
        def extra(self, h, shared):
            before, shared["keys"] = shared.get("keys", 0), h.detach()
            return h + before

    def script(model, step):
        return finish(model, model(inputs(), shared={}))

    assert_refused(
        assert_same_bits(Tower(Sharing, reentrant=reentrant), script), ArgumentReason.CHANGED
    )


@in_every_mode
@pytest.mark.parametrize("mixed", [False, True])
def test_a_weight_that_is_used_twice(mixed, reentrant):
    class Twice(Block):
        def extra(self, h):
            return self.up(self.down(h))

    def script(model, step):
        return mixed_step(model, step, mixed)

    assert_replayed(assert_same_bits(Tower(Twice, reentrant=reentrant), script))


@with_and_without_checkpoints
def test_an_error_in_the_block_is_raised_as_usual(reentrant):
    class Failing(Block):
        def extra(self, h):
            if h.shape[1] > 10:
                raise KeyError("too long")
            return h

    def script(model, step):
        if step in (3, 4):
            with pytest.raises(KeyError, match="too long"):
                model(inputs(12))
        return plain_step(model, step)

    assert_replayed(assert_same_bits(Tower(Failing, reentrant=reentrant), script, steps=8))


@needs_gpu
@with_and_without_checkpoints
def test_a_capture_that_cuda_gives_up_leaves_all_usable(reentrant):
    class Waits(Block):
        def extra(self, h):
            if h.shape[1] > 10 and is_capturing():
                torch.cuda.current_stream().synchronize()
            return h

    def script(model, step):
        result = finish(model, model(inputs(12 if step in (3, 4) else 8)))
        if step == 4 and replays(model):
            assert_refused(model, ReplayReason.CAPTURE_FAILED)
        torch.cuda.empty_cache()
        return result

    assert_replayed(assert_same_bits(Tower(Waits, reentrant=reentrant), script, steps=8))


@needs_gpu
@with_and_without_checkpoints
def test_a_number_that_is_drawn_on_the_cpu(reentrant):
    class Draws(Block):
        def extra(self, h):
            return h * torch.rand(())

    assert_refused(assert_same_bits(Tower(Draws, reentrant=reentrant)), ReplayReason.HOST_GENERATOR)


@with_and_without_checkpoints
def test_a_capture_that_raises_loses_nothing(reentrant):
    class Uncapturable(Block):
        def extra(self, h):
            if h.shape[1] > 10 and is_capturing():
                raise RuntimeError("not in a capture")
            return h

    def script(model, step):
        result = finish(model, model(inputs(12 if step in (3, 4) else 8)))
        if step == 4 and replays(model):
            failed = ReplayReason.CAPTURE_FAILED("RuntimeError", "not in a capture")
            assert reasons(model) == [str(failed)] * 3
        return result

    assert_replayed(assert_same_bits(Tower(Uncapturable, reentrant=reentrant), script, steps=8))


def is_capturing():
    if DEVICE == "cuda":
        return torch.cuda.is_current_stream_capturing()
    return type(_get_current_dispatch_mode()).__name__ == "Recorder"


def test_watching_runs_none_of_the_users_code():
    class Factory(collections.OrderedDict):
        def __getitem__(self, name):
            raise AssertionError("an entry was built")

    model = Tower()
    factory = Factory(name=1)
    for layer in model.layers:
        layer.factory = factory
    assert_replayed(trained(normswap.patch(model, replay=True)))
