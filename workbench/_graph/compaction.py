"""Rebuilds a graph without the neurons and filters that no longer matter."""

import numpy as np

from workbench._graph.channels import Channels, trace_channels
from workbench._graph.graph import Graph
from workbench._graph.interpreter import constants
from workbench._graph.node import Kept, Node, kept_rows
from workbench._graph.store import Doubles, Marks, Params


def _kept_units(graph: Graph, params: Params, channels: Channels, known: dict[str, Doubles]) -> Marks:
    """The units through which the input reaches the output, and one more wherever a layer would be left empty."""
    readers = [
        (
            channels.outputs[node.name],
            node.op._reads(node, params[node.name], [known[it.name] for it in node.inputs]),
            columns,
        )
        for node in reversed(graph.weighted)
        if (columns := channels.columns(node)) is not None
    ]
    kept = channels.fixed.copy()
    count = 0
    while count < (count := int(kept.sum())):
        for rows, reads, columns in readers:
            kept[columns[reads[kept[rows]].any(axis=0)]] = True
    return _leaving_none_empty(kept, channels)


def _leaving_none_empty(kept: Marks, channels: Channels) -> Marks:
    for units in channels.outputs.values():
        kept[units[0]] |= not kept[units].any()
    return kept


def compact(graph: Graph, params: Params) -> tuple[Graph, Params]:
    """A smaller graph that predicts the same, with copies of the parameters. Nodes keep their names."""
    channels = trace_channels(graph)
    known = constants(graph, params)
    smaller, stores = _with_units(graph, params, channels, _kept_units(graph, params, channels, known), known)
    # Ties change where one channel is left, or one for each group, and then more may go.
    retied = any(_is_single(smaller[node.name]) != _is_single(node) for node in graph.nodes)
    return compact(smaller, stores) if retied else (smaller, stores)


def narrowed_to(graph: Graph, params: Params, channels: Channels, kept: Marks) -> tuple[Graph, Params]:
    """Without the other units, whatever they did."""
    unknown = {name: np.full((1, *graph[name].output_shape), np.nan) for name in channels.outputs}
    return _with_units(graph, params, channels, _leaving_none_empty(kept.copy(), channels), unknown)


def _with_units(
    graph: Graph, params: Params, channels: Channels, kept: Marks, known: dict[str, Doubles]
) -> tuple[Graph, Params]:
    marks = {name: kept[units] for name, units in channels.outputs.items()}
    stores: Params = {}

    def narrowed(node: Node, inputs: list[Node]) -> Node:
        around = Kept([marks[it.name] for it in inputs], marks[node.name], [known[it.name] for it in inputs])
        if around.outputs.all() and all(it.all() for it in around.inputs):
            stores[node.name] = kept_rows(node, params[node.name], slice(None))
            return node.reading(inputs)
        op, stores[node.name] = node.op._narrowed(node, params[node.name], around)
        return Node(node.name, op, inputs)

    _, *nodes = graph.propagate(graph.input, narrowed).values()
    return Graph(graph.input, nodes), stores


def _is_single(node: Node) -> tuple[bool, bool]:
    return node.output_shape[-1] == 1, node.is_depthwise
