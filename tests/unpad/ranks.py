"""Runs on two CPU ranks under torchrun. Each scenario must end at the stock model's gradients."""

import datetime
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import normswap
from normswap.unpad.reasons import UnpadReason
from tests.integrations.ranks import ddp, fsdp, fsdp2, full, tensor_parallel
from tests.unpad.support import Block, Tower, checkpointed, language_model, loss_of, reasons, text


def sharded(model, inner=False, **options):
    layers = model.model.layers
    for module in (*[layer.mlp for layer in layers if inner], *layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)), **options)
    return model


class Communicates(Block):
    def extra(self, h):
        dist.all_reduce(total := torch.ones(()))
        return h * total


def train(build, wrap, patches):
    """In the second step one rank has no padding, so only the other verifies and unpads."""
    torch.manual_seed(0)
    model = build()
    wrapped = wrap(normswap.patch(model, kernel="pytorch", unpad=True) if patches else model)
    optimizer, results = torch.optim.SGD(wrapped.parameters(), 0.05), []
    rank = dist.get_rank()
    for lengths in ((19, 5 + rank), (9, 9 - rank), (12, 3 + rank)):
        optimizer.zero_grad()
        for _ in range(2):
            loss_of(wrapped, text(lengths)).backward()
        results.append([full(p.grad) for p in wrapped.parameters() if p.grad is not None])
        optimizer.step()
    return model, results


SCENARIOS = [
    (language_model, ddp, ""),
    (lambda: checkpointed(language_model()), ddp, ""),
    (language_model, fsdp2, ""),
    (lambda: checkpointed(language_model()), fsdp2, ""),
    (lambda: checkpointed(language_model(), reentrant=True), fsdp2, ""),
    (language_model, lambda model: sharded(model, reshard_after_forward=False), ""),
    (language_model, lambda model: sharded(model, inner=True), UnpadReason.HOOKED("`mlp`")),
    (language_model, fsdp, None),
    (language_model, tensor_parallel, UnpadReason.HOOKED("`self_attn.q_proj`")),
    (lambda: Tower(Communicates), nn.parallel.DistributedDataParallel, UnpadReason.COLLECTIVE),
]

if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    for number, (build, wrap, reason) in enumerate(SCENARIOS):
        model, results = train(build, wrap, patches=True)
        torch.testing.assert_close(results, train(build, wrap, False)[1], rtol=1e-4, atol=1e-5)
        assert reason is None or reasons(model)[1] == str(reason), (number, reasons(model))
    dist.barrier()
    print("all scenarios agree", flush=True)
    # gloo's threads may abort the process while Python shuts down.
    os._exit(0)
