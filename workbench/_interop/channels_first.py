"""Moves shapes and a layer's numbers between the channels-last layout used here and channels-first.

Here a flatten lists features position by position, (*spatial, channel); PyTorch and ONNX list them channel by channel.
Nothing has to move at run time if the layers that read the features have their numbers reordered instead. Every flat
tensor belongs to one `_Space`, in which a feature keeps its place, and each space needs one order.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np
from numpy.typing import NDArray

from workbench._graph.graph import Graph
from workbench._graph.node import Channelwise, Node
from workbench._graph.parameters import check_shapes
from workbench._graph.store import Buffer
from workbench._ops.linear import Conv, Dense
from workbench._ops.reshape import Flatten
from workbench._training.network import Network, graph_of

# Feature j on the channels-first side is feature order[j] here.
Order = NDArray[np.intp]
# A layer's numbers under PyTorch's names.
Arrays = dict[str, NDArray[np.float32]]

BUFFERS = {
    "weight": Buffer.WEIGHTS,
    "bias": Buffer.BIAS,
    "running_mean": Buffer.RUNNING_MEAN,
    "running_var": Buffer.RUNNING_VAR,
}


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


def channels_first(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[-1:], *shape[:-1])


def channels_last(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[1:], *shape[:1])


class ChannelsFirstView:
    """A network as an exporter needs it: channels-first numbers, with the masks baked in."""

    def __init__(self, network: Network) -> None:
        if not isinstance(network, Network):
            raise TypeError(
                f"network must be a Network, such as run.network or model.build(input_shape); "
                f"got {type(network).__name__}"
            )
        self.graph: Graph = graph_of(network)
        self._params = network.params
        check_shapes(self.graph, self._params)
        # These flattens must really move the channels last; the rest are absorbed by the weights that follow.
        self.transposed_flattens = FeatureOrders(self.graph).conflicts
        self._orders = FeatureOrders(self.graph, self.transposed_flattens)

    def arrays(self, node: Node) -> Arrays:
        """Fresh C-ordered copies of the layer's numbers."""
        store = self._params[node.name]
        arrays = {key: store[buffer] for key, buffer in BUFFERS.items() if buffer in node.parameter_shapes}
        if node.weight_count:
            arrays["weight"] = np.where(store[Buffer.MASK], arrays["weight"], 0)
        if isinstance(node.op, Conv):
            arrays["weight"] = np.moveaxis(arrays["weight"], -1, 1)
        elif arrays and len(node.output_shape) == 1:
            arrays = _reordered(node, arrays, self._orders, inverse=False)
        return {key: np.array(array, np.float32, order="C") for key, array in arrays.items()}


def from_channels_first(
    node: Node, arrays: Mapping[str, NDArray[np.float32]], orders: FeatureOrders
) -> dict[Buffer, NDArray[np.float32]]:
    """The inverse of `ChannelsFirstView.arrays`."""
    moved = dict(arrays)
    if isinstance(node.op, Conv):
        moved["weight"] = np.moveaxis(moved["weight"], 1, -1)
    elif moved and len(node.output_shape) == 1:
        moved = _reordered(node, moved, orders, inverse=True)
    return {BUFFERS[key]: array.copy(order="C") for key, array in moved.items()}


def _reordered(node: Node, arrays: Arrays, orders: FeatureOrders, *, inverse: bool) -> Arrays:
    rows, columns = orders.of(node), orders.of(node.inputs[0])
    if inverse:
        rows, columns = np.argsort(rows), np.argsort(columns)
    return {key: array[np.ix_(rows, columns)] if array.ndim == 2 else array[rows] for key, array in arrays.items()}
