"""Programs: phases of kernel calls, run for many steps with no Python in between."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from workbench._kernels.runtime import threads
from workbench._kernels.runtime.buffers import AddressTable, Scratch, address_of, allocate, zeros
from workbench._kernels.runtime.jit import Kernel
from workbench._kernels.runtime.runner import FINISHED, PLACES, Tables, counter_bytes, run_tables

_Record = TypeVar("_Record", bound=NamedTuple)

_SMALLEST_TASK = 2_000
"""The fewest cycles in a task. Claiming one costs about a hundred, and more when its cache line is on another core."""
_LARGE_TASK = 60_000
_MIN_CYCLES_FOR_HELPERS = 200_000


def task_count(cycles: float, most: int) -> int:
    """The number of tasks into which to split work whose result does not depend on the split.

    Small work gets one task for each thread. Large work gets up to six, so that a slow core's share can be stolen.
    """
    cores = threads.thread_count()
    if cores == 1:
        return 1
    rounds = min(6, max(1, int(cycles / cores / _LARGE_TASK)))
    return max(1, min(most, cores * rounds, int(cycles / _SMALLEST_TASK)))


class KernelCall:
    """A kernel with its arguments. It keeps alive every array whose address it passes, except those from `lend`.

    An argument that is itself a `KernelCall` stands for the address of that call's arguments.
    """

    def __init__(self, kernel: Kernel[_Record], arguments: _Record, tasks: int = 1, cycles: float = 0) -> None:
        self.kernel = kernel
        self.tasks = tasks
        self.cycles = cycles
        self.overwrites: list[tuple[Scratch, Scratch]] = []
        """Pairs of an output and an input of its size, whose memory it may take if nothing else reads that input."""
        self._record: Any = type(arguments)
        self._values: dict[str, Any] = arguments._asdict()
        self.fields = {name: position for position, name in enumerate(self._values)}
        self._owned: dict[str, NDArray[Any]] = {}
        self._packed: NDArray[np.int64] | None = None

    @classmethod
    def split(cls, kernel: Kernel[Any], arguments: Any, *, cycles: float, most: int) -> "KernelCall":
        """A call that takes about `cycles` cycles, split into at most `most` tasks."""
        return cls(kernel, arguments, task_count(cycles, most), cycles)

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def copy(self) -> "KernelCall":
        """A call with the same arguments, which can be changed apart from these."""
        return KernelCall(self.kernel, self._record(**self._values), self.tasks, self.cycles)

    def set(self, **values: Any) -> None:
        for name, value in values.items():
            position = self.fields[name]
            self._values[name] = value
            if self._packed is not None:
                self._packed[position] = self._as_number(name)

    def lend(self, arrays: dict[str, NDArray[Any]]) -> None:
        """Set array arguments for the next run alone. It is quicker than `set`, but the caller must keep them alive."""
        packed = self.packed()
        for name, array in arrays.items():
            packed[self.fields[name]] = address_of(array)

    def scratches(self) -> list[Scratch]:
        named = [value.scratch if isinstance(value, AddressTable) else value for value in self._values.values()]
        nested = [scratch for value in named if isinstance(value, KernelCall) for scratch in value.scratches()]
        return [value for value in named if isinstance(value, Scratch)] + nested

    def packed(self) -> NDArray[np.int64]:
        """The arguments as the kernel reads them: one int64 for each field."""
        if self._packed is None:
            self._packed = np.array([self._as_number(name) for name in self._values], np.int64)
        return self._packed

    def _as_number(self, name: str) -> int:
        value = self._values[name]
        self._owned.pop(name, None)
        if value is None:
            return 0
        if isinstance(value, Scratch | AddressTable):
            value = value.array
        elif isinstance(value, KernelCall):
            value = value.packed()
        if isinstance(value, np.ndarray):
            self._owned[name] = value
            return address_of(value)
        return int(value)


@dataclass(frozen=True)
class Phase:
    """Calls that do not depend on each other. With `when`, it runs only in the steps where that is true."""

    calls: Sequence[KernelCall]
    when: NDArray[np.bool_] | None = None


def _task_rows(calls: Sequence[KernelCall]) -> list[tuple[int, ...]]:
    """The tasks of a phase, placed so that a thread's share of the places is the same share of every call."""
    placed = []
    for index, call in enumerate(calls):
        kernel = call.kernel.address
        arguments = address_of(call.packed())
        for task in range(call.tasks):
            place = PLACES * (task * len(calls) + index + 1) // (call.tasks * len(calls)) - 1
            placed.append((place, kernel, arguments, task, call.tasks))
    return sorted(placed)


class Program:
    """Phases that run in order, as tables that the runner reads. Creating it allocates their scratch buffers."""

    def __init__(self, phases: Sequence[Phase]) -> None:
        self._phases = [phase for phase in phases if phase.calls]
        uses = [[scratch for call in phase.calls for scratch in call.scratches()] for phase in self._phases]
        allocate(uses, [phase.calls[0].overwrites if len(phase.calls) == 1 else [] for phase in self._phases])
        tasks: list[tuple[int, ...]] = []
        bounds = []
        for phase in self._phases:
            rows = _task_rows(phase.calls)
            bounds.append((len(tasks), len(rows), 0 if phase.when is None else address_of(phase.when)))
            tasks += rows
        self._bounds = np.array(bounds, np.int64)
        self._tasks = np.array(tasks, np.int64)
        self._most_tasks = max((count for _, count, _ in bounds), default=1)
        self._cycles = sum(call.cycles for phase in self._phases for call in phase.calls)
        self._counters = zeros(counter_bytes(len(tasks)), dtype=np.uint8)
        self._record = np.empty(len(Tables._fields), np.int64)
        counters = address_of(self._counters)
        self._address = address_of(self._record)
        tables = address_of(self._bounds), len(bounds), address_of(self._tasks), counters, len(self._counters)
        self._record[:] = Tables(run_tables.address, counters + FINISHED, self._address, *tables, *threads.MAILBOX)
        self._run_tables = run_tables.from_python

    def single_threaded(self) -> Callable[[], None]:
        """A function that runs one step without helpers, with the least overhead. It keeps the program alive."""
        step = partial(self._run_tables, self._address, False, 1, 1)
        vars(step)["program"] = self
        return step

    def run(self, steps: int = 1) -> None:
        """Run that many steps. Only one thread at a time may run a program."""
        workers = min(threads.thread_count(), self._most_tasks) if self._cycles * steps > _MIN_CYCLES_FOR_HELPERS else 1
        if workers > 1:
            threads.wake(workers - 1)
        self._run_tables(self._address, False, workers, steps)
