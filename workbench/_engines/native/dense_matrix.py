"""Weights stored densely, with zeros where they are pruned."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._engines.native.fusion import FEWEST_COLUMNS
from workbench._engines.native.geometry import ConvGeometry
from workbench._engines.native.packed import Fields, Matrix
from workbench._graph.shapes import round_up
from workbench._graph.store import Floats
from workbench._kernels.matmul import dense
from workbench._kernels.matmul.arguments import Matmul
from workbench._kernels.matmul.nonzero_lists import PART
from workbench._kernels.runtime.processor import ROW_BYTES


class DenseMatrix(Matrix):
    matmul = dense.dense_matmul
    weight_gradient = dense.dense_weight_gradient
    chunk = 4

    def __init__(self, geometry: ConvGeometry, mask: NDArray[np.bool_], alive: int, min_alive: int) -> None:
        # Rows a power of two apart would all fall into the same few sets of a cache.
        self._pitch = round_up(geometry.columns, PART if geometry.columns >= FEWEST_COLUMNS else 4)
        self._pitch += 16 * (self._pitch % 128 == 0)
        super().__init__(geometry, mask, geometry.rows * self._pitch, alive, min_alive)
        self.flat = np.full(self.capacity, -1, np.int32)
        np.copyto(self._grid(self.flat), self._rows(np.arange(mask.size, dtype=np.int32)), where=self._rows(mask))

    def _grid(self, packed: NDArray[Any]) -> NDArray[Any]:
        """A view of a packed array as (row, column), without the padding."""
        rows = packed[..., : self.entries].reshape(*packed.shape[:-1], self.geometry.rows, self._pitch)
        return rows[..., : self.geometry.columns]

    def _rows(self, array: NDArray[Any]) -> NDArray[Any]:
        return array.reshape(self.geometry.rows, self.geometry.columns)

    def _pack(self, array: NDArray[Any], packed: Floats) -> None:
        self._grid(packed)[...] = self._rows(array if self.alive == self.mask.size else np.where(self.mask, array, 0))

    def unpack(self, packed: Floats) -> Floats:
        return self._grid(packed).copy().reshape(*packed.shape[:-1], *self.mask.shape)

    def _columns(self, channels: int) -> Fields:
        """The tables for columns that run over the taps and then `channels`. The last is repeated to fill a vector."""
        count = self.geometry.taps * channels
        tap, channel = np.divmod(np.minimum(np.arange(count + 3, dtype=np.int32), count - 1), channels)
        return {"columns": count, "tap_of": tap, "offset_of": channel * ROW_BYTES}

    def product_prefetches(self, matmul: Matmul) -> float:
        return math.ceil(matmul.rows / 6) * math.ceil(matmul.columns / dense.PANEL)

    def gradient_prefetches(self) -> float:
        return math.ceil(self.geometry.rows / 3) * self.geometry.columns / dense.GRADIENT_PANEL

    def gradient(self) -> Fields:
        return self._columns(self.geometry.channels) | {"row_stride": 4 * self._pitch}

    def full_gradient(self, packed: Floats) -> Fields:
        return {"grads": packed, "row_stride": 4 * self._pitch}

    def forward(self) -> Fields:
        weight_of = np.arange(self.geometry.columns, dtype=np.int64)
        return self.gradient() | {"values": self.values, "weight_of": weight_of, "tap_columns": self.geometry.channels}

    def backward(self) -> Fields:
        geometry = self.geometry
        starts = np.add.outer(np.arange(geometry.taps) * geometry.channels, np.arange(geometry.rows) * self._pitch)
        return self._columns(geometry.rows) | {
            "tap_columns": geometry.rows,
            "values": self.values,
            "weight_of": starts.astype(np.int64),
            "row_stride": 4,
        }
