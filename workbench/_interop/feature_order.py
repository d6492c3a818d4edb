"""Where each feature sits after a flatten.

Here a flatten lists features position by position, (*spatial, channel); PyTorch and ONNX list them channel by channel.
Nothing has to move at run time if the layers that read the features have their numbers reordered instead. Every flat
tensor belongs to one `_Space`, in which a feature keeps its place, and each space needs one order.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from math import prod

import numpy as np
from numpy.typing import NDArray

from workbench._graph.graph import Graph, Node
from workbench._graph.node import Dense, Flatten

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
        self._spaces: dict[str, tuple[_Space | None, _Space | None]] = {}
        size = prod(graph.input_shape)
        start = _Space(size, [np.arange(size)]) if len(graph.input_shape) == 1 else None
        if end := self._follow(graph.nodes, start):
            end.root().wanted.append(np.arange(end.size))
        roots = {space.root() for _, space in self._spaces.values() if space}
        self.conflicts = {
            name
            for space in roots
            if any(not np.array_equal(order, space.wanted[0]) for order in space.wanted)
            for name in space.flattens
        }

    def of_input(self, name: str) -> Order:
        return _order(self._spaces[name][0])

    def of_output(self, name: str) -> Order:
        return _order(self._spaces[name][1])

    def _follow(self, nodes: Iterable[Node], space: _Space | None) -> _Space | None:
        for node in nodes:
            before = space
            if node.branches:
                space, other = (self._follow(branch, before) for branch in node.branches)
                if space and other:
                    space.absorb(other)
            elif isinstance(node.layer, Dense):
                space = _Space(node.layer.units)
            elif isinstance(node.layer, Flatten) and space is None:
                space = self._flattened(node)
            self._spaces[node.name] = (before, space)
        return space

    def _flattened(self, node: Node) -> _Space:
        size, channels = prod(node.input_shape), node.input_shape[-1]
        if node.name in self._channels_last or channels in (1, size):
            return _Space(size, [np.arange(size)])
        return _Space(size, [np.arange(size).reshape(-1, channels).T.ravel()], [node.name])


def _order(space: _Space | None) -> Order:
    if space is None:
        raise LookupError("only flat tensors have a feature order")
    root = space.root()
    return root.wanted[0] if root.wanted else np.arange(root.size)
