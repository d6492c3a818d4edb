"""A Dense layer's product from the nonzeros of x alone, such as an image's foreground or what a ReLU lets through.

Each sum gets the terms that `dense_matmul` gives it, in the same order, less those that are zero. So the two agree to
the bit, and the choice between them can follow the data.
"""

from workbench._kernels.layers.batch_packing import SKIPS_PACKING, copy_samples
from workbench._kernels.layers.rows import nonzero_lanes
from workbench._kernels.matmul.arguments import Matmul, task_bounds
from workbench._kernels.matmul.nonzero_lists import (
    PART,
    WIDEST,
    Lists,
    add_lists,
    new_panel,
    next_width,
    transpose_rows,
)
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import address_in, call_address, floats, int64s, opaque
from workbench._kernels.runtime.processor import LANES, REGISTER, ROW_BYTES
from workbench._kernels.simd.functions import clamp_min, relu_floor
from workbench._kernels.simd.shuffles import any_lane, count_bits, lane_bits, load_transposed_strided
from workbench._kernels.simd.vectors import bits_as_floats, full, load, store

_GROUP = 16
"""The number of samples that are transposed together: one cache line of each row."""
_TILES = 2
"""The tiles that share one transposition of the weights."""
_PITCH = 4 * WIDEST
_BITS_AT = _TILES * LANES * ROW_BYTES
_LIST_BYTES = _BITS_AT + 8 * _TILES * LANES
_SAMPLED_ROWS = 64


def scratch_floats(rows: int) -> int:
    """The floats of scratch memory for the lists and sums of a task with at most that many rows."""
    return _LIST_BYTES // 4 + (_TILES * LANES + 1) * (-(-rows // PART) | 1) * PART


@inlined
def _has_few_nonzeros(op: Matmul, x: int) -> bool:
    """Estimate whether x is sparse enough from some rows, at an odd stride so as not to follow an image's column."""
    rows_counted = nonzeros = 0
    for column in range(0, op.columns, op.columns // _SAMPLED_ROWS | 1):
        count = count_bits(lane_bits(load(x + column * ROW_BYTES, LANES) != 0.0))
        rows_counted = rows_counted + (count > 0 or not op.skips_zeros)
        nonzeros = nonzeros + count
    return 100 * nonzeros < op.max_density_percent * LANES * rows_counted


@inlined
def _are_finite(start: int, end: int) -> bool:
    zeros = full(0.0, PART)
    for at in range(start, end, 4 * PART):
        zeros = zeros + load(at, PART) * 0.0
    return not any_lane(zeros != 0.0)


@inlined
def _skips_input_zeros(op: Matmul, site: int, first_row: int, last_row: int) -> bool:
    """Whether to skip x's zeros. Outside training, a weight that is NaN or infinite must show even under a zero."""
    if op.sample_table and int64s(op.sample_table)[SKIPS_PACKING]:
        return True
    start = op.values + first_row * op.row_stride
    end = op.values + last_row * op.row_stride
    return _has_few_nonzeros(op, int64s(op.indirection)[site]) and (op.skips_zeros != 0 or _are_finite(start, end))


@inlined
def _list_samples(op: Matmul, site: int, column: int, count: int, lists: Lists) -> None:
    """Make a list of each sample's values in at most LANES columns."""
    for first in range(0, lists.size, _GROUP):
        values = lists.values + first * ROW_BYTES
        if op.sample_table:
            copy_samples(op.sample_table, site * LANES + first, _GROUP, column, count, values, ROW_BYTES)
        else:
            x = int64s(op.indirection)[site + first // LANES] + column * ROW_BYTES + 4 * (first % LANES)
            transpose_rows(x, ROW_BYTES, count, _GROUP, values, ROW_BYTES)
        for index in range(_GROUP):
            bits = nonzero_lanes(opaque(values + index * ROW_BYTES))
            int64s(lists.bits)[first + index] = bits & ~(-2 << count - 1)


@inlined
def _transpose_out(op: Matmul, y: int, rows: int, sums: int, stride: int) -> None:
    """Transpose the sums back into a tile, through any fused ReLU."""
    floor = relu_floor(op.fuse_relu != 0)
    for first in range(0, rows, 4):
        row = min(first, rows - 4)
        for lane in range(0, LANES, REGISTER):
            values = load_transposed_strided(opaque(sums + lane * stride + 4 * row), stride)
            at = y + row * ROW_BYTES + 4 * lane
            store(at, clamp_min(bits_as_floats(values[0]), floor))
            store(at + ROW_BYTES, clamp_min(bits_as_floats(values[1]), floor))
            store(at + 2 * ROW_BYTES, clamp_min(bits_as_floats(values[2]), floor))
            store(at + 3 * ROW_BYTES, clamp_min(bits_as_floats(values[3]), floor))


@Kernel
def sparse_input_matmul(arguments: Pointer[Matmul], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    (first_site, last_site), (first_row, last_row) = task_bounds(op, task, tasks)
    if not _skips_input_zeros(op, first_site + task % (last_site - first_site), first_row, last_row):
        call_address(op.dense_kernel, address_in(arguments), task, tasks, step)
        return
    task_scratch = op.scratch + task * op.scratch_bytes
    rows = last_row - first_row
    panel = new_panel(next_width(rows, WIDEST), _PITCH)
    biases = task_scratch + _LIST_BYTES
    all_parts = (rows + PART - 1) // PART
    stride = 4 * PART * (all_parts | 1)
    sums = biases + stride
    for row in range(PART * all_parts):
        floats(biases)[row] = floats(op.bias)[first_row + row] if op.bias and row < rows else 0.0
    for site in range(first_site, last_site, _TILES):
        lists = Lists(min(_TILES, last_site - site) * LANES, 1, task_scratch + _BITS_AT, task_scratch, 0, _PITCH)
        column = 0
        while column < op.columns:
            left = op.columns - column
            row = 0
            count = min(left, LANES if left >= LANES + PART or left <= LANES else LANES - PART)  # A part must be left.
            _list_samples(op, site, column, count, lists)
            while row < rows:
                width = next_width(rows - row, WIDEST)
                weights = op.values + (first_row + row) * op.row_stride + 4 * column
                transpose_rows(weights, op.row_stride, width, count, panel, _PITCH)
                add_lists(lists, panel, sums + 4 * row, stride, 0 if column else biases + 4 * row, width)
                row += width
            column += count
        for tile in range(lists.size // LANES):
            y = op.y + ((site + tile) * op.rows + first_row) * ROW_BYTES
            _transpose_out(op, y, rows, sums + tile * LANES * stride, stride)
