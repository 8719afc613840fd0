"""The modules that `patch`, `unpatch` and `report` are meant for."""

from __future__ import annotations

from collections.abc import Iterator
from types import MemberDescriptorType

from torch import nn

from normswap.swap.migrations import migrate
from normswap.torch_internals import children_of


class Holder(nn.Module):
    """Stands in for a trainer or a pipeline. Its children are that object's modules."""


def as_module(target: object) -> nn.Module:
    """Also migrates those modules of an old pickle that ran no code of ours when it was loaded."""
    model = target if isinstance(target, nn.Module) else _holder_of(target)
    for module in model.modules():
        migrate(module)
    return model


def _holder_of(target: object) -> Holder:
    holder = Holder()
    for name, value in _attributes(target).items():
        children_of(holder).update(_modules_in(name, value))
    if not children_of(holder):
        raise TypeError(
            "model must be a torch.nn.Module, or hold one in an attribute as a trainer or a "
            f"pipeline does; got {type(target).__name__}, which holds none."
        )
    return holder


def _attributes(target: object) -> dict[str, object]:
    """What `target` stores, and its `model`, which in Lightning's trainer is a property."""
    slots = [
        name
        for cls in type(target).__mro__
        for name, member in vars(cls).items()
        if type(member) is MemberDescriptorType
    ]
    named = {name: getattr(target, name, None) for name in ("model", *slots)}
    return {**named, **getattr(target, "__dict__", {})}


def _modules_in(name: str, value: object) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(value, nn.Module):
        yield name, value
    elif isinstance(value, (dict, list, tuple)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, nn.Module):
                # A dot separates a parent's name from its child's.
                yield f"{name}[{key}]".replace(".", "_"), item


def roots_of(model: nn.Module) -> list[nn.Module]:
    return list(model.children()) if isinstance(model, Holder) else [model]
