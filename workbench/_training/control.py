"""Starts a run's training, and passes on its warnings and errors. `run` is the user's object, which errors carry."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from workbench._notices import warn
from workbench._training.loop import Loop
from workbench._training.options import Options, checked_options
from workbench._training.record import RunRecord
from workbench._training.reports import Report
from workbench._training.task import Task, refuse_after_interrupt

_MIXED_RULES = (
    "This run began in a release that chose channels by another rule, and goes on by this one's, "
    "so it will not equal a new run of its experiment."
)


def start(record: RunRecord, run: object, arguments: tuple[Any, Any, Any, Any], *, is_new: bool) -> None:
    """`arguments` are the user's progress, until_step, checkpoint and background."""
    progress, *_, background = arguments
    refuse_after_interrupt()
    if record.task.stopping:
        record.task.join()
    with record.starting:
        if record.task.running:
            raise RuntimeError("the run is already training; call wait() or stop() first")
        options = checked_options(record, *arguments)
        if is_new:
            _note(record, options, record.setup.start_warnings())
        elif record.other_channel_rule is not None and not record.complete:
            _note(record, options, [_MIXED_RULES])
        _say(record)
        if progress is True and (is_new or not record.complete):
            from workbench._views.progress import default_view

            stop = (lambda: record.task.stop()) if background else None
            options.report = options.view = default_view(record.setup.steps.superbatches, stop=stop)
        record.live_log = None
        record.task = Task(partial(_work, record, run, options), view=options.view)
    record.task.start(background=background)
    if not background:
        conclude(record)


def train_quietly(record: RunRecord, run: object, report: Callable[[Report], object]) -> None:
    """Train a new run in this thread. Its messages and its failure go only to its record."""
    options = checked_options(record, report, None, None, False)
    _note(record, options, record.setup.start_warnings())
    record.task = Task(partial(_work, record, run, options))
    record.task.start(background=False)
    record.unsaid.clear()


def _work(record: RunRecord, run: object, options: Options) -> None:
    task, pruner = record.task, record.setup.pruner
    task.attempt(lambda: Loop(record, options).train())
    task.attempt(lambda: _note(record, options, pruner.floor_warnings(record.alive) if pruner else []))
    task.attempt(lambda: options.save_checkpoint(record))
    task.attempt(lambda: options.view and options.view.close(record.outcome, task.error))
    with suppress(AttributeError):  # as when there is no error
        task.error.run = run  # type: ignore[union-attr]


def conclude(record: RunRecord) -> None:
    """In the user's thread, once the training has ended."""
    interrupted, record.task.interrupted = record.task.interrupted, False
    if record.task.error is not None:
        raise record.task.error
    if interrupted and not record.complete:
        record.unsaid.append(f"interrupted at step {record.log.step} of {record.setup.total_steps}; resume() goes on")
    _say(record)


def _note(record: RunRecord, options: Options, messages: list[str]) -> None:
    """A view with a `warn` method shows them itself."""
    for message in messages:
        if message not in record.warnings:
            record.warnings.append(message)
            getattr(options.report, "warn", record.unsaid.append)(message)


def _say(record: RunRecord) -> None:
    while record.unsaid:
        warn(record.unsaid.pop(0))
