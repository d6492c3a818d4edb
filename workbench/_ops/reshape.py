"""Ops that rearrange values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from workbench._graph.node import Node, Op, Ties, Units
from workbench._graph.shapes import Shape
from workbench._graph.store import Doubles, ParamStore


@dataclass(frozen=True, repr=False)
class Flatten(Op):
    """Makes each sample one vector, in channels-last order."""

    _stem = "flatten"

    def _output_shape(self, input_shape: Shape) -> Shape:
        return (math.prod(input_shape),)

    def _reference(self, node: Node, store: ParamStore, inputs: Sequence[Doubles]) -> Doubles:
        return inputs[0].reshape(len(inputs[0]), *node.output_shape)

    _constants = _reference

    def _channels(self, node: Node, ties: Ties, inputs: Sequence[Units]) -> Units:
        return np.tile(inputs[0], node.output_shape[-1] // len(inputs[0]))
