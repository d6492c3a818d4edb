"""For backward passes that skip a gradient's zeros: lists of what is left, and samples turned to lie in a row.

In a tile every lane does the same work, so no zero can be skipped. These kernels therefore put the features of one
sample side by side, and make the vector run along them.
"""

import numpy as np

from workbench._kernels.runtime.buffers import zeros
from workbench._kernels.runtime.jit import inlined
from workbench._kernels.simd.shuffles import count_bits, lane_bits, load_across, permuted
from workbench._kernels.simd.vectors import Vector, load_ints, store

SIFTED = 8
"""Values that are looked at together. A list needs that much room beyond its end."""

SIFTINGS = zeros(2**SIFTED, SIFTED, dtype=np.int32)
"""For each set of lanes, as bits: their numbers first."""
SIFTINGS[...] = np.argsort(~np.arange(2**SIFTED)[:, None] >> np.arange(SIFTED) & 1, axis=1, kind="stable")


@inlined
def lanes_where(siftings: int, mask: Vector) -> tuple[Vector, int]:
    """A vector that begins with their numbers, and how many they are."""
    bits = lane_bits(mask)
    return load_ints(siftings + 4 * SIFTED * bits, SIFTED), count_bits(bits)


@inlined
def append_nonzeros(siftings: int, values: Vector, places: Vector, end: int, gap: int) -> int:
    """Write the nonzero values at `end`, and their places `gap` bytes later. Returns the new end."""
    order, count = lanes_where(siftings, values != 0.0)
    store(end, permuted(values, order))
    store(end + gap, permuted(places, order))
    return end + 4 * count


@inlined
def turn(rows: int, first_lane: int, lanes: int, out: int, sample_bytes: int) -> None:
    """`rows` has the addresses of a register's worth of rows. Each lane's values go side by side."""
    for lane in range(0, lanes, 4):
        values = load_across(rows, 4 * (first_lane + lane))
        at = out + lane * sample_bytes
        store(at, values[0])
        store(at + sample_bytes, values[1])
        store(at + 2 * sample_bytes, values[2])
        store(at + 3 * sample_bytes, values[3])
