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
from workbench._interop.importing.assembly import shortest
from workbench._interop.importing.views import Unsupported, View
from workbench._interop.onnx.call import Call
from workbench._ops.pool import Interpolate


class _Window:
    """An operator's options, for each spatial axis. Keras has no 1D operators, and lends its signals a height of 1."""

    def __init__(self, call: Call, kernel: Sequence[int]) -> None:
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
            self.pairs = [(it // 2, it - it // 2)[:: 1 if mode == "SAME_UPPER" else -1] for it in totals]
        lent = [n for n in range(rank) if (self.x.shape[n + 2], kernel[n], self.pairs[n]) == (1, 1, (0, 0))]
        is_lent = lent and rank > 1 and len(self.x.node.output_shape) <= rank and call.kind != "ConvTranspose"
        self.lent = tuple(n + 2 for n in lent[:1]) if is_lent else ()
        for axis in self.lent:
            self.x = self.x.moved(self.x.positions.squeeze(axis))
            for options in (self.kernel, self.stride, self.dilation, self.pairs):
                del options[axis - 2]

    def _same_totals(self, transposed: bool, extras: Sequence[int]) -> list[int]:
        totals = []
        for size, kernel, stride, gap, extra in zip(self.x.shape[2:], *self.options, extras, strict=True):
            reach = gap * (kernel - 1) + 1
            totals.append(
                max(0, reach + extra - stride if transposed else (size - 1) // stride * stride + reach - size)
            )
        return totals

    @property
    def options(self) -> tuple[list[int], ...]:
        return self.kernel, self.stride, self.dilation

    def axes(self, ceil_mode: bool) -> list[SlidingAxis]:
        axes = zip(self.x.shape[2:], *self.options, self.pairs, strict=True)
        return [
            SlidingAxis(size, kernel, stride, gap, pair[0], pair[1], ceil_mode)
            for size, kernel, stride, gap, pair in axes
        ]

    def restored(self, y: View) -> View:
        return y.moved(np.expand_dims(y.positions, self.lent))


def convolution(call: Call) -> View:
    arrays = call.arrays("weight", "bias")
    window = _Window(call, arrays["weight"].shape[2:])
    options = {"stride": shortest(window.stride), "dilation": shortest(window.dilation), "groups": call.get("group", 1)}
    if call.kind == "Conv":
        arrays["weight"] = arrays["weight"].squeeze(window.lent)
        return window.restored(call.build.convolution(window.x, arrays, tuple(window.pairs), **options))
    if call.get("output_shape", None):
        raise Unsupported("output_shape is not supported, only pads and output_padding")
    extra = shortest(call.get("output_padding", [0]))
    return call.build.transposed_convolution(window.x, arrays, tuple(window.pairs), output_padding=extra, **options)


def pool(call: Call) -> View:
    """As one of our pools where that has the same windows, which for ONNX's uneven padding is often so."""
    window = _Window(call, call.get("kernel_shape", []))
    is_max = call.kind == "MaxPool"
    if is_max and call.follows_lowest_padding:
        window.x, earlier = window.x.unpadded()
        window.pairs = [(a + c, b + d) for (a, b), (c, d) in zip(window.pairs, earlier, strict=True)]
    axes = window.axes(bool(call.get("ceil_mode", 0)))
    counts_padding = bool(call.get("count_include_pad", 0))
    call.build.check_size(table_size(axes))
    options: dict[str, Any] = {"stride": None if window.stride == window.kernel else shortest(window.stride)}
    options |= {"dilation": shortest(window.dilation)} if is_max else {"count_include_pad": counts_padding}
    if not is_max and max(window.dilation) > 1:
        raise Unsupported("an average pool with dilation is not supported")
    make: Callable[..., Op] = partial(nn.MaxPool if is_max else nn.AvgPool, shortest(window.kernel), **options)
    weights = window_weights(axes, count_padding=counts_padding)
    for ceil_mode in (False, True):
        with suppress(ValueError):
            same = [replace(axis, after=axis.before, ceil_mode=ceil_mode) for axis in axes]
            op = make(padding=shortest([axis.before for axis in axes]), ceil_mode=ceil_mode)
            if [it.outputs for it in same] == [it.outputs for it in axes] and (
                is_max or np.array_equal(weights, window_weights(same, count_padding=counts_padding))
            ):
                return window.restored(call.build.layer(window.x, op))
    pairs = tuple((it.before, max(0, (it.outputs - 1) * it.stride + it.reach - it.size - it.before)) for it in axes)
    y = call.build.layer(window.x.padded(pairs, call.build.origin, repeat_edges=is_max), make())
    if not is_max:
        y = call.build.scale(y, weights.reshape(y.shape[2:]) * math.prod(window.kernel))
    return window.restored(y)


def resize(call: Call) -> View:
    mode = call.get("mode", "nearest")
    if mode == "nearest":
        return call.moved()[0]
    x = call.view
    shape = call.run_on(np.zeros(call.view.shape, np.float32))[0].shape
    corners = call.get("coordinate_transformation_mode", "half_pixel" if call.opset > 10 else "asymmetric")
    if mode != "linear" or corners not in ("half_pixel", "pytorch_half_pixel", "align_corners"):
        raise Unsupported(f"it must be nearest, or linear by half pixels or aligned corners, not {mode} and {corners}")
    axis = 1 if shape[1] == x.shape[1] else x.ndim - 1
    op = Interpolate(shortest(shape[1:axis] + shape[axis + 1 :]), align_corners=corners == "align_corners")
    return call.build.layer(x, op, channel_axis=axis)
