"""How two variants are compared in words."""

import numpy as np
import pytest
from scipy import stats

import workbench as wb
from tests.studies import small
from tests.studies.test_statistics import FIRST, SECOND
from workbench import optim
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


def test_students_example():
    assert (
        said(SECOND, FIRST) == "b is worse than a (val_loss +1.58, 95% interval +0.7 to +2.46; worse on 9 of 10 seeds)."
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
        (BASE, BASE, "b has the same val_loss as a on all 5 seeds."),
        ([5.0], BASE, "takes at least 2 seeds"),
        (
            [0.5, 0.5, None, 0.5, 0.5],
            BASE,
            "b is worse than a: of 5 seeds, it diverged on 1 (on the other 4, val_loss -",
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
