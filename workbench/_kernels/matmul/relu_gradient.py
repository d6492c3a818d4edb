"""The weight gradient of a Dense layer whose ReLU is off for most samples, as it is soon after training starts."""

from typing import NamedTuple

from workbench._kernels.layers.batch_packing import copy_samples
from workbench._kernels.matmul.nonzero_lists import (
    PITCH,
    RUN,
    TILES,
    Lists,
    add_lists,
    append,
    empty_panel,
    lists_in,
    next_width,
    transpose_rows,
)
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import Address, floats, int32s, int64s, split_range
from workbench._kernels.runtime.processor import LANES, ROW_BYTES
from workbench._kernels.simd.shuffles import reduce_sum
from workbench._kernels.simd.vectors import full, load


class ReluWeightGradient(NamedTuple):
    """The arguments of grads = dy @ x.T. A task is a range of rows."""

    x: Address
    dy: Address
    tiles: int
    rows: int
    columns: int
    compress_table: Address
    zeros: Address  # as wide as a panel
    scratch: Address
    scratch_bytes: int  # for each task: a list for each of its rows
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
def _compress_rows(op: ReluWeightGradient, first_row: int, first_tile: int, last_tile: int, lists: Lists) -> None:
    """Compress each row of dy into a list, and sum the bias's gradient."""
    end = 0
    for row in range(first_row, first_row + lists.size):
        sums = full(0.0, RUN)
        for tile in range(first_tile, last_tile):
            for lane in range(0, LANES, RUN):
                dy = op.dy + (tile * op.rows + row) * ROW_BYTES + 4 * lane
                sums = sums + load(dy, RUN)
                end = append(op.compress_table, lists, end, dy, (tile - first_tile) * LANES + lane)
        int64s(lists.starts)[row - first_row + 1] = end
        if op.bias_grads:
            bias_grads = floats(op.bias_grads)
            bias_grads[row] = bias_grads[row] + reduce_sum(sums) if first_tile else reduce_sum(sums)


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
    lists = lists_in(op.scratch + task * op.scratch_bytes, last_row - first_row)
    for first_tile in range(0, op.tiles, TILES):
        last_tile = min(first_tile + TILES, op.tiles)
        column = 0
        _compress_rows(op, first_row, first_tile, last_tile, lists)
        while column < op.columns:
            count = next_width(op.columns - column)
            for tile in range(first_tile, last_tile):
                x = op.x + (tile * op.columns + column) * ROW_BYTES
                out = panel + (tile - first_tile) * LANES * PITCH
                if op.sample_table:
                    copy_samples(op.sample_table, tile * LANES, LANES, column, count, out, PITCH)
                else:
                    transpose_rows(x, ROW_BYTES, count, LANES, out, PITCH)
            grads = op.grads + first_row * op.row_stride + 4 * column
            add_lists(lists, panel, grads, op.row_stride, 0 if first_tile else op.zeros, count)
            column += count
    _copy_live(op, first_row, last_row)
