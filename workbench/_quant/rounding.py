"""Rounds a folded graph to an `IntegerModel`, and gives back the floats that such a model stands for."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from workbench._graph.node import Node
from workbench._graph.store import Buffer, Params, ParamStore
from workbench._quant.folding import Folded
from workbench._quant.formats import LARGEST_PAIRED_ROW, QuantParams, largest_row_norm, real_scale_and_bias
from workbench._quant.integers import IntegerModel, output_limit
from workbench._quant.rules import FloatLayer, rule_of


def integer_model(folded: Folded, chosen: Mapping[str, QuantParams], like: IntegerModel | None = None) -> IntegerModel:
    """Round every layer. `chosen` covers the input, and the nodes that do not just pass values on.

    With `like`, the result has the live weights and the footprint of that model of the same graph.
    """
    graph = folded.graph
    quant_params = {graph.input.name: chosen[graph.input.name]}
    constants = {}
    for node in graph.nodes:
        name = node.name
        rule = rule_of(node)
        inputs = [quant_params[earlier.name] for earlier in node.inputs]
        if rule.passes_values_on:
            quant_params[name] = inputs[0]
            continue
        layer = FloatLayer(
            node,
            folded.params[name],
            inputs,
            chosen[name],
            output_limit(graph, node),
            table_gain=folded.table_gains.get(name, 1),
            template=None if like is None else like.constants[name].weights,
        )
        constants[name], quant_params[name] = rule.quantize(layer)
    model = IntegerModel(graph, quant_params, constants, table_gains=folded.table_gains, bounds=folded.bounds)
    if like is None:
        return model
    norms = {node.name: largest_row_norm(like.constants[node.name].weights) for node in graph.weighted}
    unpaired = frozenset(name for name, norm in norms.items() if norm > LARGEST_PAIRED_ROW)
    return replace(model, reserved=like.reserved, unpaired=unpaired)


def float_params(model: IntegerModel) -> Params:
    """The parameters that the integers stand for."""
    return {node.name: float_store(model, node) for node in model.graph.nodes}


def float_store(model: IntegerModel, node: Node) -> ParamStore:
    """The parameters that one node's integers stand for."""
    store = ParamStore()
    if node.parameter_shapes:
        layer = model.layer(node)
        weights = rule_of(node).real_weights(layer)
        _, bias = real_scale_and_bias(layer)
        arrays = {
            Buffer.WEIGHTS: weights.astype(np.float32),
            Buffer.BIAS: bias.astype(np.float32),
            Buffer.MASK: weights != 0,
        }
        store.update({key: arrays[key] for key in node.parameter_shapes})
    return store
