"""The Tuner's messages to the user, and the progress of the work in hand."""

import dataclasses
import html
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from workbench._progress.study_report import StudyReport
from workbench._runs.experiment import Experiment
from workbench._training.reports import BatchReport, SuperbatchReport


class Note(NamedTuple):
    level: str  # "info", "warning" or "error"
    text: str


def notes_html(notes: Iterable[Note]) -> str:
    return "".join(
        f'<div class="wb-note wb-{note.level} mathjax_ignore">{html.escape(note.text)}</div>' for note in notes
    )


class Offer(NamedTuple):
    """What a study found, and has left to the user to take up."""

    text: str
    button: str
    accept: Callable[[], None]


class UserError(ValueError):
    """A request that cannot be met. Its text is a whole sentence for the user."""


class Quiet:
    """A progress function that says nothing, and keeps warnings off stderr: the panel shows them itself."""

    def __call__(self, report: Any) -> None:
        pass

    def warn(self, message: str) -> None:
        pass


@dataclasses.dataclass(eq=False)
class Activity(Quiet):
    """A run's progress function. It only keeps the latest report, so that drawing never holds up training."""

    request: Experiment | None = None
    """The experiment that was asked for, while the work on it goes on."""
    title: str = ""
    study: StudyReport | None = None
    batch: BatchReport | None = None
    is_compiling: bool = False

    def __call__(self, report: BatchReport | SuperbatchReport) -> None:
        self.is_compiling = False
        if isinstance(report, BatchReport):
            self.batch = report

    def compiling(self) -> None:
        self.is_compiling = True
