"""The helper threads that join a caller in the runner.

They are plain Python threads, asleep unless a call is under way or has just ended. Numba's parallel layers are not
used: workqueue aborts the process when two threads enter it, and OpenMP kills a forked child.
"""

import ctypes
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import joblib
import numpy as np
from numba import config

from workbench._checks import whole_number
from workbench._forking import around_fork
from workbench._kernels.runtime.buffers import address_of, zeros
from workbench._kernels.runtime.mailbox import POLLING, Mailbox, mailbox_bytes, poll_jobs


def _yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


_USABLE_CORES = int(joblib.cpu_count())
_SLOTS = max(16, os.cpu_count() or 1)
_mailbox_memory = zeros(mailbox_bytes(_SLOTS), dtype=np.uint8)
MAILBOX = Mailbox(address_of(_mailbox_memory), _SLOTS, _yield_address())


class _Helpers:
    def __init__(self) -> None:
        _mailbox_memory[:] = 0
        # A helper holds these through `self`, so they outlast it even when Python is shutting down.
        self._polling = ctypes.c_int64.from_buffer(_mailbox_memory.data, POLLING)
        self._mailbox = np.array(MAILBOX, np.int64)
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._started = 0

    def wake(self, count: int) -> None:
        missing = count - self._polling.value - self._wakeups.qsize()
        if missing <= 0:
            return
        with self._lock:
            # Start enough for the whole process, since runs side by side each ask only for their own share.
            while self._started < max(count, _process_threads() - 1):
                name = f"workbench-{self._started + 1}"
                threading.Thread(target=self._serve, args=[poll_jobs.from_python], name=name, daemon=True).start()
                self._started += 1
        for _ in range(missing):
            self._wakeups.put(None)

    def _serve(self, poll: Callable[[int, int, int, int], None]) -> None:
        mailbox = address_of(self._mailbox)
        while True:
            self._wakeups.get()
            poll(mailbox, 0, 1, 0)


_helpers = _Helpers()
_cap = sys.maxsize
_local_cap = ContextVar("local_cap", default=sys.maxsize)


def _forget_helpers() -> None:
    global _helpers
    _helpers = _Helpers()


around_fork(after_in_child=_forget_helpers)


def wake(count: int) -> None:
    """Have that many helpers poll the mailbox. They may come too late, and then the caller works alone."""
    _helpers.wake(count)


def set_threads(n: int) -> None:
    """Limit the threads that each run or prediction uses in this process.

    Without a limit, there is one thread for each core that the process may use, within a container's CPU quota.
    Results never depend on the number of threads.

    Args:
        n: The most threads, which must be at least 1.

    Raises:
        TypeError: If `n` is not a whole number.
        ValueError: If `n` is less than 1.
    """
    global _cap
    _cap = whole_number("n", n, minimum=1)


@contextmanager
def thread_limit(n: int) -> Iterator[None]:
    """Limit further the threads that the calling thread uses, for running several things side by side."""
    token = _local_cap.set(n)
    try:
        yield
    finally:
        _local_cap.reset(token)


def _process_threads() -> int:
    # Left to itself, Numba counts the host's cores, whatever a container's quota.
    asked = getattr(config, "NUMBA_NUM_THREADS", 1)
    default = getattr(config, "NUMBA_DEFAULT_NUM_THREADS", 1)
    return min(int(asked) if asked != default else _USABLE_CORES, _cap)


def thread_count() -> int:
    """The cores that this process may use, or fewer if NUMBA_NUM_THREADS, `set_threads` or a limit says so."""
    return min(_process_threads(), _local_cap.get())
