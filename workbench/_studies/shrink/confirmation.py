"""The results of training the original and the winners of `shrink` again, on seeds that had no part in the choice."""

import math
from dataclasses import dataclass, field
from statistics import fmean

from workbench._studies.shrink.trials import Trial
from workbench._studies.statistics import as_loss
from workbench._studies.sweep import Sweep, scores_of
from workbench._studies.verdicts import Scores


@dataclass
class Confirmation:
    sweep: Sweep
    winners: dict[str, Trial]
    """The trials "narrow" and "best", where they exist. If the dense one does no worse here, it becomes both."""
    is_complete: bool = False
    beaten_scores: Scores = field(default_factory=dict)
    """The test scores of the pruned winner, if the dense one has taken its place."""

    def scores(self, label: str, column: str) -> list[float]:
        """The scores of a label's runs that finished."""
        return [score for score in scores_of(self.sweep, label, column).values() if score is not None]

    def mean(self, label: str, column: str) -> float | None:
        return fmean(scores) if (scores := self.scores(label, column)) else None

    def rank(self, label: str, metric: str) -> tuple[int, float]:
        """A sort key that is lower for the better label. A run that failed outweighs any lead on the other seeds."""
        scores = self.scores(label, metric)
        return -len(scores), as_loss(metric, fmean(scores)) if scores else math.inf
