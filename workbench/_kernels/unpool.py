"""A max pool's backward pass: a quick one for wide pixels, and one for any width and any indices."""

from workbench._kernels.jit import Kernel, Pointer
from workbench._kernels.memory import atomic_add, floats, int32s, int64s, opaque, share
from workbench._kernels.pool import Pooling, load_ahead
from workbench._kernels.shuffles import total
from workbench._kernels.vectors import bits_as_ints, full, full_ints, store, where

VECTOR = 32


@Kernel
def route_to_maxima(arguments: Pointer[Pooling], task: int, tasks: int, step: int) -> None:
    """Each input asks the windows that hold it whether it won, and is written once. VECTOR must divide the width."""
    op = arguments[0]
    pixel, starts, members = 4 * op.width, int64s(op.starts), int32s(op.members)
    first, last = share(op.items * op.out_positions, task, tasks)
    (item, position), routed = divmod(first, op.out_positions), full_ints(0, VECTOR)
    for place in range(first, last):
        start, stop, at = starts[position], starts[position + 1], 0
        while at != pixel:
            sums, k = full(0.0, VECTOR), start
            while k != stop:
                window = (item * op.x_positions + members[k]) * pixel + at
                won = bits_as_ints(load_ahead(op.indices + window, VECTOR)) == position
                grad, routed = where(won, load_ahead(op.x + window, VECTOR), 0.0), where(won, routed + 1, routed)
                if op.gate:
                    grad = where(load_ahead(op.gate + window, VECTOR) > 0.0, grad, 0.0)
                sums, k = sums + grad, opaque(k + 1)
            store(op.out + place * pixel + at, sums)
            at = opaque(at + 4 * VECTOR)
        item, position = (item, position + 1) if position + 1 < op.out_positions else (item + 1, 0)
    if op.routed:
        atomic_add(op.routed, total(routed))


@Kernel
def scatter_to_maxima(arguments: Pointer[Pooling], task: int, tasks: int, step: int) -> None:
    """A task is a range of items. An index out of range is not followed."""
    op = arguments[0]
    width, positions, count = op.width, op.out_positions, op.x_positions * op.width
    first, last = share(op.items, task, tasks)
    routed = (last - first) * count
    for item in range(first, last):
        out, channel = floats(op.out + 4 * item * positions * width), 0
        grads, indices = floats(op.x + 4 * item * count), int32s(op.indices + 4 * item * count)
        for k in range(positions * width):
            out[k] = 0.0
        for k in range(count):
            if 0 <= indices[k] < positions:
                out[indices[k] * width + channel] += grads[k]
            else:
                routed -= 1
            channel = channel + 1 if channel + 1 != width else 0
    atomic_add(op.routed, routed)
