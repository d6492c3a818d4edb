"""Turns one recognised PyTorch operation into layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F

from workbench import nn
from workbench._graph.node import Op
from workbench._graph.shapes import Shape, SpreadingAxis
from workbench._interop.channels_first import BUFFERS, Arrays
from workbench._interop.importing.advice import NO_LAYER
from workbench._interop.importing.arithmetic import ACTIVATION_PARTS, BINARY, multiply
from workbench._interop.importing.builder import GraphBuilder, collapse_sizes
from workbench._interop.importing.views import Unsupported, View
from workbench._interop.torch.activations import ACTIVATIONS
from workbench._ops.pool import Interpolate


@dataclass(frozen=True)
class TorchCall:
    """A PyTorch operation with its arguments: views for the model's activations, and arrays for all other tensors."""

    builder: GraphBuilder
    x: Any
    options: dict[str, Any]
    output_shape: Shape
    run: Callable[[torch.Tensor], Any]
    """Runs the operation itself, on another tensor in place of x."""

    def __getitem__(self, key: str) -> Any:
        return self.options[key]

    def per_axis(self, key: str) -> tuple[int, ...]:
        values = self[key] if isinstance(self[key], Sequence) else [self[key]]
        return tuple(int(value) for value in values) * (self.x.ndim - 2 if len(values) == 1 else 1)

    def size(self, key: str) -> int | tuple[int, ...]:
        return collapse_sizes(self.per_axis(key))

    def pool_stride(self) -> int | tuple[int, ...] | None:
        return self.size("stride") if self["stride"] and self.size("stride") != self.size("kernel_size") else None

    @property
    def arrays(self) -> Arrays:
        if any(isinstance(self.options.get(key), View) for key in BUFFERS):
            raise Unsupported("its weights are computed from the input")
        return {key: self[key] for key in BUFFERS if self.options.get(key) is not None}

    def moved(self, run: Callable[[torch.Tensor], Any]) -> Any:
        """The views that result when `run` is applied to the positions of x.

        Positions count from 1 here, so that zero padding can be told from them.
        """
        result = run(torch.from_numpy(np.array(self.x.positions + 1, np.float64, order="C")))
        parts = result if isinstance(result, tuple | list) else [result]
        views = [self.x.moved(part.numpy().astype(np.int64) - 1, self.builder.origin) for part in parts]
        return tuple(views) if parts is result else views[0]


def _pad(call: TorchCall) -> Any:
    if call["value"]:
        raise Unsupported("padding with a constant is supported only for zeros")
    return call.moved(call.run)


def _convolution(call: TorchCall) -> View:
    arrays = call.arrays
    if call["padding"] == "same":
        kernel = arrays["weight"].shape[2:]
        totals = [dilation * (size - 1) for size, dilation in zip(kernel, call.per_axis("dilation"), strict=True)]
    elif call["padding"] == "valid":
        totals = [0] * (call.x.ndim - 2)
    else:
        totals = [2 * side for side in call.per_axis("padding")]
    x = call.x
    pairs = tuple((total // 2, total - total // 2) for total in totals)
    if (mode := call.options.get("padding_mode", "zeros")) != "zeros":
        sides = [side for pair in pairs[::-1] for side in pair]
        x = call.moved(lambda tensor: F.pad(tensor, sides, mode))
        pairs = ((0, 0),) * len(pairs)
    options = {"stride": call.size("stride"), "dilation": call.size("dilation"), "groups": call["groups"]}
    return call.builder.convolution(x, arrays, pairs, **options)


def _transposed_convolution(call: TorchCall) -> View:
    arrays = call.arrays
    pairs = tuple((side, side) for side in call.per_axis("padding"))
    # Its output's size may have been given in the call, in place of output_padding.
    kernels = arrays["weight"].shape[2:]
    axes = zip(call.x.shape[2:], kernels, call.per_axis("stride"), call.per_axis("dilation"), pairs, strict=True)
    plain = [
        SpreadingAxis(size, kernel, stride, dilation, *pair).outputs for size, kernel, stride, dilation, pair in axes
    ]
    extra = collapse_sizes([wanted - size for wanted, size in zip(call.output_shape[2:], plain, strict=True)])
    options = {"stride": call.size("stride"), "dilation": call.size("dilation"), "groups": call["groups"]}
    return call.builder.transposed_convolution(call.x, arrays, pairs, output_padding=extra, **options)


def _batch_norm(call: TorchCall) -> View:
    if call["running_mean"] is None or call["running_var"] is None:
        raise Unsupported("it keeps no running statistics (track_running_stats=False); train it with them")
    op = nn.BatchNorm(momentum=0.1 if call["momentum"] is None else call["momentum"], eps=call["eps"])
    neutral = {"weight": np.ones_like(call["running_mean"]), "bias": np.zeros_like(call["running_mean"])}
    return call.builder.layer(call.x, op, neutral | call.arrays)


def _max_pool(call: TorchCall) -> Op:
    return nn.MaxPool(
        call.size("kernel_size"),
        stride=call.pool_stride(),
        padding=call.size("padding"),
        dilation=call.size("dilation"),
        ceil_mode=bool(call["ceil_mode"]),
    )


def _avg_pool(call: TorchCall) -> Op:
    if call["divisor_override"] is not None:
        raise Unsupported("divisor_override is not supported; multiply the plain mean by a constant instead")
    return nn.AvgPool(
        call.size("kernel_size"),
        stride=call.pool_stride(),
        padding=call.size("padding"),
        ceil_mode=bool(call["ceil_mode"]),
        count_include_pad=bool(call["count_include_pad"]),
    )


def _layer(make: Callable[[TorchCall], Op]) -> Callable[[TorchCall], View]:
    return lambda call: call.builder.layer(call.x, make(call))


def _interpolate(call: TorchCall) -> Any:
    mode = call["mode"]
    sizes = collapse_sizes(call.output_shape[2:])
    if mode.startswith("nearest"):
        return call.moved(call.run)
    if mode == "area":
        return call.builder.layer(call.x, nn.AdaptiveAvgPool(sizes))
    if not mode.endswith("linear") or call.options.get("antialias"):
        raise Unsupported("it must be nearest or linear, without antialias")
    if call["scale_factor"] and not call["align_corners"]:
        exact = np.allclose(np.multiply(call.x.shape[2:], call["scale_factor"]), call.output_shape[2:])
        if not exact and not call.options.get("recompute_scale_factor"):
            raise Unsupported("its scale_factor does not give a whole size; pass size= instead")
    return call.builder.layer(call.x, Interpolate(sizes, align_corners=bool(call["align_corners"])))


def _activation(kind: Callable[..., Op], fields: dict[str, str], call: TorchCall) -> View:
    return call.builder.elementwise(call.x, kind(**{field: call[argument] for argument, field in fields.items()}))


def _clamp(call: TorchCall) -> View:
    low, high = (call.options.get(key, call.options.get(f"{key}_val")) for key in ("min", "max"))
    if isinstance(low, View) or isinstance(high, View):
        raise Unsupported("its bounds must be constants")
    return call.builder.clip(call.x, low, high)


def _glu(call: TorchCall) -> View:
    values, gates = call.moved(lambda tensor: tensor.chunk(2, call["dim"]))
    return call.builder.merge(values, call.builder.elementwise(gates, nn.Sigmoid()), product=True)


def _dropout(call: TorchCall, *, channels: bool) -> Any:
    if not call["training"]:
        return call.x
    if channels and call.x.ndim > 2:
        return call.builder.layer(call.x, nn.Dropout(call["p"], channels=True))
    return call.builder.elementwise(call.x, nn.Dropout(call["p"]))


def _softmax(kind: Literal["softmax", "log_softmax"], call: TorchCall) -> View:
    implicit = 0 if call.x.ndim in (1, 3) else 1
    return call.builder.softmax(call.x, implicit if call["dim"] is None else call["dim"], kind)


def _reduce(kind: Literal["mean", "max", "sum"], call: TorchCall) -> View:
    axes = [call["dim"]] if isinstance(call["dim"], int) else call["dim"] or ()
    return call.builder.reduce(call.x, axes, kind, keep_axes=call["keepdim"])


def _max(call: TorchCall) -> Any:
    """torch.max: the larger of two tensors or, given an axis, the maxima and their indices."""
    other = call.options.get("other", call["dim"])
    if isinstance(other, View | np.ndarray):
        return BINARY["maximum"](call.builder, call.x, other)
    return _reduce("max", call), None


def _binary(kind: str, call: TorchCall) -> Any:
    if call["other"] is None or call.options.get("rounding_mode") or not call.output_shape:
        raise Unsupported(NO_LAYER)
    other = call["other"] if call["alpha"] == 1 else multiply(call.builder, call["other"], call["alpha"])
    return BINARY[kind](call.builder, call.x, other)


def _stack(call: TorchCall) -> View:
    axis = call["dim"]
    parts = [
        part.moved(np.expand_dims(part.positions, axis)) if isinstance(part, View) else np.expand_dims(part, axis)
        for part in call.x
    ]
    return call.builder.concatenate(parts, axis)


def _part_of_activation(kind: str, call: TorchCall) -> View:
    return call.builder.placeholder(ACTIVATION_PARTS[kind], call.x, NO_LAYER)


BUILDERS: dict[str, Callable[[TorchCall], Any]] = {
    "identity": lambda call: call.x,
    "move": lambda call: call.moved(call.run),
    "pad": _pad,
    "cat": lambda call: call.builder.concatenate(call.x, call["dim"]),
    "stack": _stack,
    "linear": lambda call: call.builder.linear(call.x, call.arrays),
    "conv": _convolution,
    "conv_transpose": _transposed_convolution,
    "batch_norm": _batch_norm,
    "max_pool": _layer(_max_pool),
    "avg_pool": _layer(_avg_pool),
    "adaptive_avg_pool": _layer(lambda call: nn.AdaptiveAvgPool(collapse_sizes(call.output_shape[2:]))),
    "adaptive_max_pool": _layer(lambda call: nn.AdaptiveMaxPool(collapse_sizes(call.output_shape[2:]))),
    "interpolate": _interpolate,
    **{
        activation.function: partial(_activation, kind, dict(activation.fields))
        for kind, activation in ACTIVATIONS.items()
    },
    "prelu": lambda call: call.builder.prelu(call.x, call.arrays["weight"], 1),
    **dict.fromkeys(("hardtanh", "clamp", "clamp_min", "clamp_max"), _clamp),
    "glu": _glu,
    "dropout": partial(_dropout, channels=False),
    "channel_dropout": partial(_dropout, channels=True),
    "softmax": partial(_softmax, "softmax"),
    "log_softmax": partial(_softmax, "log_softmax"),
    "log": lambda call: call.builder.logarithm(call.x),
    "mean": partial(_reduce, "mean"),
    "sum": partial(_reduce, "sum"),
    "amax": partial(_reduce, "max"),
    "max": _max,
    **{kind: partial(_binary, kind) for kind in BINARY},
    "neg": lambda call: call.builder.scale(call.x, -1),
    "abs": lambda call: call.builder.elementwise(call.x, nn.LeakyReLU(-1)),
    "square": lambda call: call.builder.merge(call.x, call.x, product=True),
    **{kind: partial(_part_of_activation, kind) for kind in ACTIVATION_PARTS},
}
