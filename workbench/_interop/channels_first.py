"""Moves shapes and a layer's numbers between the channels-last layout used here and channels-first."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._graph.parameters import check_shapes
from workbench._graph.store import Buffer
from workbench._interop.feature_order import FeatureOrders
from workbench._ops.linear import Conv
from workbench._training.network import Network, graph_of

# A layer's numbers under PyTorch's names.
Arrays = dict[str, NDArray[np.float32]]

BUFFERS = {
    "weight": Buffer.WEIGHTS,
    "bias": Buffer.BIAS,
    "running_mean": Buffer.RUNNING_MEAN,
    "running_var": Buffer.RUNNING_VAR,
}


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
