"""Quantization and requantization for integer models. Tiles hold each integer less its zero point, as a float."""

from typing import NamedTuple

from workbench._kernels.runtime.jit import Kernel, Pointer
from workbench._kernels.runtime.memory import Address, floats, int32s, split_range
from workbench._kernels.runtime.processor import ROW_BYTES
from workbench._kernels.simd.functions import ROUNDER, clamp
from workbench._kernels.simd.vectors import high_product, load, load_ints, store, to_floats, to_ints, where

_WIDTH = 16


class ElementMap(NamedTuple):
    """The arguments of `quantize` and `look_up`."""

    size: int
    x: Address
    out: Address
    numbers: Address  # float32


@Kernel
def quantize(arguments: Pointer[ElementMap], task: int, tasks: int, step: int) -> None:
    """Divide by a scale, clamp and round. `numbers` has the scale, and the lowest and highest result."""
    op = arguments[0]
    scale = floats(op.numbers)[0]
    low = floats(op.numbers)[1]
    high = floats(op.numbers)[2]
    first, last = split_range(op.size // _WIDTH, task, tasks)
    for at in range(4 * _WIDTH * first, 4 * _WIDTH * last, 4 * _WIDTH):
        store(op.out + at, clamp(load(op.x + at, _WIDTH) / scale, low, high) + ROUNDER - ROUNDER)


@Kernel
def look_up(arguments: Pointer[ElementMap], task: int, tasks: int, step: int) -> None:
    """Map each value through a lookup table. `numbers` has the results for -255 up to 255."""
    op = arguments[0]
    x = floats(op.x)
    out = floats(op.out)
    table = floats(op.numbers)
    first, last = split_range(op.size, task, tasks)
    for index in range(first, last):
        out[index] = table[int(x[index]) + 255]


class Requantization(NamedTuple):
    """The arguments that requantize x * gain + carry. Without `bias` that sum is stored as int32, for a later call."""

    sites: int
    channels: int
    x: Address
    out: Address
    out_channels: int
    first_channel: int  # where x's channels begin in the output
    gains: Address  # int32 (2, channel): for x below 0, and for the rest
    site_gains: Address  # int32 (position): a further factor
    positions: int
    carry: Address = None
    bias: Address = None  # int32 (channel), like multiplier
    multiplier: Address = None
    zero: int = 0
    limit: int = 0


@Kernel
def requantize(arguments: Pointer[Requantization], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    first, last = split_range(op.sites, task, tasks)
    for site in range(first, last):
        site_gain = int32s(op.site_gains)[site % op.positions]
        for channel in range(op.channels):
            at = (site * op.channels + channel) * ROW_BYTES
            out = op.out + (site * op.out_channels + op.first_channel + channel) * ROW_BYTES
            below = int32s(op.gains)[channel] * site_gain
            above = int32s(op.gains)[op.channels + channel] * site_gain
            for lane in range(0, ROW_BYTES, 4 * _WIDTH):
                sums = to_ints(load(op.x + at + lane, _WIDTH))
                if below != 1 or above != 1:
                    sums = where(sums < 0, sums * below, sums * above)
                if op.carry:
                    sums = sums + load_ints(op.carry + at + lane, _WIDTH)
                if op.bias:
                    sums = high_product(sums + int32s(op.bias)[channel], int32s(op.multiplier)[channel])
                    store(out + lane, to_floats(clamp(sums, -op.limit - 1, op.limit) - op.zero))
                else:
                    store(out + lane, sums)
