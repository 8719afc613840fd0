"""How `patch` takes over PEFT's LoRA layers, and their rows in the report."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor, nn

from normswap.integrations.peft import is_installed
from normswap.lora import peft
from normswap.lora.layer import FusedLora
from normswap.lora.reasons import LoraReason
from normswap.patched import forwards
from normswap.patched.feature import Feature
from normswap.patched.method import Interceptor
from normswap.patched.state import Norms, Row, State
from normswap.reasons import Reason
from normswap.recognize.modules import original_class


class LoraState(Interceptor, FusedLora):
    kind, computes = "lora", "LoRA layer"

    def attach(self, module: nn.Module, norms: Norms) -> type[nn.Module] | None:
        is_known = peft.has_known_forward(original_class(module))
        return super().attach(module, norms) if is_known else None

    def intercept(
        self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Tensor | None:
        if kwargs or len(args) != 1:
            self.outcome = LoraReason.LORA_ARGUMENTS
            return None
        return self.run(module, args[0])

    def rows(self, module: nn.Module) -> Iterator[Row]:
        reason = forwards.why_hidden(module, is_norm=False)
        if not peft.has_known_forward(base := original_class(module)):
            reason = LoraReason.OTHER_LORA_LAYER(f"{base.forward.__module__}.{base.__name__}")
        has_run = not reason and self.outcome is not Reason.NOT_RUN
        backend = "triton" if self.is_on_triton else "pytorch"
        yield Row("", self.computes, self.outcome if has_run else reason, has_run, backend)


class Lora(Feature):
    def state_class(self, module: nn.Module) -> type[State] | None:
        return LoraState if peft.is_lora_layer(module) else None

    def may_be_wrapped(self, module: nn.Module) -> bool:
        return is_installed() and peft.is_adaptable(module)


FEATURE = Lora()
