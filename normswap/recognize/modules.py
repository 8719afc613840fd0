"""Looking at a module: its own tensors, its stock class, and whose `forward` a call would run."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from types import CodeType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from normswap.integrations import hub_kernels
from normswap.torch_internals import buffers_of, children_of, has_hooks, parameters_of


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The module's parameters, buffers and tensor attributes, as stored."""
    stored = {**parameters_of(module), **buffers_of(module), **vars(module)}
    if (chains := children_of(module).get("parametrizations")) is not None:
        stored |= {name: next(iter(own_tensors(c).values()), None) for name, c in chains.items()}
    return {name: value for name, value in stored.items() if isinstance(value, Tensor)}


def is_parametrized(module: nn.Module) -> bool:
    """Reading its weight may then run other code, so no guard may read it."""
    return "parametrizations" in children_of(module)


def own_children(module: nn.Module) -> list[nn.Module]:
    return [child for name, child in module.named_children() if name != "parametrizations"]


def is_leaf_like(module: nn.Module) -> bool:
    """Whether the module has no children but activations and the like."""
    return not any(isinstance(m, torch.jit.ScriptModule) for m in module.modules()) and not any(
        own_tensors(child) or own_children(child) for child in own_children(module)
    )


def is_plain_call(module: nn.Module) -> bool:
    """Whether calling the module computes what its class's `forward` does, and nothing else."""
    own = vars(module).get("forward")
    if own is None:
        return not has_hooks(module)
    is_bound = type(own) is MethodType and own.__self__ is module
    is_same = is_bound and (own.__func__ is type(module).forward or hub_kernels.owns(own.__func__))
    return is_same and not has_hooks(module)


def core_class(module: nn.Module) -> type[nn.Module]:
    return core_of(type(module))


def core_of(cls: Any) -> type[nn.Module]:
    """The class beneath those that parametrisations and FSDP put on top."""
    while not is_generated(cls) and _is_wrapper(cls):
        cls = cls.__bases__[-1]
    return cls


def original_class(module: nn.Module) -> Any:
    cls = core_class(module)
    return vars(cls).get("_normswap_base", cls)


def is_generated(cls: type) -> bool:
    return "_normswap_base" in vars(cls)


def _is_wrapper(cls: type) -> bool:
    made_by = getattr(vars(cls).get("__getstate__"), "__module__", None)
    if made_by == "torch.nn.utils.parametrize":
        return True
    mixin = cls.__bases__[0]
    return (
        len(cls.__bases__) == 2
        and mixin.__module__.startswith("torch.distributed.")
        and not issubclass(mixin, nn.Module)
        and cls.__name__.endswith(cls.__bases__[1].__name__)
    )


def code_objects(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of every function, class and comprehension nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


def signature_of(function: Any) -> inspect.Signature:
    """From Python 3.14 on, `inspect` evaluates annotations, which may name what is not there."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(function)


def argument_names(cls: type[nn.Module]) -> list[str]:
    """The names of the arguments of `forward`, after `self`."""
    named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return [
        p.name for p in list(signature_of(cls.forward).parameters.values())[1:] if p.kind in named
    ]
