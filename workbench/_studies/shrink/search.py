"""`shrink`: trials on one seed, the best few on the others, and the winners again on fresh seeds."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from workbench._checks import whole_number
from workbench._data.part import Samples
from workbench._extras import pd
from workbench._network.budget import UNITS, Budget, in_words, limits_of, load
from workbench._network.metrics import functions_in
from workbench._network.network import Network
from workbench._network.predicting import predictions_of
from workbench._pruning.pruning import Pruning
from workbench._pruning.schedules import OneShot
from workbench._runs.experiment import Experiment, setup_of
from workbench._studies.holdout import Holdout, on_test
from workbench._studies.plan import Job, Plan, Variant, checked_experiment, checked_seeds, fresh_seeds, score_columns
from workbench._studies.progress import Progress
from workbench._studies.shrink import verdict
from workbench._studies.shrink.confirmation import FRESH_TIMES, Confirmation
from workbench._studies.shrink.fit_to_budget import Aim, without_ram
from workbench._studies.shrink.space import Candidate, Space
from workbench._studies.shrink.trials import Trial, as_shipped
from workbench._studies.shrink.widths import Widths
from workbench._studies.study import Handle, Study
from workbench._studies.sweep import Sweep
from workbench._studies.worker import Outcome
from workbench._training.optimizers import top_rate, with_top_rate
from workbench._training.scoring import pieces
from workbench._training.torch_model import TorchModel

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_TRIALS_A_ROUND = 4  # Fixed, so that every executor tries the same candidates.
_FINALISTS = 3
_REFINED = 1 / 3  # The share of the search, at its end, in which the best sparse trials may be aimed anew.
_INSTRUCTIONS_MARGIN = 1.06
"""`footprint()` has been up to 5.5% under the emulator's count. Its flash and RAM are never under."""
_INFORMED = 0.8


class Shrunk(Handle):
    """The result of `shrink`. It can be read while the search goes on. Printed, it says what was found."""

    def __init__(self, experiment: Experiment, budget: Budget, trials: int, seeds: object, metric: object) -> None:
        self._experiment = experiment
        self._limits = limits_of(budget)
        self._wanted = trials
        self._safe: dict[str, float] = {
            name: limit / (_INSTRUCTIONS_MARGIN if name == "instructions" else 1)
            for name, limit in self._limits.items()
        }
        original = experiment.replace(pruning=None, seed=0)
        self._holdout = Holdout(original)
        bases = [original, *_taught(original, self._holdout.parts["val"][0])]
        self._plan = Plan(bases, {"original": Variant(0, None)}, checked_seeds(seeds, experiment.seed))
        self._metric = _checked_metric(self._plan, self._holdout, metric)
        assert not isinstance(original.model, TorchModel)
        self._widths = Widths(original.model, experiment.data.input_shape, experiment.frozen)
        own = experiment.pruning or Pruning(OneShot(0, 0))
        options = Pruning(OneShot(0, 0), exclude=own.exclude, min_density=own.min_density)
        self._criterion, self._aim = own.criterion, Aim(self._widths, self._safe, options, original)
        self._is_original = load(self._aim.original, self._safe) <= 1
        self._spaces = {} if self._is_original else self._open_spaces()
        self._trials: list[Trial] = []
        self._finalists: list[Trial] = []
        self._confirmation: Confirmation | None = None

    def _open_spaces(self) -> dict[bool, Space]:
        """By whether their candidates are pruned."""
        smallest = [self._aim.usage(design) for design in self._aim.thinnest]
        if all(load(usage, self._safe) > 1 for usage in smallest):
            least = min(smallest, key=lambda usage: load(usage, self._safe))
            margin = " Instructions are foretold, and so must be 6% under their limit." * ("instructions" in self._safe)
            raise ValueError(
                f"no model of these layers can meet the budget: the smallest, with one channel in each and next to no "
                f"weights, takes {in_words(least, self._limits)}.{margin}"
            )
        families = len(self._widths.full)
        is_open = {False: load(smallest[0], self._safe) <= 1, True: families > 0 or self._aim.gains_from_sparsity}
        kinds = [prunes for prunes in is_open if is_open[prunes]]
        shared = self._aim, families, self._experiment.total_steps, self._plan.seeds[0], self._criterion
        return {prunes: Space(*shared, prunes=prunes, teaches=len(self._plan.bases) > 1) for prunes in kinds}

    def _begin(self, executor: object, directory: object, progress: Progress, background: bool) -> None:
        seeds = len(self._plan.seeds)
        fresh = len(fresh_seeds(self._plan.seeds, FRESH_TIMES))
        runs = 1 + fresh if self._is_original else self._wanted + 2 * _FINALISTS * (seeds - 1) + 3 * fresh
        self._study = Study(self._plan, runs, executor=executor, directory=directory, progress=progress)
        self._study.has_users_code = callable(self._criterion)
        self._start("Shrink", background)

    @property
    def best(self) -> Experiment | None:
        """The best experiment that fits, pruned or not, on the seed that gave `network`; None until a trial has."""
        return self._experiment_of(self._winner("best"))

    @property
    def narrow(self) -> Experiment | None:
        """The best dense experiment that fits, or None."""
        return self._experiment_of(self._winner("narrow"))

    @property
    def network(self) -> Network | None:
        """Of the runs of `best` that fit, the compacted network with the best score."""
        return None if (best := self._winner("best")) is None or best.network is None else best.network.copy()

    @property
    def confirmation(self) -> Sweep | None:
        """A sweep of "original", "narrow" and "best" on fresh seeds, with scores in int8; None until the trials end."""
        return None if self._confirmation is None else self._confirmation.sweep

    @property
    def table(self) -> pd.DataFrame:
        """One row for each trial. Scores are in int8 and the mean of its `runs`; costs are the largest among them."""
        scores = ["sparsity", *score_columns(self._plan.bases)]
        rows = [
            {
                "trial": trial.number,
                "status": "finished" if trial.has_finished else "failed",
                "pattern": trial.candidate.pruning.pattern if trial.candidate.pruning else "dense",
                "widths": "-".join(map(str, trial.candidate.widths)),
                "teacher": trial.candidate.is_taught,
                "lr": top_rate((trial.variant.optimizer or self._experiment.optimizer).lr),
                "runs": len(trial.results),
                **{name: trial.mean(name) for name in scores},
                **{name: trial.most(name) for name in UNITS},
                "fits": trial.fits,
            }
            for trial in list(self._trials)
            if trial.results
        ]
        columns = ["trial", "status", "pattern", "widths", "teacher", "lr", "runs", *scores, *UNITS, "fits"]
        return pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(UNITS, "Int64") | {"fits": "bool"})

    def plot(self, *, ax: Axes | None = None) -> Figure:
        """Each trial's score against the cost that binds, with the budget as a line."""
        from workbench._views.shrink_figure import plot_shrink

        winners = {label: self._winner(label) for label in ("best", "narrow")}
        usage = winners["best"].shipped if winners["best"] else self._aim.original
        cost = max(self._limits, key=lambda name: usage[name] / self._limits[name])
        original = None if self._confirmation is None else self._confirmation.mean("original", self._metric)
        numbers = {label: trial.number for label, trial in winners.items() if trial is not None}
        return plot_shrink(self.table, self._metric, cost, self._limits[cost], numbers, original, ax)

    def _experiment_of(self, trial: Trial | None) -> Experiment | None:
        return None if trial is None else Job("", trial.variant, trial.shipped_seed).experiment(self._plan.bases)

    def _ranked(self, *, dense_only: bool = False, pruned_only: bool = False) -> list[Trial]:
        """The best first, and of equals the dense. Finalists go before the rest, whose scores are more luck."""
        trials = [it for it in list(self._trials) if not math.isnan(it.loss)]
        kept = [it for it in trials if not (it.is_pruned and dense_only) and (it.is_pruned or not pruned_only)]
        return sorted(kept, key=lambda it: (it not in self._finalists, it.loss, it.is_pruned))

    def _winner(self, label: str) -> Trial | None:
        if self._confirmation is not None:
            return self._confirmation.rivals.get(label)
        return next(iter(self._ranked(dense_only=label == "narrow")), None)

    def _add(self, candidate: Candidate) -> Trial:
        optimizer = self._experiment.optimizer
        if candidate.rate != 1 and (rate := top_rate(optimizer.lr)):
            optimizer = replace(optimizer, lr=with_top_rate(optimizer.lr, float(f"{rate * candidate.rate:.2g}")))
        model = None if candidate.widths == self._widths.full else self._widths.model(candidate.widths)
        changed = None if optimizer == self._experiment.optimizer else optimizer
        variant = Variant(int(candidate.is_taught), candidate.pruning, changed, model)
        self._trials.append(trial := Trial(len(self._trials), candidate, variant, self._metric, self._safe))
        return trial

    def _try(self, trials: list[Trial], seeds: list[int]) -> bool:
        jobs = {Job(f"trial {it.number}", it.variant, seed): it for seed in seeds for it in trials}

        def record(job: Job, outcome: Outcome) -> None:
            outcome, network = as_shipped(outcome, self._holdout)
            jobs[job].offer(outcome, network, job.seed)
            jobs[job].results[job.seed] = outcome.metrics

        return self._study.train(list(jobs), record)

    def _aimed_anew(self, known: Collection[Candidate]) -> Candidate | None:
        scored = (trial for trial in self._trials if trial.is_pruned and not math.isnan(trial.promise))
        for trial in sorted(scored, key=lambda trial: trial.promise)[: _FINALISTS + 1]:
            used = load(trial.results[self._plan.seeds[0]], without_ram(self._safe))
            again = self._spaces[True].aimed_anew(trial.number, trial.candidate, used)
            if again is not None and again not in known:
                return again
        return None

    def _proposed(self, place: int) -> tuple[Space, Trial] | None:
        """Every third is dense, as there are fewer choices to make for those."""
        known = {trial.candidate: trial.promise for trial in self._trials}
        if place % 3 and place >= self._wanted * (1 - _REFINED) and (again := self._aimed_anew(known)):
            return self._spaces[True], self._add(again)
        for prunes in sorted(self._spaces, key=lambda prunes: prunes != (place % 3 > 0)):
            if not self._study.task.stopping and (candidate := self._spaces[prunes].propose(len(self._trials), known)):
                return self._spaces[prunes], self._add(candidate)
        return None

    def _train(self) -> bool:
        has_finished = self._search()
        if (best := self._winner("best")) is not None:
            self._study.warn_of("best", best.shipped_warnings)
        return has_finished

    def _search(self) -> bool:
        first, *others = self._plan.seeds
        self._study.overlooked = ("",)  # Some trials are bound to be poor.
        if self._is_original and not self._try([self._add(Candidate(self._widths.full, None, False))], [first]):
            return False
        for start in range(0, self._wanted * bool(self._spaces), _TRIALS_A_ROUND):
            proposed = list(filter(None, map(self._proposed, range(start, min(start + _TRIALS_A_ROUND, self._wanted)))))
            if not self._try([trial for _, trial in proposed], [first]) or self._study.task.stopping:
                return False
            for space, trial in proposed:
                space.learn(trial.number, trial.promise)
        finalists = self._ranked(dense_only=True)[:_FINALISTS] + self._ranked(pruned_only=True)[:_FINALISTS]
        if not self._is_original and not self._try(finalists, others):
            return False
        self._study.overlooked = ()
        self._finalists = finalists
        rivals = {label: winner for label in ("narrow", "best") if (winner := self._winner(label)) is not None}
        self._confirmation = Confirmation(self._plan, self._study, self._holdout, self._metric, rivals)
        return self._confirmation.train()

    def _headline(self) -> str:
        ended = sum(bool(trial.results) for trial in list(self._trials))
        return f"Shrink, {self._study.status}: {ended} of {1 if self._is_original else self._wanted} trials"

    def _verdict(self) -> str:
        if (best := self._winner("best")) is None:
            return "No trial has given a model that fits."
        fitting = verdict.what_fits(best, self._limits, is_original=self._is_original)
        scores = verdict.how_good(best, self._holdout, self._confirmed(), is_original=self._is_original)
        return "\n".join([fitting, *scores])

    def _confirmed(self) -> Confirmation | None:
        return self._confirmation if self._confirmation and self._confirmation.is_complete else None


class Winner(NamedTuple):
    """A network that `shrink` found, with the figures of its verdict. Scores are by the names of a run's history."""

    experiment: Experiment
    scores: dict[str, float]
    original: dict[str, float]
    """The original's mean scores on the same samples; empty if the search was stopped."""
    samples: str


def winners_of(found: Shrunk) -> dict[str, Winner]:
    """The winners "narrow" and "best", where there are such."""
    columns, confirmation = score_columns(found._plan.bases), found._confirmed()  # noqa: SLF001
    means = {it: confirmation.mean("original", on_test(it)) for it in columns} if confirmation else {}
    original = {column: mean for column, mean in means.items() if mean is not None}
    winners = {}
    for label, experiment in (("narrow", found.narrow), ("best", found.best)):
        if experiment is not None and (trial := found._winner(label)) is not None:  # noqa: SLF001
            scores = {it: trial.shipped[on_test(it)] for it in columns}
            winners[label] = Winner(experiment, scores, original, str(found._holdout))  # noqa: SLF001
    return winners


def _taught(original: Experiment, validation: Samples) -> list[Experiment]:
    """With its own starting network as its teacher, if that has learnt the task: its outputs fit their own samples."""
    if not isinstance(model := original.model, Network) or original.loss.teacher is not None:
        return []
    samples = next(pieces(validation, 2048))
    answers = predictions_of(model, setup_of(original).spec, samples.source[samples.rows])
    if answers.loss(samples.targets) > _INFORMED * answers.loss(np.random.default_rng(0).permutation(samples.targets)):
        return []
    try:
        return [original.replace(loss=original.loss.replace(teacher=model))]
    except ValueError:  # It was trained on other classes.
        return []


def default_metric(experiment: Experiment) -> str:
    setup = setup_of(experiment)
    is_plain = setup.spec.classes is not None and setup.loss.class_weight is None
    return next(iter(setup.metrics), "accuracy" if is_plain else "loss")


def _checked_metric(plan: Plan, holdout: Holdout, metric: object) -> str:
    setup = setup_of(plan.bases[0])
    column = plan.checked_score("metric", metric or default_metric(plan.bases[0]))
    if (name := column.removeprefix("val_")) in setup.metrics and name not in functions_in(setup.metrics):
        for message in setup.scores(setup.initial_state().params, *holdout.parts["val"])[1]:
            if repr(name) in message:
                raise ValueError(f"metric ({name!r}) cannot choose a model. {message}")
    return column


def shrink(
    experiment: Experiment,
    budget: Budget,
    *,
    trials: int = 24,
    metric: str | None = None,
    seeds: int | Iterable[int] = 3,
    executor: Any = None,
    directory: str | os.PathLike[str] | None = None,
    progress: Progress = True,
    background: bool = False,
) -> Shrunk:
    """Find the best model that fits a device's budget, and set it against the best plain dense one that does.

    It searches each layer's width, the sparsity and its allocation, the pattern and the schedule. Every candidate is
    aimed at the budget before it trains, and is scored in int8. A starting `Network` keeps its weights, and is narrowed
    by removing channels. A third of the `trials` are dense; if one of those wins, it is the answer.
    The score that it prints is from the test data. Without test data, half of the validation samples are held out.

    `metric` is a score as `search` takes it. By default it is the experiment's first metric; else the accuracy, or for
    a regression or with class weights the loss. The other options are those of `sweep`.
    """
    if not isinstance(budget, Budget):
        raise TypeError(f"budget ({budget!r:.60}) must be a Budget, such as Budget(flash_bytes=16_000)")
    if isinstance(checked_experiment(experiment).model, TorchModel):
        raise ValueError(
            "experiment.model must be a Sequential or a Network, since a TorchModel has no footprint and cannot "
            "leave as C; import the module with wb.interop.from_torch"
        )
    setup_of(experiment).check_trainable()
    result = Shrunk(experiment, budget, whole_number("trials", trials, minimum=2), seeds, metric)
    result._begin(executor, directory, progress, background)  # noqa: SLF001
    return result
