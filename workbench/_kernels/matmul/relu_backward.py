"""Both gradients of a convolution that reads a ReLU, computed only where that ReLU is on.

An input that is 0 adds nothing to the weights' gradient, and the ReLU discards its own. To skip it, the vector must run
along the output channels, so the output's gradient is read from `slots`.
"""

from typing import NamedTuple

from workbench._kernels.layers.activations import IDENTITY, RELU6, activate_row, terms_of
from workbench._kernels.layers.rows import add_to_pair, begin_sums, clear, nonzero_lanes, pair_at, sites_of
from workbench._kernels.matmul.slots import LANE_BYTES, SLOT, SLOT_BYTES
from workbench._kernels.runtime.bands import prefetch_ahead
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import Address, floats, int64s, opaque, stack_space
from workbench._kernels.runtime.processor import HAS_AVX512, LANES, REGISTER, ROW_BYTES
from workbench._kernels.simd.shuffles import (
    computed_here,
    folded,
    folded_to_half,
    lowest_bit,
    sums_of_eights,
    sums_of_fours,
)
from workbench._kernels.simd.vectors import Vector, full, load, multiply_add, store, where

MOST_SLOTS = 512
"""The most slots under one window."""
_LIST_SPACE = 2 * MOST_SLOTS + 8
_CHANNELS = 64
"""The most input channels whose rows are kept at once."""
_PARTIAL_BYTES = 2 * REGISTER * LANES
_WORK_SPACE = (2 * _PARTIAL_BYTES + (_CHANNELS + 1) * (ROW_BYTES + 8) + 64) // 8


class ReluBackward(NamedTuple):
    """The arguments of `relu_backward`. Its sites are those of the input."""

    dx: Address
    indirection: Address  # int64 (site, tap): the slots of the output whose tap reads this site, or `padding`
    padding: Address
    taps: int
    slots: int  # of one site
    channels: int
    weights: Address
    grads: Address
    shard_bytes: int
    # The input, which is read as in `Activation`
    x: Address
    centres: Address
    scales: Address
    shifts: Address
    settings: Address
    kind: int
    gradient_kind: int = IDENTITY
    sums: Address = None  # as in `activation_gradient`
    # The band
    first_site: int = 0
    sites: int = 1
    shard: int = 0
    continues: int = False  # an earlier band has begun this shard's sums
    ahead: Address = None  # as in `prefetch_ahead`


@inlined
def _list_slots(op: ReluBackward, site: int, listed: int) -> int:
    """List the address of each slot that read a site, and its offset in a channel's weights. Returns their number."""
    count = 0
    for tap in range(op.taps):
        pixel = int64s(op.indirection)[site * op.taps + tap]
        for slot in range(op.slots if pixel != op.padding else 0):
            int64s(listed)[2 * count] = pixel + slot * SLOT_BYTES
            int64s(listed)[2 * count + 1] = (tap * op.slots + slot) * LANE_BYTES
            count += 1
    return count


@inlined
def _add_slot(slot: int, weights: Vector, x: float, grad: Vector, dx: Vector) -> tuple[Vector, Vector]:
    dy = load(slot, SLOT)
    return multiply_add(x, dy, grad), multiply_add(weights, dy, dx)


@inlined
def _place_of(lane: int) -> int:
    """The offset of a lane's partial sums. With AVX2 it is `lane % 4 * ROW_BYTES + lane // 4 * 16`."""
    return 32 * lane if HAS_AVX512 else lane * (ROW_BYTES + 4) & _PARTIAL_BYTES - 16


@inlined
def _dot_products(partial: int, at: int) -> Vector:
    """Finish the dot products of a register's lanes, from byte `at` of a row."""
    if HAS_AVX512:
        return sums_of_eights(partial + 8 * at)
    return sums_of_fours(partial + at, ROW_BYTES)


@inlined
def _slot_weights(loaded: Vector, address: int) -> Vector:
    """AVX2 has too few registers to keep them through a loop."""
    return loaded if HAS_AVX512 else load(address, SLOT)


@inlined
def _microkernel(
    op: ReluBackward, listed: int, channel: int, inputs: int, lanes: int, partial: int, count: int
) -> None:
    """Add what up to four slots give to one channel's gradients. `count` is a constant.

    Each lane's dot product is left as half a register, and all are finished together. Finishing each in the loop would
    make a chain of additions so long that the processor could not overlap the turns. With AVX2, even the fold to half
    is put off until the next turn, where it keeps no multiply waiting.
    """
    slots = int64s(listed)
    s0, at0, s1, at1, s2, at2, s3, at3 = slots[0], slots[1], slots[2], slots[3], slots[4], slots[5], slots[6], slots[7]
    stride = op.taps * op.slots * LANE_BYTES
    weights = op.weights + channel * stride
    grads = op.grads + op.shard * op.shard_bytes + channel * stride
    g0 = g1 = g2 = g3 = full(0.0, SLOT)
    p1, p2, p3 = opaque(weights + at1), opaque(weights + at2), opaque(weights + at3)
    w0 = load(weights + at0, SLOT)
    w1 = load(p1, SLOT) if count > 1 else w0
    w2 = load(p2, SLOT) if count > 2 else w0
    w3 = load(p3, SLOT) if count > 3 else w0
    unfolded = full(0.0, REGISTER)
    place = partial
    while lanes:
        lane = lowest_bit(lanes)
        lanes = opaque(lanes & (lanes - 1))
        x = floats(inputs)[lane]
        at = lane * LANE_BYTES
        dy = load(s0 + at, SLOT)
        g0 = multiply_add(x, dy, g0)
        dx = w0 * dy
        if count > 1:
            g1, dx = _add_slot(s1 + at, _slot_weights(w1, p1), x, g1, dx)
        if count > 2:
            g2, dx = _add_slot(s2 + at, _slot_weights(w2, p2), x, g2, dx)
        if not HAS_AVX512:
            store(place, folded_to_half(unfolded))
        if count > 3:
            g3, dx = _add_slot(s3 + at, _slot_weights(w3, p3), x, g3, dx)
        unfolded = folded(dx)
        place = partial + _place_of(lane)
        if HAS_AVX512:
            store(place, folded_to_half(unfolded))
    if not HAS_AVX512:
        store(place, folded_to_half(unfolded))
    store(grads + at0, load(grads + at0, SLOT) + g0)
    if count > 1:
        store(grads + at1, load(grads + at1, SLOT) + g1)
    if count > 2:
        store(grads + at2, load(grads + at2, SLOT) + g2)
    if count > 3:
        store(grads + at3, load(grads + at3, SLOT) + g3)


@inlined
def _read_input(op: ReluBackward, site: int, channel: int, inputs: int) -> int:
    """Write an input's row, and return a bit for each lane that is not 0."""
    x = op.x + (site * op.channels + channel) * ROW_BYTES
    activate_row(op.kind, terms_of(op, channel), x, inputs)
    return nonzero_lanes(inputs)


@inlined
def _add_round(dx: int, partial: int, is_first: bool) -> None:
    """Add one round's dot products to a row of the input's gradient. The lanes that were skipped get stale numbers."""
    for at in range(0, ROW_BYTES, 4 * REGISTER):
        sums = _dot_products(partial, at)
        store(dx + at, sums if is_first else sums + load(dx + at, REGISTER))


@inlined
def _finish(op: ReluBackward, channel: int, row: int, inputs: int, partial: int, is_first: bool) -> None:
    """Add the last round, keep the gradient only where the ReLU is on, and add to the batch norm's sums."""
    x = opaque(op.x + row)
    dx = opaque(op.dx + row)
    centre = floats(op.centres)[channel]
    linear = products = full(-0.0, REGISTER)
    for at in range(0, ROW_BYTES, 4 * REGISTER):
        sums = _dot_products(partial, at)
        sums = where(load(inputs + at, REGISTER) != 0.0, sums if is_first else sums + load(dx + at, REGISTER), 0.0)
        if op.gradient_kind == RELU6:
            sums = where(load(inputs + at, REGISTER) < 6.0, sums, 0.0)
        store(dx + at, sums)
        linear = computed_here(linear + sums)
        products = computed_here(multiply_add(sums, load(x + at, REGISTER) - centre, products))
    if op.sums:
        add_to_pair(pair_at(op, op.shard, channel), linear, products)


@inlined
def _visit_channels(op: ReluBackward, site: int, first: int, last: int, listed: int, slots: int, work: int) -> None:
    """Go through the slots four at a time, which stay in the cache for all those channels.

    The first round also reads the inputs, and the last finishes their gradients. These steps run a channel
    before and after the products, so that no step waits for the stores of another.
    """
    lanes = int64s(work + 2 * _PARTIAL_BYTES + _CHANNELS * ROW_BYTES - 8 * first)
    rows = work + 2 * _PARTIAL_BYTES
    kept = 3 if slots <= 4 else _CHANNELS - 1  # In a single round the inputs can share four rows, which stay cached.
    pixel = site * op.channels * ROW_BYTES
    left = slots
    while left:
        count = 3 if left in (5, 6, 9) else min(left, 4)
        for channel in range(first - 1, last + 1):
            inputs = rows + (channel & kept) * ROW_BYTES
            partial = work + (channel & 1) * _PARTIAL_BYTES
            if left == slots and channel + 1 < last:
                prefetch_ahead(op.ahead)
                lanes[channel + 1] = _read_input(op, site, channel + 1, rows + (channel + 1 & kept) * ROW_BYTES)
            if first <= channel < last:
                if count == 4:
                    _microkernel(op, listed, channel, inputs, lanes[channel], partial, 4)
                elif count == 3:
                    _microkernel(op, listed, channel, inputs, lanes[channel], partial, 3)
                elif count == 2:
                    _microkernel(op, listed, channel, inputs, lanes[channel], partial, 2)
                else:
                    _microkernel(op, listed, channel, inputs, lanes[channel], partial, 1)
            if first < channel:
                earlier = work + (~channel & 1) * _PARTIAL_BYTES
                earlier_inputs = rows + (channel - 1 & kept) * ROW_BYTES
                row = pixel + (channel - 1) * ROW_BYTES
                if left > count:
                    _add_round(opaque(op.dx + row), earlier, left == slots)
                elif left == slots and op.gradient_kind != RELU6:  # The usual case gets a loop with no branches.
                    _finish(op, channel - 1, row, earlier_inputs, earlier, True)
                else:
                    _finish(op, channel - 1, row, earlier_inputs, earlier, left == slots)
        left -= count
        listed += 16 * count


@Kernel
def relu_backward(arguments: Pointer[ReluBackward], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    listed = stack_space(_LIST_SPACE)
    work = (stack_space(_WORK_SPACE) + 63) & -64
    if not op.continues:
        clear(work, 2 * _PARTIAL_BYTES)  # Stale numbers are harmless, but stray bits could be slow subnormals.
        clear(op.grads + op.shard * op.shard_bytes, op.shard_bytes)
    if op.sums:
        begin_sums(op)
    for site in sites_of(op):
        slots = _list_slots(op, site, listed)
        if slots:
            for first in range(0, op.channels, _CHANNELS):
                _visit_channels(op, site, first, min(first + _CHANNELS, op.channels), listed, slots, work)
        else:
            clear(op.dx + site * op.channels * ROW_BYTES, op.channels * ROW_BYTES)
