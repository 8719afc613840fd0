"""How `patch` takes over PEFT's LoRA layers, and their rows in the report."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor, nn

from normswap.integrations.peft import is_installed
from normswap.lora import peft, recognize
from normswap.lora.layer import FusedLora
from normswap.lora.reasons import LoraReason
from normswap.patched import forwards
from normswap.patched.feature import Feature
from normswap.patched.method import Interceptor
from normswap.patched.state import Norms, Row, State
from normswap.patched.subclass import is_swapped
from normswap.reasons import Outcome, Reason, Unsupported


class LoraState(Interceptor, FusedLora):
    kind, computes = "lora", "LoRA layer"

    def attach(self, module: nn.Module, norms: Norms) -> type[nn.Module] | None:
        return None if _why_never(module) else super().attach(module, norms)

    def intercept(
        self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Tensor | None:
        if kwargs or len(args) != 1:
            self.outcome = LoraReason.LORA_ARGUMENTS
            return None
        return self.run(module, args[0])

    def rows(self, module: nn.Module) -> Iterator[Row]:
        reason = forwards.why_hidden(module)
        if not is_swapped(module):
            reason = _why_never(module) or Reason.NOT_FUSED
        row = self.row(reason, "triton" if self.is_on_triton else "pytorch")
        yield row._replace(has_run=False) if reason else row
        if self.matmul_outcome and not row.outcome:
            yield Row("", "low-rank matmul", self.matmul_outcome, has_run=True)
        if self.base_outcome and row.outcome in (None, Reason.ADAPTERS_DISABLED):
            yield Row("base_layer", "4-bit linear layer", self.base_outcome, has_run=True)


def _why_never(layer: nn.Module) -> Outcome:
    """Why this is no linear LoRA layer, whichever adapters are active."""
    try:
        if (name := peft.linear_adapter(layer)) is None:
            return LoraReason.NOT_LINEAR
        recognize.recognize(layer, name).solve_call(layer, recognize.example(name))
    except Unsupported as error:
        return error.fallback
    except KeyError as error:
        return LoraReason.OTHER_ATTRIBUTES(error)
    return None


class Lora(Feature):
    def state_class(self, module: nn.Module) -> type[State] | None:
        return LoraState if peft.is_lora_layer(module) else None

    def may_be_wrapped(self, module: nn.Module) -> bool:
        return is_installed() and peft.is_adaptable(module)


FEATURE = Lora()
