"""Runs several kernels on one small part of a batch after another, so that what they hand on stays in the cache."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._kernels.runtime.buffers import Scratch
from workbench._kernels.runtime.jit import Kernel, Pointer
from workbench._kernels.runtime.memory import Address, call_address, int64s
from workbench._kernels.runtime.program import KernelCall


class Bands(NamedTuple):
    """The arguments of `run_bands`. A task is a range of bands."""

    starts: Address  # int64: the first band of each task, and the end of the last
    stages: int
    kernels: Address  # int64 (stage, 2): its kernel, and the bytes from a row's start to its arguments
    table: Address  # for each band, a row with the arguments of every stage
    row_bytes: int


@Kernel
def run_bands(arguments: Pointer[Bands], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    kernels = int64s(op.kernels)
    for band in range(int64s(op.starts)[task], int64s(op.starts)[task + 1]):
        row = op.table + band * op.row_bytes
        for stage in range(op.stages):
            call_address(kernels[2 * stage], row + kernels[2 * stage + 1], 0, 1, step)


class BandedCall(KernelCall):
    """Calls that run in turn on each band. Each comes with the numbers that every band adds to its arguments."""

    def __init__(
        self, stages: Sequence[tuple[KernelCall, Mapping[str, NDArray[np.int64]]]], starts: NDArray[np.int64]
    ) -> None:
        self.stages = [call for call, _ in stages]
        firsts = np.cumsum([0, *(len(call.fields) for call in self.stages)])
        self._table = np.zeros((starts[-1], firsts[-1]), np.int64)
        for (call, added), first in zip(stages, firsts, strict=False):
            for name, numbers in added.items():
                self._table[:, first + call.fields[name]] = numbers
        kernels = np.column_stack([[call.kernel.address for call in self.stages], 8 * firsts[:-1]])
        arguments = Bands(starts, len(stages), kernels, self._table, self._table[0].nbytes)
        super().__init__(run_bands, arguments, len(starts) - 1, sum(call.cycles for call in self.stages))

    def scratches(self) -> list[Scratch]:
        return [scratch for call in self.stages for scratch in call.scratches()]

    def packed(self) -> NDArray[np.int64]:
        if self._packed is None:
            self._table += np.concatenate([call.packed() for call in self.stages])
        return super().packed()
