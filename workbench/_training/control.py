"""Starts, stops and waits for a run's training, and passes on its warnings and errors."""

from __future__ import annotations

import contextlib
import threading
import warnings
from typing import TYPE_CHECKING, Any

from workbench._files.atomic import PathLike
from workbench._forking import Lock, repair_after_fork
from workbench._training.interrupts import (
    interrupt_as,
    note_interrupt,
    refuse_after_interrupt,
    showing_wait,
    start_in_background,
)
from workbench._training.loop import Loop
from workbench._training.options import Options, Progress, checked_options

if TYPE_CHECKING:
    from workbench._training.run import Run

_POLL_SECONDS = 0.05  # on Windows, Ctrl-C does not end a wait that has no timeout
_MIXED_RULES = (
    "This run began in a release that chose channels by another rule, and goes on by this one's, "
    "so it will not equal a new run of its experiment."
)


def _stop_in_child(run: Run) -> None:
    """A forked child lacks the thread that was training, so there the run is stopped, as if it had been pickled."""
    if run._control.running and run._control._thread is not threading.current_thread():
        run._control, run._log = Control(), run._latest.log


class Control:
    """It keeps no reference to its run, so that a run that nobody holds is freed at once."""

    def __init__(self) -> None:
        self._starting = Lock()
        self._idle = threading.Event()
        self._idle.set()
        self._thread: threading.Thread | None = None
        self._interrupted = False
        self._unsaid: list[str] = []
        self._view: object = None
        self.stopping = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Control, ()

    @property
    def running(self) -> bool:
        return not self._idle.is_set()

    def request_stop(self) -> None:
        self.stopping = True

    def _interrupt(self) -> None:
        self._interrupted = self.stopping = True

    def start(
        self,
        run: Run,
        progress: Progress,
        until_step: int | None,
        checkpoint: PathLike | None,
        background: bool,
        *,
        is_new: bool = False,
    ) -> None:
        refuse_after_interrupt()
        if self.stopping:
            self._join()
        with self._starting:
            if self.running:
                raise RuntimeError("the run is already training; call wait() or stop() first")
            options = checked_options(run, progress, until_step, checkpoint, background)
            if is_new:
                self._note(run, options, run.experiment._start_warnings())
            elif run._other_channel_rule is not None and not run._complete:
                self._note(run, options, [_MIXED_RULES])
            self._say(stacklevel=4)
            if progress is True and (is_new or not run._complete):
                from workbench._views.progress import default_view

                options.report = options.view = default_view(run.experiment, stop=run.stop if background else None)
            self._view = options.view
            run._error, self._interrupted, self.stopping = None, False, False
            self._begin(run)
        if background:
            start_in_background(lambda: self._work(run, options), self.request_stop)
            return
        with interrupt_as(self._interrupt):
            self._work(run, options)
        self._conclude(run)

    def train_quietly(self, run: Run, progress: Progress, until_step: int | None) -> None:
        """Unlike `start`, it heeds a stop that was asked for beforehand."""
        options = checked_options(run, progress, until_step, None, False)
        self._note(run, options, run.experiment._start_warnings())
        self._begin(run)
        self._work(run, options)
        self._unsaid.clear()

    def _begin(self, run: Run) -> None:
        repair_after_fork(run, _stop_in_child)
        self._idle.clear()

    def wait(self, run: Run) -> None:
        with interrupt_as(self._interrupt), showing_wait(self._view):
            self._join()
        self._conclude(run)

    def _join(self) -> None:
        if self._thread is threading.current_thread():
            raise RuntimeError("a progress function or a criterion cannot wait for the run that called it")
        while not self._idle.wait(_POLL_SECONDS):
            pass

    def _work(self, run: Run, options: Options) -> None:
        self._thread = threading.current_thread()
        try:
            for action in (
                lambda: Loop(run, options).train(),
                lambda: self._note_floors(run, options),
                lambda: options.save_checkpoint(run),
                lambda: options.view and options.view.close(run._outcome, run._error),
            ):
                try:
                    action()
                except KeyboardInterrupt:
                    self._interrupted = True
                except BaseException as error:  # raised again in the caller's thread; the first is the cause
                    with contextlib.suppress(AttributeError):
                        error.run = run  # type: ignore[attr-defined]
                    run._error = run._error or error
        finally:
            self._thread = self._view = None
            self._idle.set()

    def _note_floors(self, run: Run, options: Options) -> None:
        if run.experiment._pruner is not None:
            self._note(run, options, run.experiment._pruner.floor_warnings(run._alive))

    def _note(self, run: Run, options: Options, messages: list[str]) -> None:
        """A view with a `warn` method shows them itself."""
        for message in messages:
            if message not in run._warnings:
                run._warnings.append(message)
                getattr(options.report, "warn", self._unsaid.append)(message)

    def _say(self, stacklevel: int) -> None:
        while self._unsaid:
            warnings.warn(self._unsaid.pop(0), stacklevel=stacklevel)

    def _conclude(self, run: Run) -> None:
        interrupted, self._interrupted = self._interrupted, False
        if interrupted:
            note_interrupt()
        if run._error is not None:
            raise run._error
        if interrupted and not run._complete:
            self._unsaid.append(f"interrupted at step {run.step} of {run.experiment.total_steps}; resume() goes on")
        self._say(stacklevel=5)
