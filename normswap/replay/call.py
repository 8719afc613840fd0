"""One call of a block, and running it again on stand-ins for its tensors."""

from __future__ import annotations

import contextlib
import enum
import functools
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint

from normswap.blocks.arguments import (
    ArgumentReason,
    Skeleton,
    Withheld,
    bucket_among,
    flatten,
    require_empty,
    tensors_in,
    unflatten,
)
from normswap.integrations import output_capturing
from normswap.reasons import Unsupported
from normswap.replay import flags
from normswap.replay.deferred import Deferred
from normswap.replay.guards import Guards
from normswap.replay.reasons import ReplayReason
from normswap.replay.tensors import layouts
from normswap.runtime.modes import autocast_dtype

Gradients = list[tuple[int, Tensor]]
"""Each with the position of its tensor, in the order in which autograd would add them up."""


class Checkpointing(enum.Enum):
    NONE = enum.auto()
    PLAIN = enum.auto()
    REENTRANT = enum.auto()


class BlockCall:
    """Raises `Unsupported` for arguments that a graph cannot take.

    Attributes:
        tensors: those among the arguments, each once.
        objects: the arguments that are neither tensors nor constants, which the block must not use.
        positional: the positions of the tensors that a checkpoint takes as its inputs.
        attributes: its tensors' own Python attributes, as they were.
        form: what stays the same from batch to batch.
        key: equal for two calls of one block if the same graphs serve both.
    """

    def __init__(
        self, function: Callable[..., Any], args: Any, kwargs: Any, checkpointing: Checkpointing
    ) -> None:
        self.function, self.checkpointing = function, checkpointing
        self.tensors: list[Tensor] = []
        self.objects: list[object] = []
        self.arguments, self.bucket = (args, kwargs), bucket_among(args, kwargs)
        self.skeleton = flatten(self.arguments, self.tensors, self.objects)
        if not self.tensors:
            raise Unsupported(ArgumentReason.NO_TENSOR)
        self.kinds = [(value.__class__, type(value) is Withheld) for value in self.objects]
        self.positional = [i for i, t in enumerate(self.tensors) if any(t is a for a in args)]
        self.device, self.flags = self.tensors[0].device, flags.current()
        self.autocast, self.collector = autocast_dtype(self.device.type), output_capturing.state()
        described = layouts(self.tensors, self.device)
        code = getattr(function, "func", function)
        self.caches_casts = bool(self.autocast) and torch.is_autocast_cache_enabled()
        autocast = self.autocast, self.caches_casts
        settings = getattr(code, "__func__", code), checkpointing, autocast, self.flags
        self.form = settings, self.collector, tuple([layout[2:] for layout in described])
        self.attributes = self._attributes_now(others := list[Any]())
        if others:
            raise Unsupported(ArgumentReason.USES_OBJECT("tensor with attributes"))
        self.key: Any = settings, self.collector, described, self.skeleton, self.attributes

    def _attributes_now(self, others: list[Any]) -> Skeleton:
        """`others` gets those that are not constants."""
        return flatten([vars(t) or None for t in self.tensors], others, others)

    def keeps_attributes(self) -> bool:
        return self._attributes_now([]) == self.attributes

    @contextlib.contextmanager
    def attributes_put_back(self, aliases: Sequence[Tensor]) -> Iterator[None]:
        """For a while, the aliases of its tensors have the attributes that those had."""
        present = list(map(vars, aliases))
        for alias, attributes in zip(aliases, unflatten(self.attributes, [], []), strict=False):
            alias.__dict__ = attributes or {}
        yield
        for alias, attributes in zip(aliases, present, strict=True):
            alias.__dict__ = attributes

    def has_changed(self) -> bool:
        return flatten(self.arguments, list(self.tensors), list(self.objects)) != self.skeleton

    def hand_over(self, skeleton: Skeleton, outputs: Sequence[Tensor]) -> Any:
        """The block's result. What it would have given to collectors and caches goes there."""
        result, collected, cached = unflatten(skeleton, [*self.tensors, *outputs], self.objects)
        for name, values in collected.items():
            output_capturing.collected()[name] += values
        for position, method, arguments in cached:
            getattr(self.objects[position], method)(*arguments)
        # A cache now refers to the node that keeps this call, and no collector sees such a cycle.
        self.objects, self.arguments = [], ((), {})
        return result


class Run:
    """A forward and its backward, on aliases, so that no hook and no `.grad` of the user's sees it.

    Attributes:
        leaves: stand for the call's tensors, and then for the block's trained weights.
        outputs: the new tensors in its result, and in what it gives to collectors and caches.
        nodes: holds a capture's number of autograd nodes, which tells most branches apart.
        is_cached: for each output, whether it only goes to a cache.
        caches: the position among the call's objects, and the layer, of each update of a cache.
    """

    skeleton: Skeleton
    outputs: list[Tensor]
    is_cached: list[bool]
    caches: list[tuple[Any, ...]]

    def __init__(
        self,
        call: BlockCall,
        guards: Guards,
        inputs: Sequence[Tensor],
        stays_connected: bool = False,
    ) -> None:
        self.call, self.guards, self.nodes = call, guards, [0]
        self._originals = [*call.tensors, *guards.current_weights()]
        wanted = [t.requires_grad for t in call.tensors] + [True] * len(guards.trained)
        self.leaves: list[Tensor] = []
        with torch.enable_grad():
            for tensor, own, requires_grad in zip(
                [*inputs, *self._originals[len(inputs) :]], self._originals, wanted, strict=True
            ):
                if stays_connected:
                    leaf = tensor.view_as(tensor)
                elif isinstance(own, nn.Parameter):
                    leaf = nn.Parameter(tensor.detach(), requires_grad)
                else:
                    leaf = tensor.detach().requires_grad_(requires_grad)
                vars(leaf).update(vars(own))
                self.leaves.append(leaf)

    @contextlib.contextmanager
    def _surroundings(self, autocast: torch.dtype | None) -> Iterator[dict[str, list[Any]]]:
        """Autocast's cache would hold a cast in a graph's memory."""
        call = self.call
        with (
            self.guards.substituting(self.leaves[len(call.tensors) :]),
            torch.autocast(call.device.type, autocast, bool(autocast), cache_enabled=False),
            output_capturing.diverted(call.collector) as collected,
        ):
            yield collected

    def forward(self, preserves_rng: bool = True, is_captured: bool = False) -> list[Tensor]:
        call, given = self.call, self.leaves[: len(self.call.tensors)]
        withheld = [Deferred(*kind) for kind in call.kinds]
        args, kwargs = unflatten(call.skeleton, given, withheld)
        function = functools.partial(call.function, **kwargs)
        if is_captured:
            function = functools.partial(_counting_nodes, function, self.leaves, self.nodes)
        if call.checkpointing is Checkpointing.REENTRANT and call.caches_casts:
            function = functools.partial(_recomputed_with_cache, function)
        if call.checkpointing is not Checkpointing.NONE:
            options: Any = {"use_reentrant": call.checkpointing is Checkpointing.REENTRANT}
            function = functools.partial(
                checkpoint, function, preserve_rng_state=preserves_rng, **options
            )
        before = flatten((args, kwargs), list(given), [])
        with torch.enable_grad(), self._surroundings(call.autocast) as collected:
            try:
                result = function(*args)
            except Exception as error:
                # In torch 2.11 a checkpoint's saved-tensor hooks stay on while its frame lives.
                traceback.clear_frames(error.__traceback__)
                for cache, each in zip(call.objects, withheld, strict=False):
                    for layer, _, _ in each.take_updates():
                        require_empty(cache, layer)
                raise
        if flatten((args, kwargs), list(given), []) != before:
            raise Unsupported(ArgumentReason.CHANGED)
        cached = [(i, *update) for i, each in enumerate(withheld) for update in each.take_calls()]
        found, objects = list(given), list[object](withheld)
        flatten((result, collected), found, objects)
        returned = len(found)
        self.skeleton = flatten((result, collected, cached), found, objects)
        if len(objects) > len(withheld):
            raise Unsupported(ArgumentReason.RETURNS_OBJECT(type(objects[-1]).__name__))
        self.outputs = found[len(given) :]
        self.caches = [(i, passed[2]) for i, method, passed in cached if method == "update"]
        self.is_cached = [i >= returned for i in range(len(given), len(found))]
        return self.outputs

    def on_originals(self) -> Run:
        """Makes it use the tensors themselves, so it must get no backward."""
        self.leaves = self._originals
        return self

    def edges(self) -> list[int]:
        """The position of a leaf for each way by which a gradient may reach it."""
        if self.call.checkpointing is Checkpointing.REENTRANT:
            return self.call.positional
        found = []
        for _, following, ends in self._nodes(self.outputs):
            if not following:
                raise Unsupported(ReplayReason.OUTSIDE_TENSOR)
            found += [position for _, position in ends]
        return found

    def is_branched(self) -> bool:
        """Whether each result leaves out some leaf. Raises `Unsupported` unless one node can serve.

        That node would hide from a result's hooks the gradient that comes through another result.
        Only unpadding's own code gets to see those of a bucketed call.
        """
        pairs = zip(self.outputs, self.is_cached, strict=True)
        results = [t for t, is_cached in pairs if t.requires_grad and not is_cached]
        if len(results) < 2:
            return False
        found = [{node: ends for node, _, ends in self._nodes([t])} for t in results]
        if not any(all(own.keys() & other.keys() for other in found) for own in found):
            raise Unsupported(ReplayReason.INDEPENDENT)
        inner = {edge for own in found for node in own for edge in node.next_functions}
        if not self.call.bucket and any((t.grad_fn, t.output_nr) in inner for t in results):
            raise Unsupported(ReplayReason.INNER_RESULT)
        leaves = [{position for ends in own.values() for _, position in ends} for own in found]
        return set().union(*leaves) not in leaves

    def _nodes(self, outputs: Sequence[Tensor]) -> Iterator[tuple[Any, list[Any], list[Any]]]:
        """Each node up to the leaves, the nodes after it, and those of its edges that end there."""
        with torch.enable_grad():
            ends = {
                get_gradient_edge(t).node: i for i, t in enumerate(self.leaves) if t.requires_grad
            }
        for node in _nodes_behind(outputs, ends):
            following = [after for after, _ in node.next_functions]
            yield node, following, [(e, ends[n]) for e, n in enumerate(following) if n in ends]

    def backward(
        self,
        upstream: Sequence[Tensor | None],
        autocast: torch.dtype | None = None,
        retain_graph: bool = False,
        create_graph: bool = False,
    ) -> Gradients:
        """`upstream` has an entry for each output."""
        pairs = zip(self.outputs, upstream, strict=True)
        present = [(output, gradient) for output, gradient in pairs if gradient is not None]
        if not present:
            return []
        outputs, gradients = zip(*present, strict=True)
        wanted = {i: leaf for i, leaf in enumerate(self.leaves) if leaf.requires_grad}
        # On this thread, which has the capture's stream and finds the aliases.
        with torch.autograd.set_multithreading_enabled(False), self._surroundings(autocast):
            if self.call.checkpointing is Checkpointing.REENTRANT:
                torch.autograd.backward(outputs, gradients)
                return [(i, leaf.grad) for i, leaf in wanted.items() if leaf.grad is not None]
            found = self._tap_edges(outputs)
            retain_graph |= create_graph
            torch.autograd.grad(
                outputs,
                list(wanted.values()),
                gradients,
                retain_graph,
                create_graph,
                allow_unused=True,
            )
        taken, found[:] = list(found), []
        return taken

    def _tap_edges(self, outputs: Sequence[Tensor]) -> Gradients:
        """A list that the backward will fill with what flows along each edge into the leaves.

        A tensor that is also used outside the block gets its gradients one at a time. Their sum
        would round otherwise.
        """
        found: Gradients = []

        def tap(ends: list[tuple[int, int]], gradients: Sequence[Any], _: object) -> None:
            found.extend((i, g) for edge, i in ends if (g := gradients[edge]) is not None)

        for node, _, ends in self._nodes(outputs):
            if ends:
                node.register_hook(functools.partial(tap, ends))
        return found

    def require_unmarked(self) -> None:
        """An attribute that the block has set on an alias would never reach the weight."""
        if any(map(vars, self.outputs)):
            raise Unsupported(ReplayReason.CHANGES_STATE)
        for leaf, own in zip(self.leaves, self._originals, strict=True):
            if [*map(id, vars(leaf).values())] != [*map(id, vars(own).values())]:
                raise Unsupported(ReplayReason.CHANGES_STATE)


def _counting_nodes(
    function: Callable[..., Any], leaves: list[Tensor], count: list[int], *args: object
) -> Any:
    """A reentrant checkpoint has nodes only as it recomputes, and then fills each leaf's `grad`."""
    result = function(*args)
    nodes, ours = [*_nodes_behind(tensors_in(result), ())], {*map(id, leaves + tensors_in(args))}
    if any(id(node.variable) not in ours for node in nodes if hasattr(node, "variable")):
        raise Unsupported(ReplayReason.OUTSIDE_TENSOR)
    count[0] = len(nodes)
    return result


def _nodes_behind(outputs: Sequence[Tensor], ends: Iterable[Any]) -> Iterator[Any]:
    waiting: list[Any] = [output.grad_fn for output in outputs]
    seen = {None, *ends}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            waiting += [after for after, _ in node.next_functions]


def _recomputed_with_cache(function: Callable[..., Any], *args: object) -> Any:
    """A reentrant checkpoint makes its inputs leaves, so autocast casts each once for all uses."""
    if not torch.is_grad_enabled():
        return function(*args)
    torch.set_autocast_cache_enabled(True)
    try:
        return function(*args)
    finally:
        torch.clear_autocast_cache()
