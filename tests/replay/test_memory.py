"""A job that fits without replay fits with it, and the graphs' pool is bounded and given back."""

import contextlib
import copy
import gc
import random
import sys

import pytest
import torch

import normswap
from normswap.cli.timing import pool_bytes
from normswap.replay import capture, memory, pooling
from normswap.replay.reasons import ReplayReason
from tests.replay.support import (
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
from tests.support import DEVICE, needs_gpu, python

LONG = 2**18
"""At this length, a tower's hidden states take 64 MiB."""


@with_and_without_checkpoints
@pytest.mark.parametrize(
    # Unlike a graph, the stand-in keeps the weights' memory.
    "how",
    ["unpatch", "turn off", "delete", pytest.param("move", marks=needs_gpu)],
)
def test_the_pool_is_freed_at_once(how, reentrant, pools):
    model = trained(normswap.patch(Tower(reentrant=reentrant), replay=True))
    assert len(pools) == 1
    if how == "unpatch":
        normswap.unpatch(model)
    elif how == "turn off":
        normswap.patch(model, replay=False)
    elif how == "move":
        model.to("cpu", torch.float64)
    else:
        del model
    assert not pools


@with_and_without_checkpoints
def test_a_pool_that_serves_no_block_is_freed(reentrant, pools, monkeypatch):
    monkeypatch.setattr(pooling, "_IDLE_PASSES", 3)
    model = trained(normswap.patch(Tower(reentrant=reentrant), replay=True))
    assert pools
    for length in range(3, 8):
        finish(model, model(inputs(length)))
    assert not pools
    assert_replayed(trained(model, steps=1))


@with_and_without_checkpoints
@pytest.mark.parametrize("is_evaluation", [False, True])
def test_a_longer_batch_takes_the_pools_memory(is_evaluation, reentrant, pools, monkeypatch):
    def script(model, step):
        monkeypatch.setattr(memory.Budget, "has_room", lambda *_: step < 4)
        if step == 4:
            assert len(pools) == replays(model)
            with torch.set_grad_enabled(not is_evaluation):
                loss = model(inputs(12))
            assert not pools
            return loss.detach()
        return plain_step(model, step)

    model = assert_same_bits(Tower(reentrant=reentrant), script, steps=6)
    assert_refused(model, ReplayReason.MEMORY)


@in_every_mode
def test_an_overflow_leaves_no_nans_for_later_steps(reentrant):
    def script(model, step):
        if step > 3:
            model(inputs() * torch.nan).backward()
            model.zero_grad()
        return finish(model, model(inputs((8, 6)[step % 2])))

    assert_replayed(assert_same_bits(Tower(reentrant=reentrant), script, steps=7))


def release():
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


@pytest.fixture
def settled():
    """The bytes in pools once cuBLAS has its workspaces, which stay for the life of the process."""
    release()
    normswap.unpatch(trained(normswap.patch(Tower(), replay=True)))
    release()
    yield pool_bytes()
    release()


@contextlib.contextmanager
def capped(limit):
    before = torch.cuda.get_per_process_memory_fraction()
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before)


def job(model, lengths, replay):
    """Each step's results, and the blocks' reasons in each."""
    release()
    model, results, found = normswap.patch(copy.deepcopy(model), replay=replay), [], []
    torch.manual_seed(1)
    for length in lengths:
        results.append(finish(model, model(inputs(length))))
        found.append(set(reasons(model)) if replays(model) else None)
    return results, found


def smallest_limit(model, lengths):
    """To within 3%, for the job without replay."""
    job(model, lengths, replay=False)
    limit = torch.cuda.max_memory_allocated()
    for _ in range(50):
        with contextlib.suppress(torch.OutOfMemoryError), capped(limit):
            job(model, lengths, replay=False)
            return limit
        limit *= 1.03
    raise AssertionError("the job does not fit without replay")


@needs_gpu
@pytest.mark.usefixtures("settled")
@with_and_without_checkpoints
@pytest.mark.parametrize("comes_late", [False, True])
def test_a_job_that_just_fits_without_replay_fits_with_it(comes_late, reentrant):
    short = LONG // 4 if comes_late else LONG
    model, lengths = Tower(reentrant=reentrant), [short] * 5 + [LONG, short, short, LONG, LONG]
    expected, _ = job(model, lengths, replay=False)
    with capped(1.01 * smallest_limit(model, lengths)):
        for replay in (None, True):
            results, found = job(model, lengths, replay)
            torch.testing.assert_close(results, expected, rtol=0, atol=0)
    assert found[4] == {"" if comes_late else str(ReplayReason.MEMORY)}


@needs_gpu
@with_and_without_checkpoints
def test_the_pool_is_level_over_shuffled_lengths_and_unpatch_frees_it(reentrant, settled):
    lengths = [LONG * sixteenths // 16 for sixteenths in range(5, 13)]
    model = normswap.patch(Tower(reentrant=reentrant), replay=True)
    for _ in range(3):
        model(inputs(lengths[-1])).backward()
    for_the_longest = pool_bytes() - settled
    normswap.patch(normswap.unpatch(model), replay=True)
    draw, sizes = random.Random(0), []
    for _ in range(8):
        for length in draw.sample(lengths, len(lengths)):
            model(inputs(length)).backward()
        sizes.append(pool_bytes() - settled)
    assert_replayed(model)
    assert 0 < sizes[4] == sizes[-1] <= 2 * for_the_longest, (sizes, for_the_longest)
    normswap.unpatch(model)
    assert pool_bytes() <= settled


@needs_gpu
@pytest.mark.parametrize("is_given_up", [False, True], ids=["by Python", "by CUDA"])
def test_a_failed_capture_keeps_no_memory(is_given_up, settled):
    class Fails(Block):
        def extra(self, h):
            if torch.cuda.is_current_stream_capturing():
                if is_given_up:
                    torch.cuda.current_stream().synchronize()
                raise RuntimeError("not in a capture")
            return h

    model = normswap.patch(Tower(Fails), replay=True)
    for _ in range(3):
        model(inputs(LONG // 4)).backward()
    assert_refused(model, ReplayReason.CAPTURE_FAILED)
    release()
    assert pool_bytes() <= settled


OTHER_ALLOCATOR = """
from tests.replay.support import MODES, Tower, assert_same_bits, reasons

for reentrant in MODES:
    print(sorted(set(reasons(assert_same_bits(Tower(reentrant=reentrant))))))
"""


@needs_gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("setting", "reason"),
    [("backend:cudaMallocAsync", ReplayReason.ALLOCATOR), ("expandable_segments:True", "")],
)
def test_another_allocator(setting, reason):
    env = {"PYTORCH_CUDA_ALLOC_CONF": setting, "PYTORCH_ALLOC_CONF": None}
    printed = python("-c", OTHER_ALLOCATOR, env=env).stdout
    assert printed.splitlines()[-3:] == [str([str(reason)])] * 3


def test_16_passes_without_gradients_count_as_one_idle_pass(pools, monkeypatch):
    monkeypatch.setattr(pooling, "_IDLE_PASSES", 2)
    model = trained(normswap.patch(Tower(), replay=True)).eval()
    with torch.no_grad():
        for _ in range(32):
            model(inputs())
        assert pools
        model(inputs())
    assert not pools


@needs_gpu
@pytest.mark.usefixtures("settled")
@pytest.mark.parametrize("when", ["after unpatch", "after each step"])
def test_a_large_tensor_that_fits_without_replay(when):
    """After each step, the job also resets the peak, which would have shown its need."""
    room = (1600 if when == "after unpatch" else 800) * 2**20

    def allocate():
        torch.empty(room - 250 * 2**20, dtype=torch.uint8, device=DEVICE)
        torch.cuda.reset_peak_memory_stats()

    for replay in (False, True):
        release()
        model = trained(normswap.patch(Tower(depth=12, reentrant=None), replay=replay), steps=1)
        release()
        with capped(torch.cuda.memory_reserved() + room):
            for _ in range(6):
                finish(model, model(inputs(24576)))
                if when == "after each step":
                    allocate()
            found = set(reasons(model)) if replay else None
            normswap.unpatch(model)
            allocate()
    assert found == {"" if when == "after unpatch" else str(ReplayReason.MEMORY)}


@needs_gpu
def test_a_pool_knows_its_size_also_after_hundreds_of_others():
    """Their ids are then no longer among Python's immortal small numbers."""
    for _ in range(300):
        torch.cuda.graph_pool_handle()
    pool = capture.Pool(torch.device("cuda", 0))
    number = max(pool._handles[0])
    before, references = pool.reserved(), sys.getrefcount(number)
    pool.reserve(2**26)
    assert (pool.reserved() - before, sys.getrefcount(number)) == (2**26, references)
