import dataclasses

import numpy as np
import pytest

import workbench as wb
from tests.graphs import ROUTES, assert_agrees_with_the_interpreter
from tests.interop import cases
from workbench import nn
from workbench.interop import from_torch, to_torch

torch = pytest.importorskip("torch")
prune = pytest.importorskip("torch.nn.utils.prune")
tnn, F = torch.nn, torch.nn.functional

SHAPE = (5, 4, 2)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Custom(tnn.Module):
    """A module whose forward is `function(self, x)`, with a few layers to draw on."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.a, self.b = tnn.Conv2d(2, 2, 3, padding=1), tnn.Conv2d(2, 2, 1)
        self.fc, self.norm, self.narrow = tnn.Linear(40, 3), tnn.BatchNorm1d(40), tnn.Linear(4, 3)
        self.relu, self.skip = tnn.ReLU(inplace=True), tnn.Identity()
        self.register_buffer("mask", torch.rand(3, 40) < 0.5)

    def forward(self, x, unused_flag=False):
        return None if unused_flag else self.function(self, x)


class Block(tnn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1, self.bn1 = tnn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), tnn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = tnn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), tnn.BatchNorm2d(outputs)
        self.relu = tnn.ReLU(inplace=True)
        self.downsample = tnn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else None

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


class ResNet8(tnn.Module):
    def __init__(self):
        super().__init__()
        self.stem = tnn.Sequential(tnn.Conv2d(3, 16, 3, padding="same"), tnn.BatchNorm2d(16), tnn.ReLU())
        self.blocks = tnn.Sequential(Block(16, 16, 1), Block(16, 32, 2), Block(32, 64, 2))
        self.fc = tnn.Linear(64, 10)

    def forward(self, x):
        x = self.blocks(self.stem(x))
        x = F.avg_pool2d(x, x.size()[3])
        return self.fc(x.view(x.size(0), -1))


class DSCNN(tnn.Module):
    def __init__(self):
        super().__init__()
        self.stem = tnn.Sequential(tnn.ZeroPad2d((1, 1, 4, 5)), tnn.Conv2d(1, 64, (10, 4), 2), tnn.BatchNorm2d(64))
        self.blocks = tnn.ModuleList(
            tnn.ModuleDict({"dw": tnn.Conv2d(64, 64, 3, padding=1, groups=64), "pw": tnn.Conv2d(64, 64, 1)})
            for _ in range(4)
        )
        self.norms = tnn.ModuleList(tnn.BatchNorm2d(64, eps=1e-3, momentum=0.5) for _ in range(4))
        self.fc = tnn.Linear(64, 12)

    def forward(self, x):
        x = self.stem(x).relu()
        for block, norm in zip(self.blocks, self.norms, strict=True):
            x = torch.relu(norm(block["pw"](F.relu(block["dw"](x)))))
        return self.fc(F.dropout(x, 0.4, self.training).mean((2, 3)))


def cnn(rank, features):
    conv, pool = getattr(tnn, f"Conv{rank}d"), getattr(tnn, f"MaxPool{rank}d")
    return tnn.Sequential(conv(2, 4, 3), tnn.LeakyReLU(0.1), pool(2), tnn.Flatten(), tnn.Linear(features, 3))


MODELS = {
    "mlp": (lambda: tnn.Sequential(tnn.Linear(7, 9), tnn.BatchNorm1d(9), tnn.Tanh(), tnn.Linear(9, 3)), (7,)),
    "cnn1d": (lambda: cnn(1, 12), (8, 2)),
    "cnn2d": (lambda: cnn(2, 24), (8, 6, 2)),
    "cnn3d": (lambda: cnn(3, 48), (8, 6, 7, 2)),
    "ds_cnn": (DSCNN, (49, 10, 1)),
    "resnet8": (ResNet8, (32, 32, 3)),
}


def with_statistics(module, input_shape):
    with torch.no_grad():
        for _ in range(10):
            module.train()(torch.randn(4, input_shape[-1], *input_shape[:-1]))
    return module


def assert_imports(module, input_shape=SHAPE):
    network = from_torch(module, input_shape)
    cases.assert_agrees(network, cases.torch_runner(module), input_shape)
    return network


@pytest.mark.slow
@pytest.mark.parametrize("amount", [0, 0.7])
@pytest.mark.parametrize("name", MODELS)
def test_models_come_in_and_go_back_under_their_own_names(name, amount):
    build, input_shape = MODELS[name]
    module = build()
    weighted = {
        path: layer for path, layer in module.named_modules() if getattr(layer, "weight", torch.ones(1)).ndim > 1
    }
    for layer in weighted.values() if amount else ():
        prune.l1_unstructured(layer, "weight", amount)
    network = assert_imports(with_statistics(module, input_shape), input_shape)
    for path, layer in weighted.items():
        assert network.params[path][wb.Buffer.MASK].sum() == torch.count_nonzero(layer.weight)
    assert network.sparsity == pytest.approx(amount, abs=0.02)
    fresh = build()
    fresh.load_state_dict(to_torch(network).state_dict())
    cases.assert_agrees(network, cases.torch_runner(fresh), input_shape)


def unpacks_the_shape(m, x):
    batch, channels, height, width = x.shape
    return m.fc(x.reshape(batch, channels * height * width))


def checks_and_loops_over_the_shape(m, x):
    assert x.dim() == 4, "a batch of images"
    if x.shape[1] == 2:
        x = m.a(x)
    features = 1
    for size in x.size()[1:]:
        features *= size
    return m.fc(x.view(len(x), int(features)))


def drops_an_in_place_result(m, x):
    y = m.a(x)
    y.relu_()
    F.leaky_relu(m.b(y), 0.3, inplace=True)
    return y


def overwrites_the_shortcut(m, x):
    y = m.a(x)
    kept = m.skip(y)
    return kept + m.b(m.relu(y))


def clones_the_shortcut(m, x):
    y = m.a(x)
    kept = y.clone()
    return m.b(m.relu(y)) + kept


def adds_into_an_alias(m, x):
    y = alias = m.a(x)
    y += m.b(y)
    return alias


def functional_norm(m, x):
    norm = m.norm
    return m.fc(F.batch_norm(x.flatten(1), norm.running_mean, norm.running_var, norm.weight, norm.bias, m.training))


def crosses(m, x):
    y = m.a(x)
    return (m.b(y) + x) + y


def works_on_one_half_in_place(m, x):
    y = m.a(x)
    left, right = y[:, :1], y[:, 1:]
    left.relu_()
    right *= 2
    right -= left
    return torch.cat([right, left], 1)


def attends_to_places(m, x):
    peak, _ = torch.max(x, dim=1, keepdim=True)
    return x * m.a(torch.cat([x.mean(1, keepdim=True), peak], 1))[:, :1].sigmoid()


def frozen_norm(m, x):
    scale = (m.norm.running_var + 1e-3).rsqrt()
    return m.fc(x.flatten(1) * scale - m.norm.running_mean * scale)


FORWARDS = {
    "scaled": lambda m, x: m.a(1 - (x / 255 - 0.5) * 3),
    "shifted by a map": lambda m, x: m.a(x - torch.arange(40.0).view(2, 5, 4) / 40),
    "weighted sum": lambda m, x: torch.add(x, m.a(x), alpha=2) - m.b(x),
    "sum that broadcasts": lambda m, x: x + m.b(x.mean((2, 3), keepdim=True)),
    "both broadcast": lambda m, x: x.mean(2, keepdim=True) * m.a(x).amax(3, keepdim=True),
    "gate by indexing": lambda m, x: x * x.mean([2, 3]).sigmoid()[:, :, None, None],
    "clamps": lambda m, x: F.hardtanh(x, -0.5, 2).clamp(min=-0.3).clip(max=1).clamp_max(0.9),
    "larger and smaller": lambda m, x: torch.minimum(torch.max(x, m.a(x)), m.b(x)).abs(),
    "squares": lambda m, x: -(x**2) + x.pow(3) + x.square(),
    "itself twice": lambda m, x: torch.cat([x, x], 1),
    "joined along time": lambda m, x: torch.cat([m.a(x), x[:, :, :2]], dim=2),
    "joined when flat": lambda m, x: m.fc(torch.cat([m.a(x)[:, 0].flatten(1), x[:, 1].flatten(1)], 1)),
    "joined with zeros": lambda m, x: torch.cat([x.new_zeros(x.size(0), 1, 5, 4), m.a(x), x.mul(0)], 1),
    "stacked": lambda m, x: torch.stack([x, m.a(x)], 2).flatten(1, 2),
    "stacked and summed": lambda m, x: torch.stack([x, m.a(x), m.b(x)], -1).sum(-1),
    "one channel": lambda m, x: x[:, 0],
    "strided slice": lambda m, x: m.a(x[..., 1::2, :-1]),
    "picked and flipped": lambda m, x: m.a(x[:, [1, 0]].flip(2).roll(1, 3)),
    "unbound": lambda m, x: sum(x.unbind(2)),
    "transposed": lambda m, x: m.a(x.mT),
    "channels last to the end": lambda m, x: m.a(x).permute(0, 2, 3, 1).relu(),
    "reshaped": lambda m, x: m.a(x.view(-1, 2, 2, 10)),
    "flat and back": lambda m, x: m.a(m.norm(x.flatten(1)).view_as(x)),
    "flat at the end": lambda m, x: m.a(x).flatten(1).relu(),
    "time first": lambda m, x: x.flatten(2).permute(2, 0, 1).tanh()[-1],
    "linear along the last axis": lambda m, x: F.linear(x, m.narrow.weight),
    "padded pool": lambda m, x: F.max_pool2d(F.pad(x, (1, 1)), 2),
    "cropped by a pad": lambda m, x: m.a(F.pad(x, (-1, 2))),
    "reflected": lambda m, x: m.a(F.pad(x, (1, 2, 1, 0), "reflect")),
    "nearest": lambda m, x: F.interpolate(x, size=(7, 9)),
    "bilinear": lambda m, x: F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
    "pixels": lambda m, x: F.pixel_shuffle(torch.cat([x, m.a(x)], 1), 2),
    "spread": lambda m, x: F.conv_transpose2d(x, m.a.weight, m.a.bias, 2, 1, (1, 0)),
    "global maxima": lambda m, x: F.adaptive_max_pool2d(x, 1).flatten(1) + x.flatten(2).max(dim=2).values,
    "one mean after another": lambda m, x: x.mean(3).mean(2) + x.sum((2, 3)),
    "mean of features": lambda m, x: m.fc(x.flatten(1)).mean(1, keepdim=True),
    "dropout left on": lambda m, x: F.dropout(m.a(x), 0.0),
    "view": lambda m, x: m.fc(m.a(x).view(-1, 40)),
    "view by size": lambda m, x: m.fc(m.a(x).contiguous().view(x.shape[0], -1).float()),
    "torch.flatten": lambda m, x: m.fc(torch.flatten(input=x, start_dim=1)),
    "flatten in two steps": lambda m, x: m.fc(x.flatten(2).flatten(1)),
    "batch norm after flatten": lambda m, x: m.fc(torch.sigmoid(m.norm(x.flatten(1)))),
    "channels last": lambda m, x: m.fc(m.norm(x.permute(0, 2, 3, 1).contiguous().view(-1, 40))),
    "channels last at the end": lambda m, x: m.a(x).movedim(1, -1).flatten(1),
    "flatten of one position at the end": lambda m, x: F.adaptive_avg_pool2d(x, 1).flatten(1),
    "squeeze": lambda m, x: F.adaptive_avg_pool2d(x, (1, 1)).squeeze(-1).squeeze(-1),
    "mean of a flattened map": lambda m, x: x.flatten(2).mean(-1),
    "mean over one axis": lambda m, x: torch.mean(x, dim=2, keepdim=True),
    "adaptive pool with None": lambda m, x: F.adaptive_avg_pool2d(x, (None, 3)),
    "max pool": lambda m, x: F.max_pool2d(x, (3, 2), 2, 1, (1, 2), True),
    "torch.max_pool2d": lambda m, x: torch.max_pool2d(x, [2]),
    "average pool": lambda m, x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "pads": lambda m, x: m.a(F.pad(F.pad(x, (0, 2)), [1, 0, 0, 3])),
    "functional conv": lambda m, x: F.conv2d(x, m.a.weight, None, (2, 1), "valid").tanh(),
    "own mask": lambda m, x: F.linear(x.flatten(1), m.fc.weight * m.mask, m.fc.bias),
    "sum of three": lambda m, x: torch.add(m.a(x), m.b(x)).add(x),
    "nested sums": lambda m, x: x + m.b(x + m.a(x)),
    "doubling": lambda m, x: (y := m.a(x)) + y,
    **{
        function.__name__: function
        for function in (
            unpacks_the_shape,
            checks_and_loops_over_the_shape,
            drops_an_in_place_result,
            overwrites_the_shortcut,
            clones_the_shortcut,
            adds_into_an_alias,
            functional_norm,
            crosses,
            works_on_one_half_in_place,
            attends_to_places,
            frozen_norm,
        )
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FORWARDS)
def test_ways_to_write_forward(name, tmp_path):
    network = assert_imports(with_statistics(Custom(FORWARDS[name]), SHAPE))
    for route in ROUTES.values():
        assert_agrees_with_the_interpreter(network, route, tmp_path)


@pytest.mark.parametrize(
    ("function", "layer"),
    [
        (lambda x: x * torch.sigmoid(x), nn.SiLU()),
        (lambda x: x / (1 + (-x).exp()), nn.SiLU()),
        (lambda x: x * F.relu6(x + 3, inplace=True) / 6, nn.Hardswish()),
        (lambda x: x.add(3).clamp(0, 6).div(6), nn.Hardsigmoid()),
        (lambda x: 0.5 * x * (1 + torch.erf(x / 2**0.5)), nn.GELU()),
        (lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3))), nn.GELU(approximate="tanh")),
        (lambda x: x.relu() - 0.2 * (-x).relu(), nn.LeakyReLU(0.2)),
        (lambda x: x.clamp(min=0), nn.ReLU()),
    ],
)
def test_an_activation_that_is_spelt_out_becomes_one_layer(function, layer):
    nodes = assert_imports(Custom(lambda m, x: function(m.a(x))))._graph.nodes
    assert [dataclasses.replace(node.op, name=None) for node in nodes[1:]] == [layer]


@pytest.mark.parametrize(
    "layer",
    [
        tnn.Conv2d(2, 3, 3, padding=(1, 2), padding_mode="circular"),
        tnn.Sequential(tnn.ReplicationPad2d(1), tnn.ConvTranspose2d(2, 4, 3, 2, groups=2), tnn.PixelUnshuffle(1)),
        tnn.Sequential(tnn.Conv2d(2, 8, 1), tnn.ChannelShuffle(2), tnn.GLU(1), tnn.PReLU(4), tnn.Hardtanh()),
        tnn.Sequential(tnn.UpsamplingBilinear2d(scale_factor=2), tnn.UpsamplingNearest2d(6), tnn.Dropout2d()),
    ],
)
def test_modules(layer):
    assert_imports(layer)


def test_a_dropout_that_forward_leaves_on_in_evaluation_is_a_dropout():
    module = Custom(lambda m, x: F.dropout(m.a(x), 0.5))
    with pytest.warns(UserWarning, match="stays on in eval mode"):
        network = from_torch(module, SHAPE)
    cases.assert_agrees(network, cases.torch_runner(module.a), SHAPE)


def test_the_columns_after_a_flatten_are_in_the_order_of_a_plain_one():
    module = Custom(FORWARDS["view"])
    expected = module.fc.weight.detach().view(3, 2, 5, 4).movedim(1, -1).flatten(1)
    assert np.array_equal(from_torch(module, SHAPE).params["fc"][wb.Buffer.WEIGHTS], expected)


def test_fixed_parameters_are_named():
    module = Custom(lambda m, x: m.fc((m.a(x) * m.b.bias[:, None, None]).flatten(1)))
    module.a.requires_grad_(False)
    with pytest.warns(UserWarning, match="fixed") as caught:
        assert_imports(module)
    assert [str(warning.message) for warning in caught] == [
        "the parameters 'b.bias' come in as fixed numbers, which training leaves alone",
    ]


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
def test_same_padding_puts_the_odd_zero_at_the_end():
    assert_imports(tnn.Conv2d(2, 3, (4, 2), padding="same", dilation=(1, 3)))


def test_subclasses_are_read_by_what_they_compute():
    class Norm(tnn.BatchNorm1d):
        pass

    class Causal(tnn.Conv1d):
        def forward(self, x):
            return super().forward(F.pad(x, (2, 0)))

    module = tnn.Sequential(Causal(2, 3, 3), Norm(3))
    prune.l1_unstructured(module[0], "weight", 9)
    network = assert_imports(with_statistics(module, (6, 2)), (6, 2))
    assert list(network.params) == ["0", "1"]
    assert network.sparsity == 0.5


def test_training_options_and_names_of_functions_carry_over():
    exported = to_torch(from_torch(DSCNN().eval(), (49, 10, 1)))
    assert (exported.dropout.p, exported.get_submodule("norms.0").momentum) == (0.4, 0.5)
    names = list(from_torch(ResNet8(), (32, 32, 3)).params)
    assert [name.removeprefix("blocks.0.") for name in names[3:10]] == [
        "conv1",
        "bn1",
        "relu",
        "conv2",
        "bn2",
        "residual",
        "relu_2",
    ]


def test_the_module_is_left_as_it_was_and_its_latest_weights_are_read():
    module = Custom(functional_norm).double()
    prune.random_unstructured(module.fc, "weight", 0.5)
    prune.random_unstructured(module.fc, "bias", 1)
    with torch.no_grad():
        module.fc.weight_orig += 1  # As an optimizer's step does; `weight` is stale until the next forward.
    before = {key: value.clone() for key, value in module.state_dict().items()}
    network = from_torch(module, SHAPE)
    assert module.training
    torch.testing.assert_close(dict(module.state_dict()), before, rtol=0, atol=0)
    cases.assert_agrees(network, cases.torch_runner(module.float()), SHAPE)


@pytest.mark.slow
def test_compiled_and_parallel_models_are_unwrapped():
    module = cnn(2, 4)
    network = from_torch(torch.compile(tnn.DataParallel(module), backend="eager"), SHAPE)
    assert list(network.params) == ["0", "1", "2", "3", "4"]
    cases.assert_agrees(network, cases.torch_runner(module.cpu()), SHAPE)


def test_the_random_generator_is_left_as_it_was():
    module = Custom(lambda m, x: F.dropout(x, 0.5, m.training))
    state = torch.get_rng_state()
    from_torch(module, SHAPE)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_weight_that_arrives_as_zero_stays_zero_in_training():
    module = tnn.Linear(2, 2)
    with torch.no_grad():
        module.weight[0, 1] = 0
    x = cases.samples((2,), 40)
    experiment = wb.Experiment(from_torch(module, (2,)), wb.Dataset(x, x[:, 1] > 0), steps=wb.Steps(2, batch_size=8))
    (trained,) = to_torch(experiment.run(progress=False).network).children()
    assert (trained.weight != module.weight).tolist() == [[True, False], [True, True]]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tnn.BatchNorm1d(3, affine=False), "affine=False"),
        (lambda: tnn.BatchNorm1d(3, momentum=None), "momentum=None"),
        (lambda: tnn.utils.parametrizations.weight_norm(tnn.Linear(3, 3)), "parametrization"),
    ],
)
def test_warns_of_what_will_train_differently(build, message):
    module, x = with_statistics(tnn.Sequential(build()), (3,)), cases.samples((3,))
    with pytest.warns(UserWarning, match=f"layer '0'.*{message}") as caught:
        network = from_torch(module, (3,))
    assert caught[0].filename == __file__
    np.testing.assert_allclose(network.predict(x), cases.torch_runner(module)(x), atol=1e-4)
