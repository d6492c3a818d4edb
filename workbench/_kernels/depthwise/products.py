"""The products of one block of one channel.

As a window slides along a block, three neighbouring taps read only seven different rows. Each is loaded once, so that
the multiplies set the pace and not the loads. `taps` and `is_full` are constants, so unused terms are compiled away.
A block that is not full is computed as if it had four positions.
"""

from typing import NamedTuple

from workbench._kernels.layers.rows import add_to
from workbench._kernels.runtime.jit import inlined
from workbench._kernels.runtime.memory import floats, int32s, opaque, prefetch
from workbench._kernels.runtime.processor import REGISTER, ROW_BYTES, STRIP
from workbench._kernels.simd.shuffles import computed_here
from workbench._kernels.simd.vectors import Vector, full, load, multiply_add

BLOCK = 5
LINK_TAPS = 3
LINK_ROWS = BLOCK + LINK_TAPS - 1
LINK_BYTES = 4 * (1 + LINK_ROWS)
"""A *link* has, as int32, the offsets in a channel's space of its first tap and of the rows that it reads.

Tap k of the link reads row k + b for position b of the block.
"""
TAP_BYTES = 8 * REGISTER
"""The space of one tap: its weight, which is 0 if it is pruned, and a register of sums.

The first of a link also has the number of taps up to its last live one.
"""
LINK_LENGTH = 4
TAP_SUMS = 4 * REGISTER

BlockSums = tuple[Vector, Vector, Vector, Vector, Vector]


class Ahead(NamedTuple):
    """Rows of a later turn. They are prefetched between the links, since a burst would hold up other loads."""

    first: int
    pitch: int
    size: int


@inlined
def prefetch_rows(ahead: Ahead, done: int, stop: int, width: int) -> int:
    """Prefetch a constant number of bytes in each of a range of the rows, and return the number that are then done."""
    while done < min(stop, ahead.size):
        row = opaque(ahead.first + done * ahead.pitch)
        for line in range(0, width, 64):
            prefetch(row + line)
        done = opaque(done + 1)
    return done


@inlined
def _row(space: int, rows: int, index: int) -> int:
    return space + int(int32s(rows)[index])


@inlined
def _add(is_used: bool, factor: Vector, x: Vector, sums: Vector) -> Vector:
    return computed_here(multiply_add(factor, x, sums)) if is_used else sums


@inlined
def _convolve_taps(sums: BlockSums, tap: int, strip: int, rows: int, taps: int, is_full: bool) -> BlockSums:
    a, b, c, d, e = sums
    left = floats(tap)[0]
    middle = floats(tap + TAP_BYTES)[0]
    right = floats(tap + 2 * TAP_BYTES)[0]
    a = _add(True, left, load(_row(strip, rows, 0), STRIP), a)
    x = load(_row(strip, rows, 1), STRIP)
    a, b = _add(taps > 1, middle, x, a), _add(True, left, x, b)
    x = load(_row(strip, rows, 2), STRIP)
    a, b, c = _add(taps > 2, right, x, a), _add(taps > 1, middle, x, b), _add(True, left, x, c)
    x = load(_row(strip, rows, 3), STRIP)
    b, c, d = _add(taps > 2, right, x, b), _add(taps > 1, middle, x, c), _add(True, left, x, d)
    x = load(_row(strip, rows, 4), STRIP)
    c, d, e = _add(taps > 2, right, x, c), _add(taps > 1, middle, x, d), _add(is_full, left, x, e)
    x = load(_row(strip, rows, 5), STRIP)
    d, e = _add(taps > 2, right, x, d), _add(is_full and taps > 1, middle, x, e)
    return a, b, c, d, _add(is_full and taps > 2, right, load(_row(strip, rows, 6), STRIP), e)


@inlined
def _convolve(space: int, at: int, links: tuple[int, int], bias: float, ahead: Ahead, is_full: bool) -> BlockSums:
    start = full(bias, STRIP)
    sums = start, start, start, start, start
    strip = opaque(space + at)
    link, end = links
    done = 0
    while link != end:
        tap = space + int32s(link)[0]
        taps = int32s(tap + LINK_LENGTH)[0]
        done = prefetch_rows(ahead, done, done + 2, 4 * STRIP)
        if taps == 3:
            sums = _convolve_taps(sums, tap, strip, link + 4, 3, is_full)
        elif taps == 2:
            sums = _convolve_taps(sums, tap, strip, link + 4, 2, is_full)
        elif taps:
            sums = _convolve_taps(sums, tap, strip, link + 4, 1, is_full)
        link = opaque(link + LINK_BYTES)
    prefetch_rows(ahead, done, ahead.size, 4 * STRIP)
    return sums


@inlined
def convolve(space: int, at: int, links: tuple[int, int], size: int, bias: float, ahead: Ahead) -> BlockSums:
    """A block's outputs for the strip of lanes from byte `at`. Each adds its terms in the order of the links."""
    return (
        _convolve(space, at, links, bias, ahead, True)
        if size == BLOCK
        else _convolve(space, at, links, bias, ahead, False)
    )


@inlined
def _correlate_taps(tap: int, space: int, rows: int, inputs: int, taps: int, is_full: bool) -> None:
    """The left, middle and right taps have three sums each, so that few multiplies wait for another."""
    starts = (
        opaque(_row(space, rows, 0)),
        opaque(_row(space, rows, 1)),
        opaque(_row(space, rows, 2)),
        opaque(_row(space, rows, 3)),
        opaque(_row(space, rows, 4)),
        opaque(_row(space, rows, 5)),
        opaque(_row(space, rows, 6)),
    )
    l0 = l1 = l2 = m0 = m1 = m2 = r0 = r1 = r2 = full(-0.0, REGISTER)
    at = 0
    while at != ROW_BYTES:
        a = load(inputs + at, REGISTER)
        l0 = multiply_add(a, load(starts[0] + at, REGISTER), l0)
        b = load(inputs + ROW_BYTES + at, REGISTER)
        dy = load(starts[1] + at, REGISTER)
        m0, l1 = multiply_add(a, dy, m0), multiply_add(b, dy, l1)
        c = load(inputs + 2 * ROW_BYTES + at, REGISTER)
        dy = load(starts[2] + at, REGISTER)
        r0, m1, l2 = multiply_add(a, dy, r0), multiply_add(b, dy, m1), multiply_add(c, dy, l2)
        d = load(inputs + 3 * ROW_BYTES + at, REGISTER)
        dy = load(starts[3] + at, REGISTER)
        r1, m2, l0 = multiply_add(b, dy, r1), multiply_add(c, dy, m2), multiply_add(d, dy, l0)
        dy = load(starts[4] + at, REGISTER)
        r2, m0 = multiply_add(c, dy, r2), multiply_add(d, dy, m0)
        later = load(starts[5] + at, REGISTER)
        r0 = multiply_add(d, later, r0)
        if is_full:
            e = load(inputs + 4 * ROW_BYTES + at, REGISTER)
            l1, m1 = multiply_add(e, dy, l1), multiply_add(e, later, m1)
            r1 = multiply_add(e, load(starts[6] + at, REGISTER), r1)
        at = opaque(at + 4 * REGISTER)
    add_to(tap + TAP_SUMS, l0 + l1 + l2)
    if taps > 1:
        add_to(tap + TAP_BYTES + TAP_SUMS, m0 + m1 + m2)
    if taps > 2:
        add_to(tap + 2 * TAP_BYTES + TAP_SUMS, r0 + r1 + r2)


@inlined
def _correlate(space: int, links: tuple[int, int], inputs: int, ahead: Ahead, is_full: bool) -> None:
    link, end = links
    done = 0
    while link != end:
        tap = space + int32s(link)[0]
        taps = int32s(tap + LINK_LENGTH)[0]
        done = prefetch_rows(ahead, done, done + 2, ROW_BYTES)
        if taps == 3:
            _correlate_taps(tap, space, link + 4, inputs, 3, is_full)
        elif taps == 2:
            _correlate_taps(tap, space, link + 4, inputs, 2, is_full)
        elif taps:
            _correlate_taps(tap, space, link + 4, inputs, 1, is_full)
        link = opaque(link + LINK_BYTES)
    prefetch_rows(ahead, done, ahead.size, ROW_BYTES)


@inlined
def correlate(space: int, links: tuple[int, int], size: int, inputs: int, ahead: Ahead) -> None:
    """Add to each tap's sums the products of the rows that it reads with a block's rows of inputs."""
    if size == BLOCK:
        _correlate(space, links, inputs, ahead, True)
    else:
        _correlate(space, links, inputs, ahead, False)
