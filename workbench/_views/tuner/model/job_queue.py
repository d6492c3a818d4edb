"""Does the Tuner's jobs one at a time, where a newer request takes the place of an older one."""

import dataclasses
import math
import threading
import time
from collections.abc import Callable
from typing import Literal

from workbench._forking import repair_after_fork
from workbench._kernels.runtime.threads import thread_count
from workbench._training.task import Task

# A browser on the same cores takes from the training all the time that it spends drawing.
FRAME_SECONDS = 0.5 if thread_count() <= 2 else 0.2
_QUIET_SECONDS = 0.5

Kind = Literal["train", "study"]
Reason = Literal["stopped", "outdated"]


@dataclasses.dataclass(eq=False)
class TunerJob:
    kind: Kind
    action: Callable[["TunerJob"], None]
    due: float = 0.0
    """The time at which it may start."""
    settled: float = 0.0
    """The time until which a newer request may still outdate it, even if its work is done."""
    cancelled: Reason | None = None
    task: Task = dataclasses.field(default_factory=Task)
    """The run or study that it is waiting for."""
    _was_cancelled: threading.Event = dataclasses.field(default_factory=threading.Event)

    def cancel(self, reason: Reason) -> None:
        self.cancelled = self.cancelled or reason
        self.task.stop()
        self._was_cancelled.set()

    def is_outdated_after_settling(self) -> bool:
        """Wait until the job has settled, and return whether a newer request outdated it before then."""
        left = self.settled - time.monotonic()
        return self._was_cancelled.wait(max(left, 0)) and left > 0 and self.cancelled == "outdated"

    def follow(self, task: Task, frame: Callable[[], None]) -> None:
        """Call `frame` regularly until the task ends; stop it if this job is cancelled."""
        self.task = task
        try:
            while not self.cancelled and not task.join(FRAME_SECONDS):
                frame()
        finally:
            task.stop()
            task.join()


class JobQueue:
    """Runs jobs on a thread that lives only while there is work. In the foreground, `submit` runs them itself."""

    def __init__(self, *, foreground: bool, on_change: Callable[[], None], view: object) -> None:
        self.foreground = foreground
        self._on_change = on_change
        self._view = view
        self._last_request = -math.inf
        self._start_idle()
        repair_after_fork(self, JobQueue._start_idle)

    def _start_idle(self) -> None:
        self.current: TunerJob | None = None
        self.busy = False
        self._task = Task()
        self._next: TunerJob | None = None
        self._condition = threading.Condition()

    @property
    def working(self) -> bool:
        """Whether there is a job to stop. `busy` lasts a little longer, until the last frame is drawn."""
        return self.current is not None or self._next is not None

    def submit(self, job: TunerJob, *, delay: float = 0.0) -> None:
        """Make this the next job. It outdates a training job, but waits for a study, which took longer to get.

        Another request is likely within `delay`. After a quiet spell the job starts at once, in case none comes.
        """
        with self._condition:
            self.drop_training()
            now = time.monotonic()
            quiet_since = self._last_request + _QUIET_SECONDS
            self._last_request = now
            job.settled = 0.0 if self.foreground else now + delay
            job.due = 0.0 if now > quiet_since else job.settled
            self._next = job
            if self.busy:
                return
            self.busy = True
            task = self._task = Task(self._work, subject=self._subject, view=self._view, on_stop=self.stop)
        task.start(background=not self.foreground)
        if self.foreground:
            task.wait()  # It has ended, but may have an interrupt to raise.

    @property
    def interrupted(self) -> bool:
        return self._task.interrupted

    def _subject(self) -> object:
        return None if (job := self.current) is None else job.task.subject()

    def wait(self) -> None:
        while self._task.running:
            self._task.wait()

    def drop_training(self) -> None:
        with self._condition:
            if self._next is not None and self._next.kind == "train":
                self._next = None
            if self.current is not None and self.current.kind == "train":
                self.current.cancel("outdated")
            self._condition.notify_all()

    def stop(self) -> None:
        with self._condition:
            self._next = None
            if self.current is not None:
                self.current.cancel("stopped")
            self._condition.notify_all()

    def _work(self) -> None:
        try:
            while True:
                if job := self._take():
                    job.action(job)
                self.current = None
                self._on_change()
                with self._condition:
                    if self._next is None:
                        self.busy = False
                        return
        except BaseException:
            self.current = None
            self._next = None
            self.busy = False
            raise

    def _take(self) -> TunerJob | None:
        with self._condition:
            while self._next is not None and (delay := self._next.due - time.monotonic()) > 0:
                self._condition.wait(delay)
            self.current = self._next
            self._next = None
            return self.current
