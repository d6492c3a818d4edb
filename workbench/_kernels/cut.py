"""The magnitude cut: clears the masks of the smallest live weights in a group of layers."""

from typing import NamedTuple

from workbench._kernels.jit import Kernel, Pointer, inlined
from workbench._kernels.memory import Address, int32s, int64s, uint8s

_SHIFT = 18
BINS = 1 << (31 - _SHIFT)
"""A float's bits order it by size. The top ones make a histogram with 32 bins between powers of two."""
_MAGNITUDE = 0x7FFFFFFF
_PLACE = 0xFFFFFFFF

LAYER_FIELDS = 9
VALUES, FLAT, COUNTS, MASK, FLOOR, FIRST_PLACE, LOG_COLUMN, _TAKEN, _LAST_BIN = range(LAYER_FIELDS)


class Select(NamedTuple):
    layers: Address  # int64 (layer, LAYER_FIELDS)
    layer_count: int
    targets: Address  # int64 for each step: weights to keep, or -1
    histograms: Address  # int32 (layer, BINS)
    keys: Address  # int64 for each entry, and one more
    log: Address  # int64 (step, log_width): gets the weights alive
    log_width: int


@inlined
def _layer(op: Select, index: int) -> Address:
    return int64s(op.layers + 8 * LAYER_FIELDS * index)


@inlined
def _room(layer: Address) -> int:
    room: int = max(0, int64s(layer[COUNTS])[1] - layer[FLOOR])
    return room


@inlined
def _move_smallest_first(address: int, count: int, wanted: int) -> None:
    """Quickselect over distinct keys."""
    keys, low, high = int64s(address), 0, count - 1
    while low < wanted <= high:
        pivot, left, right = keys[(low + high) // 2], low, high
        while left <= right:
            while keys[left] < pivot:
                left += 1
            while keys[right] > pivot:
                right -= 1
            if left <= right:
                keys[left], keys[right] = keys[right], keys[left]
                left, right = left + 1, right - 1
        if wanted <= right:
            high = right
        else:
            low = left


@inlined
def _find_last_bins(op: Select, excess: int) -> None:
    """Walk up the bins until they hold enough, each layer stopping at its floor."""
    for index in range(op.layer_count):
        layer, histogram = _layer(op, index), int32s(op.histograms + 4 * BINS * index)
        bits, flat = int32s(layer[VALUES]), int32s(layer[FLAT])
        layer[_TAKEN], layer[_LAST_BIN] = 0, -1
        for bin_ in range(BINS):
            histogram[bin_] = 0
        for k in range(int64s(layer[COUNTS])[0]):
            histogram[(bits[k] & _MAGNITUDE) >> _SHIFT] += flat[k] >= 0
    for bin_ in range(BINS):
        for index in range(op.layer_count):
            held = int32s(op.histograms)[BINS * index + bin_]
            layer = _layer(op, index)
            if held and layer[_TAKEN] < _room(layer):
                taken = min(held, _room(layer) - layer[_TAKEN])
                layer[_TAKEN] += taken
                layer[_LAST_BIN] = bin_
                excess -= taken
        if excess <= 0:
            break


@Kernel
def select(arguments: Pointer[Select], task: int, tasks: int, step: int) -> None:
    """A key is the magnitude, then the place reversed: of equal weights the later one goes. NaN counts as largest."""
    op = arguments[0]
    alive = room = 0
    for index in range(op.layer_count):
        alive += int64s(_layer(op, index)[COUNTS])[1]
        room += _room(_layer(op, index))
    target = int64s(op.targets)[step]
    excess = min(alive - target, room)
    if target < 0 or excess <= 0:
        return

    _find_last_bins(op, excess)
    keys, candidates = int64s(op.keys), 0
    for index in range(op.layer_count):
        layer = _layer(op, index)
        bits, flat, last_bin, end = int32s(layer[VALUES]), int32s(layer[FLAT]), layer[_LAST_BIN], candidates
        last_place = _PLACE - layer[FIRST_PLACE]
        for k in range(int64s(layer[COUNTS])[0]):
            magnitude = bits[k] & _MAGNITUDE
            keys[end] = magnitude << 32 | (last_place - flat[k])
            end += (magnitude >> _SHIFT <= last_bin) & (flat[k] >= 0)
        _move_smallest_first(op.keys + 8 * candidates, end - candidates, layer[_TAKEN])
        candidates += layer[_TAKEN]
    _move_smallest_first(op.keys, candidates, excess)

    for k in range(excess):
        place, index = _PLACE - (keys[k] & _PLACE), op.layer_count - 1
        while _layer(op, index)[FIRST_PLACE] > place:
            index -= 1
        layer = _layer(op, index)
        uint8s(layer[MASK])[place - layer[FIRST_PLACE]] = 0
        int64s(layer[COUNTS])[1] -= 1
    for index in range(op.layer_count):
        layer = _layer(op, index)
        int64s(op.log)[step * op.log_width + layer[LOG_COLUMN]] = int64s(layer[COUNTS])[1]
