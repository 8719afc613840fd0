"""`norm(a + b)` and `norm(a + gate * b)`. One kernel writes the sum and its norm."""

from __future__ import annotations

import ast
import functools
from dataclasses import dataclass
from types import FunctionType
from typing import Any, ClassVar

import torch
from torch import Tensor

from normswap import spec
from normswap.fuse.escape import how_sum_escapes
from normswap.fuse.flow import assignments, bound_by, mentions
from normswap.fuse.lowering import Lowering
from normswap.fuse.method import Fusion, Mark, Method, Path, Role, is_operator, receiver_of
from normswap.fuse.ops import CASTS, AddOp, Indices, Keep, MultiplyOp, Op
from normswap.fuse.site import Deferred, Site
from normswap.fuse.source import read_definition
from normswap.layers import FusedNorm
from normswap.reasons import Outcome, Reason, Unsupported
from normswap.recognize import lookalike
from normswap.recognize.modules import is_plain_call
from normswap.runtime.modes import same_on_recompute

_NORMS = (Role.NORM, Role.INLINE_NORM, Role.OWN_LAYER, Role.WRAPPED_NORM)


@dataclass(frozen=True)
class Sum(AddOp):
    """`is_first`: the value is the left term. `widens`: the other term is `operand.float()`."""

    slot: str = "residual"
    broadcasts: bool = False
    is_first: bool = True
    widens: bool = False

    def check(self, call: Deferred, operands: Indices) -> Outcome:
        reason = super().check(call, operands)
        if self.widens and not reason:
            if call.values[operands[0]].dtype is torch.float64:
                return Reason.CONVERSION(torch.float64, torch.float32)
            call.dtype = torch.promote_types(call.dtype, torch.float32)
        return reason

    def lower(self, lowering: Lowering, call: Deferred, operands: Indices) -> None:
        lowering.combine(spec.Add(self.slot), self.is_first, torch.float32 if self.widens else None)


@dataclass(frozen=True)
class GatedBranch(MultiplyOp):
    """`gate * branch`. Only their sizes tell which is which, and either may be a number."""

    slot: str = "branch_gate"

    @property
    def stands_alone(self) -> bool:
        return True

    def check(self, call: Deferred, operands: Indices) -> Outcome:
        values: Any = call.values
        if type(other := values[operands[0]]) is Tensor and other.numel() > call.x.numel():
            values[call.chain.source], values[operands[0]] = other, call.x
            call.x, call.dtype = other, other.dtype
        return super().check(call, operands)


class _LayerSite(Site):
    def launch(self, call: Deferred) -> Tensor | None:
        ops = [type(step.op) for step in call.chain.steps]
        a, b = call.x, call.values[call.chain.steps[0].operands[0]]
        is_plain = ops in ([Sum, OwnLayer], [Sum, Keep, OwnLayer])
        is_alike = (
            is_plain and type(b) is Tensor and (a.stride(), a.device) == (b.stride(), b.device)
        )
        for place in call.chain.own:
            self.outcomes[place] = None if is_alike else Reason.ORDERS
        if not is_alike:
            return None
        y, residual_out = call.leaves[0].forward(a, residual=b)
        call.close_inner(residual_out)
        return y


@dataclass(frozen=True)
class OwnLayer(Op):
    """A call of one of normswap's own layers, which take a residual as an argument."""

    site: ClassVar[type[Site]] = _LayerSite

    def check(self, call: Deferred, operands: Indices) -> Outcome:
        layer = call.values[operands[0]]
        if not takes_residual(layer):
            return Reason.NOT_SWAPPED
        return same_on_recompute(id(layer), None if is_plain_call(layer) else Reason.HOOKED)


def takes_residual(layer: object) -> bool:
    """Whether one of our own layers computes `layer(a + b)` when given a residual."""
    return (
        isinstance(layer, FusedNorm)
        and type(layer).forward is FusedNorm.forward
        and not layer.dropout
    )


def match(method: Method, node: ast.expr) -> None:
    if not isinstance(node, ast.Call) or (role := method.role(node)) not in _NORMS:
        return
    paths = [_checked(method, path, node) for path in method.paths(node.args[0], CASTS, _is_sum)]
    if not paths:
        reason = _distant_sum(method, node.args[0], node.lineno)
        if reason and role is not Role.INLINE_NORM:
            method.place(FUSION, node).refusal = reason
        return
    place = method.place(FUSION, node)
    place.conditions = [_conditions(method, path.steps[0], node) for path in paths]
    last = functools.partial(method.mark_norm, node)
    if role is Role.OWN_LAYER:
        last = functools.partial(method.mark, node, OwnLayer(), node.args[0], node.func)
    if role is Role.WRAPPED_NORM:
        place.refusal = Reason.WRAPPED_NORM
    else:
        method.complete(place, paths, functools.partial(_mark_sum, method), last)


def _is_sum(node: ast.expr) -> bool:
    return is_operator(node, ast.Add) and not any(
        isinstance(term, ast.Constant) for term in ast.iter_child_nodes(node)
    )


def _checked(method: Method, path: Path, norm: ast.Call) -> Path:
    """Other code may read the sum under the name that the norm reads, but only in arithmetic."""
    refusal = path.refusal
    for window, load in path.reads:
        if method.is_shared(window, load):
            is_last = load is path.reads[-1][1] and len(path.reads) == 1
            held = set(window.reads[load].held)
            escape = how_sum_escapes(method.flow, held, norm) if is_last else Reason.READ_TWICE
            refusal = refusal or escape
    return path._replace(refusal=refusal)


def _mark_sum(method: Method, node: ast.expr) -> Mark:
    assert isinstance(node, ast.BinOp)
    if node in method.marks:
        return method.marks[node]
    running, other = node.left, node.right
    for term, rest in ((node.right, node.left), (node.left, node.right)):
        products = method.paths(term, CASTS, functools.partial(_is_gated_branch, method))
        if products := [path for path in method.unshared(products) if not path.refusal]:
            running, other = term, rest
            for path in products:
                product: Any = path.steps[0]
                method.join(path, method.mark(product, GatedBranch(), product.left, product.right))
            break
    # In `x.float() + gate * branch`, the kernel reads `x` itself.
    narrow, gap = receiver_of(other, ["float"]), method.effects.of(running)
    widens = running in method.marks and not (gap.harm or gap.callees)
    if widens := widens and isinstance(narrow, ast.Name) and not mentions(running, [narrow.id]):
        other = narrow or other
    return method.mark(node, Sum(is_first=running is node.left, widens=widens), running, other)


def _is_gated_branch(method: Method, node: ast.expr) -> bool:
    """A product that no other fusion would want, and whose factors may both be tensors."""
    return (
        isinstance(node, ast.BinOp)
        and is_operator(node, ast.Mult)
        and not any(
            isinstance(factor, (ast.Constant, ast.BinOp))
            or method.paths(factor, (), method.is_activation)
            for factor in (node.left, node.right)
        )
    )


def _conditions(method: Method, node: ast.AST, norm: ast.Call) -> dict[str, bool]:
    """What each `if self.flag:` around the add, but not around the norm, requires of its flag."""
    flow, found = method.flow, {}
    while (parent := flow.parents.get(node)) and norm not in ast.walk(parent):
        if isinstance(parent, ast.If) and (flag := flow.attribute(parent.test)):
            found[flag] = node in parent.body
        node = parent
    return found


def _distant_sum(method: Method, node: ast.expr, line: int, is_viewed: bool = False) -> Outcome:
    """Why a sum that a norm's input seems to come from is no step, going by the order of lines."""
    match node:
        case ast.BinOp() if _is_sum(node):
            return Reason.ADD_VIEWED if is_viewed else Reason.ADD_DISTANT
        case ast.Call() if method.role(node) is FUSION:
            return Reason.ADD_ELSEWHERE
        case ast.Call(ast.Attribute(receiver)) if not method.callee_name(node):
            is_view = receiver_of(node, CASTS) is None
            return _distant_sum(method, receiver, line, is_viewed or is_view)
        case ast.Subscript(receiver):
            return _distant_sum(method, receiver, line, True)
        case ast.Name(name):
            statements = [s for s in method.flow.positions if isinstance(s, ast.stmt)]
            for statement in sorted(statements, key=lambda s: -s.lineno):
                if statement.lineno >= line:
                    continue
                match statement:
                    case ast.AugAssign(ast.Name(target), ast.Add()) if target == name:
                        return Reason.ADD_IN_PLACE
                if name in bound_by(statement):
                    value = dict(assignments(statement)).get(name)
                    if value is None:
                        return None
                    return _distant_sum(method, value, statement.lineno, is_viewed)
    return None


def _returns_sum(function: FunctionType, owner: type | None) -> bool:
    if owner is None or not lookalike.uses_operator(function, "+"):
        return False
    try:
        last = read_definition(function).node.body[-1]
    except Unsupported:
        return False
    return isinstance(last, ast.Return) and last.value is not None and _is_sum(last.value)


FUSION = Fusion("residual add", match, finds=_returns_sum, calls=Role.NORM, is_part_of_norm=True)
