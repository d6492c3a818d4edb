"""What a study will train: its checked variants and seeds, as a list of jobs."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from workbench._checks import prefix_errors, whole_number
from workbench._network.metrics import functions_in
from workbench._network.network import Network
from workbench._ops.containers import Sequential
from workbench._pruning.pruning import Pruning
from workbench._runs.experiment import Experiment, setup_of
from workbench._runs.folder import experiment_key
from workbench._training.optimizers import Optimizer
from workbench._training.steps import Steps
from workbench._training.torch_model import TorchModel

Label = str | int | float


class Variant(NamedTuple):
    """A pruning of one of the study's base experiments. Variants of one base and seed can share their first steps."""

    base: int
    pruning: Pruning | None
    optimizer: Optimizer | None = None
    model: Sequential | Network | None = None
    """The model to use in place of the base's, if any. `optimizer` and `steps` work in the same way."""
    steps: Steps | None = None


@dataclass(frozen=True, eq=False)
class Job:
    """One run. It names its base by position, so that it stays small enough to send to a worker each time."""

    label: Label
    variant: Variant
    seed: int

    def experiment(self, bases: list[Experiment]) -> Experiment:
        base = bases[self.variant.base]
        _, pruning, optimizer, model, steps = self.variant
        return base.replace(
            model=model or base.model,
            optimizer=optimizer or base.optimizer,
            steps=steps or base.steps,
            pruning=pruning,
            seed=self.seed,
        )


@dataclass(frozen=True)
class StudyPlan:
    """The variants to train, each on every seed, and the base experiments that they refer to."""

    bases: list[Experiment]
    variants: dict[Label, Variant]
    seeds: list[int]
    by_seed: dict[tuple[Label, int], Variant] = field(default_factory=dict)
    """The variants of labels that differ from seed to seed. `variants` holds that of the first seed."""

    def checked_score(self, argument: str, metric: object, others: Sequence[str] = ()) -> str:
        return checked_score(self.bases, argument, metric, others)

    def jobs(self) -> list[Job]:
        """The jobs, seed by seed: neighbours share steps, and a study that is stopped early has pairs to compare."""
        pairs = ((label, seed) for seed in self.seeds for label in self.variants)
        return [Job(label, self.by_seed.get((label, seed), self.variants[label]), seed) for label, seed in pairs]


def score_columns(experiments: Iterable[Experiment]) -> list[str]:
    metrics = dict.fromkeys(name for experiment in experiments for name in setup_of(experiment).metrics)
    return [f"val_{name}" for name in ("loss", "accuracy", *metrics)]


def checked_score(bases: Sequence[Experiment], argument: str, metric: object, others: Sequence[str] = ()) -> str:
    """The column of a score, which may be named without its "val_"; or one of `others`."""
    columns = [*others, *score_columns(bases)]
    column = metric if metric in columns or not isinstance(metric, str) else f"val_{metric}"
    if all(base.data.classes is None for base in bases):
        if column == "val_accuracy":
            raise ValueError(f"{argument} ({metric!r}) has no meaning for regression: use {argument}='val_loss'")
        columns.remove("val_accuracy")
    if column not in columns:
        raise ValueError(
            f"{argument} ({metric!r}) must be one of {', '.join(map(repr, columns))}; "
            "for another score, name it in the experiment's metrics"
        )
    return str(column)


def checked_experiment(experiment: object) -> Experiment:
    if not isinstance(experiment, Experiment):
        raise TypeError(f"experiment must be a wb.Experiment, not a {type(experiment).__name__}")
    return experiment


def checked_seeds(seeds: object, first: int) -> list[int]:
    """The seeds as a list. A count means that many seeds from `first` up."""
    if isinstance(seeds, str | bytes) or not isinstance(seeds, Iterable):
        return list(range(first, first + whole_number("seeds", seeds, minimum=1)))
    listed = [whole_number("each of seeds", seed) for seed in seeds]
    if not listed:
        raise ValueError("seeds ([]) must hold at least one seed")
    if len(set(listed)) < len(listed):
        raise ValueError(f"seeds ({listed}) must all differ: a repeated seed repeats the same run")
    return listed


def fresh_seeds(seeds: list[int], times: int = 1) -> list[int]:
    """`times` as many new seeds as there are `seeds`, and at least the two that an interval needs."""
    return [max(seeds) + 1 + index for index in range(max(2, times * len(seeds)))]


def make_plan(experiment: Experiment, variants: object, seeds: object) -> StudyPlan:
    """Check every variant now, so that a mistake in the last one does not surface an hour into the sweep."""
    if not isinstance(variants, Mapping):
        raise TypeError(
            f"variants must be a dict of labels to Pruning, None or Experiment, not a {type(variants).__name__}"
        )
    if not variants:
        raise ValueError("variants ({}) must hold at least one label")
    plan = StudyPlan([], {}, checked_seeds(seeds, experiment.seed))
    positions: dict[object, int] = {}

    def variant_for(label: Label, value: object) -> Variant:
        complete = _as_experiment(experiment, label, value)
        base = (complete if isinstance(value, Experiment) else experiment).replace(pruning=None, seed=0)
        # A key cannot see all that a module's code does, nor its device.
        model = base.model if isinstance(base.model, TorchModel) else None
        users_code = model, *map(id, functions_in(setup_of(base).metrics).values())
        identity = (id(base.data), users_code, experiment_key(base)) if isinstance(value, Experiment) else None
        if identity not in positions:
            positions[identity] = len(plan.bases)
            plan.bases.append(base)
        return Variant(positions[identity], complete.pruning)

    for key, value in variants.items():
        label = _checked_label(key)
        if callable(value):
            plan.by_seed.update(
                {(label, seed): variant_for(label, _call_factory(label, value, seed)) for seed in plan.seeds}
            )
        plan.variants[label] = plan.by_seed[label, plan.seeds[0]] if callable(value) else variant_for(label, value)
    return plan


def _call_factory(label: Label, factory: Callable[[int], object], seed: int) -> Experiment:
    try:
        experiment = factory(seed)
    except Exception as error:
        error.add_note(f"Raised by variants[{label!r}], for seed {seed}.")
        raise
    if not isinstance(experiment, Experiment):
        raise TypeError(
            f"variants[{label!r}] must return an Experiment, but for seed {seed} returns {experiment!r:.60}"
        )
    return experiment


def _checked_label(label: object) -> Label:
    if isinstance(label, str):
        return str.__str__(label)
    if isinstance(label, numbers.Integral):
        return int(label)
    if isinstance(label, numbers.Real) and not math.isnan(label):
        return float(label)
    raise TypeError(f"a label of variants ({label!r}) must be a string or a number")


def _as_experiment(experiment: Experiment, label: Label, value: object) -> Experiment:
    if isinstance(value, Experiment):
        return value
    if value is not None and not isinstance(value, Pruning):
        hint = "; wrap a schedule in wb.Pruning(...)" if hasattr(value, "sparsity_at_step") else ""
        raise TypeError(
            f"variants[{label!r}] ({value!r}) must be a Pruning, None or an Experiment, or make one of a seed{hint}"
        )
    with prefix_errors(f"variants[{label!r}]"):
        return experiment.replace(pruning=value)
