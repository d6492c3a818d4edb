"""What the kernels share that work row by row on one band: a range of sites and a range of channels.

Their arguments have `first_site`, `sites`, `first_channel` and `channels`. Each array has a *pitch*, the bytes from
one site to the next, since it may hold all channels or only those of the band.
"""

from typing import Any

from workbench._kernels.runtime.jit import inlined
from workbench._kernels.runtime.lookahead import fetch_ahead
from workbench._kernels.runtime.memory import opaque
from workbench._kernels.runtime.processor import REGISTER, ROW_BYTES
from workbench._kernels.simd.shuffles import folded
from workbench._kernels.simd.vectors import Vector, full, load, store

PAIR_FLOATS = 2 * REGISTER
"""A channel's two sums over a shard are each kept as a register, whose lanes are added at the end."""


@inlined
def sites_of(op: Any) -> range:
    return range(op.first_site, op.first_site + op.sites)


@inlined
def channels_of(op: Any) -> range:
    return range(op.first_channel, op.first_channel + op.channels)


@inlined
def next_row(op: Any, site: int, channel: int) -> tuple[int, int]:
    """The site and channel after these. One loop serves best, since a band may have one site, or one channel."""
    fetch_ahead(op.ahead, 2)
    if channel + 1 < op.first_channel + op.channels:
        return site, opaque(channel + 1)
    return opaque(site + 1), op.first_channel


@inlined
def row_at(array: int, pitch: int, site: int, channel: int) -> int:
    return int(opaque(array + site * pitch + channel * ROW_BYTES))


@inlined
def begin_sums(op: Any) -> int:
    """The address of the pairs of sums of a band's shard. They are cleared, unless an earlier band has begun them."""
    sums = op.sums + op.shard * op.shard_bytes
    if not op.continues:
        for channel in channels_of(op):
            store(sums + 4 * PAIR_FLOATS * channel, full(0.0, PAIR_FLOATS))
    return int(sums)


@inlined
def add_to_sums(sums: int, channel: int, first: Vector, second: Vector) -> None:
    pair = sums + 4 * PAIR_FLOATS * channel
    store(pair, load(pair, REGISTER) + folded(first))
    store(pair + 4 * REGISTER, load(pair + 4 * REGISTER, REGISTER) + folded(second))
