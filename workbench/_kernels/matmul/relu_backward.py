"""Both gradients of a convolution that reads a ReLU, computed only where that ReLU is on.

An input that is 0 adds nothing to the weights' gradient, and the ReLU discards its own. To skip it, the vector must run
along the output channels. So the output's gradient is first transposed into *slots*, each of which is (lane, SLOT)
for SLOT channels of one site. The weights and their gradients are (input channel, tap, slot, SLOT).
"""

from typing import NamedTuple

from workbench._kernels.layers.rows import clear, sites_of
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.lookahead import fetch_ahead
from workbench._kernels.runtime.memory import Address, floats, int64s, opaque, stack_space
from workbench._kernels.runtime.processor import LANES, REGISTER, ROW_BYTES
from workbench._kernels.simd.shuffles import folded_to_four, lane_bits, load_transposed, lowest_bit, sums_of_fours
from workbench._kernels.simd.vectors import Vector, bits_as_floats, full, load, multiply_add, store, where

SLOT = 16
MOST_SLOTS = 512
"""The most slots under one window."""
_LIST_SPACE = 2 * MOST_SLOTS + 8
_PARTIAL_SPACE = 2 * LANES + 8
_LANE_BYTES = 4 * SLOT
_SLOT_BYTES = LANES * _LANE_BYTES


class Slots(NamedTuple):
    """The arguments of `transpose_slots`."""

    dy: Address
    rows: int
    out: Address
    zeros: Address  # one row
    bias_grads: Address = None  # padded to whole slots
    shard_bytes: int = 0
    # The band
    first_site: int = 0
    sites: int = 1
    shard: int = 0
    continues: int = False  # an earlier band has begun this shard's sums
    ahead: Address = None  # a cursor for `fetch_ahead`


@Kernel
def transpose_slots(arguments: Pointer[Slots], task: int, tasks: int, step: int) -> None:
    """Transpose the output's gradient, and sum the bias's."""
    op = arguments[0]
    table = stack_space(REGISTER)
    width = op.rows + -op.rows % SLOT
    for site in sites_of(op):
        for first in range(0, width, REGISTER):
            for index in range(REGISTER):
                row = first + index
                int64s(table)[index] = op.dy + site * op.rows * ROW_BYTES + row * ROW_BYTES if row < op.rows else op.zeros
            out = op.out + site * width * ROW_BYTES + first // SLOT * _SLOT_BYTES + 4 * (first % SLOT)
            sums = full(0.0, REGISTER)
            at = 0
            while at != ROW_BYTES:
                fetch_ahead(op.ahead, 1)
                a, b, c, d = load_transposed(table, at)
                store(out, a)
                store(out + _LANE_BYTES, b)
                store(out + 2 * _LANE_BYTES, c)
                store(out + 3 * _LANE_BYTES, d)
                sums = sums + ((bits_as_floats(a) + bits_as_floats(b)) + (bits_as_floats(c) + bits_as_floats(d)))
                out += 4 * _LANE_BYTES
                at = opaque(at + 16)
            if op.bias_grads:
                bias_grads = op.bias_grads + op.shard * op.shard_bytes + 4 * first
                store(bias_grads, sums + load(bias_grads, REGISTER) if op.continues or site > op.first_site else sums)


class ReluBackward(NamedTuple):
    """The arguments of `relu_backward`. Its sites are those of the input."""

    x: Address
    dx: Address
    indirection: Address  # int64 (site, tap): the slots of the output whose tap reads this site, or `padding`
    padding: Address
    taps: int
    slots: int  # of one site
    inputs: int  # channels
    weights: Address
    grads: Address
    shard_bytes: int
    # The band
    first_site: int = 0
    sites: int = 1
    shard: int = 0
    continues: int = False  # an earlier band has begun this shard's sums
    ahead: Address = None  # a cursor for `fetch_ahead`


@inlined
def _list_slots(op: ReluBackward, site: int, listed: int) -> int:
    """List the address of each slot that read a site, and its offset in a channel's weights. Returns their number."""
    count = 0
    for tap in range(op.taps):
        pixel = int64s(op.indirection)[site * op.taps + tap]
        for slot in range(op.slots if pixel != op.padding else 0):
            int64s(listed)[2 * count] = pixel + slot * _SLOT_BYTES
            int64s(listed)[2 * count + 1] = (tap * op.slots + slot) * _LANE_BYTES
            count += 1
    return count


@inlined
def _add_slot(slot: int, weights: Vector, x: float, grad: Vector, dx: Vector) -> tuple[Vector, Vector]:
    dy = load(slot, SLOT)
    return multiply_add(x, dy, grad), multiply_add(weights, dy, dx)


@inlined
def _microkernel(op: ReluBackward, site: int, listed: int, partial: int, is_first: bool, count: int) -> None:
    """Add what up to four slots give to both gradients. `count` is a constant.

    Each lane's dot product is left as four partial sums, and all are finished together. Finishing each in the loop
    would make a chain of additions so long that the processor could not overlap the turns.
    """
    slots = int64s(listed)
    s0, at0, s1, at1, s2, at2, s3, at3 = slots[0], slots[1], slots[2], slots[3], slots[4], slots[5], slots[6], slots[7]
    zero = full(0.0, SLOT)
    stride = op.taps * op.slots * _LANE_BYTES
    for channel in range(op.inputs):
        row = op.x + site * op.inputs * ROW_BYTES + channel * ROW_BYTES
        weights = op.weights + channel * stride
        grads = op.grads + op.shard * op.shard_bytes + channel * stride
        g0 = g1 = g2 = g3 = zero
        w0 = load(weights + at0, SLOT)
        w1 = load(weights + at1, SLOT) if count > 1 else zero
        lanes = lane_bits(load(row, LANES) != 0.0)
        fetch_ahead(op.ahead, 4)
        while lanes:
            lane = lowest_bit(lanes)
            lanes = opaque(lanes & (lanes - 1))
            x = floats(row)[lane]
            at = lane * _LANE_BYTES
            dy = load(s0 + at, SLOT)
            g0 = multiply_add(x, dy, g0)
            dx = w0 * dy
            if count > 1:
                g1, dx = _add_slot(s1 + at, w1, x, g1, dx)
            if count > 2:
                g2, dx = _add_slot(s2 + at, load(weights + at2, SLOT), x, g2, dx)
            if count > 3:
                g3, dx = _add_slot(s3 + at, load(weights + at3, SLOT), x, g3, dx)
            store(partial + 16 * lane, folded_to_four(dx))
        dx_row = op.dx + site * op.inputs * ROW_BYTES + channel * ROW_BYTES
        for at in range(0, ROW_BYTES, 4 * REGISTER):
            sums = where(load(row + at, REGISTER) != 0.0, sums_of_fours(partial + 4 * at), 0.0)
            store(dx_row + at, sums if is_first else sums + load(dx_row + at, REGISTER))
        store(grads + at0, load(grads + at0, SLOT) + g0)
        if count > 1:
            store(grads + at1, load(grads + at1, SLOT) + g1)
        if count > 2:
            store(grads + at2, load(grads + at2, SLOT) + g2)
        if count > 3:
            store(grads + at3, load(grads + at3, SLOT) + g3)


@Kernel
def relu_backward(arguments: Pointer[ReluBackward], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    listed = stack_space(_LIST_SPACE)
    partial = (stack_space(_PARTIAL_SPACE) + 63) & -64
    clear(partial, 16 * LANES)  # Stale numbers are harmless, but stray bits could be slow subnormals.
    if not op.continues:
        clear(op.grads + op.shard * op.shard_bytes, op.shard_bytes)
    for site in sites_of(op):
        left = _list_slots(op, site, listed)
        if not left:
            clear(op.dx + site * op.inputs * ROW_BYTES, op.inputs * ROW_BYTES)
        at = listed
        while left:
            count = 3 if left in (5, 6, 9) else min(left, 4)
            if count == 4:
                _microkernel(op, site, at, partial, at == listed, 4)
            elif count == 3:
                _microkernel(op, site, at, partial, at == listed, 3)
            elif count == 2:
                _microkernel(op, site, at, partial, at == listed, 2)
            else:
                _microkernel(op, site, at, partial, at == listed, 1)
            left -= count
            at += 16 * count
