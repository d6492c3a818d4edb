"""A scale and a shift for each channel: learnt with statistics, or fixed."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._checks import fraction, real_number
from workbench._graph.node import Channelwise, Node
from workbench._graph.shapes import Shape
from workbench._graph.store import Buffer, Doubles, ParamStore


@dataclass(frozen=True, repr=False)
class BatchNorm(Channelwise):
    """Batch normalisation, as in PyTorch: each channel is normalised, and then gets a learnt scale and shift.

    Training uses the statistics of the whole batch and all positions, so it needs more than one value in each channel.
    Inference uses the running statistics. The scale and the shift are the `WEIGHTS` and the `BIAS` of the layer's
    store.

    Args:
        momentum: The share that each batch has in the update of the running statistics, from 0 to 1.
        eps: A small positive number that is added to the variance.
        name: The layer's name in its model. See `Layer` for the default.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an argument is outside its range.
    """

    _: KW_ONLY
    momentum: float = 0.1
    eps: float = 1e-5

    _stem = "batch_norm"

    def _check(self) -> None:
        self._set(momentum=fraction("momentum", self.momentum), eps=real_number("eps", self.eps, above=0))

    def _parameter_shapes(self, input_shape: Shape) -> dict[Buffer, Shape]:
        return dict.fromkeys((Buffer.WEIGHTS, Buffer.BIAS, Buffer.RUNNING_MEAN, Buffer.RUNNING_VAR), input_shape[-1:])

    def _initial(self, node: Node, key: Buffer, rng: np.random.Generator) -> NDArray[Any]:
        return np.full(node.input_shape[-1], key in (Buffer.WEIGHTS, Buffer.RUNNING_VAR), np.float32)

    def _reference(self, node: Node, store: ParamStore, inputs: Sequence[Doubles]) -> Doubles:
        return np.asarray(
            (inputs[0] - store[Buffer.RUNNING_MEAN]) * scale_and_shift(self, store)[0] + store[Buffer.BIAS]
        )

    def _constants(self, node: Node, store: ParamStore, inputs: Sequence[Doubles]) -> Doubles:
        return np.where(scale_and_shift(self, store)[0] == 0, store[Buffer.BIAS], self._reference(node, store, inputs))


@dataclass(frozen=True, repr=False)
class Scale(Channelwise):
    """x * WEIGHTS + BIAS, with numbers that an import brings and training leaves alone."""

    _stem = "scale"
    _learns = False

    def _parameter_shapes(self, input_shape: Shape) -> dict[Buffer, Shape]:
        return dict.fromkeys((Buffer.WEIGHTS, Buffer.BIAS), input_shape[-1:])

    def _initial(self, node: Node, key: Buffer, rng: np.random.Generator) -> NDArray[Any]:
        return np.full(node.input_shape[-1], key == Buffer.WEIGHTS, np.float32)

    def _reference(self, node: Node, store: ParamStore, inputs: Sequence[Doubles]) -> Doubles:
        return np.asarray(inputs[0] * store[Buffer.WEIGHTS] + store[Buffer.BIAS])

    def _constants(self, node: Node, store: ParamStore, inputs: Sequence[Doubles]) -> Doubles:
        return np.where(store[Buffer.WEIGHTS] == 0, store[Buffer.BIAS], self._reference(node, store, inputs))


def scale_and_shift(op: BatchNorm | Scale, store: Mapping[int, NDArray[Any]]) -> tuple[Doubles, Doubles]:
    """The scale and shift of each channel that the op applies in inference mode."""
    scale = store[Buffer.WEIGHTS].astype(np.float64)
    shift = store[Buffer.BIAS].astype(np.float64)
    if isinstance(op, Scale):
        return scale, shift
    scale /= np.sqrt(store[Buffer.RUNNING_VAR].astype(np.float64) + op.eps)
    return scale, shift - store[Buffer.RUNNING_MEAN] * scale


def scale_store(scale: Doubles, shift: Doubles) -> ParamStore:
    store = ParamStore()
    store[Buffer.WEIGHTS] = scale.astype(np.float32)
    store[Buffer.BIAS] = shift.astype(np.float32)
    return store


def followed_by_scale(layer: ParamStore, scale: ParamStore) -> ParamStore:
    """The parameters of a layer with weights, or of a `Scale`, with the `Scale` after it folded in."""
    folded = layer.copy()
    folded[Buffer.WEIGHTS] *= scale[Buffer.WEIGHTS].reshape(-1, *[1] * (layer[Buffer.WEIGHTS].ndim - 1))
    folded[Buffer.BIAS] = layer.get(Buffer.BIAS, np.float32(0)) * scale[Buffer.WEIGHTS] + scale[Buffer.BIAS]
    return folded
