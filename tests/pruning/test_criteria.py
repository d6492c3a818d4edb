from types import SimpleNamespace

import numpy as np
import pytest

import workbench as wb
from tests.models import small_cnn
from tests.pruning.helpers import Bench
from workbench import nn
from workbench._pruning.criteria import ScoredLayer, live_scores


def scores(criterion, weights, **probe):
    weights = np.array(weights, np.float32)
    layer = ScoredLayer("a", 0, weights, np.ones(weights.shape, bool), {"a": SimpleNamespace(**probe)}, (0, 0))
    return live_scores(criterion, layer).reshape(weights.shape)


def test_of_equal_weights_the_last_go():
    assert Bench.of([1, 1, 1, 1]).prune(0.5).lists() == [[1, 1, 0, 0]]
    assert Bench.of([1, 1, 1], [[1], [1], [1]]).prune(1 / 3).lists() == [[1, 1, 1], [1, 0, 0]]


def test_magnitude_ignores_the_sign():
    assert Bench.of([-9, 0.1]).prune(0.5).lists() == [[1, 0]]


@pytest.mark.parametrize("allocation", ["global", "uniform"])
@pytest.mark.parametrize("sparsity", [0.1, 0.5, 0.873])
def test_magnitude_masks_equal_pytorchs(allocation, sparsity):
    torch = pytest.importorskip("torch")
    from torch.nn.utils import prune

    bench = Bench(*small_cnn())
    count = sum(weights.size for weights in bench.weights.values())
    distinct = (bench.rng.permutation(count) + 1) * bench.rng.choice([-1, 1], count)
    modules = []
    for weights in bench.weights.values():
        weights.flat, distinct = distinct[: weights.size], distinct[weights.size :]
        modules.append(torch.nn.Module())
        modules[-1].weight = torch.nn.Parameter(torch.tensor(weights))
    if allocation == "global":
        prune.global_unstructured([(module, "weight") for module in modules], prune.L1Unstructured, amount=sparsity)
    else:
        for module in modules:
            prune.l1_unstructured(module, "weight", sparsity)
    bench.prune(sparsity, allocation=allocation)
    for mask, module in zip(bench.masks.values(), modules, strict=True):
        np.testing.assert_array_equal(mask, module.weight_mask.numpy() == 1)


def test_lamp_worked_example():
    assert scores("lamp", [2, -3, 1]) == pytest.approx([4 / 13, 1, 1 / 14])
    assert scores("lamp", [2, 2, 0]) == pytest.approx([1, 1 / 2, 0])
    assert scores("lamp", [0, 0]).tolist() == [0, 0]
    # Scores 1/14, 4/13, 1 and 1/101, 1: the 10 goes first, though it is larger than all of the first layer.
    assert Bench.of([1, 2, 3], [[10], [100]]).prune(0.4, criterion="lamp").lists() == [[0, 1, 1], [0, 1]]


def test_taylor_is_weight_times_gradient():
    assert scores("taylor", [2, -3], gradients=np.array([-5.0, 0.5])).tolist() == [10, 1.5]


def test_wanda_worked_example():
    inputs = np.array([[3.0, 0.0], [4.0, -2.0]])
    assert scores("wanda", [[1, -2], [3, 4]], inputs=inputs).tolist() == [[5, 4], [15, 8]]


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_wanda_of_a_convolution_uses_the_channel_that_each_weight_reads(groups):
    rng = np.random.default_rng(0)
    weights, inputs = rng.normal(size=(12, 3, 6 // groups)), rng.normal(size=(4, 5, 6))
    expected = np.empty_like(weights)
    for out, tap, column in np.ndindex(weights.shape):
        channel = out // (12 // groups) * (6 // groups) + column
        expected[out, tap, column] = abs(weights[out, tap, column]) * np.linalg.norm(inputs[..., channel])
    np.testing.assert_allclose(scores("wanda", weights, inputs=inputs), expected, rtol=1e-6)


def test_random_depends_on_seed_step_and_layer_alone():
    def masks(step, seed, weights_seed=0):
        bench = Bench(nn.Sequential([nn.Dense(9), nn.Dense(9)]), (9,), weights_seed)
        bench.cut(bench.pruner(wb.Pruning(wb.OneShot(step, 0.5), criterion="random"), seed=seed), step)
        return bench.lists()

    assert masks(1, 0) == masks(1, 0, weights_seed=5)
    assert masks(2, 0) != masks(1, 0) != masks(1, 1)
    assert masks(1, 0)[0] != masks(1, 0)[1]


def test_a_users_function_cannot_change_what_it_sees():
    def criterion(layer):
        for array in (layer.weights, layer.mask, layer.gradients, layer.inputs):
            with pytest.raises(ValueError, match="read-only"):
                array[...] = 0
        with pytest.raises(AttributeError):
            layer.step = 1
        return (-np.abs(layer.weights)).tolist()

    assert Bench.of([1, 2, 3, 4]).prune(0.5, criterion=criterion).lists() == [[1, 1, 0, 0]]


@pytest.mark.parametrize("pattern", ["unstructured", wb.Block(1, 2), wb.NM(1, 2)], ids=repr)
def test_infinite_scores_rank_and_never_revive_a_weight(pattern):
    bench = Bench.of([1] * 6)
    bench.masks["dense_1"][0, 0] = False
    given = np.array([[np.nan, -np.inf, np.inf, -np.inf, 1, 2]])
    [mask] = bench.prune(0.5, criterion=lambda layer: given, pattern=pattern).lists()
    expected = {"unstructured": [0, 0, 1, 0, 1, 1], wb.Block(1, 2): [0, 0, 1, 1, 1, 1], wb.NM(1, 2): [0, 1, 1, 0, 0, 1]}
    assert mask == expected[pattern]


@pytest.mark.parametrize(
    ("criterion", "message"),
    [
        (lambda layer: layer.weights * np.nan, "NaN score to 2 of the 2"),
        (lambda layer: layer.weights.T, r"shape \(1, 2\), not \(2, 1\)"),
        (lambda layer: None, "real numbers, not this NoneType"),
        (lambda layer: [[1], [1, 2]], "real numbers, not this list"),
        (lambda layer: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_faulty_function_is_reported_with_step_and_layer(criterion, message):
    bench = Bench.of([1, 2])
    with pytest.raises(ValueError, match=f"at step 7, layer 'dense_1': criterion <lambda> .*{message}"):
        bench.cut(bench.pruner(wb.Pruning(wb.OneShot(7, 0.5), criterion=criterion)), 7)


@pytest.mark.parametrize("criterion", ["magnitude", "lamp", "taylor", "wanda"])
def test_a_nan_weight_is_reported_with_step_and_layer(criterion):
    with pytest.raises(ValueError, match=r"at step 0, layer 'dense_2'.*NaN"):
        Bench.of([1, 2], [[np.nan], [1]]).prune(0.5, criterion=criterion)
