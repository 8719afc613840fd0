"""A thread's latest kernel output, which the linear layers after it may treat specially.

They may read its cached cast (`cached_cast.py`), or keep a way to compute it again in its place
(`recompute.py`). Both are right only while nobody has written to the output. Version counters miss
writes through `.data` and by other kernels, so its memory is marked copy-on-write: whoever asks for
a pointer to write through clears that mark. No second owner exists, so nothing is ever copied.

The mark does not go with three things. On a GPU, `_foreach_` operators write without clearing it,
and `record_stream` does nothing while it is set; resizing the storage raises. So no output is
marked in a model whose code names one of these, or under saved-tensor hooks, which may offload on
a stream of their own.

Only the latest output is remembered, and only while it lives. So what a linear layer does depends
on this forward alone, and a checkpoint holds at most one cast.
"""

from __future__ import annotations

import threading
import weakref
from typing import TYPE_CHECKING

from torch import Tensor, is_grad_enabled

from normswap.torch_internals import (
    current_stream,
    is_copy_on_write,
    lazy_clone,
    saved_tensor_hooks,
    version_of,
)

if TYPE_CHECKING:
    from normswap.runtime.cached_cast import CachedCast
    from normswap.runtime.recompute import Recomputation


class Output(weakref.ref[Tensor]):
    """A weak reference to the output. `alias` shows whether it was given other memory since."""

    __slots__ = ("alias", "cast", "node", "recomputation", "state")

    alias: Tensor | None
    cast: CachedCast | None
    recomputation: Recomputation | None
    node: object
    state: tuple[object, ...]

    def clear(self) -> None:
        self.alias = self.cast = self.recomputation = self.node = None


class _Thread(threading.local):
    output: Output | None = None


thread = _Thread()


def remember(y: Tensor) -> Output:
    thread.output = output = Output(y, Output.clear)
    output.clear()
    output.alias, output.node, output.state = y.detach(), y.grad_fn, _state(y)
    lazy_clone(output.alias)
    return output


def _state(y: Tensor) -> tuple[object, ...]:
    """A cast serves one checkpoint and one stream, and one version of a tensor."""
    hooks = saved_tensor_hooks(True)
    stream = y.is_cuda and current_stream(y.get_device())
    return hooks and hooks[0], stream, y.requires_grad, version_of(y)


def unchanged(y: object) -> Output | None:
    """The latest output's record, if `y` is that output and is as the kernel left it."""
    output = thread.output
    if output is None or (tensor := output()) is not y or tensor is None or output.alias is None:
        return None
    is_same = tensor.grad_fn is output.node and _state(tensor) == output.state
    if (
        is_same
        and is_grad_enabled()
        and is_copy_on_write(tensor)
        and tensor.is_set_to(output.alias)
    ):
        return output
    return None
