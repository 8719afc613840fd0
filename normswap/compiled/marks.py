"""Marking the nodes that Dynamo traces from a swapped norm or a rewritten method.

The trace is the stock code's, with its guards. Dynamo calls `begin` and `end` while it traces, and
keeps only the token that names the mark. The graph is changed afterwards, on its way to Inductor.
"""

from __future__ import annotations

import itertools
import weakref

from torch import fx

from normswap.compiled.registry import COMPILED, KEY, MARKS, Mark, Role
from normswap.spec import Kernel
from normswap.torch_internals import (
    dual_level,
    functorch_active,
    graph_for_inductor,
    traced_as_constant,
)

_numbers = itertools.count()


def _transform(module: fx.GraphModule) -> None:
    from normswap.compiled.substitute import substitute

    substitute(module)


@traced_as_constant
def begin(role: Role, kernel: Kernel) -> str:
    if functorch_active() or dual_level() >= 0 or not (graph := graph_for_inductor(_transform)):
        return COMPILED
    token = f"{COMPILED}, mark {next(_numbers)}"
    MARKS[token] = Mark(role, kernel, weakref.ref(graph), len(_operations(graph)))
    return token


@traced_as_constant
def end(token: str) -> None:
    """Marks nothing if the graph was broken since `begin`."""
    mark, graph = MARKS.get(token), graph_for_inductor(_transform)
    if mark and graph and mark.graph() is graph:
        for node in _operations(graph)[mark.first :]:
            node.meta[KEY] = (*node.meta.get(KEY, ()), token)


def _operations(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op.startswith("call_")]
