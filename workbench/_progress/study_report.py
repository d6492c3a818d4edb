"""The progress of a study, and what a view of it must offer."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class StudyReport:
    """Where a study stands. `label`, `seed` and `status` are those of the run that ended last."""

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
