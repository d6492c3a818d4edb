"""Chooses how a layer's weights are packed."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._engine.dense_matrix import DenseMatrix
from workbench._engine.matrix import Matrix
from workbench._engine.sparse_matrix import SparseMatrix
from workbench._engine.wiring import Wiring
from workbench._kernels.processor import HAS_AVX512

_DENSE_FROM = 0.35 if HAS_AVX512 else 0.6
"""The density from which multiplying by the zeros is quicker than skipping them."""

_PANELS = ((0.15, 112), (0.07, 200), (0.0, 400))
"""(lowest density, columns in a panel). A panel that fits the first-level cache pays while a row has several
weights in it; below that, one that fits the second."""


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
