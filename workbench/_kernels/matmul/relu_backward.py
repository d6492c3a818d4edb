"""Both gradients of a convolution that reads a ReLU, computed only where that ReLU is on.

An input that is 0 adds nothing to the weights' gradient, and the ReLU discards its own. To skip it, the vector must run
along the output channels, so the output's gradient is read from `slots`.
"""

from typing import NamedTuple

from workbench._kernels.layers.activations import IDENTITY, RELU, RELU6, Terms, activated, terms_of
from workbench._kernels.layers.rows import add_to_pair, begin_sums, clear, end_sums, nonzero_lanes_of, pair_at, sites_of
from workbench._kernels.matmul.live_lanes import PARTIAL_BYTES, Channel, dot_products_at, multiply_lanes
from workbench._kernels.matmul.slots import LANE_BYTES, SLOT_BYTES, add_gradient
from workbench._kernels.runtime.bands import prefetch_ahead
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import Address, floats, int64s, opaque, stack_space
from workbench._kernels.runtime.processor import LANES, REGISTER, ROW_BYTES
from workbench._kernels.simd.shuffles import computed_here
from workbench._kernels.simd.vectors import full, load, multiply_add, store, where

MOST_SLOTS = 512
"""The most slots under one window."""
_LIST_SPACE = 2 * MOST_SLOTS + 8
_CHANNELS = 64
"""The most input channels whose rows are kept at once."""
_INPUTS_AT = 2 * PARTIAL_BYTES
_INPUT_BYTES = ROW_BYTES + 64
_LANES_AT = ROW_BYTES + 8
_WORK_SPACE = (_INPUTS_AT + _CHANNELS * _INPUT_BYTES + 64) // 8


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
    pairs: Address = None
    # The band
    first_site: int = 0
    sites: int = 1
    shard: int = 0
    continues: int = False  # an earlier band has begun this shard's sums
    ends_shard: int = False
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
def _microkernel(op: ReluBackward, listed: int, index: int, channel: Channel, count: int) -> None:
    """Add what up to four slots give to one channel's gradients. `count` is a constant."""
    slots = int64s(listed)
    s0, at0, s1, at1, s2, at2, s3, at3 = slots[0], slots[1], slots[2], slots[3], slots[4], slots[5], slots[6], slots[7]
    stride = op.taps * op.slots * LANE_BYTES
    own = op.weights + index * stride
    weights = own + at0, opaque(own + at1), opaque(own + at2), opaque(own + at3)
    g0, g1, g2, g3 = multiply_lanes(channel, (s0, s1, s2, s3), weights, count)
    grads = op.grads + op.shard * op.shard_bytes + index * stride
    add_gradient(grads + at0, g0)
    if count > 1:
        add_gradient(grads + at1, g1)
    if count > 2:
        add_gradient(grads + at2, g2)
    if count > 3:
        add_gradient(grads + at3, g3)


@inlined
def _write_inputs(kind: int, terms: Terms, x: int, inputs: int) -> int:
    """Write an input's row and the 0 after it, and return a bit for each lane that is not 0. `kind` is a constant."""
    values = activated(kind, terms, load(x, LANES))
    store(inputs, values)
    floats(inputs)[LANES] = 0.0
    return nonzero_lanes_of(values, inputs)


@inlined
def _read_input(op: ReluBackward, x: int, index: int, inputs: int) -> int:
    if op.kind == RELU:
        return _write_inputs(RELU, terms_of(op, index), x, inputs)
    if op.kind == RELU6:
        return _write_inputs(RELU6, terms_of(op, index), x, inputs)
    return _write_inputs(IDENTITY, terms_of(op, index), x, inputs)


@inlined
def _add_round(dx: int, channel: Channel, is_first: bool) -> None:
    """Add one round's dot products to a row of the input's gradient."""
    for at in range(0, ROW_BYTES, 4 * REGISTER):
        sums = dot_products_at(channel, at)
        store(dx + at, sums if is_first else sums + load(dx + at, REGISTER))


@inlined
def _finish(op: ReluBackward, index: int, row: int, channel: Channel, is_first: bool) -> None:
    """Add the last round, and add to the batch norm's sums."""
    x = opaque(op.x + row)
    dx = opaque(op.dx + row)
    centre = floats(op.centres)[index]
    linear = products = full(-0.0, REGISTER)
    for at in range(0, ROW_BYTES, 4 * REGISTER):
        sums = dot_products_at(channel, at)
        sums = sums if is_first else sums + load(dx + at, REGISTER)
        if op.gradient_kind == RELU6:
            sums = where(load(channel.inputs + at, REGISTER) < 6.0, sums, 0.0)
        store(dx + at, sums)
        linear = computed_here(linear + sums)
        products = computed_here(multiply_add(sums, load(x + at, REGISTER) - centre, products))
    if op.sums:
        add_to_pair(pair_at(op, index), linear, products)


@inlined
def _channel_in(work: int, index: int, kept: int) -> Channel:
    inputs = work + _INPUTS_AT + (index & kept) * _INPUT_BYTES
    return Channel(inputs, int64s(inputs + _LANES_AT)[0], work + (index & 1) * PARTIAL_BYTES)


@inlined
def _visit_channels(op: ReluBackward, site: int, first: int, last: int, listed: int, slots: int, work: int) -> None:
    """Go through the slots four at a time, which stay in the cache for all those channels.

    The first round also reads the inputs, and the last finishes their gradients. These steps run a channel
    before and after the products, so that no step waits for the stores of another.
    """
    kept = 3 if slots <= 4 else _CHANNELS - 1  # In a single round the inputs can share four rows, which stay cached.
    pixel = site * op.channels * ROW_BYTES
    left = slots
    while left:
        count = 3 if left in (5, 6, 9) else min(left, 4)
        for index in range(first - 1, last + 1):
            if left == slots and index + 1 < last:
                prefetch_ahead(op.ahead)
                inputs = _channel_in(work, index + 1, kept).inputs
                x = op.x + pixel + (index + 1) * ROW_BYTES
                int64s(inputs + _LANES_AT)[0] = _read_input(op, x, index + 1, inputs)
            if first <= index < last:
                channel = _channel_in(work, index, kept)
                if count == 4:
                    _microkernel(op, listed, index, channel, 4)
                elif count == 3:
                    _microkernel(op, listed, index, channel, 3)
                elif count == 2:
                    _microkernel(op, listed, index, channel, 2)
                else:
                    _microkernel(op, listed, index, channel, 1)
            if first < index:
                earlier = _channel_in(work, index - 1, kept)
                row = pixel + (index - 1) * ROW_BYTES
                if left > count:
                    _add_round(opaque(op.dx + row), earlier, left == slots)
                elif left == slots and op.gradient_kind != RELU6:  # The usual case gets a loop with no branches.
                    _finish(op, index - 1, row, earlier, True)
                else:
                    _finish(op, index - 1, row, earlier, left == slots)
        left -= count
        listed += 16 * count


@Kernel
def relu_backward(arguments: Pointer[ReluBackward], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    listed = stack_space(_LIST_SPACE)
    work = (stack_space(_WORK_SPACE) + 63) & -64
    if not op.continues:
        clear(work, 2 * PARTIAL_BYTES)  # Stale numbers are harmless, but stray bits could be slow subnormals.
        clear(op.grads + op.shard * op.shard_bytes, op.shard_bytes)
    begin_sums(op)
    for site in sites_of(op):
        slots = _list_slots(op, site, listed)
        if slots:
            for first in range(0, op.channels, _CHANNELS):
                _visit_channels(op, site, first, min(first + _CHANNELS, op.channels), listed, slots, work)
        else:
            clear(op.dx + site * op.channels * ROW_BYTES, op.channels * ROW_BYTES)
    end_sums(op)
