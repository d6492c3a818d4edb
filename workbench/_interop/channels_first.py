"""Moves shapes and a layer's numbers between the channels-last layout used here and channels-first.

Here a flatten lists features position by position, (*spatial, channel); PyTorch and ONNX list them channel by channel.
Nothing has to move at run time if the layers that read the features have their numbers reordered instead. Every flat
tensor belongs to one space, in which a feature keeps its place, and each space needs one order.
"""

from collections.abc import Collection, Mapping, Sequence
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


class FeatureOrders:
    """The order of every flat output of a graph's nodes. Ops that work feature by feature join their inputs' spaces.

    `channels_last` names the flattens that the other side makes in our order. `conflicts` names those whose order no
    weights can absorb: they reach the model's output, or are added to features in another order.
    """

    def __init__(self, graph: Graph, channels_last: Collection[str] = ()) -> None:
        space = {node.name: node.name for node in (graph.input, *graph.nodes) if len(node.output_shape) == 1}
        moved: dict[str, Order] = {}
        unmoved = [graph.input, graph.output]
        for node in graph.nodes:
            size, channels = prod(node.input_shape), node.input_shape[-1]
            if isinstance(node.op, Channelwise | Flatten) and node.inputs[0].name in space:
                joined = {space[earlier.name] for earlier in node.inputs}
                space = {name: node.name if own in joined else own for name, own in space.items()}
            elif isinstance(node.op, Flatten) and node.name not in channels_last and channels not in (1, size):
                moved[node.name] = np.arange(size).reshape(-1, channels).T.ravel()
            elif not isinstance(node.op, Dense):  # Any other op may care where a feature sits.
                unmoved += [*node.inputs, node]
        ours = {node.name: np.arange(node.output_shape[0]) for node in unmoved if node.name in space}
        wanted = [(space[name], order) for name, order in (*ours.items(), *moved.items())]
        chosen = dict(wanted)
        torn = {own for own, order in wanted if not np.array_equal(order, chosen[own])}
        self._orders = {name: chosen[own] for name, own in space.items() if own in chosen}
        self.conflicts = {name for name in moved if space[name] in torn}

    def of(self, node: Node) -> Order:
        return self._orders.get(node.name, np.arange(node.output_shape[0]))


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
