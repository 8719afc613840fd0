"""A module whose methods are rewritten, so that the steps of each fusion run as one kernel."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from normswap.fuse import callees
from normswap.fuse.expression import Expression
from normswap.fuse.fusions import FUSIONS, rotary
from normswap.fuse.harmless import why_not_harmless
from normswap.fuse.method import Fusion, Method, Place, Role, Roles
from normswap.fuse.rewrite import replace_marked, rewrite
from normswap.fuse.site import Sites
from normswap.fuse.source import read_definition, with_code
from normswap.patched import forwards
from normswap.patched.method import generate_method
from normswap.patched.state import Norms, Row
from normswap.patched.subclass import call_stock, subclass, without_subclass_wrapper
from normswap.reasons import Fallback, Outcome, Reason, Unsupported
from normswap.recognize import lookalike
from normswap.recognize.modules import original_class
from normswap.runtime import backend
from normswap.swap.parent import ParentState, may_get_wrapper
from normswap.swap.survey import norms_among
from normswap.torch_internals import children_of

_TOO_SMALL = Reason.TOO_SMALL


@dataclass(eq=False)
class Analysis:
    """All that was found in a class's methods. It has a `cls` if any of them was rewritten."""

    cls: type[nn.Module] | None = None
    places: list[Place] = field(default_factory=list)
    expressions: list[Expression] = field(default_factory=list)


class BlockState(ParentState):
    """`outcome` says why the latest call ran the original method, if it did."""

    kind = "block"
    block: Analysis | None
    outcome: Outcome = None
    sites: Sites

    def attach(self, module: nn.Module, norms: Norms) -> type[nn.Module] | None:
        self.adopt(block := analyze(module, norms))
        cls = None if forwards.why_hidden(module) else block.cls
        if cls is None and self.has_rows(module) and may_get_wrapper(module):
            with contextlib.suppress(Unsupported):
                return super().attach(module, norms)
        return cls

    def has_rows(self, module: nn.Module) -> bool:
        return bool(self.block and self.block.places) or _rotates_elsewhere(module, ())

    def adopt(self, block: Analysis) -> None:
        if block is not self.block:
            self.sites = Sites(block.expressions, len(block.places), self.kernel, self.recompute)
            self.block = block

    def keep_outcomes(self, undo: contextlib.ExitStack) -> None:
        super().keep_outcomes(undo)
        if self.block:
            undo.callback(self.sites.outcomes.__setitem__, slice(None), self.sites.outcomes[:])

    def rows(self, module: nn.Module) -> Iterator[Row]:
        block = self.block or analyze(module, norms_among(module))
        outcomes = self.sites.outcomes if self.block else [Reason.NOT_RUN] * len(block.places)
        listed, is_hidden = [], forwards.why_hidden(module)
        for place, latest in zip(block.places, outcomes, strict=True):
            fusion, found = place.fusion, self.outcome or latest
            has_run = found is not Reason.NOT_RUN and not (place.refusal or is_hidden)
            found = found if has_run else foresee(module, place)
            if not found or fusion.resembles(callees.callee_of(module, place)):
                listed.append(place)
                yield Row(place.name, fusion.name, found, has_run, "triton", fusion.is_part_of_norm)
        if _rotates_elsewhere(module, listed):
            yield Row("", rotary.FUSION.name, Reason.ROTATION_ELSEWHERE, has_run=False)
        for site in self.sites.at if self.block else ():
            outcome = (site.inline or site).recomputed
            if outcome is not Reason.NOT_RUN:
                first = next(p for chain in site.expression.chains.values() for p in chain.places)
                outcome = self.outcome or outcome
                yield Row(block.places[first].name, "recompute", outcome, has_run=not outcome)


def _rotates_elsewhere(module: nn.Module, places: Sequence[Place]) -> bool:
    """Whether it has a rotary embedding that no site can fuse, which only gets a row."""
    if any(place.fusion is rotary.FUSION for place in places):
        return False
    # A helper object, such as diffusers' attention processor, is no module and is not rewritten.
    helpers = [type(value) for value in vars(module).values() if callable(value)]
    return any(map(lookalike.shows_a_rotation, [original_class(module), *helpers]))


def foresee(module: nn.Module, place: Place) -> Outcome:
    """Why a place will not be fused, as far as that is known before any call."""
    if reason := place.refusal or forwards.why_hidden(module):
        return reason
    flags = vars(module)
    if place.conditions and all(
        any(type(flags.get(name)) is bool and flags[name] != due for name, due in branch.items())
        for branch in place.conditions
    ):
        return Reason.ADD_NOT_TAKEN
    crosses = sorted(place.crosses, key=str)
    return why_not_harmless(module, crosses) or place.fusion.foresee(
        callees.callee_of(module, place), place
    )


def analyze(module: nn.Module, norms: Norms) -> Analysis:
    base: Any = original_class(module)
    # Read anew each time: other libraries replace methods and global functions, and put them back.
    methods = callees.methods_of(base)
    methods |= callees.overridden(base, methods)
    roles = callees.roles_of(module, methods, norms)
    functions = map(inspect.unwrap, methods.values())
    codes = tuple(
        (getattr(f, "__code__", None), id(getattr(f, "__defaults__", None))) for f in functions
    )
    return _analyze(base, tuple(methods.items()), codes, tuple(roles.items()))


@functools.cache
def _analyze(
    base: Any,
    methods: tuple[tuple[str, FunctionType], ...],
    codes: object,
    given: tuple[tuple[str, Role | Fusion], ...],
) -> Analysis:
    block, members = Analysis(), {}
    for name, method in methods:
        used = callees.names_in(method)
        roles = {callee: role for callee, role in given if callee.removeprefix("self.") in used}
        kinds = set(roles.values()) - {Role.OBJECT, Role.PROPERTY}
        if not kinds or (kinds == {Role.ACTIVATION} and not lookalike.uses_operator(method, "*")):
            continue
        first, count = len(block.places), len(block.expressions)
        read = functools.partial(_Source, base, method, roles)
        try:
            source = read()
        except Unsupported as error:
            block.places += _guessed_places(name, roles, error.fallback)
            continue
        try:
            rewrite(source.method, block.places, block.expressions)
            if name.startswith("super."):
                raise Unsupported(Reason.INHERITED)
            if expressions := block.expressions[count:]:
                members[name] = _switch(base, name, source.compile(), block, expressions, read)
        except Unsupported as error:
            _refuse(block.places[first:], error.fallback)
    try:
        block.cls = subclass(base, **members) if members else None
    except Unsupported as error:
        _refuse(block.places, error.fallback)
    return block


def _refuse(places: list[Place], reason: Fallback) -> None:
    for place in places:
        place.refusal = reason


def _guessed_places(method: str, roles: Roles, reason: Fallback) -> list[Place]:
    """Without the source, whatever a method calls may be a site."""
    call = ast.Call(ast.Name(""), [], [])
    return [
        Place(fusion, name, call, method, reason)
        for name, role in roles.items()
        for fusion in FUSIONS
        if role is (fusion.calls or fusion)
    ]


class _Source:
    """A fresh copy of a method's tree, to be changed and compiled."""

    def __init__(self, base: type[nn.Module], function: FunctionType, roles: Roles) -> None:
        self.definition = read_definition(function).editable()
        self.function = without_subclass_wrapper(base, function)
        self.method = Method(self.definition.node, inspect.unwrap(function), base, roles)

    def compile(self) -> FunctionType:
        return with_code(self.function, self.definition.compile())


def _switch(
    base: Any,
    name: str,
    fused: FunctionType,
    block: Analysis,
    expressions: list[Expression],
    read: Callable[[], _Source],
) -> Callable[..., Any]:
    """The method that runs `fused`, or the stock one if that has been replaced since."""
    original, stock = getattr(base, name), operator.attrgetter(name)
    # A notebook that reloads a file gives its old functions the new code.
    function = inspect.unwrap(original)
    code, outer_code, defaults = function.__code__, original.__code__, function.__defaults__
    # If each site depends on a norm that leaves small inputs to ATen, such an input skips them all.
    norm, plain = min(e.norm if e.leaves_small else "" for e in expressions), fused
    if norm:
        replace_marked((source := read()).method, [], [])
        plain = source.compile()

    def handle(state: BlockState, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if state.block is None:
            state.adopt(block)
        is_same = function.__code__ is code and original.__code__ is outer_code
        is_same = is_same and function.__defaults__ is defaults
        if not (state.block is block and is_same and stock(base) is original):
            state.outcome = Reason.REPLACED(name)
            return call_stock(module, name, original, *args, **kwargs)
        if norm and args and _is_small(module, norm, args[0]):
            state.outcome = _TOO_SMALL
            return plain(module, *args, **kwargs)
        state.outcome = None
        return fused(module, *args, **kwargs)

    return generate_method(base, name, BlockState, handle)


def _is_small(block: nn.Module, norm: str, x: object) -> bool:
    try:
        width = children_of(block)[norm]._normswap.small_width
    except (KeyError, AttributeError):
        return False
    return width and type(x) is Tensor and x.ndim > 2 and backend.is_small(x, width)
