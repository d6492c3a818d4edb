"""Arrays for kernels, and working buffers that get their memory only when a program is complete."""

import ctypes
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_ALIGNMENT = 64
_STAGGER = 320
"""The floats between two buffers, so that the same rows of both do not compete for one set of a cache."""
_NO_BYTES = ctypes.c_char * 0


def address_of(array: NDArray[Any]) -> int:
    view = array.data
    if not array.flags.c_contiguous:
        raise ValueError("kernels read only C-contiguous arrays")
    # `from_buffer` takes a third of the time of `array.ctypes`, which shows in a call on a small array.
    return int(array.ctypes.data) if view.readonly else ctypes.addressof(_NO_BYTES.from_buffer(view))


def _aligned(raw: NDArray[np.uint8], shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    return np.ndarray(shape, dtype, raw, -address_of(raw) % _ALIGNMENT)


def zeros(*shape: int, dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """An array of zeros that starts on a cache line's boundary, so that no vector straddles two lines."""
    return _aligned(np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8), shape, dtype)


def empty(*shape: int, dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """An uninitialized array that is aligned like those of `zeros`."""
    return _aligned(np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8), shape, dtype)


class Scratch:
    """A buffer of floats that is live only from the first phase of a step that uses it to the last."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.memory: NDArray[np.float32] | None = None

    def pinned(self) -> "Scratch":
        """Give the buffer memory of its own, so that it can be used outside one step of one program."""
        if self.memory is None:
            self.memory = empty(self.size)
        return self

    @property
    def array(self) -> NDArray[np.float32]:
        if self.memory is None:
            raise RuntimeError("a scratch buffer has no memory until a program allocates it")
        return self.memory


@dataclass(frozen=True, eq=False)
class AddressTable:
    """Addresses at byte `offsets` from a scratch buffer, or where `inside` is false, from the array `outside`."""

    scratch: Scratch
    offsets: NDArray[np.int64]
    inside: NDArray[np.bool_]
    outside: NDArray[np.float32]
    nearest: NDArray[np.int64]
    farthest: NDArray[np.int64]
    """With `nearest`, for each row of the table, the range of the buffer's bytes that a kernel reaches through it."""

    @property
    def span(self) -> int:
        return int((self.farthest - self.nearest).max(initial=0))

    @property
    def array(self) -> NDArray[np.int64]:
        return self.offsets + np.where(self.inside, address_of(self.scratch.array), address_of(self.outside))


def allocate(uses: list[list[Scratch]], overwrites: list[list[tuple[Scratch, Scratch]]]) -> None:
    """Allocate the buffers that each phase uses, reusing a dead buffer's memory while it is still in the cache.

    `overwrites` has each phase's pairs of an output and an input that it may replace. All buffers share one array,
    for which NumPy asks the system for huge pages.
    """
    last_use = {scratch: phase for phase, used in enumerate(uses) for scratch in used if scratch.memory is None}
    free: dict[int, list[int]] = {}
    starts: dict[Scratch, int] = {}
    end = 0
    for phase, used in enumerate(uses):
        for out, old in overwrites[phase]:
            if out in last_use and out not in starts and old in starts and last_use.get(old) == phase:
                starts[out] = starts[old]
                del last_use[old]
        for scratch in used:
            if scratch in last_use and scratch not in starts:
                starts[scratch] = free[scratch.size].pop() if free.get(scratch.size) else end
                end = max(end, starts[scratch] + scratch.size + -scratch.size % (_ALIGNMENT // 4) + _STAGGER)
        for scratch in dict.fromkeys(used):
            if last_use.get(scratch) == phase:
                free.setdefault(scratch.size, []).append(starts[scratch])
    memory = empty(end)
    for scratch, start in starts.items():
        scratch.memory = memory[start : start + scratch.size]
