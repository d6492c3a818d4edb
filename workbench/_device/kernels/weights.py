"""The layouts of a layer's weights in flash."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from workbench._device.calls import Array, integer_array
from workbench._graph.node import Node
from workbench._graph.store import Ints

LONGEST_SPARSE_ROW = 2**15 - 1
_LONGEST_GAP = 255


class DenseWeights:
    """A byte for each weight, row after row."""

    name = "dense"

    def __init__(self, weights: NDArray[np.int8]) -> None:
        matrix = weights.reshape(len(weights), -1)
        self.rows, self.columns = matrix.shape
        self.array = integer_array("weights", "int8_t", matrix)


class SparseWeights:
    """Each row's length, and then a `SparseEntry` for each of its live weights.

    A grouped layer has a column for every channel of each tap, or with `by_tap` just one for each tap.
    """

    name = "sparse"

    def __init__(self, node: Node, weights: NDArray[np.int8], *, by_tap: bool = False) -> None:
        self._matrix = weights.reshape(len(weights), -1)
        self._is_live = self._matrix != 0
        self._groups = 1 if by_tap else node.groups
        self._group_channels = weights.shape[-1]
        self.rows = len(weights)
        self.columns = self._matrix.shape[1] * self._groups
        self.lengths = self._row_lengths()
        """The entries of each row, with its fillers."""
        self.entries = int(self.lengths.sum())
        self.nonempty_rows = int(np.count_nonzero(self.lengths))

    @property
    def array(self) -> Array:
        return Array("weights", "SparseEntry", self.entries + self.rows, 2, self._text, macros=("ROW",))

    def _row_lengths(self) -> Ints:
        counts = self._is_live.sum(axis=1, dtype=np.int32).astype(np.int64)
        if self.columns - counts.min() < _LONGEST_GAP:  # No row has zeros enough to need a filler.
            return np.asarray(counts)
        rows, gaps = self._gaps()
        is_long = gaps > _LONGEST_GAP
        return np.asarray(counts + np.bincount(rows[is_long], _fillers(gaps[is_long]), self.rows).astype(np.int64))

    def _gaps(self) -> tuple[Ints, Ints]:
        """Each live weight's row, and its distance from the one before it or from the row's start."""
        rows, columns = np.divmod(np.flatnonzero(self._is_live), self._matrix.shape[1])
        if self._groups > 1:
            taps, channels = np.divmod(columns, self._group_channels)
            groups = rows // (self.rows // self._groups)
            columns = (taps * self._groups + groups) * self._group_channels + channels
        gaps = columns.copy()
        gaps[1:] -= columns[:-1] * (rows[1:] == rows[:-1])
        return rows, gaps

    def _text(self) -> Iterator[list[str]]:
        _, gaps = self._gaps()
        fillers = _fillers(gaps)
        table = np.tile([_LONGEST_GAP, 0], (self.entries, 1))
        live = np.cumsum(fillers + 1) - 1
        table[live, 0] = gaps - _LONGEST_GAP * fillers
        table[live, 1] = self._matrix[self._is_live]
        for row in np.split(table, np.cumsum(self.lengths)[:-1]):
            yield [f"ROW({len(row)})", *(f"{{{gap}, {weight}}}" for gap, weight in row.tolist())]


def _fillers(gaps: Ints) -> Ints:
    """How many entries of weight 0 bridge each gap that is too long for a byte."""
    return np.asarray(np.maximum(gaps - 1, 0) // _LONGEST_GAP)
