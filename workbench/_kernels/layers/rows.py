"""What the kernels share that work row by row on a band, which their arguments `first_site` and `sites` give."""

from typing import Any

from numba import literally

from workbench._kernels.runtime.jit import inlined, inlined_by_size
from workbench._kernels.runtime.memory import floats, opaque, prefetch
from workbench._kernels.runtime.processor import LANES, REGISTER, ROW_BYTES, STRIP
from workbench._kernels.simd.shuffles import folded, lane_bits, reduce_sum
from workbench._kernels.simd.vectors import Vector, full, load, store

PAIR_FLOATS = 2 * REGISTER
"""While a task works on a shard, a channel's two sums are each a register, in the task's own array `pairs`."""
PAIR_BYTES = 4 * PAIR_FLOATS
Pair = tuple[Vector, Vector]


@inlined
def sites_of(op: Any) -> range:
    return range(op.first_site, op.first_site + op.sites)


@inlined
def row_at(op: Any, site: int, channel: int) -> int:
    """The offset of a row in each of a kernel's arrays."""
    return int(opaque((site * op.channels + channel) * ROW_BYTES))


@inlined
def nonzero_lanes(row: int) -> int:
    """A bit for each lane that is not 0."""
    return nonzero_lanes_of(load(row, LANES), row)


@inlined
def nonzero_lanes_of(values: Vector, row: int) -> int:
    """The same for a row whose `values` are at hand."""
    if REGISTER == 16:
        return int(lane_bits(values != 0.0))
    lanes = 0  # A register at a time, since LLVM would pack a whole row's masks with slow shuffles.
    for lane in range(0, LANES, REGISTER):
        lanes |= opaque(lane_bits(load(row + 4 * lane, REGISTER) != 0.0)) << lane
    return lanes


@inlined_by_size
def prefetch_strips(first: int, pitch: int, count: int) -> None:
    """Prefetch the same strip of lanes in a constant number of rows, which are `pitch` bytes apart."""
    for row in range(literally(count)):
        for line in range(0, 4 * STRIP, 64):
            prefetch(first + row * pitch + line)


@inlined
def clear(address: int, size: int) -> None:
    """Zero that many bytes, which are whole registers."""
    at = 0
    while at < size:
        store(address + at, full(0.0, REGISTER))
        at = opaque(at + 4 * REGISTER)


@inlined
def pair_at(op: Any, channel: int) -> int:
    return int(op.pairs + channel * PAIR_BYTES)


@inlined
def sums_at(op: Any, shard: int, channel: int) -> int:
    """The address of a channel's two finished sums over a shard. `sums` is float32 (shard, channel, 2)."""
    return int(op.sums + 8 * (shard * op.channels + channel))


@inlined
def begin_sums(op: Any) -> None:
    """Clear the pairs of sums of a band's shard, unless an earlier band has begun them."""
    if op.sums and not op.continues:
        clear(op.pairs, op.channels * PAIR_BYTES)


@inlined
def end_sums(op: Any) -> None:
    """After a shard's last band, add up the lanes of its pairs. Other cores then have little to fetch."""
    for index in range(2 * op.channels if op.sums and op.ends_shard else 0):
        floats(sums_at(op, op.shard, 0))[index] = reduce_sum(load(opaque(op.pairs + 4 * REGISTER * index), REGISTER))


@inlined
def add_to(address: int, terms: Vector) -> None:
    """Add a vector's lanes to those of a register's worth of sums."""
    store(address, load(address, REGISTER) + folded(terms))


@inlined
def add_to_pair(pair: int, first: Vector, second: Vector) -> None:
    add_to(pair, first)
    add_to(pair + 4 * REGISTER, second)
