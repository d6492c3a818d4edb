"""Every op goes through every table. A new op fails here until it has an example, and a rule in each."""

from dataclasses import dataclass

import numpy as np
import pytest

import workbench as wb
from tests.graphs import ROUTES, assert_agrees_with_the_interpreter, graph_from, network_of
from workbench import Buffer, nn
from workbench._graph.interpreter import interpret
from workbench._graph.node import Input, Op
from workbench._ops.activations import SigmoidHead
from workbench._ops.linear import ConvTranspose
from workbench._ops.merge import Add, BroadcastAdd, Broadcasting, Join, Multiply
from workbench._ops.norm import Scale
from workbench._ops.pool import Interpolate
from workbench._ops.reshape import Rearrange
from workbench._ops.softmax import Softmax
from workbench._values import final_classes

EXAMPLES = [
    nn.Dense(4),
    nn.Conv(9, (3, 2), stride=(2, 1), padding=[(2, 0), (1, 1)], dilation=(1, 2), groups=3),
    nn.Conv(12, 2, groups=6, bias=False),
    nn.BatchNorm(eps=0.1),
    nn.MaxPool(2, padding=1, dilation=2, ceil_mode=True),
    nn.AvgPool(3, stride=2, padding=1, ceil_mode=True),
    nn.AvgPool(3, padding=1, count_include_pad=False),
    nn.AdaptiveAvgPool((3, 2)),
    nn.ReLU(),
    nn.LeakyReLU(0.3),
    nn.Sigmoid(),
    nn.Tanh(),
    nn.Flatten(),
    nn.Dropout(0.5),
    Add(),
    ConvTranspose(9, (3, 2), stride=(2, 3), padding=(1, 0), dilation=(1, 2), groups=3, output_padding=(1, 2)),
    ConvTranspose(4, 3, stride=2, padding=[(0, 1), (2, 0)]),
    ConvTranspose(6, 2, stride=2, groups=6, bias=False),
    Scale(),
    nn.AdaptiveMaxPool((3, 2)),
    nn.AdaptiveMaxPool(1),
    Interpolate((9, 3)),
    Interpolate((4, 10), align_corners=True),
    *(SigmoidHead(), nn.ReLU6(), nn.Hardsigmoid(), nn.Hardswish(), nn.SiLU(), nn.ELU(0.7)),
    *(nn.Clip(-0.5, 1), nn.Clip(None, 0.3), nn.Clip(0.2, None), nn.GELU(), nn.GELU(approximate="tanh")),
    *(nn.PReLU(), nn.PReLU(shared=True), nn.Flatten(channels_first=True), nn.Dropout(0.5, channels=True)),
    *(BroadcastAdd(), Multiply(), Join()),
    Rearrange.of(np.pad(np.arange(180).reshape(6, 5, 6)[::-1, 1::2, [4, 1, 0]], 1, constant_values=-1)),
]


def around(op, density=0.8):
    """The op between layers with weights, one of whose channels is constant, so that compaction has work to do."""
    shape, first = ((7,), nn.Dense(6)) if isinstance(op, nn.Dense) else ((6, 5, 2), nn.Conv(6, 1))
    beside = nn.Conv(6, (6, 1)) if isinstance(op, Broadcasting) else first
    makers = [("before", first, "x"), ("beside", beside, "x")][: op._arity]
    steps = [*makers, ("op", op, *(name for name, *_ in makers)), ("flat", nn.Flatten(), "op")]
    steps.append(("after", nn.Dense(3), "flat"))
    network = network_of(graph_from(shape, *steps), density)
    for name, *_ in makers:
        network.params[name][Buffer.MASK][1] = False
    return network


LAST_ONLY = {Softmax}
"""These only ever end a graph. tests/interop/torch/test_heads.py takes them through the tables."""


def test_every_op_has_an_example():
    assert {type(op) for op in EXAMPLES} == set(final_classes(Op).values()) - {Input} - LAST_ONLY


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("op", EXAMPLES, ids=repr)
def test_each_back_end_agrees_with_the_interpreter(op, route, tmp_path):
    assert_agrees_with_the_interpreter(around(op), ROUTES[route], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("op", EXAMPLES, ids=repr)
def test_it_comes_back_from_pytorch_and_has_its_gradient(op, tmp_path):
    torch = pytest.importorskip("torch")
    network = around(nn.Dropout(0.0) if isinstance(op, nn.Dropout) else op)
    module, shape = wb.interop.to_torch(network), network._graph.input_shape
    imported = wb.interop.from_torch(module, shape)
    assert imported.sparsity == network.sparsity
    assert_agrees_with_the_interpreter(network, lambda _, x, folder: imported.predict(x), tmp_path)

    x = torch.tensor(3 * np.random.default_rng(0).normal(size=(4, *shape)), dtype=torch.float32, requires_grad=True)
    module.train()(x.movedim(-1, 1)).square().sum().backward()
    np.testing.assert_allclose(network.backward(2 * network.forward(x.detach().numpy())), x.grad, atol=1e-5)


@pytest.mark.parametrize("op", EXAMPLES, ids=repr)
def test_it_comes_back_from_onnx(op, tmp_path):
    pytest.importorskip("onnxruntime")
    wb.interop.to_onnx(network := around(op), tmp_path / "network.onnx")
    imported = wb.interop.from_onnx(tmp_path / "network.onnx")
    assert_agrees_with_the_interpreter(network, lambda _, x, folder: imported.predict(x), tmp_path)


def test_the_interpreter_on_a_worked_example():
    network = nn.Sequential([nn.Residual([nn.Conv(1, 2, padding=[(1, 0)]), nn.ReLU()]), nn.AvgPool(2)]).build((4, 1))
    network.params["conv_1"][Buffer.WEIGHTS][0, :, 0], network.params["conv_1"][Buffer.BIAS][0] = [-2, 1], 0.5
    # The convolution gives 1.5, 1.5, -3.5 and 0.5; with the input, the sums are 2.5, 4.5, 2 and 4.5.
    assert interpret(network._graph, network.params, [[[1], [3], [2], [4]]]).ravel().tolist() == [3.5, 3.25]


@dataclass(frozen=True, repr=False)
class Reversed(Op):
    """It says no more than an op must."""

    def _output_shape(self, input_shape):
        return input_shape

    def _reference(self, node, store, inputs):
        return inputs[0][..., ::-1]


@pytest.mark.parametrize("back_end", ["native", "PyTorch", "ONNX"])
def test_a_missing_rule_names_the_op_and_the_back_end(back_end, tmp_path):
    with pytest.raises(NotImplementedError, match=f"layer 'op': the {back_end} back end has no rule for Reversed"):
        assert_agrees_with_the_interpreter(around(Reversed()), ROUTES[back_end], tmp_path)


def test_an_op_without_a_channel_rule_pins_its_channels():
    pinned, free = around(Reversed(), 1.0), around(nn.Tanh(), 1.0)
    assert [it.compact()._graph["before"].output_shape[-1] for it in (pinned, free)] == [6, 5]
    assert_agrees_with_the_interpreter(
        pinned, lambda it, x, _: interpret((it := it.compact())._graph, it.params, x), None
    )
