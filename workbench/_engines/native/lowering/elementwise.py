"""Activations, Dropout, Flatten and Residual."""

import zlib
from typing import Any

import numpy as np

from workbench._engines.native.plan import Backward, Plan, lower
from workbench._engines.native.tiles import Tiles
from workbench._graph.graph import Node
from workbench._graph.node import Dropout, Flatten, LeakyReLU, ReLU, Sigmoid, Tanh
from workbench._graph.sizes import Shape
from workbench._kernels import elementwise
from workbench._kernels.buffers import Scratch
from workbench._kernels.jit import Kernel
from workbench._kernels.processor import LANES
from workbench._kernels.program import Call
from workbench._ops.containers import Residual

_KINDS = {
    ReLU: elementwise.RELU,
    LeakyReLU: elementwise.LEAKY_RELU,
    Sigmoid: elementwise.SIGMOID,
    Tanh: elementwise.TANH,
}


def _emit(plan: Plan, kernel: Kernel[Any], arguments: Any) -> Call:
    plan.emit(call := Call.split(kernel, arguments, cycles=arguments.size / 2, most=arguments.size // LANES))
    return call


def _passed_through(grad: Tiles, wanted: bool) -> Tiles:
    return grad


@lower.register
def _(layer: Flatten, node: Node, x: Tiles, plan: Plan) -> tuple[Tiles, Backward]:
    return x, _passed_through


@lower.register
def _(layer: ReLU | LeakyReLU | Sigmoid | Tanh, node: Node, x: Tiles, plan: Plan) -> tuple[Tiles, Backward]:
    kind = next(kind for cls, kind in _KINDS.items() if isinstance(layer, cls))
    slope = np.array([getattr(layer, "slope", 0)], np.float32)
    if kind == elementwise.RELU and x.rectify:
        x.rectify()
        y = x.buffer
    else:
        y = plan.buffer(node.output_shape)
        _emit(plan, elementwise.activate, elementwise.Activation(kind, slope, y.size, x.buffer, y))

    def backward(grad: Tiles, wanted: bool) -> Tiles:
        if kind == elementwise.RELU and grad.gate:
            grad.gate(y)
            return grad.shared()
        seen, dx = x.buffer if kind == elementwise.LEAKY_RELU else y, plan.buffer(node.input_shape)
        _emit(plan, elementwise.activation_gradient, elementwise.Activation(kind, slope, y.size, seen, dx, grad.buffer))
        return Tiles(dx)

    return Tiles(y), backward


@lower.register
def _(layer: Dropout, node: Node, x: Tiles, plan: Plan) -> tuple[Tiles, Backward]:
    if not plan.training or layer.rate == 0:
        return x, _passed_through
    position = list(plan.parameters.graph.walk()).index(node)
    salt = zlib.crc32(str(position).encode())
    threshold = round(layer.rate * 2**elementwise.RANDOM_BITS)
    scale = np.array([1 / (1 - layer.rate) if layer.rate < 1 else 0], np.float32)

    def dropped(values: Tiles, wanted: bool = True) -> Tiles:
        out = plan.buffer(node.output_shape)
        arguments = elementwise.Drop(out.size, values.buffer, out, plan.feed.keys, salt, threshold, scale)
        _emit(plan, elementwise.drop, arguments)
        return Tiles(out)

    return dropped(x), dropped


def _sum(plan: Plan, shape: Shape, first: Scratch, second: Scratch) -> Tiles:
    out = plan.buffer(shape)
    return Tiles.written_by(_emit(plan, elementwise.add, elementwise.Sum(out.size, first, second, out)), out)


@lower.register
def _(layer: Residual, node: Node, x: Tiles, plan: Plan) -> tuple[Tiles, Backward]:
    (main, main_backward), (shortcut, shortcut_backward) = (plan.chain(nodes, x.shared()) for nodes in node.branches)

    def backward(grad: Tiles, wanted: bool) -> Tiles:
        first, second = main_backward(grad.shared(), wanted), shortcut_backward(grad.shared(), wanted)
        return _sum(plan, node.input_shape, first.buffer, second.buffer) if wanted else grad

    return _sum(plan, node.output_shape, main.buffer, shortcut.buffer), backward
