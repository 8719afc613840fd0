"""The calls of one LoRA layer that wait for their backward, and the casts that they share."""

from __future__ import annotations

import threading
import weakref

import torch
from torch import Tensor

from normswap.torch_internals import autocast_cast, version_of


class PendingCalls:
    """`nodes` has a weak reference to the autograd node of each."""

    def __init__(self) -> None:
        self.nodes: set[weakref.ref[object]] = set()
        self._casts: weakref.WeakKeyDictionary[object, tuple[object, Tensor]] | None = None

    def add(self, node: object) -> None:
        self.nodes.add(weakref.ref(node, self.nodes.discard))

    def finish(self, node: object) -> None:
        self.nodes.discard(weakref.ref(node))
        # A fused optimizer may step next, which changes no version.
        self._casts = None

    def shared_cast(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """Only a write that changes no version, as through `.data`, can leave it stale.

        It is shared until the next backward, and for no longer than autocast caches its own.
        """
        if weight.dtype is dtype or not weight.requires_grad:
            return weight.detach().to(dtype)
        casts = self._casts = self._casts or weakref.WeakKeyDictionary()
        # Another thread may be on a stream that has not finished its cast.
        version = version_of(weight), threading.get_ident()
        key = autocast_cast(weight).untyped_storage()
        if key not in casts or casts[key][0] != version:
            casts[key] = version, weight.detach().to(dtype)
        return casts[key][1].detach()
