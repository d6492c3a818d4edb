"""The sum of two arrays, and the products and sums over positions of which a gate or a global average is made."""

from typing import NamedTuple

from workbench._kernels.layers.activations import activate_row, terms_of
from workbench._kernels.layers.rows import clear, row_at, sites_of
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import Address, opaque, split_range, stack_space
from workbench._kernels.runtime.processor import LANES, ROW_BYTES
from workbench._kernels.simd.functions import clamp_min, relu_floor
from workbench._kernels.simd.vectors import full, load, multiply_add, store, where

_TERMS_PER_SUBTOTAL = 256  # one long sum of like terms would drift
_MOST_CHANNELS = 64
_SUMS_SPACE = ((_MOST_CHANNELS + 1) * ROW_BYTES + 64) // 8


class Sum(NamedTuple):
    """The arguments of out = first + second."""

    first: Address
    second: Address
    out: Address
    channels: int = 1
    fuse_relu: int = False
    relu_output: Address = None
    # The band
    first_site: int = 0
    sites: int = 1


@Kernel
def add(arguments: Pointer[Sum], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    floor = relu_floor(op.fuse_relu != 0)
    for site in sites_of(op):
        for channel in range(op.channels):
            at = row_at(op, site, channel)
            total = load(op.first + at, LANES) + load(op.second + at, LANES)
            if op.relu_output:
                total = where(load(op.relu_output + at, LANES) > 0.0, total, 0.0)
            store(op.out + at, clamp_min(total, floor))


class Spread(NamedTuple):
    """The arguments of out = x * gate + shared / positions, either of whose terms may be missing.

    `gate` and `shared` have one pixel for each tile, and x is read as in `Activation`.
    """

    out: Address
    positions: int
    gate: Address = None
    shared: Address = None
    x: Address = None
    centres: Address = None
    scales: Address = None
    shifts: Address = None
    settings: Address = None
    kind: int = 0
    channels: int = 1
    # The band
    first_site: int = 0
    sites: int = 1


@Kernel
def spread(arguments: Pointer[Spread], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    share = 1 / op.positions
    for site in sites_of(op):
        tile = site // op.positions
        for channel in range(op.channels):
            at = row_at(op, site, channel)
            pixel = row_at(op, tile, channel)
            value = full(-0.0, LANES)
            if op.centres:
                activate_row(op.kind, terms_of(op, channel), op.x + at, op.out + at)
            if op.gate:
                value = load((op.out if op.centres else op.x) + at, LANES) * load(op.gate + pixel, LANES)
            if op.shared:
                value = multiply_add(load(op.shared + pixel, LANES), share, value)
            store(op.out + at, value)


class PositionSum(NamedTuple):
    """The arguments of pixel = the sum of x * y over a tile's positions, or without y, the mean of x.

    x is read through a cheap activation. A task is a tile and one of `blocks` ranges of channels.
    """

    pixel: Address
    y: Address
    positions: int
    channels: int
    blocks: int
    x: Address
    centres: Address
    scales: Address
    shifts: Address
    settings: Address
    kind: int


@inlined
def _add_position(op: PositionSum, site: int, first: int, last: int, sums: int) -> None:
    for channel in range(first, last):
        row = opaque((site * op.channels + channel) * ROW_BYTES)
        activate_row(op.kind, terms_of(op, channel), op.x + row, sums - ROW_BYTES)
        x = load(sums - ROW_BYTES, LANES)
        total = sums + (channel - first) * ROW_BYTES
        if op.y:
            store(total, multiply_add(x, load(op.y + row, LANES), load(total, LANES)))
        else:
            store(total, load(total, LANES) + x)


@Kernel
def sum_positions(arguments: Pointer[PositionSum], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    tile = task // op.blocks
    first_channel, last_channel = split_range(op.channels, task % op.blocks, op.blocks)
    sums = (stack_space(_SUMS_SPACE) + ROW_BYTES + 63) & -64  # A row for x comes first.
    share = 1.0 if op.y else 1 / op.positions
    for first in range(first_channel, last_channel, _MOST_CHANNELS):
        last = min(first + _MOST_CHANNELS, last_channel)
        pixel = op.pixel + (tile * op.channels + first) * ROW_BYTES
        size = (last - first) * ROW_BYTES
        clear(pixel, size)
        for start in range(0, op.positions, _TERMS_PER_SUBTOTAL):
            clear(sums, size)
            for position in range(start, min(start + _TERMS_PER_SUBTOTAL, op.positions)):
                _add_position(op, tile * op.positions + position, first, last, sums)
            for at in range(0, size, ROW_BYTES):
                store(pixel + at, multiply_add(load(sums + at, LANES), share, load(pixel + at, LANES)))
