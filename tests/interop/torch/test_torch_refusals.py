import pytest

from workbench.interop import from_torch

torch = pytest.importorskip("torch")
tnn, F = torch.nn, torch.nn.functional

SHAPE = (4, 4, 2)


class Head(tnn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.a, self.b, self.fc = tnn.Conv2d(2, 2, 1), tnn.Conv2d(2, 2, 1), tnn.Linear(4, 4)

    def forward(self, x):
        return self.function(self, x)


def in_a_model(layer):
    model = tnn.Sequential(tnn.ReLU())
    model.add_module("head", layer)
    return tnn.Sequential(model)


def writes_through_a_view(m, x):
    y = m.a(x)
    y.flatten(1).relu_()
    return m.b(y)


def discards_an_in_place_result(m, x):
    x.clamp_(0, 1)
    return x


def crosses(m, x):
    y = m.a(x)
    return (m.b(y) + x) + y


@pytest.mark.parametrize(
    ("function", "name", "reason"),
    [
        (lambda m, x: F.gelu(x), "gelu", "no layer in workbench.nn"),
        (lambda m, x: F.log_softmax(x, 1), "log_softmax", "return the logits"),
        (lambda m, x: x / 255, r"truediv \(/\)", "scale or shift the data"),
        (lambda m, x: x + 1, r"add \(\+\)", "constant"),
        (lambda m, x: torch.add(x, m.a(x), alpha=2), "add", "only the sum"),
        (lambda m, x: x + x.mean((2, 3), keepdim=True), r"add \(\+\)", "equal shapes"),
        (lambda m, x: torch.cat([x, x], 1), "cat", "no layer"),
        (lambda m, x: x[:, 0], r"getitem \(\[...\]\)", "no layer"),
        (lambda m, x: x.mT, "Tensor.mT", "no layer"),
        (lambda m, x: x.mean(1), "Tensor.mean", "spatial axes"),
        (lambda m, x: x.view(-1, 16), "Tensor.view", "batch axis"),
        (lambda m, x: x.view(2, -1).relu().view(-1, 2, 4, 4), "Tensor.view", "only reshape"),
        (lambda m, x: m.a(x.view(-1, 2, 2, 8)), "Tensor.view", "only reshape"),
        (lambda m, x: m.a(x.transpose(2, 3)), "Tensor.transpose", "permutation"),
        (lambda m, x: x.permute(0, 2, 3, 1), "Tensor.permute", "permutation"),
        (lambda m, x: m.a(x).flatten(1).relu(), "Tensor.flatten", r"reach the output.*movedim\(1, -1\)"),
        (lambda m, x: F.max_pool2d(F.pad(x, (1, 1)), 2), "pad", "directly before a convolution"),
        (lambda m, x: m.a(F.pad(x, (1, 1), value=1.0)), "pad", "zeros"),
        (lambda m, x: m.a(F.pad(x, (-1, 0))), "pad", "crops"),
        (lambda m, x: F.avg_pool2d(x, 2, divisor_override=1), "avg_pool2d", "divisor_override"),
        (lambda m, x: F.conv2d(x, m.a.weight.tanh()), "Tensor.tanh", "a parameter"),
        (lambda m, x: F.conv2d(x, x), "conv2d", "computed from the input"),
        (lambda m, x: x.tanh() if m.training else x, "Tensor.tanh", "self.training"),
        (discards_an_in_place_result, "Tensor.clamp_", "no layer"),
    ],
)
def test_a_function_is_refused_by_name_module_and_line(function, name, reason):
    line = function.__code__.co_firstlineno + (function.__name__ != "<lambda>")
    place = rf"at '0.head' \(.* in test_torch_refusals.py, line {line}\)"
    with pytest.raises(ValueError, match=f"^cannot import {name} {place}: .*{reason}"):
        from_torch(in_a_model(Head(function)), SHAPE)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x: m.a(m.a(x)), "Conv2d at 'a'.*used twice"),
        (lambda m, x: F.conv2d(m.a(x), m.a.weight), "conv2d in the top-level module.*used twice, first as 'a'"),
        (lambda m, x: m.fc(x), r"Linear at 'fc'.*must have one axis here, but has shape \(2, 4, 4\)"),
        (crosses, "Conv2d at 'a'.*skip connections cross"),
        (writes_through_a_view, "Conv2d at 'b'.*through a view"),
        (lambda m, x: (x, x), "must return one tensor"),
        (lambda m, x: x, "returns its input unchanged"),
        (lambda m, x: x if x.sum() > 0 else -x, r"cannot trace.*test_torch_refusals.py, line \d+.*input's values"),
        (lambda m, x: x.tanh() if len(x) == 2 else x.relu(), "Tensor.tanh.*batch size"),
        (lambda m, x: x.view(len(m.fc(x.flatten(1))), -1), "(?s)cannot trace.*input_shape must be channels-last"),
    ],
)
def test_structures_that_layers_cannot_express(function, message):
    with pytest.raises(ValueError, match=message):
        from_torch(Head(function), SHAPE)


def hooked():
    layer = tnn.ReLU()
    layer.register_forward_hook(lambda module, inputs, output: 2 * output)
    return layer


def diverged():
    layer = tnn.Conv2d(2, 2, 1)
    tnn.init.constant_(layer.bias, float("nan"))
    return layer


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (tnn.GELU(), "no layer"),
        (tnn.ReLU6(), "no layer"),
        (tnn.ConvTranspose2d(2, 2, 1), "no layer"),
        (tnn.InstanceNorm2d(2), "no layer"),
        (tnn.Dropout2d(), "whole channels"),
        (tnn.LogSoftmax(1), "logits"),
        (tnn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect"), "padding_mode='reflect'"),
        (tnn.BatchNorm2d(2, track_running_stats=False), "running statistics"),
        (tnn.MaxPool2d(2, return_indices=True), "more than one tensor"),
        (tnn.MaxPool3d(2), "3 spatial axes"),
        (tnn.Conv2d(4, 2, 1), r"given \(batch, 2, 4, 4\).*\ninput_shape must be channels-last"),
        (hooked(), "forward hook"),
        (diverged(), "its bias holds NaN"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_module_is_refused_by_name_and_path(layer, reason):
    with pytest.raises(ValueError, match=f"^cannot import {type(layer).__name__} at '0.head': .*{reason}"):
        from_torch(in_a_model(layer), SHAPE)


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"must be a torch.nn.Module.*got OrderedDict"):
        from_torch(tnn.Linear(2, 2).state_dict(), (2,))
    with pytest.raises(ValueError, match="input_shape"):
        from_torch(tnn.Linear(2, 2), (0,))
    with pytest.raises(ValueError, match="GB of memory"):
        from_torch(tnn.Linear(2, 2), (10**6, 10**6))
    with pytest.raises(ValueError, match="'weight' has no values"):
        from_torch(tnn.Linear(2, 2, device="meta"), (2,))
    with pytest.raises(ValueError, match="'weight' has no values"):
        from_torch(tnn.LazyLinear(2), (2,))
