import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import workbench as wb
from tests.models import lenet, small_cnn, thinned
from workbench import Buffer, nn

RNG = np.random.default_rng(0)


def small(density=1.0):
    return thinned(nn.Sequential([nn.Dense(20), nn.ReLU(), nn.Dense(3)]).build((37,)), density)


def by_numpy(network, x):
    first, second = (network.params[name] for name in ("dense_1", "dense_2"))
    hidden = np.maximum(x @ (first[Buffer.WEIGHTS] * first[Buffer.MASK]).T + first[Buffer.BIAS], 0)
    return hidden @ (second[Buffer.WEIGHTS] * second[Buffer.MASK]).T + second[Buffer.BIAS]


def check(network, x):
    np.testing.assert_allclose(network.predict(x), by_numpy(network, np.asarray(x, float)), atol=1e-5)


@pytest.mark.parametrize("density", [1.0, 0.8, 0.2, 0.0])
def test_an_edit_in_place_counts_from_the_next_call(density):
    network, x = small(density), RNG.normal(size=(70, 37))
    store = network.params["dense_1"]
    check(network, x)
    store[Buffer.WEIGHTS] *= 2
    store[Buffer.BIAS][3] = 5
    check(network, x)
    store[Buffer.MASK][:5] = ~store[Buffer.MASK][:5]
    check(network, x)
    store[Buffer.WEIGHTS] = np.asfortranarray(RNG.normal(size=(20, 37)))
    check(network, x)


@pytest.mark.parametrize("density", [0.8, 0.2])
def test_the_mask_alone_says_what_is_pruned(density):
    network, x = small(density), RNG.normal(size=(3, 37))
    before, store = network.predict(x), network.params["dense_1"]
    store[Buffer.WEIGHTS][~store[Buffer.MASK]] = np.nan
    np.testing.assert_array_equal(network.predict(x), before)


def test_any_batch_and_layout():
    network, x = small(0.5), RNG.normal(size=(3000, 74))[:, ::2]
    x.flags.writeable = False
    for batch in (x, x[:1], x[:64], x[:129], x[:5].tolist(), np.asfortranarray(x[:200]), x[:9] > 0):
        check(network, batch)
    np.testing.assert_array_equal(network.predict(x)[70:71], network.predict(x[70:71]))


@pytest.mark.parametrize("features", [3, 16, 275])
def test_uint8_is_exactly_value_over_255(features):
    x = (np.arange(256)[:, None] + np.arange(features)).astype(np.uint8)
    np.testing.assert_array_equal(nn.Sequential([nn.Flatten()]).build((features,)).predict(x), x / np.float32(255))


@pytest.mark.parametrize(
    ("layer", "function"), [(nn.Tanh(), np.tanh), (nn.Sigmoid(), lambda x: np.exp(-np.logaddexp(0, -x)))]
)
def test_activations_are_accurate_at_every_scale(layer, function):
    sizes = np.logspace(-12, 30, 5000, dtype=np.float32)
    x = np.concatenate([-sizes, [0], sizes], dtype=np.float32)[:, None]
    actual = nn.Sequential([layer]).build((1,)).predict(x)
    np.testing.assert_allclose(actual, function(x.astype(float)), rtol=1e-6, atol=1e-29)


@pytest.mark.parametrize("layer", [nn.ReLU(), nn.LeakyReLU(), nn.Sigmoid(), nn.Tanh()], ids=repr)
def test_nan_is_never_hidden(layer):
    network = nn.Sequential([nn.Dense(1), layer]).build((1,))
    network.params["dense_1"][Buffer.BIAS][0] = np.nan
    assert np.isnan(network.predict([[1]])).all()
    assert np.isnan(network.forward([[1]])).all()


def test_batch_norm_with_a_mean_far_from_zero():
    x = (1000 + RNG.normal(size=(70, 9, 2))).astype(np.float32)
    exact = x.astype(float)
    expected = (exact - exact.mean((0, 1))) / np.sqrt(exact.var((0, 1)) + 1e-5)
    np.testing.assert_allclose(nn.Sequential([nn.BatchNorm()]).build((9, 2)).forward(x), expected, atol=1e-4)


def test_dropout():
    network = nn.Sequential([nn.Dropout(0.25), nn.Dropout(0.25)]).build((500,))
    x = np.ones((200, 500), np.float32)
    y = network.forward(x)
    kept = network.params["dropout_1"][Buffer.OUTPUT] > 0
    assert np.unique(y) == pytest.approx([0, 16 / 9])
    assert kept.mean() == pytest.approx(0.75, abs=0.01)
    assert (y > 0).mean() == pytest.approx(0.75**2, abs=0.01)
    for neighbours in (kept[1:] & kept[:-1], kept[:, 1:] & kept[:, :-1], kept[64:] & kept[:-64]):
        assert neighbours.mean() == pytest.approx(0.75**2, abs=0.01)
    np.testing.assert_array_equal(network.backward(x), y)
    assert ((network.forward(x) > 0) & (y > 0)).mean() == pytest.approx(0.75**4, abs=0.01)
    np.testing.assert_array_equal(network.predict(x), x)
    assert not nn.Sequential([nn.Dropout(1)]).build((500,)).forward(x).any()


def test_an_empty_batch_gives_an_empty_result():
    network, x = small(), np.zeros((0, 37))
    assert network.predict(x).shape == network.forward(x).shape == (0, 3)
    assert network.backward(np.zeros((0, 3))).shape == (0, 37)


@pytest.mark.parametrize("duplicate", [wb.Network.copy, copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_copies_are_independent(duplicate):
    network, x = small(0.1), RNG.normal(size=(4, 37))
    before = network.predict(x)
    network.forward(x)
    other = duplicate(network)
    np.testing.assert_array_equal(other.predict(x), before)
    other.params["dense_2"][Buffer.BIAS] += 1
    np.testing.assert_allclose(other.predict(x), before + 1, atol=1e-6)
    np.testing.assert_array_equal(network.predict(x), before)


def test_one_network_serves_several_threads():
    model, shape = lenet()
    network, batches = model.build(shape), RNG.random((12, 200, *shape), np.float32)
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(network.predict, batches)), [network.predict(x) for x in batches])


def test_summary_and_cost(tmp_path):
    model, shape = small_cnn()
    network = model.build(shape)
    network.params["conv_2"][Buffer.MASK][..., 8:] = False
    summary = network.summary()
    assert summary.loc["conv_2"].tolist() == [(14, 14, 32), 4608, 2304, 0.5, 2304 * 196]
    assert summary.loc["relu_1"].tolist() == [(28, 28, 16), 0, 0, 0, 0]
    assert network.sparsity == 2304 / 206_736

    cost = network.cost(batch_size=3)
    network.save(tmp_path / "network")
    head = 1568 * 128 + 1280
    assert cost.pop("predict_seconds") > 0
    assert cost.to_dict() == {
        "alive": 144 + 2304 + head,
        "multiplies": 144 * 784 + 2304 * 196 + head,
        "dense_weights": 72 + 2304 + head,
        "dense_multiplies": 72 * 784 + 2304 * 196 + head,
        "file_bytes": (tmp_path / "network").stat().st_size,
    }


def test_bad_input():
    network = small()
    with pytest.raises(ValueError, match=r"x \(shape \(2, 36\)\) must have shape \(batch, 37\)"):
        network.predict(np.ones((2, 36)))
    with pytest.raises(ValueError, match=r"pass x\[None\]"):
        network.predict(np.ones(37))
    with pytest.raises(ValueError, match="finite"):
        network.predict(np.full((1, 37), np.inf))
    with pytest.raises(ValueError, match="call forward"):
        network.backward(np.ones((2, 3)))
    network.forward(np.ones((2, 37)))
    with pytest.raises(ValueError, match=r"grad \(shape \(3, 3\)\).*\(2, 3\)"):
        network.backward(np.ones((3, 3)))
    network.params["dense_2"][Buffer.WEIGHTS] = np.ones((3, 2))
    with pytest.raises(ValueError, match=r"WEIGHTS of layer 'dense_2' must have shape \(3, 20\)"):
        network.predict(np.ones((2, 37)))
    with pytest.raises(ValueError, match="'batch_norm_1' needs more than one value"):
        nn.Sequential([nn.BatchNorm()]).build((2,)).forward(np.ones((1, 2)))


def test_buffers_that_cannot_fit_are_refused_with_their_size():
    network = nn.Sequential([nn.Conv(10_000, 1), nn.AdaptiveAvgPool(1)]).build((1000, 1))
    with pytest.raises(ValueError, match=r"batch of 64,000, would need 5,1\d\d\.\d GB of memory"):
        network.forward(np.zeros((64_000, 1000, 1), np.uint8))
