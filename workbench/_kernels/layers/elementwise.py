"""The sum of two arrays, and the products and sums over positions of which a gate or a global average is made."""

from typing import NamedTuple

from workbench._kernels.layers.rows import channels_of, next_row, row_at
from workbench._kernels.runtime.jit import Kernel, Pointer
from workbench._kernels.runtime.lookahead import fetch_ahead
from workbench._kernels.runtime.memory import Address
from workbench._kernels.runtime.processor import LANES, ROW_BYTES
from workbench._kernels.simd.functions import clamp_min, relu_floor
from workbench._kernels.simd.vectors import full, load, multiply_add, store, where

_TERMS_PER_SUBTOTAL = 256  # one long sum of like terms would drift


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
    ahead: Address = None  # a cursor for `fetch_ahead`
    first_pitch: int = 0
    second_pitch: int = 0
    out_pitch: int = 0
    relu_output_pitch: int = 0


@Kernel
def add(arguments: Pointer[Sum], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    floor = relu_floor(op.fuse_relu != 0)
    site = op.first_site
    channel = op.first_channel
    while site < op.first_site + op.sites:
        first = row_at(op.first, op.first_pitch, site, channel)
        total = load(first, LANES) + load(row_at(op.second, op.second_pitch, site, channel), LANES)
        if op.relu_output:
            total = where(load(row_at(op.relu_output, op.relu_output_pitch, site, channel), LANES) > 0.0, total, 0.0)
        store(row_at(op.out, op.out_pitch, site, channel), clamp_min(total, floor))
        site, channel = next_row(op, site, channel)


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
    ahead: Address = None  # a cursor for `fetch_ahead`
    pooled_pitch: int = 0
    x_pitch: int = 0
    y_pitch: int = 0
    out_pitch: int = 0


@Kernel
def spread(arguments: Pointer[Pooled], task: int, tasks: int, step: int) -> None:
    """out = pooled * x at every position, or without x, pooled / divisor."""
    op = arguments[0]
    share = 1 / op.divisor
    site = op.first_site
    channel = op.first_channel
    tile = site // op.positions
    while site < op.first_site + op.sites:
        if site == (tile + 1) * op.positions:
            tile += 1
        pixel = load(row_at(op.pooled, op.pooled_pitch, tile, channel), LANES)
        value = pixel * load(row_at(op.x, op.x_pitch, site, channel), LANES) if op.x else pixel * share
        store(row_at(op.out, op.out_pitch, site, channel), value)
        site, channel = next_row(op, site, channel)


@Kernel
def sum_positions(arguments: Pointer[Pooled], task: int, tasks: int, step: int) -> None:
    """pooled = the sum of x / divisor over a tile's positions, each times y if there is one."""
    op = arguments[0]
    last_site = op.first_site + op.sites
    for channel in channels_of(op):
        total = full(0.0, LANES)
        for start in range(op.first_site, last_site, _TERMS_PER_SUBTOTAL):
            sums = full(0.0, LANES)
            for site in range(start, min(start + _TERMS_PER_SUBTOTAL, last_site)):
                x = load(row_at(op.x, op.x_pitch, site, channel), LANES)
                fetch_ahead(op.ahead, 2)
                if op.y:
                    sums = multiply_add(x, load(row_at(op.y, op.y_pitch, site, channel), LANES), sums)
                else:
                    sums = sums + x
            total = total + sums
        pixel = op.pooled + op.first_site // op.positions * op.pooled_pitch
        store(pixel + channel * ROW_BYTES, total * (1 / op.divisor))
