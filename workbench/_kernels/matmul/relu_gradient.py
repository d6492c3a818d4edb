"""The weight gradient of a Dense layer whose ReLU is off for most samples, as it is soon after training starts."""

from typing import NamedTuple

from workbench._kernels.layers.batch_packing import copy_samples
from workbench._kernels.layers.rows import nonzero_lanes
from workbench._kernels.matmul.nonzero_lists import (
    Lists,
    add_lists,
    new_panel,
    next_width,
    transpose_rows,
)
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import Address, floats, int32s, int64s, opaque, split_range
from workbench._kernels.runtime.processor import LANES, REGISTER, ROW_BYTES
from workbench._kernels.simd.shuffles import reduce_sum
from workbench._kernels.simd.vectors import full, load

WIDTH, _TILES = (128, 1) if REGISTER == 16 else (80, 2)
"""The columns and the tiles of a panel, which about fills the first-level cache."""
_PITCH = 4 * WIDTH
_HALF_ROW = LANES // 2


class ReluWeightGradient(NamedTuple):
    """The arguments of grads = dy @ x.T. A task is a range of rows."""

    x: Address
    dy: Address
    tiles: int
    rows: int
    columns: int
    zeros: Address  # as wide as a panel
    bits: Address  # int64 for each row and tile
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
def _list_rows(op: ReluWeightGradient, first_row: int, size: int, bits: int) -> None:
    """Find the nonzeros of each row of dy, and sum the bias's gradient."""
    for index in range(size):
        for first_tile in range(0, op.tiles, 2):
            sums = full(0.0, _HALF_ROW)
            for tile in range(first_tile, min(first_tile + 2, op.tiles)):
                dy = opaque(op.dy + (tile * op.rows + first_row + index) * ROW_BYTES)
                sums = sums + load(dy, _HALF_ROW) + load(dy + 4 * _HALF_ROW, _HALF_ROW)
                int64s(bits)[tile * size + index] = nonzero_lanes(dy)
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
    panel = new_panel(next_width(op.columns, WIDTH), _PITCH)
    size = last_row - first_row
    bits = op.bits + 8 * op.tiles * first_row
    _list_rows(op, first_row, size, bits)
    column = 0
    while column < op.columns:
        count = next_width(op.columns - column, WIDTH)
        for first_tile in range(0, op.tiles, _TILES):
            tiles = min(_TILES, op.tiles - first_tile)
            dy = op.dy + (first_tile * op.rows + first_row) * ROW_BYTES
            lists = Lists(size, tiles, bits + 8 * first_tile * size, dy, op.rows * ROW_BYTES, _PITCH)
            for tile in range(first_tile, first_tile + tiles):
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
