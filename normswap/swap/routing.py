"""Deciding how one kind of call of a recognised norm runs.

Recognition saw one fp32 call on a CPU. A real call may have another rank, dtypes, layout, device
or autocast state, and the original may branch on any of them. So the original is recorded again
under those very conditions, on a few rows, and solved again.
"""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from normswap.layout import View, memory_order
from normswap.recognize.fit import solve
from normswap.recognize.probe import Form
from normswap.recognize.record import NATIVE, Program, Refusal, record
from normswap.recognize.standin import StandIn
from normswap.runtime import backend
from normswap.runtime.cache import remember
from normswap.runtime.call import autocast_state
from normswap.spec import FLOAT_DTYPES, Kernel, NormSpec


class SwapRoute(NamedTuple):
    """A `Route` of a swapped norm.

    Attributes:
        frees_input: the original leaves its input free to be changed in place.
        original_below: the original is faster on all inputs with fewer elements.
    """

    plan: Any
    reason: str
    frees_input: bool = False
    original_below: int = 0


def make_route(
    module: nn.Module,
    form: Form,
    views: Sequence[Any],
    kernel: Kernel,
    copy_dtype: torch.dtype | None,
) -> SwapRoute:
    """Plans a call on `Operands` like `views`, or says why the original must take it."""
    x = View(*views[0])
    reason = backend.why_not_triton(kernel, x.device) or form.reason
    if reason:
        return SwapRoute(None, reason)
    try:
        with warnings.catch_warnings(), torch.enable_grad():
            warnings.simplefilter("ignore")
            spec, program = _solve_call(module, form, _inputs(form, views))
    except Refusal as refusal:
        return SwapRoute(None, f"this call is not covered: {refusal}")

    is_small = backend.is_small(kernel, spec, x)
    if spec.out_dtype == torch.float32 and spec.layout is None and not is_small:
        spec = dataclasses.replace(spec, copy_dtype=copy_dtype)
    names = [step.name for step in program.computing_steps]
    is_one_op = len(names) == 1 and names[0] in NATIVE
    if is_one_op and is_small:
        limit = backend.smallest_input(spec.width(x.shape), x.device)
        return SwapRoute(None, backend.TOO_SMALL, original_below=limit)
    route = backend.choose(spec, views, kernel)
    return SwapRoute(route.plan, route.reason, not program.saves_input)


def _inputs(form: Form, views: Sequence[Any]) -> dict[str, View]:
    """What the original would be given, by the names that a `Program` uses."""
    x, weight, bias, residual, gate = [raw and View(*raw) for raw in views[:5]]
    present = [view for view in (x, weight, bias, residual, gate) if view]
    if any(view.device != x.device or view.dtype not in FLOAT_DTYPES for view in present):
        raise Refusal("its tensors are not floating-point tensors on one device")
    if backend.lacks_data(views):
        raise Refusal("a tensor holds no data")
    if any(view and view.shape != x.shape for view in (residual, gate)):
        raise Refusal("its inputs differ in shape")
    if residual:
        order = memory_order(x.shape, x.strides)
        if any(n > 1 and stride == 0 for n, stride in zip(x.shape, x.strides, strict=True)):
            raise Refusal("the first operand of the add is broadcast")
        x = x.dense(order, torch.promote_types(x.dtype, residual.dtype))
    named = {"x": x, "gate": gate, f".{form.weight}": weight, f".{form.bias}": bias}
    return {name: view for name, view in named.items() if view}


def _solve_call(module: nn.Module, form: Form, inputs: dict[str, View]) -> tuple[NormSpec, Program]:
    x = inputs["x"]
    whole = form.whole_axes(len(x.shape))
    if whole[0] < 0 or whole[-1] >= len(x.shape):
        raise Refusal("its input has too few axes")
    few_rows = tuple(n if axis in whole else 2 + axis % 2 for axis, n in enumerate(x.shape))
    small = {
        name: view._replace(shape=few_rows).dense(memory_order(view.shape, view.strides))
        if name in ("x", "gate")
        else view.dense()
        for name, view in inputs.items()
    }
    key = (tuple(small.items()), autocast_state(x.device.type))
    if key not in form.solved:
        try:
            program = record(StandIn(module).forward(module.training), small)
            solution = solve(program)
            roles = [name and name[1:] for name in solution[1:]]
            if roles != [form.weight, form.bias] or not set(solution.spec.axes) <= set(whole):
                raise Refusal("it normalises other axes at this rank")
            remember(form.solved, key, (solution.spec, program))
        except Refusal as refusal:
            remember(form.solved, key, str(refusal))
    if isinstance(form.solved[key], str):
        raise Refusal(form.solved[key])

    spec, program = form.solved[key]
    if program.reads_sizes:
        # The original looks at its input's size, so only a run at this size shows what it does.
        with torch.no_grad():
            full = record(StandIn(module).forward(module.training), inputs)
        if full.outline() != program.outline():
            raise Refusal("it computes something else at this size")
        spec = dataclasses.replace(spec, layout=full.layout)
    return spec, program
