import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

from workbench._kernels.runtime import threads
from workbench._kernels.runtime.jit import Kernel, Pointer
from workbench._kernels.runtime.memory import atomic_add, atomic_read, call_without_arguments, int64s
from workbench._kernels.runtime.program import KernelCall, Phase, Program
from workbench._kernels.runtime.runner import PLACES


class Meeting(NamedTuple):
    arrived: np.ndarray
    seen: np.ndarray
    patience: int
    yield_cpu: int = threads.MAILBOX.yield_cpu


@Kernel
def meet(arguments: Pointer[Meeting], task, tasks, step):
    """Each task waits a while for the others to begin, and notes how many have."""
    op = arguments[0]
    atomic_add(op.arrived, 1)
    for _ in range(op.patience):
        if atomic_read(op.arrived) >= tasks:
            break
        call_without_arguments(op.yield_cpu)
    int64s(op.seen)[task] = atomic_read(op.arrived)


def meeting(tasks, patience):
    arrived = np.zeros(1, np.int64)
    seen = np.zeros(tasks, np.int64)
    return Program([Phase([KernelCall(meet, Meeting(arrived, seen, patience), tasks, cycles=1e9)])]), arrived, seen


def all_meet(tasks, patience=10**6):
    program, _, seen = meeting(tasks, patience)
    program.run()
    return seen.min() == tasks


def test_each_threads_places_hold_the_same_share_of_every_call():
    """Otherwise the small calls beside a large one would push a thread off the rows that it has cached."""
    calls = [KernelCall(meet, Meeting(None, None, 0), tasks) for tasks in (1, 1, 1, 4, 1, 12)]
    rows = Program([Phase(calls)])._tasks
    for threads_used in (2, 4):
        for place, _, _, task, tasks in rows[rows[:, 4] > 1]:
            assert place * threads_used // PLACES == task * threads_used // tasks


def eventually(condition):
    return any(condition() or time.sleep(0.05) for _ in range(100))


@pytest.fixture(autouse=True)
def four_threads(monkeypatch):
    monkeypatch.setattr(threads.config, "NUMBA_NUM_THREADS", 4)


def test_helpers_join_a_call_then_sleep_then_wake_for_the_next():
    for _ in range(2):
        assert eventually(lambda: all_meet(4))
        assert eventually(lambda: not threads._mailbox_memory.any())


def test_a_limit_keeps_helpers_out_even_while_they_are_awake():
    assert eventually(lambda: all_meet(4))
    with threads.thread_limit(2):
        assert not all_meet(3, patience=10**4)


def test_callers_side_by_side_each_get_every_task_done_once():
    def work(tasks):
        program, arrived, _ = meeting(tasks, patience=0)
        for call in range(1, 1001):
            program.run(steps=3)
            assert arrived[0] == 3 * tasks * call

    with ThreadPoolExecutor(8) as callers:
        list(callers.map(work, range(2, 10)))
