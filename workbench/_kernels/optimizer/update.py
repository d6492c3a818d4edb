"""The optimizers' update of packed parameters, by PyTorch's formulas."""

from typing import NamedTuple

from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import Address, floats, int32s, int64s, prefetch, split_range
from workbench._kernels.runtime.processor import HAS_AVX512
from workbench._kernels.simd.functions import flushed
from workbench._kernels.simd.vectors import load, load_ints, multiply_add, sqrt, store, where

SGD, ADAMW, MEAN_SQUARE = range(3)
"""MEAN_SQUARE is RMSProp, and AdaGrad when the mean square does not decay."""
WIDTH = 16
"""The floats updated at once. Packed arrays are padded to a multiple of it."""
COEFFICIENTS = 8
_PREFETCH_BYTES = 768


class Update(NamedTuple):
    """The arguments of `update`, for one parameter."""

    kind: int
    coefficients: Address  # float32 (step, COEFFICIENTS), in the order that `update` unpacks
    values: Address
    first_moment: Address
    second_moment: Address
    grads: Address
    shards: int
    shard_bytes: int
    counts: Address  # int64: the entries in use, and how many of them are live
    flat: Address  # int32 for each entry, negative where it is not live
    # If the entries lie in panels, a task may take the same rows of each
    starts: Address = None
    panels: int = 1
    rows: int = 0


@inlined
def _prefetch_beyond(address: int) -> None:
    if not HAS_AVX512:  # With it, the loop is a tenth quicker if left to the processor's own prefetching.
        prefetch(address + _PREFETCH_BYTES)


@inlined
def _update(op: Update, first: int, last: int, step: int, kind: int, shards: int) -> None:
    """Update the vectors that begin among the entries from `first` up to `last`."""
    coefficients = floats(op.coefficients + 4 * COEFFICIENTS * step)
    rate = coefficients[0]
    decay = coefficients[1]
    beta1 = coefficients[2]
    one_minus_beta1 = coefficients[3]
    beta2 = coefficients[4]
    square_weight = coefficients[5]
    bias_correction = coefficients[6]
    eps = coefficients[7]
    entries = int64s(op.counts)[0]
    alive = int64s(op.counts)[1]
    for at in range(4 * (first + -first % WIDTH), 4 * last, 4 * WIDTH):
        for array in (op.grads, op.values, op.first_moment, op.second_moment):
            _prefetch_beyond(array + at)
        grad = load(op.grads + at, WIDTH)
        for shard in range(1, shards):
            grad = grad + load(op.grads + shard * op.shard_bytes + at, WIDTH)
        if alive < entries:
            _prefetch_beyond(op.flat + at)
            grad = where(load_ints(op.flat + at, WIDTH) < 0, 0.0, grad)
        value = load(op.values + at, WIDTH)
        moment = load(op.first_moment + at, WIDTH)
        if kind == ADAMW:
            moment = flushed(multiply_add(beta1, moment, one_minus_beta1 * grad))
            square = flushed(multiply_add(beta2, load(op.second_moment + at, WIDTH), square_weight * grad * grad))
            store(op.second_moment + at, square)
            value = decay * value - rate * moment / multiply_add(sqrt(square), bias_correction, eps)
        elif kind == SGD:
            moment = flushed(multiply_add(beta1, moment, multiply_add(decay, value, grad)))
            value = value - rate * moment
        else:
            grad = multiply_add(decay, value, grad)
            moment = flushed(multiply_add(beta2, moment, square_weight * grad * grad))
            value = value - rate * grad / (sqrt(moment) + eps)
        store(op.first_moment + at, moment)
        store(op.values + at, value)


@Kernel
def update(arguments: Pointer[Update], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    for panel in range(op.panels):
        first, last = split_range(op.rows if op.starts else int64s(op.counts)[0], task, tasks)
        if op.starts:
            first = int32s(op.starts)[panel * op.rows + first]
            last = int32s(op.starts)[panel * op.rows + last]
        if op.kind == ADAMW and op.shards == 1:  # The usual large layers get loops with no choices in them.
            _update(op, first, last, step, ADAMW, 1)
        elif op.kind == ADAMW and op.shards == 2:
            _update(op, first, last, step, ADAMW, 2)
        else:
            _update(op, first, last, step, op.kind, op.shards)
