"""Ops that read several nodes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from workbench._graph.node import Channelwise, Node, Op, Ties, Units
from workbench._graph.shapes import Shape
from workbench._graph.store import Bools, Doubles, ParamStore


@dataclass(frozen=True, repr=False)
class Add(Channelwise):
    """The sum of two inputs of one shape. Users write it as a `Residual`."""

    _stem = "residual"
    _arity = 2

    def _joined_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return summed_shape(*input_shapes)

    def _reference(self, node: Node, store: ParamStore, inputs: Sequence[Doubles]) -> Doubles:
        return inputs[0] + inputs[1]

    _constants = _reference


def summed_shape(main: Shape, shortcut: Shape) -> Shape:
    if main != shortcut:
        raise ValueError(f"the layers give shape {main} and the shortcut {shortcut}; to be added they must be equal")
    return main


class Broadcasting(Op):
    """An elementwise op of two inputs. An axis of size 1 is repeated, as are the spatial axes that one input lacks."""

    _arity = 2

    def _joined_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return broadcast_shape(*input_shapes)

    def _channels(self, node: Node, ties: Ties, inputs: Sequence[Units]) -> Units:
        fewer, more = sorted(inputs, key=len)
        if len(fewer) == len(more):
            ties.tie(fewer, more)
        else:
            ties.pin(fewer)
        return more

    def _needs(self, node: Node, store: ParamStore, needed: Bools) -> list[Bools]:
        masks = []
        for source in node.inputs:
            repeated_axes = np.flatnonzero(np.equal(with_rank(source.output_shape, needed.ndim), 1))
            masks.append(np.reshape(needed.any(axis=tuple(repeated_axes)), source.output_shape))
        return masks


def _aligned(node: Node, inputs: Sequence[Doubles]) -> list[Doubles]:
    return [x.reshape(len(x), *with_rank(x.shape[1:], len(node.output_shape))) for x in inputs]


def with_rank(shape: Shape, rank: int) -> Shape:
    """The shape with its missing spatial axes, which are the first, put in at size 1."""
    return (1,) * (rank - len(shape)) + shape


def broadcast_shape(first: Shape, second: Shape) -> Shape:
    try:
        return np.broadcast_shapes(first, second)
    except ValueError:
        raise ValueError(f"shapes {first} and {second} must be equal along each axis where neither is 1") from None


@dataclass(frozen=True, repr=False)
class BroadcastAdd(Broadcasting):
    """A sum of inputs whose shapes differ."""

    _stem = "add"

    def _reference(self, node: Node, store: ParamStore, inputs: Sequence[Doubles]) -> Doubles:
        first, second = _aligned(node, inputs)
        return first + second

    _constants = _reference


@dataclass(frozen=True, repr=False)
class Multiply(Broadcasting):
    """The elementwise product of two inputs. Users write it as a `Gate`."""

    _stem = "gate"

    def _reference(self, node: Node, store: ParamStore, inputs: Sequence[Doubles]) -> Doubles:
        first, second = _aligned(node, inputs)
        return first * second

    def _constants(self, node: Node, store: ParamStore, inputs: Sequence[Doubles]) -> Doubles:
        first, second = _aligned(node, inputs)
        return np.where((first == 0) | (second == 0), 0, first * second)


@dataclass(frozen=True, repr=False)
class Join(Op):
    """The channels of its inputs, one input after another. Users write it as a `Concat`."""

    _stem = "concat"
    _arity = None

    def _joined_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return concatenated_shape(input_shapes)

    def _reference(self, node: Node, store: ParamStore, inputs: Sequence[Doubles]) -> Doubles:
        return np.concatenate(inputs, axis=-1)

    _constants = _reference

    def _channels(self, node: Node, ties: Ties, inputs: Sequence[Units]) -> Units:
        return np.concatenate(inputs)

    def _needs(self, node: Node, store: ParamStore, needed: Bools) -> list[Bools]:
        return np.split(needed, np.cumsum([earlier.output_shape[-1] for earlier in node.inputs[:-1]], dtype=int), -1)


def concatenated_shape(shapes: Sequence[Shape]) -> Shape:
    if len({shape[:-1] for shape in shapes}) != 1:
        given = ", ".join(map(str, shapes))
        raise ValueError(f"the branches give shapes {given}; to be joined they must differ only in their channels")
    return (*shapes[0][:-1], sum(shape[-1] for shape in shapes))
