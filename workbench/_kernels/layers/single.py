"""Kernels for one sample, which lies in a plain channels-last array. The vector runs along the channels.

Sums take their terms in the order that the kernels on tiles do, and so give the same bits. Every array is padded
by a vector beyond its end.
"""

from typing import NamedTuple

import numpy as np

from workbench._kernels.runtime.jit import Kernel, Pointer, inlined_by_size
from workbench._kernels.runtime.memory import Address, floats, int32s, int64s, opaque, prefetch, stack_space, uint8s
from workbench._kernels.runtime.processor import REGISTER
from workbench._kernels.simd.compress import COMPRESS_LANES, append_nonzeros
from workbench._kernels.simd.functions import clamp_min, relu_floor
from workbench._kernels.simd.shuffles import any_lane, load_each
from workbench._kernels.simd.vectors import full, lane_indices, load, multiply_add, store, where

WIDE = 64
"""The outputs in a block of a dense matrix."""
NARROW = 16
"""The outputs in each of the blocks that hold its remaining rows."""
SLICE = 8
"""The rows of a sparse matrix that share a vector."""
MOST_TERMS = 8192
"""The most terms in one sum. A longer sum is made of several, or it would drift."""
_WIDTH = 16
_AHEAD = COMPRESS_LANES - 1
_BYTES = 4 * REGISTER


class Bytes(NamedTuple):
    """The arguments of out = x / 255, for bytes."""

    size: int
    x: Address
    out: Address
    flags: Address  # as in `Finite`


@Kernel
def from_bytes(arguments: Pointer[Bytes], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    int32s(op.flags)[0] = 0
    for index in range(op.size):
        floats(op.out)[index] = np.float32(uint8s(op.x)[index]) / np.float32(255)


NOT_FINITE = 1
REACHES_TWO = 2


class Finite(NamedTuple):
    """The arguments of `check_finite`."""

    size: int
    x: Address
    flags: Address  # one int32, which gets NOT_FINITE and REACHES_TWO if any value of x is so


@Kernel
def check_finite(arguments: Pointer[Finite], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    zeros = full(0.0, _WIDTH)
    maximum = zeros
    for at in range(0, 4 * op.size, 4 * _WIDTH):
        x = load(op.x + at, _WIDTH)
        zeros = multiply_add(x, 0.0, zeros)
        maximum = where(x > maximum, x, maximum)
    int32s(op.flags)[0] = NOT_FINITE * any_lane(zeros != 0.0) + REACHES_TWO * any_lane(maximum > 1.999)


class Runs(NamedTuple):
    """The arguments of `copy_runs`, which copies contiguous ranges of floats."""

    run_count: int
    runs: Address  # int32 (run, 3): the first float in `out`, the first in x, and how many
    x: Address
    out: Address


@Kernel
def copy_runs(arguments: Pointer[Runs], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    for index in range(op.run_count):
        run = int32s(op.runs + 12 * index)
        out = op.out + 4 * run[0]
        x = op.x + 4 * run[1]
        size = 4 * run[2]
        at = 0
        if size >= _BYTES:
            while at < size - _BYTES:
                store(out + at, load(x + at, REGISTER))
                at = opaque(at + _BYTES)
            store(out + size - _BYTES, load(x + size - _BYTES, REGISTER))
        else:
            while at != size:
                floats(out + at)[0] = floats(x + at)[0]
                at = opaque(at + 4)


class Affine(NamedTuple):
    """The arguments of out = (x - centres) * gains + shifts. Those repeat after `period` floats, a multiple of 16."""

    size: int
    period: int
    x: Address
    gains: Address
    out: Address
    centres: Address = None
    shifts: Address = None
    is_prelu: int = False  # leave positive values as they are
    fuse_relu: int = False


@Kernel
def affine(arguments: Pointer[Affine], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    channel_at = 0
    zero = full(0.0, _WIDTH)
    floor = relu_floor(op.fuse_relu != 0)
    for at in range(0, 4 * op.size, 4 * _WIDTH):
        x = load(op.x + at, _WIDTH)
        centre = load(op.centres + channel_at, _WIDTH) if op.centres else zero
        gain = load(op.gains + channel_at, _WIDTH)
        shift = load(op.shifts + channel_at, _WIDTH) if op.shifts else zero
        y = multiply_add(x - centre, gain, shift)
        store(op.out + at, clamp_min(where(x > 0.0, x, y) if op.is_prelu else y, floor))
        channel_at = channel_at + 4 * _WIDTH if channel_at + 4 * _WIDTH != 4 * op.period else 0


class DenseGemv(NamedTuple):
    """The arguments of `dense_gemv`. It reads only the columns of nonzero inputs, half or fewer behind a ReLU."""

    rows: int  # a multiple of NARROW
    columns: int
    x: Address
    weights: Address  # blocks of WIDE rows and then of NARROW ones, each as (column, row)
    bias: Address
    compress_table: Address
    scratch: Address  # space for two lists of the columns
    out: Address
    fuse_relu: int = False


@inlined_by_size
def _microkernel(op: DenseGemv, row: int, end: int, gap: int, floor: float, width: int) -> None:
    """Multiply one block of rows by the list of nonzero inputs."""
    weights = op.weights + 4 * row * op.columns
    k = op.scratch
    total = full(0.0, width)
    sums = load(op.bias + 4 * row, width)
    while k != end:
        stop = min(end, k + 4 * MOST_TERMS)
        while k != stop:
            for line in range(0, 4 * width, 64):  # No prefetcher foresees which columns are skipped.
                prefetch(weights + int32s(k + gap)[_AHEAD] * (4 * width) + line)
            sums = multiply_add(floats(k)[0], load(weights + int32s(k + gap)[0] * (4 * width), width), sums)
            k = opaque(k + 4)
        total = total + sums
        sums = full(0.0, width)
    store(op.out + 4 * row, clamp_min(total + sums, floor))


@Kernel
def dense_gemv(arguments: Pointer[DenseGemv], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    end = op.scratch
    gap = 4 * (op.columns + COMPRESS_LANES)
    floor = relu_floor(op.fuse_relu != 0)
    for first in range(0, op.columns, COMPRESS_LANES):
        columns = lane_indices(COMPRESS_LANES) + first
        values = where(columns < op.columns, load(op.x + 4 * first, COMPRESS_LANES), 0.0)
        end = append_nonzeros(op.compress_table, values, columns, end, gap)
    for row in range(0, op.rows - WIDE + 1, WIDE):
        _microkernel(op, row, end, gap, floor, WIDE)
    for row in range(op.rows - op.rows % WIDE, op.rows, NARROW):
        _microkernel(op, row, end, gap, floor, NARROW)


class SparseGemv(NamedTuple):
    """The arguments of `sparse_gemv`, in sliced ELLPACK: rows of like lengths share a slice, padded with zeros."""

    slices: int
    starts: Address  # int64: where each slice's entries begin
    row_of: Address  # int32 (slice, SLICE)
    bias: Address  # likewise
    weights: Address  # (entry, SLICE)
    column_of: Address  # int32 likewise
    x: Address
    out: Address
    fuse_relu: int = False


@Kernel
def sparse_gemv(arguments: Pointer[SparseGemv], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    results = stack_space(SLICE)
    floor = relu_floor(op.fuse_relu != 0)
    for index in range(op.slices):
        sums = load(op.bias + 4 * SLICE * index, SLICE)
        at = 4 * SLICE * int64s(op.starts)[index]
        end = 4 * SLICE * int64s(op.starts)[index + 1]
        while at != end:
            sums = multiply_add(load(op.weights + at, SLICE), load_each(op.x, op.column_of + at, SLICE), sums)
            at = opaque(at + 4 * SLICE)
        store(results, clamp_min(sums, floor))
        for lane in range(SLICE):
            floats(op.out)[int32s(op.row_of)[SLICE * index + lane]] = floats(results)[lane]
