import os
import sys

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import workbench as wb
from tests import models
from tests.training import cases
from workbench import nn
from workbench._files.network import packed_mask, unpacked_mask
from workbench._network.network import network_bytes

W, MASK = wb.Buffer.WEIGHTS, wb.Buffer.MASK


@pytest.fixture
def path(tmp_path):
    return tmp_path / "network.safetensors"


def pruned(model, input_shape, density):
    network, rng = model.build(input_shape), np.random.default_rng(0)
    for store in network.params.values():
        if MASK in store:
            store[MASK][...] = rng.random(store[MASK].shape) < density
            store[W][~store[MASK]] = 0
        for key in {wb.Buffer.RUNNING_MEAN, wb.Buffer.RUNNING_VAR} & set(store):
            store[key][...] = rng.uniform(0.5, 2, store[key].shape)
    return network


def every_layer():
    layers = [
        nn.Conv(4, (3, 2), stride=(1, 2), padding=((1, 0), (0, 1)), dilation=(2, 1), groups=2, name="a/b.<i>é"),
        nn.BatchNorm(momentum=0.3, eps=1e-3),
        nn.Residual([nn.Conv(6, 3, padding="same", bias=False), nn.LeakyReLU(0.2)], shortcut=[nn.Conv(6, 1)]),
        nn.Sequential([nn.MaxPool(2, stride=1, dilation=2, ceil_mode=True), nn.ReLU()], name="block"),
        nn.AvgPool(2, padding=1, count_include_pad=False),
        nn.AdaptiveAvgPool((2, 1)),
        *(nn.Flatten(), nn.Dropout(0.5), nn.Dense(5, name="__metadata__"), nn.Tanh(), nn.Dense(3), nn.Sigmoid()),
    ]
    return nn.Sequential(layers), (12, 12, 2)


@pytest.mark.parametrize("density", [1, 0.5, 0.02, 0])
@pytest.mark.parametrize("make", [every_layer, models.lenet, models.resnet8])
def test_a_network_comes_back_bit_for_bit(path, make, density):
    network = pruned(*make(), density)
    network.save(path)
    loaded = wb.load_network(path)
    assert loaded._graph.source == make()[0]
    assert cases.bits(loaded) == cases.bits(network)
    assert all(array.flags.writeable for array in cases.parameters(loaded).values())
    assert path.stat().st_size == network_bytes(network)


def test_a_trained_network_keeps_its_predictions_classes_and_encoder(path):
    x = cases.scrambled(300)
    frame = pd.DataFrame({"size": x, "colour": ["red", "blue", "grey"] * 100, "ok": np.where(x > 0, "yes", "no")})
    data = wb.Dataset.from_frame(frame, "ok")
    run = wb.Experiment(nn.Sequential([nn.Dense(2)]), data, steps=wb.Steps(2)).run(progress=False)
    run.network.save(path)
    loaded, rows = wb.load_network(path), frame.drop(columns="ok")
    assert list(loaded.classes) == ["no", "yes"]
    assert np.array_equal(loaded.predict(rows), run.network.predict(rows))
    run.save(path := path.with_name("run"))
    assert wb.load_run(path).evaluate(rows, frame["ok"]).equals(run.evaluate(data.encoder(rows), frame["ok"]))


def test_at_95_percent_the_file_is_under_a_tenth_of_the_dense_one():
    assert network_bytes(pruned(*models.lenet(), 0.05)) <= network_bytes(pruned(*models.lenet(), 1)) / 10


def test_the_mask_alone_says_what_is_pruned(path):
    network = cases.plain_model().build((8, 2))
    network.params["dense_1"][W][0] = 0
    network.params["dense_1"][MASK][1] = False
    network.save(path)
    store = wb.load_network(path).params["dense_1"]
    assert (store[MASK][0].all(), store[MASK][1].any(), store[W][1].any()) == (True, False, False)


def test_a_users_own_buffers_are_saved(path):
    network = cases.plain_model().build((8, 2))
    network.params["dense_1"][100] = np.arange(6, dtype=np.int16).reshape(2, 3).T
    network.save(path)
    assert wb.load_network(path).params["dense_1"][100].tolist() == [[0, 3], [1, 4], [2, 5]]
    network.params["dense_1"][101] = np.array(["text"])
    with pytest.raises(TypeError, match="buffer 101 of layer 'dense_1'"):
        network.save(path)


def test_a_misshapen_store_is_refused_before_anything_is_written(path):
    network = cases.plain_model().build((8, 2))
    network.params["dense_2"][W] = np.zeros((3, 3), np.float32)
    with pytest.raises(ValueError, match=r"WEIGHTS of layer 'dense_2' must have shape \(3, 24\)"):
        network.save(path)
    assert not list(path.parent.iterdir())


def test_any_safetensors_reader_opens_it(path):
    network = cases.plain_model().build((8, 2))
    network.save(path)
    assert np.array_equal(safetensors.numpy.load_file(path)["params/dense_1/weights"], network.params["dense_1"][W])


@pytest.mark.skipif(sys.platform == "win32", reason="links and modes are POSIX's")
def test_saving_again_follows_a_link_and_keeps_the_mode(path):
    path.touch(mode=0o600)
    (link := path.with_name("latest")).symlink_to(path)
    cases.plain_model().build((8, 2)).save(link)
    assert link.is_symlink()
    assert (os.stat(path).st_mode & 0o777, wb.load_network(path).sparsity) == (0o600, 0)


def test_gaps_as_the_manual_gives_them():
    mask = np.zeros(800, bool)
    mask[[0, 3, 259, 600]] = True
    assert packed_mask("m", mask)["m/mask_gaps"].tolist() == [0, 2, 255, 0, 255, 85, 199]


@pytest.mark.parametrize("size", [1, 7, 8, 254, 255, 256, 510, 511, 5000])
def test_a_mask_takes_no_more_than_a_bit_a_weight_and_comes_back(size):
    rng = np.random.default_rng(size)
    for density in (0, 0.001, 0.01, 0.12, 0.13, 0.9):
        mask = rng.random(size) < density
        mask[rng.integers(size)] = False
        (packed,) = (arrays := packed_mask("m", mask)).values()
        assert packed.nbytes <= min(-(-size // 8), mask.sum() + size // 255 + 1)
        assert np.array_equal(unpacked_mask(arrays, "m", (size,)), mask)
