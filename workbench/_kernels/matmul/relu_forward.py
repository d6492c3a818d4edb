"""A pointwise convolution that reads a ReLU, and multiplies only the inputs that are not 0.

As in `relu_backward`, the vector runs along the output channels, so each lane's sums are transposed into the tile.
"""

from typing import NamedTuple

from workbench._kernels.layers.activations import activate_row
from workbench._kernels.layers.rows import sites_of
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import Address, floats, int32s, opaque, prefetch, stack_space
from workbench._kernels.runtime.processor import LANES, REGISTER, ROW_BYTES
from workbench._kernels.simd.functions import clamp_min, relu_floor
from workbench._kernels.simd.shuffles import load_transposed_strided, lowest_bit
from workbench._kernels.simd.vectors import (
    bits_as_floats,
    full_ints,
    lane_indices,
    load,
    load_where,
    multiply_add,
    store,
    where,
)

OUTPUTS = 64
"""The output channels that are summed in registers."""
MOST_CHANNELS = 128
_WORD = 32
_GROUP = 16
"""The lanes that are transposed together: one cache line of each row."""
_SUMS_BYTES = 4 * OUTPUTS
_BIAS_AT = _GROUP * _SUMS_BYTES
_MASKS_AT = _BIAS_AT + _SUMS_BYTES
_INPUTS_AT = _MASKS_AT + MOST_CHANNELS // _WORD * ROW_BYTES
_INPUT_PITCH = ROW_BYTES + 64  # The lines that one lane reads then lie in all the sets of the cache.
_WORK_SPACE = (_INPUTS_AT + MOST_CHANNELS * _INPUT_PITCH + 64) // 8


class ReluForward(NamedTuple):
    """The arguments of `relu_forward`."""

    y: Address
    rows: int  # a multiple of 4
    channels: int
    weights: Address  # (group of OUTPUTS rows, channel, OUTPUTS)
    bias: Address
    # The input, which is read as in `Activation`
    x: Address
    centres: Address
    scales: Address
    shifts: Address
    settings: Address
    kind: int
    fuse_relu: int = False
    # The band
    first_site: int = 0
    sites: int = 1


@inlined
def _read_inputs(op: ReluForward, site: int, work: int) -> None:
    """Write the input's rows, and for each lane and each 32 channels a word with a bit for each that is not 0."""
    for first in range(0, op.channels, _WORD):
        last = min(first + _WORD, op.channels)
        for channel in range(first, last):
            x = opaque(op.x + (site * op.channels + channel) * ROW_BYTES)
            activate_row(op, channel, x, work + _INPUTS_AT + channel * _INPUT_PITCH)
        bits = full_ints(0, LANES)
        channel = last
        while channel > first:
            channel = opaque(channel - 1)
            is_on = load(work + _INPUTS_AT + channel * _INPUT_PITCH, LANES) != 0.0
            bits = bits + bits - where(is_on, full_ints(-1, LANES), 0)
        store(work + _MASKS_AT + first // _WORD * ROW_BYTES, bits)


@inlined
def _sum_lane(op: ReluForward, lane: int, first_row: int, work: int) -> None:
    sums = load(work + _BIAS_AT, OUTPUTS)
    for first in range(0, op.channels, 2 * _WORD):
        words = int32s(work + _MASKS_AT + first // _WORD * ROW_BYTES)
        bits = words[lane] & 0xFFFFFFFF | (int(words[LANES + lane]) << _WORD if first + _WORD < op.channels else 0)
        inputs = work + _INPUTS_AT + first * _INPUT_PITCH + 4 * lane
        weights = op.weights + 4 * (first_row * op.channels + first * OUTPUTS)
        while bits:
            channel = lowest_bit(bits)
            bits = opaque(bits & (bits - 1))
            column = load(opaque(weights + channel * _SUMS_BYTES), OUTPUTS)
            sums = multiply_add(floats(inputs + channel * _INPUT_PITCH)[0], column, sums)
    store(work + lane % _GROUP * _SUMS_BYTES, sums)


@Kernel
def relu_forward(arguments: Pointer[ReluForward], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    work = (stack_space(_WORK_SPACE) + 63) & -64
    floor = relu_floor(op.fuse_relu != 0)
    for site in sites_of(op):
        _read_inputs(op, site, work)
        for first_row in range(0, op.rows, OUTPUTS):
            has_bias = lane_indices(OUTPUTS) < (op.rows - first_row if op.bias else 0)
            store(work + _BIAS_AT, load_where(op.bias + 4 * first_row, has_bias))
            for first_lane in range(0, LANES, _GROUP):
                y = op.y + (site * op.rows + first_row) * ROW_BYTES + 4 * first_lane
                for lane in range(_GROUP):
                    _sum_lane(op, opaque(first_lane + lane), first_row, work)
                    for row in range(OUTPUTS // _GROUP):
                        prefetch(y + (row * _GROUP + lane) * ROW_BYTES)
                for row in range(0, min(OUTPUTS, op.rows - first_row), 4):
                    at = opaque(y + row * ROW_BYTES)
                    for lane in range(0, _GROUP, REGISTER):
                        values = load_transposed_strided(opaque(work + 4 * row) + lane * _SUMS_BYTES, _SUMS_BYTES)
                        for index in range(4):
                            store(at + index * ROW_BYTES + 4 * lane, clamp_min(bits_as_floats(values[index]), floor))
