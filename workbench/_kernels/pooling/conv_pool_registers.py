"""A convolution of few inputs, as a first layer is, and a max pool of four behind it, both in registers.

Its sums are so short that storing them for the pool would take half as long again. It gives `conv_max_pool`'s bits.
"""

from typing import NamedTuple

from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import Address, floats, int32s, int64s, opaque, share, stack_space
from workbench._kernels.runtime.processor import REGISTER, ROW_BYTES
from workbench._kernels.simd.functions import at_least, floor_of
from workbench._kernels.simd.shuffles import any_lane
from workbench._kernels.simd.vectors import Four, Vector, full, full_ints, load, multiply_add, store, where

MEMBERS = 4
MOST_COLUMNS = 27
_TABLE = MEMBERS * MOST_COLUMNS


class FirstPooled(NamedTuple):
    """The arguments of `small_conv_max_pool`: some fields of `Product`, and then some of `PooledProduct`."""

    sources: Address
    taps: int
    values: Address
    row_stride: int
    columns: int
    tap_of: Address
    offset_of: Address
    bias: Address
    tiles: int
    positions: int
    rows: int
    windows: int
    members: Address
    marks: Address
    rectify: int
    out: Address
    indices: Address


@inlined
def _biases(op: FirstPooled, row: int) -> Four:
    bias = full(floats(op.bias)[row] if op.bias else 0.0, REGISTER)
    return bias, bias, bias, bias


@inlined
def _added(sums: Four, weight: float, x: Four) -> Four:
    return (
        multiply_add(weight, x[0], sums[0]),
        multiply_add(weight, x[1], sums[1]),
        multiply_add(weight, x[2], sums[2]),
        multiply_add(weight, x[3], sums[3]),
    )


@inlined
def _pool(op: FirstPooled, values: Four, marks: int, at: int) -> None:
    """Store the maximum of four positions, and their argmax if it is wanted."""
    best = values[0]
    winner = full_ints(int32s(marks)[0], REGISTER)
    for member in range(1, MEMBERS):
        wins = values[member] > best
        best = where(wins, values[member], best)
        winner = where(wins, int32s(marks)[member], winner)
    sums = values[0] + values[1] + (values[2] + values[3])
    if any_lane(sums != sums):
        for member in range(MEMBERS):
            best = where(values[member] != values[member], values[member], best)
    store(op.out + at, at_least(best, floor_of(op.rectify != 0)))
    if op.indices:
        store(op.indices + at, where(best > 0.0, winner, -1) if op.rectify else winner)


@Kernel
def first_pooled(arguments: Pointer[FirstPooled], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    table = stack_space(_TABLE)
    first, last = share(op.tiles * op.windows, task, tasks)
    for place in range(first, last):
        tile = place // op.windows
        start = place % op.windows * MEMBERS
        for member in range(MEMBERS):
            pixels = int64s(op.sources + 8 * (tile * op.positions + int32s(op.members)[start + member]) * op.taps)
            for column in range(op.columns):
                int64s(table)[MEMBERS * column + member] = (
                    pixels[int32s(op.tap_of)[column]] + int32s(op.offset_of)[column]
                )
        for pair in range(0, op.rows, 2):
            row = min(pair, op.rows - 2)
            upper = floats(op.values + row * op.row_stride)
            lower = floats(op.values + (row + 1) * op.row_stride)
            for strip in range(0, ROW_BYTES, 4 * REGISTER):
                a = _biases(op, row)
                b = _biases(op, row + 1)
                column = 0
                while column != op.columns:
                    p = int64s(table + 8 * MEMBERS * column)
                    x = (
                        load(p[0] + strip, REGISTER),
                        load(p[1] + strip, REGISTER),
                        load(p[2] + strip, REGISTER),
                        load(p[3] + strip, REGISTER),
                    )
                    a = _added(a, upper[column], x)
                    b = _added(b, lower[column], x)
                    column = opaque(column + 1)
                at = (place * op.rows + row) * ROW_BYTES + strip
                _pool(op, a, op.marks + 4 * start, at)
                _pool(op, b, op.marks + 4 * start, at + ROW_BYTES)
