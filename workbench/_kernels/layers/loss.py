"""Losses and their gradients. A task is a tile, and idle lanes get no loss and no gradient."""

import math
from typing import NamedTuple

from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import Address, doubles, floats, int32s, int64s, stack_space, uint8s
from workbench._kernels.runtime.processor import LANES, ROW_BYTES
from workbench._kernels.simd.functions import exp_of_negative, flushed
from workbench._kernels.simd.vectors import Vector, full, full_ints, lane_indices, load, load_ints, store, where

_ROWS_PER_SUBTOTAL = 1024  # one long sum of like terms would drift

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
    teacher_outputs: Address  # float32 (samples, width): the teacher's outputs; 0 without a teacher
    entropies: Address  # float32 for each sample: the entropy of the teacher's outputs


@inlined
def _max_logit(logits: int, width: int) -> Vector:
    maximum = load(logits, LANES)
    for row in range(1, width):
        logit = load(logits + row * ROW_BYTES, LANES)
        maximum = where(logit > maximum, logit, maximum)
    return maximum


@inlined
def _exponentials(logits: int, width: int, maxima: int, factor: float, out: int) -> Vector:
    """Write e^(factor * (logit - maximum)) to `out`, and return its sum over the rows."""
    total = full(0.0, LANES)
    for first in range(0, width, _ROWS_PER_SUBTOTAL):
        subtotal = full(0.0, LANES)
        for row in range(first, min(first + _ROWS_PER_SUBTOTAL, width)):
            weight = exp_of_negative((load(logits + row * ROW_BYTES, LANES) - load(maxima, LANES)) * factor)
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
    maxima = stack_space(LANES)
    totals = stack_space(LANES)
    store(labels, full_ints(0, LANES))
    for lane in range(active):  # Apart from the logarithms, so that the cache misses overlap.
        int32s(labels)[lane] = int32s(op.targets)[picks[lane]]
    store(maxima, _max_logit(logits, op.width))
    total = _exponentials(logits, op.width, maxima, 1.0, grads)
    store(totals, total)

    loss = 0.0
    for lane in range(active):
        label = int32s(labels)[lane]
        loss += math.log(floats(totals)[lane]) + (floats(maxima)[lane] - floats(logits)[label * LANES + lane])
    doubles(op.sums)[step * tiles + tile] = loss

    inverse_total = 1.0 / total
    scale = where(lane_indices(LANES) < active, full(1 / count, LANES), 0.0)
    for row in range(op.width):
        probability = load(grads + row * ROW_BYTES, LANES) * inverse_total
        error = where(load_ints(labels, LANES) == row, probability - 1.0, probability)
        store(grads + row * ROW_BYTES, flushed(error) * scale)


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
    target_weights = stack_space(LANES)
    maxima = stack_space(LANES)
    totals = stack_space(LANES)
    gaps = stack_space(LANES)
    store(maxima, _max_logit(logits, op.width))
    total = _exponentials(logits, op.width, maxima, 1.0, grads)
    store(totals, total)

    # A sample's target is `spread` times each class's weight, and its own class gets the rest of that weight too.
    spread = settings[SMOOTHING] / op.width
    spread_total = 0.0
    gap = full(0.0, LANES)
    for row in range(op.width):
        spread_total += spread * floats(op.weights)[row]
        gap = gap + (load(maxima, LANES) - load(logits + row * ROW_BYTES, LANES)) * (spread * floats(op.weights)[row])
    store(gaps, gap)
    store(labels, full_ints(0, LANES))
    store(target_weights, full(0.0, LANES))
    for lane in range(active):
        int32s(labels)[lane] = int32s(op.targets)[picks[lane]]
    loss = 0.0
    for lane in range(active):
        label = int32s(labels)[lane]
        label_weight = floats(target_weights)[lane] = (1 - settings[SMOOTHING]) * floats(op.weights)[label]
        loss += (label_weight + spread_total) * math.log(floats(totals)[lane]) + floats(gaps)[lane]
        loss += label_weight * (floats(maxima)[lane] - floats(logits)[label * LANES + lane])
    loss *= scale

    is_active = lane_indices(LANES) < active
    normalizer = (load(target_weights, LANES) + spread_total) / total
    mean = where(is_active, full(scale / count, LANES), 0.0)
    for row in range(op.width):
        hard_target = where(load_ints(labels, LANES) == row, load(target_weights, LANES), 0.0)
        soft_target = hard_target + spread * floats(op.weights)[row]
        store(grads + row * ROW_BYTES, flushed(load(grads + row * ROW_BYTES, LANES) * normalizer - soft_target) * mean)

    if op.teacher_outputs:
        temperature = settings[TEMPERATURE]
        soft_total = full(0.0, LANES)
        gap = full(0.0, LANES)
        for row in range(op.width):
            softened = (load(logits + row * ROW_BYTES, LANES) - load(maxima, LANES)) * (1 / temperature)
            soft_total = soft_total + exp_of_negative(softened)
        normalizer = 1.0 / soft_total
        mean = where(is_active, full(settings[TEACHER_SHARE] * temperature / count, LANES), 0.0)
        for row in range(op.width):
            for lane in range(active):
                floats(target_weights)[lane] = floats(op.teacher_outputs)[picks[lane] * op.width + row]
            softened = (load(logits + row * ROW_BYTES, LANES) - load(maxima, LANES)) * (1 / temperature)
            gap = gap - softened * load(target_weights, LANES)
            error = flushed(exp_of_negative(softened) * normalizer - load(target_weights, LANES))
            store(grads + row * ROW_BYTES, load(grads + row * ROW_BYTES, LANES) + error * mean)
        store(totals, soft_total)
        store(gaps, gap)
        divergence = 0.0
        for lane in range(active):
            divergence += math.log(floats(totals)[lane]) + floats(gaps)[lane] - floats(op.entropies)[picks[lane]]
        loss += settings[TEACHER_SHARE] * temperature * temperature * divergence
    doubles(op.sums)[step * tiles + tile] = loss


@inlined
def _logit_loss(logit: float, positive: float, negative: float) -> tuple[float, float]:
    """The binary cross-entropy of a logit, with weights on the positive and negative label, and its derivative."""
    small = math.exp(-min(abs(logit), 60.0))
    chosen, other = (positive, negative) if logit > 0 else (negative, positive)
    slope = (other - chosen * small) / (1 + small)
    return other * abs(logit) + (positive + negative) * math.log1p(small), slope if logit > 0 else -slope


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
    smoothing = settings[SMOOTHING] / 2
    scale = doubles(op.scales)[step]
    for row in range(op.width):
        store(grads + row * ROW_BYTES, full(0.0, LANES))
    loss = 0.0
    for lane in range(min(LANES, count - tile * LANES)):
        sample = picks[lane]
        for row in range(op.width):
            if op.is_multilabel:
                is_positive = uint8s(op.targets)[sample * op.width + row] != 0
                positive = float(weights[row])
                negative = 1.0
            elif op.width == 1:
                is_positive = int32s(op.targets)[sample] == 1
                positive = float(weights[1])
                negative = float(weights[0])
            else:
                label = int32s(op.targets)[sample]
                is_positive = label == row
                positive = float(weights[label])
                negative = float(weights[label])
            logit = float(floats(logits)[row * LANES + lane])
            target = 1 - smoothing if is_positive else smoothing
            task_loss, slope = _logit_loss(logit, scale * positive * target, scale * negative * (1 - target))
            loss += task_loss
            if op.teacher_outputs:
                soft_target = float(floats(op.teacher_outputs)[sample * op.width + row])
                soft, soft_slope = _logit_loss(logit / temperature, soft_target, 1 - soft_target)
                loss += settings[TEACHER_SHARE] * temperature * temperature * soft
                slope += settings[TEACHER_SHARE] * temperature * soft_slope
            floats(grads)[row * LANES + lane] = slope / (count * op.width)
        if op.teacher_outputs:
            loss -= settings[TEACHER_SHARE] * temperature * temperature * floats(op.entropies)[sample]
    doubles(op.sums)[step * tiles + tile] = loss / op.width


@Kernel
def squared_error(arguments: Pointer[Loss], tile: int, tiles: int, step: int) -> None:
    op = arguments[0]
    count = int64s(op.counts)[step]
    teacher_share = doubles(op.settings)[TEACHER_SHARE]
    picks = int64s(op.picks + 8 * (step * op.batch + tile * LANES))
    loss = 0.0
    scale = 2 / (count * op.width)
    for row in range(op.width):
        at = (tile * op.width + row) * ROW_BYTES
        store(op.grads + at, full(0.0, LANES))
        for lane in range(min(LANES, count - tile * LANES)):
            output = floats(op.outputs + at)[lane]
            index = picks[lane] * op.width + row
            error = output - floats(op.targets)[index]
            if op.teacher_outputs:
                teacher_error = output - floats(op.teacher_outputs)[index]
                floats(op.grads + at)[lane] = ((1 - teacher_share) * error + teacher_share * teacher_error) * scale
                loss += (1 - teacher_share) * error * error + teacher_share * teacher_error * teacher_error
            else:
                floats(op.grads + at)[lane] = error * scale
                loss += error * error
    doubles(op.sums)[step * tiles + tile] = loss / op.width
