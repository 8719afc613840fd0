"""The kernel that moves rows, against a loop."""

import pytest
import torch

from normswap.spec import Kernel
from normswap.unpad import launches, rows
from tests.support import DEVICE
from tests.unpad.support import (
    Tower,
    assert_unpadded,
    backward,
    loss_of,
    started,
    text,
)

INDEX = [4, -1, 0, 0, 5, -1, 2, 1]


@pytest.fixture
def bound(monkeypatch):
    calls, describe = [], launches.take_rows
    monkeypatch.setattr(launches, "take_rows", lambda *a: calls.append(a) or describe(*a))
    rows._bind.cache_clear()
    return calls


def assert_taken(x, kernel=Kernel.TRITON):
    flat = x.flatten(0, 1)
    expected = torch.stack([flat[i] if i >= 0 else torch.zeros_like(flat[0]) for i in INDEX])
    found = rows.take_rows(x, torch.tensor(INDEX, device=DEVICE), (2, 4), kernel)
    torch.testing.assert_close(found, expected.unflatten(0, (2, 4)), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("rest", [(8,), (3, 16), (2056,)])
def test_the_kernel_moves_every_bit(rest, dtype, bound):
    x = torch.randn(2, 3, *rest, device=DEVICE).to(dtype)
    x[0, 0, 0] = x[1, 2, -1] = torch.nan
    assert_taken(x)
    assert bound


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x[..., :7].contiguous(),
        lambda x: x[..., ::2],
        lambda x: x[:1].expand(2, 3, 16),
        lambda x: x.double(),
        lambda x: x.long(),
        lambda x: x[..., 0] > 0,
        lambda x: x.flatten()[1:49].view(2, 3, 8),
        lambda x: x.requires_grad_(),
        torch._neg_view,
    ],
)
def test_pytorch_takes_what_the_kernel_cannot(make, bound):
    assert_taken(make(torch.randn(2, 3, 16, device=DEVICE)))
    assert not bound


def test_a_step_has_the_same_bits_on_either(bound):
    stock, results = Tower(), []
    for kernel in ("pytorch", "triton"):
        assert not bound
        ours = started(stock, kernel=kernel, fuse=False, exclude="norm", replay=False)
        results.append(backward(ours, loss_of(ours, text())))
        assert_unpadded(ours)
    assert bound
    torch.testing.assert_close(*results, rtol=0, atol=0)
