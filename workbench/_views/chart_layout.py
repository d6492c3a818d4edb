"""Rules that keep a chart readable, whatever draws it: the range of its score axis, and the places of its labels."""

import numpy as np
from numpy.typing import ArrayLike

from workbench._graph.store import Bools, Doubles
from workbench._studies.statistics import as_loss, higher_is_better

_OUTLIER_FACTOR = 6
"""An outlier is at least this many times as far behind the best score as the median score is."""
_OUTLIER_MIN_GAP = {False: 0.5, True: 0.1}
"""The share of the best score by which an outlier is behind at least, keyed by whether a higher score is better."""
_WIDE_INTERVAL_FACTOR = 4
_SIDES = np.array([(1, 1), (1, -1), (-1, 1), (-1, -1), (0, 1), (0, -1), (1, 0), (-1, 0)])


def inliers(scores: ArrayLike, metric: str) -> Bools:
    """Which of these finite scores an axis should hold. The others are so bad that they would flatten the rest."""
    losses = as_loss(metric, np.asarray(scores, np.float64))
    if len(losses) < 3:
        return np.ones(len(losses), bool)
    gaps = losses - losses.min()
    least = _OUTLIER_MIN_GAP[higher_is_better(metric)] * abs(losses.min())
    return np.asarray(gaps <= max(_OUTLIER_FACTOR * _lower_median(gaps), least))


def score_range(scores: ArrayLike, bounds: ArrayLike = ()) -> tuple[float, float]:
    """The range that holds the scores, and the intervals in `bounds` that would not flatten them.

    `bounds` has a (low, high) row for each interval. One that is left out should be drawn as a line, since a band
    would cover the chart.

    >>> score_range([1, 2, 3], [(0.5, 1.5), (1, 3), (-40, 46)])
    (0.5, 3.0)
    """
    values = np.asarray(scores, np.float64)
    intervals = np.asarray(bounds, np.float64).reshape(-1, 2)
    intervals = intervals[np.isfinite(intervals).all(axis=1)]
    if len(intervals):
        widths = intervals[:, 1] - intervals[:, 0]
        usual = max(np.ptp(values), _lower_median(widths))
        values = np.append(values, intervals[widths <= _WIDE_INTERVAL_FACTOR * usual])
    return float(values.min()), float(values.max())


def _lower_median(values: Doubles) -> float:
    return float(np.sort(values)[(len(values) - 1) // 2])


def place_labels(
    points: ArrayLike, sizes: ArrayLike, area: tuple[float, float, float, float], gap: float = 6
) -> list[tuple[float, float] | None]:
    """The centre of each point's label, or None where there is no room. Earlier labels choose first.

    A label lies beside its point, inside the `area` (least x, least y, greatest x, greatest y), and clear of all
    points and other labels. `sizes` has a (width, height) row for each of the first points; the rest have no label.
    `gap` is the distance from a point to its label. All are in pixels.
    """
    dots = np.asarray(points, np.float64).reshape(-1, 2)
    centres = dots
    reaches = np.full(dots.shape, 0.75 * gap)
    places: list[tuple[float, float] | None] = []
    for dot, half in zip(dots, np.asarray(sizes, np.float64).reshape(-1, 2) / 2, strict=False):
        candidates = dot + _SIDES * (half + gap)
        is_inside = ((candidates - half >= area[:2]) & (candidates + half <= area[2:])).all(axis=1)
        collides = (np.abs(candidates[:, None] - centres) < half + reaches).all(axis=2).any(axis=1)
        free = candidates[is_inside & ~collides]
        places.append((float(free[0, 0]), float(free[0, 1])) if len(free) else None)
        if len(free):
            centres = np.vstack([centres, free[0]])
            reaches = np.vstack([reaches, half + 1])
    return places
