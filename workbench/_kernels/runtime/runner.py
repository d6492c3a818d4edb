"""The kernel that runs a program's tables of kernel calls, on every thread that joins in.

A thread takes its own share of a phase's tasks, which keeps a tile in one core's cache from layer to layer, and then
steals those that the others have not begun. A phase ends when its tasks are done, not when all threads arrive, so a
thread that starts late or loses its core between tasks holds nobody up, and one thread alone can do everything.
"""

from typing import NamedTuple

from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.mailbox import COUNTER_SPACING, cancel_job, post_job, spin
from workbench._kernels.runtime.memory import (
    Address,
    atomic_add,
    atomic_max,
    atomic_read,
    call_address,
    int64s,
    split_range,
    uint8s,
)

_DONE = 0
_JOINED = COUNTER_SPACING
FINISHED = 2 * COUNTER_SPACING
_CLAIMS = 3 * COUNTER_SPACING
_THREADS = _JOINED + 8
_STEPS = _JOINED + 16
_SPINS_BEFORE_STEALING = 150
_TASK_BYTES = 40
PLACES = 2**40
"""A phase's tasks are spread over so many places, of which each thread has an equal range."""


def counter_bytes(tasks: int) -> int:
    return _CLAIMS + COUNTER_SPACING * tasks


class Tables(NamedTuple):
    """The runner's arguments. They begin like a job, so that they can be posted, and end with the mailbox's fields."""

    kernel: int
    finished: Address  # the counter of the helpers that have finished
    own_address: Address
    phases: Address  # int64 (phase, 3): first task, tasks, and 0 or the address of its flag for each step
    phase_count: int
    tasks: Address  # int64 (task, 5): place, kernel, its arguments, task, tasks
    counters: Address
    counter_bytes: int
    mailbox: Address
    slots: int
    yield_cpu: int


@inlined
def _try_task(op: Tables, first_task: int, task: int, phase_end: int, step: int) -> bool:
    """Run a task unless another thread has claimed it, and return whether this thread ran it.

    `phase_end`, the number of tasks that are done when this phase ends, also marks a task as claimed in this phase.
    """
    claim = op.counters + _CLAIMS + COUNTER_SPACING * (first_task + task)
    if atomic_read(claim) >= phase_end or atomic_max(claim, phase_end) >= phase_end:
        return False
    row = int64s(op.tasks + _TASK_BYTES * (first_task + task))
    call_address(row[1], row[2], row[3], row[4], step)
    return True


@inlined
def _tasks_before(op: Tables, first_task: int, count: int, place: int) -> int:
    low = 0
    high = count
    while low < high:
        middle = (low + high) // 2
        if int64s(op.tasks + _TASK_BYTES * (first_task + middle))[0] < place:
            low = middle + 1
        else:
            high = middle
    return low


@inlined
def _run_phase(op: Tables, first_task: int, count: int, phase_end: int, places: tuple[int, int], step: int) -> None:
    start = _tasks_before(op, first_task, count, places[0])
    stop = _tasks_before(op, first_task, count, places[1])
    done = 0
    for task in range(start, stop):
        done += _try_task(op, first_task, task, phase_end, step)
    if done and atomic_add(op.counters + _DONE, done) + done == phase_end:
        return
    spins = 0
    while atomic_read(op.counters + _DONE) < phase_end:
        # Looking at another thread's claims takes their cache lines from it, so first give it a moment.
        if spins == _SPINS_BEFORE_STEALING:
            for attempt in range(count - (stop - start)):
                # From the far end, which their owner reaches last.
                if _try_task(op, first_task, (start - 1 - attempt + count) % count, phase_end, step):
                    atomic_add(op.counters + _DONE, 1)
        spins = spin(spins, op.yield_cpu)


@Kernel
def run_tables(arguments: Pointer[Tables], is_helper: int, threads: int, steps: int) -> None:
    """Run a program. When the caller's call returns, no other thread will touch the tables or their arrays again."""
    op = arguments[0]
    thread = posted = phase_end = 0
    if is_helper:
        thread = atomic_add(op.counters + _JOINED, 1) + 1
        threads = int64s(op.counters + _THREADS)[0]
        steps = int64s(op.counters + _STEPS)[0]
    else:
        for line in range(0, op.counter_bytes, COUNTER_SPACING):
            int64s(op.counters + line)[0] = 0
        int64s(op.counters + _THREADS)[0] = threads
        int64s(op.counters + _STEPS)[0] = steps
        if threads > 1:
            posted = post_job(op.mailbox, op.slots, op.own_address, threads - 1)
    places = split_range(PLACES, threads - 1 - thread, threads)  # A lone task falls to the caller.
    for step in range(steps):
        for index in range(op.phase_count):
            phase = int64s(op.phases + 24 * index)
            if phase[2] == 0 or uint8s(phase[2])[step]:
                phase_end += phase[1]
                if atomic_read(op.counters + _DONE) < phase_end:
                    _run_phase(op, phase[0], phase[1], phase_end, places, step)
    if posted:
        accepted = posted - cancel_job(op.mailbox, op.slots, op.own_address)
        spins = 0
        while atomic_read(op.finished) < accepted:
            spins = spin(spins, op.yield_cpu)
