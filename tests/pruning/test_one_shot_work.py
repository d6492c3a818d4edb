"""`prune` runs each layer a few times, however deep the model is, and gives what runs from the input would."""

import numpy as np
import pytest

import workbench as wb
from tests.training import cases
from workbench import nn
from workbench._graph.interpreter import evaluate_node
from workbench._network.predicting import graph_of
from workbench._training.backends import graph_parts

pytestmark = pytest.mark.filterwarnings("ignore:(Layer .* floor|The cut is not repaired)")


def conv():
    return nn.Conv(4, 3, padding=1)


BODIES = {
    "plain": lambda depth: [layer for _ in range(depth) for layer in (conv(), nn.BatchNorm(), nn.ReLU())],
    "residual": lambda depth: [nn.Residual([nn.ReLU(), conv(), nn.BatchNorm()]) for _ in range(depth)],
    "shortcuts": lambda depth: [
        nn.Residual([nn.BatchNorm(), conv(), nn.Tanh()], shortcut=[nn.Conv(4, 1), nn.BatchNorm()]) for _ in range(depth)
    ],
    "one long skip": lambda depth: [nn.Residual([nn.Residual([conv(), nn.Tanh(), conv()]) for _ in range(depth)])],
}


def model(body, depth, length):
    return nn.Sequential([conv(), *BODIES[body](depth), nn.Flatten(), nn.Dense(3)]).build((length, 2))


def samples(count, length):
    return np.random.default_rng(0).normal(size=(count, length, 2)).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "criterion"), [*((body, "magnitude") for body in BODIES), ("residual", "wanda"), ("residual", "obs")]
)
def test_the_work_grows_in_proportion_to_the_depth(monkeypatch, body, criterion):
    def counted(network, x):
        work[-1] += len(x) * len(graph_of(network).nodes)
        return predict(network, x)

    predict, work = wb.Network.predict, []
    monkeypatch.setattr(wb.Network, "predict", counted)
    for depth in (3, 12):  # With this length and count, a norm looks at fewer samples than a convolution does.
        work.append(0)
        wb.prune(model(body, depth, 128), 0.5, data=samples(330, 128), criterion=criterion)
    assert 0 < work[1] < 4.8 * work[0]


@pytest.mark.slow
@pytest.mark.parametrize("body", BODIES)
def test_each_part_reads_what_the_interpreter_gives(body):
    network, x = model(body, 3, 8), samples(100, 8)
    graph = graph_of(network)
    expected = graph.propagate(x.astype(np.float64), lambda node, inputs: evaluate_node(node, network.params, inputs))
    parts, rng = graph_parts.GraphParts(graph), np.random.default_rng(0)
    for part in [*parts.parts, *reversed(parts.parts)]:
        middle, end = np.sort(rng.choice(np.arange(1, 101), 2, replace=False))
        for rows in (slice(0, middle), slice(middle, end)):
            reads = expected[graph[part.name].inputs[0].name][rows]
            np.testing.assert_allclose(parts.inputs(network.params, part.name, x, rows), reads, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("body", BODIES)
def test_the_result_does_not_depend_on_how_much_is_kept(monkeypatch, body):
    network, x, results = model(body, 3, 8), samples(700, 8), []
    for most_bytes in (2**27, 70_000, 0):
        monkeypatch.setattr(graph_parts, "_MOST_BYTES", most_bytes)
        results.append(cases.bits(wb.prune(network, 0.6, data=x)))
    assert results[0] == results[1] == results[2] != cases.bits(wb.prune(network, 0.6))
