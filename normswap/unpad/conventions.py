"""How transformers passes masks, labels and caches, and how it generates."""

from __future__ import annotations

import enum
import functools
import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normswap.integrations.checkpointing import is_layer
from normswap.runtime.modes import autocast_dtype
from normswap.torch_internals import without_checkpoint_wrapper
from normswap.unpad import attention
from normswap.unpad.attention import PackedMask
from normswap.unpad.packing import Packing

MASK = "attention_mask"
_LABELS = ("labels", "shift_labels")


class Route(enum.Enum):
    """A way to tell a block's attention where the sequences lie."""

    BIAS = enum.auto()
    """As SDPA's position bias. Given a mask instead, transformers copies k and v for each head."""
    MASK = enum.auto()
    BOUNDS = enum.auto()
    """As the keywords of flash attention."""


class Style(NamedTuple):
    """How a block is run packed.

    Attributes:
        is_causal: for a block that is given no mask, from which it could be read.
        is_flash: its attention runs on the flash kernel, and so needs nothing of the padded batch.
    """

    route: Route
    is_causal: bool | None = None
    is_flash: bool = False

    def arguments(self, packing: Packing) -> tuple[PackedMask | None, object, dict[str, object]]:
        """The mask that attention must use, if any; the block's mask argument; more keywords."""
        if self.route is Route.BOUNDS:
            bounds = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), packing.bounds)
            longest = dict.fromkeys(("max_length_q", "max_length_k"), packing.longest)
            return None, None, {**bounds, **longest}
        is_causal = packing.sequences.is_causal if self.is_causal is None else self.is_causal
        if self.route is Route.MASK:
            mask = PackedMask.of(packing, is_causal, torch.bool, self.is_flash)
            return mask, mask, {}
        mask = PackedMask.of(packing, is_causal, torch.float32, self.is_flash)
        return mask, None, {"position_bias": mask, "is_causal": False}


def styles(mask_rank: int, x: Tensor) -> list[Style]:
    """Those to try. The first that is verified is used."""
    if mask_rank == 2:
        return [Style(Route.BOUNDS)]
    has_flash = attention.widest_flash_head(x.device, autocast_dtype(x.device.type) or x.dtype) > 0
    return [
        Style(route, is_causal, is_flash)
        for is_flash in ((True, False) if has_flash else (False,))
        for is_causal in ((None,) if mask_rank else (True, False))
        for route in (Route.BIAS, Route.MASK)
    ]


def may_take_mask(block: nn.Module) -> bool:
    """It only picks the blocks that are worth a hook and a row, and decides nothing else."""
    block = without_checkpoint_wrapper(block)
    is_pytorchs = type(block).__module__.startswith("torch.nn.")
    return is_layer(block) or (not is_pytorchs and any("mask" in n for n in parameters(block)))


def parameters(block: nn.Module) -> tuple[str, ...]:
    return _parameters(type(without_checkpoint_wrapper(block)).forward)


@functools.lru_cache(maxsize=256)
def _parameters(forward: Any) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount] if code else ()


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _locals(frame: FrameType, *names: str) -> list[Any]:
    """Before Python 3.13, a look leaves a copy of all locals on the frame, such as old logits."""
    variables, code = frame.f_locals, frame.f_code
    found = [variables.get(name) for name in names]
    # Any reference but the frame's, ours and the argument's is a caller's own `locals()`.
    if type(variables) is dict and sys.getrefcount(variables) <= 3:
        for name in code.co_varnames + code.co_cellvars + code.co_freevars:
            variables.pop(name, None)
    return found


def _module_in(frame: FrameType) -> nn.Module | None:
    """The module whose method the frame runs."""
    first = _locals(frame, "self")[0] if frame.f_code.co_varnames[:1] == ("self",) else None
    return first if isinstance(first, nn.Module) else None


def calling_context() -> object:
    """That of the autograd function that is running, such as a reentrant checkpoint."""
    frames = (frame for frame in _frames() if frame.f_code.co_varnames[:1] == ("ctx",))
    return next((_locals(frame, "ctx")[0] for frame in frames), None)


def calling_modules() -> list[nn.Module]:
    """From the innermost outwards."""
    return [module for frame in _frames() if (module := _module_in(frame)) is not None]


def is_generating() -> bool:
    return any(f.f_code.co_name == "generate" and _module_in(f) is not None for f in _frames())


def _given_labels() -> Iterator[tuple[str, object]]:
    """Hooks would miss them, since PEFT and TRL call a model's `forward` directly."""
    is_decoding = False
    for frame in _frames():
        code = frame.f_code
        names = code.co_varnames
        if not is_decoding and "decoder_input_ids" in names and "encoder_outputs" in names:
            if _locals(frame, "encoder_outputs")[0] is None:
                # The encoder is running, and the labels from here on are the decoder's.
                return
            is_decoding = True
        if any(name in names for name in _LABELS) and _module_in(frame) is not None:
            yield from zip(_LABELS, _locals(frame, *_LABELS), strict=True)
        if code.co_name == "forward" and code.co_flags & inspect.CO_VARKEYWORDS:
            has_varargs = bool(code.co_flags & inspect.CO_VARARGS)
            (more,) = _locals(frame, names[code.co_argcount + code.co_kwonlyargcount + has_varargs])
            if type(more) is dict:
                yield from ((name, more.get(name)) for name in _LABELS)


def labelled_positions(mask: Tensor) -> Tensor:
    """Where the labels that the calling modules were given make the loss read the output."""
    kept = mask if mask.ndim == 2 else mask[:, 0].diagonal(0, 1, 2)
    found = {(name, id(t)): t for name, t in _given_labels() if type(t) is Tensor}
    result = torch.zeros(kept.shape, dtype=torch.bool, device=kept.device)
    for (name, _), labels in found.items():
        if labels.shape == kept.shape:
            counts = labels.to(kept.device) >= 0
            result |= counts
            if name == "labels":
                # A decoder predicts each label from the position before it.
                result[:, :-1] |= counts[:, 1:]
        elif labels.shape[:1] == kept.shape[:1]:
            # A row's label reads some position of it, even if it has no token.
            result |= ~kept.any(1, keepdim=True)
    return result
