"""The live weights alone, in panels of compressed rows."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench._engines.native.geometry import MOST_CHANNELS, ConvGeometry, TapTable
from workbench._engines.native.packed import Fields, Matrix
from workbench._forking import cached_property
from workbench._graph.shapes import OUTSIDE, round_up
from workbench._graph.store import Floats
from workbench._kernels.matmul import sparse
from workbench._kernels.matmul.arguments import Matmul
from workbench._kernels.matmul.nonzero_lists import PART
from workbench._kernels.optimizer.repack import Transpose, transpose_values
from workbench._kernels.runtime.buffers import Scratch, zeros
from workbench._kernels.runtime.processor import ROW_BYTES
from workbench._kernels.runtime.program import KernelCall


class _Structure(NamedTuple):
    starts: NDArray[np.int32]
    tap_of: NDArray[np.int32]
    offset_of: NDArray[np.int32]


def _padded(table: NDArray[np.int32]) -> NDArray[np.int32]:
    """A table with its last entry repeated, since the kernels read four entries past the last."""
    return np.concatenate([table, np.full(4, table[-1] if len(table) else 0, np.int32)])


def _sorted_by_segment(
    segment: NDArray[Any], segments: int, tap: NDArray[Any], offset: NDArray[Any]
) -> tuple[_Structure, NDArray[np.int32]]:
    # NumPy sorts 16-bit keys by radix, several times as fast.
    order = np.argsort(segment.astype(np.uint16) if segments <= 2**16 else segment, kind="stable")
    starts = np.zeros(segments + 1, np.int32)
    np.cumsum(np.bincount(segment, minlength=segments), out=starts[1:])
    return _Structure(starts, _padded(tap.take(order)), _padded(offset.take(order))), order.astype(np.int32)


def _even_width(columns: int, widest: int) -> int:
    return math.ceil(columns / math.ceil(columns / widest))


class SparseMatrix(Matrix):
    matmul = sparse.sparse_matmul
    weight_gradient = sparse.sparse_weight_gradient
    chunk = 1
    sites_at_once = 1 + sparse.PAIRS_SITES

    def __init__(
        self, geometry: ConvGeometry, mask: NDArray[np.bool_], alive: int, min_alive: int, widest: int
    ) -> None:
        super().__init__(geometry, mask, alive, alive, min_alive)
        self._widest = widest
        flat = np.flatnonzero(mask).astype(np.int32)
        row, tap, channel = geometry.locate(flat)
        width = _even_width(geometry.columns, widest)
        self._panels = math.ceil(geometry.columns / width)
        segment = (flat - row * geometry.columns) // width * geometry.rows + row
        offset = self._offsets(geometry.forward, tap, channel)
        self._structure, order = _sorted_by_segment(segment, self._panels * geometry.rows, tap, offset)
        self.flat = np.full(self.capacity, -1, np.int32)
        self.flat[:alive] = flat[order]

    def product_prefetches(self, matmul: Matmul) -> float:
        return matmul.rows / self.sites_at_once

    def gradient_prefetches(self) -> float:
        return self.geometry.rows

    def take_mask(self, empty: Self) -> None:
        super().take_mask(empty)
        tables = list(zip(self._structure, empty._structure, strict=True))
        if "transposed" in vars(self):
            ours = self.transposed
            theirs = empty.transposed
            tables += [*zip(ours.structure, theirs.structure, strict=True), (ours.entry_of, theirs.entry_of)]
        for table, new in tables:
            table[: len(new)] = new

    def shifts(self, reads: TapTable) -> NDArray[np.int64]:
        fits = (np.abs(reads.shifts).max() + 1) * reads.channels <= MOST_CHANNELS
        return reads.shifts * (reads.channels * ROW_BYTES if fits else 0)

    def _offsets(self, reads: TapTable, tap: NDArray[np.int32], channel: NDArray[np.int32]) -> NDArray[np.int32]:
        return self.shifts(reads).astype(np.int32).take(tap) + channel * np.int32(ROW_BYTES)

    def _panel_ranges(
        self, reads: TapTable, first_panels: ArrayLike, end_panels: ArrayLike, taps_used: ArrayLike
    ) -> Fields:
        """For each position, its range of panels, and the tap whose address all share if it touches no padding."""
        inside = reads.positions != OUTSIDE
        is_clear = (inside.sum(axis=1) == taps_used) & (self.shifts(reads).any() or not reads.shifts.any())
        panel_ranges = np.empty((len(inside), 3), np.int32)
        panel_ranges[:, 0] = first_panels
        panel_ranges[:, 1] = end_panels
        panel_ranges[:, 2] = np.where(is_clear, inside.argmax(axis=1), -1)
        return {"panel_ranges": panel_ranges, "positions": len(panel_ranges)}

    def _pack(self, array: NDArray[Any], packed: Floats) -> None:
        packed[: self.entries] = array.take(self.flat[: self.entries])

    def unpack(self, packed: Floats) -> Floats:
        live = np.flatnonzero(self.flat[: self.entries] >= 0)
        places = self.flat.take(live).astype(np.intp)
        array = np.zeros((*packed.shape[:-1], *self.mask.shape), np.float32)
        for index in np.ndindex(packed.shape[:-1]):
            array[index].reshape(-1)[places] = packed[index].take(live)
        return array

    def gradient(self) -> Fields:
        return self._common_fields() | {"panels": self._panels}

    def full_gradient(self, packed: Floats) -> Fields:
        pitch = round_up(self.geometry.columns, PART)
        copies = {"packed": packed, "flat": self.flat, "segment_starts": self._structure.starts, "panels": self._panels}
        return copies | {"grads": Scratch(self.geometry.rows * pitch), "row_stride": 4 * pitch}

    def row_partition(self) -> Fields:
        return {"starts": self._structure.starts, "panels": self._panels, "rows": self.geometry.rows}

    def forward(self) -> Fields:
        return self._common_fields() | {"values": self.values}

    def _common_fields(self) -> Fields:
        panel_ranges = self._panel_ranges(self.geometry.forward, 0, self._panels, self.geometry.taps)
        return self._structure._asdict() | panel_ranges

    @cached_property
    def transposed(self) -> "Transposed":
        """The copy for the input's gradient. It is made with the first training plan, before any cut."""
        geometry = self.geometry
        row, tap, channel = geometry.locate(self.flat[: self.entries])
        # Each phase of a strided layer has its own panels, so that no position visits a tap that cannot read it.
        tap_phase, position_phase = geometry.phases
        taps_in_phase = np.bincount(tap_phase, minlength=position_phase.max() + 1)
        rank = np.empty(geometry.taps, np.int64)
        rank[np.argsort(tap_phase, kind="stable")] = np.arange(geometry.taps)
        rank -= (np.cumsum(taps_in_phase) - taps_in_phase)[tap_phase]
        width = _even_width(int(taps_in_phase.max()) * geometry.rows, self._widest)
        panels = np.maximum(1, -(-taps_in_phase * geometry.rows // width))
        ends = np.cumsum(panels)
        panel = (ends - panels)[tap_phase][tap] + (rank[tap] * geometry.rows + row) // width
        segment = panel * geometry.channels + channel
        offset = self._offsets(geometry.backward, tap, row)
        structure, order = _sorted_by_segment(segment, ends[-1] * geometry.channels, tap, offset)
        first_panels = (ends - panels)[position_phase]
        panel_ranges = self._panel_ranges(
            geometry.backward, first_panels, ends[position_phase], taps_in_phase[position_phase]
        )
        return Transposed(structure, panel_ranges, order, zeros(self.capacity))

    def prepare_backward(self) -> None:
        _ = self.transposed

    def before_backward(self) -> list[KernelCall]:
        copy = Transpose(self.values, self.transposed.entry_of, self.counts, self.transposed.values)
        return [KernelCall.split(transpose_values, copy, cycles=2 * self.entries, most=self.entries)]

    def backward(self) -> Fields:
        structure, panel_ranges, _, values = self.transposed
        return structure._asdict() | panel_ranges | {"values": values}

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
    panel_ranges: Fields
    entry_of: NDArray[np.int32]
    values: Floats
