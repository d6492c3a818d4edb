"""Prefetches the next band's rows a few at a time, from inside the loops that are busy multiplying.

Otherwise the cheap stages would wait for memory, and the costly ones would leave it idle.
"""

from workbench._kernels.runtime.jit import inlined
from workbench._kernels.runtime.memory import int64s, opaque, prefetch_far
from workbench._kernels.runtime.processor import ROW_BYTES

RUN_FIELDS = 3
"""A *run* is three int64: its first row's address, the bytes to the next row, and its number of rows."""
CURSOR_FIELDS = 16
"""A cursor has what is left of a run, and the address of the next. It fills its cache lines, as threads each have one."""


@inlined
def start_cursor(cursor: int, runs: int) -> None:
    """Point a cursor at a list of runs, which ends with one of no rows."""
    for index in range(RUN_FIELDS):
        int64s(cursor)[index] = int64s(runs)[index]
    int64s(cursor)[RUN_FIELDS] = runs + 8 * RUN_FIELDS


@inlined
def fetch_ahead(cursor: int, rows: int) -> None:
    """Prefetch a constant number of rows, if there is a cursor. It may overshoot a run, which is harmless."""
    if cursor and int64s(cursor)[2]:
        state = int64s(cursor)
        address = state[0]
        for _ in range(rows):
            for line in range(0, ROW_BYTES, 64):
                prefetch_far(address + line)
            address = opaque(address + state[1])
        if state[2] > rows:
            state[0] = address
            state[2] -= rows
        else:
            start_cursor(cursor, state[RUN_FIELDS])
