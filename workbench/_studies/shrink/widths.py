"""Narrower forms of an experiment's model."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from workbench._graph.channels import trace_channels
from workbench._graph.compaction import keep_units
from workbench._graph.graph import Graph
from workbench._graph.node import Node, Units
from workbench._graph.parameters import checked_parameters, initial_params
from workbench._graph.shapes import Shape
from workbench._graph.store import Buffer, Params
from workbench._network.network import Network, with_layers
from workbench._network.predicting import graph_of
from workbench._ops.containers import Sequential, build_graph, with_ops_of, with_sequential_source


class ChannelGroup(NamedTuple):
    """Channels that the same layers produce, and so one width to choose."""

    units: Units
    """The channels, those with the largest weights first."""
    producers: list[Node]
    consumers: list[Node]


class Widths:
    """Narrows a model. A `Sequential` gets smaller layers, and a `Network` keeps its strongest channels."""

    def __init__(self, model: Sequential | Network, input_shape: Shape, frozen: Collection[str]) -> None:
        self._model = model
        self.graph = graph = graph_of(model) if isinstance(model, Network) else build_graph(model, input_shape)
        self._params = (
            checked_parameters(graph, model.params) if isinstance(model, Network) else initial_params(graph, 0)
        )
        self._channels = channels = trace_channels(graph)
        count = len(channels.fixed)
        is_fixed = channels.fixed.copy()
        for name in frozen:
            is_fixed[channels.inputs(graph[name])] = is_fixed[channels.outputs[name]] = True
        produced, consumed, strengths = np.zeros((3, len(graph.weighted), count))
        for index, node in enumerate(graph.weighted):
            rows = np.abs(self._params[node.name][Buffer.WEIGHTS]).reshape(node.output_shape[-1], -1).mean(axis=1)
            produced[index] = np.bincount(channels.outputs[node.name], minlength=count)
            consumed[index] = np.bincount(channels.inputs(node), minlength=count)
            strengths[index] = np.bincount(channels.outputs[node.name], rows / (rows.mean() or 1), count)
        by_producers: dict[bytes, list[int]] = {}
        for unit in np.argsort(-strengths.sum(axis=0), kind="stable").tolist():
            if not is_fixed[unit] and produced[:, unit].any():
                by_producers.setdefault(produced[:, unit].tobytes(), []).append(unit)
        self.groups = []
        for units in sorted(by_producers.values(), key=min):
            layers = (
                [graph.weighted[index] for index in np.flatnonzero(counts[:, units].any(axis=1))]
                for counts in (produced, consumed)
            )
            self.groups.append(ChannelGroup(np.array(units), *layers))
        self.full = tuple(len(group.units) for group in self.groups)

    def narrowed(self, widths: Sequence[int]) -> tuple[Graph, Params]:
        """The graph and the parameters with each group cut to its width."""
        kept = np.ones(len(self._channels.fixed), bool)
        for group, width in zip(self.groups, widths, strict=True):
            kept[group.units[width:]] = False
        return keep_units(self.graph, self._params, self._channels, kept)

    def model(self, widths: Sequence[int]) -> Sequential | Network:
        if tuple(widths) == self.full:
            return self._model
        graph, params = self.narrowed(widths)
        if isinstance(self._model, Sequential):
            return with_ops_of(self._model, graph)
        return with_layers(self._model, with_sequential_source(graph), params)
