"""Rounds the channels between 2D convolutions up to a multiple of 4, with channels that are all zeros.

onnxruntime's fast convolutions need such counts, and channel pruning leaves arbitrary ones. Measured on DS-CNN: 27
channels take 2.5 times as long as the original 64, and 28 take two thirds as long.
"""

import numpy as np

from workbench._graph.channels import trace_channels
from workbench._graph.node import Channelwise, Node
from workbench._interop.channels_first import Arrays, ChannelsFirstView
from workbench._ops.activations import PReLU
from workbench._ops.linear import Conv, Dense
from workbench._ops.merge import Broadcasting

_MULTIPLE = 4
_FEW_CHANNELS = 8  # With so few, the extra channels would be a large share of the work.


class Widths:
    """A network's arrays with the extra channels added.

    In channels-first order the new channels come last, also after a flatten, so every array just gets longer.
    """

    def __init__(self, view: ChannelsFirstView, *, round_up: bool) -> None:
        self._view = view
        channels = trace_channels(view.graph)
        family = channels.family
        self._outputs = {name: int(family[units[0]]) for name, units in channels.outputs.items()}
        self._inputs = {node.name: self._outputs[node.inputs[0].name] for node in view.graph.nodes}
        excluded = set(family[channels.fixed].tolist())
        for node in view.graph.nodes:
            if self._regroups(node):
                excluded |= {self._outputs[member.name] for member in (*node.inputs, node)}
        self._counts = {
            self._inputs[node.name]: node.input_shape[-1]
            for node in view.graph.weighted
            if round_up
            and len(node.input_shape) == 3
            and node.input_shape[-1] > _FEW_CHANNELS
            and self._inputs[node.name] not in excluded
        }

    def arrays(self, node: Node) -> Arrays:
        is_shared = isinstance(node.op, PReLU) and node.op.shared
        rows = 0 if is_shared else self._extra(self._outputs[node.name], node.output_shape[-1])
        columns = 0 if node.is_depthwise else self._extra(self._inputs[node.name], node.input_shape[-1])
        return {
            key: np.pad(
                array,
                [(0, extra) for extra in (rows, columns, 0, 0, 0)[: array.ndim]],
                constant_values=1 if key == "running_var" else 0,
            )
            for key, array in self._view.arrays(node).items()
        }

    def groups(self, node: Node) -> int:
        return node.groups + (self._extra(self._inputs[node.name], node.groups) if node.is_depthwise else 0)

    def _extra(self, family: int, size: int) -> int:
        """How much an axis grows that holds the family's channels, or its flattened features."""
        count = self._counts.get(family)
        return 0 if count is None else -count % _MULTIPLE * (size // count)

    def _regroups(self, node: Node) -> bool:
        """Whether the layer would put other channels or features after the new ones, or mix them with others."""
        if isinstance(node.op, Conv | Dense):
            return node.groups > 1 and not node.groups == node.input_shape[-1] == node.output_shape[-1]
        if isinstance(node.op, Channelwise | Broadcasting):
            widths = {source.output_shape[-1] for source in node.inputs}
            return len(node.inputs) > 1 and (len(node.output_shape) == 1 or len(widths) > 1)
        return not self._view.is_flatten(node)
