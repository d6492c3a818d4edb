import dataclasses

import numpy as np
import pytest

from tests.models import ds_cnn, resnet8
from workbench import Buffer, nn

LAYERS = [
    nn.Dense(3, bias=False, name="it's"),
    nn.Conv(4, (3, 2), stride=[2, 1], padding=((0, 1), 2), dilation=2, groups=2),
    nn.MaxPool(3, stride=2, padding=1, dilation=2, ceil_mode=True),
    nn.AvgPool((2, 2), count_include_pad=False),
    nn.AdaptiveAvgPool(np.int64(2)),
    nn.LeakyReLU(0.3),
    nn.Dropout(0.5),
    nn.BatchNorm(momentum=0.2, eps=1e-3),
    nn.Residual([nn.Tanh()], shortcut=[nn.Sigmoid()], name="block"),
    ds_cnn()[0],
    resnet8()[0],
]


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer).__name__)
def test_layers_are_frozen_values_whose_repr_rebuilds_them(layer):
    rebuilt = eval(repr(layer), vars(nn).copy())
    assert isinstance(layer, nn.Layer)
    assert rebuilt == layer
    assert hash(rebuilt) == hash(layer)
    assert [other for other in LAYERS if other == layer] == [layer]
    with pytest.raises(dataclasses.FrozenInstanceError):
        layer.name = "other"


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: nn.Dense(0), ValueError, r"units \(0\) must be at least 1"),
        (lambda: nn.Dense(2.5), TypeError, r"units \(2.5\) must be an integer"),
        (lambda: nn.Dense(2, bias="no"), TypeError, "bias"),
        (lambda: nn.Dense(2, name=""), ValueError, "name"),
        (lambda: nn.Conv(4, -1), ValueError, r"kernel_size \(-1\)"),
        (lambda: nn.Conv(4, (1, 1, 1, 1)), ValueError, "1 to 3 axes"),
        (lambda: nn.Conv(4, 3, stride=(1, 0)), ValueError, r"stride \(0\)"),
        (lambda: nn.Conv(4, 3, padding="valid"), ValueError, "padding"),
        (lambda: nn.Conv(4, 3, padding=[(1, 2, 3)]), ValueError, "padding"),
        (lambda: nn.Conv(4, 3, groups=3), ValueError, r"groups \(3\) must divide channels \(4\)"),
        (lambda: nn.MaxPool(2, padding=2), ValueError, r"padding \(2\) must be at most half"),
        (lambda: nn.AvgPool((4, 1), padding=1), ValueError, "at most half"),
        (lambda: nn.MaxPool(2, dilation=0), ValueError, "dilation"),
        (lambda: nn.AvgPool(2, stride=0), ValueError, "stride"),
        (lambda: nn.AdaptiveAvgPool(0), ValueError, "output_size"),
        (lambda: nn.Dropout(50), ValueError, "write 0.5"),
        (lambda: nn.BatchNorm(eps=0), ValueError, "eps"),
        (lambda: nn.LeakyReLU(float("nan")), ValueError, "slope"),
        (lambda: nn.Sequential([]), ValueError, "at least one layer"),
        (lambda: nn.Sequential([nn.ReLU]), TypeError, r"write ReLU\(...\)"),
        (lambda: nn.Sequential([nn.ReLU(), "relu"]), TypeError, r"layers\[1\]"),
        (lambda: nn.Sequential(nn.ReLU()), TypeError, "list of layers"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize(
    ("layers", "shape", "message"),
    [
        ([nn.Dense(2)], (4, 4), r"'dense_1'.*put a Flatten"),
        ([nn.Conv(2, 5, name="wide")], (4, 1), r"'wide'.*5 wide.*padded input \(4 wide\)"),
        ([nn.Conv(2, 3)], (4,), r"'conv_1'.*1 to 3 spatial axes"),
        ([nn.Conv(2, (3, 3))], (4, 1), r"'conv_1'.*kernel_size.*1 spatial axes"),
        ([nn.Conv(2, 3, groups=2)], (4, 3), r"'conv_1'.*input's channels \(3\)"),
        ([nn.MaxPool(2), nn.MaxPool(3)], (4, 1), "'max_pool_2'"),
        ([nn.Residual([nn.Dense(3)])], (4,), r"'residual_1'.*\(3,\).*\(4,\)"),
        ([nn.ReLU(name="a"), nn.Residual([nn.ReLU(name="a")])], (4,), r"name \('a'\) must be unique"),
        ([nn.ReLU()], (4, 0), r"input_shape \(0\)"),
        ([nn.Dense(10**7)], (10**7,), r"would need 900,000\.\d GB"),
    ],
)
def test_models_that_do_not_fit_their_input(layers, shape, message):
    with pytest.raises(ValueError, match=message):
        nn.Sequential(layers).build(shape)


def test_default_names_count_each_kind_and_avoid_given_ones():
    inner = nn.Sequential([nn.Dense(2), nn.BatchNorm()])
    model = nn.Sequential([nn.Dense(2), nn.Dense(2, name="dense_3"), inner, nn.Residual([nn.Dense(2)])])
    assert list(model.build((2,)).params) == ["dense_1", "dense_3", "dense_4", "batch_norm_1", "dense_5", "residual_1"]


def test_initial_weights_are_seeded_and_within_the_fan_in_bound():
    model = nn.Sequential([nn.Conv(50, (2, 4), groups=2)])
    store = model.build((5, 5, 4), seed=3).params["conv_1"]
    assert store[Buffer.WEIGHTS].shape == (50, 2, 4, 2)
    assert store[Buffer.MASK].dtype == bool
    for key in (Buffer.WEIGHTS, Buffer.BIAS):
        assert -0.25 <= store[key].min() < -0.2 < 0.2 < store[key].max() <= 0.25
    assert store == model.build((5, 5, 4), seed=3).params["conv_1"]
    assert store != model.build((5, 5, 4), seed=4).params["conv_1"]
