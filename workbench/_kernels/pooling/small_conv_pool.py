"""A convolution of few inputs, as a first layer is, and a max pool of four behind it, both in registers.

Its sums are so short that storing them for the pool would take half as long again. It gives `conv_max_pool`'s bits.
"""

from typing import NamedTuple

from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import Address, floats, int32s, int64s, opaque, split_range, stack_space
from workbench._kernels.runtime.processor import REGISTER, ROW_BYTES
from workbench._kernels.simd.functions import clamp_min, relu_floor
from workbench._kernels.simd.shuffles import any_lane
from workbench._kernels.simd.vectors import FourVectors, full, full_ints, load, multiply_add, store, where

MEMBERS = 4
MOST_COLUMNS = 27
_TABLE = MEMBERS * MOST_COLUMNS


class SmallConvMaxPool(NamedTuple):
    """The arguments of `small_conv_max_pool`: some fields of `Matmul`, and then some of `ConvMaxPool`."""

    indirection: Address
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
    argmax_codes: Address
    fuse_relu: int
    out: Address
    indices: Address


@inlined
def _biases(op: SmallConvMaxPool, row: int) -> FourVectors:
    bias = full(floats(op.bias)[row] if op.bias else 0.0, REGISTER)
    return bias, bias, bias, bias


@inlined
def _multiply_add_four(sums: FourVectors, weight: float, x: FourVectors) -> FourVectors:
    return (
        multiply_add(weight, x[0], sums[0]),
        multiply_add(weight, x[1], sums[1]),
        multiply_add(weight, x[2], sums[2]),
        multiply_add(weight, x[3], sums[3]),
    )


@inlined
def _pool(op: SmallConvMaxPool, values: FourVectors, argmax_codes: int, at: int) -> None:
    """Store the maximum of four positions, and their argmax if it is wanted."""
    best = values[0]
    argmax = full_ints(int32s(argmax_codes)[0], REGISTER)
    for member in range(1, MEMBERS):
        is_greater = values[member] > best
        best = where(is_greater, values[member], best)
        argmax = where(is_greater, int32s(argmax_codes)[member], argmax)
    sums = values[0] + values[1] + (values[2] + values[3])
    if any_lane(sums != sums):
        for member in range(MEMBERS):
            best = where(values[member] != values[member], values[member], best)
    store(op.out + at, clamp_min(best, relu_floor(op.fuse_relu != 0)))
    if op.indices:
        store(op.indices + at, where(best > 0.0, argmax, -1) if op.fuse_relu else argmax)


@Kernel
def small_conv_max_pool(arguments: Pointer[SmallConvMaxPool], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    table = stack_space(_TABLE)
    first, last = split_range(op.tiles * op.windows, task, tasks)
    for output in range(first, last):
        tile = output // op.windows
        start = output % op.windows * MEMBERS
        for member in range(MEMBERS):
            pixels = int64s(op.indirection + 8 * (tile * op.positions + int32s(op.members)[start + member]) * op.taps)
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
                    a = _multiply_add_four(a, upper[column], x)
                    b = _multiply_add_four(b, lower[column], x)
                    column = opaque(column + 1)
                at = (output * op.rows + row) * ROW_BYTES + strip
                _pool(op, a, op.argmax_codes + 4 * start, at)
                _pool(op, b, op.argmax_codes + 4 * start, at + ROW_BYTES)
