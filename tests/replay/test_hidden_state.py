"""State and branches that are hard to see from a block's attributes and its first calls."""

import copy
import functools
import gc
import types
import weakref

import pytest
import torch
from torch import nn

import normswap
from normswap.replay import runner
from normswap.replay.reasons import ReplayReason
from tests.replay.support import (
    WIDTH,
    Block,
    Tower,
    assert_refused,
    assert_same_bits,
    finish,
    inputs,
    plain_step,
    reasons,
    replays,
)
from tests.replay.test_busy import by_default, declining, step_at
from tests.support import DEVICE, needs_gpu


class Reading(Block):
    def extra(self, h):
        return h * self.read()


def changes_at_step_four(read, write):
    def prepare(model):
        for layer in model.layers:
            layer.read = read
        return model

    def script(model, step):
        if step in (0, 4):
            write(1.0 if step < 4 else 0.5)
        return plain_step(model, step)

    assert_same_bits(Tower(Reading, reentrant=None), script, 6, prepare)


def test_a_module_setting_that_is_read_by_getattr():
    settings = types.ModuleType("job_settings")
    changes_at_step_four(
        lambda: getattr(settings, "SCALE", 1.0), lambda v: setattr(settings, "SCALE", v)
    )


def test_a_module_setting_that_is_first_defined_later():
    settings = types.ModuleType("job_settings")

    def write(value):
        vars(settings).pop("SCALE", None) if value == 1 else setattr(settings, "SCALE", value)

    changes_at_step_four(lambda: settings.SCALE if hasattr(settings, "SCALE") else 1.0, write)


@pytest.mark.parametrize("base", [dict, list])
def test_an_attribute_of_a_subclass_of_a_container(base):
    class Config(base):
        pass

    config = Config()
    changes_at_step_four(lambda: config.scale, lambda v: setattr(config, "scale", v))


def test_a_pydantic_config_that_validates_assignments():
    """It gives the object a new `__dict__`."""
    pydantic = pytest.importorskip("pydantic")

    class Config(pydantic.BaseModel, validate_assignment=True):
        scale: float = 1.0

    config = Config()
    changes_at_step_four(lambda: config.scale, lambda v: setattr(config, "scale", v))


def test_an_object_that_is_given_another_dict():
    class Config:
        pass

    config = Config()
    changes_at_step_four(lambda: config.scale, lambda v: setattr(config, "__dict__", {"scale": v}))


def test_a_block_that_anneals_by_the_schedulers_step():
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=1.0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)

    def write(value):
        scheduler.last_epoch = 0
        if value != 1:
            optimizer.step()
            scheduler.step()

    changes_at_step_four(lambda: 1 / (1 + scheduler.last_epoch), write)


@pytest.mark.parametrize("kind", ["read-only view", "bound get"])
def test_a_setting_behind_a_builtin_object(kind):
    table = {"scale": 1.0}
    view, get = types.MappingProxyType(table), table.get
    read = {"read-only view": lambda: view["scale"], "bound get": lambda: get("scale")}[kind]
    changes_at_step_four(read, lambda v: table.update(scale=v))


@pytest.mark.parametrize("kind", ["autograd function", "property", "no_grad"])
def test_a_closure_of_a_wrapped_function(kind):
    state = {"scale": 1.0}

    class Reversal(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            return h.clone()

        @staticmethod
        def backward(ctx, gradient):
            return -state["scale"] * gradient

    @torch.no_grad()
    def scale():
        return state["scale"]

    class ByFunction(Block):
        def extra(self, h):
            return Reversal.apply(h)

    class ByProperty(Block):
        @property
        def scale(self):
            return state["scale"]

        def extra(self, h):
            return h * self.scale

    class ByDecorated(Block):
        def extra(self, h):
            return h * scale()

    def script(model, step):
        state["scale"] = 1.0 if step < 4 else 0.5
        return plain_step(model, step)

    block = {"autograd function": ByFunction, "property": ByProperty, "no_grad": ByDecorated}[kind]
    assert_same_bits(Tower(block, reentrant=None), script, 6)


@pytest.mark.parametrize("name", ["__code__", "__defaults__"])
def test_a_function_that_a_notebook_reloads(name):
    """`%autoreload` updates a function in place, so that `from lib import f` follows the file."""

    def before(scale=1.0):
        return scale

    def after(scale=0.5):
        return scale / 4

    def read(scale=1.0):
        return scale

    changes_at_step_four(
        read, lambda v: setattr(read, name, getattr(before if v == 1 else after, name))
    )


# A branch that only some blocks take, for some shapes.


class LocalOnOddLayers(Block):
    """As a sliding window, it matters only to the odd layers, and only for long inputs."""

    def extra(self, h):
        return self.local(h) if self.index % 2 and h.shape[1] > 10 else h


def longer_from_step_four(model, step):
    return finish(model, model(inputs(8 if step < 4 else 12)))


def test_a_later_sibling_that_borrows_a_weight_for_long_inputs():
    class Borrows(LocalOnOddLayers):
        def local(self, h):
            return h * self.borrowed[0]

    model = Tower(Borrows, reentrant=True)
    model.gain = nn.Parameter(torch.ones(2 * WIDTH, device=DEVICE))
    for layer in model.layers:
        layer.borrowed = [model.gain]
    assert_same_bits(model, longer_from_step_four, 8)


@needs_gpu
@pytest.mark.parametrize("kind", ["scalar", "draw", "cached"])
def test_a_later_sibling_that_reads_the_host_for_long_inputs(kind):
    scale = torch.ones(())
    window = functools.cache(lambda length: torch.arange(length, device=DEVICE).cos()[:, None])

    class Reads(LocalOnOddLayers):
        def local(self, h):
            if kind == "cached":
                return h * window(h.shape[1])
            return h * (scale if kind == "scalar" else torch.rand(()))

    def script(model, step):
        scale.fill_(1 / (1 + step))
        if step == 5:
            window.cache_clear()
        return longer_from_step_four(model, step)

    assert_same_bits(Tower(Reads, reentrant=None), script, 9)


def test_a_fourier_transform():
    class Fourier(Block):
        def extra(self, h):
            return torch.fft.fft(h, dim=1).real / 8

    assert_refused(assert_same_bits(Tower(Fourier)), ReplayReason.FFT)


def test_an_empty_first_batch():
    def script(model, step):
        model(inputs(0))
        if replays(model):
            assert "ZeroDivision" not in " ".join(reasons(model))
        return 0

    assert_same_bits(Tower(reentrant=None), script, 1)


# Weights that go and come back, and verdicts that outlive their cause.


@pytest.mark.parametrize("when", [2, pytest.param(4, marks=needs_gpu)])
def test_a_weight_that_comes_back_at_its_old_address(when):
    """As after `.cpu()` and `.cuda()`, when the caching allocator hands out the same block.

    The stand-in's graphs keep the old storage, so on a CPU it has to go before the capture.
    """
    memory = torch.randn(2 * WIDTH, device=DEVICE)

    def script(model, step):
        if step == 0:
            memory.fill_(0.5)
        if step in (0, when):
            model.layers[1].up.bias.data = torch.from_dlpack(memory)
        return plain_step(model, step)

    assert_same_bits(Tower(reentrant=None), script, 7)


@pytest.mark.parametrize("history", ["no gain", "evaluated before"])
def test_weights_that_are_replaced_for_inference_are_freed(history):
    if history == "no gain":
        model = declining()
    else:
        model = normswap.patch(Tower(), replay=True)
        for step in range(4):
            plain_step(model, step)
        with torch.no_grad():
            model(inputs())
    weight = weakref.ref(model.layers[1].up.weight)
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    with torch.no_grad():
        for _ in range(50):
            model.eval()(inputs())
    gc.collect()
    assert weight() is None


def test_replay_that_is_asked_for_after_the_default_has_declined():
    model = normswap.patch(declining(), replay=True)
    for _ in range(5):
        step_at(model, 16, True)
    assert reasons(model) == [""] * 3


# Code that tells an alias from its tensor.


class Scaled(nn.Parameter):
    pass


@pytest.mark.parametrize("kind", ["table by weight", "subclass", "argument is a buffer"])
def test_a_block_that_tells_an_alias_from_its_tensor(kind):
    class Tells(Block):
        def extra(self, h, shift):
            if kind == "table by weight":
                mask = self.masks.get(self.up.weight)
                return h if mask is None else h * mask
            if kind == "subclass":
                return h / 2 if isinstance(self.up.weight, Scaled) else h
            return h if shift is self.default else h + shift

    default = torch.ones(2 * WIDTH, device=DEVICE)

    def prepare(model):
        for layer in model.layers:
            if kind == "subclass":
                layer.up.weight = Scaled(layer.up.weight.data)
            layer.masks = {layer.up.weight: (torch.arange(2 * WIDTH, device=DEVICE) % 2).float()}
            layer.default = default
        return model

    def script(model, step):
        return finish(model, model(inputs(), shift=default))

    assert_same_bits(Tower(Tells, reentrant=None), script, 4, prepare)


def test_a_trial_that_is_taken_back_leaves_the_users_new_list_in_place():
    class Logs(Block):
        def extra(self, h):
            if h.shape[1] > 10:
                self.maps.append(h.detach())
            return h

    def script(model, step):
        maps = []
        for layer in model.layers:
            layer.maps = maps
        finish(model, model(inputs(8 if step < 4 else 12)))
        return [layer.maps is maps for layer in model.layers], list(maps)

    assert_same_bits(Tower(Logs, reentrant=None), script, 6)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_child_that_is_put_into_evaluation():
    def prepare(model):
        for layer in model.layers:
            layer.drop = torch.jit.script(layer.drop)
        return model

    def script(model, step):
        model.layers[1].drop.train(step < 4)
        return plain_step(model, step)

    assert_same_bits(Tower(reentrant=None), script, 6, prepare)


# Between a forward and its backward.


def test_a_weight_that_is_replaced_before_a_reentrant_backward():
    def script(model, step):
        loss, up = model(inputs()), model.layers[1].up
        if step == 4:
            up.weight = nn.Parameter(up.weight.data * 2)
        return finish(model, loss)

    assert_same_bits(Tower(reentrant=True), script, 5)


# A setting on a schedule, with accumulation.


def scheduled(model, steps, accumulation=4):
    for step in range(steps):
        for layer in model.layers:
            layer.drop.p = 0.1 + step / 1e4
        for _ in range(accumulation):
            model(inputs()).backward()
    return model


def test_a_schedule_does_not_cost_a_check_and_a_capture_in_each_step(monkeypatch):
    checks, check = [], runner.Verification.check
    monkeypatch.setattr(runner.Verification, "check", lambda *a: checks.append(1) or check(*a))
    scheduled(by_default(normswap.patch(Tower(depth=2), replay=True)), 30)
    assert len(checks) / 2 <= 10


def test_replay_comes_back_after_a_schedule_has_ended(monkeypatch):
    # 12 captures instead of 192, to keep it short.
    monkeypatch.setattr(runner, "MOST_GRAPHS", 3)
    model = scheduled(by_default(normswap.patch(Tower(depth=2), replay=True)), 22)
    for _ in range(200):
        model(inputs()).backward()
    assert reasons(model) == [""] * 2
