"""What the kernels that work on rows read, write and launch, in each direction."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import torch
import triton

from normswap.launch import tiles
from normswap.launch.compile import DeviceProperties
from normswap.launch.description import Description
from normswap.launch.folding import MAX_GROUPS, Folded
from normswap.launch.geometry import across, broadcast, is_flat
from normswap.launch.links import GRADIENTS, Gradient
from normswap.layout import TensorMeta, TensorMetas
from normswap.spec import DIFFERENTIABLE, PER, Add, Per, Round, Spec


def forward(spec: Spec, operands: TensorMetas, card: DeviceProperties) -> Description:
    if spec.quant and spec.quant.dtype == torch.float8_e4m3fn and not card.has_fp8:
        raise NotImplementedError("this card has no float8_e4m3fn conversion")
    result, x = Description(), operands["x"]
    views = _readable(spec, operands, x.shape, result)
    x, writes = views["x"], result.writes

    quant = spec.quant if spec.quant and not spec.quant.fake else None
    writes["y"] = _writable(spec, x, spec.layout, quant.dtype if quant else spec.out_dtype)
    if writes["y"].strides != x.dense(spec.layout).strides:
        result.rearranged["y"] = spec.layout
    if spec.residual_dtype:
        writes["residual_out"] = _writable(spec, x, operands["x"].order, spec.residual_dtype)
    per_row = x._replace(shape=spec.row_shape(x.shape)).dense(None, torch.float32)
    if spec.statistics:
        dtype = torch.promote_types(spec.residual_dtype or x.dtype, torch.float32)
        names = ("mean", "rstd") if spec.normalize and spec.normalize.centered else ("rstd",)
        writes |= dict.fromkeys(names, per_row._replace(dtype=dtype))
    if quant:
        writes["quant_scale"] = per_row
    views |= writes
    if quant and quant.scaling != "row":
        writes["quant_scale"] = per_row._replace(shape=(), strides=())
        views["quant_scale"] = per_row._replace(strides=(0,) * len(x.shape))

    folded = Folded(spec, x, views, _shared(spec, operands, x.shape, None))
    tile = tiles.choose(folded.problem(), card)
    result.launches.append(folded.launch(tile, triton.cdiv(folded.rows, tile.rows)))
    return result


def backward(
    spec: Spec,
    operands: TensorMetas,
    given: TensorMetas,
    wanted: Collection[str],
    card: DeviceProperties,
) -> Description:
    """`given` holds what was saved and the results' gradients. `wanted` names operands."""
    result, x = Description(), operands["x"]
    views = _readable(spec, given, x.shape, result)
    sample_axis = _sample_axis(spec, {name: operands[name] for name in wanted}, x)
    shared = _shared(spec, operands, x.shape, sample_axis)
    wide = spec.compute_dtype(x.dtype)

    gradients: dict[str, Gradient] = {}
    summed: TensorMetas = {}
    for name in wanted:
        view, label = operands[name], GRADIENTS[name]
        if name == "residual" and "x" in wanted and _adds_alike(spec, x, view):
            # Like the add that it replaces, the kernel hands both operands the same tensor.
            result.aliases[label] = GRADIENTS["x"]
        elif name in shared:
            gradients[name], summed[label] = "summed", view.dense()
            if sample_axis is not None and math.prod(view.shape) == spec.width(x.shape):
                # Autograd sums a gradient down to its operand's shape, and then rounds it.
                shape = (x.shape[sample_axis], *view.shape)
                summed[label] = view._replace(shape=shape).dense(None, wide)
        else:
            dtype = view.dtype if view.shape == x.shape else wide
            result.writes[label] = views[label] = _writable(spec, x, x.order, dtype)
            gradients |= {} if name == "x" else {name: "stored"}
    if summed:
        views["partials"] = TensorMeta((), (), wide, x.device)

    folded = Folded(spec, x, views, [n for n in shared if n in views], gradients, sample_axis)
    problem = folded.problem()
    tile = tiles.choose(problem, card)
    tile_count = math.ceil(folded.rows / tile.rows)
    limit = max(card.processors * tile.programs // folded.groups, 1)
    steps = math.ceil(tile_count / limit) if problem.reduces else 1
    programs = math.ceil(tile_count / steps)
    result.launches.append(folded.launch(tile, programs, steps))
    if summed:
        shape = (programs, len(summed), folded.groups * folded.width)
        result.sum_partials(summed, views["partials"]._replace(shape=shape).dense(), limit, card)
    return result


def _readable(
    spec: Spec, inputs: TensorMetas, shape: tuple[int, ...], result: Description
) -> TensorMetas:
    """The inputs as the kernel gets them: one whose strides it cannot follow is copied."""
    views = {}
    for name, view in inputs.items():
        per, operand = PER.get(name, Per.ELEMENT), name if name in PER else "x"
        if per is Per.COLUMN:
            folds = is_flat(view)
        else:
            folds = per is not Per.ELEMENT or bool(
                across(spec, broadcast(spec, operand, view, shape))
            )
        if not folds:
            result.copies[name] = order = _rows_last(spec, view) if view.shape == shape else None
            view = view.dense(order)
        views[name] = view if per is Per.CALL else broadcast(spec, operand, view, shape)
    return views


def _writable(
    spec: Spec, like: TensorMeta, order: Sequence[int] | None, dtype: torch.dtype
) -> TensorMeta:
    view = like.dense(order, dtype)
    return view if across(spec, view) else like.dense(_rows_last(spec, like), dtype)


def _rows_last(spec: Spec, view: TensorMeta) -> tuple[int, ...]:
    return (*[axis for axis in range(len(view.shape)) if axis not in spec.axes], *spec.axes)


def _varying_axes(spec: Spec, view: TensorMeta, shape: tuple[int, ...]) -> list[int]:
    """The axes of rows along which a broadcast operand has more than one value."""
    sizes = (1,) * (len(shape) - len(view.shape)) + view.shape
    return [axis for axis, size in enumerate(sizes) if size > 1 and axis not in spec.axes]


def _shared(
    spec: Spec, operands: TensorMetas, shape: tuple[int, ...], sample_axis: int | None
) -> list[str]:
    """The operands that are the same for all rows of a group."""
    return [
        name
        for name, view in operands.items()
        if PER[name] is Per.COLUMN
        or (
            name in DIFFERENTIABLE
            and view.shape != shape
            and set(_varying_axes(spec, view, shape)) <= {sample_axis}
        )
    ]


def _sample_axis(spec: Spec, wanted: TensorMetas, x: TensorMeta) -> int | None:
    """The first axis, if a gradient is summed over each sample's rows."""
    is_per_sample = any(
        PER[name] is Per.ELEMENT
        and view.shape != x.shape
        and _varying_axes(spec, view, x.shape) == [0]
        for name, view in wanted.items()
    )
    return 0 if is_per_sample and spec.groups == 1 and x.shape[0] <= MAX_GROUPS else None


def _adds_alike(spec: Spec, x: TensorMeta, residual: TensorMeta) -> bool:
    return (x.shape, x.dtype) == (residual.shape, residual.dtype) and all(
        isinstance(stage, Round) or (isinstance(stage, Add) and stage.factor == 1)
        for stage in spec.prologue
    )
