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
    """The runs of a `sweep` or a `frontier`. You can read it while the sweep goes on, for the runs that have ended.

    Printed, it compares each variant with the first, seed by seed. It judges by the experiment's first metric, or else
    by the validation loss, and gives the first of these verdicts that applies:

    - "worse" or "better", with a count of runs that diverged, if one variant diverged on more seeds than the other.
      That outweighs all the other seeds.
    - "the same", if the scores are equal on every seed.
    - "worse" or "better", if the 95% interval of the difference leaves out 0. It also says so if all seeds agree and
      the interval of the ratio leaves out 1, and then it gives the ratio.
    - "probably worse" or "probably better", if there are at least five seeds and all agree.
    - "within X", if the whole interval is within 5% of the baseline's loss or error, or within 2% of any other score. X
      is the far end of the interval.
    - "may be worse" or "may be better", if there are two to four seeds and all agree, which can be luck.
    - "too noisy to say", in any other case.

    A variant with no result, or with only one seed, gets a sentence that says so. Wherever a method takes the name of a
    score, you may leave out its `val_`.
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
        """A table with a row for each run that has ended. It has these columns:

        - `label`, `seed`, and `status`, which is "finished" or "failed". A failed run has no figures.
        - `sparsity`, `val_loss` and `val_accuracy` at the end of the run, and a `val_NAME` for each metric.
        - `multiplies`, which counts those by live weights for one sample.
        - `file_bytes`, which is the size of the saved network.
        - `seconds`, which is the sum over the run's `history`, and so includes steps that it shared with others.
        - The footprint on the sweep's target: `flash_bytes`, `ram_bytes`, `milliseconds` if the target has a clock
          rate, `cycles` and `instructions`.

        Every cost but `seconds` is empty for a `TorchModel` that `from_torch` cannot read.
        """
        types = dict.fromkeys(["sparsity", *score_columns(self._plan.bases), *self._test_columns], "float64")
        types |= self._cost_types
        rows = [(*key, outcome.status, *map(outcome.metrics.get, types)) for key, outcome in self._ended()]
        return pd.DataFrame(rows, columns=["label", "seed", "status", *types]).astype({"seed": "int64"} | types)

    def summary(self, *, metric: str = "val_loss", baseline: Label | None = None) -> pd.DataFrame:
        """Give each variant's mean, and its difference from a baseline.

        Args:
            metric: A column of `table`, from `sparsity` on.
            baseline: The label that the others are compared with. None means the first.

        Returns:
            A table with a row for each label. `runs` counts its finished runs. `mean`, `low` and `high` are their mean
            and its 95% Student's t interval. `difference`, `difference_low` and `difference_high` are the same for the
            label minus the baseline, over the seeds on which both finished. `distinguishable` says whether that
            interval leaves out 0, which is a paired t-test at 5%. With fewer than two seeds there is no interval, and
            it is False. So False never means that the variants are equal.

        Raises:
            ValueError: If `baseline` is not a label, or `metric` is not a column or is unknown for this model.
        """
        labels = list(self._plan.variants)
        if baseline is not None and baseline not in labels:
            raise ValueError(f"baseline ({baseline!r}) must be one of {', '.join(map(repr, labels))}")
        metric = self._checked_metric("metric", metric)
        return summarize(self.table, labels, metric, labels[0] if baseline is None else baseline)

    def sparsest(self, *, within: float, metric: str = "val_accuracy") -> Label:
        """Find the sparsest variant that is nearly as good as the first.

        It goes by the mean difference over the seeds of both, and does not look at its interval. It passes over a
        variant that has a failed run.

        Args:
            within: How much worse than the first variant it may be, in the units of the score. One point of accuracy is
                0.01.
            metric: The accuracy, the loss, or one of the experiment's metrics.

        Returns:
            The variant's label. If no other qualifies, it is the first label.

        Raises:
            ValueError: If `within` is negative, or is 1 or more for a share such as the accuracy; if `metric` is not a
                score of the experiment; or if the first variant has no finished run.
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
        """Plot each variant's mean over the seeds, with its 95% interval.

        Variants that differ only in their final sparsity are joined into a curve with a band. A mean that is so bad
        that it would flatten the others is drawn as a triangle at the edge, with its value. A very wide interval runs
        off the axis as a line. The title counts the failed runs, which the means leave out.

        Args:
            x: A column of `table` from `sparsity` on. Or "label", to set the variants side by side with a dot for each
                seed.
            y: A column of `table` from `sparsity` on.
            ax: The matplotlib `Axes` to draw in. With None, a new figure is made.

        Returns:
            The matplotlib figure.

        Raises:
            TypeError: If `ax` is not an `Axes`.
            ValueError: If `x` or `y` is not such a column, or is unknown for this model.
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
    """Train several variants of an experiment on the same seeds, to see which differences are real.

    Variants that differ only in their pruning share the steps before they first differ. Each run still has exactly the
    result that it would have alone.

    A run that diverges becomes a failed row. The result's `runs` holds its last good state, and printing the result
    gives the cause. A run whose criterion raises an error also becomes a failed row, with a warning. So do the runs
    that a broken process pool has lost, but if no run had come back yet, the pool's error is raised. When a Dask worker
    dies, Dask trains its runs again elsewhere.

    The workers of a process pool divide the cores among them. Each reads the data once from a temporary file, and keeps
    the data of the last two studies until the pool is shut down. A worker that cannot see that file is sent the data
    with a job.

    On a Dask cluster, a run is one task on one thread, so each thread needs a core. A worker needs memory for the data,
    for one run on each thread, and for up to 128 MiB of snapshots for each of six runs to branch from. Data in memory
    goes through the scheduler, reaches each worker once, and is freed when the study ends. Of memory-mapped data, only
    the path and the labels are sent. Where that file is missing or differs, the runs fail with a message that names the
    file and the machine.

    Args:
        experiment: The experiment that the variants change.
        variants: A dict from labels, which are strings or numbers, to variants. The first is the baseline. A variant is
            a `Pruning`, None for no pruning, a whole `Experiment`, or a function from a seed to an `Experiment`. The
            function is called once for each seed, before any run starts. The sweep's seeds replace an experiment's own.
        seeds: A list of seeds, or a count, which means that many seeds from `experiment.seed` up.
        target: The processor on which the table's footprints are counted. It changes no training. None means the one
            that `shrink` found the model for, or else `Target()`.
        executor: A `concurrent.futures` executor or a `dask.distributed.Client`. None means threads of this process.
        directory: A folder in which each finished run is saved, as a file that `load_run` opens. A run that is found
            there is not trained again. It is recognized by a digest of its model or starting weights, its training and
            validation data, and its steps, optimizer, pruning, seed, loss and metrics. A damaged file is trained again,
            with a warning. Failed runs are not saved, and runs with a criterion function are saved but never reused.
        progress: True for a bar in a notebook and text elsewhere, False for none, or a function that gets a
            `StudyReport` after each run.
        background: Whether to return at once. The result then fills as runs end, and has `wait` and `stop`.

    Returns:
        A `Sweep`. Print it for a verdict on each variant.

    Raises:
        TypeError: If an argument, a label or a variant has the wrong type.
        ValueError: If `variants` or `seeds` is empty, a seed is repeated, a variant does not suit the experiment, or
            `directory` is not a folder that can be written to. All variants are checked before any run starts.
        KeyboardInterrupt: If you interrupt it. `interrupted()` then gives the result so far.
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
    """Train an experiment at several final sparsities, to see how sparse its model can be.

    The schedule keeps its steps. Its `initial_sparsity`, or the points of a `Piecewise`, are scaled in proportion to
    the final sparsity.

    Args:
        experiment: An experiment that has a `pruning`.
        sparsities: The final sparsities, each from 0 to 1. A dense baseline is always added.
        seeds: A list of seeds, or a count, which means that many seeds from `experiment.seed` up.
        target: The processor on which the table's footprints are counted, as for `sweep`.
        executor: Where the runs train, as for `sweep`.
        directory: A folder in which finished runs are saved and looked for, as for `sweep`.
        progress: True for the default display, False for none, or a function that gets a `StudyReport` after each run.
        background: Whether to return at once. The result then fills as runs end, and has `wait` and `stop`.

    Returns:
        A `Sweep` with labels such as "dense", "90%" and "99.5%". Its `sparsest` picks one.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If the experiment has no pruning, no sparsity is above 0, or one is out of its range.
        KeyboardInterrupt: If you interrupt it. `interrupted()` then gives the result so far.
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
