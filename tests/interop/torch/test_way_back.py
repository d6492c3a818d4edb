"""Weights go back into the user's module, and a pattern holds where hardware reads it."""

import copy
import warnings

import pytest

import workbench as wb
from tests.interop import cases
from workbench import Buffer, nn, optim
from workbench._files import container
from workbench._runs.folder import experiment_key
from workbench.interop import from_torch, to_onnx, to_torch

torch = pytest.importorskip("torch")
prune = pytest.importorskip("torch.nn.utils.prune")
tnn, F = torch.nn, torch.nn.functional

SHAPE = (5, 5, 2)
X = cases.samples(SHAPE, 80)
DATA = wb.Dataset(X, X[:, 2, 2].argmax(axis=1))


class Model(tnn.Module):
    def __init__(self, flatten=lambda x: x.flatten(1), wrap=lambda layer: layer, **norm):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm, self.flatten = wrap(tnn.Conv2d(2, 8, 2)), tnn.BatchNorm2d(8, **norm), flatten
        self.hidden, self.scores = wrap(tnn.Linear(128, 8)), tnn.Parameter(torch.randn(2, 8))

    def forward(self, x):
        return F.linear(self.hidden(self.flatten(self.norm(self.conv(x)).relu())).tanh(), self.scores)


def channels_last(x):
    return x.movedim(1, -1).flatten(1)


def experiment(model, **options):
    if isinstance(model, tnn.Module):
        with warnings.catch_warnings(action="ignore"):
            model = from_torch(model, SHAPE)
    pruning = wb.Pruning(wb.Linear(2, 6, 0.5), **options)
    return wb.Experiment(model, DATA, steps=wb.Steps(3, batch_size=16), optimizer=optim.AdamW(0.02), pruning=pruning)


def trained(model, **options):
    with warnings.catch_warnings(action="ignore"):
        return experiment(model, **options).run(progress=False).network


def older_weight_norm(layer):
    with warnings.catch_warnings(action="ignore"):
        return tnn.utils.weight_norm(layer)


@pytest.mark.parametrize("pattern", ["unstructured", "channel"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"flatten": channels_last},
        {"flatten": lambda x: x.transpose(2, 3).reshape(-1, 128)},
        {"affine": False},
        {"momentum": None, "eps": 0.1},
        {"wrap": older_weight_norm},
        {"wrap": tnn.utils.parametrizations.weight_norm},
        {"wrap": lambda layer: prune.l1_unstructured(layer, "weight", 0.1)},
    ],
    ids=["plain", "channels last", "columns first", "no scale", "momentum", "old norm", "new norm", "masked"],
)
def test_the_module_takes_the_weights_in_place(options, pattern):
    module = Model(**options)
    network, parameters = trained(module, pattern=pattern), list(module.parameters())
    assert to_torch(network, into=module) is module
    assert module.training
    assert all(new is old for new, old in zip(module.parameters(), parameters, strict=True))
    cases.assert_agrees(network, cases.torch_runner(module), SHAPE)
    assert torch.count_nonzero(module.hidden.weight) == network.params["hidden"][Buffer.MASK].sum()


@pytest.mark.parametrize("flatten", [nn.Flatten(), nn.Flatten(channels_first=True)], ids=repr)
@pytest.mark.parametrize("theirs", [lambda x: x.flatten(1), channels_last])
def test_a_model_built_here_goes_into_a_twin_with_other_names_and_types(flatten, theirs):
    layers = [nn.Conv(8, 2), nn.BatchNorm(), nn.ReLU(), flatten, nn.Dense(8), nn.Tanh(), nn.Dense(2, bias=False)]
    network, module = trained(nn.Sequential(layers)), Model(theirs).double()
    cases.assert_agrees(network, cases.torch_runner(to_torch(network, into=module).float()), SHAPE)


@pytest.mark.slow
def test_a_module_that_cannot_take_them_is_left_as_it_was():
    module, network = Model(affine=False), trained(Model(), pattern="channel")
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(ValueError, match=r"layer 'conv' has WEIGHTS \(\d, 2, 2, 2\).*After compact"):
        to_torch(network.compact(), into=module)
    with pytest.raises(ValueError, match="the network's 1 layers with weights, but has 4"):
        to_torch(nn.Sequential([nn.Flatten(), nn.Dense(2)]).build(SHAPE), into=module)
    with pytest.raises(TypeError, match=r"into must be a torch\.nn\.Module"):
        to_torch(network, into=before)
    module.flatten = lambda x: x.flatten(1).sigmoid()
    with pytest.raises(ValueError, match="must compute what the network does"):
        to_torch(network, into=module)
    network.params["norm"][Buffer.WEIGHTS][:] = -1
    with pytest.raises(ValueError, match="'norm' has learnt a negative scale"):
        to_torch(network, into=module)
    torch.testing.assert_close(dict(module.state_dict()), before, rtol=0, atol=0)


def own_model(flatten):
    return nn.Sequential([nn.Conv(8, 2), nn.ReLU(), flatten, nn.BatchNorm(), nn.Dense(8), nn.Tanh(), nn.Dense(2)])


@pytest.mark.parametrize("pattern", [wb.NM(2, 4), wb.Block(2, 4)], ids=repr)
@pytest.mark.parametrize(
    "build",
    [
        Model,
        lambda: Model(channels_last),
        lambda: own_model(nn.Flatten()),
        lambda: own_model(nn.Flatten(channels_first=True)),
    ],
    ids=["imported", "imported channels-last", "own", "own channels-first"],
)
def test_a_pattern_holds_in_every_export(build, pattern, tmp_path):
    onnx = pytest.importorskip("onnx")
    trained(model := build(), pattern=pattern, allocation="uniform").save(tmp_path / "network")
    network = wb.load_network(tmp_path / "network")
    to_onnx(network, tmp_path / "network.onnx")
    modules = [to_torch(network), *([to_torch(network, into=model)] if isinstance(model, Model) else [])]
    arrays = [array.numpy() for module in modules for array in module.state_dict().values()]
    arrays += map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "network.onnx").graph.initializer)
    masks = [array != 0 for array in arrays if array.shape == (8, 128)]
    assert len(masks) == len(modules) + 1
    for mask in masks:
        counts = mask.reshape(4, 2, 32, 4).sum(axis=3 if isinstance(pattern, wb.NM) else (1, 3))
        assert set(counts.ravel()) == ({2} if isinstance(pattern, wb.NM) else {0, 8})
    cases.assert_agrees(network, cases.torch_runner(modules[0]), SHAPE)


def test_a_model_built_here_has_its_pattern_in_its_own_params_too():
    network = trained(own_model(nn.Flatten()), pattern=wb.NM(2, 4))
    assert (network.params["dense_1"][Buffer.MASK].reshape(-1, 4).sum(axis=1) == 2).all()


def test_a_run_whose_groups_lay_in_the_other_order_opens_but_is_not_built_on(tmp_path):
    plan = experiment(Model(), pattern=wb.NM(2, 4))
    plan.run(progress=False, until_step=4, checkpoint=tmp_path / "run")
    assert wb.load_run(tmp_path / "run", DATA).branch(plan.pruning, progress=False).reused_steps == 4
    contents, arrays = container.read(tmp_path / "run", "run")
    del contents["experiment"]["pruning"]["pattern_rule"]
    (tmp_path / "old").write_bytes(container.serialized("run", contents, arrays, version=1))
    old = wb.load_run(tmp_path / "old", DATA)
    assert experiment_key(old.experiment) == experiment_key(plan)
    assert old.branch(plan.pruning, progress=False).reused_steps == 0
    with pytest.warns(UserWarning, match="chose groups by another rule"):
        assert old.resume(progress=False).status == "finished"
