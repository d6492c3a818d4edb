"""Which neurons and filters can only be removed together. Channel pruning and compaction both go by this."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from workbench._graph.graph import Graph, Node
from workbench._graph.node import Conv, Flatten, Weighted

Units = NDArray[np.intp]


def is_depthwise(node: Node) -> bool:
    return isinstance(node.layer, Conv) and node.layer.groups == node.input_shape[-1] > 1


@dataclass(frozen=True)
class Channels:
    """A unit is a set of channels, in any number of layers, that stay or go as one.

    A residual sum ties the channels that it adds, and a depthwise convolution its outputs to their input. Another
    grouped convolution ties the channels at the same place in each group, so that its groups stay equally large.
    Units are numbered in the order in which the network first makes them.
    """

    inputs: dict[str, Units]
    """For each layer, the unit of each entry along its input's last axis."""
    outputs: dict[str, Units]
    fixed: NDArray[np.bool_]
    """Marks the units in the network's input or output, which always stay."""
    family: Units
    """The same for all units that are channels of one array: the first of them."""

    def columns(self, node: Node) -> Units | None:
        """The units along the last axis of a layer's weights; None if depthwise, where each row has its own."""
        if is_depthwise(node):
            return None
        groups = node.layer.groups if isinstance(node.layer, Conv) else 1
        return self.inputs[node.name][: node.input_shape[-1] // groups]


def _components(count: int, ties: Sequence[tuple[Units, Units]]) -> Units:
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


class _Tracer:
    """Numbers every channel that a layer makes, and follows it through the network."""

    def __init__(self) -> None:
        self.count = 0
        self.ties: list[tuple[Units, Units]] = []
        self.inputs: dict[str, Units] = {}
        self.outputs: dict[str, Units] = {}

    def new(self, channels: int) -> Units:
        self.count += channels
        return np.arange(self.count - channels, self.count)

    def follow(self, nodes: Sequence[Node], channels: Units) -> Units:
        for node in nodes:
            self.inputs[node.name] = channels
            self.outputs[node.name] = channels = self._through(node, channels)
        return channels

    def _through(self, node: Node, channels: Units) -> Units:
        width = node.output_shape[-1]
        if node.branches:
            main, shortcut = (self.follow(branch, channels) for branch in node.branches)
            self.ties.append((main, shortcut))
            return main
        if isinstance(node.layer, Flatten):
            return np.tile(channels, width // len(channels))
        if not isinstance(node.layer, Weighted):
            return channels
        if is_depthwise(node):
            return channels.repeat(width // len(channels))
        if isinstance(node.layer, Conv) and (groups := node.layer.groups) > 1:
            self.ties.append((channels, np.tile(channels[: len(channels) // groups], groups)))
            return np.tile(self.new(width // groups), groups)
        return self.new(width)


def trace_channels(graph: Graph) -> Channels:
    tracer = _Tracer()
    first = tracer.new(graph.input_shape[-1])
    last = tracer.follow(graph.nodes, first)
    roots, unit = np.unique(_components(tracer.count, tracer.ties), return_inverse=True)
    outputs = {name: unit[channels] for name, channels in tracer.outputs.items()}
    fixed = np.zeros(len(roots), bool)
    fixed[unit[first]] = fixed[unit[last]] = True
    siblings = [(units, np.full_like(units, units.min())) for units in outputs.values()]
    inputs = {name: unit[channels] for name, channels in tracer.inputs.items()}
    return Channels(inputs, outputs, fixed, _components(len(roots), siblings))
