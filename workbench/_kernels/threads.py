"""The helper threads that join a caller in the runner.

They are plain Python threads, asleep between calls. Numba's parallel layers are not used: workqueue aborts the
process when two threads enter it, and OpenMP kills a forked child.
"""

import ctypes
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from numba import config

from workbench._checks import whole_number


class _Helpers:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._started = 0

    def offer(self, jobs: list[Callable[[], object]]) -> None:
        with self._lock:
            while self._started < len(jobs):
                self._started += 1
                threading.Thread(target=self._serve, name=f"workbench-{self._started}", daemon=True).start()
        for job in jobs:
            self._jobs.put(job)

    def _serve(self) -> None:
        while True:
            self._jobs.get()()


_helpers = _Helpers()
_cap = sys.maxsize
_local_cap = ContextVar("local_cap", default=sys.maxsize)


def _forget_helpers() -> None:
    global _helpers
    _helpers = _Helpers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_helpers)


def offer(jobs: list[Callable[[], object]]) -> None:
    """Have helpers start these when they are free, which may be after the caller has finished alone."""
    _helpers.offer(jobs)


def set_threads(n: int) -> None:
    """Use at most n threads for each run or prediction, in this process. Results never depend on it."""
    global _cap
    _cap = whole_number("n", n, minimum=1)


@contextmanager
def thread_limit(n: int) -> Iterator[None]:
    """A further cap for the calling thread alone, for running several things side by side."""
    token = _local_cap.set(n)
    try:
        yield
    finally:
        _local_cap.reset(token)


def thread_count() -> int:
    """The cores that this process may use, or fewer if NUMBA_NUM_THREADS, `set_threads` or a limit says so."""
    return min(int(getattr(config, "NUMBA_NUM_THREADS", 1)), _cap, _local_cap.get())


@cache
def yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
