"""Rebuilds a graph without the neurons and filters that no longer matter."""

import numpy as np

from workbench._graph.channels import Channels, trace_channels
from workbench._graph.graph import Graph
from workbench._graph.interpreter import constants
from workbench._graph.node import KeptChannels, Node, kept_rows
from workbench._graph.store import Bools, Doubles, Params


def _kept_units(graph: Graph, params: Params, channels: Channels, known: dict[str, Doubles]) -> Bools:
    """The units through which the input reaches the output, and one more wherever a layer would be left empty."""
    readers = [
        (
            channels.outputs[node.name],
            node.op._reads(node, params[node.name], [known[source.name] for source in node.inputs]),
            columns,
        )
        for node in reversed(graph.weighted)
        if (columns := channels.columns(node)) is not None
    ]
    kept = channels.fixed.copy()
    count = 0
    while count < kept.sum():  # until a pass adds no unit
        count = int(kept.sum())
        for rows, reads, columns in readers:
            kept[columns[reads[kept[rows]].any(axis=0)]] = True
    return _keep_one_unit_per_layer(kept, channels)


def _keep_one_unit_per_layer(kept: Bools, channels: Channels) -> Bools:
    for units in channels.outputs.values():
        kept[units[0]] |= not kept[units].any()
    return kept


def compact(graph: Graph, params: Params) -> tuple[Graph, Params]:
    """A smaller graph that predicts the same, with copies of the parameters. Nodes keep their names."""
    channels = trace_channels(graph)
    known = constants(graph, params)
    smaller, stores = _with_units(graph, params, channels, _kept_units(graph, params, channels, known), known)
    # Ties change where one channel is left, or one for each group, and then more may go.
    ties_changed = any(_tie_signature(smaller[node.name]) != _tie_signature(node) for node in graph.nodes)
    return compact(smaller, stores) if ties_changed else (smaller, stores)


def keep_units(graph: Graph, params: Params, channels: Channels, kept: Bools) -> tuple[Graph, Params]:
    """The graph and its parameters with only the `kept` units, even if the others affect the output."""
    unknown = {name: np.full((1, *graph[name].output_shape), np.nan) for name in channels.outputs}
    return _with_units(graph, params, channels, _keep_one_unit_per_layer(kept.copy(), channels), unknown)


def _with_units(
    graph: Graph, params: Params, channels: Channels, kept: Bools, known: dict[str, Doubles]
) -> tuple[Graph, Params]:
    kept_by_node = {name: kept[units] for name, units in channels.outputs.items()}
    stores: Params = {}

    def narrowed(node: Node, inputs: list[Node]) -> Node:
        kept_channels = KeptChannels(
            [kept_by_node[source.name] for source in inputs],
            kept_by_node[node.name],
            [known[source.name] for source in inputs],
        )
        if kept_channels.outputs.all() and all(source.all() for source in kept_channels.inputs):
            stores[node.name] = kept_rows(node, params[node.name], slice(None))
            return node.with_inputs(inputs)
        op, stores[node.name] = node.op._narrowed(node, params[node.name], kept_channels)
        return Node(node.name, op, inputs)

    _, *nodes = graph.propagate(graph.input, narrowed).values()
    return Graph(graph.input, nodes), stores


def _tie_signature(node: Node) -> tuple[bool, bool]:
    """What a node's channel ties depend on: whether it has one channel, and whether it is depthwise."""
    return node.output_shape[-1] == 1, node.is_depthwise
