"""Clocks and processes."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Mapping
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


def in_own_process(function: Callable[..., Any], *args: Any, env: Mapping[str, str] | None = None) -> Any:
    """Call a function in a new interpreter, so that no library's idle threads spin beside another's work."""
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, env or {}), ProcessPoolExecutor(1, mp_context=spawn) as pool:
        return pool.submit(function, *args).result()
