"""Ops that act only in training."""

from collections.abc import Sequence
from dataclasses import dataclass

from workbench._checks import fraction
from workbench._graph.node import Channelwise, Node
from workbench._graph.store import Doubles, ParamStore


@dataclass(frozen=True, repr=False)
class Dropout(Channelwise):
    """In training, zeroes a share `rate` of the values and scales the others by 1 / (1 - rate)."""

    rate: float

    _stem = "dropout"

    def _check(self) -> None:
        self._set(rate=fraction("rate", self.rate))

    def _reference(self, node: Node, store: ParamStore, inputs: Sequence[Doubles]) -> Doubles:
        return inputs[0]

    _constants = _reference
