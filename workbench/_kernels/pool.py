"""Pooling of (item, position, width) arrays, for any rank: the windows come as lists of positions.

An item is a sample whose width is its channels, or a tile whose width is 64 times that. A task is a range of
(item, output position). The width is covered by wide vectors, then single registers, then masked ones.
"""

from typing import NamedTuple

from workbench._kernels.jit import Kernel, Pointer, inlined
from workbench._kernels.memory import Address, floats, int32s, int64s, share
from workbench._kernels.shuffles import total
from workbench._kernels.vectors import (
    Vector,
    bits_as_floats,
    bits_as_ints,
    lane_numbers,
    load_where,
    multiply_add,
    store_where,
    to_floats,
    where,
)

_WIDE, _SINGLE, _TAIL = 32, 8, 4
_STREAMS = 9
"""Members summed at a time. A prefetcher cannot follow the hundreds of a global pool at once."""


class Pooling(NamedTuple):
    x: Address
    x_positions: int
    out: Address
    out_positions: int
    items: int
    width: int
    starts: Address  # int64: out position p draws on members[starts[p] : starts[p + 1]]
    members: Address  # int32
    weights: Address  # float32 for each member
    indices: Address = None  # int32, shaped like the pool's output
    gate: Address = None  # the pool's output: no gradient flows where it is not positive
    routed: Address = None  # int64 for each task: how many gradients found their place


@inlined
def _zeros(lanes: Vector) -> Vector:
    return to_floats(lanes & 0)


@inlined
def _maximum(op: Pooling, x: int, out: int, start: int, stop: int, lanes: Vector, count: int) -> None:
    mask, members = lanes < count, int32s(op.members)
    best, index = load_where(op.x + x + 4 * members[start] * op.width, mask), (lanes & 0) + members[start]
    for k in range(start + 1, stop):
        value = load_where(op.x + x + 4 * members[k] * op.width, mask)
        wins = (value > best) | (value != value)
        best, index = where(wins, value, best), where(wins, members[k], index)
    store_where(op.out + out, best, mask)
    if op.indices:
        store_where(op.indices + out, bits_as_floats(index), mask)


@inlined
def _weighted_sum(op: Pooling, x: int, out: int, start: int, stop: int, fresh: bool, lanes: Vector, count: int) -> None:
    mask = lanes < count
    sums = _zeros(lanes) if fresh else load_where(op.out + out, mask)
    for k in range(start, stop):
        sums = multiply_add(
            floats(op.weights)[k], load_where(op.x + x + 4 * int32s(op.members)[k] * op.width, mask), sums
        )
    store_where(op.out + out, sums, mask)


@inlined
def _routed_sum(op: Pooling, x: int, out: int, start: int, stop: int, position: int, lanes: Vector, count: int) -> int:
    mask, sums, found = lanes < count, _zeros(lanes), lanes & 0
    for k in range(start, stop):
        at = x + 4 * int32s(op.members)[k] * op.width
        chosen = (bits_as_ints(load_where(op.indices + at, mask)) == position) & mask
        grad = where(chosen, load_where(op.x + at, mask), 0.0)
        if op.gate:
            grad = where(load_where(op.gate + at, mask) > 0.0, grad, 0.0)
        sums, found = sums + grad, where(chosen, found + 1, found)
    store_where(op.out + out, sums, mask)
    routed: int = total(found) if op.routed else 0
    return routed


@inlined
def _spans(op: Pooling) -> tuple[int, int, int]:
    """Where, in bytes, the wide vectors end, then the single ones, then the width."""
    return 4 * (op.width & -_WIDE), 4 * (op.width & -_SINGLE), 4 * op.width


@inlined
def _next_place(op: Pooling, x: int, position: int) -> tuple[int, int]:
    if position + 1 < op.out_positions:
        return x, position + 1
    return x + 4 * op.x_positions * op.width, 0


@inlined
def _first_place(op: Pooling, place: int) -> tuple[int, int]:
    """The offset of the item in x, and the output position."""
    return place // op.out_positions * 4 * op.x_positions * op.width, place % op.out_positions


@Kernel
def maxima(arguments: Pointer[Pooling], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    first, last = share(op.items * op.out_positions, task, tasks)
    (x, position), (wide, single, end) = _first_place(op, first), _spans(op)
    for place in range(first, last):
        start, stop, out = int64s(op.starts)[position], int64s(op.starts)[position + 1], place * end
        for at in range(0, wide, 4 * _WIDE):
            _maximum(op, x + at, out + at, start, stop, lane_numbers(_WIDE), _WIDE)
        for at in range(wide, single, 4 * _SINGLE):
            _maximum(op, x + at, out + at, start, stop, lane_numbers(_SINGLE), _SINGLE)
        for at in range(single, end, 4 * _TAIL):
            _maximum(op, x + at, out + at, start, stop, lane_numbers(_TAIL), (end - at) // 4)
        x, position = _next_place(op, x, position)


@Kernel
def weighted_sums(arguments: Pointer[Pooling], task: int, tasks: int, step: int) -> None:
    """An average, or with the windows that read each position, its gradient."""
    op = arguments[0]
    first, last = share(op.items * op.out_positions, task, tasks)
    (x, position), (wide, single, end) = _first_place(op, first), _spans(op)
    for place in range(first, last):
        start, window_end, out = int64s(op.starts)[position], int64s(op.starts)[position + 1], place * end
        fresh = True
        while fresh or start < window_end:
            stop = min(start + _STREAMS, window_end)
            for at in range(0, wide, 4 * _WIDE):
                _weighted_sum(op, x + at, out + at, start, stop, fresh, lane_numbers(_WIDE), _WIDE)
            for at in range(wide, single, 4 * _SINGLE):
                _weighted_sum(op, x + at, out + at, start, stop, fresh, lane_numbers(_SINGLE), _SINGLE)
            for at in range(single, end, 4 * _TAIL):
                _weighted_sum(op, x + at, out + at, start, stop, fresh, lane_numbers(_TAIL), (end - at) // 4)
            start, fresh = stop, False
        x, position = _next_place(op, x, position)


@Kernel
def route_to_maxima(arguments: Pointer[Pooling], task: int, tasks: int, step: int) -> None:
    """Each input asks the windows that hold it whether it won. Indices are only compared, never followed."""
    op = arguments[0]
    first, last = share(op.items * op.out_positions, task, tasks)
    (x, position), (wide, single, end) = _first_place(op, first), _spans(op)
    routed = 0
    for place in range(first, last):
        start, stop, out = int64s(op.starts)[position], int64s(op.starts)[position + 1], place * end
        for at in range(0, wide, 4 * _WIDE):
            routed += _routed_sum(op, x + at, out + at, start, stop, position, lane_numbers(_WIDE), _WIDE)
        for at in range(wide, single, 4 * _SINGLE):
            routed += _routed_sum(op, x + at, out + at, start, stop, position, lane_numbers(_SINGLE), _SINGLE)
        for at in range(single, end, 4 * _TAIL):
            routed += _routed_sum(op, x + at, out + at, start, stop, position, lane_numbers(_TAIL), (end - at) // 4)
        x, position = _next_place(op, x, position)
    if op.routed:
        int64s(op.routed)[task] = routed
