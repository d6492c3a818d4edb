"""Runs several kernels on one small part of a batch after another, so that what they hand on stays in the cache.

Each task has one copy of the kernels' arguments, and changes in it only those that differ from band to band. Before the
arguments lie the *streams*: the memory that the next band needs, which the kernels prefetch as they multiply.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._kernels.runtime.buffers import Scratch, address_of, zeros
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.mailbox import COUNTER_SPACING
from workbench._kernels.runtime.memory import Address, call_address, int64s, opaque, prefetch, prefetch_row
from workbench._kernels.runtime.processor import ROW_BYTES
from workbench._kernels.runtime.program import KernelCall

_Numbers = NDArray[np.int64]
_NEXT, _END, _SHARE = range(3)
_STREAM_WORDS = 3


class Stream(NamedTuple):
    """For each band, the bytes of a buffer to prefetch, and how many of them in one call of `prefetch_ahead`."""

    scratch: Scratch
    starts: _Numbers
    ends: _Numbers
    shares: _Numbers


@inlined
def prefetch_ahead(streams: int) -> None:
    """Prefetch the next share of each stream. A kernel gets their address, or 0, as its argument `ahead`."""
    while streams and int64s(streams)[_SHARE]:
        stream = int64s(streams)
        row = stream[_NEXT]
        stop = stream[_NEXT] = min(row + stream[_SHARE], stream[_END])
        row += -row % ROW_BYTES  # Whole rows take fewer instructions, and the next phase then runs faster too.
        while row < stop:
            prefetch_row(row)
            row = opaque(row + ROW_BYTES)
        streams += 8 * _STREAM_WORDS


class Bands(NamedTuple):
    """The arguments of `run_bands`. A task is a range of bands."""

    starts: Address  # int64: the first band of each task, and the end of the last
    words: Address  # int64 for each task: the streams, and the arguments of every stage
    task_bytes: int
    table: Address  # int64 (band, column)
    row_bytes: int
    changes: Address  # int64 (change, 3): the index of a word, and the number and the column whose sum it is
    change_count: int
    stages: Address  # int64 (stage, 2): its kernel, and the index of its arguments
    stage_count: int


@Kernel
def run_bands(arguments: Pointer[Bands], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    words = op.words + task * op.task_bytes
    for band in range(int64s(op.starts)[task], int64s(op.starts)[task + 1]):
        row = op.table + band * op.row_bytes
        for line in range(0, op.row_bytes, 64):
            prefetch(row + 2 * op.row_bytes + line)
        for index in range(op.change_count):
            change = int64s(opaque(op.changes + 24 * index))
            int64s(words)[change[0]] = change[1] + int64s(row)[change[2]]
        for index in range(op.stage_count):
            stage = int64s(op.stages + 16 * index)
            call_address(stage[0], words + 8 * stage[1], 0, 1, step)


class BandedCall(KernelCall):
    """Calls that run in turn on each band. Each comes with the numbers that every band adds to its arguments."""

    def __init__(
        self, stages: Sequence[tuple[KernelCall, Mapping[str, _Numbers]]], streams: Sequence[Stream], starts: _Numbers
    ) -> None:
        self.stages = [call for call, _ in stages]
        self.streams = streams
        self._firsts = np.cumsum([_STREAM_WORDS * (len(streams) + 1), *(len(call.fields) for call in self.stages)])
        added = dict(enumerate(numbers for stream in streams for numbers in stream[1:]))
        rows = []
        for (call, changed), first in zip(stages, self._firsts, strict=False):
            added |= {first + call.fields[name]: numbers for name, numbers in changed.items()}
            rows.append((call.kernel.address, first))
        columns = {numbers.tobytes(): numbers for numbers in added.values()}
        column_of = {key: index for index, key in enumerate(columns)}
        table = np.column_stack([*columns.values()]).astype(np.int64)
        self._changes = np.array([(word, 0, column_of[numbers.tobytes()]) for word, numbers in added.items()], np.int64)
        tasks = len(starts) - 1
        self._words = zeros(tasks, self._firsts[-1] + COUNTER_SPACING // 8, dtype=np.int64)
        arguments = Bands(
            *(starts, self._words, self._words[0].nbytes, table, table[0].nbytes),
            *(self._changes, len(added), np.array(rows, np.int64), len(rows)),
        )
        super().__init__(run_bands, arguments, tasks, sum(call.cycles for call in self.stages))

    def scratches(self) -> list[Scratch]:
        return [scratch for call in self.stages for scratch in call.scratches()]

    def packed(self) -> _Numbers:
        if self._packed is None:
            addresses = [address_of(stream.scratch.array) for stream in self.streams]
            streams = np.outer([*addresses, 0], [1, 1, 0]).ravel()
            words = np.concatenate([streams, *(call.packed() for call in self.stages)])
            self._words[:, : len(words)] = words
            self._changes[:, 1] = words[self._changes[:, 0]]
            for call, first in zip(self.stages, self._firsts, strict=False):
                if self.streams and "ahead" in call.fields:
                    self._words[:, first + call.fields["ahead"]] = [address_of(own) for own in self._words]
        return super().packed()
