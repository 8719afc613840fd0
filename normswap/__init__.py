"""Fused Triton norms for any PyTorch model, in one line: `normswap.patch(model)`."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from normswap import old_pickles

if TYPE_CHECKING:
    from normswap import compat, functional, fx
    from normswap.callback import NormSwap
    from normswap.layers import FusedGroupNorm, FusedLayerNorm, FusedRMSNorm, SwishLayerNorm
    from normswap.spec import Kernel, Quant
    from normswap.swap.patching import patch, unpatch
    from normswap.swap.reporting import Report, report

__version__ = "0.2.0"
__all__ = [
    "FusedGroupNorm",
    "FusedLayerNorm",
    "FusedRMSNorm",
    "Kernel",
    "NormSwap",
    "Quant",
    "Report",
    "SwishLayerNorm",
    "compat",
    "functional",
    "fx",
    "patch",
    "report",
    "unpatch",
]

# Each name loads on first use, so that only those who want the callback import Lightning.
_HOMES = {
    "FusedGroupNorm": "layers",
    "FusedLayerNorm": "layers",
    "FusedRMSNorm": "layers",
    "Kernel": "spec",
    "NormSwap": "callback",
    "Quant": "spec",
    "Report": "swap.reporting",
    "SwishLayerNorm": "layers",
    "patch": "swap.patching",
    "report": "swap.reporting",
    "unpatch": "swap.patching",
}

old_pickles.register()


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'normswap' has no attribute {name!r}")
    module = importlib.import_module(f"normswap.{_HOMES.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
