"""Normalisation."""

from collections.abc import Sequence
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
    """Normalises each channel over the whole batch and all positions, as PyTorch does."""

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

    def _scale(self, store: ParamStore) -> Doubles:
        return np.asarray(store[Buffer.WEIGHTS] / np.sqrt(store[Buffer.RUNNING_VAR].astype(np.float64) + self.eps))

    def _reference(self, node: Node, store: ParamStore, inputs: Sequence[Doubles]) -> Doubles:
        return np.asarray((inputs[0] - store[Buffer.RUNNING_MEAN]) * self._scale(store) + store[Buffer.BIAS])

    def _constants(self, node: Node, store: ParamStore, inputs: Sequence[Doubles]) -> Doubles:
        return np.where(self._scale(store) == 0, store[Buffer.BIAS], self._reference(node, store, inputs))
