"""Reading a method's source, checking it against the live bytecode, and compiling a rewrite."""

from __future__ import annotations

import ast
import copy
import functools
import inspect
import linecache
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any

from normswap.reasons import Reason, Unsupported
from normswap.recognize.modules import code_objects
from normswap.torch_internals import is_compiled_function

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class Definition:
    """A function's syntax tree. `context` is the part of its file that affects how it compiles."""

    code: CodeType
    context: ast.Module
    node: ast.FunctionDef

    def editable(self) -> Definition:
        context = copy.deepcopy(self.context)
        return Definition(self.code, context, _find(context, self.code))

    def compile(self) -> CodeType:
        module = compile(self.context, self.code.co_filename, "exec", dont_inherit=True)
        identity = (self.code.co_name, self.code.co_firstlineno)
        return next(c for c in code_objects(module) if (c.co_name, c.co_firstlineno) == identity)


def read_definition(function: Any) -> Definition:
    """The definition beneath `function`'s decorators, if it compiles to the live code."""
    inner = inspect.unwrap(function)
    if not isinstance(inner, FunctionType):
        raise Unsupported(Reason.NOT_PYTHON)
    code = inner.__code__
    source = "".join(linecache.getlines(code.co_filename, inner.__globals__))
    if not source:
        raise Unsupported(Reason.NO_SOURCE)
    definition = _verified(code, code.co_filename, source)
    if definition is None:
        if any(name.startswith("@py") for name in (*code.co_names, *code.co_varnames)):
            raise Unsupported(Reason.PYTEST_SOURCE)
        raise Unsupported(Reason.OTHER_SOURCE)
    return definition


def with_code(function: object, code: CodeType) -> FunctionType:
    """`function` around another innermost code, with its decorators made again around that."""
    if not isinstance(function, FunctionType):
        raise Unsupported(Reason.DECORATOR)
    if is_compiled_function(function):
        raise Unsupported(Reason.COMPILED)
    wrapped = getattr(function, "__wrapped__", None)
    closure = function.__closure__
    if wrapped is not None:
        inner, cells = with_code(wrapped, code), closure or ()
        if not any(_content(cell) is wrapped for cell in cells):
            raise Unsupported(Reason.DECORATOR)
        closure = tuple(CellType(inner) if _content(cell) is wrapped else cell for cell in cells)
        code = function.__code__
    result = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(result, function)
    return result


@functools.lru_cache(maxsize=256)
def _verified(code: CodeType, filename: str, source: str) -> Definition | None:
    try:
        body = _parse(source).body
        owner = [s for s in body if _first_line(s) <= code.co_firstlineno <= (s.end_lineno or 0)]
        # A module's imports change how calls compile; a notebook compiles each statement alone.
        for kept in ([s for s in body if s in owner or not isinstance(s, _SCOPES)], owner):
            context = ast.Module(kept, [])
            definition = Definition(code, context, _find(context, code))
            if _essence(definition.compile()) == _essence(code):
                return definition
    except (SyntaxError, StopIteration):
        pass
    return None


@functools.lru_cache(maxsize=4)
def _parse(source: str) -> ast.Module:
    return ast.parse(source)


def _find(tree: ast.AST, code: CodeType) -> ast.FunctionDef:
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    return next(
        f for f in functions if (f.name, _first_line(f)) == (code.co_name, code.co_firstlineno)
    )


def _first_line(statement: ast.stmt) -> int:
    return min(node.lineno for node in [statement, *getattr(statement, "decorator_list", [])])


def _essence(code: CodeType) -> tuple[Any, ...]:
    constants = [_essence(c) if isinstance(c, CodeType) else (type(c), c) for c in code.co_consts]
    names = (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    return code.co_code, constants, names, code.co_argcount, code.co_kwonlyargcount


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
