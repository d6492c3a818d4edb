"""Concat, Gate and the other layers of modern models, as users write them."""

import numpy as np
import pytest

import workbench as wb
from tests.graphs import ROUTES, assert_agrees_with_the_interpreter, graph_from, network_of
from tests.models import thinned
from tests.ops.moves import random_move
from workbench import Buffer, nn
from workbench._files import container
from workbench._graph.interpreter import interpret
from workbench._ops.containers import build_graph
from workbench._ops.linear import ConvTranspose
from workbench._ops.reshape import Rearrange, sources_of

SQUEEZE = [nn.AdaptiveAvgPool(1), nn.Flatten(), nn.Dense(3), nn.ReLU(), nn.Dense(6), nn.Hardsigmoid()]
BLOCKS = {
    "concat": nn.Concat([[], [nn.Conv(3, 1), nn.ReLU()], [nn.Concat([[nn.Conv(2, 3, padding=1)], []])]]),
    "one branch": nn.Concat([[nn.Conv(3, 1)]]),
    "flat concat": nn.Concat([[nn.Flatten()], [nn.AdaptiveMaxPool(1), nn.Flatten()]]),
    "gate by channel": nn.Gate(SQUEEZE),
    "gate by place": nn.Gate([nn.Conv(1, 3, padding=1), nn.Sigmoid()]),
    "gate by row": nn.Gate([nn.AdaptiveAvgPool((4, 1)), nn.Conv(6, 1)]),
    "gate by one number": nn.Gate([nn.Flatten(), nn.Dense(1)]),
    "square": nn.Gate([]),
}


def model_with(block):
    return nn.Sequential([nn.Conv(6, 2), nn.PReLU(), block, nn.ReLU(), nn.Flatten(), nn.Dense(3)])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", BLOCKS)
def test_each_back_end_agrees_with_the_interpreter(name, route, tmp_path):
    network = network_of(build_graph(model_with(BLOCKS[name]), (5, 4, 2)), 0.8)
    network.params["conv_1"][Buffer.MASK][2] = False
    assert_agrees_with_the_interpreter(network, ROUTES[route], tmp_path)


@pytest.mark.parametrize("name", BLOCKS)
def test_a_step_follows_the_slope_of_the_loss(name):
    """A training step fuses kernels that `backward` keeps apart, so it is held against differences of the loss."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(70, 5, 4, 2)), rng.normal(size=(70, 3))
    start = model_with(BLOCKS[name]).build((5, 4, 2))
    plan = wb.Experiment(
        start, wb.Dataset(x, y, validation=(x, y)), steps=wb.Steps(1, batch_size=70), optimizer=wb.optim.SGD(1)
    )
    after = plan.run(progress=False).network
    for node in start._graph.nodes:
        for key in node.parameter_shapes.keys() - {Buffer.MASK}:
            values, losses = start.params[node.name][key], []
            direction = rng.normal(size=values.shape)
            for sign in (1, -1):
                start.params[node.name][key] = values + sign * 1e-6 * direction
                losses.append(np.mean((interpret(start._graph, start.params, x) - y) ** 2))
            start.params[node.name][key] = values
            stepped = np.sum((values - after.params[node.name][key]) * direction)
            assert stepped == pytest.approx((losses[0] - losses[1]) / 2e-6, rel=1e-3, abs=1e-5), (node.name, key)


def test_worked_examples():
    x = np.array([[[1, -2], [3, 4]]], np.float32)
    joined = nn.Sequential([nn.Concat([[], [nn.ReLU()]])]).build((2, 2))
    assert joined.predict(x).tolist() == [[[1, -2, 1, 0], [3, 4, 3, 4]]]
    gated = nn.Sequential([nn.Gate([nn.AdaptiveMaxPool(1), nn.Flatten()])]).build((2, 2))
    assert gated.predict(x).tolist() == [[[3, -8], [9, 16]]]
    assert nn.Sequential([nn.Flatten(channels_first=True)]).build((2, 2)).predict(x).tolist() == [[1, 3, -2, 4]]


@pytest.mark.parametrize(
    "layer",
    [
        *BLOCKS.values(),
        *(nn.Concat([[]], name="all"), nn.Clip(None, 1), nn.GELU(approximate="tanh"), nn.ELU(2), nn.PReLU(shared=True)),
        *(nn.AdaptiveMaxPool((2, 3)), nn.Dropout(0.5, channels=True), nn.Flatten(channels_first=True)),
    ],
    ids=repr,
)
def test_a_layer_prints_as_its_code_and_is_saved(layer, tmp_path):
    assert eval(repr(layer), vars(nn)) == layer
    model = nn.Sequential([nn.Conv(6, 2), layer])
    model.build((5, 4, 2)).save(tmp_path / "network")
    assert wb.load_network(tmp_path / "network")._graph.source == model


def test_new_options_at_their_defaults_are_in_no_file(tmp_path):
    nn.Sequential([nn.Dropout(0.5, channels=False), nn.Flatten()]).build((3, 2)).save(tmp_path / "network")
    assert container.read(tmp_path / "network", "network")[0]["model"]["layers"] == [
        {"type": "Dropout", "name": None, "rate": 0.5},
        {"type": "Flatten", "name": None},
    ]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: nn.Concat([]), ValueError, "at least one branch"),
        (lambda: nn.Concat([nn.ReLU()]), TypeError, r"branches\[0\] .* must be a list of layers"),
        (lambda: nn.Concat(nn.ReLU()), TypeError, "list of lists"),
        (
            lambda: nn.Concat([[], [nn.Conv(2, 2)]]).output_shape((4, 3)),
            ValueError,
            r"\(4, 3\), \(3, 2\); to be joined",
        ),
        (
            lambda: model_with(nn.Gate([nn.Conv(5, 1)])).build((5, 4, 2)),
            ValueError,
            r"'gate_1'.*\(4, 3, 6\) and \(4, 3, 5\)",
        ),
        (lambda: nn.Clip(None, None), ValueError, "must not both be None"),
        (lambda: nn.Clip(1, 0), ValueError, r"high \(0\) must be at least 1"),
        (lambda: nn.GELU(approximate="sigmoid"), ValueError, "one of 'none', 'tanh'"),
        (lambda: nn.PReLU(shared=1), TypeError, "True or False"),
        (lambda: Rearrange((2,), ((0, 9),)).output_shape((4,)), ValueError, "must lie within the input"),
        (lambda: Rearrange((3,), ((0, 1),)), ValueError, "a position for each value"),
    ],
)
def test_refusals(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_channel_dropout_treats_all_positions_alike_and_every_sample_by_itself():
    network = nn.Sequential([nn.Dropout(0.25, channels=True)]).build((3, 2, 40))
    y = network.forward(np.ones((200, 3, 2, 40))).reshape(200, 6, 40)
    assert (y == y[:, :1]).all()
    assert np.unique(y).tolist() == [0, np.float32(4 / 3)]
    assert (y == 0).mean() == pytest.approx(0.25, abs=0.02)
    assert len(np.unique(y[:, 0], axis=0)) == 200
    assert np.array_equal(network.backward(np.ones((200, 3, 2, 40))).reshape(y.shape), y)


@pytest.mark.parametrize(
    "layer",
    [
        nn.ReLU6(),
        nn.Hardswish(),
        nn.Hardsigmoid(),
        nn.SiLU(),
        nn.ELU(0.5),
        nn.Clip(-3, 6),
        nn.GELU(),
        nn.GELU(approximate="tanh"),
    ],
    ids=repr,
)
def test_activations_are_pytorchs_on_their_kinks_and_far_out(layer):
    torch = pytest.importorskip("torch")
    x = np.concatenate([np.arange(-8, 8, 1 / 16), [-1e4, -90, 1e-6, 90, 1e4]]).astype(np.float32)[:, None]
    network, tensor = nn.Sequential([layer]).build((1,)), torch.tensor(x, dtype=torch.float64, requires_grad=True)
    expected = wb.interop.to_torch(network)(tensor)
    expected.sum().backward()
    np.testing.assert_allclose(network.forward(x), expected.detach(), rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(network.backward(np.ones_like(x)), tensor.grad, rtol=1e-6, atol=2e-6)
    assert np.isnan(network.forward(np.full((1, 1), 3e38, np.float32))).sum() == 0


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "size"), [((7, 3), 3), ((5, 6, 9), (2, 4)), ((3, 4, 5, 2), 2), ((2, 1), 5)])
def test_an_adaptive_max_pool_on_arrays_is_pytorchs(shape, size):
    torch = pytest.importorskip("torch")
    x, pool = np.random.default_rng(0).normal(size=(3, *shape)).astype(np.float32), nn.AdaptiveMaxPool(size)
    tensor = torch.tensor(x, requires_grad=True)
    theirs = getattr(torch.nn, f"AdaptiveMaxPool{len(shape) - 1}d")(size, return_indices=True)(tensor.movedim(-1, 1))
    theirs[0].square().sum().backward()
    y, indices = pool.forward(x, with_indices=True)
    for ours, expected in zip((y, indices), theirs, strict=True):
        assert np.array_equal(ours, expected.detach().movedim(1, -1))
    np.testing.assert_allclose(pool.backward(2 * y, x.shape, indices=indices), tensor.grad, rtol=1e-6)


@pytest.mark.parametrize("density", [1, 0.2, 0.05])
@pytest.mark.parametrize("seed", range(6))
def test_transposed_convolutions_in_every_layout(seed, density):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(seed)
    rank = 1 + seed % 3
    kernel, stride, dilation = (tuple(rng.integers(1, high, rank).tolist()) for high in (5, 4, 3))
    options = {"stride": stride, "dilation": dilation, "padding": 1, "output_padding": tuple(it - 1 for it in stride)}
    network = nn.Sequential([ConvTranspose(10, kernel, groups=1 + seed // 4, **options)]).build((*[4] * rank, 12))
    x = torch.randn(5, *[4] * rank, 12, generator=torch.Generator().manual_seed(0), requires_grad=True)
    module = wb.interop.to_torch(thinned(network, density))
    (expected := module(x.movedim(-1, 1)).movedim(1, -1)).square().sum().backward()
    np.testing.assert_allclose(y := network.forward(x.detach().numpy()), expected.detach(), atol=1e-5)
    np.testing.assert_allclose(network.backward(2 * y), x.grad, atol=1e-4)
    store = network.params["conv_transpose_1"]
    store[Buffer.WEIGHTS] = store[Buffer.WEIGHTS_GRAD]
    ours, theirs = (it.conv_transpose_1.weight for it in (wb.interop.to_torch(network), module))
    torch.testing.assert_close(ours, theirs.grad * (theirs != 0), rtol=1e-4, atol=1e-3)
    assert network.summary()["multiplies"].sum() == store[Buffer.MASK].sum() * 4**rank


@pytest.mark.parametrize("seed", range(40))
def test_any_series_of_moves_goes_through_every_back_end(seed, tmp_path):
    sources = random_move(np.random.default_rng(seed), (4, 3, 6))
    steps = [("conv", nn.Conv(6, 1), "x"), ("move", Rearrange.of(sources), "conv"), ("flat", nn.Flatten(), "move")]
    network = network_of(graph_from((4, 3, 2), *steps, ("scores", nn.Dense(3), "flat")))
    assert np.array_equal(sources_of(network._graph["move"]), sources)
    network.params["conv"][Buffer.MASK][seed % 6] = False
    for route in ROUTES.values():
        assert_agrees_with_the_interpreter(network, route, tmp_path)


def test_a_move_is_saved_by_its_loops_and_not_value_by_value():
    sources = np.pad(np.arange(64 * 64 * 32).reshape(64, 64, 32)[::2, ::2], 8, constant_values=-1)
    assert sum(map(len, Rearrange.of(sources).offsets)) <= sum(sources.shape)
