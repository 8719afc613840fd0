"""The protocol through which `patch`, the callback and the report reach a feature."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import ClassVar, NamedTuple

from torch import Tensor, nn

from normswap.patched.options import Options
from normswap.patched.state import Row, State

Noise = Callable[[Sequence[int]], Tensor]
"""Makes a random tensor of this shape, on the device and in the dtype of a check."""


class Example(NamedTuple):
    """How `normswap inspect --verify` runs a module.

    Attributes:
        key: equal for two modules only if they run the same code with the same settings.
        shrink: takes an unpatched copy, and returns a small module and its inputs.
    """

    key: Hashable
    shrink: Callable[[nn.Module, Noise], tuple[nn.Module, list[Tensor]]]


class Feature:
    """Work beside the norms. It overrides the methods that it needs.

    A feature either takes over whole modules, each with a `State`, or keeps hooks on the model.
    """

    plurals: ClassVar[Mapping[str, str]] = {}
    """For the report's summary, where "s" does not make the plural of a row's `computes`."""
    needs_gpu: ClassVar[bool] = True
    """Then the callback does not ask why it is idle on another device."""

    def state_class(self, module: nn.Module) -> type[State] | None:
        """The state that takes over `module` under `fuse=True`, if this feature claims it."""
        return None

    def may_be_wrapped(self, module: nn.Module) -> bool:
        """Whether a library may later put a module that this feature claims in its place."""
        return False

    def example(self, module: nn.Module) -> Example | None:
        return None

    def install(self, module: nn.Module, options: Options | None) -> None:
        """Adds or removes hooks on each module; `unpatch` passes `None`. It must not fail."""

    def release(self, module: nn.Module) -> None:
        """Training has ended, so its hooks on each module free what only speeds that up."""

    def pair(self, model: nn.Module, reference: nn.Module) -> None:
        """A loss compares the outputs of these two patched models, so they must round alike."""

    def rows(self, module: nn.Module) -> Iterable[Row]:
        """Those of its hooks on `module`, each named after a module beneath that one."""
        return ()

    def why_idle(self, models: Sequence[nn.Module], options: Options, steps: int) -> str | None:
        """The callback's warning after this many steps: "" for none, `None` to be asked again."""
        return ""
