"""Batch norm. Each direction sums over the batch, and computes a few terms for each channel from the sums.

Forward, `activate` applies the terms. Backward, `activation_gradient` makes the sums.
"""

import math
from typing import NamedTuple

from workbench._kernels.layers.rows import PAIR_FLOATS, add_to_sums, begin_sums, channels_of, next_row, row_at
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import Address, doubles, floats, int64s
from workbench._kernels.runtime.processor import LANES, REGISTER, ROW_BYTES
from workbench._kernels.simd.shuffles import reduce_sum
from workbench._kernels.simd.vectors import full, lane_indices, load, multiply_add, store, where

_WIDTH = 16


class Normalize(NamedTuple):
    """The arguments of `gather_moments` and of `norm_gradient`."""

    x: Address
    whole_sites: int  # the sites of the tiles that have no idle lane
    last_lanes: int  # the samples in the other tile
    sums: Address = None  # (shard, channel, PAIR_FLOATS): of x less the shard's centre, and of the square of that
    shard_bytes: int = 0
    centres: Address = None  # float32 (shard, channel)
    counts: Address = None  # int64 (shard, channel)
    grad: Address = None
    out: Address = None  # = grad * gains + (x - means) * slopes + offsets
    gains: Address = None
    means: Address = None
    slopes: Address = None
    offsets: Address = None
    # The band
    first_site: int = 0
    sites: int = 1
    first_channel: int = 0
    channels: int = 1
    shard: int = 0
    continues: int = False  # an earlier band has begun this shard's sums
    ahead: Address = None  # a cursor for `fetch_ahead`
    x_pitch: int = 0
    grad_pitch: int = 0
    out_pitch: int = 0


@Kernel
def gather_moments(arguments: Pointer[Normalize], task: int, tasks: int, step: int) -> None:
    """A shard's centre is its first value, so that a large mean causes no cancellation."""
    op = arguments[0]
    sums = begin_sums(op)
    first = op.shard * op.shard_bytes // (4 * PAIR_FLOATS)
    centres = floats(op.centres + 4 * first)
    counts = int64s(op.counts + 8 * first)
    whole = max(0, min(op.sites, op.whole_sites - op.first_site))
    count = whole * LANES + (op.sites - whole) * op.last_lanes
    if op.continues:
        for channel in channels_of(op):
            counts[channel] += count
    else:
        for channel in channels_of(op):
            centres[channel] = floats(row_at(op.x, op.x_pitch, op.first_site, channel))[0]
            counts[channel] = count
    site = op.first_site
    channel = op.first_channel
    while site < op.first_site + op.sites:
        centre = centres[channel]
        x = row_at(op.x, op.x_pitch, site, channel)
        linear = squares = full(-0.0, _WIDTH)
        for at in range(0, ROW_BYTES, 4 * _WIDTH):
            centred = load(x + at, _WIDTH) - centre
            if site >= op.whole_sites:
                centred = where(lane_indices(_WIDTH) < op.last_lanes - at // 4, centred, 0.0)
            linear = linear + centred
            squares = multiply_add(centred, centred, squares)
        add_to_sums(sums, channel, linear, squares)
        site, channel = next_row(op, site, channel)


@Kernel
def norm_gradient(arguments: Pointer[Normalize], task: int, tasks: int, step: int) -> None:
    """Idle lanes become 0, since they must carry no gradient."""
    op = arguments[0]
    site = op.first_site
    channel = op.first_channel
    while site < op.first_site + op.sites:
        centred = load(row_at(op.x, op.x_pitch, site, channel), LANES) - floats(op.means)[channel]
        out = multiply_add(centred, floats(op.slopes)[channel], floats(op.offsets)[channel])
        out = multiply_add(load(row_at(op.grad, op.grad_pitch, site, channel), LANES), floats(op.gains)[channel], out)
        if site < op.whole_sites:
            store(row_at(op.out, op.out_pitch, site, channel), out)
        else:
            store(row_at(op.out, op.out_pitch, site, channel), where(lane_indices(LANES) < op.last_lanes, out, 0.0))
        site, channel = next_row(op, site, channel)


class Statistics(NamedTuple):
    """The arguments of `compute_terms`. With `scale_grads` they are for the backward pass."""

    channels: int
    population: int  # values in a channel; 0 to use the running statistics
    sums: Address  # as in `Normalize`, like `centres` and `counts`. Unused shards are zeros.
    centres: Address
    counts: Address
    shards: int
    scale: Address
    running_mean: Address
    running_var: Address
    settings: Address  # float64: momentum and eps
    means: Address
    gains: Address
    inverse_deviations: Address  # float64
    scale_grads: Address = None
    shift_grads: Address = None
    slopes: Address = None
    offsets: Address = None


@inlined
def _sums(op: Statistics, shard: int, channel: int) -> tuple[float, float]:
    pair = op.sums + 4 * PAIR_FLOATS * (shard * op.channels + channel)
    return reduce_sum(load(pair, REGISTER)), reduce_sum(load(pair + 4 * REGISTER, REGISTER))


@inlined
def _mean_and_variance(op: Statistics, channel: int) -> tuple[float, float]:
    """Move each shard's sums to the first shard's centre, and add them."""
    centre = floats(op.centres)[channel] + 0.0
    linear = squares = 0.0
    for shard in range(op.shards):
        own_linear, own_squares = _sums(op, shard, channel)
        count = int64s(op.counts)[shard * op.channels + channel]
        shift = floats(op.centres)[shard * op.channels + channel] - centre
        linear += own_linear + count * shift
        squares += own_squares + shift * (2 * own_linear + count * shift)
    return centre + linear / op.population, abs(squares - linear * linear / op.population) / op.population


@inlined
def _backward_terms(op: Statistics, channel: int) -> None:
    linear = products = 0.0
    for shard in range(op.shards):
        sums = _sums(op, shard, channel)
        linear += sums[0]
        products += sums[1]
    inverse = doubles(op.inverse_deviations)[channel]
    gain = floats(op.scale)[channel] * inverse
    floats(op.shift_grads)[channel] = linear
    floats(op.scale_grads)[channel] = products * inverse
    floats(op.slopes)[channel] = -gain * inverse * inverse * products / op.population
    floats(op.offsets)[channel] = -gain * linear / op.population


@Kernel
def compute_terms(arguments: Pointer[Statistics], task: int, tasks: int, step: int) -> None:
    """Compute each channel's terms, and update its running statistics or write its parameters' gradients."""
    op = arguments[0]
    momentum = doubles(op.settings)[0]
    eps = doubles(op.settings)[1]
    running_mean = floats(op.running_mean)
    running_var = floats(op.running_var)
    for channel in range(op.channels):
        if op.scale_grads:
            _backward_terms(op, channel)
            continue
        mean = running_mean[channel]
        variance = running_var[channel]
        if op.population:
            mean, variance = _mean_and_variance(op, channel)
            running_mean[channel] += momentum * (mean - running_mean[channel])
            running_var[channel] += momentum * (variance * op.population / (op.population - 1) - running_var[channel])
        inverse = doubles(op.inverse_deviations)[channel] = 1 / math.sqrt(variance + eps)
        floats(op.means)[channel] = mean
        floats(op.gains)[channel] = floats(op.scale)[channel] * inverse
