import numpy as np
import pytest

import workbench as wb
from tests.models import ds_cnn, resnet8, small_cnn
from tests.pruning.helpers import Bench
from workbench import nn

Buffer = wb.Buffer


def test_a_blocks_score_is_the_mean_so_a_ragged_block_competes_fairly():
    assert Bench.of([2, 2, 3, 3, 2.5]).prune(0.4, pattern=wb.Block(1, 2)).lists() == [[0, 0, 1, 1, 1]]
    assert Bench.of([1] * 6).prune(0.5, pattern=wb.Block(1, 2)).lists() == [[1, 1, 1, 1, 0, 0]]


def test_only_the_final_cut_turns_to_smaller_blocks():
    bench = Bench.of([1, 1, 1, 2, 2, 2, 9])
    pruner = bench.pruner(wb.Pruning(wb.Linear(0, 3, 3 / 7), pattern=wb.Block(1, 3)))
    for step in range(4):
        bench.cut(pruner, step)
    assert bench.lists() == [[0, 0, 0, 1, 1, 1, 1]]
    assert Bench.of([1, 1, 1, 2, 2, 2, 9]).prune(4 / 7, pattern=wb.Block(1, 3)).lists() == [[0, 0, 0, 1, 1, 1, 0]]


def test_a_block_larger_than_the_layer_is_the_layer():
    assert Bench.of([1, 2]).prune(0.9, pattern=wb.Block(10**12, 10**12)).lists() == [[1, 1]]


def test_nm_ramps_by_score_and_stops_at_its_pattern():
    weights = [1, 2, 3, 4, 50, 60, 70, 80, 5, 6, 7]
    assert Bench.of(weights).prune(3 / 11, pattern=wb.NM()).lists() == [[0, 0, 1, 1, 1, 1, 1, 1, 0, 1, 1]]
    assert Bench.of(weights).prune(0.9, pattern=wb.NM()).lists() == [[0, 0, 1, 1, 0, 0, 1, 1, 0, 1, 1]]


@pytest.mark.parametrize(("keep", "of"), [(1, 2), (2, 4), (3, 8), (5, 20), (7, 10**12)])
def test_nm_equals_a_sort_of_each_group(keep, of):
    weights = np.random.default_rng(of).integers(1, 5, (6, 43))
    expected = np.zeros(weights.shape, int)
    for row, kept in zip(weights, expected, strict=True):
        for start in range(0, 43, of):
            kept[sorted(range(start, min(start + of, 43)), key=lambda column: -row[column])[:keep]] = 1
    assert Bench.of(weights).prune(1.0, pattern=wb.NM(keep, of)).lists() == [expected.ravel().tolist()]


def test_a_neuron_goes_with_its_bias_its_norm_and_its_readers():
    bench = Bench(nn.Sequential([nn.Dense(3), nn.BatchNorm(), nn.Sigmoid(), nn.Dense(2)]), (2,))
    bench.weights["dense_1"][:] = [[3, 3], [-1, 4], [9, 0]]
    bench.params["batch_norm_1"][Buffer.BIAS][:] = 1
    assert bench.prune(0.5, pattern="channel").lists() == [[1, 1, 0, 0, 1, 1], [1, 0, 1, 1, 0, 1]]
    for name, key in [("dense_1", Buffer.BIAS), ("batch_norm_1", Buffer.WEIGHTS), ("batch_norm_1", Buffer.BIAS)]:
        assert (bench.params[name][key] != 0).tolist() == [True, False, True]
    assert bench.params["dense_2"][Buffer.BIAS].all()


def living(bench, name):
    mask = bench.masks[name]
    return mask.reshape(len(mask), -1).any(axis=1)


def test_a_filter_goes_with_every_flattened_position():
    bench = Bench(*small_cnn()).prune(0.5, pattern="channel", allocation="uniform")
    assert [mask.mean() for mask in bench.masks.values()] == [0.5] * 4
    bench.prune(0.9, pattern="channel", allocation={"conv_1": 5})
    assert not living(bench, "conv_2").all()
    read = bench.masks["dense_1"].any(axis=0).reshape(49, 32)
    assert (read == living(bench, "conv_2")).all()


def test_tied_channels_go_together():
    bench = Bench(*resnet8()).prune(0.7, pattern="channel", allocation="uniform")
    for first, second in [("conv_1", "conv_3"), ("conv_5", "conv_6"), ("conv_8", "conv_9")]:
        assert not living(bench, first).all()
        assert (living(bench, first) == living(bench, second)).all()
    bench = Bench(*ds_cnn()).prune(0.7, pattern="channel", allocation="uniform")
    assert not living(bench, "conv_1").all()
    for number in (1, 3, 5, 7):
        assert (living(bench, f"conv_{number}") == living(bench, f"conv_{number + 1}")).all()


def test_channels_that_an_excluded_layer_reads_or_makes_stay():
    bench = Bench(*small_cnn()).prune(0.95, pattern="channel", exclude=["conv_2"])
    assert bench.masks["conv_1"].all()
    assert bench.masks["conv_2"].all()
    assert bench.masks["dense_1"].any(axis=0).all()
    assert living(bench, "dense_1").sum() == 7


def test_frequent_small_cuts_still_take_the_weakest_channels_not_the_cheapest():
    bench = Bench(nn.Sequential([nn.Dense(8), nn.Dense(8), nn.Dense(2)]), (92,))
    bench.weights["dense_2"] *= 100
    pruner = bench.pruner(wb.Pruning(wb.Linear(0, 200, 400 / 816), pattern="channel"))
    for step in pruner.steps:
        bench.cut(pruner, step)
    assert (living(bench, "dense_1").sum(), living(bench, "dense_2").sum()) == (4, 8)


@pytest.mark.parametrize(("pattern", "allocation"), [("channel", {"dense_1": 1e-3}), (wb.Block(1, 10), "global")])
def test_a_layer_down_to_one_group_is_named(pattern, allocation):
    bench = Bench(nn.Sequential([nn.Dense(10), nn.Dense(10), nn.Dense(10)]), (10,))
    bench.weights["dense_1"] *= 1e-3
    pruner = bench.pruner(wb.Pruning(wb.OneShot(0, 0.65), pattern=pattern, allocation=allocation))
    bench.cut(pruner, 0)
    assert bench.alive["dense_1"] == 10
    assert "'dense_1' is held at its floor of one" in pruner.floor_warnings(bench.alive)[0]
