"""Replay beside other threads, other streams and other CUDA graphs."""

import concurrent.futures
import contextlib
import threading
import time

import pytest
import torch
from torch import nn

import normswap
from normswap.replay.guards import Guards
from normswap.replay.reasons import ReplayReason
from tests.replay.support import (
    WIDTH,
    Block,
    Headless,
    Tower,
    assert_refused,
    assert_replayed,
    assert_same_bits,
    autocast,
    finish,
    in_every_mode,
    inputs,
    plain_step,
    replays,
    trained,
    with_and_without_checkpoints,
)
from tests.support import DEVICE, needs_gpu

LOCAL = threading.local()


class Certain(Block):
    """It draws nothing, so another thread's draws leave its results alone."""

    def __init__(self, index):
        super().__init__(index)
        self.drop = nn.Identity()


def certain_step(model, step):
    x = torch.randn(2, 8, WIDTH, generator=torch.Generator().manual_seed(step))
    result = finish(model, model(x.to(DEVICE)))
    return result["loss"], result["gradients"]


def on_a_thread(function, *args):
    """The thread has ended when this returns its result."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        future = pool.submit(function, *args)
    return future.result()


@contextlib.contextmanager
def meanwhile(action):
    """Another thread repeats `action`. Its error is raised at the end."""
    started, stop = threading.Event(), threading.Event()

    def repeat():
        started.set()
        action()
        while not stop.wait(1e-4):
            action()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        future = pool.submit(repeat)
        started.wait()
        try:
            yield
        finally:
            stop.set()
    future.result()


def use_a_pooled_stream(model):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.ones(8, device=DEVICE)
    stream.synchronize()


@with_and_without_checkpoints
@pytest.mark.parametrize("start", [0, 3], ids=["before the capture", "after it"])
@pytest.mark.parametrize(
    "action",
    [
        pytest.param(lambda model: torch.rand(8, device=DEVICE).sum().item(), id="draws"),
        pytest.param(lambda model: [t.cpu() for t in model.state_dict().values()], id="saves"),
        pytest.param(lambda model: torch.cuda.synchronize(), id="waits", marks=needs_gpu),
        pytest.param(use_a_pooled_stream, id="stream", marks=needs_gpu),
    ],
)
def test_a_thread_that_uses_the_device_gets_no_error(action, start, reentrant):
    def script(model, _):
        results = [certain_step(model, step) for step in range(start)]
        with meanwhile(lambda: action(model)):
            results += [certain_step(model, step) for step in range(start, 6)]
        if replays(model) and start:
            assert_replayed(model)
        elif replays(model):
            assert_refused(model, ReplayReason.OTHER_THREAD)
        return results, certain_step(model, 6)

    assert_replayed(assert_same_bits(Tower(Certain, reentrant=reentrant), script, steps=1))


@with_and_without_checkpoints
def test_another_thread_finds_the_models_own_weights_during_a_capture(reentrant, monkeypatch):
    model = normswap.patch(Tower(reentrant=reentrant), replay=True)

    def identities():
        saved = model.state_dict(keep_vars=True).values()
        return [*map(id, saved), *[id(layer.up.weight) for layer in model.layers]]

    @contextlib.contextmanager
    def substituting(guards, weights, original=Guards.substituting):
        with original(guards, weights):
            seen.append(on_a_thread(identities))
            yield

    own, seen = identities(), []
    monkeypatch.setattr(Guards, "substituting", substituting)
    assert_replayed(trained(model))
    assert seen == [own] * len(seen) != []


@in_every_mode
def test_training_on_a_thread_that_the_main_one_joins(reentrant):
    def script(model, step):
        return on_a_thread(plain_step, model, step)

    assert_replayed(assert_same_bits(Tower(reentrant=reentrant), script))


@with_and_without_checkpoints
def test_two_threads_that_each_train_a_model(reentrant):
    def train(tower):
        return [certain_step(tower, step) for step in range(10)]

    def script(towers, _):
        for tower in towers:
            trained(tower)
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            return list(pool.map(train, towers))

    towers = nn.ModuleList(Tower(Certain, reentrant=reentrant) for _ in range(2))
    assert_replayed(
        assert_same_bits(Pair(*towers), script, 1, lambda pair: [pair.left, pair.right])
    )


class Pair(nn.Module):
    def __init__(self, left, right):
        super().__init__()
        self.left, self.right = left, right


@in_every_mode
def test_a_thread_local_that_the_backwards_thread_lacks(reentrant):
    """On a GPU, autograd has a thread of its own."""

    class Reads(Block):
        def extra(self, h):
            return h * getattr(LOCAL, "scale", 1.0)

    def script(model, step):
        LOCAL.scale = 0.5
        loss = model(inputs())
        on_a_thread(lambda: loss.backward(retain_graph=True))
        return on_a_thread(finish, model, loss)

    assert_same_bits(Tower(Reads, reentrant=reentrant), script)


@needs_gpu
@with_and_without_checkpoints
@pytest.mark.parametrize("side_streams", [1, 2])
def test_two_towers_on_two_streams(side_streams, reentrant):
    """Their graphs were captured while both ran on the default stream."""
    home = torch.cuda.current_stream()
    sides = [torch.cuda.Stream() if side_streams == 2 else home, torch.cuda.Stream()]

    def script(pair, step):
        streams, x, losses = sides if step > 2 else [home, home], inputs(4096), []
        for stream in streams:
            stream.wait_stream(home)
        for tower, stream in zip((pair.left, pair.right), streams, strict=True):
            with torch.cuda.stream(stream):
                losses.append(tower(x))
        for stream in streams:
            home.wait_stream(stream)
        result = finish(pair, sum(losses))
        torch.cuda.synchronize()
        return result

    pair = Pair(Tower(reentrant=reentrant), Tower(reentrant=reentrant))
    pair = assert_same_bits(pair, script, steps=7)
    assert_refused(pair.right, ReplayReason.OTHER_STREAM)
    if side_streams == 1:
        assert_replayed(pair.left)


@needs_gpu
@in_every_mode
def test_a_replayed_step_never_waits_for_the_gpu(reentrant):
    model = trained(normswap.patch(Tower(reentrant=reentrant), replay=True))
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(inputs()).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_replayed(model)


@needs_gpu
def test_a_forward_in_the_users_own_cuda_graph():
    model = trained(normswap.patch(Tower(Certain, reentrant=None), replay=True))
    x, graph = inputs(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = model(x)
    assert_refused(model, ReplayReason.ALREADY_CAPTURING)
    x.normal_()
    graph.replay()
    assert loss.equal(model(x))
    assert_replayed(model)


@needs_gpu
@with_and_without_checkpoints
def test_cublas_workspaces_that_another_library_frees(reentrant):
    def script(model, step):
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        # A long sum, which cuBLAS splits in its workspace.
        return finish(model, model(inputs(2**14)))

    assert_replayed(assert_same_bits(Tower(reentrant=reentrant), script, steps=6))


@needs_gpu
@pytest.mark.exhaustive
def test_a_loss_that_inductor_replays_from_graphs_of_its_own():
    def loss_of(x):
        return x.square().mean()

    def script(model, step):
        if step == 0:
            torch.compiler.reset()
        torch.compiler.cudagraph_mark_step_begin()
        # Inductor begins once the blocks have their graphs.
        loss = (compiled if step > 2 else loss_of)(model(inputs(1024)))
        # Inductor tunes the loss's sum by the clock, so only the gradients repeat their bits.
        return finish(model, loss.clone())["gradients"]

    compiled = torch.compile(loss_of, mode="reduce-overhead")
    try:
        assert_replayed(assert_same_bits(Headless(), script, steps=9))
    finally:
        torch.compiler.reset()


def test_a_thread_that_imported_only_cuda():
    """A monitor whose file says `from torch import cuda`."""
    errors, stop = [], threading.Event()
    namespace = {"__name__": "monitor", "cuda": getattr(torch, DEVICE), "sleep": time.sleep}
    source = (
        "def watch(stop, errors):\n"
        "    while not stop.is_set():\n"
        "        try:\n"
        "            cuda.synchronize()\n"
        "        except RuntimeError as error:\n"
        "            errors.append(str(error)[:80])\n"
        "        sleep(0.0005)\n"
    )
    exec(source, namespace)
    thread = threading.Thread(target=namespace["watch"], args=(stop, errors))
    thread.start()
    try:
        model = assert_same_bits(Tower())
    finally:
        stop.set()
        thread.join()
    assert not errors
    assert_refused(model, ReplayReason.OTHER_THREAD)


@needs_gpu
def test_two_pools_a_profiler_a_prefetch_stream_and_emptied_caches(replayed):
    side = torch.cuda.Stream()

    def script(pair, step):
        with torch.cuda.stream(side):
            x = torch.full((2, 8, WIDTH), step / 8, device=DEVICE)
        torch.cuda.current_stream().wait_stream(side)
        x.record_stream(torch.cuda.current_stream())
        with torch.profiler.profile() if step in (2, 5) else contextlib.nullcontext():
            with autocast():
                loss = pair["a"](x) + pair["b"](x)
            if step == 4:
                pair["c"].cpu()
            elif step < 4:
                loss = loss + pair["c"](x)
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
            return finish(pair, loss)

    pair = nn.ModuleDict({"a": Tower(reentrant=None), "b": Tower(), "c": Tower(reentrant=None)})
    assert_same_bits(pair, script, steps=7)
    assert replayed
