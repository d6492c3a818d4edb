"""Activations, each with an optional scale and shift before it, which is how batch norm is applied."""

import math
from typing import Any, NamedTuple

from workbench._kernels.layers.rows import PAIR_BYTES, add_to_pair, begin_sums, sites_of, visit_row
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
from workbench._kernels.simd.vectors import Vector, absolute, full, load, multiply_add, store, where

IDENTITY, RELU, LEAKY_RELU, SIGMOID, TANH, RELU6, CLIP, HARDSIGMOID, HARDSWISH, SILU, GELU, TANH_GELU, ELU = range(13)
CHEAP = (IDENTITY, RELU, RELU6, HARDSWISH)
"""The functions that other kernels can apply as they read."""
_WIDTH = 16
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
    settings: Address  # two float32, such as a slope, or bounds
    kind: int = IDENTITY
    grad: Address = None
    sums: Address = None  # (shard, channel, PAIR_FLOATS): of the gradient, and of its product with x - centres
    channels: int = 1
    # The band
    first_site: int = 0
    sites: int = 1
    shard: int = 0
    continues: int = False  # an earlier band has begun this shard's sums
    ahead: Address = None


@inlined
def _function(kind: int, x: Vector, setting: float, high: float) -> Vector:
    if kind == IDENTITY:
        y = x
    elif kind == RELU:
        y = clamp_min(x, 0.0)
    elif kind == LEAKY_RELU:
        y = where(x > 0.0, x, setting * x)
    elif kind == SIGMOID:
        y = sigmoid(x)
    elif kind == TANH:
        y = tanh(x)
    elif kind in (RELU6, CLIP):
        y = clamp(x, setting, high)
    elif kind == HARDSIGMOID:
        y = clamp(x + 3.0, 0.0, 6.0) * (1 / 6)
    elif kind == HARDSWISH:
        y = x * clamp(x + 3.0, 0.0, 6.0) * (1 / 6)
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


@inlined
def cheap_function(kind: int, x: Vector) -> Vector:
    if kind == RELU:
        return _function(RELU, x, 0.0, 0.0)
    if kind == HARDSWISH:
        return _function(HARDSWISH, x, 0.0, 0.0)
    return _function(RELU6, x, 0.0, 6.0) if kind == RELU6 else x


@inlined
def cheap_gradient(kind: int, x: Vector, grad: Vector) -> Vector:
    if kind == RELU:
        return _gradient(RELU, x, grad, 0.0, 0.0)
    if kind == HARDSWISH:
        return _gradient(HARDSWISH, x, grad, 0.0, 0.0)
    return _gradient(RELU6, x, grad, 0.0, 6.0) if kind == RELU6 else grad


@inlined
def terms_of(op: Any, channel: int) -> tuple[float, float, float]:
    return floats(op.centres)[channel], floats(op.scales)[channel], floats(op.shifts)[channel]


@inlined
def _activate(op: Activation, kind: int, step: int) -> None:
    setting = floats(op.settings)[0]
    high = floats(op.settings)[1]
    for site in sites_of(op):
        for channel in range(op.channels):
            centre, scale, shift = terms_of(op, channel)
            row = visit_row(op, site, channel)
            at = 0
            while at < ROW_BYTES:
                scaled = multiply_add(load(op.x + row + at, _WIDTH) - centre, scale, shift)
                store(op.out + row + at, _function(kind, scaled, setting, high))
                at += step


@Kernel
def activate(arguments: Pointer[Activation], task: int, tasks: int, step: int) -> None:
    """The cheapest functions get an unrolled loop of their own, since a branch would cost as much as they do."""
    op = arguments[0]
    if op.kind == IDENTITY:
        _activate(op, IDENTITY, 4 * _WIDTH)
    elif op.kind == RELU:
        _activate(op, RELU, 4 * _WIDTH)
    elif op.kind == HARDSWISH:
        _activate(op, HARDSWISH, 4 * _WIDTH)
    else:
        _activate(op, op.kind, opaque(4 * _WIDTH))


@inlined
def _differentiate(op: Activation, kind: int, step: int) -> None:
    setting = floats(op.settings)[0]
    high = floats(op.settings)[1]
    sums = begin_sums(op) if op.sums else 0
    for site in sites_of(op):
        for channel in range(op.channels):
            centre, scale, shift = terms_of(op, channel)
            row = visit_row(op, site, channel)
            linear = products = full(-0.0, _WIDTH)
            at = 0
            while at < ROW_BYTES:
                centred = load(op.x + row + at, _WIDTH) - centre
                grad = load(op.grad + row + at, _WIDTH)
                dx = _gradient(kind, multiply_add(centred, scale, shift), grad, setting, high)
                if kind != IDENTITY:
                    store(op.out + row + at, dx)
                linear = linear + dx
                products = multiply_add(dx, centred, products)
                at += step
            if sums:
                add_to_pair(sums + channel * PAIR_BYTES, linear, products)


@Kernel
def activation_gradient(arguments: Pointer[Activation], task: int, tasks: int, step: int) -> None:
    """For the identity it only sums, since the gradient is `grad` itself."""
    op = arguments[0]
    if op.kind == IDENTITY:
        _differentiate(op, IDENTITY, 4 * _WIDTH)
    elif op.kind == RELU:
        _differentiate(op, RELU, 4 * _WIDTH)
    elif op.kind == HARDSWISH:
        _differentiate(op, HARDSWISH, 4 * _WIDTH)
    else:
        _differentiate(op, op.kind, opaque(4 * _WIDTH))
