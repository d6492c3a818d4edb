"""Where each feature sits after a flatten.

Here a flatten lists features position by position, (*spatial, channel); PyTorch and ONNX list them channel by channel.
Nothing has to move at run time if the layers that read the features have their numbers reordered instead. Every flat
tensor belongs to one `_Space`, in which a feature keeps its place, and each space needs one order.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from math import prod

import numpy as np
from numpy.typing import NDArray

from workbench._graph.graph import Graph
from workbench._graph.node import Channelwise, Node
from workbench._ops.linear import Dense
from workbench._ops.reshape import Flatten

# Feature j on the channels-first side is feature order[j] here.
Order = NDArray[np.intp]


@dataclass(eq=False)
class _Space:
    """Flat tensors linked by layers that work feature by feature, or by a residual sum."""

    size: int
    wanted: list[Order] = field(default_factory=list)
    flattens: list[str] = field(default_factory=list)
    merged_into: "_Space | None" = None

    def root(self) -> "_Space":
        return self if self.merged_into is None else self.merged_into.root()

    def absorb(self, other: "_Space") -> None:
        own, other = self.root(), other.root()
        if own is not other:
            own.wanted += other.wanted
            own.flattens += other.flattens
            other.merged_into = own


class FeatureOrders:
    """The order of every flat input and output of a graph's layers.

    `channels_last` names the flattens that the other side makes in our order. `conflicts` names those whose order no
    weights can absorb: they reach the model's output, or are added to features in another order.
    """

    def __init__(self, graph: Graph, channels_last: Collection[str] = ()) -> None:
        self._channels_last = channels_last
        self._spaces = graph.propagate(_in_our_order(_space_for(graph.input)), self._space_after)
        _in_our_order(self._spaces[graph.output.name])
        roots = {space.root() for space in self._spaces.values() if space}
        self.conflicts = {
            name
            for space in roots
            if any(not np.array_equal(order, space.wanted[0]) for order in space.wanted)
            for name in space.flattens
        }

    def of(self, node: Node) -> Order:
        """The order of the node's output."""
        if (space := self._spaces[node.name]) is None:
            raise LookupError("only flat tensors have a feature order")
        return space.root().wanted[0] if space.root().wanted else np.arange(space.size)

    def _space_after(self, node: Node, spaces: list[_Space | None]) -> _Space | None:
        if isinstance(node.op, Dense):
            return _space_for(node)
        if isinstance(node.op, Flatten):
            return spaces[0] or self._flattened(node)
        for space in spaces:
            if not isinstance(node.op, Channelwise):  # Any other op may care where a feature sits.
                _in_our_order(space)
            elif space and spaces[0]:
                spaces[0].absorb(space)
        return spaces[0] if isinstance(node.op, Channelwise) else _in_our_order(_space_for(node))

    def _flattened(self, node: Node) -> _Space:
        size, channels = prod(node.input_shape), node.input_shape[-1]
        if node.name in self._channels_last or channels in (1, size):
            return _Space(size, [np.arange(size)])
        return _Space(size, [np.arange(size).reshape(-1, channels).T.ravel()], [node.name])


def _space_for(node: Node) -> _Space | None:
    return _Space(node.output_shape[0]) if len(node.output_shape) == 1 else None


def _in_our_order(space: _Space | None) -> _Space | None:
    if space:
        space.root().wanted.append(np.arange(space.size))
    return space
