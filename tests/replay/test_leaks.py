"""What a job frees without replay, it frees with it."""

import contextlib
import copy
import gc
import threading
import weakref

import pytest
import torch

import normswap
from normswap.blocks.following import no_collections
from normswap.replay import interruptions
from tests.replay.support import (
    Bare,
    Tower,
    inputs,
    language_step,
    llama,
    tokens,
    trained,
)
from tests.support import needs_gpu


@pytest.mark.parametrize("backward", ["no_backward", "retain_graph"])
def test_a_forward_with_the_default_cache_is_freed(backward, replayed):
    alive = {}
    for replay in (False, True):
        model, caches = normswap.patch(llama(), replay=replay), []
        for _ in range(6):
            ids = tokens()
            output = model(ids, labels=ids)
            if backward == "retain_graph":
                output.loss.backward(retain_graph=True)
            caches.append(weakref.ref(output.past_key_values))
            del output
        normswap.unpatch(model)
        del model
        gc.collect()
        alive[replay] = sum(cache() is not None for cache in caches)
    assert replayed
    assert alive[True] == alive[False] == 0


@pytest.mark.exhaustive
def test_a_step_that_ran_out_of_memory_is_freed(replayed):
    for replay in (False, True):
        model, caches = normswap.patch(llama(), replay=replay), []
        for _ in range(4):
            language_step(model)

        def fail(module, args, output, caches=caches):
            caches.append(weakref.ref(output.past_key_values))
            raise torch.OutOfMemoryError

        with model.model.register_forward_hook(fail), contextlib.suppress(torch.OutOfMemoryError):
            language_step(model)
        language_step(model)
        gc.collect()
        assert caches[0]() is None, replay
    assert replayed


@pytest.mark.parametrize("how", ["meta", "assign"])
def test_weights_that_are_replaced_are_freed_by_unpatch_or_an_evaluation(how, replayed):
    alive = {}
    for replay in (False, True):
        model = trained(normswap.patch(Tower(), replay=replay), 4)
        old = [weakref.ref(p.untyped_storage()) for p in model.parameters()]
        if how == "meta":
            normswap.unpatch(model.to("meta"))
        else:
            model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
            with torch.no_grad():
                model(inputs())
        gc.collect()
        alive[replay] = sum(storage() is not None for storage in old)
    assert replayed
    assert alive[True] == alive[False]


class Accumulating(Tower):
    def forward(self, x):
        x = self.stem(x).clone()
        for layer in self.layers:
            x += layer(x)
        self.last = weakref.ref(x)
        return x.square().mean()


class Branch(Bare):
    def forward(self, x):
        return self.down(self.up(x.tanh()))


def test_a_residual_that_is_added_in_place_is_freed(replayed):
    for replay in (False, True):
        model = trained(normswap.patch(Accumulating(Branch, reentrant=None), replay=replay), 4)
        model(inputs())
        gc.collect()
        assert model.last() is None, replay
    assert replayed


def test_looking_for_other_threads_keeps_no_tensor_of_the_pass():
    def look():
        hidden = inputs()
        interruptions.thread_using_torch()
        return weakref.ref(hidden)

    stop = threading.Event()
    thread = threading.Thread(target=stop.wait)
    thread.start()
    try:
        with no_collections():
            assert look()() is None
    finally:
        stop.set()
        thread.join()


class Collecting(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        gc.collect()
        return torch.ones(2)


@needs_gpu
def test_a_forked_worker_collects_an_earlier_model(replayed):
    """As in a sweep, where the last trial's model is garbage when the next loader forks."""
    model = trained(normswap.patch(Tower(), replay=True), 4)
    model.cycle = [model]
    gc.disable()
    try:
        del model
        loader = torch.utils.data.DataLoader(
            Collecting(), num_workers=1, multiprocessing_context="fork", timeout=20
        )
        assert len(list(loader)) == 2
    finally:
        gc.enable()
    assert replayed
