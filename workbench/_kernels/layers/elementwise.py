"""The sum of two arrays, and the products and sums over positions of which a gate or a global average is made."""

from typing import NamedTuple

from workbench._kernels.layers.rows import SITES_PER_SUBTOTAL, channels_of, row_at, sites_of
from workbench._kernels.runtime.jit import Kernel, Pointer
from workbench._kernels.runtime.memory import Address
from workbench._kernels.runtime.processor import LANES, ROW_BYTES
from workbench._kernels.simd.functions import clamp_min, relu_floor
from workbench._kernels.simd.vectors import full, load, multiply_add, store, where


class Sum(NamedTuple):
    """The arguments of out = first + second."""

    first: Address
    second: Address
    out: Address
    fuse_relu: int = False
    relu_output: Address = None
    # The band
    first_site: int = 0
    sites: int = 1
    first_channel: int = 0
    channels: int = 1
    first_pitch: int = 0
    second_pitch: int = 0
    out_pitch: int = 0
    relu_output_pitch: int = 0


@Kernel
def add(arguments: Pointer[Sum], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    floor = relu_floor(op.fuse_relu != 0)
    for channel in channels_of(op):
        for site in sites_of(op):
            first = row_at(op, op.first, op.first_pitch, site, channel)
            second = row_at(op, op.second, op.second_pitch, site, channel)
            total = load(first, LANES) + load(second, LANES)
            if op.relu_output:
                is_on = load(row_at(op, op.relu_output, op.relu_output_pitch, site, channel), LANES) > 0.0
                total = where(is_on, total, 0.0)
            store(row_at(op, op.out, op.out_pitch, site, channel), clamp_min(total, floor))


class Pooled(NamedTuple):
    """The arguments of the kernels between an array and `pooled`, which has one pixel for each tile."""

    pooled: Address
    positions: int
    divisor: int
    x: Address = None
    y: Address = None
    out: Address = None
    # The band
    first_site: int = 0
    sites: int = 1
    first_channel: int = 0
    channels: int = 1
    pooled_pitch: int = 0
    x_pitch: int = 0
    y_pitch: int = 0
    out_pitch: int = 0


@Kernel
def spread(arguments: Pointer[Pooled], task: int, tasks: int, step: int) -> None:
    """out = pooled / divisor at every position, times x if there is one."""
    op = arguments[0]
    last_site = op.first_site + op.sites
    share = 1 / op.divisor
    for tile in range(op.first_site // op.positions, (last_site - 1) // op.positions + 1):
        for channel in channels_of(op):
            factor = load(op.pooled + tile * op.pooled_pitch + channel * ROW_BYTES, LANES) * share
            for site in range(max(op.first_site, tile * op.positions), min(last_site, (tile + 1) * op.positions)):
                value = factor * load(row_at(op, op.x, op.x_pitch, site, channel), LANES) if op.x else factor
                store(row_at(op, op.out, op.out_pitch, site, channel), value)


@Kernel
def sum_positions(arguments: Pointer[Pooled], task: int, tasks: int, step: int) -> None:
    """pooled = the sum of x / divisor over a tile's positions, each times y if there is one."""
    op = arguments[0]
    last_site = op.first_site + op.sites
    part = SITES_PER_SUBTOTAL**2
    for channel in channels_of(op):
        total = full(0.0, LANES)
        for start in range(op.first_site, last_site, part):
            sums = full(0.0, LANES)
            for site in range(start, min(start + part, last_site)):
                x = load(row_at(op, op.x, op.x_pitch, site, channel), LANES)
                if op.y:
                    sums = multiply_add(x, load(row_at(op, op.y, op.y_pitch, site, channel), LANES), sums)
                else:
                    sums = sums + x
            total = total + sums
        pixel = op.pooled + op.first_site // op.positions * op.pooled_pitch
        store(pixel + channel * ROW_BYTES, total * (1 / op.divisor))
