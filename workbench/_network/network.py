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
    """Holds the numbers of a model. Get one from `Sequential.build`, `Run.network` or `load_network`.

    `params` maps each layer's name to its `ParamStore`, and an edit in place counts from the next call.
    `classes` and `encoder` are those of the data it was trained on, or None.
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
        """The outputs (logits) in inference mode. A DataFrame goes through `encoder`.

        Whole numbers of any integer type are read as in training: as value / 255 if it was trained on uint8, and
        otherwise as they are. A network that was not trained here divides uint8 by 255, and no other type.
        """
        inputs = self._inputs(x)
        if not len(inputs):
            return np.empty((0, *self._graph.output_shape), np.float32)
        with self._lock:
            return self._inference.predict(self.params, inputs)

    def predictor(self) -> "Callable[[ArrayLike | pd.DataFrame], NDArray[np.float32]]":
        """A function like `predict` for many small calls, which any number of threads may make at once.

        It keeps the weights as they are now. Its outputs may differ from those of `predict` in their last bits.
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
        """One training-mode pass: fills every store's `OUTPUT`, and moves batch norm's running statistics."""
        inputs = self._inputs(x)
        with self._lock:
            graph = self._graph
            params = self.params
            self._pass = Pass(graph, params, inputs, self._pass_count) if len(inputs) else EmptyPass(graph, params)
            self._pass_count += 1
            return self._pass.output()

    def backward(self, grad: ArrayLike) -> NDArray[np.float32]:
        """Given the gradient of the last `forward`'s output, fill the stores' gradients and return the input's.

        Gradients are overwritten, not accumulated, and are 0 for pruned weights.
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
        """The share pruned among all Dense and Conv weights."""
        weights = sum(node.weight_count for node in self._graph.weighted)
        alive = sum(self._live_weights().values())
        return (weights - alive) / weights if weights else 0.0

    def summary(self) -> "pd.DataFrame":
        """A row for each layer: output_shape, and of its prunable weights: weights, alive, sparsity, multiplies."""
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
        """The columns of a table, or else the indices along the input's last axis, that still reach the output."""
        needed = needed_inputs(self._graph, checked_parameters(self._graph, self.params))
        used = np.flatnonzero(needed.reshape(-1, needed.shape[-1]).any(axis=0))
        if not isinstance(self.encoder, Encoder):
            columns = None if self.encoder is None else self.encoder.columns
            return [columns[index] for index in used] if columns else used.tolist()
        return list(dict.fromkeys(self.encoder.table["column"].iloc[used]))

    def copy(self) -> "Network":
        """An independent network with the same numbers."""
        return self._with(self._graph, {name: store.copy() for name, store in self.params.items()})

    def compact(self) -> "Network":
        """An equal network without the neurons and filters that no longer matter. Its outer shapes are the same."""
        graph, params = compact(self._graph, checked_parameters(self._graph, self.params))
        return self._with(with_sequential_source(graph, getattr(self._graph.source, "name", None)), params)

    def cost(self, *, batch_size: int = 256) -> "pd.Series[Any]":
        """What this network costs.

        `alive` and `multiplies` (for one sample) count live weights. `dense_weights` and `dense_multiplies` are what
        a runtime that multiplies zeros pays after `compact`. `file_bytes` is the size of the file that `save` writes;
        for a device's, see `footprint`. `predict_seconds` is the median time of `predict` on one batch, now.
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
        """What its C would take on a processor. It needs no data and no compiler.

        Args:
            by_layer: Give a DataFrame of the layers that the device runs, and of what belongs to no layer.
            target: The processor. None means the one that `shrink` found the model for, or else `Target()`.
            bits: The width of the weights, as `quantize` takes it.

        Returns:
            A Series of `flash_bytes`, `ram_bytes`, `milliseconds` if the target has a clock rate, `cycles`,
            `instructions` and `arena_bytes`.
        """
        target = checked_target(target, self._deployment.target)
        four_bit = self._deployment.for_graph(self._graph, bits).four_bit
        model = uncalibrated(*self._quantizable_part(), self._spec, self.encoder, four_bit)
        return Firmware(model, self._spec, self.encoder, target).footprint(by_layer=by_layer)

    def quantize(self, data: "Dataset | ArrayLike | pd.DataFrame", *, bits: Bits | None = None) -> QuantizedNetwork:
        """This network in integers. It warns, naming the layer, if those do not keep its answers on the samples.

        Args:
            data: A Dataset, whose training inputs are used, or samples as `predict` takes them. They decide the
                ranges, and how 4-bit weights are rounded.
            bits: The width of the weights: 8, 4, or `{layer: bits}`, where a layer that is left out has 8.
                None means what `shrink` chose, or else 8. Depthwise layers always have 8, and so do activations.

        Raises:
            ValueError: If `bits` names a layer that is not a Dense or a Conv, or gives 4 to a depthwise one.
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
        """Write one safetensors file, in which a pruned weight takes at most a bit. `load_network` opens it."""
        write_atomically(path, _serialized(self), container.file_kind("network"))


def load_network(path: PathLike) -> Network | QuantizedNetwork:
    """Open what a Network or a QuantizedNetwork saved, in this release or an earlier one. No code in it is ever run.

    Raises ValueError, saying which, if the file is truncated, corrupted, another program's or from a newer release.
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
