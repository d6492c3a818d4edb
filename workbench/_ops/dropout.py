"""Ops that act only in training."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from workbench._checks import flag, fraction
from workbench._graph.node import Channelwise, Node
from workbench._graph.store import Doubles, ParamStore


@dataclass(frozen=True, repr=False)
class Dropout(Channelwise):
    """In training, zeroes a share `rate` of the values and scales the others by 1 / (1 - rate).

    With `channels`, a sample's channel is dropped or kept at all positions together.
    """

    rate: float
    channels: bool = field(default=False, kw_only=True)

    _stem = "dropout"

    def _check(self) -> None:
        self._set(rate=fraction("rate", self.rate), channels=flag("channels", self.channels))

    def _reference(self, node: Node, store: ParamStore, inputs: Sequence[Doubles]) -> Doubles:
        return inputs[0]

    _constants = _reference
