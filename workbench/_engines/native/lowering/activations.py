"""Activations and dropout."""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from workbench._engines.native.plan import MOST_SHARDS, NATIVE, BatchPlan, Lowered, identity
from workbench._engines.native.tiles import Tiles
from workbench._graph.node import Node
from workbench._graph.store import Buffer, Floats
from workbench._kernels.layers import channelwise, elementwise, softmax
from workbench._kernels.runtime.processor import LANES
from workbench._kernels.runtime.program import KernelCall
from workbench._ops import activations
from workbench._ops.dropout import Dropout
from workbench._ops.softmax import Softmax
from workbench._values import stock_class


class _Function(NamedTuple):
    """An activation as the kernels know it."""

    kind: int
    settings: tuple[float, ...] = ()
    gradient_reads_input: bool = True
    """Whether the gradient's formula needs the layer's input. If not, it is given the output."""


FUNCTIONS: dict[type, Callable[[Any], _Function]] = {
    activations.ReLU: lambda op: _Function(elementwise.RELU, gradient_reads_input=False),
    activations.LeakyReLU: lambda op: _Function(elementwise.LEAKY_RELU, (op.slope,)),
    activations.Sigmoid: lambda op: _Function(elementwise.SIGMOID, gradient_reads_input=False),
    activations.SigmoidHead: lambda op: _Function(elementwise.SIGMOID, gradient_reads_input=False),
    activations.Tanh: lambda op: _Function(elementwise.TANH, gradient_reads_input=False),
    activations.ReLU6: lambda op: _Function(elementwise.RELU6, (0, 6), gradient_reads_input=False),
    activations.Clip: lambda op: _Function(elementwise.CLIP, activations.bounds_of(op)),
    activations.Hardsigmoid: lambda op: _Function(elementwise.HARDSIGMOID),
    activations.Hardswish: lambda op: _Function(elementwise.HARDSWISH),
    activations.SiLU: lambda op: _Function(elementwise.SILU),
    activations.GELU: lambda op: _Function(elementwise.TANH_GELU if op.approximate == "tanh" else elementwise.GELU),
    activations.ELU: lambda op: _Function(elementwise.ELU, (op.alpha,)),
}


def kernel_function(op: activations.Activation) -> tuple[int, Floats, bool]:
    """An activation's kind, its two settings, and whether its gradient reads the input."""
    kind, settings, gradient_reads_input = FUNCTIONS[stock_class(op)](op)
    with np.errstate(over="ignore"):
        return kind, np.array([*settings, 0, 0][:2], np.float32), gradient_reads_input


@NATIVE.register(*FUNCTIONS)
def _activation(op: activations.Activation, node: Node, plan: BatchPlan, x: Tiles) -> Lowered:
    if plan.head is not None and node.name == plan.head.name:
        return identity(x)
    kind, settings, gradient_reads_input = kernel_function(op)
    if kind == elementwise.RELU and x.fuse_relu:
        x.fuse_relu()
        y = x.buffer
    else:
        y = plan.buffer(node.output_shape)
        plan.emit_elementwise(elementwise.activate, elementwise.Activation(kind, settings, y.size, x.buffer, y))

    def backward(grad: Tiles, needs_input_grad: bool) -> list[Tiles]:
        if kind == elementwise.RELU and grad.fuse_relu_gradient:
            grad.fuse_relu_gradient(y)
            return [grad.shared()]
        saved = x.buffer if gradient_reads_input else y
        dx = plan.buffer(node.input_shape)
        arguments = elementwise.Activation(kind, settings, y.size, saved, dx, grad.buffer)
        plan.emit_elementwise(elementwise.activation_gradient, arguments)
        return [Tiles(dx)]

    return Tiles(y), backward


@NATIVE.register(activations.PReLU)
def _prelu(op: activations.PReLU, node: Node, plan: BatchPlan, x: Tiles) -> Lowered:
    (channels,) = node.parameter_shapes[Buffer.WEIGHTS]
    y = plan.buffer(node.output_shape)
    sites = y.size // LANES // channels
    cycles = y.size / 3
    forward = channelwise.Prelu(sites, channels, x.buffer, y, plan.parameters.vector(node.name, Buffer.WEIGHTS))
    plan.emit(KernelCall.split(channelwise.prelu, forward, cycles=cycles, most=sites))

    def backward(grad: Tiles, needs_input_grad: bool) -> list[Tiles]:
        shards = min(sites, MOST_SHARDS)
        dx = plan.buffer(node.input_shape)
        arguments = forward._replace(grad=grad.buffer, out=dx)
        if plan.trains(node):
            grads = plan.allocate_gradient(node.name, Buffer.WEIGHTS, shards)
            sums = np.zeros((shards, channels))
            arguments = arguments._replace(sums=sums, slope_grads=grads, shard_bytes=grads[0].nbytes)
        plan.emit(KernelCall(channelwise.prelu, arguments, shards, 2 * cycles))
        return [Tiles(dx)] if needs_input_grad else []

    return Tiles(y), backward


@NATIVE.register(Softmax)
def _softmax(op: Softmax, node: Node, plan: BatchPlan, x: Tiles) -> Lowered:
    y = plan.buffer(node.output_shape)
    sites = plan.tiles * node.positions
    forward = softmax.Softmax(sites, node.output_shape[-1], LANES, op.log, x.buffer, y)
    plan.emit(KernelCall.split(softmax.softmax, forward, cycles=60 * y.size, most=sites))

    def backward(grad: Tiles, needs_input_grad: bool) -> list[Tiles]:
        dx = plan.buffer(node.input_shape)
        arguments = forward._replace(x=y, out=dx, grad=grad.buffer)
        plan.emit(KernelCall.split(softmax.softmax_gradient, arguments, cycles=4 * y.size, most=sites))
        return [Tiles(dx)]

    return Tiles(y), backward


@NATIVE.register(Dropout)
def _dropout(op: Dropout, node: Node, plan: BatchPlan, x: Tiles) -> Lowered:
    if not plan.training or op.rate == 0:
        return identity(x)
    salt = zlib.crc32(str(plan.graph.nodes.index(node)).encode())
    threshold = round(op.rate * 2**elementwise.RANDOM_BITS)
    scale = np.array([1 / (1 - op.rate) if op.rate < 1 else 0], np.float32)

    def dropped(values: Tiles) -> Tiles:
        out = plan.buffer(node.output_shape)
        arguments = elementwise.DropoutArguments(out.size, values.buffer, out, plan.loader.keys, salt, threshold, scale)
        if op.channels:
            arguments = arguments._replace(pixel=node.output_shape[-1] * LANES, positions=node.positions)
        plan.emit_elementwise(elementwise.dropout, arguments)
        return Tiles(out)

    return dropped(x), lambda grad, needs_input_grad: [dropped(grad)]
