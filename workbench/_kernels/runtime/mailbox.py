"""The mailbox in which a caller posts jobs for the helper threads, which poll it without the GIL.

A helper that has finished keeps polling for a fraction of a millisecond, since the next call often follows at once, and
waking a thread takes as long as pooling several megabytes.
"""

from typing import NamedTuple

from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import (
    Address,
    atomic_add,
    atomic_read,
    atomic_replace,
    call_address,
    call_without_arguments,
    int64s,
    pause,
)

COUNTER_SPACING = 128
"""The bytes between counters that different threads write."""
POLLING = 0
_SLOTS = COUNTER_SPACING
_SPINS_BEFORE_YIELDING = 600
_SPINS_BEFORE_SLEEPING = 1000


class Mailbox(NamedTuple):
    memory: Address  # int64: the number of helpers polling, and COUNTER_SPACING later the slots, each 0 or a job
    slots: int
    yield_cpu: int  # the system's function that yields the core


def mailbox_bytes(slots: int) -> int:
    return _SLOTS + 8 * slots


@inlined
def spin(spins: int, yield_cpu: int) -> int:
    """Wait for a moment in a spin loop, and return the new count of spins."""
    if spins < _SPINS_BEFORE_YIELDING:
        pause()
    else:
        call_without_arguments(yield_cpu)
    return spins + 1


@inlined
def _replace(memory: int, slots: int, old: int, new: int, most: int) -> int:
    """Replace `old` by `new` in at most `most` slots, and return in how many."""
    replaced = 0
    for slot in range(memory + _SLOTS, memory + _SLOTS + 8 * slots, 8):
        if replaced < most and atomic_read(slot) == old:
            replaced += atomic_replace(slot, old, new)
    return replaced


@inlined
def post_job(memory: int, slots: int, job: int, helpers: int) -> int:
    """Post a job for that many helpers, as far as there are free slots, and return for how many.

    A job is the address of a kernel's arguments, which begin with that kernel's own address and that of a counter. A
    helper calls it as task 1, and then adds 1 to the counter, its last touch of the caller's memory.
    """
    return _replace(memory, slots, 0, job, helpers)


@inlined
def cancel_job(memory: int, slots: int, job: int) -> int:
    """Remove the copies of a job that no helper has taken, and return their number."""
    return _replace(memory, slots, job, 0, slots)


@Kernel
def poll_jobs(arguments: Pointer[Mailbox], task: int, tasks: int, step: int) -> None:
    """Take and run jobs until none has come for a while."""
    mailbox = arguments[0]
    spins = 0
    atomic_add(mailbox.memory + POLLING, 1)
    while spins < _SPINS_BEFORE_SLEEPING:
        for slot in range(mailbox.memory + _SLOTS, mailbox.memory + _SLOTS + 8 * mailbox.slots, 8):
            job = atomic_read(slot)
            if job and atomic_replace(slot, job, 0):
                atomic_add(mailbox.memory + POLLING, -1)
                call_address(int64s(job)[0], job, 1, 0, 0)
                atomic_add(mailbox.memory + POLLING, 1)
                atomic_add(int64s(job)[1], 1)
                spins = 0
        spins = spin(spins, mailbox.yield_cpu)
    atomic_add(mailbox.memory + POLLING, -1)
