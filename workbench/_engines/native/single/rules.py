"""The rules of the layers without a weight matrix, for one sample."""

import math
from functools import partial
from typing import Any

import numpy as np

from workbench._engines.native.lowering.activations import FUNCTIONS, activation_arguments, kernel_function
from workbench._engines.native.single.plan import SINGLE, VECTOR_FLOATS, SamplePlan, Values, positions_in
from workbench._graph.node import Node
from workbench._graph.shapes import OUTSIDE, Shape, round_up
from workbench._graph.store import Buffer, Doubles, Floats
from workbench._kernels.layers import activations, elementwise, single, softmax
from workbench._kernels.pooling import pool
from workbench._kernels.runtime.processor import LANES
from workbench._ops.activations import Activation, PReLU
from workbench._ops.dropout import Dropout
from workbench._ops.merge import Add, BroadcastAdd, Join, Multiply
from workbench._ops.norm import BatchNorm, Scale, scale_and_shift
from workbench._ops.pool import (
    AdaptiveAvgPool,
    AdaptiveMaxPool,
    AvgPool,
    Interpolate,
    Maximizing,
    MaxPool,
    Pool,
    tables_of,
)
from workbench._ops.reshape import Flatten, Move, Rearrange, keeps_order, sources_of
from workbench._ops.softmax import Softmax
from workbench._pooling.calls import pooling_calls
from workbench._pooling.variants import by_pixel


def _size(node: Node) -> int:
    return round_up(math.prod(node.output_shape), VECTOR_FLOATS)


def _rows(node: Node) -> int:
    """The rows that a sample fills, for the kernels that take it as one site of a tile."""
    return -(-math.prod(node.output_shape) // LANES)


@SINGLE.register(*FUNCTIONS)
def _activation(op: Activation, node: Node, plan: SamplePlan, x: Values) -> Values:
    function = kernel_function(op)
    if function["kind"] == activations.RELU and x.fuse_relu:
        x.fuse_relu()
        return Values(x.array)
    out = plan.buffer(node.output_shape)
    return plan.emit(activations.activate, activation_arguments(x.array, out, _rows(node), function))


def _by_channel(
    plan: SamplePlan, node: Node, x: Values, *, is_prelu: bool = False, **numbers: Floats | Doubles
) -> Values:
    period = min(math.lcm(node.output_shape[-1], VECTOR_FLOATS), _size(node))
    repeated = {name: np.resize(values, period).astype(np.float32) for name, values in numbers.items()}
    arrays: dict[str, Any] = {"x": x.array, "out": plan.buffer(node.output_shape), **repeated}
    return plan.emit(single.affine, single.Affine(_size(node), period, is_prelu=is_prelu, **arrays))


@SINGLE.register(PReLU)
def _prelu(op: PReLU, node: Node, plan: SamplePlan, x: Values) -> Values:
    return _by_channel(plan, node, x, is_prelu=True, gains=plan.params[node.name][Buffer.WEIGHTS])


@SINGLE.register(Scale)
def _scale(op: Scale, node: Node, plan: SamplePlan, x: Values) -> Values:
    gains, shifts = scale_and_shift(op, plan.params[node.name])
    return _by_channel(plan, node, x, gains=gains, shifts=shifts)


@SINGLE.register(BatchNorm)
def _batch_norm(op: BatchNorm, node: Node, plan: SamplePlan, x: Values) -> Values:
    store = plan.params[node.name]
    with np.errstate(all="ignore"):
        gains = store[Buffer.WEIGHTS] * (1 / np.sqrt(store[Buffer.RUNNING_VAR].astype(np.float64) + op.eps))
    return _by_channel(plan, node, x, centres=store[Buffer.RUNNING_MEAN], gains=gains, shifts=store[Buffer.BIAS])


@SINGLE.register(Softmax)
def _softmax(op: Softmax, node: Node, plan: SamplePlan, x: Values) -> Values:
    out = plan.buffer(node.output_shape)
    return plan.emit(softmax.softmax, softmax.Softmax(node.positions, node.output_shape[-1], 1, op.log, x.array, out))


@SINGLE.register(Dropout)
def _dropout(op: Dropout, node: Node, plan: SamplePlan, x: Values) -> Values:
    return x


@SINGLE.register(MaxPool, AdaptiveMaxPool, AvgPool, AdaptiveAvgPool, Interpolate)
def _pool(op: Pool, node: Node, plan: SamplePlan, x: Values) -> Values:
    operation = pool.MAXIMA if isinstance(op, Maximizing) else pool.SUMS
    *axes, width = node.input_shape
    out = plan.buffer(node.output_shape)
    windows = tables_of(op, node.input_shape).windows
    choose_parts = partial(by_pixel, operation, width=width)
    phases = pooling_calls(operation, windows, 1, width, choose_parts, x=x.array, x_positions=math.prod(axes), out=out)
    for (call,) in phases:
        call.tasks = 1  # No other thread joins in.
        plan.calls.append(call)
    return Values(out)


@SINGLE.register(Flatten, Rearrange)
def _move(op: Move, node: Node, plan: SamplePlan, x: Values) -> Values:
    return x if keeps_order(node) else Values(plan.gathered(x.array, sources_of(node).reshape(node.output_shape)))


@SINGLE.register(Join)
def _join(op: Join, node: Node, plan: SamplePlan, *inputs: Values) -> Values:
    out = plan.buffer(node.output_shape)
    first = 0
    for x, earlier in zip(inputs, node.inputs, strict=True):
        sources = np.full(node.output_shape, OUTSIDE)
        last = first + earlier.output_shape[-1]
        sources[..., first:last] = positions_in(earlier.output_shape)
        plan.copy(x.array, sources, out)
        first = last
    return Values(out)


def _broadcast(plan: SamplePlan, x: Values, shape: Shape, target_shape: Shape) -> Floats:
    if shape == target_shape:
        return x.array
    return plan.gathered(x.array, np.broadcast_to(positions_in(shape), target_shape))


@SINGLE.register(Add, BroadcastAdd, Multiply)
def _merge(op: Add | BroadcastAdd | Multiply, node: Node, plan: SamplePlan, *inputs: Values) -> Values:
    shape = node.output_shape
    size = _size(node)
    first = _broadcast(plan, inputs[0], node.inputs[0].output_shape, shape)
    second = _broadcast(plan, inputs[1], node.inputs[1].output_shape, shape)
    if isinstance(op, Multiply):
        return plan.emit(single.affine, single.Affine(size, size, first, second, plan.buffer(shape)))
    return plan.emit(elementwise.add, elementwise.Sum(first, second, plan.buffer(shape), channels=_rows(node)))
