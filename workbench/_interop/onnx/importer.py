"""Makes a network from an ONNX file."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from workbench._checks import blaming
from workbench._data.tables.encoder import Encoder, encoder_from_records
from workbench._data.targets import MULTILABEL, REGRESSION
from workbench._data.task_spec import TaskSpec
from workbench._disk import PathLike, checked_path
from workbench._graph.node import Op, stem_of
from workbench._graph.source_traits import SourceTraits
from workbench._graph.store import Floats
from workbench._interop.importing.finishing import Imported, difference_from, finished
from workbench._interop.importing.views import Unsupported
from workbench._interop.onnx.loading import load_model
from workbench._interop.onnx.reader import Reader
from workbench._interop.onnx.runtime import run_model
from workbench._network.network import Network, answering
from workbench._notices import free_name, quoted
from workbench._ops.activations import PReLU
from workbench._ops.linear import Weighted
from workbench._ops.norm import BatchNorm
from workbench._ops.reshape import Rearrange

_CHANNELS_FIRST_PRODUCERS = ("pytorch", "pruning-workbench")
_CHANNELS_LAST_PRODUCERS = ("tf2onnx", "keras2onnx")


def import_file(path: PathLike) -> Network:
    file = checked_path("path", path)
    with blaming(f"cannot import {file}"), _as_damage(), np.errstate(all="ignore"):
        model = load_model(file)
        source = _Source(model)
        axis, imported = _best_reading(model, source)
        run = run_model(model)
        if difference := difference_from(lambda x: source.outputs(run, np.moveaxis(x, -1, axis)), imported):
            raise ValueError(f"the network read from it does not compute what onnxruntime does: {difference}")
        return _described(imported, model)


@contextmanager
def _as_damage() -> Iterator[None]:
    """Any field of a damaged file may hold anything, and the libraries that read it raise errors of many kinds."""
    try:
        yield
    except (ValueError, OSError):
        raise
    except Exception as error:
        raise ValueError(f"it is damaged ({type(error).__name__}: {error!s:.200})") from error


class _Source:
    """The model's input. A free batch size is read at 2."""

    def __init__(self, model: onnx.ModelProto) -> None:
        weights = {tensor.name for tensor in model.graph.initializer}
        inputs = [value for value in model.graph.input if value.name not in weights]
        for kind, values in (("input", inputs), ("output", model.graph.output)):
            if len(values) != 1:
                raise ValueError(f"it must have one {kind}, but has {len(values)}: {quoted(it.name for it in values)}")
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
        if not self._is_fixed:
            return run({self.name: np.ascontiguousarray(x)})[0]
        batches = (run({self.name: np.broadcast_to(sample, self.shape).copy()})[0] for sample in x)
        return np.stack([batch[0] if batch.shape[:1] == self.shape[:1] else batch for batch in batches])


def _best_reading(model: onnx.ModelProto, source: _Source) -> tuple[int, Imported]:
    """A file does not say where its input has its channels: that is where the fewest values must move."""
    last = len(source.shape) - 1
    if model.producer_name in _CHANNELS_FIRST_PRODUCERS or last == 1:
        return 1, _read(model, source, 1, is_foreign=model.producer_name not in _CHANNELS_FIRST_PRODUCERS)
    axes = (last, 1) if model.producer_name in _CHANNELS_LAST_PRODUCERS else (1, last)
    readings = [(axis, _read(model, source, axis, is_foreign=True)) for axis in axes]
    return min(
        readings,
        key=lambda it: sum(isinstance(node.op, Rearrange) and node.positions > 1 for node in it[1].graph.nodes),
    )


def _read(model: onnx.ModelProto, source: _Source, channel_axis: int, *, is_foreign: bool) -> Imported:
    try:
        reader = Reader(model, source.name, source.shape, channel_axis)
        y = reader.output
        if y.batch == 1 and y.shape[:1] != (1,):  # A squeeze has taken the batch too.
            y = y.moved(y.positions[None])
        is_last = is_foreign and y.ndim > 2 and y.channel_axis == y.ndim - 1
        return finished(reader.build, y, _Names().give, output_axis=-1 % y.ndim if is_last else 1, fold_scales=True)
    except Unsupported as error:
        node = error.culprit
        raise ValueError(f"operator {node.op_type} at {_label(node)!r}: {error.reason}") from None


def _label(node: onnx.NodeProto) -> str:
    return str(node.name or "".join(node.output[:1]))


class _Names:
    """A layer has its name in PyTorch, where its weights show that; otherwise its operator's, or a default one."""

    def __init__(self) -> None:
        self._given: set[str] = set()
        self._counts: Counter[str] = Counter()

    def give(self, origin: onnx.NodeProto, op: Op) -> str:
        self._counts[stem_of(op)] += 1
        wanted = f"{stem_of(op)}_{self._counts[stem_of(op)]}"
        if isinstance(op, Weighted | BatchNorm | PReLU):
            owners = [it.rpartition(".")[0] for it in origin.input[1:] if it.endswith((".weight", ".bias"))]
            wanted = next(filter(None, [*owners, origin.name.strip("/")]), wanted)
        self._given.add(name := free_name(wanted, self._given.__contains__))
        return name


def _described(imported: Imported, model: onnx.ModelProto) -> Network:
    """The network, with what `to_onnx` wrote of its inputs and outputs."""
    graph = imported.graph
    # Tools that simplify a file keep its metadata, but may name themselves as its producer.
    saved = {entry.key: entry.value for entry in model.metadata_props}
    if model.producer_name != "pruning-workbench" and not saved.get("input", "").startswith("float32, (batch, "):
        saved = {}
    with blaming("its metadata is damaged"):
        spec = _spec(saved)
        encoder = _encoder(saved)
        traits = SourceTraits.from_json(
            {"source": {"frozen": [], "softmax": imported.head or saved.get("omitted_softmax")}}
        )
    try:
        spec.check_width(graph.output_shape[-1])
    except ValueError:  # Another tool has changed the model.
        spec = TaskSpec(byte_inputs=spec.byte_inputs)
    if encoder is not None and graph.input_shape != (len(encoder.table),):
        encoder = None
    network = Network(graph, imported.params, encoder=encoder, _spec=spec, _traits=traits)
    return answering(network, spec) if saved.get("task") == REGRESSION else network


def _spec(saved: dict[str, str]) -> TaskSpec:
    keys = {
        "classes": "classes",
        "targets": "target_columns",
        "positive_class": "positive",
        "byte_inputs": "byte_inputs",
    }
    given = {ours: json.loads(saved[key]) for key, ours in keys.items() if key in saved}
    return TaskSpec.from_json({"classes": None, "multilabel": saved.get("task") == MULTILABEL} | given)


def _encoder(saved: dict[str, str]) -> Encoder | None:
    return encoder_from_records(json.loads(saved["input_encoding"])) if "input_encoding" in saved else None
