"""A convolution fused with the max pool behind it, so that the large array between them is never written."""

from typing import NamedTuple

from workbench._kernels.matmul.linear import Product
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import (
    Address,
    call_address,
    int32s,
    int64s,
    opaque,
    share,
    stack_space,
)
from workbench._kernels.runtime.processor import REGISTER, ROW_BYTES
from workbench._kernels.simd.functions import at_least, floor_of
from workbench._kernels.simd.shuffles import any_lane, folded
from workbench._kernels.simd.vectors import (
    Vector,
    full_ints,
    load,
    store,
    where,
)

_PRODUCT_FIELDS = len(Product._fields)
_SOURCES, _TAPS, _Y, _ROUTES = map(Product._fields.index, ("sources", "taps", "y", "routes"))
_PART = 2 * REGISTER


class PooledProduct(NamedTuple):
    """The arguments of `conv_max_pool`. A task is a range of (tile, window) pairs."""

    kernel: int
    product: Address  # that kernel's arguments, for one site
    tiles: int
    positions: int  # before the pool
    rows: int
    windows: int
    starts: Address  # int64 and int32, as for a pool
    members: Address
    marks: Address  # int32 for each member: what `indices` gets if it is the argmax, or -1 if the ReLU is off
    scratch: Address
    scratch_bytes: int  # for each task: the rows of one window
    rectify: int
    out: Address
    indices: Address = None


@inlined
def _maximum(values: int, pixel: int, marks: int, end: int) -> tuple[Vector, Vector]:
    """A window's maximum and argmax. As in a plain pool, only a sum that is NaN starts a search for a NaN."""
    best = load(values, _PART)
    winner = full_ints(int32s(marks)[0], _PART)
    sums = folded(best)
    at = values + pixel
    mark = marks + 4
    while mark != end:
        value = load(at, _PART)
        is_greater = value > best
        best = where(is_greater, value, best)
        winner = where(is_greater, int32s(mark)[0], winner)
        sums = sums + folded(value)
        at = at + pixel
        mark = opaque(mark + 4)
    if any_lane(sums != sums):
        while marks != end:
            value = load(values, _PART)
            best = where(value != value, value, best)
            values = values + pixel
            marks = opaque(marks + 4)
    return best, winner


@Kernel
def pooled_product(arguments: Pointer[PooledProduct], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    own = stack_space(_PRODUCT_FIELDS)
    shared = int64s(op.product)
    fields = int64s(own)
    for index in range(_PRODUCT_FIELDS):
        fields[index] = shared[index]
    scratch = op.scratch + task * op.scratch_bytes
    pixel = op.rows * ROW_BYTES
    floor = floor_of(op.rectify != 0)
    first, last = share(op.tiles * op.windows, task, tasks)
    for place in range(first, last):
        tile = place // op.windows
        window = place % op.windows
        start = int64s(op.starts)[window]
        stop = int64s(op.starts)[window + 1]
        for k in range(start, stop):
            position = int32s(op.members)[k]
            fields[_SOURCES] = shared[_SOURCES] + 8 * (tile * op.positions + position) * shared[_TAPS]
            fields[_Y] = scratch + (k - start) * pixel
            fields[_ROUTES] = shared[_ROUTES] + 12 * position
            call_address(op.kernel, own, 0, 1, step)
        for at in range(0, pixel, 4 * _PART):
            best, winner = _maximum(scratch + at, pixel, op.marks + 4 * start, op.marks + 4 * stop)
            store(op.out + place * pixel + at, at_least(best, floor))
            if op.indices:
                store(op.indices + place * pixel + at, where(best > 0.0, winner, -1) if op.rectify else winner)
