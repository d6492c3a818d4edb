"""Ctrl-C and the end of the process, turned into an orderly stop."""

import atexit
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from workbench._extras import running_shell

_background: dict[threading.Thread, Callable[[], None]] = {}
_cell_was_interrupted = False


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def note_interrupt() -> None:
    """An interrupted call returns what it has, so the cell goes on. Remember the interrupt until that cell ends."""
    global _cell_was_interrupted
    if _in_main_thread() and (shell := running_shell()) is not None:
        _cell_was_interrupted = True
        if _forget_interrupt not in shell.events.callbacks["post_execute"]:
            shell.events.register("post_execute", _forget_interrupt)


def _forget_interrupt() -> None:
    global _cell_was_interrupted
    if _in_main_thread():  # A widget's message may be handled in another thread, while the cell goes on.
        _cell_was_interrupted = False


def refuse_after_interrupt() -> None:
    """Called before anything starts to train."""
    if _cell_was_interrupted and _in_main_thread():
        raise KeyboardInterrupt("this cell was interrupted, so it starts no more training; go on in another cell")


@contextmanager
def showing_wait(view: object) -> Iterator[None]:
    """Tell a view that has a `waiting` method that the kernel is blocked, and so cannot hear its buttons."""
    tell = getattr(view, "waiting", None) if _in_main_thread() else None
    try:
        if tell:
            tell(True)
        yield
    finally:
        if tell:
            tell(False)


@contextmanager
def interrupt_as(request_stop: Callable[[], None]) -> Iterator[None]:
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


def start_in_background(work: Callable[[], None], request_stop: Callable[[], None]) -> None:
    """The thread does not keep the process alive, nor is it killed inside a kernel: at exit it is asked to stop."""

    def run_and_sign_off() -> None:
        try:
            work()
        finally:
            del _background[thread]

    thread = threading.Thread(target=run_and_sign_off, name="workbench-run", daemon=True)
    _background[thread] = request_stop
    thread.start()


@atexit.register
def _stop_all() -> None:
    running = _background.copy()
    for request_stop in running.values():
        request_stop()
    for thread in running:
        if thread.is_alive():
            thread.join()
