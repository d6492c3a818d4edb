"""A pointwise convolution that reads a ReLU, and multiplies only the inputs that are not 0.

As in `relu_backward`, the vector runs along the output channels, so each lane's sums are transposed into the tile.
"""

from typing import NamedTuple

from workbench._kernels.layers.activations import IDENTITY, RELU, RELU6, activated, terms_of
from workbench._kernels.layers.norm import count_of, samples_at, with_moments
from workbench._kernels.layers.rows import Pair, clear, sites_of
from workbench._kernels.runtime.bands import prefetch_ahead
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import Address, floats, int32s, opaque, stack_space
from workbench._kernels.runtime.processor import HAS_AVX512, LANES, REGISTER, ROW_BYTES
from workbench._kernels.simd.functions import clamp_min, relu_floor
from workbench._kernels.simd.shuffles import load_transposed_strided, lowest_bit
from workbench._kernels.simd.vectors import (
    Vector,
    bits_as_floats,
    full,
    full_ints,
    lane_indices,
    load,
    load_where,
    multiply_add,
    store,
    store_where,
    where,
)

OUTPUTS = 64
"""The output channels that are summed in registers."""
_WORD = 32
MOST_CHANNELS = 4 * _WORD
"""`_sum_lane` takes two pairs of words, since a loop over them would slow the usual single pair."""
_GROUP = 16
"""The lanes that are read, summed and transposed together: one cache line of each row."""
_LINE = 4 * _GROUP
_SUMS_BYTES = 4 * OUTPUTS
_BIAS_AT = _GROUP * _SUMS_BYTES
_MASKS_AT = _BIAS_AT + _SUMS_BYTES
_INPUTS_AT = _MASKS_AT + MOST_CHANNELS // _WORD * _LINE
_MOMENT_BYTES = 2 * _SUMS_BYTES
MOMENT_FLOATS = LANES // _GROUP * _MOMENT_BYTES // 4
"""The size of `moments` for each OUTPUTS rows."""
_WORK_SPACE = (_INPUTS_AT + MOST_CHANNELS * _LINE + 64) // 8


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
    # For a batch norm, as in `gather_moments`
    whole_sites: int = 0
    last_lanes: int = 0
    sums: Address = None
    shard_centres: Address = None
    counts: Address = None
    moments: Address = None  # (group of OUTPUTS rows, group of lanes, 2, OUTPUTS), for the shard at hand
    # The band
    first_site: int = 0
    sites: int = 1
    shard: int = 0
    continues: int = False  # an earlier band has begun this shard's sums
    ends_shard: int = False
    ahead: Address = None  # as in `prefetch_ahead`


@inlined
def _read_inputs(op: ReluForward, kind: int, x: int, work: int) -> None:
    """Write a group's inputs, and for each lane and each 32 channels a word with a bit for each that is not 0."""
    for first in range(0, op.channels, _WORD):
        bits = full_ints(0, _GROUP)
        bit = full_ints(1, _GROUP)
        channel = first
        while channel < min(first + _WORD, op.channels):
            inputs = activated(kind, terms_of(op, channel), load(x + channel * ROW_BYTES, _GROUP))
            store(work + _INPUTS_AT + channel * _LINE, inputs)
            bits = where(inputs != 0.0, bits | bit, bits)
            bit = bit + bit
            channel = opaque(channel + 1)
        store(work + _MASKS_AT + first // _WORD * _LINE, bits)


@inlined
def _add_lowest(bits: int, inputs: int, weights: int, sums: Vector) -> tuple[int, Vector]:
    """Add the products of the input that has the lowest bit, and clear that bit."""
    at = opaque(lowest_bit(bits) * _LINE)
    column = load(opaque(weights + at * (_SUMS_BYTES // _LINE)), OUTPUTS)
    return opaque(bits & (bits - 1)), multiply_add(floats(inputs + at)[0], column, sums)


@inlined
def _add_inputs(weights: int, lane: int, first: int, work: int, pair: Pair) -> Pair:
    """Add the products of a lane's inputs in 64 channels.

    With AVX-512 the sums take only four registers. Two sets take turns, so that no multiply waits for another.
    """
    sums, others = pair
    words = int32s(work + _MASKS_AT + first // _WORD * _LINE)
    bits = words[lane] & 0xFFFFFFFF | int(words[_GROUP + lane]) << _WORD
    inputs = opaque(work + _INPUTS_AT + first * _LINE + 4 * lane)
    weights = opaque(weights + first * _SUMS_BYTES)
    while bits:
        bits, sums = _add_lowest(bits, inputs, weights, sums)
        if HAS_AVX512 and bits:
            bits, others = _add_lowest(bits, inputs, weights, others)
    return sums, others


@inlined
def _sum_lane(op: ReluForward, lane: int, first_row: int, work: int) -> None:
    weights = op.weights + 4 * first_row * op.channels
    sums = _add_inputs(weights, lane, 0, work, (load(work + _BIAS_AT, OUTPUTS), full(-0.0, OUTPUTS)))
    if op.channels > 2 * _WORD:
        sums = _add_inputs(weights, lane, 2 * _WORD, work, sums)
    store(work + lane * _SUMS_BYTES, sums[0] + sums[1])


@inlined
def _write_rows(op: ReluForward, y: int, rows: int, work: int) -> None:
    """Transpose a group's sums into the tile."""
    floor = relu_floor(op.fuse_relu != 0)
    for row in range(0, rows, 4):
        at = opaque(y + row * ROW_BYTES)
        for lane in range(0, _GROUP, REGISTER):
            values = load_transposed_strided(opaque(work + 4 * row) + lane * _SUMS_BYTES, _SUMS_BYTES)
            for index in range(4):
                store(at + index * ROW_BYTES + 4 * lane, clamp_min(bits_as_floats(values[index]), floor))


@inlined
def _moments_at(op: ReluForward, first_row: int, first_lane: int) -> int:
    return int(op.moments + first_row // OUTPUTS * 4 * MOMENT_FLOATS + first_lane // _GROUP * _MOMENT_BYTES)


@inlined
def _add_moments(op: ReluForward, site: int, first_row: int, first_lane: int, work: int) -> None:
    """Before the transposition each channel has its own lane, so its moments stay in registers."""
    centres = op.shard_centres + 4 * (op.shard * op.rows + first_row)
    is_row = lane_indices(OUTPUTS) < op.rows - first_row
    if not op.continues and site == op.first_site and first_lane == 0:
        store_where(centres, load(work, OUTPUTS), is_row)
    centre = load_where(centres, is_row)
    sums = full(-0.0, OUTPUTS), full(-0.0, OUTPUTS)
    lane = 0
    while lane < min(_GROUP, samples_at(op, site) - first_lane):
        sums = with_moments(sums, load(work + lane * _SUMS_BYTES, OUTPUTS), centre)
        lane = opaque(lane + 1)
    moments = _moments_at(op, first_row, first_lane)
    store(moments, load(moments, OUTPUTS) + sums[0])
    store(moments + _SUMS_BYTES, load(moments + _SUMS_BYTES, OUTPUTS) + sums[1])


@inlined
def _end_moments(op: ReluForward) -> None:
    sums = floats(op.sums + 8 * op.shard * op.rows)
    for row in range(op.rows):
        linear = squares = 0.0
        for first_lane in range(0, LANES, _GROUP):
            moments = floats(_moments_at(op, row, first_lane) + 4 * (row % OUTPUTS))
            linear += moments[0]
            squares += moments[OUTPUTS]
        sums[2 * row] = linear
        sums[2 * row + 1] = squares


@Kernel
def relu_forward(arguments: Pointer[ReluForward], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    work = (stack_space(_WORK_SPACE) + 63) & -64
    clear(work + _MASKS_AT, _INPUTS_AT - _MASKS_AT)  # The second word of a pair may have no channels.
    if op.sums and not op.continues:
        clear(op.moments, -(-op.rows // OUTPUTS) * 4 * MOMENT_FLOATS)
        count_of(op, op.shard)[0] = 0
    for site in sites_of(op):
        if op.sums:
            count_of(op, op.shard)[0] += samples_at(op, site)
        for first_lane in range(0, LANES, _GROUP):
            x = op.x + site * op.channels * ROW_BYTES + 4 * first_lane
            if op.kind == RELU:
                _read_inputs(op, RELU, x, work)
            elif op.kind == RELU6:
                _read_inputs(op, RELU6, x, work)
            else:
                _read_inputs(op, IDENTITY, x, work)
            for first_row in range(0, op.rows, OUTPUTS):
                has_bias = lane_indices(OUTPUTS) < (op.rows - first_row if op.bias else 0)
                store(work + _BIAS_AT, load_where(op.bias + 4 * first_row, has_bias))
                y = op.y + (site * op.rows + first_row) * ROW_BYTES + 4 * first_lane
                for lane in range(_GROUP):
                    _sum_lane(op, opaque(lane), first_row, work)
                    prefetch_ahead(op.ahead)
                _write_rows(op, y, min(OUTPUTS, op.rows - first_row), work)
                if op.sums:
                    _add_moments(op, site, first_row, first_lane, work)
    if op.sums and op.ends_shard:
        _end_moments(op)
