"""Many variants of an experiment, each on the same seeds; and the frontier, whose variants differ in sparsity."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from workbench._checks import fraction, real_number
from workbench._device.budget import cost_types
from workbench._device.target import Target, checked_target
from workbench._extras import pd
from workbench._network.metrics import is_share
from workbench._pruning.pruning import Pruning
from workbench._pruning.schedules import with_final_sparsity
from workbench._runs.experiment import Experiment, Run, setup_of
from workbench._studies.holdout import on_test
from workbench._studies.plan import Job, Label, StudyPlan, checked_experiment, make_plan, score_columns
from workbench._studies.progress import Progress
from workbench._studies.statistics import as_loss, summarize
from workbench._studies.study import Handle, Study, study_of
from workbench._studies.verdicts import Scores, compare_in_words
from workbench._studies.worker import Outcome, with_footprint

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_RUN_COSTS = {"multiplies": "Int64", "file_bytes": "Int64", "seconds": "float64"}


class Sweep(Handle):
    """The runs of `sweep` or `frontier`. All of it can be read while the sweep goes on, for the runs that have ended.

    Printed, it says in words whether each variant is better than the first, worse, close to it, or too noisy to say:
    by the experiment's first metric, or else by the validation loss.
    """

    def __init__(
        self, plan: StudyPlan, study: Study, *, _target: Target | None = None, _judged_by: str | None = None
    ) -> None:
        super().__init__(study)
        loss, _, *metrics = score_columns(plan.bases[:1])
        self._plan = plan
        self._target = _target or Target()
        self._cost_types = _RUN_COSTS | cost_types(self._target)
        self._judged_by = _judged_by or [*metrics, loss][0]
        self._outcomes: dict[tuple[Label, int], Outcome] = {}
        # Only the confirmation of a search is scored on test samples.
        self._test_columns = (
            [on_test(name) for name in score_columns(plan.bases)] if self._judged_by.startswith("test_") else []
        )

    @property
    def runs(self) -> dict[tuple[Label, int], Run]:
        """The runs, as `{(label, seed): Run}`. A run that failed holds its last good state."""
        return {key: outcome.run for key, outcome in self._ended() if outcome.run is not None}

    @property
    def table(self) -> pd.DataFrame:
        """One row for each run: label, seed, status, sparsity, val_loss, val_accuracy, multiplies, file_bytes, seconds.

        Each of the experiment's metrics follows val_accuracy, as val_NAME. The last columns are the footprint:
        flash_bytes, ram_bytes, milliseconds if the target has a clock rate, cycles and instructions.
        """
        types = dict.fromkeys(["sparsity", *score_columns(self._plan.bases), *self._test_columns], "float64")
        types |= self._cost_types
        rows = [(*key, outcome.status, *map(outcome.metrics.get, types)) for key, outcome in self._ended()]
        return pd.DataFrame(rows, columns=["label", "seed", "status", *types]).astype({"seed": "int64"} | types)

    def summary(self, *, metric: str = "val_loss", baseline: Label | None = None) -> pd.DataFrame:
        """Each label's mean over its finished runs, and its difference from the baseline, paired by seed.

        Both come with 95% Student's t intervals. `distinguishable` is False when the difference's interval holds 0,
        or when fewer than two seeds leave no interval at all. The baseline defaults to the first label.
        """
        labels = list(self._plan.variants)
        if baseline is not None and baseline not in labels:
            raise ValueError(f"baseline ({baseline!r}) must be one of {', '.join(map(repr, labels))}")
        metric = self._checked_metric("metric", metric)
        return summarize(self.table, labels, metric, labels[0] if baseline is None else baseline)

    def sparsest(self, *, within: float, metric: str = "val_accuracy") -> Label:
        """The sparsest label that is on average no more than `within` worse than the first, on the seeds of both.

        One point of accuracy is `within=0.01`. A label with a failed run is passed over.
        """
        metric = self._plan.checked_score("metric", metric)
        within = real_number("within", within, minimum=0)
        if is_share(metric.removeprefix("val_")) and within >= 1:
            raise ValueError(f"within ({within:g}) must be less than 1: for one point of accuracy write 0.01")
        table = self.table
        labels = list(self._plan.variants)
        means = summarize(table, labels, metric, labels[0])
        if means["runs"].iloc[0] == 0:
            raise ValueError(f"the baseline ({labels[0]!r}) has no finished run with a {metric} to compare with")
        worse_by = as_loss(metric, means["difference"])
        sparsities = summarize(table, labels, "sparsity", labels[0])["mean"]
        failed = set(table.loc[table["status"] == "failed", "label"]) - {labels[0]}
        # 0.89 - 0.88 is a hair over 0.01 in floating point.
        candidates = [
            (sparsity, -worse, label)
            for label, sparsity, worse in zip(labels, sparsities, worse_by, strict=True)
            if worse <= within + 1e-12 and label not in failed
        ]
        return max(candidates, key=lambda candidate: candidate[:2])[2]

    def plot(self, *, x: str = "sparsity", y: str = "val_loss", ax: Axes | None = None) -> Figure:
        """Plot means with 95% intervals. Variants that differ only in final sparsity are joined into a curve.

        `x` and `y` are columns of `table`. `x="label"` sets the variants side by side, with a dot for each seed.
        """
        from workbench._views.study_figures import plot_sweep

        x = x if x == "label" else self._checked_metric("x", x, "label")
        return plot_sweep(self.table, self._plan, x, self._checked_metric("y", y), self._target, ax)

    def _checked_metric(self, name: str, metric: str, *others: str) -> str:
        if metric == "milliseconds" and self._target.mhz is None:
            raise ValueError(
                f"{name} ('milliseconds') needs a clock rate: give the sweep a target that has one, such as "
                f"target=wb.{self._target.replace(mhz=64)!r}, or use 'cycles'"
            )
        metric = self._plan.checked_score(name, metric, [*others, "sparsity", *self._test_columns, *self._cost_types])
        measured = [outcome.metrics for _, outcome in self._ended() if outcome.metrics]
        if metric in self._cost_types and any(metric not in metrics for metrics in measured):
            raise ValueError(
                f"{name} ({metric!r}) is not known for a TorchModel that from_torch cannot read"
                + ", nor for a model that is too large for the C" * (metric not in _RUN_COSTS)
            )
        return metric

    def _ended(self) -> list[tuple[tuple[Label, int], Outcome]]:
        """The runs that have ended, in the order in which they were asked for."""
        keys = ((label, seed) for label in self._plan.variants for seed in self._plan.seeds)
        return [(key, self._outcomes[key]) for key in keys if key in self._outcomes]

    def _verdict(self) -> str:
        baseline, *others = self._plan.variants
        return "\n".join(comparison_of(self, label, baseline, self._judged_by) for label in others)

    def _headline(self) -> str:
        planned = len(self._plan.variants) * len(self._plan.seeds)
        return f"Sweep, {self._study.status}: {len(self._outcomes)} of {planned} runs"


def add_outcome(result: Sweep, job: Job, outcome: Outcome) -> None:
    result._outcomes[job.label, job.seed] = outcome  # noqa: SLF001


def scores_of(result: Sweep, label: Label, metric: str) -> Scores:
    """A label's scores by seed. A run that failed without diverging says nothing of its variant, and is left out."""
    outcomes = {seed: outcome for (name, seed), outcome in result._ended() if name == label}  # noqa: SLF001
    scores = {
        seed: None if outcome.diverged else outcome.metrics.get(metric, math.nan) for seed, outcome in outcomes.items()
    }
    return {seed: score for seed, score in scores.items() if score is None or not math.isnan(score)}


def comparison_of(
    result: Sweep, label: Label, baseline: Label, metric: str, names: tuple[str, str] | None = None
) -> str:
    """One sentence on how a label did against another. `names` is what to call them."""
    one, other = names = names or (repr(label), repr(baseline))
    ended = {name for (name, _), _ in result._ended()}  # noqa: SLF001
    is_running = study_of(result).task.running
    if label not in ended:
        return f"{one} has no result yet." if is_running else f"{one} has no result: none of its runs got to the end."
    if baseline not in ended:
        return f"{one} has nothing to be compared with, since {other} has no result{' yet' * is_running}."
    return compare_in_words(names, scores_of(result, label, metric), scores_of(result, baseline, metric), metric)


def sweep(
    experiment: Experiment,
    variants: Mapping[Any, Pruning | Experiment | Callable[[int], Experiment] | None],
    *,
    seeds: int | Iterable[int] = 3,
    target: Target | None = None,
    executor: Any = None,
    directory: str | os.PathLike[str] | None = None,
    progress: Progress = True,
    background: bool = False,
) -> Sweep:
    """Train every variant on the same seeds. Steps that variants have in common are shared, with the same results.

    `variants` maps a label to a `Pruning`, to None (dense), to a whole `Experiment`, or to a function from a seed to
    one. `seeds` is a list, or a count of seeds from the experiment's own up. `executor` is a concurrent.futures
    executor or a dask.distributed Client; the default is this process's cores. With `directory`, each finished run is
    saved, and one found there is not trained again. `progress` is True, False, or a function given a report after
    each run. `target` is the processor of the table's footprints, and changes no training.

    A run that fails is a failed row. Ctrl-C raises; `interrupted()` then gives the runs that had finished.
    """
    plan = make_plan(checked_experiment(experiment), variants, seeds)
    found_for = next(filter(None, (setup_of(it).target for it in (experiment, *plan.bases))), None)
    # One core and one clock rate for the whole table, while each model keeps the kernels that it was found with.
    common = checked_target(target, found_for and found_for.replace(prefer=None))
    study = Study(plan, len(plan.jobs()), executor=executor, directory=directory, progress=progress)
    result = Sweep(plan, study, _target=common)

    def record(job: Job, outcome: Outcome) -> None:
        own = checked_target(common, setup_of(plan.bases[job.variant.base]).target)
        add_outcome(result, job, with_footprint(outcome, own))

    study.start(result, "Sweep", partial(study.train, plan.jobs(), record), background=background)
    return result


def frontier(
    experiment: Experiment,
    sparsities: Iterable[float],
    *,
    seeds: int | Iterable[int] = 3,
    target: Target | None = None,
    executor: Any = None,
    directory: str | os.PathLike[str] | None = None,
    progress: Progress = True,
    background: bool = False,
) -> Sweep:
    """Sweep the experiment's schedule, scaled to each final sparsity, against the dense baseline.

    The labels are "dense", "90%", "99.5%" and so on. The options are those of `sweep`.
    """
    pruning = checked_experiment(experiment).pruning
    if pruning is None:
        raise ValueError("experiment.pruning (None) must be a Pruning: the frontier scales its schedule")
    if isinstance(sparsities, str) or not isinstance(sparsities, Iterable):
        raise TypeError(f"sparsities ({sparsities!r}) must be a list of fractions, such as [0.9, 0.95, 0.99]")
    levels = [fraction("each of sparsities", sparsity) for sparsity in sparsities]
    if not any(levels):
        raise ValueError(f"sparsities ({levels}) must hold at least one sparsity above 0")
    variants: dict[str, Pruning | None] = {"dense": None}
    for level in filter(None, levels):
        # Seven digits drop the noise of a float32 0.9, or of an np.arange.
        level = float(f"{level:.7g}")
        variants[f"{100 * level:.7g}%"] = pruning.replace(schedule=with_final_sparsity(pruning.schedule, level))
    return sweep(
        experiment,
        variants,
        seeds=seeds,
        target=target,
        executor=executor,
        directory=directory,
        progress=progress,
        background=background,
    )
