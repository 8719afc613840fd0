"""Code that runs where it is hard to follow: at a prompt, in a new branch, or behind a cache."""

import cProfile
import functools
import io
import pdb
import types

import pytest
import torch

import normswap
from normswap.replay.guards import Guards
from normswap.replay.tensors import span
from tests.replay.stand_in import Recorder
from tests.replay.support import (
    WIDTH,
    Block,
    Tower,
    assert_replayed,
    assert_same_bits,
    finish,
    inputs,
    plain_step,
    reasons,
    with_and_without_checkpoints,
)
from tests.support import DEVICE, needs_gpu
from tests.unpad import support as unpad

SCALE = 1.0


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * -SCALE


class Reverses(Block):
    def extra(self, h):
        return Reversal.apply(h)


def at_a_prompt(action):
    results, commands = [], io.StringIO("results.append(action())\ncontinue\n")
    pdb.Pdb(stdin=commands, stdout=(said := io.StringIO()), nosigint=True, readrc=False).set_trace()
    assert results, said.getvalue()
    return results[0]


@pytest.mark.parametrize("typed", [1, 2], ids=["observation", "capture"])
def test_a_step_that_is_typed_at_a_debuggers_prompt(typed):
    def script(model, step):
        global SCALE
        SCALE = 1.0 + (step >= 4)
        action = functools.partial(plain_step, model, step)
        return at_a_prompt(action) if step == typed else action()

    assert_same_bits(Tower(Reverses, 2), script, steps=6)


def smoothed(h):
    return h if SCALE == 1 else h + h.cumsum(1)


class MixesTokensLater(unpad.Block):
    def extra(self, h):
        return smoothed(h)


def with_stacks(action):
    with torch.profiler.profile(with_stack=True):
        return action()


@pytest.mark.parametrize("around", [with_stacks, at_a_prompt])
def test_a_block_that_is_verified_for_unpadding_while_it_cannot_be_followed(around):
    global SCALE
    SCALE, stock = 1.0, unpad.Tower(MixesTokensLater)
    ours = around(lambda: unpad.started(stock, replay=False))
    step = functools.partial(unpad.assert_same_step, ours, stock, unpad.text())
    step()
    unpad.assert_unpadded(ours)
    SCALE = 2.0
    step()


@functools.lru_cache(maxsize=1)
def positions(length):
    return torch.arange(length, device=DEVICE).float().cos()[:, None]


LONG = {
    "is refused": lambda h, table: (h * table).tanh(),
    "then waits": lambda h, table: h * table / h.abs().max().item(),
    "then prints": lambda h, table: print(end="") or (h * table).tanh(),
    "as many nodes": lambda h, table: h * table,
}


class Windowed(Block):
    """As in a sliding window's layers, only long inputs need the table, and not the first block."""

    def extra(self, h):
        if self.index != 1 or h.shape[1] <= 8:
            return h * 0.5
        return LONG[self.name](h, positions(h.shape[1]))


@pytest.fixture
def unwritten_after_a_failure(monkeypatch):
    """A real capture runs no kernel. The stand-in blanks its results only if it ends well."""

    def exit(recorder, error, *rest):
        leave(recorder, error, *rest)
        for _, _, made in recorder.steps if error else ():
            for _, tensor in made:
                if tensor.is_floating_point():
                    span(tensor.data).fill_(float("nan"))

    leave = Recorder.__exit__
    monkeypatch.setattr(Recorder, "__exit__", exit)


@with_and_without_checkpoints
@pytest.mark.usefixtures("unwritten_after_a_failure")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "then waits" else needs_gpu) for name in LONG]
)
def test_a_table_that_is_cached_in_the_capture_of_a_new_shape(name, reentrant):
    def script(model, step):
        if not step:
            positions.cache_clear()
        x = inputs([8, 8, 8, 8, 16, 24, 16, 16, 24, 16, 8, 24, 12, 12, 24, 12][step])
        result = finish(model, model(x))
        with torch.no_grad():
            return result, model(x)

    model = Tower(Windowed, 3, reentrant)
    model.layers[1].name = name
    assert_same_bits(model, script, steps=16)


class WeighsItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * positions(gradient.shape[1])


class CachesInItsBackward(Block):
    def extra(self, h):
        return WeighsItsGradient.apply(h) if self.index == 1 else h


@with_and_without_checkpoints
def test_a_table_that_a_backward_caches(reentrant):
    """The stand-in keeps an evicted table alive, so only a GPU gets wrong numbers from it."""

    def script(model, step):
        positions.cache_clear()
        litter = [torch.full((128,), 7.0, device=DEVICE) for _ in range(2000)]
        result = plain_step(model, step)
        del litter
        return result

    model = assert_same_bits(Tower(CachesInItsBackward, 2, reentrant), script, steps=6)
    assert reasons(model)[1], "its graph reads a tensor that nothing keeps alive"


class Announces(Block):
    say = staticmethod(types.MethodType(print, "block"))

    def extra(self, h):
        self.say("seen")
        return h


def test_a_bound_method_around_a_c_function(capsys):
    """Every method of a pybind11 class is one."""

    def script(model, step):
        return plain_step(model, step), capsys.readouterr().out.count("seen")

    assert_same_bits(Tower(Announces, 2), script)


STEP, EPSILON = 0, 1e-6


class OwnNorm(torch.nn.Module):
    """As one that is defined in a training script, among globals that keep changing."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.rand(WIDTH))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPSILON))


class WithOwnNorm(Block):
    def __init__(self, index):
        super().__init__(index)
        self.norm = OwnNorm()


def test_a_fused_norms_guard_brings_no_other_global_under_watch(monkeypatch):
    block = normswap.patch(WithOwnNorm(0).to(DEVICE), kernel="triton")
    block(inputs())
    with (guards := Guards(block, False, int)).following():
        block(inputs())
    assert "norms: 1 taken" in normswap.report(block).summary
    monkeypatch.setitem(globals(), "STEP", 1)
    assert guards.hold()
    monkeypatch.setitem(globals(), "EPSILON", 0.5)
    assert not guards.hold()


@needs_gpu
@with_and_without_checkpoints
def test_a_fused_norm_is_replayed_until_a_global_of_its_own_changes(reentrant, monkeypatch):
    def script(model, step):
        monkeypatch.setitem(globals(), "STEP", step)
        monkeypatch.setitem(globals(), "EPSILON", 1e-6 if step < 4 else 0.5)
        return plain_step(model, step)

    assert_replayed(assert_same_bits(Tower(WithOwnNorm, 2, reentrant), script, 8, kernel="triton"))


LENGTHS = [8, 8, 8, 8, 16, 24, 16, 16, 24, 16]


def growing(model, step):
    if not step:
        positions.cache_clear()
    return finish(model, model(inputs(LENGTHS[step])))


def in_chunks(h):
    return h.tanh()


class IsPreciseWhenLong(Block):
    def extra(self, h):
        if self.index != 1 or h.shape[1] <= 8:
            return h * 0.5
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("highest")
        h = in_chunks(h)
        torch.set_float32_matmul_precision(before)
        return h


def test_a_stopped_capture_leaves_no_switch_half_way():
    def script(model, step):
        if not step:
            torch.set_float32_matmul_precision("high")
        return torch.get_float32_matmul_precision() == "high", growing(model, step)

    try:
        assert_same_bits(Tower(IsPreciseWhenLong, 3), script, len(LENGTHS))
    finally:
        torch.set_float32_matmul_precision("highest")


def fast_path(h):
    raise NotImplementedError


def slow_path(h):
    return h * positions(h.shape[1]) / h.abs().max().item()


class FallsBack(Block):
    def extra(self, h):
        if self.index != 1 or h.shape[1] <= 8:
            return h * 0.5
        try:
            return fast_path(h)
        except Exception:
            return slow_path(h)


@with_and_without_checkpoints
@pytest.mark.usefixtures("unwritten_after_a_failure")
def test_a_block_that_catches_the_stop_caches_no_unwritten_table(reentrant):
    assert_same_bits(Tower(FallsBack, 3, reentrant), growing, len(LENGTHS))


@functools.lru_cache(maxsize=1)
def window(length):
    """Its code is known from a short batch, for which it makes no tensor."""
    return None if length <= 8 else torch.arange(length, device=DEVICE).float().cos()[:, None]


class HasWindow(Block):
    def extra(self, h):
        if self.index != 1 or (table := window(h.shape[1])) is None:
            return h * 0.5
        return h * table / h.abs().max().item() if self.waits else h * table


@with_and_without_checkpoints
@pytest.mark.usefixtures("unwritten_after_a_failure")
@pytest.mark.parametrize("waits", [True, pytest.param(False, marks=needs_gpu)])
def test_known_code_caches_no_unwritten_table(waits, reentrant):
    def script(model, step):
        if not step:
            window.cache_clear()
        return finish(model, model(inputs(LENGTHS[step] if step else 6)))

    model = Tower(HasWindow, 3, reentrant)
    model.layers[1].waits = waits
    assert_same_bits(model, script, len(LENGTHS))


def test_a_global_that_changes_while_the_whole_job_is_profiled(monkeypatch):
    """As under `python -m cProfile`. From Python 3.12 on, tracing works beside it."""
    monkeypatch.setitem(globals(), "SCALE", 1.0)
    with cProfile.Profile():
        stock = unpad.Tower(MixesTokensLater)
        ours = unpad.started(stock, replay=False)
        unpad.assert_same_step(ours, stock, unpad.text())
        monkeypatch.setitem(globals(), "SCALE", 2.0)
        unpad.assert_same_step(ours, stock, unpad.text())


def halved(h):
    return h.tanh() / 2


class HalvesItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h.clone()

    @staticmethod
    def backward(ctx, gradient):
        return halved(gradient) if gradient.shape[1] > 8 else gradient


class NewInItsForward(Block):
    def extra(self, h):
        h = self.drop(h)
        return halved(h) if h.shape[1] > 8 else h


class NewInItsBackward(Block):
    def extra(self, h):
        return HalvesItsGradient.apply(h)


@needs_gpu
@pytest.mark.parametrize("reentrant", [False, True, None])
@pytest.mark.parametrize("kind", [NewInItsForward, NewInItsBackward])
def test_a_real_capture_that_is_stopped_spoils_nothing(kind, reentrant):
    """The generator, the stream and the pool must all go on, and the block is replayed later."""

    def script(model, step):
        return finish(model, model(inputs(8 if step < 4 else 16)))

    assert_replayed(assert_same_bits(Tower(kind, 2, reentrant), script, 12))


@needs_gpu
def test_a_capture_inside_a_profilers_window():
    """On Python 3.12, `with_stack` no longer keeps a block from being observed and captured."""

    def script(model, step):
        if step != 2:
            return plain_step(model, step)
        with torch.profiler.profile(with_stack=True, record_shapes=True, profile_memory=True):
            return plain_step(model, step)

    assert_replayed(assert_same_bits(Tower(Block, 2), script, 7))
