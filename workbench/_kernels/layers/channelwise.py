"""Kernels with a number or two for each channel: a fixed scale and shift, and PReLU. A task is a range of sites."""

from typing import NamedTuple

from workbench._kernels.runtime.jit import Kernel, Pointer
from workbench._kernels.runtime.memory import Address, doubles, floats, split_range
from workbench._kernels.runtime.processor import LANES, ROW_BYTES
from workbench._kernels.simd.functions import clamp_min, relu_floor
from workbench._kernels.simd.shuffles import reduce_sum
from workbench._kernels.simd.vectors import load, multiply_add, store, where


class Scaling(NamedTuple):
    """The arguments of out = x * scales + shifts."""

    sites: int
    channels: int
    x: Address
    out: Address
    scales: Address
    shifts: Address = None
    fuse_relu: int = False


@Kernel
def scale(arguments: Pointer[Scaling], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    floor = relu_floor(op.fuse_relu != 0)
    first, last = split_range(op.sites, task, tasks)
    for site in range(first, last):
        for channel in range(op.channels):
            at = (site * op.channels + channel) * ROW_BYTES
            shift = floats(op.shifts)[channel] if op.shifts else 0.0
            out = multiply_add(load(op.x + at, LANES), floats(op.scales)[channel], shift)
            store(op.out + at, clamp_min(out, floor))


class Prelu(NamedTuple):
    """The arguments of `prelu`, whose backward pass has `grad`. A shared slope is one channel at many more sites."""

    sites: int
    channels: int
    x: Address
    out: Address
    slopes: Address
    grad: Address = None
    sums: Address = None  # float64 (shard, channel)
    slope_grads: Address = None
    shard_bytes: int = 0


@Kernel
def prelu(arguments: Pointer[Prelu], shard: int, shards: int, step: int) -> None:
    op = arguments[0]
    sums = doubles(op.sums + 8 * shard * op.channels)
    for channel in range(op.channels if op.sums else 0):
        sums[channel] = 0.0
    first, last = split_range(op.sites, shard, shards)
    for site in range(first, last):
        for channel in range(op.channels):
            at = (site * op.channels + channel) * ROW_BYTES
            x = load(op.x + at, LANES)
            value = load(op.grad + at, LANES) if op.grad else x
            store(op.out + at, where(x > 0.0, value, floats(op.slopes)[channel] * value))
            if op.sums:
                sums[channel] += reduce_sum(where(x > 0.0, 0.0, x * value))
    for channel in range(op.channels if op.sums else 0):
        floats(op.slope_grads + shard * op.shard_bytes)[channel] = sums[channel]
