"""Does the Tuner's jobs one at a time, where a newer request takes the place of an older one."""

import dataclasses
import threading
import time
from collections.abc import Callable
from typing import Literal

from workbench._forking import repair_after_fork
from workbench._training.interrupts import note_interrupt

FRAME_SECONDS = 0.1

Kind = Literal["train", "repeat", "search"]
Reason = Literal["stopped", "outdated"]


@dataclasses.dataclass(eq=False)
class Job:
    kind: Kind
    action: Callable[["Job"], None]
    due: float = 0.0
    cancelled: Reason | None = None
    wake: threading.Event = dataclasses.field(default_factory=threading.Event)

    def cancel(self, reason: Reason) -> None:
        self.cancelled = self.cancelled or reason
        self.wake.set()

    def follow(self, join: Callable[[], object], stop: Callable[[], object], frame: Callable[[], None]) -> None:
        """Call `frame` regularly until the background work behind `join` ends; stop it if this job is cancelled."""
        ended = threading.Event()

        def watch() -> None:
            try:
                join()
            finally:
                ended.set()
                self.wake.set()

        threading.Thread(target=watch, name="workbench-tuner-watch", daemon=True).start()
        try:
            while not (ended.is_set() or self.cancelled):
                if self.wake.wait(FRAME_SECONDS):
                    self.wake.clear()
                else:
                    frame()
        except KeyboardInterrupt:
            note_interrupt()
            self.cancel("stopped")
        finally:
            if not ended.is_set():
                stop()
                ended.wait()


class Worker:
    """Has a thread only while it has work. In the foreground it has none, and `submit` returns when all is done."""

    def __init__(self, *, foreground: bool, on_change: Callable[[], None]) -> None:
        self.foreground = foreground
        self._on_change = on_change
        self._start_idle()
        repair_after_fork(self, Worker._start_idle)

    def _start_idle(self) -> None:
        self.current: Job | None = None
        self.busy = False
        self._next: Job | None = None
        self._condition = threading.Condition()

    @property
    def working(self) -> bool:
        """Whether there is a job to stop. `busy` lasts a little longer, until the last frame is drawn."""
        return self.current is not None or self._next is not None

    def submit(self, job: Job, *, delay: float = 0.0) -> None:
        """Make this the next job. It outdates a training job, but waits for a study, which took longer to get."""
        with self._condition:
            self.drop_training()
            job.due = 0.0 if self.foreground else time.monotonic() + delay
            self._next = job
            if self.busy:
                return
            self.busy = True
        if self.foreground:
            self._work()
        else:
            threading.Thread(target=self._work, name="workbench-tuner", daemon=True).start()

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

    def wait(self) -> None:
        with self._condition:
            while self.busy:
                self._condition.wait(FRAME_SECONDS)  # On Windows, Ctrl-C cannot end a wait with no timeout.

    def _work(self) -> None:
        try:
            while True:
                if job := self._take():
                    job.action(job)
                self.current = None
                self._on_change()
                with self._condition:
                    if self._next is None:
                        self._rest()
                        return
        except BaseException:
            self._rest()
            raise

    def _rest(self) -> None:
        with self._condition:
            self.current, self._next, self.busy = None, None, False
            self._condition.notify_all()

    def _take(self) -> Job | None:
        with self._condition:
            while self._next is not None and (delay := self._next.due - time.monotonic()) > 0:
                self._condition.wait(delay)
            self.current, self._next = self._next, None
            return self.current
