"""Training steps of convolutions whose work is fused or shortened, against PyTorch in float64."""

import math
from collections import Counter
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from tests.engines.test_against_torch import check_sgd_step
from tests.models import ds_cnn, mobilenet_v3, resnet8, thinned
from workbench import Buffer, nn
from workbench._data.part import Samples
from workbench._engines.native import banding, shortcuts
from workbench._engines.native.session import NativeSession
from workbench._engines.protocol import SessionConfig, State, UpdateRule
from workbench._kernels.depthwise.backward import depthwise_gradient
from workbench._kernels.depthwise.forward import depthwise
from workbench._kernels.layers import activations, elementwise, norm
from workbench._kernels.matmul import relu_backward, relu_forward, slots, sparse_backward, winograd
from workbench._kernels.runtime import threads
from workbench._ops.linear import ConvTranspose
from workbench._pruning.policy import MagnitudeCuts

pytestmark = pytest.mark.slow
HEAD = [nn.AdaptiveAvgPool(1), nn.Flatten(), nn.Dense(5)]
TOLERANCE = 1e-4


class Unsettled:
    """A model whose batch norms and biases are not at their neutral first values, which would hide mistakes."""

    def __init__(self, layers):
        self._model = nn.Sequential(layers)

    def build(self, shape):
        network = self._model.build(shape)
        rng = np.random.default_rng(5)
        for store in network.params.values():
            if Buffer.BIAS in store:
                store[Buffer.BIAS][...] = rng.normal(size=store[Buffer.BIAS].shape) / 2
            if Buffer.RUNNING_VAR in store:
                store[Buffer.WEIGHTS][...] = rng.uniform(-1, 4, store[Buffer.WEIGHTS].shape)
        return network


def check(layers, shape, batch, density=1.0, frozen=()):
    """It tries other inputs, since now and then a ReLU's is within rounding of 0, and in float64 on its other side."""
    step = partial(check_sgd_step, Unsettled([*layers, *HEAD]), shape, batch, density, TOLERANCE, frozen)
    for seed in range(2):
        with suppress(AssertionError):
            return step(inputs=np.random.default_rng(seed).normal(size=(batch, *shape)).astype(np.float32))
    return step()


@pytest.fixture
def transposing(monkeypatch):
    """The kernels are right on any processor, though only some use them."""
    monkeypatch.setattr(shortcuts, "_TRANSPOSES", True)
    monkeypatch.setattr(shortcuts, "_NEEDS_NORM", False)


@pytest.mark.parametrize("density", [1.0, 0.5])
@pytest.mark.parametrize(
    ("channels", "shape", "padding", "batch"),
    [
        ((16, 16), (8, 8), 1, 70),
        ((29, 35), (11, 7), 1, 3),
        ((32, 21), (9, 14), 0, 20),
        ((31, 40), (7, 6), [(2, 3), (0, 4)], 130),
    ],
)
def test_winograd(channels, shape, padding, batch, density, monkeypatch):
    monkeypatch.setattr("workbench._engines.native.lowering.linear.winograd_cost", forced_winograd)
    layers = [nn.Conv(channels[0], 1), nn.Tanh(), nn.Conv(channels[1], 3, padding=padding), nn.ReLU(), nn.Conv(4, 1)]
    assert {winograd.winograd, winograd.transform_gradients} <= check(layers, (*shape, 2), batch, density)


def forced_winograd(node, *, backward):
    return 0 if math.isfinite(shortcuts.winograd_cost(node, backward=backward)) else math.inf


def test_winograd_keeps_the_precision_that_other_layers_are_held_to():
    layers = [nn.Conv(32, 1), nn.Tanh(), nn.Conv(32, 3, padding=1), nn.Tanh(), nn.Flatten(), nn.Dense(5)]
    assert winograd.transform_gradients in check_sgd_step(nn.Sequential(layers), (12, 12, 3), 70, 1.0, 2e-5)


def test_winograd_is_left_out_where_it_would_be_slower():
    """Patches of 4 x 4 cover a 5 x 5 image badly, and two channels do not repay their transforms."""
    for channels, side in ((16, 5), (2, 16)):
        layers = [nn.Conv(channels, 1), nn.Conv(channels, 3, padding=1)]
        assert winograd.winograd not in check(layers, (side, side, 1), 5)


@pytest.mark.usefixtures("transposing")
@pytest.mark.parametrize(
    "before",
    [[nn.BatchNorm(), nn.ReLU()], [nn.BatchNorm(), nn.ReLU6()], [nn.ReLU()], [nn.ReLU6()]],
    ids=lambda layers: "+".join(type(layer).__name__ for layer in layers),
)
@pytest.mark.parametrize(
    ("channels", "convolution", "after"),
    [
        (64, nn.Conv(64, 1), [nn.BatchNorm()]),
        (101, nn.Conv(124, 1, bias=False), [nn.ReLU()]),
        (70, nn.Conv(108, 1), [nn.BatchNorm()]),
        (9, nn.Conv(45, 3, stride=(1, 2), padding=1), [nn.BatchNorm(), nn.Tanh()]),
        (20, nn.Conv(14, (2, 3), dilation=2, padding=2), []),
        (12, nn.Conv(208, 1, stride=2), []),
        (10, ConvTranspose(16, 2, stride=2), []),
    ],
)
def test_a_convolution_skips_the_zeros_of_a_relu(before, channels, convolution, after):
    kernels = check([nn.Conv(channels, 1), *before, convolution, *after, nn.Conv(3, 1), nn.Tanh()], (7, 8, 2), 67, 0.9)
    assert relu_backward.relu_backward in kernels
    assert (relu_forward.relu_forward in kernels) == (channels >= 64)


@pytest.mark.usefixtures("transposing")
def test_a_relu_may_be_on_in_any_number_of_lanes():
    """Channel c is on for c of the 64 samples, whichever they are."""
    rng = np.random.default_rng(0)
    ranks = rng.permuted(np.tile(np.arange(64)[:, None, None, None], (1, 6, 6, 65)), axis=0)
    x = (rng.uniform(0.5, 1, ranks.shape) * np.where(ranks < np.arange(65), 1, -1)).astype(np.float32)
    model = nn.Sequential([nn.Conv(65, 1, groups=65, name="copy"), nn.ReLU(), nn.Conv(64, 1), nn.Tanh(), *HEAD])
    network = model.build(x.shape[1:])
    network.params["copy"][Buffer.WEIGHTS][...] = 1
    network.params["copy"][Buffer.BIAS][...] = 0
    kernels = check_sgd_step(SimpleNamespace(build=lambda shape: network), x.shape[1:], 64, 1.0, TOLERANCE, inputs=x)
    assert relu_backward.relu_backward in kernels


@pytest.mark.usefixtures("transposing")
@pytest.mark.parametrize(
    ("convolution", "shape", "batch"),
    [
        (nn.Conv(64, (10, 4), stride=2, padding="same"), (15, 10, 1), 67),
        (nn.Conv(16, 3, padding=1), (7, 8, 3), 130),
        (nn.Conv(48, 3, padding=1), (7, 8, 3), 70),
        (nn.Conv(32, 5, dilation=3, padding=14), (40, 7), 5),
    ],
)
def test_a_first_convolution_takes_its_gradient_from_slots(convolution, shape, batch):
    layers = [convolution, nn.BatchNorm(), nn.ReLU(), nn.Conv(3, 1), nn.Tanh()]
    assert slots.slot_weight_gradient in check(layers, shape, batch, 0.9)


@pytest.mark.parametrize("stride", [1, 2, (2, 3)])
@pytest.mark.parametrize("shape", [(9, 7), (8, 12)])
def test_a_sparse_convolution_takes_its_sites_singly_or_in_pairs(shape, stride):
    """Odd sides, strides and the ends of shards all leave some sites without a partner."""
    layers = [nn.Conv(12, 1), nn.ReLU(), nn.Conv(40, 3, stride=stride, padding=1), nn.ReLU(), nn.Conv(9, 3, padding=1)]
    assert sparse_backward.sparse_backward in check(layers, (*shape, 2), 150, 0.16)


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.ReLU6(), nn.Hardswish(), nn.SiLU(), None], ids=str)
@pytest.mark.parametrize("convolution", [nn.Conv(9, 1), nn.Conv(60, 3, padding=1), nn.Conv(70, 3, stride=2)], ids=str)
def test_a_sparse_convolution_does_the_backward_work_of_the_batch_norm_before_it(convolution, activation):
    """The wide ones have several panels, of which only the last may finish the gradient."""
    layers = [nn.Conv(12, 1), nn.BatchNorm(), *([activation] if activation else []), convolution, nn.Tanh()]
    kernels = check(layers, (9, 7, 2), 150, 0.16)
    assert sparse_backward.sparse_backward in kernels
    network = thinned(nn.Sequential([*layers, *HEAD]).build((9, 7, 2)), 0.16)
    stages = stages_of(session_on(network, np.zeros((150, 9, 7, 2), np.float32)))
    (fused,) = (stage["sums"] is not None for stage in stages if stage.kernel is sparse_backward.sparse_backward)
    assert fused == (not isinstance(activation, nn.SiLU))


@pytest.mark.parametrize("density", [1.0, 0.3])
@pytest.mark.parametrize("activation", [nn.ReLU(), nn.ReLU6(), nn.Hardswish(), nn.SiLU(), None], ids=str)
@pytest.mark.parametrize(
    ("options", "shape", "batch"),
    [
        ({"kernel_size": 3, "padding": 1}, (6, 5), 130),
        ({"kernel_size": 5, "stride": 2, "padding": 2}, (9, 8), 67),
        ({"kernel_size": 2, "stride": 3, "dilation": 2, "padding": 4}, (1100,), 3),
        ({"kernel_size": 2}, (4, 3, 4), 1100),
    ],
)
def test_a_depthwise_convolution_does_the_work_of_its_batch_norms(options, shape, batch, activation, density):
    normed = [nn.BatchNorm(), *([activation] if activation else [])]
    layers = [nn.Conv(7, 1), *normed, nn.Conv(7, groups=7, **options), *normed, nn.Conv(3, 1), nn.Tanh()]
    assert {depthwise, depthwise_gradient} <= check(layers, (*shape, 2), batch, density)


def random_block(rng, channels):
    def activation():
        return [[], [nn.ReLU()], [nn.ReLU()], [nn.ReLU6()], [nn.Hardswish()], [nn.GELU()]][rng.integers(6)]

    def convolution(width, groups=1, stride=1):
        size = int(rng.choice([1, 3])) if groups == 1 else 3
        layer = nn.Conv(width, size, stride=stride, padding="same", groups=groups, bias=bool(rng.integers(2)))
        return [layer, *[nn.BatchNorm()] * int(rng.integers(4) > 0), *activation()]

    width = int(rng.choice([3, 16, 30, 64]))
    gate = nn.Gate([nn.AdaptiveAvgPool(1), nn.Conv(4, 1), nn.ReLU(), nn.Conv(channels, 1), nn.Hardsigmoid()])
    return [
        (convolution(width, stride=int(rng.integers(1, 3))), width),
        (convolution(channels, groups=channels), channels),
        ([nn.Residual(convolution(width) + convolution(channels)), *activation()], channels),
        ([nn.Residual(convolution(width), shortcut=convolution(width)), *activation()], width),
        ([nn.Concat([convolution(5), convolution(channels, groups=channels)])], 5 + channels),
        ([gate], channels),
    ][rng.integers(6)]


@pytest.mark.usefixtures("transposing")
def test_random_models():
    rng = np.random.default_rng(0)
    used = Counter()
    for _ in range(120):
        layers, channels = [], 3
        for _ in range(4):
            block, channels = random_block(rng, channels)
            layers += block
        frozen = ["conv_2"] if rng.integers(5) == 0 else ()
        used.update(check(layers, (12, 12, 3), int(rng.choice([5, 66])), rng.choice([1, 1, 0.4, 0.1]), frozen))
    fused = (winograd.winograd, relu_backward.relu_backward, sparse_backward.sparse_backward, elementwise.spread)
    assert min(used[kernel] for kernel in (*fused, depthwise_gradient)) >= 3


def test_a_batch_norm_keeps_a_small_variance_around_a_large_mean():
    x = (1000 + np.random.default_rng(0).normal(size=(70, 9, 9, 4)) / 100).astype(np.float32)
    for before in ([], [nn.Conv(4, 1, groups=4)]):
        network = nn.Sequential([*before, nn.BatchNorm(momentum=1, name="norm"), *HEAD]).build(x.shape[1:])
        for store in list(network.params.values())[: len(before)]:
            store[Buffer.WEIGHTS][...] = 1
            store[Buffer.BIAS][...] = 0
        variance = trained(network, x, steps=1).params["norm"][Buffer.RUNNING_VAR]
        np.testing.assert_allclose(variance, x.astype(np.float64).var(axis=(0, 1, 2), ddof=1), rtol=1e-5)


@pytest.mark.usefixtures("transposing")
@pytest.mark.parametrize("batch", [9, 70, 128])
def test_a_convolution_behind_a_relu_gathers_a_small_variance_around_a_large_mean(batch):
    x = (1000 + np.random.default_rng(0).normal(size=(batch, 20, 21, 56)) / 100).astype(np.float32)
    layers = [nn.ReLU(), nn.Conv(56, 1, name="copy"), nn.BatchNorm(momentum=1, name="norm"), *HEAD]
    network = nn.Sequential(layers).build(x.shape[1:])
    network.params["copy"][Buffer.WEIGHTS].flat = np.eye(56)
    network.params["copy"][Buffer.BIAS][...] = 0
    stages = Counter(stage.kernel for stage in stages_of(session_on(network, x)))
    assert (stages[relu_forward.relu_forward], stages[norm.gather_moments]) == (1, 0)
    store = trained(network, x, steps=1).params["norm"]
    np.testing.assert_allclose(store[Buffer.RUNNING_MEAN], x.mean(axis=(0, 1, 2), dtype=np.float64), rtol=1e-7)
    np.testing.assert_allclose(store[Buffer.RUNNING_VAR], x.var(axis=(0, 1, 2), dtype=np.float64, ddof=1), rtol=1e-5)


def calls_of(session):
    return [call for phase in session._programs.step._phases for call in phase.calls]


def stages_of(session):
    return [stage for call in calls_of(session) for stage in getattr(call, "stages", [])]


def session_on(network, x, cuts=None):
    samples = Samples(x, np.arange(len(x)), np.arange(len(x), dtype=np.int32) % 5)
    config = SessionConfig(network._graph, samples, len(x), UpdateRule("sgd"), 0, cuts)
    return NativeSession(config, State(network.params))


def trained(network, x, steps):
    session = session_on(network, x)
    session.train(0, np.tile(np.arange(len(x)), (steps, 1)), np.full(steps, 0.1))
    return session.export()


@pytest.mark.parametrize("density", [1.0, 0.1])
@pytest.mark.parametrize("model", [ds_cnn, resnet8, mobilenet_v3])
def test_bits_do_not_depend_on_threads(model, density, monkeypatch):
    layers, shape = model()
    x = np.random.default_rng(0).random((70, *shape), dtype=np.float32)
    results = []
    for count in (1, 2, 7):
        monkeypatch.setattr(threads.config, "NUMBA_NUM_THREADS", count)
        state = trained(thinned(layers.build(shape), density), x, steps=2)
        results.append({name: dict(store) for name, store in state.params.items()})
    np.testing.assert_equal(results[1:], results[:1] * 2)


@pytest.mark.usefixtures("transposing")
def test_a_step_keeps_one_array_for_each_convolution_and_its_batch_norm():
    """DS-CNN has nine. Without fusion, each would keep its output and the batch norm's too."""
    layers, shape = ds_cnn()
    session = session_on(layers.build(shape), np.zeros((128, *shape), np.float32))
    large = [scratch for call in calls_of(session) for scratch in call.scratches() if scratch.size == 128 * 125 * 64]
    assert 9 <= len({scratch.array.ctypes.data for scratch in large}) <= 10
    stages = Counter(stage.kernel for stage in stages_of(session))
    assert stages[norm.gather_moments] == 1  # All but the first convolution gather their own.
    assert stages[activations.activation_gradient] <= 5


@pytest.mark.parametrize("after", [[], [nn.MaxPool(2)]], ids=["Winograd", "pooled"])
def test_a_first_probe_after_some_cuts_equals_that_of_a_new_session(after):
    """These layers train without their transposed matrix, which the probe needs."""
    layers = [nn.Conv(32, 1), nn.Tanh(), nn.Conv(32, 3, padding=1), *after, nn.Tanh(), *HEAD]
    network = thinned(nn.Sequential(layers).build((16, 16, 2)), 0.6)
    x = np.random.default_rng(0).random((4, 16, 16, 2), dtype=np.float32)
    targets = network.params["conv_2"][Buffer.MASK].sum() - np.array([[3], [500], [503]])
    session = session_on(network, x, MagnitudeCuts([{"conv_2": 1}], lambda first, stop: targets[first:stop]))
    batch = np.arange(4)
    for step in range(3):
        session.train(step, batch[None], np.array([0.1]))
        fresh = session_on(SimpleNamespace(_graph=network._graph, params=session.export().params), x)
        np.testing.assert_array_equal(*(each.probe(step, batch)["conv_1"].gradients for each in (session, fresh)))


def test_a_long_chain_of_lazy_stages_is_cut_into_short_ones():
    network = nn.Sequential([nn.Conv(3, 1), *[nn.BatchNorm()] * 150, *HEAD]).build((4, 4, 2))
    calls = calls_of(session_on(network, np.zeros((3, 4, 4, 2))))
    assert max(len(getattr(call, "stages", [])) for call in calls) <= 2 * banding._MOST_STAGES + 2
    check([nn.Conv(3, 1), *[nn.BatchNorm()] * 40, nn.Tanh()], (4, 4, 2), 20)
