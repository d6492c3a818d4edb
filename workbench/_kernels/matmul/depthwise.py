"""Depthwise convolutions, with the batch norms and the activation on both sides of them.

A depthwise layer multiplies so little that a pass over its arrays costs as much. So each kernel is one loop over the
positions of a few channels of one tile. It prepares each row that its windows read once, in a small ring of rows.
"""

from typing import NamedTuple

from workbench._kernels.layers.activations import IDENTITY, activate_row, differentiate_row
from workbench._kernels.layers.norm import add_moments, norm_gradient_row, samples_at
from workbench._kernels.layers.rows import PAIR_BYTES, add_to, add_to_pair, clear
from workbench._kernels.matmul.sparse_backward import QUARTER, both_products, store_quarters, zero_quarters
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import (
    Address,
    floats,
    int32s,
    int64s,
    opaque,
    prefetch_far,
    split_range,
)
from workbench._kernels.runtime.processor import LANES, REGISTER, ROW_BYTES
from workbench._kernels.simd.functions import clamp_min, relu_floor
from workbench._kernels.simd.shuffles import reduce_sum
from workbench._kernels.simd.vectors import full, load, multiply_add, store

GROUP = 2
"""The channels that go through the positions together. More would overflow the first-level cache."""
TAP_BYTES = 8 * REGISTER
"""The space of one tap of the channel in hand: its weight, whether it is live, and a register of sums."""
_IS_LIVE = 4
_SUMS = 4 * REGISTER
_POSITIONS_PER_SUBTOTAL = 512
_POSITIONS_AHEAD = 4
# A channel's space has these, and then its ring and its taps.
_PAIR = 0
_BIAS_SUMS = PAIR_BYTES
_LIVE_TAPS = _BIAS_SUMS + 4 * REGISTER
_INPUT = ROW_BYTES
_RING = 2 * ROW_BYTES


def space_bytes(ring_rows: int, taps: int) -> int:
    return _RING + ring_rows * ROW_BYTES + -(-taps * TAP_BYTES // ROW_BYTES) * ROW_BYTES


class Depthwise(NamedTuple):
    """The arguments of both directions. A task is a shard of whole tiles, and one of `blocks` ranges of channels.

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
    scratch: Address  # for each task and each channel of a group: its space
    ring_rows: int  # a power of two
    space_bytes: int
    starts: Address  # int32: the first entry of each channel, and the end of the last
    tap_of: Address  # int32 for each entry
    values: Address
    # The input, which is read as in `Activation`
    x: Address
    centres: Address
    scales: Address
    shifts: Address
    settings: Address
    kind: int
    out: Address  # the output, or backward the input's gradient
    whole_sites: int  # of the output, as in `Normalize`
    last_lanes: int
    sums: Address = None  # forward as in `gather_moments`, and backward as in `activation_gradient`
    # Forward only
    bias: Address = None
    fuse_relu: int = False
    shard_centres: Address = None
    counts: Address = None
    # Backward only. With y, the output's gradient is read as in `norm_gradient`, and the bias has none.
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
def _taps(op: Depthwise, space: int) -> int:
    return space + _RING + op.ring_rows * ROW_BYTES


@inlined
def _ring_row(op: Depthwise, space: int, position: int) -> int:
    return space + _RING + (position & op.ring_rows - 1) * ROW_BYTES


@inlined
def _prepare(op: Depthwise, channel: int, space: int) -> None:
    """Clear a channel's sums, and fill in its taps."""
    clear(space, ROW_BYTES)
    clear(_taps(op, space), op.taps * TAP_BYTES)
    for entry in range(int32s(op.starts)[channel], int32s(op.starts)[channel + 1]):
        tap = _taps(op, space) + int32s(op.tap_of)[entry] * TAP_BYTES
        floats(tap)[0] = floats(op.values)[entry]
        int32s(tap + _IS_LIVE)[0] = 1
        int32s(space + _LIVE_TAPS)[0] += 1


@inlined
def _pixel(op: Depthwise, positions: int, tile: int, position: int) -> tuple[int, int]:
    """A pixel's offset, and the bytes from each of its rows to the one to prefetch, at the end in the next group."""
    pitch = op.channels * ROW_BYTES
    ahead = min(_POSITIONS_AHEAD, positions)
    wrap = 0 if position + ahead < positions else GROUP * ROW_BYTES - positions * pitch
    return (tile * positions + position) * pitch, ahead * pitch + wrap


@inlined
def _visit(row: int, ahead: int) -> int:
    """A row's address. It prefetches a later one, since a processor does not foresee so long a stride."""
    for line in range(0, ROW_BYTES, 64):
        prefetch_far(row + ahead + line)
    return int(opaque(row))


@inlined
def _move_pair(space: int, pair: int, is_first: bool) -> None:
    if is_first:
        clear(pair, PAIR_BYTES)
    add_to_pair(pair, load(space + _PAIR, REGISTER), load(space + _PAIR + 4 * REGISTER, REGISTER))
    clear(space + _PAIR, PAIR_BYTES)


@inlined
def _ends_subtotal(position: int, positions: int) -> bool:
    return (position + 1) % _POSITIONS_PER_SUBTOTAL == 0 or position + 1 == positions


@inlined
def _convolve(op: Depthwise, channel: int, space: int, link: int, end: int, out: int, is_pruned: bool) -> None:
    sums = full(floats(op.bias)[channel] if op.bias else 0.0, LANES)
    taps = _taps(op, space)
    while link != end:
        tap = taps + int32s(link)[0]
        if not is_pruned or int32s(tap + _IS_LIVE)[0]:
            sums = multiply_add(floats(tap)[0], load(opaque(space + _RING + int32s(link)[1]), LANES), sums)
        link = opaque(link + 8)
    store(out, clamp_min(sums, relu_floor(True)) if op.fuse_relu else sums)


@inlined
def _forward(op: Depthwise, shard: int, tile: int, channels: tuple[int, int], spaces: int, is_first: bool) -> None:
    samples = samples_at(op, tile * op.output_positions)
    centres = floats(op.shard_centres + 4 * shard * op.channels)
    link = op.links
    ready = 0
    for position in range(op.output_positions):
        stops = int32s(op.stops + 8 * position)
        while ready < stops[1]:
            pixel, ahead = _pixel(op, op.input_positions, tile, ready)
            for channel in range(*channels):
                space = spaces + channel * op.space_bytes
                if int32s(space + _LIVE_TAPS)[0]:
                    x = _visit(op.x + pixel + channel * ROW_BYTES, ahead)
                    activate_row(op, channel, x, _ring_row(op, space, ready))
            ready = opaque(ready + 1)
        end = op.links + 8 * stops[0]
        pixel, ahead = _pixel(op, op.output_positions, tile, position)
        for channel in range(*channels):
            space = spaces + channel * op.space_bytes
            y = _visit(op.out + pixel + channel * ROW_BYTES, ahead)
            live_taps = int32s(space + _LIVE_TAPS)[0]
            if live_taps == op.taps:
                _convolve(op, channel, space, link, end, y, False)
            else:
                _convolve(op, channel, space, link, end if live_taps else link, y, True)
        for channel in range(*channels) if op.sums else range(0):
            y = op.out + pixel + channel * ROW_BYTES
            if is_first and position == 0:
                centres[channel] = floats(y)[0]
            add_moments(y, centres[channel], samples, spaces + channel * op.space_bytes + _PAIR)
        link = end
        if op.sums and _ends_subtotal(position, op.output_positions):
            for channel in range(*channels):
                index = shard * op.channels + channel
                begins = is_first and position < _POSITIONS_PER_SUBTOTAL
                _move_pair(spaces + channel * op.space_bytes, op.sums + index * PAIR_BYTES, begins)
                count = samples * (position % _POSITIONS_PER_SUBTOTAL + 1)
                int64s(op.counts)[index] = count + (0 if begins else int64s(op.counts)[index])


@inlined
def _convolve_backward(op: Depthwise, space: int, link: int, end: int, is_pruned: bool) -> None:
    """Add to the sums of each tap, and replace the input's row by its gradient."""
    x = space + _INPUT
    taps = _taps(op, space)
    first_of_x = load(x, QUARTER)
    dx = zero_quarters()
    while link != end:
        tap = taps + int32s(link)[0]
        if not is_pruned or int32s(tap + _IS_LIVE)[0]:
            dx = both_products(opaque(space + _RING + int32s(link)[1]), floats(tap)[0], x, first_of_x, dx, tap + _SUMS)
        link = opaque(link + 8)
    store_quarters(x, dx)


@inlined
def _move_sum(subtotals: int, total: int, is_first: bool) -> None:
    floats(total)[0] = reduce_sum(load(subtotals, REGISTER)) + (0.0 if is_first else floats(total)[0])
    store(subtotals, full(0.0, REGISTER))


@inlined
def _move_gradients(op: Depthwise, shard: int, channel: int, space: int, is_first: bool) -> None:
    """Add a channel's subtotals to the shard's sums, and clear them."""
    if op.sums:
        _move_pair(space, op.sums + (shard * op.channels + channel) * PAIR_BYTES, is_first)
    if op.bias_grads:
        _move_sum(space + _BIAS_SUMS, op.bias_grads + shard * op.bias_shard_bytes + 4 * channel, is_first)
    for entry in range(int32s(op.starts)[channel], int32s(op.starts)[channel + 1] if op.grads else 0):
        tap = _taps(op, space) + int32s(op.tap_of)[entry] * TAP_BYTES
        _move_sum(tap + _SUMS, op.grads + shard * op.shard_bytes + 4 * entry, is_first)


@inlined
def _backward(op: Depthwise, shard: int, tile: int, channels: tuple[int, int], spaces: int, is_first: bool) -> None:
    samples = samples_at(op, tile * op.output_positions)
    link = op.links
    ready = 0
    for position in range(op.input_positions):
        stops = int32s(op.stops + 8 * position)
        while ready < stops[1]:
            pixel, ahead = _pixel(op, op.output_positions, tile, ready)
            for channel in range(*channels):
                space = spaces + channel * op.space_bytes
                row = pixel + channel * ROW_BYTES
                grad = _visit(op.grad + row, ahead)
                dy = _ring_row(op, space, ready)
                if op.y:
                    norm_gradient_row(op, channel, samples, (_visit(op.y + row, ahead), grad, dy))
                else:
                    store(dy, load(grad, LANES))
                    add_to(space + _BIAS_SUMS, load(dy, LANES))
            ready = opaque(ready + 1)
        end = op.links + 8 * stops[0]
        pixel, ahead = _pixel(op, op.input_positions, tile, position)
        for channel in range(*channels):
            space = spaces + channel * op.space_bytes
            if int32s(space + _LIVE_TAPS)[0]:
                activate_row(op, channel, _visit(op.x + pixel + channel * ROW_BYTES, ahead), space + _INPUT)
        for channel in range(*channels):
            space = spaces + channel * op.space_bytes
            if int32s(space + _LIVE_TAPS)[0] == op.taps:
                _convolve_backward(op, space, link, end, False)
            elif int32s(space + _LIVE_TAPS)[0]:
                _convolve_backward(op, space, link, end, True)
        for channel in range(*channels):
            space = spaces + channel * op.space_bytes
            row = pixel + channel * ROW_BYTES
            dx = _visit(op.out + row, ahead) if op.out else space + _INPUT
            if int32s(space + _LIVE_TAPS)[0]:
                differentiate_row(op, op.gradient_kind, channel, (op.x + row, space + _INPUT, dx), space + _PAIR)
            else:
                store(dx, full(0.0, LANES))
        link = end
        if _ends_subtotal(position, op.input_positions):
            for channel in range(*channels):
                begins = is_first and position < _POSITIONS_PER_SUBTOTAL
                _move_gradients(op, shard, channel, spaces + channel * op.space_bytes, begins)


@inlined
def _begin_group(op: Depthwise, task: int, first: int, last: int) -> int:
    """Prepare the spaces of some channels, and return where that of channel 0 would be."""
    spaces = op.scratch + (task * GROUP - first) * op.space_bytes
    for channel in range(first, last):
        _prepare(op, channel, spaces + channel * op.space_bytes)
    return int(spaces)


@Kernel
def depthwise(arguments: Pointer[Depthwise], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    shard = task // op.blocks
    first_tile, last_tile = split_range(op.tiles, shard, tasks // op.blocks)
    first_channel, last_channel = split_range(op.channels, task % op.blocks, op.blocks)
    for tile in range(first_tile, last_tile):
        for first in range(first_channel, last_channel, GROUP):
            group = first, min(first + GROUP, last_channel)
            _forward(op, shard, tile, group, _begin_group(op, task, *group), tile == first_tile)


@Kernel
def depthwise_gradient(arguments: Pointer[Depthwise], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    shard = task // op.blocks
    first_tile, last_tile = split_range(op.tiles, shard, tasks // op.blocks)
    first_channel, last_channel = split_range(op.channels, task % op.blocks, op.blocks)
    for tile in range(first_tile, last_tile):
        for first in range(first_channel, last_channel, GROUP):
            group = first, min(first + GROUP, last_channel)
            _backward(op, shard, tile, group, _begin_group(op, task, *group), tile == first_tile)
