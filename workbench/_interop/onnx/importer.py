"""Makes a network from an ONNX file."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from workbench._checks import prefix_errors
from workbench._data.tables.encoder import Encoder, encoder_from_records
from workbench._data.targets import MULTILABEL, REGRESSION
from workbench._data.task_spec import TaskSpec
from workbench._disk import PathLike, checked_path
from workbench._graph.node import Op, stem_of
from workbench._graph.source_traits import SourceTraits
from workbench._graph.store import Floats
from workbench._interop.importing.finalize import Imported, finalize
from workbench._interop.importing.verification import difference_from
from workbench._interop.importing.views import Unsupported
from workbench._interop.onnx.loading import load_model
from workbench._interop.onnx.reader import Reader
from workbench._interop.onnx.runtime import run_model
from workbench._network.network import Network, with_head_for
from workbench._notices import free_name, quoted
from workbench._ops.activations import PReLU
from workbench._ops.linear import Weighted
from workbench._ops.norm import BatchNorm
from workbench._ops.reshape import Rearrange

_CHANNELS_FIRST_PRODUCERS = ("pytorch", "pruning-workbench")
_CHANNELS_LAST_PRODUCERS = ("tf2onnx", "keras2onnx")


def import_file(path: PathLike) -> Network:
    file = checked_path("path", path)
    with prefix_errors(f"cannot import {file}"), _errors_as_damage(), np.errstate(all="ignore"):
        model = load_model(file)
        model_input = _ModelInput(model)
        axis, imported = _best_import(model, model_input)
        run = run_model(model)
        if difference := difference_from(lambda x: model_input.outputs(run, np.moveaxis(x, -1, axis)), imported):
            raise ValueError(f"the network read from it does not compute what onnxruntime does: {difference}")
        return _with_metadata(imported, model)


@contextmanager
def _errors_as_damage() -> Iterator[None]:
    """Report any error as damage. A damaged file may hold anything, and libraries raise many kinds of error."""
    try:
        yield
    except (ValueError, OSError):
        raise
    except Exception as error:
        raise ValueError(f"it is damaged ({type(error).__name__}: {error!s:.200})") from error


class _ModelInput:
    """The model's input. A free batch size is taken to be 2."""

    def __init__(self, model: onnx.ModelProto) -> None:
        weights = {tensor.name for tensor in model.graph.initializer}
        inputs = [value for value in model.graph.input if value.name not in weights]
        for kind, values in (("input", inputs), ("output", model.graph.output)):
            if len(values) != 1:
                raise ValueError(
                    f"it must have one {kind}, but has {len(values)}: {quoted(value.name for value in values)}"
                )
        self.name = inputs[0].name
        tensor = inputs[0].type.tensor_type
        if tensor.elem_type != onnx.TensorProto.FLOAT:
            kind = onnx.TensorProto.DataType.Name(tensor.elem_type).lower()
            raise ValueError(f"its input must be float32, not {kind}; export the float model")
        sizes = [size.dim_value for size in tensor.shape.dim]
        if len(sizes) < 2 or min(sizes[1:]) < 1:
            shape = tuple(size.dim_value or size.dim_param or "?" for size in tensor.shape.dim)
            raise ValueError(f"its input (shape {shape}) must be a batch of samples of one fixed shape; export it so")
        self._is_fixed = sizes[0] > 0
        self.shape = (sizes[0] if sizes[0] > 0 else 2, *sizes[1:])

    def outputs(self, run: Callable[..., list[NDArray[Any]]], x: Floats) -> NDArray[Any]:
        """The model's outputs for x. With a fixed batch size, each sample is repeated to fill a batch."""
        if not self._is_fixed:
            return run({self.name: np.ascontiguousarray(x)})[0]
        batches = (run({self.name: np.broadcast_to(sample, self.shape).copy()})[0] for sample in x)
        return np.stack([batch[0] if batch.shape[:1] == self.shape[:1] else batch for batch in batches])


def _best_import(model: onnx.ModelProto, model_input: _ModelInput) -> tuple[int, Imported]:
    """The input's channel axis and the model. A file does not give the axis, so the one with fewest moves is taken."""
    last = len(model_input.shape) - 1
    if model.producer_name in _CHANNELS_FIRST_PRODUCERS or last == 1:
        return 1, _read(model, model_input, 1, is_foreign=model.producer_name not in _CHANNELS_FIRST_PRODUCERS)
    axes = (last, 1) if model.producer_name in _CHANNELS_LAST_PRODUCERS else (1, last)
    candidates = [(axis, _read(model, model_input, axis, is_foreign=True)) for axis in axes]
    return min(candidates, key=lambda candidate: _move_count(candidate[1]))


def _move_count(imported: Imported) -> int:
    return sum(isinstance(node.op, Rearrange) and node.positions > 1 for node in imported.graph.nodes)


def _read(model: onnx.ModelProto, model_input: _ModelInput, channel_axis: int, *, is_foreign: bool) -> Imported:
    try:
        reader = Reader(model, model_input.name, model_input.shape, channel_axis)
        y = reader.output
        if y.batch == 1 and y.shape[:1] != (1,):  # A squeeze has taken the batch too.
            y = y.moved(y.positions[None])
        is_last = is_foreign and y.ndim > 2 and y.channel_axis == y.ndim - 1
        return finalize(
            reader.builder, y, _LayerNamer().name_for, output_axis=-1 % y.ndim if is_last else 1, fold_scales=True
        )
    except Unsupported as error:
        node = error.culprit
        raise ValueError(f"operator {node.op_type} at {_label(node)!r}: {error.reason}") from None


def _label(node: onnx.NodeProto) -> str:
    return str(node.name or "".join(node.output[:1]))


class _LayerNamer:
    """Names a layer as PyTorch did, where its weights show that; otherwise by its operator's name, or by default."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._counts: Counter[str] = Counter()

    def name_for(self, origin: onnx.NodeProto, op: Op) -> str:
        self._counts[stem_of(op)] += 1
        wanted = f"{stem_of(op)}_{self._counts[stem_of(op)]}"
        if isinstance(op, Weighted | BatchNorm | PReLU):
            owners = [name.rpartition(".")[0] for name in origin.input[1:] if name.endswith((".weight", ".bias"))]
            wanted = next(filter(None, [*owners, origin.name.strip("/")]), wanted)
        name = free_name(wanted, self._taken.__contains__)
        self._taken.add(name)
        return name


def _with_metadata(imported: Imported, model: onnx.ModelProto) -> Network:
    """The network, with what `to_onnx` wrote of its inputs and outputs."""
    graph = imported.graph
    # Tools that simplify a file keep its metadata, but may name themselves as its producer.
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if model.producer_name != "pruning-workbench" and not metadata.get("input", "").startswith("float32, (batch, "):
        metadata = {}
    with prefix_errors("its metadata is damaged"):
        spec = _spec(metadata)
        encoder = _encoder(metadata)
        softmax = imported.head or metadata.get("omitted_softmax")
        traits = SourceTraits.from_json({"source": {"frozen": [], "softmax": softmax}})
    try:
        spec.check_width(graph.output_shape[-1])
    except ValueError:  # Another tool has changed the model.
        spec = TaskSpec(byte_inputs=spec.byte_inputs)
    if encoder is not None and graph.input_shape != (len(encoder.table),):
        encoder = None
    network = Network(graph, imported.params, encoder=encoder, _spec=spec, _traits=traits)
    return with_head_for(network, spec) if metadata.get("task") == REGRESSION else network


def _spec(metadata: dict[str, str]) -> TaskSpec:
    keys = {
        "classes": "classes",
        "targets": "target_columns",
        "positive_class": "positive",
        "byte_inputs": "byte_inputs",
    }
    given = {field: json.loads(metadata[key]) for key, field in keys.items() if key in metadata}
    return TaskSpec.from_json({"classes": None, "multilabel": metadata.get("task") == MULTILABEL} | given)


def _encoder(metadata: dict[str, str]) -> Encoder | None:
    return encoder_from_records(json.loads(metadata["input_encoding"])) if "input_encoding" in metadata else None
