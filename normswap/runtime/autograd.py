"""A planned call as one autograd node. It skips `torch.library`, which doubles the host time."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from normswap.layout import TensorMeta, TensorMetas, describe, picker
from normswap.reasons import Unsupported
from normswap.runtime import backend, fallback, flops
from normswap.runtime.cache import LayoutCache, Tensors
from normswap.spec import (
    DIFFERENTIABLE,
    PER,
    Add,
    Dropout,
    Kernel,
    Operands,
    Per,
    Results,
    Round,
    Spec,
)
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


class _Backward(NamedTuple):
    """`gradients` picks what the node returns from the tensors of `launch`, if Triton can run."""

    launch: Bound | None
    gradients: Callable[[Sequence[Any]], Sequence[Tensor | None]]


def draw_seed(device: torch.device, generator: torch.Generator | None = None) -> Tensor:
    """A Philox key. Drawn on the device, it obeys seeding, checkpointing and CUDA graph replay."""
    return torch.empty((), dtype=torch.int64, device=device).random_(generator=generator)


def needs_backward(operands: TensorMetas) -> bool:
    return is_grad_enabled() and any(meta.requires_grad for meta in operands.values())


class Plan:
    """How a spec runs on tensors of these layouts. Constructing it compiles the forward.

    An `exposed` operand is one that the replaced code would not have saved, and that other code
    may change. If the backward reads it, the node gets a snapshot of it.

    The node takes and returns only the tensors that are present, because autograd spends a
    microsecond on each `None`.
    """

    def __init__(
        self,
        spec: Spec,
        operands: TensorMetas,
        exposed: Collection[str],
        kernel: Kernel,
        card: DeviceProperties,
    ) -> None:
        from normswap.launch.plan import Bound, describe_forward

        self.spec, self.kernel, self.device = spec, kernel, operands["x"].device
        self._present = picker(*map(Operands._fields.index, operands))
        self._snapshots: list[tuple[int, Callable[[Tensor], Tensor]]] = []
        self.operands = operands = dict(operands)
        parameters = []
        for i, (name, meta) in enumerate(operands.items()):
            if name in exposed and name in spec.saved and needs_backward(operands):
                if PER[name] is Per.COLUMN:
                    parameters.append(name)
                    continue
                operands[name] = dense = meta.dense(meta.order)
                is_dense = dense.strides == meta.strides
                self._snapshots.append((i, Tensor.clone if is_dense else dense.copy_of))
        self._draws = any(isinstance(stage, Dropout) for stage in spec.stages)
        if self._draws:
            operands["seed"] = TensorMeta((), (), torch.int64, self.device)

        described = describe_forward(spec, operands, card)
        self.launch = launch = Bound(described, operands, self.device, card)
        places = launch.places
        self.outputs = outputs = [name for name in Results._fields if name in places]
        self.saved = [name for name in places if name in {*spec.saved, *described.kept}]
        constant = [name for name in outputs if not self._carries_gradient(name)]
        self.records = len(constant) < len(outputs)

        self.pick_saved = picker(*[places[name] for name in self.saved])
        is_add = all(stage == Add("residual") or type(stage) is Round for stage in spec.prologue)
        self.adds_only = is_add and outputs[1:2] == ["residual_out"]
        self.cloned = [self.saved.index(name) for name in parameters]
        self.pick_outputs = picker(*[places[name] for name in outputs])
        self.pick_constant = picker(*[places[name] for name in constant]) if constant else None
        self.only_output = places[outputs[0]] if len(outputs) == 1 else None
        self._results = picker(*[outputs.index(n) if n in outputs else -1 for n in Results._fields])
        self.backwards: LayoutCache[_Backward] = LayoutCache()

    def _carries_gradient(self, result: str) -> bool:
        spec = self.spec
        names = {"x", *[name for stage in spec.prologue for name in stage.operands]}
        if result == "y" and not (spec.quant and not spec.quant.fake):
            names = set(DIFFERENTIABLE)
        elif result != "residual_out":
            return False
        return any(meta.requires_grad for name, meta in self.operands.items() if name in names)

    def run(self, operands: Tensors) -> Results:
        tensors = self._present(operands)
        if self._snapshots:
            tensors = list(tensors)
            for place, snapshot in self._snapshots:
                tensors[place] = snapshot(tensors[place])
        if self._draws:
            tensors = (*tensors, draw_seed(self.device))
        if dispatch_mode_count():
            flops.count(self.spec, self.operands["x"].shape)
        if not (self.records and is_grad_enabled()):
            outputs = self.pick_outputs(self.launch.run(tensors))
        elif self.only_output is None:
            outputs = _apply(self, *tensors)
        else:
            return _new(Results, (_apply(self, *tensors),) + _ONLY_Y)
        return _new(Results, self._results((*outputs, None)))

    def plan_backward(self, given: Tensors) -> _Backward:
        """`given` holds the outputs' gradients, and then what was saved."""
        from normswap.launch.description import Description
        from normswap.launch.links import GRADIENTS
        from normswap.launch.plan import Bound, describe_backward

        metas, spec, operands = describe(given), self.spec, self.operands
        if metas is None or not all(meta is None or meta.has_data for meta in metas):
            return _IN_PYTORCH
        names = [GRADIENTS.get(name, "") for name in self.outputs] + self.saved
        own = {name: meta for name, meta in zip(names, metas, strict=True) if meta}
        reached = ["x"] if "dy" in own or "dresidual_out" in own else []
        stages = spec.stages if "dy" in own else spec.prologue if reached else ()
        reached += [name for stage in stages for name in stage.operands]
        wanted = [n for n in DIFFERENTIABLE if n in reached and operands[n].requires_grad]

        def bind(card: DeviceProperties) -> _Backward:
            work = describe_backward(spec, operands, own, wanted, card) if wanted else Description()
            launch = Bound(work, names, self.device, card)
            gradients = [GRADIENTS.get(name) for name in operands]
            return _Backward(launch, launch.picker([None, *gradients]))

        try:
            built = backend.build(self.kernel, self.device, bind)
        except Unsupported:
            built = _IN_PYTORCH
        return self.backwards.put(given, metas, None, built)

    def backward_in_pytorch(self, given: Tensors) -> list[Tensor | None]:
        """For `create_graph`, and for gradients that are not plain dense tensors."""
        count = len(self.outputs)
        upstream, saved = [
            {name: t for name, t in zip(names, tensors, strict=True) if t is not None}
            for names, tensors in ((self.outputs, given[:count]), (self.saved, given[count:]))
        ]
        keep = self._kept_elements(saved["seed"]) if self._draws else None
        found = fallback.gradients(self.spec, self.operands, saved, upstream, keep)
        return [found.get(name) for name in self.operands]

    def _kept_elements(self, seed: Tensor) -> Tensor:
        """Which elements dropout keeps with this seed, found by dropping ones and adding zeros."""
        tensors = [
            torch.full((1 + v.extent,), name == "x", dtype=v.dtype, device=v.device).as_strided(
                v.shape, v.strides
            )
            for name, v in self.operands.items()
        ]
        outputs = self.pick_outputs(self.launch.run((*tensors[:-1], seed)))
        return outputs[self.outputs.index("residual_out")] != 0


_IN_PYTORCH = _Backward(None, list)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, *inputs: Tensor) -> Any:
        ctx.plan = plan
        tensors = plan.launch.run(inputs)
        saved = plan.pick_saved(tensors)
        if plan.cloned:
            # Here a parameter's snapshot costs no autograd node of its own.
            ctx.parameters, saved = [saved[i] for i in plan.cloned], list(saved)
            for i in plan.cloned:
                saved[i] = saved[i].clone()
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        if plan.only_output is not None:
            return tensors[plan.only_output]
        if plan.pick_constant:
            ctx.mark_non_differentiable(*plan.pick_constant(tensors))
        return plan.pick_outputs(tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        plan = ctx.plan
        if gradients[0] is None and plan.adds_only:
            # Only the sum was used, and like a plain add, that reads nothing that was saved.
            return None, *[gradients[1] if n in ("x", "residual") else None for n in plan.operands]
        given = gradients + ctx.saved_tensors
        if not is_grad_enabled():
            # Saved-tensor hooks may have moved the saved tensors, so check their layouts again.
            launch, pick = plan.backwards.get(given) or plan.plan_backward(given)
            if launch is not None:
                return pick(launch.run(given))
        elif plan.cloned:
            # A second derivative must reach the parameters, through their snapshots' values.
            given = list(given)
            for i, parameter in zip(plan.cloned, ctx.parameters, strict=True):
                place = len(gradients) + i
                given[place] = given[place] + (parameter - parameter.detach())
        return None, *plan.backward_in_pytorch(given)


def _register_prehook(node: Any, hook: Callable[..., Any]) -> Any:
    """Before torch 2.13, a split backward takes the sum of a node's gradients for its first one."""
    register, plan = super(type(node), node).register_prehook, node.plan
    if plan.only_output is not None or not is_gradient_collector(hook):
        return register(hook)
    names = {name for stage in plan.spec.prologue for name in stage.operands} - {"residual"}
    if any(plan.operands[name].requires_grad for name in names):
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
