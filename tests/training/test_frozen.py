"""Layers that neither train nor get pruned."""

import numpy as np
import pytest

import workbench as wb
from workbench import Buffer, nn, optim
from workbench._runs.folder import experiment_key
from workbench._views.tuner.model.script import script

X = np.random.default_rng(0).normal(size=(64, 6, 3)).astype(np.float32)
DATA = wb.Dataset(X, X[:, 0].argmax(axis=1), validation=(X, X[:, 0].argmax(axis=1)))
LAYERS = [
    nn.Conv(8, 2),
    nn.BatchNorm(),
    nn.PReLU(),
    nn.Conv(12, 2),
    nn.BatchNorm(),
    nn.ReLU(),
    nn.Flatten(),
    nn.Dense(3),
]
MODEL, STEPS = nn.Sequential(LAYERS), wb.Steps(6, batch_size=64)


@pytest.fixture(scope="module")
def start():
    return wb.Experiment(MODEL, DATA, steps=STEPS).run(progress=False).network


@pytest.mark.parametrize(
    "frozen", [["conv_1", "batch_norm_1", "prelu_1"], ["conv_2", "prelu_1"], ["batch_norm_2", "dense_1"]], ids=str
)
def test_the_rest_trains_as_in_pytorch(start, frozen):
    torch = pytest.importorskip("torch")
    plan = wb.Experiment(start, DATA, steps=STEPS, optimizer=optim.SGD(0.1, weight_decay=0.1), frozen=frozen)
    module, network = wb.interop.to_torch(start).train(), plan.run(progress=False).network
    for name in frozen:
        module.get_submodule(name).requires_grad_(False).eval()
        assert all(
            np.array_equal(network.params[name][key], start.params[name][key])
            for key in start._graph[name].parameter_shapes
        )
    optimizer = torch.optim.SGD(module.parameters(), 0.1, weight_decay=0.1)
    for _ in range(6):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(
            module(torch.tensor(X).movedim(-1, 1)), torch.tensor(DATA.train[1])
        ).backward()
        optimizer.step()
    for name, tensor in wb.interop.to_torch(network).state_dict().items():
        if "tracked" not in name:
            torch.testing.assert_close(tensor, module.state_dict()[name], rtol=0, atol=1e-5, msg=name)


@pytest.mark.parametrize("options", [{}, {"pattern": "channel"}, {"criterion": "taylor"}], ids=str)
def test_they_are_not_pruned_and_a_saved_run_goes_on_the_same(start, options, tmp_path):
    pruning, frozen = wb.Pruning(wb.Linear(1, 4, 0.5), **options), ["conv_1", "batch_norm_2"]
    plan = wb.Experiment(start, DATA, steps=STEPS, pruning=pruning, frozen=frozen)
    run = plan.run(progress=False)
    assert run.history["sparsity"].iloc[-1] == 0.5
    for name in frozen:
        for key in start._graph[name].parameter_shapes:
            assert np.array_equal(run.network.params[name][key], start.params[name][key])
    plan.run(progress=False, until_step=3, checkpoint=tmp_path / "run")
    resumed = wb.load_run(tmp_path / "run", DATA).resume(progress=False)
    assert resumed.experiment.frozen == ("batch_norm_2", "conv_1")
    assert np.array_equal(
        resumed.network.params["conv_2"][Buffer.WEIGHTS], run.network.params["conv_2"][Buffer.WEIGHTS]
    )


def test_it_is_part_of_the_experiment_only_when_given():
    plain = wb.Experiment(MODEL, DATA, steps=STEPS, pruning=wb.Pruning(wb.OneShot(0, 0.5), pattern="channel"))
    assert "frozen" not in repr(plain) + script(plain)
    both = plain.replace(frozen="conv_1", pruning=plain.pruning.replace(multiple_of=2))
    assert repr(both).endswith("frozen=('conv_1',))")
    exec(script(both).rpartition("run =")[0], names := {"data": DATA})
    keys = list(map(experiment_key, [plain, plain.replace(frozen="conv_1"), both, names["experiment"]]))
    assert keys[0] != keys[1] != keys[2] == keys[3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frozen": ["relu_1"]}, "frozen names 'relu_1', which is no layer .* those are 'conv_1', 'batch_norm_1'"),
        (
            {"frozen": [name for name, it in MODEL.build((6, 3)).params.items() if 0 in it]},
            "must leave a layer to train",
        ),
        ({"frozen": ["conv_1"], "pruning": wb.Pruning(wb.OneShot(0, 0.5), allocation={"conv_1": 2})}, "is frozen"),
        (
            {"frozen": ["conv_1"], "pruning": wb.Pruning(wb.OneShot(0, 0.5), exclude=["conv_2", "dense_1"])},
            "and frozen .* must leave a layer to prune",
        ),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        wb.Experiment(MODEL, DATA, steps=STEPS, **options)
