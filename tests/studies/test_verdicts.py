"""How two variants are compared in words."""

import threading

import numpy as np
import pytest
from scipy import stats

import workbench as wb
from tests.studies import small
from tests.studies.test_statistics import FIRST, SECOND
from workbench import optim
from workbench._studies.sweep import comparison_of
from workbench._studies.verdicts import compare_in_words

BASE = [1.0, 1.1, 0.9, 1.2, 1.0]


def said(ours, theirs=BASE, metric="val_loss"):
    return compare_in_words(("b", "a"), dict(enumerate(ours)), dict(enumerate(theirs)), metric)


def test_a_run_that_is_many_times_worse_on_every_seed_is_worse_however_wide_the_interval():
    ours = [4.0, 4.4, 3.6, 4.8, 20.0]
    assert stats.ttest_rel(ours, BASE).pvalue > 0.05
    assert said(ours).startswith("b is worse than a")
    assert said(ours).endswith("worse on all 5 seeds).")
    assert said(BASE, ours).endswith("better on all 5 seeds).")
    assert said([4.0, 6.0, 9.0]).startswith("b is worse than a")
    low, high = np.exp(stats.ttest_rel(np.log(ours), np.log(BASE)).confidence_interval())
    assert f"(validation loss 5.52 times as high, 95% interval {low:.2f} to {high:.1f};" in said(ours)


def test_a_lead_whose_intervals_include_equality_is_never_stated_as_a_fact():
    ours = [1.001, 1.101, 0.901, 1.201, 2.0]
    assert min(stats.ttest_rel(ours, BASE).pvalue, stats.ttest_rel(np.log(ours), np.log(BASE)).pvalue) > 0.05
    assert said(ours).startswith("b is probably worse than a (validation loss +0.201, 95% interval -0.354 to")


def test_scores_have_the_names_and_units_of_the_tables():
    assert said([0.9521, 0.9532, 0.9541], [0.95, 0.951, 0.952], "val_accuracy") == (
        "b is better than a (validation accuracy +0.21 points, 95% interval +0.20 to +0.23; better on all 3 seeds)."
    )
    assert "(test MAE +12,700, 95% interval +12,452 to +12,948;" in said(
        [32_600, 32_700, 32_800], [2e4] * 3, "test_mae"
    )


def test_a_variant_that_never_ran_gets_no_verdict():
    variants = {"short": small.experiment(), "endless": small.endless()}
    ended = threading.Event()
    result = wb.sweep(small.experiment(), variants, seeds=1, progress=lambda report: ended.set(), background=True)
    assert ended.wait(120)
    assert repr(result).endswith("'endless' has no result yet.")
    result.stop()
    assert repr(result.wait()).endswith("'endless' has no result: none of its runs got to the end.")
    assert comparison_of(result, "short", "endless", "val_loss").endswith("since 'endless' has no result.")
    assert result.plot(x="label").axes[0].get_title("left").endswith("no result: endless")


def test_students_example():
    assert (
        said(SECOND, FIRST)
        == "b is worse than a (validation loss +1.58, 95% interval +0.700 to +2.46; worse on 9 of 10 seeds)."
    )
    assert said(SECOND, FIRST, "test_r2").startswith("b is better than a")


def test_within_is_the_far_end_of_the_interval():
    ours, theirs = [0.951, 0.948, 0.953], [0.95, 0.951, 0.952]
    reach = np.abs(stats.ttest_rel(ours, theirs).confidence_interval()).max()
    assert 0.006 < reach < 0.0061
    assert said(ours, theirs, "val_accuracy").startswith("b is within 0.61 points of a")


@pytest.mark.parametrize(
    ("ours", "theirs", "words"),
    [
        ([2.0, 0.5, 1.5, 0.7, 1.0], BASE, "too noisy to say"),
        ([1.01, 2.0], BASE, "worse on all 2 seeds, which are too few to rule out luck"),
        (BASE, BASE, "b has the same validation loss as a on all 5 seeds."),
        ([5.0], BASE, "b has only 1 seed in common with a (validation loss +4.00), and a verdict takes 2."),
        ([], BASE, "there is no seed on which both have a validation loss"),
        (
            [0.5, 0.5, None, 0.5, 0.5],
            BASE,
            "b is worse than a: of 5 seeds, it diverged on 1 (on the other 4, validation loss -",
        ),
        ([None] * 5, BASE, "b is worse than a: of 5 seeds, it diverged on 5."),
        (BASE, [None, 1.0], "b is better than a: of 2 seeds, a diverged on 1."),
        ([None, 1.0], [1.0, None], "too noisy to say: of 2 seeds, it diverged on 1 and a diverged on 1."),
    ],
)
def test_the_other_cases(ours, theirs, words):
    assert words in said(ours, theirs)


def test_a_sweep_holds_a_diverged_seed_against_its_variant_in_words_and_in_its_plot():
    def shaky(seed):
        return small.experiment(optimizer=optim.SGD(1e30)) if seed == 1 else small.experiment()

    result = wb.sweep(small.experiment(), {"steady": small.cubic(), "shaky": shaky}, progress=False)
    assert "'shaky' is worse than 'steady': of 3 seeds, it diverged on 1" in repr(result)
    assert result.plot(x="label").axes[0].get_title("left").endswith("failed runs, left out: 1 of shaky")
