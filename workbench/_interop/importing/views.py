"""A tensor of the other tool, as a node of ours and where each of its values lies in that node's output.

A slice, pad, transpose or reshape makes no layer. The reader just does it to the positions, whatever its spelling, and
only an operation that computes asks for its input in a layout. Most series of moves turn out to be none at all.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from workbench._forking import cached_property
from workbench._graph.node import Node
from workbench._graph.shapes import OUTSIDE, Shape
from workbench._graph.store import Ints

Pairs = tuple[tuple[int, int], ...]


@dataclass(eq=False)
class Unsupported(Exception):
    """Why an operation cannot be imported; the reader adds which and where."""

    reason: str
    culprit: Any = None
    """The origin to blame, if it is not the operation being read."""


@dataclass(frozen=True, eq=False)
class View:
    node: Node
    positions: Ints
    """Shaped like the tensor, batch included: flat positions in a batch of the node's output, or OUTSIDE for zeros."""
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
        """Whether it has each of the node's values once."""
        size = self.batch * math.prod(self.node.output_shape)
        return self.positions.size == size and bool(
            np.bincount(self.positions.ravel() + 1, minlength=size + 1)[1:].all()
        )

    @cached_property
    def channel_axis(self) -> int:
        """The axis along which the node's channels lie; if there is no such one, the likeliest."""
        channels: Any = np.ma.masked_equal(self.sample, OUTSIDE) % self.node.output_shape[-1]
        varying = [axis for axis in range(1, self.ndim) if np.ma.filled(channels.ptp(axis - 1), 0).any()]
        if len(varying) == 1:
            return varying[0]
        return self.ndim - 1 if not varying and self.shape[-1] == 1 != self.shape[1] else 1

    def unpadded(self) -> tuple["View", Pairs]:
        """Without the zeros around its spatial axes, which follow the channels; and how many those were."""
        filled = np.nonzero(self.sample != OUTSIDE)[1:]
        bounds = [(int(it.min()), int(it.max()) + 1) if len(it) else (0, 1) for it in filled]
        inner = self.moved(self.positions[:, :, *(slice(*it) for it in bounds)])
        return inner, tuple((start, size - stop) for (start, stop), size in zip(bounds, self.shape[2:], strict=True))

    def padded(self, pairs: Pairs, origin: Any, *, repeat_edges: bool = False) -> "View":
        widths = ((0, 0), (0, 0), *pairs)
        if repeat_edges:
            return self.moved(np.pad(self.positions, widths, "edge"), origin)
        return self.moved(np.pad(self.positions, widths, constant_values=OUTSIDE), origin)

    def unrepeated(self, beside: "View") -> "View":
        """At size 1 along the axes on which it only repeats itself, if `beside` makes it broadcast there."""
        positions = self.positions
        for axis in range(1, self.ndim):
            if beside.shape[axis] == self.shape[axis] and not np.ptp(positions, axis).any():
                positions = positions.take([0], axis)
        return self.moved(positions)
