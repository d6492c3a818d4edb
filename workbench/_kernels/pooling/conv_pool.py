"""A convolution fused with the max pool behind it, so that the large array between them is never written."""

from typing import NamedTuple

from workbench._kernels.matmul.arguments import Matmul
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import (
    Address,
    call_address,
    int32s,
    int64s,
    opaque,
    split_range,
    stack_space,
)
from workbench._kernels.runtime.processor import REGISTER, ROW_BYTES
from workbench._kernels.simd.functions import clamp_min, relu_floor
from workbench._kernels.simd.shuffles import any_lane, folded
from workbench._kernels.simd.vectors import (
    Vector,
    full_ints,
    load,
    store,
    where,
)

_MATMUL_FIELDS = len(Matmul._fields)
_INDIRECTION, _TAPS, _Y, _PANEL_RANGES = map(Matmul._fields.index, ("indirection", "taps", "y", "panel_ranges"))
_PART = 2 * REGISTER


class ConvMaxPool(NamedTuple):
    """The arguments of `conv_max_pool`. A task is a range of (tile, window) pairs."""

    kernel: int
    matmul: Address  # that kernel's arguments, for one site
    tiles: int
    positions: int  # before the pool
    rows: int
    windows: int
    starts: Address  # int64 and int32, as for a pool
    members: Address
    argmax_codes: Address  # int32 for each member: what `indices` gets if it is the argmax, or -1 if the ReLU is off
    scratch: Address
    scratch_bytes: int  # for each task: the rows of one window
    fuse_relu: int
    out: Address
    indices: Address = None


@inlined
def _maximum(values: int, pixel: int, argmax_codes: int, end: int) -> tuple[Vector, Vector]:
    """A window's maximum and argmax. As in a plain pool, only a sum that is NaN starts a search for a NaN."""
    best = load(values, _PART)
    argmax = full_ints(int32s(argmax_codes)[0], _PART)
    sums = folded(best)
    at = values + pixel
    code = argmax_codes + 4
    while code != end:
        value = load(at, _PART)
        is_greater = value > best
        best = where(is_greater, value, best)
        argmax = where(is_greater, int32s(code)[0], argmax)
        sums = sums + folded(value)
        at = at + pixel
        code = opaque(code + 4)
    if any_lane(sums != sums):
        while argmax_codes != end:
            value = load(values, _PART)
            best = where(value != value, value, best)
            values = values + pixel
            argmax_codes = opaque(argmax_codes + 4)
    return best, argmax


@Kernel
def conv_max_pool(arguments: Pointer[ConvMaxPool], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    site_arguments = stack_space(_MATMUL_FIELDS)
    shared = int64s(op.matmul)
    fields = int64s(site_arguments)
    for index in range(_MATMUL_FIELDS):
        fields[index] = shared[index]
    scratch = op.scratch + task * op.scratch_bytes
    pixel = op.rows * ROW_BYTES
    floor = relu_floor(op.fuse_relu != 0)
    first, last = split_range(op.tiles * op.windows, task, tasks)
    for output in range(first, last):
        tile = output // op.windows
        window = output % op.windows
        start = int64s(op.starts)[window]
        stop = int64s(op.starts)[window + 1]
        for k in range(start, stop):
            position = int32s(op.members)[k]
            fields[_INDIRECTION] = shared[_INDIRECTION] + 8 * (tile * op.positions + position) * shared[_TAPS]
            fields[_Y] = scratch + (k - start) * pixel
            fields[_PANEL_RANGES] = shared[_PANEL_RANGES] + 12 * position
            call_address(op.kernel, site_arguments, 0, 1, step)
        for at in range(0, pixel, 4 * _PART):
            best, argmax = _maximum(scratch + at, pixel, op.argmax_codes + 4 * start, op.argmax_codes + 4 * stop)
            store(op.out + output * pixel + at, clamp_min(best, floor))
            if op.indices:
                store(op.indices + output * pixel + at, where(best > 0.0, argmax, -1) if op.fuse_relu else argmax)
