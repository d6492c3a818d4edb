"""An experiment as the rest of the package sees it: its arguments, checked, and all that follows from them."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from workbench._checks import checked_layer_names, whole_number
from workbench._data.dataset import Dataset, UnloadedData, samples_of, spec_of
from workbench._data.part import Samples
from workbench._data.tables.encoder import Encoder
from workbench._data.task_spec import TaskSpec
from workbench._engines.loss_rule import LossRule, TeacherOutputs
from workbench._engines.protocol import Evaluation, Session, State
from workbench._forking import cached_property
from workbench._graph.cost import alive_count
from workbench._graph.graph import Graph
from workbench._graph.shapes import Shape
from workbench._graph.store import Buffer, Doubles, Ints, Key, Marks, Params
from workbench._network.metrics import Metrics, checked_metrics, measured
from workbench._network.network import Network, network_bytes
from workbench._network.predicting import check_target_shape, graph_of, scored_samples
from workbench._network.predictions import OutputHead, Predictions, is_binary
from workbench._notices import warn
from workbench._pruning.policy import Edit, MagnitudeCuts
from workbench._pruning.preview import Preview, make_preview
from workbench._pruning.pruner import Pruner
from workbench._pruning.pruning import Pruning
from workbench._pruning.refit import Model
from workbench._pruning.schedules import Schedule
from workbench._training import scoring
from workbench._training.loss import Loss, check_suits, class_weights, teacher_of
from workbench._training.optimizers import Optimizer
from workbench._training.steps import Steps

_MAX_STEPS = 2**53


class Costs(NamedTuple):
    multiplies: dict[str, int]
    """For one sample, by layer."""
    network: Network
    """Only its weights and masks need be the run's."""

    @classmethod
    def of(cls, network: Network) -> Self:
        layers = graph_of(network).weighted
        return cls({it.name: alive_count(it, network.params) * it.weight_uses for it in layers}, network)

    @property
    def file_bytes(self) -> int:
        return network_bytes(self.network)

    @property
    def footprint(self) -> dict[str, int]:
        """Empty for a model that cannot leave as C."""
        try:
            return dict(self.network.footprint().to_dict())
        except ValueError:
            return {}


@dataclass(frozen=True, eq=False, repr=False)
class Setup(ABC):
    """Each kind of model has a subclass, which alone knows the engine that trains it."""

    model: Any
    data: Dataset
    steps: Steps
    optimizer: Optimizer
    pruning: Pruning | None
    seed: int
    loss: Loss = Loss()  # noqa: RUF009 (frozen)
    metrics: Metrics = ()
    frozen: Sequence[str] = ()

    def checked(self) -> Self:
        self._check_types()
        seed = whole_number("seed", self.seed)
        frozen = checked_layer_names("frozen", self.frozen)
        check_suits(self.loss, self.spec)
        metrics = checked_metrics(self.metrics, self.spec)
        setup = replace(self, seed=seed, metrics=metrics, frozen=frozen)
        if self.has_data:
            setup = replace(setup, data=setup._own_data())  # noqa: SLF001
        setup = setup._with_own_model()  # noqa: SLF001
        setup._check_values()  # noqa: SLF001
        return setup

    def _check_values(self) -> None:
        if self.has_data and (size := self.steps.batch_size) > self.train_size:
            raise ValueError(f"batch_size ({size}) must be at most the number of training samples ({self.train_size})")
        self._check_model()
        if self.total_steps > _MAX_STEPS:
            raise ValueError(f"steps ({self.steps!r}) must come to at most 2**53 batches")
        if self.pruner is not None and self.has_data:  # Building it checks the pruning against the model,
            _ = self.pruner.steps  # and this, that its cuts are not too many.

    def _check_types(self) -> None:
        rules: list[tuple[str, Any, str]] = [
            ("data", Dataset | UnloadedData, "a Dataset, such as Dataset(x, y)"),
            ("steps", Steps, "a Steps, such as Steps(superbatches=10)"),
            ("optimizer", Optimizer, "one of optim.SGD(...), AdamW(...), RMSProp(...) and AdaGrad(...)"),
            ("pruning", Pruning | None, "a Pruning or None"),
            ("loss", Loss, 'a Loss, such as Loss(class_weight="balanced")'),
        ]
        for name, kinds, wanted in rules:
            if not isinstance(value := getattr(self, name), kinds):
                hint = "; write Pruning(schedule)" if name == "pruning" and isinstance(value, Schedule) else ""
                raise TypeError(f"{name} ({value!r:.60}) must be {wanted}{hint}")

    def _own_data(self) -> Dataset:
        """The data as this model reads it, with its targets on a scale that the model can give."""
        return self.data

    def _with_own_model(self) -> Self:
        """The setup with a copy of its model, if the user could go on to edit that."""
        return self

    @abstractmethod
    def _check_model(self) -> None:
        """Against `frozen`, and against the data if there is any."""

    @abstractmethod
    def _make_pruner(self, pruning: Pruning) -> Pruner: ...

    @property
    @abstractmethod
    def layer_sizes(self) -> dict[str, int]:
        """The weights of each layer that can be pruned."""

    @abstractmethod
    def start_masks(self) -> dict[str, Marks]: ...

    @abstractmethod
    def initial_state(self) -> State: ...

    @abstractmethod
    def open_session(self, state: State, cuts: MagnitudeCuts | None) -> Session: ...

    @property
    @abstractmethod
    def piece_size(self) -> int:
        """How many samples to evaluate at once. It never follows a timing, which would change the loss's last bits."""

    @abstractmethod
    def ending(self, samples: Samples | None = None) -> OutputHead:
        """Without its data, a module is tried on `samples`."""

    @abstractmethod
    def _evaluator(self, params: Params, samples: Samples, rule: LossRule) -> Callable[[Samples], Evaluation]:
        """For pieces of those samples, with the outputs."""

    def validation_rule(self, ending: OutputHead) -> LossRule:
        return LossRule(class_weights(self.loss, self.data, self.train_size, ending.shape[-1]))

    def training_rule(self) -> LossRule:
        """The first call for a teacher and a data set makes the teacher's pass."""
        loss = self.loss
        ending = self.ending()
        teacher_outputs = None
        if (teacher := teacher_of(loss)) is not None and loss.teacher_share:
            outputs = teacher.outputs(self.data)
            share = loss.teacher_share
            if self.spec.classes is None:
                teacher_outputs = TeacherOutputs.of_values(outputs, share)
            else:
                binary = is_binary(self.spec, ending.shape[-1], ending.head)
                teacher_outputs = TeacherOutputs.of_logits(outputs, loss.temperature, share, is_binary=binary)
        return replace(self.validation_rule(ending), smoothing=loss.label_smoothing, teacher_outputs=teacher_outputs)

    def answers(self, outputs: NDArray[Any], ending: OutputHead) -> Predictions:
        scaling = self.spec.scaling
        return Predictions(self.spec, outputs if scaling is None else scaling.restored(outputs), ending.head)

    def score(self, params: Params, x: Any, y: Any) -> dict[str, float]:
        """Loss, accuracy and metrics on a user's own inputs and labels."""
        scores, warnings = self.scores(params, scored_samples(self.input_shape, self.spec, self.encoder, x, y), y)
        for message in warnings:
            warn(message)
        return scores

    def validate(self, params: Params) -> tuple[dict[str, float], list[str]]:
        """`score` on the validation data, and its warnings."""
        return self.scores(params, samples_of(self.data)[1], self.data.validation[1])

    def scores(self, params: Params, samples: Samples, y: Any) -> tuple[dict[str, float], list[str]]:
        """Loss, accuracy and metrics on samples whose labels are `y`, and the warnings of the metrics."""
        check_target_shape((ending := self.ending(samples)).shape, self.spec, samples.targets)
        evaluate = self._evaluator(params, samples, rule := self.validation_rule(ending))
        loss, outputs = scoring.pooled([(it, evaluate(it)) for it in scoring.pieces(samples, self.piece_size)], rule)
        assert outputs is not None
        values, warnings = measured(self.metrics, y, samples.targets, answers := self.answers(outputs, ending))
        loss = loss if rule.total_weight(samples.targets) else np.nan
        return {"loss": loss, "accuracy": answers.accuracy(samples.targets)} | values, warnings

    @abstractmethod
    def parts(self, x: NDArray[Any]) -> Model:
        """For a refit on those samples."""

    def stored_at(self, key: Key) -> Key | None:
        """Where its params hold what a policy knows by that key."""
        return key

    def edited(self, params: Params, edit: Edit) -> Params:
        """A copy."""
        cleared = {place: marks for key, marks in edit.cleared.items() if (place := self.stored_at(key))}
        state = State({name: store.copy() for name, store in params.items()})
        state.apply(Edit(edit.masks, cleared))
        return state.params

    @property
    @abstractmethod
    def channel_graph(self) -> Graph | None:
        """What pruning by channel goes by."""

    @abstractmethod
    def diverged_layer(self, params: Params) -> str | None:
        """The first that holds NaN or infinity."""

    @abstractmethod
    def network(self, params: Params) -> Network: ...

    def costs(self, params: Params) -> Costs | None:
        """None if the model cannot be a network."""
        return Costs.of(self.network(params))

    def prepare_costs(self) -> None:  # noqa: B027
        """Do the part of `costs` that must not run beside the user's own code, before another thread asks."""

    @abstractmethod
    def module(self, params: Params) -> Any:
        """A PyTorch module with those numbers."""

    def on_compile(self, tell: Callable[[], object]) -> AbstractContextManager[None]:
        """Within it, `tell` is called before each long wait for a compiler in this thread."""
        return nullcontext()

    def arithmetic(self, alive: Ints) -> int:
        """Two releases train to the same bits if they agree on this. `alive` counts weights by (time, layer)."""
        return 1

    def check_trainable(self) -> None:
        """A run's file holds neither data nor code."""
        samples_of(self.data)

    @property
    def spec(self) -> TaskSpec:
        return spec_of(self.data)

    @property
    def encoder(self) -> Encoder | None:
        return self.data.encoder

    @property
    def has_data(self) -> bool:
        return not isinstance(self.data, UnloadedData)

    @property
    def input_shape(self) -> Shape:
        return tuple(self.data.input_shape)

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
        return None if self.pruning is None else self._make_pruner(self.pruning)

    @property
    def first_cut(self) -> int | None:
        return int(self.pruner.steps[0]) if self.pruner and len(self.pruner.steps) else None

    def alive(self, params: Params) -> dict[str, int]:
        return {name: int(np.count_nonzero(params[name][Buffer.MASK])) for name in self.layer_sizes}

    def sparsity(self, alive: Ints) -> Doubles:
        """Among the layers that the pruning counts, for each row of the live weights of all `layer_sizes`."""
        counted = [self.pruner is None or name in self.pruner.layers for name in self.layer_sizes]
        weights = sum(itertools.compress(self.layer_sizes.values(), counted))
        return np.asarray((weights - alive[:, counted].sum(axis=1)) / weights)

    def start_warnings(self) -> list[str]:
        return self.pruner.start_warnings() if self.pruner else []

    def preview(self) -> Preview:
        if self.pruner is not None:
            return self.pruner.preview()
        alive = sum(int(np.count_nonzero(mask)) for mask in self.start_masks().values())
        return make_preview([], [], sum(self.layer_sizes.values()), alive, [])

    def _check_ending(self, flatten_advice: str) -> None:
        ending = self.ending()
        self._check_outputs(ending.shape, flatten_advice)
        if ending.head == "softmax" and self.spec.is_binary(ending.shape[-1]):
            raise ValueError("model must not end in a softmax, as each of its outputs answers a question of its own")
        rule = self.validation_rule(ending)
        for name, samples in zip(("training", "validation"), samples_of(self.data), strict=True):
            if not rule.total_weight(samples.targets):
                raise ValueError(f"class_weight ({self.loss.class_weight!r:.60}) must give some {name} sample a weight")
        if (teacher := teacher_of(self.loss)) is not None:
            teacher.check(self.data, *ending)

    def _check_outputs(self, output_shape: Shape, flatten_advice: str) -> None:
        targets = samples_of(self.data)[0].targets
        classes = self.data.classes
        if classes is None and targets.ndim > 2:
            if output_shape != targets.shape[1:]:
                raise ValueError(
                    f"model must give maps of the targets' shape, {targets.shape[1:]}, "
                    f"but its output has shape {output_shape}"
                )
        elif len(output_shape) != 1:
            raise ValueError(
                f"model must end in a flat vector, but its output has shape {output_shape}; {flatten_advice}"
            )
        elif self.spec.is_multilabel and output_shape != targets.shape[1:]:
            raise ValueError(
                f"model must have an output for each of the data's {targets.shape[1]} labels, "
                f"but its last layer's width is {output_shape[0]}"
            )
        elif classes is not None and max(output_shape[0], 2) < len(classes):
            raise ValueError(
                f"model must have an output for each of the data's {len(classes)} classes, "
                f"but its last layer's width is {output_shape[0]}"
            )
        elif classes is None and output_shape != targets.shape[1:]:
            raise ValueError(
                f"model must have as many outputs as the regression has targets ({targets.shape[1]}), "
                f"but its last layer's width is {output_shape[0]}"
            )
