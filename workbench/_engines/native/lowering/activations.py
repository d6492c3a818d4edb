"""Activations and dropout."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench._engines.native.packed import Fields
from workbench._engines.native.plan import NATIVE, BatchPlan, Lowered, identity
from workbench._engines.native.stages import MOST_SHARDS
from workbench._engines.native.tiles import Tiles
from workbench._graph.node import Node, Op
from workbench._graph.store import Buffer, Floats
from workbench._kernels.layers import activations as kernels
from workbench._kernels.layers import dropout, prelu, softmax
from workbench._kernels.runtime.memory import Address
from workbench._kernels.runtime.processor import LANES
from workbench._kernels.runtime.program import KernelCall
from workbench._ops import activations
from workbench._ops.dropout import Dropout
from workbench._ops.softmax import Softmax
from workbench._values import stock_class

FUNCTIONS: dict[type, Callable[[Any], tuple[float, ...]]] = {
    activations.ReLU: lambda op: (kernels.RELU, 0),
    activations.LeakyReLU: lambda op: (kernels.LEAKY_RELU, op.slope),
    activations.Sigmoid: lambda op: (kernels.SIGMOID,),
    activations.SigmoidHead: lambda op: (kernels.SIGMOID,),
    activations.Tanh: lambda op: (kernels.TANH,),
    activations.ReLU6: lambda op: (kernels.RELU6, 0, 6),
    activations.Clip: lambda op: (kernels.CLIP, *activations.bounds_of(op)),
    activations.Hardsigmoid: lambda op: (kernels.HARDSIGMOID, 0, 6),
    activations.Hardswish: lambda op: (kernels.HARDSWISH, 0, 6),
    activations.SiLU: lambda op: (kernels.SILU,),
    activations.GELU: lambda op: (kernels.TANH_GELU if op.approximate == "tanh" else kernels.GELU,),
    activations.ELU: lambda op: (kernels.ELU, op.alpha),
}
"""Each activation's kind in the kernels, and its settings."""


def kernel_function(op: Op) -> Fields:
    """The arguments that make the kernels compute an activation."""
    kind, *settings = FUNCTIONS[stock_class(op)](op)
    with np.errstate(over="ignore"):
        return {"kind": kind, "settings": np.array([*settings, 0, 0][:2], np.float32)}


def neutral_fields(channels: int) -> Fields:
    """The arguments of an activation that changes no bit, not even the sign of a zero."""
    centres, scales, shifts = (np.full(channels, value, np.float32) for value in (0.0, 1.0, -0.0))
    function = {"settings": np.zeros(2, np.float32), "kind": kernels.IDENTITY}
    return {"centres": centres, "scales": scales, "shifts": shifts} | function


def activation_arguments(x: Address, out: Address, channels: int, fields: Fields) -> kernels.Activation:
    given = {name: value for name, value in fields.items() if value is not None}
    return kernels.Activation(x, out, channels=channels, **neutral_fields(channels) | given)


def emit_activation(plan: BatchPlan, node: Node, x: Tiles, fields: Fields, *, lazy: bool = False) -> Tiles:
    y = plan.buffer(node.output_shape)
    arguments = activation_arguments(x.buffer, y, node.output_shape[-1], fields)
    stage = plan.emit_rows(kernels.activate, arguments, node.output_shape, reads=("x",), writes="out", lazy=lazy)
    return Tiles(y, source=stage if lazy else None)


def emit_gradient(
    plan: BatchPlan, node: Node, x: Tiles, grad: Tiles, fields: Fields, sums: Floats | None = None
) -> Tiles:
    """Emit the gradient of the function's argument in `emit_activation`, and perhaps the sums that batch norm needs."""
    if grad.fuse_sums and sums is not None:
        grad.fuse_sums(sums=sums)
        return grad.shared()
    dx = plan.buffer(node.input_shape) if "kind" in fields else None
    arguments = activation_arguments(x.buffer, dx, node.input_shape[-1], fields | {"grad": grad.buffer})
    stage = plan.emit_rows(kernels.activation_gradient, arguments, node.input_shape, reads=("x", "grad"), writes="out")
    if sums is not None:
        stage.sum_into(sums)
    return grad if dx is None else Tiles(dx)


@NATIVE.register(*FUNCTIONS)
def _activation(op: activations.Activation, node: Node, plan: BatchPlan, x: Tiles) -> Lowered:
    if plan.is_head(node):
        return identity(x)
    function = kernel_function(op)
    is_relu = function["kind"] == kernels.RELU
    if is_relu and x.fuse_relu:
        x.fuse_relu()
        y = x.shared()
    else:
        y = emit_activation(plan, node, x, function)

    def backward(grad: Tiles, needs_input_grad: bool) -> list[Tiles]:
        if is_relu and grad.fuse_relu_gradient:
            grad.fuse_relu_gradient(y.buffer)
            return [grad.shared()]
        return [emit_gradient(plan, node, y if is_relu else x, grad, function)]

    return y, backward


@NATIVE.register(activations.PReLU)
def _prelu(op: activations.PReLU, node: Node, plan: BatchPlan, x: Tiles) -> Lowered:
    (channels,) = node.parameter_shapes[Buffer.WEIGHTS]
    y = plan.buffer(node.output_shape)
    sites = y.size // LANES // channels
    cycles = y.size / 3
    forward = prelu.Prelu(sites, channels, x.buffer, y, plan.parameters.vector(node.name, Buffer.WEIGHTS))
    plan.emit(KernelCall.split(prelu.prelu, forward, cycles=cycles, most=sites))

    def backward(grad: Tiles, needs_input_grad: bool) -> list[Tiles]:
        shards = min(sites, MOST_SHARDS)
        dx = plan.buffer(node.input_shape)
        arguments = forward._replace(grad=grad.buffer, out=dx)
        if plan.trains(node):
            grads = plan.allocate_gradient(node.name, Buffer.WEIGHTS, shards)
            sums = np.zeros((shards, channels))
            arguments = arguments._replace(sums=sums, slope_grads=grads, shard_bytes=grads[0].nbytes)
        plan.emit(KernelCall(prelu.prelu, arguments, shards, 2 * cycles))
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
    threshold = round(op.rate * 2**dropout.RANDOM_BITS)
    scale = np.array([1 / (1 - op.rate) if op.rate < 1 else 0], np.float32)

    def dropped(values: Tiles) -> Tiles:
        out = plan.buffer(node.output_shape)
        arguments = dropout.DropoutArguments(out.size, values.buffer, out, plan.loader.keys, salt, threshold, scale)
        if op.channels:
            arguments = arguments._replace(pixel=node.output_shape[-1] * LANES, positions=node.positions)
        plan.emit_elementwise(dropout.dropout, arguments)
        return Tiles(out)

    return dropped(x), lambda grad, needs_input_grad: [dropped(grad)]
