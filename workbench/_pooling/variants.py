"""Chooses the variant of the pooling kernel for each position. No choice here changes a result."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from workbench._kernels.pooling.pool import SUMS, WIDEST, Variant
from workbench._pooling.calls import Part, WindowTable, cycles_of, starts_of

_NARROW = 4
# The most floats that a block may write and read, which AVX2's registers must hold.
_MOST_WRITTEN = 32
_MOST_READ = 48
_FEWEST_FLOATS_FOR_BLOCKS = 2**16
"""Each variant with blocks is compiled on first use, which an array with fewer floats to read would never repay."""


def tile_variant(operation: int) -> Variant:
    """The variant for tiles. All models share it, so a new one compiles nothing. Only sums fit the widest vectors."""
    return Variant(WIDEST if operation == SUMS else WIDEST // 2)


def by_pixel(operation: int, links: WindowTable, width: int) -> list[Part]:
    """The quickest variant that writes one pixel at a time, as a single part."""
    most_lanes = min(width, tile_variant(operation).lanes)
    sizes = [size for size in (WIDEST, WIDEST // 2, 16, 8, _NARROW) if size <= most_lanes]
    parts = [Part(links, Variant(size, whole=size == width)) for size in sizes or [width]]
    return [min(parts, key=lambda part: cycles_of(part, width))]


def fastest_parts(operation: int, links: WindowTable, items: int, width: int) -> list[Part]:
    """The quickest parts for plain arrays. Narrow pixels go in blocks, wherever the table repeats itself."""
    candidates = [by_pixel(operation, links, width)]
    if width <= _MOST_WRITTEN // 2 and items * len(links.members) * width >= _FEWEST_FLOATS_FOR_BLOCKS:
        candidates += _blocked_candidates(links, width, candidates[0][0].variant)
    return min(candidates, key=lambda parts: sum(cycles_of(part, width) for part in parts))


def _shifts(links: WindowTable) -> NDArray[np.int64]:
    """For each position, how far all its members move to the next position's, or -1 if they differ otherwise."""
    counts = np.diff(links.starts)
    members = links.members
    weights = links.weights
    position_of = np.repeat(np.arange(len(counts)), counts)
    next_of = np.minimum(np.arange(len(members)) + counts[position_of], len(members) - 1)
    moves = members[next_of].astype(np.int64) - members
    shifts = moves[np.minimum(links.starts[:-1], len(members) - 1)]
    differs = np.bincount(position_of, (moves != shifts[position_of]) | (weights[next_of] != weights), len(counts)) > 0
    changes_size = counts != np.append(counts[1:], 0)
    return np.where(differs | changes_size | (counts == 0) | (shifts < 0), -1, shifts)


def _blocked_candidates(links: WindowTable, width: int, plain: Variant) -> Iterator[list[Part]]:
    """Candidates that compute the regular positions in blocks, and the rest with the variant `plain`."""
    shifts = _shifts(links)
    moving = np.flatnonzero(shifts > 0)
    if not len(moving):
        return
    stride = _mode(shifts[moving])
    repeat = _mode(np.diff(moving)) if (shifts == 0).any() else 1
    if width > _NARROW and (stride, repeat) != (1, 1):  # The shuffles would cost what the blocks save.
        return
    sizes = [size for size in range(_MOST_WRITTEN // width, 1, -1) if size % repeat == 0]
    variants = [Variant(width, True, size, stride, repeat) for size in sizes]
    largest = []
    for most_written in (32, 16, 8):
        fitting = [
            variant for variant in variants if variant.read <= _MOST_READ and variant.block * width <= most_written
        ]
        largest += fitting[:1]
    for variant in dict.fromkeys(largest):
        if len(firsts := _block_starts(shifts, variant)):
            is_left = np.ones(len(shifts), bool)
            is_left[firsts[:, None] + np.arange(variant.block)] = False
            rest = [_part_of(links, plain, np.flatnonzero(is_left))] if is_left.any() else []
            yield [_part_of(links, variant, firsts), *rest]


def _mode(numbers: NDArray[np.int64]) -> int:
    values, counts = np.unique(numbers, return_counts=True)
    return int(values[counts.argmax()]) if len(values) else 1


def _block_starts(shifts: NDArray[np.int64], variant: Variant) -> NDArray[np.int64]:
    """The positions at which blocks begin, one after another as far as the pattern holds."""
    padded = np.append(shifts, [-1] * variant.block)
    fits = np.ones(len(shifts), bool)
    for step in range(variant.block - 1):
        fits &= padded[step : step + len(shifts)] == variant.stride * ((step + 1) % variant.repeat == 0)
    starts = np.flatnonzero(fits)
    begins_run = np.diff(starts, prepend=-variant.repeat - 1) != variant.repeat
    starts = starts[(starts - np.maximum.accumulate(starts * begins_run)) % variant.block == 0]
    return np.asarray(starts[np.diff(starts, prepend=-variant.block) >= variant.block])


def _part_of(links: WindowTable, variant: Variant, positions: NDArray[np.int64]) -> Part:
    counts = np.diff(links.starts)[positions]
    starts = starts_of(counts)
    picked = np.repeat(links.starts[positions] - starts[:-1], counts) + np.arange(starts[-1])
    return Part(WindowTable(starts, links.members[picked], links.weights[picked]), variant, positions.astype(np.int32))
