"""A max pool's backward pass for any width and any indices, one float at a time."""

from workbench._kernels.pooling.pool import Pooling
from workbench._kernels.runtime.jit import Kernel, Pointer
from workbench._kernels.runtime.memory import atomic_add, floats, int32s, split_range


@Kernel
def scatter_to_maxima(arguments: Pointer[Pooling], task: int, tasks: int, step: int) -> None:
    """Add each gradient at its argmax. A task is a range of items, and an index out of range is skipped."""
    op = arguments[0]
    width = op.width
    positions = op.out_positions
    count = op.x_positions * op.width
    first, last = split_range(op.items, task, tasks)
    routed = (last - first) * count
    for item in range(first, last):
        out = floats(op.out + 4 * item * positions * width)
        channel = 0
        grads = floats(op.x + 4 * item * count)
        indices = int32s(op.indices + 4 * item * count)
        for k in range(positions * width):
            out[k] = 0.0
        for k in range(count):
            if 0 <= indices[k] < positions:
                out[indices[k] * width + channel] += grads[k]
            else:
                routed -= 1
            channel = channel + 1 if channel + 1 != width else 0
    atomic_add(op.routed, routed)
