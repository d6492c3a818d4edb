"""Pooling of (item, position, width) arrays, for any rank: the windows come as lists of positions.

An item is a sample whose width is its channels, or a tile whose width is 64 times that. A task is a range of (item,
output position) pairs. The loop is compiled for each `Variant`, since at a few nanoseconds a pixel every branch left
inside it shows.
"""

from functools import cache
from typing import NamedTuple

from workbench._kernels.runtime.jit import Kernel, Pointer, inlined, inlined_by_size
from workbench._kernels.runtime.memory import Address, atomic_add, floats, int32s, int64s, opaque, prefetch, split_range
from workbench._kernels.simd.pixels import load_first, padded, pick_pixels, store_first
from workbench._kernels.simd.shuffles import any_lane, folded, reduce_sum
from workbench._kernels.simd.vectors import (
    Vector,
    bits_as_floats,
    bits_as_ints,
    full,
    full_ints,
    lane_indices,
    load,
    multiply_add,
    store,
    where,
)

MAXIMA, MAXIMA_AND_INDICES, SUMS, MAX_GRADIENT = range(4)
"""The operations. SUMS is an average or, given the windows that read each position, the gradient of an average."""

WIDEST = 64
_STREAMS = 4
_FEW_MEMBERS = 9
_INPUT_AHEAD = 8192
"""The bytes to prefetch ahead in the input. Only maxima gain from it, by up to a third."""
_OUTPUT_AHEAD = 2048
"""The bytes to prefetch ahead in the output. Gradients gain a sixth from it."""


class Pooling(NamedTuple):
    """The arguments of every pooling kernel."""

    x: Address
    x_positions: int
    out: Address
    out_positions: int
    items: int
    width: int
    starts: Address = None  # int64: out position p reads members[starts[p] : starts[p + 1]]
    members: Address = None  # int32
    weights: Address = None  # float32 for each member
    indices: Address = None  # int32, shaped like the pool's output
    relu_output: Address = None  # the pool's output: no gradient flows where it is not positive
    routed: Address = None  # one int64, which counts the gradients that reached their argmax
    targets: Address = None  # int32, if this call writes only some of `pixels`: the first of each out position
    pixels: int = 0
    uncached: int = False  # x is too large for the cache, and windows share little of it


class Variant(NamedTuple):
    """A variant of the pooling kernel, which says how its vectors cover the pixels."""

    lanes: int
    """The floats of one pixel in a vector."""
    whole: bool = False
    """Whether a vector holds a whole pixel. If not, vectors cover the width, the last overlapping the one before."""
    block: int = 1
    """The whole pixels written at once, which then count as one position, with the members of the first."""
    stride: int = 1
    repeat: int = 1
    """Pixel j of a block reads the positions `j // repeat * stride` after those members."""

    @property
    def read(self) -> int:
        """The floats from the first pixel that a member stands for to the last."""
        return self.lanes * ((self.block - 1) // self.repeat * self.stride + 1)


@inlined
def _prefetch(address: int, count: int) -> None:
    for line in range(0, 4 * count - 63, 64):
        prefetch(address + line)


@inlined_by_size
def _maximum(op: Pooling, x: int, pixel: int, k: int, stop: int, count: int, size: int) -> tuple[Vector, Vector]:
    """A window's maximum and argmax.

    If the values' sum is NaN, a second loop looks for a NaN. Testing each value in the first would take twice as long.
    """
    members = int32s(op.members)
    start = k
    _prefetch(x + pixel * members[k] + _INPUT_AHEAD, count)
    best = load_first(x + pixel * members[k], count)
    index = full_ints(members[k], size)
    sums = folded(best)
    k = k + 1
    while k != stop:
        _prefetch(x + pixel * members[k] + _INPUT_AHEAD, count)
        value = load_first(x + pixel * members[k], count)
        is_greater = value > best
        best = where(is_greater, value, best)
        index = where(is_greater, members[k], index)
        sums = sums + folded(value)
        k = opaque(k + 1)
    if any_lane(sums != sums):
        while start != stop:
            value = load_first(x + pixel * members[start], count)
            best = where(value != value, value, best)
            index = where(value != value, members[start], index)
            start = opaque(start + 1)
    return best, index


@inlined_by_size
def _add_members(op: Pooling, sums: Vector, x: int, pixel: int, k: int, stop: int, count: int) -> Vector:
    while k != stop:
        value = load_first(x + pixel * int32s(op.members)[k], count)
        sums = multiply_add(floats(op.weights)[k], value, sums)
        k = opaque(k + 1)
    return sums


@inlined_by_size
def _sum_in_groups(op: Pooling, x: int, out: int, pixel: int, k: int, stop: int, size: int) -> None:
    """Sum a window a few whole pixels at a time, since no prefetcher follows a global pool's hundreds of streams."""
    is_first = True
    while k != stop:
        end = min(k + _STREAMS, stop)
        at = 0
        while at != pixel:
            sums = full(0.0, size) if is_first else load(out + at, size)
            store(out + at, _add_members(op, sums, x + at, pixel, k, end, size))
            at = opaque(at + 4 * size)
        k = end
        is_first = False


@inlined
def _prefetch_in_order(op: Pooling, x: int, pixel: int, k: int, stop: int) -> None:
    """Prefetch a window. Wide pixels are read back and forth, which a prefetcher does not take for a stream."""
    for member in range(k, stop):
        line = x + int32s(op.members)[member] * pixel
        end = line + pixel
        while line < end:
            prefetch(line)
            line = opaque(line + 64)


@inlined_by_size
def _gradient(op: Pooling, window: int, count: int, may_mask: bool) -> Vector:
    grad = load_first(op.x + window, count)
    return where(load_first(op.relu_output + window, count) > 0.0, grad, 0.0) if may_mask and op.relu_output else grad


@cache
def pooling_kernel(operation: int, variant: Variant) -> Kernel[Pooling]:
    """The kernel for an operation and a variant. MAX_GRADIENT reads `relu_output` unless the variant is `whole`."""
    # Numba can cache a closure only if it holds plain numbers, and drops the branches that they rule out.
    lanes, whole, block, stride, repeat = variant
    read = variant.read
    written = lanes * block
    read_size = padded(read)
    written_size = padded(written)
    grouped = operation == SUMS and not whole and lanes == WIDEST

    def pool(arguments: Pointer[Pooling], task: int, tasks: int, step: int) -> None:
        op = arguments[0]
        pixel = 4 * (lanes if whole else op.width)
        starts = int64s(op.starts)
        numbers = lane_indices(written_size)
        routed = folded(full_ints(0, written_size))
        in_block = where(numbers < written, numbers / lanes, -(2**30))  # The padding is never an argmax.
        first, last = split_range(op.items * op.out_positions, task, tasks)
        for item in range(first // op.out_positions, -(-last // op.out_positions)):
            x = item * op.x_positions * pixel
            before = item * op.out_positions
            position = max(first - before, 0)
            end = min(last - before, op.out_positions)
            stop = starts[position]
            first_pixel = item * op.pixels if op.targets else before
            while position < end:
                target = int32s(op.targets)[position] if op.targets else position
                start = stop
                stop = starts[position + 1]
                out = (first_pixel + target) * pixel
                at = 0
                overlap = 0
                if grouped and op.uncached and pixel % (4 * lanes) and stop - start <= _FEW_MEMBERS:
                    _prefetch_in_order(op, op.x + x, pixel, start, stop)
                while True:
                    if grouped and stop - start > _STREAMS and pixel % (4 * lanes) == 0:
                        _sum_in_groups(op, op.x + x, op.out + out, pixel, start, stop, lanes)
                        break
                    _prefetch(op.out + out + at + _OUTPUT_AHEAD, written)
                    if operation == SUMS:
                        sums = _add_members(op, full(0.0, read_size), op.x + x + at, pixel, start, stop, read)
                        result = pick_pixels(sums, lanes, block, stride, repeat)
                    elif operation == MAX_GRADIENT:
                        # Each input checks the argmax of its windows, and so is written once.
                        result = full(0.0, written_size)
                        k = start
                        found = full_ints(0, written_size)
                        while k != stop:
                            window = x + at + pixel * int32s(op.members)[k]
                            argmax = pick_pixels(load_first(op.indices + window, read), lanes, block, stride, repeat)
                            grad = pick_pixels(_gradient(op, window, read, not whole), lanes, block, stride, repeat)
                            is_argmax = bits_as_ints(argmax) == target + in_block
                            result = result + where(is_argmax, grad, 0.0)
                            found = found + where(is_argmax, full_ints(1, written_size), 0)
                            k = opaque(k + 1)
                        # Lanes that overlap the previous vector must not count again.
                        routed = routed + folded(where(numbers < overlap, 0, found) if overlap else found)
                    else:
                        best, index = _maximum(op, op.x + x + at, pixel, start, stop, read, read_size)
                        result = pick_pixels(best, lanes, block, stride, repeat)
                        if operation == MAXIMA_AND_INDICES:
                            argmax = pick_pixels(index, lanes, block, stride, repeat) + in_block / repeat * stride
                            store_first(op.indices + out + at, bits_as_floats(argmax), written)
                    store_first(op.out + out + at, result, written)
                    if at == pixel - 4 * lanes:
                        break
                    overlap = max(0, at + 8 * lanes - pixel) >> 2
                    at = opaque(min(at + 4 * lanes, pixel - 4 * lanes))
                position = opaque(position + 1)
        if operation == MAX_GRADIENT and op.routed:
            atomic_add(op.routed, reduce_sum(routed))

    pool.__name__ = "_".join(["pool", *(str(int(number)) for number in (operation, *variant))])
    return Kernel(pool)
