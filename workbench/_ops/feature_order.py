"""The order of flat features: position by position after a `Flatten()`, and channel by channel in PyTorch and ONNX.

Nothing has to move at run time if the layers that read the features have their numbers reordered instead. Every flat
array belongs to one space, in which a feature keeps its place, and each space needs one order.
"""

from collections.abc import Callable, Collection
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._graph.graph import Graph
from workbench._graph.node import Channelwise, Node
from workbench._graph.store import Params, ParamStore
from workbench._ops.linear import Dense
from workbench._ops.reshape import Flatten, Rearrange, sources_of

Order = NDArray[np.intp]
"""Feature j on the channels-first side is feature order[j] here."""


def order_matters(node: Node) -> bool:
    return isinstance(node.op, Flatten) and node.input_shape[-1] not in (1, prod(node.input_shape))


class FeatureOrders:
    """The order of every flat output of a graph's nodes. Ops that work feature by feature join their inputs' spaces.

    `absorbed` names the flattens whose order the weights can absorb. The other flattens have no such weights:
    their features reach the model's output, an op that cares where they sit, or features in another order.
    """

    def __init__(self, graph: Graph, *, candidates: Collection[str] | None = None) -> None:
        if candidates is None:
            candidates = [node.name for node in graph.nodes if order_matters(node) and not _is_channels_first(node)]
        space = {node.name: node.name for node in (graph.input, *graph.nodes) if len(node.output_shape) == 1}
        permuted: dict[str, Order] = {}
        fixed_nodes = [graph.input, graph.output]
        for node in graph.nodes:
            if isinstance(node.op, Channelwise | Flatten) and node.inputs[0].name in space:
                joined = {space[source.name] for source in node.inputs}
                space = {name: node.name if space_name in joined else space_name for name, space_name in space.items()}
            elif node.name in candidates:
                permuted[node.name] = np.arange(node.output_shape[0]).reshape(-1, node.input_shape[-1]).T.ravel()
            elif not isinstance(node.op, Dense):
                fixed_nodes += [*node.inputs, node]
        identities = {node.name: np.arange(node.output_shape[0]) for node in fixed_nodes if node.name in space}
        wanted = [(space[name], order) for name, order in (*identities.items(), *permuted.items())]
        chosen = dict(wanted)
        conflicting = {space_name for space_name, order in wanted if not np.array_equal(order, chosen[space_name])}
        self.absorbed = {name for name in permuted if space[name] not in conflicting}
        reordered = {space[name] for name in self.absorbed}
        self._orders = {name: chosen[space_name] for name, space_name in space.items() if space_name in reordered}

    def affects(self, node: Node) -> bool:
        return bool(node.parameter_shapes) and (node.name in self._orders or node.inputs[0].name in self._orders)

    def to_channels_first(self, node: Node, array: NDArray[Any]) -> NDArray[Any]:
        """One of the node's parameters, in the channels-first order."""
        return self._reordered(node, array, lambda order: order)

    def to_channels_last(self, node: Node, array: NDArray[Any]) -> NDArray[Any]:
        """One of the node's parameters, from the channels-first order back in the graph's own."""
        return self._reordered(node, array, np.argsort)

    def _reordered(self, node: Node, array: NDArray[Any], permutation: Callable[[Order], Order]) -> NDArray[Any]:
        for axis, along in enumerate((node, node.inputs[0])[: array.ndim]):
            if along.name in self._orders and array.shape[axis] > 1:
                array = array.take(permutation(self._orders[along.name]), axis)
        return array


def _is_channels_first(node: Node) -> bool:
    return isinstance(node.op, Flatten) and node.op.channels_first


def with_plain_flattens(graph: Graph, params: Params) -> tuple[Graph, Params]:
    """The same function, with `Flatten()` for each channels-first flatten whose order the weights can absorb."""
    candidates = [node.name for node in graph.nodes if order_matters(node) and _is_channels_first(node)]
    if not candidates:
        return graph, params
    orders = FeatureOrders(graph, candidates=candidates)
    reordered = {}
    for node in graph.nodes:
        store = ParamStore()
        store.update({key: orders.to_channels_last(node, params[node.name][key]) for key in node.parameter_shapes})
        reordered[node.name] = store
    return graph.with_ops({name: Flatten(name=graph[name].op.name) for name in orders.absorbed}), reordered


def with_channels_first_flattens(graph: Graph) -> Graph:
    """The graph with channels-first flattens, whose weights are in the order of the exported ones."""
    absorbed = FeatureOrders(graph).absorbed
    return graph.with_ops({name: Flatten(channels_first=True, name=graph[name].op.name) for name in absorbed})


def is_loaded_by_name(graph: Graph) -> bool:
    """Whether a user's module may load the exported weights by name, in which case their order matters."""
    return all(node.op.name is not None for node in graph.weighted)


def with_own_order(graph: Graph) -> Graph:
    """The same function and parameters, but exports leave the features in the order that they have here."""
    flattens = [graph[name] for name in FeatureOrders(graph).absorbed]
    return graph.with_ops({node.name: Rearrange.of(sources_of(node), node.op.name) for node in flattens})
