"""Searching for the best schedule, and confirming its gain on seeds that had no say in the choice."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING, Any

from workbench._checks import flag, whole_number
from workbench._extras import pd
from workbench._notices import counted
from workbench._pruning.pruning import Pruning
from workbench._runs.experiment import Experiment
from workbench._studies.holdout import Holdout, has_own_test, on_test
from workbench._studies.plan import Job, Label, Plan, Variant, checked_experiment, fresh_seeds, make_plan, score_columns
from workbench._studies.progress import Progress
from workbench._studies.search_space import Proposer, shape_of
from workbench._studies.statistics import badness
from workbench._studies.study import Handle, Study
from workbench._studies.sweep import Sweep, comparison_of
from workbench._studies.worker import Outcome
from workbench._training.baseline_check import POOR_MODEL
from workbench._training.optimizers import Optimizer, top_rate, with_top_rate

if TYPE_CHECKING:
    from matplotlib.figure import Figure, FigureBase

# Fixed, not the number of workers, so that every executor tries the same schedules.
_TRIALS_A_ROUND = 4
_COLUMN_TYPES = {
    "trial": "int64",
    "status": "str",
    "start_step": "int64",
    "end_step": "int64",
    "power": "float64",
    "frequency": "Int64",
}


class Search(Handle):
    """The result of `search`. It can be read while the search goes on. Printed, it states the confirmed gain."""

    def __init__(
        self,
        experiment: Experiment,
        plan: Plan,
        study: Study,
        trials: int,
        proposer: Proposer,
        metric: str,
        tunes_lr: bool,
    ) -> None:
        super().__init__(study)
        self._metric = metric
        self._means = ["sparsity", *score_columns(plan.bases), "seconds"]
        self._experiment = experiment
        self._plan = plan
        self._trials = trials
        self._proposer = proposer
        self._tunes_lr = tunes_lr
        self._holdout = Holdout(experiment) if has_own_test(experiment.data) else None
        self._reported = metric if self._holdout is None else on_test(metric)
        self._prunings: list[Pruning] = []
        self._optimizers: list[Optimizer] = []
        self._metrics: dict[tuple[object, int], dict[str, float]] = {}
        self._confirmation: Sweep | None = None

    @property
    def best(self) -> Experiment:
        """The experiment with the schedule that has scored best so far; of equals, the earliest."""
        if not (winner := self._winner()):
            return self._experiment
        return self._experiment.replace(pruning=self._prunings[winner], optimizer=self._optimizers[winner])

    @property
    def table(self) -> pd.DataFrame:
        """One row for each trial: its schedule, and means over the seeds. Trial 0 is the experiment's own."""
        types = _COLUMN_TYPES | dict.fromkeys(["lr"] * self._tunes_lr + self._means, "float64")
        return pd.DataFrame(self._rows(), columns=list(types)).astype(types)

    @property
    def confirmation(self) -> Sweep | None:
        """A sweep of "original" and "best" on fresh seeds: the gain to quote. None until the last trial has ended."""
        return self._confirmation

    def plot(self, *, figure: FigureBase | None = None) -> Figure:
        """The trials' scores, the schedules tried, and the confirmation."""
        from workbench._views.study_figures import plot_search

        return plot_search(
            self.table,
            [pruning.schedule for pruning in self._prunings],
            self._winner(),
            self._experiment.total_steps,
            None if self._confirmation is None else self._confirmation.table,
            self._metric,
            self._reported,
            figure,
        )

    def _row(self, number: int) -> dict[str, Any] | None:
        if any((f"trial {number}", seed) not in self._metrics for seed in self._plan.seeds):
            return None
        runs = [self._metrics[f"trial {number}", seed] for seed in self._plan.seeds]
        finished = all(runs)
        means = {name: fmean(run[name] for run in runs) if finished else math.nan for name in self._means}
        status = "finished" if finished else "failed"
        settings = shape_of(self._prunings[number].schedule) | {"lr": top_rate(self._optimizers[number].lr)}
        return {"trial": number, "status": status, **settings, **means}

    def _rows(self) -> list[dict[str, Any]]:
        return [row for row in map(self._row, range(len(self._prunings))) if row is not None]

    def _winner(self) -> int | None:
        scored = [row for row in self._rows() if not math.isnan(self._badness(row))]
        return min(scored, key=self._badness)["trial"] if scored else None

    def _badness(self, row: dict[str, Any]) -> float:
        return badness(self._metric, float(row[self._metric]))

    def _record(self, job: Job, outcome: Outcome) -> None:
        """Keep the figures and let the run go: a long search would otherwise hold hundreds of networks."""
        self._metrics[job.label, job.seed] = outcome.metrics

    def _train(self) -> bool:
        original = self._plan.variants["original"]
        assert original.pruning is not None
        self._study.overlooked = (POOR_MODEL,)  # Some trials are bound to be.
        for first in range(0, self._trials, _TRIALS_A_ROUND):
            numbers = range(first, min(first + _TRIALS_A_ROUND, self._trials))
            self._prunings += [original.pruning.replace(schedule=self._proposer.propose(number)) for number in numbers]
            self._optimizers += [self._optimizer_at(self._proposer.rate_of(number)) for number in numbers]
            variants: dict[Label, Variant] = {f"trial {number}": self._variant(number) for number in numbers}
            if not self._study.train(replace(self._plan, variants=variants).jobs(), self._record):
                return False
            for row in filter(None, map(self._row, numbers)):
                self._proposer.learn(row["trial"], self._badness(row))
        rivals: dict[Label, Variant] = {"original": self._variant(0), "best": self._variant(self._winner() or 0)}
        self._study.overlooked = ()
        fresh = replace(self._plan, variants=rivals, seeds=fresh_seeds(self._plan.seeds))
        self._confirmation = Sweep(fresh, self._study, _judged_by=self._reported)
        return self._study.train(fresh.jobs(), self._confirm)

    def _confirm(self, job: Job, outcome: Outcome) -> None:
        assert self._confirmation is not None
        self._confirmation._record(job, self._holdout.tested(outcome) if self._holdout else outcome)  # noqa: SLF001

    def _optimizer_at(self, rate: float | None) -> Optimizer:
        optimizer = self._experiment.optimizer
        return optimizer if rate is None else replace(optimizer, lr=with_top_rate(optimizer.lr, rate))

    def _variant(self, number: int) -> Variant:
        return Variant(self._plan.variants["original"].base, self._prunings[number], self._optimizers[number])

    def _headline(self) -> str:
        return f"Search, {self._study.status}: {len(self._rows())} of {self._trials} trials"

    def _verdict(self) -> str:
        winner = self._winner()
        if winner is None:
            has_finished = any(row["status"] == "finished" for row in self._rows())
            return f"No trial has a value of {self._metric}." if has_finished else "No trial has finished."
        if winner == 0:
            return "No trial did better than the original schedule."
        rate = f", with lr={self._optimizers[winner].lr!r}" if self._tunes_lr else ""
        found = f"Best: trial {winner}, {self._prunings[winner].schedule!r}{rate}."
        if self._confirmation is None:
            return f"{found}\nIt has not been confirmed on fresh seeds, so its lead may be luck."
        gain = comparison_of(self._confirmation, "best", "original", self._reported)
        if self._holdout is not None:
            return f"{found}\nOn fresh seeds, {gain} This is on {self._holdout} that had no part in the choice."
        samples = counted(len(self._experiment.data.validation[1]), "validation sample")
        return f"{found}\nOn fresh seeds, {gain} This is on the {samples} that chose it, as there is no test set."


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
    """Search the window, power and frequency for the schedule with the best `metric`.

    `metric` is "val_loss", "val_accuracy" or one of the experiment's metrics. With `tune_lr` it also tries learning
    rates, from a tenth to ten times the experiment's.

    Every trial has the experiment's steps and final sparsity and is trained on each of `seeds`; the first is the
    experiment's own schedule. The winner and that schedule are then trained on fresh seeds, as `confirmation`,
    and compared on the test data if there is any. The options are those of `sweep`.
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
    study = Study(plan, runs, executor=executor, directory=directory, progress=progress)
    result = Search(experiment, plan, study, trials, proposer, metric, rate is not None)
    result._start("Search", background)  # noqa: SLF001
    return result
