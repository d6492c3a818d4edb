"""Between a layer's array and the list of its live entries, in pieces: all their positions would take 8 bytes each."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._graph.store import Marks

Positions = NDArray[np.intp]

PIECE = 1 << 18


def _pieces(mask: Marks) -> Iterator[tuple[slice, Positions, slice]]:
    """Some rows, the flat positions of the live entries within those rows, and their places among all live entries."""
    rows = max(1, PIECE // mask[0].size)
    done = 0
    for first in range(0, len(mask), rows):
        positions = np.flatnonzero(mask[first : first + rows])
        yield slice(first, first + rows), positions, slice(done, done := done + len(positions))


def live_entries(values: NDArray[Any], mask: Marks) -> NDArray[Any]:
    """`values[mask]`, several times sooner."""
    entries = np.empty(np.count_nonzero(mask), values.dtype)
    for rows, positions, places in _pieces(mask):
        entries[places] = values[rows].take(positions)
    return entries


def without(mask: Marks, among: Marks, chosen: Marks) -> Marks:
    """A copy of the mask. `chosen` says for each live entry that `among` marks whether it is to be pruned."""
    thinner = mask.copy()
    for rows, positions, places in _pieces(among):
        thinner[rows].reshape(-1)[positions] = ~chosen[places]
    return thinner
