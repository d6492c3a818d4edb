"""What sweeps and searches have in common: feeding jobs to the workers, saving, reporting, stopping and waiting."""

import atexit
import inspect
import os
import queue
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, CancelledError, Future
from pathlib import Path
from typing import Any

from workbench._checks import flag
from workbench._forking import repair_after_fork
from workbench._studies.archive import Archive
from workbench._studies.executors import Crew, check_executor, hire
from workbench._studies.plan import Job, Plan
from workbench._studies.progress import Progress, Tally
from workbench._studies.worker import Outcome, measure
from workbench._training.interrupts import interrupt_as, note_interrupt, refuse_after_interrupt, showing_wait

Record = Callable[[Job, Outcome], None]

_TICK_SECONDS = 0.1
_EXIT_SECONDS = 5.0
_PACKAGE = str(Path(__file__).parents[1]) + os.sep


class Study:
    def __init__(self, plan: Plan, runs: int, *, executor: object, directory: object, progress: Progress) -> None:
        check_executor(executor)
        self.tally = Tally(runs, progress)
        self.status = "running"
        self.error: BaseException | None = None
        self.messages: list[str] = []
        self._plan, self._executor = plan, executor
        self._archive = None if directory is None else Archive(directory)
        self._crew: Crew | None = None
        self._unsaid: deque[str] = deque()
        self._stopping, self._over = threading.Event(), threading.Event()
        self._any_came_back = False
        # As in training, a progress function with a `warn` method shows the warnings itself.
        self._warn: Callable[[str], object] = getattr(progress, "warn", _warn)

    def start(self, title: str, work: Callable[[], bool], verdict: Callable[[], str], *, background: bool) -> None:
        """Do `work`, which calls `train` and returns whether it got to its end."""
        background = flag("background", background)
        refuse_after_interrupt()
        for label, variant in self._plan.variants.items():
            for message in Job(label, variant, self._plan.seeds[0]).experiment(self._plan.bases)._start_warnings():
                self._warn(f"{label!r}: {message}")
        self.tally.show(title, stop=self.stop if background else None)
        if background:
            threading.Thread(target=self._conduct, args=(work, verdict), name="workbench-study", daemon=True).start()
            _stop_at_exit(self)
            repair_after_fork(self, Study._stop_in_child)
        else:
            with interrupt_as(self._interrupted):
                self._conduct(work, verdict)
            self.wait()

    def stop(self) -> None:
        self._stopping.set()

    def _stop_in_child(self) -> None:
        """A forked child lacks the thread that would end the study."""
        self._stopping, self._over = threading.Event(), threading.Event()
        self._over.set()
        if self.status == "running":
            self.status = "stopped"

    def join(self) -> None:
        while not self._over.wait(_TICK_SECONDS):  # On Windows, Ctrl-C cannot break a wait without a timeout.
            pass

    def wait(self) -> None:
        try:
            with showing_wait(self.tally.view):
                self.join()
        except KeyboardInterrupt:
            self._interrupted()
            self.join()
        if self.error is not None:
            raise self.error
        while self._unsaid:
            self._warn(self._unsaid.popleft())

    def train(self, jobs: list[Job], record: Record) -> bool:
        """Get each job's outcome, from the directory or a worker, and record it. False if stopped before the last."""
        waiting = deque(job for job in jobs if not self._stopping.is_set() and not self._recall(job, record))
        flying: dict[Future[Any], Job] = {}
        landed: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        try:
            while (waiting or flying) and not self._stopping.is_set():
                crew = self._hired()
                while waiting and len(flying) < crew.capacity:
                    future = _submit(crew, waiting[0], len(waiting) + len(flying))
                    flying[future] = waiting.popleft()
                    future.add_done_callback(landed.put)
                try:
                    future = landed.get(timeout=_TICK_SECONDS)
                except queue.Empty:
                    self.tally.tick(crew.partly_done(), compiling=crew.compiling)
                    continue
                kept = self._collect(flying[future], future, record)
                job = flying.pop(future)
                if kept:
                    self.tally.announce(crew.partly_done())
                else:
                    waiting.appendleft(job)
        finally:
            for future, job in flying.items():
                if not future.done():
                    future.cancel()
                elif not future.cancelled():
                    self._collect(job, future, record)
        return all(self.tally.has_ended(job) for job in jobs)

    def _conduct(self, work: Callable[[], bool], verdict: Callable[[], str]) -> None:
        status = "stopped"
        try:
            try:
                status = "finished" if work() else "stopped"
            finally:
                if self._crew is not None:
                    self._crew.close()
                    self._crew = None
        except KeyboardInterrupt:
            self._interrupted()
        except BaseException as error:
            status, self.error = "failed", error
        self.status, self._executor = status, None
        try:
            self.tally.close(status, verdict if self.error is None else lambda: _described(self.error))
        finally:
            self._over.set()

    def _interrupted(self) -> None:
        self.stop()
        note_interrupt()
        self._say("interrupted: the runs that had finished are kept")

    def _say(self, message: str, *, warn: bool = True) -> None:
        if message not in self.messages:
            self.messages.append(message)
            if warn:
                self._unsaid.append(message)

    def _hired(self) -> Crew:
        """Not before the first job needs it: a study that is all on disk sends nothing anywhere."""
        if self._crew is None:
            prunings = [variant.pruning for variant in self._plan.variants.values()]
            # A user's function was not promised to be safe in several threads at once.
            users_code = any(pruning is not None and callable(pruning.criterion) for pruning in prunings)
            self._crew = hire(self._executor, self._plan.bases, one_at_a_time=users_code)
        return self._crew

    def _recall(self, job: Job, record: Record) -> bool:
        if self._archive is None:
            return False
        try:
            run = self._archive.load(job.experiment(self._plan.bases))
        except ValueError as error:
            self._say(f"{error}, so that run was trained again")
            return False
        if run is None:
            return False
        self._any_came_back = True
        record(job, measure(run))
        self.tally.add(job, "finished", trained=False)
        self.tally.announce(0.0)
        return True

    def _collect(self, job: Job, future: Future[Any], record: Record) -> bool:
        try:
            outcome = self._hired().collect(job, future.result())
        except (Exception, CancelledError) as error:
            # With nothing to lose, a fault of the executor is better raised than repeated in every row.
            if not self._any_came_back and isinstance(error, BrokenExecutor | ImportError):
                raise
            outcome = Outcome(None, "failed", failure=f"the executor lost the run: {_described(error)}")
        if outcome is None:
            return False
        if outcome.status == "stopped":  # Ctrl-C in a terminal reaches worker processes too, perhaps first.
            self._interrupted()
            return False
        self._any_came_back |= outcome.run is not None
        record(job, outcome)
        self.tally.add(job, outcome.status, trained=True)
        for message in outcome.warnings:
            self._say(f"{job.label!r}: {message}")
        if outcome.failure is not None:
            known = outcome.diverged or any(message.endswith(outcome.failure) for message in self.messages)
            self._say(f"{job.label!r}, seed {job.seed}, failed: {outcome.failure}", warn=not known)
        elif self._archive is not None and outcome.run is not None:
            try:
                self._archive.save(job.label, outcome.run)
            except OSError as error:
                self._say(f"some runs finished but could not be saved: {error.strerror or error}")
        return True


def _stop_at_exit(study: Study) -> None:
    """Python waits for an executor's jobs before it calls `atexit`'s functions, so those would come too late."""
    reference = weakref.ref(study)

    def stop() -> None:
        if (study := reference()) is not None:
            study.stop()
            study._over.wait(_EXIT_SECONDS)

    getattr(threading, "_register_atexit", atexit.register)(stop)


def _submit(crew: Crew, job: Job, unfinished: int) -> Future[Any]:
    try:
        return crew.submit(job, unfinished)
    except BrokenExecutor as error:
        future: Future[Any] = Future()
        future.set_exception(error)
        return future


def _described(error: BaseException | None) -> str:
    return f"{type(error).__name__}: {error}"


def _warn(message: str) -> None:
    """Warn at the user's own line, however deep in this package the call is."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)
