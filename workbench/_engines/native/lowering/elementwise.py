"""Activations, Dropout, Flatten and sums."""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from workbench._engines.native.plan import NATIVE, Lowered, Plan
from workbench._engines.native.tiles import Tiles
from workbench._graph.node import Node, Op
from workbench._kernels import elementwise
from workbench._ops import activations
from workbench._ops.dropout import Dropout
from workbench._ops.merge import Add
from workbench._ops.reshape import Flatten
from workbench._values import stock_class


class _Function(NamedTuple):
    """An activation as the kernels know it."""

    kind: int
    setting: Callable[[Any], float] = lambda op: 0.0
    """The one number that they take from the op."""
    gradient_reads_input: bool = False
    """Otherwise it is given the output."""


_FUNCTIONS: dict[type, _Function] = {
    activations.ReLU: _Function(elementwise.RELU),
    activations.LeakyReLU: _Function(elementwise.LEAKY_RELU, lambda op: op.slope, gradient_reads_input=True),
    activations.Sigmoid: _Function(elementwise.SIGMOID),
    activations.Tanh: _Function(elementwise.TANH),
}


@NATIVE.register(*_FUNCTIONS)
def _activation(op: activations.Activation, node: Node, plan: Plan, x: Tiles) -> Lowered:
    kind, setting_of, gradient_reads_input = _FUNCTIONS[stock_class(op)]
    setting = np.array([setting_of(op)], np.float32)
    if kind == elementwise.RELU and x.rectify:
        x.rectify()
        y = x.buffer
    else:
        y = plan.buffer(node.output_shape)
        plan.emit_by_value(elementwise.activate, elementwise.Activation(kind, setting, y.size, x.buffer, y))

    def backward(grad: Tiles, wanted: bool) -> list[Tiles]:
        if kind == elementwise.RELU and grad.gate:
            grad.gate(y)
            return [grad.shared()]
        seen, dx = x.buffer if gradient_reads_input else y, plan.buffer(node.input_shape)
        arguments = elementwise.Activation(kind, setting, y.size, seen, dx, grad.buffer)
        plan.emit_by_value(elementwise.activation_gradient, arguments)
        return [Tiles(dx)]

    return Tiles(y), backward


@NATIVE.register(Flatten)
def _unchanged(op: Op, node: Node, plan: Plan, x: Tiles) -> Lowered:
    return x, lambda grad, wanted: [grad]


@NATIVE.register(Dropout)
def _dropout(op: Dropout, node: Node, plan: Plan, x: Tiles) -> Lowered:
    if not plan.training or op.rate == 0:
        return _unchanged(op, node, plan, x)
    salt = zlib.crc32(str(plan.graph.nodes.index(node)).encode())
    threshold = round(op.rate * 2**elementwise.RANDOM_BITS)
    scale = np.array([1 / (1 - op.rate) if op.rate < 1 else 0], np.float32)

    def dropped(values: Tiles) -> Tiles:
        out = plan.buffer(node.output_shape)
        arguments = elementwise.Drop(out.size, values.buffer, out, plan.feed.keys, salt, threshold, scale)
        plan.emit_by_value(elementwise.drop, arguments)
        return Tiles(out)

    return dropped(x), lambda grad, wanted: [dropped(grad)]


@NATIVE.register(Add)
def _add(op: Add, node: Node, plan: Plan, first: Tiles, second: Tiles) -> Lowered:
    return plan.sum(node.output_shape, first, second), lambda grad, wanted: [grad.shared(), grad.shared()]
