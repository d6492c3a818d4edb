"""Tells whether a graph's outputs are probabilities, though it does not end in their sigmoid."""

from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._ops.activations import Clip, Sigmoid, SigmoidHead
from workbench._ops.dropout import Dropout
from workbench._ops.merge import Add, Join, Multiply
from workbench._ops.norm import Scale
from workbench._ops.pool import Pool
from workbench._ops.reshape import Move


def gives_probabilities(graph: Graph) -> bool:
    """Whether its outputs come from sigmoids, and are at most clamped, pooled, multiplied or averaged after those."""

    def step(node: Node, inputs: list[str]) -> str:
        if isinstance(node.op, Sigmoid | SigmoidHead):
            return "probability"
        if isinstance(node.op, Clip | Pool | Move | Dropout | Join | Multiply) and set(inputs) == {"probability"}:
            return "probability"
        if isinstance(node.op, Add) and "other" not in inputs:
            return "sum"
        return "probability" if isinstance(node.op, Scale) and inputs == ["sum"] else "other"

    return graph.propagate("other", step)[graph.output.name] == "probability"
