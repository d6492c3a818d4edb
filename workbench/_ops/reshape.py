"""Ops that move values and change none."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from workbench._checks import flag, whole_number
from workbench._graph.node import KeptChannels, Node, Op, Ties, Units
from workbench._graph.shapes import OUTSIDE, Shape, checked_shape
from workbench._graph.store import Bools, Doubles, Ints, ParamStore


class Move(Op):
    """An op whose every output is one of its input's values, or 0."""

    def _sources(self, input_shape: Shape) -> Ints:
        raise NotImplementedError

    def _reference(self, node: Node, store: ParamStore, inputs: Sequence[Doubles]) -> Doubles:
        sources = self._sources(node.input_shape)
        return np.where(sources == OUTSIDE, 0, inputs[0].reshape(len(inputs[0]), -1)[:, sources])

    _constants = _reference

    def _needs(self, node: Node, store: ParamStore, needed: Bools) -> list[Bools]:
        sources = self._sources(node.input_shape)
        is_needed = np.zeros(node.input_shape, bool)
        is_needed.put(sources[needed & (sources != OUTSIDE)], True)
        return [is_needed]


def sources_of(node: Node) -> Ints:
    """For each output of a `Move`, the flat position of the input that it copies, or OUTSIDE for a zero."""
    assert isinstance(node.op, Move)
    return node.op._sources(node.input_shape)  # noqa: SLF001


def keeps_order(node: Node) -> bool:
    """Whether a `Move` leaves a sample's memory as it is."""
    return np.array_equal(sources_of(node).ravel(), np.arange(math.prod(node.input_shape)))


@dataclass(frozen=True, repr=False)
class Flatten(Move):
    """A layer that turns each sample into one vector.

    Args:
        channels_first: With False, the values are in the order of their positions, with the channels innermost. With
            True, they come channel by channel, which is PyTorch's order.
        name: The layer's name in its model. See `Layer` for the default.

    Raises:
        TypeError: If an argument has the wrong type.
    """

    channels_first: bool = field(default=False, kw_only=True)

    _stem = "flatten"

    def _check(self) -> None:
        self._set(channels_first=flag("channels_first", self.channels_first))

    def _output_shape(self, input_shape: Shape) -> Shape:
        return (math.prod(input_shape),)

    def _sources(self, input_shape: Shape) -> Ints:
        positions = np.arange(math.prod(input_shape), dtype=np.int64).reshape(-1, input_shape[-1])
        return (positions.T if self.channels_first else positions).ravel()

    def _channels(self, node: Node, ties: Ties, inputs: Sequence[Units]) -> Units:
        return inputs[0][self._sources(node.input_shape) % len(inputs[0])]


@dataclass(frozen=True, repr=False)
class Rearrange(Move):
    """Any slice, zero padding, shuffle, repeat, transposition or reshape, and any series of these.

    Nested loops write the output in order. Each loop has a list in `offsets`, and an output is the input at the flat
    position that its loops' entries add up to, or 0 if one of them is None.
    """

    shape: Shape
    offsets: tuple[tuple[int | None, ...], ...]

    _stem = "rearrange"

    @classmethod
    def of(cls, sources: Ints, name: str | None = None) -> Self:
        """The op whose outputs copy the inputs at these flat positions."""
        loops = []
        table = sources.ravel()
        while found := next(splits(table), None):
            table, inner = found
            loops.append(inner)
        offsets = [tuple(loop.tolist()) for loop in (np.ma.masked_equal(table, OUTSIDE), *loops[::-1])]
        return cls(sources.shape, tuple(offsets), name=name)

    def __repr__(self) -> str:
        return f"<Rearrange to {self.shape}>"

    def _check(self) -> None:
        offsets = tuple(
            tuple(None if offset is None else whole_number("each offset", offset, minimum=None) for offset in loop)
            for loop in self.offsets
        )
        self._set(shape=checked_shape("shape", self.shape), offsets=offsets)
        if math.prod(map(len, offsets)) != math.prod(self.shape):
            raise ValueError(f"offsets must give a position for each value of shape {self.shape}")

    def _output_shape(self, input_shape: Shape) -> Shape:
        loops = [[offset for offset in loop if offset is not None] for loop in self.offsets]
        if all(loops) and not 0 <= sum(map(min, loops)) <= sum(map(max, loops)) < math.prod(input_shape):
            raise ValueError(f"its offsets must lie within the input (shape {input_shape})")
        return self.shape

    def _sources(self, input_shape: Shape) -> Ints:
        total = np.zeros(())
        for loop in self.offsets:
            total = np.add.outer(total, np.array(loop, np.float64))  # None becomes NaN.
        return np.where(np.isnan(total), OUTSIDE, total).astype(np.int64).reshape(self.shape)

    def _channels(self, node: Node, ties: Ties, inputs: Sequence[Units]) -> Units:
        """New channels, each tied to every input channel from which it copies a value."""
        (channels,) = inputs
        new_channels = ties.new(self.shape[-1])
        sources = self._sources(node.input_shape)
        pairs = (np.arange(len(new_channels)) * len(channels) + sources % len(channels))[sources != OUTSIDE]
        outputs, origins = np.divmod(np.unique(pairs), len(channels))
        ties.tie(new_channels[outputs], channels[origins])
        return new_channels

    def _narrowed(self, node: Node, store: ParamStore, kept: KeptChannels) -> tuple[Op, ParamStore]:
        if kept.inputs[0].all() and kept.outputs.all():
            return self, ParamStore()
        (inputs,) = kept.inputs
        sources = self._sources(node.input_shape)[..., kept.outputs]
        position, channel = np.divmod(sources, len(inputs))
        renumbered = position * inputs.sum() + (np.cumsum(inputs) - 1)[channel]
        return self.of(np.where(sources == OUTSIDE, OUTSIDE, renumbered), self.name), ParamStore()


def split(table: Ints, length: int) -> tuple[Ints, np.ma.MaskedArray] | None:
    """A flat table of sources factored into an outer table and an inner loop of that length, or None.

    The inner loop is masked where the output is a zero.
    """
    grid = table.reshape(-1, length)
    row, column = divmod(int((table != OUTSIDE).argmax()), length)
    outer = grid[:, column]
    inner = grid[row] - grid[row, column]
    is_zero = (outer == OUTSIDE)[:, None] | (grid[row] == OUTSIDE)
    if not np.array_equal(np.where(is_zero, OUTSIDE, outer[:, None] + inner), grid):
        return None
    return outer, np.ma.masked_array(inner, grid[row] == OUTSIDE)


def divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def splits(table: Ints) -> Iterator[tuple[Ints, np.ma.MaskedArray]]:
    """Every way to `split` a table in two, the shortest inner loop first."""
    return filter(None, (split(table, length) for length in divisors(len(table))[1:-1]))
