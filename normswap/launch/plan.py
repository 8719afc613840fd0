"""Launch plans: every decision for one spec and one set of tensor layouts, made once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import count, starmap
from typing import Any

import torch
from torch import Tensor

from normswap.launch import tiles
from normswap.launch.arguments import (
    PARAMETERS,
    UNSTRIDED,
    BackwardIO,
    Folded,
    ForwardIO,
    sum_launch,
)
from normswap.launch.compile import Card, Launch
from normswap.launch.geometry import column_strides, is_flat
from normswap.layout import View, arrange, memory_order
from normswap.runtime.cache import LayoutCache, picker
from normswap.spec import Kernel, NormSpec
from normswap.torch_internals import current_device, empty_strided_cuda

MAX_ROWS = 2**31 - 2**24
"""Row numbers are 32-bit, with room for the last tiles to overhang. Offsets are 64-bit."""
MAX_GROUPS = 2**16 - 1

Tensors = Sequence[Tensor | None]


def _used(slots: Sequence[Any]) -> int:
    """How many slots there are up to the last one that is filled."""
    return max(position for position, slot in enumerate(slots) if slot) + 1


class _Plan:
    """What the two directions share: input preparation, allocation and the device."""

    launches: list[Launch]
    """Until they are bound. They are most of a plan's memory, and each length has a plan."""

    def __init__(self, spec: NormSpec, card: Card, device: torch.device) -> None:
        self.spec, self.card = spec, card
        self._copied: list[int] = []
        self._empty = empty_strided_cuda
        if card.target is None:
            self._empty = lambda *view: torch.empty_strided(*view[:2], dtype=view[2], device=device)

    def _readable(self, names: Sequence[str], views: Sequence[Any]) -> list[Any]:
        """The inputs as the kernel gets them: the rare one that does not fold is copied."""
        result = []
        for position, (name, raw) in enumerate(zip(names, views, strict=False)):
            view = raw and View(*raw)
            if name in PARAMETERS:
                folds: Any = not view or is_flat(view)
            else:
                folds = not view or name in UNSTRIDED or column_strides(self.spec, view)
            if not folds:
                self._copied.append(position)
            result.append(view if folds else view.dense())
        return result

    def _writable(self, like: View, order: Sequence[int] | None, dtype: torch.dtype) -> View:
        view = like.dense(order, dtype)
        return view if column_strides(self.spec, view) else like.dense(None, dtype)

    def _place(self, inputs: Sequence[Any], outputs: Sequence[View | None]) -> list[int]:
        """Where the outputs lie in a call's tensors: the inputs, the new ones, and a `None`."""
        self._outputs = [view[:3] for view in outputs if view]
        positions = count(len(inputs))
        return [next(positions) if view else -1 for view in outputs]

    def _contiguous(self, inputs: Tensors) -> list[Tensor | None]:
        return [
            t.contiguous() if t is not None and i in self._copied else t
            for i, t in enumerate(inputs)
        ]


class ForwardPlan(_Plan):
    """Computes `Results` from `Operands` and a seed, all given as plain sequences."""

    kernel: Kernel
    """What the caller asked for, which decides what happens if the backward cannot be built."""

    def __init__(self, spec: NormSpec, views: Sequence[Any], card: Card) -> None:
        super().__init__(spec, card, View(*views[0]).device)
        self.inputs = self._readable(ForwardIO._fields, views)
        x, _, _, residual, _, input_bias, _, seed = self.inputs
        self.order = memory_order(x.shape, x.strides)
        self._may_switch_device = card.target is not None and torch.cuda.device_count() > 1
        self.backward_plans: LayoutCache[Any] = LayoutCache()

        quant = spec.quant if spec.quant and not spec.quant.fake else None
        y = self._writable(x, spec.layout, quant.dtype if quant else spec.out_dtype)
        self._rearrange = y.strides != x.dense(spec.layout).strides
        dtype = torch.promote_types(x.dtype, residual.dtype) if residual else x.dtype
        total = self._writable(x, self.order, dtype) if residual or input_bias or seed else None
        copy = y._replace(dtype=spec.copy_dtype) if spec.copy_dtype else None

        per_row = x._replace(shape=spec.row_shape(x.shape)).dense(None, torch.float32)
        scale = quant and (per_row if quant.scaling == "row" else View((), (), *per_row[2:]))
        spread = per_row._replace(dtype=torch.promote_types(dtype, torch.float32))
        statistics = [spread if spec.centered else None, spread] if spec.statistics else [None] * 2
        results = (y, total, copy, scale, *statistics)
        places = self._place(self.inputs, results)
        self._slots, self._results = [*range(len(self.inputs)), *places], picker(*places)
        self.operand_count, self.result_count = _used(self.inputs[:-1]), _used(results)
        self.is_plain = self.result_count == 1 and spec.gate == "none" and spec.quant is None
        if scale and not scale.shape:
            scale = per_row._replace(strides=(0,) * len(x.shape))

        io = ForwardIO._make([*self.inputs, y, total, copy, scale, *statistics])
        folded = Folded(spec, io, self.order)
        if folded.rows > MAX_ROWS or spec.groups > MAX_GROUPS:
            raise NotImplementedError(f"a launch covers {MAX_ROWS} rows of {MAX_GROUPS} groups")
        if spec.quant and spec.quant.dtype == torch.float8_e4m3fn and not card.has_fp8:
            raise NotImplementedError("this card has no float8_e4m3fn conversion")
        tile = tiles.choose(folded.problem(), card)
        self.launches = [folded.launch(tile, -(-folded.rows // tile.rows))]

    def bind(self, kernel: Kernel) -> ForwardPlan:
        """Compiles the kernel, if this is its first use."""
        self._run, self.kernel = self.launches[0].bind(self.card, self._slots), kernel
        del self.launches, self._slots
        return self

    def __call__(self, inputs: Tensors) -> Any:
        if self._may_switch_device and current_device() != self.card.index:
            with torch.cuda.device(self.card.index):
                return self(inputs)
        if self._copied:
            inputs = self._contiguous(inputs)
        tensors = (*inputs, *starmap(self._empty, self._outputs), None)
        self._run(tensors)
        results = self._results(tensors)
        if self._rearrange:
            return arrange(results[0], self.spec.layout).clone(), *results[1:]
        return results


class BackwardPlan(_Plan):
    """Computes the gradients of the first six `Operands`, as far as `needs` asks for them.

    It returns them as autograd wants them: between a `None` for the plan and one for the scale.
    """

    def __init__(self, forward: ForwardPlan, views: Sequence[Any], needs: Sequence[bool]) -> None:
        super().__init__(forward.spec, forward.card, forward.inputs[0].device)
        spec, card = self.spec, self.card
        inputs = self._readable(BackwardIO._fields, views)
        x, weight, bias, residual, gate, input_bias = [
            view if needed else None for view, needed in zip(forward.inputs, needs, strict=False)
        ]
        if not any(inputs[:5]):
            weight = bias = gate = None
        # Like the add that it replaces, the kernel hands both operands the same tensor.
        shares = bool(x and residual and x.dtype == residual.dtype) and (
            spec.residual_scale == 1 and not spec.dropout
        )
        full = [
            view and self._writable(view, forward.order, view.dtype)
            for view in (x, None if shares else residual, gate)
        ]
        summed = [view and view.dense() for view in (weight, bias, input_bias)]
        sums = [view is not None for view in summed]

        h = inputs[BackwardIO._fields.index("h")]
        wide = torch.promote_types(h.dtype, torch.float32)
        partials = View((), (), wide, h.device) if any(sums) else None
        folded = Folded(spec, BackwardIO._make([*inputs, *full, partials]), forward.order)
        tile = tiles.choose(folded.problem(sums), card)
        limit = max(card.processors * tile.programs // spec.groups, 1)
        tile_count = math.ceil(folded.rows / tile.rows)
        steps = math.ceil(tile_count / limit)
        programs = math.ceil(tile_count / steps)
        self.launches = [folded.launch(tile, programs, steps, sums)]
        if partials:
            partials = partials._replace(shape=(programs, 3, spec.groups * folded.width)).dense()
            self.launches.append(sum_launch(summed, partials, limit, card))

        places = self._place(inputs, (*full, partials, *summed))
        dx, dresidual, dgate, scratch, dweight, dbias, dinput_bias = places
        self._slots = [[*range(len(inputs)), *places[:4]], [*places[4:], scratch]]
        gradients = [dx, dweight, dbias, dx if shares else dresidual, dgate, dinput_bias]
        self._results = picker(-1, *gradients, -1)

    def bind(self) -> BackwardPlan:
        """Compiles the kernels, if this is their first use."""
        pairs = zip(self.launches, self._slots, strict=False)
        self._runs = [launch.bind(self.card, slots) for launch, slots in pairs]
        del self.launches, self._slots
        return self

    def __call__(self, inputs: Tensors) -> Tensors:
        """Autograd has already made the tensors' device current."""
        if self._copied:
            inputs = self._contiguous(inputs)
        tensors = (*inputs, *starmap(self._empty, self._outputs), None)
        for run in self._runs:
            run(tensors)
        return self._results(tensors)
