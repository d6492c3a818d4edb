"""Batch norm. Each direction sums over the batch, computes a few coefficients for each channel, and applies them."""

import math
from typing import NamedTuple

from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import Address, doubles, floats, split_range
from workbench._kernels.runtime.processor import LANES, REGISTER, ROW_BYTES
from workbench._kernels.simd.functions import clamp_min, relu_floor
from workbench._kernels.simd.shuffles import reduce_sum
from workbench._kernels.simd.vectors import full, lane_indices, load, multiply_add, store, where

TERMS = 4
"""The number of coefficients of a channel: out = (x - terms[0]) * terms[1] + terms[2] + grad * terms[3]."""


class Normalize(NamedTuple):
    """The arguments of `channel_sums` and `apply_terms`. With `grad` they are for the backward pass."""

    x: Address
    sites: int
    positions: int
    channels: int
    batch: int
    terms: Address  # float32 (channel, TERMS)
    grad: Address = None
    out: Address = None
    sums: Address = None  # float64 (shard, channel, 2)
    fuse_relu: int = False


class Statistics(NamedTuple):
    """The arguments of `compute_terms`. With `scale_grads` they are for the backward pass."""

    channels: int
    population: int  # values in a channel; 0 to use the running statistics
    sums: Address
    shards: int
    x: Address
    scale: Address
    shift: Address
    running_mean: Address
    running_var: Address
    settings: Address  # float64: momentum and eps
    terms: Address
    inverse_deviations: Address  # float64 (channel,)
    scale_grads: Address = None
    shift_grads: Address = None


@inlined
def _active_lanes(op: Normalize, site: int) -> int:
    return op.batch - site // op.positions * LANES


@Kernel
def channel_sums(arguments: Pointer[Normalize], shard: int, shards: int, step: int) -> None:
    """Sum two values for each channel over a shard.

    Forward they are d and d * d, where d is x less the channel's first value, so that a large mean causes no
    cancellation. Backward they are grad and grad * (x - mean).
    """
    op = arguments[0]
    sums = doubles(op.sums + 16 * shard * op.channels)
    for index in range(2 * op.channels):
        sums[index] = 0.0
    first, last = split_range(op.sites, shard, shards)
    for site in range(first, last):
        active = _active_lanes(op, site)
        for channel in range(op.channels):
            at = (site * op.channels + channel) * ROW_BYTES
            centre = floats(op.terms)[TERMS * channel] if op.grad else floats(op.x)[LANES * channel]
            linear = products = full(0.0, REGISTER)
            for lane in range(0, LANES, REGISTER):
                centred = load(op.x + at + 4 * lane, REGISTER) - centre
                if active < LANES:
                    centred = where(lane_indices(REGISTER) < active - lane, centred, 0.0)
                factor = load(op.grad + at + 4 * lane, REGISTER) if op.grad else centred
                linear = linear + factor
                products = multiply_add(factor, centred, products)
            sums[2 * channel] += reduce_sum(linear)
            sums[2 * channel + 1] += reduce_sum(products)


@inlined
def _sum_shards(op: Statistics, channel: int) -> tuple[float, float]:
    linear = products = 0.0
    for shard in range(op.shards):
        sums = doubles(op.sums + 16 * (shard * op.channels + channel))
        linear = linear + sums[0]
        products = products + sums[1]
    return linear, products


@Kernel
def compute_terms(arguments: Pointer[Statistics], task: int, tasks: int, step: int) -> None:
    """Compute each channel's coefficients, and update its running statistics or write its parameters' gradients."""
    op = arguments[0]
    momentum = doubles(op.settings)[0]
    eps = doubles(op.settings)[1]
    running_mean = floats(op.running_mean)
    running_var = floats(op.running_var)
    for channel in range(op.channels):
        terms = floats(op.terms + 4 * TERMS * channel)
        if op.scale_grads:
            linear, products = _sum_shards(op, channel)
            inverse = doubles(op.inverse_deviations)[channel]
            floats(op.shift_grads)[channel] = linear
            floats(op.scale_grads)[channel] = products * inverse
            gain = floats(op.scale)[channel] * inverse
            terms[1] = -gain * inverse * inverse * products / op.population
            terms[2] = -gain * linear / op.population
            terms[3] = gain
            continue
        mean = running_mean[channel]
        variance = running_var[channel]
        if op.population:
            linear, products = _sum_shards(op, channel)
            mean = floats(op.x)[LANES * channel] + linear / op.population
            variance = abs(products - linear * linear / op.population) / op.population
            running_mean[channel] += momentum * (mean - running_mean[channel])
            running_var[channel] += momentum * (variance * op.population / (op.population - 1) - running_var[channel])
        inverse = doubles(op.inverse_deviations)[channel] = 1 / math.sqrt(variance + eps)
        gain = floats(op.scale)[channel] * inverse
        shift = floats(op.shift)[channel]
        terms[0] = mean
        terms[1] = gain
        terms[2] = shift


@Kernel
def apply_terms(arguments: Pointer[Normalize], task: int, tasks: int, step: int) -> None:
    """Apply each channel's coefficients. Idle lanes become 0, since they must carry no gradient."""
    op = arguments[0]
    floor = relu_floor(op.fuse_relu != 0)
    first, last = split_range(op.sites, task, tasks)
    for site in range(first, last):
        active = _active_lanes(op, site)
        for channel in range(op.channels):
            at = (site * op.channels + channel) * ROW_BYTES
            terms = floats(op.terms + 4 * TERMS * channel)
            out = multiply_add(load(op.x + at, LANES) - terms[0], terms[1], terms[2])
            if op.grad:
                out = multiply_add(load(op.grad + at, LANES), terms[3], out)
            if active < LANES:
                out = where(lane_indices(LANES) < active, out, 0.0)
            store(op.out + at, clamp_min(out, floor))
