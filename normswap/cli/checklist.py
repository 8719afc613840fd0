"""What there is to verify in a patched model: each distinct norm and site, and how."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import nn

from normswap.cli import verify
from normswap.cli.accuracy import Check
from normswap.fuse.callees import callee_of
from normswap.fuse.fusions import gated, modulation, rotary
from normswap.fuse.method import Place
from normswap.patched.state import state_of
from normswap.recognize import activation
from normswap.recognize.modules import original_class
from normswap.recognize.probe import recognize
from normswap.swap.block import BlockState
from normswap.swap.features import FEATURES
from normswap.swap.reporting import Entry, report


class Item(NamedTuple):
    """A norm or a site. `run` checks it in a dtype, or raises `verify.Unchecked`.

    Attributes:
        key: equal for two items only if they run the same code with the same settings.
    """

    name: str
    computes: str
    key: Hashable
    run: Callable[[torch.dtype], Check]


def distinct_items(model: nn.Module) -> list[Item]:
    """The first of each kind among the norms that are swapped and the sites that are taken."""
    found, modules = report(model), dict(model.named_modules())
    items = [_norm_item(entry, modules[entry.name]) for entry in found.swapped]
    taken = {(entry.name, entry.computes): entry for entry in found.sites if not entry.reason}
    placed = set()
    for prefix, module in modules.items():
        state = state_of(module)
        if state and (prefix, state.computes) in taken:
            if item := feature_item(prefix, state.computes, module):
                items.append(item)
                placed.add((prefix, state.computes))
        for place in state.block.places if isinstance(state, BlockState) and state.block else ():
            name = f"{prefix}.{place.name}" if prefix else place.name
            if (name, place.fusion.name) in taken and not place.refusal:
                items.append(site_item(name, module, place))
                placed.add((name, place.fusion.name))
    items += [_unchecked(e.name, e.computes, e.type) for k, e in taken.items() if k not in placed]
    first_of_each: dict[Hashable, Item] = {}
    for item in items:
        first_of_each.setdefault(item.key, item)
    return list(first_of_each.values())


def site_item(name: str, module: nn.Module, place: Place) -> Item:
    callee, computes = callee_of(module, place), place.fusion.name
    if place.fusion is rotary.FUSION:
        arguments = rotary.arguments_of(place.call)
        key = (getattr(callee, "__func__", callee), arguments)
        run = functools.partial(verify.verify_rotation, callee, arguments)
        return Item(name, computes, key, run)
    if place.fusion is gated.FUSION:
        run = functools.partial(verify.verify_gated, callee)
        return Item(name, computes, activation.recognize(callee), run)
    if place.fusion is modulation.FUSION and isinstance(callee, nn.Module):
        run = functools.partial(verify.verify_modulation, callee)
        return Item(name, computes, (computes, recognize(callee)), run)
    return _unchecked(name, computes, (original_class(module).__qualname__, place.name))


def feature_item(name: str, computes: str, module: nn.Module) -> Item | None:
    """`None` unless a feature can make an example of the module."""
    for example in filter(None, (feature.example(module) for feature in FEATURES)):
        run = functools.partial(verify.verify_example, module, example)
        return Item(name, computes, example.key, run)
    return None


def _norm_item(entry: Entry, norm: nn.Module) -> Item:
    run = functools.partial(verify.verify_norm, norm)
    return Item(entry.name, entry.computes, recognize(norm), run)


def _unchecked(name: str, computes: str, key: Hashable) -> Item:
    def run(dtype: torch.dtype) -> Check:
        raise verify.Unchecked("only a run of the model shows its operands")

    return Item(name, computes, (computes, key), run)
