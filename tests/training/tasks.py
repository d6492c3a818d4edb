"""A small data set of each task, and an experiment on it for either engine."""

import functools

import numpy as np
import pytest

import workbench as wb
from workbench import nn, optim

X = np.random.default_rng(0).normal(size=(400, 6)).astype(np.float32)
LABELS = {
    "classes": np.array(["a", "b", "c"])[(X[:, :3] + np.array([1, 0, -1])).argmax(axis=1)],
    "two": np.where(X[:, 0] + X[:, 1] > 1.2, "fault", "fine"),
    "multilabel": (X[:, :3] > [0, 0.5, 1]).astype(int),
    "values": np.stack([X[:, 0] - X[:, 1], X[:, 2] ** 2], axis=1),
    "scaled": np.stack([13_000 + 4_000 * X[:, 0], 0.02 + 0.001 * X[:, 1]], axis=1),
}
WIDTHS = {"classes": 3, "two": 1, "multilabel": 3, "values": 2, "scaled": 2}
ENGINES = ["native", "torch"]


@functools.cache
def data_of(task):
    return wb.Dataset(
        X, LABELS[task], task="multilabel" if task == "multilabel" else None, scale_targets=task == "scaled"
    )


def layers(width, *ending):
    return nn.Sequential([nn.Dense(16), nn.Tanh(), nn.Dense(width), *ending])


def module(width, *ending, seed=0):
    """`ending` names PyTorch layers."""
    torch = pytest.importorskip("torch")
    last = [getattr(torch.nn, name)(*[1] * name.endswith("Softmax")) for name in ending]
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.Tanh(), torch.nn.Linear(16, width), *last)


def on_engine(engine, module):
    return wb.interop.TorchModel(module) if engine == "torch" else wb.interop.from_torch(module, (6,))


def experiment(task, engine="native", **changes):
    """Four superbatches of 20 steps."""
    model = wb.interop.TorchModel(module(WIDTHS[task])) if engine == "torch" else layers(WIDTHS[task])
    settings = {"model": model, "data": data_of(task), "steps": wb.Steps(4, batch_size=16)}
    return wb.Experiment(**settings | {"optimizer": optim.AdamW(optim.Cosine(0.05))} | changes)


def trained(task, engine="native", **changes):
    return experiment(task, engine, **changes).run(progress=False)


def outcome(run):
    history = run.history.drop(columns=["seconds", "samples_per_second"])
    return run.network.predict(X).tobytes(), history.to_numpy().tobytes(), run.trace.to_numpy().tobytes()


def answering(outputs, data):
    """A network for that data whose outputs are its inputs, and those inputs."""
    width = outputs.shape[1]
    network = nn.Sequential([nn.Dense(width)]).build((width,))
    network.params["dense_1"][wb.Buffer.WEIGHTS][...] = np.eye(width)
    network.params["dense_1"][wb.Buffer.BIAS][...] = 0
    return wb.Experiment(network, data, steps=wb.Steps(1, batch_size=1)).run(progress=False, until_step=0).network
