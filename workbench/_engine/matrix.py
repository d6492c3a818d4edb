"""The packed weights of a Dense or Conv layer, and the choice of their layout."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._engine.packed import Floats, Packed, round_up
from workbench._engine.wiring import Wiring
from workbench._kernels import dense, sparse
from workbench._kernels.buffers import zeros
from workbench._kernels.jit import Kernel
from workbench._kernels.linear import Product, WeightGradient
from workbench._kernels.processor import HAS_AVX512, ROW_BYTES

_DENSE_FROM = 0.35 if HAS_AVX512 else 0.6
"""The density from which multiplying by the zeros is quicker than skipping them."""

_PANELS = ((0.1, 96), (0.0, 1024))
"""(lowest density, columns in a panel). A panel that fits the first-level cache pays while a row has several
weights in it; below that, one that fits the second."""

Fields = dict[str, Any]


class Matrix(Packed):
    """`forward`, `backward` and `gradient` are the fields that this layout gives to the kernels' arguments."""

    product: Kernel[Product]
    weight_gradient: Kernel[WeightGradient]
    chunk: int

    def __init__(self, wiring: Wiring, mask: NDArray[np.bool_], entries: int, alive: int, fewest: int) -> None:
        super().__init__(entries, alive)
        self.wiring, self.mask = wiring, mask
        self.fewest = fewest
        """With fewer weights alive, another layout is due."""

    def forward(self) -> Fields:
        raise NotImplementedError

    def backward(self) -> Fields:
        raise NotImplementedError

    def gradient(self) -> Fields:
        raise NotImplementedError

    def repacking(self) -> Fields:
        return {}


class DenseMatrix(Matrix):
    product, weight_gradient = dense.dense_product, dense.dense_weight_gradient
    chunk = 4

    def __init__(self, wiring: Wiring, mask: NDArray[np.bool_], alive: int, fewest: int) -> None:
        # Rows a power of two apart would all fall into the same few sets of a cache.
        self._pitch = round_up(wiring.columns, 4) + (16 if wiring.columns % 128 == 0 else 0)
        super().__init__(wiring, mask, wiring.rows * self._pitch, alive, fewest)
        self.flat = np.full(self.capacity, -1, np.int32)
        np.copyto(self._grid(self.flat), self._rows(np.arange(mask.size, dtype=np.int32)), where=self._rows(mask))

    def _grid(self, packed: NDArray[Any]) -> NDArray[Any]:
        return packed[: self.entries].reshape(self.wiring.rows, self._pitch)[:, : self.wiring.columns]

    def _rows(self, array: NDArray[Any]) -> NDArray[Any]:
        return array.reshape(self.wiring.rows, self.wiring.columns)

    def _masked(self, rows: NDArray[Any]) -> NDArray[Any]:
        return rows if self.alive == self.mask.size else np.where(self._rows(self.mask), rows, np.float32(0))

    def _pack(self, array: NDArray[Any], packed: Floats) -> None:
        self._grid(packed)[...] = self._masked(self._rows(array))

    def unpack(self, packed: Floats) -> Floats:
        return self._masked(self._grid(packed)).copy().reshape(self.mask.shape)

    def _columns(self, channels: int) -> Fields:
        """Tables for columns that run over the taps and then `channels`; the last is repeated to fill a vector."""
        count = self.wiring.taps * channels
        tap, channel = np.divmod(np.minimum(np.arange(count + 3, dtype=np.int32), count - 1), channels)
        return {"columns": count, "tap_of": tap, "offset_of": channel * ROW_BYTES}

    def gradient(self) -> Fields:
        return self._columns(self.wiring.channels) | {"row_stride": 4 * self._pitch}

    def forward(self) -> Fields:
        return self.gradient() | {"values": self.values, "weight_of": np.arange(self.wiring.columns, dtype=np.int64)}

    def backward(self) -> Fields:
        wiring = self.wiring
        starts = np.add.outer(np.arange(wiring.taps) * wiring.channels, np.arange(wiring.rows) * self._pitch)
        return self._columns(wiring.rows) | {
            "values": self.values,
            "weight_of": starts.astype(np.int64),
            "row_stride": 4,
        }


class _Structure(NamedTuple):
    starts: NDArray[np.int32]
    tap_of: NDArray[np.int32]
    offset_of: NDArray[np.int32]


def _sorted_by_segment(
    segment: NDArray[Any], segments: int, tap: NDArray[Any], channel: NDArray[Any]
) -> tuple[_Structure, NDArray[np.int32]]:
    # NumPy sorts 16-bit keys by radix, several times as fast.
    order = np.argsort(segment.astype(np.uint16) if segments <= 2**16 else segment, kind="stable")
    starts = np.zeros(segments + 1, np.int32)
    np.cumsum(np.bincount(segment, minlength=segments), out=starts[1:])
    return _Structure(starts, tap[order], channel[order] * ROW_BYTES), order.astype(np.int32)


def _even_width(columns: int, widest: int) -> int:
    return math.ceil(columns / math.ceil(columns / widest))


class SparseMatrix(Matrix):
    product, weight_gradient = sparse.sparse_product, sparse.sparse_weight_gradient
    chunk = 2
    flat: NDArray[np.int32]

    def __init__(self, wiring: Wiring, mask: NDArray[np.bool_], alive: int, fewest: int, widest: int) -> None:
        super().__init__(wiring, mask, alive, alive, fewest)
        self._widest = widest
        flat = np.flatnonzero(mask).astype(np.int32)
        row, tap, channel = wiring.locate(flat)
        width = _even_width(wiring.columns, widest)
        self._panels = math.ceil(wiring.columns / width)
        segment = (flat - row * wiring.columns) // width * wiring.rows + row
        self._structure, order = _sorted_by_segment(segment, self._panels * wiring.rows, tap, channel)
        self.flat = np.zeros(self.capacity, np.int32)
        self.flat[:alive] = flat[order]

    def _pack(self, array: NDArray[Any], packed: Floats) -> None:
        packed[: self.entries] = array.take(self.flat[: self.entries])

    def unpack(self, packed: Floats) -> Floats:
        array = np.zeros(self.mask.size, np.float32)
        array[self.flat[: self.entries]] = packed[: self.entries]
        return array.reshape(self.mask.shape)

    def gradient(self) -> Fields:
        return self._structure._asdict() | {"panels": self._panels}

    def forward(self) -> Fields:
        everywhere = np.array([[0, self._panels]], np.int32)
        return self._structure._asdict() | {"values": self.values, "panels_at": everywhere, "positions": 1}

    @cached_property
    def transposed(self) -> "Transposed":
        wiring = self.wiring
        row, tap, channel = wiring.locate(self.flat[: self.entries])
        # Each phase of a strided layer has its own panels, so that no position visits a tap that cannot read it.
        tap_phase, position_phase = wiring.phases
        taps_in_phase = np.bincount(tap_phase, minlength=position_phase.max() + 1)
        rank = np.empty(wiring.taps, np.int64)
        rank[np.argsort(tap_phase, kind="stable")] = np.arange(wiring.taps)
        rank -= (np.cumsum(taps_in_phase) - taps_in_phase)[tap_phase]
        width = _even_width(int(taps_in_phase.max()) * wiring.rows, self._widest)
        panels = np.maximum(1, -(-taps_in_phase * wiring.rows // width))
        ends = np.cumsum(panels)
        panel = (ends - panels)[tap_phase][tap] + (rank[tap] * wiring.rows + row) // width
        structure, order = _sorted_by_segment(panel * wiring.channels + channel, ends[-1] * wiring.channels, tap, row)
        panels_at = np.stack([ends - panels, ends], axis=1)[position_phase].astype(np.int32)
        return Transposed(structure, panels_at, order, zeros(self.capacity))

    def backward(self) -> Fields:
        structure, panels_at, _, values = self.transposed
        return structure._asdict() | {"values": values, "panels_at": panels_at, "positions": len(panels_at)}

    def repacking(self) -> Fields:
        fields: Fields = {"segments": len(self._structure.starts) - 1, "moved_to": np.empty(self.capacity, np.int32)}
        if "transposed" in vars(self):
            back = self.transposed.structure
            fields |= {f"back_{name}": table for name, table in back._asdict().items()}
            fields |= {"back_segments": len(back.starts) - 1, "back_entry_of": self.transposed.entry_of}
        return fields | self._structure._asdict()


class Transposed(NamedTuple):
    """A second copy of a sparse matrix, by input channel, whose values are refreshed at every step."""

    structure: _Structure
    panels_at: NDArray[np.int32]
    entry_of: NDArray[np.int32]
    values: Floats


def matrix_for(wiring: Wiring, mask: NDArray[Any]) -> Matrix:
    """An empty matrix whose layout follows from the mask alone, so that a resumed run makes the same choice."""
    mask = np.array(mask, bool, order="C")
    alive = int(np.count_nonzero(mask))
    if wiring.groups > 1:  # A block-diagonal matrix is sparse already, and its rows share no inputs to keep cached.
        return SparseMatrix(wiring, mask, alive, 0, wiring.taps * max(wiring.channels, wiring.rows))
    if alive >= (fewest := math.ceil(_DENSE_FROM * mask.size)):
        return DenseMatrix(wiring, mask, alive, fewest)
    fewest, widest = next(
        (fewest, widest) for density, widest in _PANELS if alive >= (fewest := math.ceil(density * mask.size))
    )
    return SparseMatrix(wiring, mask, alive, fewest, widest)
