"""All the parameters of a network, packed from its stores in a layout that suits each mask, and written back."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._engines.native.dense_matrix import DenseMatrix
from workbench._engines.native.geometry import ConvGeometry, geometry_of
from workbench._engines.native.packed import Matrix, Packed
from workbench._engines.native.sparse_matrix import SparseMatrix
from workbench._engines.protocol import State
from workbench._graph.graph import Graph
from workbench._graph.store import GRADIENT_OF, Bools, Buffer, Floats, Key, Params, ParamStore
from workbench._kernels.runtime.processor import HAS_AVX512

_DENSE_FROM = 0.6 if HAS_AVX512 else 0.7
"""The density from which multiplying by the zeros is quicker than skipping them."""

_PANELS = ((0.15, 112), (0.07, 200), (0.0, 400))
"""The sparse layouts, as (lowest density, columns in a panel). A panel that fits the first-level cache pays while a row
has several weights in it; below that, one that fits the second does."""
_PANELS_OF_DENSE = ((0.03, 160), _PANELS[-1]) if HAS_AVX512 else (_PANELS[0], _PANELS[-1])
_SHORTCUT_TIER = (0.3, 112)
"""A further sparse layout, in which a kernel that ignores the mask may still win, as Winograd's does."""
_LARGE = 100_000
"""The number of weights from which a Dense layer counts as large."""
_LARGE_DENSE_FROM = 0.45 if HAS_AVX512 else 0.6
"""The density from which a large layer does better to skip its input's zeros than its mask's."""
_LARGE_TIERS = () if HAS_AVX512 else (_SHORTCUT_TIER,)
"""The layouts in which a large layer does better to skip its gradient's zeros than its mask's."""


def matrix_for(geometry: ConvGeometry, mask: NDArray[Any]) -> Matrix:
    """An empty matrix whose layout follows from the mask alone, so that a resumed run makes the same choice."""
    mask = np.array(mask, bool, order="C")
    alive = int(np.count_nonzero(mask))
    if geometry.groups > 1:  # A block-diagonal matrix is sparse already, and its rows share no inputs to keep cached.
        return SparseMatrix(geometry, mask, alive, 0, geometry.taps * max(geometry.channels, geometry.rows))
    is_large = mask.size >= _LARGE and geometry.taps == geometry.output_positions == 1
    dense_from = _LARGE_DENSE_FROM if is_large else _DENSE_FROM
    min_alive = math.ceil(dense_from * mask.size)
    if alive >= min_alive:
        return DenseMatrix(geometry, mask, alive, min_alive)
    tiers = [*_LARGE_TIERS] if is_large else [_SHORTCUT_TIER] if geometry.is_three_by_three else []
    tiers += _PANELS_OF_DENSE if geometry.output_positions == 1 else _PANELS
    density, widest = next(tier for tier in tiers if alive >= math.ceil(tier[0] * mask.size))
    return SparseMatrix(geometry, mask, alive, math.ceil(density * mask.size), widest)


class Parameters:
    """The packed parameters of those nodes of a graph that the state has."""

    def __init__(self, graph: Graph, state: State) -> None:
        self.graph = graph
        nodes = [node for node in graph.nodes if node.name in state.params]
        self.matrices = {
            node.name: matrix_for(geometry_of(node), state.params[node.name][Buffer.MASK])
            for node in nodes
            if node.weight_count
        }
        self._vectors = {
            (node.name, key): Packed(shape[0], shape[0])
            for node in nodes
            for key, shape in node.parameter_shapes.items()
            if len(shape) == 1
        }
        for (name, key), packed in self.all().items():
            packed.load(state.params[name][key], state.moments.get((name, key)))

    def all(self) -> dict[Key, Packed]:
        return {(name, Buffer.WEIGHTS): matrix for name, matrix in self.matrices.items()} | self._vectors

    def vector(self, name: str, key: Buffer) -> Floats | None:
        packed = self._vectors.get((name, key))
        return None if packed is None else packed.values

    def reload(self, params: Params) -> bool:
        """Copy in the stores' values. Returns False, and copies nothing, if a mask has changed."""
        if not all(np.array_equal(matrix.mask, params[name][Buffer.MASK]) for name, matrix in self.matrices.items()):
            return False
        for (name, key), packed in self.all().items():
            packed.load(params[name][key])
        return True

    def move(self, masks: Mapping[str, Bools]) -> bool:
        """Apply masks that regrow weights, in place. Returns False if a layer needs more entries or another layout."""
        pairs = [(self.matrices[name], matrix_for(self.matrices[name].geometry, mask)) for name, mask in masks.items()]
        if not all(
            type(new) is type(old) and new.min_alive == old.min_alive and new.alive <= old.alive for old, new in pairs
        ):
            return False
        for old, new in pairs:
            old.take_mask(new)
        return True

    def needing_layout(self) -> list[str]:
        """The layers that have become too sparse for their layout."""
        return [name for name, matrix in self.matrices.items() if matrix.alive < matrix.min_alive]

    def change_layout(self, name: str) -> None:
        old: Matrix = self.matrices[name]
        self.matrices[name] = matrix_for(old.geometry, old.mask)
        self.matrices[name].load(old.unpack(old.values), old.unpack(old.moments))

    def export(self, moment_count: int) -> State:
        state = State({node.name: ParamStore() for node in self.graph.nodes})
        for (name, key), packed in self.all().items():
            state.params[name][key] = packed.unpack(packed.values)
            if key in GRADIENT_OF:
                state.moments[name, key] = packed.unpack(packed.moments[:moment_count])
        for name, matrix in self.matrices.items():
            state.params[name][Buffer.MASK] = matrix.mask.copy()
        return state
