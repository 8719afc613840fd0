"""One call of a module of experts: whether it can be fused, and its steps."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from normswap.experts import interface, node, peft, recognize
from normswap.experts.adapter import packed, snapshot
from normswap.experts.gate import ExpertGate
from normswap.experts.interface import Matmul, Projection
from normswap.experts.peft import Factors
from normswap.experts.reasons import ExpertsReason
from normswap.experts.routing import Routing, SavedRouting, route
from normswap.experts.steps import CollectStep, GateStep, Operands, SpreadStep, Step
from normswap.layout import TensorMeta, describe
from normswap.reasons import Fallback, Outcome, Reason, Unsupported
from normswap.recognize.modules import is_parametrized
from normswap.runtime import backend
from normswap.runtime.modes import blocking_mode, same_on_recompute
from normswap.spec import Kernel
from normswap.torch_internals import (
    PARAMETERS,
    caches_parametrizations,
    dispatch_mode_count,
    dispatch_modes,
    parameters_of,
)

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_NO_GATE = ExpertGate("whole", "identity")


class FusedExperts:
    """`outcome` is that of the latest call, and `gate_outcome` that of the latest fused one."""

    kernel: Kernel
    outcome: Outcome = Reason.NOT_RUN
    gate_outcome: Outcome = Reason.NOT_RUN

    def run(
        self, module: Any, x: Any, choices: Any, weights: Any, adapters: Mapping[str, Factors] = {}
    ) -> Tensor | None:
        """The result, or `None` if the original is to run. `adapters` are by parameter name."""
        try:
            # Replay's audit must see every operator, and PEFT's merge would not pass it.
            is_audited = bool(adapters) and _is_audited()
            function = _unless_fallback(module, interface.backend_of(module))
            if not is_audited and (reason := blocking_mode()):
                raise Unsupported(reason)
            up, down = self._admit(module, x, choices, weights, adapters)
            if adapters and (reason := self._why_merged(up.weight)):
                raise Unsupported(reason)
            reason = interface.why_unverified(module, function)
            for adapter in adapters.values():
                reason = reason or peft.why_unverified(adapter)
            _unless_fallback(module, reason)
            if reason := interface.why_not_grouped(module, function, x, choices, bool(adapters)):
                raise Unsupported(reason)
            # A checkpoint ends its recomputation by raising, so set the outcome first.
            self.outcome = None
            routing, weights = route(choices, weights, len(up.weight))
            call = _ExpertsCall(
                self.kernel, interface.grouped_matmul(), routing, adapters, is_audited
            )
            return call.run(module, x, weights, up, down, self._gate(module, up))
        except Unsupported as error:
            self.outcome = error.fallback
            return None

    def _admit(
        self, module: Any, x: Any, choices: Any, weights: Any, adapters: Mapping[str, Factors]
    ) -> tuple[Projection, Projection]:
        if not all(isinstance(t, Tensor) for t in (x, choices, weights)):
            raise Unsupported(Reason.NOT_PLAIN)
        if reason := backend.why_not_triton(self.kernel, x.device):
            raise Unsupported(reason)
        # After any later refusal, the original reads the weights again.
        is_evaluated = is_parametrized(module) and not caches_parametrizations()
        _unless_fallback(module, ExpertsReason.UNCACHED if is_evaluated else None)
        try:
            up, down = interface.projections(module)
        except AttributeError as error:
            raise Unsupported(ExpertsReason.LACKS(error.name or error)) from None
        factors = [tensor for adapter in adapters.values() for tensor in adapter[:2]]
        floats = [x, weights, up.weight, up.bias, down.weight, down.bias, *factors]
        if reason := why_unreadable(floats, choices) or _why_unfit(x, choices, weights, up, down):
            raise Unsupported(reason)
        if others := adapters.keys() - {up.name, down.name}:
            raise Unsupported(ExpertsReason.ADAPTER_ELSEWHERE(*others))
        return up, down

    def _why_merged(self, weight: Tensor) -> Outcome:
        """Unmerged adapters take nearly three times the grouped matmuls, too many for a loop."""
        if self.kernel is Kernel.AUTO and interface.is_matmul_a_loop(weight.dtype, weight.device):
            return ExpertsReason.MATMUL_LOOPS(weight.dtype)
        return None

    def _gate(self, module: Any, up: Projection) -> ExpertGate | None:
        weight = up.weight
        rows = TensorMeta((weight.shape[2],), (), weight.dtype, weight.device)
        # Recomputation uses the forward's gate, even if a hook was added or removed since.
        found = same_on_recompute(id(module), recognize.solve(module, rows))  # type: ignore[arg-type]
        self.gate_outcome = found if isinstance(found, Fallback) else None
        return found if isinstance(found, ExpertGate) else None


def _unless_fallback(module: Any, found: Any) -> Any:
    """A recomputation gets the forward's answer, even if a function was replaced since."""
    if isinstance(found := same_on_recompute(id(module), found), Fallback):
        raise Unsupported(found)
    return found


def _is_audited() -> bool:
    modes = dispatch_modes() if dispatch_mode_count() else ()
    return any(hasattr(mode, "is_replay_audit") for mode in modes)


def why_unreadable(floats: list[Tensor | None], *others: Tensor) -> Outcome:
    """Why our kernels cannot take these tensors. The first must not be `None`."""
    if (metas := describe([*floats, *others])) is None:
        return Reason.NOT_PLAIN
    device = metas[0] and metas[0].device
    for place, meta in enumerate(metas):
        if meta is None:
            continue
        if not meta.has_data:
            return Reason.NO_DATA
        if meta.device != device:
            return Reason.NOT_FLOAT
        if place < len(floats) and meta.dtype not in _FLOATS:
            return Reason.DTYPE(meta.dtype)
        if meta.is_inference and is_grad_enabled():
            return Reason.INFERENCE_TENSOR
    return None


def _why_unfit(
    x: Tensor, choices: Tensor, weights: Tensor, up: Projection, down: Projection
) -> Outcome:
    if choices.is_floating_point():
        return Reason.DTYPE(choices.dtype)
    if x.ndim != 2 or choices.ndim != 2 or len(choices) != len(x):
        return Reason.SHAPES(tuple(choices.shape), tuple(x.shape))
    count = up.experts
    due = [(weights, choices.shape), (up.weight, (count, x.shape[1], up.weight.shape[-1]))]
    due += [(down.weight, (count, down.weight.shape[-2], x.shape[1]))]
    due += [(p.bias, (count, p.weight.shape[-1])) for p in (up, down) if p.bias is not None]
    wrong = [(tuple(t.shape), tuple(shape)) for t, shape in due if t.shape != shape]
    return Reason.SHAPES(*wrong[0]) if wrong else None


class _Withheld(dict[str, Any]):
    names: Collection[str]

    def __getitem__(self, name: str) -> Any:
        if name in self.names:
            raise Unsupported(ExpertsReason.ADAPTED_WEIGHT_READ(name))
        return super().__getitem__(name)


@contextlib.contextmanager
def _withholding(module: Any, adapted: Collection[str]) -> Iterator[None]:
    """PEFT shows the module's code merged weights. We have none, so a read falls back to PEFT."""
    parameters = parameters_of(module)
    if adapted:
        vars(module)[PARAMETERS] = withheld = _Withheld(parameters)
        withheld.names = adapted
    try:
        yield
    finally:
        vars(module)[PARAMETERS] = parameters


@dataclass
class _ExpertsCall:
    kernel: Kernel
    matmul: Matmul
    routing: Routing
    adapters: Mapping[str, Factors]
    is_in_pytorch: bool

    def run(
        self,
        module: Any,
        x: Tensor,
        weights: Tensor,
        up: Projection,
        down: Projection,
        gate: ExpertGate | None,
    ) -> Tensor:
        kernel, routing, post_norm = self.kernel, self.routing, interface.post_norm_of(module)
        rows = self._step(SpreadStep(kernel, up.weight.dtype), Operands(x), self._consumers(up))
        wide = self._project(up, rows)
        del rows
        # If only a matmul follows the gate, the gate applies the routing weights, so that the
        # backward does not need that matmul's result. In fp16, weighted rows could overflow.
        is_early = gate is not None and down.bias is None and post_norm is None
        is_early &= down.weight.dtype != torch.float16
        if gate is None:
            with _withholding(module, self.adapters):
                gated = interface.apply_gate(module, self._sum(wide))
            rows = (self._checked(gated, down.weight.shape[1]),)
            del gated
        else:
            wide = wide._replace(weights=weights if is_early else None)
            step = GateStep(kernel, down.weight.dtype, gate)
            rows = self._step(step, wide, self._consumers(down))
        del wide
        # Save the routing early, so that recomputation skips the last matmul.
        last = SavedRouting(routing) if rows[0].requires_grad else None
        result = self._project(down, rows)
        del rows
        if post_norm:
            with _withholding(module, self.adapters):
                normed = post_norm(self._sum(result), routing.experts.long())
            result = Operands(self._checked(normed, x.shape[1]))
        result = result._replace(weights=None if is_early else weights)
        return self._step(CollectStep(kernel, x.dtype, len(x)), result, saved=last)[0]

    def _step(
        self, step: Step, given: Operands, consumers: int = 1, saved: SavedRouting | None = None
    ) -> tuple[Tensor, ...]:
        if self.is_in_pytorch:
            return (step.formula(self.routing, given).to(step.dtype),)
        return node.run(step, self.routing, given, consumers, saved)

    def _checked(self, rows: Tensor, width: int) -> Tensor:
        """Checks the shape of rows that come from the module's own code, or from an adapter."""
        if reason := why_unreadable([rows], self.routing.order):
            raise Unsupported(reason)
        if rows.shape != (due := (len(self.routing.order), width)):
            raise Unsupported(Reason.SHAPES(tuple(rows.shape), due))
        return rows

    def _consumers(self, projection: Projection) -> int:
        return 1 + (projection.name in self.adapters)

    def _project(self, projection: Projection, rows: tuple[Tensor, ...]) -> Operands:
        weight, ends, more = projection.weight, self.routing.ends, None
        if adapter := self.adapters.get(projection.name):
            first, second = packed(adapter, projection)
            if rows[0].requires_grad and not self.is_in_pytorch:
                weight = snapshot(weight)
            more = self.matmul(self.matmul(rows[-1], first, ends), second, ends)
            more = self._checked(more, weight.shape[2])
        return Operands(self.matmul(rows[0], weight, ends), more, projection.bias)

    def _sum(self, addends: Operands) -> Tensor:
        if addends.more is None and addends.bias is None:
            return addends.x
        step = GateStep(self.kernel, addends.x.dtype, _NO_GATE)
        return self._step(step, addends)[0]
