"""Finding what a block does besides computing its result, since a replay would leave that out."""

from __future__ import annotations

import contextlib
import pickle
import random
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from torch import Tensor, nn

from normswap.blocks.snapshot import TRUSTED, Snapshot, package_of
from normswap.reasons import Outcome, Unsupported
from normswap.replay.garbage import no_collections
from normswap.replay.reasons import ReplayReason
from normswap.torch_internals import BACKWARD_QUERY, is_in_backward

_HOOKING = (Tensor.register_hook.__code__, Tensor.register_post_accumulate_grad_hook.__code__)
_EFFECTS = {"print", "write", "retain_grad", "register_hook", "register_prehook"}
"""Functions in C that a replay would not call, and that change nothing which a `Snapshot` sees."""


class HostGenerators:
    """The states of Python's and NumPy's own generators, which a graph cannot advance.

    Another thread may draw from them at any time, so they count only for code that names them.
    """

    def __init__(self) -> None:
        self._numpy, self._python = sys.modules.get("numpy.random"), random.getstate()
        self._state = self._numpy and self._numpy.get_state(legacy=False)

    def have_moved(self) -> bool:
        state = self._numpy and self._numpy.get_state(legacy=False)
        return random.getstate() != self._python or pickle.dumps(state) != pickle.dumps(self._state)

    def restore(self) -> None:
        random.setstate(self._python)
        if self._numpy:
            self._numpy.set_state(self._state)


class Observer:
    """Follows the Python of a block's runs, and changes nothing in them.

    Attributes:
        snapshot: covers the block, and the globals of each function from just before it first ran.
        codes: all that it has seen run. By id, since a code object is hashed anew each time.
        has_own_backward: a backward runs Python that is neither ours nor just the forward's.
        backwards: the types of the nodes in each autograd graph whose backward it has followed.
        direct: the strings in code that looks into an object's `__dict__`, where no spy can follow.
    """

    def __init__(self, block: nn.Module) -> None:
        self.snapshot, self.direct = Snapshot(), set[str]()
        self.snapshot.add(block)
        self.effect: Outcome = None
        self.codes: dict[int, CodeType] = {}
        self.has_own_backward = False
        self.backwards: dict[tuple[type, ...], None] = {}

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        if sys.getprofile() is not None:
            raise Unsupported(ReplayReason.PROFILED)
        generators, known = HostGenerators(), len(self.codes)
        # A collection runs other libraries' callbacks and finalisers, which are not the block's.
        with no_collections():
            sys.setprofile(self._on_event)
            try:
                yield
            finally:
                sys.setprofile(None)
                if len(self.codes) > known:
                    self.snapshot.seal()
        if self.snapshot.has_generator or (self.snapshot.may_draw and generators.have_moved()):
            self.effect = ReplayReason.HOST_GENERATOR
        if not self.snapshot.is_complete:
            self.effect = ReplayReason.TOO_MUCH_STATE

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and getattr(function, "__name__", "") in _EFFECTS:
            # Triton writes files when it compiles, and a trial hooks its own nodes.
            caller = package_of(frame.f_globals.get("__name__"))
            if caller not in TRUSTED or caller == "logging":
                self.effect = ReplayReason.CALLS(function.__name__)
        elif event == "call" and id(code := frame.f_code) not in self.codes:
            self._meet(code, frame.f_globals)

    def _meet(self, code: CodeType, namespace: dict[str, Any]) -> None:
        self.codes[id(code)], tensors = code, self.snapshot.tensors
        self.snapshot.add_code(code, namespace)
        package = package_of(namespace.get("__name__"))
        # A named tuple's constructor has a module name of its own.
        is_ours = package == "normswap" or package.startswith("namedtuple_")
        if not is_ours and not is_in_backward():
            # Such a forward can tell that it is being recomputed.
            self.has_own_backward |= BACKWARD_QUERY in code.co_names
        elif not is_ours:
            self.has_own_backward |= package not in TRUSTED or code.co_name == "backward"
            if self.snapshot.tensors > tensors and code.co_name == "backward":
                # It is a trial's, and could write a made-up gradient there.
                raise Unsupported(ReplayReason.OUTSIDE_TENSOR)
        if code in _HOOKING or code.co_name == "manual_seed":
            self.effect = ReplayReason.CALLS(code.co_name)
        if "__dict__" in code.co_names or "vars" in code.co_names:
            self.direct.update(c for c in code.co_consts if isinstance(c, str))
