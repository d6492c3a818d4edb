"""Clocks and processes."""

import contextlib
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock


def median_seconds(call: Callable[[], object], budget: float = 0.3) -> float:
    """The median time of a call, over about `budget` seconds and at least three calls, after one to warm up."""
    call()
    times: list[float] = []
    deadline = time.perf_counter() + budget
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@contextlib.contextmanager
def own_process(env: Mapping[str, str] | None = None) -> Iterator[ProcessPoolExecutor]:
    """A new interpreter, which alone has those environment variables."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, env or {}):
            pool.submit(int)  # The first call starts the process.
        yield pool


def in_own_process(function: Callable[..., Any], *args: Any, env: Mapping[str, str] | None = None) -> Any:
    """Call a function in a new interpreter, so that no library's idle threads spin beside another's work."""
    with own_process(env) as pool:
        return pool.submit(function, *args).result()
