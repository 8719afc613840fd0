"""The kernel that copies several tensors, against their bytes."""

import random

import pytest
import torch

from normswap.launch import compile as compiling
from normswap.replay.tensors import Buffers
from normswap.runtime import copying
from normswap.spec import Kernel
from tests.support import DEVICE, needs_gpu

DTYPES = [torch.bool, torch.uint8, torch.bfloat16, torch.int32, torch.float64]
COUNTS = [1, 3, 15, 16, 17, 2047, 2048, 4096, 16383, 16384, 16385]
GUARD = 64


def noise(size):
    return torch.randint(2, (size,), dtype=torch.uint8, device=DEVICE)


def assert_copied(sizes, dtypes):
    """Each target lies between bytes that must stay as they are."""
    sources = [noise(size).view(dtype) for size, dtype in zip(sizes, dtypes, strict=True)]
    rooms = [torch.full((size + 2 * GUARD,), 7, dtype=torch.uint8, device=DEVICE) for size in sizes]
    targets = [room[GUARD:-GUARD].view(dtype) for room, dtype in zip(rooms, dtypes, strict=True)]
    copy = copying.copier(targets, Kernel.TRITON)
    assert copy is not copying.one_by_one
    copy(targets, sources)
    for room, source in zip(rooms, sources, strict=True):
        assert room.equal(
            torch.nn.functional.pad(source.view(torch.uint8), (GUARD, GUARD), value=7)
        )


@pytest.mark.parametrize("count", [2, 3, 7, 33])
def test_every_byte_is_copied_and_no_other(count):
    draw = random.Random(count)
    for _ in range(3):
        dtypes = draw.choices(DTYPES, k=count)
        counts = draw.choices(COUNTS[: 6 if count > 7 else None], k=count)
        assert_copied([n * dtype.itemsize for n, dtype in zip(counts, dtypes, strict=True)], dtypes)


@needs_gpu
def test_a_tensor_beyond_two_gibibytes():
    assert_copied([2**31 + 21, 5], [torch.uint8] * 2)


@needs_gpu
def test_a_new_size_compiles_nothing():
    assert_copied([16, 32], [torch.uint8] * 2)
    compiled = compiling._compile.cache_info().misses
    assert_copied([1, 99_999], [torch.uint8] * 2)
    assert compiling._compile.cache_info().misses == compiled


ODD = {
    "misaligned": lambda: torch.randn(9, device=DEVICE)[1:],
    "conjugate": lambda: torch.randn(8, dtype=torch.complex64, device=DEVICE).conj(),
    "negative": lambda: torch._neg_view(torch.randn(8, device=DEVICE)),
    "zero": lambda: torch._efficientzerotensor(8, device=DEVICE),
    "empty": lambda: torch.randn(0, 4, device=DEVICE),
    "transposed": lambda: torch.randn(4, 6, device=DEVICE).T,
    "expanded": lambda: torch.randn(4, device=DEVICE).expand(3, 4),
    "with gaps": lambda: torch.randn(4, 8, device=DEVICE)[:, :3],
}


@pytest.mark.parametrize("name", ODD)
def test_buffers_take_and_give_a_tensors_values(name):
    sources = [ODD[name](), torch.arange(5, device=DEVICE)]
    fresh = Buffers(sources, Kernel.TRITON).clone()
    room = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=DEVICE) for t in sources]
    (buffers := Buffers(room, Kernel.TRITON)).load(sources)
    for copies in (fresh, buffers.clone()):
        assert [t.stride() for t in copies] == [t.stride() for t in sources]
        assert all(map(torch.equal, copies, [t + 0 for t in sources]))
