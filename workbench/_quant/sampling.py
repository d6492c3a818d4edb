"""Chooses the samples to calibrate on."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._data.inputs import row_chunks
from workbench._graph.store import Doubles, Ints

MOST_SAMPLES = 2048
_MOST_PER_CLASS = 64
_MOST_COLUMNS = 64
_MOST_OUTLIERS = 0.05
_MOST_CUTS = 3


def drawn_rows(source: NDArray[Any], rows: Ints, targets: NDArray[Any] | None, most: int = MOST_SAMPLES) -> Ints:
    """Draw ascending positions in `rows`: some of every class, the extreme inputs and targets, and a random rest."""
    if len(rows) <= most:
        return np.arange(len(rows))
    order = np.random.default_rng(1).permutation(len(rows))
    wanted = [] if source.dtype == np.uint8 else [_extremes(source, rows, most // 8)]
    if targets is not None and targets.dtype.kind == "f":
        wanted.append(_extremes(targets, np.arange(len(rows)), most // 8))
    elif targets is not None:
        shuffled = targets[order]
        classes = targets.shape[1] if targets.ndim > 1 else int(targets.max()) + 1
        quota = int(np.clip(most // 3 // classes, 1, _MOST_PER_CLASS))
        wanted += [order[shuffled[:, it] if targets.ndim > 1 else shuffled == it][:quota] for it in range(classes)]
    ranked = np.concatenate([*wanted, order[:most]])
    first_positions = np.sort(np.unique(ranked, return_index=True)[1])
    return np.sort(ranked[first_positions[:most]])


def _peaks(x: NDArray[Any]) -> NDArray[Any]:
    """Each sample's highest value in each channel, and then the negative of its lowest."""
    by_channel = x.reshape(len(x), -1, x.shape[-1]).astype(np.float32, copy=False)
    return np.hstack([by_channel.max(axis=1), -by_channel.min(axis=1)])


def _extremes(source: NDArray[Any], rows: Ints, most: int) -> Ints:
    """The positions of the samples that go furthest in each channel. It reads a few megabytes at a time."""
    columns = min(2 * source.shape[-1], _MOST_COLUMNS, most)
    depth = most // columns
    best = np.empty((0, columns), np.float32)
    positions = np.empty((0, columns), np.int64)
    usual = None
    spread = None
    for piece in row_chunks((len(rows), 4, *source.shape[1:])):
        peaks = _peaks(source[rows[piece]])
        if peaks.shape[1] > columns:  # Neighbours share a column, each in its own units.
            if usual is None or spread is None:
                usual = np.median(peaks, axis=0)
                spread = _without_zeros(peaks.std(axis=0, dtype=np.float64))
            peaks = np.maximum.reduceat(
                (peaks - usual) / spread, np.arange(columns) * peaks.shape[1] // columns, axis=1
            )
        best = np.vstack([best, peaks])
        positions = np.vstack([positions, np.broadcast_to(piece.start + np.arange(len(peaks))[:, None], peaks.shape)])
        top = np.argpartition(-best, min(depth, len(best) - 1), axis=0)[:depth]
        best, positions = (np.take_along_axis(it, top, axis=0) for it in (best, positions))
    return positions.ravel()


def _without_zeros(spreads: Doubles) -> Doubles:
    return np.where(spreads > 0, spreads, spreads.max() or 1)


def without_outliers(x: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Yield ever fewer of the samples, cut at wide gaps in their deviations. Outliers may be faults, or the events."""
    if x.dtype == np.uint8 or len(x) < 4:
        return
    by_channel = x.reshape(len(x), -1, x.shape[-1])
    centre = np.median(by_channel[:, len(by_channel[0]) // 2], axis=0)
    deviations = np.maximum(by_channel.max(axis=1) - centre, centre - by_channel.min(axis=1))
    scores = (deviations / _without_zeros(np.quantile(deviations, 1 - _MOST_OUTLIERS, axis=0, method="lower"))).max(
        axis=1
    )
    top = np.sort(scores)[::-1][: 2 + int(_MOST_OUTLIERS * len(x))]
    gaps = top[:-1] / np.maximum(top[1:], 1)
    for cut in np.sort(np.argsort(-gaps)[:_MOST_CUTS]):
        if gaps[cut] > 2:
            yield x[scores < top[cut]]
