"""Losses and their gradients. A task is a tile, and idle lanes get no loss and no gradient."""

import math
from typing import NamedTuple

from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import Address, doubles, floats, int32s, int64s, stack_space, uint8s
from workbench._kernels.runtime.processor import LANES, ROW_BYTES
from workbench._kernels.simd.functions import exp_of_negative, flushed
from workbench._kernels.simd.vectors import Vector, full, full_ints, lane_numbers, load, load_ints, store, where

_ROWS_A_SUBTOTAL = 1024  # one long sum of like terms would drift

SMOOTHING, TEMPERATURE, TEACHER_SHARE = range(3)


class Loss(NamedTuple):
    """The arguments of every loss kernel."""

    outputs: Address
    width: int
    targets: Address
    picks: Address  # int64 (step, batch): positions in targets
    batch: int
    counts: Address
    grads: Address  # of the batch's mean loss
    sums: Address  # float64 (step, tile): the samples' losses
    settings: Address  # float64: at SMOOTHING, TEMPERATURE and TEACHER_SHARE
    weights: Address  # float32 for each class
    scales: Address  # float64 for each step: what the task's loss of each sample is multiplied by
    is_multilabel: int
    taught: Address  # float32 (samples, width): the teacher's outputs; 0 without a teacher
    entropies: Address  # float32 for each sample: the entropy of the teacher's outputs


@inlined
def _peak(logits: int, width: int) -> Vector:
    peak = load(logits, LANES)
    for row in range(1, width):
        logit = load(logits + row * ROW_BYTES, LANES)
        peak = where(logit > peak, logit, peak)
    return peak


@inlined
def _exponentials(logits: int, width: int, peaks: int, factor: float, out: int) -> Vector:
    """Write e^(factor * (logit - maximum)) to `out`, and return its sum over the rows."""
    total = full(0.0, LANES)
    for first in range(0, width, _ROWS_A_SUBTOTAL):
        subtotal = full(0.0, LANES)
        for row in range(first, min(first + _ROWS_A_SUBTOTAL, width)):
            weight = exp_of_negative((load(logits + row * ROW_BYTES, LANES) - load(peaks, LANES)) * factor)
            store(out + row * ROW_BYTES, weight)
            subtotal = subtotal + weight
        total = total + subtotal
    return total


@Kernel
def cross_entropy(arguments: Pointer[Loss], tile: int, tiles: int, step: int) -> None:
    op = arguments[0]
    count = int64s(op.counts)[step]
    active = min(LANES, count - tile * LANES)
    picks = int64s(op.picks + 8 * (step * op.batch + tile * LANES))
    logits = op.outputs + tile * op.width * ROW_BYTES
    grads = op.grads + tile * op.width * ROW_BYTES
    labels = stack_space(LANES)
    peaks = stack_space(LANES)
    totals = stack_space(LANES)
    store(peaks, _peak(logits, op.width))
    total = _exponentials(logits, op.width, peaks, 1.0, grads)
    store(totals, total)

    loss = 0.0
    store(labels, full_ints(0, LANES))
    for lane in range(active):
        label = int32s(labels)[lane] = int32s(op.targets)[picks[lane]]
        loss += math.log(floats(totals)[lane]) + (floats(peaks)[lane] - floats(logits)[label * LANES + lane])
    doubles(op.sums)[step * tiles + tile] = loss

    share = 1.0 / total
    scale = where(lane_numbers(LANES) < active, full(1 / count, LANES), 0.0)
    for row in range(op.width):
        chance = load(grads + row * ROW_BYTES, LANES) * share
        store(grads + row * ROW_BYTES, flushed(where(load_ints(labels, LANES) == row, chance - 1.0, chance)) * scale)


@Kernel
def soft_cross_entropy(arguments: Pointer[Loss], tile: int, tiles: int, step: int) -> None:
    """The cross-entropy with class weights, label smoothing and, if there is a teacher, distillation."""
    op = arguments[0]
    count = int64s(op.counts)[step]
    settings = doubles(op.settings)
    scale = doubles(op.scales)[step]
    active = min(LANES, count - tile * LANES)
    picks = int64s(op.picks + 8 * (step * op.batch + tile * LANES))
    logits = op.outputs + tile * op.width * ROW_BYTES
    grads = op.grads + tile * op.width * ROW_BYTES
    labels = stack_space(LANES)
    owns = stack_space(LANES)
    peaks = stack_space(LANES)
    totals = stack_space(LANES)
    gaps = stack_space(LANES)
    store(peaks, _peak(logits, op.width))
    total = _exponentials(logits, op.width, peaks, 1.0, grads)
    store(totals, total)

    # A sample's target is `spread` times each class's weight, and its own class gets the rest of that weight too.
    spread = settings[SMOOTHING] / op.width
    spread_total = 0.0
    gap = full(0.0, LANES)
    for row in range(op.width):
        spread_total += spread * floats(op.weights)[row]
        gap = gap + (load(peaks, LANES) - load(logits + row * ROW_BYTES, LANES)) * (spread * floats(op.weights)[row])
    store(gaps, gap)
    store(labels, full_ints(0, LANES))
    store(owns, full(0.0, LANES))
    for lane in range(active):
        int32s(labels)[lane] = int32s(op.targets)[picks[lane]]
    loss = 0.0
    for lane in range(active):
        label = int32s(labels)[lane]
        own = floats(owns)[lane] = (1 - settings[SMOOTHING]) * floats(op.weights)[label]
        loss += (own + spread_total) * math.log(floats(totals)[lane]) + floats(gaps)[lane]
        loss += own * (floats(peaks)[lane] - floats(logits)[label * LANES + lane])
    loss *= scale

    is_active = lane_numbers(LANES) < active
    share = (load(owns, LANES) + spread_total) / total
    mean = where(is_active, full(scale / count, LANES), 0.0)
    for row in range(op.width):
        wanted = where(load_ints(labels, LANES) == row, load(owns, LANES), 0.0) + spread * floats(op.weights)[row]
        store(grads + row * ROW_BYTES, flushed(load(grads + row * ROW_BYTES, LANES) * share - wanted) * mean)

    if op.taught:
        temperature = settings[TEMPERATURE]
        warm_total = full(0.0, LANES)
        gap = full(0.0, LANES)
        for row in range(op.width):
            softened = (load(logits + row * ROW_BYTES, LANES) - load(peaks, LANES)) * (1 / temperature)
            warm_total = warm_total + exp_of_negative(softened)
        share = 1.0 / warm_total
        mean = where(is_active, full(settings[TEACHER_SHARE] * temperature / count, LANES), 0.0)
        for row in range(op.width):
            for lane in range(active):
                floats(owns)[lane] = floats(op.taught)[picks[lane] * op.width + row]
            softened = (load(logits + row * ROW_BYTES, LANES) - load(peaks, LANES)) * (1 / temperature)
            gap = gap - softened * load(owns, LANES)
            error = flushed(exp_of_negative(softened) * share - load(owns, LANES))
            store(grads + row * ROW_BYTES, load(grads + row * ROW_BYTES, LANES) + error * mean)
        store(totals, warm_total)
        store(gaps, gap)
        divergence = 0.0
        for lane in range(active):
            divergence += math.log(floats(totals)[lane]) + floats(gaps)[lane] - floats(op.entropies)[picks[lane]]
        loss += settings[TEACHER_SHARE] * temperature * temperature * divergence
    doubles(op.sums)[step * tiles + tile] = loss


@inlined
def _yes_or_no(logit: float, yes: float, no: float) -> tuple[float, float]:
    """The binary cross-entropy of a logit, with weights on the positive and negative label, and its derivative."""
    small = math.exp(-min(abs(logit), 60.0))
    chosen, other = (yes, no) if logit > 0 else (no, yes)
    slope = (other - chosen * small) / (1 + small)
    return other * abs(logit) + (yes + no) * math.log1p(small), slope if logit > 0 else -slope


@Kernel
def binary_cross_entropy(arguments: Pointer[Loss], tile: int, tiles: int, step: int) -> None:
    """The binary cross-entropy of each output.

    An output is the logit of a label, or of its class against the rest. A lone output is that of the second class.
    """
    op = arguments[0]
    count = int64s(op.counts)[step]
    settings = doubles(op.settings)
    weights = floats(op.weights)
    picks = int64s(op.picks + 8 * (step * op.batch + tile * LANES))
    logits = op.outputs + tile * op.width * ROW_BYTES
    grads = op.grads + tile * op.width * ROW_BYTES
    temperature = settings[TEMPERATURE]
    doubt = settings[SMOOTHING] / 2
    scale = doubles(op.scales)[step]
    for row in range(op.width):
        store(grads + row * ROW_BYTES, full(0.0, LANES))
    loss = 0.0
    for lane in range(min(LANES, count - tile * LANES)):
        pick = picks[lane]
        for row in range(op.width):
            if op.is_multilabel:
                is_so = uint8s(op.targets)[pick * op.width + row] != 0
                yes = float(weights[row])
                no = 1.0
            elif op.width == 1:
                is_so = int32s(op.targets)[pick] == 1
                yes = float(weights[1])
                no = float(weights[0])
            else:
                label = int32s(op.targets)[pick]
                is_so = label == row
                yes = float(weights[label])
                no = float(weights[label])
            logit = float(floats(logits)[row * LANES + lane])
            truth = 1 - doubt if is_so else doubt
            own, slope = _yes_or_no(logit, scale * yes * truth, scale * no * (1 - truth))
            loss += own
            if op.taught:
                wanted = float(floats(op.taught)[pick * op.width + row])
                soft, soft_slope = _yes_or_no(logit / temperature, wanted, 1 - wanted)
                loss += settings[TEACHER_SHARE] * temperature * temperature * soft
                slope += settings[TEACHER_SHARE] * temperature * soft_slope
            floats(grads)[row * LANES + lane] = slope / (count * op.width)
        if op.taught:
            loss -= settings[TEACHER_SHARE] * temperature * temperature * floats(op.entropies)[pick]
    doubles(op.sums)[step * tiles + tile] = loss / op.width


@Kernel
def squared_error(arguments: Pointer[Loss], tile: int, tiles: int, step: int) -> None:
    op = arguments[0]
    count = int64s(op.counts)[step]
    share = doubles(op.settings)[TEACHER_SHARE]
    picks = int64s(op.picks + 8 * (step * op.batch + tile * LANES))
    loss = 0.0
    scale = 2 / (count * op.width)
    for row in range(op.width):
        at = (tile * op.width + row) * ROW_BYTES
        store(op.grads + at, full(0.0, LANES))
        for lane in range(min(LANES, count - tile * LANES)):
            output = floats(op.outputs + at)[lane]
            place = picks[lane] * op.width + row
            error = output - floats(op.targets)[place]
            if op.taught:
                apart = output - floats(op.taught)[place]
                floats(op.grads + at)[lane] = ((1 - share) * error + share * apart) * scale
                loss += (1 - share) * error * error + share * apart * apart
            else:
                floats(op.grads + at)[lane] = error * scale
                loss += error * error
    doubles(op.sums)[step * tiles + tile] = loss / op.width
