"""Takes out of a graph all that a device need not do."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from workbench._graph.compaction import compact
from workbench._graph.graph import Graph
from workbench._graph.node import Node, Op
from workbench._graph.parameters import checked_parameters
from workbench._graph.store import Buffer, Doubles, Params, ParamStore
from workbench._notices import free_name
from workbench._ops.activations import Activation, Clip, LeakyReLU, ReLU, ReLU6, bounds_of
from workbench._ops.dropout import Dropout
from workbench._ops.feature_order import with_plain_flattens
from workbench._ops.linear import Weighted
from workbench._ops.norm import BatchNorm, Scale, followed_by_scale, scale_and_shift, scale_store
from workbench._ops.pool import Averaging, Interpolate, Maximizing
from workbench._ops.reshape import Move, keeps_order
from workbench._ops.softmax import Softmax
from workbench._values import stock_class

Bounds = tuple[float, float]
UNBOUNDED = (-math.inf, math.inf)
_RECTIFIERS: dict[type, Bounds] = {ReLU: (0, math.inf), ReLU6: (0, 6)}


@dataclass(frozen=True)
class Folded:
    graph: Graph
    params: Params
    bounds: dict[str, Bounds]
    """The ReLUs and clips that the end of a node's range is to stand for."""
    original: tuple[Graph, Params]
    """The same function with nothing folded, which can be run."""
    same_as: dict[str, str]
    """For each node, the original's node that has its output, or else that of the moves and max pools after it."""
    table_gains: dict[str, float] = field(default_factory=dict)
    """What equalizing divides an activation's answers by, if anything."""


def passes_values_on(node: Node) -> bool:
    """Whether its output is some of its input's integers."""
    return isinstance(node.op, Move | Maximizing)


def only_relabels(node: Node) -> bool:
    return isinstance(node.op, Move) and keeps_order(node)


def last_writer(graph: Graph) -> Node:
    """The node that writes the output's values. Those are int16."""
    node = graph.output
    while only_relabels(node):
        (node,) = node.inputs
    return node


def can_be_last(node: Node) -> bool:
    return isinstance(node.op, Weighted | Activation | Averaging | Softmax) and not isinstance(node.op, Interpolate)


def _clip_bounds(op: Op) -> Bounds | None:
    """Of a clip that a range can stand for: every range has 0 in it."""
    bounds = bounds_of(op) if isinstance(op, Clip) else _RECTIFIERS.get(stock_class(op))
    return bounds if bounds and bounds[0] <= 0 <= bounds[1] and bounds[0] < bounds[1] else None


def fold(graph: Graph, params: Params) -> Folded:
    """Channels that no longer matter go, as do dropouts. Batch norms, scales and clips join the layer before."""
    original = with_plain_flattens(*compact(graph, checked_parameters(graph, params)))
    folder = _Folder(*original)
    return Folded(*folder.finished(), folder.bounds, original, folder.same_as)


class _Folder:
    def __init__(self, graph: Graph, params: Params) -> None:
        self._graph = graph
        self._ops: dict[str, Op] = {}
        self._stores: Params = {}
        self._readers = {graph.input.name: len(graph.readers[graph.input.name])}
        self._inputs: dict[str, list[str]] = {}
        self.bounds: dict[str, Bounds] = {}
        self.same_as = {graph.input.name: graph.input.name}
        self._last = graph.output
        while only_relabels(self._last) or isinstance(self._last.op, Dropout):
            (self._last,) = self._last.inputs
        graph.propagate(graph.input.name, lambda node, inputs: self._add(node, params[node.name], inputs))

    def _add(self, node: Node, store: ParamStore, inputs: list[str]) -> str:
        """The name of the node that now gives its output."""
        op = node.op
        source = inputs[0]
        readers = len(self._graph.readers[node.name])
        if isinstance(op, Dropout):
            self._readers[source] += readers - 1
            return source
        if isinstance(op, BatchNorm | Scale):
            op, store = Scale(), scale_store(*scale_and_shift(op, store))
        if isinstance(op, Weighted) and not op.bias:  # In integers it has one anyway, for the zero points.
            op = replace(op, bias=True)
            store = with_bias(store, np.zeros(node.output_shape[-1]))
        if self._absorbs_scale(source, op, store) or (node is not self._last and self._absorbs_clip(source, op)):
            self._readers[source] = readers
            self.same_as[source] = node.name
            return source
        self._ops[node.name] = op
        self._stores[node.name] = store
        self._inputs[node.name] = inputs
        self._readers[node.name] = readers
        self.same_as[node.name] = node.name
        return node.name

    def _absorbs_scale(self, name: str, op: Op, store: ParamStore) -> bool:
        is_linear = isinstance(self._ops.get(name), Weighted | Scale) and name not in self.bounds
        if absorbs := is_linear and isinstance(op, Scale) and self._readers[name] == 1:
            self._stores[name] = followed_by_scale(self._stores[name], store)
        return absorbs

    def _absorbs_clip(self, name: str, op: Op) -> bool:
        while self._readers[name] == 1 and isinstance(self._ops.get(name), Move | Maximizing):
            (name,) = self._inputs[name]
        bounds = _clip_bounds(op)
        if bounds is None or self._readers[name] > 1 or isinstance(self._ops.get(name), Activation | None):
            return False
        low, high = self.bounds.get(name, UNBOUNDED)
        if (narrower := (max(low, bounds[0]), min(high, bounds[1]))) == (0, 0):
            return False
        self.bounds[name] = narrower
        return True

    def _laid_out(self) -> Graph:
        nodes = {self._graph.input.name: self._graph.input}
        unchanged = {node.name: node for node in self._graph.nodes if self._ops.get(node.name) is node.op}
        for name, op in self._ops.items():
            inputs = [nodes[earlier] for earlier in self._inputs[name]]
            same = unchanged.get(name)
            nodes[name] = same.reading(inputs) if same else Node(name, op, inputs)
        return Graph(self._graph.input, list(nodes.values())[1:])

    def finished(self) -> tuple[Graph, Params]:
        """If no kernel can write the last values as int16, a table that changes nothing does."""
        if not self._ops or not can_be_last(last_writer(graph := self._laid_out())):
            name = free_name("output", self._ops.__contains__)
            last = next(reversed(self._ops), self._graph.input.name)
            self._ops[name], self._stores[name], self._inputs[name] = LeakyReLU(1), ParamStore(), [last]
            self.same_as[name], graph = self._graph.output.name, self._laid_out()
        return graph, self._stores


def with_bias(store: ParamStore, bias: Doubles) -> ParamStore:
    changed = ParamStore()
    changed.update({**store, Buffer.BIAS: bias.astype(np.float32)})
    return changed
