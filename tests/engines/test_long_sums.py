"""Equal terms all round the same way, so long float32 sums of them drift. Each is held against float64."""

import math

import numpy as np
import pytest

import workbench as wb
from workbench import Buffer, nn

GREY = np.float32(200 / 255)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(224, 224, 1), (600, 500, 3), (100_003, 5), (40, 40, 40, 8), (70, 70, 64)], ids=str)
def test_a_global_average(shape):
    x = np.full((2, *shape), GREY)
    pool = nn.AdaptiveAvgPool(1)
    np.testing.assert_allclose(pool.forward(x), GREY, rtol=5e-6)
    np.testing.assert_allclose(nn.Sequential([pool]).build(shape).predict(x), GREY, rtol=5e-6)


def test_the_gradient_of_a_position_in_many_windows():
    grad = nn.AdaptiveAvgPool(400).backward(np.full((1, 400, 400, 1), GREY), (1, 1, 1, 1))
    np.testing.assert_allclose(grad, 400**2 * float(GREY), rtol=5e-6)


@pytest.mark.slow
@pytest.mark.parametrize("width", [1, 3, 16])
def test_long_windows_of_different_sizes_equal_pytorchs(width):
    torch = pytest.importorskip("torch")
    x = np.random.default_rng(0).normal(size=(3, 45, 40, width)).astype(np.float32)
    pool = nn.AvgPool(25, stride=1, padding=12, count_include_pad=False)
    theirs = torch.tensor(x, dtype=torch.float64).movedim(-1, 1).requires_grad_()
    y = torch.nn.functional.avg_pool2d(theirs, 25, 1, 12, count_include_pad=False)
    y.backward(theirs.detach())
    network = nn.Sequential([pool]).build(x.shape[1:])
    for ours in (pool.forward(x), network.forward(x)):
        np.testing.assert_allclose(ours, y.detach().movedim(1, -1), atol=1e-6)
    for ours in (pool.backward(x, x.shape), network.backward(x)):
        np.testing.assert_allclose(ours, theirs.grad.movedim(1, -1), atol=1e-6)


def flat_layer(layer, shape, every):
    network = nn.Sequential([layer, nn.ReLU()]).build(shape)
    store = next(iter(network.params.values()))
    store[Buffer.WEIGHTS][...] = store[Buffer.BIAS][...] = 0.3
    store[Buffer.MASK].flat = np.arange(store[Buffer.MASK].size) % every == 0
    return network, store


@pytest.mark.slow
@pytest.mark.parametrize("every", [1, 5], ids=["dense", "sparse"])
def test_a_dense_layer_with_many_inputs_or_outputs(every):
    count = 250_000
    term = float(GREY) * float(np.float32(0.3))
    network, _ = flat_layer(nn.Dense(1), (count,), every)
    np.testing.assert_allclose(network.predict(np.full((2, count), GREY)), count / every * term + 0.3, rtol=2e-5)
    network, _ = flat_layer(nn.Dense(count), (1,), every)
    network.forward(np.ones((2, 1)))
    np.testing.assert_allclose(network.backward(np.full((2, count), GREY)), count / every * term, rtol=2e-5)


@pytest.mark.parametrize("density", [1, 0.2, 0.05])
def test_a_long_product_with_bias_and_relu_equals_numpys(density):
    rng = np.random.default_rng(0)
    network = nn.Sequential([nn.Dense(13), nn.ReLU()]).build((9001,))
    store = network.params["dense_1"]
    x = rng.normal(size=(130, 9001))
    store[Buffer.MASK][...] = rng.random((13, 9001)) < density
    expected = np.maximum(x @ (store[Buffer.WEIGHTS] * store[Buffer.MASK]).T + store[Buffer.BIAS], 0)
    np.testing.assert_allclose(network.predict(x), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("every", [1, 4], ids=["dense", "sparse"])
def test_a_gradient_over_a_large_image(every):
    network, store = flat_layer(nn.Conv(1, 2), (701, 701, 1), every)
    network.backward(np.full_like(network.forward(np.full((1, 701, 701, 1), GREY)), GREY))
    np.testing.assert_allclose(store[Buffer.BIAS_GRAD], 700**2 * float(GREY), rtol=2e-5)
    np.testing.assert_allclose(store[Buffer.WEIGHTS_GRAD][store[Buffer.MASK]], 700**2 * float(GREY) ** 2, rtol=2e-5)


def test_the_loss_over_many_outputs():
    count = 200_000
    network = nn.Sequential([nn.Dense(count)]).build((1,))
    network.params["dense_1"][Buffer.BIAS][...] = np.where(np.arange(count), -0.3, 0)
    x = np.zeros((10, 1))
    y = np.arange(10) % 2
    run = wb.Experiment(network, wb.Dataset(x, y), steps=wb.Steps(1, batch_size=4)).run(progress=False, until_step=0)
    expected = math.log(1 + (count - 1) * math.exp(-0.3)) + 0.15
    assert run.evaluate(x, y)["loss"] == pytest.approx(expected, abs=2e-5)
