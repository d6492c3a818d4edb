"""Ctrl-C and the end of the process, turned into an orderly stop."""

import atexit
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_background: dict[threading.Thread, Callable[[], None]] = {}


@contextmanager
def interrupt_as(request_stop: Callable[[], None]) -> Iterator[None]:
    """Have the first Ctrl-C call `request_stop` rather than raise in mid-step. A second one raises as usual."""
    if (
        threading.current_thread() is not threading.main_thread()
        or signal.getsignal(signal.SIGINT) is not signal.default_int_handler
    ):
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
