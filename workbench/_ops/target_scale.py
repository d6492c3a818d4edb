"""The fixed scale that ends a network which was trained on standardised targets, and gives them their units."""

import numpy as np

from workbench._graph.graph import Graph
from workbench._graph.store import Buffer, Doubles, Params
from workbench._ops.activations import LeakyReLU, ReLU
from workbench._ops.containers import with_last
from workbench._ops.linear import Weighted
from workbench._ops.norm import Scale, followed_by_scale, scale_store


def with_scale(graph: Graph, params: Params, factor: Doubles, shift: Doubles) -> tuple[Graph, Params]:
    """The model with a `Scale` at its end, which `without_last` takes off again."""
    return with_last(graph, params, "target_scale", Scale(), scale_store(factor, shift))


def ends_in_scale(graph: Graph, params: Params, factor: Doubles, shift: Doubles) -> bool:
    if not isinstance(graph.output.op, Scale) or len(graph.nodes) == 1:
        return False
    store = params[graph.output.name]
    return np.array_equal(store[Buffer.WEIGHTS], factor) and np.array_equal(store[Buffer.BIAS], shift)


def rescaled(graph: Graph, params: Params, factor: Doubles, shift: Doubles) -> tuple[Graph, Params]:
    """The model that `with_scale` gives, with the scale folded into the last layer where possible."""
    last = graph.output
    if not shift.any() and isinstance(last.op, ReLU | LeakyReLU) and len(graph.readers[last.inputs[0].name]) == 1:
        (last,) = last.inputs
    has_bias = Buffer.BIAS in last.parameter_shapes
    if not isinstance(last.op, Weighted | Scale) or (shift.any() and not has_bias):
        return with_scale(graph, params, factor, shift)
    store = followed_by_scale(params[last.name], scale_store(factor, shift))
    if not has_bias:
        del store[Buffer.BIAS]
    return graph, params | {last.name: store}
