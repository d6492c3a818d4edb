"""Activations, each with an optional scale and shift before it, which is how batch norm is applied."""

import math
from typing import Any, NamedTuple

from workbench._kernels.layers.rows import Pair, add_to_pair, begin_sums, end_sums, pair_at, row_at, sites_of
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import Address, floats, opaque
from workbench._kernels.runtime.processor import ROW_BYTES
from workbench._kernels.simd.functions import (
    clamp,
    clamp_min,
    exp_of_negative,
    flushed,
    normal_distribution,
    sigmoid,
    tanh,
)
from workbench._kernels.simd.shuffles import computed_here
from workbench._kernels.simd.vectors import Vector, absolute, full, load, multiply_add, store, where

IDENTITY, RELU, RELU6, HARDSWISH, LEAKY_RELU, SIGMOID, TANH, CLIP, HARDSIGMOID, SILU, GELU, TANH_GELU, ELU = range(13)
CHEAP_KINDS = 4
"""The first functions cost so little that other kernels apply them as they read."""
_WIDTH = 16
_STEP = 4 * _WIDTH
_GELU_LINEAR = math.sqrt(8 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
_NO_SUCH_KIND = float("nan")  # A kernel cannot raise, and a forgotten branch must not pass for another function.


class Activation(NamedTuple):
    """The arguments of out = f((x - centres) * scales + shifts), and with `grad` of the gradient of f's argument."""

    x: Address
    out: Address
    centres: Address  # float32 for each channel, like `scales` and `shifts`
    scales: Address
    shifts: Address
    settings: Address  # two float32: a slope, or bounds. Only for bounds that it does not know does LLVM use max.
    kind: int = IDENTITY
    grad: Address = None
    sums: Address = None  # (shard, channel, 2): of the gradient, and of its product with x - centres
    pairs: Address = None
    channels: int = 1
    # The band
    first_site: int = 0
    sites: int = 1
    shard: int = 0
    continues: int = False  # an earlier band has begun this shard's sums
    ends_shard: int = False


@inlined
def _function(kind: int, x: Vector, setting: float, high: float) -> Vector:
    if kind == IDENTITY:
        y = x
    elif kind == RELU:
        y = clamp_min(x, setting)
    elif kind == LEAKY_RELU:
        y = where(x > 0.0, x, setting * x)
    elif kind == SIGMOID:
        y = sigmoid(x)
    elif kind == TANH:
        y = tanh(x)
    elif kind in (RELU6, CLIP):
        y = clamp(x, setting, high)
    elif kind == HARDSIGMOID:
        y = clamp(x + 3.0, setting, high) * (1 / 6)
    elif kind == HARDSWISH:
        y = x * clamp(x + 3.0, setting, high) * (1 / 6)
    elif kind == SILU:
        y = x * sigmoid(x)
    elif kind == GELU:
        y = x * normal_distribution(x)[0]
    elif kind == TANH_GELU:
        y = x * sigmoid(x * multiply_add(x * x, _GELU_CUBIC, _GELU_LINEAR))
    elif kind == ELU:
        y = where(x > 0.0, x, setting * (exp_of_negative(0.0 - absolute(x)) - 1.0))
    else:
        y = x * _NO_SUCH_KIND
    return y


@inlined
def _gradient(kind: int, x: Vector, grad: Vector, setting: float, high: float) -> Vector:
    if kind == IDENTITY:
        dx = grad
    elif kind == RELU:
        dx = where(x > 0.0, grad, 0.0)
    elif kind == LEAKY_RELU:
        dx = where(x > 0.0, grad, setting * grad)
    elif kind == SIGMOID:
        y = sigmoid(x)
        dx = grad * (1.0 - y) * y
    elif kind == TANH:
        y = tanh(x)
        dx = grad * (1.0 - y * y)
    elif kind == RELU6:  # As in PyTorch, a value on a bound has a gradient through a clamp, but none here.
        dx = where(x > setting, where(x < high, grad, 0.0), 0.0)
    elif kind == CLIP:
        dx = where(x < setting, 0.0, where(x > high, 0.0, grad))
    elif kind == HARDSIGMOID:
        dx = where(absolute(x) < 3.0, grad * (1 / 6), 0.0)
    elif kind == HARDSWISH:
        dx = where(x > -3.0, where(x < 3.0, grad * multiply_add(x, 1 / 3, 0.5), grad), 0.0)
    elif kind == SILU:
        y = sigmoid(x)
        dx = flushed(grad * y * (1.0 + x * (1.0 - y)))
    elif kind == GELU:
        cdf, density = normal_distribution(x)
        dx = flushed(grad * multiply_add(x, density, cdf))
    elif kind == TANH_GELU:
        y = sigmoid(x * multiply_add(x * x, _GELU_CUBIC, _GELU_LINEAR))
        inner_slope = multiply_add(x * x, 3 * _GELU_CUBIC, _GELU_LINEAR)
        dx = flushed(grad * y * (1.0 + x * (1.0 - y) * inner_slope))
    elif kind == ELU:
        dx = where(x > 0.0, grad, flushed(grad * setting * exp_of_negative(0.0 - absolute(x))))
    else:
        dx = grad * _NO_SUCH_KIND
    return dx


class Terms(NamedTuple):
    """One channel's numbers of an `Activation`."""

    centre: float
    scale: float
    shift: float
    setting: float
    high: float


@inlined
def terms_of(op: Any, channel: int) -> Terms:
    """`op` has the fields of `Activation` from `centres` to `settings`."""
    settings = floats(op.settings)
    centre = floats(op.centres)[channel]
    return Terms(centre, floats(op.scales)[channel], floats(op.shifts)[channel], settings[0], settings[1])


@inlined
def activated(kind: int, terms: Terms, x: Vector) -> Vector:
    return _function(kind, multiply_add(x - terms.centre, terms.scale, terms.shift), terms.setting, terms.high)


@inlined
def _activate_row(kind: int, step: int, terms: Terms, x: int, out: int) -> None:
    at = 0
    while at < ROW_BYTES:
        store(out + at, activated(kind, terms, load(x + at, _WIDTH)))
        at += step


@inlined
def _differentiate_row(kind: int, step: int, terms: Terms, rows: tuple[int, int, int], sums: Pair) -> Pair:
    x, grad, out = rows
    centre, scale, shift, setting, high = terms
    linear, products = sums
    at = 0
    while at < ROW_BYTES:
        centred = load(x + at, _WIDTH) - centre
        dx = _gradient(kind, multiply_add(centred, scale, shift), load(grad + at, _WIDTH), setting, high)
        if kind != IDENTITY or out != grad:
            store(out + at, dx)
        linear = computed_here(linear + dx)
        products = computed_here(multiply_add(dx, centred, products))
        at += step
    return linear, products


@inlined
def activate_row(kind: int, terms: Terms, x: int, out: int) -> None:
    """Apply a cheap function to one row."""
    if kind == RELU:
        _activate_row(RELU, _STEP, terms, x, out)
    elif kind == HARDSWISH:
        _activate_row(HARDSWISH, _STEP, terms, x, out)
    elif kind == RELU6:
        _activate_row(RELU6, _STEP, terms, x, out)
    else:
        _activate_row(IDENTITY, _STEP, terms, x, out)


@inlined
def no_sums() -> Pair:
    return full(-0.0, _WIDTH), full(-0.0, _WIDTH)


@inlined
def differentiate_row(kind: int, terms: Terms, rows: tuple[int, int, int], sums: Pair) -> Pair:
    """Take one row's gradient through a cheap function, and add to the sums. `rows` are x, the gradient and out."""
    if kind == RELU:
        return _differentiate_row(RELU, _STEP, terms, rows, sums)
    if kind == HARDSWISH:
        return _differentiate_row(HARDSWISH, _STEP, terms, rows, sums)
    if kind == RELU6:
        return _differentiate_row(RELU6, _STEP, terms, rows, sums)
    return _differentiate_row(IDENTITY, _STEP, terms, rows, sums)


@Kernel
def activate(arguments: Pointer[Activation], task: int, tasks: int, step: int) -> None:
    """A step that LLVM does not know keeps it from unrolling the loop that has all the costly functions."""
    op = arguments[0]
    for site in sites_of(op):
        for channel in range(op.channels):
            row = row_at(op, site, channel)
            if op.kind < CHEAP_KINDS:
                activate_row(op.kind, terms_of(op, channel), op.x + row, op.out + row)
            else:
                _activate_row(op.kind, opaque(_STEP), terms_of(op, channel), op.x + row, op.out + row)


@Kernel
def activation_gradient(arguments: Pointer[Activation], task: int, tasks: int, step: int) -> None:
    """Without `out` it only sums, since the identity's gradient is `grad` itself."""
    op = arguments[0]
    begin_sums(op)
    for site in sites_of(op):
        for channel in range(op.channels):
            row = row_at(op, site, channel)
            rows = op.x + row, op.grad + row, (op.out or op.grad) + row
            if op.kind < CHEAP_KINDS:
                sums = differentiate_row(op.kind, terms_of(op, channel), rows, no_sums())
            else:
                sums = _differentiate_row(op.kind, opaque(_STEP), terms_of(op, channel), rows, no_sums())
            if op.sums:
                add_to_pair(pair_at(op, channel), *sums)
    end_sums(op)
