"""Cheap heuristics on the names in a function's bytecode, which pick what is worth recording.

These never decide a swap. They separate the norms that were refused from the modules that are
not norms at all, even where the module cannot be run without knowing its other arguments.
"""

from __future__ import annotations

import dis
import inspect
import itertools
import re
import weakref
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from normswap.recognize.modules import code_objects, signature_of

_CALLS = {"layer_norm", "rms_norm"}
_ACTIVATIONS = {"silu", "gelu", "relu", "sigmoid", "tanh", "erf"}
_MOMENTS = {"mean", "var", "var_mean"}
_MATMULS = {"matmul", "bmm", "baddbmm", "einsum"}
_OTHER_FAMILIES = {"batch_norm", "instance_norm"}
_IN_NO_ROTATION = {
    *("matmul", "einsum", "bmm", "linear", "outer", "fft", "interpolate", "roi_align"),
    *("softmax", "softplus", "log", "exp", "abs", "cumsum", "gather", "masked_scatter"),
    *("arange", "linspace", "zeros", "new_zeros", "polar", "pad", "append"),
}
INLINE_NORMS = {*_CALLS, "group_norm"}

_OPERATORS = {
    symbol: next(
        (i.opcode, i.arg or 0)
        for i in dis.get_instructions(compile(f"a {symbol} b", "", "eval"))
        if i.opname.startswith("BINARY")
    )
    for symbol in "+-*"
}
"""Each one's instruction in this Python's bytecode."""
_SUMS = (_OPERATORS["+"], _OPERATORS["-"])
_TABLE = re.compile(r"(?<![a-z])(sin|cos)(?![a-z])")
_ROTATION = "<rotation>"

_known: weakref.WeakKeyDictionary[Any, dict[Any, frozenset[str]]] = weakref.WeakKeyDictionary()


def is_other_family(cls: object) -> bool:
    """BatchNorm and InstanceNorm, which are out of scope."""
    return bool(_vocabulary(cls) & _OTHER_FAMILIES)


def names_group_norm(cls: object) -> bool:
    return "group_norm" in _vocabulary(cls)


def names_an_activation(callee: object) -> bool:
    """Whether a function or a class's `forward` names an activation."""
    return bool(_vocabulary(callee) & _ACTIVATIONS)


def names_a_recurrence(cls: object, has_convolution: bool) -> bool:
    """A delta rule and a state-space scan both decay their state by `exp` of a `softplus`.

    A kernel's wrapper may hide the second. The short convolution before the scan shows it too.
    """
    words = _vocabulary(cls)
    return "exp" in words and (has_convolution or "softplus" in words)


def names_eager_attention(cls: object, implementation: str | None) -> bool:
    """`implementation` is the one that its config chooses, where its `forward` reads that."""
    words = _vocabulary(cls)
    if "softmax" not in words or "topk" in words or not words & _MATMULS:
        return False
    if "_attn_implementation" in words:
        return implementation == "eager"
    return "scaled_dot_product_attention" not in words


def names_experts(cls: object, has_stacked_weights: bool) -> bool:
    """Matmuls with a stack of weights, or a loop that adds up the results of selected tokens."""
    words = _vocabulary(cls)
    multiplies = has_stacked_weights and words & {"bmm", "linear"}
    return bool(multiplies or {"where", "index_add_"} <= words)


def evades_write_watch(cls: object) -> bool:
    """Whether its `forward` names something that `runtime/latest.py` cannot see or would break."""
    return any(
        word in ("record_stream", "untyped_storage") or "_foreach_" in word
        for word in _vocabulary(cls)
    )


def is_norm_helper(function: Any, owner: type | None) -> bool:
    """Whether this is a small function around one of PyTorch's norms."""
    is_small = len(function.__code__.co_names) <= 12 and function.__code__.co_argcount >= 1
    return is_small and bool(_words(function, owner) & INLINE_NORMS)


def may_rotate(function: Any, owner: type | None) -> bool:
    """Whether it takes tensors and their tables, and joins halves or hands them to a kernel."""
    words = _words(function, owner)
    joins = "apply" in words or (
        "*" in words and words & {"cat", "concat", "stack", "view_as_complex"}
    )
    return function.__code__.co_argcount >= 3 and bool(joins) and not words & _IN_NO_ROTATION


def shows_a_rotation(callee: object) -> bool:
    """Whether it adds up products with a sine or a cosine, or multiplies complex numbers."""
    if isinstance(callee, type) and not issubclass(callee, nn.Module):
        return _ROTATION in _words(callee.__call__, callee)
    return _ROTATION in _vocabulary(getattr(callee, "__func__", callee))


def takes_tables(function: object) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)  # type: ignore[arg-type]
    return bool(code and _TABLE.search(" ".join(code.co_varnames[: code.co_argcount])))


def _rotates(code: CodeType) -> bool:
    if not _TABLE.search(" ".join([*code.co_varnames, *code.co_names, *code.co_freevars])):
        return "view_as_complex" in code.co_names
    steps = [(str(i.argval), (i.opcode, i.arg or 0)) for i in dis.get_instructions(code)]
    return "view_as_complex" in code.co_names or any(
        _TABLE.search(table[0]) and times[1] == _OPERATORS["*"] and plus[1] in _SUMS
        for table, times, plus in zip(steps, steps[1:], steps[2:], strict=False)
    )


def names_a_norm(cls: Any, is_leaf: bool) -> bool:
    words = _vocabulary(cls)
    if words & _CALLS or ("rsqrt" in words and words & _MOMENTS):
        return True
    if not is_leaf or len(signature_of(cls.forward).parameters) > 3:
        return False
    roots, spreads = words & {"sqrt", "rsqrt"}, words & {"std", "std_mean"}
    return bool(spreads or (roots and words & _MOMENTS) or ("rsqrt" in words and "sum" in words))


def _vocabulary(callee: object) -> frozenset[str]:
    if isinstance(callee, type):
        # The class of a scripted module has no `forward` to read.
        return _words(getattr(callee, "forward", None), callee)
    return _words(callee, None)


def _words(start: object, cls: type | None) -> frozenset[str]:
    """The names used by a function, and by the functions and methods that it calls by name."""
    known = _known.setdefault(cls or start, {})
    if (code := getattr(start, "__code__", None)) not in known:
        known[code] = _collect(start, cls.__mro__ if cls else ())
    return known[code]


def _collect(start: object, owners: tuple[type, ...]) -> frozenset[str]:
    words: set[str] = set()
    seen: set[CodeType] = set()
    pending: list[Any] = [start]
    while pending:
        function = inspect.unwrap(pending.pop())
        if not isinstance(function, FunctionType) or function.__code__ in seen:
            continue
        seen.add(function.__code__)
        names = {name for code in code_objects(function.__code__) for name in code.co_names}
        words |= names - _own_attributes(function.__code__)
        words |= {"*"} if uses_operator(function, "*") else set()
        words |= {_ROTATION} if any(map(_rotates, code_objects(function.__code__))) else set()
        for name in names:
            pending += [vars(owner).get(name) for owner in owners if owner is not nn.Module]
            target = function.__globals__.get(name)
            is_function = isinstance(target, type) and "apply" in names
            pending.append(getattr(target, "forward", None) if is_function else target)
        pending = [item for item in pending if isinstance(item, (FunctionType, staticmethod))]
    return frozenset(words)


def uses_operator(function: Any, symbol: str) -> bool:
    code = inspect.unwrap(function).__code__.co_code
    return _OPERATORS[symbol] in zip(code[::2], code[1::2], strict=True)


def _own_attributes(code: CodeType) -> set[str]:
    """The names in `self.layer_norm` and the like, which are no operators."""
    if not INLINE_NORMS.union(_OTHER_FAMILIES).intersection(code.co_names):
        return set()
    instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    reads = []
    for before, read in itertools.pairwise(instructions):
        if read.opcode in dis.hasname:
            # From Python 3.13 on, one instruction may name two variables. The last is on top.
            names = before.argval if type(before.argval) is tuple else (before.argval,)
            is_variable = "LOAD_FAST" in before.opname or before.opname == "LOAD_DEREF"
            is_attribute = read.opname.endswith(("_ATTR", "_METHOD"))
            reads.append((is_variable and is_attribute and names[-1] == "self", read.argval))
    return {name for own, name in reads if own} - {name for own, name in reads if not own}
