"""The original and the winners of `shrink`, trained again on seeds that had no part in choosing them."""

import math
from dataclasses import replace
from statistics import fmean

from workbench._studies.holdout import Holdout, on_test
from workbench._studies.plan import Job, Label, Plan, Variant, fresh_seeds
from workbench._studies.shrink.trials import Trial, as_shipped
from workbench._studies.statistics import badness
from workbench._studies.study import Study
from workbench._studies.sweep import Sweep, scores_of
from workbench._studies.verdicts import Scores
from workbench._studies.worker import Outcome

FRESH_TIMES = 2  # Narrow models vary so much that three seeds can hardly ever tell a lead from luck.


class Confirmation:
    """`rivals` has "narrow" and "best", where there are such. If the dense one does no worse, it becomes both."""

    def __init__(self, plan: Plan, study: Study, holdout: Holdout, metric: str, rivals: dict[str, Trial]) -> None:
        self.rivals = rivals
        self._study = study
        self._metric = metric
        self._holdout = holdout
        self._variants: dict[Label, Variant] = {"original": Variant(0, None)}
        self._variants.update((label, trial.variant) for label, trial in rivals.items())
        self._plan = replace(plan, variants=self._variants, seeds=fresh_seeds(plan.seeds, FRESH_TIMES))
        self._outcomes: dict[tuple[Variant, int], Outcome] = {}
        self.sweep = Sweep(self._plan, study, _judged_by=on_test(metric))
        self.is_complete = False
        self.beaten: Scores = {}
        """The test scores of the pruned rival, if the dense one has taken its place."""

    def train(self) -> bool:
        jobs = list({(job.variant, job.seed): job for job in self._plan.jobs()}.values())
        self._study.tally.expect(len(jobs))
        if not self._study.train(jobs, self._record):
            return False
        if len(self.rivals) == 2 and self._loss("narrow") <= self._loss("best"):
            if self.rivals["best"].is_pruned:
                self.beaten = scores_of(self.sweep, "best", on_test(self._metric))
            self.rivals["best"], self._variants["best"] = self.rivals["narrow"], self._variants["narrow"]
            self._publish()
        self.is_complete = True
        return True

    def finished(self, label: str, column: str) -> list[float]:
        """The scores of a label's runs that finished."""
        return [score for score in scores_of(self.sweep, label, column).values() if score is not None]

    def mean(self, label: str, column: str) -> float | None:
        return fmean(scores) if (scores := self.finished(label, column)) else None

    def _loss(self, label: str) -> tuple[int, float]:
        """A run that failed outweighs any lead on the other seeds."""
        scores = self.finished(label, self._metric)
        return -len(scores), badness(self._metric, fmean(scores)) if scores else math.inf

    def _record(self, job: Job, outcome: Outcome) -> None:
        outcome, network = as_shipped(outcome, self._holdout)
        self._outcomes[job.variant, job.seed] = outcome
        for trial in self.rivals.values():
            if trial.variant == job.variant:
                trial.offer(outcome, network, job.seed)
        self._publish()

    def _publish(self) -> None:
        """Labels that stand for the same variant share its runs."""
        for job in self._plan.jobs():
            if (outcome := self._outcomes.get((job.variant, job.seed))) is not None:
                self.sweep._record(job, outcome)  # noqa: SLF001
