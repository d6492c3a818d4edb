"""Functions of each value alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from workbench._checks import real_number
from workbench._graph.node import Channelwise, Node
from workbench._graph.store import Doubles, ParamStore


class Activation(Channelwise):
    def _function(self, x: Doubles) -> Doubles:
        raise NotImplementedError

    def _reference(self, node: Node, store: ParamStore, inputs: Sequence[Doubles]) -> Doubles:
        return self._function(inputs[0])

    def _constants(self, node: Node, store: ParamStore, inputs: Sequence[Doubles]) -> Doubles:
        return np.where(np.isnan(inputs[0]), np.nan, self._function(inputs[0]))


@dataclass(frozen=True, repr=False)
class ReLU(Activation):
    """max(x, 0)."""

    _stem = "relu"

    def _function(self, x: Doubles) -> Doubles:
        return np.maximum(x, 0)


@dataclass(frozen=True, repr=False)
class LeakyReLU(Activation):
    """x where it is positive, and `slope * x` elsewhere."""

    slope: float = 0.01

    _stem = "leaky_relu"

    def _check(self) -> None:
        self._set(slope=real_number("slope", self.slope))

    def _function(self, x: Doubles) -> Doubles:
        return np.where(x > 0, x, self.slope * x)


@dataclass(frozen=True, repr=False)
class Sigmoid(Activation):
    """1 / (1 + exp(-x))."""

    _stem = "sigmoid"

    def _function(self, x: Doubles) -> Doubles:
        return np.asarray((1 + np.tanh(x / 2)) / 2)


@dataclass(frozen=True, repr=False)
class Tanh(Activation):
    """The hyperbolic tangent."""

    _stem = "tanh"

    def _function(self, x: Doubles) -> Doubles:
        return np.tanh(x)
