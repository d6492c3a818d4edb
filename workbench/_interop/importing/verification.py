"""Checks an imported model against its original, on a few random samples."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from workbench._graph.interpreter import interpret
from workbench._graph.store import Floats
from workbench._interop.importing.finalize import Imported

_TOLERANCE = 3e-4
_PERTURBATION = 1e-6


def difference_from(original: Callable[[Floats], NDArray[Any]], imported: Imported) -> str | None:
    """How the two models differ, if by more than rounding. `original` takes a channels-last batch."""
    graph = imported.graph
    rng = np.random.default_rng(0)
    x = rng.standard_normal((4, *graph.input_shape), np.float32)
    x[1] = rng.random(graph.input_shape)
    x[2] *= 5
    x[3] *= 0.2
    with np.errstate(all="ignore"):
        actual = np.concatenate([interpret(graph, imported.params, sample[None]) for sample in x])
        if imported.head:
            actual = getattr(special, imported.head)(actual, axis=-1)
        # How far the outputs move when the inputs move by a rounding error shows how much rounding can explain.
        perturbed_x = (x * (1 + _PERTURBATION * rng.standard_normal(x.shape))).astype(x.dtype)
        expected = original(x)
        perturbed = original(perturbed_x)
        if expected.size != actual.size:
            return f"for {len(x)} samples its output has shape {expected.shape}, and the network's {actual.shape}"
        if actual.ndim > 2:
            actual = np.moveaxis(actual, -1, imported.output_axis)
        actual, expected, perturbed = (outputs.reshape(len(x), -1) for outputs in (actual, expected, perturbed))
        finite = np.isfinite(expected) & np.isfinite(perturbed)
        error = _largest_by_row(actual - expected, finite)
        size = _largest_by_row(expected, finite)
        noise = _largest_by_row(perturbed - expected, finite)
    if not finite.any():
        return "its output on sample inputs is NaN or infinite"
    if (error <= _TOLERANCE * size + 20 * noise + 1e-7).all():
        return None
    return f"on sample inputs their outputs differ by up to {error.max():.3g}, where the largest is {size.max():.3g}"


def _largest_by_row(values: NDArray[Any], where: NDArray[np.bool_]) -> NDArray[Any]:
    largest: NDArray[Any] = np.where(where, abs(values), 0).max(axis=1)
    return largest
