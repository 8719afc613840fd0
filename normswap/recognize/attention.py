"""Finding the arguments of an attention call that nothing reads but autocast's cast for SDPA.

That depends on the others: with a mask, grouped keys are repeated first, and the gradients of
their copies add up in fp32. So the call runs on meta tensors, once for each set of shapes.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from normswap.integrations import attention
from normswap.layout import PLAIN_TYPES
from normswap.recognize.trust import home_of, is_plain, is_torch_function
from normswap.torch_internals import any_autocast, unobserved


class Shaped(NamedTuple):
    """Stands for a tensor among a call's arguments."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def only_cast(callee: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Collection[int]:
    """The positions of those arguments. There are none if the call cannot be examined."""
    sdpa = F.scaled_dot_product_attention
    if not is_torch_function(sdpa) or not (
        callee is sdpa or home_of(callee) == attention.SDPA_HOME
    ):
        return ()
    try:
        values = tuple(map(_describe, (*args, *kwargs.values())))
    except TypeError:
        return ()
    helpers = () if callee is sdpa else attention.globals_of(callee)
    if any(callable(each) and not home_of(each).startswith(attention.HOME) for each in helpers):
        return ()
    return _probe(callee, helpers, values, tuple(kwargs))


@dataclass(frozen=True)
class _Module:
    """Stands for the attention module. Asking for any other attribute ends the probe."""

    values: tuple[object, ...]

    def __getattr__(self, name: str) -> object:
        if (value := self.values[attention.ATTRIBUTES.index(name)]) is ...:
            raise AttributeError(name)
        return value


def _describe(value: Any) -> object:
    kind = type(value)
    if kind is Shaped or is_plain(value):
        return value
    if issubclass(kind, nn.Module):
        return _Module(tuple([_describe(getattr(value, n, ...)) for n in attention.ATTRIBUTES]))
    # A tensor subclass may take over SDPA. Unpadding's mask does too, but casts as autocast does.
    is_our_mask = kind.__module__.startswith("normswap.") and hasattr(kind, "shape")
    if is_our_mask or (kind in PLAIN_TYPES and not value.is_nested):
        return Shaped(value.shape, value.dtype)
    raise TypeError(kind)


@functools.lru_cache(maxsize=256)
def _probe(
    callee: Any, helpers: Sequence[object], values: Sequence[Any], keywords: Sequence[str]
) -> Collection[int]:
    """`helpers` only tell one verdict from another."""
    with unobserved():
        given = [_meta(*value) if type(value) is Shaped else value for value in values]
        split = len(given) - len(keywords)
        try:
            with _Reads() as reads:
                callee(*given[:split], **dict(zip(keywords, given[split:], strict=True)))
        except Exception:
            # The real call raises it again, if it is the caller's fault.
            return ()
    tensors = {i: value for i, value in enumerate(given) if type(value) is Tensor}
    return {i for i, tensor in tensors.items() if reads.are_casts[id(tensor)] == [True]}


def _meta(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


class _Reads(TorchFunctionMode):
    """Notes each use of a tensor but of its shape, and whether it is SDPA's under autocast."""

    def __init__(self) -> None:
        self.are_casts: dict[int, list[bool]] = defaultdict(list)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, casts = kwargs or {}, func is F.scaled_dot_product_attention and any_autocast()
        if func != Tensor.shape.__get__:  # type: ignore[attr-defined]
            for argument in (*args, *kwargs.values()):
                for item in argument if isinstance(argument, (list, tuple)) else [argument]:
                    self.are_casts[id(item)].append(casts)
        if casts:
            query, _, value = args[:3]
            return _meta((*query.shape[:-1], value.shape[-1]), value.dtype)
        return func(*args, **kwargs)
