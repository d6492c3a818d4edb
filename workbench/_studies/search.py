"""Searching for the best schedule, and confirming its gain on seeds that had no say in the choice."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Any

from workbench._checks import flag, whole_number
from workbench._device.target import checked_target
from workbench._extras import pd
from workbench._notices import counted
from workbench._pruning.pruning import Pruning
from workbench._runs.experiment import Experiment, setup_of
from workbench._studies.holdout import Holdout, has_own_test, on_test
from workbench._studies.plan import (
    Job,
    Label,
    StudyPlan,
    Variant,
    checked_experiment,
    fresh_seeds,
    make_plan,
    score_columns,
)
from workbench._studies.progress import Progress
from workbench._studies.search_space import Proposer, searched_settings
from workbench._studies.statistics import as_loss
from workbench._studies.study import Handle, Study
from workbench._studies.sweep import Sweep, add_outcome, comparison_of
from workbench._studies.wording import score_title
from workbench._studies.worker import Outcome, with_footprint
from workbench._training.baseline_check import POOR_MODEL
from workbench._training.optimizers import Optimizer, top_rate, with_top_rate

if TYPE_CHECKING:
    from matplotlib.figure import Figure, FigureBase

# Fixed, not the number of workers, so that every executor tries the same schedules.
_TRIALS_PER_ROUND = 4
_NAMES: dict[Label, str] = {"original": "the original schedule", "best": "the best schedule"}
_COLUMN_TYPES = {
    "trial": "int64",
    "status": "str",
    "start_step": "int64",
    "end_step": "int64",
    "power": "float64",
    "frequency": "Int64",
}


@dataclass
class SearchResults:
    """The trials and the confirmation so far. The search's thread adds to them while the user's thread reads."""

    experiment: Experiment
    seeds: list[int]
    metric: str
    planned_trials: int
    tunes_lr: bool
    test_samples: str | None
    """The samples behind the "test_" scores, in words; None if the data has no test set."""
    prunings: list[Pruning] = field(default_factory=list)
    optimizers: list[Optimizer] = field(default_factory=list)
    run_metrics: dict[tuple[Label, int], dict[str, float]] = field(default_factory=dict)
    """Each run's metrics, by its label and seed. The runs themselves would be hundreds of networks."""
    confirmation: Sweep | None = None

    @property
    def reported_metric(self) -> str:
        """The column by which the confirmation is judged."""
        return self.metric if self.test_samples is None else on_test(self.metric)

    @property
    def averaged_columns(self) -> list[str]:
        return ["sparsity", *score_columns([self.experiment]), "seconds"]

    def row(self, number: int) -> dict[str, Any] | None:
        """A trial's row of the table, or None until it has ended on every seed."""
        keys = [(f"trial {number}", seed) for seed in self.seeds]
        if any(key not in self.run_metrics for key in keys):
            return None
        runs = [self.run_metrics[key] for key in keys]
        finished = all(runs)
        means = {name: fmean(run[name] for run in runs) if finished else math.nan for name in self.averaged_columns}
        settings = searched_settings(self.prunings[number].schedule) | {"lr": top_rate(self.optimizers[number].lr)}
        return {"trial": number, "status": "finished" if finished else "failed", **settings, **means}

    def rows(self) -> list[dict[str, Any]]:
        return [row for row in map(self.row, range(len(self.prunings))) if row is not None]

    def loss(self, row: dict[str, Any]) -> float:
        return as_loss(self.metric, float(row[self.metric]))

    def winner(self) -> int | None:
        """The number of the trial with the best score so far."""
        scored = [row for row in self.rows() if not math.isnan(self.loss(row))]
        return min(scored, key=self.loss)["trial"] if scored else None


class Search(Handle):
    """The trials and the winner of a `search`. You can read it while the search goes on.

    Printed, it gives the best schedule, and how that compares with your own on fresh seeds. The verdicts are those of a
    `Sweep`.
    """

    def __init__(self, results: SearchResults, study: Study) -> None:
        super().__init__(study)
        self._results = results

    @property
    def best(self) -> Experiment:
        """The experiment with the best trial's schedule and learning rate so far. It is your own if none beat it."""
        results = self._results
        if not (winner := results.winner()):
            return results.experiment
        return results.experiment.replace(pruning=results.prunings[winner], optimizer=results.optimizers[winner])

    @property
    def table(self) -> pd.DataFrame:
        """A table with a row for each trial that has ended. Trial 0 is the experiment's own schedule.

        The columns are `trial`, `status`, the schedule's `start_step`, `end_step`, `power` and `frequency`, and `lr` if
        that was tuned. Then come means over the seeds: `sparsity`, `val_loss`, `val_accuracy`, a `val_NAME` for each
        metric, and `seconds`. A trial that failed on any seed has no means.
        """
        results = self._results
        types = _COLUMN_TYPES | dict.fromkeys(["lr"] * results.tunes_lr + results.averaged_columns, "float64")
        return pd.DataFrame(results.rows(), columns=list(types)).astype(types)

    @property
    def confirmation(self) -> Sweep | None:
        """A `Sweep` of "original" and "best" on fresh seeds, or None until the last trial has ended.

        Its difference is the gain to quote. If the data has a test set, its table has a `test_` column for each `val_`
        column.
        """
        return self._results.confirmation

    def plot(self, *, figure: FigureBase | None = None) -> Figure:
        """Plot the scores of the trials, the schedules that were tried, and the confirmation.

        A triangle marks a trial whose score is far off the axis.

        Args:
            figure: The matplotlib `Figure` or `SubFigure` to draw in. With None, a new figure is made.

        Returns:
            The matplotlib figure.

        Raises:
            TypeError: If `figure` is not a figure. This plot has several panels, so it takes no `Axes`.
        """
        from workbench._views.study_figures import plot_search

        results = self._results
        return plot_search(
            self.table,
            [pruning.schedule for pruning in results.prunings],
            results.winner(),
            results.experiment.total_steps,
            None if results.confirmation is None else results.confirmation.table,
            results.metric,
            results.reported_metric,
            figure,
        )

    def _headline(self) -> str:
        return f"Search, {self._study.status}: {len(self._results.rows())} of {self._results.planned_trials} trials"

    def _verdict(self) -> str:
        results = self._results
        winner = results.winner()
        if winner is None:
            has_finished = any(row["status"] == "finished" for row in results.rows())
            return f"No trial has a {score_title(results.metric)}." if has_finished else "No trial has finished."
        if winner == 0:
            return "No trial did better than the original schedule."
        rate = f", with lr={results.optimizers[winner].lr!r}" if results.tunes_lr else ""
        found = f"Best: trial {winner}, {results.prunings[winner].schedule!r}{rate}."
        if results.confirmation is None or len(results.confirmation.table) < 2:
            return f"{found}\nIt has not been confirmed on fresh seeds, so its lead may be luck."
        gain = comparison_of(results.confirmation, "best", "original", results.reported_metric, ("it", "the original"))
        if results.test_samples is not None:
            return f"{found}\nOn fresh seeds, {gain} This is on {results.test_samples} that had no part in the choice."
        samples = counted(len(results.experiment.data.validation[1]), "validation sample")
        return f"{found}\nOn fresh seeds, {gain} This is on the {samples} that chose it, as there is no test set."


class ScheduleSearch:
    """Trains the proposed schedules a round at a time, and then the winner again. It writes into `results`."""

    def __init__(
        self, experiment: Experiment, plan: StudyPlan, trials: int, proposer: Proposer, metric: str, *, tunes_lr: bool
    ) -> None:
        self._plan = plan
        self._proposer = proposer
        self._holdout = Holdout(experiment) if has_own_test(experiment.data) else None
        test_samples = None if self._holdout is None else str(self._holdout)
        self.results = SearchResults(experiment, plan.seeds, metric, trials, tunes_lr, test_samples)

    def run(self, study: Study) -> bool:
        """Do all the training. Returns False if the study was stopped first."""
        study.ignored_warnings = (POOR_MODEL,)  # Some trials are bound to be poor.
        count = self.results.planned_trials
        for start in range(0, count, _TRIALS_PER_ROUND):
            if not self._train_round(study, range(start, min(start + _TRIALS_PER_ROUND, count))):
                return False
        study.ignored_warnings = ()
        return self._confirm(study)

    def _train_round(self, study: Study, numbers: range) -> bool:
        results = self.results
        pruning = results.experiment.pruning
        assert pruning is not None
        results.prunings += [pruning.replace(schedule=self._proposer.propose(number)) for number in numbers]
        results.optimizers += [self._optimizer_at(self._proposer.rate_of(number)) for number in numbers]
        variants: dict[Label, Variant] = {f"trial {number}": self._variant(number) for number in numbers}

        def record(job: Job, outcome: Outcome) -> None:
            results.run_metrics[job.label, job.seed] = outcome.metrics

        if not study.train(replace(self._plan, variants=variants).jobs(), record):
            return False
        for row in filter(None, map(results.row, numbers)):
            self._proposer.tell(row["trial"], results.loss(row))
        return True

    def _confirm(self, study: Study) -> bool:
        """Train the original schedule and the winner on fresh seeds."""
        results = self.results
        variants: dict[Label, Variant] = {"original": self._variant(0), "best": self._variant(results.winner() or 0)}
        plan = replace(self._plan, variants=variants, seeds=fresh_seeds(self._plan.seeds))
        target = checked_target(None, setup_of(results.experiment).target)
        sweep = results.confirmation = Sweep(plan, study, _target=target, _judged_by=results.reported_metric)

        def record(job: Job, outcome: Outcome) -> None:
            outcome = with_footprint(outcome, target)
            add_outcome(sweep, job, self._holdout.with_test_scores(outcome) if self._holdout else outcome)

        return study.train(plan.jobs(), record)

    def _optimizer_at(self, rate: float | None) -> Optimizer:
        optimizer = self.results.experiment.optimizer
        return optimizer if rate is None else replace(optimizer, lr=with_top_rate(optimizer.lr, rate))

    def _variant(self, number: int) -> Variant:
        base = self._plan.variants["original"].base
        return Variant(base, self.results.prunings[number], self.results.optimizers[number])


def search(
    experiment: Experiment,
    *,
    trials: int,
    metric: str = "val_loss",
    tune_lr: bool = False,
    seeds: int | Iterable[int] = 3,
    executor: Any = None,
    directory: str | os.PathLike[str] | None = None,
    progress: Progress = True,
    background: bool = False,
) -> Search:
    """Search for the pruning schedule with the best score, and confirm its gain on fresh seeds.

    Trial 0 is the experiment's own schedule, of whatever kind. The others are `Polynomial` schedules with the same
    initial and final sparsity. The steps, the kind of optimizer and the rest of the `Pruning` stay as they are. It
    tries these ranges:

    - `start_step` lies in the first 70% of the run.
    - `end_step` lies 5% to 100% of the way from there to the last step.
    - `power` is 1 to 6, in tenths.
    - `frequency` is 1 to a twentieth of the run, on a log scale.

    Optuna's TPE sampler proposes four trials at a time, and the first eight at random. It is seeded, so a search gives
    the same trials on any executor, and it can keep at most four times `seeds` workers busy.

    The winner and your own schedule then train on as many new seeds as there are `seeds`, and at least two. They are
    compared on the test set if the `Dataset` has one, and otherwise on the validation samples. The test set has no part
    in the choice.

    Args:
        experiment: An experiment whose `pruning` ends within the run.
        trials: The number of schedules to try, with your own.
        metric: The score that decides: "val_loss", "val_accuracy" or one of the experiment's metrics. You may leave out
            the `val_`. A trial's score is the mean of its runs' final values.
        tune_lr: Whether also to try learning rates from a tenth to ten times yours, on a log scale. A `Cosine` or a
            `StepDecay` keeps its shape.
        seeds: The seeds on which each trial trains. A count means that many seeds from `experiment.seed` up.
        executor: Where the runs train, as for `sweep`.
        directory: A folder in which finished runs are saved and looked for, as for `sweep`. A search that is called
            again replays its saved trials, with their warnings, and then goes on. You may ask for more `trials` then.
        progress: True for the default display, False for none, or a function that gets a `StudyReport` after each run.
        background: Whether to return at once. The result then fills as runs end, and has `wait` and `stop`.

    Returns:
        A `Search`. Its `best` is the winning experiment, and printing it gives the gain.

    Raises:
        ImportError: If Optuna is not installed. The `search` extra brings it.
        TypeError: If an argument has the wrong type.
        ValueError: If the experiment prunes nothing, has fewer than 2 steps, or ends before its schedule does; if
            `metric` is not one of its scores; or if `tune_lr` meets a learning rate of 0.
        KeyboardInterrupt: If you interrupt it. `interrupted()` then gives the result so far.
    """
    pruning = checked_experiment(experiment).pruning
    total_steps = experiment.total_steps
    trials = whole_number("trials", trials, minimum=1)
    if pruning is None or pruning.schedule.final_sparsity == 0:
        raise ValueError(f"experiment.pruning ({pruning!r}) must prune: the search keeps its final sparsity")
    if total_steps < 2:
        raise ValueError(f"experiment.total_steps ({total_steps}) must be at least 2, to leave room for a window")
    if pruning.schedule.end_step > total_steps:
        raise ValueError(
            f"the schedule's end_step ({pruning.schedule.end_step}) must be at most total_steps ({total_steps}): "
            "otherwise it stops short of the final sparsity at which the trials are compared"
        )
    plan = make_plan(experiment, {"original": pruning}, seeds)
    metric = plan.checked_score("metric", metric)
    rate = top_rate(experiment.optimizer.lr) if flag("tune_lr", tune_lr) else None
    if rate == 0:
        raise ValueError(
            f"tune_lr (True) needs a learning rate above 0 to search around, not {experiment.optimizer.lr!r}"
        )
    proposer = Proposer(pruning.schedule, total_steps, plan.seeds[0], rate)
    runs = trials * len(plan.seeds) + 2 * len(fresh_seeds(plan.seeds))
    study = Study(plan, runs, executor=executor, directory=directory, progress=progress, names=_NAMES)
    searcher = ScheduleSearch(experiment, plan, trials, proposer, metric, tunes_lr=rate is not None)
    result = Search(searcher.results, study)
    study.start(result, "Search", partial(searcher.run, study), background=background)
    return result
