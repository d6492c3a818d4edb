"""Gathers and prunes a layer's live entries in chunks, since a list of all their positions takes 8 bytes each."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._graph.store import Bools

Positions = NDArray[np.intp]

PIECE = 1 << 18


def _chunks(mask: Bools) -> Iterator[tuple[slice, Positions, slice]]:
    """For each chunk: its rows, its live entries' flat positions in those rows, and their range among all live ones."""
    rows = max(1, PIECE // mask[0].size)
    done = 0
    for first in range(0, len(mask), rows):
        positions = np.flatnonzero(mask[first : first + rows])
        yield slice(first, first + rows), positions, slice(done, done + len(positions))
        done += len(positions)


def live_entries(values: NDArray[Any], mask: Bools) -> NDArray[Any]:
    """The same as `values[mask]`, several times faster."""
    entries = np.empty(np.count_nonzero(mask), values.dtype)
    for rows, positions, places in _chunks(mask):
        entries[places] = values[rows].take(positions)
    return entries


def with_pruned(mask: Bools, candidates: Bools, chosen: Bools) -> Bools:
    """A copy of the mask with more weights pruned. `chosen` has an entry for each of the `candidates`."""
    pruned_mask = mask.copy()
    for rows, positions, places in _chunks(candidates):
        pruned_mask[rows].reshape(-1)[positions] = ~chosen[places]
    return pruned_mask
