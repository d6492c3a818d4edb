"""Parameters in the order that kernels read them, beside their optimizer state."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from workbench._engines.native.wiring import Reads, Wiring
from workbench._graph.shapes import round_up
from workbench._graph.store import Floats
from workbench._kernels.matmul.linear import Product, WeightGradient
from workbench._kernels.optimizer import optimizers
from workbench._kernels.runtime.buffers import zeros
from workbench._kernels.runtime.jit import Kernel
from workbench._kernels.runtime.program import Call

Fields = dict[str, Any]


class Packed:
    """As it stands, a plain vector such as a bias. Weight matrices arrange their entries in their own ways."""

    def __init__(self, entries: int, alive: int) -> None:
        self.capacity = round_up(entries + 1, optimizers.WIDTH)
        self.values = zeros(self.capacity)
        self.moments = zeros(2, self.capacity)
        self.counts = np.array([entries, alive, alive], np.int64)
        """Kernels keep it current: the entries in use, the live ones, and the live ones when the mask was last read."""
        self.flat: NDArray[np.int32] | None = None
        """Each entry's index in the store's flattened array, or -1 if it is not live."""

    @property
    def entries(self) -> int:
        return int(self.counts[0])

    @property
    def alive(self) -> int:
        return int(self.counts[1])

    def load(self, values: NDArray[Any], moments: Floats | None = None) -> None:
        self._pack(values, self.values)
        for moment, packed in zip(() if moments is None else moments, self.moments, strict=False):
            self._pack(moment, packed)

    def _pack(self, array: NDArray[Any], packed: Floats) -> None:
        packed[: self.entries] = array

    def unpack(self, packed: Floats) -> Floats:
        """A new array in the store's shape, from this parameter's values, moments or gradients."""
        return packed[: self.entries].copy()

    def unpack_moments(self, count: int) -> Floats:
        return np.stack([self.unpack(moment) for moment in self.moments[:count]])


class Matrix(Packed):
    """`forward`, `backward` and `gradient` are the fields that this layout gives to the kernels' arguments."""

    product: Kernel[Product]
    weight_gradient: Kernel[WeightGradient]
    chunk: int
    """Sites whose weight gradients are summed in registers."""
    flat: NDArray[np.int32]

    def __init__(self, wiring: Wiring, mask: NDArray[np.bool_], entries: int, alive: int, fewest: int) -> None:
        super().__init__(entries, alive)
        self.wiring = wiring
        self.mask = mask
        self.fewest = fewest
        """With fewer weights alive, another layout is due."""

    @property
    def effort(self) -> float:
        """Roughly, the time of a product against that of full rows. It is the same for all masks of one layout."""
        return min(1.0, 0.05 + 3 * self.fewest / self.mask.size)

    def move_to(self, empty: Self) -> None:
        """Take on the mask of one with the same layout and no more weights, in the memory that programs point to."""
        flat = empty.flat[: empty.entries]
        entries = self.entries
        places = np.empty(self.mask.size + 1, np.int32)  # The last takes the pruned entries.
        places[self.flat[:entries]] = np.arange(entries, dtype=np.int32)
        stays = np.flatnonzero((flat >= 0) & self.mask.take(flat))
        origins = places.take(flat.take(stays))
        for numbers in (self.values, *self.moments):
            kept = numbers.take(origins)
            numbers[:entries] = 0
            numbers[stays] = kept
        self.flat[:entries] = -1
        self.flat[: len(flat)] = flat
        self.mask[...] = empty.mask
        self.counts[:] = empty.counts

    def shifts(self, reads: Reads) -> NDArray[np.int64]:
        """For each tap: the bytes that this layout's offsets include, and its sources must therefore leave out."""
        return np.zeros_like(reads.shifts)

    def forward(self) -> Fields:
        raise NotImplementedError

    def before_backward(self) -> list[Call]:
        """What must run in each step, after the last update, for `backward` to see the current values."""
        return []

    def backward(self) -> Fields:
        raise NotImplementedError

    def gradient(self) -> Fields:
        raise NotImplementedError

    def full_gradient(self, packed: Floats) -> Fields:
        """For a kernel that works out the gradients of pruned weights too."""
        raise NotImplementedError

    def places_of_rows(self) -> Fields:
        """For the update, unless equal shares of the entries are shares of the rows anyway."""
        return {}

    def repacking(self) -> Fields:
        return {}
