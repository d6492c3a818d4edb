"""From a folded graph and its grids to integers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench._graph.node import Node
from workbench._graph.store import Buffer, Doubles, Ints, Params, ParamStore
from workbench._ops.activations import Activation, PReLU, function_of
from workbench._ops.linear import Weighted
from workbench._ops.merge import Add, BroadcastAdd, Join, Multiply
from workbench._ops.norm import Scale
from workbench._ops.pool import Averaging, Interpolate
from workbench._ops.softmax import Softmax
from workbench._quant.folding import Folded, passes_values_on
from workbench._quant.integers import (
    AVERAGE_WEIGHT,
    INT32_MAX,
    LARGEST_GAIN,
    LARGEST_PAIRED_ROW,
    Grid,
    IntegerModel,
    Numbers,
    fixed_places,
    largest_sums,
    output_limit,
    window_volumes,
)
from workbench._quant.softmax import softmax_numbers

_LARGEST_BIAS = 2**30


def rounded_rows(weights: NDArray[Any], limit: int) -> tuple[NDArray[Any], Doubles]:
    """Integers up to `limit`, and each row's step. A row of zeros has a step of 0."""
    rows = weights.reshape(len(weights), -1)
    largest = np.abs(rows).max(axis=1).astype(np.float64)
    # In float32 for the speed, after scaling by a power of two so that no factor overflows it.
    fraction, exponent = np.frexp(largest)
    factors = (limit / np.where(largest > 0, fraction, 1)).astype(np.float32)
    integers = np.rint(np.ldexp(rows.astype(np.float32, copy=False), -exponent[:, None]) * factors[:, None])
    return integers.astype(np.int8 if limit == 127 else np.int32).reshape(weights.shape), largest / limit


def _heaviest_row(weights: NDArray[Any]) -> int:
    return int(abs(weights).reshape(len(weights), -1).sum(axis=1, dtype=np.int64).max())


def _rounded_like(weights: NDArray[Any], model: NDArray[Any]) -> tuple[NDArray[Any], Doubles]:
    """`rounded_rows`, with 0 just where `model` has it and no heavier rows, so that it costs a device the same."""
    is_live = (model != 0).reshape(len(model), -1)
    rows = np.where(is_live, weights.reshape(is_live.shape), 0).astype(np.float64)
    steps = abs(rows).max(axis=1) / 127
    heaviest = max(LARGEST_PAIRED_ROW, _heaviest_row(model))
    while True:
        sizes = np.maximum(np.rint(abs(rows) / np.where(steps > 0, steps, 1)[:, None]), is_live)
        if not (is_heavy := sizes.sum(axis=1) > heaviest).any():
            return np.copysign(sizes, rows).astype(np.int8).reshape(weights.shape), steps
        steps[is_heavy] *= 1.05


def _rescaling(
    weights: NDArray[Any], step: ArrayLike, offset: ArrayLike, largest: Ints, grid: Grid, limit: int
) -> Numbers:
    """For outputs of `sum * step + offset`.

    A row whose step is so fine, or 0, that its bias would not fit gets a coarser one. Its sum then counts for more than
    it should, but still for next to nothing.
    """
    ratio = np.atleast_1d(step) / grid.scale
    beyond_reach = limit + 2 + ratio * largest
    level = np.clip(np.divide(offset, grid.scale) + grid.zero + 0.5, -beyond_reach, beyond_reach)
    multiplier = np.clip(np.maximum(np.rint(ratio * 2**32), np.ceil(abs(level) * 2**32 / _LARGEST_BIAS)), 1, INT32_MAX)
    bias = np.clip(np.rint(level * 2**32 / multiplier), -_LARGEST_BIAS, _LARGEST_BIAS)
    return Numbers(weights, bias.astype(np.int32), multiplier.astype(np.int32))


def _sum_terms(
    node: Node, store: ParamStore, inputs: list[Grid], like: IntegerModel | None
) -> tuple[NDArray[Any], ArrayLike]:
    """A node's weights, and what a unit of its sum stands for."""
    op = node.op
    scales = np.array([grid.scale for grid in inputs])
    if isinstance(op, Weighted) and like is not None:
        weights, steps = _rounded_like(store[Buffer.WEIGHTS], like.numbers[node.name].weights)
        return weights, steps * scales[0]
    if isinstance(op, Weighted | Scale):
        weights, steps = rounded_rows(store[Buffer.WEIGHTS], 127 if isinstance(op, Weighted) else LARGEST_GAIN)
        return weights, steps * scales[0]
    if isinstance(op, PReLU):
        slopes = np.broadcast_to(store[Buffer.WEIGHTS], node.output_shape[-1])
        weights, steps = rounded_rows(np.column_stack([slopes, np.ones_like(slopes)]), LARGEST_GAIN)
        return weights.T, steps * scales[0]
    if isinstance(op, Add | BroadcastAdd | Join):
        return np.rint(scales / scales.max() * LARGEST_GAIN).astype(np.int32), scales.max() / LARGEST_GAIN
    if isinstance(op, Multiply):
        return np.array([2**8], np.int32), scales.prod() / 2**8
    if isinstance(op, Interpolate):
        bits, places = fixed_places(node)
        return np.ones(1, np.int32), scales[0] / 2 ** (bits * len(places))
    if isinstance(op, Averaging):
        volume = int(window_volumes(node).max())
        return np.array([total := AVERAGE_WEIGHT // volume * volume], np.int32), scales[0] / total
    raise NotImplementedError(f"layer {node.name!r}: the integer back end has no rule for {type(op).__name__}")


def integer_model(folded: Folded, own_grids: Mapping[str, Grid], like: IntegerModel | None = None) -> IntegerModel:
    """`own_grids` are those of the input, and of the nodes that do not just pass values on.

    With `like`, it has the live weights and the footprint of that model of the same graph.
    """
    graph = folded.graph
    grids = {folded.graph.input.name: own_grids[folded.graph.input.name]}
    numbers = {}
    for node in graph.nodes:
        inputs = [grids[earlier.name] for earlier in node.inputs]
        store = folded.params[node.name]
        if passes_values_on(node):
            grids[node.name] = inputs[0]
            continue
        grid = own_grids[node.name]
        limit = output_limit(graph, node)
        if isinstance(node.op, Activation):
            answers = function_of(node.op)(inputs[0].levels) / folded.table_gains.get(node.name, 1)
            table = grid.quantized(answers, limit).astype(np.int32)
            numbers[node.name] = Numbers(table, *np.zeros((2, 0), np.int32))
        elif isinstance(node.op, Softmax):
            numbers[node.name], grid = softmax_numbers(node.op, inputs[0], grid)
        else:
            weights, step = _sum_terms(node, store, inputs, like)
            if limit > 127:  # A multiplier is under a half.
                grid = Grid(max(grid.scale, float(np.float32(2.01 * np.max(step)))), 0)
            offset = store.get(Buffer.BIAS, np.zeros(1)).astype(np.float64)
            numbers[node.name] = _rescaling(
                weights, step, offset, largest_sums(node, weights, inputs[0].zero), grid, limit
            )
        grids[node.name] = grid
    model = IntegerModel(graph, grids, numbers, table_gains=folded.table_gains)
    if like is None:
        return model
    heavy = (it.name for it in graph.weighted if _heaviest_row(like.numbers[it.name].weights) > LARGEST_PAIRED_ROW)
    return replace(model, reserved=like.reserved, unpaired=frozenset(heavy))


def in_real_numbers(model: IntegerModel, node: Node) -> tuple[Doubles, Doubles]:
    """Of a node with a bias: what a unit of each row's weights stands for, and each row's bias."""
    _, bias, multiplier = model.numbers[node.name]
    grid = model.grids[node.name]
    ratio = multiplier / 2**32
    return ratio * grid.scale / model.input_grids(node)[0].scale, (bias * ratio - grid.zero - 0.5) * grid.scale


def float_params(model: IntegerModel) -> Params:
    """The parameters that the integers stand for."""
    params = {node.name: ParamStore() for node in model.graph.nodes}
    for node in (node for node in model.graph.nodes if node.parameter_shapes):
        weights = model.numbers[node.name].weights
        store = params[node.name]
        steps, bias = in_real_numbers(model, node)
        if isinstance(node.op, PReLU):
            real = (weights[0] / np.maximum(weights[1], 1))[: node.parameter_shapes[Buffer.WEIGHTS][0]]
        else:
            real = weights * steps.reshape(-1, *[1] * (weights.ndim - 1))
        arrays = {Buffer.WEIGHTS: real.astype(np.float32), Buffer.BIAS: bias.astype(np.float32), Buffer.MASK: real != 0}
        store.update({key: arrays[key] for key in node.parameter_shapes})
    return params
