"""Repairs a cut without training: layer by layer, the live weights are fitted to give what the layer gave before."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from workbench._graph.shapes import OUTSIDE, SlidingAxis, window_members
from workbench._graph.store import Buffer, Doubles, Floats, Key, Marks, Params

MOST_COLUMNS = 4608
"""The inputs of one output. Their products with each other take 8 bytes each."""

_MOST_ROWS = 2**15
_SAMPLES_FOR_MANY_POSITIONS = 1024
_VALUES_A_PIECE = 2**22
_PRIOR_SAMPLES = 4.0
"""The weights as they were count for as much as this many samples, plus a share of those that there are."""
_PRIOR_SHARE = 1e-3
_LEAST_VARIANCE_LEFT = 0.01


class Linear(NamedTuple):
    """A layer whose outputs are its weights times the input values under a window."""

    name: str
    input_shape: tuple[int, ...]
    axes: Sequence[SlidingAxis]
    """With none, it works on the last axis alone."""
    bias: Key | None
    feeds_norm: bool
    """Whether only batch norms read it, which make up for any shift."""


class Norm(NamedTuple):
    name: str
    input_shape: tuple[int, ...]
    mean: Key
    variance: Key
    eps: float


class Model(Protocol):
    """Either engine's, in inference mode, on any numbers."""

    @property
    def parts(self) -> Sequence[Linear | Norm]:
        """In running order."""

    def inputs(self, params: Params, name: str, x: NDArray[Any], rows: slice) -> Floats:
        """What that part reads for `x[rows]`, channels last. The numbers of all that comes before it must be final.

        Given the same `params` and `x` for part after part, a model may go on from where it was.
        """

    def outputs(self, params: Params, x: NDArray[Any], rows: slice) -> Floats: ...


def pieces_of(samples: int, values_a_sample: int) -> Iterator[slice]:
    size = max(1, min(512, _VALUES_A_PIECE // values_a_sample))
    return (slice(start, min(start + size, samples)) for start in range(0, samples, size))


class Moments:
    """Of a layer's windows in a model with `params`, and of what the original's layer makes of its own windows."""

    def __init__(self, model: Model, layer: Linear, original: Params, params: Params, x: NDArray[Any]) -> None:
        weights = original[layer.name][Buffer.WEIGHTS]
        positions = math.prod(axis.outputs for axis in layer.axes)
        self.samples = min(len(x), max(_SAMPLES_FOR_MANY_POSITIONS, _MOST_ROWS // positions))
        self.groups = layer.input_shape[-1] // weights.shape[-1]
        self._centred = layer.bias is not None or layer.feeds_norm
        by_group = self.grouped(weights).swapaxes(1, 2)
        self.rows = 0
        columns = by_group.shape[1]
        self.gram = np.zeros((self.groups, columns, columns))
        self.cross = np.zeros(by_group.shape)
        sums = [np.zeros((self.groups, 1, it)) for it in by_group.shape[1:]]
        origins: list[Floats] = []
        for windows, then in self._windows(model, layer, (params, original), x):
            both = [windows, then @ by_group]
            # Sums of products in float32 keep their digits only around the mean.
            origins = origins or [it.mean(axis=1, keepdims=True) * self._centred for it in both]
            windows, wanted = both = [it - origin for it, origin in zip(both, origins, strict=True)]
            self.gram += windows.swapaxes(1, 2) @ windows
            self.cross += windows.swapaxes(1, 2) @ wanted
            sums = [total + it.sum(axis=1, keepdims=True) for total, it in zip(sums, both, strict=True)]
            self.rows += windows.shape[1]
        offsets = [total * self._centred / self.rows for total in sums]
        self.gram -= self.rows * offsets[0].swapaxes(1, 2) * offsets[0]
        self.cross -= self.rows * offsets[0].swapaxes(1, 2) * offsets[1]
        self.input_means, self.wanted_means = (origin + it for origin, it in zip(origins, offsets, strict=True))
        self._add_prior(by_group)

    def grouped(self, weights: NDArray[Any]) -> NDArray[Any]:
        """(groups, a group's outputs, columns)."""
        return weights.reshape(self.groups, len(weights) // self.groups, -1)

    def _windows(
        self, model: Model, layer: Linear, each: Sequence[Params], x: NDArray[Any]
    ) -> Iterator[Sequence[Floats]]:
        """For each set of numbers, (groups, rows, columns). Of many positions, each sample gives a few."""
        members = window_members(layer.axes)
        rng = np.random.default_rng(0)
        channels = layer.input_shape[-1]
        pixels = math.prod(layer.input_shape[:-1])
        members = members if layer.axes else np.arange(pixels)[:, None]
        count = min(len(members), -(-_MOST_ROWS // self.samples))
        for piece in pieces_of(self.samples, channels * max(pixels, count * members.shape[1])):
            size = piece.stop - piece.start
            starts = rng.integers(len(members), size=(size, 1))
            chosen = members[(starts + rng.permutation(len(members))[:count]) % len(members)]
            found: dict[int, Floats] = {}
            for params in {id(it): it for it in each}.values():
                values = model.inputs(params, layer.name, x, piece).reshape(size, -1, channels)
                windows = values[np.arange(size)[:, None, None], chosen]
                windows[chosen == OUTSIDE] = 0
                by_group = windows.reshape(size * count, members.shape[1], self.groups, -1)
                found[id(params)] = np.moveaxis(by_group, 2, 0).reshape(self.groups, len(by_group), -1)
            yield [found[id(it)] for it in each]

    def _add_prior(self, weights: Floats) -> None:
        """A ridge towards the weights as they were, so that what the samples do not show stays as the cut left it."""
        spread = np.einsum("gii->gi", self.gram)
        typical = spread.mean(axis=1, keepdims=True)
        ridge = (_PRIOR_SAMPLES / self.samples + _PRIOR_SHARE) * (spread + typical) / 2
        ridge[typical[:, 0] <= 1e-30] = 1
        spread += ridge
        self.cross += ridge[..., None] * weights

    def solutions(self, mask: Marks) -> Iterator[tuple[Any, Doubles, Doubles]]:
        """For rows that share a mask: their place in `grouped` weights, their best weights, and the Cholesky factor."""
        from scipy.linalg import cho_factor, cho_solve

        for group, rows in enumerate(self.grouped(mask)):
            alike: dict[bytes, list[int]] = {}
            for row, packed in enumerate(np.packbits(rows, axis=1)):
                alike.setdefault(packed.tobytes(), []).append(row)
            for same in alike.values():
                if len(live := np.flatnonzero(rows[same[0]])):
                    gram = self.gram[group].take(live, 0).take(live, 1)
                    cross = self.cross[group][:, same][live]
                    factor = cho_factor(gram.T, lower=True, overwrite_a=True, check_finite=False)
                    yield (
                        (group, np.array(same)[:, None], live),
                        cho_solve(factor, cross, check_finite=False).T,
                        factor[0],
                    )

    def fitted(self, mask: Marks) -> tuple[Floats, Doubles]:
        """The best weights within the mask, and what must be added to the bias."""
        weights = np.zeros(self.grouped(mask).shape)
        for place, best, _ in self.solutions(mask):
            weights[place] = best
        shifts = self.wanted_means - self.input_means @ weights.swapaxes(1, 2)
        return weights.reshape(mask.shape).astype(np.float32), shifts.ravel()


def _channel_statistics(model: Model, norm: Norm, params: Params, x: NDArray[Any]) -> tuple[Doubles, Doubles]:
    sums = np.zeros((2, norm.input_shape[-1]))
    count = 0
    samples = min(len(x), max(256, _MOST_ROWS // math.prod(norm.input_shape[:-1])))
    for piece in pieces_of(samples, math.prod(norm.input_shape)):
        values = model.inputs(params, norm.name, x, piece).reshape(-1, norm.input_shape[-1])
        sums += values.sum(axis=0, dtype=np.float64), np.einsum("ij,ij->j", values, values, dtype=np.float64)
        count += len(values)
    mean, square = sums / count
    return mean, np.maximum(square - mean**2, 0)


def _refresh(model: Model, norm: Norm, original: Params, params: Params, x: NDArray[Any]) -> None:
    """Its outputs get back their mean and spread on these samples, which need not be like those that it trained on."""
    (mean_then, then), (mean_now, now) = (_channel_statistics(model, norm, it, x) for it in (original, params))
    ratio = np.maximum((now + norm.eps) / (then + norm.eps), _LEAST_VARIANCE_LEFT)
    mean, variance = (params[name][key] for name, key in (norm.mean, norm.variance))
    mean[...] = mean_now - (mean_then - mean) * np.sqrt(ratio)
    variance[...] = np.maximum((variance + norm.eps) * ratio - norm.eps, 0)


def is_too_wide(layer: Linear, params: Params) -> bool:
    return bool(params[layer.name][Buffer.WEIGHTS][0].size > MOST_COLUMNS)


def refitted(
    model: Model, original: Params, cut: Params, x: NDArray[Any], layers: Collection[str], cleared: Mapping[Key, Marks]
) -> Params:
    """Only `layers` and batch norms change, from the first layer that was cut. What is `cleared` stays 0."""
    params = {name: store.copy() for name, store in cut.items()}
    has_changed = False
    for part in model.parts:
        if isinstance(part, Norm):
            if has_changed:
                _refresh(model, part, original, params, x)
        elif part.name in layers:
            mask = cut[part.name][Buffer.MASK]
            reads = params if has_changed else original
            has_changed |= not np.array_equal(mask, original[part.name][Buffer.MASK])
            if has_changed and not is_too_wide(part, cut):
                params[part.name][Buffer.WEIGHTS], shifts = Moments(model, part, original, reads, x).fitted(mask)
                if part.bias is not None:
                    params[part.bias[0]][part.bias[1]] += np.where(cleared.get(part.bias, False), 0, shifts)
    return params


def distance(model: Model, original: Params, others: Sequence[Params], x: NDArray[Any]) -> Doubles:
    """For each of the others, the sum of the squares by which its outputs differ."""
    total = np.zeros(len(others))
    for piece in pieces_of(len(x), x[0].size):
        wanted = model.outputs(original, x, piece).astype(np.float64)
        total += [np.square(model.outputs(it, x, piece) - wanted).sum() for it in others]
    return total
