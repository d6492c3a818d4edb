"""Outputs and gradients of every layer, dense and sparse, and whole training steps."""

from collections import Counter
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.graphs import network_of, random_graph
from tests.models import ds_cnn, resnet8, small_cnn, thinned
from tests.reference import Reference, assert_close, torch
from workbench import Buffer, nn
from workbench._data.part import Samples
from workbench._engines.native import parameters
from workbench._engines.native.session import NativeSession
from workbench._engines.protocol import SessionConfig, State, UpdateRule
from workbench._kernels.matmul import relu_gradient, sparse_input
from workbench._kernels.pooling import conv_pool, conv_pool_backward, small_conv_pool
from workbench._kernels.runtime import threads
from workbench._kernels.runtime.threads import thread_limit

DENSITIES = [1.0, 0.8, 0.3, 0.04]  # Dense, dense with a mask, and narrow and wide sparse panels.


def check_passes(layers, shape, batch, density=1.0):
    rng = np.random.default_rng(1)
    network = thinned(nn.Sequential(layers).build(shape), density)
    for store in network.params.values():
        if Buffer.RUNNING_VAR in store:
            for key in (Buffer.WEIGHTS, Buffer.BIAS, Buffer.RUNNING_MEAN, Buffer.RUNNING_VAR):
                store[key][...] = rng.uniform(0.5, 1.5, store[key].shape)
    reference = Reference(network)
    x = rng.normal(size=(batch, *shape)).astype(np.float32)
    source = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    assert_close(network.predict(x), reference(source, training=False), "predict")

    expected = reference(source)
    assert_close(network.forward(x), expected, "forward")
    grad = rng.normal(size=expected.shape).astype(np.float32)
    expected.backward(torch.tensor(grad, dtype=torch.float64))
    assert_close(network.backward(grad), source.grad, "input gradient")
    for name, output in reference.outputs.items():
        assert_close(network.params[name][Buffer.OUTPUT], output, name)
        assert_close(network.params[name][Buffer.NEURON_GRAD], output.grad, name)
    gradients = {Buffer.WEIGHTS: Buffer.WEIGHTS_GRAD, Buffer.BIAS: Buffer.BIAS_GRAD}
    for (name, key), tensor in reference.tensors.items():
        if key in gradients:
            # A bias before a batch norm has a gradient of 0: a sum that cancels.
            terms = float(reference.outputs[name].grad.norm())
            assert_close(network.params[name][gradients[key]], tensor.grad, (name, key), scale=terms)
        elif key != Buffer.MASK:
            assert_close(network.params[name][key], tensor, (name, key))


@pytest.mark.slow
@pytest.mark.parametrize("density", DENSITIES)
@pytest.mark.parametrize("batch", [1, 63, 65, 200])
@pytest.mark.parametrize("units", [1, 7, 301])
def test_dense_at_odd_sizes(units, batch, density):
    check_passes([nn.Dense(units), nn.Tanh(), nn.Dense(130, bias=False), nn.Dense(units)], (203,), batch, density)


@pytest.mark.slow
@pytest.mark.parametrize("density", DENSITIES)
def test_dense_wider_than_a_panel_and_a_task(density):
    check_passes([nn.Dense(1100), nn.Dense(128), nn.Dense(3)], (1152,), 70, density)


@pytest.mark.parametrize("layer", [nn.ReLU(), nn.LeakyReLU(0.2), nn.LeakyReLU(-0.5), nn.Sigmoid(), nn.Tanh()], ids=repr)
def test_activations(layer):
    check_passes([layer, nn.Flatten(), nn.Dense(9), layer, layer], (5, 3), 65)


@st.composite
def convolutions(draw):
    rank = draw(st.integers(1, 3))

    def sizes(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    groups = draw(st.sampled_from([1, 1, 2, 5]))
    padding = draw(st.sampled_from(["same", sizes(0, 3), tuple(zip(sizes(0, 2), sizes(0, 2), strict=True))]))
    options = {"stride": sizes(1, 3), "dilation": sizes(1, 2), "padding": padding, "bias": draw(st.booleans())}
    layer = nn.Conv(groups * draw(st.integers(1, 13)), sizes(1, 4), groups=groups, **options)
    shape = (*sizes(1, 12 // rank + 2), groups * draw(st.integers(1, 13)))
    try:
        layer.output_shape(shape)
    except ValueError:
        assume(False)
    return layer, shape


@pytest.mark.slow
@settings(max_examples=120)
@given(convolutions(), st.sampled_from([1, 3, 65, 130]), st.sampled_from(DENSITIES))
def test_convolution(case, batch, density):
    check_passes([case[0]], case[1], batch, density)


@pytest.mark.slow
@settings(max_examples=30)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.sampled_from([5, 63, 64, 130]), st.floats(0, 1))
def test_batch_norm(shape, batch, momentum):
    check_passes([nn.BatchNorm(momentum=momentum, eps=1e-3), nn.Tanh()], tuple(shape), batch)


def mixed(rank):
    inner = nn.Residual([nn.ReLU(), nn.Conv(6, 3, padding=1, groups=6), nn.ReLU()])
    return [
        nn.Conv(4, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool(3, stride=2, padding=1),
        nn.Residual([nn.Conv(6, 3, stride=2, padding=1), nn.BatchNorm(), inner], shortcut=[nn.Conv(6, 1, stride=2)]),
        nn.ReLU(),
        nn.Residual([]),
        nn.AvgPool(2, stride=1, padding=1, count_include_pad=False),
        nn.ReLU(),
        nn.AdaptiveAvgPool(2),
        nn.Flatten(),
        nn.ReLU(),
        nn.Dense(5),
    ], (*[7] * rank, 2)


@pytest.mark.parametrize("density", [1.0, 0.3])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_nested_residuals_and_pools(rank, density):
    check_passes(*mixed(rank), 67, density)


def check_sgd_step(model, shape, batch, density, tolerance, frozen=(), inputs=None):
    """Training fuses ReLUs and reuses buffers, which `forward` and `backward` do not."""
    rng = np.random.default_rng(2)
    network = thinned(model.build(shape), density)
    x = rng.normal(size=(batch, *shape)).astype(np.float32)
    y = rng.integers(5, size=batch, dtype=np.int32)
    x = x if inputs is None else inputs
    samples = Samples(x, np.arange(batch), y)
    rule = UpdateRule("sgd")
    session = NativeSession(SessionConfig(network._graph, samples, batch, rule, 0, None, frozen), State(network.params))
    (loss,), _ = session.train(0, np.arange(batch)[None], np.array([1.0]))

    reference = Reference(network)
    expected = torch.nn.functional.cross_entropy(
        reference(torch.tensor(x / 255 if x.dtype == np.uint8 else x).double()), torch.tensor(y).long()
    )
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    largest = max(float(tensor.grad.abs().max()) for tensor in reference.parameters())
    trained = session.export().params
    for (name, key), tensor in reference.tensors.items():
        if tensor.requires_grad:
            mask = network.params[name].get(Buffer.MASK, 1) if key == Buffer.WEIGHTS else 1
            change = network.params[name][key] * mask - trained[name][key]
            assert_close(change, tensor.grad * (name not in frozen), (name, key), tolerance, scale=largest)
        elif key != Buffer.MASK:
            assert_close(trained[name][key], tensor, (name, key))
    calls = [call for phase in session._programs.step._phases for call in phase.calls]
    return {stage.kernel for call in calls for stage in getattr(call, "stages", [call])}


@pytest.mark.parametrize("density", [1.0, 0.3])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_fused_step(rank, density):
    layers, shape = mixed(rank)
    check_sgd_step(nn.Sequential(layers), shape, 67, density, 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("density", [1.0, 0.2])
@pytest.mark.parametrize("model", [small_cnn, ds_cnn, resnet8])
def test_one_sgd_step_of_known_models(model, density):
    # Among a million ReLUs, a few inputs lie within rounding of 0 and fall on the other side in float64.
    check_sgd_step(*model(), 9, density, 2e-3)


@pytest.mark.parametrize("batch", [1, 129, 300])
@pytest.mark.parametrize(("inputs", "density"), [(128, 1.0), (203, 0.8), (240, 1.0), (803, 0.4), (4099, 0.5)])
def test_a_gradient_through_a_relu_skips_its_zeros(inputs, batch, density):
    layers = [nn.Dense(131), nn.ReLU(), nn.Dense(33, bias=False), nn.ReLU6(), nn.Dense(5)]
    with mock.patch.object(parameters, "_LARGE_TIERS", [parameters._SHORTCUT_TIER]):  # AVX-512 has none.
        kernels = check_sgd_step(nn.Sequential(layers), (inputs,), batch, density, 2e-5)
    assert relu_gradient.relu_weight_gradient in kernels


def mostly_zeros(batch, inputs, dtype):
    rng = np.random.default_rng(3)
    values = rng.integers(1, 256, (batch, inputs)) if dtype == np.uint8 else rng.normal(size=(batch, inputs))
    x = (values * (rng.random((batch, inputs)) < 0.1)).astype(dtype)
    x[0], x[-1] = 0, values[-1]  # An empty list, and a full one.
    return x


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize(
    ("inputs", "units", "batch"), [(128, 128, 20), (203, 131, 128), (303, 301, 65), (784, 1100, 300), (192, 177, 700)]
)
def test_a_product_skips_the_zeros_of_its_input(inputs, units, batch, dtype):
    layers = [nn.Dense(units), nn.ReLU(), nn.Dense(130, bias=False), nn.Tanh(), nn.Dense(5)]
    with thread_limit(2):
        x = mostly_zeros(batch, inputs, dtype)
        assert sparse_input.sparse_input_matmul in check_sgd_step(
            nn.Sequential(layers), (inputs,), batch, 0.9, 2e-5, inputs=x
        )


@pytest.mark.parametrize("units", [129, 193, 257, 321])
@pytest.mark.parametrize("cores", [2, 3, 4])
def test_threads_share_a_products_rows_by_whole_vectors(units, cores, monkeypatch):
    """One row is left over for the last vector."""
    monkeypatch.setattr(threads.config, "NUMBA_NUM_THREADS", cores)
    model = nn.Sequential([nn.Dense(units), nn.ReLU(), nn.Dense(5)])
    kernels = check_sgd_step(model, (150,), 70, 1.0, 2e-5, inputs=mostly_zeros(70, 150, np.uint8))
    assert sparse_input.sparse_input_matmul in kernels or units < 64 * cores


def test_an_input_that_is_mostly_zeros_still_reaches_its_other_readers():
    layers = [nn.Flatten(), nn.Residual([nn.Dense(256), nn.ReLU(), nn.Dense(130)]), nn.Dense(5)]
    check_sgd_step(nn.Sequential(layers), (130,), 70, 1.0, 2e-5, inputs=mostly_zeros(70, 130, np.float32))


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("first", [[], [nn.ReLU6()]], ids=["from the data", "from a layer"])
@pytest.mark.parametrize("inputs", [128, 203, 207, 800])
def test_skipping_zeros_changes_no_bit(inputs, first, dtype):
    """`forward` multiplies every zero."""
    network = nn.Sequential([*first, nn.Dense(299)]).build((inputs,))
    x = mostly_zeros(200, inputs, dtype)
    network.params["dense_1"][Buffer.BIAS][:] = np.linspace(-1, 1, 299)
    np.testing.assert_array_equal(network.predict(x), network.forward(x))


@pytest.mark.parametrize("weight", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_shows_under_a_zero(weight):
    network = nn.Sequential([nn.Dense(299)]).build((203,))
    network.params["dense_1"][Buffer.WEIGHTS][298, 202] = weight
    outputs = network.predict(mostly_zeros(70, 203, np.float32)[:-1] * (np.arange(203) < 202))
    assert (np.isnan(outputs) == (np.arange(299) == 298)).all()


def test_no_gradient_passes_a_unit_that_is_off_for_every_sample():
    """Samples so alike turn half the units off for all."""
    layers = [nn.Dense(1200), nn.ReLU(), nn.Dense(5)]
    x = (1 + np.random.default_rng(3).normal(size=(70, 4)) / 20).astype(np.float32)
    check_sgd_step(nn.Sequential(layers), (4,), 70, 1.0, 2e-5, inputs=x)


@pytest.mark.parametrize("after", [[nn.ReLU()], []], ids=["rectified", "plain"])
@pytest.mark.parametrize(
    ("convolution", "window", "shape"),
    [
        (nn.Conv(16, 3, padding=1), 2, (12, 9, 1)),
        (nn.Conv(7, 3, stride=(1, 2), bias=False), 2, (8, 13, 3)),
        (nn.Conv(2, 5, padding=2), 4, (21, 2)),
    ],
    ids=str,
)
def test_a_short_convolution_is_pooled_in_registers(convolution, window, shape, after):
    model = nn.Sequential([convolution, *after, nn.MaxPool(window), nn.Flatten(), nn.Dense(5)])
    assert small_conv_pool.small_conv_max_pool in check_sgd_step(model, shape, 70, 0.9, 5e-5)
    network = nn.Sequential([convolution, *after, nn.MaxPool(window)]).build(shape)
    x = np.random.default_rng(0).normal(size=(70, *shape)).astype(np.float32)
    np.testing.assert_array_equal(network.predict(x), network.forward(x))


def test_a_nan_in_any_member_of_a_window_reaches_its_maximum():
    network = nn.Sequential([nn.Conv(2, 1), nn.MaxPool(4)]).build((16, 1))
    network.params["conv_1"][Buffer.WEIGHTS][...] = np.inf
    x = np.tile(1 - np.eye(4, dtype=np.float32).reshape(16, 1), (9, 1, 1))
    assert np.isnan(network.predict(x)).all()


def test_a_convolution_with_more_filters_than_are_listed_at_once_is_pooled():
    layers = [nn.Conv(530, 2), nn.ReLU(), nn.MaxPool(2), nn.Flatten(), nn.Dense(5)]
    assert conv_pool.conv_max_pool in check_sgd_step(nn.Sequential(layers), (9, 2), 3, 1.0, 2e-5)


@pytest.mark.slow
def test_a_convolution_and_its_pool_go_backward_by_the_argmax():
    rng = np.random.default_rng(0)
    used = Counter()
    while used.total() < 60:
        rank, sizes = int(rng.integers(1, 4)), lambda low, high: tuple(rng.integers(low, high + 1, rank).tolist())  # noqa: B023
        options = {"stride": sizes(1, 2), "dilation": sizes(1, 2), "bias": bool(rng.integers(2))}
        options["padding"] = tuple(zip(sizes(0, 2), sizes(0, 2), strict=True))
        window = sizes(2, 3)
        pool = nn.MaxPool(window, stride=tuple(np.add(window, sizes(0, 1)).tolist()), ceil_mode=bool(rng.integers(2)))
        after = [[nn.ReLU(), pool], [pool, nn.ReLU()], [pool], [nn.ReLU(), nn.AdaptiveMaxPool(2)]][rng.integers(4)]
        before = [[], [nn.Conv(int(rng.choice([3, 8, 17])), 1), nn.ReLU()]][rng.integers(2)]
        convolution = nn.Conv(int(rng.integers(1, 20)), sizes(1, 3), name="pooled", **options)
        model = nn.Sequential([*before, convolution, *after, nn.Flatten(), nn.Dense(5)])
        shape = (*sizes(*[(20, 60), (9, 17), (7, 10)][rank - 1]), int(rng.choice([1, 3, 16])))
        try:
            model.output_shape(shape)
        except ValueError:
            continue
        batch = int(rng.choice([2, 70]))
        density = rng.choice([1, 0.7, 0.35, 0.1])
        kernels = check_sgd_step(model, shape, batch, density, 5e-5, ["pooled"] * (used.total() % 9 == 0))
        used[conv_pool.conv_max_pool in kernels, conv_pool_backward.conv_max_pool_gradient in kernels] += 1
    assert used[True, True] >= 15
    assert used[True, False] >= 5


@pytest.mark.parametrize("seed", range(12))
def test_one_sgd_step_of_any_graph(seed):
    """An output with several readers must outlive them all, take no fused ReLU, and get the sum of their gradients."""
    graph = random_graph(np.random.default_rng(seed))
    check_sgd_step(SimpleNamespace(build=lambda shape: network_of(graph)), graph.input_shape, 67, 1.0, 2e-5)
