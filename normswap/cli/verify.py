"""Running a norm, or what a site calls, on Triton against its original.

Each check runs a copy with random parameters on a few random rows, on the GPU if there is one.
"""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from normswap.cli.accuracy import Check, Noise, device, evaluate, evaluate_exactly, judge
from normswap.fuse.fusions import gated, modulation
from normswap.fuse.fusions.rotary import Arguments, site_for
from normswap.fuse.method import Fusion
from normswap.patched.feature import Example
from normswap.patched.options import Options
from normswap.recognize.modules import argument_names, original_class
from normswap.recognize.probe import recognize
from normswap.spec import Kernel
from normswap.swap import patching
from normswap.swap.reporting import report

_ROWS = 16
_BATCH, _HEADS, _TOKENS, _HEAD = 2, 3, 5, 32
_ROTATED_ROWS = [(_BATCH, _HEADS, _TOKENS), (_BATCH, _TOKENS, _HEADS), (_TOKENS, _HEADS)]
_TABLE_ROWS = [
    (_BATCH, _TOKENS),
    (_TOKENS,),
    (_BATCH, 1, _TOKENS),
    (_BATCH, _TOKENS, 1),
    (_TOKENS, 1),
]


class Unchecked(Exception):
    """Why no check can be made."""


def verify_example(module: nn.Module, example: Example, dtype: torch.dtype) -> Check:
    """A module that a feature takes over."""
    original, inputs = example.shrink(patching.unpatch(copy.deepcopy(module)), Noise(dtype))
    try:
        theirs = evaluate(original, inputs, dtype)
    except RuntimeError as error:
        raise Unchecked(f"its own code does not run with smaller weights ({error})") from None
    patched = copy.deepcopy(original)
    patching.apply(patched, Options(Kernel.TRITON))
    ours = evaluate(patched, inputs, dtype)
    reason = report(patched).sites[0].reason
    return judge(ours, theirs, evaluate_exactly(original.double(), inputs, dtype), reason)


class _Norm(nn.Module):
    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.norm, self.gate_names = norm, argument_names(original_class(norm))[1:]

    def forward(self, x: Tensor, *gate: Tensor) -> Tensor:
        return self.norm(x, **dict(zip(self.gate_names, gate, strict=False)))


class _Modulated(nn.Module):
    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return self.norm(x) * (1 + scale) + shift


class _Gated(nn.Module):
    def __init__(self, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return self.activation(a) * b


def verify_norm(module: nn.Module, dtype: torch.dtype) -> Check:
    noise = Noise(dtype)
    norm = _with_random_parameters(module, noise)
    formula = recognize(norm)
    # Each of a GroupNorm's groups is a row.
    rows = _BATCH if formula.solution and formula.spec.per_channel else _ROWS
    inputs = [noise((rows, *formula.example[1:])) for _ in range(1 + formula.has_gate)]
    return _compare(_Norm(norm), inputs, None)


def verify_modulation(module: nn.Module, dtype: torch.dtype) -> Check:
    """`module(x) * (1 + scale) + shift`, with a scale and a shift for each sample."""
    noise = Noise(dtype)
    norm = _with_random_parameters(module, noise)
    formula = recognize(norm)
    if (
        formula.solution is None
        or formula.has_gate
        or formula.spec.axes != (len(formula.example) - 1,)
    ):
        raise Unchecked("its norm is not a plain one over the last axis")
    width = formula.spec.width(formula.example) * formula.spec.groups
    inputs = [noise((_BATCH, tokens, width)) for tokens in (_TOKENS, 1, 1)]
    return _compare(_Modulated(norm), inputs, modulation.FUSION)


def verify_gated(activation: Callable[[Tensor], Tensor], dtype: torch.dtype) -> Check:
    """`activation(a) * b`."""
    noise = Noise(dtype)
    inputs = [scale * noise((_BATCH, _TOKENS, 96)) for scale in (3, 1)]
    return _compare(_Gated(copy.deepcopy(activation)), inputs, gated.FUSION)


def verify_rotation(
    function: Callable[..., Any], arguments: Arguments, dtype: torch.dtype
) -> Check:
    """`function`, called with the literal `arguments`, in the first layout that is fused."""
    noise, declined = Noise(dtype), []
    for places, columns, rows, table_rows in itertools.product(
        arguments.tensor_places(), (_HEAD, _HEAD // 2), _ROTATED_ROWS, _TABLE_ROWS
    ):
        inputs = [noise((*rows, _HEAD)) for _ in places[2:]]
        tables = [noise((*table_rows, columns)) for _ in ("cos", "sin")]
        site = site_for(arguments, Kernel.TRITON)
        call = functools.partial(_call_with, arguments, places)
        plain = functools.partial(site.expression.original, function)
        try:
            original = evaluate(functools.partial(call, plain, tables), inputs, dtype)
        except Exception:
            # Only the function knows which layouts it takes.
            continue
        if [y.shape for y in original.outputs] != [x.shape for x in inputs]:
            continue
        fused = functools.partial(site.run, nn.Module(), function)
        ours = evaluate(functools.partial(call, fused, tables), inputs, dtype)
        if reason := site.outcomes[0]:
            declined.append(str(reason))
            continue
        wide = [table.double() for table in tables]
        exact = evaluate_exactly(functools.partial(call, plain, wide), inputs, dtype)
        return judge(ours, original, exact, "")
    raise Unchecked([*declined, "it does not run on tensors and two tables alone"][0])


def _call_with(
    arguments: Arguments,
    places: Sequence[int],
    function: Callable[..., Any],
    tables: Sequence[Tensor],
    *rotated: Tensor,
) -> Any:
    return function(*arguments.filled(places, [*rotated, *tables]))


def _with_random_parameters(module: nn.Module, noise: Noise) -> nn.Module:
    norm = patching.unpatch(copy.deepcopy(module))
    norm.to_empty(device=device()).to(noise.dtype).requires_grad_()
    for tensor in (*norm.parameters(), *norm.buffers()):
        tensor.data = 1 + 0.3 * noise(tensor.shape)
    return norm


def _compare(original: nn.Module, inputs: list[Tensor], fusion: Fusion | None) -> Check:
    """`original` has one site of this `fusion`, or else one norm."""
    dtype = inputs[0].dtype
    try:
        theirs = evaluate(original, inputs, dtype)
    except RuntimeError:
        # Some norms are written for parameters that stay in fp32.
        theirs = evaluate(original.float(), inputs, dtype)
    patched = copy.deepcopy(original)
    patching.apply(patched, Options(Kernel.TRITON, fuse=fusion is not None))
    ours = evaluate(patched, inputs, dtype)
    found = report(patched)
    entries = [e for e in found.sites if e.computes == fusion.name] if fusion else found.swapped
    if not entries:
        raise Unchecked("it is not taken outside its model")
    exact = evaluate_exactly(original.double(), inputs, dtype)
    reason = "" if entries[0].backend == "triton" else entries[0].reason or None
    return judge(ours, theirs, exact, reason)
