"""What the Tuner has to say: notes, and the state of the work in hand."""

import dataclasses
from typing import NamedTuple

from workbench._studies.progress import StudyReport
from workbench._training.experiment import Experiment
from workbench._training.reports import BatchReport, SuperbatchReport
from workbench._views.tuner.shelf import Entry


class Note(NamedTuple):
    level: str  # "info", "warning" or "error"
    text: str


@dataclasses.dataclass(eq=False)
class Activity:
    """A run's progress function. It only keeps the latest reports, so that drawing never holds up training."""

    of: Experiment | None = None  # What was asked for, while the work on it goes on.
    entry: Entry | None = None
    detail: str = ""
    batch: BatchReport | None = None
    superbatch: SuperbatchReport | None = None
    is_compiling: bool = False
    study: StudyReport | None = None

    def __call__(self, report: BatchReport | SuperbatchReport) -> None:
        self.is_compiling = False
        if isinstance(report, SuperbatchReport):
            self.superbatch, self.batch = report, None
        else:
            self.batch = report

    def compiling(self) -> None:
        self.is_compiling = True

    def warn(self, message: str) -> None:
        """Takes the place of `warnings.warn`. The panel shows the run's own list when it ends."""
