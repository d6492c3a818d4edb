"""Functions of vectors, lane by lane. All of them pass NaN on."""

from typing import Any

import numpy as np

from workbench._kernels.runtime.jit import inlined
from workbench._kernels.simd.vectors import Vector, absolute, bits_as_floats, bits_as_ints, multiply_add, where

_TINY = 1e-30
ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in a float's low bits.
_LOG2_E = 1.4426950408889634
_LN2_HIGH = 0.693359375  # Few bits, so that its product with the exponent is exact.
_LN2_LOW = 0.6931471805599453 - _LN2_HIGH


@inlined
def clamp_min(x: Vector, floor: float) -> Vector:
    return where(x < floor, floor, x)


@inlined
def relu_floor(fuse_relu: bool) -> Any:
    """The lower bound of a fused ReLU. Without one it is minus infinity, since clamping is cheaper than a branch."""
    return np.float32(0.0 if fuse_relu else -np.inf)


@inlined
def clamp(x: Vector, low: float, high: float) -> Vector:
    raised = clamp_min(x, low)
    return where(raised > high, high, raised)


@inlined
def flushed(x: Vector) -> Vector:
    """Flush to zero what is about to become subnormal, on which many processors take a hundred times as long."""
    return where(absolute(x) < _TINY, 0.0, x)


@inlined
def exp_of_negative(x: Vector) -> Vector:
    """e^x for x <= 0, within 2 ulp down to e^-80, which it gives for everything below."""
    x = clamp_min(x, -80.0)
    shifted = multiply_add(x, _LOG2_E, ROUNDER)
    power = shifted - ROUNDER
    rest = multiply_add(power, -_LN2_LOW, multiply_add(power, -_LN2_HIGH, x))
    series = multiply_add(multiply_add(multiply_add(rest, 1 / 5040, 1 / 720), rest, 1 / 120), rest, 1 / 24)
    series = multiply_add(multiply_add(multiply_add(series, rest, 1 / 6), rest, 0.5), rest, 1.0)
    return multiply_add(series, rest, 1.0) * bits_as_floats((bits_as_ints(shifted) + 127) << 23)


@inlined
def sigmoid(x: Vector) -> Vector:
    small = exp_of_negative(0.0 - absolute(x))
    return flushed(where(x < 0.0, small, 1.0) / (1.0 + small))


@inlined
def tanh(x: Vector) -> Vector:
    small = exp_of_negative(-2.0 * absolute(x))
    magnitude = (1.0 - small) / (1.0 + small)
    # Near 0 that difference cancels, and the Taylor series takes over.
    square = x * x
    series = multiply_add(multiply_add(multiply_add(square, -17 / 315, 2 / 15), square, -1 / 3), square, 1.0)
    return where(square < 0.04, x * series, where(x < 0.0, 0.0 - magnitude, magnitude))


@inlined
def normal_distribution(x: Vector) -> tuple[Vector, Vector]:
    """The standard normal CDF at x, within 2e-7 (Abramowitz and Stegun, 26.2.17), and the density at x."""
    density = flushed(exp_of_negative(-0.5 * x * x) * 0.3989422804014327)
    t = 1.0 / multiply_add(absolute(x), 0.2316419, 1.0)
    series = multiply_add(multiply_add(multiply_add(t, 1.330274429, -1.821255978), t, 1.781477937), t, -0.356563782)
    tail = density * t * multiply_add(series, t, 0.319381530)
    return where(x < 0.0, tail, 1.0 - tail), density
