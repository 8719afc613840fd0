"""A patched module is found by class wherever the stock one is."""

import abc
import copy
import functools
import pickle
import typing
from math import sqrt

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import normswap
from tests.blocks import RMS, PreNorm
from tests.models import backends, pair
from tests.support import DEVICE, randn

LOOKUPS = {
    "equality": lambda module, cls: type(module) == cls and cls == module.__class__,  # noqa: E721
    "a table": lambda module, cls: {cls: True}.get(type(module)),
    "a list": lambda module, cls: type(module) in [cls],
    "isinstance": isinstance,
    "issubclass": lambda module, cls: issubclass(type(module), cls),
    "a pickled class": lambda module, cls: isinstance(module, pickle.loads(pickle.dumps(cls))),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_each_class_finds_the_same_modules_patched_or_not(name):
    model, stock = pair("qwen3")
    normswap.patch(model, exclude="layers.0.post_attention_layernorm")
    assert type(model.model.layers[0]) is not type(model.model.layers[1])
    both = [[*model.model.layers.modules()], [*stock.model.layers.modules()]]
    found = [
        [[bool(LOOKUPS[name](m, type(c))) for m in modules] for c in classes]
        for modules in both
        for classes in both
    ]
    assert found[0] == found[1] == found[2] == found[3]


def test_only_swapped_norms_count_as_our_layers():
    class Abstract(nn.LayerNorm, abc.ABC):
        pass

    assert isinstance(normswap.patch(Abstract(8)), normswap.FusedLayerNorm)
    assert not isinstance(Abstract(8), normswap.FusedLayerNorm)
    assert not isinstance(nn.ReLU(), Abstract)


def test_a_hook_on_subclassing_does_not_see_our_classes():
    registry = []

    class Registered(nn.Module):
        def __init_subclass__(cls, *, name):
            registry.append(name)

    class Norm(Registered, RMS, name="norm"):
        pass

    class Block(Registered, PreNorm, name="block"):
        pass

    model = normswap.patch(
        nn.Sequential(Norm(16), Block(16)).to(DEVICE), kernel="triton", strict=True
    )
    model(randn(3, 16))
    assert (registry, backends(model), len(normswap.report(model).fused)) == (
        ["norm", "block"],
        {"triton"},
        1,
    )


class AsksForItsParent(nn.LayerNorm):
    def extra_repr(self):
        return super(self.__class__, self).extra_repr()


class BlockThatAsks(PreNorm):
    def extra_repr(self):
        return super(type(self), self).extra_repr()


def test_a_class_that_a_subclass_would_break_is_left_alone():
    stock = nn.Sequential(AsksForItsParent(16), BlockThatAsks(16))
    model = normswap.patch(copy.deepcopy(stock))
    report = normswap.report(model)
    assert repr(model) == repr(stock)
    assert ["super" in entries[0].reason for entries in (report.skipped, report.unfused)] == [
        True,
        True,
    ]


def test_forwards_that_were_captured_before_unpatch_still_work():
    stock, x = PreNorm(16).to(DEVICE), randn(3, 16)
    model = normswap.patch(copy.deepcopy(stock), kernel="triton")
    captured = [model.forward, model.first.forward]
    normswap.unpatch(model)
    torch.testing.assert_close(
        [forward(x) for forward in captured], [stock(x), stock.first(x)], rtol=0, atol=0
    )


def test_pytorchs_encoder_layer_keeps_its_fast_path_after_training():
    layer = normswap.patch(
        nn.TransformerEncoderLayer(16, 2, 16, batch_first=True, device=DEVICE), kernel="triton"
    )
    with torch.autocast(DEVICE, torch.bfloat16):
        layer(x := randn(2, 3, 16)).sum().backward()
    with (
        torch.no_grad(),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        layer.eval()(x)
    assert "aten::_transformer_encoder_layer_fwd" in [event.name for event in profile.events()]


@pytest.fixture(params=["a block", "a norm"])
def own_class(request):
    """A class that a test may change, and a patched and a stock instance of it."""

    class Block(PreNorm):
        calls = 0

        def forward(self, x):
            type(self).calls += 1
            y = self.second(x + self.mix(x))
            return F.silu(self.gate(y)) * self.up(y) / sqrt(x.size(-1))

    class Norm(RMS):
        def forward(self, x):
            return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * sqrt(1.0)

    cls = Block if request.param == "a block" else Norm
    stock = cls(16).to(DEVICE)
    model = normswap.patch(copy.deepcopy(stock), kernel="triton")
    model(randn(3, 16))
    assert type(model) is not cls and backends(model) - {None} == {"triton"}
    return cls, model, stock


def test_a_write_to_the_class_lands_on_the_users(own_class):
    cls, model, _ = own_class
    type(model).note = 1
    type(model).note += 1
    assert vars(cls)["note"] == 2
    del type(model).note
    assert not hasattr(cls, "note")


@pytest.mark.parametrize("wraps", [functools.wraps, lambda function: lambda wrapper: wrapper])
def test_a_forward_that_is_wrapped_through_the_patched_class_runs_once_for_all(own_class, wraps):
    (cls, model, stock), x = own_class, randn(3, 16)
    expected, original, found = stock(x), cls.forward, type(model).forward
    type(model).forward = wraps(found)(lambda self, x: 2 * found(self, x))
    torch.testing.assert_close([model(x), stock(x)], [2 * expected] * 2)
    type(model).forward = found
    assert cls.forward is original
    torch.testing.assert_close(model(x), expected)


def test_code_that_a_notebook_has_reloaded_runs(own_class):
    (cls, model, _), x = own_class, randn(3, 16)
    cls.forward.__code__ = (lambda self, x: -x).__code__
    assert torch.equal(model(x), -x)
    assert torch.equal(normswap.patch(nn.Sequential(model, nn.LayerNorm(2)))[0](x), -x)


def test_fx_finds_the_functions_of_the_users_file(own_class):
    (cls, model, stock), x = own_class, randn(3, 16)
    assert type(model).forward.__globals__ is cls.forward.__globals__
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(x), stock(x))


def test_a_library_can_derive_from_the_patched_class_and_an_abstract_one(own_class):
    (cls, model, stock), x = own_class, randn(3, 16)

    class Wrapped(type(model), abc.ABC):
        pass

    model.__class__ = Wrapped
    assert isinstance(model, cls)
    torch.testing.assert_close(model(x), stock(x))


def test_a_forward_that_its_author_compiled_stays_one_graph():
    class Compiled(PreNorm):
        @torch.compile(backend="eager", fullgraph=True)
        def forward(self, x):
            return F.silu(self.gate(x)) * self.up(x)

    stock, x = Compiled(16).to(DEVICE), randn(3, 16)
    model = normswap.patch(copy.deepcopy(stock), kernel="triton")
    assert torch.equal(model(x), stock(x))
    assert "torch.compile" in normswap.report(model).sites[0].reason


@pytest.mark.parametrize("first", [abc.ABC, typing.Generic[typing.TypeVar("T")]])
def test_a_class_whose_layout_allows_no_swap_is_left_with_a_reason(first):
    class Norm(first, nn.Module):
        def __init__(self):
            nn.Module.__init__(self)
            self.weight = nn.Parameter(torch.ones(8))

        def forward(self, x):
            return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight

    report = normswap.report(normswap.patch(nn.Sequential(nn.LayerNorm(8), Norm())))
    assert len(report.swapped) == 1
    assert ["its first base" in entry.reason for entry in report.skipped] == [True]
