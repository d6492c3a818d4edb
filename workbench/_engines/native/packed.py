"""Parameters in the order that kernels read them, beside their optimizer state."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from workbench._engines.native.geometry import ConvGeometry, TapTable
from workbench._graph.shapes import round_up
from workbench._graph.store import Floats
from workbench._kernels.matmul.arguments import Matmul, WeightGradient
from workbench._kernels.optimizer import update
from workbench._kernels.runtime.buffers import zeros
from workbench._kernels.runtime.jit import Kernel
from workbench._kernels.runtime.program import KernelCall

Fields = dict[str, Any]


class Packed:
    """A packed parameter. This class is a plain vector, such as a bias; a `Matrix` orders its entries its own way."""

    def __init__(self, entries: int, alive: int) -> None:
        self.capacity = round_up(entries + 1, update.WIDTH)
        self.values = zeros(self.capacity)
        self.moments = zeros(2, self.capacity)
        self.counts = np.array([entries, alive, alive], np.int64)
        """The entries in use, the live ones, and the live ones when the mask was last read. Kernels update them."""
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
        """A new array in the store's shape, from numbers that are 0 where pruned. Any leading axis is kept."""
        return packed[..., : self.entries].copy()


class Matrix(Packed):
    """A packed weight matrix. `forward`, `backward` and `gradient` give its fields of the kernels' arguments."""

    matmul: Kernel[Matmul]
    weight_gradient: Kernel[WeightGradient]
    chunk: int
    """The number of sites whose weight gradients are summed in registers."""
    sites_at_once = 1
    """The number of sites that a product takes together."""
    flat: NDArray[np.int32]

    def __init__(
        self, geometry: ConvGeometry, mask: NDArray[np.bool_], entries: int, alive: int, min_alive: int
    ) -> None:
        super().__init__(entries, alive)
        self.geometry = geometry
        self.mask = mask
        self.min_alive = min_alive
        """The fewest live weights that this layout suits. With fewer, the matrix is packed anew."""

    @property
    def relative_cost(self) -> float:
        """The estimated time of a product, relative to a dense one. It is the same for all masks of one layout."""
        return min(1.0, 0.05 + 3 * self.min_alive / self.mask.size)

    def take_mask(self, empty: Self) -> None:
        """Take the mask of an empty matrix with the same layout and no more weights, in place, for programs to see."""
        flat = empty.flat[: empty.entries]
        entries = self.entries
        entry_of = np.empty(self.mask.size + 1, np.int32)  # Pruned entries, whose index is -1, land on the last.
        entry_of[self.flat[:entries]] = np.arange(entries, dtype=np.int32)
        stays = np.flatnonzero((flat >= 0) & self.mask.take(flat))
        old_entries = entry_of.take(flat.take(stays))
        for numbers in (self.values, *self.moments):
            kept = numbers.take(old_entries)
            numbers[:entries] = 0
            numbers[stays] = kept
        self.flat[:entries] = -1
        self.flat[: len(flat)] = flat
        self.mask[...] = empty.mask
        self.counts[:] = empty.counts

    def shifts(self, reads: TapTable) -> NDArray[np.int64]:
        """For each tap, the bytes that this layout's offsets include, and the indirection table must leave out."""
        return np.zeros_like(reads.shifts)

    def forward(self) -> Fields:
        raise NotImplementedError

    def product_prefetches(self, matmul: Matmul) -> float:
        """About how often a product calls `prefetch_ahead` for each site."""
        raise NotImplementedError

    def gradient_prefetches(self) -> float:
        raise NotImplementedError

    def prepare_backward(self) -> None:
        """Make the tables of `backward` now, so that cuts keep them up to date for a plan that is made later."""

    def before_backward(self) -> list[KernelCall]:
        """The calls that must run in each step, after the last update, for `backward` to see the current values."""
        return []

    def backward(self) -> Fields:
        raise NotImplementedError

    def gradient(self) -> Fields:
        raise NotImplementedError

    def full_gradient(self, packed: Floats) -> Fields:
        """The fields for a kernel that computes the gradients of pruned weights too."""
        raise NotImplementedError

    def row_partition(self) -> Fields:
        """The fields that let the update split its work by rows. There are none if equal shares do that anyway."""
        return {}

    def repacking(self) -> Fields:
        """This layout's fields of the `repack` kernel's arguments."""
        return {}
