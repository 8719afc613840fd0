"""transformers' attention classes with a rotation, and its MLP classes with a gated activation.

They are found by the names in their source, independently of the rewriter. A class counts as fused
only if each such site is taken, and what the site calls passes the check of `inspect --verify`.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
import re
import sys
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import nn

from benchmarks.census import sources
from normswap.cli import checklist
from normswap.cli.verify import Unchecked
from normswap.experts.feature import foresee_gate
from normswap.fuse.fusions import gated, rotary
from normswap.fuse.method import Fusion, Place
from normswap.reasons import Fallback
from normswap.swap import block

_ATTENTION = r"Attention|Attn|MLA"
_MLP = r"MLP|Mlp|FeedForward|Feedforward|FFN|Ffn|GLU|Glu|Dense|Expert$"
_EXPERTS = r"Experts$"
_ROTATES = re.compile(r"(apply|rotate)\w*(rot|rope|queries)", re.IGNORECASE)
_ACTIVATES = re.compile(r"(^|_)act(ivation)?(_fn|_function)?$|silu|gelu|relu|sigmoid|swish")
_WIDTH = 32

_outcomes: dict[Hashable, str] = {}


def count_rotations(only: Sequence[str], workers: int) -> dict[str, str]:
    """For each class, "" if its rotation is fused, else why not."""
    outcomes = {}
    for source in sources.classes(only, _ATTENTION):
        calls = {_callee_name(node) for method in source.methods for node in ast.walk(method)}
        if rotations := set(filter(_ROTATES.search, calls)):
            # Which function a class calls does not depend on its arguments.
            module = sources.bare(source.cls)
            places = _places(module, rotary.FUSION)
            is_found = places and rotations - {p.name for p in places} <= _helpers(source, places)
            outcomes[source.cls.__name__] = (
                _judge(module, places) if is_found else "its call is not found as a rotation's"
            )
    return outcomes


def count_mlps(only: Sequence[str], workers: int) -> dict[str, str]:
    """For each class, "" if its gated activation is fused, else why not."""
    return _count_gated(s for s in sources.classes(only, _MLP) if not _is_experts(s))


def count_experts(only: Sequence[str], workers: int) -> dict[str, str]:
    """For each class that uses the experts interface, "" if it is fused with its gate."""
    outcomes = {}
    for source in sources.classes(only, _EXPERTS):
        if any("use_experts_implementation" in ast.unparse(d) for d in source.node.decorator_list):
            configs = map(_with_experts, _configs(source.cls))
            if (module := next(_instances(source.cls, configs), None)) is None:
                reason = "its arguments could not be guessed"
            elif not (reason := outcome(checklist.feature_item("", "", module), source.cls)):
                gate = foresee_gate(module)
                reason = f"only its gate is left, as {gate}" if isinstance(gate, Fallback) else ""
            outcomes[source.cls.__name__] = reason
    return outcomes


def outcome(item: checklist.Item, key: Hashable) -> str:
    """Why the item is not fused, or "". Only the first with this `key` is run."""
    if key not in _outcomes:
        try:
            check = item.run(torch.bfloat16)
            _outcomes[key] = "" if check.passed else check.reason or "MISMATCH"
        except Unchecked as reason:
            _outcomes[key] = str(reason)
        except Exception as error:
            _outcomes[key] = f"CRASH: {error!r}"
    return _outcomes[key]


def _with_experts(config: Any) -> Any:
    """A default config may leave the experts' sizes open, or have one for each modality."""
    for name, value in vars(config).items():
        if re.search("_experts$|^moe_intermediate_size$", name) and type(value) is not int:
            vars(config)[name] = _WIDTH
    return config


def _is_experts(source: sources.Source) -> bool:
    return bool(re.search(_EXPERTS, source.node.name))


def _helpers(source: sources.Source, places: list[Place]) -> set[str]:
    """The class's own methods that hold one of these sites."""
    names = {place.name for place in places}
    return {m.name for m in source.methods if names & set(map(_callee_name, ast.walk(m)))}


def _count_gated(candidates: Iterator[sources.Source]) -> dict[str, str]:
    outcomes = {}
    for source in candidates:
        if any(map(_has_gated_activation, source.methods)):
            if (module := next(_instances(source.cls), None)) is None:
                reason = "its arguments could not be guessed"
            elif places := _places(module, gated.FUSION):
                reason = _judge(module, places)
            else:
                reason = "its product is not found as that of a known activation and a tensor"
            outcomes[source.cls.__name__] = reason
    return outcomes


def _places(module: nn.Module, fusion: Fusion) -> list[Place]:
    return [place for place in block.analyze(module, {}).places if place.fusion is fusion]


def _judge(module: nn.Module, places: list[Place]) -> str:
    for place in places:
        # For a rotation, the check itself finds out whether a call is taken.
        if (
            reason := place.refusal
            if place.fusion is rotary.FUSION
            else block.foresee(module, place)
        ):
            return str(reason)
        item = checklist.site_item(place.name, module, place)
        key = item.key
        if place.fusion is rotary.FUSION and not hasattr(type(module), place.name):
            key = (_code(place.name, type(module)), rotary.arguments_of(place.call))
        if reason := outcome(item, key):
            return reason
    return ""


def _code(name: str, cls: type) -> str:
    """The source of a function in the class's file, and of those there that it calls."""
    path = inspect.getfile(inspect.unwrap(cls.forward))
    with open(path) as file:
        functions = {n.name: n for n in ast.parse(file.read()).body if hasattr(n, "args")}
    if name not in functions:
        return f"{path}:{name}"
    names = [name]
    for caller in names:
        called = dict.fromkeys(map(_callee_name, ast.walk(functions[caller])))
        names += [other for other in called if other in functions and other not in names]
    return "\n".join(ast.unparse(functions[name]) for name in names)


def _callee_name(node: ast.AST) -> str:
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", None) or getattr(function, "id", "")


def _has_gated_activation(method: ast.FunctionDef) -> bool:
    """Whether an activation's result, or a variable that is assigned one, multiplies a tensor."""

    def is_call(node: ast.AST) -> bool:
        return bool(_ACTIVATES.search(_callee_name(node)))

    activated = {
        ast.unparse(node.targets[0])
        for node in ast.walk(method)
        if isinstance(node, ast.Assign) and is_call(node.value)
    }
    for node in ast.walk(method):
        if isinstance(getattr(node, "op", None), ast.Mult):
            pair = (
                (node.left, node.right)
                if isinstance(node, ast.BinOp)
                else (node.target, node.value)
            )
            for factor, other in (pair, pair[::-1]):
                is_number = isinstance(other, (ast.Constant, ast.Attribute))
                if (is_call(factor) or ast.unparse(factor) in activated) and not is_number:
                    return True
    return False


def _instances(cls: type[nn.Module], configs: Iterable[Any] = ()) -> Iterator[nn.Module]:
    """The class on the meta device, from each default config in its package that will do."""
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
    required = [
        p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
    ]
    for config in [*(configs or _configs(cls)), None]:
        guesses = {name: _guess(name, config) for name in required}
        with contextlib.suppress(Exception):
            with torch.device("meta"):
                module = cls(**guesses)
            yield module


def _guess(name: str, config: Any) -> Any:
    if "config" in name:
        return config
    if "act" in name.split("_") or "activation" in name:
        return getattr(config, name, "silu")
    return 0 if re.search("idx|index|drop", name) else _WIDTH


def _configs(cls: type[nn.Module]) -> Iterator[Any]:
    """The one that the constructor's annotation names comes first."""
    package = sys.modules[cls.__module__.rpartition(".")[0]]
    annotations = str(list(cls.__init__.__annotations__.values()))
    names = [name for name in dir(package) if name.endswith("Config")]
    for name in sorted(names, key=lambda name: name not in annotations):
        with contextlib.suppress(Exception):
            if isinstance(config := getattr(package, name)(), transformers.PretrainedConfig):
                yield config
                yield config.get_text_config()
