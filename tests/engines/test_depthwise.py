"""Depthwise convolutions of any geometry: in training against PyTorch, and in a prediction against one sample's."""

from collections import Counter

import numpy as np
import pytest

from tests.engines.test_fused_convolutions import check
from tests.models import thinned
from workbench import nn
from workbench._engines.native.depthwise_blocks import blocks_of
from workbench._engines.native.geometry import geometry_of
from workbench._kernels.depthwise.backward import depthwise_gradient
from workbench._kernels.depthwise.products import LINK_ROWS
from workbench._kernels.depthwise.turns import ZEROS
from workbench._ops.linear import ConvTranspose

pytestmark = pytest.mark.slow


def random_layers(seed, count):
    """Layers with their input shapes. Some have more channels than take turns together."""
    rng = np.random.default_rng(seed)
    while count:
        rank = int(rng.integers(1, 4))

        def sizes(*choices, rank=rank):
            return tuple(int(size) for size in rng.choice(choices, rank))

        channels = int(rng.choice([2, 5, 37]))
        options = {"stride": sizes(1, 1, 1, 2, 3), "dilation": sizes(1, 1, 1, 2), "bias": bool(rng.integers(2))}
        padding = tuple(zip(sizes(0, 1, 2, 5), sizes(0, 1, 2), strict=True))
        kind, padding = (ConvTranspose, 0) if rng.integers(6) == 0 else (nn.Conv, padding)
        layer = kind(channels, sizes(1, 2, 3, 3, 4, 5, 7 // rank), groups=channels, padding=padding, **options)
        shape = (*sizes(*range(1, 30 // rank**2 + 6)), channels)
        try:
            outputs = np.prod(layer.output_shape(shape))
        except ValueError:
            continue
        if outputs < 6000:
            count -= 1
            yield layer, shape


def test_a_training_step():
    rng = np.random.default_rng(0)
    for layer, (*grid, channels) in random_layers(1, 120):
        before = [[nn.BatchNorm(), nn.ReLU()], [nn.ReLU()], [nn.Hardswish()]][rng.integers(3)]
        after = [[nn.BatchNorm(), nn.Tanh()], [nn.ReLU()], [nn.Tanh()]][rng.integers(3)]
        layers = [nn.Conv(channels, 1), *before, layer, *after]
        assert depthwise_gradient in check(layers, (*grid, 2), int(rng.choice([9, 83])), rng.choice([1, 1, 0.5, 0.1]))


def test_a_prediction_has_the_bits_of_one_sample():
    rng = np.random.default_rng(0)
    for layer, shape in random_layers(2, 150):
        network = thinned(nn.Sequential([layer]).build(shape), rng.choice([1, 0.4]))
        x = rng.normal(size=(70, *shape)).astype(np.float32)
        np.testing.assert_array_equal(network.predict(x)[-1:], network.predictor()(x[-1:]), f"{layer} on {shape}")


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("grid", [(25, 5), (5, 25), (25, 1), (40,)])
def test_a_block_loads_each_row_once_for_three_taps(grid, backward):
    """Five positions by three taps make 15 products of 7 rows, less any padding. A narrow image is read downwards."""
    network = nn.Sequential([nn.Conv(2, 3, padding=1, groups=2)]).build((*grid, 2))
    blocks = blocks_of(geometry_of(network._graph.output), backward=backward, in_order=False)
    assert set(blocks.table[:, 1]) == {5}
    rows_read = Counter(np.count_nonzero(blocks.links[:, -LINK_ROWS:] != ZEROS, axis=1))
    expected = {(25, 5): {5: 73}, (5, 25): {6: 26, 7: 39}, (25, 1): {6: 2, 7: 3}, (40,): {6: 2, 7: 6}}
    assert rows_read == expected[grid]
