"""The softmax that ends an imported regression, whose outputs are shares of a whole."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from workbench._checks import flag
from workbench._graph.node import Node, Op
from workbench._graph.shapes import Shape
from workbench._graph.store import Doubles, ParamStore


@dataclass(frozen=True, repr=False)
class Softmax(Op):
    """A softmax over the channels of each position; with `log`, its logarithm."""

    _: KW_ONLY
    log: bool = False

    _stem = "softmax"

    def _check(self) -> None:
        self._set(log=flag("log", self.log))

    def _output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def _reference(self, node: Node, store: ParamStore, inputs: Sequence[Doubles]) -> Doubles:
        logs = inputs[0] - np.logaddexp.reduce(inputs[0], axis=-1, keepdims=True)
        return np.asarray(logs if self.log else np.exp(logs))
