"""DDP, FSDP2, and blocks that communicate."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from normswap.replay.reasons import ReplayReason
from tests.replay.support import (
    Block,
    Tower,
    assert_refused,
    assert_replayed,
    assert_same_bits,
    finish,
    inputs,
    plain_step,
    reasons,
    with_and_without_checkpoints,
)
from tests.support import DEVICE, python


@pytest.fixture
def group(monkeypatch):
    """It has one rank."""
    for library in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", "lo")
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


@with_and_without_checkpoints
def test_ddp(reentrant, group):
    def script(model, step):
        with model.no_sync():
            model(inputs()).backward()
        return plain_step(model, step)

    model = Tower(reentrant=reentrant)
    assert_replayed(assert_same_bits(model, script, 3, DistributedDataParallel))


@pytest.mark.exhaustive
def test_two_ranks_that_capture_in_different_steps():
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    launch += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    done = python(*launch, "tests/replay/ranks.py", env={"GLOO_SOCKET_IFNAME": "lo"})
    assert done.stdout.count("all scenarios agree") == 2


def summed(x):
    dist.all_reduce(x := x.clone())
    return x


def summed_functionally(x):
    return functional.wait_tensor(functional.all_reduce(x, "sum", dist.group.WORLD))


@pytest.mark.sampled(5)
@with_and_without_checkpoints
@pytest.mark.parametrize("where", ["forward", "backward", "long inputs"])
@pytest.mark.parametrize("reduce", [summed, summed_functionally])
def test_a_block_issues_the_collectives_that_it_would_have(reduce, where, reentrant, group):
    """One more on one rank would hang the job."""

    class Reduced(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            is_due = where == "forward" or (where == "long inputs" and h.shape[1] > 10)
            return reduce(h) if is_due else h.clone()

        @staticmethod
        def backward(ctx, gradient):
            return reduce(gradient) if where == "backward" else gradient

    class Communicates(Block):
        def extra(self, h):
            return Reduced.apply(h)

    def script(model, step):
        before = group._get_sequence_number_for_group()
        result = finish(model, model(inputs(8 if step < 3 else 12)))
        return result, group._get_sequence_number_for_group() - before

    model = assert_same_bits(Tower(Communicates, reentrant=reentrant), script, steps=7)
    assert_refused(model, ReplayReason.COLLECTIVE)


@pytest.mark.exhaustive
@with_and_without_checkpoints
@pytest.mark.parametrize("reshards", [True, False])
def test_fsdp2_keeps_its_bits_and_no_capture_fails(reshards, reentrant, group):
    def shard(model):
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=reshards)
        return model

    def script(model, step):
        result = plain_step(model, step)
        return result | {"gradients": {k: g.to_local() for k, g in result["gradients"].items()}}

    mesh = dist.init_device_mesh(DEVICE, (1,))
    model = assert_same_bits(Tower(reentrant=reentrant), script, steps=12, prepare=shard)
    assert not any("failed" in reason for reason in reasons(model)), reasons(model)
