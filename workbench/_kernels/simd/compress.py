"""Compression of vectors, which moves their nonzero lanes to the front, for the kernels that skip zeros."""

import numpy as np

from workbench._kernels.runtime.buffers import zeros
from workbench._kernels.runtime.jit import inlined
from workbench._kernels.simd.shuffles import count_bits, lane_bits, permuted
from workbench._kernels.simd.vectors import Vector, load_ints, store

COMPRESS_LANES = 8
"""The lanes that are compressed at once. A list needs that many spare entries beyond its end."""

_IS_CLEAR = ~np.arange(2**COMPRESS_LANES)[:, None] >> np.arange(COMPRESS_LANES) & 1
_PERMUTATIONS = np.argsort(_IS_CLEAR, axis=1, kind="stable").astype(np.int32).ravel()

COMPRESS_TABLE = zeros(_PERMUTATIONS.size, dtype=np.int32)
"""For each bit mask of lanes, the permutation that puts those lanes first."""
COMPRESS_TABLE[...] = _PERMUTATIONS


@inlined
def lanes_where(compress_table: int, mask: Vector) -> tuple[Vector, int]:
    """A vector that begins with the indices of the lanes set in `mask`, and the number of those lanes."""
    bits = lane_bits(mask)
    return load_ints(compress_table + 4 * COMPRESS_LANES * bits, COMPRESS_LANES), count_bits(bits)


@inlined
def append_nonzeros(compress_table: int, values: Vector, indices: Vector, end: int, gap: int) -> int:
    """Write the nonzero values at `end`, and their indices `gap` bytes later. Returns the new end."""
    order, count = lanes_where(compress_table, values != 0.0)
    store(end, permuted(values, order))
    store(end + gap, permuted(indices, order))
    return end + 4 * count
