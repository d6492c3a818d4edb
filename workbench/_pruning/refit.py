"""Repairs a cut without training: layer by layer, the live weights are fitted to give what the layer gave before."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from workbench._graph.shapes import OUTSIDE, SlidingAxis, window_members
from workbench._graph.store import Bools, Buffer, Doubles, Floats, Key, Params

MAX_FAN_IN = 4608
"""The largest fan-in that is refitted. The Gram matrix takes 8 bytes for each pair of inputs."""

_MAX_ROWS = 2**15
_SAMPLES_FOR_MANY_POSITIONS = 1024
_VALUES_PER_CHUNK = 2**22
_PRIOR_SAMPLES = 4.0
"""The strength of the prior: the original weights count as this many samples, plus a share of the real ones."""
_PRIOR_SHARE = 1e-3
_MIN_VARIANCE_RATIO = 0.01


class Linear(NamedTuple):
    """A layer whose outputs are its weights times the input values under a window."""

    name: str
    input_shape: tuple[int, ...]
    axes: Sequence[SlidingAxis]
    """The window's axes. With none, the layer works on the last axis alone."""
    bias: Key | None
    feeds_norm: bool
    """Whether only batch norms read the layer, which make up for any shift."""


class Norm(NamedTuple):
    """A batch norm, and the keys of its running statistics."""

    name: str
    input_shape: tuple[int, ...]
    mean: Key
    variance: Key
    eps: float


class Model(Protocol):
    """A model of either engine, which runs in inference mode with any parameters."""

    @property
    def parts(self) -> Sequence[Linear | Norm]:
        """The linear layers and batch norms, in running order."""

    def inputs(self, params: Params, name: str, x: NDArray[Any], rows: slice) -> Floats:
        """The input of that part for `x[rows]`, channels last. The parameters of all earlier parts must be final.

        Given the same `params` and `x` for part after part, a model may go on from where it was.
        """

    def outputs(self, params: Params, x: NDArray[Any], rows: slice) -> Floats: ...


def _sample_chunks(samples: int, values_per_sample: int) -> Iterator[slice]:
    size = max(1, min(512, _VALUES_PER_CHUNK // values_per_sample))
    return (slice(start, min(start + size, samples)) for start in range(0, samples, size))


class Moments:
    """The normal equations of one layer: its windows under `params`, against the outputs of the original layer."""

    def __init__(self, model: Model, layer: Linear, original: Params, params: Params, x: NDArray[Any]) -> None:
        weights = original[layer.name][Buffer.WEIGHTS]
        positions = math.prod(axis.outputs for axis in layer.axes)
        self.samples = min(len(x), max(_SAMPLES_FOR_MANY_POSITIONS, _MAX_ROWS // positions))
        self.groups = layer.input_shape[-1] // weights.shape[-1]
        self._centred = layer.bias is not None or layer.feeds_norm
        by_group = self.grouped(weights).swapaxes(1, 2)
        self.rows = 0
        columns = by_group.shape[1]
        self.gram = np.zeros((self.groups, columns, columns))
        self.cross = np.zeros(by_group.shape)
        input_sums = np.zeros((self.groups, 1, columns))
        target_sums = np.zeros((self.groups, 1, by_group.shape[2]))
        origins: list[Floats] = []
        for windows, original_windows in self._windows(model, layer, (params, original), x):
            targets = original_windows @ by_group
            # Sums of products in float32 keep their digits only around the mean.
            origins = origins or [values.mean(axis=1, keepdims=True) * self._centred for values in (windows, targets)]
            windows = windows - origins[0]
            targets = targets - origins[1]
            self.gram += windows.swapaxes(1, 2) @ windows
            self.cross += windows.swapaxes(1, 2) @ targets
            input_sums += windows.sum(axis=1, keepdims=True)
            target_sums += targets.sum(axis=1, keepdims=True)
            self.rows += windows.shape[1]
        input_offsets = input_sums * self._centred / self.rows
        target_offsets = target_sums * self._centred / self.rows
        self.gram -= self.rows * input_offsets.swapaxes(1, 2) * input_offsets
        self.cross -= self.rows * input_offsets.swapaxes(1, 2) * target_offsets
        self.input_means = origins[0] + input_offsets
        self.target_means = origins[1] + target_offsets
        self._add_prior(by_group)

    def grouped(self, weights: NDArray[Any]) -> NDArray[Any]:
        """The weights as (groups, a group's outputs, columns)."""
        return weights.reshape(self.groups, len(weights) // self.groups, -1)

    def _windows(
        self, model: Model, layer: Linear, param_sets: Sequence[Params], x: NDArray[Any]
    ) -> Iterator[Sequence[Floats]]:
        """Chunks of windows as (groups, rows, columns), for each parameter set. Large maps are subsampled."""
        members = window_members(layer.axes)
        rng = np.random.default_rng(0)
        channels = layer.input_shape[-1]
        pixels = math.prod(layer.input_shape[:-1])
        members = members if layer.axes else np.arange(pixels)[:, None]
        count = min(len(members), -(-_MAX_ROWS // self.samples))
        for chunk in _sample_chunks(self.samples, channels * max(pixels, count * members.shape[1])):
            size = chunk.stop - chunk.start
            starts = rng.integers(len(members), size=(size, 1))
            chosen = members[(starts + rng.permutation(len(members))[:count]) % len(members)]
            found: dict[int, Floats] = {}
            for params in {id(params): params for params in param_sets}.values():
                values = model.inputs(params, layer.name, x, chunk).reshape(size, -1, channels)
                windows = values[np.arange(size)[:, None, None], chosen]
                windows[chosen == OUTSIDE] = 0
                by_group = windows.reshape(size * count, members.shape[1], self.groups, -1)
                found[id(params)] = np.moveaxis(by_group, 2, 0).reshape(self.groups, len(by_group), -1)
            yield [found[id(params)] for params in param_sets]

    def _add_prior(self, weights: Floats) -> None:
        """Add a ridge towards the original weights, so that what the samples do not show stays as the cut left it."""
        diagonal = np.einsum("gii->gi", self.gram)
        typical = diagonal.mean(axis=1, keepdims=True)
        ridge = (_PRIOR_SAMPLES / self.samples + _PRIOR_SHARE) * (diagonal + typical) / 2
        ridge[typical[:, 0] <= 1e-30] = 1
        diagonal += ridge
        self.cross += ridge[..., None] * weights

    def solutions(self, mask: Bools) -> Iterator[tuple[Any, Doubles, Doubles]]:
        """For each set of rows with one mask: its index in `grouped` weights, its best weights, the Cholesky factor."""
        from scipy.linalg import cho_factor, cho_solve

        for group, rows in enumerate(self.grouped(mask)):
            rows_by_mask: dict[bytes, list[int]] = {}
            for row, packed in enumerate(np.packbits(rows, axis=1)):
                rows_by_mask.setdefault(packed.tobytes(), []).append(row)
            for row_group in rows_by_mask.values():
                if len(live := np.flatnonzero(rows[row_group[0]])):
                    gram = self.gram[group].take(live, 0).take(live, 1)
                    cross = self.cross[group][:, row_group][live]
                    factor = cho_factor(gram.T, lower=True, overwrite_a=True, check_finite=False)
                    yield (
                        (group, np.array(row_group)[:, None], live),
                        cho_solve(factor, cross, check_finite=False).T,
                        factor[0],
                    )

    def fitted(self, mask: Bools) -> tuple[Floats, Doubles]:
        """The best weights within the mask, and what must be added to the bias."""
        weights = np.zeros(self.grouped(mask).shape)
        for place, best, _ in self.solutions(mask):
            weights[place] = best
        shifts = self.target_means - self.input_means @ weights.swapaxes(1, 2)
        return weights.reshape(mask.shape).astype(np.float32), shifts.ravel()


def _channel_statistics(model: Model, norm: Norm, params: Params, x: NDArray[Any]) -> tuple[Doubles, Doubles]:
    sums = np.zeros((2, norm.input_shape[-1]))
    count = 0
    samples = min(len(x), max(256, _MAX_ROWS // math.prod(norm.input_shape[:-1])))
    for chunk in _sample_chunks(samples, math.prod(norm.input_shape)):
        values = model.inputs(params, norm.name, x, chunk).reshape(-1, norm.input_shape[-1])
        sums += values.sum(axis=0, dtype=np.float64), np.einsum("ij,ij->j", values, values, dtype=np.float64)
        count += len(values)
    mean, square = sums / count
    return mean, np.maximum(square - mean**2, 0)


def _recalibrate_norm(model: Model, norm: Norm, original: Params, params: Params, x: NDArray[Any]) -> None:
    """Adjust a norm's statistics so that its outputs on `x` have the mean and variance that they had before the cut.

    They are not simply replaced, since `x` need not be like the samples that the norm was trained on.
    """
    old_mean, old_variance = _channel_statistics(model, norm, original, x)
    new_mean, new_variance = _channel_statistics(model, norm, params, x)
    ratio = np.maximum((new_variance + norm.eps) / (old_variance + norm.eps), _MIN_VARIANCE_RATIO)
    mean, variance = (params[name][key] for name, key in (norm.mean, norm.variance))
    mean[...] = new_mean - (old_mean - mean) * np.sqrt(ratio)
    variance[...] = np.maximum((variance + norm.eps) * ratio - norm.eps, 0)


def is_too_wide(layer: Linear, params: Params) -> bool:
    return bool(params[layer.name][Buffer.WEIGHTS][0].size > MAX_FAN_IN)


def refitted(
    model: Model, original: Params, cut: Params, x: NDArray[Any], layers: Collection[str], cleared: Mapping[Key, Bools]
) -> Params:
    """The `cut` parameters with `layers` and batch norms refitted, from the first cut layer on. `cleared` stays 0."""
    params = {name: store.copy() for name, store in cut.items()}
    has_changed = False
    for part in model.parts:
        if isinstance(part, Norm):
            if has_changed:
                _recalibrate_norm(model, part, original, params, x)
        elif part.name in layers:
            mask = cut[part.name][Buffer.MASK]
            input_params = params if has_changed else original
            has_changed |= not np.array_equal(mask, original[part.name][Buffer.MASK])
            if has_changed and not is_too_wide(part, cut):
                params[part.name][Buffer.WEIGHTS], shifts = Moments(model, part, original, input_params, x).fitted(mask)
                if part.bias is not None:
                    params[part.bias[0]][part.bias[1]] += np.where(cleared.get(part.bias, False), 0, shifts)
    return params


def output_errors(model: Model, original: Params, others: Sequence[Params], x: NDArray[Any]) -> Doubles:
    """For each of `others`, the sum of squared differences between its outputs and the original's."""
    total = np.zeros(len(others))
    for chunk in _sample_chunks(len(x), x[0].size):
        targets = model.outputs(original, x, chunk).astype(np.float64)
        total += [np.square(model.outputs(params, x, chunk) - targets).sum() for params in others]
    return total
