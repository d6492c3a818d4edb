"""Graphs in which a node reads any earlier ones, and not only those that containers can express."""

import pickle

import numpy as np
import pytest

import workbench as wb
from tests.graphs import ROUTES, assert_agrees_with_the_interpreter, crossed, graph_from, network_of, random_graph
from tests.pruning.helpers import random_model
from tests.training import cases
from workbench import Buffer, nn
from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._ops.containers import build_graph, with_sequential_source
from workbench._ops.merge import Add


def outline(graph):
    return [(node.name, *(earlier.name for earlier in node.inputs)) for node in graph.nodes]


def test_containers_are_only_a_way_to_write_it_down():
    inner = nn.Residual([nn.Sequential([nn.Dense(4), nn.ReLU()])], shortcut=[nn.Residual([])])
    assert outline(build_graph(nn.Sequential([inner, nn.Dense(2, name="head")]), (4,))) == [
        ("dense_1", ""),
        ("relu_1", "dense_1"),
        ("residual_2", "", ""),
        ("residual_1", "relu_1", "residual_2"),
        ("head", "residual_1"),
    ]


@pytest.mark.parametrize("seed", range(20))
def test_a_graph_from_containers_can_be_written_down_again(seed):
    model, shape = random_model(np.random.default_rng(seed))
    graph = build_graph(model, shape)
    assert with_sequential_source(Graph(graph.input, graph.nodes)).source == model


def test_crossing_skips_cannot_be_written_down():
    assert with_sequential_source(crossed()).source is None


def test_the_trunk_is_what_no_path_goes_round():
    assert [node.name for node in crossed().trunk] == ["a", "second", "flat", "hidden", "tanh", "scores"]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("seed", range(12))
def test_back_ends_agree_on_any_graph(seed, route, tmp_path):
    network = network_of(random_graph(np.random.default_rng(seed)), density=[1.0, 0.3][seed % 2])
    assert_agrees_with_the_interpreter(network, ROUTES[route], tmp_path)


@pytest.mark.slow
def test_channel_pruning_follows_ties_through_crossing_skips():
    pruning = wb.Pruning(wb.Cubic(20, 120, 0.6, frequency=10), pattern="channel")
    experiment = cases.experiment(network_of(crossed()), steps=wb.Steps(40, batch_size=70), pruning=pruning)
    run = experiment.run(progress=False)
    small, (x, y) = run.network.compact(), experiment.data.validation
    widths = {len(small.params[name][Buffer.WEIGHTS]) for name in "abc"}
    assert len(widths) == 1
    assert widths < set(range(8))
    assert small.summary()["weights"].sum() == run.network.cost()["alive"]
    np.testing.assert_allclose(small.predict(x), run.network.predict(x), atol=1e-5)
    assert run.evaluate(x, y)["accuracy"] > 0.8


@pytest.mark.slow
def test_a_run_of_such_a_graph_is_saved_and_resumed(tmp_path):
    experiment = cases.experiment(network_of(crossed()))
    experiment.run(progress=False, until_step=20, checkpoint=tmp_path / "run")
    resumed = wb.load_run(tmp_path / "run", experiment.data).resume(progress=False)
    assert cases.result(resumed) == cases.result(experiment.run(progress=False))


def test_a_deep_graph_needs_no_deep_recursion(tmp_path):
    network = nn.Sequential([nn.Dense(2), *[nn.Residual([nn.Tanh()])] * 600, nn.Dense(2)]).build((2,))
    assert_agrees_with_the_interpreter(pickle.loads(pickle.dumps(network)).compact(), ROUTES["file"], tmp_path)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([("a", nn.ReLU(), "x"), ("b", nn.Tanh(), "x")], "layer 'a' must lead to the model's output"),
        ([("a", Add(), "x")], r"layer 'a', Add\(\), takes 2 inputs, but is given 1"),
        ([("a", nn.Dense(2), "x"), ("b", Add(), "a", "x")], r"layer 'b': .* shape \(2,\) .* \(3,\)"),
    ],
)
def test_a_faulty_node_is_named(steps, message):
    with pytest.raises(ValueError, match=message):
        graph_from((3,), *steps)


def test_nodes_must_be_in_order_and_have_names_of_their_own():
    x = Node.input((3,))
    first = Node("a", nn.ReLU(), [x])
    with pytest.raises(ValueError, match="layer 'b' reads 'a', which does not come before it"):
        Graph(x, [Node("b", nn.ReLU(), [first]), first])
    with pytest.raises(ValueError, match=r"name \('a'\) must be unique"):
        Graph(x, [first, Node("a", nn.ReLU(), [first])])
    with pytest.raises(ValueError, match="must read the input or an earlier layer"):
        Graph(x, [Node.input((3,))])
