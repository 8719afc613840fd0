"""Running a recognised norm on its own, and the base class that it shares with a site."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, is_grad_enabled, nn

from normswap.fuse.lowering import Lowering
from normswap.layout import TensorMetas
from normswap.reasons import Outcome, Reason
from normswap.recognize.probe import NormCallee, NormFormula, recognize
from normswap.runtime import backend, latest
from normswap.runtime.autograd import Plan
from normswap.runtime.cache import LayoutCache
from normswap.runtime.call import Caller, Route
from normswap.runtime.recompute import Recomputation
from normswap.spec import Kernel, Operands, Results
from normswap.torch_internals import saved_tensor_hooks

STATE = "_normswap"
"""The one attribute that a patched module gains."""

Parameters = tuple[Tensor | None, ...]
"""A norm's weight and bias."""

_new = tuple.__new__
_REST = (None,) * (len(Operands._fields) - Operands._fields.index("gate") - 1)


class Producer(Caller):
    """A caller whose output linear layers may read.

    Attributes:
        recomputed: whether one of them dropped the latest output, under `recompute=True`.
    """

    def __init__(self, kernel: Kernel, recompute: bool) -> None:
        super().__init__(kernel)
        self.recompute, self._has_cuda = recompute, False
        self.recomputed: Outcome = Reason.NOT_RUN

    def why_not_on(self, x: Tensor) -> Outcome:
        """Why no kernel runs on this tensor's device."""
        if x.is_cuda and self._has_cuda:
            return None
        reason = backend.why_not_triton(self.kernel, x.device)
        self._has_cuda |= x.is_cuda and not reason
        return reason

    def publish(self, plan: Plan, operands: Operands, results: Results) -> None:
        """Under `recompute=True`, lets the linear layers that come next drop the output."""
        if type(y := results.y) is not Tensor or not is_grad_enabled():
            return
        self.recomputed = Reason.NO_BACKWARD if y.grad_fn is None else Reason.NOT_SAVED
        if saved_tensor_hooks(True) is not None:
            self.recomputed = Reason.SAVED_TENSOR_HOOKS
        elif y.grad_fn is not None:
            latest.remember(y, Recomputation(plan, operands, results, self._note_recomputed))

    def _note_recomputed(self) -> None:
        self.recomputed = None


class Normalizer(Producer):
    """One norm's state. Its callee is the module, or the function with its other arguments.

    Attributes:
        outcome: of the latest call.
        small_width: if not zero, `auto` leaves inputs that are small for this width to ATen.
    """

    formula: NormFormula = None  # type: ignore[assignment]
    """Set by `patch`, or in a copied or unpickled model by the first call."""

    def __init__(self, kernel: Kernel, recompute: bool) -> None:
        super().__init__(kernel, recompute)
        self.outcome: Outcome = Reason.NOT_RUN
        self.small_width = 0

    def adopt(self, formula: NormFormula) -> None:
        self.routes = LayoutCache(formula.routes.setdefault(self.kernel, {}))
        self.formula, self.small_width = formula, 0
        if self.kernel is Kernel.AUTO and formula.is_one_operator:
            self.small_width = backend.width_of(formula.spec, formula.example)

    def parameters(self, callee: NormCallee) -> Parameters | None:
        """The weight and the bias, if `formula` holds or another that we can run does."""
        if (found := self.formula.check(callee) if self.formula else None) is None:
            with backend.PLANNING:
                self.adopt(recognize(callee))
            # A value that differs from itself, or from read to read, fails even a new guard.
            found = self.formula.check(callee)
        return found if self.formula.solution else None

    def why_unknown(self, callee: NormCallee) -> Outcome:
        if self.parameters(callee) is not None:
            return None
        formula = self.formula
        return Reason.UNSTABLE if formula.solution else Reason.UNRECOGNIZED(formula.reason)

    def is_small(self, x: Tensor) -> bool:
        """This needs no other check: the original is always right."""
        return self.small_width > 0 and backend.is_small(x, self.small_width)

    def why_called(self, module: nn.Module) -> Outcome:
        """Why `run` cannot stand in for a call of `module`."""
        return None

    def run(self, callee: NormCallee, x: Tensor, gate: Tensor | None = None) -> Tensor | None:
        """`None` if the original code must take the call."""
        is_small = self.small_width and self.is_small(x)
        if reason := Reason.TOO_SMALL if is_small else self.why_not_on(x):
            self.outcome = reason
            return None
        if (parameters := self.parameters(callee)) is None:
            self.outcome = self.why_unknown(callee)
            return None
        # A copied model has only now found its formula, and recomputation must take the same path.
        if self.small_width and self.is_small(x):
            self.outcome = Reason.TOO_SMALL
            return None
        operands = _new(Operands, (x, *parameters, None, gate) + _REST)
        plan, self.outcome, _ = self.route(callee, operands)
        if plan is None:
            return None
        results = plan.run(operands)
        if self.recompute:
            self.publish(plan, operands, results)
        return results.y

    def whole_axes(self, subject: object, operands: Operands) -> Sequence[int] | None:
        is_shardable = not (self.formula.reads_sizes or self.formula.spec.per_channel)
        return self.formula.whole_axes(operands.x.ndim) if is_shardable else None

    def plan(self, subject: NormCallee, operands: Sequence[TensorMetas]) -> Route:
        lowering = Lowering(operands[0], (), is_private=False)
        lowering.normalize(self.formula, subject, "gate")
        return Route(self.build(lowering.spec(), operands[0], lowering.exposed))


class NormCall(NamedTuple):
    normalizer: Normalizer
    callee: NormCallee
    parameters: Parameters


def normalizer_of(callee: object) -> Normalizer | None:
    """Not by `getattr`, which wrappers pass on to the module inside them."""
    state = getattr(callee, "__dict__", {}).get(STATE)
    return state if isinstance(state, Normalizer) else None
