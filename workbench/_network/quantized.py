"""A network in integers, for a device."""

import copy
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench._data.encoders import AnyEncoder
from workbench._data.signals.encoder import RecordingEncoder, device_samples
from workbench._data.task_spec import TaskSpec
from workbench._device.firmware import Firmware
from workbench._device.target import Target, checked_target
from workbench._disk import PathLike, write_atomically
from workbench._engines.native.integers import IntegerInference
from workbench._extras import pd
from workbench._files.container import file_kind
from workbench._files.network import Description
from workbench._files.quantized import KIND, Quantized, quantized_to_bytes
from workbench._forking import Lock
from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._graph.source_traits import SourceTraits
from workbench._graph.store import Floats, Params
from workbench._network.deployment import Deployment
from workbench._network.predicting import NetworkBase
from workbench._network.quantizing import Reader, fold_and_bound, quantize
from workbench._notices import warn
from workbench._ops.containers import with_sequential_source
from workbench._ops.softmax import Softmax
from workbench._ops.target_scale import with_scale
from workbench._quant.dequantizing import dequantized
from workbench._quant.integers import IntegerModel
from workbench._quant.signals.stream import integer_windows
from workbench._quant.upper_bound import with_four_bits

if TYPE_CHECKING:
    from workbench._network.network import Network


class QuantizedNetwork(NetworkBase):
    """Predicts with the very integers that its C computes.

    Get one from `Network.quantize`, `load_network`, `interop.from_tflite` or `interop.from_onnx`.
    `classes` and `encoder` are those of the network that it was made from.
    """

    def __init__(self, _contents: Quantized) -> None:
        if not isinstance(_contents, Quantized):
            raise TypeError("a QuantizedNetwork comes from network.quantize(data) or from load_network(path)")
        self._saved = _contents
        self._model = _contents.model
        self._graph = _contents.model.graph
        self._trained_for = _contents.spec
        self._deployment = Deployment(_contents.target, frozenset(_contents.model.four_bit))
        self.classes = _contents.spec.classes
        self.encoder = _contents.encoder
        self._lock = Lock()
        self._inference = IntegerInference(self._model)

    @property
    def _contents(self) -> Quantized:
        return self._saved._replace(spec=self._spec, encoder=self.encoder)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy only the contents, since the engine's plans hold raw addresses."""
        return type(self), (self._contents,)

    def __repr__(self) -> str:
        shapes = f"{self._graph.input_shape} -> {self._graph.output_shape}"
        return f"<QuantizedNetwork {shapes}, {sum(self._live_weights().values()):,} {self._model.precision} weights>"

    def _live_weights(self) -> dict[Node, int]:
        return self._model.live_weights()

    def _integers(self, x: NDArray[Any]) -> Floats:
        with self._lock:
            return self._inference.predict(x) if len(x) else np.empty((0, *self._graph.output_shape), np.float32)

    def predict(self, x: "ArrayLike | pd.DataFrame") -> NDArray[np.float32]:
        """What `NAME_predict` gives, to the bit. It takes what `Network.predict` takes."""
        return self._real(self._integers(self._inputs(x)))

    def _scanned(self, encoder: RecordingEncoder, values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """What `NAME_push` gives: the features and the inputs are computed in integers too."""
        windows = integer_windows(encoder, self._model, device_samples(encoder, values))
        with self._lock:
            outputs, silent = zip(*((self._inference.predict_quantized(x), it) for x, it in windows), strict=True)
        return self._real(np.concatenate(outputs)), np.concatenate(silent)

    def _real(self, integers: Floats) -> NDArray[np.float32]:
        values = self._model.real_outputs(integers)
        return values if (scaling := self._spec.scaling) is None else scaling.restored(values).astype(np.float32)

    def _firmware(self, target: Target | None = None) -> Firmware:
        return Firmware(self._model, self._spec, self.encoder, checked_target(target, self._deployment.target))

    def footprint(self, *, by_layer: bool = False, target: Target | None = None) -> Any:
        """What its C takes on the target, as `Network.footprint` gives it."""
        return self._firmware(target).footprint(by_layer=by_layer)

    def summary(self) -> "pd.DataFrame":
        """A row for each layer that the device runs: weights `alive`, their `bits`, `flash_bytes`, and `error`.

        `bits` is 0 for a layer other than a Dense or a Conv.
        The error is what rounding in that layer alone changed in calibration: the RMS, over that of its output.
        Where the model's outputs suffer, it is at least the error that this layer alone causes in those.
        """
        alive = {node.name: count for node, count in self._live_weights().items()}
        costs = self._firmware().flash_by_layer()
        bits = {name: 4 if name in self._model.four_bit else 8 for name in alive}
        rows = [(alive.get(name, 0), bits.get(name, 0), it, self._saved.errors[name]) for name, it in costs.items()]
        columns = ["alive", "bits", "flash_bytes", "error"]
        return pd.DataFrame(rows, index=pd.Index(list(costs), name="layer"), columns=columns)

    def dequantize(self) -> "Network":
        """A float network with the weights that these integers stand for, which can be trained, pruned and shrunk.

        Weights that are 0 count as pruned, and dead channels are removed. It gives this network's outputs, but for
        rounding and for values beyond the integers' ranges. Batch norms stay folded into their layers.
        It remembers this network's bits and target.
        """
        from workbench._network.network import Network

        graph, params = dequantized(self._model)
        spec = copy.deepcopy(self._spec)
        traits = self._saved.traits.within(graph)
        if isinstance(last := graph.output.op, Softmax):
            traits = traits._replace(softmax="log_softmax" if last.log else "softmax")
        graph = with_sequential_source(graph)
        if spec.scaling is not None:
            graph, params = with_scale(graph, params, *spec.scaling.forward)
        return Network(graph, params, encoder=self.encoder, _spec=spec, _traits=traits, _deployment=self._deployment)

    def save(self, path: PathLike) -> None:
        """Write one safetensors file. `load_network` opens it."""
        write_atomically(path, quantized_to_bytes(self._contents), file_kind(KIND))

    def to_c(self, directory: PathLike, name: str = "model", *, target: Target | None = None) -> tuple[Path, Path]:
        """Write `NAME.h` and `NAME.c` into the directory, which is made if need be, and return their paths.

        The kernels are chosen for `target`. None means the one that `shrink` found the model for, or else `Target()`.
        Raises FileExistsError, and writes nothing, if either file is there and is not an unedited export.
        """
        return self._firmware(target).write(directory, name)

    def to_library(self, directory: PathLike, name: str | None = None, *, target: Target | None = None) -> Path:
        """Write one folder that Arduino, PlatformIO and CMake each accept, with an example, and return its path.

        `name` defaults to the folder's, made into a C identifier: "My Model-2" gives My_Model_2. `target` is as for
        `to_c`. Raises FileExistsError, and writes nothing, if any of the files is there and is not an unedited export.
        """
        return self._firmware(target).write_library(directory, name)


def dequantize_hint(value: object) -> str:
    """The end of an error message, for a call that takes only a float network."""
    return "; its dequantize() gives a Network" if isinstance(value, QuantizedNetwork) else ""


def integers_of(network: QuantizedNetwork) -> IntegerModel:
    return network._model  # noqa: SLF001


def warnings_of(network: QuantizedNetwork) -> list[str]:
    """The warnings that `quantize` gave, or would have given, for a network that it has just made."""
    return list(network._saved.warnings)  # noqa: SLF001


def uncalibrated(
    graph: Graph,
    params: Params,
    spec: TaskSpec | None = None,
    encoder: AnyEncoder | None = None,
    four_bit: Collection[str] = (),
) -> IntegerModel:
    """The integer model with placeholder scales. No calibration gives one with a larger footprint."""
    return with_four_bits(fold_and_bound(Description(graph, spec or TaskSpec(), encoder), params)[1], four_bit)


def quantize_network(
    description: Description,
    params: Params,
    data: Any,
    read: Reader,
    deployment: Deployment,
    traits: SourceTraits,
    *,
    warns: bool,
) -> QuantizedNetwork:
    """The network in integers. `data` is a Dataset or samples, and `read` makes the network's inputs of samples."""
    contents = quantize(description, params, data, read, deployment.four_bit)
    for message in contents.warnings if warns else ():
        warn(message)
    return QuantizedNetwork(contents._replace(target=deployment.target, traits=traits))
