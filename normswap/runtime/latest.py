"""A thread's latest kernel output, which the linear layers after it may drop (`recompute.py`).

That is right only while nobody has written to the output. Version counters miss writes through
`.data` and by other kernels, so its memory is marked copy-on-write: any request for a mutable
data pointer clears that mark. No second owner exists, so nothing is ever copied.

Three things break the mark. On a GPU, `_foreach_` operators write without clearing it,
and `record_stream` does nothing while it is set; resizing the storage raises. So no output is
dropped in a model whose code names one of these, or under saved-tensor hooks, which may offload on
a stream of their own.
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
    from normswap.runtime.recompute import Recomputation


class Output(weakref.ref[Tensor]):
    """A weak reference to the output. `alias` shows whether it was given other memory since."""

    __slots__ = ("alias", "node", "recomputation", "state")

    alias: Tensor | None
    recomputation: Recomputation | None
    node: object
    state: tuple[object, ...]

    def clear(self) -> None:
        self.alias = self.recomputation = self.node = None

    def mark(self) -> None:
        """`data_ptr()` clears copy-on-write, so our own readers set it again."""
        lazy_clone(self.alias)


class _Thread(threading.local):
    output: Output | None = None


_thread = _Thread()


def remember(y: Tensor, recomputation: Recomputation) -> None:
    _thread.output = output = Output(y, Output.clear)
    output.alias, output.node, output.state = y.detach(), y.grad_fn, _state(y)
    output.recomputation = recomputation
    output.mark()


def _state(y: Tensor) -> tuple[object, ...]:
    stream = y.is_cuda and current_stream(y.get_device())
    return saved_tensor_hooks(True), stream, y.requires_grad, version_of(y)


def unchanged() -> Output | None:
    """The latest output's record, if it lives and is as the kernel left it."""
    output = _thread.output
    if output is None or (y := output()) is None or output.alias is None or not is_grad_enabled():
        return None
    is_same = y.grad_fn is output.node and _state(y) == output.state
    return output if is_same and is_copy_on_write(y) and y.is_set_to(output.alias) else None
