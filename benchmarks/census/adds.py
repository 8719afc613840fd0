"""transformers' block classes that add and then normalise."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from torch import nn

from benchmarks.census import sources
from normswap.fuse.fusions import residual
from normswap.fuse.method import Role
from normswap.swap import block


def count(only: Sequence[str], workers: int) -> dict[str, str]:
    """For each class, "" if an add is fused, else why not."""
    outcomes = {}
    for cls, node in sources.classes(only):
        norms = tuple(
            target.attr
            for assign in ast.walk(node)
            if isinstance(assign, ast.Assign)
            and isinstance(target := assign.targets[0], ast.Attribute)
            and sources.NORM_NAME.search(text := ast.unparse(assign.value))
            and not sources.OTHER_FAMILY.search(text)
        )
        forward = [f for f in node.body if getattr(f, "name", "") == "forward"]
        if norms and forward and adds_then_normalises(forward[0], norms):
            # Which adds its source allows does not depend on its arguments.
            module, children = sources.bare(cls), {name: nn.LayerNorm(1) for name in norms}
            module._modules.update(children)
            found = block.analyze(module, dict.fromkeys(children.values(), Role.NORM)).places
            reasons = [str(p.refusal or "") for p in found if p.fusion is residual.FUSION]
            reasons = reasons or ["something else runs between add and norm"]
            outcomes[cls.__name__] = "" if "" in reasons else reasons[0]
    return outcomes


def adds_then_normalises(forward: ast.AST, norms: tuple[str, ...]) -> bool:
    """Whether a norm's argument is a sum, or was last assigned one. Independent of the rewriter."""
    nodes = [node for node in ast.walk(forward) if isinstance(node, (ast.stmt, ast.Call))]
    sums: set[str] = set()

    def is_sum(value: ast.AST) -> bool:
        return isinstance(getattr(value, "op", None), ast.Add) or getattr(value, "id", "") in sums

    for node in sorted(
        nodes, key=lambda n: (n.end_lineno, n.end_col_offset, not hasattr(n, "func"))
    ):
        if isinstance(node, ast.Call):
            if getattr(node.func, "attr", "") in norms and node.args and is_sum(node.args[0]):
                return True
        elif isinstance(node, (ast.Assign, ast.AugAssign)):
            plain = isinstance(node, ast.Assign)
            target, value = (node.targets[0], node.value) if plain else (node.target, node)
            names = {name.id for name in ast.walk(target) if isinstance(name, ast.Name)}
            sums = sums | names if is_sum(value) else sums - names
    return False
