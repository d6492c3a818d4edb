"""The tensors and operators of a TensorFlow Lite file. Each index and size is checked before it is used."""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tflite
from flatbuffers.number_types import Int32Flags
from numpy.typing import NDArray

from workbench._files.foreign import advice_on_onnx, is_tflite, keras_advice
from workbench._graph.shapes import Shape
from workbench._interop.importing.limits import MAX_OPERATORS, read_file
from workbench._quant.four_bit import signed_nibbles

_MAX_TENSORS = 4 * MAX_OPERATORS
_MAX_RANK = 8
_LEFT_OUT = -1
_BUILTIN_CODE_SLOT = 10
_EMPTY_TABLE = struct.pack("<IHHi", 8, 4, 4, 4)  # The root's offset, a vtable with no fields, and the table.
_NUMBER_TYPES = ("float16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64", "bool")


def names_of(enumeration: type) -> dict[int, str]:
    """The names in one of the schema's enumerations, by their numbers."""
    return {number: name for name, number in vars(enumeration).items() if name.isupper()}


_OPERATORS = names_of(tflite.BuiltinOperator)
_TYPES = names_of(tflite.TensorType)


@dataclass(frozen=True, eq=False)
class Tensor:
    index: int
    kind: str
    """The type of its values, such as "int8"."""
    shape: Shape
    free_axes: tuple[int, ...]
    """The axes whose sizes the converter did not know. For those, `shape` has 1."""
    scales: NDArray[np.float32]
    zero_points: NDArray[np.int64]
    channel_axis: int
    data: NDArray[np.uint8] | None
    """The bytes of a constant."""
    is_sparse: bool

    def stored(self) -> NDArray[Any]:
        """A constant's values as the file has them."""
        assert self.data is not None
        count = math.prod(self.shape)
        if self.is_sparse:
            raise ValueError("its weights are stored sparsely; convert the model without EXPERIMENTAL_SPARSITY")
        if self.kind not in (*_NUMBER_TYPES, "int4"):
            raise ValueError(f"tensor {self.index} holds {self.kind} values, which are not supported")
        size = (count + 1) // 2 if self.kind == "int4" else count * np.dtype(self.kind).itemsize
        if len(self.data) != size:
            raise ValueError(f"it is damaged: tensor {self.index} has {len(self.data):,} bytes for shape {self.shape}")
        if self.kind == "int4":
            return signed_nibbles(self.data, count).reshape(self.shape)
        return self.data.view(np.dtype(self.kind).newbyteorder("<")).reshape(self.shape)

    def values(self) -> NDArray[Any]:
        """A constant's real values in float32, or its whole numbers if it is a list of sizes or a bias."""
        stored = self.stored()
        if stored.dtype.kind == "f":
            return stored.astype(np.float32)
        if not len(self.scales) or stored.itemsize > 2:
            return stored.astype(np.int64)
        axis = self.channel_axis
        shape = [-1 if position == axis else 1 for position in range(stored.ndim)]
        counts = (1, stored.shape[axis]) if 0 <= axis < stored.ndim else (1,)
        if len(self.scales) not in counts or len(self.zero_points) not in (1, len(self.scales)):
            raise ValueError(f"it is damaged: tensor {self.index} has {len(self.scales):,} scales for {self.shape}")
        if not (self.scales >= 0).all():
            raise ValueError(f"it is damaged: tensor {self.index} has a scale that is not a positive number")
        return np.asarray((stored - self.zero_points.reshape(shape)) * self.scales.reshape(shape), np.float32)


@dataclass(frozen=True, eq=False)
class Operator:
    index: int
    kind: str
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    table: Any

    def __str__(self) -> str:
        return f"operator {self.index} ({self.kind})"

    def options(self, name: str) -> Any:
        """Its options, of the schema's class of that name. If the file has none, they are the defaults."""
        kind = getattr(tflite, name)
        stored = self.table.BuiltinOptions()
        if stored is None or self.table.BuiltinOptionsType() != getattr(tflite.BuiltinOptions, name):
            return kind.GetRootAs(_EMPTY_TABLE)
        options = kind()
        options.Init(stored.Bytes, stored.Pos)
        return options


class ModelFile:
    """The main graph of a file: its `operators` in running order, its `inputs` and its `outputs`."""

    def __init__(self, path: Path) -> None:
        if advice := keras_advice(path):
            raise ValueError(advice)
        self._content = read_file(path)
        if not is_tflite(self._content):
            raise ValueError(advice_on_onnx(path) or "it is not a TensorFlow Lite file, or its start is damaged")
        with _reading_tables():
            self._model = tflite.Model.GetRootAs(self._content)
            if not self._model.SubgraphsLength():
                raise _Damage("it holds no model")
            graph = self._model.Subgraphs(0)
            tensors = range(_within(graph.TensorsLength(), _MAX_TENSORS, "tensors"))
            operators = range(_within(graph.OperatorsLength(), MAX_OPERATORS, "operators"))
            self._tensors = [self._tensor(index, graph.Tensors(index)) for index in tensors]
            self._references = 0
            self.operators = [self._operator(index, graph.Operators(index)) for index in operators]
            self.inputs = [self._tensor_at(index) for index in self._indices(graph.InputsAsNumpy())]
            self.outputs = [self._tensor_at(index) for index in self._indices(graph.OutputsAsNumpy())]

    def _tensor(self, index: int, table: Any) -> Tensor:
        shape, signature = (vector(it) for it in (table.ShapeAsNumpy(), table.ShapeSignatureAsNumpy()))
        _within(max(len(shape), len(signature)), _MAX_RANK, "axes in one tensor")
        if (shape < 0).any():
            raise _Damage(f"tensor {index} has the shape {tuple(shape.tolist())}")
        quantization = table.Quantization() or tflite.QuantizationParameters.GetRootAs(_EMPTY_TABLE)
        return Tensor(
            index,
            _TYPES.get(table.Type(), "unknown").lower(),
            tuple(shape.tolist()),
            tuple(np.flatnonzero(signature < 0).tolist()),
            vector(quantization.ScaleAsNumpy()),
            vector(quantization.ZeroPointAsNumpy()),
            quantization.QuantizedDimension(),
            self._data(table.Buffer()),
            table.Sparsity() is not None,
        )

    def _data(self, index: int) -> NDArray[np.uint8] | None:
        if not index:
            return None
        buffer = self._model.Buffers(_checked_index(index, self._model.BuffersLength(), "buffer"))
        if buffer.Offset() > 1:  # The bytes follow the tables.
            return np.frombuffer(self._content, np.uint8, buffer.Size(), buffer.Offset())
        return buffer.DataAsNumpy() if buffer.DataLength() else None

    def _operator(self, index: int, table: Any) -> Operator:
        model = self._model
        code = model.OperatorCodes(_checked_index(table.OpcodeIndex(), model.OperatorCodesLength(), "operator code"))
        # A writer may fill either of two fields, and below 127 the package's accessor reads only the older.
        number = max(code.DeprecatedBuiltinCode(), code._tab.GetSlot(_BUILTIN_CODE_SLOT, 0, Int32Flags))  # noqa: SLF001
        kind = _OPERATORS.get(number, f"number {number}")
        if kind == "CUSTOM":
            kind = f"custom {(code.CustomCode() or b'')[:50].decode(errors='replace')!r}"
        inputs = [None if it == _LEFT_OUT else self._tensor_at(it) for it in self._indices(table.InputsAsNumpy())]
        return Operator(index, kind, inputs, list(map(self._tensor_at, self._indices(table.OutputsAsNumpy()))), table)

    def _indices(self, stored: Any) -> list[int]:
        """A list of tensors' indices. Many operators may share one, so the file's size does not bound their sum."""
        indices = vector(stored)
        self._references = _within(self._references + len(indices), 4 * _MAX_TENSORS, "uses of tensors")
        return list(indices.tolist())

    def _tensor_at(self, index: int) -> Tensor:
        return self._tensors[_checked_index(index, len(self._tensors), "tensor")]


def vector(stored: Any) -> NDArray[Any]:
    """A vector as the schema's package gives it, which is the number 0 if the file leaves it out."""
    return stored if isinstance(stored, np.ndarray) else np.zeros(0, np.int64)


class _Damage(Exception):
    """Says what is wrong with a file's tables."""


@contextmanager
def _reading_tables() -> Iterator[None]:
    try:
        yield
    except _Damage as damage:
        raise ValueError(f"it is damaged or too large: {damage}") from None
    except (struct.error, TypeError, ValueError, OverflowError):
        raise ValueError("it is truncated or damaged: it points to bytes that it does not have") from None


def _within(count: int, limit: int, things: str) -> int:
    if count > limit:
        raise _Damage(f"it lists {count:,} {things}, over the limit of {limit:,}")
    return count


def _checked_index(index: int, count: int, thing: str) -> int:
    if not 0 <= index < count:
        raise _Damage(f"it refers to {thing} {index:,}, and has only {count:,}")
    return index
