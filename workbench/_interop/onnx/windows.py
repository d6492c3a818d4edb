"""Reads the ONNX operators that slide a window: convolutions, pools and resizing."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from workbench import nn
from workbench._graph.node import Op
from workbench._graph.shapes import SlidingAxis, table_size, window_weights
from workbench._interop.importing.builder import added_pairs, collapse_sizes
from workbench._interop.importing.views import Unsupported, View
from workbench._interop.onnx.call import OnnxCall
from workbench._ops.pool import Interpolate


class _Window:
    """An operator's options for each spatial axis.

    Keras has no 1D operators, and gives its signals a height of 1. Such a dummy axis is removed here.
    """

    def __init__(self, call: OnnxCall, kernel: Sequence[int]) -> None:
        self.x = call.view
        rank = len(kernel)
        if self.x.ndim != rank + 2:
            raise Unsupported(f"its window has {rank} axes, and its input the shape {self.x.shape}")
        self.kernel = list(kernel)
        self.stride = call.get("strides", [1] * rank)
        self.dilation = call.get("dilations", [1] * rank)
        pads = call.get("pads", [0] * 2 * rank)
        self.pairs = list(zip(pads[:rank], pads[rank:], strict=True))
        if (mode := call.get("auto_pad", "NOTSET")).startswith("SAME"):
            totals = self._same_totals(call.kind == "ConvTranspose", call.get("output_padding", [0] * rank))
            halves = [(total // 2, total - total // 2) for total in totals]
            self.pairs = halves if mode == "SAME_UPPER" else [(larger, smaller) for smaller, larger in halves]
        trivial = [n for n in range(rank) if (self.x.shape[n + 2], kernel[n], self.pairs[n]) == (1, 1, (0, 0))]
        has_dummy = trivial and rank > 1 and len(self.x.node.output_shape) <= rank and call.kind != "ConvTranspose"
        self.dummy_axes = (trivial[0] + 2,) if has_dummy else ()
        for axis in self.dummy_axes:
            self.x = self.x.moved(self.x.positions.squeeze(axis))
            for options in (self.kernel, self.stride, self.dilation, self.pairs):
                del options[axis - 2]

    def _same_totals(self, transposed: bool, extras: Sequence[int]) -> list[int]:
        """The total padding of each axis under auto_pad SAME."""
        totals = []
        for size, kernel, stride, dilation, extra in zip(self.x.shape[2:], *self.options, extras, strict=True):
            reach = dilation * (kernel - 1) + 1
            total = reach + extra - stride if transposed else (size - 1) // stride * stride + reach - size
            totals.append(max(0, total))
        return totals

    @property
    def options(self) -> tuple[list[int], ...]:
        return self.kernel, self.stride, self.dilation

    def axes(self, ceil_mode: bool) -> list[SlidingAxis]:
        axes = zip(self.x.shape[2:], *self.options, self.pairs, strict=True)
        return [
            SlidingAxis(size, kernel, stride, dilation, pair[0], pair[1], ceil_mode)
            for size, kernel, stride, dilation, pair in axes
        ]

    def restored(self, y: View) -> View:
        """The output with the dummy axis put back."""
        return y.moved(np.expand_dims(y.positions, self.dummy_axes))


def convolution(call: OnnxCall) -> View:
    arrays = call.arrays("weight", "bias")
    window = _Window(call, arrays["weight"].shape[2:])
    options = {
        "stride": collapse_sizes(window.stride),
        "dilation": collapse_sizes(window.dilation),
        "groups": call.get("group", 1),
    }
    if call.kind == "Conv":
        arrays["weight"] = arrays["weight"].squeeze(window.dummy_axes)
        return window.restored(call.builder.convolution(window.x, arrays, tuple(window.pairs), **options))
    if call.get("output_shape", None):
        raise Unsupported("output_shape is not supported, only pads and output_padding")
    extra = collapse_sizes(call.get("output_padding", [0]))
    return call.builder.transposed_convolution(window.x, arrays, tuple(window.pairs), output_padding=extra, **options)


def pool(call: OnnxCall) -> View:
    """Read a pool as one of ours with the same windows, if there is one, and otherwise as a pad and a pool."""
    window = _Window(call, call.get("kernel_shape", []))
    is_max = call.kind == "MaxPool"
    if is_max and call.follows_minus_inf_padding:
        window.x, zeros = window.x.unpadded()
        window.pairs = list(added_pairs(window.pairs, zeros))
    axes = window.axes(bool(call.get("ceil_mode", 0)))
    counts_padding = bool(call.get("count_include_pad", 0))
    call.builder.check_size(table_size(axes))
    options: dict[str, Any] = {"stride": None if window.stride == window.kernel else collapse_sizes(window.stride)}
    options |= {"dilation": collapse_sizes(window.dilation)} if is_max else {"count_include_pad": counts_padding}
    if not is_max and max(window.dilation) > 1:
        raise Unsupported("an average pool with dilation is not supported")
    make: Callable[..., Op] = partial(nn.MaxPool if is_max else nn.AvgPool, collapse_sizes(window.kernel), **options)
    weights = window_weights(axes, count_padding=counts_padding)
    for ceil_mode in (False, True):
        with suppress(ValueError):
            symmetric = [replace(axis, after=axis.before, ceil_mode=ceil_mode) for axis in axes]
            op = make(padding=collapse_sizes([axis.before for axis in axes]), ceil_mode=ceil_mode)
            if [axis.outputs for axis in symmetric] == [axis.outputs for axis in axes] and (
                is_max or np.array_equal(weights, window_weights(symmetric, count_padding=counts_padding))
            ):
                return window.restored(call.builder.layer(window.x, op))
    pairs = tuple(
        (axis.before, max(0, (axis.outputs - 1) * axis.stride + axis.reach - axis.size - axis.before)) for axis in axes
    )
    y = call.builder.layer(window.x.padded(pairs, call.builder.origin, repeat_edges=is_max), make())
    if not is_max:
        y = call.builder.scale(y, weights.reshape(y.shape[2:]) * math.prod(window.kernel))
    return window.restored(y)


def resize(call: OnnxCall) -> View:
    mode = call.get("mode", "nearest")
    if mode == "nearest":
        return call.moved()[0]
    x = call.view
    shape = call.run_on(np.zeros(call.view.shape, np.float32))[0].shape
    corners = call.get("coordinate_transformation_mode", "half_pixel" if call.opset > 10 else "asymmetric")
    if mode != "linear" or corners not in ("half_pixel", "pytorch_half_pixel", "align_corners"):
        raise Unsupported(f"it must be nearest, or linear by half pixels or aligned corners, not {mode} and {corners}")
    axis = 1 if shape[1] == x.shape[1] else x.ndim - 1
    op = Interpolate(collapse_sizes(shape[1:axis] + shape[axis + 1 :]), align_corners=corners == "align_corners")
    return call.builder.layer(x, op, channel_axis=axis)
