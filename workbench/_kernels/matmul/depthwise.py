"""Depthwise convolutions, with the batch norms and the activation on both sides of them.

A depthwise layer multiplies so little that a pass over its arrays costs as much. So each kernel is one loop over the
positions of one channel of one tile. It prepares each row that its windows read once, in a small ring of rows.
"""

from typing import NamedTuple

from workbench._kernels.layers.activations import IDENTITY, cheap_function, cheap_gradient, terms_of
from workbench._kernels.layers.norm import gradient_terms_of, without_idle_lanes
from workbench._kernels.layers.rows import PAIR_BYTES, add_to, add_to_pair, clear
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import (
    Address,
    floats,
    int32s,
    int64s,
    opaque,
    prefetch_far,
    split_range,
    stack_space,
)
from workbench._kernels.runtime.processor import LANES, REGISTER, ROW_BYTES
from workbench._kernels.simd.functions import clamp_min, relu_floor
from workbench._kernels.simd.shuffles import folded_products, reduce_sum
from workbench._kernels.simd.vectors import full, load, multiply_add, store

MOST_TAPS = 256
TAP_BYTES = 8 * REGISTER
"""The space of one tap of the channel in hand: its weight, whether it is live, and a register of sums."""
_IS_LIVE = 4
_SUMS = 4 * REGISTER
_TAPS_SPACE = ((MOST_TAPS + 2) * TAP_BYTES + 64) // 8
_POSITIONS_PER_SUBTOTAL = 512
_POSITIONS_AHEAD = 8


class Depthwise(NamedTuple):
    """The arguments of both directions. A task is a shard, which has whole tiles, and one of `blocks` ranges of channels.

    A *link* is a tap of a window that does not fall on the padding. Forward, the loop is over the output's positions,
    and the ring holds the input. Backward, it is over the input's, and the ring holds the output's gradient.
    """

    tiles: int
    channels: int
    blocks: int
    input_positions: int
    output_positions: int
    taps: int
    stops: Address  # int32 (position, 2): the end of its links, and the number of rows that the ring must have had
    links: Address  # int32 (link, 2): the offsets of its tap's space, and of its row in the ring
    rings: Address
    ring_rows: int  # for each task; a power of two
    starts: Address  # int32: the first entry of each channel, and the end of the last
    tap_of: Address  # int32 for each entry
    values: Address
    # The input, which is read as in `Activation`
    x: Address
    centres: Address
    scales: Address
    shifts: Address
    kind: int
    out: Address  # the output, or backward the input's gradient
    batch: int
    sums: Address = None  # forward as in `gather_moments`, and backward as in `activation_gradient`
    # Forward only
    bias: Address = None
    fuse_relu: int = False
    shard_centres: Address = None
    counts: Address = None
    # Backward only. With y, the output's gradient is read as in `norm_gradient`.
    grad: Address = None
    y: Address = None
    gains: Address = None
    means: Address = None
    slopes: Address = None
    offsets: Address = None
    gradient_kind: int = IDENTITY
    grads: Address = None
    shard_bytes: int = 0
    bias_grads: Address = None
    bias_shard_bytes: int = 0


@inlined
def _load_taps(op: Depthwise, channel: int, taps: int) -> bool:
    """Fill the spaces of a channel's taps, and of two more for other sums. Returns whether any tap is live."""
    clear(taps, (op.taps + 2) * TAP_BYTES)
    first = int32s(op.starts)[channel]
    last = int32s(op.starts)[channel + 1]
    for entry in range(first, last):
        space = taps + int32s(op.tap_of)[entry] * TAP_BYTES
        floats(space)[0] = floats(op.values)[entry]
        int32s(space + _IS_LIVE)[0] = 1
    return bool(first < last)


@inlined
def _visit(op: Depthwise, array: int, positions: int, tile: int, position: int, channel: int) -> int:
    """The address of a row. It prefetches a later one, since a processor does not foresee so long a stride."""
    pitch = op.channels * ROW_BYTES
    row = array + (tile * positions + position) * pitch + channel * ROW_BYTES
    ahead = min(_POSITIONS_AHEAD, positions)
    later = row + ahead * pitch + (0 if position + ahead < positions else ROW_BYTES - positions * pitch)
    for line in range(0, ROW_BYTES, 64):
        prefetch_far(later + line)
    return int(opaque(row))


@inlined
def _forward_plane(op: Depthwise, shard: int, tile: int, channel: int, ring: int, taps: int, is_first: bool) -> None:
    has_taps = _load_taps(op, channel, taps)
    floor = relu_floor(op.fuse_relu != 0)
    active = op.batch - tile * LANES
    index = shard * op.channels + channel
    subtotals = taps + op.taps * TAP_BYTES
    link = ready = 0
    for position in range(op.output_positions):
        stops = int32s(op.stops + 8 * position)
        sums = full(floats(op.bias)[channel] if op.bias else 0.0, LANES)
        if has_taps:
            while ready < stops[1]:
                centre, scale, shift = terms_of(op, channel)
                x = load(_visit(op, op.x, op.input_positions, tile, ready, channel), LANES)
                x = cheap_function(op.kind, multiply_add(x - centre, scale, shift))
                store(ring + (ready & op.ring_rows - 1) * ROW_BYTES, x)
                ready = opaque(ready + 1)
            end = int(stops[0])
            while link != end:
                tap = taps + int32s(op.links)[2 * link]
                if int32s(tap + _IS_LIVE)[0]:
                    row = load(opaque(ring + int32s(op.links)[2 * link + 1]), LANES)
                    sums = multiply_add(floats(tap)[0], row, sums)
                link = opaque(link + 1)
        y = _visit(op, op.out, op.output_positions, tile, position, channel)
        if not op.sums:
            store(y, clamp_min(sums, floor))
            continue
        store(y, sums)
        if position == 0 and is_first:
            floats(op.shard_centres)[index] = floats(y)[0]
            int64s(op.counts)[index] = 0
            clear(op.sums + index * PAIR_BYTES, PAIR_BYTES)
        centred = sums - floats(op.shard_centres)[index]
        if active < LANES:
            centred = without_idle_lanes(centred, active)
        add_to_pair(subtotals, centred, folded_products(centred, centred))
        if (position + 1) % _POSITIONS_PER_SUBTOTAL == 0 or position + 1 == op.output_positions:
            _move_pair(subtotals, op.sums + index * PAIR_BYTES)
    if op.sums:
        int64s(op.counts)[index] += op.output_positions * min(active, LANES)


@inlined
def _move_pair(subtotals: int, pair: int) -> None:
    add_to_pair(pair, load(subtotals, REGISTER), load(subtotals + _SUMS, REGISTER))
    clear(subtotals, PAIR_BYTES)


@Kernel
def depthwise(arguments: Pointer[Depthwise], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    shard = task // op.blocks
    taps = (stack_space(_TAPS_SPACE) + 63) & -64
    first_tile, last_tile = split_range(op.tiles, shard, tasks // op.blocks)
    for tile in range(first_tile, last_tile):
        for channel in range(*split_range(op.channels, task % op.blocks, op.blocks)):
            ring = op.rings + task * (op.ring_rows + 1) * ROW_BYTES
            _forward_plane(op, shard, tile, channel, ring, taps, tile == first_tile)


@inlined
def _output_gradient(op: Depthwise, tile: int, position: int, channel: int, out: int, bias_sums: int) -> None:
    grad = load(_visit(op, op.grad, op.output_positions, tile, position, channel), LANES)
    if op.y:
        gain, mean, slope, offset = gradient_terms_of(op, channel)
        y = load(_visit(op, op.y, op.output_positions, tile, position, channel), LANES)
        grad = multiply_add(grad, gain, multiply_add(y - mean, slope, offset))
        if op.batch - tile * LANES < LANES:
            grad = without_idle_lanes(grad, op.batch - tile * LANES)
    store(out, grad)
    add_to(bias_sums, grad)


@inlined
def _move_gradients(op: Depthwise, shard: int, channel: int, taps: int, is_first: bool) -> None:
    """Add a channel's subtotals to the shard's sums, and clear them."""
    others = taps + op.taps * TAP_BYTES
    if op.sums:
        pair = op.sums + (shard * op.channels + channel) * PAIR_BYTES
        if is_first:
            clear(pair, PAIR_BYTES)
        _move_pair(others, pair)
    if op.bias_grads:
        _move_sum(others + TAP_BYTES, op.bias_grads + shard * op.bias_shard_bytes + 4 * channel, is_first)
    for entry in range(int32s(op.starts)[channel], int32s(op.starts)[channel + 1] if op.grads else 0):
        space = taps + int32s(op.tap_of)[entry] * TAP_BYTES
        _move_sum(space + _SUMS, op.grads + shard * op.shard_bytes + 4 * entry, is_first)


@inlined
def _move_sum(subtotals: int, total: int, is_first: bool) -> None:
    floats(total)[0] = reduce_sum(load(subtotals, REGISTER)) + (0.0 if is_first else floats(total)[0])
    store(subtotals, full(0.0, REGISTER))


@inlined
def _backward_plane(op: Depthwise, shard: int, tile: int, channel: int, ring: int, taps: int, is_first: bool) -> None:
    has_taps = _load_taps(op, channel, taps)
    others = taps + op.taps * TAP_BYTES
    inputs = ring + op.ring_rows * ROW_BYTES
    link = ready = 0
    for position in range(op.input_positions):
        stops = int32s(op.stops + 8 * position)
        while ready < stops[1]:
            _output_gradient(op, tile, ready, channel, ring + (ready & op.ring_rows - 1) * ROW_BYTES, others + TAP_BYTES)
            ready = opaque(ready + 1)
        dx = full(0.0, LANES)
        if has_taps:
            x = _visit(op, op.x, op.input_positions, tile, position, channel)
            centre, scale, shift = terms_of(op, channel)
            store(inputs, cheap_function(op.kind, multiply_add(load(x, LANES) - centre, scale, shift)))
            end = int(stops[0])
            while link != end:
                tap = taps + int32s(op.links)[2 * link]
                if int32s(tap + _IS_LIVE)[0]:
                    dy = load(opaque(ring + int32s(op.links)[2 * link + 1]), LANES)
                    dx = multiply_add(floats(tap)[0], dy, dx)
                    add_to(tap + _SUMS, folded_products(dy, load(inputs, LANES)))
                link = opaque(link + 1)
            centre, scale, shift = terms_of(op, channel)
            centred = load(x, LANES) - centre
            dx = cheap_gradient(op.gradient_kind, multiply_add(centred, scale, shift), dx)
            add_to_pair(others, dx, folded_products(dx, centred))
        if op.out:
            store(_visit(op, op.out, op.input_positions, tile, position, channel), dx)
        if (position + 1) % _POSITIONS_PER_SUBTOTAL == 0 or position + 1 == op.input_positions:
            _move_gradients(op, shard, channel, taps, is_first and position < _POSITIONS_PER_SUBTOTAL)


@Kernel
def depthwise_gradient(arguments: Pointer[Depthwise], task: int, tasks: int, step: int) -> None:
    """Both gradients. Each ring has one more row, for the input."""
    op = arguments[0]
    shard = task // op.blocks
    taps = (stack_space(_TAPS_SPACE) + 63) & -64
    first_tile, last_tile = split_range(op.tiles, shard, tasks // op.blocks)
    for tile in range(first_tile, last_tile):
        for channel in range(*split_range(op.channels, task % op.blocks, op.blocks)):
            ring = op.rings + task * (op.ring_rows + 1) * ROW_BYTES
            _backward_plane(op, shard, tile, channel, ring, taps, tile == first_tile)
