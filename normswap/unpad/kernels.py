"""Moving rows between a padded and a packed batch."""

import triton
import triton.language as tl

COLUMNS = tl.constexpr(2048)
"""How many a program takes."""


@triton.jit
def take_rows_kernel(io, width):
    """`out[i] = x[index[i]]`, or zeros where the index is negative."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    source = tl.load(io.index + row)
    values = tl.load(io.x + source * width + column, column < tl.where(source < 0, 0, width), 0.0)
    tl.store(io.out + row * width + column, values, column < width)
