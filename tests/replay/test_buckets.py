"""Unpadded blocks of real families, with a new length in each step, against `replay=False`."""

import pytest
import torch

import normswap
from tests.replay.support import assert_replayed, assert_same_bits, autocast, finish
from tests.replay.test_models import build, with_lora
from tests.support import DEVICE

KERNEL = "auto" if DEVICE == "cuda" else "pytorch"


def padded_batch(step):
    """On a CPU the attention runs padded, so only a GPU's graphs serve a new padded length."""
    length = 24 + 3 * step * (DEVICE == "cuda")
    lengths = torch.tensor([length, 5 + step, 3 + 13 * (step % 2)], device=DEVICE)
    mask = torch.arange(length, device=DEVICE) < lengths[:, None]
    ids = torch.randint(3, 50, mask.shape, device=DEVICE) * mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def script(model, step):
    with autocast():
        loss = model(**padded_batch(step)).loss
    return finish(model, loss)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("reentrant", [False, True, None], ids=["plain", "reentrant", "none"])
@pytest.mark.parametrize(
    ("family", "adapted"), [("qwen3", True), ("qwen3", False), ("bert", False)]
)
def test_unpadded_blocks_are_replayed(family, adapted, reentrant):
    model = build(family, reentrant)
    if adapted:
        model.enable_input_require_grads()
        model = with_lora(model.bfloat16())
    model = assert_same_bits(model, script, steps=9, unpad=True, kernel=KERNEL)
    assert_replayed(model)
    assert {e.backend for e in normswap.report(model).sites if e.computes == "unpad"} == {"packed"}
