"""Depthwise convolutions, one channel of one tile at a time, so that all that a window reads is in the cache."""

from typing import NamedTuple

from workbench._kernels.layers.rows import channels_of
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.lookahead import fetch_ahead
from workbench._kernels.runtime.memory import Address, floats, int32s, opaque, stack_space
from workbench._kernels.runtime.processor import LANES, REGISTER, ROW_BYTES
from workbench._kernels.simd.functions import clamp_min, relu_floor
from workbench._kernels.simd.shuffles import dot_products, folded, reduce_sum
from workbench._kernels.simd.vectors import full, load, multiply_add, store, where

MOST_TAPS = 256
_SUMS_SPACE = (MOST_TAPS + 2) * REGISTER // 2
_POSITIONS_PER_SUBTOTAL = 512


class Depthwise(NamedTuple):
    """The arguments of `depthwise`, which writes y, and of its weights' gradient, for which y is the output's gradient.

    A *link* is a tap of a window that does not fall on the padding. The input's gradient is the same product, with
    the links reversed.
    """

    x: Address
    x_positions: int
    y: Address
    taps: int
    link_starts: Address  # int32: the first link of each position of y, and the end of the last
    links: Address  # int32 (link, 2): the tap, and the position of x
    starts: Address  # int32: the first entry of each channel, and the end of the last
    tap_of: Address  # int32 for each entry
    values: Address
    bias: Address = None
    fuse_relu: int = False
    relu_output: Address = None
    grads: Address = None
    shard_bytes: int = 0
    bias_grads: Address = None
    bias_shard_bytes: int = 0
    # The band, which has all the sites of one tile
    first_site: int = 0
    sites: int = 1
    first_channel: int = 0
    channels: int = 1
    shard: int = 0
    continues: int = False  # an earlier band has begun this shard's sums
    ahead: Address = None  # a cursor for `fetch_ahead`
    x_pitch: int = 0
    y_pitch: int = 0
    relu_output_pitch: int = 0


@inlined
def _find_entries(op: Depthwise, channel: int, entry_of: int) -> int:
    """Write the entry of each of a channel's taps, or -1 where it is pruned, and return the number of entries."""
    for tap in range(op.taps):
        int32s(entry_of)[tap] = -1
    for entry in range(int32s(op.starts)[channel], int32s(op.starts)[channel + 1]):
        int32s(entry_of)[int32s(op.tap_of)[entry]] = entry
    return int(int32s(op.starts)[channel + 1] - int32s(op.starts)[channel])


@inlined
def _plane_of_x(op: Depthwise, channel: int) -> int:
    return int(op.x + op.first_site // op.sites * op.x_positions * op.x_pitch + channel * ROW_BYTES)


@Kernel
def depthwise(arguments: Pointer[Depthwise], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    entry_of = stack_space(MOST_TAPS)
    floor = relu_floor(op.fuse_relu != 0)
    links = int32s(op.links)
    for channel in channels_of(op):
        has_entries = _find_entries(op, channel, entry_of) > 0
        bias = floats(op.bias)[channel] if op.bias else 0.0
        x = _plane_of_x(op, channel)
        link = 0
        for position in range(op.sites):
            site = op.first_site + position
            y = op.y + site * op.y_pitch + channel * ROW_BYTES
            fetch_ahead(op.ahead, 2)
            end = int32s(op.link_starts)[position + 1] if has_entries else 0
            sums = full(bias, LANES)
            while link != end:
                entry = int32s(entry_of)[links[2 * link]]
                if entry >= 0:
                    row = load(opaque(x + links[2 * link + 1] * op.x_pitch), LANES)
                    sums = multiply_add(floats(op.values)[entry], row, sums)
                link = opaque(link + 1)
            if op.relu_output:
                is_on = load(op.relu_output + site * op.relu_output_pitch + channel * ROW_BYTES, LANES) > 0.0
                sums = where(is_on, sums, 0.0)
            store(y, clamp_min(sums, floor))


@inlined
def _sum_products(op: Depthwise, channel: int, first: int, last: int, entry_of: int, sums: int) -> float:
    """Sum each live tap's products over a range of positions, a register for each. Returns the sum of y."""
    links = int32s(op.links)
    x = _plane_of_x(op, channel)
    for tap in range(op.taps):
        store(sums + 4 * REGISTER * tap, full(0.0, REGISTER))
    bias_sums = full(0.0, REGISTER)
    link = int(int32s(op.link_starts)[first])
    for position in range(first, last):
        y = load(op.y + (op.first_site + position) * op.y_pitch + channel * ROW_BYTES, LANES)
        fetch_ahead(op.ahead, 2)
        bias_sums = bias_sums + folded(y)
        end = int32s(op.link_starts)[position + 1]
        while link != end:
            tap = links[2 * link]
            if int32s(entry_of)[tap] >= 0:
                (products,) = dot_products(y, (opaque(x + links[2 * link + 1] * op.x_pitch),))
                store(sums + 4 * REGISTER * tap, load(sums + 4 * REGISTER * tap, REGISTER) + products)
            link = opaque(link + 1)
    return float(reduce_sum(bias_sums))


@Kernel
def depthwise_weight_gradient(arguments: Pointer[Depthwise], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    entry_of = stack_space(MOST_TAPS)
    sums = (stack_space(_SUMS_SPACE) + 63) & -64
    grads = floats(op.grads + op.shard * op.shard_bytes)
    bias_grads = floats(op.bias_grads + op.shard * op.bias_shard_bytes)
    for channel in channels_of(op):
        _find_entries(op, channel, entry_of)
        for first in range(0, op.sites, _POSITIONS_PER_SUBTOTAL):
            adds = op.continues or first > 0
            bias_sum = _sum_products(op, channel, first, min(first + _POSITIONS_PER_SUBTOTAL, op.sites), entry_of, sums)
            if op.bias_grads:
                bias_grads[channel] = bias_sum + (bias_grads[channel] if adds else 0.0)
            for entry in range(int32s(op.starts)[channel], int32s(op.starts)[channel + 1]):
                total = reduce_sum(load(sums + 4 * REGISTER * int32s(op.tap_of)[entry], REGISTER))
                grads[entry] = total + (grads[entry] if adds else 0.0)
