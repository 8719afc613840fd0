"""The module classes in transformers' modeling files, with their syntax trees."""

from __future__ import annotations

import ast
import importlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import transformers
from torch import nn

NORM_NAME = re.compile(r"Norm(?!al|ed)")
OTHER_FAMILY = re.compile(r"BatchNorm|GroupNorm|InstanceNorm|WeightNorm")


class Source(NamedTuple):
    cls: type[nn.Module]
    node: ast.ClassDef

    @property
    def methods(self) -> list[ast.FunctionDef]:
        """All but the constructor."""
        functions = [node for node in self.node.body if isinstance(node, ast.FunctionDef)]
        return [function for function in functions if function.name != "__init__"]


def is_named_like_a_norm(cls: type) -> bool:
    name = cls.__name__.replace("PreLayerNorm", "")
    return bool(NORM_NAME.search(name) and not OTHER_FAMILY.search(name))


def classes(only: Sequence[str], pattern: str | re.Pattern[str] = "") -> Iterator[Source]:
    """Those whose name matches `pattern`, in the packages named in `only` or else in all."""
    root = Path(transformers.__file__).parent
    for path in sorted(root.glob("models/*/modeling_*.py")):
        if only and path.parent.name not in only:
            continue
        nodes = [n for n in ast.parse(path.read_text()).body if isinstance(n, ast.ClassDef)]
        if not (nodes := [node for node in nodes if re.search(pattern, node.name)]):
            continue
        try:
            module = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
        except Exception:
            continue
        for node in nodes:
            cls = getattr(module, node.name, None)
            if isinstance(cls, type) and issubclass(cls, nn.Module):
                yield Source(cls, node)


def bare(cls: type[nn.Module]) -> nn.Module:
    """An instance without any attributes."""
    module = cls.__new__(cls)
    nn.Module.__init__(module)
    return module
