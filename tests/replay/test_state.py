"""Weights and settings that a block reaches by another way than `module.name`."""

import contextlib
import functools
import itertools
import os
import sys
import types
import weakref

import numpy
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from normswap.reasons import Reason
from normswap.replay.reasons import ReplayReason
from tests.replay.support import (
    WIDTH,
    Block,
    Tower,
    assert_refused,
    assert_replayed,
    assert_same_bits,
    autocast,
    finish,
    inputs,
    plain_step,
    reasons,
)
from tests.support import DEVICE, needs_gpu


class Listed(Block):
    def __init__(self, index):
        super().__init__(index)
        self.gain = nn.Parameter(torch.ones(2 * WIDTH))

    def extra(self, h):
        return h * next(self.parameters())


class Borrowing(Block):
    def extra(self, h):
        return h * self.borrowed[0]


class Lending(Tower):
    def __init__(self, reentrant):
        super().__init__(Borrowing, reentrant=reentrant)
        self.gain = nn.Parameter(torch.ones(2 * WIDTH, device=DEVICE))
        for layer in self.layers:
            layer.borrowed = [self.gain]


@pytest.mark.parametrize("make", [functools.partial(Tower, Listed), Lending], ids=["own", "shared"])
def test_reentrant_block_with_a_weight_that_gets_no_alias(make):
    assert_refused(assert_same_bits(make(reentrant=True)), ReplayReason.OUTSIDE_TENSOR)


class Normed(Block):
    def __init__(self, index):
        super().__init__(index)
        parametrizations.weight_norm(self.up)


@pytest.mark.parametrize("start", [0, 4])
def test_parametrize_cached(start):
    def script(model, step):
        with parametrize.cached() if step >= start else contextlib.nullcontext():
            loss = model(inputs()) + (model(inputs()) if start else 0)
        return finish(model, loss)

    model = assert_same_bits(Tower(Normed, reentrant=None), script, steps=7)
    assert_refused(model, Reason.MODE("of `parametrize.cached`"))


class Reading(Block):
    def extra(self, h):
        return h * self.read(self)


def _local_import(block):
    import job_settings

    return job_settings.scale


@pytest.mark.parametrize(
    "kind",
    ["weakref", "local_import", "module_attribute", "numpy", "environ", "tolist", "iterator"],
)
def test_a_setting_that_changes_at_step_four(kind, monkeypatch):
    settings = types.ModuleType("job_settings")
    monkeypatch.setitem(sys.modules, "job_settings", settings)
    monkeypatch.setenv("JOB_SCALE", "1")
    array, host = numpy.ones(1), torch.ones(1)
    read = {
        "weakref": lambda block: block.source().scale,
        "local_import": _local_import,
        "module_attribute": lambda block: block.source.scale,
        "numpy": lambda block: float(block.source[0]),
        "environ": lambda block: float(os.environ["JOB_SCALE"]),
        "tolist": lambda block: block.source.tolist()[0],
        "iterator": lambda block: next(block.source),
    }[kind]

    def prepare(model):
        sources = {"weakref": weakref.ref(model), "module_attribute": settings}
        sources |= {"numpy": array, "tolist": host}
        for layer in model.layers:
            schedule = itertools.chain([1.0] * 12, itertools.repeat(0.5))
            layer.read, layer.source = read, schedule if kind == "iterator" else sources.get(kind)
        return model

    def script(model, step):
        scale = 1.0 if step < 4 else 0.5
        model.scale = settings.scale = array[0] = host[0] = scale
        os.environ["JOB_SCALE"] = str(scale)
        return plain_step(model, step)

    steps = 14 if kind == "iterator" else 8
    model = assert_same_bits(Tower(Reading, reentrant=None), script, steps, prepare)
    refusals = {
        "tolist": ReplayReason.WAITS("`tolist`"),
        "iterator": ReplayReason.TOO_MUCH_STATE("a `chain`"),
    }
    assert set(reasons(model)) == {str(refusals.get(kind, ""))}


@functools.lru_cache(maxsize=1)
def table(length):
    return torch.arange(length, device=DEVICE).float().cos()[:, None]


class Tabled(Block):
    def extra(self, h):
        return h * table(h.shape[1])


def test_a_table_that_an_lru_cache_evicts():
    """The audit sees it being made, and the graph then reads it at a fixed address."""

    def script(model, step):
        table.cache_clear()
        litter = [torch.full((128,), 7.0, device=DEVICE) for _ in range(2000)]
        result = plain_step(model, step)
        del litter
        return result

    class Mixed(Tower):
        def __init__(self):
            super().__init__(reentrant=None)
            self.layers[0] = Tabled(0).to(DEVICE)

    model = assert_same_bits(Mixed(), script, steps=6)
    assert reasons(model) == [str(ReplayReason.KEEPS_TENSOR), "", ""]


class Uploading(Block):
    def extra(self, h):
        gain = torch.linspace(0.5, 1.5, 2 * WIDTH)
        gain = gain.pin_memory() if self.pins else gain
        return h * gain.to(h.device, non_blocking=True)


@needs_gpu
@pytest.mark.parametrize("pins", [False, True], ids=["pageable", "pinned"])
def test_an_upload_of_a_host_tensor_is_refused(pins, monkeypatch):
    monkeypatch.setattr(Uploading, "pins", pins, raising=False)

    def script(model, step):
        litter = [torch.full((2 * WIDTH,), 7.0, pin_memory=pins) for _ in range(200)]
        result = plain_step(model, step)
        del litter
        return result

    model = assert_same_bits(Tower(Uploading, reentrant=None), script, steps=6)
    assert_refused(model, ReplayReason.OTHER_DEVICE("cpu"))


@needs_gpu
def test_a_generator_state_that_is_swapped_in(replayed):
    """As the RNG trackers of Megatron and Transformer Engine do."""
    generator = torch.cuda.default_generators[0]

    def script(model, step):
        if step < 4:
            return plain_step(model, step)
        own = generator.graphsafe_get_state()
        generator.graphsafe_set_state(torch.Generator("cuda").manual_seed(step))
        try:
            return plain_step(model, step)
        finally:
            generator.graphsafe_set_state(own)

    assert_same_bits(Tower(), script, steps=6)
    assert replayed


@needs_gpu
def test_tf32_by_the_old_flag_around_the_forward_only(replayed):
    def script(model, step):
        torch.backends.cuda.matmul.allow_tf32 = True
        try:
            loss = model(inputs(64))
        finally:
            torch.backends.cuda.matmul.allow_tf32 = False
        return finish(model, loss), torch.backends.cuda.matmul.allow_tf32

    assert_same_bits(Tower(reentrant=None), script)
    assert replayed


class Settings:
    def get(self):
        return self.scale


@pytest.mark.parametrize("kind", ["dictionary", "method"])
def test_a_setting_behind_another_kind_of_weak_reference(kind):
    settings = Settings()
    source, read = {
        "dictionary": (weakref.WeakValueDictionary(a=settings), lambda b: b.source["a"].scale),
        "method": (weakref.WeakMethod(settings.get), lambda b: b.source()()),
    }[kind]

    def prepare(model):
        for layer in model.layers:
            layer.source, layer.read = source, read
        return model

    def script(model, step):
        settings.scale = 1.0 if step < 4 else 0.5
        return plain_step(model, step)

    assert_replayed(assert_same_bits(Tower(Reading), script, 7, prepare))


def test_an_array_that_changes_before_a_recomputation():
    scale = numpy.ones(1)

    class Scaled(Block):
        def extra(self, h):
            return h * float(scale[0])

    def script(model, step):
        scale[0] = 1
        loss = model(inputs())
        scale[0] = 3
        with autocast(step == 4):
            return finish(model, loss), scale.item()

    model = assert_same_bits(Tower(Scaled, reentrant=None), script)
    assert_refused(model, ReplayReason.EAGER_BACKWARD)
