"""64-bit hashes of many rows at once, for finding equal ones in linear time."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def mix_bits(words: Hashes) -> Hashes:
    """Each word with its bits spread, so that sums of different words differ."""
    spread = words ^ (words >> np.uint64(32))
    spread *= _MULTIPLIER
    spread ^= spread >> np.uint64(29)
    return spread


def hash_weights(count: int) -> Hashes:
    """The weights of a polynomial hash: 1, p, p * p and so on, modulo 2**64."""
    return np.cumprod(np.concatenate([np.ones(1, np.uint64), np.full(count, _MULTIPLIER)]))[:count]


def hash_rows(values: NDArray[Any], axes: int) -> Hashes:
    """A hash of all that lies beyond the first `axes` axes."""
    values = values + 0 if values.dtype.kind == "f" else values  # -0.0 is 0.0
    raw = np.ascontiguousarray(values).reshape(*values.shape[:axes], -1).view(np.uint8)
    if (size := raw.shape[-1]) in (1, 2, 4, 8):
        return mix_bits(raw.view(f"u{size}")[..., 0].astype(np.uint64))
    if size % 8:
        raw = np.concatenate([raw, np.zeros((*raw.shape[:-1], -size % 8), np.uint8)], axis=-1)
    words = mix_bits(raw.view(np.uint64))
    return mix_bits(words @ hash_weights(words.shape[-1]))
