"""A model in integers. This is what the C, the native engine and a file all agree on.

An integer q on a grid stands for `(q - zero) * scale`. With each input less its zero point, a layer makes an int32 sum
with its `weights`, and then gives `((sum + bias) * multiplier) >> 32`, held to int8, or to int16 in the last layer.

| Op | Weights | Sum |
|---|---|---|
| Dense, Conv, ConvTranspose | int8, shaped as in float | as in float |
| Scale | for each channel | x * weight |
| PReLU | (2, channels) | x * the first below 0, and x * the second above |
| a sum, Join | for each input | the weighted inputs, added or side by side |
| Multiply | one | a * b * weight |
| an average | one | the window's sum * (weight / its volume, rounded) |
| Interpolate | one | the neighbours, weighted by `fixed_places`, * weight |

An activation's weights are a table of its 256 answers. Max pools and moves have none, and keep their input's grid.
A final softmax has its own arithmetic, in `softmax`.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._graph.shapes import InterpolatedAxis, Shape, SlidingAxis, window_weights
from workbench._graph.store import Buffer, Doubles, Floats, Ints
from workbench._ops.activations import Activation, PReLU
from workbench._ops.linear import Weighted
from workbench._ops.merge import Add, BroadcastAdd, Join, Multiply
from workbench._ops.norm import Scale
from workbench._ops.pool import Averaging, Interpolate, Pool, counts_padding, windows_of
from workbench._ops.softmax import Softmax
from workbench._quant.folding import last_writer

INT32_MAX = 2**31 - 1
LARGEST_GAIN = 2**15 - 1
"""Of the weights of scales and sums. With them, a sum of two is still exact in float32."""
LARGEST_WINDOW = 2**16
AVERAGE_WEIGHT = 2**20
LARGEST_PAIRED_ROW = 2**15 - 1
"""The C has a quicker kernel for a layer in which no row's magnitudes add up to more."""


class Grid(NamedTuple):
    scale: float
    zero: int

    def quantized(self, x: NDArray[Any], limit: int = 127) -> Doubles:
        return np.asarray(np.clip(np.rint(x / self.scale) + self.zero, -limit - 1, limit))

    def rounded(self, x: NDArray[Any], limit: int = 127) -> Doubles:
        return (self.quantized(x, limit) - self.zero) * self.scale

    @property
    def levels(self) -> Doubles:
        return (np.arange(-128, 128, dtype=np.float64) - self.zero) * self.scale


class ChannelScales(NamedTuple):
    """The units of a model's input or output, where one scale does not serve.

    Each array has an entry for each channel, or a single one for all. The arithmetic is in float32, step by step.
    """

    scale: Floats
    offset: Floats

    def steps(self, x: Floats) -> Floats:
        """An input, ready to be rounded and to have its grid's zero point added."""
        with np.errstate(over="ignore"):
            return (x - self.offset) / self.scale

    def values(self, integers: Floats) -> Floats:
        return integers * self.scale + self.offset


class Numbers(NamedTuple):
    weights: NDArray[Any]
    bias: NDArray[np.int32]
    multiplier: NDArray[np.int32]


@dataclass(frozen=True)
class IntegerModel:
    """`grids` has every node's, the input's too. `numbers` leaves out the nodes that only pass values on."""

    graph: Graph
    grids: dict[str, Grid]
    numbers: dict[str, Numbers]
    input_scales: ChannelScales | None = None
    """If given, they take the place of the scale of the input's grid. Likewise `output_scales`."""
    output_scales: ChannelScales | None = None
    reserved: tuple[int, int] = (0, 0)
    """The most entries that any calibration may give those two. The footprint counts these, used or not."""
    table_gains: dict[str, float] = field(default_factory=dict)
    """What an activation's answers were divided by, if anything, before they were rounded into its table."""
    unpaired: frozenset[str] = frozenset()
    """Layers that must not take the C's paired kernel, whatever their weights: the footprint lacks its scratch."""

    def real_outputs(self, integers: Floats) -> Floats:
        if self.output_scales is not None:
            return self.output_scales.values(integers)
        return integers * np.float32(self.grids[self.graph.output.name].scale)

    def limit(self, node: Node) -> int:
        return output_limit(self.graph, node)

    def input_grids(self, node: Node) -> list[Grid]:
        return [self.grids[earlier.name] for earlier in node.inputs]


def output_limit(graph: Graph, node: Node) -> int:
    return 2**15 - 1 if node is last_writer(graph) else 127


def fixed_places(node: Node) -> tuple[int, list[Ints]]:
    """Of an `Interpolate`: a count of binary places, and in those, where each axis's outputs lie among its inputs."""
    assert isinstance(node.op, Interpolate)
    axes = windows_of(node.op, node.input_shape)
    bits = 15 // len(axes)
    return bits, [np.rint(it.places() * 2**bits).astype(np.int64) for it in axes if isinstance(it, InterpolatedAxis)]


def window_volumes(node: Node) -> Ints:
    """Of an average: what the sum at each position is divided by."""
    assert isinstance(node.op, Averaging)
    weights = window_weights(windows_of(node.op, node.input_shape), count_padding=counts_padding(node.op))
    return np.asarray(np.rint(1 / weights).astype(np.int64).ravel())


def number_shapes(node: Node) -> tuple[Shape, Shape]:
    """Those of a node's weights, and of its bias and multiplier."""
    channels = node.output_shape[-1:]
    if isinstance(node.op, Weighted | Scale):
        return node.parameter_shapes[Buffer.WEIGHTS], channels
    if isinstance(node.op, PReLU):
        return (2, *channels), channels
    if isinstance(node.op, Activation):
        return (256,), (0,)
    if isinstance(node.op, Softmax):
        return (256,), (1,)
    return (len(node.inputs) if isinstance(node.op, Add | BroadcastAdd | Join) else 1,), (1,)


def weight_range(node: Node) -> tuple[int, int]:
    if isinstance(node.op, Softmax):
        return 0, 2**15
    if isinstance(node.op, Averaging):
        return 1, 1 if isinstance(node.op, Interpolate) else AVERAGE_WEIGHT
    return (-127, 127) if node.weight_count else (-LARGEST_GAIN, LARGEST_GAIN)


def largest_sums(node: Node, weights: NDArray[Any], zero: int) -> Ints:
    """A bound on each row's sum and on every part of it, with the input's zero point taken off first or last."""
    sizes: Ints = np.abs(weights, dtype=np.int64)
    if isinstance(node.op, Weighted):
        return np.asarray(sizes.reshape(len(sizes), -1).sum(axis=1) * (128 + abs(zero)))
    if isinstance(node.op, Multiply):
        return sizes * 255**2
    if isinstance(node.op, Interpolate):
        return sizes * 256 * 2**15
    if isinstance(node.op, Averaging):
        return (sizes + LARGEST_WINDOW) * 256
    return np.asarray(256 * (sizes if isinstance(node.op, Scale) else np.atleast_1d(sizes.sum(axis=0))))


def check_sums(model: IntegerModel) -> None:
    """No input may overflow a sum, whatever the calibration data were."""
    for name, (weights, bias, _) in model.numbers.items():
        node = model.graph[name]
        if isinstance(node.op, Activation | Softmax):
            continue
        largest = int(
            (largest_sums(node, weights, model.input_grids(node)[0].zero) + np.abs(bias, dtype=np.int64)).max()
        )
        if largest > INT32_MAX - 2**23:  # The C's pairs of sums start from an offset.
            raise ValueError(
                f"layer {name!r} has sums that could reach {largest:,}, and so overflow int32; "
                "give it fewer inputs, by pooling before it or by pruning it"
            )


def check_sizes(graph: Graph) -> None:
    for node in (graph.input, *graph.nodes):
        if (size := max(math.prod(node.output_shape), node.weight_count)) > 2**27:
            raise ValueError(f"layer {node.name!r} has {size:,} values or weights, over a device's limit of {2**27:,}")
        if isinstance(node.op, Softmax) and (channels := node.output_shape[-1]) >= LARGEST_WINDOW:
            raise ValueError(f"layer {node.name!r} adds up {channels:,} shares, which could overflow int32")
        axes = windows_of(node.op, node.input_shape) if isinstance(node.op, Pool) else ()
        if any(
            axis.size * (axis.outputs + 2**15 * isinstance(axis, InterpolatedAxis)) > INT32_MAX - axis.size
            for axis in axes
            if not isinstance(axis, SlidingAxis)
        ):
            raise ValueError(f"layer {node.name!r} has positions that could overflow int32; give it a shorter input")
        if isinstance(node.op, Averaging) and (volume := math.prod(axis.kernel for axis in axes)) > LARGEST_WINDOW:
            raise ValueError(
                f"layer {node.name!r} averages {volume:,} positions, over the limit of {LARGEST_WINDOW:,} that keeps "
                "its sums from an overflow; pool in two steps"
            )
