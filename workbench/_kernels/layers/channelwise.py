"""Kernels with a number or two for each channel: a fixed scale and shift, and PReLU. A task is a range of sites."""

from typing import NamedTuple

from workbench._kernels.runtime.jit import Kernel, Pointer
from workbench._kernels.runtime.memory import Address, doubles, floats, share
from workbench._kernels.runtime.processor import LANES, ROW_BYTES
from workbench._kernels.simd.functions import at_least, floor_of
from workbench._kernels.simd.shuffles import total
from workbench._kernels.simd.vectors import load, multiply_add, store, where


class Scaling(NamedTuple):
    """The arguments of out = x * scales + shifts."""

    sites: int
    channels: int
    x: Address
    out: Address
    scales: Address
    shifts: Address = None
    rectify: int = False


@Kernel
def scale(arguments: Pointer[Scaling], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    floor = floor_of(op.rectify != 0)
    first, last = share(op.sites, task, tasks)
    for site in range(first, last):
        for channel in range(op.channels):
            at = (site * op.channels + channel) * ROW_BYTES
            shift = floats(op.shifts)[channel] if op.shifts else 0.0
            out = multiply_add(load(op.x + at, LANES), floats(op.scales)[channel], shift)
            store(op.out + at, at_least(out, floor))


class Leak(NamedTuple):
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
def leak(arguments: Pointer[Leak], shard: int, shards: int, step: int) -> None:
    op = arguments[0]
    sums = doubles(op.sums + 8 * shard * op.channels)
    for channel in range(op.channels if op.sums else 0):
        sums[channel] = 0.0
    first, last = share(op.sites, shard, shards)
    for site in range(first, last):
        for channel in range(op.channels):
            at = (site * op.channels + channel) * ROW_BYTES
            x = load(op.x + at, LANES)
            passing = load(op.grad + at, LANES) if op.grad else x
            store(op.out + at, where(x > 0.0, passing, floats(op.slopes)[channel] * passing))
            if op.sums:
                sums[channel] += total(where(x > 0.0, 0.0, x * passing))
    for channel in range(op.channels if op.sums else 0):
        floats(op.slope_grads + shard * op.shard_bytes)[channel] = sums[channel]
