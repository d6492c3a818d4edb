"""Finds the columns that only count a table's rows. In a file that is sorted by class, they give the class away."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MIN_ROWS = 21
_MIN_STEPS = 16
_TOLERANCE = 0.15  # of a step, for times that were rounded
_MIN_TIMESTAMP = 1e8
_HEAD_ROWS = 2_000
_TIME_NAME = re.compile(r"time|(^|[\W_])(t|ts|s|ms|sec|seconds)($|[\W_])", re.I)


def find_counters(
    columns: Mapping[str, NDArray[np.float64]], classes: NDArray[Any] | None, *, no_other_inputs: bool
) -> list[str]:
    """The counters among columns of numbers. A regression has no `classes`.

    A measurement may have been taken on an even grid. So fractions are a counter only for a classifier, and only if
    they are times or the classes come in runs. Where nothing else is left to learn from, any grid of fractions is
    kept, and a regression keeps whole numbers too.
    """
    even = [name for name, values in columns.items() if _counts_rows(values, classes)]
    whole = [name for name in even if not _is_grid(columns[name])]
    nothing_else = no_other_inputs and len(even) == len(columns)
    if classes is None:
        return [] if nothing_else and whole == even else whole
    if nothing_else or not even:
        return whole
    changes_by_chance = 1 - np.square(np.bincount(classes) / len(classes)).sum()
    are_in_runs = (np.diff(classes) != 0).mean() < changes_by_chance / 2
    return [name for name in even if name in whole or are_in_runs or _TIME_NAME.search(name)]


def _is_grid(values: NDArray[np.float64]) -> bool:
    """Whether evenly spaced values look like points that were chosen to measure at, as `np.linspace` gives them."""
    return bool((values % 1 > 0).any() and np.nanmax(np.abs(values)) < _MIN_TIMESTAMP)


def _counts_rows(values: NDArray[np.float64], classes: NDArray[Any] | None) -> bool:
    """Whether the values are evenly spaced, in all rows or within each class. Whole numbers may be in any order."""
    first = values[:_HEAD_ROWS][~np.isnan(values[:_HEAD_ROWS])]
    if len(first) < _MIN_ROWS or (_is_grid(first) and 0.1 < (np.diff(first) > 0).mean() < 0.9):
        return False
    head = values[: 10 * _HEAD_ROWS]
    head = head[~np.isnan(head) & (classes is None or classes[: len(head)] == classes[0])]
    if 2 * len(np.unique(head)) < len(head):  # Spares most columns the slow sorts below.
        return False
    present = ~np.isnan(values)
    values = values[present]
    if _are_evenly_spaced(np.diff(np.sort(values))) or _are_clock_ticks(np.diff(first)):
        return True
    if classes is None:
        return False
    classes = classes[present]
    order = np.lexsort((values, classes))
    return _are_evenly_spaced(np.diff(values[order])[np.diff(classes[order]) == 0])


def _are_clock_ticks(gaps: NDArray[np.float64]) -> bool:
    """Whether each row adds about as much, as a logger's unsteady clock does. Sorted measurements have any gaps."""
    step = np.median(gaps)
    return bool(np.mean(np.abs(gaps - step) < abs(step) / 2) >= 0.95 and np.mean(gaps * step > 0) >= 0.99)


def _are_evenly_spaced(gaps: NDArray[np.float64]) -> bool:
    """Whether many gaps are one step and the others several. A measurement that dense would often repeat a value."""
    if len(gaps) < _MIN_STEPS or (step := np.quantile(gaps, 0.05, method="lower")) == 0:
        return False
    steps = gaps[gaps < 4.5 * step] / step
    is_whole = np.abs(steps - np.rint(steps)) <= _TOLERANCE
    single = np.count_nonzero(np.abs(steps - 1) <= _TOLERANCE)
    closer = np.count_nonzero(steps < 1 - _TOLERANCE)
    return bool(single >= max(_MIN_STEPS, 20 * int(closer)) and is_whole.mean() >= 0.9)
