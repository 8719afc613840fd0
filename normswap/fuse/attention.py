"""Deferring a rotation up to the attention call, which shows the dtype that it needs.

Under autocast a rotation returns fp32, and SDPA casts that. If nothing else reads a rotated
tensor, the kernel writes the cast in its place. Any earlier reader, such as a cache, forces fp32:

    q, k = rotate(q, k, cos, sin)       q, k = at[0].run(self, rotate, ..., receivers=(cache,))
    k, v = cache.update(k, v)       →   k, v = cache.update(force(k), v)
    y = attend(self, q, k, v)           y = at[0].attention(attend, q, k)(self, q, k, v)
"""

from __future__ import annotations

import ast
from typing import NamedTuple

from normswap.fuse.flow import loads
from normswap.fuse.harmless import SOME_CODE, Effects, Gap
from normswap.fuse.method import Method
from normswap.integrations import attention
from normswap.recognize.trust import home_of


class Handover(NamedTuple):
    """The way from a rotation to the call that is the last reader of its results.

    Attributes:
        arguments: that call's loads of the results, and `earlier` those on the way.
        receivers: each variable whose method is called on the way, with that method's name.
    """

    call: ast.Call
    arguments: list[ast.Name]
    earlier: list[ast.Name]
    receivers: list[tuple[str, str]]


def handover_of(method: Method, rotation: ast.expr) -> Handover | None:
    flow, statement = method.flow, method.flow.statement_of(rotation)
    match statement:
        case ast.Assign([ast.Tuple([ast.Name(query), ast.Name(key)])], value) if value is rotation:
            block = flow.positions[statement].block
        case _:
            return None
    crossed: list[ast.AST] = []
    for later in block[block.index(statement) + 1 :]:
        call = later.value if isinstance(later, (ast.Assign, ast.Return)) else None
        if isinstance(call, ast.Call) and any(a in call.args for a in loads(call, query)):
            break
        crossed.append(later)
    else:
        return None
    arguments = [a for name in (query, key) for a in loads(call, name) if a in call.args]
    if len(arguments) != 2 or any(map(flow.is_read_again, arguments)):
        return None
    earlier = [load for node in crossed for name in (query, key) for load in loads(node, name)]
    crossed += [*call.args, *call.keywords]
    effects = _Lookups(method)
    gap = effects.of(call.func, *crossed)
    is_fused = any(node in method.marks for part in (later, *crossed) for node in ast.walk(part))
    if gap.harm or gap.callees or is_fused or flow.is_inside(call, ast.Try, ast.With):
        return None
    return Handover(call, arguments, earlier, effects.receivers)


class _Lookups(Effects):
    """Also accepts a cache's update and the look-up of the attention function."""

    def __init__(self, method: Method) -> None:
        usual = method.effects
        properties = {*usual.properties} - {attention.PASSIVE_PROPERTY}
        super().__init__(usual.function, usual.flow, usual.owner, properties, usual.objects)
        self.receivers: list[tuple[str, str]] = []

    def _call(self, call: ast.Call) -> Gap | None:
        match call:
            case ast.Call(ast.Attribute(ast.Name(name) as receiver, method)):
                is_bound = name in self.flow.parameters or self._global(receiver) is not None
                is_fixed = is_bound and name not in self.flow.assigned
                if is_fixed and method in attention.PASSIVE_METHODS:
                    self.receivers.append((name, method))
                    return SOME_CODE
            case ast.Call(f, [owner, ast.Constant(str(name)), *_]) if self._global(f) is getattr:
                return SOME_CODE if self._is_stored(ast.Attribute(owner, name)) else None
        return super()._call(call)


def is_passive(receiver: object, method: str) -> bool:
    """Whether the method is transformers' own, or that of our stand-in for a cache."""
    home = home_of(getattr(type(receiver), method, None))
    is_known = home.startswith((attention.HOME, "normswap.")) and method not in vars(receiver)
    return receiver is None or is_known
