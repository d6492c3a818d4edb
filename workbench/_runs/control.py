"""Starts a run's training, and passes on its warnings and errors. `run` is the user's object, which errors carry."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from workbench._checks import flag, whole_number
from workbench._disk import PathLike
from workbench._notices import warn
from workbench._pruning.criteria import MissingCriterion
from workbench._runs.checkpoint import Checkpoint
from workbench._training.loop import Loop, Progress, TrainingOptions
from workbench._training.record import RunRecord
from workbench._training.reports import Report
from workbench._training.task import Task


def start(
    record: RunRecord,
    run: object,
    progress: Progress,
    until_step: int | None,
    checkpoint: PathLike | None,
    background: bool,
    *,
    is_new: bool,
) -> None:
    """Train with the options of `Experiment.run`. Without `background`, this returns when the training has ended."""
    if record.task.stopping:
        record.task.join()
    with record.start_lock:
        if record.task.running:
            raise RuntimeError("the run is already training; call wait() or stop() first")
        options = _checked_options(record, progress, until_step, checkpoint, background)
        if is_new:
            _add_warnings(record, options, record.setup.start_warnings())
        elif not record.complete:
            _add_warnings(record, options, record.provenance.resume_warnings())
        _emit_warnings(record)
        if progress is True and (is_new or not record.complete):
            from workbench._progress.default_views import default_view

            stop = (lambda: record.task.stop()) if background else None
            options.view = default_view(record.setup.steps.superbatches, stop=stop)
            options.report = options.view
        record.live_log = None
        record.task = Task(partial(_train, record, run, options), subject=weakref.ref(run), view=options.view)
    record.task.start(background=background)
    if not background:
        wait(record)


def train_quietly(record: RunRecord, run: object, report: Callable[[Report], object]) -> None:
    """Train a new run in this thread. Its messages and its failure go only to its record."""
    options = _checked_options(record, report, None, None, False)
    _add_warnings(record, options, record.setup.start_warnings())
    record.task = Task(partial(_train, record, run, options))
    record.task.start(background=False)
    record.pending_warnings.clear()


def _train(record: RunRecord, run: object, options: TrainingOptions) -> None:
    """The work of a run's task. Each part is tried, even if an earlier one has failed."""
    task = record.task
    pruner = record.setup.pruner
    task.attempt(lambda: Loop(record, options, partial(_add_warnings, record, options)).train())
    task.attempt(lambda: _add_warnings(record, options, pruner.floor_warnings(record.alive) if pruner else []))
    if options.save_checkpoint is not None:
        task.attempt(partial(options.save_checkpoint, record))
    status = "interrupted" if task.interrupted and not record.complete else record.outcome
    task.attempt(lambda: options.view and options.view.close(status, task.error))
    with suppress(AttributeError):  # as when there is no error
        task.error.run = run  # type: ignore[union-attr]


def wait(record: RunRecord) -> None:
    """Block until the training has ended, and give its warnings and its error in the user's thread."""
    try:
        record.task.wait()
    finally:
        _emit_warnings(record)
    if record.task.error is not None:
        raise record.task.error


def _add_warnings(record: RunRecord, options: TrainingOptions, messages: list[str]) -> None:
    """Record the warnings that are new. A view with a `warn` method shows them itself; otherwise they wait."""
    for message in messages:
        if message not in record.warnings:
            record.warnings.append(message)
            getattr(options.report, "warn", record.pending_warnings.append)(message)


def _emit_warnings(record: RunRecord) -> None:
    while record.pending_warnings:
        warn(record.pending_warnings.pop(0))


def _checked_options(
    record: RunRecord, progress: Progress, until_step: int | None, checkpoint: PathLike | None, background: bool
) -> TrainingOptions:
    if not isinstance(progress, bool) and not callable(progress):
        raise TypeError(f"progress ({progress!r}) must be True, False or a function that takes a report")
    flag("background", background)
    step = record.log.step
    total_steps = record.setup.total_steps
    if until_step is not None:
        until_step = whole_number("until_step", until_step)
        if not step <= until_step <= total_steps:
            raise ValueError(
                f"until_step ({until_step}) must be between the run's step ({step}) and total_steps ({total_steps})"
            )
    record.setup.backend.check_trainable()
    if (pruning := record.setup.pruning) and isinstance(pruning.criterion, MissingCriterion) and not record.complete:
        raise ValueError(
            f"this run prunes with your function {pruning.criterion!r}, which is not stored in a file; "
            f"to train it, open it with load_run(path, data, criterion={pruning.criterion!r})"
        )
    return TrainingOptions(
        report=None if isinstance(progress, bool) else progress,
        until_step=until_step,
        save_checkpoint=None if checkpoint is None else Checkpoint(checkpoint, until_step).save,
    )
