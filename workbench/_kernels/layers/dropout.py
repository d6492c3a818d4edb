"""Dropout. A task is a range of the buffer."""

from typing import NamedTuple

from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import Address, floats, int32s, split_range
from workbench._kernels.simd.vectors import Vector, lane_indices, load, store, where

RANDOM_BITS = 24
_WIDTH = 16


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
