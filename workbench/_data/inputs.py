"""Turns whatever a user passes as inputs into an array that the engine can trust."""

import math
import mmap
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._data.byte_inputs import read_as_trained

_CHUNK_VALUES = 1 << 20
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def checked_inputs(x: Any, name: str, byte_inputs: bool | None = None) -> NDArray[Any]:
    """Return `x` as C-ordered uint8 or float32, all finite. A memory-mapped array is checked and left as it is.

    `byte_inputs` is how the network that will read them takes whole numbers.
    """
    array = as_array(x, name)
    if array.ndim == 0:
        raise TypeError(f"{name} must be an array with one row for each sample, not {type(x).__name__}")
    if array.dtype.kind == "O":
        array = _from_objects(array, name)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not {_describe(array)}")
    check_finite(array, name)
    array = read_as_trained(array, byte_inputs, name)
    return array if is_mapped(array) else engine_ready(array)


def as_array(values: Any, name: str) -> NDArray[Any]:
    """`np.asarray`, with clear errors for the cases that it gets silently wrong or explains badly."""
    if type(values) is np.ndarray:
        return values
    if hasattr(values, "toarray"):
        raise TypeError(f"{name} must be dense, not a {type(values).__name__}; pass {name}.toarray()")
    if hasattr(values, "mask") and np.ma.is_masked(values):
        raise ValueError(f"{name} has {np.count_nonzero(values.mask)} masked values; fill or drop them first")
    try:
        return np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular, with every row of the same shape: {error}") from None


def engine_ready(array: NDArray[Any]) -> NDArray[Any]:
    """The array in the layout that kernels read directly; a copy only if it is in another."""
    return np.ascontiguousarray(array, dtype=np.uint8 if array.dtype == np.uint8 else np.float32)


def check_finite(array: NDArray[Any], name: str) -> None:
    """Refuse NaN, infinity and whatever would become infinite in float32, naming the first such value."""
    if array.dtype.kind != "f" or array.size == 0:
        return
    for rows in row_chunks(array.shape):
        chunk = array[rows]
        is_finite = np.isfinite(chunk) if array.dtype.itemsize <= 4 else np.abs(chunk) <= _FLOAT32_MAX
        if not is_finite.all():
            first, *rest = np.unravel_index(np.argmin(is_finite), is_finite.shape)
            index = (rows.start + first, *rest)
            raise ValueError(
                f"{name} must be finite in float32 (no NaN or infinity), "
                f"but {name}[{', '.join(map(str, index))}] is {array[index]}"
            )


def row_chunks(shape: tuple[int, ...]) -> Iterator[slice]:
    """Slices of a few megabytes each, so that a pass over a mapped file needs little memory."""
    step = max(1, _CHUNK_VALUES // max(1, math.prod(shape[1:])))
    return (slice(start, start + step) for start in range(0, shape[0], step))


def is_mapped(array: NDArray[Any]) -> bool:
    """Whether the numbers lie in a mapped file. The class does not tell: a copy of a memmap is a memmap too."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return isinstance(owner, mmap.mmap)


def _from_objects(array: NDArray[Any], name: str) -> NDArray[Any]:
    for index, value in np.ndenumerate(array):
        if not isinstance(value, numbers.Real | np.bool_):
            hint = "; Dataset.from_frame encodes text and fills missing values" if array.ndim == 2 else ""
            raise TypeError(f"{name} must hold real numbers, but {name}{list(index)} is {value!r:.60}{hint}")
    return array.astype(np.float64)


def _describe(array: NDArray[Any]) -> str:
    return "text" if array.dtype.kind in "UST" else str(array.dtype)
