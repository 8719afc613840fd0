"""GroupNorm, whose groups are too long and too few for one program each.

The input is seen as [sample, channel, position], in tiles of `K.rows` channels by `K.columns`
positions. Each direction takes three launches: the tiles' sums per channel, those sums' total per
group, and the result. The third runs backwards, to find the first one's last tiles in the cache.
Where groups are short and many after all, one program does all three for its group.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from normswap.kernels import chain
from normswap.kernels.jit import helper
from normswap.kernels.normalize import inverse_root
from normswap.kernels.numerics import divide, narrow, number, zeros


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
    """Where a tile lies."""

    sample: Any
    chunk: Any
    channel: Any
    position: Any
    inside: Any


@helper
def place_of(sample, first_channel, chunk, sizes, K: tl.constexpr):
    channel = (first_channel + tl.arange(0, K.rows))[:, None]
    position = (chunk * K.columns + tl.arange(0, K.columns))[None, :]
    inside = (channel < K.channels) & (position < sizes.positions)
    return Place(sample, chunk, channel, position, inside)


@helper
def locate(tile, sizes, K: tl.constexpr):
    """Tiles are numbered as they lie in memory."""
    blocks: tl.constexpr = (K.channels + K.rows - 1) // K.rows
    sample, rest = tile // (blocks * sizes.chunks), tile % (blocks * sizes.chunks)
    if K.channels_last:
        block, chunk = rest % blocks, rest // blocks
    else:
        block, chunk = rest // sizes.chunks, rest % sizes.chunks
    return place_of(sample, block * K.rows, chunk, sizes, K)


@helper
def address(pointer, strides, place):
    pointer += place.sample.to(tl.int64) * strides.sample
    pointer = pointer + place.channel.to(tl.int64) * strides.channel
    return pointer + place.position.to(tl.int64) * strides.position


@helper
def load(pointer, strides, place, K: tl.constexpr):
    return tl.load(address(pointer, strides, place), place.inside, other=0.0).to(K.wide)


@helper
def store(pointer, strides, place, value):
    if pointer is not None:
        value = narrow(value, pointer.dtype.element_ty)
        tl.store(address(pointer, strides, place), value, place.inside)


@helper
def per_channel(pointer, channel, default: tl.constexpr, K: tl.constexpr):
    if pointer is None:
        value = number(default, K)
    else:
        value = tl.load(pointer + channel, channel < K.channels, other=0.0).to(K.wide)
    return value


@helper
def per_group(pointer, place, item: tl.constexpr, count: tl.constexpr, K: tl.constexpr):
    """One of the `count` numbers that each group has, for each of the tile's channels."""
    group = (place.sample * K.channels + place.channel) // K.group_size
    return tl.load(pointer + group * count + item, place.channel < K.channels, other=0.0)


@helper
def normalized(x, io, place, K: tl.constexpr):
    """`io.statistics` holds each group's mean, what rounding left of it, and its reciprocal RMS."""
    x -= per_group(io.statistics, place, 0, 3, K)
    if K.precise:
        x -= per_group(io.statistics, place, 1, 3, K)
    return x * per_group(io.statistics, place, 2, 3, K)


@helper
def epilogue(normed, io, place, numbers, K: tl.constexpr):
    """The stages' operands, and their tape. Only the weight and the bias are operands here."""
    operands = ()
    for s in tl.static_range(len(K.epilogue)):
        pointer = io[K.epilogue[s].slot] if K.epilogue[s].source == "shared" else None
        operands += ((per_channel(pointer, place.channel, 0.0, K),),)
    operands += ((normed,),)
    return operands, chain.forward((normed,), operands, numbers.stages, K.epilogue, K)


@helper
def write_output(io, strides, place, numbers, K: tl.constexpr):
    normed = normalized(load(io.x, strides.x, place, K), io, place, K)
    _operands, tape = epilogue(normed, io, place, numbers, K)
    store(io.y, strides.y, place, tape[len(K.epilogue)][0])


@helper
def share_address(io, place, sizes, K: tl.constexpr):
    """The tiles' sums lie as [sample, chunk, channel, 2]."""
    chunk = (place.sample * sizes.chunks + place.chunk).to(tl.int64)
    return io.shares + (chunk * K.channels + place.channel) * 2


@helper
def write_statistics(io, group, pivot, sums, squares, sizes, numbers, K: tl.constexpr):
    """From the sums of a group's distances to `pivot`, near its mean, and of their squares."""
    count = number(sizes.positions, K) * K.group_size
    offset = divide(total(sums), count)
    variance = tl.maximum(divide(total(squares), count) - offset * offset, 0.0, tl.PropagateNan.ALL)
    mean = pivot + offset
    start = io.statistics + group * 3 + tl.full((1, 1), 0, tl.int32)
    tl.store(start, mean)
    tl.store(start + 1, pivot - mean + offset)
    tl.store(start + 2, inverse_root(variance + number(numbers.eps, K)))


@helper
def total(tile):
    return tl.sum(tl.sum(tile, 1, keep_dims=True), 0, keep_dims=True)


@helper
def width_of(chunk, sizes, K: tl.constexpr):
    left = tl.full((1, 1), sizes.positions, tl.int32) - chunk * K.columns
    return tl.minimum(left, K.columns).to(K.wide)


@triton.jit
def measure_tiles(io, strides, sizes, numbers, K: tl.constexpr):
    """Each channel's mean over the tile, and its squared distances to that."""
    place = locate(tl.program_id(0), sizes, K)
    x = load(io.x, strides.x, place, K)
    mean = divide(tl.sum(x, 1, keep_dims=True), width_of(place.chunk, sizes, K))
    centered = tl.where(place.inside, x - mean, 0.0)
    share, exists = share_address(io, place, sizes, K), place.channel < K.channels
    tl.store(share, mean, exists)
    tl.store(share + 1, tl.sum(centered * centered, 1, keep_dims=True), exists)


@helper
def load_shares(io, first_chunk, sizes, K: tl.constexpr):
    """Both sums of this program's group, as [channel, chunk], and which of them exist."""
    within = tl.arange(0, K.group_rows)[:, None]
    chunk = (first_chunk + tl.arange(0, K.chunk_columns))[None, :]
    first = tl.program_id(0) * K.group_size
    inside = (within < K.group_size) & (chunk < sizes.chunks)
    place = Place(first // K.channels, chunk, first % K.channels + within, chunk, inside)
    share = share_address(io, place, sizes, K)
    return tl.load(share, inside, other=0.0), tl.load(share + 1, inside, other=0.0), place


@triton.jit
def measure_groups(io, strides, sizes, numbers, K: tl.constexpr):
    means, _spreads, first = load_shares(io, 0, sizes, K)
    pivot = divide(total(means), total(first.inside.to(K.wide)))
    sums, squares = tl.full(means.shape, 0, K.wide), tl.full(means.shape, 0, K.wide)
    for chunk in tl.range(0, sizes.chunks, K.chunk_columns):
        mean, spread, place = load_shares(io, chunk, sizes, K)
        weighted = tl.where(place.inside, (mean - pivot) * width_of(place.chunk, sizes, K), 0.0)
        sums += weighted
        squares += spread + weighted * (mean - pivot)
    write_statistics(io, tl.program_id(0), pivot, sums, squares, sizes, numbers, K)


@triton.jit
def normalize_tiles(io, strides, sizes, numbers, K: tl.constexpr):
    place = locate(tl.num_programs(0) - 1 - tl.program_id(0), sizes, K)
    write_output(io, strides, place, numbers, K)


@helper
def own_tile(tile, sizes, K: tl.constexpr):
    """A tile of this program's group."""
    # The interpreter cannot add a tensor to a constant.
    tile = tl.program_id(0) * 0 + tile
    block = tile // sizes.chunks
    first = tl.program_id(0) * K.group_size + block * K.rows
    return place_of(first // K.channels, first % K.channels, tile - block * sizes.chunks, sizes, K)


@triton.jit
def whole_forward(io, strides, sizes, numbers, K: tl.constexpr):
    first = own_tile(0, sizes, K)
    count = width_of(0, sizes, K) * K.rows
    pivot = divide(total(load(io.x, strides.x, first, K)), count)
    sums, squares = zeros(K), zeros(K)
    for tile in tl.range(sizes.tiles, num_stages=K.depth):
        place = own_tile(tile, sizes, K)
        distance = tl.where(place.inside, load(io.x, strides.x, place, K) - pivot, 0.0)
        sums += distance
        squares += distance * distance
    write_statistics(io, tl.program_id(0), pivot, sums, squares, sizes, numbers, K)
    tl.debug_barrier()
    for tile in tl.range(sizes.tiles, num_stages=K.depth):
        write_output(io, strides, own_tile(sizes.tiles - 1 - tile, sizes, K), numbers, K)


@helper
def affine_gradient(io, strides, place, numbers, K: tl.constexpr):
    """The normalised tile, and the gradient of `normed * weight + bias`."""
    normed = normalized(load(io.x, strides.x, place, K), io, place, K)
    operands, tape = epilogue(normed, io, place, numbers, K)
    dz = (load(io.dy, strides.dy, place, K),)
    for s in tl.static_range(len(K.epilogue) - 1, K.affine_stages - 1, -1):
        dz, _unused = chain.step_back(dz, tape[s], operands[s], numbers.stages, K.epilogue[s], K)
    return normed, dz[0]


@helper
def write_shares(io, place, dz, products, sizes, K: tl.constexpr):
    share, exists = share_address(io, place, sizes, K), place.channel < K.channels
    tl.store(share, tl.sum(dz, 1, keep_dims=True), exists)
    tl.store(share + 1, tl.sum(products, 1, keep_dims=True), exists)


@helper
def write_coefficients(io, sizes, K: tl.constexpr):
    """The group's means of `dnormed` and `dnormed * normed`, and the parameters' shares."""
    dbias, dweight, first = load_shares(io, 0, sizes, K)
    for chunk in tl.range(K.chunk_columns, sizes.chunks, K.chunk_columns):
        more_dbias, more_dweight, _place = load_shares(io, chunk, sizes, K)
        dbias += more_dbias
        dweight += more_dweight
    dbias, dweight = tl.sum(dbias, 1, keep_dims=True), tl.sum(dweight, 1, keep_dims=True)
    weight = per_channel(io.weight, first.channel, 1.0, K)
    count = number(sizes.positions, K) * K.group_size
    start = io.coefficients + tl.program_id(0) * 2 + tl.full((1, 1), 0, tl.int32)
    tl.store(start, total(dbias * weight) / count)
    tl.store(start + 1, total(dweight * weight) / count)
    own = tl.arange(0, K.group_rows)[:, None] < K.group_size
    for s in tl.static_range(K.affine_stages):
        if K.epilogue[s].gradient == "summed":
            share = (first.sample * K.sums + K.epilogue[s].gradient_slot) * K.channels
            gradient = dweight if K.epilogue[s].stage.operand == "weight" else dbias
            tl.store(io.partials + share + first.channel, gradient, own)


@helper
def write_input_gradient(io, strides, place, numbers, K: tl.constexpr):
    normed, dz = affine_gradient(io, strides, place, numbers, K)
    dx = dz * per_channel(io.weight, place.channel, 1.0, K)
    dx -= per_group(io.coefficients, place, 0, 2, K)
    dx -= per_group(io.coefficients, place, 1, 2, K) * normed
    store(io.dx, strides.dx, place, dx * per_group(io.statistics, place, 2, 3, K))


@triton.jit
def sum_tiles(io, strides, sizes, numbers, K: tl.constexpr):
    place = locate(tl.program_id(0), sizes, K)
    normed, dz = affine_gradient(io, strides, place, numbers, K)
    write_shares(io, place, dz, dz * normed, sizes, K)


@triton.jit
def sum_groups(io, strides, sizes, numbers, K: tl.constexpr):
    write_coefficients(io, sizes, K)


@triton.jit
def differentiate_tiles(io, strides, sizes, numbers, K: tl.constexpr):
    place = locate(tl.num_programs(0) - 1 - tl.program_id(0), sizes, K)
    write_input_gradient(io, strides, place, numbers, K)


@triton.jit
def whole_backward(io, strides, sizes, numbers, K: tl.constexpr):
    for tile in tl.range(sizes.tiles, num_stages=K.depth):
        place = own_tile(tile, sizes, K)
        normed, dz = affine_gradient(io, strides, place, numbers, K)
        write_shares(io, place, dz, dz * normed, sizes, K)
    tl.debug_barrier()
    write_coefficients(io, sizes, K)
    tl.debug_barrier()
    for tile in tl.range(sizes.tiles, num_stages=K.depth):
        write_input_gradient(io, strides, own_tile(sizes.tiles - 1 - tile, sizes, K), numbers, K)
