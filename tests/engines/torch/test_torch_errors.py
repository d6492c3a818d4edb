import pytest

import workbench as wb
from tests.engines.torch import modules
from tests.engines.torch.modules import CUBIC, Calling, Convolving, Sequences, Tied, nn, seeded, torch
from workbench.interop import TorchModel


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda y: y.missing, r"forward raised AttributeError \(in test_torch_errors.py, line \d+\): .*'missing'"),
        (lambda y: (y, y), "must return one tensor, not a tuple"),
        (lambda y: {"logits": y}, "must return one tensor, not a dict"),
        (lambda y: None, "must return one tensor, not a NoneType"),
        (lambda y: y.argmax(1), "as floats, not as torch.int64"),
        (lambda y: y[:, :2], "an output for each of the data's 3 classes, but its last layer's width is 2"),
        (lambda y: y[:, None], r"must end in a flat vector, but its output has shape \(3, 1\)"),
        (lambda y: y.T, r"a row for each sample, here of shape \(2, 3\), but .* \(2, 2, 8\) it returns \(3, 2\)"),
        (lambda y: y.sum(), r"a row for each sample.* returns \(\)"),
        (lambda y: y.view(40, 3), r"raised RuntimeError.*\nIt was given a torch.float32 batch of shape \(3, 2, 8\)"),
        (lambda y: y.detach(), "depends on no parameter that trains"),
        (lambda y: y.exp().mul_(2), "backward pass raised RuntimeError: .* inplace operation"),
    ],
)
def test_a_faulty_forward_is_named_when_the_experiment_is_built(finish, message):
    with pytest.raises(ValueError, match=message):
        modules.experiment(Calling(finish))


def test_a_wrong_layout_or_type_of_input_names_the_option():
    with pytest.raises(ValueError, match="Give TorchModel channels_first=False to keep the data's axes"):
        modules.experiment(TorchModel(Sequences()))
    with pytest.raises(ValueError, match=r"For tokens, give it input_dtype=torch\.int64"):
        modules.experiment(Tied(), modules.tokens())
    with pytest.raises(
        ValueError, match=r"inputs must be whole numbers from -16,777,215 to 16,777,215, but one is -0\.9"
    ):
        modules.experiment(TorchModel(Tied(), input_dtype=torch.int64))
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        modules.experiment(Calling(nn.BatchNorm1d(3)), steps=wb.Steps(1, batch_size=1))


def test_a_forward_that_fails_later_leaves_the_run_as_it_last_was():
    calls = []

    def tiring(y):
        calls.append(len(y))
        return y if calls.count(40) < 8 else 1 / 0

    with pytest.raises(ValueError, match="forward raised ZeroDivisionError") as caught:
        modules.trained(seeded(Calling, tiring))
    assert (caught.value.run.status, caught.value.run.step) == ("failed", 5)


class Growing(Convolving):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(0))

    def forward(self, x):
        self.seen = torch.cat([self.seen, x[0, 0]])
        return super().forward(x)


def sharing():
    module = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2))
    module[1].weight = nn.Parameter(module[0].weight.t())
    return module


def infinite():
    module = nn.Linear(2, 2)
    module.bias.data[0] = torch.inf
    return module


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: TorchModel({"weight": 1}), TypeError, "must be a torch.nn.Module, not a state dict"),
        (lambda: TorchModel(nn.LazyLinear(3)), ValueError, "'weight' has no values yet"),
        (lambda: TorchModel(sharing()), ValueError, "'0.weight' and '1.weight' share their memory"),
        (lambda: TorchModel(infinite()), ValueError, "'bias' holds NaN or infinity"),
        (lambda: TorchModel(Tied(), device="cuda:99"), ValueError, r"device \('cuda:99'\) is not available"),
        (lambda: TorchModel(Tied(), device="mps:9"), ValueError, r"device \('mps:9'\) is not available"),
        (lambda: TorchModel(Tied(), device="gpu"), ValueError, r"device \('gpu'\) must be 'cpu', 'mps', 'cuda'"),
        (lambda: TorchModel(Tied(), device=0), TypeError, r"device \(0\) must be a name"),
        (lambda: TorchModel(Tied(), channels_first="no"), TypeError, "channels_first .* True or False"),
        (lambda: TorchModel(Tied(), input_dtype=torch.float64), ValueError, "must be torch.float32, in which"),
        (lambda: TorchModel(Tied(), input_dtype="long"), TypeError, r"input_dtype \('long'\) must be"),
        (lambda: wb.Experiment(Tied(), modules.tokens(), steps=wb.Steps(1)), TypeError, "interop.TorchModel"),
        (lambda: modules.experiment(nn.LayerNorm(8)), ValueError, "require gradients, and LayerNorm has none"),
        (lambda: modules.experiment(Growing()), ValueError, r"changed the shape of 'seen' from \(0,\)"),
        (lambda: modules.experiment(Convolving(), frozen=["nrom"]), ValueError, "'nrom'.* those are 'conv', 'norm'"),
        (lambda: modules.experiment(Calling(abs), frozen=["layer"]), ValueError, "must leave a layer to train"),
    ],
)
@pytest.mark.filterwarnings("ignore:Lazy modules")
def test_bad_arguments_are_refused_by_cause(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": ["block.norm1"]}, "exclude names 'block.norm1', which is no layer .* those are 'embed', 'block"),
        ({"exclude": ["bloc"]}, "exclude names 'bloc'"),
        ({"exclude": ["embed", "block", "lstm", "head"]}, "must leave a layer to prune"),
        ({"allocation": {"places": 2}}, "allocation names 'places'"),
        ({"allocation": {"block.linear1": 2}, "exclude": ["block"]}, "'block.linear1', which is excluded or frozen"),
        ({"pattern": "channel"}, r"needs a module that from_torch can read, and it cannot import .* at 'block'"),
    ],
)
def test_a_pruning_that_does_not_suit_the_module_is_refused_before_training(options, message):
    with pytest.raises(ValueError, match=message):
        modules.experiment(Sequences(), pruning=wb.Pruning(CUBIC, **options))
