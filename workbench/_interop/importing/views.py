"""A tensor of the other tool, as a node of ours and where each of its values lies in that node's output.

A slice, pad, transpose or reshape makes no layer. The reader just applies it to the positions, however it is written,
and only an operation that computes asks for its input in a layout. Most series of moves cancel out.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from workbench._forking import cached_property
from workbench._graph.node import Node
from workbench._graph.shapes import OUTSIDE, Shape
from workbench._graph.store import Ints

PadPairs = tuple[tuple[int, int], ...]
"""The padding before and after each spatial axis."""


@dataclass(eq=False)
class Unsupported(Exception):
    """Says why an operation cannot be imported. The reader adds which operation it is, and where."""

    reason: str
    culprit: Any = None
    """The origin to blame, if it is not the operation being read."""


@dataclass(frozen=True, eq=False)
class View:
    node: Node
    positions: Ints
    """Each value's flat position in a batch of the node's output, or OUTSIDE for a zero. It has the tensor's shape."""
    batch: int
    origin: Any = None
    """The last operation that moved its values."""

    @classmethod
    def of(cls, node: Node, batch: int, channel_axis: int = 1, origin: Any = None) -> Self:
        positions = np.arange(batch * math.prod(node.output_shape)).reshape(batch, *node.output_shape)
        return cls(node, np.moveaxis(positions, -1, channel_axis), batch, origin)

    @property
    def shape(self) -> Shape:
        return tuple(self.positions.shape)

    @property
    def ndim(self) -> int:
        return self.positions.ndim

    def moved(self, positions: Ints, origin: Any = None) -> "View":
        if not positions.size:
            raise Unsupported("it leaves no values")
        if np.array_equal(positions, self.positions):
            return self
        return View(self.node, positions, self.batch, self.origin if origin is None else origin)

    def onto(self, node: Node) -> "View":
        """The same positions in another node of the same size."""
        return View(node, self.positions, self.batch, self.origin)

    @cached_property
    def sample(self) -> Ints:
        """The positions of one sample."""
        size = math.prod(self.node.output_shape)
        if self.shape[:1] == (self.batch,):
            first = self.positions[0]
            starts = size * np.arange(self.batch).reshape(-1, *[1] * first.ndim)
            if (first < size).all() and (self.positions == np.where(first == OUTSIDE, OUTSIDE, first + starts)).all():
                return np.asarray(first)
        raise Unsupported(
            f"it changes the batch axis, or mixes samples (a batch of {self.batch} becomes {self.shape}); "
            "keep the batch as the first axis",
            self.origin,
        )

    @cached_property
    def is_whole(self) -> bool:
        """Whether the view has each of the node's values exactly once."""
        size = self.batch * math.prod(self.node.output_shape)
        if self.positions.size != size:
            return False
        counts = np.bincount(self.positions.ravel() + 1, minlength=size + 1)
        return bool(counts[1:].all())

    @cached_property
    def channel_axis(self) -> int:
        """The axis along which the node's channels lie, or the likeliest if there is no single one."""
        channels: Any = np.ma.masked_equal(self.sample, OUTSIDE) % self.node.output_shape[-1]
        varying = [axis for axis in range(1, self.ndim) if np.ma.filled(channels.ptp(axis - 1), 0).any()]
        if len(varying) == 1:
            return varying[0]
        return self.ndim - 1 if not varying and self.shape[-1] == 1 != self.shape[1] else 1

    def unpadded(self) -> tuple["View", PadPairs]:
        """The view without the zeros around its spatial axes, which follow the channels, and the padding removed."""
        filled = np.nonzero(self.sample != OUTSIDE)[1:]
        bounds = [(int(indices.min()), int(indices.max()) + 1) if len(indices) else (0, 1) for indices in filled]
        inner = self.moved(self.positions[:, :, *(slice(*bound) for bound in bounds)])
        return inner, tuple((start, size - stop) for (start, stop), size in zip(bounds, self.shape[2:], strict=True))

    def padded(self, pairs: PadPairs, origin: Any, *, repeat_edges: bool = False) -> "View":
        widths = ((0, 0), (0, 0), *pairs)
        if repeat_edges:
            return self.moved(np.pad(self.positions, widths, "edge"), origin)
        return self.moved(np.pad(self.positions, widths, constant_values=OUTSIDE), origin)

    def unrepeated(self, other: "View") -> "View":
        """The view with size 1 on each axis along which it only repeats itself, if `other` makes it broadcast there."""
        positions = self.positions
        for axis in range(1, self.ndim):
            if other.shape[axis] == self.shape[axis] and not np.ptp(positions, axis).any():
                positions = positions.take([0], axis)
        return self.moved(positions)
