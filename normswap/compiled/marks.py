"""Marking the nodes that Dynamo traces from a swapped norm or a rewritten method.

The trace is the stock code's, with its guards. Dynamo calls `begin` and `end` while it traces, and
keeps only the token that names the mark. The graph is changed afterwards, on its way to Inductor.
"""

from __future__ import annotations

import itertools
import weakref
from dataclasses import dataclass
from typing import Literal

from torch import fx

from normswap.reasons import Reason
from normswap.spec import Kernel
from normswap.torch_internals import (
    dual_level,
    functorch_active,
    graph_for_inductor,
    traced_as_constant,
)

Role = Literal["norm", "block", "rotating block"]

COMPILED = str(Reason.COMPILED)

KEY = "normswap"
"""In a node's `meta`: the tokens of the marks around it, from the innermost."""

_numbers = itertools.count()


@dataclass
class Mark:
    """A stretch of a graph, and how it was compiled. A reason is "" if our kernel took it.

    Attributes:
        first: how many operations `graph` had before it.
        reason: about the norm itself, or about a block's rotation.
        add_reason: about the add before a norm.
    """

    role: Role
    kernel: Kernel
    graph: weakref.ref[fx.Graph]
    first: int
    reason: str = COMPILED
    add_reason: str = COMPILED


MARKS: dict[str, Mark] = {}
"""By token. A compiled call leaves that where an eager one leaves its reason."""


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
