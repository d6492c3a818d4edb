"""Predictions for a few samples: `predictor()`, and `predict` once the weights have stood still."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.device.random_models import random_network
from tests.graphs import network_of, random_graph
from tests.models import ds_cnn, inception, lenet, mobilenet_v3, small_cnn, tcn, thinned
from tests.ops.test_every_op import EXAMPLES, around
from workbench import Buffer, nn
from workbench._graph.interpreter import interpret
from workbench._graph.parameters import checked_parameters


def samples_for(network, count=9):
    return np.random.default_rng(0).normal(size=(count, *network._graph.input_shape)).astype(np.float32)


def check(network):
    """The interpreter is the reference, and `predict` must not show which kernels it took."""
    x = samples_for(network)
    graph, in_tiles, predictor = network._graph, network.predict(x), network.predictor()
    expected = interpret(graph, checked_parameters(graph, network.params), x)
    one_by_one = np.concatenate([predictor(sample[None]) for sample in x])
    for outputs in (one_by_one, np.concatenate([predictor(x[:3]), predictor(x[3:])]), predictor(x)):
        np.testing.assert_allclose(outputs, expected, rtol=1e-4, atol=2e-5 * np.abs(expected).max())
    np.testing.assert_array_equal(np.concatenate([network.predict(sample[None]) for sample in x]), in_tiles)
    assert network._inference._single is not None


@pytest.mark.slow
@pytest.mark.parametrize("op", EXAMPLES, ids=repr)
def test_every_op(op):
    check(around(op))


@pytest.mark.slow
@pytest.mark.parametrize("density", [1.0, 0.3, 0.05])
@pytest.mark.parametrize("model", [lenet, small_cnn, ds_cnn, inception, mobilenet_v3, tcn])
def test_known_models(model, density):
    layers, shape = model()
    check(thinned(layers.build(shape), density))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_any_graph(seed):
    check(network_of(random_graph(np.random.default_rng(seed)), 0.6))
    check(random_network(seed)[0])


@pytest.mark.parametrize("density", [1.0, 0.2])
@pytest.mark.parametrize(("channels", "filters", "shape"), [(8, 29, (11,)), (24, 60, (5, 7)), (16, 128, (3, 2, 3))])
def test_a_convolution_skips_what_a_relu_has_silenced(channels, filters, shape, density):
    layers = [nn.ReLU(), nn.Conv(filters, 3, padding=2, dilation=2), nn.ReLU()]
    check(thinned(nn.Sequential(layers).build((*shape, channels)), density))


def test_a_long_sum_does_not_drift():
    network = nn.Sequential([nn.Dense(3, bias=False)]).build((300_000,))
    network.params["dense_1"][Buffer.WEIGHTS][...] = 0.1
    np.testing.assert_allclose(network.predictor()(np.full((1, 300_000), 0.7, np.float32)), 21_000, rtol=1e-4)


def test_a_predictor_keeps_its_weights_and_predict_follows_every_edit():
    network = thinned(lenet()[0].build((28, 28, 1)), 0.1)
    x, predictor = samples_for(network), network.predictor()
    before = predictor(x[:1])
    for key, value in ((Buffer.BIAS, 0.5), (Buffer.WEIGHTS, 0.01), (Buffer.MASK, False), (Buffer.BIAS, np.nan)):
        network.params["dense_2"][key][:50] = value
        for _ in range(6):
            np.testing.assert_array_equal(network.predict(x[:1]), network.predict(x)[:1])
    np.testing.assert_array_equal(predictor(x[:1]), before)


def test_it_takes_and_refuses_what_predict_does():
    network = small_cnn()[0].build((28, 28, 1))
    predictor, pixels = network.predictor(), np.arange(784 * 2).reshape(2, 28, 28, 1).astype(np.uint8)
    for x in (pixels[:1], pixels, pixels[:1, ::-1], pixels[:1] / 255, pixels[:1].tolist(), pixels[:0]):
        for _ in range(5):
            np.testing.assert_allclose(predictor(x), network.predict(x), rtol=1e-4, atol=1e-5)
    np.testing.assert_array_equal(network.predict(pixels), network.predict(np.tile(pixels, (5, 1, 1, 1)))[:2])
    for value in (np.nan, np.inf):
        spoilt = np.zeros((1, 28, 28, 1), np.float32)
        spoilt[0, 27, 27] = value
        with pytest.raises(ValueError, match=r"must be finite .* x\[0, 27, 27, 0\]"):
            predictor(spoilt)
    with pytest.raises(ValueError, match=r"for one sample, pass x\[None\]"):
        predictor(pixels[0])
    assert np.isfinite(predictor(pixels[:1])).all()


def test_a_table_goes_through_the_encoder_and_targets_keep_their_units():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"size": rng.random(80), "kind": rng.choice(["a", "b"], 80), "price": 1e5 * rng.random(80)})
    data = wb.Dataset.from_frame(frame, "price", scale_targets=True)
    model = nn.Sequential([nn.Dense(8), nn.ReLU(), nn.Dense(1)])
    network = wb.Experiment(model, data, steps=wb.Steps(1, batch_size=16)).run(progress=False).network
    np.testing.assert_allclose(network.predictor()(frame[:1]), network.predict(frame)[:1], rtol=1e-5)


def test_threads_can_share_a_predictor():
    network = small_cnn()[0].build((28, 28, 1))
    predictor, samples = network.predictor(), list(samples_for(network, 400)[:, None])
    with ThreadPoolExecutor(6) as pool:
        np.testing.assert_array_equal(list(pool.map(predictor, samples)), list(map(predictor, samples)))
