"""Losses and their gradients. A task is a tile, and idle lanes get no loss and no gradient."""

import math
from typing import NamedTuple

from workbench._kernels.functions import exp_of_negative, flushed
from workbench._kernels.jit import Kernel, Pointer
from workbench._kernels.memory import Address, doubles, floats, int32s, int64s, stack_space
from workbench._kernels.processor import LANES, ROW_BYTES
from workbench._kernels.vectors import full, full_ints, lane_numbers, load, load_ints, store, where

_ROWS_A_SUBTOTAL = 1024  # one long sum of like terms would drift


class Loss(NamedTuple):
    outputs: Address
    width: int
    targets: Address
    picks: Address  # int64 (step, batch): positions in targets
    batch: int
    counts: Address
    grads: Address  # of the batch's mean loss
    sums: Address  # float64 (step, tile, 2): the samples' losses, and how many were classified rightly


@Kernel
def cross_entropy(arguments: Pointer[Loss], tile: int, tiles: int, step: int) -> None:
    op = arguments[0]
    count = int64s(op.counts)[step]
    active = min(LANES, count - tile * LANES)
    picks = int64s(op.picks + 8 * (step * op.batch + tile * LANES))
    logits, grads = op.outputs + tile * op.width * ROW_BYTES, op.grads + tile * op.width * ROW_BYTES
    labels, winners, peaks, totals = stack_space(LANES), stack_space(LANES), stack_space(LANES), stack_space(LANES)

    peak, winner = load(logits, LANES), full_ints(0, LANES)
    for row in range(1, op.width):
        logit = load(logits + row * ROW_BYTES, LANES)
        peak, winner = where(logit > peak, logit, peak), where(logit > peak, row, winner)
    total = full(0.0, LANES)
    for first in range(0, op.width, _ROWS_A_SUBTOTAL):
        subtotal = full(0.0, LANES)
        for row in range(first, min(first + _ROWS_A_SUBTOTAL, op.width)):
            weight = exp_of_negative(load(logits + row * ROW_BYTES, LANES) - peak)
            store(grads + row * ROW_BYTES, weight)
            subtotal = subtotal + weight
        total = total + subtotal
    store(peaks, peak)
    store(winners, winner)
    store(totals, total)

    loss, right = 0.0, 0
    store(labels, full_ints(0, LANES))
    for lane in range(active):
        label = int32s(labels)[lane] = int32s(op.targets)[picks[lane]]
        loss += math.log(floats(totals)[lane]) + (floats(peaks)[lane] - floats(logits)[label * LANES + lane])
        right += int32s(winners)[lane] == label
    sums = doubles(op.sums + 16 * (step * tiles + tile))
    sums[0], sums[1] = loss, right

    share, scale = 1.0 / total, where(lane_numbers(LANES) < active, full(1 / count, LANES), 0.0)
    for row in range(op.width):
        chance = load(grads + row * ROW_BYTES, LANES) * share
        store(grads + row * ROW_BYTES, flushed(where(load_ints(labels, LANES) == row, chance - 1.0, chance)) * scale)


@Kernel
def binary_cross_entropy(arguments: Pointer[Loss], tile: int, tiles: int, step: int) -> None:
    """Each output is the logit of its class against the rest; a lone output is that of the second class."""
    op = arguments[0]
    count = int64s(op.counts)[step]
    picks = int64s(op.picks + 8 * (step * op.batch + tile * LANES))
    logits, grads = op.outputs + tile * op.width * ROW_BYTES, op.grads + tile * op.width * ROW_BYTES
    for row in range(op.width):
        store(grads + row * ROW_BYTES, full(0.0, LANES))
    loss, right = 0.0, 0
    for lane in range(min(LANES, count - tile * LANES)):
        wanted, winner = int32s(op.targets)[picks[lane]] - (op.width == 1), 0
        for row in range(op.width):
            logit = float(floats(logits)[row * LANES + lane])
            winner = row if logit > floats(logits)[winner * LANES + lane] else winner
            sign = -1.0 if row == wanted else 1.0
            small = math.exp(-min(abs(logit), 60.0))
            loss += (abs(logit) + sign * logit) / 2 + math.log1p(small)
            wrong = (1.0 if sign * logit > 0 else small) / (1 + small)
            floats(grads)[row * LANES + lane] = sign * wrong / (count * op.width)
        right += wanted == (winner if op.width > 1 or floats(logits)[lane] > 0 else -1)
    sums = doubles(op.sums + 16 * (step * tiles + tile))
    sums[0], sums[1] = loss / op.width, right


@Kernel
def squared_error(arguments: Pointer[Loss], tile: int, tiles: int, step: int) -> None:
    op = arguments[0]
    count = int64s(op.counts)[step]
    picks = int64s(op.picks + 8 * (step * op.batch + tile * LANES))
    loss, scale = 0.0, 2 / (count * op.width)
    for row in range(op.width):
        at = (tile * op.width + row) * ROW_BYTES
        store(op.grads + at, full(0.0, LANES))
        for lane in range(min(LANES, count - tile * LANES)):
            error = floats(op.outputs + at)[lane] - floats(op.targets)[picks[lane] * op.width + row]
            floats(op.grads + at)[lane] = error * scale
            loss += error * error
    doubles(op.sums + 16 * (step * tiles + tile))[0] = loss / op.width
