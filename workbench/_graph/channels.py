"""Which neurons and filters can only be removed together. Channel pruning and compaction both go by this."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from workbench._graph.graph import Graph
from workbench._graph.node import Node, Ties, Units
from workbench._graph.store import Bools


@dataclass(frozen=True)
class Channels:
    """A graph's channels, grouped into units: sets of channels, in any layers, that stay or go together.

    Units are numbered in the order in which the network first makes them.
    """

    outputs: dict[str, Units]
    """For each node, the unit of each entry along its output's last axis."""
    fixed: Bools
    """A mask of the units that always stay: those of the network's input and output, and those that an op pins."""

    @property
    def family(self) -> Units:
        """For each unit, the first unit of its family. Units that are channels of one array are of one family."""
        siblings = [(units, np.full_like(units, units.min())) for units in self.outputs.values()]
        return components(len(self.fixed), siblings)

    def inputs(self, node: Node) -> Units:
        """The units of the node's first input."""
        return self.outputs[node.inputs[0].name]

    def columns(self, node: Node) -> Units | None:
        """The units along the last axis of a layer's weights; None if depthwise, where each row has its own."""
        return None if node.is_depthwise else self.inputs(node)[: node.input_shape[-1] // node.groups]


def trace_channels(graph: Graph) -> Channels:
    ties = Ties()
    channels_by_node = graph.propagate(
        ties.pin(ties.new(graph.input_shape[-1])), lambda node, inputs: node.op._channels(node, ties, inputs)
    )
    ties.pin(channels_by_node[graph.output.name])
    roots, unit = np.unique(components(ties.count, ties.pairs), return_inverse=True)
    outputs = {name: unit[channels] for name, channels in channels_by_node.items()}
    fixed = np.zeros(len(roots), bool)
    fixed[unit[np.concatenate(ties.pinned)]] = True
    return Channels(outputs, fixed)


def components(count: int, ties: Sequence[tuple[Units, Units]]) -> Units:
    """For each of `count` items, the lowest item that a chain of ties connects it to."""
    lowest = np.arange(count)
    if not ties:
        return lowest
    left, right = map(np.concatenate, zip(*ties, strict=True))
    while (lowest[left] != lowest[right]).any():
        lower = np.minimum(lowest[left], lowest[right])
        np.minimum.at(lowest, left, lower)
        np.minimum.at(lowest, right, lower)
        lowest = lowest[lowest]
    return lowest
