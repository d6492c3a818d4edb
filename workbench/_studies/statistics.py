"""Means over seeds, their 95% intervals, and paired comparisons."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from workbench._extras import pd
from workbench._graph.store import Doubles
from workbench._network.metrics import is_error
from workbench._studies.plan import Label

_Scores = TypeVar("_Scores", float, Doubles, "pd.Series[float]", "pd.DataFrame")

_SCORE_PREFIXES = ("val_", "test_")
SUMMARY_COLUMNS = ["runs", "mean", "low", "high", "difference", "difference_low", "difference_high", "distinguishable"]


class Interval(NamedTuple):
    mean: float
    low: float
    high: float


def interval(values: ArrayLike) -> Interval:
    """The mean and its 95% Student's t interval. One value says nothing of the spread, so its bounds are NaN."""
    from scipy.special import stdtrit

    sample = np.asarray(values, dtype=np.float64)
    if sample.size < 2:
        return Interval(float(sample[0]) if sample.size else math.nan, math.nan, math.nan)
    mean = float(sample.mean())
    half_width = float(stdtrit(sample.size - 1, 0.975) * sample.std(ddof=1) / math.sqrt(sample.size))
    return Interval(mean, mean - half_width, mean + half_width)


def by_seed(table: pd.DataFrame, label: Label, metric: str) -> dict[int, float]:
    """A metric of one label's finished runs, where it has a value."""
    rows = table[(table["label"] == label) & (table["status"] == "finished")]
    return {int(seed): float(value) for seed, value in zip(rows["seed"], rows[metric], strict=True) if pd.notna(value)}


def summarize(table: pd.DataFrame, labels: Sequence[Label], metric: str, baseline: Label) -> pd.DataFrame:
    """One row for each label. Differences pair runs by seed, where both the label and the baseline finished."""
    reference = by_seed(table, baseline, metric)
    rows = []
    for label in labels:
        values = by_seed(table, label, metric)
        difference = interval([value - reference[seed] for seed, value in values.items() if seed in reference])
        distinguishable = difference.low > 0 or difference.high < 0
        rows.append((len(values), *interval(list(values.values())), *difference, distinguishable))
    return pd.DataFrame(rows, index=pd.Index(labels, name="label"), columns=SUMMARY_COLUMNS)


def score_name(column: str) -> str:
    """A column's name without its prefix, such as "loss" for "val_loss" or "test_loss"."""
    return column.partition("_")[2] if column.startswith(_SCORE_PREFIXES) else column


def higher_is_better(metric: str) -> bool:
    return not is_error(score_name(metric)) if metric.startswith(_SCORE_PREFIXES) else metric == "sparsity"


def as_loss(metric: str, scores: _Scores) -> _Scores:
    """Scores with the sign that makes lower better. They may be a number, an array or a table."""
    return -scores if higher_is_better(metric) else scores
