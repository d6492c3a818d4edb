"""Each family from import through training, channel pruning and compaction to every export."""

import numpy as np
import pytest

import workbench as wb
from tests.graphs import ROUTES, assert_agrees_with_the_interpreter
from tests.interop import cases
from tests.interop.families import FAMILIES, assert_computes_the_same, built, torch
from workbench import Buffer, nn, optim
from workbench._graph.store import GRADIENT_OF
from workbench.interop import from_torch, to_torch

pytestmark = pytest.mark.filterwarnings("ignore:.*(will be a bottleneck|unreachable)")


def data_for(network):
    """Four patterns in noise; a model that gives maps is to take the noise out."""
    rng, graph = np.random.default_rng(0), network._graph
    labels = rng.integers(4, size=640)
    clean = (
        rng.normal(size=(4, *graph.input_shape))
        + rng.normal(size=(4, *[1] * (len(graph.input_shape) - 1), graph.input_shape[-1]))
    )[labels]
    return wb.Dataset(clean + 0.5 * rng.normal(size=clean.shape), labels if len(graph.output_shape) == 1 else clean)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_gradients_are_pytorchs(name):
    module, shape = built(name)
    for layer in module.modules():
        if isinstance(layer, torch.nn.Dropout2d):
            layer.p = 0
    network, x = from_torch(module, shape), cases.samples(shape, 70)
    assert_computes_the_same(name, network, module, x)
    exported = to_torch(network).double().train()
    tensor = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    exported(tensor.movedim(-1, 1)).sin().sum().backward()
    # A few values lie so near a kink that float32 takes the other side.
    assert (
        np.abs(network.backward(np.cos(network.forward(x))) - tensor.grad.numpy()).mean()
        < 1e-3 * tensor.grad.abs().mean()
    )
    for store in network.params.values():
        store.update({key: store[grad] for key, grad in GRADIENT_OF.items() if key in store})
    largest = max(it.grad.abs().max() for it in exported.parameters())
    for (path, ours), theirs in zip(to_torch(network).named_parameters(), exported.parameters(), strict=True):
        torch.testing.assert_close(ours.double(), theirs.grad, rtol=0, atol=2e-3 * largest, msg=path)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_it_trains_loses_channels_and_goes_back(name, tmp_path):
    module, shape = built(name)
    network = from_torch(module, shape)
    data, pruning = data_for(network), wb.Pruning(wb.Cubic(20, 80, 0.5, frequency=10), pattern="channel")
    steps, optimizer = wb.Steps(1, batch_size=32, batches_per_superbatch=200), optim.AdamW(optim.Cosine(1e-2))
    run = wb.Experiment(network, data, steps=steps, optimizer=optimizer, pruning=pruning).run(progress=False)
    if data.classes is None:
        assert run.history["val_loss"].iloc[-1] < 0.25, "which is what handing the input on would get"
    else:
        assert run.history["val_accuracy"].iloc[-1] > 0.95

    pruned, x = run.network, data.validation[0][:9].copy()
    small = pruned.compact()
    assert 0.4 < pruned.sparsity <= 0.5, "a channel that a whole stage shares is a large step"
    assert small.summary()["weights"].sum() <= pruned.summary()["alive"].sum()
    np.testing.assert_allclose(small.predict(x), pruned.predict(x), atol=1e-4)
    for route in ROUTES.values():
        assert_agrees_with_the_interpreter(small, route, tmp_path)
    assert to_torch(pruned, into=module) is module
    assert_computes_the_same(name, pruned, module, x)

    run.save(tmp_path / "run")
    assert np.array_equal(wb.load_run(tmp_path / "run", data).network.predict(x), pruned.predict(x))


def test_a_trimmed_convolution_is_one_that_pads_only_at_the_start():
    graph = from_torch(*built("tcn"))._graph
    assert [graph[f"blocks.{n}.convs.1"].op.padding for n in range(3)] == [((2, 0),), ((4, 0),), ((8, 0),)]
    assert [node.output_shape for node in graph.nodes if type(node.op).__name__ == "Rearrange"] == [(12,)]


def test_a_gate_of_vectors_needs_no_move():
    kinds = [type(node.op) for node in from_torch(*built("excitation"))._graph.nodes[3:10]]
    assert [kind.__name__ for kind in kinds] == [
        "AdaptiveAvgPool",
        "Flatten",
        "Dense",
        "ReLU",
        "Dense",
        "Sigmoid",
        "Multiply",
    ]
    assert kinds[1] is nn.Flatten


def test_a_concatenation_leaves_each_branch_its_own_width():
    network = from_torch(*built("inception"))
    for name, rows in (("1.branches.0.0", [0, 5]), ("1.branches.1.1.0", [2, 3, 4])):
        network.params[name][Buffer.MASK][rows] = False
        network.params[name[:-1] + "1"][Buffer.WEIGHTS][rows] = network.params[name[:-1] + "1"][Buffer.BIAS][rows] = 0
    shapes = network.compact().summary()["output_shape"]
    assert [it.output_shape[-1] for it in network.compact()._graph["1.concat"].inputs] == [6, 13, 4, 4]
    assert shapes["1.concat"] == (8, 8, 27)
