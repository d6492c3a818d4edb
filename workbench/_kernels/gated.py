"""The weight gradient of a Dense layer whose ReLU is off for most samples, as it is soon after training starts."""

from typing import NamedTuple

from workbench._kernels.jit import Kernel, Pointer, inlined
from workbench._kernels.memory import Address, floats, int32s, int64s, opaque, prefetch, share, stack_space
from workbench._kernels.nonzeros import SIFTED, append_nonzeros, turn
from workbench._kernels.processor import LANES, REGISTER, ROW_BYTES
from workbench._kernels.shuffles import total
from workbench._kernels.vectors import full, lane_numbers, load, load_where, multiply_add, store, store_where

_TILES = 2
_PART = 16
_PANEL = 3 * _PART
"""Columns. For two tiles they take 24 KB, and stay in the first-level cache while the lists pass through it."""
_PANEL_BYTES = 4 * _PANEL
_GAP = 4 * (_TILES * LANES + SIFTED)
LIST_FLOATS = 2 * _GAP // 4
_PANEL_SPACE = (_TILES * LANES * _PANEL_BYTES + 64) // 8


class GatedGradient(NamedTuple):
    """grads = dy @ x.T. A task is a range of rows."""

    x: Address
    dy: Address
    tiles: int
    rows: int
    columns: int
    siftings: Address
    lists: Address  # LIST_FLOATS for each row
    ends: Address  # int64 for each row
    grads: Address
    row_stride: int
    bias_grads: Address
    # Sparse only: the live entries are then copied from `grads`
    packed: Address = None
    flat: Address = None
    starts: Address = None
    panels: int = 0


@inlined
def _list_rows(op: GatedGradient, first_row: int, last_row: int, first_tile: int, last_tile: int) -> None:
    for row in range(first_row, last_row):
        end, sums, places = op.lists + 2 * _GAP * row, full(0.0, SIFTED), lane_numbers(SIFTED) * _PANEL_BYTES
        for tile in range(first_tile, last_tile):
            for part in range(0, ROW_BYTES, 4 * SIFTED):
                dy = load(op.dy + (tile * op.rows + row) * ROW_BYTES + part, SIFTED)
                end = append_nonzeros(op.siftings, dy, places, end, _GAP)
                sums, places = sums + dy, places + SIFTED * _PANEL_BYTES
        int64s(op.ends)[row] = end
        if op.bias_grads:
            floats(op.bias_grads)[row] = floats(op.bias_grads)[row] + total(sums) if first_tile else total(sums)


@inlined
def _turn_panel(op: GatedGradient, column: int, first_tile: int, last_tile: int, table: int, panel: int) -> None:
    for tile in range(first_tile, last_tile):
        for part in range(0, min(_PANEL, op.columns - column), REGISTER):
            for index in range(REGISTER):
                feature = min(column + part + index, op.columns - 1)
                int64s(table)[index] = op.x + (tile * op.columns + feature) * ROW_BYTES
            turn(table, 0, LANES, panel + (tile - first_tile) * LANES * _PANEL_BYTES + 4 * part, _PANEL_BYTES)


@inlined
def _whole_panel(op: GatedGradient, first_row: int, last_row: int, panel: int, grads: int, fresh: bool) -> None:
    for row in range(first_row, last_row):
        k, end, out = op.lists + 2 * _GAP * row, int64s(op.ends)[row], grads + row * op.row_stride
        prefetch(out + op.row_stride)
        prefetch(out + op.row_stride + 64)
        prefetch(out + op.row_stride + 128)
        a = b = c = full(0.0, _PART)
        if not fresh:
            a, b, c = load(out, _PART), load(out + 4 * _PART, _PART), load(out + 8 * _PART, _PART)
        while k != end:
            grad, x = floats(k)[0], panel + int32s(k + _GAP)[0]
            a, b = multiply_add(grad, load(x, _PART), a), multiply_add(grad, load(x + 4 * _PART, _PART), b)
            c, k = multiply_add(grad, load(x + 8 * _PART, _PART), c), opaque(k + 4)
        store(out, a)
        store(out + 4 * _PART, b)
        store(out + 8 * _PART, c)


@inlined
def _last_columns(op: GatedGradient, first: int, last: int, panel: int, grads: int, count: int, fresh: bool) -> None:
    mine = lane_numbers(_PART) < count
    for row in range(first, last):
        k, end, out = op.lists + 2 * _GAP * row, int64s(op.ends)[row], grads + row * op.row_stride
        sums = full(0.0, _PART) if fresh else load_where(out, mine)
        while k != end:
            sums, k = multiply_add(floats(k)[0], load(panel + int32s(k + _GAP)[0], _PART), sums), opaque(k + 4)
        if count >= _PART:
            store(out, sums)
        else:
            store_where(out, sums, mine)


@Kernel
def gated_weight_gradient(arguments: Pointer[GatedGradient], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    first_row, last_row = share(op.rows, task, tasks)
    table, panel = stack_space(REGISTER), (stack_space(_PANEL_SPACE) + 63) & -64
    for first_tile in range(0, op.tiles, _TILES):
        last_tile, fresh = min(first_tile + _TILES, op.tiles), first_tile == 0
        _list_rows(op, first_row, last_row, first_tile, last_tile)
        for column in range(0, op.columns, _PANEL):
            _turn_panel(op, column, first_tile, last_tile, table, panel)
            grads, count = op.grads + 4 * column, op.columns - column
            if count >= _PANEL:
                _whole_panel(op, first_row, last_row, panel, grads, fresh)
            else:
                for part in range(0, count, _PART):
                    _last_columns(op, first_row, last_row, panel + 4 * part, grads + 4 * part, count - part, fresh)
    for segment in range(0, op.panels * op.rows, op.rows):
        for k in range(int32s(op.starts)[segment + first_row], int32s(op.starts)[segment + last_row]):
            index = int32s(op.flat)[k]
            floats(op.packed)[k] = floats(op.grads)[index] if index >= 0 else 0.0
