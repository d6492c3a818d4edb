"""Moves, joins and broadcasts, forward and backward: each row of a tile's output is a sum over rows that tables name.

A row is one value of all 64 samples, so looking it up costs little beside copying it.
"""

from typing import NamedTuple

from workbench._kernels.runtime.jit import Kernel, Pointer
from workbench._kernels.runtime.memory import Address, int32s, int64s, opaque, split_range
from workbench._kernels.runtime.processor import LANES, ROW_BYTES
from workbench._kernels.simd.functions import clamp_min, relu_floor
from workbench._kernels.simd.vectors import full, load, store, where

_TERMS_PER_SUBTOTAL = 256  # one long sum of like terms would drift


class RowSums(NamedTuple):
    """The arguments of `sum_rows`. A task is a range of rows.

    out[targets[r]] is the sum of x[x_of[k]] for k from starts[r] up to starts[r + 1].
    """

    tiles: int
    rows: int
    starts: Address  # int64
    targets: Address  # int32, like x_of and y_of
    out: Address
    out_rows: int  # of a tile, like x_rows and y_rows
    x: Address
    x_rows: int
    x_of: Address
    y: Address = None  # if given, each term is multiplied by y[y_of[k]]
    y_rows: int = 0
    y_of: Address = None
    adds: int = False  # add y instead
    fuse_relu: int = False
    relu_output: Address = None


@Kernel
def sum_rows(arguments: Pointer[RowSums], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    starts = int64s(op.starts)
    x_of = int32s(op.x_of)
    y_of = int32s(op.y_of)
    floor = relu_floor(op.fuse_relu != 0)
    first, last = split_range(op.tiles * op.rows, task, tasks)
    for tile in range(first // op.rows, -(-last // op.rows)):
        x = op.x + tile * op.x_rows * ROW_BYTES
        y = op.y + tile * op.y_rows * ROW_BYTES
        for row in range(max(0, first - tile * op.rows), min(op.rows, last - tile * op.rows)):
            sums = full(0.0, LANES)
            k = starts[row]
            end = starts[row + 1]
            while k < end:
                subtotal = full(0.0, LANES)
                stop = min(end, k + _TERMS_PER_SUBTOTAL)
                while k != stop:
                    term = load(x + x_of[k] * ROW_BYTES, LANES)
                    if op.y:
                        other = load(y + y_of[k] * ROW_BYTES, LANES)
                        term = term + other if op.adds else term * other
                    subtotal = subtotal + term
                    k = opaque(k + 1)
                sums = sums + subtotal
            at = (tile * op.out_rows + int32s(op.targets)[row]) * ROW_BYTES
            if op.relu_output:
                sums = where(load(op.relu_output + at, LANES) > 0.0, sums, 0.0)
            store(op.out + at, clamp_min(sums, floor))
