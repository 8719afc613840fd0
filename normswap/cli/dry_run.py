"""Training steps on the CPU, in which unpadding and replay examine each block as in a job.

The model has its real sizes, but its matrices are all views of one random tensor.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from normswap.blocks.find import blocks_of
from normswap.cli import inputs, models
from normswap.cli.errors import UsageError, explaining, require
from normswap.patched.options import Options
from normswap.reasons import Unsupported
from normswap.replay.audit import audit
from normswap.replay.call import BlockCall
from normswap.replay.runner import Runner, why_failed
from normswap.replay.stack import Stack, why_not_now
from normswap.spec import Kernel
from normswap.swap import patching
from normswap.swap.reporting import Entry, report

NOTE = (
    "The blocks took three training steps on the CPU, with random weights and the model's own "
    "loss. Those with no note passed unpadding's verification, or replay's guards and audit. Only "
    "a run on a GPU shows whether either pays at your batch size, whether a block can be captured "
    "and fits in memory, and whether your loss, hooks or sharding stand in the way. A GPU also "
    "runs other code for experts, so a reason that lies in theirs may not hold there."
)
_LENGTHS = [24, 13]
_STEPS = 3
"""Replay warms a block up in the first, observes it in the second and audits it in the third."""


class _AuditingStack(Stack):
    """Goes as far as a block's capture, and then runs the block as usual."""

    def choose(
        self, runner: Runner, usual: Callable[[], Any], runs_hooks: bool, *given: Any
    ) -> Callable[[], Any]:
        try:
            if reason := why_not_now():
                raise Unsupported(reason)
            call, guards = BlockCall(*given), runner.guards
            if guards is None:
                return runner.choose(self, call, usual, runs_hooks)
            with guards.without_effects():
                audit(call, guards, [t.detach() for t in call.tensors], lambda: None)
            runner.outcome = None
        except Exception as error:
            runner.outcome = why_failed(error, None)
        return usual


def examine(model: Any) -> list[Entry]:
    """Each block's entries for replay and unpadding. `model` has no weights, and is used up."""
    shared = _share_weights(model.float())
    batch = inputs.example_inputs(model, len(_LENGTHS), max(_LENGTHS))
    if inputs.has_tokens(batch):
        batch = inputs.padded_batch(model, _LENGTHS)
    for owner in filter(blocks_of, model.modules()):
        _AuditingStack().attach(owner)
    patching.apply(model, Options(Kernel.AUTO, replay=True, unpad=True))
    for _ in tqdm(range(_STEPS), "examining the blocks", disable=None, leave=False):
        with explaining("the model does not train on generated inputs"):
            inputs.loss(model, batch).backward()
        # Unpadding starts once a step has changed the weights.
        shared.mul_(1 - 2**-7)
    found = [entry for entry in report(model).sites if entry.computes in ("replay", "unpad")]
    return [_foreseen(entry) for entry in found]


def _foreseen(entry: Entry) -> Entry:
    reason = entry.reason or ("" if entry.backend else "the generated batch did not reach it")
    return dataclasses.replace(entry, backend=None, reason=reason, dropped=None)


def _share_weights(model: nn.Module) -> torch.Tensor:
    """Each gradient is dropped as soon as it is complete."""
    size = max(weight.numel() for weight in model.parameters())
    parts = [block for owner in model.modules() for _, block in blocks_of(owner)]
    trained = [sum(w.numel() for w in part.parameters() if w.requires_grad) for part in parts]
    trained += [weight.numel() for weight in model.parameters() if weight.requires_grad]
    needed = torch.float32.itemsize * (size + 2 * max(trained))
    if needed > require("psutil", "that").virtual_memory().available:
        raise UsageError(f"that needs about {needed / 2**30:.0f} GiB of free memory.")
    shared = models.noise((size, 1), torch.float32, "cpu")

    def view(_: nn.Module, weight: nn.Parameter) -> nn.Parameter:
        # `data` gives each view a version counter of its own.
        values = shared[: weight.numel()].view(weight.shape).data
        result = nn.Parameter(values if weight.ndim > 1 else values + 1, weight.requires_grad)
        if result.requires_grad:
            result.register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None))
        return result

    models.replace_weights(model, view)
    return shared
