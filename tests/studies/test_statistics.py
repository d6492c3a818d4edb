import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from workbench._studies.statistics import interval, summarize

# Student's own example (1908): extra hours of sleep of ten patients under two drugs.
FIRST = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
SECOND = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]


def table_of(**losses):
    rows = [
        (label, seed, "failed" if math.isnan(loss) else "finished", loss)
        for label, values in losses.items()
        for seed, loss in enumerate(values)
    ]
    return pd.DataFrame(rows, columns=["label", "seed", "status", "val_loss"])


def summary_of(**losses):
    return summarize(table_of(**losses), list(losses), "val_loss", next(iter(losses)))


@pytest.mark.parametrize("count", [2, 3, 5, 10])
def test_intervals_match_scipy(count):
    first, second = FIRST[:count], SECOND[:count]
    row = summary_of(a=first, b=second).loc["b"]
    paired = stats.ttest_rel(second, first)
    assert row["runs"] == count
    assert row["mean"] == pytest.approx(np.mean(second))
    assert (row["low"], row["high"]) == pytest.approx(stats.ttest_1samp(second, 0).confidence_interval())
    assert (row["difference_low"], row["difference_high"]) == pytest.approx(paired.confidence_interval())
    assert row["distinguishable"] == (paired.pvalue < 0.05)


def test_pairing_finds_a_difference_that_overlapping_intervals_hide():
    summary = summary_of(a=FIRST, b=SECOND)
    assert summary.loc["b", "low"] < summary.loc["a", "high"]
    assert summary.loc["b", "difference":"difference_high"].tolist() == pytest.approx([1.58, 0.7001, 2.4599], abs=1e-4)
    assert summary["distinguishable"].tolist() == [False, True]


def test_a_failed_seed_leaves_its_pair_out_of_the_difference_only():
    summary = summary_of(a=[1.0, 2.0, 3.0, 4.0], b=[1.5, math.nan, 3.1, 4.3])
    assert summary["runs"].tolist() == [4, 3]
    assert summary.loc["a", "mean"] == 2.5
    expected = stats.ttest_rel([1.5, 3.1, 4.3], [1.0, 3.0, 4.0]).confidence_interval()
    assert summary.loc["b", "difference_low":"difference_high"].tolist() == pytest.approx(expected)


def test_one_seed_or_none_has_no_interval_and_tells_nothing_apart():
    summary = summary_of(a=[1.0], b=[9.0], c=[math.nan])
    assert summary.loc["b", "difference"] == 8
    assert summary[["low", "high", "difference_low", "difference_high"]].isna().all(axis=None)
    assert not summary["distinguishable"].any()
    assert all(map(math.isnan, interval([])))
