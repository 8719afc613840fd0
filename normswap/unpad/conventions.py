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
from normswap.torch_internals import without_checkpoint_wrapper
from normswap.unpad.attention import PackedMask
from normswap.unpad.packing import Packing

MASK = "attention_mask"


class Route(enum.Enum):
    """A way to tell a block's attention where the sequences lie."""

    BIAS = enum.auto()
    """As SDPA's position bias. Given a mask instead, transformers copies k and v for each head."""
    MASK = enum.auto()
    BOUNDS = enum.auto()
    """As the keywords of flash attention."""


class Style(NamedTuple):
    """`is_causal` is for a block that is given no mask, from which it could be read."""

    route: Route
    is_causal: bool | None = None

    def arguments(self, packing: Packing) -> tuple[PackedMask | None, object, dict[str, object]]:
        """The mask that attention must use, if any; the block's mask argument; more keywords."""
        if self.route is Route.BOUNDS:
            bounds = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), packing.bounds)
            longest = dict.fromkeys(("max_length_q", "max_length_k"), packing.longest)
            return None, None, {**bounds, **longest}
        is_causal = packing.sequences.is_causal if self.is_causal is None else self.is_causal
        if self.route is Route.MASK:
            mask = PackedMask(packing, is_causal, torch.bool)
            return mask, mask, {}
        mask = PackedMask(packing, is_causal, torch.float32)
        return mask, None, {"position_bias": mask, "is_causal": False}


STYLES = {
    4: [Style(Route.BIAS), Style(Route.MASK)],
    2: [Style(Route.BOUNDS)],
    0: [Style(route, causal) for causal in (True, False) for route in (Route.BIAS, Route.MASK)],
}
"""Those to try, by the rank of the block's mask. The first that is verified is used."""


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


def called_directly(module: nn.Module) -> nn.Module:
    """The model whose `forward` a PEFT tuner calls, past its hooks; or else `module` itself."""
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    return module.model if tuners and isinstance(module, tuners.BaseTuner) else module


def is_growing_cache(value: object) -> bool:
    """The cache that a decoder makes for itself, in training too, unless `use_cache` is off."""
    caches = sys.modules.get("transformers.cache_utils")
    return caches is not None and type(value) is caches.DynamicCache


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _module_in(frame: FrameType) -> nn.Module | None:
    """The module whose method the frame runs."""
    code = frame.f_code
    first = frame.f_locals.get("self") if code.co_varnames[:1] == ("self",) else None
    return first if isinstance(first, nn.Module) else None


def calling_modules() -> list[nn.Module]:
    """From the innermost outwards."""
    return [module for frame in _frames() if (module := _module_in(frame)) is not None]


def is_generating() -> bool:
    return any(f.f_code.co_name == "generate" and _module_in(f) is not None for f in _frames())


def labelled_positions(shape: tuple[int, int], device: torch.device) -> Tensor:
    """Where the labels that the calling modules were given make the loss read the output.

    Hooks would miss them, since PEFT and TRL call a model's `forward` directly.
    """
    found: dict[int, tuple[str, Tensor]] = {}
    for frame in _frames():
        for name in ("labels", "shift_labels"):
            if name in frame.f_code.co_varnames and _module_in(frame) is not None:
                labels = frame.f_locals.get(name)
                if type(labels) is Tensor and labels.shape == shape:
                    found[id(labels)] = name, labels
    result = torch.zeros(shape, dtype=torch.bool, device=device)
    for name, labels in found.values():
        counts = labels.to(device) >= 0
        result |= counts
        if name == "labels":
            # A decoder predicts each label from the position before it.
            result[:, :-1] |= counts[:, 1:]
    return result
