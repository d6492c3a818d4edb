"""The inner loop of `relu_backward`: the products of one input channel's nonzero lanes with up to four slots.

Each lane adds to the gradients of the weights, and has a dot product with them, which is its own gradient. `count`, the
number of slots, is a constant. The loop leaves the dot products in `partial`, in a form that suits the processor.
"""

from typing import NamedTuple

from workbench._kernels.matmul.slots import LANE_BYTES, SLOT
from workbench._kernels.runtime.jit import inlined
from workbench._kernels.runtime.memory import floats, opaque
from workbench._kernels.runtime.processor import HAS_AVX512, LANES, REGISTER, ROW_BYTES
from workbench._kernels.simd.shuffles import (
    count_bits,
    folded,
    folded_to_half,
    lowest_bit,
    reduce_sum_four,
    sums_of_fours,
)
from workbench._kernels.simd.vectors import FourVectors, Vector, full, load, load_expanded, multiply_add, store, where

PARTIAL_BYTES = ROW_BYTES if HAS_AVX512 else 4 * ROW_BYTES
_Addresses = tuple[int, int, int, int]


class Channel(NamedTuple):
    inputs: int  # the address of its row, which a 0 follows
    lanes: int  # a bit for each input that is not 0
    partial: int


@inlined
def _add_slot(slot: int, weights: Vector, x: float, grad: Vector, dx: Vector) -> tuple[Vector, Vector]:
    dy = load(slot, SLOT)
    return multiply_add(x, dy, grad), multiply_add(weights, dy, dx)


@inlined
def _take_lane(
    inputs: int, lanes: int, slots: _Addresses, weights: FourVectors, grads: FourVectors, count: int
) -> tuple[int, FourVectors, Vector]:
    """Multiply the lowest lane, and clear its bit. If none is left, the 0 after the row is multiplied by lane 0."""
    g0, g1, g2, g3 = grads
    lane = lowest_bit(lanes)
    x = floats(inputs)[lane]
    at = opaque(lane) % LANES * LANE_BYTES  # LLVM would compare and select.
    dy = load(slots[0] + at, SLOT)
    g0 = multiply_add(x, dy, g0)
    dx = weights[0] * dy
    if count > 1:
        g1, dx = _add_slot(slots[1] + at, weights[1], x, g1, dx)
    if count > 2:
        g2, dx = _add_slot(slots[2] + at, weights[2], x, g2, dx)
    if count > 3:
        g3, dx = _add_slot(slots[3] + at, weights[3], x, g3, dx)
    return opaque(lanes & (lanes - 1)), (g0, g1, g2, g3), dx


@inlined
def _four_at_a_time(channel: Channel, slots: _Addresses, weights: _Addresses, count: int) -> FourVectors:
    """The dot products are finished, and follow each other. Two sets of gradients take turns, so that none waits."""
    inputs, lanes, place = channel
    first = load(weights[0], SLOT)
    w = (
        first,
        load(weights[1], SLOT) if count > 1 else first,
        load(weights[2], SLOT) if count > 2 else first,
        load(weights[3], SLOT) if count > 3 else first,
    )
    zero = full(0.0, SLOT)
    even = odd = zero, zero, zero, zero
    while lanes:
        lanes, even, a = _take_lane(inputs, lanes, slots, w, even, count)
        lanes, odd, b = _take_lane(inputs, lanes, slots, w, odd, count)
        lanes, even, c = _take_lane(inputs, lanes, slots, w, even, count)
        lanes, odd, d = _take_lane(inputs, lanes, slots, w, odd, count)
        store(place, reduce_sum_four(a, b, c, d))
        place += 16
    return even[0] + odd[0], even[1] + odd[1], even[2] + odd[2], even[3] + odd[3]


@inlined
def _one_at_a_time(channel: Channel, slots: _Addresses, weights: _Addresses, count: int) -> FourVectors:
    """With few registers, each dot product is left as half of one, at `lane % 4 * ROW_BYTES + lane // 4 * 16`.

    Finishing it would make a chain of additions so long that the processor could not overlap the turns. Even the fold
    to half is put off until the next turn, where it keeps no multiply waiting.
    """
    inputs, lanes, place = channel
    g0 = g1 = g2 = g3 = full(0.0, SLOT)
    first = load(weights[0], SLOT)
    unfolded = full(0.0, REGISTER)
    while lanes:
        lane = lowest_bit(lanes)
        lanes = opaque(lanes & (lanes - 1))
        x = floats(inputs)[lane]
        at = lane * LANE_BYTES
        dy = load(slots[0] + at, SLOT)
        g0 = multiply_add(x, dy, g0)
        dx = first * dy
        if count > 1:
            g1, dx = _add_slot(slots[1] + at, load(weights[1], SLOT), x, g1, dx)
        if count > 2:
            g2, dx = _add_slot(slots[2] + at, load(weights[2], SLOT), x, g2, dx)
        store(place, folded_to_half(unfolded))
        if count > 3:
            g3, dx = _add_slot(slots[3] + at, load(weights[3], SLOT), x, g3, dx)
        unfolded = folded(dx)
        place = channel.partial + (lane * (ROW_BYTES + 4) & PARTIAL_BYTES - 16)
    store(place, folded_to_half(unfolded))
    return g0, g1, g2, g3


@inlined
def _expanded(channel: Channel, at: int) -> Vector:
    lane = at // 4
    earlier = count_bits(channel.lanes & (1 << lane) - 1)
    return load_expanded(channel.partial + 4 * earlier, channel.lanes >> lane, REGISTER)


@inlined
def _finished(channel: Channel, at: int) -> Vector:
    return where(load(channel.inputs + at, REGISTER) != 0.0, sums_of_fours(channel.partial + at, ROW_BYTES), 0.0)


multiply_lanes = _four_at_a_time if HAS_AVX512 else _one_at_a_time
"""Given the addresses of the slots and of their weights, it returns what the channel adds to the weights' gradients."""
dot_products_at = _expanded if HAS_AVX512 else _finished
"""The dot products of a register's lanes, from that byte of a row. A lane that was skipped gets 0."""
