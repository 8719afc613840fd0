"""Copying a list of tensors. Each launch takes the host longer than most copies take the GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from normswap.reasons import Fallback
from normswap.runtime import backend, launcher
from normswap.spec import Kernel

Copy = Callable[[list[Tensor], list[Tensor]], None]
"""Takes the targets and the sources."""

_MOST = 32
"""Tensors in one launch."""


def copier(likes: Sequence[Tensor], kernel: Kernel) -> Copy:
    """For contiguous tensors that `are_plain`, and have the sizes, dtypes and device of these."""
    if len(likes) < 2 or not are_plain(likes) or backend.why_not_triton(kernel, likes[0].device):
        return one_by_one
    from normswap.launch.copy import copies

    sizes, launches = tuple([t.nbytes for t in likes]), []
    for part in [slice(start, start + _MOST) for start in range(0, len(likes), _MOST)]:
        run = launcher.bind(copies, kernel, likes[0].device, sizes[part])
        if isinstance(run, Fallback):
            return one_by_one
        launches.append((run, part))

    def copy(targets: list[Tensor], sources: list[Tensor]) -> None:
        for run, part in launches:
            run(targets[part] + sources[part])

    return copy


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether their bytes are their values, at aligned addresses. Complex ones may be conjugate."""
    addresses = list(map(Tensor.data_ptr, tensors))
    if 0 in addresses or any(address % 16 for address in addresses):
        return False
    return not (any(map(Tensor.is_neg, tensors)) or any(map(Tensor.is_complex, tensors)))


def one_by_one(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
