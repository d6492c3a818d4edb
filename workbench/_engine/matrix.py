"""The packed weights of a Dense or Conv layer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._engine.packed import Packed
from workbench._engine.wiring import Reads, Wiring
from workbench._kernels.jit import Kernel
from workbench._kernels.linear import Product, WeightGradient
from workbench._kernels.program import Call

Fields = dict[str, Any]


class Matrix(Packed):
    """`forward`, `backward` and `gradient` are the fields that this layout gives to the kernels' arguments."""

    product: Kernel[Product]
    weight_gradient: Kernel[WeightGradient]
    chunk: int
    """Sites whose weight gradients are summed in registers."""
    flat: NDArray[np.int32]

    def __init__(self, wiring: Wiring, mask: NDArray[np.bool_], entries: int, alive: int, fewest: int) -> None:
        super().__init__(entries, alive)
        self.wiring, self.mask = wiring, mask
        self.fewest = fewest
        """With fewer weights alive, another layout is due."""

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

    def repacking(self) -> Fields:
        return {}
