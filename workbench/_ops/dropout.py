"""Ops that act only in training."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from workbench._checks import flag, fraction
from workbench._graph.node import Channelwise, Node
from workbench._graph.store import Doubles, ParamStore


@dataclass(frozen=True, repr=False)
class Dropout(Channelwise):
    """A layer that sets random values to 0 in training, and multiplies the others by `1 / (1 - rate)`.

    In inference it changes nothing. What a run drops follows from its seed and the step.

    Args:
        rate: The probability that a value is dropped, from 0 to 1.
        channels: Whether a sample's channel is dropped or kept at all positions together.
        name: The layer's name in its model. See `Layer` for the default.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an argument is outside its range.
    """

    rate: float
    channels: bool = field(default=False, kw_only=True)

    _stem = "dropout"

    def _check(self) -> None:
        self._set(rate=fraction("rate", self.rate), channels=flag("channels", self.channels))

    def _reference(self, node: Node, store: ParamStore, inputs: Sequence[Doubles]) -> Doubles:
        return inputs[0]

    _constants = _reference
