"""Elementwise kernels: activations, sums and dropout. A task is a range of the buffer."""

import math
from typing import NamedTuple

from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import Address, floats, int32s, split_range
from workbench._kernels.simd.functions import (
    clamp,
    clamp_min,
    exp_of_negative,
    flushed,
    normal_distribution,
    relu_floor,
    sigmoid,
    tanh,
)
from workbench._kernels.simd.vectors import Vector, absolute, lane_indices, load, multiply_add, store, where

RELU, LEAKY_RELU, SIGMOID, TANH, RELU6, CLIP, HARDSIGMOID, HARDSWISH, SILU, GELU, TANH_GELU, ELU = range(12)
RANDOM_BITS = 24
_WIDTH = 16
_GELU_LINEAR = math.sqrt(8 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
_NO_SUCH_KIND = float("nan")  # A kernel cannot raise, and a forgotten branch must not pass for another function.


class Activation(NamedTuple):
    """The arguments of `activate` and `activation_gradient`."""

    kind: int
    settings: Address  # two float32, such as a slope, or bounds
    size: int
    x: Address  # for the gradient: the layer's output or its input, whichever its formula needs
    out: Address
    grad: Address = None


@Kernel
def activate(arguments: Pointer[Activation], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    first, last = split_range(op.size // _WIDTH, task, tasks)
    setting = floats(op.settings)[0]
    high = floats(op.settings)[1]
    for at in range(4 * _WIDTH * first, 4 * _WIDTH * last, 4 * _WIDTH):
        x = load(op.x + at, _WIDTH)
        if op.kind == RELU:
            y = clamp_min(x, 0.0)
        elif op.kind == LEAKY_RELU:
            y = where(x > 0.0, x, setting * x)
        elif op.kind == SIGMOID:
            y = sigmoid(x)
        elif op.kind == TANH:
            y = tanh(x)
        elif op.kind in (RELU6, CLIP):
            y = clamp(x, setting, high)
        elif op.kind == HARDSIGMOID:
            y = clamp(x + 3.0, 0.0, 6.0) * (1 / 6)
        elif op.kind == HARDSWISH:
            y = x * clamp(x + 3.0, 0.0, 6.0) * (1 / 6)
        elif op.kind == SILU:
            y = x * sigmoid(x)
        elif op.kind == GELU:
            y = x * normal_distribution(x)[0]
        elif op.kind == TANH_GELU:
            y = x * sigmoid(x * multiply_add(x * x, _GELU_CUBIC, _GELU_LINEAR))
        elif op.kind == ELU:
            y = where(x > 0.0, x, setting * (exp_of_negative(0.0 - absolute(x)) - 1.0))
        else:
            y = x * _NO_SUCH_KIND
        store(op.out + at, y)


@Kernel
def activation_gradient(arguments: Pointer[Activation], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    first, last = split_range(op.size // _WIDTH, task, tasks)
    setting = floats(op.settings)[0]
    high = floats(op.settings)[1]
    for at in range(4 * _WIDTH * first, 4 * _WIDTH * last, 4 * _WIDTH):
        saved = load(op.x + at, _WIDTH)
        grad = load(op.grad + at, _WIDTH)
        if op.kind == RELU:
            grad = where(saved > 0.0, grad, 0.0)
        elif op.kind == LEAKY_RELU:
            grad = where(saved > 0.0, grad, setting * grad)
        elif op.kind == SIGMOID:
            grad = grad * (1.0 - saved) * saved
        elif op.kind == TANH:
            grad = grad * (1.0 - saved * saved)
        elif op.kind == RELU6:  # As in PyTorch, a value on a bound has a gradient through a clamp, but none here.
            grad = where(saved > setting, where(saved < high, grad, 0.0), 0.0)
        elif op.kind == CLIP:
            grad = where(saved < setting, 0.0, where(saved > high, 0.0, grad))
        elif op.kind == HARDSIGMOID:
            grad = where(absolute(saved) < 3.0, grad * (1 / 6), 0.0)
        elif op.kind == HARDSWISH:
            grad = where(saved > -3.0, where(saved < 3.0, grad * multiply_add(saved, 1 / 3, 0.5), grad), 0.0)
        elif op.kind == SILU:
            logistic = sigmoid(saved)
            grad = flushed(grad * logistic * (1.0 + saved * (1.0 - logistic)))
        elif op.kind == GELU:
            cdf, density = normal_distribution(saved)
            grad = flushed(grad * multiply_add(saved, density, cdf))
        elif op.kind == TANH_GELU:
            logistic = sigmoid(saved * multiply_add(saved * saved, _GELU_CUBIC, _GELU_LINEAR))
            inner_slope = multiply_add(saved * saved, 3 * _GELU_CUBIC, _GELU_LINEAR)
            grad = flushed(grad * logistic * (1.0 + saved * (1.0 - logistic) * inner_slope))
        elif op.kind == ELU:
            grad = where(saved > 0.0, grad, flushed(grad * setting * exp_of_negative(0.0 - absolute(saved))))
        else:
            grad = grad * _NO_SUCH_KIND
        store(op.out + at, grad)


class Sum(NamedTuple):
    """The arguments of out = first + second."""

    size: int
    first: Address
    second: Address
    out: Address
    fuse_relu: int = False
    relu_output: Address = None


@Kernel
def add(arguments: Pointer[Sum], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    first, last = split_range(op.size // _WIDTH, task, tasks)
    floor = relu_floor(op.fuse_relu != 0)
    for at in range(4 * _WIDTH * first, 4 * _WIDTH * last, 4 * _WIDTH):
        total = load(op.first + at, _WIDTH) + load(op.second + at, _WIDTH)
        if op.relu_output:
            total = where(load(op.relu_output + at, _WIDTH) > 0.0, total, 0.0)
        store(op.out + at, clamp_min(total, floor))


class DropoutArguments(NamedTuple):
    """The arguments of `dropout`."""

    size: int
    x: Address
    out: Address
    keys: Address  # int32 (step, 2)
    salt: int  # tells the layers apart
    threshold: int  # of 2 ** RANDOM_BITS
    scale: Address  # one float32
    pixel: int = 0  # to drop whole channels: the number of values at one position of a tile
    positions: int = 1


@inlined
def _hash(bits: Vector) -> Vector:
    """A bijective hash in which each input bit flips half the output bits; the multipliers are MurmurHash3's."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@Kernel
def dropout(arguments: Pointer[DropoutArguments], task: int, tasks: int, step: int) -> None:
    """Drop values by a hash of the step's keys and their index, so that the backward pass is the same call."""
    op = arguments[0]
    keys = int32s(op.keys + 8 * step)
    scale = floats(op.scale)[0]
    first, last = split_range(op.size // _WIDTH, task, tasks)
    for index in range(_WIDTH * first, _WIDTH * last, _WIDTH):
        counter = index // (op.pixel * op.positions) * op.pixel + index % op.pixel if op.pixel else index
        noise = _hash(_hash(lane_indices(_WIDTH) + (counter + keys[0])) + (keys[1] + op.salt))
        kept = load(op.x + 4 * index, _WIDTH) * scale
        store(op.out + 4 * index, where((noise >> (32 - RANDOM_BITS)) < op.threshold, 0.0, kept))
