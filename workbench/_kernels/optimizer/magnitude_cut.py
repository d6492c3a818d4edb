"""The magnitude cut: prunes the smallest live weights in a group of layers."""

from typing import NamedTuple

from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import Address, floats, int32s, int64s, uint8s
from workbench._kernels.simd.shuffles import lane_bits, lowest_bit, reduce_sum
from workbench._kernels.simd.vectors import Vector, full_ints, load_ints, where

_WIDTH = 16
_MAGNITUDE = 0x7FFFFFFF  # Less its sign, a float's bits order it by size, and NaN is largest.
_FIRST_RISE = 1 << 17  # About 1%.
_MOST_RISE = 1 << 22  # About 50%. A first cut rises from 0, which says nothing of the next.
_INDEX = 0xFFFFFFFF  # The low half of a key, for a weight's index among all those of the group.

LAYER_FIELDS = 10
"""The number of int64 that describe a layer. FLOOR is the fewest weights that it must keep."""
VALUES, FIRST_MOMENT, SECOND_MOMENT, FLAT, COUNTS, MASK = range(6)
FLOOR, FIRST_INDEX, LOG_COLUMN, _CANDIDATE_COUNT = range(6, LAYER_FIELDS)


class MagnitudeCut(NamedTuple):
    """The arguments of `prune_smallest`, which runs as one task."""

    layers: Address  # int64 (layer, LAYER_FIELDS)
    layer_count: int
    targets: Address  # int64 for each step: weights to keep, or -1
    hint: Address  # int64: the magnitude at which the last cut ended, and its rise. They change no result
    keys: Address  # int64 for each entry
    candidates: Address  # int32 for each entry
    log: Address  # int64 (step, log_width): gets the weights alive
    log_width: int


@inlined
def _layer(op: MagnitudeCut, index: int) -> Address:
    return int64s(op.layers + 8 * LAYER_FIELDS * index)


@inlined
def _prunable(layer: Address) -> int:
    """The number of weights that a layer can lose before it reaches its floor."""
    prunable: int = max(0, int64s(layer[COUNTS])[1] - layer[FLOOR])
    return prunable


@inlined
def _live_up_to(values: int, flat: int, k: int, bound: int) -> Vector:
    """A mask of the entries from k on that are live, and whose magnitude is at most `bound`."""
    return (bound - (load_ints(values + 4 * k, _WIDTH) & _MAGNITUDE) | load_ints(flat + 4 * k, _WIDTH)) > -1


@inlined
def _bound_with_enough(op: MagnitudeCut, excess: int) -> int:
    """A magnitude up to which the layers, within their floors, have `excess` weights to prune, and few more."""
    bound = int64s(op.hint)[0]
    increase = _FIRST_RISE + min(int64s(op.hint)[1], _MOST_RISE)
    while True:
        bound = min(bound + increase, _MAGNITUDE)
        increase = 2 * increase
        found = 0
        for index in range(op.layer_count):
            layer = _layer(op, index)
            counts = full_ints(0, _WIDTH)
            values = layer[VALUES]
            flat = layer[FLAT]
            for k in range(0, int64s(layer[COUNTS])[0], _WIDTH):
                counts = where(_live_up_to(values, flat, k, bound), counts + 1, counts)
            found += min(reduce_sum(counts), _prunable(layer))
        if found >= excess or bound == _MAGNITUDE:
            return int(bound)


@inlined
def _move_smallest_first(address: int, count: int, wanted: int) -> None:
    """Move the `wanted` smallest of distinct keys to the front, by quickselect."""
    keys = int64s(address)
    low = 0
    high = count - 1
    while low < wanted <= high:
        middle = (low + high) // 2
        pivot = keys[middle]
        keys[middle] = keys[high]
        smaller = low
        for index in range(low, high):  # Swapping every key spares a branch that could not be predicted.
            key = keys[index]
            keys[index] = keys[smaller]
            keys[smaller] = key
            smaller += key < pivot
        keys[high] = keys[smaller]
        keys[smaller] = pivot
        if wanted <= smaller:
            high = smaller - 1
        else:
            low = smaller + 1


@inlined
def _list_candidates(layer: Address, bound: int, keys: int, candidates: int) -> int:
    """List a layer's live weights up to `bound`, and return their number.

    A key is the magnitude and then the reversed index, so that of equal weights the later one is pruned.
    """
    values = layer[VALUES]
    flat = layer[FLAT]
    last_index = _INDEX - layer[FIRST_INDEX]
    count = 0
    for first in range(0, int64s(layer[COUNTS])[0], _WIDTH):
        lanes = lane_bits(_live_up_to(values, flat, first, bound))
        while lanes:
            k = first + lowest_bit(lanes)
            lanes &= lanes - 1
            int64s(keys)[count] = (int32s(values)[k] & _MAGNITUDE) << 32 | (last_index - int32s(flat)[k])
            int32s(candidates)[count] = k
            count += 1
    return count


@inlined
def _clear_masks(op: MagnitudeCut, count: int) -> None:
    """Clear the mask at the first `count` keys, and keep their largest magnitude as the next hint."""
    largest = 0
    for k in range(count):
        key = int64s(op.keys)[k]
        index = op.layer_count - 1
        flat_index = _INDEX - (key & _INDEX)
        largest = max(largest, key)
        while _layer(op, index)[FIRST_INDEX] > flat_index:
            index -= 1
        layer = _layer(op, index)
        uint8s(layer[MASK])[flat_index - layer[FIRST_INDEX]] = 0
    hint = int64s(op.hint)
    hint[1] = max(0, (largest >> 32) - hint[0])
    hint[0] = largest >> 32


@Kernel
def prune_smallest(arguments: Pointer[MagnitudeCut], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    alive = prunable = 0
    for index in range(op.layer_count):
        alive += int64s(_layer(op, index)[COUNTS])[1]
        prunable += _prunable(_layer(op, index))
    target = int64s(op.targets)[step]
    excess = min(alive - target, prunable)
    if target < 0 or excess <= 0:
        return

    bound = _bound_with_enough(op, excess)
    first_candidate = 0
    key_count = 0
    for index in range(op.layer_count):
        layer = _layer(op, index)
        keys = op.keys + 8 * key_count
        count = layer[_CANDIDATE_COUNT] = _list_candidates(layer, bound, keys, op.candidates + 4 * first_candidate)
        _move_smallest_first(keys, count, _prunable(layer))
        first_candidate = first_candidate + count
        key_count = key_count + min(count, _prunable(layer))
    _move_smallest_first(op.keys, key_count, excess)
    _clear_masks(op, excess)

    first_candidate = 0
    for index in range(op.layer_count):
        layer = _layer(op, index)
        flat = int32s(layer[FLAT])
        counts = int64s(layer[COUNTS])
        for candidate in range(first_candidate, first_candidate + layer[_CANDIDATE_COUNT]):
            k = int32s(op.candidates)[candidate]
            if not uint8s(layer[MASK])[flat[k]]:
                floats(layer[VALUES])[k] = floats(layer[FIRST_MOMENT])[k] = floats(layer[SECOND_MOMENT])[k] = 0.0
                flat[k] = -1
                counts[1] -= 1
        first_candidate += layer[_CANDIDATE_COUNT]
        int64s(op.log)[step * op.log_width + layer[LOG_COLUMN]] = counts[2] = counts[1]
