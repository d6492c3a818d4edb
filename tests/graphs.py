"""Graphs built node by node, and every back end held against the interpreter."""

import numpy as np
import pytest

import workbench as wb
from tests.models import thinned
from workbench import Buffer, nn
from workbench._graph.graph import Graph
from workbench._graph.interpreter import interpret
from workbench._graph.node import Node
from workbench._graph.parameters import initial_params
from workbench._ops.merge import Add


def graph_from(input_shape, *steps):
    """Each step is (name, op, *names of its inputs). The input is called "x"."""
    nodes = {"x": Node.input(input_shape)}
    for name, op, *inputs in steps:
        nodes[name] = Node(name, op, [nodes[earlier] for earlier in inputs])
    first, *others = nodes.values()
    return Graph(first, others)


def crossed(input_shape=(8, 2)):
    """Its two skips cross, so no nest of Residuals can express it."""
    return graph_from(
        input_shape,
        ("a", nn.Conv(8, 3, padding=1), "x"),
        ("b", nn.Conv(8, 3, padding=1), "a"),
        ("relu", nn.ReLU(), "b"),
        ("first", Add(), "a", "relu"),
        ("c", nn.Conv(8, 1), "first"),
        ("second", Add(), "c", "b"),
        ("flat", nn.Flatten(), "second"),
        ("hidden", nn.Dense(16), "flat"),
        ("tanh", nn.Tanh(), "hidden"),
        ("scores", nn.Dense(3), "tanh"),
    )


def random_graph(rng):
    """Each node reads earlier ones at random. Those that nothing has read are summed at the end."""
    ops = [nn.Conv(4, 3, padding=1), nn.Conv(4, 1, groups=4), nn.Conv(4, 1, groups=2), nn.BatchNorm(), nn.Tanh()]
    ops += [nn.ReLU(), nn.ReLU(), nn.MaxPool(3, stride=1, padding=1), nn.Dropout(0.0), Add(), Add(), Add()]
    steps = [("n0", nn.Conv(4, 1), "x")]
    for number in range(1, 12):
        op = ops[rng.integers(len(ops))]
        steps.append((f"n{number}", op, *(f"n{it}" for it in rng.integers(number, size=1 + isinstance(op, Add)))))
    for name in [name for name, *_ in steps[:-1] if not any(name in step[2:] for step in steps)]:
        steps.append((f"with {name}", Add(), name, steps[-1][0]))
    return graph_from((6, 2), *steps, ("flat", nn.Flatten(), steps[-1][0]), ("scores", nn.Dense(5), "flat"))


def network_of(graph, density=1.0):
    """With batch norms, scales and slopes that differ from channel to channel."""
    network, rng = wb.Network(graph, initial_params(graph, 0)), np.random.default_rng(1)
    for store in network.params.values():
        for key in (Buffer.WEIGHTS, Buffer.BIAS, Buffer.RUNNING_MEAN, Buffer.RUNNING_VAR):
            if key in store and Buffer.MASK not in store:
                store[key][...] = rng.uniform(0.5, 1.5, store[key].shape)
    return thinned(network, density)


def through_pytorch(network, x, folder):
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        return wb.interop.to_torch(network)(torch.tensor(x).movedim(-1, 1)).movedim(1, -1).numpy()


def through_onnx(network, x, folder):
    pytest.importorskip("onnx")
    wb.interop.to_onnx(network, folder / "network.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(folder / "network.onnx")
    return np.moveaxis(session.run(["output"], {"input": np.moveaxis(x, -1, 1).copy()})[0], 1, -1)


def through_a_file(network, x, folder):
    network.save(folder / "network")
    return wb.load_network(folder / "network").predict(x)


ROUTES = {
    "native": lambda network, x, folder: network.predict(x),
    "PyTorch": through_pytorch,
    "ONNX": through_onnx,
    "file": through_a_file,
    "compaction": lambda network, x, folder: network.compact().predict(x),
}


def assert_agrees_with_the_interpreter(network, route, folder):
    x = 3 * np.random.default_rng(2).normal(size=(5, *network._graph.input_shape)).astype(np.float32)
    expected = interpret(network._graph, network.params, x)
    np.testing.assert_allclose(route(network, x, folder), expected, rtol=0, atol=2e-5 * np.abs(expected).max())
