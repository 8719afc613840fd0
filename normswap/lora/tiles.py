"""The tiles of LoRA's kernels, and how each splits its sum. They are tuned on an H200.

A split depends on the sizes alone, so a sum's order is the same in every run.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from triton import cdiv

_LEAST_STEPS = 2
"""With a shorter span, the partial sums cost more than the added programs gain."""


class Tile(NamedTuple):
    """The block that a program takes in one step, and how the compiler is to build it."""

    rows: int
    columns: int
    warps: int = 4
    stages: int = 3
    registers: int | None = None


class Split(NamedTuple):
    """Each of `tiles` of the result is the sum of `parts`, which take `span` terms each."""

    tile: Tile
    tiles: int
    parts: int
    span: int

    @property
    def grid(self) -> tuple[int, int]:
        return self.tiles, self.parts


class Partials(NamedTuple):
    """The shape of a result's partial sums."""

    parts: Any
    elements: Any


UP = Tile(64, 128)


def down(rows: int, width: int) -> Split:
    """It splits the columns in the same way with and without dropout, for the same bits."""
    tile = Tile(64, 64)
    return _split(tile, cdiv(rows, tile.rows), width, tile.columns, programs=528)


def up_backward(rows: int, out: int, rank: int) -> Split:
    """It splits the rows for `db`. Each tile is also a part of `dlow`, so the tiles are wide."""
    # AMD's cards have 64 KiB of shared memory.
    tile = Tile(64, 256, warps=4 if rank <= 16 else 8, stages=2 if torch.version.hip else 3)
    return _split(tile, cdiv(out, tile.columns), rows, tile.rows, programs=132)


def down_backward(rows: int, width: int) -> Split:
    """It splits the rows for `da`."""
    tile = Tile(64, 64)
    return _split(tile, cdiv(width, tile.columns), rows, tile.rows, programs=396)


def add_up(rank: int) -> Tile:
    """Its rows are parts, and its columns elements."""
    return Tile(16, 64, warps=2, stages=1) if rank <= 16 else Tile(8, 128, warps=1, stages=1)


def _split(tile: Tile, tiles: int, terms: int, step: int, programs: int) -> Split:
    """`programs` is how many run at once. A few more would take a second wave."""
    steps, most_parts = cdiv(terms, step), max(1, programs // tiles)
    own_steps = min(steps, max(_LEAST_STEPS, cdiv(steps, most_parts)))
    return Split(tile, tiles, cdiv(steps, own_steps), own_steps * step)
