"""Lays a network out as ONNX operators."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray

from workbench import nn
from workbench._graph.graph import Node
from workbench._graph.windows import OUTSIDE, Axis, SlidingAxis
from workbench._interop.channels_first import ChannelsFirstView, channels_first
from workbench._interop.names import free_name
from workbench._interop.onnx.widths import Widths

INPUT, OUTPUT = "input", "output"


def onnx_graph(view: ChannelsFirstView) -> onnx.GraphProto:
    builder = _Builder(view)
    result = builder.add(view.graph.nodes, INPUT)
    if result == INPUT:
        builder.operator("Identity", "identity", INPUT)
    builder.operators[-1].output[0] = OUTPUT
    source, target = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *channels_first(shape)])
        for name, shape in ((INPUT, view.graph.input_shape), (OUTPUT, view.graph.output_shape))
    )
    return onnx.helper.make_graph(builder.operators, "network", [source], [target], builder.constants)


class _Builder:
    def __init__(self, view: ChannelsFirstView) -> None:
        self._view = view
        self._widths = Widths(view)
        self._names = {INPUT, OUTPUT}
        self.operators: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add(self, nodes: Sequence[Node], x: str) -> str:
        for node in nodes:
            x = self._layer(node, x)
        return x

    def operator(self, kind: str, name: str, *inputs: str, **attributes: Any) -> str:
        name = self._claim(name)
        self.operators.append(onnx.helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def _constant(self, name: str, value: ArrayLike, dtype: type[np.generic] = np.float32) -> str:
        name = self._claim(name)
        self.constants.append(onnx.numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def _claim(self, wanted: str) -> str:
        name = free_name(wanted, self._names.__contains__)
        self._names.add(name)
        return name

    def _layer(self, node: Node, x: str) -> str:
        name = node.name
        numbers = [self._constant(f"{name}.{key}", array) for key, array in self._widths.arrays(node).items()]
        match layer := node.layer:
            case nn.Dense():
                return self.operator("Gemm", name, x, *numbers, transB=1)
            case nn.Conv():
                axes = layer._axes(node.input_shape)
                pads = [axis.before for axis in axes] + [axis.after for axis in axes]
                groups = self._widths.groups(node, layer)
                return self.operator("Conv", name, x, *numbers, **_window(axes), pads=pads, group=groups)
            case nn.BatchNorm():
                return self.operator("BatchNormalization", name, x, *numbers, epsilon=layer.eps)
            case nn.MaxPool():
                return self._max_pool(name, x, layer._axes(node.input_shape))
            case nn.AvgPool():
                return self._average_pool(name, x, layer._axes(node.input_shape), layer.count_include_pad)
            case nn.AdaptiveAvgPool():
                return self._adaptive_pool(name, x, layer._axes(node.input_shape))
            case nn.ReLU():
                return self.operator("Relu", name, x)
            case nn.LeakyReLU():
                return self.operator("LeakyRelu", name, x, alpha=layer.slope)
            case nn.Sigmoid():
                return self.operator("Sigmoid", name, x)
            case nn.Tanh():
                return self.operator("Tanh", name, x)
            case nn.Flatten():
                if name in self._view.transposed_flattens:
                    order = [0, *range(2, len(node.input_shape) + 1), 1]
                    x = self.operator("Transpose", f"{name}.channels_last", x, perm=order)
                return self.operator("Flatten", name, x, axis=1)
            case nn.Dropout():
                return x
            case nn.Residual():
                return self.operator("Add", name, *(self.add(branch, x) for branch in node.branches))
        raise ValueError(f"layer {name!r}: {type(node.layer).__name__} has no counterpart in ONNX")

    def _max_pool(self, name: str, x: str, axes: Sequence[SlidingAxis]) -> str:
        before, after = [axis.before for axis in axes], [_end_padding(axis) for axis in axes]
        # onnxruntime refuses padding as wide as the kernel, which a dilated window's overhang can be.
        if any(amount >= axis.kernel for amount, axis in zip(after, axes, strict=True)):
            pads = self._constant(f"{name}.pads", [0, 0, *before, 0, 0, *after], np.int64)
            x = self.operator("Pad", f"{name}.padded", x, pads, self._constant(f"{name}.fill", -np.inf))
            return self.operator("MaxPool", name, x, **_window(axes))
        return self.operator("MaxPool", name, x, **_window(axes), pads=before + after)

    def _average_pool(self, name: str, x: str, axes: Sequence[SlidingAxis], count_padding: bool) -> str:
        window = _window(axes)
        del window["dilations"]
        pads = [axis.before for axis in axes] + [_end_padding(axis) for axis in axes]
        count_padding = count_padding and any(axis.before for axis in axes)
        x = self.operator("AveragePool", name, x, **window, pads=pads, count_include_pad=int(count_padding))
        if not count_padding or all(_end_padding(axis) == axis.after for axis in axes):
            return x
        # The overhang was counted with the padding, and must not be.
        correction: NDArray[Any] = np.ones(())
        for axis in axes:
            correction = np.multiply.outer(correction, axis.kernel / axis.padded_counts())
        return self.operator("Mul", f"{name}.corrected", x, self._constant(f"{name}.correction", correction))

    def _adaptive_pool(self, name: str, x: str, axes: Sequence[Axis]) -> str:
        if all(axis.outputs == 1 for axis in axes):
            return self.operator("GlobalAveragePool", name, x)
        if all(axis.size % axis.outputs == 0 for axis in axes):
            widths = [axis.size // axis.outputs for axis in axes]
            return self.operator("AveragePool", name, x, kernel_shape=widths, strides=widths)
        # ONNX has no uneven windows: average the last axis by a matrix product, and rotate the next into its place.
        for axis in reversed(axes):
            x = self.operator("MatMul", name, x, self._constant(f"{name}.means", _averaging_matrix(axis)))
            if len(axes) > 1:
                x = self.operator("Transpose", name, x, perm=[0, 1, len(axes) + 1, *range(2, len(axes) + 1)])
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
