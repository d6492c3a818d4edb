"""Keeps packed weights in step with their mask.

A pruned entry first becomes a zero whose `flat` is -1, which changes no sum. Sparse layouts close those gaps once
there are enough, so a cut at every step does not move every weight at every step.
"""

from typing import NamedTuple

from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import Address, floats, int32s, int64s, split_range, uint8s

_ENTRIES_PER_GAP = 64


class Repack(NamedTuple):
    """The arguments of `repack`, for one matrix."""

    mask: Address
    counts: Address  # int64: entries, weights alive, and weights alive when the mask was last read
    flat: Address
    values: Address
    first_moment: Address
    second_moment: Address
    min_alive: int  # with fewer weights alive, the matrix needs another layout
    enabled: Address  # bool (2, steps): which steps cut, and which train
    steps: int
    # Sparse only
    starts: Address = None
    segments: int = 0
    tap_of: Address = None
    offset_of: Address = None
    moved_to: Address = None  # int32 for each entry
    # The transposed copy, if there is one
    back_starts: Address = None
    back_segments: int = 0
    back_tap_of: Address = None
    back_offset_of: Address = None
    back_entry_of: Address = None


@inlined
def _zero_pruned(op: Repack) -> None:
    flat = int32s(op.flat)
    for k in range(int64s(op.counts)[0]):
        if (flat[k] >= 0) & (uint8s(op.mask)[max(flat[k], 0)] == 0):
            flat[k] = -1
            floats(op.values)[k] = floats(op.first_moment)[k] = floats(op.second_moment)[k] = 0.0


@inlined
def _move(address: int, to: int, origin: int) -> None:
    int32s(address)[to] = int32s(address)[origin]


@inlined
def _drop_pruned(op: Repack) -> None:
    starts = int32s(op.starts)
    kept = 0
    start = 0
    for segment in range(op.segments):
        stop = starts[segment + 1]
        for k in range(start, stop):
            is_live = int32s(op.flat)[k] >= 0
            _move(op.flat, kept, k)
            _move(op.values, kept, k)
            _move(op.first_moment, kept, k)
            _move(op.second_moment, kept, k)
            _move(op.tap_of, kept, k)
            _move(op.offset_of, kept, k)
            int32s(op.moved_to)[k] = kept if is_live else -1
            kept += is_live
        starts[segment + 1] = kept
        start = stop
    for k in range(kept, start):
        int32s(op.flat)[k] = -1
    int64s(op.counts)[0] = kept


@inlined
def _drop_from_transposed(op: Repack) -> None:
    starts = int32s(op.back_starts)
    kept = 0
    start = 0
    for segment in range(op.back_segments):
        stop = starts[segment + 1]
        for k in range(start, stop):
            entry = int32s(op.back_entry_of)[kept] = int32s(op.moved_to)[int32s(op.back_entry_of)[k]]
            _move(op.back_tap_of, kept, k)
            _move(op.back_offset_of, kept, k)
            kept += entry >= 0
        starts[segment + 1] = kept
        start = stop


@Kernel
def repack(arguments: Pointer[Repack], task: int, tasks: int, step: int) -> None:
    """Zero the newly pruned entries, and close the gaps if there are many.

    The order of the entries is kept, so every sum is what packing the new mask afresh would give.
    """
    op = arguments[0]
    counts = int64s(op.counts)
    if counts[1] != counts[2]:
        counts[2] = counts[1]
        _zero_pruned(op)
    if op.starts and (counts[0] - counts[1]) * _ENTRIES_PER_GAP > counts[0]:
        _drop_pruned(op)
        _drop_from_transposed(op)
    if counts[1] < op.min_alive:
        # Python chooses the new layout: switch off everything after this phase.
        for later in range(step, op.steps):
            uint8s(op.enabled)[op.steps + later] = 0
        for later in range(step + 1, op.steps):
            uint8s(op.enabled)[later] = 0


class Transpose(NamedTuple):
    """The arguments of `transpose_values`, which refreshes a sparse matrix's transposed copy."""

    values: Address
    entry_of: Address
    counts: Address
    out: Address


@Kernel
def transpose_values(arguments: Pointer[Transpose], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    first, last = split_range(int64s(op.counts)[0], task, tasks)
    for k in range(first, last):
        floats(op.out)[k] = floats(op.values)[int32s(op.entry_of)[k]]
