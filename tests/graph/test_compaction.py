import numpy as np
import pytest

import workbench as wb
from tests.device.random_models import random_network
from tests.models import ds_cnn, resnet8, small_cnn
from tests.pruning.helpers import Bench, random_model
from workbench import nn

Buffer = wb.Buffer


def network_of(bench):
    """With norms that are not the identity, so that their constants matter."""
    for store in bench.params.values():
        if Buffer.RUNNING_VAR in store:
            kept = store[Buffer.WEIGHTS] != 0
            for key in (Buffer.WEIGHTS, Buffer.BIAS, Buffer.RUNNING_MEAN):
                store[key] *= 0
                store[key] += bench.rng.uniform(-1, 1.5, len(kept)).astype(np.float32) * kept
            store[Buffer.RUNNING_VAR][:] = bench.rng.uniform(0.3, 1, len(kept))
    return wb.Network(bench.graph, bench.params)


def compacted(network):
    """The compact network, once it is seen to predict the same."""
    x = np.random.default_rng(0).normal(size=(5, *network._graph.input_shape)).astype(np.float32)
    before = network.predict(x)
    smaller = network.compact()
    np.testing.assert_allclose(smaller.predict(x), before, atol=1e-5, rtol=1e-5)
    np.testing.assert_array_equal(network.predict(x), before)
    assert list(smaller.params) == list(network.params)
    return smaller


def widths(network):
    return [node.output_shape[-1] for node in network._graph.weighted]


def dense_multiplies(network):
    return sum(network.params[node.name][Buffer.MASK].size * node.positions for node in network._graph.weighted)


def test_unread_neurons_go_and_so_do_those_that_only_they_read():
    bench = Bench(nn.Sequential([nn.Dense(4), nn.Tanh(), nn.Dense(3), nn.Tanh(), nn.Dense(2)]), (5,))
    bench.masks["dense_3"][:, 0] = False
    bench.masks["dense_2"][1:, 3] = False
    assert widths(compacted(network_of(bench))) == [3, 2, 2]


@pytest.mark.parametrize(
    "between", [nn.Sigmoid(), nn.Tanh(), nn.LeakyReLU(0.3), nn.BatchNorm(), nn.Dropout(0.5)], ids=repr
)
@pytest.mark.parametrize("bias", [True, False])
def test_a_neuron_without_inputs_is_folded_into_the_next_bias(between, bias):
    bench = Bench(nn.Sequential([nn.Dense(4), between, nn.Dense(2, bias=bias)]), (5,))
    bench.masks["dense_1"][:2] = False
    bench.params["dense_1"][Buffer.BIAS][:2] = -2, 3
    assert widths(compacted(network_of(bench))) == [2, 2]


@pytest.mark.parametrize(
    ("bias", "layers", "filters"),
    [
        (2, [nn.Conv(2, 3)], 2),
        (2, [nn.Conv(2, 3, padding=1)], 3),
        (-2, [nn.Conv(2, 3, padding=1)], 2),
        (2, [nn.Conv(2, 2, padding=((0, 1),), stride=2)], 2),
        (2, [nn.Conv(2, 2, padding=((0, 1),))], 3),
        (2, [nn.MaxPool(3, padding=1), nn.Conv(2, 1)], 2),
        (2, [nn.AvgPool(3, padding=1), nn.Conv(2, 1)], 3),
        (2, [nn.AvgPool(3, padding=1, count_include_pad=False), nn.Conv(2, 1)], 2),
        (2, [nn.AvgPool(3, padding=1), nn.Flatten(), nn.Dense(2)], 2),
        (2, [nn.Conv(3, 3, groups=3), nn.Conv(2, 1)], 2),
        (2, [nn.Residual([nn.Tanh()]), nn.Conv(2, 1)], 2),
        (2, [nn.Residual([nn.Conv(3, 1)]), nn.Conv(2, 1)], 3),
        (2, [], 3),
    ],
)
def test_a_constant_filter_goes_exactly_where_folding_it_is_exact(bias, layers, filters):
    bench = Bench(nn.Sequential([nn.Conv(3, 1), nn.ReLU(), *layers]), (8, 2))
    bench.masks["conv_1"][1] = False
    bench.params["conv_1"][Buffer.BIAS][1] = bias
    assert widths(compacted(network_of(bench)))[0] == filters


def test_a_residual_channel_that_feeds_only_itself_goes():
    bench = Bench(nn.Sequential([nn.Dense(3), nn.Residual([nn.Dense(3)]), nn.Dense(2)]), (4,))
    bench.masks["dense_3"][:, 0] = False
    assert widths(compacted(network_of(bench))) == [3, 3, 2]
    bench.masks["dense_2"][1:, 0] = False
    assert widths(compacted(network_of(bench))) == [2, 2, 2]


def test_a_sum_of_flattened_channels_and_neurons():
    layers = [nn.Conv(3, 1), nn.Flatten(), nn.Residual([nn.Dense(6), nn.Tanh()]), nn.Dense(2)]
    bench = Bench(nn.Sequential(layers), (2, 4)).prune(0.5, pattern="channel")
    assert widths(compacted(network_of(bench))) == [2, 4, 2]


@pytest.mark.slow
def test_a_network_with_no_path_left_keeps_a_unit_in_each_layer():
    bench = Bench(*small_cnn())
    bench.masks["conv_2"][...] = False
    assert widths(compacted(network_of(bench))) == [1, 1, 1, 10]


def test_the_result_is_independent_and_keeps_given_names():
    model = nn.Sequential([nn.Dense(3, name="dense_2"), nn.Sequential([nn.ReLU(), nn.Dense(3)]), nn.Dense(2)])
    network = model.build((4,))
    smaller = compacted(network)
    for name, store in smaller.params.items():
        assert not any(np.shares_memory(array, network.params[name][key]) for key, array in store.items())


@pytest.mark.parametrize("seed", range(60))
def test_random_networks_predict_the_same_and_a_second_pass_finds_nothing(seed):
    bench = Bench(*random_model(np.random.default_rng(seed)), seed)
    for name, mask in bench.masks.items():
        bench.weights[name] *= 2
        mask &= bench.rng.random(mask.shape) < bench.rng.choice([0.3, 1])
        mask[bench.rng.random(len(mask)) < 0.3] = False
        mask[..., bench.rng.random(mask.shape[-1]) < 0.15] = False
    smaller = compacted(network_of(bench))
    assert widths(compacted(smaller)) == widths(smaller)


@pytest.mark.parametrize("seed", range(20))
def test_all_that_channel_pruning_masks_is_removed(seed):
    bench = Bench(*random_model(np.random.default_rng(seed)), seed).prune(0.6, pattern="channel")
    assert compacted(network_of(bench)).sparsity == 0


@pytest.mark.parametrize("model", [small_cnn, ds_cnn, resnet8])
def test_half_the_weights_in_channels_leaves_at_most_60_percent_of_the_multiplies(model):
    network = network_of(Bench(*model()).prune(0.5, pattern="channel", allocation="uniform"))
    assert 0.49 < network.sparsity <= 0.5
    assert dense_multiplies(compacted(network)) <= 0.6 * dense_multiplies(network)


@pytest.mark.parametrize("seed", [*range(20), 1159])  # In the last, a layer becomes depthwise on the way.
def test_compacting_twice_changes_no_more(seed):
    once = random_network(seed, blocks=10)[0].compact()
    assert once.compact().summary().equals(once.summary())
