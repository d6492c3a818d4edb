"""Criteria, which give each live weight a score. Higher scores survive."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench._forking import cached_property
from workbench._pruning.live import live_entries
from workbench._pruning.policy import Probe

Scores = NDArray[np.floating[Any]]

_RANDOM_STREAM = 0x70727565  # keeps these draws apart from the others made from the run's seed
_MAX_SCORE = 1e290  # infinite scores are clipped to this, so that a group's mean is a number


def _read_only(array: NDArray[Any]) -> NDArray[Any]:
    view = array.view()
    view.flags.writeable = False
    return view


@dataclass(frozen=True, eq=False)
class ScoredLayer:
    """One layer at one cut, as a criterion function sees it.

    Its arrays are read-only, and are valid only during the call. Copy any that you want to keep.

    Attributes:
        name: The layer's name.
        step: The step of the cut.
    """

    name: str
    step: int
    _weights: NDArray[np.float32] = field(repr=False)
    _mask: NDArray[np.bool_] = field(repr=False)
    _probes: Mapping[str, Probe] | None = field(repr=False)
    _seed: tuple[int, ...] = field(repr=False)

    @property
    def weights(self) -> NDArray[np.float32]:
        """The layer's weights, 0 where pruned."""
        return _read_only(self._weights)

    @property
    def mask(self) -> NDArray[np.bool_]:
        """The layer's mask, in the shape of the weights. It is True where a weight is alive."""
        return _read_only(self._mask)

    @property
    def gradients(self) -> NDArray[np.float32]:
        """The gradient of the loss for each weight, on the batch that is about to train. It is 0 where pruned."""
        return _read_only(self._probe.gradients)

    @property
    def inputs(self) -> NDArray[np.float32]:
        """What the layer reads on the batch that is about to train, with the samples along the first axis."""
        return _read_only(self._probe.inputs)

    @cached_property
    def rng(self) -> np.random.Generator:
        """A generator seeded by the run's seed, the step and the layer."""
        return np.random.default_rng([_RANDOM_STREAM, self.step, *self._seed])

    @property
    def _probe(self) -> Probe:
        if self._probes is None:
            raise RuntimeError("no probe pass was made for this cut")
        return self._probes[self.name]


def _magnitude(layer: ScoredLayer) -> Scores:
    scores: Scores = live_entries(layer.weights, layer.mask)
    np.abs(scores, out=scores)
    return scores


def _lamp(layer: ScoredLayer) -> Scores:
    """A weight's square over the sum of the squares of itself and all that outrank it (Lee et al., 2021)."""
    magnitudes = _magnitude(layer).astype(np.float32, copy=False)
    count = len(magnitudes)
    # The bits of non-negative floats sort as the floats do, and sorting integers is far quicker than a stable argsort.
    keys = (~magnitudes.view(np.uint32)).astype(np.uint64) << np.uint64(32) | np.arange(count, dtype=np.uint64)
    keys.sort()
    strongest_first = (keys & np.uint64(0xFFFFFFFF)).astype(np.intp)
    squares = magnitudes[strongest_first].astype(np.float64) ** 2
    scores = np.empty(count)
    scores[strongest_first] = squares / np.maximum(np.cumsum(squares), np.finfo(np.float64).tiny)
    return scores


def _taylor(layer: ScoredLayer) -> Scores:
    scores: Scores = np.abs(_magnitude(layer).astype(np.float64) * live_entries(layer.gradients, layer.mask))
    return scores


def _wanda(layer: ScoredLayer) -> Scores:
    """|weight| times the L2 norm of its input channel, over the batch and all positions (Sun et al., 2024)."""
    weights = layer.weights
    inputs = layer.inputs
    live = np.flatnonzero(layer.mask)
    samples = inputs.reshape(-1, inputs.shape[-1])
    norms = np.sqrt(np.einsum("ij,ij->j", samples, samples, dtype=np.float64))
    columns = weights.shape[-1]
    weights_per_group = weights.size * columns // len(norms)
    scores: Scores = _magnitude(layer) * norms[live // weights_per_group * columns + live % columns]
    return scores


def _random(layer: ScoredLayer) -> Scores:
    return layer.rng.random(np.count_nonzero(layer.mask))


CRITERIA = {"magnitude": _magnitude, "lamp": _lamp, "taylor": _taylor, "wanda": _wanda, "random": _random}


def needs_probe(criterion: object) -> bool:
    return callable(criterion) or criterion in ("taylor", "wanda")


def _custom_scores(criterion: Callable[[ScoredLayer], ArrayLike], layer: ScoredLayer, context: str) -> Scores:
    try:
        result = criterion(layer)
    except Exception as error:
        raise ValueError(f"{context} raised {type(error).__name__}: {error}") from error
    not_numbers = f"{context} must return an array of real numbers, not this {type(result).__name__}"
    try:
        scores = np.asarray(result)
    except Exception as error:
        raise ValueError(f"{not_numbers}: {error}") from error
    if scores.dtype.kind not in "biuf":
        raise ValueError(f"{not_numbers} of {scores.dtype}")
    if scores.shape != layer.weights.shape:
        raise ValueError(f"{context} must return the weights' shape {layer.weights.shape}, not {scores.shape}")
    return scores


def live_scores(criterion: str | Callable[[ScoredLayer], ArrayLike], layer: ScoredLayer) -> Scores:
    """The finite scores of the live weights, in their order."""
    name = repr(criterion) if isinstance(criterion, str) else getattr(criterion, "__name__", repr(criterion))
    context = f"at step {layer.step}, layer {layer.name!r}: criterion {name}"
    if isinstance(criterion, str):
        with np.errstate(invalid="ignore"):
            scores = CRITERIA[criterion](layer)
    else:
        scores = live_entries(_custom_scores(criterion, layer, context), layer.mask).astype(np.float64)
    if np.isfinite(scores).all():
        return scores
    if missing := np.count_nonzero(np.isnan(scores)):
        raise ValueError(f"{context} gave a NaN score to {missing} of the {len(scores)} live weights")
    return np.asarray(np.clip(scores.astype(np.float64), -_MAX_SCORE, _MAX_SCORE))


@dataclass(frozen=True)
class MissingCriterion:
    """A placeholder for a user's function in a loaded run, which can then be read but not pruned further."""

    name: str

    def __call__(self, layer: object) -> Any:
        raise ValueError(f"the function {self.name} is not stored with a run; give it to load_run as criterion=")

    def __repr__(self) -> str:
        return self.name


def function_name(function: object) -> str:
    if isinstance(function, MissingCriterion):
        return function.name
    return str(getattr(function, "__name__", type(function).__name__))
