"""Counts on the emulator are the same on every machine, so they can be tested."""

import numpy as np
import pytest

from tests import models
from tests.device.building import BUILDS, measured, taken
from tests.device.random_models import random_network
from tests.device.variants import table_network, with_tables
from tests.device.yardsticks import YARDSTICKS, evenly_pruned
from workbench import Budget, Buffer, datasets, nn
from workbench._graph.parameters import initial_params
from workbench._network.network import network_for_data
from workbench._ops.containers import build_graph


def measured_as_estimated(network, x, folder):
    truth, footprint = measured(quantized := network.quantize(x), folder), network.footprint()
    assert quantized.footprint().equals(footprint)
    assert truth.flash_bytes < footprint["flash_bytes"]
    assert footprint["arena_bytes"] == truth.arena_bytes
    assert footprint["instructions"] == pytest.approx(truth.instructions, rel=0.15)
    return truth


def assert_covers(quantized, folder, builds):
    flash, ram = np.max([taken(quantized, folder, **it) for it in builds], axis=0)
    footprint = quantized.footprint()
    assert flash <= footprint["flash_bytes"] <= 1.2 * flash + 800
    assert ram <= footprint["ram_bytes"] <= ram + 150


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(500, 512))
def test_it_estimates_graphs_that_it_was_not_fitted_to(seed, tmp_path):
    network, x = random_network(seed, size=1 + seed % 2)
    measured_as_estimated(network, x, tmp_path)
    assert_covers(network.quantize(x), tmp_path, [BUILDS[seed % 12]])


@pytest.mark.slow
@pytest.mark.parametrize("used", [1, 0.5])
def test_it_covers_a_tables_encoder_and_class_names(used, tmp_path):
    network, data = table_network(used=used)
    quantized = network.quantize(data)
    assert quantized.footprint().equals(network.footprint())
    assert_covers(quantized, tmp_path, BUILDS[:2] + BUILDS[8:10])


@pytest.mark.slow
def test_it_covers_scales_for_each_channel_and_target(tmp_path):
    quantized = nn.Sequential([nn.Dense(9)]).build((20,)).quantize(np.random.default_rng(0).normal(size=(32, 20)))
    assert_covers(with_tables(quantized, inputs=True, outputs=True, targets=True), tmp_path, BUILDS[:2] + BUILDS[8:9])


def test_it_covers_the_smallest_model(tmp_path):
    quantized = nn.Sequential([nn.Dense(2)]).build((2,)).quantize(np.random.default_rng(5).normal(1, size=(32, 2)))
    assert_covers(with_tables(quantized), tmp_path, BUILDS[:2] + BUILDS[8:10])


def test_a_small_model_of_thirty_columns_fits_1500_bytes():
    model = nn.Sequential([nn.Dense(2), nn.ReLU(), nn.Dense(2)])
    network = network_for_data(graph := build_graph(model, (30,)), initial_params(graph, 0), datasets.breast_cancer())
    assert Budget(flash_bytes=1500).fits(network)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sparsity"), [(name, it) for name in YARDSTICKS for it in (0, *YARDSTICKS[name].gains)]
)
def test_well_known_models_beat_dense_cmsis_nn(name, sparsity, tmp_path):
    make, cmsis, gains, flash, arena = YARDSTICKS[name]
    truth = measured_as_estimated(*evenly_pruned(make, sparsity), tmp_path)
    assert cmsis / truth.instructions >= gains.get(sparsity, 1 / 1.3)
    if sparsity:
        assert truth.flash_bytes <= flash
        assert arena is None or truth.arena_bytes <= arena


def test_a_sparse_layer_is_as_quick_under_clang(tmp_path):
    network, x = evenly_pruned(lambda: (nn.Sequential([nn.Dense(20)]), (400,)), 0.9)
    gcc, clang = (measured(network.quantize(x), tmp_path, compiler=it).instructions for it in ("gcc", "clang"))
    assert clang <= gcc


def test_layers_add_up_to_the_whole():
    network, _ = evenly_pruned(models.resnet8, 0.8)
    whole, layers = network.footprint(), network.footprint(by_layer=True)
    assert list(whole.index) == list(layers.columns) == ["flash_bytes", "ram_bytes", "instructions", "arena_bytes"]
    assert layers.sum()[["flash_bytes", "instructions"]].tolist() == [whole["flash_bytes"], whole["instructions"]]
    assert layers["arena_bytes"].max() <= whole["arena_bytes"] <= 1.02 * layers["arena_bytes"].max()
    assert layers.loc["(input and output)", "ram_bytes"] == 32 * 32 * 3 + 2 * 10
    assert whole["ram_bytes"] == whole["arena_bytes"] + layers.loc[["(stack)", "(input and output)"], "ram_bytes"].sum()
    assert not [name for name in layers.index if name.startswith(("batch_norm", "relu"))]
    with pytest.raises(TypeError, match=r"by_layer \('yes'\)"):
        network.footprint(by_layer="yes")


def test_a_weight_takes_one_byte_when_dense_and_two_when_sparse():
    network = nn.Sequential([nn.Dense(100)]).build((200,))
    store, flash = network.params["dense_1"], []
    store[Buffer.WEIGHTS][...] = 1
    for step in (1, 2, 10, 20):
        store[Buffer.MASK][...] = np.arange(200) % step == 0
        flash.append(network.footprint()["flash_bytes"])
    assert 20_000 < flash[0] == flash[1] < 23_000
    assert flash[2] - flash[3] == 2 * 1000


def test_channels_that_no_longer_matter_take_nothing():
    wide, narrow = (nn.Sequential([nn.Conv(it, 3), nn.ReLU(), nn.Conv(4, 3)]).build((30, 2)) for it in (32, 8))
    wide.params["conv_2"][Buffer.MASK][..., 8:] = False
    assert wide.footprint().equals(narrow.footprint())


def test_a_pooled_convolution_never_holds_its_whole_output():
    layers = [nn.Conv(16, 3, padding=1), nn.ReLU(), nn.MaxPool(2), nn.Flatten(), nn.Dense(2)]
    assert nn.Sequential(layers).build((32, 32, 1)).footprint()["arena_bytes"] < 32 * 32 * 16 / 2
