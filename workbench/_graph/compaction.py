"""Rebuilds a network without the neurons and filters that no longer matter."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._graph.channels import Channels, is_depthwise, trace_channels
from workbench._graph.graph import Graph, Node, Params
from workbench._graph.node import Conv, Dense, Layer
from workbench._graph.store import Buffer, ParamStore
from workbench._ops.containers import Residual, Sequential
from workbench._ops.linear import Known, bias_from, constant_inputs, grouped_weights

Marks = NDArray[np.bool_]


def _kept_units(graph: Graph, params: Params, channels: Channels, constants: dict[str, Known]) -> Marks:
    """The units through which the input reaches the output, and one more wherever a layer would be left empty."""
    readers = []
    for node in reversed(graph.weighted):
        if (columns := channels.columns(node)) is not None:
            weights = grouped_weights(node, params[node.name])
            reads = weights.any(axis=2) & np.isnan(constants[node.name]).reshape(len(weights), 1, -1)
            readers.append((channels.outputs[node.name], reads.reshape(-1, len(columns)), columns))
    kept, count = channels.fixed.copy(), 0
    while count < (count := int(kept.sum())):
        for rows, reads, columns in readers:
            kept[columns[reads[kept[rows]].any(axis=0)]] = True
    for units in channels.outputs.values():
        kept[units[0]] |= not kept[units].any()
    return kept


def _narrowed_store(node: Node, store: ParamStore, outputs: Marks) -> ParamStore:
    narrowed = ParamStore()
    for key in node.parameter_shapes:
        narrowed[key] = store[key][outputs]
    return narrowed


def _drop_inputs(node: Node, store: ParamStore, narrowed: ParamStore, kept: tuple[Marks, Marks], known: Known) -> None:
    """Take the removed inputs out of `narrowed`, adding the constant ones to its bias."""
    inputs, outputs = kept
    columns = inputs[: store[Buffer.WEIGHTS].shape[-1]]
    for key in (Buffer.WEIGHTS, Buffer.MASK):
        narrowed[key] = np.ascontiguousarray(narrowed[key][..., columns])
    folded = bias_from(grouped_weights(node, store), np.where(inputs, np.nan, known))[outputs]
    if folded.any():
        narrowed[Buffer.BIAS] = (narrowed.get(Buffer.BIAS, 0) + folded).astype(np.float32)


def _rebuilt(nodes: Sequence[Node], changes: dict[str, dict[str, Any]]) -> list[Layer]:
    """The layers, flattened as in the graph; default names come out as before, since no layer is removed."""
    layers: list[Layer] = []
    for node in nodes:
        if isinstance(node.layer, Residual):
            main, shortcut = (_rebuilt(branch, changes) for branch in node.branches)
            layers.append(dataclasses.replace(node.layer, layers=main, shortcut=shortcut))
        else:
            layers.append(dataclasses.replace(node.layer, **changes.get(node.name, {})))
    return layers


def compact(graph: Graph, params: Params) -> tuple[Graph, Params]:
    """A smaller graph that predicts the same, with copies of the parameters. Layers keep their names."""
    channels, constants = trace_channels(graph), constant_inputs(graph, params)
    kept = _kept_units(graph, params, channels, constants)
    stores: Params = {}
    changes: dict[str, dict[str, Any]] = {}
    for node in graph.walk():
        inputs, outputs = kept[channels.inputs[node.name]], kept[channels.outputs[node.name]]
        store = stores[node.name] = _narrowed_store(node, params[node.name], outputs)
        if not isinstance(node.layer, Dense | Conv):
            continue
        change = changes[node.name] = {"units" if isinstance(node.layer, Dense) else "channels": int(outputs.sum())}
        if is_depthwise(node):
            change["groups"] = int(inputs.sum())
        else:
            _drop_inputs(node, params[node.name], store, (inputs, outputs), constants[node.name])
        change["bias"] = Buffer.BIAS in store
    smaller = Graph(Sequential(_rebuilt(graph.nodes, changes), name=graph.model.name), graph.input_shape)
    if not kept.all():  # a depthwise convolution left with one input no longer ties its outputs, so more may go
        return compact(smaller, stores)
    return smaller, stores
