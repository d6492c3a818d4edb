import copy
import io
import subprocess
import sys

import numpy as np
import pytest

import workbench as wb
from tests.interop import cases
from workbench import nn
from workbench.interop import from_torch, to_torch

torch = pytest.importorskip("torch")


def assert_round_trip(network, input_shape):
    module = to_torch(network)
    cases.assert_agrees(network, cases.torch_runner(module), input_shape)
    back = from_torch(module, input_shape)
    cases.assert_agrees(back, cases.torch_runner(module), input_shape)
    for name, store in network.params.items():
        for key in (wb.Buffer.WEIGHTS, wb.Buffer.BIAS, wb.Buffer.MASK, wb.Buffer.RUNNING_VAR):
            if key in store:
                np.testing.assert_array_equal(back.params[name][key], store[key], strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("state", cases.STATES)
@pytest.mark.parametrize("name", cases.MODELS)
def test_models(name, state):
    assert_round_trip(cases.network_in_state(name, state), cases.MODELS[name][1])


@pytest.mark.parametrize("name", cases.FLATTENS)
def test_flatten_order(name):
    assert_round_trip(cases.trained_looking(cases.FLATTENS[name], cases.FLATTEN_SHAPE), cases.FLATTEN_SHAPE)


@pytest.mark.parametrize("name", cases.CONVS)
def test_convolution_options(name):
    conv, input_shape = cases.CONVS[name]
    assert_round_trip(cases.trained_looking([conv], input_shape), input_shape)


@pytest.mark.slow
def test_pooling_options():
    for pool, input_shape in cases.random_pools(100):
        assert_round_trip(nn.Sequential([pool]).build(input_shape), input_shape)


def test_a_pool_that_pytorch_cannot_run_is_refused():
    network = nn.Sequential([nn.AvgPool(3, padding=1, name="small")]).build((2, 4, 4, 1))
    with pytest.raises(ValueError, match=r"'small'.*AvgPool3d"):
        to_torch(network)


def test_a_usual_network_needs_no_extra_operation():
    module = to_torch(cases.trained_looking(*cases.MODELS["cnn2d"]))
    assert {node.op for node in torch.fx.symbolic_trace(module).graph.nodes} == {"placeholder", "call_module", "output"}
    assert all(type(child).__module__.startswith("torch.nn") for child in module.children())
    assert all(parameter.requires_grad and parameter.is_contiguous() for parameter in module.parameters())
    assert not any(child.training for child in module.modules())


def test_the_mask_alone_says_what_is_zero_and_nothing_is_shared():
    network = nn.Sequential([nn.Dense(2)]).build((2,))
    store = network.params["dense_1"]
    store[wb.Buffer.WEIGHTS][:] = [[1, np.nan], [3, 4]]
    store[wb.Buffer.MASK][0, 1] = False
    state = torch.get_rng_state()
    module = to_torch(network)
    store[wb.Buffer.WEIGHTS][:] = 9
    assert module.dense_1.weight.tolist() == [[1, 0], [3, 4]]
    assert torch.equal(torch.get_rng_state(), state)


def test_gradients_agree_and_in_place_relus_spare_what_is_still_needed():
    layers = [nn.ReLU(), nn.Dense(4), nn.Residual([nn.ReLU(), nn.Dense(4), nn.Tanh(), nn.ReLU()]), nn.ReLU()]
    network, x = cases.trained_looking(layers, (3,)), cases.samples((3,))
    tensor = torch.tensor(x, requires_grad=True)
    to_torch(network).train()(tensor).sum().backward()
    gradient = network.backward(np.ones_like(network.forward(x)))
    np.testing.assert_allclose(tensor.grad, gradient, atol=1e-5)


def test_any_layer_name_is_safe():
    names = ["a", "a.b", "a b", "a_b", "class", "forward", "graph", "x.training", 'q"); 1 / 0 #', "0", "..", "é", "_"]
    network = cases.trained_looking([nn.Dense(3, name=name) for name in names], (3,))
    module = to_torch(network)
    assert len(list(module.parameters())) == 2 * len(names)
    assert {"a.b.weight", "a_b.weight", "0.weight"} <= set(module.state_dict())
    cases.assert_agrees(network, cases.torch_runner(copy.deepcopy(module)), (3,))


@pytest.mark.slow
def test_a_saved_module_runs_without_workbench():
    network = cases.trained_looking(cases.FLATTENS["two orders added"], cases.FLATTEN_SHAPE)
    saved = io.BytesIO()
    torch.save(to_torch(network), saved)
    script = (
        "import io, sys, torch; sys.modules['workbench'] = None\n"
        "module = torch.load(io.BytesIO(sys.stdin.buffer.read()), weights_only=False)\n"
        "print(*module(torch.ones(1, 2, 3, 4))[0].tolist())"
    )
    printed = subprocess.run([sys.executable, "-c", script], input=saved.getvalue(), capture_output=True, check=True)
    expected = network.predict(np.ones((1, *cases.FLATTEN_SHAPE)))[0]
    np.testing.assert_allclose([float(word) for word in printed.stdout.split()], expected, atol=1e-4)


def test_bad_arguments():
    model = nn.Sequential([nn.Dense(2)])
    with pytest.raises(TypeError, match=r"must be a Network.*got Sequential"):
        to_torch(model)
    network = model.build((3,))
    network.params["dense_1"][wb.Buffer.BIAS] = np.zeros(5, np.float32)
    with pytest.raises(ValueError, match=r"BIAS of layer 'dense_1' must have shape \(2,\), but has shape \(5,\)"):
        to_torch(network)
