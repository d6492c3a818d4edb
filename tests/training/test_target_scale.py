"""By default, a regression learns targets of any size."""

import numpy as np
import pytest

import workbench as wb
from workbench import nn, optim

X = np.random.default_rng(0).normal(size=(600, 4))
SIGNAL = np.tanh(X[:, 0]) + X[:, 1] / 2


def run_on(y, *ending, **options):
    model = nn.Sequential([nn.Dense(16), nn.ReLU(), nn.Dense(1), *ending])
    data = wb.Dataset(X, y, task="regression", **options)
    steps, optimizer = wb.Steps(25, batch_size=32), optim.AdamW(optim.Cosine(2e-2))
    return wb.Experiment(model, data, steps=steps, optimizer=optimizer, metrics=["r2"]).run(progress=False), data


@pytest.mark.parametrize("ending", [[], [nn.ReLU()], [nn.Sigmoid()], [nn.Tanh()], [nn.Clip(None, 0)]], ids=repr)
@pytest.mark.parametrize("y", [250_000 + 40_000 * SIGNAL, -1000 + SIGNAL, 1e-6 * SIGNAL], ids=["large", "far", "fine"])
def test_targets_of_any_size_are_learnt_whatever_ends_the_model(y, ending, tmp_path):
    run, data = run_on(y, *ending)
    x, truth = data.validation
    assert np.mean((run.network.predict(x)[:, 0] - truth) ** 2) < 0.1 * truth.var()
    run.save(tmp_path / "run")
    assert np.array_equal(wb.load_run(tmp_path / "run", data).network.predict(x), run.network.predict(x))


def test_targets_near_one_train_as_they_are():
    by_default, unscaled = (run_on(3 + SIGNAL, **options)[0].network for options in ({}, {"scale_targets": False}))
    assert np.array_equal(by_default.predict(X), unscaled.predict(X))


@pytest.mark.parametrize("ending", ["bias", "no bias", "ReLU"])
def test_the_users_module_takes_the_scale_back_with_its_weights(ending):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layers = [torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1, bias=ending != "no bias")]
    module = torch.nn.Sequential(*layers, *[torch.nn.ReLU()] * (ending == "ReLU"))
    data = wb.Dataset(X, y := 250_000 + 40_000 * SIGNAL)
    options = {"steps": wb.Steps(15, batch_size=32), "optimizer": optim.AdamW(optim.Cosine(3e-2))}
    network = wb.Experiment(wb.interop.from_torch(module, (4,)), data, **options).run(progress=False).network
    predicted = wb.interop.to_torch(network, into=module)(torch.tensor(X, dtype=torch.float32)).detach().numpy()
    assert np.mean((predicted[:, 0] - y) ** 2) < 0.1 * y.var()
