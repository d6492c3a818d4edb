"""An experiment as the rest of the package sees it: its arguments, checked, and all that follows from them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._checks import checked_layer_names, whole_number
from workbench._data.dataset import Dataset, UnloadedData, samples_of
from workbench._engines.native.session import NativeEngine
from workbench._engines.protocol import Engine, State
from workbench._forking import cached_property
from workbench._graph.graph import Graph
from workbench._graph.parameters import checked_parameters, initial_params
from workbench._graph.store import Buffer, Doubles, Ints, Marks
from workbench._notices import quoted
from workbench._ops.activations import most_classes
from workbench._ops.containers import Sequential, lay_out
from workbench._ops.feature_order import is_loaded_by_name, with_own_order
from workbench._pruning.preview import Preview, make_preview
from workbench._pruning.pruner import Pruner
from workbench._pruning.pruning import NM, Block, Pruning
from workbench._pruning.schedules import Schedule
from workbench._training.network import Network, graph_of
from workbench._training.optimizers import Optimizer
from workbench._training.steps import Steps

_MAX_STEPS = 2**53


@dataclass(frozen=True, eq=False, repr=False)
class Setup:
    model: Sequential | Network
    data: Dataset
    steps: Steps
    optimizer: Optimizer
    pruning: Pruning | None
    seed: int
    frozen: Sequence[str] = ()

    def checked(self) -> "Setup":
        """With a copy of a starting network, which the user may go on to edit."""
        self._check_types()
        model, seed = self.model, whole_number("seed", self.seed)
        if isinstance(model, Network):
            params = checked_parameters(self.graph, model.params)
            _check_finite(model := Network(self.graph, params, classes=model.classes, encoder=model.encoder))
        setup = replace(self, model=model, seed=seed, frozen=checked_layer_names("frozen", self.frozen))
        if setup.frozen:
            _check_frozen(setup.graph, setup.frozen)
        if setup.has_data:
            _check_fit(setup.graph, setup.data, setup.steps.batch_size, setup.frozen)
            setup.engine.check(setup.graph, setup.steps.batch_size)
        if setup.total_steps > _MAX_STEPS:
            raise ValueError(f"steps ({self.steps!r}) must come to at most 2**53 batches")
        if setup.pruner is not None and setup.has_data:  # Building it checks the pruning against the model,
            _ = setup.pruner.steps  # and this, that its cuts are not too many.
        return setup

    def _check_types(self) -> None:
        rules: list[tuple[str, Any, str]] = [
            ("model", Sequential | Network, "an nn.Sequential or a Network (for PyTorch, see interop.from_torch)"),
            ("data", Dataset | UnloadedData, "a Dataset, such as Dataset(x, y)"),
            ("steps", Steps, "a Steps, such as Steps(superbatches=10)"),
            ("optimizer", Optimizer, "one of optim.SGD(...), AdamW(...), RMSProp(...) and AdaGrad(...)"),
            ("pruning", Pruning | None, "a Pruning or None"),
        ]
        for name, kinds, wanted in rules:
            if not isinstance(value := getattr(self, name), kinds):
                hint = "; write Pruning(schedule)" if name == "pruning" and isinstance(value, Schedule) else ""
                raise TypeError(f"{name} ({value!r:.60}) must be {wanted}{hint}")

    @property
    def has_data(self) -> bool:
        return not isinstance(self.data, UnloadedData)

    @property
    def engine(self) -> Engine:
        """The one place that chooses it."""
        return NativeEngine()

    @cached_property
    def graph(self) -> Graph:
        return graph_of(self.model) if isinstance(self.model, Network) else lay_out(self.model, self.data.input_shape)

    @cached_property
    def trained_graph(self) -> Graph:
        """That of a run's network. A pattern that lies on the features' order here holds exports to that order."""
        has_pattern = self.pruning is not None and isinstance(self.pruning.pattern, Block | NM)
        return with_own_order(self.graph) if has_pattern and not is_loaded_by_name(self.graph) else self.graph

    @cached_property
    def train_size(self) -> int:
        return self.data.train_size if isinstance(self.data, UnloadedData) else len(samples_of(self.data)[0])

    @property
    def batches(self) -> int:
        """Batches to a superbatch."""
        return self.steps.batches_per_superbatch or self.train_size // self.steps.batch_size

    @property
    def total_steps(self) -> int:
        return self.steps.superbatches * self.batches

    @cached_property
    def pruner(self) -> Pruner | None:
        if self.pruning is None:
            return None
        return Pruner(
            self.pruning,
            self.graph,
            self.start_masks(),
            total_steps=self.total_steps,
            seed=self.seed,
            frozen=self.frozen,
        )

    @property
    def first_cut(self) -> int | None:
        return int(self.pruner.steps[0]) if self.pruner and len(self.pruner.steps) else None

    @cached_property
    def layer_sizes(self) -> dict[str, int]:
        """The weights of each layer that can be pruned."""
        return {node.name: node.weight_count for node in self.graph.weighted}

    def sparsity(self, alive: Ints) -> Doubles:
        """Among the layers that the pruning counts, for each row of the live weights of all `layer_sizes`."""
        counted = [self.pruner is None or name in self.pruner.layers for name in self.layer_sizes]
        weights = sum(itertools.compress(self.layer_sizes.values(), counted))
        return np.asarray((weights - alive[:, counted].sum(axis=1)) / weights)

    def start_masks(self) -> dict[str, Marks]:
        if isinstance(self.model, Network):
            return {name: self.model.params[name][Buffer.MASK] for name in self.layer_sizes}
        return {node.name: np.ones(node.parameter_shapes[Buffer.MASK], bool) for node in self.graph.weighted}

    def initial_state(self) -> State:
        if isinstance(self.model, Network):
            return State(checked_parameters(self.graph, self.model.params))
        return State(initial_params(self.graph, self.seed))

    def start_warnings(self) -> list[str]:
        messages = self.pruner.start_warnings() if self.pruner else []
        return messages + (_relabelling_warnings(self.model, self.data) if isinstance(self.model, Network) else [])

    def preview(self) -> Preview:
        if self.pruner is not None:
            return self.pruner.preview()
        alive = sum(int(np.count_nonzero(mask)) for mask in self.start_masks().values())
        return make_preview([], [], sum(self.layer_sizes.values()), alive, [])


def _check_fit(graph: Graph, data: Dataset, batch_size: int, frozen: Sequence[str]) -> None:
    samples, _ = samples_of(data)
    if graph.input_shape != tuple(data.input_shape):
        raise ValueError(f"model takes samples of shape {graph.input_shape}, but data has shape {data.input_shape}")
    if not graph.weighted:
        raise ValueError("model must have at least one Dense or Conv layer to train")
    if batch_size > len(samples):
        raise ValueError(f"batch_size ({batch_size}) must be at most the number of training samples ({len(samples)})")
    if data.classes is None and samples.targets.ndim > 2:
        if graph.output_shape != samples.targets.shape[1:]:
            raise ValueError(
                f"model must give maps of the targets' shape, {samples.targets.shape[1:]}, "
                f"but its output has shape {graph.output_shape}"
            )
    else:
        _check_width(graph, data, samples.targets)
    for node in graph.nodes:
        is_normed = Buffer.RUNNING_VAR in node.parameter_shapes and node.name not in frozen
        if is_normed and batch_size * math.prod(node.input_shape[:-1]) < 2:
            raise ValueError(f"batch_size ({batch_size}) must be at least 2 for the statistics of layer {node.name!r}")


def _check_width(graph: Graph, data: Dataset, targets: NDArray[Any]) -> None:
    if len(graph.output_shape) != 1:
        raise ValueError(
            f"model must end in a flat vector, but its output has shape {graph.output_shape}; end it with Flatten "
            "and Dense"
        )
    (width,) = graph.output_shape
    if data.classes is not None and most_classes(graph) < len(data.classes):
        raise ValueError(
            f"model must have an output for each of the data's {len(data.classes)} classes, "
            f"but its last layer's width is {width}"
        )
    if data.classes is None and width != targets.shape[1]:
        raise ValueError(
            f"model must have as many outputs as the regression has targets ({targets.shape[1]}), "
            f"but its last layer's width is {width}"
        )


def _check_frozen(graph: Graph, frozen: Sequence[str]) -> None:
    learning = [node.name for node in graph.nodes if node.learns]
    if unknown := [name for name in frozen if name not in learning]:
        raise ValueError(
            f"frozen names {unknown[0]!r}, which is no layer of the model that learns; those are {quoted(learning, 50)}"
        )
    if len(frozen) == len(learning):
        raise ValueError(f"frozen ({quoted(frozen)}) must leave a layer to train")


def _check_finite(network: Network) -> None:
    for node in graph_of(network).nodes:
        for key in node.parameter_shapes:
            if not np.isfinite(network.params[node.name][key]).all():
                raise ValueError(f"model must be finite, but {key.name} of layer {node.name!r} holds NaN or infinity")


def _relabelling_warnings(network: Network, data: Dataset) -> list[str]:
    if network.classes is None or data.classes is None or list(network.classes) == list(data.classes):
        return []
    before, now = (f"{np.asarray(classes).tolist()!r:.80}" for classes in (network.classes, data.classes))
    return [f"the network was trained on the classes {before}, and its outputs will now stand for {now}"]
