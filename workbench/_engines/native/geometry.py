"""The geometry of a Dense or Conv layer. Dense is a convolution with one position and one tap."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._forking import cached_property
from workbench._graph.node import Node
from workbench._graph.shapes import OUTSIDE, SlidingAxis, SpreadingAxis, window_members
from workbench._kernels.runtime.processor import ROW_BYTES

MOST_CHANNELS = 2**31 // ROW_BYTES
"""A channel's offset in bytes is an int32."""


class TapTable(NamedTuple):
    """The position that each tap of each window reads, from which an indirection table is made."""

    positions: NDArray[np.int64]
    """The position that is read, or OUTSIDE, as (position, tap)."""
    shifts: NDArray[np.int64]
    """For each tap: how far from the first tap it reads, wherever it is not OUTSIDE."""
    channels: int


def _tap_steps(axis: SlidingAxis) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """How far from the first tap each tap reads: in the input, and in the output's gradient."""
    along = np.arange(axis.kernel) * axis.dilation
    against = -(along // axis.stride)
    return (against, along) if isinstance(axis, SpreadingAxis) else (along, against)


def origins_and_taps(grid: NDArray[Any], axes: Sequence[SlidingAxis]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Two views of an array whose first axes are padded: where the windows begin, and under the first window."""
    origins = grid[tuple(slice(0, axis.outputs * axis.stride, axis.stride) for axis in axes)]
    return origins, grid[tuple(slice(0, axis.reach, axis.dilation) for axis in axes)]


def padded_extents(axes: tuple[SlidingAxis, ...]) -> list[int]:
    """The sizes of an input with as much of its padding as any window reads."""
    return [max(axis.before + axis.size, (axis.outputs - 1) * axis.stride + axis.reach) for axis in axes]


class ConvGeometry:
    """A layer as a matrix product with `rows` by `columns` weights. A column is a tap and a channel of a group."""

    def __init__(self, axes: tuple[SlidingAxis, ...], rows: int, channels: int, groups: int) -> None:
        self.axes = axes
        self.rows = rows
        self.channels = channels
        self.groups = groups
        self.taps = math.prod(axis.kernel for axis in axes)
        self.columns = self.taps * channels // groups
        self.input_positions = math.prod(axis.size for axis in axes)
        windows = [(type(axis), axis.kernel, axis.stride, axis.dilation) for axis in axes]
        self.is_three_by_three = groups == 1 and windows == [(SlidingAxis, 3, 1, 1)] * 2
        """Whether it is a plain convolution of images, with no stride or dilation."""
        self.output_positions = math.prod(axis.outputs for axis in axes)

    @cached_property
    def is_pointwise(self) -> bool:
        """Whether each output position reads the same position of the input, and no other."""
        same = np.arange(self.input_positions)[:, None]
        return self.taps == 1 and np.array_equal(self.forward.positions, same)

    @cached_property
    def forward(self) -> TapTable:
        """What each output position reads of the input."""
        shifts = self._tap_shifts([(axis.size, _tap_steps(axis)[0]) for axis in self.axes])
        return TapTable(window_members(self.axes), shifts, self.channels)

    @cached_property
    def backward(self) -> TapTable:
        """What each input position reads of the output's gradient."""
        members = self.forward.positions
        table = np.full((self.input_positions, self.taps), OUTSIDE, np.int64)
        outputs, taps = np.nonzero(members != OUTSIDE)
        table[members[outputs, taps], taps] = outputs
        steps = [(axis.outputs, _tap_steps(axis)[1]) for axis in self.axes]
        return TapTable(table, self._tap_shifts(steps), self.rows)

    @staticmethod
    def _tap_shifts(axes: list[tuple[int, NDArray[np.int64]]]) -> NDArray[np.int64]:
        shifts = np.zeros(1, np.int64)
        for size, steps in axes:
            shifts = np.add.outer(shifts * size, steps).ravel()
        return shifts

    @cached_property
    def phases(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The stride phase of each tap and of each input position. A position is read only by taps of its phase."""
        taps = positions = np.zeros(1, np.int64)
        for axis in self.axes:
            period = 1 if isinstance(axis, SpreadingAxis) else axis.stride
            of_taps = np.arange(axis.kernel) * axis.dilation % period
            of_positions = (np.arange(axis.size) + axis.before) % period
            kinds, numbers = np.unique(np.concatenate([of_taps, of_positions]), return_inverse=True)
            taps = np.add.outer(taps * len(kinds), numbers[: axis.kernel]).ravel()
            positions = np.add.outer(positions * len(kinds), numbers[axis.kernel :]).ravel()
        return taps, positions

    def locate(self, flat: NDArray[np.int32]) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32]]:
        """The row, tap and input channel of weights, given their flat indices."""
        group_channels = self.channels // self.groups
        row = flat // self.columns
        column = flat - row * self.columns
        tap = column // group_channels
        channel = column - tap * group_channels
        if self.groups > 1:
            channel += row // (self.rows // self.groups) * group_channels
        return row, tap, channel


_cached_geometry = lru_cache(maxsize=64)(ConvGeometry)


def geometry_of(node: Node) -> ConvGeometry:
    return _cached_geometry(node.axes, node.output_shape[-1], node.input_shape[-1], node.groups)
