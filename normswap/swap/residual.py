"""Blocks whose residual add runs inside the following norm's kernel."""

from __future__ import annotations

import functools
import inspect
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_compiling

from normswap.fuse.rewrite import FUSION, Outcome, rewrite
from normswap.fuse.source import Unreadable, read_definition, with_code
from normswap.layers import FusedNorm
from normswap.runtime.backend import TOO_SMALL
from normswap.swap import classes
from normswap.torch_internals import has_hooks


class Fusion:
    """What a rewritten `forward` calls in place of `+` and of the norm. One per call."""

    __slots__ = ("early",)

    def __init__(self) -> None:
        self.early: tuple[Any, Tensor, Tensor] | None = None

    def add(self, a: Any, b: Any, norm: Any) -> Any:
        """`a + b`. If nobody could tell, `norm` computes it along with its own output."""
        results = _add_and_normalize(norm, a, b)
        if results is None:
            return a + b
        self.early = (norm, results[1], results[0])
        return results[1]

    def norm(self, norm: Any, total: Any) -> Any:
        """`norm(total)`."""
        early, self.early = self.early, None
        if early is not None and early[0] is norm and early[1] is total:
            return early[2]
        return norm(total)


def _add_and_normalize(norm: Any, a: Any, b: Any) -> Any:
    cls = type(norm)
    if "_normswap_base" in cls.__dict__:
        binding = norm.__dict__.get("_normswap")
        if binding and _runs_only_forward(norm, a, b):
            return binding.run(norm, a, None, b)
    elif takes_add(norm) and _runs_only_forward(norm, a, b) and _are_alike(a, b):
        return norm.forward(a, residual=b)
    return None


def _runs_only_forward(norm: nn.Module, a: Any, b: Any) -> bool:
    """Whether `norm(a + b)` would add two tensors and call nothing but `forward`."""
    is_plain_call = type(norm).__call__ is nn.Module.__call__ and not has_hooks(norm)
    return is_plain_call and isinstance(a, Tensor) and isinstance(b, Tensor)


def takes_add(layer: nn.Module) -> bool:
    """Whether one of our own layers computes `layer(a + b)` when given a residual."""
    return getattr(type(layer), "forward", None) is FusedNorm.forward and not layer.dropout


def _are_alike(a: Tensor, b: Tensor) -> bool:
    return (
        type(a) is type(b) is Tensor
        and (a.shape, a.stride(), a.device) == (b.shape, b.stride(), b.device)
        and a.is_floating_point()
        and b.is_floating_point()
    )


class Block(NamedTuple):
    """A block's class with the rewritten `forward`, if any add could be fused, and the details."""

    cls: type[nn.Module] | None
    outcome: Outcome


def analyze(base: Any, norms: tuple[str, ...]) -> Block:
    """How instances of `base` whose children `norms` are ours can be fused."""
    return _analyze(base, base.forward, norms)


@functools.cache
def _analyze(base: type[nn.Module], original: Any, norms: tuple[str, ...]) -> Block:
    code = getattr(inspect.unwrap(original), "__code__", None)
    named = [name for name in norms if code is None or name in code.co_names]
    if not named:
        return Block(None, Outcome())
    try:
        definition = read_definition(original).editable()
        outcome = rewrite(definition.node, norms)
        named = sorted(outcome.fused)
        if not named:
            return Block(None, outcome)
        fused = with_code(original, definition.compile())
    except Unreadable as reason:
        return Block(None, Outcome(refused=dict.fromkeys(named, str(reason))))

    @functools.wraps(original)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # The compiler fuses the original by itself, and a replaced `forward` takes precedence.
        if is_compiling() or base.forward is not original:
            return base.forward(self, *args, **kwargs)
        binding = getattr(self._modules.get(named[0]), "_normswap", None)
        if binding is not None and binding.reason is TOO_SMALL:
            # The step waits on the host, and the rewritten code would only add to that.
            return original(self, *args, **kwargs)
        return fused(self, *args, **kwargs)

    recipe = (block_class, (base, norms))
    try:
        return Block(classes.subclass(base, forward, recipe, **{FUSION: Fusion}), outcome)
    except Exception as error:
        failure = f"its class cannot be subclassed ({error})"
        return Block(None, Outcome(refused=dict.fromkeys(named, failure)))


def block_class(base: type[nn.Module], norms: tuple[str, ...]) -> type[nn.Module]:
    """The class of an unpickled block: stock, if it can no longer be fused. Pickles name this."""
    return analyze(base, norms).cls or base
