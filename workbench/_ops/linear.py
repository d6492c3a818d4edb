"""The ops whose weights can be pruned. Dense is a convolution with one position and one tap."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from workbench._checks import flag, whole_number
from workbench._graph.node import KeptChannels, Node, Op, Ties, Units, kept_rows
from workbench._graph.shapes import (
    Shape,
    Size,
    SlidingAxis,
    SpreadingAxis,
    checked_size,
    inputs_read,
    is_sequence,
    per_axis,
    spatial_axes,
    window_values,
)
from workbench._graph.store import Bools, Buffer, Doubles, ParamStore

_CONSTANT_TOLERANCE = 1e-6  # the averages of one constant over windows of different sizes differ by this much


@dataclass(frozen=True, repr=False)
class Weighted(Op):
    """An op with weights that can be pruned, and optionally a bias."""

    bias: bool = field(default=True, kw_only=True)

    def _weight_shape(self, input_shape: Shape) -> Shape:
        raise NotImplementedError

    def _parameter_shapes(self, input_shape: Shape) -> dict[Buffer, Shape]:
        shape = self._weight_shape(input_shape)
        return {Buffer.WEIGHTS: shape, Buffer.MASK: shape} | ({Buffer.BIAS: shape[:1]} if self.bias else {})

    def _initial(self, node: Node, key: Buffer, rng: np.random.Generator) -> NDArray[Any]:
        shape = node.parameter_shapes[key]
        if key == Buffer.MASK:
            return np.ones(shape, bool)
        bound = 1 / math.sqrt(math.prod(node.parameter_shapes[Buffer.WEIGHTS][1:]))
        return (2 * rng.random(shape, np.float32) - 1) * np.float32(bound)

    def _bias(self, store: ParamStore) -> NDArray[np.float32] | int:
        return store[Buffer.BIAS] if self.bias else 0

    def _reference(self, node: Node, store: ParamStore, inputs: Sequence[Doubles]) -> Doubles:
        windows = window_values(inputs[0], node.axes, outside=0)
        by_group = windows.reshape(*windows.shape[:-1], node.groups, -1)
        sums = np.einsum("bpkgi,goki->bpgo", by_group, _grouped_weights(node, store), optimize=True)
        return np.asarray(sums.reshape(len(sums), *node.output_shape) + self._bias(store))

    def _channels(self, node: Node, ties: Ties, inputs: Sequence[Units]) -> Units:
        """A depthwise convolution ties its outputs to their input. Other groups tie the channels at the same place."""
        (channels,) = inputs
        width = node.output_shape[-1]
        groups = node.groups
        if node.is_depthwise:
            return channels.repeat(width // groups)
        ties.tie(channels, np.tile(channels[: len(channels) // groups], groups))
        return np.tile(ties.new(width // groups), groups)

    def _reads(self, node: Node, store: ParamStore, known: Sequence[Doubles]) -> Bools:
        return _varying_reads(_grouped_weights(node, store), _foldable_constants(node, known[0]))

    def _needs(self, node: Node, store: ParamStore, needed: Bools) -> list[Bools]:
        rows = needed.reshape(node.positions, node.groups, -1).swapaxes(0, 1).astype(np.float32)
        taps = np.moveaxis(_grouped_weights(node, store) != 0, 2, 0)
        reads = ((rows @ tap.astype(np.float32)).swapaxes(0, 1).reshape(node.positions, -1) > 0 for tap in taps)
        return [inputs_read(node.axes, reads, node.input_shape)]

    def _constants(self, node: Node, store: ParamStore, inputs: Sequence[Doubles]) -> Doubles:
        weights = _grouped_weights(node, store)
        constants = _foldable_constants(node, inputs[0])
        outputs = _bias_from(weights, constants) + self._bias(store)
        varies = _varying_reads(weights, constants).any(axis=1)
        return np.broadcast_to(np.where(varies, np.nan, outputs), (1, *node.output_shape))

    def _resized(self, width: int, groups: int, bias: bool) -> Op:
        raise NotImplementedError

    def _narrowed(self, node: Node, store: ParamStore, kept: KeptChannels) -> tuple[Op, ParamStore]:
        """The op and its parameters with only the kept channels. Removed constant inputs are folded into the bias."""
        narrowed = kept_rows(node, store, kept.outputs)
        (inputs,) = kept.inputs
        outputs = kept.outputs
        if not node.is_depthwise:
            columns = inputs[: len(inputs) // node.groups]
            for key in (Buffer.WEIGHTS, Buffer.MASK):
                narrowed[key] = np.ascontiguousarray(narrowed[key][..., columns])
            removed = np.where(inputs, np.nan, _foldable_constants(node, kept.known[0]))
            if (folded := _bias_from(_grouped_weights(node, store), removed)[outputs]).any():
                narrowed[Buffer.BIAS] = (self._bias(narrowed) + folded).astype(np.float32)
        groups = int(inputs.sum()) if node.is_depthwise else node.groups
        return self._resized(int(outputs.sum()), groups, Buffer.BIAS in narrowed), narrowed


@dataclass(frozen=True, repr=False)
class Dense(Weighted):
    """A fully connected layer, whose weights can be pruned.

    Its input must have one axis, so put a `Flatten` before it if needed. The weights have the shape (units, inputs). As
    in PyTorch, weights and biases start uniformly distributed within ±1 / sqrt(inputs).

    Args:
        units: The number of outputs.
        bias: Whether each output has a bias.
        name: The layer's name in its model. See `Layer` for the default.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If `units` is less than 1.
    """

    units: int

    _stem = "dense"

    def _check(self) -> None:
        self._set(units=whole_number("units", self.units, minimum=1), bias=flag("bias", self.bias))

    def _output_shape(self, input_shape: Shape) -> Shape:
        if len(input_shape) != 1:
            raise ValueError(f"the input (shape {input_shape}) must have one axis; put a Flatten() before this layer")
        return (self.units,)

    def _weight_shape(self, input_shape: Shape) -> Shape:
        return (self.units, *input_shape)

    def _resized(self, width: int, groups: int, bias: bool) -> Op:
        return replace(self, units=width, bias=bias)


Padding = Literal["same"] | int | Sequence[int | Sequence[int]]


def _checked_padding(padding: Any) -> Padding:
    if isinstance(padding, str):
        if padding != "same":
            raise ValueError(f"padding ({padding!r}) must be 'same', an integer, or an integer or pair for each axis")
        return "same"
    if not is_sequence(padding) or not any(map(is_sequence, padding)):
        return checked_size("padding", padding, minimum=0)
    pairs = [tuple(pair) if is_sequence(pair) else (pair, pair) for pair in padding]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"padding ({padding!r}) must hold one (before, after) pair for each axis")
    return tuple(tuple(whole_number("padding", side) for side in pair) for pair in pairs)


@dataclass(frozen=True, repr=False)
class Convolution(Weighted):
    channels: int
    kernel_size: Size
    _: KW_ONLY
    stride: Size = 1
    padding: Padding = 0
    dilation: Size = 1
    groups: int = 1

    _axis: ClassVar[type[SlidingAxis]]

    def _check(self) -> None:
        self._set(
            channels=whole_number("channels", self.channels, minimum=1),
            kernel_size=checked_size("kernel_size", self.kernel_size),
            stride=checked_size("stride", self.stride),
            padding=_checked_padding(self.padding),
            dilation=checked_size("dilation", self.dilation),
            groups=whole_number("groups", self.groups, minimum=1),
            bias=flag("bias", self.bias),
        )
        if self.channels % self.groups:
            raise ValueError(f"groups ({self.groups}) must divide channels ({self.channels})")

    def _axes(self, input_shape: Shape) -> tuple[SlidingAxis, ...]:
        """The geometry of each spatial axis, with the padding resolved."""
        sizes = spatial_axes(input_shape)
        rank = len(sizes)
        paddings: Any = ("same",) * rank if isinstance(self.padding, str) else self.padding
        axes = []
        for size, kernel, stride, dilation, padding in zip(
            sizes,
            per_axis("kernel_size", self.kernel_size, rank),
            per_axis("stride", self.stride, rank),
            per_axis("dilation", self.dilation, rank),
            list[Any](per_axis("padding", paddings, rank)),
            strict=True,
        ):
            if padding == "same":
                total = max(0, (size - 1) // stride * stride + dilation * (kernel - 1) + 1 - size)
                padding = (total // 2, total - total // 2)
            before, after = (padding, padding) if isinstance(padding, int) else padding
            axes.append(self._axis(size, kernel, stride, dilation, before, after))
        return tuple(axes)

    def _output_shape(self, input_shape: Shape) -> Shape:
        axes = self._axes(input_shape)
        if input_shape[-1] % self.groups:
            raise ValueError(f"groups ({self.groups}) must divide the input's channels ({input_shape[-1]})")
        return (*(axis.outputs for axis in axes), self.channels)

    def _weight_shape(self, input_shape: Shape) -> Shape:
        return (self.channels, *(axis.kernel for axis in self._axes(input_shape)), input_shape[-1] // self.groups)

    def _resized(self, width: int, groups: int, bias: bool) -> Op:
        return replace(self, channels=width, groups=groups, bias=bias)


@dataclass(frozen=True, repr=False)
class Conv(Convolution):
    """A convolution over 1, 2 or 3 spatial axes, whose weights can be pruned.

    The number of axes follows from the input. A size is one integer for all axes, or a tuple with one for each. The
    weights have the shape `(channels, *kernel, input channels / groups)`. As in PyTorch, weights and biases start
    uniformly distributed within ±1 / sqrt(n), where n is the number of weights of one filter.

    Args:
        channels: The number of output channels, which is the number of filters.
        kernel_size: The size of a filter.
        stride: The distance from one window to the next.
        padding: The number of zeros on both sides of each axis, or a (before, after) pair for each axis. "same" pads so
            that there are ceil(size / stride) outputs, and puts an odd zero at the end.
        dilation: The distance between the inputs that a filter reads.
        groups: The number of groups of channels that are convolved separately. It must divide both the input's channels
            and `channels`. With a group for each input channel, the convolution is depthwise.
        bias: Whether each output channel has a bias.
        name: The layer's name in its model. See `Layer` for the default.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a size is less than 1, the padding is negative or malformed, or `groups` does not divide
            `channels`.

    Example:
        >>> Conv(8, 3, stride=2, padding="same").output_shape((28, 28, 1))
        (14, 14, 8)
    """

    _stem = "conv"
    _axis = SlidingAxis


@dataclass(frozen=True, repr=False)
class ConvTranspose(Convolution):
    """The transpose of a convolution. `padding` is cut off its output, and `output_padding` added at the end."""

    _: KW_ONLY
    output_padding: Size = 0

    _stem = "conv_transpose"
    _axis = SpreadingAxis

    def _check(self) -> None:
        super()._check()
        self._set(output_padding=checked_size("output_padding", self.output_padding, minimum=0))

    def _axes(self, input_shape: Shape) -> tuple[SlidingAxis, ...]:
        extras = per_axis("output_padding", self.output_padding, len(spatial_axes(input_shape)))
        axes = super()._axes(input_shape)
        return tuple(replace(axis, after=axis.after - extra) for axis, extra in zip(axes, extras, strict=True))


def _grouped_weights(node: Node, store: ParamStore) -> NDArray[np.float32]:
    """The live weights as (groups, outputs of a group, kernel positions, inputs of a group)."""
    weights = np.where(store[Buffer.MASK], store[Buffer.WEIGHTS], np.float32(0))
    return weights.reshape(node.groups, len(weights) // node.groups, -1, weights.shape[-1])


def _varying_reads(weights: NDArray[np.float32], constants: Doubles) -> Bools:
    """A mask of (outputs, inputs of a group): where a live weight reads an input that is not constant."""
    reads: Bools = weights.any(axis=2) & np.isnan(constants).reshape(len(weights), 1, -1)
    return reads.reshape(-1, weights.shape[-1])


def _bias_from(weights: NDArray[np.float32], constants: Doubles) -> Doubles:
    """What the input channels that are not NaN in `constants` add to each output."""
    values = np.where(np.isnan(constants), 0, constants).reshape(len(weights), -1)
    if not values.any():
        return np.zeros(weights.shape[0] * weights.shape[1])
    bias: Doubles = np.einsum("goki,gi->go", weights, values).ravel()
    return bias


def _foldable_constants(node: Node, known: Doubles) -> Doubles:
    """For each input channel, the constant that can be folded into a bias; NaN if there is none.

    Beside zero padding, a constant other than 0 adds less at the border than in the middle, and no bias does that.
    """
    positions = known.reshape(-1, known.shape[-1])
    first = positions[0]
    is_constant = np.isfinite(first)
    if not is_constant.any():
        return np.asarray(np.full_like(first, np.nan))
    deviations = abs(positions[:, is_constant] - first[is_constant])
    is_constant[is_constant] = (deviations <= _CONSTANT_TOLERANCE * abs(first[is_constant])).all(axis=0)
    reads_padding = any(axis.reads_padding for axis in node.axes)
    return np.where(is_constant & (first == 0) if reads_padding else is_constant, first, np.nan)
