"""A planned call as one autograd node. It skips `torch.library`, which doubles the host time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from normswap.layout import TensorMeta, TensorMetas, describe, picker
from normswap.runtime import backend, fallback, flops
from normswap.runtime.cache import LayoutCache, Tensors
from normswap.spec import DIFFERENTIABLE, Dropout, Kernel, Operands, Results, Spec
from normswap.torch_internals import (
    direct_apply,
    dispatch_mode_count,
    is_gradient_collector,
    node_class,
)

if TYPE_CHECKING:
    from normswap.launch.compile import DeviceProperties
    from normswap.launch.plan import Bound

_new = tuple.__new__
_ONLY_Y = (None,) * (len(Results._fields) - 1)


class Part(NamedTuple):
    """A spec, and the operands that it gets."""

    spec: Spec
    operands: TensorMetas


class _Backward(NamedTuple):
    """`gradients` picks what the node returns from the tensors of `launch`, if Triton can run."""

    launch: Bound | None
    gradients: Callable[[Sequence[Any]], Sequence[Tensor | None]]


def draw_seed(device: torch.device, generator: torch.Generator | None = None) -> Tensor:
    """A Philox key. Drawn on the device, it obeys seeding, checkpointing and CUDA graph replay."""
    return torch.empty((), dtype=torch.int64, device=device).random_(generator=generator)


class Plan:
    """Every decision for some parts and their layouts, made once. Making it compiles the forward.

    The node takes and returns only the tensors that are present, because autograd spends a
    microsecond on each `None`.
    """

    def __init__(self, parts: Sequence[Part], kernel: Kernel, card: DeviceProperties) -> None:
        from normswap.launch.plan import Bound, Slot, describe_forward

        self.kernel, self.spec, self.device = kernel, parts[0].spec, parts[0].operands["x"].device
        inputs = [Slot(i, name) for i, part in enumerate(parts) for name in part.operands]
        fields = Operands._fields
        self._present = picker(*[s.part * len(fields) + fields.index(s.name) for s in inputs])
        self._draws = any(isinstance(stage, Dropout) for stage in self.spec.stages)
        if self._draws:
            (part,) = parts
            seed = TensorMeta((), (), torch.int64, self.device)
            parts, inputs = (
                [Part(part.spec, {**part.operands, "seed": seed})],
                [*inputs, Slot(0, "seed")],
            )
        self.parts, self.inputs = parts, inputs

        described = [describe_forward(*part, card) for part in parts]
        self.launch = launch = Bound(described, inputs, self.device, card)
        every = [Slot(i, name) for i in range(len(parts)) for name in Results._fields]
        self.outputs = outputs = [slot for slot in every if slot in launch.places]
        kept = [part.spec.saved | set(one.kept) for part, one in zip(parts, described, strict=True)]
        self.saved = [slot for slot in launch.places if slot.name in kept[slot.part]]
        constant = [slot for slot in outputs if not self._carries_gradient(*slot)]
        self.records = len(constant) < len(outputs)

        self.pick_saved, self.pick_outputs = launch.picker(self.saved), launch.picker(outputs)
        self.pick_constant = constant and launch.picker(constant)
        self.only_output = launch.places[outputs[0]] if len(outputs) == 1 else None
        places = [outputs.index(slot) if slot in outputs else -1 for slot in every]
        self._results: Any = picker(*places) if len(parts) == 1 else None
        self.backwards: LayoutCache[_Backward] = LayoutCache()

    def _carries_gradient(self, part: int, result: str) -> bool:
        spec, operands = self.parts[part]
        names = {"x", *[name for stage in spec.prologue for name in stage.operands]}
        if result == "y" and not (spec.quant and not spec.quant.fake):
            names = set(DIFFERENTIABLE)
        elif result != "residual_out":
            return False
        return any(view.requires_grad for name, view in operands.items() if name in names)

    def run(self, operands: Tensors) -> Any:
        """The `Results`, from the `Operands`. Several parts give each one's `y`."""
        tensors = self._present(operands)
        if self._draws:
            tensors = (*tensors, draw_seed(self.device))
        if dispatch_mode_count():
            for spec, views in self.parts:
                flops.count(spec, views["x"].shape)
        if not (self.records and is_grad_enabled()):
            outputs = self.pick_outputs(self.launch.run(tensors))
        elif self.only_output is None:
            outputs = _apply(self, *tensors)
        else:
            return _new(Results, (_apply(self, *tensors),) + _ONLY_Y)
        return _new(Results, self._results((*outputs, None))) if self._results else outputs

    def plan_backward(self, given: Tensors) -> _Backward:
        """`given` holds the outputs' gradients, and then what was saved."""
        from normswap.launch.description import Description
        from normswap.launch.links import GRADIENTS
        from normswap.launch.plan import Bound, Slot, describe_backward

        views = describe(given)
        if views is None or not all(view is None or view.has_data for view in views):
            return _IN_PYTORCH
        slots = [Slot(s.part, GRADIENTS.get(s.name, "")) for s in self.outputs] + self.saved

        def bind(card: DeviceProperties) -> _Backward:
            described = []
            for i, (spec, operands) in enumerate(self.parts):
                own = {s.name: v for s, v in zip(slots, views, strict=True) if v and s.part == i}
                reached = ["x"] if "dy" in own or "dresidual_out" in own else []
                stages = spec.stages if "dy" in own else spec.prologue if reached else ()
                reached += [name for stage in stages for name in stage.operands]
                wanted = [n for n in DIFFERENTIABLE if n in reached and operands[n].requires_grad]
                described.append(
                    describe_backward(spec, operands, own, wanted, card)
                    if wanted
                    else Description()
                )
            launch = Bound(described, slots, self.device, card)
            gradients = [
                Slot(s.part, GRADIENTS[s.name]) if s.name in GRADIENTS else None
                for s in self.inputs
            ]
            return _Backward(launch, launch.picker([None, *gradients]))

        built = backend.build(self.kernel, self.device, bind)
        return self.backwards.put(
            given, views, None, _IN_PYTORCH if isinstance(built, str) else built
        )

    def backward_in_pytorch(self, given: Tensors) -> list[Tensor | None]:
        """For `create_graph`, and for gradients that no kernel can read."""
        count, gradients = len(self.outputs), []
        for i, (spec, operands) in enumerate(self.parts):
            upstream, saved = [
                {
                    s.name: t
                    for s, t in zip(slots, tensors, strict=True)
                    if s.part == i and t is not None
                }
                for slots, tensors in ((self.outputs, given[:count]), (self.saved, given[count:]))
            ]
            keep = self._kept_elements(saved["seed"]) if self._draws else None
            found = fallback.gradients(spec, operands, saved, upstream, keep)
            gradients += [found.get(name) for name in operands]
        return gradients

    def _kept_elements(self, seed: Tensor) -> Tensor:
        """Which elements dropout keeps with this seed, found by dropping ones and adding zeros."""
        tensors = [
            torch.full((1 + v.extent,), name == "x", dtype=v.dtype, device=v.device).as_strided(
                v.shape, v.strides
            )
            for name, v in self.parts[0].operands.items()
        ]
        outputs = self.pick_outputs(self.launch.run((*tensors[:-1], seed)))
        return Results(*self._results((*outputs, None))).residual_out != 0  # type: ignore[return-value]


_IN_PYTORCH = _Backward(None, list)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, *inputs: Tensor) -> Any:
        ctx.plan = plan
        tensors = plan.launch.run(inputs)
        ctx.save_for_backward(*plan.pick_saved(tensors))
        if plan.only_output is not None:
            return tensors[plan.only_output]
        ctx.set_materialize_grads(False)
        if plan.pick_constant:
            ctx.mark_non_differentiable(*plan.pick_constant(tensors))
        return plan.pick_outputs(tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        plan, given = ctx.plan, gradients + ctx.saved_tensors
        if not is_grad_enabled():
            # Saved-tensor hooks may have moved the saved tensors, so they are looked at again.
            launch, pick = plan.backwards.get(given) or plan.plan_backward(given)
            if launch is not None:
                return pick(launch.run(given))
        return None, *plan.backward_in_pytorch(given)


def _register_prehook(node: Any, hook: Callable[..., Any]) -> Any:
    """Before torch 2.13, a split backward takes the sum of a node's gradients for its first one."""
    register = super(type(node), node).register_prehook
    if node.plan.only_output is not None or not is_gradient_collector(hook):
        return register(hook)
    spec, operands = node.plan.parts[0]
    trains_prologue = any(
        operands[name].requires_grad
        for stage in spec.prologue
        for name in stage.operands
        if name != "residual"
    )
    if len(node.plan.parts) > 1 or trains_prologue:
        raise RuntimeError(
            "this PyTorch's split backward gives wrong gradients for a fused call with several "
            "results; use torch 2.13 or newer."
        )

    def first_only(gradients: Tensors) -> None:
        # The norm's parameters get their gradients from the first result alone.
        hook(gradients[:1])

    return register(first_only)


_apply = direct_apply(_Node)
if _node := node_class(_Node):
    _node.register_prehook = _register_prehook
