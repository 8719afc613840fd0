"""Recognising a rotary embedding by what it computes.

A call of such a function takes one tensor or several, and then the tables of cos and sin.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from normswap import reference
from normswap.layout import TensorMeta, TensorMetas
from normswap.recognize import fit, formulas
from normswap.recognize.guard import ROOT
from normswap.recognize.probe import FunctionCall
from normswap.recognize.record import ROTATION, Program, Refusal
from normswap.runtime.modes import autocast_dtype
from normswap.spec import FLOAT_DTYPES, Operands, Rotate, Spec

_PRIMES = (3, 5, 7, 11, 13, 17, 19, 23, 29)
_MOST_PIECES = 64
_CPU = torch.device("cpu")


class Rotation(NamedTuple):
    """A spec for each rotated tensor, and the inputs that the original keeps for its backward."""

    specs: list[Spec]
    saved: frozenset[str]


class RotationFormula(formulas.Formula):
    """Its root is a `FunctionCall` whose values include the tensors, at `places`."""

    def __init__(self, places: Sequence[int]) -> None:
        super().__init__()
        self.places = places

    def solve_call(self, call: FunctionCall, views: Sequence[TensorMeta]) -> Rotation:
        """`views` are those of the call's tensors. It is recorded on a few rows of each."""
        x = views[0]
        if any(v.device != x.device or v.dtype not in FLOAT_DTYPES or not v.shape for v in views):
            raise Refusal("its tensors are not floating-point tensors on one device")
        if views[-1].shape != views[-2].shape:
            raise Refusal("its tables differ in shape")
        # Equal sizes map to the same prime, and different sizes to different ones.
        primes = tuple(p for p in _PRIMES if all(view.shape[-1] % p for view in views))
        sizes = dict.fromkeys(size for view in views for size in view.shape[:-1] if size > 1)
        if len(sizes) > len(primes):
            raise Refusal("its tensors have too many different axes")
        few = dict(zip(sizes, primes, strict=False))
        inputs = {
            f"{ROOT}[1][{place}]": view for place, view in zip(self.places, views, strict=True)
        }
        small = {
            name: v._replace(shape=(*[few.get(n, 1) for n in v.shape[:-1]], v.shape[-1])).dense(
                v.order
            )
            for name, v in inputs.items()
        }

        def record(given: TensorMetas, row_sizes: tuple[int, ...]) -> Program:
            grammar = ROTATION._replace(row_sizes=row_sizes)
            return self.record(
                call, lambda box, _: call.run(box), given, grammar, count=len(views) - 2
            )

        with torch.enable_grad():
            trained = formulas.all_trained(small)
            key = (*trained.values(), autocast_dtype(x.device.type))
            specs, program = self.solved(key, lambda: _solve(record(trained, primes)))
        if program.reads_sizes:
            # Only a run at this size shows what the original does with it.
            with torch.no_grad():
                if record(inputs, (2**61 - 1,)).outline() != program.outline():
                    raise Refusal("it computes something else at this size")
        return Rotation(specs, self.saved(small, lambda given: record(given, primes)))


def _solve(program: Program) -> tuple[list[Spec], Program]:
    specs = []
    with fit.replaying():
        inputs = fit.random_inputs(program)
        *xs, cos, sin = inputs.values()
        for x, y, output in zip(xs, program.replay(inputs), program.outputs, strict=True):
            for stage in _candidates(x.shape, cos.shape):
                spec = Spec((x.ndim - 1,), torch.float64, epilogue=(stage,))
                if fit.is_close(y, reference.run(spec, Operands(x, cos=cos, sin=sin)).y):
                    break
            else:
                raise Refusal("it is not `x * cos + rotate(x) * sin` for any pairing")
            if stage.head // stage.run > _MOST_PIECES:
                raise Refusal(f"a head of {stage.head} cannot be cut into even pieces")
            specs.append(dataclasses.replace(spec, out_dtype=output.dtype, layout=output.layout))
    return specs, program


def _candidates(shape: Sequence[int], table: Sequence[int]) -> Iterator[Rotate]:
    head, columns = shape[-1], table[-1]
    placements = [
        axes
        for axes in itertools.combinations(range(len(shape) - 1), len(table) - 1)
        if all(size in (1, shape[axis]) for size, axis in zip(table, axes, strict=False))
    ]
    pairings: tuple[Any, ...] = ("halves", "interleaved", "unzipped")
    cuts = [(columns, False), (columns, True), (2 * columns, True)]
    for backwards, pairing, (rotary_dim, per_pair), axes in itertools.product(
        (False, True), pairings, cuts, placements
    ):
        if rotary_dim % 2 == 0 and (
            rotary_dim == head or (rotary_dim < head and pairing != "unzipped")
        ):
            yield Rotate(head, rotary_dim, pairing, per_pair, backwards, axes)


def examples(count: int) -> Iterator[list[TensorMeta]]:
    """Layouts to try before any call is seen, for `count` rotated tensors and their tables."""
    for rank, table_rank, columns in itertools.product((4, 3), (3, 2, 4), (16, 8)):
        x, table = [
            TensorMeta((*[2] * (r - 1), n), (), torch.float32, _CPU).dense()
            for r, n in ((rank, 16), (table_rank, columns))
        ]
        yield [*[x] * count, table, table]


_formulas: list[RotationFormula] = []


def recognize(call: FunctionCall, places: Sequence[int]) -> RotationFormula:
    return formulas.find(
        _formulas, call, lambda: RotationFormula(places), lambda formula: formula.places == places
    )
