"""What a block stores in an argument becomes an output, and is stored after each replay."""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor

from normswap.blocks.arguments import Withheld
from normswap.integrations import caches


class Deferred(Withheld):
    """Stands in for an empty cache, or for a mapping that later blocks may read."""

    _is_withheld: bool
    _items: list[tuple[object, object]]

    def __init__(self, cls: type, is_withheld: bool) -> None:
        """It does not keep the argument, which may come to refer to the block's autograd node."""
        vars(self).update(_cls=cls, _is_withheld=is_withheld, _updates=[], _items=[])

    def __setitem__(self, key: object, value: object) -> None:  # type: ignore[override]
        if not issubclass(self.__class__, MutableMapping):
            self._refuse()
        if self._updates is not None:
            self._items.append((key, value))

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        # Attention's bits depend on the layout, and a real cache returns contiguous tensors.
        if not self._is_withheld:
            keys, values = keys.contiguous(), values.contiguous()
            if caches.promotes_values(self.__class__):
                values = values.to(torch.promote_types(keys.dtype, values.dtype))
        is_shared = keys.untyped_storage() is values.untyped_storage()
        super().update(keys.clone() if is_shared else keys, values, *args, **kwargs)
        return keys, values

    def take_calls(self) -> list[tuple[str, tuple[Any, ...]]]:
        """The methods to call on the argument itself, each with its arguments."""
        self.require_unused()
        items, vars(self)["_items"] = self._items, []
        updates = [("update", (keys, values, layer)) for layer, keys, values in self.take_updates()]
        return [*updates, *[("__setitem__", item) for item in items]]
