"""The modules that `patch`, `unpatch` and `report` are meant for."""

from __future__ import annotations

from torch import nn

from normswap.torch_internals import children_of


class Holder(nn.Module):
    """Stands in for a trainer or a pipeline. Its children are that object's modules."""


def as_module(target: object) -> nn.Module:
    if isinstance(target, nn.Module):
        return target
    # Lightning's trainer keeps its model behind a property.
    attributes = {"model": getattr(target, "model", None), **getattr(target, "__dict__", {})}
    holder = Holder()
    for name, value in attributes.items():
        items = (
            value.items()
            if type(value) is dict
            else enumerate(value)
            if type(value) in (list, tuple)
            else ()
        )
        for key, item in ((name, value), *[(f"{name}[{key}]", item) for key, item in items]):
            if isinstance(item, nn.Module):
                children_of(holder)[key] = item
    if not children_of(holder):
        raise TypeError(
            "model must be a torch.nn.Module, or hold one in an attribute as a trainer or a "
            f"pipeline does; got {type(target).__name__}, which holds none."
        )
    return holder


def roots_of(model: nn.Module) -> list[nn.Module]:
    return list(model.children()) if isinstance(model, Holder) else [model]
