"""The quantised linear layers of bitsandbytes."""

from __future__ import annotations

import copy
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normswap.torch_internals import weight_and_bias, without_subclasses


class Format(NamedTuple):
    """How a 4-bit weight is stored.

    Attributes:
        block: how many weights share a scale.
        group: how many scales share a scale of their own under double quantisation, or else 0.
        dtype: that of the weight before it was quantised.
    """

    kind: str
    block: int
    group: int
    dtype: torch.dtype


class Packed(NamedTuple):
    """The tensors of a 4-bit weight. Each byte of `codes` holds two, the first in its high half.

    Under double quantisation, a block's scale is `scale_table[scales] * group_scales + offset`.
    """

    codes: Tensor
    scales: Tensor
    scale_table: Tensor | None = None
    group_scales: Tensor | None = None
    offset: Tensor | None = None


def is_linear(module: nn.Module) -> bool:
    """Such a layer writes to nothing but its own weights, and returns a fresh tensor."""
    layers = sys.modules.get("bitsandbytes.nn.modules")
    return layers is not None and type(module).forward in (
        layers.Linear4bit.forward,
        layers.Linear8bitLt.forward,
    )


def is_4bit(module: nn.Module) -> bool:
    layers = sys.modules.get("bitsandbytes.nn.modules")
    return layers is not None and isinstance(module, layers.Linear4bit)


def functions_of(layer: nn.Module) -> tuple[object, ...]:
    """What a call of a 4-bit layer runs, forward and backward."""
    library = sys.modules["bitsandbytes"]
    node = sys.modules["bitsandbytes.autograd._functions"].MatMul4Bit
    functions = library.matmul_4bit, library.functional.dequantize_4bit
    return type(layer).forward, node.forward, node.backward, *functions


def is_settled(layer: Any) -> bool:
    """Whether a call would change nothing in the layer.

    It restores a state that FSDP has dropped, picks a missing compute dtype, and casts the bias.
    """
    (weight, bias), dtype = weight_and_bias(layer), layer.compute_dtype
    has_state = getattr(weight, "quant_state", None) is not None
    has_dtype = dtype is not None and layer.compute_type_is_set
    return has_state and has_dtype and (bias is None or bias.dtype is dtype)


def read(layer: Any) -> tuple[Packed, Format, Any] | None:
    """A settled layer's tensors, its format and its `QuantState`, if that is of the usual kind."""
    weight, layers = weight_and_bias(layer)[0], sys.modules["bitsandbytes.nn.modules"]
    # FSDP may drop the weight's state between a checkpoint's two runs.
    state = getattr(weight, "quant_state", None) or layer.quant_state
    with without_subclasses():
        # Pickling turns it into a plain parameter, with the same attributes.
        if type(weight) not in (layers.Params4bit, nn.Parameter) or weight.requires_grad:
            return None
        codes = weight.data
    is_transposed = state.shape != (layer.out_features, layer.in_features)
    if is_transposed or vars(state).get("packing_format_for_cpu"):
        return None
    packed, group = Packed(codes, state.absmax), 0
    if state.nested:
        inner = state.state2
        packed = Packed(codes, state.absmax, inner.code, inner.absmax, state.offset)
        group = inner.blocksize
    return packed, Format(state.quant_type, state.blocksize, group, state.dtype), state


def most_packed_rows() -> int:
    """Above this, the library always dequantises. Older releases do so from two rows on."""
    return getattr(sys.modules.get("bitsandbytes.backends.cuda.ops"), "_gemm_4bit_custom_max_m", 1)


def multiplies_packed(x: Tensor, dtype: torch.dtype, out: int, block: int) -> bool:
    """Whether the library expects its matmul on packed weights to beat dequantising first."""
    width, cuda = x.shape[-1], sys.modules.get("bitsandbytes.backends.cuda.ops")
    if not x.is_cuda or width % block:
        return False
    rows = x.numel() // width
    if rows > most_packed_rows():
        return False
    prefers = getattr(cuda, "_gemm_4bit_use_custom_fn", None)
    return prefers is None or prefers(x.device.index, dtype, rows, out, width)


def dequantise(codes: Tensor, state: Any, dtype: torch.dtype | None = None) -> Tensor:
    """The library's own result, rounded once to `dtype` or to that of the original weight."""
    if dtype is not None:
        state = copy.copy(state)
        state.dtype = dtype
    return sys.modules["bitsandbytes.functional"].dequantize_4bit(codes.view(-1, 1), state)


def code_values(stored: Format, device: torch.device) -> Tensor:
    """What the 16 codes stand for. The kernels have their own tables, and ignore the state's."""
    functional, shape = sys.modules["bitsandbytes.functional"], torch.Size((1, stored.block))
    pairs = torch.arange(0x01, 0x100, 0x22, dtype=torch.uint8, device=device)
    scale = torch.ones(1, dtype=torch.float32, device=device)
    state = functional.QuantState(scale, shape, None, stored.block, stored.kind, torch.float32)
    return dequantise(pairs.repeat(stored.block // 16), state).flatten()[:16]


def layer_with(weight: Tensor, bias: Tensor, stored: Format) -> nn.Module:
    """A new layer that quantises `weight`, and computes in the dtype of `bias`."""
    layers = sys.modules["bitsandbytes.nn.modules"]
    layer = layers.Linear4bit(*weight.shape[::-1], compute_dtype=bias.dtype, device="meta")
    options = {"blocksize": stored.block, "compress_statistics": bool(stored.group)}
    unpacked = layers.Params4bit(weight.to(stored.dtype), quant_type=stored.kind, **options)
    layer.weight, layer.bias = unpacked.to(weight.device), nn.Parameter(bias)
    return layer
