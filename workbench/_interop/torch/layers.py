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
from workbench._interop.importing.arithmetic import BINARY, PARTS_OF_ACTIVATIONS, times
from workbench._interop.importing.assembly import Assembly, shortest
from workbench._interop.importing.views import Unsupported, View
from workbench._interop.torch.activations import ACTIVATIONS
from workbench._ops.pool import Interpolate


@dataclass(frozen=True)
class Call:
    """An operation with its arguments: views for the model's activations, and arrays for all other tensors."""

    build: Assembly
    x: Any
    options: dict[str, Any]
    output_shape: Shape
    run: Callable[[torch.Tensor], Any]
    """The operation itself, on another tensor in place of x."""

    def __getitem__(self, key: str) -> Any:
        return self.options[key]

    def per_axis(self, key: str) -> tuple[int, ...]:
        values = self[key] if isinstance(self[key], Sequence) else [self[key]]
        return tuple(int(value) for value in values) * (self.x.ndim - 2 if len(values) == 1 else 1)

    def size(self, key: str) -> int | tuple[int, ...]:
        return shortest(self.per_axis(key))

    def pool_stride(self) -> int | tuple[int, ...] | None:
        return self.size("stride") if self["stride"] and self.size("stride") != self.size("kernel_size") else None

    @property
    def arrays(self) -> Arrays:
        if any(isinstance(self.options.get(key), View) for key in BUFFERS):
            raise Unsupported("its weights are computed from the input")
        return {key: self[key] for key in BUFFERS if self.options.get(key) is not None}

    def moved(self, run: Callable[[torch.Tensor], Any]) -> Any:
        """Positions count from 1 here, so that padding with zeros marks itself."""
        result = run(torch.from_numpy(np.array(self.x.positions + 1, np.float64, order="C")))
        parts = result if isinstance(result, tuple | list) else [result]
        views = [self.x.moved(part.numpy().astype(np.int64) - 1, self.build.origin) for part in parts]
        return tuple(views) if parts is result else views[0]


def _pad(call: Call) -> Any:
    if call["value"]:
        raise Unsupported("padding with a constant is supported only for zeros")
    return call.moved(call.run)


def _convolution(call: Call) -> View:
    arrays = call.arrays
    if call["padding"] == "same":
        totals = [
            gap * (size - 1) for size, gap in zip(arrays["weight"].shape[2:], call.per_axis("dilation"), strict=True)
        ]
    else:
        totals = [0] * (call.x.ndim - 2) if call["padding"] == "valid" else [2 * it for it in call.per_axis("padding")]
    x = call.x
    pairs = tuple((total // 2, total - total // 2) for total in totals)
    if (mode := call.options.get("padding_mode", "zeros")) != "zeros":
        sides = [side for pair in pairs[::-1] for side in pair]
        x = call.moved(lambda it: F.pad(it, sides, mode))
        pairs = ((0, 0),) * len(pairs)
    options = {"stride": call.size("stride"), "dilation": call.size("dilation"), "groups": call["groups"]}
    return call.build.convolution(x, arrays, pairs, **options)


def _transposed_convolution(call: Call) -> View:
    arrays = call.arrays
    pairs = tuple((side, side) for side in call.per_axis("padding"))
    # Its output's size may have been given in the call, in place of output_padding.
    axes = zip(
        call.x.shape[2:], arrays["weight"].shape[2:], *map(call.per_axis, ("stride", "dilation")), pairs, strict=True
    )
    plain = [SpreadingAxis(size, kernel, stride, gap, *pair).outputs for size, kernel, stride, gap, pair in axes]
    extra = shortest([wanted - size for wanted, size in zip(call.output_shape[2:], plain, strict=True)])
    options = {"stride": call.size("stride"), "dilation": call.size("dilation"), "groups": call["groups"]}
    return call.build.transposed_convolution(call.x, arrays, pairs, output_padding=extra, **options)


def _batch_norm(call: Call) -> View:
    if call["running_mean"] is None or call["running_var"] is None:
        raise Unsupported("it keeps no running statistics (track_running_stats=False); train it with them")
    op = nn.BatchNorm(momentum=0.1 if call["momentum"] is None else call["momentum"], eps=call["eps"])
    neutral = {"weight": np.ones_like(call["running_mean"]), "bias": np.zeros_like(call["running_mean"])}
    return call.build.layer(call.x, op, neutral | call.arrays)


def _max_pool(call: Call) -> Op:
    return nn.MaxPool(
        call.size("kernel_size"),
        stride=call.pool_stride(),
        padding=call.size("padding"),
        dilation=call.size("dilation"),
        ceil_mode=bool(call["ceil_mode"]),
    )


def _avg_pool(call: Call) -> Op:
    if call["divisor_override"] is not None:
        raise Unsupported("divisor_override is not supported; multiply the plain mean by a constant instead")
    return nn.AvgPool(
        call.size("kernel_size"),
        stride=call.pool_stride(),
        padding=call.size("padding"),
        ceil_mode=bool(call["ceil_mode"]),
        count_include_pad=bool(call["count_include_pad"]),
    )


def _layer(make: Callable[[Call], Op]) -> Callable[[Call], View]:
    return lambda call: call.build.layer(call.x, make(call))


def _interpolate(call: Call) -> Any:
    mode = call["mode"]
    sizes = shortest(call.output_shape[2:])
    if mode.startswith("nearest"):
        return call.moved(call.run)
    if mode == "area":
        return call.build.layer(call.x, nn.AdaptiveAvgPool(sizes))
    if not mode.endswith("linear") or call.options.get("antialias"):
        raise Unsupported("it must be nearest or linear, without antialias")
    if call["scale_factor"] and not call["align_corners"]:
        exact = np.allclose(np.multiply(call.x.shape[2:], call["scale_factor"]), call.output_shape[2:])
        if not exact and not call.options.get("recompute_scale_factor"):
            raise Unsupported("its scale_factor does not give a whole size; pass size= instead")
    return call.build.layer(call.x, Interpolate(sizes, align_corners=bool(call["align_corners"])))


def _activation(kind: Callable[..., Op], fields: dict[str, str], call: Call) -> View:
    return call.build.by_value(call.x, kind(**{ours: call[theirs] for theirs, ours in fields.items()}))


def _clamp(call: Call) -> View:
    low, high = (call.options.get(key, call.options.get(f"{key}_val")) for key in ("min", "max"))
    if isinstance(low, View) or isinstance(high, View):
        raise Unsupported("its bounds must be constants")
    return call.build.clip(call.x, low, high)


def _glu(call: Call) -> View:
    values, gates = call.moved(lambda it: it.chunk(2, call["dim"]))
    return call.build.merge(values, call.build.by_value(gates, nn.Sigmoid()), product=True)


def _dropout(call: Call, *, channels: bool) -> Any:
    if not call["training"]:
        return call.x
    if channels and call.x.ndim > 2:
        return call.build.layer(call.x, nn.Dropout(call["p"], channels=True))
    return call.build.by_value(call.x, nn.Dropout(call["p"]))


def _softmax(kind: Literal["softmax", "log_softmax"], call: Call) -> View:
    implicit = 0 if call.x.ndim in (1, 3) else 1
    return call.build.softmax(call.x, implicit if call["dim"] is None else call["dim"], kind)


def _reduce(kind: Literal["mean", "max", "sum"], call: Call) -> View:
    axes = [call["dim"]] if isinstance(call["dim"], int) else call["dim"] or ()
    return call.build.reduce(call.x, axes, kind, keep_axes=call["keepdim"])


def _max(call: Call) -> Any:
    """With a second tensor, the larger of the two. With an axis, the values and their indices."""
    other = call.options.get("other", call["dim"])
    if isinstance(other, View | np.ndarray):
        return BINARY["maximum"](call.build, call.x, other)
    return _reduce("max", call), None


def _binary(kind: str, call: Call) -> Any:
    if call["other"] is None or call.options.get("rounding_mode") or not call.output_shape:
        raise Unsupported(NO_LAYER)
    other = call["other"] if call["alpha"] == 1 else times(call.build, call["other"], call["alpha"])
    return BINARY[kind](call.build, call.x, other)


def _stack(call: Call) -> View:
    axis = call["dim"]
    parts = [
        it.moved(np.expand_dims(it.positions, axis)) if isinstance(it, View) else np.expand_dims(it, axis)
        for it in call.x
    ]
    return call.build.concatenate(parts, axis)


def _part_of_activation(kind: str, call: Call) -> View:
    return call.build.stand_in(PARTS_OF_ACTIVATIONS[kind], call.x, NO_LAYER)


BUILDERS: dict[str, Callable[[Call], Any]] = {
    "identity": lambda call: call.x,
    "move": lambda call: call.moved(call.run),
    "pad": _pad,
    "cat": lambda call: call.build.concatenate(call.x, call["dim"]),
    "stack": _stack,
    "linear": lambda call: call.build.linear(call.x, call.arrays),
    "conv": _convolution,
    "conv_transpose": _transposed_convolution,
    "batch_norm": _batch_norm,
    "max_pool": _layer(_max_pool),
    "avg_pool": _layer(_avg_pool),
    "adaptive_avg_pool": _layer(lambda call: nn.AdaptiveAvgPool(shortest(call.output_shape[2:]))),
    "adaptive_max_pool": _layer(lambda call: nn.AdaptiveMaxPool(shortest(call.output_shape[2:]))),
    "interpolate": _interpolate,
    **{it.function: partial(_activation, kind, dict(it.fields)) for kind, it in ACTIVATIONS.items()},
    "prelu": lambda call: call.build.prelu(call.x, call.arrays["weight"], 1),
    **dict.fromkeys(("hardtanh", "clamp", "clamp_min", "clamp_max"), _clamp),
    "glu": _glu,
    "dropout": partial(_dropout, channels=False),
    "channel_dropout": partial(_dropout, channels=True),
    "softmax": partial(_softmax, "softmax"),
    "log_softmax": partial(_softmax, "log_softmax"),
    "log": lambda call: call.build.logarithm(call.x),
    "mean": partial(_reduce, "mean"),
    "sum": partial(_reduce, "sum"),
    "amax": partial(_reduce, "max"),
    "max": _max,
    **{kind: partial(_binary, kind) for kind in BINARY},
    "neg": lambda call: call.build.scale(call.x, -1),
    "abs": lambda call: call.build.by_value(call.x, nn.LeakyReLU(-1)),
    "square": lambda call: call.build.merge(call.x, call.x, product=True),
    **{kind: partial(_part_of_activation, kind) for kind in PARTS_OF_ACTIVATIONS},
}
