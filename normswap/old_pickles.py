"""Stand-ins for the modules that are gone, and that pickles of versions 1 and 2 name.

`import normswap` loads this file, and must not load PyTorch. So each stand-in only knows which
member of `swap/migrations.py` takes the place of each of its own.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

_MEMBERS = {
    "swap.classes": {"revive": "revive", "_stock": "stock_class"},
    "swap.norms": {"norm_class": "NORM", "Binding": "Binding"},
    "swap.blocks": {"fused_class": "Ignored"},
    "swap.residual": {"block_class": "Ignored"},
    "swap.adapters": {"adapter_class": "Ignored"},
    "swap.sharing": {"Readers": "Ignored", "Scope": "scope", "take_copy": "TAKE_CAST"},
    "swap.inplace": {"InputGuard": "Ignored"},
    "fuse.state": {"Sites": "sites"},
    "runtime.inplace": {"InputGuard": "Ignored"},
    "runtime.offers": {"take_copy": "TAKE_CAST", "drop_input": "DROP_INPUT"},
}
NAMES = {f"normswap.{module}": members for module, members in _MEMBERS.items()}


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in NAMES[self.__name__]:
            raise AttributeError(name)
        migrations = importlib.import_module("normswap.swap.pickles").migrations
        return getattr(migrations, NAMES[self.__name__][name])


def register() -> None:
    sys.modules.update({name: _StandIn(name) for name in NAMES})
