"""Int8 keeps a model's answers where one range for each layer would not, or says that it does not."""

import numpy as np
import pytest

import workbench as wb
from tests.device.building import on_host
from tests.graphs import graph_from, network_of, through_onnx
from workbench import Buffer, nn, optim
from workbench._network.network import quantize_quietly
from workbench._network.quantized import warnings_of
from workbench._ops.merge import Add, Join, Multiply
from workbench._ops.norm import Scale
from workbench._ops.softmax import Softmax
from workbench._quant.sampling import MOST_SAMPLES, drawn_rows

SIZES = np.array([50, 5, 0.02, 0.01], np.float32)
LEVELS = np.array([101325, 20, 0, -3], np.float32)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def trained(layers, data):
    steps = wb.Steps(1, batch_size=64, batches_per_superbatch=400)
    experiment = wb.Experiment(nn.Sequential(layers), data, steps=steps, optimizer=optim.AdamW(optim.Cosine(2e-2)))
    return experiment.run(progress=False).network


def worst_error(quantized, network, x):
    """Of any output channel: the RMS of the error, over the standard deviation."""
    exact, got = (it.predict(x).astype(np.float64) for it in (network, quantized))
    exact, got = (it.reshape(-1, it.shape[-1]) for it in (exact, got))
    return (np.sqrt(np.square(got - exact).mean(axis=0)) / exact.std(axis=0)).max()


def checked(network, make_samples, share=0.05):
    """It is judged on samples that it was not calibrated on."""
    quantized = network.quantize(make_samples(0))
    assert worst_error(quantized, network, make_samples(1)) < share
    assert (quantized.footprint() <= network.footprint()).all()
    return quantized


def scale_rows(network, name, factors, shifts=0):
    store = network.params[name]
    store[Buffer.WEIGHTS][...] = (store[Buffer.WEIGHTS].T * factors).T
    store[Buffer.BIAS][...] = store[Buffer.BIAS] * factors + shifts


def standardise_in(network, name, sizes, levels=0):
    """Make that layer read `x * sizes + levels` as it read x."""
    store = network.params[name]
    store[Buffer.WEIGHTS][...] /= sizes
    weights = store[Buffer.WEIGHTS] * store.get(Buffer.MASK, 1)
    store[Buffer.BIAS][...] -= (weights * np.float64(levels)).reshape(len(weights), -1).sum(axis=1)


def assert_exports_agree(quantized, x, folder):
    expected = quantized.predict(x)
    quantized.save(folder / "file")
    np.testing.assert_array_equal(wb.load_network(folder / "file").predict(x), expected)
    np.testing.assert_array_equal(on_host(quantized, x, folder), expected)
    by_channel = (through_onnx(quantized, x, folder) - expected).reshape(-1, expected.shape[-1])
    assert (abs(by_channel).mean(axis=0) < 0.01 * expected.reshape(by_channel.shape).std(axis=0)).all()


@pytest.mark.parametrize("labelled", [True, False])
def test_a_rare_class_of_large_values_is_found_beside_a_fault(labelled):
    x, is_knock = 0.02 * normal(3000, 64, 1), np.arange(3000) % 10 == 0
    is_tap = np.arange(3000) % 10 == 1
    x[:, 30, 0] += np.random.default_rng(0).uniform(3, 6, 3000) * (is_knock + 0.15 * is_tap)
    layers = [nn.Conv(4, 3), nn.ReLU(), nn.AdaptiveMaxPool(1), nn.Flatten(), nn.Dense(2)]
    network = trained(layers, wb.Dataset(x, is_knock))
    rows = np.flatnonzero(~is_knock | (np.arange(3000) < 50))
    samples = x[rows]
    samples[-1, 5] = -1e6
    quantized = network.quantize(wb.Dataset(samples, is_knock[rows]) if labelled else samples)
    assert np.array_equal(quantized.predict_labels(x), is_knock)


def test_rare_large_targets_are_kept():
    network, x = nn.Sequential([nn.Dense(16), nn.ReLU(), nn.Dense(1)]).build((4,)), normal(20_000, 4)
    x[[7, 9000, 15_000], 0] = [20, 30, 40]
    for data in (x, wb.Dataset(x, network.predict(x), validation=(x[:5], network.predict(x[:5])))):
        np.testing.assert_allclose(
            *(it.predict(x[[7, 9000, 15_000]]) for it in (network.quantize(data), network)), 0.03
        )


def test_the_ripple_beside_rare_large_targets_raises_no_alarm():
    x, height = 0.02 * normal(1500, 32, 1), (np.arange(1500) % 50 == 0) * np.linspace(2, 8, 1500)
    x[:, 20, 0] += height
    layers = [nn.Conv(8, 5), nn.ReLU(), nn.AdaptiveMaxPool(1), nn.Flatten(), nn.Dense(1)]
    network = trained(layers, data := wb.Dataset(x, height, task="regression"))
    for samples in (data, x):
        np.testing.assert_allclose(network.quantize(samples).predict(x), network.predict(x), atol=0.02, rtol=0.03)


@pytest.mark.parametrize("events", [1, 3])
def test_the_only_events_among_unlabelled_samples_are_kept_without_alarm(events):
    x, height = 0.02 * normal(3000, 8), (np.arange(3000) % 10 == 0) * np.linspace(3, 6, 3000)
    x[:, 0] += height
    network = trained([nn.Dense(12), nn.ReLU(), nn.Dense(1)], wb.Dataset(x, height, task="regression"))
    rare = x[height > 0][-events:]
    quantized = network.quantize(np.vstack([x[height == 0], rare]))
    np.testing.assert_allclose(quantized.predict(rare), network.predict(rare), rtol=0.03)


@pytest.mark.parametrize("fault", [-9999, 1e7])
def test_faults_that_pass_for_events_do_not_hide_the_loss(fault):
    network, x = nn.Sequential([nn.Dense(16), nn.ReLU(), nn.Dense(1)]).build((4,)), normal(500, 4)
    x[:3, 0] = fault
    with pytest.warns(UserWarning, match="Remove any faulty samples"):
        network.quantize(x)


def test_a_large_column_that_is_pruned_away_takes_no_range():
    network, sizes = nn.Sequential([nn.Dense(16), nn.ReLU(), nn.Dense(2)]).build((40,)), np.ones(40, np.float32)
    network.params["dense_1"][Buffer.MASK][:, [0, 20]] = False
    sizes[[0, 20]] = 1e3, 1e13
    assert checked(network, lambda seed: normal(500, 40, seed=seed) * sizes)._model.input_scales is None


def test_the_draw_has_every_class_and_every_extreme():
    x, labels = normal(50_000, 3) * SIZES[:3], np.zeros(50_000, np.int32)
    labels[[11, 40_000]], x[123, 2], x[456, 0] = [1, 2], 1, -1e4
    rows = drawn_rows(x, np.arange(len(x)), labels)
    assert len(set(rows)) == len(rows) == MOST_SAMPLES
    assert {11, 40_000, 123, 456} <= set(rows)


@pytest.mark.slow
@pytest.mark.parametrize("density", [1, 0.2])
@pytest.mark.parametrize("repeats", [1, 20])
def test_raw_columns_that_the_first_weights_standardise(repeats, density, tmp_path):
    sizes, levels = np.tile(SIZES, repeats), np.tile(LEVELS, repeats)
    network = nn.Sequential([nn.Dense(48), nn.ReLU(), nn.Dense(3)]).build(sizes.shape)
    mask = network.params["dense_1"][Buffer.MASK]
    mask[...] = np.random.default_rng(0).random(mask.shape) < density
    standardise_in(network, "dense_1", sizes, levels)
    quantized = checked(network, lambda seed: normal(500, len(sizes), seed=seed) * sizes + levels)
    assert_exports_agree(quantized, normal(20, len(sizes)) * sizes + levels, tmp_path)


def test_a_signal_that_the_model_standardises_before_a_padded_convolution(tmp_path):
    steps = [("units", Scale(), "x"), ("conv", nn.Conv(6, 3, padding=1), "units"), ("relu", nn.ReLU(), "conv")]
    network = network_of(graph_from((12, 4), *steps, ("last", nn.Conv(2, 3, padding=1), "relu")))
    network.params["units"][Buffer.WEIGHTS][...], network.params["units"][Buffer.BIAS][...] = 1 / SIZES, -LEVELS / SIZES
    quantized = checked(network, lambda seed: normal(200, 12, 4, seed=seed) * SIZES + LEVELS)
    assert_exports_agree(quantized, normal(8, 12, 4) * SIZES + LEVELS, tmp_path)


def test_equalizing_does_not_change_the_kernel_of_a_wide_convolution():
    """Its rows are just too heavy for the quicker kernel, which needs more RAM. Equalizing makes them lighter."""
    network = nn.Sequential([nn.Conv(64, 1), nn.ReLU(), nn.Conv(4, 9), nn.Flatten(), nn.Dense(2)]).build((16, 4))
    standardise_in(network, "conv_1", SIZES, LEVELS)
    quantized = checked(network, lambda seed: normal(200, 16, 4, seed=seed) * SIZES + LEVELS)
    assert quantized.footprint().equals(network.footprint())


def test_a_padded_convolution_on_channels_of_different_sizes():
    network = nn.Sequential([nn.Conv(6, 3, padding=1), nn.ReLU(), nn.Conv(2, 1)]).build((12, 4))
    standardise_in(network, "conv_1", SIZES)
    checked(network, lambda seed: normal(200, 12, 4, seed=seed) * SIZES)


@pytest.mark.parametrize("density", [1, 0.3])
def test_a_few_columns_with_levels_among_many_without(density):
    network, levels = nn.Sequential([nn.Dense(16), nn.ReLU(), nn.Dense(2)]).build((60,)), np.zeros(60, np.float32)
    mask = network.params["dense_1"][Buffer.MASK]
    mask[...] = np.random.default_rng(0).random(mask.shape) < density
    levels[:2] = 150, -100
    standardise_in(network, "dense_1", 1, levels)
    checked(network, lambda seed: normal(500, 60, seed=seed) + levels)


def test_many_inputs_share_one_offset():
    network = nn.Sequential([nn.Dense(4)]).build((200,))
    standardise_in(network, "dense_1", 50, 500)
    checked(network, lambda seed: normal(300, 200, seed=seed) * 50 + 500, 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("between", [[nn.ReLU()], [nn.LeakyReLU(0.1), nn.MaxPool(2)], [nn.PReLU()]], ids=repr)
@pytest.mark.parametrize("groups", [1, 8])
def test_hidden_channels_of_different_sizes(between, groups):
    layers = [nn.Conv(8, 3), *between, nn.Conv(8, 3, padding=1, groups=groups), nn.Flatten(), nn.Dense(3)]
    network, factors = nn.Sequential(layers).build((12, 3)), np.geomspace(1e-3, 1e3, 8, dtype=np.float32)
    scale_rows(network, "conv_1", factors)
    network.params["conv_2"][Buffer.WEIGHTS] /= factors if groups == 1 else factors[:, None, None]
    quantized = checked(network, lambda seed: normal(300, 12, 3, seed=seed))
    assert quantized._model.input_scales is quantized._model.output_scales is None


@pytest.mark.parametrize("merge", [Add(), Join(), Multiply()], ids=repr)
def test_branches_of_different_sizes(merge):
    steps = [("a", nn.Dense(6), "x"), ("b", nn.Dense(6), "x"), ("gate", nn.Sigmoid(), "b")]
    if isinstance(merge, Add):
        steps.pop()
    network = network_of(graph_from((5,), *steps, ("both", merge, "a", steps[-1][0]), ("last", nn.Dense(2), "both")))
    factors = np.geomspace(1e-2, 1e4, 6, dtype=np.float32)
    for name in ("a", "b") if isinstance(merge, Add) else ("a",):
        scale_rows(network, name, factors)
    network.params["last"][Buffer.WEIGHTS][:, :6] /= factors
    checked(network, lambda seed: normal(500, 5, seed=seed))


def test_outputs_of_different_sizes_and_offsets(tmp_path):
    network = nn.Sequential([nn.Dense(16), nn.ReLU(), nn.Dense(4)]).build((6,))
    scale_rows(network, "dense_2", SIZES, LEVELS)
    assert_exports_agree(checked(network, lambda seed: normal(500, 6, seed=seed)), normal(20, 6), tmp_path)


def joined_heads(activation):
    steps = [("where", nn.Dense(2), "x"), ("pixels", activation, "where"), ("logit", nn.Dense(1), "x")]
    network = network_of(
        graph_from((6,), *steps, ("chance", nn.Sigmoid(), "logit"), ("both", Join(), "pixels", "chance"))
    )
    scale_rows(network, "where", 100, 160)
    return network


@pytest.mark.slow
@pytest.mark.parametrize("activation", [nn.ReLU(), nn.SiLU()], ids=repr)
def test_a_probability_beside_pixel_positions(activation, tmp_path):
    quantized = checked(joined_heads(activation), lambda seed: normal(500, 6, seed=seed))
    assert_exports_agree(quantized, normal(20, 6), tmp_path)


def test_what_cannot_be_kept_is_said_and_shown():
    network, x = nn.Sequential([nn.Dense(2), nn.SiLU(), nn.Dense(2)]).build((2,)), normal(600, 2)
    for name, weights in (("dense_1", [[1, 0], [0, 1e4]]), ("dense_2", [[-1, 0], [1, 1e-6]])):
        network.params[name][Buffer.WEIGHTS][...], network.params[name][Buffer.BIAS][...] = weights, 0
    network.params["dense_2"][Buffer.BIAS][0] = 2
    labels = np.where(network.predict(x).argmax(axis=1), "rare", "usual")
    network.classes = np.array(["usual", "rare"])
    with pytest.warns(UserWarning, match=r"puts in class 'rare', it answers so for 0 .* at layer '(dense|silu)_1'"):
        quantized = network.quantize(x)
    assert quantized.summary()["error"].max() > 0.2
    assert warnings_of(quantize_quietly(network, x)) == warnings_of(quantized) != []
    network.classes = None
    with pytest.warns(UserWarning, match="samples of class"):
        network.quantize(wb.Dataset(x, labels == "rare"))
    with pytest.warns(UserWarning, match="output 0 is typically"):
        network.quantize(x)


def test_a_level_that_passes_through_a_sum_is_not_lost_in_silence():
    network = network_of(graph_from((4,), ("change", nn.Dense(4), "x"), ("sum", Add(), "x", "change")))
    standardise_in(network, "change", 50, 101325)
    with pytest.warns(UserWarning, match="does not keep"):
        network.quantize(50 * normal(300, 4) + 101325)


def test_channels_that_a_batch_norm_has_switched_off_take_no_flash():
    networks = [nn.Sequential([nn.Dense(64), nn.BatchNorm(), nn.ReLU(), nn.Dense(4)]).build((32,)) for _ in range(2)]
    for network, size in zip(networks, (0, 1e-12), strict=True):
        store = network.params["batch_norm_1"]
        store[Buffer.WEIGHTS][8:], store[Buffer.BIAS][8:] = size, 0.1
    assert networks[0].footprint().equals(networks[1].footprint())


@pytest.mark.parametrize(("inward", "outward"), [(1e-25, 1e-25), (1e-4, 1e-4), (1e-9, 1), (1, 1e-12)])
def test_units_too_small_to_matter_take_no_flash(inward, outward):
    footprints = []
    for factors in ((0, 0), (inward, outward)):
        network = nn.Sequential([nn.Dense(64), nn.ReLU(), nn.Dense(4)]).build((32,))
        scale_rows(network, "dense_1", np.where(np.arange(64) < 8, 1, factors[0]))
        network.params["dense_2"][Buffer.WEIGHTS][:, 8:] *= factors[1]
        footprints += [network.footprint(), checked(network, lambda seed: normal(300, 32, seed=seed)).footprint()]
    assert all(it.equals(footprints[0]) for it in footprints)


@pytest.mark.slow
@pytest.mark.parametrize("log", [False, True])
def test_a_final_softmax(log, tmp_path):
    network = network_of(graph_from((5, 3), ("conv", nn.Conv(7, 2), "x"), ("shares", Softmax(log=log), "conv")))
    scale_rows(network, "conv", 3)
    quantized = checked(network, lambda seed: normal(300, 5, 3, seed=seed))
    shares = quantized.predict(x := 2 * normal(20, 5, 3))
    np.testing.assert_allclose((np.exp(shares) if log else shares).sum(axis=-1), 1, atol=2e-3)
    assert_exports_agree(quantized, x, tmp_path)
