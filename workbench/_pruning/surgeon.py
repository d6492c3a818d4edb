"""A criterion that knows of the refit: the Optimal Brain Surgeon (Hassibi and Stork, 1993), layer by layer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._graph.store import Buffer, Doubles, Params
from workbench._pruning.criteria import ScoredLayer
from workbench._pruning.refit import Linear, Model, Moments, is_too_wide

NAME = "obs"


class Surgeon:
    """Scores a weight by the error that its layer gains if the weight is pruned and the rest are refitted.

    Errors count as a share of the variance of the layer's outputs, so that layers can be compared.
    """

    __name__ = NAME

    def __init__(self, model: Model, original: Params, x: NDArray[Any]) -> None:
        self._model = model
        self._original = original
        self._x = x
        self._layers = {part.name: part for part in model.parts if isinstance(part, Linear)}
        self._moments: dict[str, Moments] = {}

    def __call__(self, layer: ScoredLayer) -> Doubles:
        from scipy.linalg.lapack import dtrtri

        name = layer.name
        weights = self._original[layer.name][Buffer.WEIGHTS].astype(np.float64)
        if name not in self._layers or is_too_wide(self._layers[name], self._original):
            # As if its inputs were alike and unrelated.
            return np.asarray(weights**2 / max(np.sum(weights**2), 1e-300))
        if name not in self._moments:
            self._moments[name] = Moments(self._model, self._layers[name], self._original, self._original, self._x)
        moments = self._moments[name]
        scores = np.zeros(moments.grouped(weights).shape)
        for place, best, factor in moments.solutions(layer.mask):
            inverse = np.tril(dtrtri(factor, lower=True, overwrite_c=True)[0])
            scores[place] = best**2 / np.einsum("ij,ij->j", inverse, inverse)
        variance = np.sum(moments.grouped(weights).swapaxes(1, 2) * moments.cross)
        return np.asarray(scores.reshape(weights.shape) / max(variance, 1e-300))
