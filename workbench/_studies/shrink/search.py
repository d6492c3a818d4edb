"""The search behind `shrink`: short trials, the best few in full, and the two winners again on fresh seeds."""

import math
import os
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from workbench._checks import whole_number
from workbench._data.part import Samples
from workbench._device.budget import Budget, in_words, limits_of, load
from workbench._extras import require
from workbench._network.metrics import functions_in
from workbench._network.network import Network
from workbench._network.predicting import predictions_of
from workbench._network.scores import score_predictions
from workbench._pruning.pruning import Pruning
from workbench._pruning.schedules import OneShot
from workbench._quant.bits import Bits
from workbench._runs.experiment import Experiment, setup_of
from workbench._studies.holdout import Holdout, on_test
from workbench._studies.plan import Job, Label, StudyPlan, Variant, checked_experiment, checked_seeds, fresh_seeds
from workbench._studies.progress import Progress
from workbench._studies.shrink.aim import Aim
from workbench._studies.shrink.confirmation import Confirmation, FreshSweep
from workbench._studies.shrink.finalists import FINALISTS, Finalists
from workbench._studies.shrink.findings import ShrinkResults
from workbench._studies.shrink.fit_to_budget import BudgetFitter
from workbench._studies.shrink.recipes import RETRAINING_SHARE, TRIAL_SHARE, Start, is_cheap, variant_for
from workbench._studies.shrink.result import Shrunk
from workbench._studies.shrink.space import Candidate, CandidateSpace
from workbench._studies.shrink.trials import Trial, scored_in_floats, scored_in_integers
from workbench._studies.shrink.widths import Widths
from workbench._studies.statistics import as_loss
from workbench._studies.study import Study
from workbench._studies.verdicts import close_gap
from workbench._studies.worker import Outcome
from workbench._training.evaluation import engine_predictions
from workbench._training.pieces import pieces
from workbench._training.torch_model import TorchModel

_TRIALS_PER_ROUND = 4  # Fixed, so that every executor tries the same candidates.
_FULL_TRIALS = 2 * FINALISTS + 1  # Those of both kinds, and a dense one from scratch.
_ORIGINALS = 2  # The fewest that give an interval. These are by far the longest runs.
_FRESH_SEED_FACTOR = 3
_LEARNT_LOSS_RATIO = 0.8
"""A network has learnt the task if its loss is at most this share of its loss on shuffled targets."""
_ORIGINAL = Variant(0, None)
_NAMES: dict[Label, str] = {"original": "the original", "narrow": "the dense model", "best": "the best model"}


class ShrinkSearch:
    """Proposes candidates, trains them and picks the winners. All that it finds goes into `results`.

    Making one checks the arguments, and runs no kernel, so that the progress view appears before any compiles.
    """

    def __init__(
        self, experiment: Experiment, budget: Budget, trials: int, seeds: object, metric: object, bits: Bits | None
    ) -> None:
        self._original = original = experiment.replace(pruning=None, seed=0)
        self._holdout = Holdout(original)
        self.plan = StudyPlan([original], {"original": _ORIGINAL}, checked_seeds(seeds, experiment.seed))
        self._metric = _checked_metric(self.plan, self._holdout, metric)
        assert not isinstance(original.model, TorchModel)
        widths = self._widths_of(original.model)
        self._aim = aim = Aim.of(budget, setup_of(experiment).target, widths.graph, bits)
        users_pruning = experiment.pruning or Pruning(OneShot(0, 0))
        self._criterion = users_pruning.criterion
        options = Pruning(OneShot(0, 0), exclude=users_pruning.exclude, min_density=users_pruning.min_density)
        self._fitter = fitter = BudgetFitter(widths, aim, options, setup_of(original))
        plain_builds = aim.builds_with(aim.four_bit_choices[0])
        fitting = next((build for build in plain_builds if fitter.fits(fitter.original, build)), None)
        self.results = ShrinkResults(
            bases=self.plan.bases,
            graph=widths.graph,
            limits=limits_of(budget),
            target=aim.target,
            metric=self._metric,
            test_samples=str(self._holdout),
            test_count=len(self._holdout.parts["test"][0]),
            original_build=fitting or plain_builds[0],
            original_usage=fitter.usage(fitter.original, fitting or plain_builds[0]),
            original_weights=sum(int(mask.sum()) for mask in setup_of(original).backend.start_masks().values()),
            original_fits=fitting is not None,
            planned_trials=1 if fitting else trials,
        )
        self._kinds = [] if fitting else self._feasible_kinds()
        self._fresh_seeds = fresh_seeds(self.plan.seeds, _FRESH_SEED_FACTOR)[: _ORIGINALS if fitting else None]
        self._own_start = Start(widths, 1.0)
        self._starts = [self._own_start]
        self._starts_trained = False
        """Whether the experiment's own network has learnt the task, so that candidates can start from it."""
        self._originals: dict[int, Outcome] = {}

    @property
    def run_lengths(self) -> list[float]:
        """Roughly how long each run takes, in their order. The search may find some of them needless."""
        if self.results.original_fits:
            return [1.0] * (1 + _ORIGINALS)
        originals = [2.0] * _ORIGINALS
        full_runs = _FULL_TRIALS + 2 * len(self._fresh_seeds)
        return [*originals, *[TRIAL_SHARE] * self.results.planned_trials, *[RETRAINING_SHARE] * full_runs]

    def run(self, study: Study) -> bool:
        """Do all the training. Returns False if the study was stopped first."""
        study.has_users_code = callable(self._criterion)
        with setup_of(self._original).backend.on_compile(partial(study.tally.tick, 0.0, compiling=True)):
            has_finished = self._train_original(study) if self.results.original_fits else self._search(study)
        if has_finished:
            study.tally.skip_to(len(self.run_lengths))
        if (best := self.results.winner("best")) is not None and best.best is not None:
            study.add_warnings("best", best.best.outcome.warnings)
        return has_finished

    def _feasible_kinds(self) -> list[bool]:
        """Whether dense (False) and pruned (True) candidates can fit."""
        require("optuna", "search")
        fitter = self._fitter
        builds = self._aim.builds[::-1]
        dense, sparse = (fitter.smallest(is_sparse=is_sparse) for is_sparse in (False, True))
        has_dense = any(fitter.fits(dense, build) for build in builds)
        if not has_dense and not any(fitter.fits(sparse, build) for build in builds):
            usages = [(fitter.usage(design, build), build) for design in (dense, sparse) for build in self._aim.builds]
            least, build = min(usages, key=lambda pair: load(pair[0], self._aim.limits))
            takes = in_words(least, self.results.limits, build.target)
            raise ValueError(
                "no model of these layers can meet the budget: the smallest, with one channel in each and next to no "
                f"weights, takes {takes}. {self._aim.margin_in_words}".rstrip()
            )
        return [False] * has_dense + [True] * (bool(fitter.original.widths) or fitter.gains_from_sparsity)

    def _train_original(self, study: Study) -> bool:
        """The whole search for an original that fits."""
        candidate = Candidate(self._fitter.original, self.results.original_build)
        trial = Trial(0, candidate, _ORIGINAL, self._metric, self._aim.limits, is_short=False)
        self.results.finalists.append(trial)
        return self._train(study, [trial]) and self._confirm(study)

    def _search(self, study: Study) -> bool:
        model = self._original.model
        self._starts_trained = isinstance(model, Network) and self._has_learnt(model)
        if self._starts_trained:
            self.plan.bases.extend(_self_distilled(self._original))
        if not self._train_originals(study):
            return False
        study.ignored_warnings = ("",)  # Some trials are bound to be poor.
        spaces = {is_pruned: self._space(is_pruned=is_pruned) for is_pruned in self._kinds}
        has_finished = self._train_trials(study, spaces) and self._train_finalists(study, spaces)
        self._fall_back_on_trials()
        study.ignored_warnings = ()
        return has_finished and self._confirm(study)

    def _train_originals(self, study: Study) -> bool:
        """Train the original on the first fresh seeds. As a rule, candidates are cut from those runs."""
        jobs = [Job("original", _ORIGINAL, seed) for seed in self._fresh_seeds[:_ORIGINALS]]

        def record(job: Job, outcome: Outcome) -> None:
            self._originals[job.seed] = scored_in_integers(job, outcome, self._holdout, self.results.original_build)[0]

        if not study.train(jobs, record):
            return False
        networks = self._trained_originals()
        if networks and not self._starts_trained and not is_cheap(self._original, self.results.graph):
            self._starts = [Start(self._widths_of(network), RETRAINING_SHARE) for network in networks]
        return True

    def _trained_originals(self) -> list[Network]:
        runs = (it.run for _, it in sorted(self._originals.items()))
        return [run.network for run in runs if run and run.status == "finished"]

    def _space(self, *, is_pruned: bool) -> CandidateSpace:
        fitter = self._fitter
        builds = self._aim.builds
        if is_pruned and fitter.fits(fitter.original, builds[-1]):  # There would be nothing to prune.
            builds = [build for build in builds if not fitter.fits(fitter.original, build)]
        has_teacher = len(self.plan.bases) > 1
        seed = self.plan.seeds[0]
        return CandidateSpace(fitter, builds, seed, self._criterion, is_pruned=is_pruned, has_teacher=has_teacher)

    def _train_trials(self, study: Study, spaces: dict[bool, CandidateSpace]) -> bool:
        """Train the candidates briefly, a round at a time."""
        count = self.results.planned_trials
        for start in range(0, count, _TRIALS_PER_ROUND):
            indices = range(start, min(start + _TRIALS_PER_ROUND, count))
            trials = [trial for index in indices if (trial := self._propose(study, spaces, index)) is not None]
            if not self._train(study, trials) or study.task.stopping:
                return False
            for trial in trials:
                spaces[trial.candidate.is_pruned].tell(trial.number, trial.loss)
        study.tally.skip_to(_ORIGINALS + count)
        return True

    def _propose(self, study: Study, spaces: dict[bool, CandidateSpace], index: int) -> Trial | None:
        """Add the next trial. Only every third is dense, as there are fewer choices to make for those."""
        trials = self.results.trials
        losses = {trial.candidate: trial.loss for trial in trials}
        wants_pruned = index % 3 > 0
        for is_pruned in (wants_pruned, not wants_pruned):
            space = spaces.get(is_pruned)
            if space and not study.task.stopping and (candidate := space.propose(len(trials), losses)):
                trials.append(self._trial(len(trials), candidate, is_short=True))
                return trials[-1]
        return None

    def _train_finalists(self, study: Study, spaces: dict[bool, CandidateSpace]) -> bool:
        """Train the best dense and the best pruned candidates in full, one of each at a time."""
        results = self.results
        last: dict[Finalists, Trial | None] = {
            Finalists(space, self._aim, [it for it in results.trials if it.candidate.is_pruned == is_pruned]): None
            for is_pruned, space in spaces.items()
        }
        for _ in range(FINALISTS):
            done = len(results.finalists)
            for finalists, trial in last.items():
                if (chosen := finalists.after(trial)) is not None:
                    candidate, source = chosen
                    last[finalists] = self._add_finalist(candidate, source)
            if not self._train(study, results.finalists[done:]):
                return False
        if not self._train_dense_from_scratch(study):
            return False
        study.tally.skip_to(_ORIGINALS + results.planned_trials + _FULL_TRIALS)
        return True

    def _train_dense_from_scratch(self, study: Study) -> bool:
        """Be fair to a dense model that is far behind the original: so few channels may learn better from scratch."""
        dense = self.results.leader(is_pruned=False)
        if dense is None or self._starts[0] is self._own_start:
            return True
        original = self._originals[self._fresh_seeds[0]].metrics.get(self._metric, math.nan)
        if dense.loss - as_loss(self._metric, original) <= close_gap(self._metric, original):
            return True
        return self._train(study, [self._add_finalist(dense.candidate._replace(is_from_scratch=True), None)])

    def _add_finalist(self, candidate: Candidate, continued: Trial | None) -> Trial:
        results = self.results
        unused = 1 + max(it.number for it in [*results.trials, *results.finalists])
        results.finalists.append(self._trial(continued.number if continued else unused, candidate))
        return results.finalists[-1]

    def _fall_back_on_trials(self) -> None:
        """Where no finalist of a kind fits, as after a stop, the best short trial that does becomes one."""
        for is_pruned in self._kinds:
            fitting = [it for it in self.results.trials if it.candidate.is_pruned == is_pruned and it.fits]
            if fitting and self.results.leader(is_pruned=is_pruned) is None:
                trial = min(fitting, key=lambda it: it.rank)
                assert trial.outcome is not None
                self._record_finalist(trial, self._job(trial), trial.outcome)
                self.results.finalists.append(trial)

    def _confirm(self, study: Study) -> bool:
        """Train the winners on fresh seeds: on half, and on more while the pruned one has a lead that is in doubt.

        Only the validation samples decide when to stop.
        """
        results = self.results
        leaders = {"dense": results.leader(is_pruned=False), "pruned": results.leader(is_pruned=True)}
        rivals = {kind: trial for kind, trial in leaders.items() if trial is not None}
        variants: dict[Label, Variant] = {"original": _ORIGINAL}
        variants |= {label: trial.variant for label in ("narrow", "best") if (trial := results.winner(label))}
        plan = replace(self.plan, variants=variants, seeds=self._fresh_seeds)
        sweep = FreshSweep(plan, study, _target=self._aim.target, _judged_by=on_test(self._metric))
        confirmation = results.confirmation = Confirmation(sweep, plan, self._metric, rivals)
        for seed, outcome in self._originals.items():
            confirmation.add("original", seed, outcome)

        def train(seeds: list[int]) -> bool:
            labels = {"dense": "narrow", "pruned": "best"}
            kinds = {
                Job(labels[kind], self._variant_on(seed, trial), seed): kind
                for seed in seeds
                for kind, trial in rivals.items()
            }

            def record(job: Job, outcome: Outcome) -> None:
                trial = rivals[kinds[job]]
                outcome, deployed = scored_in_integers(job, outcome, self._holdout, trial.candidate.build)
                trial.keep_if_best(deployed)
                for kind in [kinds[job], *["original"] * results.original_fits]:
                    confirmation.add(kind, job.seed, outcome)

            return study.train(list(kinds), record)

        count = len(self._fresh_seeds)
        half = max(_ORIGINALS, count // 2)
        for first, last in pairwise([0, half, max(half, 2 * count // 3), count]):
            is_open = len(rivals) == 2 and confirmation.leader == "pruned"
            if first and (not is_open or (first > half and confirmation.is_settled)):
                break
            if not train(self._fresh_seeds[first:last]):
                return False
        confirmation.complete()
        if (best := results.winner("best")) and best.best and not results.original_fits:
            was_learnt = self._starts_trained or any(map(self._has_learnt, self._trained_originals()[:1]))
            results.has_lost_the_task = was_learnt and not self._has_learnt(best.best.floats)
        return True

    def _variant_on(self, seed: int, trial: Trial) -> Variant:
        """A winner's training on a fresh seed. The originals take turns, so that a lead is not the luck of one."""
        if self.results.original_fits or trial.candidate.is_from_scratch:
            return trial.variant
        start = self._starts[self._fresh_seeds.index(seed) % len(self._starts)]
        return variant_for(trial.candidate, self._original, start, is_short=False)

    def _trial(self, number: int, candidate: Candidate, *, is_short: bool = False) -> Trial:
        start = self._own_start if candidate.is_from_scratch else self._starts[0]
        variant = variant_for(candidate, self._original, start, is_short=is_short)
        return Trial(number, candidate, variant, self._metric, self._aim.limits, is_short)

    def _job(self, trial: Trial) -> Job:
        return Job(f"trial {trial.number}", trial.variant, self.plan.seeds[0])

    def _train(self, study: Study, trials: list[Trial]) -> bool:
        trial_of = {self._job(trial): trial for trial in trials}

        def record(job: Job, outcome: Outcome) -> None:
            trial = trial_of[job]
            if trial.is_short:
                trial.outcome = scored_in_floats(outcome, self._holdout, trial.candidate.build)
            else:
                self._record_finalist(trial, job, outcome)

        return study.train(list(trial_of), record)

    def _record_finalist(self, trial: Trial, job: Job, outcome: Outcome) -> None:
        trial.outcome, deployed = scored_in_integers(job, outcome, self._holdout, trial.candidate.build)
        if deployed is not None and outcome.run is not None and trial.candidate.build.four_bit:
            in_floats = self._holdout.float_scores(outcome.run, "val")["val_loss"]
            trial.rounding_harm = trial.metrics["val_loss"] / max(in_floats, np.finfo(float).tiny)
        trial.keep_if_best(deployed)

    def _widths_of(self, model: Any) -> Widths:
        return Widths(model, self._original.data.input_shape, self._original.frozen)

    def _has_learnt(self, network: Network) -> bool:
        samples: Samples = next(pieces(self._holdout.parts["val"][0], 2048))
        predictions = predictions_of(network, setup_of(self._original).spec, samples.source[samples.rows])
        shuffled = np.random.default_rng(0).permutation(samples.targets)
        return predictions.loss(samples.targets) <= _LEARNT_LOSS_RATIO * predictions.loss(shuffled)


def _self_distilled(original: Experiment) -> list[Experiment]:
    """The experiment with its own starting network as the teacher, unless it has one."""
    if original.loss.teacher is not None:
        return []
    try:
        return [original.replace(loss=original.loss.replace(teacher=original.model))]
    except ValueError:  # It was trained on other classes.
        return []


def default_metric(experiment: Experiment) -> str:
    """The experiment's first metric; else the accuracy, or the loss for a regression or with class weights."""
    setup = setup_of(experiment)
    is_plain = setup.spec.classes is not None and setup.loss.class_weight is None
    return next(iter(setup.metrics), "accuracy" if is_plain else "loss")


def _checked_metric(plan: StudyPlan, holdout: Holdout, metric: object) -> str:
    setup = setup_of(plan.bases[0])
    column = plan.checked_score("metric", metric or default_metric(plan.bases[0]))
    if (name := column.removeprefix("val_")) in setup.metrics and name not in functions_in(setup.metrics):
        samples, y = holdout.parts["val"]
        output = setup.backend.output_head()
        guesses = np.random.default_rng(0).random((len(samples), *output.shape), np.float32)
        predictions = engine_predictions(setup.spec, guesses, output)
        for message in score_predictions(predictions, samples.targets, y, (name,)).warnings:
            if repr(name) in message:
                raise ValueError(f"metric ({name!r}) cannot choose a model. {message}")
    return column


def shrink(
    experiment: Experiment,
    budget: Budget,
    *,
    trials: int = 24,
    metric: str | None = None,
    bits: Bits | None = None,
    seeds: int | Iterable[int] = 3,
    executor: Any = None,
    directory: str | os.PathLike[str] | None = None,
    progress: Progress = True,
    background: bool = False,
) -> Shrunk:
    """Find the best model that fits a device's budget, and compare it with the best dense model that does.

    Dense and pruned candidates have the same choices, apart from the pruning, and either kind may win. The search
    chooses the following.

    - Each layer's width, up to the original's. Costly layers are narrowed most, and tied layers together. Frozen layers
      keep their shapes.
    - The pattern: none, single weights, or channels that go during training until the widths are those of a dense
      candidate.
    - Each layer's density. The more of the tightest limits a layer takes, the sparser it gets. A layer whose zeros
      would save nothing stays dense.
    - Each layer's bits, if flash is limited. It tries 4 bits for no layer, the largest few, all `Dense` layers, all
      `Conv` layers, and all layers.
    - Quick or compact kernels. It takes the bits and the kernels that leave room for the largest model, but gives up
      bits or speed only for a gain of at least 3%.
    - The criterion, "magnitude" or "wanda", unless the experiment's `Pruning` has another.
    - The learning rate, from half to four times yours.
    - Whether the original is a teacher, if it is a `Network` that has learnt the task and you have given no teacher.

    It works in five stages. If the original already fits with 8 bits, or with the `bits` that you give, it is only
    trained, and nothing is searched.

    1. The original trains twice, without pruning. Candidates keep the strongest channels of the first of these runs, or
       of your `Network` if that has learnt the task. If a run has under 250 million multiplies in its forward passes,
       they train from scratch instead, which takes no longer and overfits less.
    2. Optuna makes the free choices, starting from a few that are usually good. The widths and densities that fill the
       budget follow from the footprints of untrained networks. Every third trial is dense.
    3. Each trial trains for an eighth of the experiment's steps, but at least 100, and is scored in floats. Its
       learning rate's schedule and its cubic pruning schedule are compressed to that length.
    4. The best two dense and the best two pruned trials, with at least one sparse one, train in full and are scored in
       integers. From a run of the original, "in full" means half of the experiment's steps, but at least 250. Otherwise
       it means all of them. A sparse model's true footprint shows only after training, so its densities are corrected
       first. If a model still does not fit, or if 4 bits raise its loss by over 5%, a corrected form with fewer weights
       or more bits trains too. If the best dense model is clearly worse than the original, it also trains from scratch.
    5. The dense and the pruned winner train on fresh seeds, starting from the two originals in turn. With the default
       `seeds`, they get 4 if the dense one does no worse on those, and otherwise 6, or 9 if the lead is still in doubt.
       The one with the better validation score is the answer, unless it fails on more seeds. A tie goes to the dense
       one.

    No run is longer than the experiment.

    Args:
        experiment: The model and how to train it. The model is a `Sequential` or a `Network`. Of the experiment's
            `Pruning`, only `criterion`, `exclude` and `min_density` are used.
        budget: The limits and the target. If the target has a `prefer`, that decides the kernels.
        trials: The number of candidates to try, at least 2. There may be fewer if the model leaves few choices.
        metric: The score that decides: "loss", "accuracy" or one of the experiment's metrics. None means its first
            metric. If it has none, that means the accuracy, or the loss for a regression or with class weights.
        bits: The width of the weights, as for `quantize`: 8, 4, or `{layer: bits}`. None lets the search choose.
        seeds: A list of seeds, or a count. Trials train on the first, and the winners on up to three times as many
            fresh ones.
        executor: Where the runs train, as for `sweep`.
        directory: A folder in which finished runs are saved and looked for, as for `sweep`.
        progress: True for the default display, False for none, or a function that gets a `StudyReport` after each run.
            A run that turns out not to be needed counts as done.
        background: Whether to return at once. The result then fills as runs end, and has `wait` and `stop`.

    Returns:
        A `Shrunk`, whose `network` and `quantized` are the best model. Printed, it gives scores on the test set, or on
        a held-out half of the validation samples if there is no test set.

    Raises:
        ImportError: If there is something to search and Optuna is not installed. The `search` extra brings it.
        TypeError: If an argument has the wrong type.
        ValueError: If no model of these layers can meet the budget, in which case the message gives the smallest
            footprint that is possible. Also if the model is a `TorchModel`, the metric is undefined on the validation
            samples, or there is no test set and too few validation samples to halve.
        KeyboardInterrupt: If you interrupt it. `interrupted()` then gives the result so far.
    """
    if not isinstance(budget, Budget):
        raise TypeError(f"budget ({budget!r:.60}) must be a Budget, such as Budget(flash_bytes=16_000)")
    if isinstance(checked_experiment(experiment).model, TorchModel):
        raise ValueError(
            "experiment.model must be a Sequential or a Network, since a TorchModel has no footprint and cannot "
            "leave as C. wb.interop.from_torch makes a Network of a module, if that has no recurrence or attention"
        )
    setup_of(experiment).backend.check_trainable()
    search = ShrinkSearch(experiment, budget, whole_number("trials", trials, minimum=2), seeds, metric, bits)
    study = Study(
        search.plan, search.run_lengths, executor=executor, directory=directory, progress=progress, names=_NAMES
    )
    result = Shrunk(search.results, study)
    study.start(result, "Shrink", partial(search.run, study), background=background, shows_verdict=False)
    return result
