"""The stores of a whole graph: drawn afresh, checked, and copied."""

from collections.abc import Mapping

import numpy as np

from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._graph.store import GRADIENT_OF, Buffer, Params, ParamStore
from workbench._memory import check_fits


def check_shapes(graph: Graph, params: Mapping[str, ParamStore]) -> None:
    """Refuse parameters that are missing or have the wrong shape, since users may put any array into a store."""
    for node in graph.nodes:
        for key, shape in node.parameter_shapes.items():
            array = params[node.name].get(key) if node.name in params else None
            if array is None or array.shape != shape:
                found = "is missing" if array is None else f"has shape {array.shape}"
                raise ValueError(f"{key.name} of layer {node.name!r} must have shape {shape}, but {found}")


def add_working_buffers(node: Node, store: ParamStore) -> ParamStore:
    """Give a store of parameters the output and gradient buffers that it lacks."""
    for key in (Buffer.OUTPUT, Buffer.NEURON_GRAD):
        if key not in store:
            store[key] = np.zeros((1, *node.output_shape), np.float32)
    for key, gradient in GRADIENT_OF.items():
        if key in node.parameter_shapes and gradient not in store:
            store[gradient] = np.zeros(node.parameter_shapes[key], np.float32)
    return store


def initial_params(graph: Graph, seed: int) -> Params:
    check_fits(9 * graph.parameter_count + 8 * graph.output_count, f"a network of {graph.parameter_count:,} parameters")
    rng = np.random.default_rng(seed)
    params = {}
    for node in graph.nodes:
        store = ParamStore()
        for key in node.parameter_shapes:
            store[key] = node.op._initial(node, key, rng)
        params[node.name] = add_working_buffers(node, store)
    return params


def checked_parameters(graph: Graph, params: Mapping[str, ParamStore]) -> Params:
    """New stores without outputs or gradients, float32 and 0 where masked, from stores that a user may have edited."""
    check_shapes(graph, params)
    return {node.name: _copied_store(node, params[node.name]) for node in graph.nodes}


def _copied_store(node: Node, original: ParamStore) -> ParamStore:
    store = ParamStore()
    for key in node.parameter_shapes:
        store[key] = np.array(original[key], bool if key == Buffer.MASK else np.float32, order="C")
    if Buffer.MASK in store:
        store[Buffer.WEIGHTS] = np.where(store[Buffer.MASK], store[Buffer.WEIGHTS], np.float32(0))
    return store
