"""Batch norm. Each direction sums over the batch, and computes a few terms for each channel from the sums.

Forward, `activate` applies the terms. Backward, `activation_gradient` makes the sums.
"""

import math
from typing import Any, NamedTuple

from workbench._kernels.layers.rows import Pair, add_to_pair, begin_sums, end_sums, pair_at, row_at, sites_of, sums_at
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import Address, doubles, floats, int64s, split_range
from workbench._kernels.runtime.processor import LANES, ROW_BYTES
from workbench._kernels.simd.vectors import Vector, first_lanes, full, load, multiply_add, store

COUNT_PITCH = 16
"""It keeps the counts of two threads out of one cache line."""
_WIDTH = 16


class Normalize(NamedTuple):
    """The arguments of `gather_moments` and of `norm_gradient`."""

    y: Address  # the norm's input
    whole_sites: int  # the sites of the tiles that have no idle lane
    last_lanes: int  # the samples in the other tile
    sums: Address = None  # (shard, channel, 2): of y less the shard's centre, and of the square of that
    pairs: Address = None
    shard_centres: Address = None  # float32 (shard, channel)
    counts: Address = None  # int64 (shard, COUNT_PITCH): the first is the number of values in each channel's sums
    grad: Address = None
    out: Address = None  # = grad * gains + (y - means) * slopes + offsets
    gains: Address = None
    means: Address = None
    slopes: Address = None
    offsets: Address = None
    channels: int = 1
    # The band
    first_site: int = 0
    sites: int = 1
    shard: int = 0
    continues: int = False  # an earlier band has begun this shard's sums
    ends_shard: int = False


@inlined
def samples_at(op: Any, site: int) -> int:
    return LANES if site < op.whole_sites else int(op.last_lanes)


@inlined
def count_of(op: Any, shard: int) -> Any:
    return int64s(op.counts + 8 * COUNT_PITCH * shard)


@inlined
def with_moments(sums: Pair, y: Vector, centre: float) -> Pair:
    centred = y - centre
    return sums[0] + centred, multiply_add(centred, centred, sums[1])


@inlined
def add_moments(pair: int, sums: Pair, lane: int, samples: int) -> None:
    """Add the moments of some lanes, from `lane` on, to a channel's pair of sums. Idle lanes are left out."""
    if samples < LANES:
        sums = first_lanes(sums[0], samples - lane), first_lanes(sums[1], samples - lane)
    add_to_pair(pair, *sums)


@Kernel
def gather_moments(arguments: Pointer[Normalize], task: int, tasks: int, step: int) -> None:
    """A shard's centre is its first value, so that a large mean causes no cancellation."""
    op = arguments[0]
    begin_sums(op)
    centres = floats(op.shard_centres + 4 * op.shard * op.channels)
    if not op.continues:
        count_of(op, op.shard)[0] = 0
        for channel in range(op.channels):
            centres[channel] = floats(op.y)[(op.first_site * op.channels + channel) * LANES]
    for site in sites_of(op):
        samples = samples_at(op, site)
        count_of(op, op.shard)[0] += samples
        for channel in range(op.channels):
            y = op.y + row_at(op, site, channel)
            pair = pair_at(op, channel)
            sums = full(-0.0, _WIDTH), full(-0.0, _WIDTH)
            if samples == LANES:
                for at in range(0, ROW_BYTES, 4 * _WIDTH):
                    sums = with_moments(sums, load(y + at, _WIDTH), centres[channel])
                add_to_pair(pair, *sums)
            else:
                for lane in range(0, samples, _WIDTH):
                    add_moments(pair, with_moments(sums, load(y + 4 * lane, _WIDTH), centres[channel]), lane, samples)
    end_sums(op)


@inlined
def gradient_terms(op: Any, channel: int) -> tuple[float, float, float, float]:
    return floats(op.gains)[channel], floats(op.means)[channel], floats(op.slopes)[channel], floats(op.offsets)[channel]


@inlined
def norm_gradient_row(terms: tuple[float, float, float, float], samples: int, rows: tuple[int, int, int]) -> None:
    """Take one row's gradient through a batch norm.

    `rows` are y, the gradient and out. Idle lanes become 0, since they must carry no gradient.
    """
    y, grad, out = rows
    gain, mean, slope, offset = terms
    for at in range(0, ROW_BYTES, 4 * _WIDTH):
        rest = multiply_add(load(y + at, _WIDTH) - mean, slope, offset)
        store(out + at, multiply_add(load(grad + at, _WIDTH), gain, rest))
    if samples < LANES:
        for at in range(0, ROW_BYTES, 4 * _WIDTH):
            store(out + at, first_lanes(load(out + at, _WIDTH), samples - at // 4))


@Kernel
def norm_gradient(arguments: Pointer[Normalize], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    for site in sites_of(op):
        for channel in range(op.channels):
            at = row_at(op, site, channel)
            norm_gradient_row(gradient_terms(op, channel), samples_at(op, site), (op.y + at, op.grad + at, op.out + at))


class Statistics(NamedTuple):
    """The arguments of `compute_terms`. With `scale_grads` they are for the backward pass."""

    channels: int
    population: int  # values in a channel; 0 to use the running statistics
    sums: Address  # as in `Normalize`, like `shard_centres` and `counts`. Unused shards are zeros.
    shard_centres: Address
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
    sums = floats(sums_at(op, shard, channel))
    return sums[0], sums[1]


@inlined
def _mean_and_variance(op: Statistics, channel: int) -> tuple[float, float]:
    """Move each shard's sums to the first shard's centre, and add them."""
    centre = floats(op.shard_centres)[channel] + 0.0
    linear = squares = 0.0
    for shard in range(op.shards):
        own_linear, own_squares = _sums(op, shard, channel)
        count = count_of(op, shard)[0]
        shift = floats(op.shard_centres)[shard * op.channels + channel] - centre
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
    for channel in range(*split_range(op.channels, task, tasks)):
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
