"""Runs on two ranks under torchrun, over gloo. On a GPU, both use the first card."""

import datetime
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from normswap.replay import capture
from normswap.replay.reasons import ReplayReason
from tests.replay.stand_in import RecordingPool
from tests.replay.support import (
    MODES,
    Block,
    Tower,
    assert_refused,
    assert_replayed,
    assert_same_bits,
    finish,
    inputs,
)
from tests.support import DEVICE

LENGTHS = [[8] * 8, [4, 5, 6, 7, 9, 9, 5, 9]]
"""For each rank. The first captures and replays while the second still meets new shapes."""


class Centres(Block):
    def extra(self, h):
        dist.all_reduce(total := h.detach().mean((0, 1)))
        return h - total


def script(model, step):
    length = LENGTHS[dist.get_rank()][step]
    with model.no_sync():
        model(inputs(length)).backward()
    return finish(model, model(inputs(length)))


def train(block, reentrant):
    torch.manual_seed(0)
    model = Tower(block, reentrant=reentrant)
    return assert_same_bits(model, script, len(LENGTHS[0]), DistributedDataParallel)


if __name__ == "__main__":
    if DEVICE == "cpu":
        capture.Pool = RecordingPool
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    for reentrant in MODES:
        assert_replayed(train(Block, reentrant))
        assert_refused(train(Centres, reentrant), ReplayReason.COLLECTIVE)
    dist.barrier()
    print("all scenarios agree", flush=True)
    # gloo's threads may abort the process while Python shuts down.
    os._exit(0)
