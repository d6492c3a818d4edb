"""The progress of a study, and what a view of it must offer."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class StudyReport:
    """The progress of a study, which its `progress` function receives whenever a run ends.

    Attributes:
        runs_done: The number of runs that have ended, that were found in the study's directory, or that have turned
            out not to be needed.
        runs: The number of runs that the study planned.
        failed: The number of runs that have failed.
        label: The label of the run that ended last, or None if none has ended.
        seed: The seed of that run.
        status: The status of that run, such as `"finished"` or `"failed"`.
        total_seconds: The time since the study began.
        seconds_left: An estimate of the time until the study ends. It is None until a run has been trained.
    """

    runs_done: int
    runs: int
    failed: int = 0
    label: str | int | float | None = None
    seed: int | None = None
    status: str | None = None
    total_seconds: float = 0.0
    seconds_left: float | None = None


class StudyView(Protocol):
    """What shows a study's progress: text or a widget."""

    def update(self, report: StudyReport, share_done: float, compiling: bool) -> None: ...

    def close(self, report: StudyReport, status: str, verdict: str) -> None: ...
