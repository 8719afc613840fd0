"""Arguments and results that are more than a tensor's values."""

import array
import collections
import types

import numpy
import pytest
import torch
import transformers
from torch import nn

import normswap
from normswap.blocks.arguments import ArgumentReason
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
    in_every_mode,
    inputs,
    llama,
    tokens,
    with_and_without_checkpoints,
)
from tests.support import DEVICE


class ByTask(Block):
    def extra(self, h, task):
        return h * 2 if task == 1 else h


class ByFunction(Block):
    def extra(self, h, task):
        return h * 2 if task is torch.relu else h


@pytest.mark.parametrize(
    ("block", "task"), [(ByTask, numpy.int64(1)), (ByFunction, torch.relu)], ids=["eq", "is"]
)
def test_an_argument_that_is_only_compared(block, task):
    model = assert_same_bits(Tower(block), lambda m, _: finish(m, m(inputs(), task=task)))
    assert_refused(model, ArgumentReason.USES_OBJECT)


class Tagged(Block):
    def extra(self, h, mask):
        return h * mask * mask.strength


def test_an_attribute_of_a_tensor_argument():
    def script(model, step):
        mask = torch.ones(2 * WIDTH, device=DEVICE)
        mask.strength = 1.0 if step < 4 else 0.5
        return finish(model, model(inputs(), mask=mask))

    assert_replayed(assert_same_bits(Tower(Tagged), script, steps=6))


class Marking(Block):
    def forward(self, x):
        y = super().forward(x)
        y.layer = self.index
        return y


class Unmarking(Tower):
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            assert x.layer == layer.index
        return x.square().mean()


@with_and_without_checkpoints
def test_an_attribute_of_a_tensor_argument_that_changes_before_the_backward(reentrant):
    class Reads(Block):
        def extra(self, h, bias):
            return (h * bias.scale + bias).sin()

    def script(model, step):
        bias = torch.ones(2 * WIDTH, device=DEVICE)
        bias.scale = 2.0
        loss = model(inputs(), bias=bias)
        bias.scale += step >= 4
        return finish(model, loss)

    assert_same_bits(Tower(Reads, reentrant=reentrant), script, steps=6)


@pytest.mark.parametrize("make", [bytearray, lambda values: array.array("b", values)])
def test_raw_bytes_that_change_in_place(make):
    class Reads(Block):
        def __init__(self, index):
            super().__init__(index)
            self.scales = make([1])

        def extra(self, h):
            return h * self.scales[0]

    def script(model, step):
        model.layers[1].scales[0] = 1 + (step >= 4)
        return finish(model, model(inputs()))

    assert_refused(assert_same_bits(Tower(Reads), script, steps=6), ReplayReason.TOO_MUCH_STATE)


def test_an_attribute_of_a_result():
    assert_refused(assert_same_bits(Unmarking(Marking, reentrant=None)), ReplayReason.CHANGES_STATE)


class TwoStreams(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, image, text):
        return self.image(image).tanh(), self.text(text).tanh()


class Joined(TwoStreams):
    def forward(self, image, text):
        shared = image + text
        return self.image(shared).tanh(), self.text(shared).tanh()


class Dual(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.layers = nn.ModuleList(block() for _ in range(2))
        self.to(DEVICE)

    def forward(self, image, text):
        for layer in self.layers:
            image, text = layer(image, text)
        return image.square().mean(), text.square().mean()


def test_gradient_hooks_on_weights_behind_an_unused_output():
    def clip(model):
        for parameter in model.parameters():
            parameter.register_hook(lambda gradient: gradient.clamp(-1, 1))
        return model

    def script(model, step):
        return finish(model, model(inputs().requires_grad_(), inputs())[0])

    assert_refused(
        assert_same_bits(Dual(Joined), script, prepare=clip), ReplayReason.HOOKED("a weight")
    )


def test_a_backward_for_each_of_two_independent_outputs():
    def script(model, step):
        first, second = model(inputs(), inputs())
        first.backward()
        return finish(model, second)

    assert_refused(assert_same_bits(Dual(TwoStreams), script), ReplayReason.INDEPENDENT)


def test_the_report_for_a_block_that_is_given_a_filled_cache():
    """As in prefix tuning."""
    model = normswap.patch(llama(), replay=True)
    for _ in range(5):
        with torch.no_grad():
            cache = model(tokens(), use_cache=True).past_key_values
        ids = tokens(4)
        finish(model, model(ids, labels=ids, past_key_values=cache).loss)
    assert_refused(model, ArgumentReason.USES_OBJECT("filled cache"))


@pytest.mark.exhaustive
def test_a_prefix_whose_cache_gets_gradients(replayed):
    def script(model, step):
        cache, ids = model(tokens(), use_cache=True).past_key_values, tokens(4)
        return finish(model, model(ids, labels=ids, past_key_values=cache).loss)

    assert_same_bits(llama(), script, steps=7)
    assert replayed


def cached_step(model, step):
    return finish(model, model(inputs(), cache=transformers.DynamicCache()))


def test_a_block_that_updates_its_cache_twice():
    class Twice(Block):
        def extra(self, h, cache):
            cache.update(h[:, None], h[:, None].sin(), self.index)
            keys, values = cache.update(h[:, None].cos(), 2 * h[:, None], self.index)
            return h + (keys * values).mean(2)

    model = assert_same_bits(Tower(Twice, reentrant=None), cached_step)
    assert_refused(model, ArgumentReason.USES_OBJECT("filled cache"))


def test_cached_values_of_a_narrower_dtype_than_their_keys():
    """As under autocast. Older releases of transformers return both in the keys' dtype."""

    class Mixed(Block):
        def extra(self, h, cache):
            keys, values = cache.update(h[:, None], h[:, None].bfloat16(), self.index)
            return (keys + values.sin())[:, 0]

    assert_replayed(assert_same_bits(Tower(Mixed, reentrant=None), cached_step))


def test_a_block_that_catches_every_error_in_reading_an_object():
    class Forgiving(Block):
        def extra(self, h, options):
            try:
                return h * options.scale
            except Exception:
                return h

    def script(model, step):
        return finish(model, model(inputs(), options=types.SimpleNamespace(scale=2.0)))

    model = assert_same_bits(Tower(Forgiving), script)
    assert_refused(model, ArgumentReason.USES_OBJECT("SimpleNamespace"))


@pytest.mark.sampled(3)
@in_every_mode
def test_what_blocks_store_in_a_mapping_gets_gradients_in_some_steps(reentrant, replayed):
    class Stores(Block):
        def extra(self, h, store):
            store[self.index] = h.sin()
            return h

    def script(model, step):
        loss = model(inputs(), store=(store := collections.OrderedDict()))
        stored = [t.detach() for t in store.values()]
        return stored, finish(model, loss + store[1].mean() if step % 4 else loss)

    assert_same_bits(Tower(Stores, reentrant=reentrant), script, steps=8)
    assert replayed


@pytest.mark.parametrize("requires_grad", [False, True])
def test_an_unsaved_input_that_is_overwritten_before_a_recomputation(requires_grad):
    class Shifted(Block):
        def extra(self, h, shift):
            return (h + shift).sin() * shift.strength

    def script(model, step):
        shift = torch.ones(2 * WIDTH, device=DEVICE, requires_grad=requires_grad).clone()
        shift.strength = 0.5
        loss = model(inputs(), shift=shift)
        shift.zero_()
        with autocast(step == 4):
            return finish(model, loss)

    model = assert_same_bits(Tower(Shifted, reentrant=None), script)
    assert_refused(model, ReplayReason.EAGER_BACKWARD)
