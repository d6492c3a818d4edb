"""Whether whole numbers are bytes, which mean value / 255, or mean themselves. A trained network remembers which."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_FAR_OVER_ONE = 2
_ROUNDING = 1e-3
_VALUES_SEEN = 1 << 18


def holds_bytes(source: NDArray[Any], rows: NDArray[np.int64]) -> bool | None:
    """Whether those training rows are bytes, perhaps divided by 255 already. Other fractions show neither."""
    if source.dtype == np.uint8:
        return True
    count = max(1, _VALUES_SEEN // source[0].size)
    x = source[rows[:: -(-len(rows) // count)]].astype(np.float32)
    if _are_whole(x) or np.abs(x).max() > _FAR_OVER_ONE:
        return False
    return bool(x.min() >= 0 and x.max() <= 1 and _are_whole(255 * x, _ROUNDING)) or None


def are_undivided_bytes(chunks: Iterable[NDArray[Any]]) -> bool:
    """Whether all are whole numbers from 0 to 255, and not only the 0 and 1 of black and white."""
    largest = 0
    for x in chunks:
        if x.min() < 0 or not _are_whole(x):
            return False
        largest = max(largest, x.max())
    return bool(_FAR_OVER_ONE <= largest <= 255)


def _are_whole(x: NDArray[Any], within: float = 0) -> bool:
    return bool((np.abs(x - np.rint(x)) <= within).all())


def read_as_trained(x: NDArray[Any], byte_inputs: bool | None, name: str) -> NDArray[Any]:
    """Real numbers in the type that makes an engine read them as in training: it divides uint8 by 255, and no other."""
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
    if _FAR_OVER_ONE <= x.max() <= 255 and x.min() >= 0 and (x.mean() > _FAR_OVER_ONE or _are_whole(x)):
        raise ValueError(
            f"{name} holds floats up to {x.max():g}, but the network was trained on bytes, which it reads as "
            f"value / 255; pass {name} as uint8, or divide it by 255"
        )
