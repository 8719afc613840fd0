"""One call of a checkpointed block, and running it again on stand-ins for its tensors."""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint

from normswap.integrations import output_capturing
from normswap.reasons import Unsupported
from normswap.replay.reasons import ReplayReason
from normswap.replay.structure import Structure
from normswap.replay.tensors import layouts
from normswap.replay.values import Skeleton, flatten, position, unflatten
from normswap.runtime.modes import autocast_dtype

Gradients = list[tuple[int, Tensor]]
"""Each with the position of its tensor, in the order in which autograd would add them up."""


def _kernel_settings() -> Hashable:
    """The switches by which PyTorch picks a kernel."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return (
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cuda.math_sdp_enabled(),
        cuda.matmul.fp32_precision,
        cudnn.enabled,
        torch.are_deterministic_algorithms_enabled(),
    )


class BlockCall:
    """Raises `Unsupported` for arguments or weights that a graph cannot take.

    Attributes:
        tensors: the arguments' tensors, each once, and then the block's weights.
        positional: the positions of those that a reentrant checkpoint would take as its inputs.
        settings: what stays the same from batch to batch. A change calls for a new guards.
        signature: equal for two calls of like blocks if one graph serves both.
    """

    def __init__(
        self,
        forward: functools.partial[Any],
        args: tuple[object, ...],
        structure: Structure,
        is_reentrant: bool,
        device: torch.device,
    ) -> None:
        for output in filter(output_capturing.is_wanted, structure.collected):
            raise Unsupported(ReplayReason.OUTPUT_WANTED(output))
        self.function = functools.partial(forward.func, *forward.args)
        self.structure, self.is_reentrant, self.device = structure, is_reentrant, device
        self.autocast = autocast_dtype(device.type)
        found: list[Tensor] = []
        self.skeleton = flatten((args, forward.keywords), found)
        self.positional = sorted({position(a, found) for a in args if isinstance(a, Tensor)})
        self.count, self.tensors = len(found), found + structure.weights
        self.layouts = layouts(self.tensors, device)
        code = getattr(forward.func, "__func__", forward.func)
        self.settings = code, is_reentrant, self.autocast, self.layouts[self.count :]
        self.signature = (
            self.settings,
            self.layouts[: self.count],
            self.skeleton,
            _kernel_settings(),
        )

    @property
    def size(self) -> int:
        """The bytes of the first positional tensor."""
        return self.tensors[self.positional[0]].nbytes

    @property
    def input_bytes(self) -> int:
        """The bytes of all the arguments."""
        return sum(t.nbytes for t in self.tensors[: self.count])

    def cached_casts(self) -> list[int]:
        """The positions of the tensors that autocast would cast once for all their uses."""
        if not (self.autocast and torch.is_autocast_cache_enabled()):
            return []
        detached = self.positional if self.is_reentrant else ()
        return [
            i
            for i, t in enumerate(self.tensors)
            if t.requires_grad and t.dtype is torch.float32 and (t.is_leaf or i in detached)
        ]

    @contextlib.contextmanager
    def on(self, tensors: Sequence[Tensor], stays_connected: bool = False) -> Iterator[Run]:
        """A run on aliases of `tensors`, so that no hook and no `.grad` of the user's sees it."""
        leaves = []
        with torch.enable_grad():
            for tensor, own, layout in zip(tensors, self.tensors, self.layouts, strict=True):
                if stays_connected:
                    leaf = tensor.view_as(tensor)
                elif isinstance(own, nn.Parameter):
                    leaf = nn.Parameter(tensor, layout.requires_grad)
                else:
                    leaf = tensor.detach().requires_grad_(layout.requires_grad)
                vars(leaf).update(vars(own))
                leaves.append(leaf)
        with self.structure.using(leaves[self.count :]):
            yield Run(self, leaves)


class Run:
    """A forward under a real checkpoint, and its backward, so that both do what they usually do."""

    skeleton: Skeleton

    def __init__(self, call: BlockCall, leaves: list[Tensor]) -> None:
        self.call, self.leaves = call, leaves
        self.outputs: list[Tensor] = []

    def forward(self, is_checkpointed: bool = True, preserves_rng: bool = True) -> list[Tensor]:
        call, given = self.call, self.leaves[: self.call.count]
        args, kwargs = unflatten(call.skeleton, given)
        function: Callable[..., object] = functools.partial(call.function, **kwargs)
        if is_checkpointed:
            function = functools.partial(
                checkpoint,
                function,
                use_reentrant=call.is_reentrant,
                preserve_rng_state=preserves_rng,
            )
        # A cached cast would be made by the forward's graph and read by the backward's, after the
        # siblings have overwritten it.
        autocast = torch.autocast(call.device.type, call.autocast, bool(call.autocast), False)
        with torch.enable_grad(), autocast:
            try:
                result = function(*args)
            except Exception as error:
                # In torch 2.11 a checkpoint's saved-tensor hooks stay on while its frame lives.
                traceback.clear_frames(error.__traceback__)
                raise
        self.skeleton = flatten(result, self.outputs)
        if flatten((args, kwargs), given) != call.skeleton:
            raise Unsupported(ReplayReason.CHANGES_ARGUMENT)
        return self.outputs

    def backward(self, upstream: Sequence[Tensor | None], create_graph: bool = False) -> Gradients:
        """`upstream` has an entry for each output that requires a gradient."""
        pairs = zip([t for t in self.outputs if t.requires_grad], upstream, strict=True)
        present = [(output, gradient) for output, gradient in pairs if gradient is not None]
        if not present:
            return []
        outputs, gradients = zip(*present, strict=True)
        wanted = {i: leaf for i, leaf in enumerate(self.leaves) if leaf.requires_grad}
        # On this thread, which has the capture's stream and has warmed the libraries' handles up.
        with torch.autograd.set_multithreading_enabled(False):
            if self.call.is_reentrant:
                torch.autograd.backward(outputs, gradients)
                return [(i, leaf.grad) for i, leaf in wanted.items() if leaf.grad is not None]
            found = _tap_edges(outputs, wanted)
            inputs = list(wanted.values())
            torch.autograd.grad(outputs, inputs, gradients, None, create_graph, allow_unused=True)
        taken, found[:] = list(found), []
        return taken


def _tap_edges(outputs: Sequence[Tensor], leaves: dict[int, Tensor]) -> Gradients:
    """A list that the backward will fill with what flows along each edge into `leaves`.

    A tensor that is also used outside the block gets its gradients one at a time. Their sum would
    round otherwise.
    """
    with torch.enable_grad():
        ends = {get_gradient_edge(leaf).node: i for i, leaf in leaves.items()}
    found: Gradients = []

    def tap(edges: list[tuple[int, int]], gradients: Sequence[Tensor | None], _: object) -> None:
        found.extend((i, g) for edge, i in edges if (g := gradients[edge]) is not None)

    for node, following in autograd_nodes(outputs, ends):
        if not following:
            raise Unsupported(ReplayReason.OUTSIDE_TENSOR)
        if edges := [(edge, ends[n]) for edge, n in enumerate(following) if n in ends]:
            node.register_hook(functools.partial(tap, edges))
    return found


def autograd_nodes(
    outputs: Sequence[Tensor], ends: Iterable[object] = ()
) -> Iterator[tuple[Any, list[Any]]]:
    """Each node from `outputs` up to `ends`, with those that it passes its gradients to."""
    waiting: list[Any] = [output.grad_fn for output in outputs]
    seen = {None, *ends}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            following = [after for after, _ in node.next_functions]
            yield node, following
            waiting += following
