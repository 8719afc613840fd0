"""What GroupNorm's kernels do to one tile.

The input is seen as [sample, channel, position], in tiles of `K.rows` channels by `K.columns`
positions. Each direction reads it twice: for each group's sums, and then for the result. The second
pass runs backwards, to hit the first one's last tiles in L2.
"""

from typing import Any, NamedTuple

import triton.language as tl

from normswap.kernels import chain
from normswap.kernels.jit import helper
from normswap.kernels.normalize import inverse_root
from normswap.kernels.numerics import divide, narrow, number, widen


class Strides(NamedTuple):
    sample: Any
    channel: Any
    position: Any


class Sizes(NamedTuple):
    """`chunks` tiles cover the positions, and `tiles` a group."""

    positions: Any
    chunks: Any
    tiles: Any


class Place(NamedTuple):
    """Where a tile lies. `exists` masks its channels, and `inside` its elements."""

    sample: Any
    chunk: Any
    channel: Any
    position: Any
    exists: Any
    inside: Any


class Statistics(NamedTuple):
    """Per group. `rest` is the mean's rounding error, and `inverse` the reciprocal RMS."""

    mean: Any
    rest: Any
    inverse: Any


class Coefficients(NamedTuple):
    """A group's means of `dnormed` and of `dnormed * normed`."""

    shift: Any
    stretch: Any


@helper
def place_of(sample, first_channel, block, channels: tl.constexpr, chunk, sizes, K: tl.constexpr):
    """A tile of the `channels` channels that start at `first_channel`."""
    within = (block * K.rows + tl.arange(0, K.rows))[:, None]
    position = (chunk * K.columns + tl.arange(0, K.columns))[None, :]
    exists = tl.full((K.rows, 1), 1, tl.int1) if channels % K.rows == 0 else within < channels
    inside = exists & (position < sizes.positions)
    return Place(sample, chunk, first_channel + within, position, exists, inside)


@helper
def address(pointer, strides, place):
    pointer += place.sample.to(tl.int64) * strides.sample
    pointer = pointer + place.channel.to(tl.int64) * strides.channel
    return pointer + place.position.to(tl.int64) * strides.position


@helper
def load(pointer, strides, place, K: tl.constexpr, is_last: tl.constexpr = False):
    policy: tl.constexpr = K.eviction if is_last else ""
    pointer = address(pointer, strides, place)
    return widen(tl.load(pointer, place.inside, other=0.0, eviction_policy=policy), K.wide)


@helper
def store(pointer, strides, place, value, K: tl.constexpr):
    if pointer is not None:
        value = narrow(value, pointer.dtype.element_ty)
        tl.store(address(pointer, strides, place), value, place.inside, eviction_policy=K.eviction)


@helper
def per_channel(pointer, place, default: tl.constexpr, K: tl.constexpr):
    if pointer is None:
        value = number(default, K)
    else:
        value = tl.load(pointer + place.channel, place.exists, other=0.0).to(K.wide)
    return value


@helper
def total(tile):
    return tl.sum(tl.sum(tile, 1, keep_dims=True), 0, keep_dims=True)


@helper
def width_of(chunk, sizes, K: tl.constexpr):
    left = tl.full((1, 1), sizes.positions, tl.int32) - chunk * K.columns
    return tl.minimum(left, K.columns).to(K.wide)


@helper
def write_statistics(io, pivot, sums, squares, sizes, numbers, K: tl.constexpr):
    """Of this program's group, from its first two moments about `pivot`, near its mean."""
    count = number(sizes.positions, K) * K.group_size
    offset = divide(total(sums), count)
    variance = tl.maximum(divide(total(squares), count) - offset * offset, 0.0, tl.PropagateNan.ALL)
    mean = pivot + offset
    result = Statistics(
        mean, pivot - mean + offset, inverse_root(variance + number(numbers.eps, K))
    )
    for i in tl.static_range(3):
        tl.store(io.statistics + tl.program_id(0) * 3 + tl.full((1, 1), i, tl.int32), result[i])
    return result


@helper
def read_statistics(io, group):
    start = io.statistics + group * 3
    return Statistics(tl.load(start), tl.load(start + 1), tl.load(start + 2))


@helper
def normalized(x, statistics, K: tl.constexpr):
    x -= statistics.mean
    if K.precise:
        x -= statistics.rest
    return x * statistics.inverse


@helper
def epilogue(normed, io, place, numbers, K: tl.constexpr):
    """The stages' operands, and their tape. Only the weight and the bias are operands here."""
    operands = ()
    for s in tl.static_range(len(K.epilogue)):
        pointer = io[K.epilogue[s].slot] if K.epilogue[s].source == "shared" else None
        operands += ((per_channel(pointer, place, 0.0, K),),)
    operands += ((normed,),)
    return operands, chain.forward((normed,), operands, numbers.stages, K.epilogue, K)


@helper
def write_output(io, strides, place, statistics, numbers, K: tl.constexpr):
    normed = normalized(load(io.x, strides.x, place, K, is_last=True), statistics, K)
    _operands, tape = epilogue(normed, io, place, numbers, K)
    store(io.y, strides.y, place, tape[len(K.epilogue)][0], K)


@helper
def affine_gradient(
    io, strides, place, statistics, numbers, K: tl.constexpr, is_last: tl.constexpr
):
    """The normalised tile, and the gradient of `normed * weight + bias`."""
    normed = normalized(load(io.x, strides.x, place, K, is_last), statistics, K)
    operands, tape = epilogue(normed, io, place, numbers, K)
    dz = (load(io.dy, strides.dy, place, K, is_last),)
    for s in tl.static_range(len(K.epilogue) - 1, K.affine_stages - 1, -1):
        dz, _unused = chain.step_back(dz, tape[s], operands[s], numbers.stages, K.epilogue[s], K)
    return normed, dz[0]


@helper
def write_partials(io, place, dbias, dweight, mask, K: tl.constexpr):
    """A sample's partial sums of the parameters' gradients."""
    for s in tl.static_range(K.affine_stages):
        if K.epilogue[s].gradient == "summed":
            share = (place.sample * K.sums + K.epilogue[s].gradient_slot) * K.channels
            gradient = dweight if K.epilogue[s].stage.operand == "weight" else dbias
            tl.store(io.partials + share + place.channel, gradient, mask)


@helper
def coefficients_of(sums, products, sizes, K: tl.constexpr):
    """`sums` adds up to the sum of `dnormed`, and `products` to `dnormed · normed`."""
    count = number(sizes.positions, K) * K.group_size
    return Coefficients(total(sums) / count, total(products) / count)


@helper
def write_input_gradient(io, strides, place, statistics, coefficients, numbers, K: tl.constexpr):
    normed, dz = affine_gradient(io, strides, place, statistics, numbers, K, is_last=True)
    dx = dz * per_channel(io.weight, place, 1.0, K) - coefficients.shift
    store(io.dx, strides.dx, place, (dx - coefficients.stretch * normed) * statistics.inverse, K)
