"""The weight gradient of a Dense layer whose ReLU is off for most samples, as it is soon after training starts."""

from typing import NamedTuple

from workbench._kernels.layers.batch_packing import copy_samples
from workbench._kernels.layers.rows import nonzero_lanes
from workbench._kernels.matmul.nonzero_lists import (
    NARROW,
    TILES,
    Lists,
    add_lists,
    empty_panel,
    next_width,
    transpose_rows,
)
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import Address, floats, int32s, int64s, opaque, split_range
from workbench._kernels.runtime.processor import LANES, ROW_BYTES
from workbench._kernels.simd.shuffles import reduce_sum
from workbench._kernels.simd.vectors import full, load

_PITCH = 4 * NARROW
_HALF_ROW = LANES // 2


class ReluWeightGradient(NamedTuple):
    """The arguments of grads = dy @ x.T. A task is a range of rows."""

    x: Address
    dy: Address
    tiles: int
    rows: int
    columns: int
    zeros: Address  # as wide as a panel
    bits: Address  # int64 (row, TILES)
    grads: Address
    row_stride: int  # a multiple of PART floats
    bias_grads: Address
    sample_table: Address  # as in `PackBatch`, if x is the network's input
    # Sparse only: the live entries are then copied from `grads`
    packed: Address = None
    flat: Address = None
    segment_starts: Address = None
    panels: int = 0


@inlined
def _list_rows(op: ReluWeightGradient, first_row: int, first_tile: int, lists: Lists) -> None:
    """Find the nonzeros of each row of dy, and sum the bias's gradient."""
    for index in range(lists.size):
        sums = full(0.0, _HALF_ROW)
        for tile in range(lists.rows):
            dy = opaque(lists.values + index * ROW_BYTES + tile * lists.row_stride)
            sums = sums + load(dy, _HALF_ROW) + load(dy + 4 * _HALF_ROW, _HALF_ROW)
            int64s(lists.bits)[index * lists.rows + tile] = nonzero_lanes(dy)
        if op.bias_grads:
            bias_grad = floats(op.bias_grads + 4 * (first_row + index))
            bias_grad[0] = bias_grad[0] + reduce_sum(sums) if first_tile else reduce_sum(sums)


@inlined
def _copy_live(op: ReluWeightGradient, first_row: int, last_row: int) -> None:
    """Copy the gradients of the live weights into a sparse matrix's packed order."""
    for row in range(first_row, last_row):
        grads = floats(op.grads + row * (op.row_stride - 4 * op.columns))
        for segment in range(row, op.panels * op.rows, op.rows):
            for k in range(int32s(op.segment_starts)[segment], int32s(op.segment_starts)[segment + 1]):
                index = int32s(op.flat)[k]
                floats(op.packed)[k] = grads[index] if index >= 0 else 0.0


@Kernel
def relu_weight_gradient(arguments: Pointer[ReluWeightGradient], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    first_row, last_row = split_range(op.rows, task, tasks)
    panel = empty_panel()
    for first_tile in range(0, op.tiles, TILES):
        last_tile = min(first_tile + TILES, op.tiles)
        column = 0
        dy = op.dy + (first_tile * op.rows + first_row) * ROW_BYTES
        bits = op.bits + 8 * TILES * first_row
        lists = Lists(last_row - first_row, last_tile - first_tile, bits, dy, op.rows * ROW_BYTES, _PITCH)
        _list_rows(op, first_row, first_tile, lists)
        while column < op.columns:
            count = next_width(op.columns - column, NARROW)
            for tile in range(first_tile, last_tile):
                x = op.x + (tile * op.columns + column) * ROW_BYTES
                out = panel + (tile - first_tile) * LANES * _PITCH
                if op.sample_table:
                    copy_samples(op.sample_table, tile * LANES, LANES, column, count, out, _PITCH)
                else:
                    transpose_rows(x, ROW_BYTES, count, LANES, out, _PITCH)
            grads = op.grads + first_row * op.row_stride + 4 * column
            add_lists(lists, panel, grads, op.row_stride, 0 if first_tile else op.zeros, count)
            column += count
    _copy_live(op, first_row, last_row)
