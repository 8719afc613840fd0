"""A formula is trusted only while all that it depends on is the same, and probing changes nothing."""

import copy
import functools
import gc
import itertools
import os
import random
import types
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import normswap
from tests.models import backends
from tests.support import DEVICE, randn

EPS = 1e-6
COUNT = 0


def rms(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


class Settings:
    eps = 1e-6

    @property
    def doubled(self):
        return 2 * self.eps


def module_of(forward, **attributes):
    module = type("Norm", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def with_closure():
    eps = 1e-6
    return lambda s, x: rms(x, eps)


def nested():
    return types.SimpleNamespace(inner=types.SimpleNamespace(eps=1e-6), table={"eps": [1e-6]})


DEPENDENCIES = {
    "a nested attribute": (
        lambda s, x: rms(x, s.config.inner.eps),
        lambda m, p: p.setattr(m.config.inner, "eps", 0.5),
    ),
    "a list in a dict": (
        lambda s, x: rms(x, s.config.table["eps"][0]),
        lambda m, p: m.config.table["eps"].insert(0, 0.5),
    ),
    "a missing key": (
        lambda s, x: rms(x, s.config.table.get("other", 1e-6)),
        lambda m, p: m.config.table.update(other=0.5),
    ),
    "a property": (
        lambda s, x: rms(x, s.settings.doubled),
        lambda m, p: p.setattr(Settings, "eps", 0.5),
    ),
    "a class's attribute": (
        lambda s, x: rms(x, Settings.eps),
        lambda m, p: p.setattr(Settings, "eps", 0.5),
    ),
    "a global": (lambda s, x: rms(x, EPS), lambda m, p: p.setitem(globals(), "EPS", 0.5)),
    "a helper": (lambda s, x: rms(x), lambda m, p: p.setitem(globals(), "rms", torch.tanh)),
    "a helper's default": (
        lambda s, x: rms(x),
        lambda m, p: p.setattr(rms, "__defaults__", (0.5,)),
    ),
    "a helper's code": (
        lambda s, x: rms(x),
        lambda m, p: p.setattr(rms, "__code__", (lambda x, eps: x + eps).__code__),
    ),
    "a library function": (
        lambda s, x: F.rms_norm(x, (16,)),
        lambda m, p: p.setattr(F, "rms_norm", lambda x, shape: F.layer_norm(x, shape)),
    ),
    "a partial": (lambda s, x: s.partial(x), lambda m, p: m.partial.keywords.update(eps=0.5)),
    "a closure": (
        with_closure(),
        lambda m, p: p.setattr(type(m).__mro__[2].forward.__closure__[0], "cell_contents", 0.5),
    ),
    "a child": (lambda s, x: s.child(rms(x)), lambda m, p: p.setattr(m, "child", nn.Tanh())),
    "a child's hook": (
        lambda s, x: s.child(rms(x)),
        lambda m, p: m.child.register_forward_hook(lambda _, a, y: -y),
    ),
    "a number turned tensor": (
        lambda s, x: rms(x, s.eps),
        lambda m, p: p.setattr(m, "eps", torch.full((16,), 0.5, device=DEVICE)),
    ),
}


@pytest.mark.parametrize("name", DEPENDENCIES)
def test_a_later_change_takes_effect(name, monkeypatch):
    forward, change = DEPENDENCIES[name]
    settings = {
        "config": nested(),
        "settings": Settings(),
        "partial": functools.partial(rms, eps=1e-6),
    }
    norm, x = (
        module_of(forward, **settings, child=nn.Identity(), eps=1e-6, width=16),
        randn(4, 16) + 1,
    )
    before = normswap.patch(norm, kernel="triton", strict=True)(x)
    assert backends(norm) == {"triton"}
    change(norm, monkeypatch)
    torch.testing.assert_close(norm(x), forward(norm, x))
    assert not torch.allclose(norm(x), before)


def test_siblings_that_differ_only_in_a_branch_that_the_probe_did_not_take():
    first = module_of(
        lambda s, x: rms(x, s.wide_eps if x.dtype == torch.float64 else 1e-6), wide_eps=1e-6
    )
    stock = nn.ModuleList([first, copy.deepcopy(first)])
    stock[1].wide_eps = 0.5
    ours, x = normswap.patch(copy.deepcopy(stock), kernel="triton"), randn(4, 16).double()
    for _ in range(2):
        torch.testing.assert_close([norm(x) for norm in ours], [norm(x) for norm in stock])
    assert backends(ours) == {"triton"}


def counts_globally(self, x):
    global COUNT
    COUNT += 1
    return rms(x)


EFFECTS = {
    "a global": counts_globally,
    "nested state": lambda s, x: (setattr(s.config.inner, "eps", 1.0), rms(x))[1],
    "a nested list": lambda s, x: (s.config.table["eps"].append(1), rms(x))[1],
    "an iterator": lambda s, x: rms(x, 1e-6 + 0 * next(s.counter)),
    "its own generator": lambda s, x: rms(x, 1e-6 + 0 * s.random.random()),
    "torch's generator": lambda s, x: rms(x) + 0 * torch.randn(1, generator=s.generator),
    "the seed": lambda s, x: (torch.manual_seed(5), rms(x))[1],
    "a stranger's tensor": lambda s, x: (s.tensors[0].clamp_(max=0), rms(x))[1],
    "the environment": lambda s, x: (os.environ.setdefault("NORMSWAP_PROBED", "1"), rms(x))[1],
    "a warning filter": lambda s, x: (warnings.simplefilter("ignore"), rms(x))[1],
}


@pytest.mark.parametrize("name", EFFECTS)
def test_probing_has_no_effect_and_such_a_module_is_not_swapped(name):
    state = {"config": nested(), "counter": itertools.count(), "random": random.Random(0)}
    module = module_of(EFFECTS[name], **state, generator=torch.Generator(), tensors=[torch.ones(2)])

    def picture():
        generators = [g.get_state().tolist() for g in (module.generator, torch.default_generator)]
        process = (COUNT, dict(os.environ), list(warnings.filters), random.getstate())
        return repr(
            (
                module.config,
                module.counter,
                module.random.getstate(),
                module.tensors,
                generators,
                process,
            )
        )

    normswap.patch(nn.LayerNorm(8))
    before = picture()
    report = normswap.report(normswap.patch(nn.Sequential(module, nn.LayerNorm(8))))
    assert picture() == before
    assert [entry.name for entry in report.swapped] == ["1"]


def test_nothing_keeps_a_model_alive_or_leaks_tensors():
    def tensors():
        gc.collect()
        return sum(type(one) is torch.Tensor for one in gc.get_objects())

    def use(eps):
        model = nn.Sequential(nn.LayerNorm(16, eps), nn.Linear(16, 16)).to(DEVICE)
        model.append(module_of(lambda s, x: rms(x, s.of()), of=lambda: model[0].eps))
        with torch.autocast(DEVICE, torch.bfloat16):
            normswap.patch(model, kernel="triton")(randn(3, 16)).sum().backward()
        assert backends(model) == {"triton"}
        return weakref.ref(model[1].weight)

    use(0.1)
    before, weights = tensors(), [use(eps) for eps in (0.2, 0.3)]
    assert tensors() == before
    assert [weight() for weight in weights] == [None, None]


def test_a_forward_with_annotations_that_cannot_be_evaluated():
    def forward(self, x: "Missing") -> "Missing":  # noqa: F821
        return rms(x)

    assert normswap.report(normswap.patch(module_of(forward))).swapped
