"""The kernels of pools and interpolation, in pool.c."""

import math

import numpy as np

from workbench._device.calls import (
    Argument,
    FunctionCall,
    Kernel,
    Scratch,
    Step,
    Struct,
    Work,
    integer_array,
    tensors_of,
)
from workbench._device.fusion import FusedLayer
from workbench._graph.shapes import OUTSIDE, AdaptiveAxis, Axis, SlidingAxis
from workbench._ops.pool import AdaptiveAvgPool, AvgPool, Interpolate, Maximizing, Pool, counts_padding, windows_of
from workbench._quant.rules import fixed_point_positions


def _axis_fields(axis: Axis) -> list[int]:
    if isinstance(axis, SlidingAxis):
        return [axis.size, axis.outputs, axis.reach, axis.stride, axis.dilation, axis.before]
    return [axis.size, axis.outputs, 0, 0, 1, 0]


def _shape_and_work(function: str, layer: FusedLayer) -> tuple[Struct, Work]:
    node = layer.node
    assert isinstance(node.op, Pool)
    axes = windows_of(node.op, node.input_shape)
    unused = 3 - len(axes)
    channels = node.output_shape[-1]
    pixels = node.positions
    axis_fields = [[1, 1, 1, 1, 1, 0]] * unused + [_axis_fields(axis) for axis in axes]
    fields = [channels, pixels, int(counts_padding(node.op)), int(layer.writes_int16), axis_fields]
    mean_widths = [1.0] * unused + [np.count_nonzero(axis.members() != OUTSIDE) / axis.outputs for axis in axes]
    planes, lines, taps = (pixels * np.cumprod(mean_widths)).tolist()
    adaptive_axes = sum(isinstance(axis, AdaptiveAxis) for axis in axes)
    return Struct("shape", "Pool", fields), {
        "find_window": {"calls": pixels, "adaptive_axes": pixels * adaptive_axes},
        function: {
            "calls": 1,
            "pixels": pixels,
            "planes": planes,
            "lines": lines,
            "taps": taps,
            "outputs": pixels * channels,
            "inputs": taps * channels,
        },
    }


def _max_pool(layer: FusedLayer) -> Step:
    shape, work = _shape_and_work("max_pool", layer)
    return Step([FunctionCall("max_pool", [shape, *tensors_of(layer.node)], work)])


def _average_pool(layer: FusedLayer) -> Step:
    shape, work = _shape_and_work("average_pool", layer)
    weight, bias, multiplier = (array.item() for array in layer.constants)
    gain = Struct("gain", "Gain", [weight, [bias, multiplier]])
    sums = Scratch(4 * layer.node.output_shape[-1], "int32_t")
    arguments: list[Argument] = [shape, gain, *tensors_of(layer.node), layer.input_zero_points[0], sums]
    return Step([FunctionCall("average_pool", arguments, work)])


def _interpolate(layer: FusedLayer) -> Step:
    node = layer.node
    bits, positions = fixed_point_positions(node)
    _, bias, multiplier = (array.item() for array in layer.constants)
    rank = len(positions)
    channels = node.output_shape[-1]
    pixels = node.positions
    sizes = [[1] * (3 - rank) + list(shape[:-1]) for shape in (node.input_shape, node.output_shape)]
    arguments: list[Argument] = [
        Struct("shape", "Interpolation", [channels, pixels, rank, bits, *sizes]),
        integer_array("positions", "int32_t", np.concatenate(positions[::-1])),
        Struct("requant", "Requant", [bias - layer.input_zero_points[0] * 2 ** (bits * rank), multiplier]),
        *tensors_of(node),
        Scratch(4 * channels, "int32_t"),
    ]
    corners = pixels * 2**rank
    used_corners = math.prod(len(it) + int(np.count_nonzero(it % 2**bits)) for it in positions)
    counts: dict[str, float] = {
        "calls": 1,
        "pixels": pixels,
        "corners": corners,
        "corner_axes": corners * rank,
        "used_corners": used_corners,
        "outputs": pixels * channels,
        "inputs": used_corners * channels,
    }
    return Step([FunctionCall("interpolate", arguments, {"interpolate": counts})])


KERNELS = (
    Kernel("max_pool", (Maximizing,), _max_pool),
    Kernel("average_pool", (AvgPool, AdaptiveAvgPool), _average_pool),
    Kernel("interpolate", (Interpolate,), _interpolate),
)
