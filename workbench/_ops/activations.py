"""Activations: functions that apply to each value alone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._checks import flag, one_of, real_number
from workbench._graph.graph import Graph
from workbench._graph.node import Channelwise, KeptChannels, Node, Op, kept_rows
from workbench._graph.shapes import Shape
from workbench._graph.store import Buffer, Doubles, ParamStore
from workbench._ops.reshape import Flatten


def _sigmoid(x: Doubles) -> Doubles:
    return np.asarray((1 + np.tanh(x / 2)) / 2)


class Activation(Channelwise):
    """An activation without parameters."""

    def _function(self, x: Doubles) -> Doubles:
        raise NotImplementedError

    def _reference(self, node: Node, store: ParamStore, inputs: Sequence[Doubles]) -> Doubles:
        return self._function(inputs[0])

    def _constants(self, node: Node, store: ParamStore, inputs: Sequence[Doubles]) -> Doubles:
        return np.where(np.isnan(inputs[0]), np.nan, self._function(inputs[0]))


def function_of(op: Activation) -> Callable[[Doubles], Doubles]:
    return op._function  # noqa: SLF001


@dataclass(frozen=True, repr=False)
class ReLU(Activation):
    """The rectified linear activation, `max(x, 0)`.

    Args:
        name: The layer's name in its model. See `Layer` for the default.

    Raises:
        TypeError: If `name` is not a string or None.
    """

    _stem = "relu"

    def _function(self, x: Doubles) -> Doubles:
        return np.maximum(x, 0)


@dataclass(frozen=True, repr=False)
class LeakyReLU(Activation):
    """A ReLU with a slope below 0: it gives x where x is positive, and `slope * x` elsewhere.

    Args:
        slope: The slope for negative inputs.
        name: The layer's name in its model. See `Layer` for the default.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If `slope` is not finite.
    """

    slope: float = 0.01

    _stem = "leaky_relu"

    def _check(self) -> None:
        self._set(slope=real_number("slope", self.slope))

    def _function(self, x: Doubles) -> Doubles:
        return np.where(x > 0, x, self.slope * x)


@dataclass(frozen=True, repr=False)
class Sigmoid(Activation):
    """The logistic activation, `1 / (1 + exp(-x))`.

    Args:
        name: The layer's name in its model. See `Layer` for the default.

    Raises:
        TypeError: If `name` is not a string or None.
    """

    _stem = "sigmoid"

    def _function(self, x: Doubles) -> Doubles:
        return _sigmoid(x)


@dataclass(frozen=True, repr=False)
class Tanh(Activation):
    """The hyperbolic tangent activation, `tanh(x)`.

    Args:
        name: The layer's name in its model. See `Layer` for the default.

    Raises:
        TypeError: If `name` is not a string or None.
    """

    _stem = "tanh"

    def _function(self, x: Doubles) -> Doubles:
        return np.tanh(x)


@dataclass(frozen=True, repr=False)
class SigmoidHead(Activation):
    """The sigmoid that ends an imported model. A classifier's loss is taken before it, as a binary cross-entropy."""

    _stem = "sigmoid"

    def _function(self, x: Doubles) -> Doubles:
        return _sigmoid(x)


def sigmoid_head(graph: Graph, is_binary: bool) -> Node | None:
    """The sigmoid before which a classifier's loss is taken.

    A plain `Sigmoid` at the end counts only where each output is a binary decision. Before a softmax it is
    a layer like any other.
    """
    last = graph.output
    while isinstance(last.op, Flatten):
        (last,) = last.inputs
    if is_binary and isinstance(last.op, Sigmoid):
        return last
    return next((node for node in graph.nodes if isinstance(node.op, SigmoidHead)), None)


@dataclass(frozen=True, repr=False)
class ReLU6(Activation):
    """A ReLU whose output is at most 6: `min(max(x, 0), 6)`.

    Args:
        name: The layer's name in its model. See `Layer` for the default.

    Raises:
        TypeError: If `name` is not a string or None.
    """

    _stem = "relu6"

    def _function(self, x: Doubles) -> Doubles:
        return np.clip(x, 0, 6)


@dataclass(frozen=True, repr=False)
class Clip(Activation):
    """An activation that limits each value to a range.

    Args:
        low: The lowest output, or None for no lower limit.
        high: The highest output, or None for no upper limit.
        name: The layer's name in its model. See `Layer` for the default.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If both limits are None, a limit is not finite, or `high` is below `low`.
    """

    low: float | None
    high: float | None

    _stem = "clip"

    def _check(self) -> None:
        if self.low is None and self.high is None:
            raise ValueError("low (None) and high (None) must not both be None")
        low = None if self.low is None else real_number("low", self.low)
        self._set(low=low, high=None if self.high is None else real_number("high", self.high, minimum=low))

    def _function(self, x: Doubles) -> Doubles:
        return np.clip(x, self.low, self.high)


def bounds_of(op: Clip) -> tuple[float, float]:
    return -math.inf if op.low is None else op.low, math.inf if op.high is None else op.high


@dataclass(frozen=True, repr=False)
class Hardsigmoid(Activation):
    """A piecewise linear form of the sigmoid, `min(max(x + 3, 0), 6) / 6`.

    Args:
        name: The layer's name in its model. See `Layer` for the default.

    Raises:
        TypeError: If `name` is not a string or None.
    """

    _stem = "hardsigmoid"

    def _function(self, x: Doubles) -> Doubles:
        return np.clip(x + 3, 0, 6) / 6


@dataclass(frozen=True, repr=False)
class Hardswish(Activation):
    """The hard swish activation, `x * min(max(x + 3, 0), 6) / 6`.

    Args:
        name: The layer's name in its model. See `Layer` for the default.

    Raises:
        TypeError: If `name` is not a string or None.
    """

    _stem = "hardswish"

    def _function(self, x: Doubles) -> Doubles:
        return x * np.clip(x + 3, 0, 6) / 6


@dataclass(frozen=True, repr=False)
class SiLU(Activation):
    """The SiLU or swish activation, `x * sigmoid(x)`.

    Args:
        name: The layer's name in its model. See `Layer` for the default.

    Raises:
        TypeError: If `name` is not a string or None.
    """

    _stem = "silu"

    def _function(self, x: Doubles) -> Doubles:
        return x * _sigmoid(x)


@dataclass(frozen=True, repr=False)
class GELU(Activation):
    """The GELU activation: x times the standard normal distribution function at x.

    Args:
        approximate: "none" for the exact function, or "tanh" for PyTorch's approximation of that name.
        name: The layer's name in its model. See `Layer` for the default.

    Raises:
        TypeError: If `name` is not a string or None.
        ValueError: If `approximate` is neither "none" nor "tanh".
    """

    _: KW_ONLY
    approximate: str = "none"

    _stem = "gelu"

    def _check(self) -> None:
        one_of("approximate", self.approximate, ("none", "tanh"))

    def _function(self, x: Doubles) -> Doubles:
        if self.approximate == "tanh":
            return x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
        from scipy.special import ndtr

        return np.asarray(x * ndtr(x))


@dataclass(frozen=True, repr=False)
class ELU(Activation):
    """The exponential linear activation: it gives x where x is positive, and `alpha * (exp(x) - 1)` elsewhere.

    Args:
        alpha: The output approaches `-alpha` for very negative inputs.
        name: The layer's name in its model. See `Layer` for the default.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If `alpha` is not finite.
    """

    alpha: float = 1.0

    _stem = "elu"

    def _check(self) -> None:
        self._set(alpha=real_number("alpha", self.alpha))

    def _function(self, x: Doubles) -> Doubles:
        return np.where(x > 0, x, self.alpha * np.expm1(np.minimum(x, 0)))


@dataclass(frozen=True, repr=False)
class PReLU(Channelwise):
    """A leaky ReLU that learns its slopes.

    The slopes start at 0.25. They are the `WEIGHTS` of the layer's store, and are never pruned.

    Args:
        shared: Whether all channels have one slope. With False, each channel has its own.
        name: The layer's name in its model. See `Layer` for the default.

    Raises:
        TypeError: If an argument has the wrong type.
    """

    _: KW_ONLY
    shared: bool = False

    _stem = "prelu"

    def _check(self) -> None:
        self._set(shared=flag("shared", self.shared))

    def _parameter_shapes(self, input_shape: Shape) -> dict[Buffer, Shape]:
        return {Buffer.WEIGHTS: (1,) if self.shared else input_shape[-1:]}

    def _initial(self, node: Node, key: Buffer, rng: np.random.Generator) -> NDArray[Any]:
        return np.full(node.parameter_shapes[key], 0.25, np.float32)

    def _reference(self, node: Node, store: ParamStore, inputs: Sequence[Doubles]) -> Doubles:
        return np.where(inputs[0] > 0, inputs[0], store[Buffer.WEIGHTS] * inputs[0])

    _constants = _reference

    def _narrowed(self, node: Node, store: ParamStore, kept: KeptChannels) -> tuple[Op, ParamStore]:
        return self, kept_rows(node, store, slice(None) if self.shared else kept.outputs)
