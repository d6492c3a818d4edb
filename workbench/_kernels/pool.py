"""Pooling of (item, position, width) arrays, for any rank: the windows come as lists of positions.

An item is a sample whose width is its channels, or a tile whose width is 64 times that. A task is a range of places,
each an item and an output position. One size of vector covers the width, the last overlapping the one before it.
"""

from typing import NamedTuple

from workbench._kernels.jit import Kernel, Pointer, inlined
from workbench._kernels.memory import Address, floats, int32s, int64s, opaque, prefetch, share
from workbench._kernels.vectors import (
    Vector,
    bits_as_floats,
    lane_numbers,
    load,
    load_where,
    multiply_add,
    store,
    store_where,
    to_floats,
    where,
)

_MAXIMA, _MAXIMA_AND_INDICES, _SUMS = range(3)
_WIDEST, _WIDE, _SINGLE, _NARROW = 64, 32, 8, 4
_STREAMS = 7
_AHEAD = 1024
"""Bytes. Every member of a window moves forward through memory, in bursts too short for the prefetcher."""

_WHOLE, _MASKED_LOADS, _MASKED = range(3)
"""How a vector meets memory. One wider than the pixel stores past it, into the next place, which is written later;
masked stores are slow on some processors, and only a task's last places need them."""


class Pooling(NamedTuple):
    x: Address
    x_positions: int
    out: Address
    out_positions: int
    items: int
    width: int
    starts: Address = None  # int64: out position p draws on members[starts[p] : starts[p + 1]]
    members: Address = None  # int32
    weights: Address = None  # float32 for each member
    indices: Address = None  # int32, shaped like the pool's output
    gate: Address = None  # the pool's output: no gradient flows where it is not positive
    routed: Address = None  # one int64, which counts the gradients that found their place


@inlined
def _fetch_ahead(address: int, size: int) -> None:
    for line in range(0, 4 * size - 63, 64):
        prefetch(address + _AHEAD + line)


@inlined
def load_ahead(address: int, size: int) -> Vector:
    _fetch_ahead(address, size)
    return load(address, size)


@inlined
def _get(op: Pooling, address: int, lanes: Vector, size: int, access: int) -> Vector:
    _fetch_ahead(address, size)
    return load_where(address, lanes < (size if access == _WHOLE else op.width))


@inlined
def _put(op: Pooling, address: int, value: Vector, lanes: Vector, access: int) -> None:
    if access == _MASKED:
        store_where(address, value, lanes < op.width)
    else:
        store(address, value)


@inlined
def _maximum(
    op: Pooling, x: int, out: int, k: int, stop: int, lanes: Vector, size: int, access: int, indexed: bool
) -> None:
    members = int32s(op.members)
    best, index = _get(op, op.x + x + 4 * op.width * members[k], lanes, size, access), (lanes & 0) + members[k]
    k += 1
    while k != stop:
        value = _get(op, op.x + x + 4 * op.width * members[k], lanes, size, access)
        wins = (value > best) | (value != value)
        best, index, k = where(wins, value, best), where(wins, members[k], index), opaque(k + 1)
    _put(op, op.out + out, best, lanes, access)
    if indexed:
        _put(op, op.indices + out, bits_as_floats(index), lanes, access)


@inlined
def _weighted_sum(
    op: Pooling, x: int, out: int, k: int, stop: int, lanes: Vector, size: int, access: int, fresh: bool
) -> None:
    sums = to_floats(lanes & 0) if fresh else _get(op, op.out + out, lanes, size, access)
    while k != stop:
        value = _get(op, op.x + x + 4 * op.width * int32s(op.members)[k], lanes, size, access)
        sums, k = multiply_add(floats(op.weights)[k], value, sums), opaque(k + 1)
    _put(op, op.out + out, sums, lanes, access)


@inlined
def _pool_places(op: Pooling, work: int, place: int, last: int, lanes: Vector, size: int, access: int) -> None:
    pixel, starts = 4 * op.width, int64s(op.starts)
    x, position = place // op.out_positions * op.x_positions * pixel, place % op.out_positions
    last_at = pixel - 4 * size if access == _WHOLE else 0
    # A prefetcher cannot follow the hundreds of streams of a global pool, so a wide pixel is summed in groups.
    grouped = work == _SUMS and size == _WIDEST and pixel > 4 * size and pixel % (4 * size) == 0
    while place < last:
        start, end = starts[position], starts[position + 1]
        stop, at, fresh = min(start + _STREAMS, end) if grouped else end, 0, True
        while True:
            if work == _SUMS:
                _weighted_sum(op, x + at, place * pixel + at, start, stop, lanes, size, access, fresh)
            else:
                _maximum(op, x + at, place * pixel + at, start, stop, lanes, size, access, work == _MAXIMA_AND_INDICES)
            if at != last_at:
                at = opaque(min(at + 4 * size, last_at))
            elif stop != end:
                start, stop, at, fresh = stop, min(stop + _STREAMS, end), 0, False
            else:
                break
        place, position = opaque(place + 1), position + 1
        if position == op.out_positions:
            x, position = x + op.x_positions * pixel, 0


@inlined
def _pool(op: Pooling, work: int, task: int, tasks: int) -> None:
    first, last = share(op.items * op.out_positions, task, tasks)
    if op.width >= _WIDEST and work == _SUMS:  # The maxima have too few registers for it.
        _pool_places(op, work, first, last, lane_numbers(_WIDEST), _WIDEST, _WHOLE)
    elif op.width >= _WIDE:
        _pool_places(op, work, first, last, lane_numbers(_WIDE), _WIDE, _WHOLE)
    elif op.width >= _SINGLE:
        _pool_places(op, work, first, last, lane_numbers(_SINGLE), _SINGLE, _WHOLE)
    elif op.width > _NARROW:
        _pool_places(op, work, first, last, lane_numbers(_NARROW), _NARROW, _WHOLE)
    else:
        near_end = max(first, last - _NARROW)
        _pool_places(op, work, first, near_end, lane_numbers(_NARROW), _NARROW, _MASKED_LOADS)
        _pool_places(op, work, near_end, last, lane_numbers(_NARROW), _NARROW, _MASKED)


@Kernel
def maxima(arguments: Pointer[Pooling], task: int, tasks: int, step: int) -> None:
    _pool(arguments[0], _MAXIMA, task, tasks)


@Kernel
def maxima_and_indices(arguments: Pointer[Pooling], task: int, tasks: int, step: int) -> None:
    _pool(arguments[0], _MAXIMA_AND_INDICES, task, tasks)


@Kernel
def weighted_sums(arguments: Pointer[Pooling], task: int, tasks: int, step: int) -> None:
    """An average, or with the windows that read each position, its gradient."""
    _pool(arguments[0], _SUMS, task, tasks)
