"""Activations, each with an optional scale and shift before it, which is how batch norm is applied."""

import math
from typing import NamedTuple

from workbench._kernels.layers.rows import SITES_PER_SUBTOTAL, channels_of, number_of, row_at, sites_of
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import Address, doubles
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
from workbench._kernels.simd.shuffles import reduce_sum
from workbench._kernels.simd.vectors import Vector, absolute, full, load, multiply_add, store, where

IDENTITY, RELU, LEAKY_RELU, SIGMOID, TANH, RELU6, CLIP, HARDSIGMOID, HARDSWISH, SILU, GELU, TANH_GELU, ELU = range(13)
_WIDTH = 16
_GELU_LINEAR = math.sqrt(8 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
_NO_SUCH_KIND = float("nan")  # A kernel cannot raise, and a forgotten branch must not pass for another function.


class Activation(NamedTuple):
    """The arguments of out = f((x - centres) * scales + shifts), and with `grad` of the gradient of f's argument."""

    x: Address
    out: Address
    kind: int = IDENTITY
    settings: Address = None  # two float32, such as a slope, or bounds
    centres: Address = None  # float32 for each channel, like `scales` and `shifts`
    scales: Address = None
    shifts: Address = None
    grad: Address = None
    sums: Address = None  # float64 (shard, channel, 2): of the gradient, and of its product with x - centres
    shard_bytes: int = 0
    # The band
    first_site: int = 0
    sites: int = 1
    first_channel: int = 0
    channels: int = 1
    shard: int = 0
    continues: int = False  # an earlier band has begun this shard's sums
    x_pitch: int = 0
    out_pitch: int = 0
    grad_pitch: int = 0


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
def _terms(op: Activation, channel: int) -> tuple[float, float, float]:
    """A channel's centre, scale and shift. The defaults change no bit, not even the sign of a zero."""
    return number_of(op.centres, channel, 0.0), number_of(op.scales, channel, 1.0), number_of(op.shifts, channel, -0.0)


@inlined
def _activate(op: Activation, kind: int) -> None:
    setting = number_of(op.settings, 0, 0.0)
    high = number_of(op.settings, 1, 0.0)
    for channel in channels_of(op):
        centre, scale, shift = _terms(op, channel)
        for site in sites_of(op):
            x = row_at(op, op.x, op.x_pitch, site, channel)
            out = row_at(op, op.out, op.out_pitch, site, channel)
            for at in range(0, ROW_BYTES, 4 * _WIDTH):
                scaled = multiply_add(load(x + at, _WIDTH) - centre, scale, shift)
                store(out + at, _function(kind, scaled, setting, high))


@Kernel
def activate(arguments: Pointer[Activation], task: int, tasks: int, step: int) -> None:
    """The cheapest functions get a loop of their own, since a branch would cost as much as they do."""
    op = arguments[0]
    if op.kind == IDENTITY:
        _activate(op, IDENTITY)
    elif op.kind == RELU:
        _activate(op, RELU)
    elif op.kind == HARDSWISH:
        _activate(op, HARDSWISH)
    else:
        _activate(op, op.kind)


@inlined
def _differentiate(op: Activation, kind: int) -> None:
    setting = number_of(op.settings, 0, 0.0)
    high = number_of(op.settings, 1, 0.0)
    last_site = op.first_site + op.sites
    for channel in channels_of(op):
        centre, scale, shift = _terms(op, channel)
        linear_total = product_total = 0.0
        for start in range(op.first_site, last_site, SITES_PER_SUBTOTAL):
            linear = products = full(0.0, _WIDTH)
            for site in range(start, min(start + SITES_PER_SUBTOTAL, last_site)):
                x = row_at(op, op.x, op.x_pitch, site, channel)
                grad = row_at(op, op.grad, op.grad_pitch, site, channel)
                out = row_at(op, op.out, op.out_pitch, site, channel) if kind != IDENTITY else 0
                for at in range(0, ROW_BYTES, 4 * _WIDTH):
                    centred = load(x + at, _WIDTH) - centre
                    dx = _gradient(kind, multiply_add(centred, scale, shift), load(grad + at, _WIDTH), setting, high)
                    if kind != IDENTITY:
                        store(out + at, dx)
                    linear = linear + dx
                    products = multiply_add(dx, centred, products)
            linear_total += reduce_sum(linear)
            product_total += reduce_sum(products)
        if op.sums:
            sums = doubles(op.sums + op.shard * op.shard_bytes + 16 * channel)
            sums[0] = linear_total + (sums[0] if op.continues else 0.0)
            sums[1] = product_total + (sums[1] if op.continues else 0.0)


@Kernel
def activation_gradient(arguments: Pointer[Activation], task: int, tasks: int, step: int) -> None:
    """For the identity it only sums, since the gradient is `grad` itself."""
    op = arguments[0]
    if op.kind == IDENTITY:
        _differentiate(op, IDENTITY)
    elif op.kind == RELU:
        _differentiate(op, RELU)
    elif op.kind == HARDSWISH:
        _differentiate(op, HARDSWISH)
    else:
        _differentiate(op, op.kind)
