"""Counts on the emulator are the same on every machine, so they can be tested."""

import numpy as np
import pytest

from tests import models
from tests.deploy.building import measured
from tests.deploy.random_models import random_network
from tests.deploy.yardsticks import YARDSTICKS, evenly_pruned
from workbench import Buffer, nn


def foretold_truth(network, x, folder):
    truth, (flash, ram, instructions) = measured(quantized := network.quantize(x), folder), network.footprint()
    assert quantized.footprint().equals(network.footprint())
    assert truth.flash_bytes <= flash <= 1.1 * truth.flash_bytes + 500
    assert ram == truth.ram_bytes
    assert instructions == pytest.approx(truth.instructions, rel=0.15)
    assert truth.stack_bytes <= 400
    return truth


@pytest.mark.parametrize("seed", range(500, 512))
def test_it_foretells_graphs_that_it_was_not_fitted_to(seed, tmp_path):
    foretold_truth(*random_network(seed, size=1 + seed % 2), tmp_path)


@pytest.mark.parametrize(
    ("name", "sparsity"), [(name, it) for name in YARDSTICKS for it in (0, *YARDSTICKS[name].gains)]
)
def test_well_known_models_beat_dense_cmsis_nn(name, sparsity, tmp_path):
    make, cmsis, gains, flash, arena = YARDSTICKS[name]
    truth = foretold_truth(*evenly_pruned(make, sparsity), tmp_path)
    assert cmsis / truth.instructions >= gains.get(sparsity, 1 / 1.3)
    if sparsity:
        assert truth.flash_bytes <= flash
        assert arena is None or truth.ram_bytes <= arena


def test_layers_add_up_to_the_whole():
    network, _ = evenly_pruned(models.resnet8, 0.8)
    whole, layers = network.footprint(), network.footprint(by_layer=True)
    assert list(whole.index) == list(layers.columns) == ["flash_bytes", "ram_bytes", "instructions"]
    assert layers.sum()[["flash_bytes", "instructions"]].tolist() == [whole["flash_bytes"], whole["instructions"]]
    assert layers["ram_bytes"].max() <= whole["ram_bytes"] <= 1.02 * layers["ram_bytes"].max()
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
    assert 20_000 < flash[0] == flash[1] < 22_000
    assert flash[2] - flash[3] == 2 * 1000


def test_channels_that_no_longer_matter_take_nothing():
    wide, narrow = (nn.Sequential([nn.Conv(it, 3), nn.ReLU(), nn.Conv(4, 3)]).build((30, 2)) for it in (32, 8))
    wide.params["conv_2"][Buffer.MASK][..., 8:] = False
    assert wide.footprint().equals(narrow.footprint())


def test_a_pooled_convolution_never_holds_its_whole_output():
    layers = [nn.Conv(16, 3, padding=1), nn.ReLU(), nn.MaxPool(2), nn.Flatten(), nn.Dense(2)]
    assert nn.Sequential(layers).build((32, 32, 1)).footprint()["ram_bytes"] < 32 * 32 * 16 / 2
