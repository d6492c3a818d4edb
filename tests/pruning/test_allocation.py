import numpy as np
import pytest

import workbench as wb
from tests.models import lenet
from tests.pruning.helpers import Bench
from workbench import nn
from workbench._pruning.allocation import apportion


def dense(*widths):
    return Bench(nn.Sequential([nn.Dense(width) for width in widths[1:]]), widths[:1])


def counts(bench):
    return list(bench.alive.values())


def test_erk_worked_examples():
    # Density goes as (in + out) / (in * out), so the counts go as 120 : 30 : 12.
    assert counts(dense(100, 20, 10, 2).prune(1 - 162 / 2220, allocation="erk")) == [120, 30, 12]
    # The last layer's 48 would be more than its 20 weights: it stays dense, and 628 are shared as 120 : 30.
    assert counts(dense(100, 20, 10, 2).prune(1 - 648 / 2220, allocation="erk")) == [502, 126, 20]
    # A convolution adds its kernel sizes: (8 + 3 + 3 + 4) : (10 + 32).
    bench = Bench(nn.Sequential([nn.Conv(8, 3), nn.Flatten(), nn.Dense(10)]), (4, 4, 4))
    assert counts(bench.prune(1 - 120 / 608, allocation="erk")) == [36, 84]


def test_relative_densities_are_scaled_to_the_schedule():
    assert counts(dense(10, 10, 10, 10).prune(0.8, allocation={"dense_1": 3, "dense_3": 2})) == [30, 10, 20]
    assert counts(dense(10, 10, 10).prune(0.25, allocation={"dense_1": 1e308, "dense_2": 1e-308})) == [100, 50]


def test_uniform_rounds_in_each_layer():
    assert counts(Bench(*lenet()).prune(0.9337, allocation="uniform")) == [
        size - round(0.9337 * size) for size in (235200, 30000, 1000)
    ]


def test_what_a_layer_cannot_give_comes_from_the_others():
    assert counts(dense(100, 2, 1).prune(0.9, allocation="uniform")) == [19, 1]
    bench = Bench.of([0.01, 0.02, 0.03, 0.04], [[1], [2], [3], [4]])
    assert bench.prune(0.375, min_density=0.5).lists() == [[0, 0, 1, 1], [0, 1, 1, 1]]


def test_a_layer_of_small_weights_is_held_at_its_floor_and_named():
    bench = Bench.of([0.01, 0.02], [[1], [2]])
    pruner = bench.pruner(wb.Pruning(wb.OneShot(0, 0.5)))
    assert pruner.floor_warnings(bench.alive) == []
    bench.cut(pruner, 0)
    assert bench.lists() == [[0, 1], [0, 1]]
    assert pruner.floor_warnings(bench.alive)[0].startswith("Layer 'dense_1' is held at its floor")


def test_min_density_is_not_upset_by_rounding():
    assert counts(dense(10, 10).prune(1.0, min_density=0.07)) == [7]  # 0.07 * 100 is a little over 7


def test_excluded_layers_stay_dense_and_do_not_count():
    assert counts(dense(10, 10, 10).prune(0.9, exclude=["dense_1"])) == [100, 10]


@pytest.mark.parametrize(("allocation", "expected"), [("erk", [10, 90]), ("uniform", [10, 50])])
def test_weights_pruned_before_the_run_count(allocation, expected):
    bench = dense(10, 10, 10)
    bench.masks["dense_1"][1:] = False
    assert counts(bench.prune(0.5, allocation=allocation)) == expected


@pytest.mark.parametrize("seed", range(30))
def test_apportion_equals_handing_out_one_at_a_time(seed):
    rng = np.random.default_rng(seed)
    layers = rng.integers(1, 8)
    shares = rng.integers(1, 4, layers) * rng.choice([1 / 3, 1.0, 40.0], layers)
    least = rng.integers(0, 5, layers)
    most = least + rng.integers(0, 40, layers)
    expected = [least.tolist()]
    while sum(expected[-1]) < most.sum():
        last = expected[-1]
        _, layer = min(((last[i] + 0.5) / shares[i], i) for i in range(layers) if last[i] < most[i])
        expected.append([count + (i == layer) for i, count in enumerate(last)])
    assert apportion(np.arange(least.sum(), most.sum() + 1), shares, least, most).tolist() == expected
