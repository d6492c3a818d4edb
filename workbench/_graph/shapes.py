"""Shapes, sizes along spatial axes, and where the windows of a convolution or a pool fall on them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from workbench._checks import whole_number
from workbench._memory import check_fits

Shape = tuple[int, ...]
Size = int | Sequence[int]
MAX_RANK = 3
OUTSIDE = -1


def is_sequence(value: object) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def checked_shape(name: str, value: Size) -> Shape:
    sizes = np.asarray(value, object).tolist() if is_sequence(value) else [value]
    if not sizes:
        raise ValueError(f"{name} ({value!r}) must have at least one axis")
    return tuple(whole_number(f"each size in {name}", size, minimum=1) for size in sizes)


def checked_size(name: str, value: Size, *, minimum: int = 1) -> int | Shape:
    if not is_sequence(value):
        return whole_number(name, value, minimum=minimum)
    sizes = np.asarray(value, object).tolist()
    if not 1 <= len(sizes) <= MAX_RANK:
        raise ValueError(f"{name} ({value!r}) must be an integer, or one integer for each of 1 to {MAX_RANK} axes")
    return tuple(whole_number(name, size, minimum=minimum) for size in sizes)


def per_axis(name: str, value: Size, rank: int) -> Shape:
    if isinstance(value, int):
        return (value,) * rank
    if len(value) != rank:
        raise ValueError(f"{name} ({value}) must have one size for each of the input's {rank} spatial axes")
    return tuple(value)


def spatial_axes(input_shape: Shape) -> Shape:
    if not 1 <= len(input_shape) - 1 <= MAX_RANK:
        raise ValueError(
            f"the input (shape {input_shape} without the batch) must have 1 to {MAX_RANK} spatial axes, "
            "then the channels"
        )
    return input_shape[:-1]


@dataclass(frozen=True)
class SlidingAxis:
    """Windows of one size at even steps along one axis."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    ceil_mode: bool = False

    def __post_init__(self) -> None:
        # As in PyTorch, ceil_mode lets even the only window overhang by less than a stride.
        if self.outputs < 1:
            raise ValueError(
                f"the window (kernel_size {self.kernel}, dilation {self.dilation}, so {self.reach} wide) "
                f"must fit in the padded input ({self.size + self.before + self.after} wide)"
            )

    @property
    def reach(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def outputs(self) -> int:
        room = self.size + self.before + self.after - self.reach
        if not self.ceil_mode:
            return room // self.stride + 1
        count = -(-room // self.stride) + 1
        starts_past_input = (count - 1) * self.stride >= self.size + self.before
        return count - starts_past_input

    @property
    def reads_padding(self) -> bool:
        return self.before > 0 or (self.outputs - 1) * self.stride + self.reach > self.size

    def _positions(self) -> NDArray[np.int64]:
        starts = np.arange(self.outputs, dtype=np.int64) * self.stride - self.before
        return starts[:, None] + np.arange(self.kernel, dtype=np.int64) * self.dilation

    def members(self) -> NDArray[np.int64]:
        """The input position under each tap, or OUTSIDE, as (outputs, kernel)."""
        positions = self._positions()
        return np.where((positions >= 0) & (positions < self.size), positions, OUTSIDE)

    def padded_counts(self) -> NDArray[np.int64]:
        """The number of each window's taps that lie on the input or its padding, not on ceil_mode's overhang."""
        return np.asarray((self._positions() < self.size + self.after).sum(axis=1))


class SpreadingAxis(SlidingAxis):
    """The axis of a transposed convolution: each input adds to a window of the outputs, less the padding."""

    reads_padding = True

    @property
    def outputs(self) -> int:
        return (self.size - 1) * self.stride + self.reach - self.before - self.after

    def members(self) -> NDArray[np.int64]:
        starts = np.arange(self.outputs)[:, None] + self.before - np.arange(self.kernel) * self.dilation
        positions, between = np.divmod(starts, self.stride, dtype=np.int64)
        return np.where((between == 0) & (positions >= 0) & (positions < self.size), positions, OUTSIDE)


@dataclass(frozen=True)
class AdaptiveAxis:
    """The axis of an adaptive pool. Window i of m over n inputs runs from floor(i * n / m) to ceil((i + 1) * n / m)."""

    size: int
    outputs: int

    @property
    def kernel(self) -> int:
        """An upper bound on the width of a window."""
        return min(self.size, -(-self.size // self.outputs) + 1)

    def members(self) -> NDArray[np.int64]:
        index = np.arange(self.outputs, dtype=np.int64)[:, None]
        positions = index * self.size // self.outputs + np.arange(self.kernel)
        return np.where(positions < -(-(index + 1) * self.size // self.outputs), positions, OUTSIDE)


@dataclass(frozen=True)
class InterpolatedAxis:
    """The axis of a linear resize. The ends of input and output meet, or with `align_corners` their centres."""

    size: int
    outputs: int
    align_corners: bool
    kernel = 2

    def places(self) -> NDArray[np.float64]:
        if self.align_corners:
            return np.linspace(0, self.size - 1, self.outputs)
        return np.clip((np.arange(self.outputs) + 0.5) * self.size / self.outputs - 0.5, 0, self.size - 1)

    def weights(self) -> NDArray[np.float64]:
        fraction = self.places() % 1
        return np.column_stack([1 - fraction, fraction])

    def members(self) -> NDArray[np.int64]:
        return np.where(self.weights() > 0, self.places().astype(np.int64)[:, None] + [0, 1], OUTSIDE)


Axis = SlidingAxis | AdaptiveAxis | InterpolatedAxis


def window_values(x: NDArray[np.float64], axes: Sequence[Axis], *, outside: float) -> NDArray[np.float64]:
    """The value under each tap, as (batch, output positions, taps, channels)."""
    check_fits(8 * table_size(axes) * (3 + 2 * len(x) * x.shape[-1]), "the values under these windows")
    members = window_members(axes)
    by_position = x.reshape(len(x), -1, x.shape[-1])
    return np.where((members == OUTSIDE)[..., None], outside, by_position[:, members])


def inputs_read(axes: Sequence[Axis], by_tap: Iterable[NDArray[np.bool_]], input_shape: Shape) -> NDArray[np.bool_]:
    """A mask of the input values that are read, given each tap's mask of (output positions, channels)."""
    is_read = np.zeros((math.prod(input_shape[:-1]), input_shape[-1]), bool)
    for members, reads in zip(window_members(axes).T, by_tap, strict=False):
        positions, channels = np.nonzero(reads & (members != OUTSIDE)[:, None])
        is_read[members[positions], channels] = True
    return is_read.reshape(input_shape)


def window_weights(axes: Sequence[Axis], *, count_padding: bool) -> NDArray[np.float64]:
    """The weight of each tap in its window's mean. It broadcasts to (output positions, taps)."""
    if interpolated := [axis.weights() for axis in axes if isinstance(axis, InterpolatedAxis)]:
        return reduce(lambda outer, inner: np.asarray(np.kron(outer, inner), np.float64), interpolated)
    counts = [
        axis.padded_counts() if count_padding and isinstance(axis, SlidingAxis) else (axis.members() != OUTSIDE).sum(1)
        for axis in axes
    ]
    return 1 / reduce(np.multiply.outer, counts).reshape(-1, 1)


def table_size(axes: Sequence[Axis]) -> int:
    return math.prod(axis.outputs * axis.kernel for axis in axes)


def window_members(axes: Sequence[Axis]) -> NDArray[np.int64]:
    """The flat input position under each tap, or OUTSIDE, as (output positions, taps). All orders are row-major."""
    table = np.zeros((1, 1), np.int64)
    for axis in axes:
        outer = table[:, None, :, None]
        inner = axis.members()[None, :, None, :]
        table = np.where((outer == OUTSIDE) | (inner == OUTSIDE), OUTSIDE, outer * axis.size + inner)
        table = table.reshape(-1, outer.shape[2] * axis.kernel)
    return table


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
