"""Batch norm. Each direction sums over the batch, and computes a few terms for each channel from the sums.

Forward, `activate` applies the terms. Backward, `activation_gradient` makes the sums.
"""

import math
from typing import NamedTuple

from workbench._kernels.layers.rows import SITES_PER_SUBTOTAL, channels_of, row_at, sites_of
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import Address, doubles, floats
from workbench._kernels.runtime.processor import LANES, ROW_BYTES
from workbench._kernels.simd.shuffles import reduce_sum
from workbench._kernels.simd.vectors import full, lane_indices, load, multiply_add, store, where

MOMENTS = 4
"""The numbers that a shard keeps of a channel: a centre, a count, and the sums of x - centre and of its square."""
_WIDTH = 16


class Normalize(NamedTuple):
    """The arguments of `gather_moments` and of `norm_gradient`."""

    x: Address
    whole_sites: int  # the sites of the tiles that have no idle lane
    last_lanes: int  # the samples in the other tile
    moments: Address = None  # float64 (shard, channel, MOMENTS)
    shard_bytes: int = 0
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
    x_pitch: int = 0
    grad_pitch: int = 0
    out_pitch: int = 0


@Kernel
def gather_moments(arguments: Pointer[Normalize], task: int, tasks: int, step: int) -> None:
    """A shard's centre is its first value, so that a large mean causes no cancellation."""
    op = arguments[0]
    last_site = op.first_site + op.sites
    whole = max(0, min(last_site, op.whole_sites) - op.first_site)
    for channel in channels_of(op):
        moments = doubles(op.moments + op.shard * op.shard_bytes + 8 * MOMENTS * channel)
        if not op.continues:
            moments[0] = floats(op.x + op.first_site * op.x_pitch)[channel * LANES]
            moments[1] = moments[2] = moments[3] = 0.0
        centre = full(moments[0], _WIDTH)
        moments[1] += whole * LANES + (op.sites - whole) * op.last_lanes
        for start in range(op.first_site, last_site, SITES_PER_SUBTOTAL):
            linear = squares = full(0.0, _WIDTH)
            for site in range(start, min(start + SITES_PER_SUBTOTAL, last_site)):
                x = row_at(op, op.x, op.x_pitch, site, channel)
                row_sum = row_squares = full(-0.0, _WIDTH)
                for at in range(0, ROW_BYTES, 4 * _WIDTH):
                    centred = load(x + at, _WIDTH) - centre
                    if site >= op.whole_sites:
                        centred = where(lane_indices(_WIDTH) < op.last_lanes - at // 4, centred, 0.0)
                    row_sum = row_sum + centred
                    row_squares = multiply_add(centred, centred, row_squares)
                linear = linear + row_sum
                squares = squares + row_squares
            moments[2] += reduce_sum(linear)
            moments[3] += reduce_sum(squares)


@Kernel
def norm_gradient(arguments: Pointer[Normalize], task: int, tasks: int, step: int) -> None:
    """Idle lanes become 0, since they must carry no gradient."""
    op = arguments[0]
    for channel in channels_of(op):
        gain = floats(op.gains)[channel]
        mean = floats(op.means)[channel]
        slope = floats(op.slopes)[channel]
        offset = floats(op.offsets)[channel]
        for site in sites_of(op):
            x = load(row_at(op, op.x, op.x_pitch, site, channel), LANES)
            grad = load(row_at(op, op.grad, op.grad_pitch, site, channel), LANES)
            out = multiply_add(grad, gain, multiply_add(x - mean, slope, offset))
            if site >= op.whole_sites:
                out = where(lane_indices(LANES) < op.last_lanes, out, 0.0)
            store(row_at(op, op.out, op.out_pitch, site, channel), out)


class Statistics(NamedTuple):
    """The arguments of `compute_terms`. With `scale_grads` they are for the backward pass."""

    channels: int
    population: int  # values in a channel; 0 to use the running statistics
    sums: Address  # float64 (shard, channel, MOMENTS), or backward (shard, channel, 2). Unused shards are zeros.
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
def _mean_and_variance(op: Statistics, channel: int) -> tuple[float, float]:
    """Move each shard's sums to the first shard's centre, and add them."""
    centre = doubles(op.sums)[MOMENTS * channel]
    linear = squares = 0.0
    for shard in range(op.shards):
        moments = doubles(op.sums + 8 * MOMENTS * (shard * op.channels + channel))
        shift = moments[0] - centre
        linear += moments[2] + moments[1] * shift
        squares += moments[3] + shift * (2 * moments[2] + moments[1] * shift)
    return centre + linear / op.population, abs(squares - linear * linear / op.population) / op.population


@inlined
def _backward_terms(op: Statistics, channel: int) -> None:
    linear = products = 0.0
    for shard in range(op.shards):
        sums = doubles(op.sums + 16 * (shard * op.channels + channel))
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
