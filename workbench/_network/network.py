"""`Network`: a graph with its parameters."""

import copy
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench._checks import whole_number
from workbench._data.dataset import Dataset, spec_of
from workbench._data.encoders import AnyEncoder
from workbench._data.matching import data_for_network
from workbench._data.tables.encoder import Encoder
from workbench._data.task_spec import TaskSpec
from workbench._device.firmware import Firmware
from workbench._device.target import Target, checked_target
from workbench._disk import PathLike, write_atomically
from workbench._engines.native.inference import Inference
from workbench._engines.native.passes import EmptyPass, Pass
from workbench._engines.native.single.model import FEW, SingleModel, is_suited
from workbench._extras import pd
from workbench._files import container
from workbench._files.migrations import abridged, upgraded
from workbench._files.network import Description, network_from_saved, network_to_saved
from workbench._files.quantized import KIND, quantized_from_saved
from workbench._files.values import target_from_json, target_to_json
from workbench._forking import Lock
from workbench._graph import cost
from workbench._graph.compaction import compact
from workbench._graph.graph import Graph
from workbench._graph.interpreter import needed_inputs
from workbench._graph.node import Node
from workbench._graph.parameters import add_working_buffers, check_shapes, checked_parameters
from workbench._graph.source_traits import SourceTraits
from workbench._graph.store import Params, ParamStore
from workbench._kernels.layers.single import NOT_FINITE, REACHES_TWO
from workbench._memory import check_fits
from workbench._network.deployment import Deployment
from workbench._network.predicting import NetworkBase, deployment_of, graph_of, spec_of_network
from workbench._network.quantized import QuantizedNetwork, quantize_network, uncalibrated
from workbench._ops.containers import with_last, with_sequential_source, without_last
from workbench._ops.softmax import Softmax
from workbench._ops.target_scale import ends_in_scale, rescaled, with_scale
from workbench._pooling.arrays import as_floats
from workbench._quant.bits import Bits, bits_from_json, bits_to_json

_NO_TRAITS = SourceTraits()
_NO_DEPLOYMENT = Deployment()


class Network(NetworkBase):
    """A model with its weights, in float32.

    You get one from `Sequential.build`, `Run.network`, `prune`, `load_network` or an importer in `interop`, and do not
    call this class yourself. `copy.deepcopy` and `pickle` work on it. A network that `shrink` has found remembers its
    target and its bits when it is saved, copied, quantized, pruned or trained further.

    Attributes:
        params: A dict from each layer's name to its `ParamStore`. If you edit an array in place, the next call uses the
            new values.
        classes: A classifier's labels, in the order of its outputs, or None. They come from the training data. For a
            classifier that was only built or imported, set them yourself.
        encoder: The encoder of the table or the recordings that the network was trained on, or None. For a model that
            you trained elsewhere on `data.train`, set it to `data.encoder`.

    Example:
        >>> from workbench import nn
        >>> nn.Sequential([nn.Dense(8), nn.ReLU(), nn.Dense(2)]).build((4,))
        <Network (4,) -> (2,), 48 weights, 0.0% pruned>
    """

    def __init__(
        self,
        graph: Graph,
        params: Params,
        *,
        classes: NDArray[Any] | None = None,
        encoder: AnyEncoder | None = None,
        _spec: TaskSpec | None = None,
        _traits: SourceTraits = _NO_TRAITS,
        _deployment: Deployment = _NO_DEPLOYMENT,
    ) -> None:
        self._deployment = _deployment.for_graph(graph)
        self._traits = _traits
        self._graph = graph
        self._trained_for = _spec or TaskSpec(classes)
        self.params = {node.name: add_working_buffers(node, params[node.name].share()) for node in graph.nodes}
        self.classes = self._trained_for.classes
        self.encoder = encoder
        self._pass_count = 0
        self._reset_engine()

    def _reset_engine(self) -> None:
        self._lock = Lock()
        self._inference = Inference(self._graph)
        self._pass: Pass | EmptyPass | None = None

    def __getstate__(self) -> dict[str, Any]:
        """The state without the engine's plans, which hold raw addresses."""
        return {name: value for name, value in vars(self).items() if name not in ("_lock", "_inference", "_pass")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset_engine()

    def __repr__(self) -> str:
        weights = sum(node.weight_count for node in self._graph.weighted)
        shapes = f"{self._graph.input_shape} -> {self._graph.output_shape}"
        return f"<Network {shapes}, {weights:,} weights, {self.sparsity:.1%} pruned>"

    @property
    def _spec(self) -> TaskSpec:
        """The task. It has a scaling only while the last node holds that, since users may edit any store."""
        spec = super()._spec
        if spec.scaling is None or ends_in_scale(self._graph, self.params, *spec.scaling.forward):
            return spec
        return replace(spec, scaling=None)

    def _with_head_for(self, spec: TaskSpec) -> "Network":
        is_regression = spec.classes is None
        has_softmax = isinstance(self._graph.output.op, Softmax)
        if self._traits.softmax is None or has_softmax == is_regression:
            return self
        if has_softmax:
            return self._with(*without_last(self._graph, self.params))
        op = Softmax(log=self._traits.softmax == "log_softmax")
        return self._with(*with_last(self._graph, self.params, "softmax", op, ParamStore()))

    def _inputs(self, x: "ArrayLike | pd.DataFrame", name: str = "x") -> NDArray[Any]:
        array = super()._inputs(x, name)
        check_shapes(self._graph, self.params)
        return array

    def predict(self, x: "ArrayLike | pd.DataFrame") -> NDArray[np.float32]:
        """Compute the outputs for a batch of samples, in inference mode.

        Whole numbers of any integer type are read as they were in training: as value / 255 if the network was trained
        on bytes, and otherwise as they are. A network that was not trained here divides uint8 by 255, and no other
        type.

        For up to eight samples, `predict` uses the kernels of `predictor` from the fourth call on the same weights, and
        gives the same numbers either way. It is slower than a predictor, because each call must check whether `params`
        has been edited.

        Args:
            x: The samples, as an array of shape `(batch, *input_shape)` with the channels last. A network of a table
                also takes a DataFrame with the table's columns, and encodes it. An array is always taken as inputs that
                are already encoded.

        Returns:
            A float32 array of shape `(batch, *output_shape)`. A classifier gives logits, unless its model ends in a
            sigmoid. A regression gives values in the units of its targets.

        Raises:
            TypeError: If `x` does not hold real numbers.
            ValueError: If `x` has the wrong shape, or holds NaN or infinity. It is also raised for an array that
                plainly holds a table's raw numbers. A network that was trained on bytes refuses whole numbers outside 0
                to 255, and floats that have not been divided by 255.
        """
        inputs = self._inputs(x)
        if not len(inputs):
            return np.empty((0, *self._graph.output_shape), np.float32)
        with self._lock:
            return self._inference.predict(self.params, inputs)

    def predictor(self) -> "Callable[[ArrayLike | pd.DataFrame], NDArray[np.float32]]":
        """Make a function like `predict` that is quicker for one sample at a time.

        The function keeps the weights as they are now, and any number of threads may call it at once. It is quickest
        for one sample in float32 or uint8. A batch of more than eight samples is computed as `predict` computes it. The
        function works on the compacted network, so its outputs may differ from those of `predict` in their last bits.

        Returns:
            A function of `x`, with the same argument, result and errors as `predict`.
        """
        params = checked_parameters(self._graph, self.params)
        if not is_suited(self._graph, params):
            return self._with(self._graph, params).predict
        graph, params = compact(self._graph, params)
        model = SingleModel(graph, params)
        batched = self._with(graph, params)
        one_sample = (1, *graph.input_shape)
        checked_inputs = batched._inputs  # noqa: SLF001
        byte_inputs = self._trained_for.byte_inputs
        ready_types = {np.dtype(np.float32)} | (set() if byte_inputs is False else {np.dtype(np.uint8)})
        refused_flags = NOT_FINITE | (REACHES_TWO if byte_inputs else 0)

        def predict(x: "ArrayLike | pd.DataFrame") -> NDArray[np.float32]:
            is_ready = type(x) is np.ndarray and x.shape == one_sample and x.dtype in ready_types
            if is_ready and (output := model.one(x, refused_flags)) is not None:  # type: ignore[arg-type]
                return output
            inputs = checked_inputs(x)
            return model.few(inputs) if 0 < len(inputs) <= FEW else batched.predict(inputs)

        return predict

    def forward(self, x: "ArrayLike | pd.DataFrame") -> NDArray[np.float32]:
        """Run one pass in training mode, so that you can inspect each layer or call `backward`.

        The pass fills the `OUTPUT` of every store in `params`. Dropout is on, and each batch norm uses the statistics
        of the batch and updates its running statistics.

        Args:
            x: The samples, as `predict` takes them.

        Returns:
            The outputs, as a float32 array of shape `(batch, *output_shape)`.

        Raises:
            TypeError: If `x` does not hold real numbers.
            ValueError: If `predict` would refuse `x`, or if a batch norm gets only one value for each channel.
        """
        inputs = self._inputs(x)
        with self._lock:
            graph = self._graph
            params = self.params
            self._pass = Pass(graph, params, inputs, self._pass_count) if len(inputs) else EmptyPass(graph, params)
            self._pass_count += 1
            return self._pass.output()

    def backward(self, grad: ArrayLike) -> NDArray[np.float32]:
        """Compute the gradients of the last `forward` pass, and write them into the stores in `params`.

        Gradients are overwritten, not accumulated. The gradient of a pruned weight is 0.

        Args:
            grad: The gradient of the loss with respect to the output of `forward`, in that output's shape.

        Returns:
            The gradient with respect to the input of `forward`.

        Raises:
            ValueError: If `forward` has not been called, or if `grad` has the wrong shape.
        """
        with self._lock:
            if self._pass is None:
                raise ValueError("backward needs the activations of a pass: call forward(x) first")
            grad = as_floats("grad", grad)
            expected = (self._pass.batch, *self._graph.output_shape)
            if grad.shape != expected:
                raise ValueError(f"grad (shape {grad.shape}) must have the shape of forward's output, {expected}")
            return self._pass.backward(self.params, grad)

    def _live_weights(self) -> dict[Node, int]:
        """The count of live weights in each layer that has a mask."""
        return {node: cost.alive_count(node, self.params) for node in self._graph.weighted}

    @property
    def sparsity(self) -> float:
        """The share of all `Dense` and `Conv` weights that is pruned, from 0 to 1."""
        weights = sum(node.weight_count for node in self._graph.weighted)
        alive = sum(self._live_weights().values())
        return (weights - alive) / weights if weights else 0.0

    def summary(self) -> "pd.DataFrame":
        """List the layers with their shapes and their counts of weights.

        Returns:
            A DataFrame with a row for each layer. Its counts cover only the weights of `Dense` and `Conv` layers,
            because only those can be pruned. The columns are:

            - `output_shape`: the shape of the layer's output for one sample.
            - `weights`: the number of weights.
            - `alive`: the number of weights that are not pruned.
            - `sparsity`: the share of the weights that is pruned.
            - `multiplies`: the multiplications by live weights for one sample.
        """
        check_shapes(self._graph, self.params)
        return cost.summary_table(self._graph, self.params)

    def _with(self, graph: Graph, params: Params) -> "Network":
        spec = copy.deepcopy(self._spec)
        return Network(
            graph, params, encoder=self.encoder, _spec=spec, _traits=self._traits, _deployment=self._deployment
        )

    def _quantizable_part(self) -> tuple[Graph, Params]:
        """The network without its target scale. One int16 scale could not serve targets of many sizes."""
        return without_last(self._graph, self.params) if self._spec.scaling else (self._graph, self.params)

    def inputs_used(self) -> list[str] | list[int]:
        """List the inputs from which live weights still lead to the output.

        A device can do without the sensors that are not in the list.

        Returns:
            The names of the columns, for a network of a table or a sensor log. For any other network, the indices along
            the input's last axis.
        """
        needed = needed_inputs(self._graph, checked_parameters(self._graph, self.params))
        used = np.flatnonzero(needed.reshape(-1, needed.shape[-1]).any(axis=0))
        if not isinstance(self.encoder, Encoder):
            columns = None if self.encoder is None else self.encoder.columns
            return [columns[index] for index in used] if columns else used.tolist()
        return list(dict.fromkeys(self.encoder.table["column"].iloc[used]))

    def copy(self) -> "Network":
        """Make an independent network with the same weights.

        Returns:
            A new `Network`. An edit to the `params` of either network does not change the other.
        """
        return self._with(self._graph, {name: store.copy() for name, store in self.params.items()})

    def compact(self) -> "Network":
        """Make a smaller network without the neurons and filters that no longer matter.

        It works after any pruning pattern, by these rules:

        - A neuron or filter that nothing reads is removed, and so is one that only removed ones read.
        - One that has no live inputs gives a constant. It is removed, and the constant is added to the bias of the
          layers that read it. A layer without a bias then gains one.
        - Where that would not be exact, the filter stays. This happens if a convolution reads a constant other than 0
          beside zero padding, or if a padded average has made the constant uneven.
        - Channels that are tied together, as by a residual sum, are removed only if all of them can be.
        - Every layer keeps at least one channel.

        Returns:
            A new `Network` with the same predictions, layer names, input shape and output shape. If you train both
            networks further, they drift apart, because dropout and batch norm no longer see the removed units.
        """
        graph, params = compact(self._graph, checked_parameters(self._graph, self.params))
        return self._with(with_sequential_source(graph, getattr(self._graph.source, "name", None)), params)

    def cost(self, *, batch_size: int = 256) -> "pd.Series[Any]":
        """Count the network's weights and multiplications, and time it on this computer.

        For the flash, the RAM and the time on a microcontroller, use `footprint`.

        Args:
            batch_size: The number of samples in the batch that is timed.

        Returns:
            A Series with these entries:

            - `alive`: the number of weights that are not pruned.
            - `multiplies`: the multiplications by live weights for one sample. Each weight counts once for every
              position of its layer's output.
            - `dense_weights` and `dense_multiplies`: the same two counts after `compact`, with the pruned weights
              included. A runtime that multiplies zeros pays these.
            - `file_bytes`: the size of the file that `save` writes.
            - `predict_seconds`: the median time of `predict` on one batch, measured now.

        Raises:
            TypeError: If `batch_size` is not a whole number.
            ValueError: If `batch_size` is under 1, or the batch would not fit in memory.
        """
        shape = (whole_number("batch_size", batch_size, minimum=1), *self._graph.input_shape)
        check_fits(4 * int(np.prod(shape, dtype=object)), f"a batch of shape {shape}")
        batch = np.random.default_rng(0).random(shape, np.float32)
        compacted = graph_of(self.compact()).weighted
        figures = {
            "alive": sum(self._live_weights().values()),
            "multiplies": cost.live_multiplies(self._graph, self.params),
            "dense_weights": sum(node.weight_count for node in compacted),
            "dense_multiplies": sum(node.weight_count * node.weight_uses for node in compacted),
            "file_bytes": network_bytes(self),
            "predict_seconds": cost.median_seconds(lambda: self.predict(batch)),
        }
        # Objects, so that counts stay integers beside the seconds.
        return pd.Series(figures, dtype=object, name="cost")

    def footprint(self, *, by_layer: bool = False, target: Target | None = None, bits: Bits | None = None) -> Any:
        """Say how much flash, RAM and time the network's C would take on a processor.

        It needs no data and no compiler. The sizes hold for GCC and Clang with `-O2` or `-Os`, with or without an FPU.
        They are never under the true ones, because they use the largest code that GCC 12 and Clang 14 give for each
        function. The time is an estimate.

        For a network of recordings, the figures cover the whole stream. The time is then that of one `NAME_push` that
        gives an answer. The RAM is the stream's memory, the stack, and the samples and output of one push.

        Args:
            by_layer: Whether to give a row for each layer in place of the totals.
            target: The processor. None means the one that `shrink` found the model for, or else `Target()`.
            bits: The width of the weights, as `quantize` takes it.

        Returns:
            A Series with these entries:

            - `flash_bytes`: all that the header offers. That is the weights, the functions, the class names, the tables
              of scales, and any helper routines of the compiler's.
            - `ram_bytes`: the arena, the stack of any of those functions, and the input and output of `NAME_run`. If
              you put the input in the arena, you need `NAME_INPUT_SIZE` bytes less. The floats that you pass to
              `NAME_predict`, and a table's `NAME_row`, are not counted.
            - `milliseconds`: the time of one `NAME_run` on a board. It is there only if the target has `mhz`.
            - `cycles` and `instructions`: the counts for that call on an emulator whose memory never waits, when the C
              is built by GCC with `-O2`.
            - `arena_bytes`: the exact size of the arena, which is the working memory that you pass to the C.

            With `by_layer`, the result is a DataFrame with those columns, and a row for each layer that the device
            runs. A layer's RAM is the part of the arena that is in use while it runs, so that column does not add up to
            the total. Code that several layers share counts for the first of them. What belongs to no layer has rows
            with names in brackets, such as `(best)` and `(stack)`. A stream adds three rows:

            - `(features)`: the FFT, the filter bank and their tables. Each frame is computed once, however many windows
              hold it. The features need 6 bytes of the arena for each point of the FFT.
            - `(stream)`: the code that keeps the window and turns it into the model's input.
            - `(window)`: the RAM that lasts from one push to the next. That is about a byte for each input, and the
              samples of unfinished frames.

        Raises:
            TypeError: If `target` is not a `Target`, or if `quantize` would refuse the type of `bits`.
            ValueError: If `quantize` would refuse `bits`, a weight or the size of a layer.

        Example:
            >>> from workbench import Target, nn
            >>> network = nn.Sequential([nn.Dense(8), nn.ReLU(), nn.Dense(2)]).build((4,))
            >>> list(network.footprint(target=Target("cortex-m4", mhz=64)).index)
            ['flash_bytes', 'ram_bytes', 'milliseconds', 'cycles', 'instructions', 'arena_bytes']
        """
        target = checked_target(target, self._deployment.target)
        four_bit = self._deployment.for_graph(self._graph, bits).four_bit
        model = uncalibrated(*self._quantizable_part(), self._spec, self.encoder, four_bit)
        return Firmware(model, self._spec, self.encoder, target).footprint(by_layer=by_layer)

    def quantize(self, data: "Dataset | ArrayLike | pd.DataFrame", *, bits: Bits | None = None) -> QuantizedNetwork:
        """Turn the network into the integers that a device computes with.

        The samples decide the range of each layer's values, and how 4-bit weights are rounded. No training is needed,
        and this network is not changed. The result is compared with this network on the samples. If it loses the
        answers, a `UserWarning` says which ones, and names the layer whose rounding loses most. The reference page
        "Calibration and rounding" has the method and the limits.

        Args:
            data: A `Dataset`, of which the training part is used, or samples as `predict` takes them. They should look
                like what the device will see, rare events included. A few hundred are enough for 8 bits, and a thousand
                or more are better for 4. Of more than 2,048 samples, only that many are used: some of every class,
                those with the most extreme inputs and targets, and a random rest.
            bits: The width of the weights. With 8, every layer has int8 weights. With 4, every `Dense` and `Conv` layer
                has 4-bit weights, except the depthwise ones. A dict gives 4 or 8 to the layers that it names, and 8 to
                the others. None means what `shrink` chose for this network, or else 8. The values between layers always
                have 8 bits.

        Returns:
            A `QuantizedNetwork`. Its footprint is never larger than `footprint` gives for the same bits.

        Raises:
            TypeError: If `bits` is not a whole number, a dict of them or None, or if `data` does not hold real numbers.
            ValueError: If a width is not 4 or 8, or if `bits` names a layer that is not a `Dense` or a `Conv`, or gives
                4 to a depthwise one. It is also raised if `data` is empty or does not fit the network, if a weight is
                not finite, or if a layer is past a limit of the integer arithmetic. The message names the layer.
        """
        return self._quantized(data, bits, warns=True)

    def _quantized(self, data: Any, bits: Bits | None, *, warns: bool) -> QuantizedNetwork:
        deployment = self._deployment.for_graph(self._graph, bits)
        network = self
        if isinstance(data, Dataset):
            network = self._with_head_for(spec_of(data))
            data = data_for_network(data, self._spec, self.encoder)
        graph, params = network._quantizable_part()  # noqa: SLF001
        description = Description(graph, copy.deepcopy(self._spec), self.encoder)
        return quantize_network(description, params, data, self._inputs, deployment, self._traits, warns=warns)

    def save(self, path: PathLike) -> None:
        """Write the network to one safetensors file, which `load_network` opens.

        The file holds the layers, the live weights, the masks, the biases, the batch norms' statistics, the classes,
        the encoder and any numeric buffers of your own. It holds no outputs or gradients. A pruned weight takes at most
        one bit.

        Args:
            path: The file to write.

        Raises:
            FileExistsError: If the path holds a file that is not empty, and is not a network that this package saved.
            OSError: If the folder does not exist, or the file cannot be written. An earlier file then stays whole.
            ValueError: If the path names a folder, or ends like a file of another format, such as `.onnx`, `.tflite`
                or `.c`. `interop.to_onnx` and `QuantizedNetwork.to_c` write ONNX and C.
        """
        container.check_suffix("path", path)
        write_atomically(path, _serialized(self), container.file_kind("network"))


def load_network(path: PathLike) -> Network | QuantizedNetwork:
    """Open a file that `Network.save` or `QuantizedNetwork.save` wrote, in this release or an earlier one.

    Loading runs no code from the file. The checksum, the settings and the sizes of the arrays are checked before
    anything is computed.

    Args:
        path: The file to open.

    Returns:
        A `Network` or a `QuantizedNetwork`, whichever was saved.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If the file is truncated or corrupted, belongs to another program, holds a run, or was saved by a
            newer release. The message says which.
    """
    kind, contents, arrays = container.read_any(path, "network", KIND)
    with container.blaming_file(path):
        contents = upgraded(kind, contents)
        if kind == KIND:
            return QuantizedNetwork(quantized_from_saved(contents, arrays))
        (graph, spec, encoder), params = network_from_saved(contents, arrays)
        traits = SourceTraits.from_json(contents).within(graph)
        deployment = Deployment(target_from_json(contents), bits_from_json(contents, graph))
    return Network(graph, params, encoder=encoder, _spec=spec, _traits=traits, _deployment=deployment)


def quantize_quietly(network: Network, data: Dataset, bits: Bits | None = None) -> QuantizedNetwork:
    """`quantize` without its warning, for a study that scores each result itself."""
    return network._quantized(data, bits, warns=False)  # noqa: SLF001


def traits_of(network: Network) -> SourceTraits:
    """What the network remembers of the model that it was imported from."""
    return network._traits  # noqa: SLF001


def with_layers(network: Network, graph: Graph, params: Params) -> Network:
    """A network with other layers or parameters, and with this one's task, encoder and traits."""
    return network._with(graph, params)  # noqa: SLF001


def with_target(network: Network, target: Target | None, bits: Bits | None = None) -> Network:
    """An equal network, which remembers that target, and those bits if any are given."""
    changed = with_layers(network, graph_of(network), network.params)
    changed._deployment = deployment_of(network).for_graph(graph_of(network), bits)._replace(target=target)  # noqa: SLF001
    return changed


def with_head_for(network: Network, spec: TaskSpec) -> Network:
    """The network with the softmax of the model that it came from if the task is a regression, and else without."""
    return network._with_head_for(spec)  # noqa: SLF001


def network_for_data(
    graph: Graph,
    params: Params,
    data: Dataset,
    traits: SourceTraits = _NO_TRAITS,
    target: Target | None = None,
    four_bit: Collection[str] = (),
) -> Network:
    """The network that users get for a graph that trains on that data. It predicts in their units."""
    if (spec := spec_of(data)).scaling is not None:
        graph, params = with_scale(graph, params, *spec.scaling.forward)
    deployment = Deployment(target, frozenset(four_bit))
    return Network(graph, params, encoder=data.encoder, _spec=spec, _traits=traits, _deployment=deployment)


def with_scale_folded(network: Network) -> Network:
    """The network with its target scale folded into its last layer if possible, so that it has its model's layers."""
    if (scaling := spec_of_network(network).scaling) is None:
        return network
    graph = graph_of(network)
    unscaled = without_last(graph, checked_parameters(graph, network.params))
    return Network(*rescaled(*unscaled, *scaling.forward), _traits=traits_of(network))


def _serialized(network: Network) -> bytes:
    description = Description(graph_of(network), spec_of_network(network), network.encoder)
    contents, arrays = network_to_saved(description, network.params)
    target, four_bit = deployment_of(network)
    origin = traits_of(network).to_json() | target_to_json(target) | bits_to_json(four_bit)
    return container.serialized("network", abridged(contents) | origin, arrays)


def network_bytes(network: Network) -> int:
    """The size of the file that `save` writes."""
    return len(_serialized(network))
