import numpy as np
import pytest

from tests.device.building import on_host
from tests.device.variants import by_reference
from tests.graphs import through_onnx
from tests.ops.test_every_op import EXAMPLES, Reversed, around
from workbench._graph.interpreter import interpret
from workbench._ops.pool import Interpolate


def samples(network):
    return 3 * np.random.default_rng(2).normal(size=(64, *network._graph.input_shape)).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("op", EXAMPLES, ids=repr)
def test_in_integers_it_is_near_the_interpreter_and_the_same_in_c_and_onnx(op, tmp_path):
    x = samples(network := around(op))
    exact, got = interpret(network._graph, network.params, x), (quantized := network.quantize(x)).predict(x)
    assert np.linalg.norm(got - exact) < 0.06 * np.linalg.norm(exact - exact.mean(axis=0))
    np.testing.assert_array_equal(by_reference(quantized, x), got)
    np.testing.assert_array_equal(on_host(quantized, x, tmp_path, options=()), got)
    share = 1 if isinstance(op, Interpolate) else 0.5  # ONNX does not round the neighbours' shares.
    assert np.linalg.norm(through_onnx(quantized, x, tmp_path) - got) < share * np.linalg.norm(got - exact)


def test_a_missing_rule_names_the_op_and_the_back_end():
    with pytest.raises(NotImplementedError, match="layer 'op': the integer back end has no rule for Reversed"):
        around(Reversed()).footprint()
