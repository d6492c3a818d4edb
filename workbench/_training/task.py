"""Work that can be stopped and waited for: a run, a study or the Tuner's jobs. Ctrl-C and exit stop it in order."""

import atexit
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from workbench._forking import repair_after_fork

_POLL_SECONDS = 0.05  # on Windows, Ctrl-C does not end a wait that has no timeout
_in_background: dict["Task", threading.Thread] = {}
_last_interrupted: Any = None


def interrupted() -> Any:
    """Get the run or the study that Ctrl-C (Interrupt, in Jupyter) stopped last.

    An interrupted call raises `KeyboardInterrupt`, and so returns nothing. This function gives its result as far as it
    had come. For a run, `interrupted().resume()` goes on with the training.

    Returns:
        The `Run` or the study's result, or None if nothing has been interrupted in this process.
    """
    return _last_interrupted


class Task:
    """A piece of work, in this thread or in the background. The work must look at `stopping` often.

    A task counts as running from when it is made until its work ends. One without work has ended already. So has a
    pickled one, and one that a fork has left without its thread.
    `subject` returns the user's run or study, for `interrupted`.
    """

    def __init__(
        self,
        work: Callable[[], object] | None = None,
        *,
        subject: Callable[[], object] = lambda: None,
        view: object = None,
        on_stop: Callable[[], None] | None = None,
    ) -> None:
        self._work = work
        self._view = view
        self._on_stop = on_stop
        self.subject = subject
        self._thread: threading.Thread | None = None
        self._ended = threading.Event()
        self.stopping = False
        self.interrupted = False
        self.error: BaseException | None = None
        if work is None:
            self._ended.set()
        repair_after_fork(self, Task._end_in_child)

    def __reduce__(self) -> tuple[Any, ...]:
        return Task, (), {"error": self.error}

    @property
    def running(self) -> bool:
        return not self._ended.is_set()

    def start(self, *, background: bool) -> None:
        if background:  # The thread does not keep the process alive, nor is it killed inside a kernel: see `_stop_all`.
            thread = threading.Thread(target=self._run, name="workbench-task", daemon=True)
            _in_background[self] = thread
            thread.start()
        else:
            with _interrupt_as(self.interrupt):
                self._run()

    def _run(self) -> None:
        self._thread = threading.current_thread()
        try:
            if self._work is not None:
                self._work()
        except KeyboardInterrupt:
            self.interrupt()
        finally:
            self._end()

    def _end(self) -> None:
        self._work = self._view = self._on_stop = self._thread = None  # They would keep its owner from being freed.
        _in_background.pop(self, None)
        self._ended.set()

    def _end_in_child(self) -> None:
        if self._thread is not threading.current_thread():
            self._ended = threading.Event()
            self._end()

    def attempt(self, action: Callable[[], object]) -> None:
        """Do a part of the work, and keep what it raises for whoever waits. The first error is the cause."""
        try:
            action()
        except KeyboardInterrupt:
            self.interrupt()
        except BaseException as error:
            self.error = self.error or error

    def stop(self) -> None:
        self.stopping = True
        if on_stop := self._on_stop:
            on_stop()

    def interrupt(self) -> None:
        global _last_interrupted
        if (subject := self.subject()) is not None:
            _last_interrupted = subject
        self.interrupted = True
        self.stop()

    def join(self, timeout: float | None = None) -> bool:
        """Wait for the work to end, and return whether it has."""
        if self._thread is threading.current_thread():
            raise RuntimeError("a progress function or a criterion cannot wait for the work that called it")
        while not self._ended.wait(timeout or _POLL_SECONDS) and timeout is None:
            pass
        return not self.running

    def wait(self) -> None:
        """`join` for a user: Ctrl-C stops the work and is raised once it has ended. A second one does not wait."""
        try:
            with _showing_wait(self._view):
                self.join()
        except KeyboardInterrupt:
            self.interrupt()
            self.join()
        finally:
            was_interrupted = self.interrupted
            self.interrupted = self.interrupted and self.running
        if was_interrupted:
            raise KeyboardInterrupt("training was stopped; wb.interrupted() gives the run or study") from self.error


@atexit.register
def _stop_all() -> None:
    tasks = _in_background.copy()
    for task in tasks:
        task.stop()
    for thread in filter(threading.Thread.is_alive, tasks.values()):
        thread.join()


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def _showing_wait(view: object) -> Iterator[None]:
    """Tell a view that has a `waiting` method that the kernel is blocked, and so cannot hear its buttons."""
    notify = getattr(view, "waiting", None) if _in_main_thread() else None
    try:
        if notify:
            notify(True)
        yield
    finally:
        if notify:
            notify(False)


@contextmanager
def _interrupt_as(request_stop: Callable[[], None]) -> Iterator[None]:
    """Have the first Ctrl-C call `request_stop` rather than raise in mid-step. A second one raises as usual."""
    if not _in_main_thread() or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def on_interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        request_stop()

    try:
        signal.signal(signal.SIGINT, on_interrupt)
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
