"""Walks the operators of an ONNX graph. Those that read only constants are folded, and the rest become layers."""

import math
from typing import Any

import numpy as np
import onnx

from workbench._graph.shapes import Shape
from workbench._interop.importing.builder import GraphBuilder
from workbench._interop.importing.views import Unsupported, View
from workbench._interop.onnx.call import OnnxCall
from workbench._interop.onnx.layers import BUILDERS, MOVES, advice_on, pads_with_minus_inf
from workbench._interop.onnx.runtime import run_operator

MAX_VALUES = 2**24
"""The most values in one tensor, batch included."""
MAX_TOTAL_VALUES = 2**28

_FOLDABLE = {
    *MOVES,
    *("Constant", "ConstantOfShape", "Range", "Concat", "Cast", "CastLike", "Pad", "Where", "ScatterND", "ReduceProd"),
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Sqrt", "Reciprocal", "Neg", "Abs", "Floor", "Ceil", "Min", "Max"),
    *("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Not", "And", "Or"),
    *("Sigmoid", "Exp", "Relu", "Clip", "ReduceL2", "ReduceSum", "ReduceMean"),
}
_MALFORMED = (ValueError, TypeError, IndexError, KeyError, AttributeError, ArithmeticError)


class Reader:
    """Reads a model's graph as it is constructed, for an input that has its channels along `channel_axis`."""

    def __init__(self, model: onnx.ModelProto, input_name: str, shape: Shape, channel_axis: int) -> None:
        self._opset = max((opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")), default=0)
        self._total_values = 0
        self._check_size(math.prod(shape))
        sizes = list(shape[1:])
        sizes.append(sizes.pop(channel_axis - 1))
        self.builder = GraphBuilder(tuple(sizes), shape[0], self._check_size)
        self._values: dict[str, Any] = {"": None, input_name: View.of(self.builder.input, shape[0], channel_axis)}
        self._padded_with_minus_inf: set[str] = set()
        (self.output,) = self._read_graph(model.graph)
        if not isinstance(self.output, View):
            raise ValueError("its output does not depend on its input")

    def _check_size(self, values: int) -> None:
        self._total_values += values
        if values > MAX_VALUES:
            raise ValueError(f"a tensor would have {values:,} values, over the limit of {MAX_VALUES:,}")
        if self._total_values > MAX_TOTAL_VALUES:
            raise ValueError(f"the model's tensors have more than the limit of {MAX_TOTAL_VALUES:,} values in all")

    def _read_graph(self, graph: onnx.GraphProto) -> list[Any]:
        for tensor in graph.initializer:
            try:
                self._values[tensor.name] = onnx.numpy_helper.to_array(tensor)
            except _MALFORMED as error:
                raise ValueError(f"its tensor {tensor.name!r} is damaged: {error}") from None
        for node in graph.node:
            self.builder.origin = node
            try:
                results = self._read(node)
            except Unsupported as error:
                raise Unsupported(error.reason, error.culprit or node) from None
            except _MALFORMED as error:
                raise Unsupported(str(error), node) from None
            self._values |= {name: result for name, result in zip(node.output, results, strict=False) if name}
        return [self._value(output.name) for output in graph.output]

    def _value(self, name: str) -> Any:
        if name not in self._values:
            raise ValueError(f"it needs {name!r}, which no supported operator before it gives")
        return self._values[name]

    def _read(self, node: onnx.NodeProto) -> list[Any]:
        follows_minus_inf = not self._padded_with_minus_inf.isdisjoint(node.input)
        call = OnnxCall(self.builder, node, [self._value(name) for name in node.input], self._opset, follows_minus_inf)
        if node.domain not in ("", "ai.onnx"):
            raise Unsupported(f"it belongs to {node.domain!r}; export the model with standard operators only")
        if follows_minus_inf and call.kind != "MaxPool":
            raise Unsupported("only a max pool can follow padding with minus infinity")
        if (known := self._without_running(call)) is not None:
            return known
        is_constant = not any(isinstance(value, View) for value in call.inputs)
        if call.kind not in (_FOLDABLE if is_constant else BUILDERS):
            raise Unsupported(advice_on(call.kind))
        if is_constant:
            return run_operator(node, call.inputs, self._opset, self._check_size)
        if pads_with_minus_inf(call):
            self._padded_with_minus_inf.add(node.output[0])
        result = BUILDERS[call.kind](call)
        return result if isinstance(result, list) else [result]

    def _without_running(self, call: OnnxCall) -> list[Any] | None:
        """The outputs of an operator that needs neither onnxruntime nor a layer, or else None."""
        if call.kind == "Constant" and (tensor := call.get("value", None)) is not None:
            return [onnx.numpy_helper.to_array(tensor)]
        if call.kind == "Shape":
            return [np.array(call.inputs[0].shape[call.get("start", 0) : call.get("end", None)], np.int64)]
        if call.kind == "If":  # PyTorch writes one for a squeeze.
            if isinstance(call.inputs[0], View):
                raise Unsupported("what it does depends on the input's values")
            return self._read_graph(call.get("then_branch" if call.inputs[0] else "else_branch", None))
        if call.kind == "CastLike" and isinstance(call.inputs[1], View):
            return [call.inputs[0] if isinstance(call.inputs[0], View) else call.inputs[0].astype(np.float32)]
        return call.inputs if call.kind == "Identity" else None
