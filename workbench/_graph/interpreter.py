"""Runs a graph slowly, in float64, with each op's NumPy reference. Every back end is tested against this."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._graph.store import Bools, Doubles, Params


def interpret(graph: Graph, params: Params, x: ArrayLike) -> Doubles:
    """The output for a batch, in inference mode."""
    batch: Doubles = np.asarray(x, np.float64)
    outputs = graph.propagate(batch, lambda node, inputs: evaluate_node(node, params, inputs))
    return outputs[graph.output.name]


def constants(graph: Graph, params: Params) -> dict[str, Doubles]:
    """Constant propagation: each node's output for one sample, with NaN wherever it depends on the input."""
    unknown: Doubles = np.full((1, *graph.input_shape), np.nan)
    with np.errstate(all="ignore"):
        return graph.propagate(unknown, lambda node, inputs: node.op._constants(node, params[node.name], inputs))


def needed_inputs(graph: Graph, params: Params) -> Bools:
    """A mask of the values of a sample that can affect the output."""
    known = constants(graph, params)
    needed = {node.name: np.full(node.output_shape, node is graph.output) for node in (graph.input, *graph.nodes)}
    for node in reversed(graph.nodes):
        varying = needed[node.name] & np.isnan(known[node.name][0])
        for source, needed_values in zip(node.inputs, node.op._needs(node, params[node.name], varying), strict=True):
            needed[source.name] |= needed_values
    return needed[graph.input.name]


def evaluate_node(node: Node, params: Params, inputs: Sequence[Doubles]) -> Doubles:
    return node.op._reference(node, params[node.name], inputs)
