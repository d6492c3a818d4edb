import numpy as np
import pytest

import workbench as wb
from tests.studies import small
from workbench import nn
from workbench._pruning.schedules import with_final_sparsity


@pytest.fixture(scope="module")
def curve():
    return wb.frontier(
        small.experiment(pruning=small.cubic(allocation="uniform")), [0.5, 0, np.float32(0.9), 0.975], progress=False
    )


def test_labels_and_sparsities(curve):
    summary = curve.summary(metric="sparsity")
    assert list(summary.index) == ["dense", "50%", "90%", "97.5%"]
    assert summary["mean"].tolist() == pytest.approx([0, 0.5, 0.9, 0.975], abs=1 / 360)
    assert curve.runs["90%", 1].experiment.pruning == small.cubic(0.9, allocation="uniform")


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (
            wb.Linear(1, 9, 0.8, initial_sparsity=0.6, frequency=2),
            wb.Linear(1, 9, 0.4, initial_sparsity=0.3, frequency=2),
        ),
        (wb.Polynomial(1, 9, 0.8, power=2), wb.Polynomial(1, 9, 0.4, power=2)),
        (wb.Iterative(1, 9, 0.8, rounds=3), wb.Iterative(1, 9, 0.4, rounds=3)),
        (wb.OneShot(3, 0), wb.OneShot(3, 0.4)),
        (wb.Piecewise({1: 0, 2: 0.6, 5: 0.8}), wb.Piecewise({1: 0, 2: 0.3, 5: 0.4})),
    ],
)
def test_every_kind_of_schedule_scales(schedule, expected):
    assert with_final_sparsity(schedule, 0.4) == expected


@pytest.mark.parametrize(("metric", "sign"), [("val_accuracy", -1), ("val_loss", 1)])
def test_sparsest_turns_at_each_labels_own_cost(curve, metric, sign):
    means = curve.table.groupby("label")[metric].mean()
    cost = sign * (means - means["dense"])
    assert cost["97.5%"] > cost["90%"] > max(cost["50%"], 0)
    for label, next_best in (("97.5%", "90%"), ("90%", "50%")):
        assert curve.sparsest(within=cost[label], metric=metric) == label
        assert curve.sparsest(within=cost[label] - 1e-6, metric=metric) == next_best


def test_regression_has_no_accuracy():
    x = np.random.default_rng(0).normal(size=(200, 12))
    experiment = small.experiment(model=nn.Sequential([nn.Dense(1)]), data=wb.Dataset(x, x[:, 0]))
    curve = wb.frontier(experiment, [0.5], progress=False)
    with pytest.raises(ValueError, match="no meaning for regression: use metric='val_loss'"):
        curve.sparsest(within=0.01)
    assert curve.sparsest(within=10, metric="val_loss") == "50%"


@pytest.mark.parametrize(
    ("sparsities", "error", "words"),
    [([90], ValueError, r"write 0\.9"), ([], ValueError, "at least one"), (0.9, TypeError, "list of fractions")],
)
def test_bad_sparsities(sparsities, error, words):
    with pytest.raises(error, match=words):
        wb.frontier(small.experiment(), sparsities)


def test_a_dense_experiment_has_no_schedule_to_scale():
    with pytest.raises(ValueError, match="scales its schedule"):
        wb.frontier(small.experiment(pruning=None), [0.9])
