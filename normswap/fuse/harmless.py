"""Side-effect analysis: a step may be deferred past code that mutates no tensor and no mode.

The source shows that for most of it. What a call such as `self.up_proj(x)` does depends on the
module and its hooks, so that is checked on each call. Operators and subscripts are trusted to be
the arithmetic and the look-ups that they seem. No fused step draws a random number, so using the
RNG in between is harmless.
"""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
from collections.abc import Collection, Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from normswap.fuse.flow import Flow
from normswap.fuse.normalizer import normalizer_of
from normswap.fuse.source import read_definition
from normswap.integrations import accelerate, bitsandbytes, hub_kernels, peft
from normswap.reasons import Outcome, Reason, Unsupported
from normswap.recognize.modules import is_parametrized, is_plain_call, original_class, signature_of
from normswap.recognize.trust import (
    READ_ONLY_BUILTINS,
    is_error,
    is_torch_function,
    replaced_dropout,
    replaced_linear,
)
from normswap.torch_internals import children_of, has_foreign_hooks, is_called_plainly

_METADATA = {"shape", "dtype", "device", "ndim", "is_cuda", "requires_grad"}
_REARRANGE = {
    *("view", "reshape", "transpose", "permute", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("to", "type_as", "view_as", "expand", "expand_as", "repeat", "repeat_interleave"),
    *("chunk", "split", "unbind", "narrow", "select", "index_select", "gather", "size"),
}
_BUILTINS = (*READ_ONLY_BUILTINS, isinstance, hasattr)
_HAVE_EFFECTS = {
    *("backward", "record_stream", "resize", "resize_as", "module_load", "retain_grad"),
    *("register_hook", "register_post_accumulate_grad_hook"),
    *("batch_norm", "native_batch_norm", "instance_norm", "embedding", "embedding_bag"),
}
"""PyTorch's functions that have side effects but no trailing underscore."""
_PLAIN_PARTS = (nn.Linear, nn.Dropout, nn.Identity)
_NO_OPERATOR = (ast.Name, ast.Constant, ast.Attribute, ast.Tuple, ast.List, ast.Starred)
_HARMLESS_SYNTAX = (
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Subscript, ast.Slice),
    *(ast.Call, ast.keyword, ast.Dict, ast.JoinedStr, ast.FormattedValue),
    *(ast.Assign, ast.AnnAssign, ast.Expr, ast.If, ast.Pass, ast.Assert, ast.Return, ast.Raise),
    *_NO_OPERATOR,
)


class Global(NamedTuple):
    name: str
    function: Any


Callee = str | Global
"""An attribute of `self`, or a helper among a function's globals."""


class Gap(NamedTuple):
    """The code between two steps.

    Attributes:
        callees: those that each call must check, with `why_not_harmless`.
        harm: the source of the first part that is not known to be harmless.
        is_empty: it only looks up names, so the two steps are as good as adjacent.
    """

    callees: frozenset[Callee] = frozenset()
    harm: str = ""
    is_empty: bool = True

    def then(self, other: Gap) -> Gap:
        is_empty = self.is_empty and other.is_empty
        return Gap(self.callees | other.callees, self.harm or other.harm, is_empty)


SOME_CODE = Gap(is_empty=False)


class Effects:
    """Finds the side effects in one function, which is a method if it has an `owner`.

    `properties` run code when they are read from an attribute of `self`. `objects` are the
    attributes of `self` that are neither tensors nor plain values.
    """

    def __init__(
        self,
        function: FunctionType,
        flow: Flow,
        owner: type | None,
        properties: Collection[str] = (),
        objects: Collection[str] = (),
    ) -> None:
        self.flow, self.owner, self.properties, self.objects = flow, owner, properties, objects
        self.function, self.closure = function, function.__code__.co_freevars

    def of(self, *nodes: ast.AST) -> Gap:
        gap = Gap()
        for node in nodes:
            gap = gap if gap.harm else gap.then(self._judge(node))
        return gap

    def _judge(self, node: ast.AST) -> Gap:
        parts = [n for n in ast.iter_child_nodes(node) if hasattr(n, "lineno")]
        gap: Gap | None = Gap(is_empty=isinstance(node, _NO_OPERATOR))
        is_read = isinstance(getattr(node, "ctx", None), ast.Load)
        if isinstance(node, ast.Call):
            gap = self._call(node)
            receiver = [node.func.value] if isinstance(node.func, ast.Attribute) else []
            parts = [*receiver, *node.args, *node.keywords]
        elif isinstance(node, ast.Attribute):
            is_view = is_read and node.attr in ("T", "mT")
            gap = SOME_CODE if is_view else gap if is_read and self._is_stored(node) else None
        elif not isinstance(node, _HARMLESS_SYNTAX) or (
            type(node) is ast.Subscript and not is_read
        ):
            gap = None
        if gap is None:
            culprit = node.func if isinstance(node, ast.Call) else node
            return Gap(harm=ast.unparse(culprit).partition("\n")[0][:60], is_empty=False)
        return gap.then(self.of(*parts))

    def _is_stored(self, node: ast.Attribute) -> bool:
        """Whether reading the attribute runs no code."""
        if self.owner and self.flow.attribute(node):
            return not is_property(self.owner, node.attr)
        if self.owner and self.flow.attribute(node.value):
            return node.attr not in self.properties
        is_method = callable(getattr(Tensor, node.attr, None))
        return node.attr in _METADATA or is_method or type(self._global(node.value)) is ModuleType

    def _global(self, node: ast.expr) -> object:
        """What a name such as `torch.cat` stands for."""
        if isinstance(node, ast.Attribute):
            parent = self._global(node.value)
            return getattr(parent, node.attr, None) if isinstance(parent, ModuleType) else None
        if not isinstance(node, ast.Name) or node.id in (*self.flow.variables, *self.closure):
            return None
        return self.function.__globals__.get(node.id, getattr(builtins, node.id, None))

    def _is_tensor_method(self, call: ast.Call) -> bool:
        """Other objects have methods of the same names, so only a view or a cast gets variables."""
        callee, arguments = call.func, [*call.args, *[keyword.value for keyword in call.keywords]]
        if not isinstance(callee, ast.Attribute) or not callable(
            getattr(Tensor, callee.attr, None)
        ):
            return False
        receiver = callee.value
        is_global = isinstance(receiver, ast.Name) and receiver.id not in self.flow.variables
        if is_global or self.flow.attribute(receiver) in self.objects:
            return False
        has_variables = any(isinstance(n, ast.Name) for a in arguments for n in ast.walk(a))
        return callee.attr in _REARRANGE or (
            not has_variables and _announces_no_effect(callee.attr)
        )

    def _call(self, call: ast.Call) -> Gap | None:
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        if self.owner and (name := self.flow.attribute(call.func)):
            method = inspect.getattr_static(self.owner, name, None)
            owner = None if type(method) is staticmethod else self.owner
            method = method if owner else getattr(self.owner, name)
            if type(method) is not FunctionType:
                # It may be a function, whose further arguments can make it work in place.
                is_unary = len(call.args) == 1 and not keywords
                return Gap(frozenset([name]), "", False) if is_unary else None
            is_known = _callees_of(method, method.__code__, owner) is not None
            return Gap(frozenset([name]), "", False) if is_known else None
        if "out" in keywords or None in keywords:
            return None
        if (function := self._global(call.func)) is None:
            return SOME_CODE if self._is_tensor_method(call) and "inplace" not in keywords else None
        if not _is_harmless_function(function):
            return None
        if not _is_builtin(function):
            # Somebody may replace a helper, so each call looks it up again.
            name = getattr(call.func, "id", "")
            return Gap(frozenset([Global(name, self.function)]), "", False) if name else None
        names = list(signature_of(function).parameters) if type(function) is FunctionType else []
        if "inplace" in names and any(isinstance(a, ast.Starred) for a in call.args):
            return None
        flag = (dict(zip(names, call.args, strict=False)) | keywords).get("inplace")
        if flag is None or (isinstance(flag, ast.Constant) and not flag.value):
            return SOME_CODE
        # PyTorch's own modules pass `self.inplace`, which must then be `False`.
        name = self.flow.attribute(flag) if self.owner else ""
        return Gap(frozenset([name]), "", False) if name else None


def is_property(cls: type, name: str) -> bool:
    member = inspect.getattr_static(cls, name, None)
    return hasattr(type(member), "__get__") and not callable(member)


def _announces_no_effect(name: str) -> bool:
    return name == name.strip("_") and name not in _HAVE_EFFECTS


def _is_builtin(function: Any) -> bool:
    """Whether it is Python's or PyTorch's own."""
    is_pythons = is_error(function) or any(function is known for known in _BUILTINS)
    return is_pythons or is_torch_function(function)


def _is_harmless_function(function: Any, module: nn.Module | None = None) -> bool:
    """With a `module`, it is called as that module's method."""
    function = hub_kernels.plain_version(function) or function
    if type(function) is functools.partial:
        may_write = {"out", "inplace"} & {*function.keywords}
        return not may_write and _is_harmless_function(function.func)
    if _is_builtin(function):
        return _announces_no_effect(function.__name__)
    if type(function) is not FunctionType:
        return False
    callees = _callees_of(function, function.__code__, None if module is None else type(module))
    return callees is not None and why_not_harmless(module, callees) is None


_known: dict[tuple[object, ...], frozenset[Callee] | None] = {}


def _callees_of(
    function: FunctionType, code: object, owner: type | None
) -> frozenset[Callee] | None:
    """`Gap.callees` of a whole function, or `None` if it is not known to be harmless."""
    if (key := (function, code, owner)) not in _known:
        # A recursive function finds this entry, which ends the recursion.
        _known[key] = None
        try:
            node = read_definition(function).node
        except Unsupported:
            return None
        gap = Effects(function, Flow(node), owner).of(*node.body)
        _known[key] = None if gap.harm or hasattr(function, "__wrapped__") else gap.callees
    return _known[key]


def why_not_harmless(owner: Any, callees: Iterable[Callee]) -> Outcome:
    """Checks the `Gap.callees` of one of `owner`'s methods."""
    for callee in callees:
        if not isinstance(callee, str):
            if not _is_harmless_function(callee.function.__globals__.get(callee.name)):
                return Reason.CROSSES(callee.name)
            continue
        children = children_of(owner)
        is_child = callee in children and callee not in owner.__dict__
        if not is_harmless(children[callee] if is_child else getattr(owner, callee, None)):
            return Reason.CROSSES(f"self.{callee}")
    return None


def is_harmless(callee: object) -> bool:
    """Whether calling it has no side effect. `False` passes too, as an `inplace` flag."""
    if type(callee) is nn.Linear:
        return is_linear(callee)
    if type(callee) is MethodType and isinstance(callee.__self__, nn.Module):
        function = getattr(callee.__func__, "_normswap_original", callee.__func__)
        is_ours = function is getattr(callee.__func__, "__wrapped__", None)
        return _is_harmless_function(function if is_ours else callee.__func__, callee.__self__)
    if not isinstance(callee, nn.Module):
        return callee is False or _is_harmless_function(callee)
    if normalizer := normalizer_of(callee):
        return not normalizer.why_called(callee) and normalizer.parameters(callee) is not None
    if is_linear(callee):
        return True
    forward = original_class(callee).forward
    if forward is nn.Sequential.forward:
        return is_plain_call(callee) and all(map(is_harmless, callee.children()))
    return is_plain_call(callee) and _is_harmless_function(forward, callee)


def is_linear(module: object) -> bool:
    """Whether it is a harmless linear layer, whose new result only its caller sees."""
    if not isinstance(module, nn.Module):
        return False
    if not is_called_plainly(module):
        if has_foreign_hooks(module) or not accelerate.only_moves_tensors(module):
            return False
    if replaced_linear():
        return False
    if module.__class__.forward is nn.Linear.forward or bitsandbytes.is_linear(module):
        return not is_parametrized(module)
    if (parts := peft.parts_of(module)) is None:
        return False
    each = (*parts.linears, *parts.dropouts)
    if all(map(_is_stock, each)) and not replaced_dropout() and is_called_plainly(*each):
        return True
    return all(map(is_linear, parts.linears)) and all(map(is_harmless, parts.dropouts))


def _is_stock(module: nn.Module) -> bool:
    """A short cut for the usual parts of a LoRA layer, of which a block checks dozens."""
    return type(module) in _PLAIN_PARTS and not module.__dict__.get("inplace")
