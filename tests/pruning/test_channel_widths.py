"""How wide channel pruning leaves each layer, and what it says about that."""

import itertools

import numpy as np
import pytest

import workbench as wb
from benchmarks import channels
from benchmarks.channels import Model, autoencoder, cnn, mlp
from tests.models import resnet8
from tests.pruning.helpers import Bench

IMAGE = (28, 28, 1)


def widths(bench):
    return [int(mask.reshape(len(mask), -1).any(axis=1).sum()) for mask in bench.masks.values()][:-1]


def pruner(model, sparsity, shape=IMAGE, **options):
    return Bench(model, shape).pruner(wb.Pruning(wb.Cubic(0, 100, sparsity), pattern="channel", **options))


@pytest.mark.parametrize("allocation", ["global", "erk"])
def test_the_last_cut_does_not_empty_a_small_layer_to_land_nearer(allocation):
    # A neuron of the first layer is 800 of the 25,760 weights: nine make 27.95%, and ten would pass 30%.
    assert widths(Bench(mlp((32, 16)), IMAGE).prune(0.3, pattern="channel", allocation=allocation)) == [23, 16]
    plan = pruner(mlp((32, 16)), 0.3, allocation=allocation)
    assert plan.start_warnings() == []
    assert plan.preview().warnings == [
        "Sparsity will reach 27.95%, a little under the target of 30.00%, since only whole channels go."
    ]


def test_a_large_miss_is_a_warning_too():
    assert "sparsity will reach 25.00%" in pruner(mlp((4,)), 0.45).start_warnings()[0]


@pytest.mark.parametrize("sparsity", [0.3, 0.6, 0.9])
def test_the_scale_of_a_layers_weights_does_not_decide_its_width(sparsity):
    plain, scaled = (Bench(autoencoder((128, 16, 128)), IMAGE) for _ in range(2))
    scaled.weights["dense_2"] *= 1e-3
    first, code, last = widths(scaled.prune(sparsity, pattern="channel"))
    assert [first, code, last] == widths(plain.prune(sparsity, pattern="channel"))
    assert code == 16
    assert abs(first - last) <= 1


@pytest.mark.parametrize(("sizes", "sparsity"), [((40, 30), 0.5), ((40, 60), 0.8), ((30, 30, 30), 0.7)], ids=str)
def test_no_widths_of_as_many_weights_are_much_better_balanced(sizes, sparsity):
    def weights(hidden):
        return sum(a * b for a, b in itertools.pairwise([50, *hidden, 10]))

    def narrowness(hidden):
        return sum(1 / width**2 for width in hidden)

    found = widths(Bench(mlp(sizes), (50,)).prune(sparsity, pattern="channel"))
    rivals = itertools.product(*(range(1, size + 1) for size in sizes))
    assert narrowness(found) <= 1.02 * min(narrowness(rival) for rival in rivals if weights(rival) <= weights(found))


@pytest.mark.parametrize(
    ("model", "sparsity", "options", "message"),
    [
        (mlp((64, 32)), 0.5, {"allocation": {"dense_2": 0.1}}, r"'dense_2' .* \d of its 32 .* 10 outputs.* default"),
        (mlp((64, 32)), 0.95, {}, r"'dense_1' .* 4 of its 64 .* lower the sparsity or set min_density"),
        (autoencoder((128, 16, 128)), 0.5, {"allocation": {"dense_2": 0.2}}, r"'dense_2' .* half of the 16"),
    ],
    ids=["allocation", "sparsity", "code layer"],
)
def test_a_bottleneck_is_named_before_training_with_a_remedy(model, sparsity, options, message):
    data = wb.Dataset(np.zeros((20, *IMAGE)), np.arange(20) % 10)
    pruning = wb.Pruning(wb.OneShot(0, sparsity), pattern="channel", **options)
    experiment = wb.Experiment(model, data, steps=wb.Steps(1, batch_size=8), pruning=pruning)
    with pytest.warns(UserWarning, match=message) as caught:
        experiment.run(progress=False)
    assert str(caught[0].message) in experiment.preview().warnings
    remedied = experiment.replace(pruning=pruning.replace(min_density=0.5))
    assert not any("bottleneck" in warning for warning in remedied.preview().warnings)


@pytest.mark.parametrize(
    ("model", "shape", "sparsity"),
    [(mlp((300, 100)), IMAGE, 0.95), (cnn((4, 8, 32)), IMAGE, 0.7), (*resnet8(), 0.9), (mlp((8,)), IMAGE, 0.25)],
    ids=["wide enough", "few filters at many places", "inside a residual", "narrow by design"],
)
def test_what_is_no_bottleneck(model, shape, sparsity):
    assert pruner(model, sparsity, shape).start_warnings() == []


@pytest.mark.slow
def test_pruning_does_at_least_as_well_as_making_the_model_narrower():
    for row in channels.compare(Model("MLP", mlp, (32, 16)), [0.3, 0.7, 0.9], seeds=2):
        assert row["pruned"] > row["narrowed"] - channels.POINTS_WORSE, row


@pytest.mark.slow
def test_an_autoencoder_keeps_its_code_and_so_its_loss():
    (row,) = channels.compare(Model("autoencoder", autoencoder, (64, 12, 64)), [0.7], seeds=1, passes=5)
    assert row["pruned widths"][1] == 12
    assert row["pruned"] < row["narrowed"]
