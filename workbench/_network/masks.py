"""A mask as bytes: nothing if it is full, else the smaller of a bitmask and the gaps between live weights."""

import math

import numpy as np
from numpy.typing import NDArray

from workbench._network.container import Arrays, take

_SKIP = 255


def packed_mask(prefix: str, mask: NDArray[np.bool_]) -> Arrays:
    flat = mask.ravel()
    alive = np.count_nonzero(flat)
    if alive == flat.size:
        return {}
    bits = np.packbits(flat, bitorder="little")
    if alive < len(bits) and len(gaps := _gaps(flat)) < len(bits):
        return {f"{prefix}/mask_gaps": gaps}
    return {f"{prefix}/mask_bits": bits}


def _gaps(flat: NDArray[np.bool_]) -> NDArray[np.uint8]:
    """A byte g under 255 means g pruned weights and then a live one; 255 means that many pruned weights alone.

    One live weight is imagined past the end, so that the bytes also state the size of the layer.
    """
    skips, rests = np.divmod(np.diff(np.flatnonzero(flat), prepend=-1, append=flat.size) - 1, _SKIP)
    ends = np.cumsum(skips + 1)
    gaps = np.full(ends[-1], _SKIP, np.uint8)
    gaps[ends - 1] = rests
    return gaps


def unpacked_mask(arrays: Arrays, prefix: str, shape: tuple[int, ...]) -> NDArray[np.bool_] | None:
    """None for a full mask. Nothing is allocated until the bytes have been found to fit the shape."""
    size = math.prod(shape)
    if (name := f"{prefix}/mask_bits") in arrays:
        bits = take(arrays, name, np.uint8, (-(-size // 8),))
        return np.unpackbits(bits, count=size, bitorder="little").astype(bool).reshape(shape)
    if (name := f"{prefix}/mask_gaps") not in arrays:
        return None
    gaps = take(arrays, name, np.uint8, (arrays[name].size,))
    ends_live = gaps != _SKIP
    positions = np.cumsum(gaps.astype(np.int64) + ends_live) - 1
    if not len(gaps) or not ends_live[-1] or positions[-1] != size:
        raise ValueError(f"the positions in array {name!r} do not fit a layer of {size} weights")
    mask = np.zeros(size, bool)
    mask[positions[ends_live][:-1]] = True
    return mask.reshape(shape)
