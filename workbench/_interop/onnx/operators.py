"""The ONNX back end: a network as ONNX operators."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray

from workbench import nn
from workbench._graph.graph import Rules
from workbench._graph.node import Node, Op
from workbench._graph.shapes import OUTSIDE, AdaptiveAxis, Axis, SlidingAxis
from workbench._interop.channels_first import ChannelsFirstView, broadcasting_shapes, channels_first
from workbench._interop.moves import move_steps
from workbench._interop.onnx.widths import Widths
from workbench._notices import free_name
from workbench._ops.activations import SigmoidHead
from workbench._ops.linear import ConvTranspose
from workbench._ops.merge import Add, BroadcastAdd, Join, Multiply
from workbench._ops.norm import Scale
from workbench._ops.pool import Interpolate, windows_of
from workbench._ops.reshape import Move, Rearrange
from workbench._ops.softmax import Softmax
from workbench._values import stock_class

INPUT = "input"
OUTPUT = "output"

ONNX = Rules[str]("ONNX")
"""A rule takes (op, node, builder, *names of its inputs), adds operators, and returns the name of its output."""


def onnx_graph(builder: "Builder") -> onnx.GraphProto:
    view = builder.view
    names = view.graph.propagate(
        builder.finish(view.graph.input, INPUT),
        lambda node, inputs: builder.finish(node, ONNX.apply(node, builder, *inputs)),
    )
    if names[view.graph.output.name] == INPUT:
        builder.operator("Identity", "identity", INPUT)
    builder.operators[-1].output[0] = OUTPUT
    source, target = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *channels_first(shape)])
        for name, shape in ((INPUT, view.graph.input_shape), (OUTPUT, view.graph.output_shape))
    )
    return onnx.helper.make_graph(builder.operators, "network", [source], [target], builder.constants)


class Builder:
    """Collects the operators and initializers of an ONNX graph, each under a name of its own."""

    def __init__(self, view: ChannelsFirstView, *, round_up: bool = True) -> None:
        self.view = view
        self.widths = Widths(view, round_up=round_up)
        self._names = {INPUT, OUTPUT}
        self.operators: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def operator(self, kind: str, name: str, *inputs: str, **attributes: Any) -> str:
        name = self._claim(name)
        self.operators.append(onnx.helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def constant(self, name: str, value: ArrayLike, dtype: type[np.generic] = np.float32) -> str:
        name = self._claim(name)
        self.constants.append(onnx.numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def layer(self, kind: str, node: Node, *inputs: str, **attributes: Any) -> str:
        """Add one operator that is the whole of a node, with the node's parameters as its last inputs."""
        return self.operator(kind, node.name, *inputs, *self.add_parameters(node), **attributes)

    def add_parameters(self, node: Node) -> list[str]:
        """Add the node's parameters as initializers, and return their names."""
        return [self.constant(f"{node.name}.{key}", array) for key, array in self.widths.arrays(node).items()]

    def finish(self, node: Node, x: str) -> str:
        """The name of what the node's readers get of its output. A quantized graph rounds it here."""
        return x

    def by_channel(self, node: Node) -> list[str]:
        """Add the node's parameters, shaped to broadcast over positions, and return their names."""
        shape = (-1, *[1] * (len(node.input_shape) - 1))
        return [
            self.constant(f"{node.name}.{key}", array.reshape(shape)) for key, array in self.widths.arrays(node).items()
        ]

    def with_scalar(self, kind: str, name: str, x: str, number: float) -> str:
        return self.operator(kind, name, x, self.constant(f"{name}.number", number))

    def with_integers(self, kind: str, name: str, x: str, *lists: Sequence[int], **attributes: Any) -> str:
        arguments = [self.constant(f"{name}.argument", values, np.int64) for values in lists]
        return self.operator(kind, name, x, *arguments, **attributes)

    def _claim(self, wanted: str) -> str:
        name = free_name(wanted, self._names.__contains__)
        self._names.add(name)
        return name


_ONE_OPERATOR: dict[type, tuple[str, Callable[[Any], dict[str, Any]]]] = {
    nn.Dense: ("Gemm", lambda op: {"transB": 1}),
    nn.BatchNorm: ("BatchNormalization", lambda op: {"epsilon": op.eps}),
    nn.ReLU: ("Relu", lambda op: {}),
    nn.LeakyReLU: ("LeakyRelu", lambda op: {"alpha": op.slope}),
    nn.Sigmoid: ("Sigmoid", lambda op: {}),
    SigmoidHead: ("Sigmoid", lambda op: {}),
    nn.Tanh: ("Tanh", lambda op: {}),
    nn.Hardsigmoid: ("HardSigmoid", lambda op: {"alpha": 1 / 6}),
    nn.Hardswish: ("HardSwish", lambda op: {}),
    nn.ELU: ("Elu", lambda op: {"alpha": op.alpha}),
    Join: ("Concat", lambda op: {"axis": 1}),
}


@ONNX.register(*_ONE_OPERATOR)
def _one_operator(op: Op, node: Node, builder: Builder, *inputs: str) -> str:
    kind, attributes = _ONE_OPERATOR[stock_class(op)]
    return builder.layer(kind, node, *inputs, **attributes(op))


@ONNX.register(nn.Conv)
def _conv(op: nn.Conv, node: Node, builder: Builder, x: str) -> str:
    pads = [axis.before for axis in node.axes] + [axis.after for axis in node.axes]
    return builder.layer("Conv", node, x, **_window(node.axes), pads=pads, group=builder.widths.groups(node))


@ONNX.register(ConvTranspose)
def _transposed_conv(op: ConvTranspose, node: Node, builder: Builder, x: str) -> str:
    pads = [axis.before for axis in node.axes] + [max(0, axis.after) for axis in node.axes]
    extras = [max(0, -axis.after) for axis in node.axes]
    return builder.layer(
        "ConvTranspose", node, x, **_window(node.axes), pads=pads, output_padding=extras, group=op.groups
    )


@ONNX.register(Scale)
def _scale(op: Scale, node: Node, builder: Builder, x: str) -> str:
    scale, shift = builder.by_channel(node)
    return builder.operator("Add", node.name, builder.operator("Mul", f"{node.name}.scaled", x, scale), shift)


@ONNX.register(nn.PReLU)
def _prelu(op: nn.PReLU, node: Node, builder: Builder, x: str) -> str:
    return builder.operator("PRelu", node.name, x, *builder.by_channel(node))


@ONNX.register(nn.Clip, nn.ReLU6)
def _clip(op: nn.Clip | nn.ReLU6, node: Node, builder: Builder, x: str) -> str:
    bounds = (op.low, op.high) if isinstance(op, nn.Clip) else (0, 6)
    names = ["" if bound is None else builder.constant(f"{node.name}.bound", bound) for bound in bounds]
    return builder.operator("Clip", node.name, x, *names)


@ONNX.register(Softmax)
def _softmax(op: Softmax, node: Node, builder: Builder, x: str) -> str:
    return builder.operator("LogSoftmax" if op.log else "Softmax", node.name, x, axis=1)


@ONNX.register(nn.SiLU)
def _silu(op: nn.SiLU, node: Node, builder: Builder, x: str) -> str:
    return builder.operator("Mul", node.name, x, builder.operator("Sigmoid", f"{node.name}.gate", x))


@ONNX.register(nn.GELU)
def _gelu(op: nn.GELU, node: Node, builder: Builder, x: str) -> str:
    part = f"{node.name}.part"
    if op.approximate == "tanh":
        cubic = builder.with_scalar("Mul", part, builder.with_scalar("Pow", part, x, 3), 0.044715)
        inner = builder.with_scalar("Mul", part, builder.operator("Add", part, x, cubic), math.sqrt(2 / math.pi))
        curve = builder.operator("Tanh", part, inner)
    else:
        curve = builder.operator("Erf", part, builder.with_scalar("Div", part, x, math.sqrt(2)))
    gate = builder.with_scalar("Add", part, curve, 1)
    return builder.with_scalar("Mul", node.name, builder.operator("Mul", part, x, gate), 0.5)


@ONNX.register(Add, BroadcastAdd, Multiply)
def _merge(op: Op, node: Node, builder: Builder, *inputs: str) -> str:
    operands = [
        x if shape is None else builder.with_integers("Reshape", f"{node.name}.operand", x, [0, -1, *shape[1:]])
        for x, shape in zip(inputs, broadcasting_shapes(node), strict=True)
    ]
    return builder.operator("Mul" if isinstance(op, Multiply) else "Add", node.name, *operands)


@ONNX.register(nn.Flatten, Rearrange)
def _move(op: Move, node: Node, builder: Builder, x: str) -> str:
    name = node.name
    rank = len(node.input_shape)
    if isinstance(op, nn.Flatten):
        if not builder.view.is_flatten(node):
            x = builder.operator("Transpose", f"{name}.channels_last", x, perm=[0, *range(2, rank + 1), 1])
        return builder.layer("Flatten", node, x, axis=1)
    for kind, values, axis in move_steps(node):
        if kind == "slice":
            x = builder.with_integers("Slice", name, x, values[:1], values[1:2], [axis], values[2:])
        elif kind == "pad":
            x = builder.with_integers(
                "Pad", name, x, [side * (position == axis) for side in values for position in range(rank + 1)]
            )
            if any(
                isinstance(reader.op, nn.MaxPool | nn.AdaptiveMaxPool)
                for reader in builder.view.graph.readers[node.name]
            ):
                # onnxruntime 1.19 would make these zeros the pool's own padding, which never wins.
                x = builder.operator("Concat", name, x, axis=1)
        elif kind == "gather":
            x = builder.with_integers("Gather", name, x, values, axis=axis)
        elif kind == "transpose":
            x = builder.operator("Transpose", name, x, perm=values)
        else:
            x = builder.with_integers("Reshape", name, x, [0, *values])
            rank = len(values)
    return x


@ONNX.register(nn.Dropout)
def _dropout(op: nn.Dropout, node: Node, builder: Builder, x: str) -> str:
    return x


@ONNX.register(nn.MaxPool)
def _max_pool(op: nn.MaxPool, node: Node, builder: Builder, x: str) -> str:
    name = node.name
    axes = node.axes
    before = [axis.before for axis in axes]
    after = [_end_padding(axis) for axis in axes]
    # onnxruntime refuses padding as wide as the kernel, which a dilated window's overhang can be.
    if any(amount >= axis.kernel for amount, axis in zip(after, axes, strict=True)):
        pads = builder.constant(f"{name}.pads", [0, 0, *before, 0, 0, *after], np.int64)
        x = builder.operator("Pad", f"{name}.padded", x, pads, builder.constant(f"{name}.fill", -np.inf))
        return builder.operator("MaxPool", name, x, **_window(axes))
    return builder.operator("MaxPool", name, x, **_window(axes), pads=before + after)


@ONNX.register(nn.AvgPool)
def _average_pool(op: nn.AvgPool, node: Node, builder: Builder, x: str) -> str:
    name = node.name
    axes = node.axes
    window = _window(axes)
    del window["dilations"]
    pads = [axis.before for axis in axes] + [_end_padding(axis) for axis in axes]
    count_padding = op.count_include_pad and any(axis.before for axis in axes)
    x = builder.operator("AveragePool", name, x, **window, pads=pads, count_include_pad=int(count_padding))
    if not count_padding or all(_end_padding(axis) == axis.after for axis in axes):
        return x
    # The overhang was counted with the padding, and must not be.
    correction: NDArray[Any] = np.ones(())
    for axis in axes:
        correction = np.multiply.outer(correction, axis.kernel / axis.padded_counts())
    return builder.operator("Mul", f"{name}.corrected", x, builder.constant(f"{name}.correction", correction))


@ONNX.register(nn.AdaptiveAvgPool)
def _adaptive_pool(op: nn.AdaptiveAvgPool, node: Node, builder: Builder, x: str) -> str:
    name = node.name
    axes = list(map(AdaptiveAxis, node.input_shape[:-1], node.output_shape))
    if all(axis.outputs == 1 for axis in axes):
        return builder.operator("GlobalAveragePool", name, x)
    if all(axis.size % axis.outputs == 0 for axis in axes):
        widths = [axis.size // axis.outputs for axis in axes]
        return builder.operator("AveragePool", name, x, kernel_shape=widths, strides=widths)
    # ONNX has no uneven windows: average the last axis by a matrix product, and rotate the next into its place.
    for axis in reversed(axes):
        x = builder.operator("MatMul", name, x, builder.constant(f"{name}.means", _averaging_matrix(axis)))
        if len(axes) > 1:
            x = builder.operator("Transpose", name, x, perm=[0, 1, len(axes) + 1, *range(2, len(axes) + 1)])
    return x


@ONNX.register(nn.AdaptiveMaxPool)
def _adaptive_max_pool(op: nn.AdaptiveMaxPool, node: Node, builder: Builder, x: str) -> str:
    if node.positions == 1:
        return builder.operator("GlobalMaxPool", node.name, x)
    widths = []
    for position, axis in enumerate(windows_of(op, node.input_shape), 2):
        widths.append(axis.kernel if axis.size % axis.outputs else axis.size // axis.outputs)
        if axis.size % axis.outputs:  # Uneven windows are laid side by side, the short ones filled with repeats.
            members = np.maximum.accumulate(axis.members(), axis=1).ravel().tolist()
            x = builder.with_integers("Gather", f"{node.name}.windows", x, members, axis=position)
    return builder.operator("MaxPool", node.name, x, kernel_shape=widths, strides=widths)


@ONNX.register(Interpolate)
def _interpolate(op: Interpolate, node: Node, builder: Builder, x: str) -> str:
    name = node.name
    mode = "align_corners" if op.align_corners else "half_pixel"
    sizes = builder.constant(f"{name}.spatial", node.output_shape[:-1], np.int64)
    sizes = builder.operator(
        "Concat", f"{name}.sizes", builder.operator("Shape", f"{name}.kept", x, end=2), sizes, axis=0
    )
    return builder.operator("Resize", name, x, "", "", sizes, mode="linear", coordinate_transformation_mode=mode)


def _window(axes: Sequence[SlidingAxis]) -> dict[str, list[int]]:
    return {
        "kernel_shape": [axis.kernel for axis in axes],
        "strides": [axis.stride for axis in axes],
        "dilations": [axis.dilation for axis in axes],
    }


def _end_padding(axis: SlidingAxis) -> int:
    """Padding that holds the last window, in place of ceil_mode, on whose last window ONNX runtimes disagree."""
    return max(axis.after, (axis.outputs - 1) * axis.stride + axis.reach - axis.size - axis.before)


def _averaging_matrix(axis: Axis) -> NDArray[np.float64]:
    matrix = np.zeros((axis.size, axis.outputs))
    for window, members in enumerate(axis.members()):
        inside = members[members != OUTSIDE]
        matrix[inside, window] = 1 / len(inside)
    return matrix
