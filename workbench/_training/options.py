"""The options of `run`, `resume` and `branch`, checked before anything trains."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench._checks import flag, whole_number
from workbench._data.unloaded import UnloadedData
from workbench._files.atomic import PathLike, checked_destination
from workbench._pruning.criteria import MissingCriterion
from workbench._training.record import RunRecord
from workbench._training.reports import Report
from workbench._training.run_file import write_run
from workbench._training.snapshots import Snapshot

Progress = bool | Callable[[Report], object]


@dataclass
class Options:
    report: Callable[[Report], object] | None = None
    until_step: int | None = None
    checkpoint: Path | None = None
    view: Any = None
    """The default progress view, which the call opens and must close."""
    _saved: Snapshot | None = None

    def compiling(self) -> None:
        """Tell a view, the default one or any other that cares, why the next report is late."""
        if callable(tell := getattr(self.report, "compiling", None)):
            tell()

    def save_checkpoint(self, record: RunRecord) -> None:
        if self.checkpoint is not None and self._saved is not record.latest:
            self._saved = record.latest
            write_run(record, self.checkpoint)


def checked_options(
    record: RunRecord, progress: Progress, until_step: int | None, checkpoint: PathLike | None, background: bool
) -> Options:
    if not isinstance(progress, bool) and not callable(progress):
        raise TypeError(f"progress ({progress!r}) must be True, False or a function that takes a report")
    flag("background", background)
    step, total_steps = record.log.step, record.setup.total_steps
    if until_step is not None:
        until_step = whole_number("until_step", until_step)
        if not step <= until_step <= total_steps:
            raise ValueError(
                f"until_step ({until_step}) must be between the run's step ({step}) and total_steps ({total_steps})"
            )
    if isinstance(record.setup.data, UnloadedData):
        record.setup.data.refuse()
    if (pruning := record.setup.pruning) and isinstance(pruning.criterion, MissingCriterion) and not record.complete:
        raise ValueError(
            f"this run prunes with your function {pruning.criterion!r}, which is not stored in a file; "
            f"to train it, open it with load_run(path, data, criterion={pruning.criterion!r})"
        )
    return Options(
        report=None if isinstance(progress, bool) else progress,
        until_step=until_step,
        checkpoint=None if checkpoint is None else checked_destination("checkpoint", checkpoint),
    )
