"""What the Tuner has to say: notes, and the state of the work in hand."""

import dataclasses
from typing import Any, NamedTuple

from workbench._studies.progress import StudyReport
from workbench._training.experiment import Experiment
from workbench._training.reports import BatchReport, SuperbatchReport
from workbench._views.tuner.run_list import Entry


class Note(NamedTuple):
    level: str  # "info", "warning" or "error"
    text: str


class Quiet:
    """A progress function that says nothing, and keeps warnings off stderr: the panel shows them itself."""

    def __call__(self, report: Any) -> None:
        pass

    def warn(self, message: str) -> None:
        pass


@dataclasses.dataclass(eq=False)
class Activity(Quiet):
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
