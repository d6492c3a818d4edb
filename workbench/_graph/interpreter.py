"""Runs a graph slowly, in float64, on what each op says that it means. Every back end is held against this."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._graph.store import Doubles, Marks, Params


def interpret(graph: Graph, params: Params, x: ArrayLike) -> Doubles:
    """The output for a batch, in inference mode."""
    batch: Doubles = np.asarray(x, np.float64)
    outputs = graph.propagate(batch, lambda node, inputs: evaluate_node(node, params, inputs))
    return outputs[graph.output.name]


def constants(graph: Graph, params: Params) -> dict[str, Doubles]:
    """Each node's output for one sample: NaN wherever the model's input has a say, and else what it always is."""
    unknown: Doubles = np.full((1, *graph.input_shape), np.nan)
    with np.errstate(all="ignore"):
        return graph.propagate(unknown, lambda node, inputs: node.op._constants(node, params[node.name], inputs))


def needed_inputs(graph: Graph, params: Params) -> Marks:
    """Which values of a sample can have a say in the output."""
    known = constants(graph, params)
    needed = {node.name: np.full(node.output_shape, node is graph.output) for node in (graph.input, *graph.nodes)}
    for node in reversed(graph.nodes):
        varying = needed[node.name] & np.isnan(known[node.name][0])
        for earlier, marks in zip(node.inputs, node.op._needs(node, params[node.name], varying), strict=True):
            needed[earlier.name] |= marks
    return needed[graph.input.name]


def evaluate_node(node: Node, params: Params, inputs: Sequence[Doubles]) -> Doubles:
    return node.op._reference(node, params[node.name], inputs)
