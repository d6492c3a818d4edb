"""Pooling layers, which also work alone on channels-last arrays."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from itertools import repeat
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench._checks import flag, prefix_errors, whole_number
from workbench._graph.node import Channelwise, Node
from workbench._graph.shapes import (
    OUTSIDE,
    AdaptiveAxis,
    Axis,
    InterpolatedAxis,
    Shape,
    Size,
    SlidingAxis,
    checked_shape,
    checked_size,
    inputs_read,
    is_sequence,
    per_axis,
    spatial_axes,
    window_values,
    window_weights,
)
from workbench._graph.store import Bools, Doubles, Floats, ParamStore
from workbench._kernels.runtime.threads import thread_count
from workbench._pooling.arrays import ArrayPool, as_floats
from workbench._pooling.calls import PoolTables, pool_tables


@dataclass(frozen=True, repr=False)
class Pool(Channelwise):
    def _windows(self, input_shape: Shape) -> Sequence[Axis]:
        return self._axes(input_shape)

    def _counts_padding(self) -> bool:
        return False

    def _needs(self, node: Node, store: ParamStore, needed: Bools) -> list[Bools]:
        return [
            inputs_read(self._windows(node.input_shape), repeat(needed.reshape(node.positions, -1)), node.input_shape)
        ]

    def _constants(self, node: Node, store: ParamStore, inputs: Sequence[Doubles]) -> Doubles:
        """The constant outputs. Only channels that have constants are pooled, since the reference takes much memory."""
        known = super()._constants(node, store, inputs)
        has_constants = ~np.isnan(inputs[0]).reshape(-1, node.input_shape[-1]).all(axis=0)
        if has_constants.any():
            known[..., has_constants] = self._reference(node, store, [inputs[0][..., has_constants]])
        return known

    def _output_shape(self, input_shape: Shape) -> Shape:
        return (*(axis.outputs for axis in self._windows(input_shape)), input_shape[-1])

    def _for_arrays(self, name: str, shape: Shape) -> ArrayPool:
        return _array_pool(self, name, shape, thread_count())

    def _checked_grad(self, grad: ArrayLike, input_shape: Sequence[int]) -> tuple[Floats, ArrayPool]:
        if not is_sequence(input_shape):
            raise TypeError(f"input_shape ({input_shape!r}) must be a shape: (batch, *spatial, channels)")
        pool = self._for_arrays("input_shape", tuple(whole_number("each size in input_shape", n) for n in input_shape))
        grad = as_floats("grad", grad)
        if grad.shape != pool.output_shape:
            raise ValueError(f"{self!r}: grad (shape {grad.shape}) must have the output's shape, {pool.output_shape}")
        return grad, pool


def windows_of(pool: Pool, input_shape: Shape) -> tuple[Axis, ...]:
    return tuple(pool._windows(input_shape))  # noqa: SLF001


def counts_padding(pool: Pool) -> bool:
    return pool._counts_padding()  # noqa: SLF001


def tables_of(pool: Pool, input_shape: Shape) -> PoolTables:
    return pool_tables(windows_of(pool, input_shape), count_padding=counts_padding(pool))


@lru_cache(maxsize=16)
def _array_pool(layer: Pool, name: str, shape: Shape, threads: int) -> ArrayPool:
    with prefix_errors(layer):
        if not 3 <= len(shape) <= 5:
            raise ValueError(f"{name} ({shape}) must be (batch, *spatial, channels), with 1 to 3 spatial axes")
        return ArrayPool(tables_of(layer, checked_shape(name, shape[1:])), shape)


@dataclass(frozen=True, repr=False)
class _SlidingPool(Pool):
    kernel_size: Size
    _: KW_ONLY
    stride: Size | None = None
    padding: Size = 0
    ceil_mode: bool = False

    def _check(self) -> None:
        self._set(
            kernel_size=checked_size("kernel_size", self.kernel_size),
            stride=None if self.stride is None else checked_size("stride", self.stride),
            padding=checked_size("padding", self.padding, minimum=0),
            ceil_mode=flag("ceil_mode", self.ceil_mode),
        )
        rank = max(np.size(self.kernel_size), np.size(self.padding))
        sides = zip(
            per_axis("padding", self.padding, rank), per_axis("kernel_size", self.kernel_size, rank), strict=True
        )
        if any(2 * padding > kernel for padding, kernel in sides):
            raise ValueError(f"padding ({self.padding}) must be at most half of kernel_size ({self.kernel_size})")

    def _axes(self, input_shape: Shape) -> Sequence[SlidingAxis]:
        sizes = spatial_axes(input_shape)
        options = zip(
            sizes,
            per_axis("kernel_size", self.kernel_size, len(sizes)),
            per_axis("stride", self.stride or self.kernel_size, len(sizes)),
            per_axis("dilation", getattr(self, "dilation", 1), len(sizes)),
            per_axis("padding", self.padding, len(sizes)),
            strict=True,
        )
        return [
            SlidingAxis(size, kernel, stride, dilation, pad, pad, self.ceil_mode)
            for size, kernel, stride, dilation, pad in options
        ]


@dataclass(frozen=True, repr=False)
class Maximizing(Pool):
    def _reference(self, node: Node, store: ParamStore, inputs: Sequence[Doubles]) -> Doubles:
        maxima: Doubles = window_values(inputs[0], self._windows(node.input_shape), outside=-np.inf).max(axis=2)
        return maxima.reshape(len(maxima), *node.output_shape[:-1], -1)

    @overload
    def forward(self, x: ArrayLike, *, with_indices: Literal[False] = False) -> Floats: ...

    @overload
    def forward(self, x: ArrayLike, *, with_indices: Literal[True]) -> tuple[Floats, NDArray[np.int32]]: ...

    def forward(self, x: ArrayLike, *, with_indices: bool = False) -> Any:
        """Find the largest value in each window of a plain array.

        Args:
            x: An array of shape `(batch, *spatial, channels)`, with 1 to 3 spatial axes. Its values are used as they
                are, whatever their type.
            with_indices: Whether to return the positions of the largest values too.

        Returns:
            The pooled array in float32. With `with_indices`, a pair of that array and an int32 array of the same shape,
            whose indices are flat over the unpadded spatial axes.

        Raises:
            TypeError: If `x` does not hold real numbers.
            ValueError: If its shape does not suit the pool, or the arrays would not fit in memory.
        """
        x = as_floats("x", x)
        pool = self._for_arrays("the shape of x", x.shape)
        return pool.maxima_and_indices(x) if flag("with_indices", with_indices) else pool.maxima(x)

    def backward(
        self,
        grad: ArrayLike,
        input_shape: Sequence[int],
        *,
        indices: ArrayLike | None = None,
        x: ArrayLike | None = None,
    ) -> Floats:
        """Compute the gradient of the input from the gradient of the output.

        Args:
            grad: The gradient of the output, in the output's shape.
            input_shape: The shape of the input, including the batch.
            indices: The indices from `forward(x, with_indices=True)`.
            x: The input, from which the indices are computed again if `indices` is None.

        Returns:
            A float32 array of the shape `input_shape`.

        Raises:
            TypeError: If an array has the wrong type.
            ValueError: If neither `indices` nor `x` is given, the shapes do not match, or an index is outside the
                input.
        """
        grad, pool = self._checked_grad(grad, input_shape)
        with prefix_errors(self):
            if indices is None:
                if x is None:
                    raise ValueError("backward needs indices= (from forward(x, with_indices=True)) or x=")
                x = as_floats("x", x)
                if x.shape != tuple(input_shape):
                    raise ValueError(f"x (shape {x.shape}) must have input_shape, {tuple(input_shape)}")
                indices = pool.maxima_and_indices(x)[1]
            return pool.route_to_maxima(grad, indices)


@dataclass(frozen=True, repr=False)
class MaxPool(_SlidingPool, Maximizing):
    """A pool that gives the largest value in each window, over 1, 2 or 3 spatial axes.

    A size is one integer for all axes, or a tuple with one for each. `forward` and `backward` also pool plain arrays.
    Of equal values the first wins, and a NaN wins over any number.

    Args:
        kernel_size: The size of a window.
        stride: The distance from one window to the next. None means `kernel_size`.
        padding: The number of positions added on both sides of each axis, at most half of `kernel_size`. They never
            win.
        ceil_mode: Whether a last window that reaches past the padded input still gives an output.
        dilation: The distance between the inputs of a window.
        name: The layer's name in its model. See `Layer` for the default.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a size is less than 1, or the padding is negative or too large.

    Example:
        >>> y, indices = MaxPool(2).forward([[[1], [5], [7], [7]]], with_indices=True)
        >>> y.ravel().tolist(), indices.ravel().tolist()
        ([5.0, 7.0], [1, 2])
    """

    _: KW_ONLY
    dilation: Size = 1

    _stem = "max_pool"

    def _check(self) -> None:
        super()._check()
        self._set(dilation=checked_size("dilation", self.dilation))

    def _axes(self, input_shape: Shape) -> Sequence[SlidingAxis]:
        axes = super()._axes(input_shape)
        if any(axis.dilation > axis.size and (axis.members() == OUTSIDE).all(axis=1).any() for axis in axes):
            raise ValueError(f"dilation ({self.dilation}) must leave an input (shape {input_shape}) in every window")
        return axes


@dataclass(frozen=True, repr=False)
class Averaging(Pool):
    def _reference(self, node: Node, store: ParamStore, inputs: Sequence[Doubles]) -> Doubles:
        axes = self._windows(node.input_shape)
        weights = window_weights(axes, count_padding=self._counts_padding())[..., None]
        means: Doubles = (window_values(inputs[0], axes, outside=0) * weights).sum(axis=2)
        return means.reshape(len(means), *node.output_shape[:-1], -1)

    def forward(self, x: ArrayLike) -> Floats:
        """Compute the mean of each window of a plain array.

        Args:
            x: An array of shape `(batch, *spatial, channels)`, with 1 to 3 spatial axes. Its values are used as they
                are, whatever their type.

        Returns:
            The pooled array in float32.

        Raises:
            TypeError: If `x` does not hold real numbers.
            ValueError: If its shape does not suit the pool, or the arrays would not fit in memory.
        """
        x = as_floats("x", x)
        return self._for_arrays("the shape of x", x.shape).means(x)

    def backward(self, grad: ArrayLike, input_shape: Sequence[int]) -> Floats:
        """Compute the gradient of the input from the gradient of the output.

        Args:
            grad: The gradient of the output, in the output's shape.
            input_shape: The shape of the input, including the batch.

        Returns:
            A float32 array of the shape `input_shape`.

        Raises:
            TypeError: If `grad` does not hold real numbers.
            ValueError: If the shapes do not match.
        """
        grad, pool = self._checked_grad(grad, input_shape)
        return pool.spread(grad)


@dataclass(frozen=True, repr=False)
class AvgPool(_SlidingPool, Averaging):
    """A pool that gives the mean of each window, over 1, 2 or 3 spatial axes.

    A size is one integer for all axes, or a tuple with one for each. `forward` and `backward` also pool plain arrays.

    Args:
        kernel_size: The size of a window.
        stride: The distance from one window to the next. None means `kernel_size`.
        padding: The number of zeros on both sides of each axis, at most half of `kernel_size`.
        ceil_mode: Whether a last window that reaches past the padded input still gives an output. The part that reaches
            past it never counts in the mean.
        count_include_pad: Whether the zeros of the padding count in the mean.
        name: The layer's name in its model. See `Layer` for the default.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a size is less than 1, or the padding is negative or too large.

    Example:
        >>> AvgPool(2, ceil_mode=True).forward([[[1], [2], [3], [4], [5]]]).ravel().tolist()
        [1.5, 3.5, 5.0]
    """

    _: KW_ONLY
    count_include_pad: bool = True

    _stem = "avg_pool"

    def _check(self) -> None:
        super()._check()
        self._set(count_include_pad=flag("count_include_pad", self.count_include_pad))

    def _counts_padding(self) -> bool:
        return self.count_include_pad


@dataclass(frozen=True, repr=False)
class _AdaptivePool(Pool):
    output_size: Size

    def _check(self) -> None:
        self._set(output_size=checked_size("output_size", self.output_size))

    def _windows(self, input_shape: Shape) -> Sequence[Axis]:
        sizes = spatial_axes(input_shape)
        outputs = per_axis("output_size", self.output_size, len(sizes))
        return [AdaptiveAxis(*axis) for axis in zip(sizes, outputs, strict=True)]


@dataclass(frozen=True, repr=False)
class AdaptiveAvgPool(_AdaptivePool, Averaging):
    """An average pool whose windows are chosen to give an output of a fixed size.

    Along an axis with n inputs and m outputs, window i runs from `floor(i * n / m)` up to `ceil((i + 1) * n / m)`, so
    windows may overlap. `forward` and `backward` also pool plain arrays.

    Args:
        output_size: The number of outputs along each spatial axis, as one integer for all or a tuple with one for each.
            With 1, the pool is global.
        name: The layer's name in its model. See `Layer` for the default.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a size is less than 1.

    Example:
        >>> AdaptiveAvgPool(3).forward([[[1], [2]]]).ravel().tolist()
        [1.0, 1.5, 2.0]
    """

    _stem = "adaptive_avg_pool"


@dataclass(frozen=True, repr=False)
class AdaptiveMaxPool(_AdaptivePool, Maximizing):
    """A max pool whose windows are chosen to give an output of a fixed size.

    Along an axis with n inputs and m outputs, window i runs from `floor(i * n / m)` up to `ceil((i + 1) * n / m)`, so
    windows may overlap. `forward` and `backward` also pool plain arrays.

    Args:
        output_size: The number of outputs along each spatial axis, as one integer for all or a tuple with one for each.
            With 1, the pool is global.
        name: The layer's name in its model. See `Layer` for the default.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a size is less than 1.

    Example:
        >>> AdaptiveMaxPool(2).forward([[[1], [5], [3]]]).ravel().tolist()
        [5.0, 5.0]
    """

    _stem = "adaptive_max_pool"


@dataclass(frozen=True, repr=False)
class Interpolate(_AdaptivePool, Averaging):
    """Resizes a map linearly along each axis: a mean of the neighbours, weighted by their nearness."""

    _: KW_ONLY
    align_corners: bool = False

    _stem = "interpolate"

    def _check(self) -> None:
        super()._check()
        self._set(align_corners=flag("align_corners", self.align_corners))

    def _windows(self, input_shape: Shape) -> Sequence[Axis]:
        return [InterpolatedAxis(axis.size, axis.outputs, self.align_corners) for axis in super()._windows(input_shape)]
