"""What a call launches, as plain data. Making it needs no GPU."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import triton

from normswap.kernels.partials import sum_partials
from normswap.launch import tiles
from normswap.launch.compile import DeviceProperties, Integer, Launch, Pointer
from normswap.layout import TensorMeta, TensorMetas


@dataclass
class Description:
    """One direction of one spec. Tensors go by their names in `links.IO`.

    Attributes:
        writes: the tensors to allocate.
        copies: the inputs that must be copied first, with their axes in this order.
        aliases: results that alias another result.
        kept: what the forward writes for its backward alone.
        rearranged: results that the kernel cannot write in their required layout.
    """

    launches: list[Launch] = field(default_factory=list)
    writes: TensorMetas = field(default_factory=dict)
    copies: dict[str, tuple[int, ...] | None] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    kept: tuple[str, ...] = ()
    rearranged: dict[str, tuple[int, ...] | None] = field(default_factory=dict)

    def sum_partials(
        self,
        gradients: Mapping[str, TensorMeta],
        partials: TensorMeta,
        limit: int,
        card: DeviceProperties,
    ) -> None:
        """Reduces `partials`, which holds the partial sums of at most `limit` programs."""
        programs, _, width = partials.shape
        self.writes |= {"partials": partials, **gradients}
        rows = tiles.power_of_two(limit)
        columns = 4096 if card.target is None else max(2048 // rows, 8)
        arguments = (
            tuple(Pointer(name, self.writes[name].dtype) for name in (*gradients, "partials")),
            Integer(programs, type="i32"),
            Integer(width, math.gcd(width, 4), "i32"),
            rows,
            columns,
        )
        grid = (triton.cdiv(width, columns), 1)
        self.launches.append(Launch(sum_partials, grid, arguments, 4 if rows <= 256 else 8))
