"""Whether whole numbers are bytes, which mean value / 255, or mean themselves. A trained network remembers which."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_BEYOND_UNIT_RANGE = 2
_TOLERANCE = 1e-3
_SAMPLED_VALUES = 1 << 18


def holds_bytes(source: NDArray[Any], rows: NDArray[np.int64]) -> bool | None:
    """Whether those training rows are bytes, perhaps divided by 255 already; None for other small fractions."""
    if source.dtype == np.uint8:
        return True
    count = max(1, _SAMPLED_VALUES // source[0].size)
    stride = -(-len(rows) // count)
    x = source[rows[::stride]].astype(np.float32)
    if _are_whole(x) or np.abs(x).max() > _BEYOND_UNIT_RANGE:
        return False
    are_divided_bytes = x.min() >= 0 and x.max() <= 1 and _are_whole(255 * x, _TOLERANCE)
    return True if are_divided_bytes else None


def are_undivided_bytes(chunks: Iterable[NDArray[Any]]) -> bool:
    """Whether the chunks hold whole numbers from 0 to 255, and not only the 0 and 1 of black and white."""
    largest = 0
    for x in chunks:
        if x.min() < 0 or not _are_whole(x):
            return False
        largest = max(largest, x.max())
    return bool(_BEYOND_UNIT_RANGE <= largest <= 255)


def _are_whole(x: NDArray[Any], tolerance: float = 0) -> bool:
    return bool((np.abs(x - np.rint(x)) <= tolerance).all())


def read_as_trained(x: NDArray[Any], byte_inputs: bool | None, name: str) -> NDArray[Any]:
    """`x` in the type that makes an engine read it as in training. Engines divide uint8 by 255, and no other type."""
    if byte_inputs is None or not x.size:
        return x
    if not byte_inputs:
        return x.astype(np.float32) if x.dtype == np.uint8 else x
    if x.dtype == np.uint8 or x.dtype.kind not in "iuf":
        return x
    if x.dtype.kind == "f":
        _refuse_undivided(x, name)
        return x
    if x.min() < 0 or x.max() > 255:
        raise ValueError(
            f"{name} ({x.dtype}, from {x.min()} to {x.max()}) must lie between 0 and 255, since the network was "
            "trained on bytes and reads a whole number as value / 255"
        )
    return x.astype(np.uint8)


def _refuse_undivided(x: NDArray[Any], name: str) -> None:
    if _BEYOND_UNIT_RANGE <= x.max() <= 255 and x.min() >= 0 and (x.mean() > _BEYOND_UNIT_RANGE or _are_whole(x)):
        raise ValueError(
            f"{name} holds floats up to {x.max():g}, but the network was trained on bytes, which it reads as "
            f"value / 255; pass {name} as uint8, or divide it by 255"
        )
