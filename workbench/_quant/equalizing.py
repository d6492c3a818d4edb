"""Gives channels of very different sizes or offsets a range each, by moving the difference into the weights around.

A channel's real value is `stored * gain + offset`. The layer that writes the channel takes the gain and the offset out,
and the layers that read it put them back, so the function is the same and a device does no more work. At the model's
input and output no layer is on the other side, and there they become `ChannelScales`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._graph.channels import components
from workbench._graph.graph import Graph
from workbench._graph.node import Node, Ties, Units
from workbench._graph.shapes import OUTSIDE
from workbench._graph.store import Buffer, Doubles, Marks, ParamStore
from workbench._ops.activations import Activation, LeakyReLU, PReLU, ReLU
from workbench._ops.dropout import Dropout
from workbench._ops.linear import ConvTranspose, Weighted
from workbench._ops.merge import Add, BroadcastAdd, Join, Multiply
from workbench._ops.norm import BatchNorm, Scale
from workbench._ops.pool import Pool, counts_padding
from workbench._ops.reshape import Move, sources_of
from workbench._quant.folding import UNBOUNDED, Bounds, Folded

_LEAST_SHARE = 1 / 16
"""A channel that did little on the samples keeps room to do this much, against the strongest beside it."""
_NARROWEST = 1e-12


class Affine(NamedTuple):
    """For each channel of a node's output."""

    gain: Doubles
    offset: Doubles


class Extent(NamedTuple):
    """The lowest and the highest value of each channel."""

    low: Doubles
    high: Doubles


@dataclass(frozen=True)
class Freedom:
    """Which channels may be rescaled. A unit is a set of channels that must all have one gain and one offset."""

    units: dict[str, Units]
    """For each node, the unit of each of its output's channels."""
    fixed: Marks
    """The units that stay as they are, such as those that a sigmoid reads."""
    keeps_zero: Marks
    """The units that can have no offset, such as those that are padded with zeros."""


def is_affine(node: Node) -> bool:
    """Whether a node's parameters can take in any gain on either side."""
    return isinstance(node.op, Weighted | Scale | BatchNorm)


class _Tracer:
    def __init__(self, bounds: Mapping[str, Bounds]) -> None:
        self._bounds = bounds
        self.ties = Ties()
        self.keeps_zero: list[Units] = []

    def __call__(self, node: Node, inputs: list[Units]) -> Units:
        made = self._made(node, inputs)
        low, high = self._bounds.get(node.name, UNBOUNDED)
        if low not in (0, -math.inf):
            self.ties.pin(made)
        if high < math.inf:
            self.keeps_zero.append(made)
        return made

    def _made(self, node: Node, inputs: list[Units]) -> Units:
        op = node.op
        width = node.output_shape[-1]
        pads = isinstance(op, ConvTranspose) or any(axis.reads_padding for axis in node.axes)
        if pads and (not isinstance(op, Pool) or counts_padding(op)):
            self.keeps_zero += inputs
        if is_affine(node):
            return self.ties.new(width)
        if isinstance(op, Move):
            return self._moved(node, inputs[0])
        if isinstance(op, Pool | Dropout | Join) or (isinstance(op, LeakyReLU) and op.slope == 1):
            return np.concatenate(inputs)
        self.keeps_zero += inputs
        if isinstance(op, ReLU | LeakyReLU | PReLU):
            return inputs[0]
        if isinstance(op, Add | BroadcastAdd) and len(inputs[0]) == len(inputs[1]):
            self.ties.tie(*inputs)
            return inputs[0]
        if isinstance(op, Multiply):
            claims = [(it.output_shape[-1] == width, not isinstance(it.op, Activation)) for it in node.inputs]
            carrier = claims.index(max(claims))
            self.ties.pin(inputs[1 - carrier])
            return inputs[carrier]
        self.ties.pin(np.concatenate(inputs))
        if isinstance(op, Activation):  # Its table can take one gain for all its channels.
            self.keeps_zero.append(made := self.ties.new(1))
            return made.repeat(width)
        return self.ties.pin(self.ties.new(width))

    def _moved(self, node: Node, units: Units) -> Units:
        made = self.ties.new(node.output_shape[-1])
        outputs, origins = moved_channels(node)
        self.ties.tie(made[outputs], units[origins])
        self.keeps_zero.append(made[(sources_of(node) == OUTSIDE).reshape(-1, len(made)).any(axis=0)])
        return made


def moved_channels(node: Node) -> tuple[Units, Units]:
    """The pairs of a move's output channel and an input channel that it has a value of."""
    sources = sources_of(node)
    channels = node.input_shape[-1]
    pairs = np.arange(node.output_shape[-1]) * channels + sources % channels
    outputs, origins = np.divmod(np.unique(pairs[sources != OUTSIDE]), channels)
    return outputs, origins


def freedom_of(graph: Graph, bounds: Mapping[str, Bounds], entries: tuple[int, int]) -> Freedom:
    """`entries` are the lengths of the input's and the output's `ChannelScales`: 0, 1, or that of the channels."""
    tracer = _Tracer(bounds)
    ties = tracer.ties
    made = graph.propagate(ties.new(graph.input_shape[-1]), tracer)
    for node, count in zip((graph.input, graph.output), entries, strict=True):
        channels = made[node.name]
        if count == 0:
            ties.pin(channels)
        elif count == 1:
            ties.tie(channels, np.full_like(channels, channels[0]))
    roots, unit = np.unique(components(ties.count, ties.pairs), return_inverse=True)
    fixed, keeps_zero = np.zeros((2, len(roots)), bool)
    for marks, lists in ((fixed, ties.pinned), (keeps_zero, tracer.keeps_zero)):
        for channels in lists:
            marks[unit[channels]] = True
    return Freedom({name: unit[channels] for name, channels in made.items()}, fixed, keeps_zero | fixed)


def live_weights(node: Node, store: ParamStore) -> Doubles:
    """The weights of a layer or a `Scale`, as (groups, rows of a group, taps, inputs of a group)."""
    weights = np.where(store.get(Buffer.MASK, True), store[Buffer.WEIGHTS], np.float32(0))
    groups = node.groups if node.weight_count else len(weights)
    return weights.reshape(groups, len(weights) // groups, -1, node.input_shape[-1] // groups)


def by_input(weights: Doubles, values: NDArray[Any]) -> NDArray[Any]:
    """A value for each input channel, shaped to multiply `live_weights`."""
    return values.reshape(len(weights), 1, 1, -1)


def _influence(node: Node, store: ParamStore, sizes: Doubles) -> Doubles:
    """For each input channel: the most that a 1 adds to a row, against the most that any channel adds there."""
    weights = np.abs(live_weights(node, store)).max(axis=2, keepdims=True)
    strongest = (weights * by_input(weights, sizes)).max(axis=3, keepdims=True)
    return np.asarray((weights / np.where(strongest > 0, strongest, np.inf)).max(axis=1).ravel())


def equalizing_maps(folded: Folded, freedom: Freedom, extents: Mapping[str, Extent]) -> dict[str, Affine]:
    """The gains and offsets of every node, from the extents of some.

    A channel that adds less to the next layer than its neighbours do loses precision either in its values or in its
    weights. The square root shares that loss evenly, which makes their sum least.
    """
    units = freedom.units
    count = len(freedom.fixed)
    low = np.full(count, np.inf)
    high = np.full(count, -np.inf)
    for name, extent in extents.items():
        np.minimum.at(low, units[name], extent.low)
        np.maximum.at(high, units[name], extent.high)
    low, high = np.where(low <= high, [low, high], 0)
    offset = np.where(freedom.keeps_zero, 0, np.clip(0, low, high)).astype(np.float32).astype(np.float64)
    size = np.maximum(high - offset, offset - low)

    influence = np.zeros(count)
    for node in filter(is_affine, folded.graph.nodes):
        read = units[node.inputs[0].name]
        np.maximum.at(influence, read, _influence(node, folded.params[node.name], size[read]))
    outputs = units[folded.graph.output.name]
    influence[outputs] = np.maximum(influence[outputs], 1 / np.where(size > 0, size, np.inf)[outputs])
    share = np.where(size > 0, np.maximum(influence * size, _LEAST_SHARE), 1)
    gain = np.divide(np.sqrt(share), influence, out=np.where(size > 0, size, 1), where=influence > 0)
    for name, (_, limit) in folded.bounds.items():  # The channels that reach a clip must reach it together.
        gain[units[name]] = np.minimum(gain[units[name]], limit or math.inf)

    # Stored values now reach 1. Beside channels that are fixed, they should reach as far as those do.
    family = components(count, [(it, np.full_like(it, it[0])) for it in units.values()])
    reach = np.zeros(count)
    np.maximum.at(reach, family[freedom.fixed], size[freedom.fixed])
    gain = np.clip(gain / np.where(reach > 0, reach, 1)[family], _NARROWEST, 1 / _NARROWEST)
    gain[freedom.fixed] = 1
    return {name: Affine(gain[it], offset[it]) for name, it in units.items()}


def equalized(folded: Folded, maps: Mapping[str, Affine]) -> Folded:
    """The same function, on stored values."""
    params = dict(folded.params)
    for node in filter(is_affine, folded.graph.nodes):
        before = maps[node.inputs[0].name]
        after = maps[node.name]
        store = params[node.name] = params[node.name].copy()
        weights = live_weights(node, store)
        bias = store[Buffer.BIAS] + (weights * by_input(weights, before.offset)).sum(axis=(2, 3)).ravel()
        weights = weights * by_input(weights, before.gain) / after.gain.reshape(len(weights), -1, 1, 1)
        store[Buffer.WEIGHTS] = weights.reshape(store[Buffer.WEIGHTS].shape).astype(np.float32)
        store[Buffer.BIAS] = ((bias - after.offset) / after.gain).astype(np.float32)
    bounds = {name: (low, high / float(maps[name].gain.max())) for name, (low, high) in folded.bounds.items()}
    tables = (node for node in folded.graph.nodes if isinstance(node.op, Activation))
    gains = {node.name: float(maps[node.name].gain[0] / maps[node.inputs[0].name].gain[0]) for node in tables}
    return replace(
        folded, params=params, bounds=bounds, table_gains={name: it for name, it in gains.items() if it != 1}
    )
