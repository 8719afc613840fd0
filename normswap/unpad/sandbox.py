"""Running a block for a verification: without dropout, and stopped before it has any effect."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from normswap.blocks.arguments import tensors_in
from normswap.reasons import Unsupported
from normswap.torch_internals import (
    TorchDispatchMode,
    argument_names,
    is_conversion,
    sets_to_itself,
    tags_of,
    unobserved,
    written_tensors,
)
from normswap.unpad.reasons import UnpadReason

_ROUTING = ("topk", "sort", "argmax", "max")


class _WithoutDropout(TorchFunctionMode):
    def __init__(self, tokens: int | None) -> None:
        super().__init__()
        self.tokens = tokens

    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.nn.functional.dropout:
            # One draw for a whole sequence would become one for the whole batch.
            if self.tokens and kwargs["training"] and kwargs["p"]:
                if all(size % self.tokens for size in args[0].shape):
                    raise Unsupported(UnpadReason.RANDOM)
            return args[0]
        if getattr(function, "__name__", "") == "scaled_dot_product_attention":
            args, kwargs = _with_zero(args, kwargs, 4, "dropout_p")
        return function(*args, **kwargs)


def _with_zero(args: Any, kwargs: Any, position: int, name: str) -> tuple[Any, Any]:
    if position < len(args):
        return (*args[:position], 0.0, *args[position + 1 :]), kwargs
    return args, {**kwargs, name: 0.0}


class Audit(TorchDispatchMode):
    """Checks each operator before it runs.

    Attributes:
        tokens: how many the run has, if they are packed.
        epsilon: that of the coarsest floating-point dtype that it computed in.
        routes: it picked the largest of some values, where a rounding may change the choice.
        draws: it drew random numbers. The run goes on, since a count of tokens may follow.
        summarises: it summed over the tokens, filler and all. No result need show that.
    """

    def __init__(self, tokens: int | None) -> None:
        super().__init__()
        self.tokens, self.epsilon = tokens, 0.0
        self.routes = self.draws = self.summarises = False
        self._made: set[int] = set()
        self._positions: dict[int, Tensor] = {}

    def __torch_dispatch__(
        self, operator: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs, names = kwargs or {}, argument_names(operator)
        if "c10d" in operator.namespace:
            raise Unsupported(UnpadReason.COLLECTIVE)
        if sets_to_itself(operator, args):
            return args[0]
        if "dropout_p" in names:
            args, kwargs = _with_zero(args, kwargs, names.index("dropout_p"), "dropout_p")
        elif "nondeterministic_seeded" in tags_of(operator):
            if kwargs.get("generator") is not None:
                raise Unsupported(UnpadReason.RANDOM)
            self.draws = True
        given = dict(zip(names, args, strict=False)) | kwargs
        # An expert's capacity may bind only on another batch than the verification's.
        if operator.overloadpacket.__name__ == "cumsum" and self.tokens and args[0].numel():
            if args[0].ndim and args[0].shape[args[1]] % self.tokens == 0:
                raise Unsupported(UnpadReason.COUNTS)
        written = written_tensors(operator, args, kwargs)
        if any(t.numel() and _address(t) not in self._made for t in tensors_in(written)):
            raise Unsupported(UnpadReason.CHANGES_STATE)
        result = operator(*args, **kwargs)
        self._note(operator, tensors_in(given), tensors_in(result))
        return result

    def _note(self, operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        name, read = operator.overloadpacket.__name__, set(map(_address, inputs))
        self._made |= set(map(_address, outputs)) - (set() if name == "lift_fresh" else read)
        self.routes |= name in _ROUTING
        self.summarises |= any(self._is_summary(name, inputs, output) for output in outputs)
        if self._looks_up_positions(name, inputs, outputs):
            raise Unsupported(UnpadReason.POSITIONS)
        is_arithmetic = "pointwise" in tags_of(operator) or is_conversion(operator)
        for output in outputs:
            if output.is_floating_point():
                self.epsilon = max(self.epsilon, torch.finfo(output.dtype).eps)
            elif is_conversion(operator) and output.dtype != torch.bool:
                # As an index, a NaN would end the process on a GPU.
                if inputs[0].isnan().any():
                    raise Unsupported(UnpadReason.MIXES)
            # A mixture counts its tokens to index them. Arithmetic on the count is a position,
            # whose effect may start only at some length, or once a gate has been trained.
            counts = name == "arange" and output.numel() == self.tokens
            if counts or (is_arithmetic and not read.isdisjoint(self._positions)):
                if output.is_floating_point():
                    raise Unsupported(UnpadReason.POSITIONS)
                self._positions[_address(output)] = output

    def _is_summary(self, name: str, inputs: list[Tensor], output: Tensor) -> bool:
        if not (tokens := self.tokens) or not (name in ("sum", "mean") or output.numel() == 1):
            return False
        has_tokens = [any(n and not n % tokens for n in t.shape) for t in (output, *inputs)]
        return not has_tokens[0] and any(has_tokens) and bool(output.isnan().any())

    def _looks_up_positions(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> bool:
        """In a trained table of the block's own, which may still be all zeros."""
        if name not in ("embedding", "slice") or not inputs[0].requires_grad:
            return False
        if name == "embedding":
            return _address(inputs[1]) in self._positions
        sizes = zip(inputs[0].shape, outputs[0].shape, strict=True)
        is_cut = any(whole != part == self.tokens for whole, part in sizes)
        return is_cut and _address(inputs[0]) not in self._made


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


@contextlib.contextmanager
def sandbox(device: torch.device, tokens: int | None) -> Iterator[Audit]:
    """The audit also keeps normswap's own kernels out, which would compile for these shapes."""
    caches = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with (
            unobserved(),
            torch.compiler.set_stance("force_eager"),
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            _WithoutDropout(tokens),
            Audit(tokens) as audit,
        ):
            yield audit
    finally:
        torch.set_autocast_cache_enabled(caches)
