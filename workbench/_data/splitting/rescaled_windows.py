"""Finds neighbouring rows that overlap although each window, or each column, was scaled after the cut.

The ratio of two successive differences survives any shift and scale. Taken along time, it undoes the normalising of
each window. Taken down the rows, it undoes the standardising of each column, and a taper.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from workbench._data.inputs import row_chunks

Rows = NDArray[np.intp]
Reader = Callable[[Rows], NDArray[Any]]
"""A function that reads the windows of some rows as (windows, steps, channels)."""

_PROBES = 32
_MIN_PROBES = 8
_HEAD_STEPS = 5
_TOLERANCE = 1e-3
_COLLINEAR_TOLERANCE = 0.01
_MIN_RATIOS = 4
_AGREEING_SHARE = 0.8
_STRIDE_SHARE = 0.3


def rescaled_overlaps(read: Reader, count: int, span: int) -> tuple[Rows, int] | None:
    """The rows that the next row overlaps, and the stride, if many do."""
    if count < _MIN_PROBES + 3 or span < _HEAD_STEPS + 3:
        return None
    for ratios, reach in (_ratios_along_time, 1), (_ratios_across_rows, 3):
        rows = np.arange(count - reach)
        probe = np.random.default_rng(0).choice(len(rows), min(len(rows), _PROBES), replace=False)
        if stride := _stride(ratios(read, probe), ratios(read, probe + 1)):
            agree = [
                _agree(ratios(read, rows[part])[:, stride:], ratios(read, rows[part] + 1)[:, :-stride])
                for part in row_chunks((len(rows), 64 * span))
            ]
            return np.unique(rows[np.concatenate(agree)][:, None] + np.arange(reach)), stride
    return None


def _ratios_along_time(read: Reader, rows: Rows) -> NDArray[Any]:
    values = read(rows)
    return _ratios(values[:, :-2], values[:, 1:-1], values[:, 2:])


def _ratios_across_rows(read: Reader, rows: Rows) -> NDArray[Any]:
    return _ratios(read(rows), read(rows + 1), read(rows + 2))


def _ratios(first: NDArray[Any], second: NDArray[Any], third: NDArray[Any]) -> NDArray[Any]:
    """The first difference as a share of both; NaN where the values are level or collinear, as many are by chance."""
    with np.errstate(all="ignore"):
        one = np.subtract(second, first, dtype=np.float64)
        other = np.subtract(third, second, dtype=np.float64)
        ratios = one / (np.abs(one) + np.abs(other))
        return np.where(np.abs(2 * ratios - np.rint(2 * ratios)) > _COLLINEAR_TOLERANCE, ratios, np.nan).astype(
            np.float32
        )


def _agree(one: NDArray[Any], other: NDArray[Any]) -> NDArray[np.bool_]:
    """Whether most ratios along the last two axes are equal. Rounding spoils those of tiny differences."""
    equal = np.count_nonzero(np.abs(one - other) < _TOLERANCE, axis=(-2, -1))
    known = np.count_nonzero(~(np.isnan(one) & np.isnan(other)), axis=(-2, -1))
    return np.asarray(equal >= np.maximum(_MIN_RATIOS, _AGREEING_SHARE * known))


def _stride(earlier: NDArray[Any], later: NDArray[Any]) -> int:
    """The shift at which the later windows begin in the earlier ones, far more often than others do; or else 0."""
    stretches = sliding_window_view(earlier, _HEAD_STEPS, axis=1)
    heads = later[:, None, :_HEAD_STEPS].swapaxes(2, 3)
    votes = _agree(stretches, heads).sum(axis=0)
    stride = int(votes.argmax())
    if stride == 0 or votes[stride] < _STRIDE_SHARE * len(later):
        return 0
    by_chance = _agree(stretches[:, stride], np.roll(heads[:, 0], 1, axis=0)).sum()
    # Curves of one family, such as decays, agree without any shift too.
    return stride if votes[stride] > 2 * max(by_chance, votes[0]) + 2 else 0
