"""The ONNX back end: a network as ONNX operators."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray

from workbench import nn
from workbench._graph.graph import Rules
from workbench._graph.node import Node, Op
from workbench._graph.shapes import OUTSIDE, AdaptiveAxis, Axis, SlidingAxis
from workbench._interop.channels_first import ChannelsFirstView, channels_first
from workbench._interop.onnx.widths import Widths
from workbench._notices import free_name
from workbench._ops.merge import Add
from workbench._values import stock_class

INPUT, OUTPUT = "input", "output"

ONNX = Rules[str]("ONNX")
"""A rule takes (op, node, builder, *names of its inputs), adds operators, and returns the name of its output."""


def onnx_graph(view: ChannelsFirstView) -> onnx.GraphProto:
    builder = _Builder(view)
    names = view.graph.propagate(INPUT, lambda node, inputs: ONNX.apply(node, builder, *inputs))
    if names[view.graph.output.name] == INPUT:
        builder.operator("Identity", "identity", INPUT)
    builder.operators[-1].output[0] = OUTPUT
    source, target = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *channels_first(shape)])
        for name, shape in ((INPUT, view.graph.input_shape), (OUTPUT, view.graph.output_shape))
    )
    return onnx.helper.make_graph(builder.operators, "network", [source], [target], builder.constants)


class _Builder:
    def __init__(self, view: ChannelsFirstView) -> None:
        self.view, self.widths = view, Widths(view)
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
        """One operator that is the whole of a node, with the node's numbers as its last inputs."""
        numbers = [self.constant(f"{node.name}.{key}", array) for key, array in self.widths.arrays(node).items()]
        return self.operator(kind, node.name, *inputs, *numbers, **attributes)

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
    nn.Tanh: ("Tanh", lambda op: {}),
    Add: ("Add", lambda op: {}),
}


@ONNX.register(*_ONE_OPERATOR)
def _one_operator(op: Op, node: Node, build: _Builder, *inputs: str) -> str:
    kind, attributes = _ONE_OPERATOR[stock_class(op)]
    return build.layer(kind, node, *inputs, **attributes(op))


@ONNX.register(nn.Conv)
def _conv(op: nn.Conv, node: Node, build: _Builder, x: str) -> str:
    pads = [axis.before for axis in node.axes] + [axis.after for axis in node.axes]
    return build.layer("Conv", node, x, **_window(node.axes), pads=pads, group=build.widths.groups(node))


@ONNX.register(nn.Flatten)
def _flatten(op: nn.Flatten, node: Node, build: _Builder, x: str) -> str:
    if node.name in build.view.transposed_flattens:
        order = [0, *range(2, len(node.input_shape) + 1), 1]
        x = build.operator("Transpose", f"{node.name}.channels_last", x, perm=order)
    return build.layer("Flatten", node, x, axis=1)


@ONNX.register(nn.Dropout)
def _dropout(op: nn.Dropout, node: Node, build: _Builder, x: str) -> str:
    return x


@ONNX.register(nn.MaxPool)
def _max_pool(op: nn.MaxPool, node: Node, build: _Builder, x: str) -> str:
    name, axes = node.name, node.axes
    before, after = [axis.before for axis in axes], [_end_padding(axis) for axis in axes]
    # onnxruntime refuses padding as wide as the kernel, which a dilated window's overhang can be.
    if any(amount >= axis.kernel for amount, axis in zip(after, axes, strict=True)):
        pads = build.constant(f"{name}.pads", [0, 0, *before, 0, 0, *after], np.int64)
        x = build.operator("Pad", f"{name}.padded", x, pads, build.constant(f"{name}.fill", -np.inf))
        return build.operator("MaxPool", name, x, **_window(axes))
    return build.operator("MaxPool", name, x, **_window(axes), pads=before + after)


@ONNX.register(nn.AvgPool)
def _average_pool(op: nn.AvgPool, node: Node, build: _Builder, x: str) -> str:
    name, axes = node.name, node.axes
    window = _window(axes)
    del window["dilations"]
    pads = [axis.before for axis in axes] + [_end_padding(axis) for axis in axes]
    count_padding = op.count_include_pad and any(axis.before for axis in axes)
    x = build.operator("AveragePool", name, x, **window, pads=pads, count_include_pad=int(count_padding))
    if not count_padding or all(_end_padding(axis) == axis.after for axis in axes):
        return x
    # The overhang was counted with the padding, and must not be.
    correction: NDArray[Any] = np.ones(())
    for axis in axes:
        correction = np.multiply.outer(correction, axis.kernel / axis.padded_counts())
    return build.operator("Mul", f"{name}.corrected", x, build.constant(f"{name}.correction", correction))


@ONNX.register(nn.AdaptiveAvgPool)
def _adaptive_pool(op: nn.AdaptiveAvgPool, node: Node, build: _Builder, x: str) -> str:
    name, axes = node.name, list(map(AdaptiveAxis, node.input_shape[:-1], node.output_shape))
    if all(axis.outputs == 1 for axis in axes):
        return build.operator("GlobalAveragePool", name, x)
    if all(axis.size % axis.outputs == 0 for axis in axes):
        widths = [axis.size // axis.outputs for axis in axes]
        return build.operator("AveragePool", name, x, kernel_shape=widths, strides=widths)
    # ONNX has no uneven windows: average the last axis by a matrix product, and rotate the next into its place.
    for axis in reversed(axes):
        x = build.operator("MatMul", name, x, build.constant(f"{name}.means", _averaging_matrix(axis)))
        if len(axes) > 1:
            x = build.operator("Transpose", name, x, perm=[0, 1, len(axes) + 1, *range(2, len(axes) + 1)])
    return x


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
