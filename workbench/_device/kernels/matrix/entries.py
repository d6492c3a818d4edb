"""What the layouts of weights are made of: sparse entries, the constants of rows with 4-bit weights, and words."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from workbench._device.calls import Array
from workbench._device.fusion import FusedLayer
from workbench._forking import cached_property
from workbench._graph.store import Ints
from workbench._quant.four_bit import short_constants

LONGEST_ROW = 2**15 - 1
"""For the layouts that count something of a row in 16 bits."""


class Gaps(NamedTuple):
    """How a sparse layout says where a weight lies: by its distance in columns from the one before it."""

    longest: int
    """Fillers of weight 0 bridge any longer gap."""
    least: int = 1
    """The gap of a row's first column. With 1, an empty row has a filler too."""


NIBBLE_GAPS = Gaps(16)


class LiveWeights:
    """The weights that a sparse layout stores. A grouped layer has a column for every channel of each tap."""

    def __init__(self, layer: FusedLayer) -> None:
        self._node = layer.node
        self._matrix = matrix_of(layer)
        mask = layer.four_bit_mask
        self._is_live = self._matrix != 0 if mask is None else mask.reshape(self._matrix.shape)
        self._counts = self._is_live.sum(axis=1, dtype=np.int32).astype(np.int64)
        self.rows = len(self._matrix)
        self.columns = self._matrix.shape[1] * layer.node.groups

    @cached_property
    def _places(self) -> tuple[Ints, Ints]:
        """Each live weight's row, and its column."""
        rows, columns = np.divmod(np.flatnonzero(self._is_live), self._matrix.shape[1])
        groups = self._node.groups
        if groups > 1:
            group_channels = self._node.input_shape[-1] // groups
            taps, channels = np.divmod(columns, group_channels)
            columns = (taps * groups + rows // (self.rows // groups)) * group_channels + channels
        return rows, columns

    def _gaps(self, least: int) -> Ints:
        rows, columns = self._places
        gaps = columns + least
        gaps[1:] -= (columns[:-1] + least) * (rows[1:] == rows[:-1])
        return np.asarray(gaps)

    def lengths(self, form: Gaps) -> Ints:
        """The entries of each row, with its fillers."""
        lengths = self._counts
        if self.columns - lengths.min() >= form.longest:  # Or no row has zeros enough to need a filler.
            gaps = self._gaps(form.least)
            is_long = gaps > form.longest
            fillers = np.bincount(self._places[0][is_long], (gaps[is_long] - 1) // form.longest, self.rows)
            lengths = lengths + fillers.astype(np.int64)
        return np.asarray(np.maximum(lengths, form.least))

    def entries(self, form: Gaps) -> Iterator[Ints]:
        """Each row's entries, as pairs of a gap and a weight."""
        gaps = self._gaps(form.least)
        fillers = np.maximum(gaps - 1, 0) // form.longest
        table = np.tile([form.longest, 0], (len(gaps) + fillers.sum(), 1))
        live = np.column_stack([gaps - form.longest * fillers, self._matrix[self._is_live]])
        table[np.cumsum(fillers + 1) - 1] = live
        ends = np.cumsum(np.bincount(self._places[0], fillers + 1, self.rows).astype(np.int64))
        return (row if len(row) >= form.least else np.array([[1, 0]]) for row in np.split(table, ends[:-1]))


def matrix_of(layer: FusedLayer) -> np.ndarray:
    """The weights, with a row for each filter."""
    weights = layer.constants.weights
    return weights.reshape(len(weights), -1)


def four_bit_constants(layer: FusedLayer) -> tuple[int, Ints]:
    """The layer's bias shift, and a word for each row: its bias above its multiplier."""
    short = short_constants(layer.constants, layer.input_zero_points[0])
    assert short is not None
    return short.shift, (short.bias & 0xFFFF) << 16 | short.multiplier


def halfword_pairs(low: Ints, high: Ints) -> Ints:
    return np.asarray(low & 0xFFFF | (high & 0xFFFF) << 16)


def bytes_of(value: int, count: int) -> list[int]:
    """A whole number's bytes, from the lowest."""
    return list(int(value).to_bytes(count, "little"))


def words_of(values: ArrayLike) -> Ints:
    """Each four bytes as a word, from the lowest. Zeros fill the last."""
    flat = np.ravel(values).astype(np.uint8)
    return np.pad(flat, (0, -len(flat) % 4)).view("<u4").astype(np.int64)


def hex_weights(item_bytes: int, length: int, rows: Callable[[], Iterable[ArrayLike]]) -> Array:
    """An array of unsigned bytes or words, which are written in hexadecimal."""

    def text() -> Iterator[list[str]]:
        return ([f"0x{it:0{2 * item_bytes}x}" for it in np.ravel(row).tolist()] for row in rows())

    return Array("weights", f"uint{8 * item_bytes}_t", length, item_bytes, text)
