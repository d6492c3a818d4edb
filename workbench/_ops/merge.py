"""Ops that read several nodes."""

from collections.abc import Sequence
from dataclasses import dataclass

from workbench._graph.node import Channelwise, Node
from workbench._graph.shapes import Shape
from workbench._graph.store import Doubles, ParamStore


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
