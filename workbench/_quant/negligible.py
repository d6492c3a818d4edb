"""Drops the weights that are too small to matter, such as those of a unit that weight decay has worn away.

Rounding would scale each such row up to the whole of int8. No data is used, so the footprint can know of it. A small
weight may well read a large value, so each weight is judged by an estimate of what it adds to its row.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._graph.store import Buffer, Doubles, Marks, Params, ParamStore
from workbench._ops.activations import Activation, function_of
from workbench._ops.merge import Join, Multiply
from workbench._ops.norm import BatchNorm, scale_and_shift
from workbench._ops.reshape import Move
from workbench._quant.equalizing import by_input, freedom_of, is_affine, live_weights, moved_channels

# Shares below which something is dropped. Int8 loses 1e-3 anyway: the rest is a margin for wrong estimates.
_NEGLIGIBLE = 1e-8
_NEGLIGIBLE_IF_FAINT = 1e-5
"""For a channel that is also `_FAINT` beside the others of its layer."""
_FAINT = 1e-2
_UNREAD = 1e-12
"""Of an input's weights against those of the others. Raw columns can differ by many powers of ten."""
_NOTHING = 1e-18


class Sizes(NamedTuple):
    """Estimates for each channel: how much it varies, and how far from 0 it gets."""

    spread: Doubles
    reach: Doubles


def input_weights(graph: Graph, params: Params) -> Doubles:
    """For each input channel, the largest weight that reads it; 0 if none does."""
    freedom = freedom_of(graph, {}, (graph.input_shape[-1], 0))
    inputs = freedom.units[graph.input.name]
    largest = np.zeros(len(freedom.fixed))
    for node in filter(is_affine, graph.nodes):
        if np.isin(read := freedom.units[node.inputs[0].name], inputs).any():
            store = params[node.name]
            weights = (
                scale_and_shift(node.op, store)[0] if isinstance(node.op, BatchNorm) else live_weights(node, store)
            )
            np.maximum.at(largest, read, abs(weights) if weights.ndim == 1 else abs(weights).max(axis=(1, 2)).ravel())
    return largest[inputs]


def without_negligible(graph: Graph, params: Params) -> tuple[Params, Sizes]:
    """The parameters with those weights at 0, and the sizes of the model's outputs."""
    weights = input_weights(graph, params)
    is_read = weights > max(_UNREAD * weights.max(), _NOTHING)
    # An input is taken to be as large as it must be for its weights to matter.
    start = 1 / np.where(is_read, weights, weights.max() if is_read.any() else 1)
    kept = dict(params)

    def step(node: Node, inputs: list[Sizes]) -> Sizes:
        if isinstance(node.op, BatchNorm):
            kept[node.name], sizes = _thinned_norm(node.op, params[node.name])
            return sizes
        if is_affine(node):
            kept[node.name], sizes = _thinned(node, params[node.name], inputs[0])
            return sizes
        return _sizes(node, inputs)

    with np.errstate(over="ignore", invalid="ignore"):
        return kept, graph.propagate(Sizes(start, start), step)[graph.output.name]


def _is_constant(spread: Doubles, reach: Doubles, bias: NDArray[Any]) -> Marks:
    """The rows that vary by nothing, beside both their own bias and the other rows."""
    is_lost_in_bias = reach < np.finfo(np.float32).eps * bias
    return np.asarray((is_lost_in_bias & (spread < _NEGLIGIBLE_IF_FAINT * spread.max())) | (reach < _NOTHING))


def _thinned_norm(op: BatchNorm, store: ParamStore) -> tuple[ParamStore, Sizes]:
    """A batch norm's weights are its outputs' spread, whatever it reads."""
    spread = abs(store[Buffer.WEIGHTS]).astype(np.float64)
    bias = abs(store[Buffer.BIAS])
    thinned = store.copy()
    thinned[Buffer.WEIGHTS][_is_constant(spread, spread, bias)] = 0
    return thinned, Sizes(spread, spread + np.maximum(abs(scale_and_shift(op, store)[1]), bias))


def _thinned(node: Node, store: ParamStore, inputs: Sizes) -> tuple[ParamStore, Sizes]:
    weights = abs(live_weights(node, store))
    bias = abs(store.get(Buffer.BIAS, np.zeros(1)))
    squares = np.square(weights, dtype=np.float64).sum(axis=2, keepdims=True)
    spread, reach = (np.sqrt((squares * by_input(weights, it**2)).sum(axis=3).ravel()) for it in inputs)
    share = np.where(inputs.reach < _FAINT * inputs.spread.max(), _NEGLIGIBLE_IF_FAINT, _NEGLIGIBLE)
    limits = np.where(_is_constant(spread, reach, bias), np.inf, spread).reshape(len(weights), -1, 1, 1)
    dropped = (weights * by_input(weights, inputs.reach / share) < limits) & (weights > 0)
    if dropped.any():
        store = store.copy()
        store[Buffer.WEIGHTS][dropped.reshape(store[Buffer.WEIGHTS].shape)] = 0
    return store, Sizes(spread, reach + bias)


def _sizes(node: Node, inputs: list[Sizes]) -> Sizes:
    op = node.op
    spread, reach = inputs[0]
    if isinstance(op, Activation):
        function = function_of(op)
        spread = np.maximum(*(abs(function(sign * spread) - function(0 * spread)) for sign in (1, -1)))
        return Sizes(spread, np.maximum(abs(function(reach)), abs(function(-reach))))
    if isinstance(op, Join):
        return Sizes(*map(np.concatenate, zip(*inputs, strict=True)))
    if isinstance(op, Move):
        outputs, origins = moved_channels(node)
        moved = np.zeros((2, node.output_shape[-1]))
        for to, values in zip(moved, inputs[0], strict=True):
            np.maximum.at(to, outputs, values[origins])
        return Sizes(*moved)
    if isinstance(op, Multiply):
        return Sizes(spread * inputs[1].spread, reach * inputs[1].reach)
    if len(inputs) == 2:
        return Sizes(np.hypot(spread, inputs[1].spread), np.hypot(reach, inputs[1].reach))
    return inputs[0]
