"""Everything that decides a run, as one frozen value."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._checks import whole_number
from workbench._data.dataset import Dataset
from workbench._engines.native.plan import check_size
from workbench._engines.protocol import State
from workbench._files.atomic import PathLike
from workbench._forking import cached_property
from workbench._graph.graph import Graph
from workbench._graph.parameters import checked_parameters, initial_params
from workbench._graph.store import Buffer
from workbench._ops.containers import Sequential, lay_out
from workbench._pruning.preview import Preview, make_preview
from workbench._pruning.pruner import Pruner
from workbench._pruning.pruning import Pruning
from workbench._pruning.schedules import Schedule
from workbench._training.absent import AbsentData
from workbench._training.fit import check_finite, check_fit, relabelling_warnings
from workbench._training.network import Network
from workbench._training.optimizers import AdamW, Optimizer
from workbench._training.options import Progress
from workbench._training.run import Run
from workbench._training.steps import Steps

_MAX_STEPS = 2**53


@dataclass(frozen=True, eq=False, repr=False)
class Experiment:
    """A model, its data, and how to train and prune it. On one machine, the same experiment gives the same bits.

    `model` is a `Sequential`, whose weights are drawn from `seed`, or a `Network` to start from, which is copied and
    keeps its masks. `seed` also decides the order of batches, dropout and random scores.
    """

    model: Sequential | Network
    data: Dataset
    _: KW_ONLY
    steps: Steps
    optimizer: Optimizer = AdamW()  # noqa: RUF009 (frozen)
    pruning: Pruning | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        self._check_types()
        object.__setattr__(self, "seed", whole_number("seed", self.seed))
        if isinstance(self.model, Network):
            graph, classes, encoder = self.model._graph, self.model.classes, self.model.encoder
            params = checked_parameters(graph, self.model.params)
            object.__setattr__(self, "model", Network(graph, params, classes=classes, encoder=encoder))
            check_finite(self.model)
        if not isinstance(self.data, AbsentData):
            check_fit(self._graph, self.data, self.steps.batch_size)
            check_size(self._graph, self.steps.batch_size, training=True)
        if self.total_steps > _MAX_STEPS:
            raise ValueError(f"steps ({self.steps!r}) must come to at most 2**53 batches")
        pruner = self._pruner  # building it checks the pruning against the model
        if pruner is not None and not isinstance(self.data, AbsentData):
            _ = pruner.cut_steps  # and this, that they are not too many

    def _check_types(self) -> None:
        rules: list[tuple[str, Any, str]] = [
            ("model", Sequential | Network, "an nn.Sequential or a Network (for PyTorch, see interop.from_torch)"),
            ("data", Dataset | AbsentData, "a Dataset, such as Dataset(x, y)"),
            ("steps", Steps, "a Steps, such as Steps(superbatches=10)"),
            ("optimizer", Optimizer, "one of optim.SGD(...), AdamW(...), RMSProp(...) and AdaGrad(...)"),
            ("pruning", Pruning | None, "a Pruning or None"),
        ]
        for name, kinds, wanted in rules:
            if not isinstance(value := getattr(self, name), kinds):
                hint = "; write Pruning(schedule)" if name == "pruning" and isinstance(value, Schedule) else ""
                raise TypeError(f"{name} ({value!r:.60}) must be {wanted}{hint}")

    def __repr__(self) -> str:
        fields = ", ".join(f"{field.name}={getattr(self, field.name)!r}" for field in dataclasses.fields(self))
        return f"Experiment({fields})"

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def total_steps(self) -> int:
        """The number of batches in the whole run."""
        return self.steps.superbatches * self._batches

    def replace(self, **changes: Any) -> Experiment:
        """A new experiment with those arguments changed."""
        names = [field.name for field in dataclasses.fields(self)]
        if unknown := [name for name in changes if name not in names]:
            raise TypeError(f"an Experiment has no argument {unknown[0]!r}; it has {', '.join(names)}")
        return dataclasses.replace(self, **changes)

    def run(
        self,
        *,
        progress: Progress = True,
        until_step: int | None = None,
        checkpoint: PathLike | None = None,
        background: bool = False,
    ) -> Run:
        """Train, and return the run. On Ctrl-C it warns and returns the run stopped, ready to `resume`.

        Args:
            progress: True for a widget in a notebook and text elsewhere, False, or a function given each report.
            until_step: Pause when this many batches have trained.
            checkpoint: A file that is rewritten after each superbatch and at a stop; `load_run` opens it.
            background: Return at once, and train in another thread.
        """
        run = Run(self)
        run._control.start(run, progress, until_step, checkpoint, background, is_new=True)
        return run

    def preview(self) -> Preview:
        """What the pruning will do, without training: `.cuts`, `.final_sparsity` and `.warnings`."""
        if self._pruner is not None:
            return self._pruner.preview()
        alive = sum(int(np.count_nonzero(mask)) for mask in self._start_masks().values())
        return make_preview([], [], int(self._layer_sizes.sum()), alive, [])

    @cached_property
    def _graph(self) -> Graph:
        return self.model._graph if isinstance(self.model, Network) else lay_out(self.model, self.data.input_shape)

    @cached_property
    def _train_size(self) -> int:
        return self.data.train_size if isinstance(self.data, AbsentData) else len(self.data._train_samples)

    @property
    def _batches(self) -> int:
        """Batches to a superbatch."""
        return self.steps.batches_per_superbatch or self._train_size // self.steps.batch_size

    @cached_property
    def _pruner(self) -> Pruner | None:
        if self.pruning is None:
            return None
        return Pruner(self.pruning, self._graph, self._start_masks(), total_steps=self.total_steps, seed=self.seed)

    @property
    def _first_cut(self) -> int | None:
        return int(self._pruner.cut_steps[0]) if self._pruner and len(self._pruner.cut_steps) else None

    def _with_pruning(self, pruning: Pruning | None) -> Experiment:
        changed = self.replace(pruning=pruning)
        object.__setattr__(changed, "model", self.model)  # branches share one copy of a starting network
        return changed

    def _start_masks(self) -> dict[str, NDArray[np.bool_]]:
        if isinstance(self.model, Network):
            return {node.name: self.model.params[node.name][Buffer.MASK] for node in self._graph.weighted}
        return {node.name: np.ones(node.parameter_shapes[Buffer.MASK], bool) for node in self._graph.weighted}

    @cached_property
    def _layer_sizes(self) -> NDArray[np.int64]:
        return np.array([math.prod(node.parameter_shapes[Buffer.WEIGHTS]) for node in self._graph.weighted], np.int64)

    @cached_property
    def _counted(self) -> NDArray[np.bool_]:
        """Which weighted layers count toward the run's sparsity."""
        return np.array([self._pruner is None or node.name in self._pruner.layers for node in self._graph.weighted])

    def _initial_state(self) -> State:
        if isinstance(self.model, Network):
            return State(checked_parameters(self._graph, self.model.params))
        return State(initial_params(self._graph, self.seed))

    def _start_warnings(self) -> list[str]:
        messages = list(self._pruner.start_warnings()) if self._pruner else []
        return messages + (relabelling_warnings(self.model, self.data) if isinstance(self.model, Network) else [])
