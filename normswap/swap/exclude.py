"""Which modules `exclude` covers."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from normswap.patched.options import Rule

_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}
_WRAPPER_CHILD = {"module": (nn.DataParallel, nn.parallel.DistributedDataParallel)}


class Matches(NamedTuple):
    """Each excluded module with a rule that covers it, and all rules that matched anything."""

    excluded: dict[nn.Module, Rule]
    used: set[Rule]


def match(model: nn.Module, rules: Iterable[Rule]) -> Matches:
    found = Matches({}, set())
    if not rules:
        return found
    paths: dict[str, tuple[nn.Module, list[str]]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        parent_name, _, last = name.rpartition(".")
        parent, parts = paths.get(parent_name, (None, []))
        if name and last not in _WRAPPERS and not isinstance(parent, _WRAPPER_CHILD.get(last, ())):
            parts = [*parts, last]
        paths[name] = (module, parts)
        tails = [name, *[".".join(parts[start:]) for start in range(len(parts))]] if name else []
        for rule in rules:
            if isinstance(module, rule) if isinstance(rule, type) else _matches(tails, rule):
                found.used.add(rule)
                for inner in module.modules():
                    found.excluded.setdefault(inner, rule)
    return found


def _matches(names: list[str], pattern: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for name in names)
