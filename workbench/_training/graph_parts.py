"""A graph as a refit sees it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._graph.store import Buffer, Floats, Params
from workbench._ops.norm import BatchNorm
from workbench._pruning.refit import Linear, Norm
from workbench._training.network import Network


class GraphParts:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._networks: dict[tuple[str, int], tuple[Params, Network]] = {}
        self.parts = [part for node in graph.nodes if (part := self._part(node)) is not None]

    def _part(self, node: Node) -> Linear | Norm | None:
        name, readers = node.name, self._graph.readers[node.name]
        if isinstance(node.op, BatchNorm):
            return Norm(name, node.input_shape, (name, Buffer.RUNNING_MEAN), (name, Buffer.RUNNING_VAR), node.op.eps)
        bias = (name, Buffer.BIAS) if Buffer.BIAS in node.parameter_shapes else None
        feeds_norm = bool(readers) and all(isinstance(it.op, BatchNorm) for it in readers)
        return Linear(name, node.input_shape, node.axes, bias, feeds_norm) if node.weight_count else None

    def inputs(self, params: Params, name: str, x: NDArray[Any]) -> Floats:
        (source,) = self._graph[name].inputs
        if source is self._graph.input:
            return x / np.float32(255) if x.dtype == np.uint8 else x
        return self._up_to(source, params).predict(x)

    def outputs(self, params: Params, x: NDArray[Any]) -> Floats:
        return self._up_to(self._graph.output, params).predict(x)

    def _up_to(self, last: Node, params: Params) -> Network:
        """All that comes before a part has its final numbers when that part is first asked about."""
        if (key := (last.name, id(params))) not in self._networks:
            needed = {last.name}
            for node in reversed(self._graph.nodes):
                needed.update(earlier.name for earlier in node.inputs if node.name in needed)
            graph = Graph(self._graph.input, (node for node in self._graph.nodes if node.name in needed))
            self._networks = {other: it for other, it in self._networks.items() if other[0] == last.name}
            self._networks[key] = params, Network(graph, params)  # Holding the numbers keeps their id theirs.
        return self._networks[key][1]
