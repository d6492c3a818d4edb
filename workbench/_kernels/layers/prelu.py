"""PReLU. A task is a range of sites."""

from typing import NamedTuple

from workbench._kernels.runtime.jit import Kernel, Pointer
from workbench._kernels.runtime.memory import Address, doubles, floats, split_range
from workbench._kernels.runtime.processor import LANES, ROW_BYTES
from workbench._kernels.simd.shuffles import reduce_sum
from workbench._kernels.simd.vectors import load, store, where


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
