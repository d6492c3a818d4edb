"""Turns one ONNX operator that reads the model's activations into layers."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, Literal

import numpy as np
import onnx

from workbench import nn
from workbench._graph.node import Op
from workbench._interop.channels_first import BUFFERS
from workbench._interop.importing.advice import NEEDS_TORCH_MODEL, NO_LAYER
from workbench._interop.importing.arithmetic import BINARY, PARTS_OF_ACTIVATIONS, reciprocal
from workbench._interop.importing.views import Unsupported, View
from workbench._interop.onnx import windows
from workbench._interop.onnx.call import Call
from workbench._ops.merge import with_rank

MOVES = (
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Gather", "Expand", "Tile"),
    *("DepthToSpace", "SpaceToDepth"),
)


def _product(call: Call) -> View:
    weight = call.constant(1) if not isinstance(call.inputs[1], View) else None
    x = call.view
    if weight is None:
        raise Unsupported(f"it multiplies two activations, and {NEEDS_TORCH_MODEL}")
    if weight.ndim != 2 or call.get("transA", 0):
        raise Unsupported("it must multiply the model's activations by one matrix of weights")
    arrays = {"weight": (weight if call.get("transB", 0) else weight.T) * np.float32(call.get("alpha", 1))}
    if (bias := call.constant(2)) is not None:
        arrays["bias"] = np.broadcast_to(bias * np.float32(call.get("beta", 1)), (1, len(arrays["weight"])))[0]
    return call.build.linear(x, arrays)


def _batch_norm(call: Call) -> View:
    if call.get("training_mode", 0):
        raise Unsupported("it is in training mode; export the model in evaluation mode")
    op = nn.BatchNorm(momentum=round(1 - call.get("momentum", 0.9), 6), eps=float(f"{call.get('epsilon', 1e-5):.7g}"))
    return call.build.layer(call.view, op, call.arrays(*BUFFERS))


def _prelu(call: Call) -> View:
    slopes = call.constant(1)
    axes = [axis for axis, size in enumerate(with_rank(slopes.shape, call.view.ndim)) if size > 1]
    if len(axes) <= 1:
        return call.build.prelu(call.view, slopes, max(axes, default=1))
    flat = call.view.moved(call.view.positions.reshape(call.build.batch, -1), call.build.origin)
    y = call.build.prelu(flat, np.broadcast_to(slopes, call.view.shape)[0], 1)
    return y.moved(y.positions.reshape(call.view.shape))


def _hard_sigmoid(call: Call) -> View:
    slope = call.get("alpha", 0.2)
    middle = call.get("beta", 0.5)
    if np.allclose([slope, middle], [1 / 6, 0.5], rtol=1e-6, atol=0):
        return call.build.by_value(call.view, nn.Hardsigmoid())
    return call.build.clip(call.build.scale(call.view, slope, middle), 0, 1)


def _activation(make: Callable[[Call], Op]) -> Callable[[Call], View]:
    return lambda call: call.build.by_value(call.view, make(call))


def pads_with_lowest(call: Call) -> bool:
    return call.kind == "Pad" and bool(np.all(call.constant(2, "value") == -np.inf))


def _pad(call: Call) -> list[View]:
    if pads_with_lowest(call) and len(call.inputs) == 3:
        return call.moved(call.constant(1))
    if np.any(call.constant(2, "value")):
        raise Unsupported("padding with a constant is supported only for zeros")
    return call.moved()


def _cast(call: Call) -> View:
    if call.get("to", None) != onnx.TensorProto.FLOAT:
        raise Unsupported("it changes the type of the values, which must stay float32")
    return call.view


def _reduce(kind: Literal["mean", "max", "sum"], call: Call) -> View:
    axes = range(2, call.view.ndim) if call.kind.startswith("Global") else call.constant(1, "axes")
    listed = [] if axes is None else np.ravel(axes).tolist()
    return call.build.reduce(call.view, listed, kind, keep_axes=bool(call.get("keepdims", 1)))


def _softmax(kind: Literal["softmax", "log_softmax"], call: Call) -> View:
    return call.build.softmax(call.view, call.get("axis", -1 if call.opset >= 13 else 1), kind)


def _binary(kind: str, call: Call) -> Any:
    return reduce(partial(BINARY[kind], call.build), call.inputs)


def _part_of_activation(kind: str, call: Call) -> View:
    return call.build.stand_in(PARTS_OF_ACTIVATIONS[kind], call.view, NO_LAYER)


BUILDERS: dict[str, Callable[[Call], Any]] = {
    **dict.fromkeys(MOVES, Call.moved),
    **dict.fromkeys(("Identity", "Dropout"), lambda call: call.view),
    "Cast": _cast,
    "Pad": _pad,
    "Concat": lambda call: call.build.concatenate(call.inputs, call.get("axis", 1)),
    **dict.fromkeys(("Gemm", "MatMul"), _product),
    **dict.fromkeys(("Conv", "ConvTranspose"), windows.convolution),
    **dict.fromkeys(("MaxPool", "AveragePool"), windows.pool),
    **dict.fromkeys(("Resize", "Upsample"), windows.resize),
    "BatchNormalization": _batch_norm,
    "Relu": _activation(lambda call: nn.ReLU()),
    "LeakyRelu": _activation(lambda call: nn.LeakyReLU(call.get("alpha", 0.01))),
    "Abs": _activation(lambda call: nn.LeakyReLU(-1)),
    "Sigmoid": _activation(lambda call: nn.Sigmoid()),
    "Tanh": _activation(lambda call: nn.Tanh()),
    "HardSwish": _activation(lambda call: nn.Hardswish()),
    "Elu": _activation(lambda call: nn.ELU(call.get("alpha", 1))),
    "Gelu": _activation(lambda call: nn.GELU(approximate=call.get("approximate", "none"))),
    "HardSigmoid": _hard_sigmoid,
    "PRelu": _prelu,
    "Clip": lambda call: call.build.clip(call.view, call.constant(1, "min"), call.constant(2, "max")),
    **dict.fromkeys(("GlobalAveragePool", "ReduceMean"), partial(_reduce, "mean")),
    **dict.fromkeys(("GlobalMaxPool", "ReduceMax"), partial(_reduce, "max")),
    "ReduceSum": partial(_reduce, "sum"),
    "Softmax": partial(_softmax, "softmax"),
    "LogSoftmax": partial(_softmax, "log_softmax"),
    "Log": lambda call: call.build.logarithm(call.view),
    **{name: partial(_binary, name.lower()) for name in ("Add", "Sub", "Mul", "Div", "Pow")},
    "Sum": partial(_binary, "add"),
    "Max": partial(_binary, "maximum"),
    "Min": partial(_binary, "minimum"),
    "Neg": lambda call: call.build.scale(call.view, -1),
    "Reciprocal": lambda call: reciprocal(call.build, call.view),
    **{kind.title(): partial(_part_of_activation, kind) for kind in PARTS_OF_ACTIVATIONS},
}


def advice_on(kind: str) -> str:
    """For an operator that is not supported."""
    if "uantize" in kind or kind.startswith("QLinear") or kind.endswith("Integer"):
        return "the file is quantized; export the float model"
    return NEEDS_TORCH_MODEL if kind in ("LSTM", "GRU", "RNN", "Attention", "Einsum", "Loop", "Scan") else NO_LAYER
