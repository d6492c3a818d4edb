"""Prefetches the next band's rows a few at a time, from inside the loops that are busy multiplying.

Otherwise the cheap stages would wait for memory, and the costly ones would leave it idle.
"""

from workbench._kernels.runtime.jit import inlined
from workbench._kernels.runtime.memory import int64s, opaque, prefetch_far
from workbench._kernels.runtime.processor import ROW_BYTES

CURSOR_FIELDS = 16
"""A cursor is the next address, the end of its range, and the address of the next range. Threads each have their own,
so it fills its cache lines."""


@inlined
def start_cursor(cursor: int, ranges: int) -> None:
    """Point a cursor at a list of pairs of addresses, which ends with an empty range."""
    int64s(cursor)[0] = int64s(ranges)[0]
    int64s(cursor)[1] = int64s(ranges)[1]
    int64s(cursor)[2] = ranges + 16


@inlined
def fetch_ahead(cursor: int, rows: int) -> None:
    """Prefetch a constant number of rows, if there is a cursor. It may overshoot a range, which is harmless."""
    state = int64s(cursor)
    if cursor and state[0] < state[1]:
        for line in range(0, rows * ROW_BYTES, 64):
            prefetch_far(state[0] + line)
        state[0] += rows * ROW_BYTES
        if state[0] >= state[1]:
            start_cursor(cursor, state[2])
