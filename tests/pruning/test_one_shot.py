"""`prune` against plain least squares, and against the plain cut."""

import functools
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests import graphs, models
from tests.files import released_ce7cca6
from tests.training import cases, tasks
from workbench import Buffer, nn, optim
from workbench._ops.linear import ConvTranspose
from workbench._pruning import refit

W, MASK, BIAS = Buffer.WEIGHTS, Buffer.MASK, Buffer.BIAS
pytestmark = pytest.mark.filterwarnings("ignore:(Layer .* (floor|bottleneck)|The target of)")


def related(shape, count=2000, seed=0):
    """Samples whose values say much about each other, as real ones do."""
    size = int(np.prod(shape))
    mixing, rng = np.random.default_rng(0).normal(size=(max(2, size // 6), size)), np.random.default_rng(seed + 1)
    x = rng.normal(size=(count, len(mixing))) @ mixing / len(mixing) ** 0.5 + 0.1 * rng.normal(size=(count, size)) + 0.5
    return x.reshape(count, *shape).astype(np.float32)


def error(pruned, network):
    x = related(network._graph.input_shape, 300, seed=1)
    return np.mean((pruned.predict(x) - network.predict(x)) ** 2)


def masks(network):
    return {name: store[MASK].tolist() for name, store in network.params.items() if MASK in store}


@functools.cache
def lenet():
    whole = wb.Experiment(
        models.lenet()[0], wb.datasets.fashion_mnist(), steps=wb.Steps(10), optimizer=optim.AdamW(optim.Cosine(3e-3))
    )
    return whole.run(progress=False).network, whole.data


@pytest.mark.slow
def test_a_repair_keeps_the_mlps_accuracy_and_the_surgeon_does_so_at_95_percent():
    network, data = lenet()

    def lost(sparsity, **options):
        pruned = wb.prune(network, sparsity, **options)
        assert pruned.sparsity == pytest.approx(sparsity)
        assert (
            sum(np.count_nonzero(it[W]) for it in pruned.params.values() if MASK in it) <= (1.0001 - sparsity) * 266_200
        )
        return 100 * (network.evaluate(*data.validation) - pruned.evaluate(*data.validation))["accuracy"]

    assert lost(0.8, data=data) <= 0.5 < 10 < lost(0.8)
    assert lost(0.9, data=data.train[0]) <= 2
    assert lost(0.95, data=data, criterion="obs") <= 1.5 < 5 < lost(0.95, data=data)
    assert lost(0.9, data=data.train[0][:20]) < lost(0.9) / 2


def test_each_layer_is_the_least_squares_fit_from_the_pruned_inputs_to_the_original_outputs():
    network, x = nn.Sequential([nn.Dense(12), nn.Tanh(), nn.Dense(4)]).build((10,)), related((10,), 4000)
    x += np.random.default_rng(5).normal(size=x.shape).astype(np.float32) / 2
    pruned, ours, theirs = wb.prune(network, 0.5, data=x), x, x
    for name in ("dense_1", "dense_2"):
        before, after = network.params[name], pruned.params[name]
        theirs, outputs = theirs @ before[W].T + before[BIAS], ours @ after[W].T + after[BIAS]
        for row, live in enumerate(after[MASK]):
            design = np.column_stack([ours[:, live], np.ones(len(x))])
            best = design @ np.linalg.lstsq(design, theirs[:, row], rcond=None)[0]
            assert (
                np.mean((outputs[:, row] - theirs[:, row]) ** 2) < 1.01 * np.mean((best - theirs[:, row]) ** 2) + 1e-5
            )
        ours, theirs = np.tanh(outputs), np.tanh(theirs)


MODELS = {
    "convolutions": [
        nn.Conv(12, 3, stride=2, padding="same"),
        nn.ReLU(),
        nn.Conv(8, 2, dilation=2),
        nn.Flatten(),
        nn.Dense(4),
    ],
    "groups": [
        nn.Conv(8, 1, bias=False),
        nn.Conv(16, 3, groups=8, padding=1),
        nn.Conv(8, 3, groups=2),
        nn.Tanh(),
        nn.Conv(2, 1),
    ],
    "transposed": [nn.Conv(12, 1), nn.ReLU(), ConvTranspose(8, 3, stride=2, padding=1), nn.Conv(2, 1)],
    "branches": [
        nn.Conv(8, 3, padding=1, bias=False),
        nn.BatchNorm(),
        nn.Residual([nn.ReLU(), nn.Conv(8, 3, padding=1, bias=False), nn.BatchNorm()]),
        nn.Concat([[], [nn.Conv(8, 1), nn.Dropout(0.5)]]),
        nn.Gate([nn.AdaptiveAvgPool(1), nn.Flatten(), nn.Dense(16), nn.Sigmoid()]),
        nn.Flatten(channels_first=True),
        nn.Dense(4),
    ],
}


def built(name):
    return graphs.network_of(nn.Sequential(MODELS[name]).build((6, 5, 4))._graph)


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["unstructured", "channel", wb.Block(2, 2), wb.NM()], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_the_repair_helps_with_every_pattern_through_any_graph(name, pattern):
    network, x = built(name), related((6, 5, 4), 400)
    before = network.predict(x)
    cut, repaired, chosen = (
        wb.prune(network, 0.5, pattern=pattern, data=x, **options)
        for options in ({"repair": False}, {}, {"criterion": "obs"})
    )
    assert masks(repaired) == masks(cut)
    assert max(error(repaired, network), error(chosen, network)) < 0.7 * error(cut, network)
    assert all(not it[W][~it[MASK]].any() for it in repaired.params.values() if MASK in it)
    np.testing.assert_array_equal(network.predict(x), before)
    if pattern == "channel":
        assert repaired.compact().summary()["weights"].sum() == cut.compact().summary()["weights"].sum()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"criterion": "lamp", "min_density": 0.3},
        {"allocation": "erk", "exclude": ["dense_2"]},
        {"pattern": "channel", "multiple_of": 4},
    ],
    ids=str,
)
def test_the_cut_is_the_one_that_a_run_makes(options):
    run = tasks.trained("scaled")
    cutting = run.experiment.replace(
        model=run.network, pruning=wb.Pruning(wb.OneShot(0, 0.6), **options), optimizer=optim.SGD(0)
    )
    expected, pruned = cutting.run(progress=False).network, wb.prune(run.network, 0.6, **options)
    np.testing.assert_array_equal(pruned.predict(tasks.X), expected.predict(tasks.X))
    assert pruned.evaluate(*run.experiment.data.validation).equals(expected.evaluate(*run.experiment.data.validation))


def test_the_next_layer_takes_over_a_channel_that_another_repeats():
    network = nn.Sequential([nn.Dense(3), nn.ReLU(), nn.Dense(2)]).build((8,))
    first = network.params["dense_1"]
    first[W][2], first[BIAS][2] = first[W][0] / 3, first[BIAS][0] / 3
    cut, repaired = (wb.prune(network, 0.34, pattern="channel", data=it) for it in (None, related((8,))))
    assert repaired.compact().summary()["output_shape"].iloc[0] == (2,)
    assert not repaired.params["dense_1"][BIAS][2]
    assert error(repaired, network) < error(cut, network) / 50


def test_a_batch_norm_gives_its_outputs_their_mean_and_spread_again_and_an_excluded_layer_stays():
    network = nn.Sequential([nn.Conv(6, 3, bias=False), nn.ReLU(), nn.Conv(4, 1), nn.BatchNorm()]).build((8, 3))
    x = related((8, 3))
    for _ in range(80):
        network.forward(x)
    cut, repaired = (wb.prune(network, 0.7, exclude=["conv_2"], data=it) for it in (None, x))
    np.testing.assert_allclose(repaired.predict(x).mean(axis=(0, 1)), 0, atol=0.03)
    np.testing.assert_allclose(repaired.predict(x).std(axis=(0, 1)), 1, atol=0.03)
    assert np.abs(cut.predict(x).std(axis=(0, 1)) - 1).max() > 0.2
    np.testing.assert_array_equal(repaired.params["conv_2"][W], network.params["conv_2"][W])


@pytest.mark.parametrize("x", [related((6, 5, 4), 3), np.zeros((500, 6, 5, 4)), related((6, 5, 4), 1).repeat(99, 0)])
def test_too_few_distinct_samples_leave_the_plain_cut(x):
    network = built("branches")
    with pytest.warns(UserWarning, match=r"The cut is not repaired: data has \d distinct sample"):
        assert error(wb.prune(network, 0.6, data=x), network) == error(wb.prune(network, 0.6), network)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The cut is not repaired")
@pytest.mark.parametrize("name", MODELS)
def test_few_samples_or_constant_inputs_are_no_worse_than_the_plain_cut(name):
    network = built(name)
    for sparsity, count in ((0.1, 16), (0.5, 20), (0.8, 40)):
        x = related((6, 5, 4), count)
        assert error(wb.prune(network, sparsity, data=x), network) <= error(wb.prune(network, sparsity), network)
    x[..., :2] = 3
    cut, repaired = (wb.prune(network, 0.5, data=it).predict(x) - network.predict(x) for it in (None, x))
    assert np.square(repaired).mean() < np.square(cut).mean()


def test_a_refit_that_does_worse_on_held_out_samples_is_dropped(monkeypatch):
    monkeypatch.setattr(refit.Moments, "fitted", lambda self, mask: (9 * mask.astype(np.float32), np.zeros(len(mask))))
    network = built("convolutions")
    with pytest.warns(UserWarning, match="a refit did worse"):
        assert error(wb.prune(network, 0.5, data=related((6, 5, 4), 50)), network) == error(
            wb.prune(network, 0.5), network
        )


def test_a_layer_too_wide_is_named_and_the_others_are_repaired():
    network, x = nn.Sequential([nn.Dense(8), nn.Dense(2)]).build((5000,)), np.tile(related((20,), 100), 250)
    with pytest.warns(UserWarning, match="Cut without repair, for having over 4,608 inputs to an output: 'dense_1'"):
        repaired = wb.prune(network, 0.5, data=x, allocation="uniform")
    cut = wb.prune(network, 0.5, allocation="uniform")
    assert [np.array_equal(repaired.params[it][W], cut.params[it][W]) for it in ("dense_1", "dense_2")] == [True, False]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_samples():
    network, peaks = nn.Sequential([nn.Dense(8), nn.Dense(2)]).build((60,)), []
    for count in (100, 10_000, 200_000):
        x = np.random.default_rng(0).random((count, 60))
        tracemalloc.start()
        wb.prune(network, 0.5, data=x)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


def test_only_a_criterion_that_reads_gradients_needs_labels():
    run = tasks.trained("classes")
    network, data = run.network, run.experiment.data
    assert wb.prune(network, 0.5, data=tasks.X, criterion="wanda").sparsity == 0.5
    assert wb.prune(network, 0.5, criterion=lambda layer: -layer.weights).sparsity == 0.5
    by_taylor = wb.prune(network, 0.5, data=data, criterion="taylor")
    assert masks(by_taylor) != masks(wb.prune(network, 0.5))
    assert by_taylor.classes.tolist() == ["a", "b", "c"]
    for options, message in (
        ({"criterion": "taylor", "data": tasks.X}, "needs labels: data must be a Dataset"),
        ({"criterion": "wanda"}, "needs data"),
        ({"criterion": "obs"}, "needs data"),
        ({"criterion": "obs", "data": data, "repair": False}, "needs repair=True"),
        ({"data": tasks.X[:, :5]}, r"at least one sample of shape \(6,\)"),
        ({"data": tasks.X[:0]}, "at least one sample"),
        ({"data": np.full((20, 6), np.nan)}, "must be finite"),
    ):
        with pytest.raises(ValueError, match=message):
            wb.prune(network, 0.5, **options)
    with pytest.raises(TypeError, match="pass x alone"):
        wb.prune(network, 0.5, data=data.train)
    with pytest.raises(TypeError, match=r"must be a Network, such as run\.network"):
        wb.prune(run, 0.5)


def test_a_tables_raw_rows_serve_as_data():
    frame = pd.DataFrame(tasks.X, columns=[*"abcdef"]).assign(y=tasks.LABELS["classes"])
    network = tasks.trained("classes", data=wb.Dataset.from_frame(frame, "y")).network
    by_frame, by_array = (wb.prune(network, 0.6, data=it) for it in (frame, network.encoder(frame)))
    np.testing.assert_array_equal(by_frame.predict(frame), by_array.predict(frame))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"pattern": "channel"}, {"criterion": "obs"}], ids=str)
def test_a_module_is_pruned_as_its_network_is(options):
    from tests.engines.torch import modules

    module, x = modules.seeded(modules.Convolving), related((8, 2), 300)
    module.conv.bias = modules.nn.Parameter(modules.torch.zeros(8))
    ours = wb.prune(modules.model_of(module), 0.5, data=x, **options)
    expected = wb.prune(wb.interop.from_torch(module, (8, 2)), 0.5, data=x, **options)
    assert type(ours) is modules.Convolving
    np.testing.assert_allclose(wb.interop.from_torch(ours, (8, 2)).predict(x), expected.predict(x), atol=2e-3)


def test_attention_and_recurrent_layers_are_repaired_and_tied_ones_named():
    from tests.engines.torch import modules

    module, x = modules.seeded(modules.Sequences).eval(), cases.signals().train[0]
    cut, repaired = (wb.prune(modules.model_of(module), 0.5, allocation="uniform", data=it) for it in (None, x))
    errors = [(it(batch := modules.torch.tensor(x)) - module(batch)).square().mean() for it in (cut, repaired)]
    assert errors[1] < errors[0] / 5
    assert modules.zeros(cut) == modules.zeros(repaired)
    tied = wb.interop.TorchModel(modules.seeded(modules.Tied), channels_first=False, input_dtype=modules.torch.int64)
    with pytest.warns(UserWarning, match="no plain product that is used once: 'embed', 'mix'"):
        wb.prune(tied, 0.5, allocation="uniform", data=modules.tokens())
    assert wb.prune(tied, 0.5, criterion="wanda", repair=False, data=modules.tokens()).mix.weight.count_nonzero() < 36


def test_samples_are_read_as_the_network_reads_them():
    def trained(experiment):
        return experiment.replace(pruning=None).run(progress=False).network

    def bits(network, data):
        return cases.bits(wb.prune(network, 0.5, data=data))

    network, x = trained(released_ce7cca6.images()), released_ce7cca6.pixels()
    assert bits(network, x.astype(np.int64)) == bits(network, x) != bits(network, None)
    network, rows = trained(released_ce7cca6.table()), released_ce7cca6.rows()
    with_another_encoding = wb.Dataset.from_frame(rows[60:], "result", validation=rows[:20])
    assert bits(network, with_another_encoding) == bits(network, rows[60:].drop(columns="result"))
