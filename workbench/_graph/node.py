"""Layer descriptions. A layer holds no numbers: a `Network` does."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from workbench._checks import as_unicode, flag, fraction, real_number, whole_number
from workbench._graph.sizes import Shape, Size, checked_shape, checked_size, is_sequence, per_axis, spatial_axes
from workbench._graph.store import Buffer
from workbench._graph.windows import SlidingAxis
from workbench._values import Value


@contextmanager
def blaming(culprit: object) -> Iterator[None]:
    """Put the layer in front of what is wrong with its input."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{culprit}: {error}") from None


@dataclass(frozen=True, repr=False)
class Layer(Value):
    """The base of all layers. Without a `name`, a layer is called `dense_1`, `dense_2`, `conv_1`... in its model."""

    name: str | None = field(default=None, kw_only=True)

    _stem: ClassVar[str] = "layer"

    def __post_init__(self) -> None:
        if self.name is not None and not isinstance(self.name, str):
            raise TypeError(f"name ({self.name!r}) must be a string")
        if self.name == "":
            raise ValueError("name ('') must not be empty")
        if self.name is not None and as_unicode(self.name) != self.name:
            raise ValueError(
                f"name ({self.name!r}) must be valid Unicode, but holds a lone surrogate, "
                "as a file name in another encoding does"
            )
        self._check()

    def output_shape(self, input_shape: Sequence[int]) -> Shape:
        """The shape of one sample's output, given that of its input. Both leave out the batch."""
        shape = checked_shape("input_shape", input_shape)
        with blaming(self):
            return self._output_shape(shape)

    def _check(self) -> None:
        pass

    def _output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def _parameter_shapes(self, input_shape: Shape) -> dict[Buffer, Shape]:
        return {}

    def _initial(self, key: Buffer, input_shape: Shape, rng: np.random.Generator) -> NDArray[Any]:
        raise NotImplementedError


@dataclass(frozen=True, repr=False)
class Weighted(Layer):
    """A layer whose weights can be pruned."""

    bias: bool = field(default=True, kw_only=True)

    def _weight_shape(self, input_shape: Shape) -> Shape:
        raise NotImplementedError

    def _parameter_shapes(self, input_shape: Shape) -> dict[Buffer, Shape]:
        shape = self._weight_shape(input_shape)
        return {Buffer.WEIGHTS: shape, Buffer.MASK: shape} | ({Buffer.BIAS: shape[:1]} if self.bias else {})

    def _initial(self, key: Buffer, input_shape: Shape, rng: np.random.Generator) -> NDArray[Any]:
        shape = self._parameter_shapes(input_shape)[key]
        if key == Buffer.MASK:
            return np.ones(shape, bool)
        bound = 1 / math.sqrt(math.prod(self._weight_shape(input_shape)[1:]))
        return (2 * rng.random(shape, np.float32) - 1) * np.float32(bound)


@dataclass(frozen=True, repr=False)
class Dense(Weighted):
    """A fully connected layer, with weights (out, in)."""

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
class Conv(Weighted):
    """A convolution over 1, 2 or 3 spatial axes, with weights (out, *kernel, in / groups).

    `padding` is an integer, an integer or a (before, after) pair for each axis, or "same", which gives
    ceil(size / stride) outputs and puts an odd zero at the end.

    >>> Conv(8, 3, stride=2, padding="same").output_shape((28, 28, 1))
    (14, 14, 8)
    """

    channels: int
    kernel_size: Size
    _: KW_ONLY
    stride: Size = 1
    padding: Padding = 0
    dilation: Size = 1
    groups: int = 1

    _stem = "conv"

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
            axes.append(SlidingAxis(size, kernel, stride, dilation, before, after))
        return tuple(axes)

    def _output_shape(self, input_shape: Shape) -> Shape:
        axes = self._axes(input_shape)
        if input_shape[-1] % self.groups:
            raise ValueError(f"groups ({self.groups}) must divide the input's channels ({input_shape[-1]})")
        return (*(axis.outputs for axis in axes), self.channels)

    def _weight_shape(self, input_shape: Shape) -> Shape:
        return (self.channels, *(axis.kernel for axis in self._axes(input_shape)), input_shape[-1] // self.groups)


@dataclass(frozen=True, repr=False)
class ReLU(Layer):
    """max(x, 0)."""

    _stem = "relu"


@dataclass(frozen=True, repr=False)
class LeakyReLU(Layer):
    """x where it is positive, and `slope * x` elsewhere."""

    slope: float = 0.01

    _stem = "leaky_relu"

    def _check(self) -> None:
        self._set(slope=real_number("slope", self.slope))


@dataclass(frozen=True, repr=False)
class Sigmoid(Layer):
    """1 / (1 + exp(-x))."""

    _stem = "sigmoid"


@dataclass(frozen=True, repr=False)
class Tanh(Layer):
    """The hyperbolic tangent."""

    _stem = "tanh"


@dataclass(frozen=True, repr=False)
class Flatten(Layer):
    """Makes each sample one vector, in channels-last order."""

    _stem = "flatten"

    def _output_shape(self, input_shape: Shape) -> Shape:
        return (math.prod(input_shape),)


@dataclass(frozen=True, repr=False)
class Dropout(Layer):
    """In training, zeroes a share `rate` of the values and scales the others by 1 / (1 - rate)."""

    rate: float

    _stem = "dropout"

    def _check(self) -> None:
        self._set(rate=fraction("rate", self.rate))


@dataclass(frozen=True, repr=False)
class BatchNorm(Layer):
    """Normalises each channel over the whole batch and all positions, as PyTorch does."""

    _: KW_ONLY
    momentum: float = 0.1
    eps: float = 1e-5

    _stem = "batch_norm"

    def _check(self) -> None:
        self._set(momentum=fraction("momentum", self.momentum), eps=real_number("eps", self.eps, above=0))

    def _parameter_shapes(self, input_shape: Shape) -> dict[Buffer, Shape]:
        return dict.fromkeys((Buffer.WEIGHTS, Buffer.BIAS, Buffer.RUNNING_MEAN, Buffer.RUNNING_VAR), input_shape[-1:])

    def _initial(self, key: Buffer, input_shape: Shape, rng: np.random.Generator) -> NDArray[Any]:
        return np.full(input_shape[-1], key in (Buffer.WEIGHTS, Buffer.RUNNING_VAR), np.float32)
