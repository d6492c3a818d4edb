"""What a network remembers of how it is to become C."""

from typing import NamedTuple, Self

from workbench._device.target import Target
from workbench._graph.graph import Graph
from workbench._quant.bits import Bits, four_bit_layers


class Deployment(NamedTuple):
    """The target and the bits that apply when a call names none. Every copy of a network keeps them."""

    target: Target | None = None
    """The target that `shrink` found the model for, if it did."""
    four_bit: frozenset[str] = frozenset()
    """The layers that `shrink` chose 4 bits for, or that a quantized network has in 4 bits."""

    def for_graph(self, graph: Graph, bits: Bits | None = None) -> Self:
        """The same target, with those bits or else with the 4-bit layers that the graph still has."""
        return self._replace(four_bit=four_bit_layers(graph, bits, self.four_bit))
