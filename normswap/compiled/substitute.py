"""Putting our operator into a traced graph, in place of the nodes that were chosen."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any

from torch.fx import Graph, GraphModule, Node

from normswap.compiled import operators
from normswap.compiled.choose import Choice, Chooser, plain
from normswap.compiled.regions import meta_of
from normswap.compiled.registry import KEY
from normswap.layout import TensorMetas
from normswap.reasons import Unsupported
from normswap.runtime import backend
from normswap.torch_internals import is_checkpoint_operator, traced_value


def substitute(root: GraphModule) -> None:
    for module in _graphs(root):
        chooser = Chooser(module.graph)
        replacements: dict[Node, Node] = {}
        for parts in chooser.calls:
            replacements |= _insert(module.graph, parts, chooser.positions)
        for old, new in replacements.items():
            old.replace_all_uses_with(new)
        for node in reversed(chooser.positions):
            node.meta.pop(KEY, None)
            if node in chooser.taken and not node.users:
                module.graph.erase_node(node)
        if replacements:
            module.recompile()


def _graphs(module: GraphModule) -> Iterator[GraphModule]:
    """Other nested graphs, such as an attention's score function, allow no custom operator."""
    yield module
    for node in module.graph.nodes:
        if is_checkpoint_operator(node.target):
            yield from _graphs(getattr(module, node.args[0].target))


def _describe(parts: Sequence[Choice]) -> str | None:
    """The call's description, once its kernels have compiled."""
    operands: list[TensorMetas] = [
        {name: meta_of(node) for name, node in part.operands.items()}
        | {"x": meta_of(part.results["y"])}
        for part in parts
    ]
    description = repr(list(map(operators.Part.of, [part.spec for part in parts], operands)))
    call = operators.call_of(description)
    reads = {False: call.inputs, True: [*call.outputs, *call.saved]}

    def build(_: object) -> None:
        for is_backward, slots in reads.items():
            call.plan([operands[i].get(name, operands[i]["x"]) for i, name in slots], is_backward)

    failure = None
    try:
        backend.build(parts[0].marks[0].kernel, operands[0]["x"].device, build)
    except Unsupported as error:
        failure = error.fallback
    for part in parts:
        for mark in part.marks:
            mark.reason = plain(failure) if failure else ""
            has_add = failure or "residual_out" in part.results
            mark.add_reason = mark.reason if has_add else "Inductor computes the add"
    return None if failure else description


def _insert(graph: Graph, parts: Sequence[Choice], positions: dict[Node, int]) -> dict[Node, Node]:
    """The new node for each old result."""
    if (description := _describe(parts)) is None:
        return {}
    results = [node for part in parts for node in part.results.values()]
    last = parts[0].results.get("residual_out") or max(results, key=positions.__getitem__)

    def add(like: Node, value: object, op: str, target: Any, *args: Any, **kwargs: Any) -> Node:
        node = graph.create_node(op, target, args, kwargs)
        node.meta = {**like.meta, "example_value": value}
        node.meta.pop(KEY, None)
        return node

    with graph.inserting_before(last):
        inputs: list[Node] = []
        for part in parts:
            x = part.operands["x"]
            for v in part.views:
                x = add(v, traced_value(v), v.op, v.target, x, *v.args[1:], **v.kwargs)
            inputs += (part.operands | {"x": x}).values()
        values = list(map(traced_value, results))
        call = add(last, values, "call_function", operators.fused, description, inputs)
        return {
            old: add(old, values[i], "call_function", operator.getitem, call, i)
            for i, old in enumerate(results)
        }
