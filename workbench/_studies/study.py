"""What sweeps and searches have in common: feeding jobs to the workers, saving, reporting, stopping and waiting."""

import atexit
import math
import queue
import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Future
from functools import partial
from typing import Any, NamedTuple, Self

from workbench._checks import flag
from workbench._network.metrics import functions_in
from workbench._notices import listed, warn
from workbench._runs.experiment import setup_of
from workbench._runs.folder import RunFolder
from workbench._studies.executors import Dispatcher, check_executor, dispatcher_for
from workbench._studies.plan import Job, Label, StudyPlan
from workbench._studies.progress import Progress, Tally
from workbench._studies.worker import Outcome, measure
from workbench._training.baseline_check import POOR_MODEL
from workbench._training.loss import teacher_of
from workbench._training.task import Task
from workbench._training.torch_model import TorchModel

OnOutcome = Callable[[Job, Outcome], None]

_TICK_SECONDS = 0.1
_EXIT_SECONDS = 5.0
_MAX_MESSAGES = 10
_INTERRUPTED = "Interrupted. wb.interrupted() gives this study, with the runs that had finished."


class _Notice(NamedTuple):
    position: float
    """The position of its run among the jobs. Sorting by it makes the order independent of which run ended first."""
    kind: str | None
    """The first message of each kind is also issued as a warning. A message without a kind never is."""
    about: tuple[str, str] | None = None
    """For a run's warning, the name of its variant and the warning itself."""


def _about(names: list[str], warning: str) -> str:
    return f"For {listed(names)}: {warning}"


class Study:
    """Gets the outcomes of jobs from the workers or the directory, saves them, and gathers their warnings."""

    def __init__(
        self,
        plan: StudyPlan,
        runs: int | Sequence[float],
        *,
        executor: object,
        directory: object,
        progress: Progress,
        names: Mapping[Label, str] | None = None,
    ) -> None:
        """`names` says what messages call the labels that the study makes up. Without it, they quote the user's."""
        check_executor(executor)
        self._names = names
        self.tally = Tally(runs, progress)
        self.task = Task()
        self._final_status = "stopped"
        self._notices: dict[str, _Notice] = {}
        self._positions: dict[Job, int] = {}
        self._warned: set[str] = set()
        self.ignored_warnings: tuple[str, ...] = ()
        """A run's warning is dropped if it starts with one of these."""
        self.has_users_code = False
        """Whether jobs that the plan does not show yet will call the user's code."""
        self._plan = plan
        self._executor = executor
        self._folder = None if directory is None else RunFolder(directory, must_be_writable=True)
        self._dispatcher: Dispatcher | None = None
        self._has_a_result = False
        # As in training, a progress function with a `warn` method shows the warnings itself.
        self._warn: Callable[[str], object] = getattr(progress, "warn", warn)

    @property
    def status(self) -> str:
        return "running" if self.task.running else self._final_status

    @property
    def messages(self) -> list[str]:
        notices = self._notices.copy()
        return sorted(notices, key=lambda message: notices[message].position)

    def with_messages(self, verdict: str) -> str:
        """The verdict and then the messages. A warning that several variants share is given once."""
        names: dict[str, list[str]] = {}
        for message in self.messages:
            if (about := self._notices[message].about) is None:
                names[message] = []
            else:
                names.setdefault(about[1], []).append(about[0])
        messages = [_about(whose, text) if whose else text for text, whose in names.items()]
        if len(messages) > _MAX_MESSAGES:
            messages[_MAX_MESSAGES:] = [f"(and {len(messages) - _MAX_MESSAGES} more)"]
        return "\n".join(filter(None, [verdict, *messages]))

    def start(
        self, handle: "Handle", title: str, work: Callable[[], bool], *, background: bool, shows_verdict: bool = True
    ) -> None:
        """Do `work`, which calls `train` and returns whether it got to its end. `handle` is what the user gets.

        Without `shows_verdict`, the progress view leaves the verdict to whoever prints the handle.
        """
        background = flag("background", background)
        notices = dict[str, None]()
        for job in {(job.label, job.variant.base): job for job in self._plan.jobs()}.values():
            setup = setup_of(job.experiment(self._plan.bases))
            setup.backend.prepare_costs()
            notices |= dict.fromkeys(_about([self._name(job.label)], message) for message in setup.start_warnings())
        for message in notices:
            self._warn(message)
        self.tally.show(title, stop=(lambda: self.task.stop()) if background else None)
        verdict = partial(conclusion_of, handle) if shows_verdict else lambda: _INTERRUPTED * self.task.interrupted
        self.task = Task(partial(self._run, work, verdict), subject=weakref.ref(handle), view=self.tally.view)
        self.task.start(background=background)
        if background:
            _stop_at_exit(self.task)
        else:
            self.wait()

    def wait(self) -> None:
        self.task.wait()
        if self.task.error is not None:
            raise self.task.error
        for message in self.messages:
            if (kind := self._notices[message].kind) is not None and kind not in self._warned:
                self._warned.add(kind)
                self._warn(message)

    def train(self, jobs: list[Job], record: OnOutcome) -> bool:
        """Get each job's outcome, from the directory or a worker, and record it. False if stopped before the last."""
        self._positions |= {job: position for position, job in enumerate(jobs, len(self._positions))}
        waiting = deque(job for job in jobs if not self.task.stopping and not self._load_saved(job, record))
        in_flight: dict[Future[Any], Job] = {}
        completed: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        try:
            while (waiting or in_flight) and not self.task.stopping:
                dispatcher = self._open_dispatcher()
                while waiting and len(in_flight) < dispatcher.capacity:
                    future = _submit(dispatcher, waiting[0], len(waiting) + len(in_flight))
                    in_flight[future] = waiting.popleft()
                    future.add_done_callback(completed.put)
                try:
                    future = completed.get(timeout=_TICK_SECONDS)
                except queue.Empty:
                    self.tally.tick(dispatcher.partly_done(), compiling=dispatcher.compiling)
                    continue
                kept = self._collect(in_flight[future], future, record)
                job = in_flight.pop(future)
                if kept:
                    self.tally.announce(dispatcher.partly_done())
                else:
                    waiting.appendleft(job)
        finally:
            for future, job in in_flight.items():
                if not future.done():
                    future.cancel()
                elif not future.cancelled():
                    self._collect(job, future, record)
        return all(self.tally.has_ended(job) for job in jobs)

    def _run(self, work: Callable[[], bool], verdict: Callable[[], str]) -> None:
        task = self.task

        def do_work() -> None:
            self._final_status = "finished" if work() else "stopped"

        task.attempt(do_work)
        if self._dispatcher is not None:
            task.attempt(self._dispatcher.close)
        self._dispatcher = None
        self._executor = None
        if task.interrupted:
            self._add_notice(_INTERRUPTED, _Notice(math.inf, None))
        if task.error is not None:
            self._final_status = "failed"
            verdict = partial(_error_text, task.error)
        self.tally.close(self._final_status, verdict)

    def _add_message(self, message: str) -> None:
        self._add_notice(message, _Notice(math.inf, message))

    def _add_notice(self, message: str, notice: _Notice) -> None:
        self._notices[message] = min(self._notices.get(message, notice), notice, key=lambda each: each.position)

    def add_warnings(self, label: Label, warnings: Iterable[str], position: float = math.inf) -> None:
        """Pass on the warnings of a run."""
        name = self._name(label)
        for text in warnings:
            kind = POOR_MODEL if text.startswith(POOR_MODEL) else text
            self._add_notice(_about([name], text), _Notice(position, kind, (name, text)))

    def _name(self, label: Label) -> str:
        return repr(label) if self._names is None else self._names.get(label, str(label))

    def _add_run_notices(self, job: Job, outcome: Outcome) -> None:
        position = self._positions[job]
        self.add_warnings(
            job.label, (text for text in outcome.warnings if not text.startswith(self.ignored_warnings)), position
        )
        if outcome.failure is not None:
            message = f"The run of {self._name(job.label)} on seed {job.seed} failed: {outcome.failure}"
            self._add_notice(message, _Notice(position, None if outcome.diverged else outcome.failure))

    def _open_dispatcher(self) -> Dispatcher:
        """The dispatcher. It is made when the first job needs it, so a study that is all on disk sends nothing."""
        if self._dispatcher is None:
            prunings = [job.variant.pruning for job in self._plan.jobs()]
            # A user's function or module was not promised to be safe in several threads at once.
            users_code = any(pruning is not None and callable(pruning.criterion) for pruning in prunings)
            users_code |= any(isinstance(base.model, TorchModel) for base in self._plan.bases)
            for setup in map(setup_of, self._plan.bases):
                users_code |= bool(functions_in(setup.metrics))
                if (teacher := teacher_of(setup.loss)) is not None:
                    teacher.outputs(setup.data)  # Once, and not in each worker.
            self._dispatcher = dispatcher_for(
                self._executor, self._plan.bases, one_at_a_time=users_code or self.has_users_code
            )
        return self._dispatcher

    def _load_saved(self, job: Job, record: OnOutcome) -> bool:
        """Record a job's run from the directory. Returns False if it is not there."""
        if self._folder is None:
            return False
        try:
            run = self._folder.find(job.experiment(self._plan.bases))
        except ValueError as error:
            self._add_message(f"{error}, so that run was trained again")
            return False
        if run is None:
            return False
        self._has_a_result = True
        record(job, outcome := measure(run))
        self._add_run_notices(job, outcome)
        self.tally.add(job, "finished", trained=False)
        self.tally.announce(0.0)
        return True

    def _collect(self, job: Job, future: Future[Any], record: OnOutcome) -> bool:
        """Record and save a job's outcome. Returns False if the job must be submitted again."""
        try:
            outcome = self._open_dispatcher().collect(job, future.result())
        except (Exception, CancelledError) as error:
            # With nothing to lose, a fault of the executor is better raised than repeated in every row.
            if not self._has_a_result and isinstance(error, BrokenExecutor | ImportError):
                raise
            outcome = Outcome(None, "failed", failure=f"the executor lost the run: {_error_text(error)}")
        if outcome is None:
            return False
        if outcome.status == "stopped":  # Ctrl-C in a terminal reaches worker processes too, perhaps first.
            self.task.interrupt()
            return False
        self._has_a_result |= outcome.run is not None
        record(job, outcome)
        self.tally.add(job, outcome.status, trained=True)
        self._add_run_notices(job, outcome)
        if outcome.failure is None and self._folder is not None and outcome.run is not None:
            try:
                self._folder.keep(outcome.run, str(job.label))
            except OSError as error:
                self._add_message(f"some runs finished but could not be saved: {error.strerror or error}")
        return True


def _stop_at_exit(task: Task) -> None:
    """Stop the task as Python exits. `atexit` is too late, since Python first waits for an executor's jobs."""
    reference = weakref.ref(task)

    def stop() -> None:
        if (task := reference()) is not None:
            task.stop()
            task.join(_EXIT_SECONDS)

    getattr(threading, "_register_atexit", atexit.register)(stop)


def _submit(dispatcher: Dispatcher, job: Job, unfinished: int) -> Future[Any]:
    try:
        return dispatcher.submit(job, unfinished)
    except BrokenExecutor as error:
        future: Future[Any] = Future()
        future.set_exception(error)
        return future


def _error_text(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


class Handle(ABC):
    """The part of a sweep or a search by which the user stops it, waits for it and prints it."""

    def __init__(self, study: Study) -> None:
        self._study = study

    def stop(self) -> None:
        """Ask the work to stop, and return at once. Finished runs are kept, and those in training are dropped."""
        self._study.task.stop()

    def wait(self) -> Self:
        """Wait until work that was started with `background=True` has ended.

        An error that ended the work is raised here, and the warnings of its runs are issued here.

        Returns:
            This same object.

        Raises:
            KeyboardInterrupt: If you interrupt the wait. That also stops the work, and keeps the finished runs.
        """
        self._study.wait()
        return self

    @abstractmethod
    def _headline(self) -> str: ...

    @abstractmethod
    def _verdict(self) -> str:
        """What the results so far show, in sentences."""

    def _conclusion(self) -> str:
        return self._study.with_messages(self._verdict())

    def __repr__(self) -> str:
        return f"{self._headline()}\n{self._conclusion()}".rstrip()


def study_of(handle: Handle) -> Study:
    return handle._study  # noqa: SLF001


def conclusion_of(handle: Handle) -> str:
    """A study's verdict, and then its warnings."""
    return handle._conclusion()  # noqa: SLF001
