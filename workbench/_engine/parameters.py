"""All the numbers of a network, packed from its stores and written back to new ones."""

import numpy as np

from workbench._engine.layout import matrix_for
from workbench._engine.matrix import Matrix
from workbench._engine.packed import Floats, Packed
from workbench._engine.state import State
from workbench._engine.wiring import wiring_of
from workbench._model.graph import GRADIENT_OF, Graph, Params
from workbench._model.store import Buffer, ParamStore

Key = tuple[str, Buffer]


class Parameters:
    def __init__(self, graph: Graph, state: State) -> None:
        self.graph = graph
        self.matrices = {
            node.name: matrix_for(wiring_of(node), state.params[node.name][Buffer.MASK]) for node in graph.weighted
        }
        self._vectors = {
            (node.name, key): Packed(shape[0], shape[0])
            for node in graph.walk()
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
        """Take the stores' values, unless a mask has changed and all must be packed anew."""
        if not all(np.array_equal(matrix.mask, params[name][Buffer.MASK]) for name, matrix in self.matrices.items()):
            return False
        for (name, key), packed in self.all().items():
            packed.load(params[name][key])
        return True

    def outgrown(self) -> list[str]:
        return [name for name, matrix in self.matrices.items() if matrix.alive < matrix.fewest]

    def lay_out_anew(self, name: str) -> None:
        old: Matrix = self.matrices[name]
        self.matrices[name] = matrix_for(old.wiring, old.mask)
        self.matrices[name].load(old.unpack(old.values), old.unpack_moments(2))

    def export(self, moment_count: int) -> State:
        state = State({node.name: ParamStore() for node in self.graph.walk()})
        for (name, key), packed in self.all().items():
            state.params[name][key] = packed.unpack(packed.values)
            if key in GRADIENT_OF:
                state.moments[name, key] = packed.unpack_moments(moment_count)
        for name, matrix in self.matrices.items():
            state.params[name][Buffer.MASK] = matrix.mask.copy()
        return state
