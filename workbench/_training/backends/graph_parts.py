"""A graph as a refit sees it. Each layer's inputs are computed from those of the layers just before it."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._graph.store import Buffer, Floats, Params
from workbench._network.network import Network
from workbench._ops.norm import BatchNorm
from workbench._pruning.refit import Linear, Norm

_MOST_BYTES = 2**27
"""The limit on the cache of one node's outputs. Samples beyond that run from the model's input each time."""


class GraphParts:
    """The linear layers and batch norms of a graph, and their inputs under any parameters."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._passes: list[_ResumablePass] = []
        self.parts = [part for node in graph.nodes if (part := self._part(node)) is not None]

    def _part(self, node: Node) -> Linear | Norm | None:
        name = node.name
        readers = self._graph.readers[node.name]
        if isinstance(node.op, BatchNorm):
            return Norm(name, node.input_shape, (name, Buffer.RUNNING_MEAN), (name, Buffer.RUNNING_VAR), node.op.eps)
        bias = (name, Buffer.BIAS) if Buffer.BIAS in node.parameter_shapes else None
        feeds_norm = bool(readers) and all(isinstance(it.op, BatchNorm) for it in readers)
        return Linear(name, node.input_shape, node.axes, bias, feeds_norm) if node.weight_count else None

    def inputs(self, params: Params, name: str, x: NDArray[Any], rows: slice) -> Floats:
        (source,) = self._graph[name].inputs
        if source is self._graph.input:
            return x[rows] / np.float32(255) if x.dtype == np.uint8 else x[rows]
        return self._pass(params, x).outputs(source, rows)

    def outputs(self, params: Params, x: NDArray[Any], rows: slice) -> Floats:
        return self._pass(params, x).outputs(self._graph.output, rows)

    def _pass(self, params: Params, x: NDArray[Any]) -> "_ResumablePass":
        self._passes = [it for it in self._passes if it.x is x]
        for forward_pass in self._passes:
            if forward_pass.params is params:
                return forward_pass
        self._passes.append(_ResumablePass(self._graph, params, x))
        return self._passes[-1]


class _CachedOutputs:
    """A node's outputs for the first `count` samples."""

    def __init__(self, node: Node, samples: int) -> None:
        capacity = min(samples, _MOST_BYTES // (4 * math.prod(node.output_shape)))
        self.values = np.empty((capacity, *node.output_shape), np.float32)
        self.count = 0

    def extend(self, rows: slice, values: Floats) -> None:
        if rows.start <= self.count < rows.stop <= len(self.values):
            self.values[rows] = values
            self.count = rows.stop


class _ResumablePass:
    """A forward pass that goes on from the last outputs that it has cached.

    A node's parameters must be final once its outputs, or those of any node that reads them, have been asked for.
    A node's *dominator* is the nearest node that every path from the input to it goes through.
    """

    def __init__(self, graph: Graph, params: Params, x: NDArray[Any]) -> None:
        self._input = graph.input
        self.params = params
        self.x = x
        self._position = {node: position for position, node in enumerate([graph.input, *graph.nodes])}
        self._dominator: dict[Node, Node] = {}
        self._needed_until: dict[Node, int] = {}
        for node in graph.nodes:
            ancestors = set(node.inputs)
            while len(ancestors) > 1:
                latest = max(ancestors, key=self._position.__getitem__)
                ancestors.remove(latest)
                ancestors.add(self._dominator[latest])
            dominator = ancestors.pop()
            self._dominator[node] = dominator
            self._needed_until[dominator] = self._position[node]
        self._outputs: dict[Node, _CachedOutputs] = {}
        self._target = graph.input
        self._networks: dict[tuple[Node, Node], Network] = {}

    def outputs(self, target: Node, rows: slice) -> Floats:
        if target is not self._target:
            self._target = target
            self._networks = {}
        node = target
        stops = []
        while node is not self._input and not (node in self._outputs and self._outputs[node].count >= rows.stop):
            if node is target or self._needed_until[node] > self._position[target]:
                stops.append(node)
            node = self._dominator[node]
        values = self.x[rows] if node is self._input else self._outputs[node].values[rows]
        for stop in reversed(stops):
            values = self._between(node, stop).predict(values)
            if not np.isfinite(values).all():  # A refit has overflowed, and no network takes that as its input.
                return self._between(self._input, target).predict(self.x[rows])
            self._store(stop, rows, values)
            node = stop
        return values

    def _store(self, node: Node, rows: slice, values: Floats) -> None:
        """Cache those outputs, and let go of any that they make needless."""
        if node not in self._outputs:
            self._outputs[node] = _CachedOutputs(node, len(self.x))
        self._outputs[node].extend(rows, values)
        for other, outputs in list(self._outputs.items()):
            is_passed = self._needed_until.get(other, 0) <= self._position[node]
            is_covered = outputs.count <= self._outputs[node].count or rows.stop > len(self._outputs[node].values)
            if other is not node and is_passed and is_covered:
                del self._outputs[other]

    def _between(self, first: Node, last: Node) -> Network:
        """The network that takes the outputs of `first`, which dominates `last`, to those of `last`."""
        if (first, last) not in self._networks:
            members = {first, last}
            unvisited = [last]
            while unvisited:
                earlier = set(unvisited.pop().inputs) - members
                members |= earlier
                unvisited += earlier
            copies = {first: Node.input(first.output_shape)}
            for node in sorted(members - {first}, key=self._position.__getitem__):
                copies[node] = node.with_inputs([copies[source] for source in node.inputs])
            start, *nodes = copies.values()
            self._networks[first, last] = Network(Graph(start, nodes), self.params)
        return self._networks[first, last]
