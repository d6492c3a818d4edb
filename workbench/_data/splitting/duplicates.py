"""Finds identical samples, and tells copied rows from the repeats that a few discrete inputs produce by chance."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._data.inputs import row_chunks
from workbench._data.splitting.hashing import hash_rows

MAX_DISCRETE_PATTERNS = 200
_MAX_LEVELS = 20
_MAX_RATIO_TO_CHANCE = 4
_FIRST_COLUMNS = 4


def first_occurrences(x: Any) -> NDArray[np.intp]:
    """For each sample, the first row that is identical to it."""
    # A few measurements often tell all rows apart, and spare the reading of the others.
    is_wide = x.ndim == 2 and x.shape[1] > _FIRST_COLUMNS
    for columns in [slice(_FIRST_COLUMNS), slice(None)] if is_wide else [slice(None)]:
        hashes = np.concatenate([hash_rows(x[rows, columns], 1) for rows in row_chunks(x.shape)])
        if np.diff(np.sort(hashes)).all():
            return np.arange(len(hashes))
    _, firsts, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    return firsts[inverse]


def repeats_are_chance(x: Any, firsts: NDArray[np.intp]) -> bool:
    """Whether the samples are a few combinations of discrete values, which repeat about as often as chance has it.

    New data then consists of the same combinations, so a model has to be trained and scored on all of them.
    """
    counts = np.bincount(firsts)
    rows = np.flatnonzero(counts)
    if len(rows) > min(MAX_DISCRETE_PATTERNS, len(firsts) / 2):
        return False
    shares = counts[rows] / len(firsts)
    observed = shares @ shares
    by_chance = 1.0  # the probability that two samples are equal, if their inputs were independent
    for column in x[rows].reshape(len(rows), -1).T:
        levels, level_of = np.unique(column, return_inverse=True)
        by_chance *= np.square(np.bincount(level_of, shares)).sum()
        if observed > _MAX_RATIO_TO_CHANCE * by_chance or (len(levels) > _MAX_LEVELS and (levels % 1).any()):
            return False
    return True
