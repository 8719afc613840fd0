"""`recompute=True`."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import normswap
from tests.models import batch, build, gradients
from tests.support import DEVICE, randn


@pytest.mark.sampled(3)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("family", "others"), [("llama", 2), ("bert", 4)])
def test_outputs_are_not_held_and_gradients_are_the_same_bits(family, others, autocast):
    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
                alive.add(args[-2].untyped_storage())
            return operator(*args, **(kwargs or {}))

    # A FLOP counter's mode keeps nothing from its kernel, so this one passes for it.
    Noting.__module__, Noting.__name__ = "torch.utils.flop_counter", "_FlopCounterMode"
    stock, inputs, held, results = build(family), batch(family), [], []
    for recompute in (False, True):
        model = normswap.patch(copy.deepcopy(stock), kernel="triton", recompute=recompute)
        alive = weakref.WeakSet()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast), Noting():
            loss = model(**inputs).loss
        gc.collect()
        held.append(len(alive))
        loss.backward()
        results.append(gradients(model))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    # Attention's output and a plain activation's do not come from our kernels.
    assert held[1] == others < held[0]


def test_recompute_notices_an_input_changed_in_place():
    model = normswap.patch(
        nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64)).to(DEVICE),
        kernel="triton",
        recompute=True,
    )
    model(x := randn(4, 64)).sum().backward()
    out = model(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
