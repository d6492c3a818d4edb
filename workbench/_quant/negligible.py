"""Drops the weights that are too small to matter, such as those of a unit that weight decay has worn away.

Rounding would scale each such row up to the whole of int8. No data is used, so the footprint can know of it. A small
weight may well read a large value, so each weight is judged by an estimate of what it adds to its row.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._graph.store import Bools, Buffer, Doubles, Params, ParamStore
from workbench._ops.norm import BatchNorm, scale_and_shift
from workbench._quant.equalizing import by_input, grouped_weights, scale_groups
from workbench._quant.rules import ChannelSizes, is_affine, rule_of

# Shares below which something is dropped. Int8 loses 1e-3 anyway: the rest is a margin for wrong estimates.
_NEGLIGIBLE = 1e-8
_NEGLIGIBLE_IF_WEAK = 1e-5
"""The share for a channel that is also `_WEAK` beside the others of its layer."""
_WEAK = 1e-2
_UNREAD = 1e-12
"""An input is unread if its weights are under this share of the others'. Raw columns can differ hugely in size."""
_TINY = 1e-18


def input_weights(graph: Graph, params: Params) -> Doubles:
    """The largest weight that reads each input channel, or 0 if none does."""
    scaling = scale_groups(graph, {}, (graph.input_shape[-1], 0))
    inputs = scaling.units[graph.input.name]
    largest = np.zeros(len(scaling.fixed))
    for node in filter(is_affine, graph.nodes):
        if np.isin(read := scaling.units[node.inputs[0].name], inputs).any():
            store = params[node.name]
            if isinstance(node.op, BatchNorm):
                weights = abs(scale_and_shift(node.op, store)[0])
            else:
                weights = abs(grouped_weights(node, store)).max(axis=(1, 2)).ravel()
            np.maximum.at(largest, read, weights)
    return largest[inputs]


def without_negligible(graph: Graph, params: Params) -> tuple[Params, ChannelSizes]:
    """The parameters with the negligible weights at 0, and the sizes of the model's outputs."""
    weights = input_weights(graph, params)
    is_read = weights > max(_UNREAD * weights.max(), _TINY)
    # An input is taken to be as large as it must be for its weights to matter.
    start = 1 / np.where(is_read, weights, weights.max() if is_read.any() else 1)
    kept = dict(params)

    def step(node: Node, inputs: list[ChannelSizes]) -> ChannelSizes:
        if isinstance(node.op, BatchNorm):
            kept[node.name], sizes = _prune_norm(node.op, params[node.name])
            return sizes
        if is_affine(node):
            kept[node.name], sizes = _prune_layer(node, params[node.name], inputs[0])
            return sizes
        return rule_of(node).estimate_sizes(node, inputs)

    with np.errstate(over="ignore", invalid="ignore"):
        return kept, graph.propagate(ChannelSizes(start, start), step)[graph.output.name]


def _is_constant(spread: Doubles, peak: Doubles, bias: NDArray[Any]) -> Bools:
    """The rows that vary by nothing, beside both their own bias and the other rows."""
    is_lost_in_bias = peak < np.finfo(np.float32).eps * bias
    return np.asarray((is_lost_in_bias & (spread < _NEGLIGIBLE_IF_WEAK * spread.max())) | (peak < _TINY))


def _prune_norm(op: BatchNorm, store: ParamStore) -> tuple[ParamStore, ChannelSizes]:
    """Zero a batch norm's negligible weights. They are its outputs' spread, whatever it reads."""
    spread = abs(store[Buffer.WEIGHTS]).astype(np.float64)
    bias = abs(store[Buffer.BIAS])
    pruned = store.copy()
    pruned[Buffer.WEIGHTS][_is_constant(spread, spread, bias)] = 0
    return pruned, ChannelSizes(spread, spread + np.maximum(abs(scale_and_shift(op, store)[1]), bias))


def _prune_layer(node: Node, store: ParamStore, inputs: ChannelSizes) -> tuple[ParamStore, ChannelSizes]:
    """Zero a layer's negligible weights, and estimate the sizes of its outputs."""
    weights = abs(grouped_weights(node, store))
    bias = abs(store.get(Buffer.BIAS, np.zeros(1)))
    squares = np.square(weights, dtype=np.float64).sum(axis=2, keepdims=True)
    spread, peak = (np.sqrt((squares * by_input(weights, it**2)).sum(axis=3).ravel()) for it in inputs)
    share = np.where(inputs.peak < _WEAK * inputs.spread.max(), _NEGLIGIBLE_IF_WEAK, _NEGLIGIBLE)
    limits = np.where(_is_constant(spread, peak, bias), np.inf, spread).reshape(len(weights), -1, 1, 1)
    dropped = (weights * by_input(weights, inputs.peak / share) < limits) & (weights > 0)
    if dropped.any():
        store = store.copy()
        store[Buffer.WEIGHTS][dropped.reshape(store[Buffer.WEIGHTS].shape)] = 0
    return store, ChannelSizes(spread, peak + bias)
