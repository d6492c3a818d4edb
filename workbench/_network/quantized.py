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
from workbench._files.container import check_suffix, file_kind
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
    """A network in integers, which predicts exactly what its C computes.

    You get one from `Network.quantize`, `load_network`, `interop.from_tflite` or `interop.from_onnx`, and do not call
    this class yourself. It cannot be trained or pruned, but the result of `dequantize` can.

    Attributes:
        classes: A classifier's labels, in the order of its outputs, or None. They are those of the network that it was
            made from. For an imported classifier, set them before you export it, so that the C has their names.
        encoder: The encoder of the network that it was made from, or None.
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
        """Compute the outputs for a batch of samples, exactly as the C's `NAME_predict` does.

        Args:
            x: The samples, as `Network.predict` takes them. They are real values, not the integers of `NAME_run`.

        Returns:
            A float32 array of shape `(batch, *output_shape)`, with the same meaning as that of `Network.predict`.

        Raises:
            TypeError: If `x` does not hold real numbers.
            ValueError: If `x` has the wrong shape or scale, or holds NaN or infinity.
        """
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
        """Say how much flash, RAM and time the network's C takes on a processor.

        The figures are those of the float network that it came from, or less if calibration dropped further weights.

        Args:
            by_layer: Whether to give a row for each layer in place of the totals.
            target: The processor. None means the one that `shrink` found the model for, or else `Target()`.

        Returns:
            A Series of `flash_bytes`, `ram_bytes`, `milliseconds` (if the target has `mhz`), `cycles`, `instructions`
            and `arena_bytes`. With `by_layer`, it is a DataFrame with those columns. `Network.footprint` says what each
            one covers.

        Raises:
            TypeError: If `target` is not a `Target`.
        """
        return self._firmware(target).footprint(by_layer=by_layer)

    def summary(self) -> "pd.DataFrame":
        """List the layers that the device runs, with their sizes and their rounding errors.

        Returns:
            A DataFrame with a row for each layer, and these columns:

            - `alive`: the number of live weights after rounding.
            - `bits`: the width of the weights. It is 0 for a layer that is not a `Dense` or a `Conv`.
            - `flash_bytes`: the layer's flash, on the network's own target.
            - `error`: the root mean square of what rounding in this layer alone changes in its output, as a share of
              that output. About 0.01 is usual for 8 bits. If `quantize` warned that answers are lost, it is at least
              the error that this layer causes in the model's outputs, on the samples that suffer. For an imported file
              it is 0, unless the import had to change the layer's weights.
        """
        alive = {node.name: count for node, count in self._live_weights().items()}
        costs = self._firmware().flash_by_layer()
        bits = {name: 4 if name in self._model.four_bit else 8 for name in alive}
        rows = [(alive.get(name, 0), bits.get(name, 0), it, self._saved.errors[name]) for name, it in costs.items()]
        columns = ["alive", "bits", "flash_bytes", "error"]
        return pd.DataFrame(rows, index=pd.Index(list(costs), name="layer"), columns=columns)

    def dequantize(self) -> "Network":
        """Make a float network with the weights that the integers stand for.

        The result can be trained, pruned, shrunk and quantized again. It gives this network's outputs, apart from
        rounding and from values beyond the integers' ranges.

        - A weight that is 0 counts as pruned, and stays 0 in training. Dead channels are removed.
        - A ReLU or a clip that was only the end of a layer's range becomes a layer again. Where a converter has dropped
          it, a range that starts at 0 is taken for a ReLU. A range of 0 to 6, 0 to 1 or -1 to 1 is taken for that clip.
        - Batch norms stay folded into their layers, and there is no dropout.
        - Weights that several operators of an imported file share, as in a `TimeDistributed` layer of Keras, become
          separate copies.
        - An imported classifier trains on its logits. Its final softmax comes back only for a regression.

        Returns:
            A `Network`, which remembers this network's bits and target.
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
        """Write the network to one safetensors file, which `load_network` opens.

        The file holds the layers, the integers, the scales, the classes and the encoder, which is all that `to_c`
        needs. It holds none of the samples that the network was calibrated on.

        Args:
            path: The file to write.

        Raises:
            FileExistsError: If the path holds a file that is not empty, and is not a quantized network that this
                package saved.
            OSError: If the folder does not exist, or the file cannot be written. An earlier file then stays whole.
            ValueError: If the path names a folder, or ends like a file of another format, such as `.onnx`, `.tflite`
                or `.c`. `interop.to_onnx` and `QuantizedNetwork.to_c` write ONNX and C.
        """
        check_suffix("path", path)
        write_atomically(path, quantized_to_bytes(self._contents), file_kind(KIND))

    def to_c(self, directory: PathLike, name: str = "model", *, target: Target | None = None) -> tuple[Path, Path]:
        """Write the network as two files of C99, `NAME.h` and `NAME.c`.

        It writes both files or neither, and replaces an earlier export. The header begins with the target and the
        footprint, and has a comment on each function. The main ones are `NAME_run` for integers, `NAME_predict` for
        floats, `NAME_best` for a classifier's answer, and `NAME_self_test`. A network of a table also has
        `NAME_encode`, and one of recordings has `NAME_reset` and `NAME_push`. The reference page "The C interface"
        describes them all.

        Args:
            directory: The folder to write into. It is made if it does not exist.
            name: A C identifier of at most 100 characters. It names the files and begins the name of every function.
                In capitals, it begins the name of every macro.
            target: The processor. None means the one that `shrink` found the model for, or else `Target()`.

        Returns:
            The paths of the header and of the source file.

        Raises:
            FileExistsError: If either file is one that you wrote, or an export in which you have changed more than
                white space.
            OSError: If the files cannot be written.
            TypeError: If `target` is not a `Target`.
            ValueError: If `directory` is a file, or if `name` is not a C identifier, begins with an underscore or would
                hide a standard header, as `math`, `time` and `features` would.
        """
        return self._firmware(target).write(directory, name)

    def to_library(self, directory: PathLike, name: str | None = None, *, target: Target | None = None) -> Path:
        """Write the network as one folder that Arduino, PlatformIO and CMake each accept as a library.

        The folder gets the two files of `to_c` in `src`, an example in `examples/TestAndTime`, and
        `library.properties`, `library.json` and `CMakeLists.txt`. It writes all of them or none, and replaces an
        earlier export. Other files in the folder stay. CMake compiles the model with `-O2`, or with `-Os` in a
        `MinSizeRel` build.

        The example runs the self test, times the model, and prints that time beside the estimate. If the board's clock
        rate, `F_CPU`, is not the target's, or the target has none, it prints the estimate for the board's rate. Its
        `loop` then calls the model, and has a place for your own sample. For a table, that is a `NAME_row`, which the
        example takes all the way to `NAME_best`. For recordings, it is the next samples of a stream.

        Args:
            directory: The library's folder. It is made if it does not exist. Arduino accepts only letters, digits, `_`,
                `.` and `-` in the folder's name.
            name: A C identifier, as for `to_c`. None means the folder's name, changed as far as C needs: the folder
                `My Model-2` gives `My_Model_2`, and `time` gives `time_model`.
            target: The processor. None means the one that `shrink` found the model for, or else `Target()`.

        Returns:
            The folder's path.

        Raises:
            FileExistsError: If one of the files is one that you wrote or changed, or if the folder already holds a
                library with another name.
            OSError: If the files cannot be written.
            TypeError: If `target` is not a `Target`.
            ValueError: If `directory` is a file, if `to_c` would refuse `name`, or if Arduino, CMake or the linker
                reserves that name, as for `main` and `test`.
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
