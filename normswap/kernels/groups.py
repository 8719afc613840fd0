"""GroupNorm's kernels. `channels.py` describes a tile, and the two passes of each direction.

Where groups are short and many, one program takes a whole group. Otherwise a direction takes three
launches: the tiles' sums per channel, those sums' total per group, and the result.
"""

import triton
import triton.language as tl

from normswap.kernels import channels
from normswap.kernels.channels import Coefficients, Place, load, total, width_of
from normswap.kernels.jit import helper
from normswap.kernels.numerics import divide, sum_both, zeros


@helper
def own_group(K: tl.constexpr):
    """The sample and the first channel of this program's group."""
    groups: tl.constexpr = K.channels // K.group_size
    return tl.program_id(0) // groups, tl.program_id(0) % groups * K.group_size


@helper
def own_tile(tile, sizes, K: tl.constexpr):
    """A tile of this program's group."""
    # The interpreter cannot add a tensor to a constant.
    tile = tl.program_id(0) * 0 + tile
    block = tile // sizes.chunks if K.rows < K.group_size else 0
    sample, first = own_group(K)
    chunk = tile - block * sizes.chunks
    return channels.place_of(sample, first, block, K.group_size, chunk, sizes, K)


@triton.jit
def whole_forward(io, strides, sizes, numbers, K: tl.constexpr):
    count = width_of(0, sizes, K) * min(K.rows, K.group_size)
    pivot = divide(total(load(io.x, strides.x, own_tile(0, sizes, K), K)), count)
    sums, squares = zeros(K), zeros(K)
    for tile in tl.range(sizes.tiles):
        place = own_tile(tile, sizes, K)
        distance = tl.where(place.inside, load(io.x, strides.x, place, K) - pivot, 0.0)
        sums += distance
        squares += distance * distance
    statistics = channels.write_statistics(io, pivot, sums, squares, sizes, numbers, K)
    for tile in tl.range(sizes.tiles):
        place = own_tile(sizes.tiles - 1 - tile, sizes, K)
        channels.write_output(io, strides, place, statistics, numbers, K)


@triton.jit
def whole_backward(io, strides, sizes, numbers, K: tl.constexpr):
    statistics = channels.read_statistics(io, tl.program_id(0))
    zero = tl.full((K.rows, 1), 0, K.wide)
    dbias, dweight, sums, products = zero, zero, zero, zero
    for tile in tl.range(sizes.tiles):
        place = own_tile(tile, sizes, K)
        normed, dz = channels.affine_gradient(io, strides, place, statistics, numbers, K, False)
        more_dbias, more_dweight = sum_both(dz, dz * normed)
        dbias = tl.where(place.chunk == 0, more_dbias, dbias + more_dbias)
        dweight = tl.where(place.chunk == 0, more_dweight, dweight + more_dweight)
        is_summed = place.exists & (place.chunk == sizes.chunks - 1)
        channels.write_partials(io, place, dbias, dweight, is_summed, K)
        weight = channels.per_channel(io.weight, place, 1.0, K)
        sums += more_dbias * weight
        products += more_dweight * weight
    coefficients = channels.coefficients_of(sums, products, sizes, K)
    for tile in tl.range(sizes.tiles):
        place = own_tile(sizes.tiles - 1 - tile, sizes, K)
        channels.write_input_gradient(io, strides, place, statistics, coefficients, numbers, K)


@helper
def locate(tile, sizes, K: tl.constexpr):
    """Tiles are numbered as they lie in memory."""
    blocks: tl.constexpr = (K.channels + K.rows - 1) // K.rows
    sample, rest = tile // (blocks * sizes.chunks), tile % (blocks * sizes.chunks)
    if K.channels_last:
        block, chunk = rest % blocks, rest // blocks
    else:
        block, chunk = rest // sizes.chunks, rest % sizes.chunks
    return channels.place_of(sample, 0, block, K.channels, chunk, sizes, K)


@helper
def group_of(place, K: tl.constexpr):
    """Of each of the tile's channels. Those past the end get the sample's first."""
    return (place.sample * K.channels + tl.where(place.exists, place.channel, 0)) // K.group_size


@helper
def share_address(io, place, sizes, K: tl.constexpr):
    """The tiles' sums lie as [sample, chunk, channel, 2]."""
    chunk = (place.sample * sizes.chunks + place.chunk).to(tl.int64)
    return io.shares + (chunk * K.channels + place.channel) * 2


@helper
def write_shares(io, place, first, second, sizes, K: tl.constexpr):
    share = share_address(io, place, sizes, K)
    tl.store(share, first, place.exists)
    tl.store(share + 1, second, place.exists)


@helper
def load_shares(io, first_chunk, sizes, K: tl.constexpr):
    """Both sums of this program's group, as [channel, chunk], and where they lie."""
    within = tl.arange(0, K.group_rows)[:, None]
    chunk = (first_chunk + tl.arange(0, K.chunk_columns))[None, :]
    sample, first = own_group(K)
    exists = within < K.group_size
    place = Place(sample, chunk, first + within, chunk, exists, exists & (chunk < sizes.chunks))
    share = share_address(io, place, sizes, K)
    return (
        tl.load(share, place.inside, other=0.0),
        tl.load(share + 1, place.inside, other=0.0),
        place,
    )


@triton.jit
def measure_tiles(io, strides, sizes, numbers, K: tl.constexpr):
    """Each channel's mean over the tile, and its sum of squared deviations."""
    place = locate(tl.program_id(0), sizes, K)
    x = load(io.x, strides.x, place, K)
    mean = divide(tl.sum(x, 1, keep_dims=True), width_of(place.chunk, sizes, K))
    centered = tl.where(place.inside, x - mean, 0.0)
    write_shares(io, place, mean, tl.sum(centered * centered, 1, keep_dims=True), sizes, K)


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
    channels.write_statistics(io, pivot, sums, squares, sizes, numbers, K)


@triton.jit
def normalize_tiles(io, strides, sizes, numbers, K: tl.constexpr):
    place = locate(tl.num_programs(0) - 1 - tl.program_id(0), sizes, K)
    statistics = channels.read_statistics(io, group_of(place, K))
    channels.write_output(io, strides, place, statistics, numbers, K)


@triton.jit
def sum_tiles(io, strides, sizes, numbers, K: tl.constexpr):
    place = locate(tl.program_id(0), sizes, K)
    statistics = channels.read_statistics(io, group_of(place, K))
    normed, dz = channels.affine_gradient(io, strides, place, statistics, numbers, K, False)
    dbias, dweight = sum_both(dz, dz * normed)
    write_shares(io, place, dbias, dweight, sizes, K)


@triton.jit
def sum_groups(io, strides, sizes, numbers, K: tl.constexpr):
    dbias, dweight, first = load_shares(io, 0, sizes, K)
    for chunk in tl.range(K.chunk_columns, sizes.chunks, K.chunk_columns):
        more_dbias, more_dweight, _place = load_shares(io, chunk, sizes, K)
        dbias += more_dbias
        dweight += more_dweight
    dbias, dweight = sum_both(dbias, dweight)
    channels.write_partials(io, first, dbias, dweight, first.exists, K)
    weight = channels.per_channel(io.weight, first, 1.0, K)
    coefficients = channels.coefficients_of(dbias * weight, dweight * weight, sizes, K)
    for i in tl.static_range(2):
        start = io.coefficients + tl.program_id(0) * 2
        tl.store(start + tl.full((1, 1), i, tl.int32), coefficients[i])


@triton.jit
def differentiate_tiles(io, strides, sizes, numbers, K: tl.constexpr):
    place = locate(tl.num_programs(0) - 1 - tl.program_id(0), sizes, K)
    group = group_of(place, K)
    statistics, start = channels.read_statistics(io, group), io.coefficients + group * 2
    coefficients = Coefficients(tl.load(start), tl.load(start + 1))
    channels.write_input_gradient(io, strides, place, statistics, coefficients, numbers, K)
