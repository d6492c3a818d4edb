"""Chooses the variant of the pooling kernel for each position. No choice here changes a result."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from workbench._kernels.pooling.pool import SUMS, WIDEST, Form
from workbench._pooling.calls import Links, Part, cycles_of, starts_of

_NARROW = 4
# The most floats that a block may write and read, which AVX2's registers must hold.
_MOST_WRITTEN = 32
_MOST_READ = 48
_WORTH_A_KERNEL = 2**16
"""Each variant with blocks is compiled on first use, which an array with fewer floats to read would never repay."""


def tile_form(work: int) -> Form:
    """The variant for tiles. All models share it, so a new one compiles nothing. Only sums fit the widest vectors."""
    return Form(WIDEST if work == SUMS else WIDEST // 2)


def by_pixel(work: int, links: Links, width: int) -> list[Part]:
    """The quickest variant that writes one pixel at a time, as a single part."""
    sizes = [size for size in (WIDEST, WIDEST // 2, 16, 8, _NARROW) if size <= min(width, tile_form(work).lanes)]
    parts = [Part(links, Form(size, whole=size == width)) for size in sizes or [width]]
    return [min(parts, key=lambda part: cycles_of(part, width))]


def fitted_parts(work: int, links: Links, items: int, width: int) -> list[Part]:
    """The quickest parts for plain arrays. Narrow pixels go in blocks, wherever the table repeats itself."""
    ways = [by_pixel(work, links, width)]
    if width <= _MOST_WRITTEN // 2 and items * len(links.members) * width >= _WORTH_A_KERNEL:
        ways += _ways_in_blocks(links, width, ways[0][0].form)
    return min(ways, key=lambda parts: sum(cycles_of(part, width) for part in parts))


def _shifts(links: Links) -> NDArray[np.int64]:
    """For each position, how far all its members move to the next position's, or -1 if they differ otherwise."""
    counts = np.diff(links.starts)
    members = links.members
    weights = links.weights
    own = np.repeat(np.arange(len(counts)), counts)
    next_of = np.minimum(np.arange(len(members)) + counts[own], len(members) - 1)
    moves = members[next_of].astype(np.int64) - members
    shifts = moves[np.minimum(links.starts[:-1], len(members) - 1)]
    differs = np.bincount(own, (moves != shifts[own]) | (weights[next_of] != weights), len(counts)) > 0
    changes_size = counts != np.append(counts[1:], 0)
    return np.where(differs | changes_size | (counts == 0) | (shifts < 0), -1, shifts)


def _ways_in_blocks(links: Links, width: int, plain: Form) -> Iterator[list[Part]]:
    """Candidates that compute the regular positions in blocks, and the rest with the variant `plain`."""
    shifts = _shifts(links)
    moving = np.flatnonzero(shifts > 0)
    if not len(moving):
        return
    stride = _commonest(shifts[moving])
    repeat = _commonest(np.diff(moving)) if (shifts == 0).any() else 1
    if width > _NARROW and (stride, repeat) != (1, 1):  # The shuffles would cost what the blocks save.
        return
    sizes = [size for size in range(_MOST_WRITTEN // width, 1, -1) if size % repeat == 0]
    forms = [Form(width, True, size, stride, repeat) for size in sizes]
    largest = []
    for most_written in (32, 16, 8):
        fitting = [form for form in forms if form.read <= _MOST_READ and form.block * width <= most_written]
        largest += fitting[:1]
    for form in dict.fromkeys(largest):
        if len(firsts := _block_starts(shifts, form)):
            is_left = np.ones(len(shifts), bool)
            is_left[firsts[:, None] + np.arange(form.block)] = False
            rest = [_part_of(links, plain, np.flatnonzero(is_left))] if is_left.any() else []
            yield [_part_of(links, form, firsts), *rest]


def _commonest(numbers: NDArray[np.int64]) -> int:
    values, counts = np.unique(numbers, return_counts=True)
    return int(values[counts.argmax()]) if len(values) else 1


def _block_starts(shifts: NDArray[np.int64], form: Form) -> NDArray[np.int64]:
    """The positions at which blocks begin, one after another as far as the pattern holds."""
    padded = np.append(shifts, [-1] * form.block)
    fits = np.ones(len(shifts), bool)
    for step in range(form.block - 1):
        fits &= padded[step : step + len(shifts)] == form.stride * ((step + 1) % form.repeat == 0)
    starts = np.flatnonzero(fits)
    begins_run = np.diff(starts, prepend=-form.repeat - 1) != form.repeat
    starts = starts[(starts - np.maximum.accumulate(starts * begins_run)) % form.block == 0]
    return np.asarray(starts[np.diff(starts, prepend=-form.block) >= form.block])


def _part_of(links: Links, form: Form, positions: NDArray[np.int64]) -> Part:
    counts = np.diff(links.starts)[positions]
    starts = starts_of(counts)
    picked = np.repeat(links.starts[positions] - starts[:-1], counts) + np.arange(starts[-1])
    return Part(Links(starts, links.members[picked], links.weights[picked]), form, positions.astype(np.int32))
