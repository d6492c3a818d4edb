"""The experiments behind `fixtures/ce7cca6`, which that commit wrote. Never change them."""

import numpy as np
import pandas as pd

import workbench as wb
from tests.files import released_7d5b598
from tests.training import cases
from workbench import nn, optim

STEPS = wb.Steps(4, batch_size=32, batches_per_superbatch=12)
PRUNING = wb.Pruning(released_7d5b598.SCHEDULE)
VARIANTS = {"dense": None, "weights": PRUNING, "channels": wb.Pruning(released_7d5b598.SCHEDULE, pattern="channel")}
BUDGET = wb.Budget(multiplies=80)
STOPPED_AT = 20


def _experiment(model, data):
    return wb.Experiment(model, data, steps=STEPS, optimizer=optim.AdamW(0.02), pruning=PRUNING)


def _mlp(outputs):
    return nn.Sequential([nn.Dense(8), nn.ReLU(), nn.Dense(outputs)])


def rows():
    load, heat = cases.scrambled(240).reshape(2, 120).astype(np.float64)
    frame = pd.DataFrame({"load": 40 + 9 * load, "line": list("ABC") * 40, "heat": heat})
    return frame.assign(result=np.where(load + (frame["line"] == "A") > 0.3, "fail", "pass"))


def pixels():
    return (128 * cases.scrambled(120 * 36, 1) + 128).astype(np.uint8).reshape(120, 6, 6, 1)


def table():
    return _experiment(_mlp(2), wb.Dataset.from_frame(rows()[:90], "result", validation=rows()[90:]))


def images():
    x, y = pixels(), pixels()[:, :3].sum(axis=(1, 2, 3)) > pixels()[:, 3:].sum(axis=(1, 2, 3))
    layers = [nn.Conv(3, 3, bias=False), nn.BatchNorm(), nn.ReLU(), nn.MaxPool(2), nn.Flatten(), nn.Dense(2)]
    return _experiment(nn.Sequential(layers), wb.Dataset(x[:90], y[:90], validation=(x[90:], y[90:])))


def prices():
    """Its targets are large, and that commit trained on them as they are."""
    x = cases.scrambled(120 * 4, 2).reshape(120, 4)
    y = 250_000 + 40_000 * x[:, 0] - 8_000 * x[:, 1]
    return _experiment(_mlp(1), wb.Dataset(x[:90], y[:90], validation=(x[90:], y[90:])))


def module():
    import torch

    layers = [torch.nn.Flatten(), torch.nn.Linear(16, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3)]
    made = torch.nn.Sequential(*layers)
    for salt, tensor in enumerate(made.parameters()):
        tensor.data = torch.from_numpy(cases.scrambled(tensor.numel(), salt) / 4).reshape(tensor.shape)
    return made


def imported():
    return _experiment(wb.interop.from_torch(module(), (8, 2)), cases.signals())


def on_pytorch():
    return _experiment(wb.interop.TorchModel(module()), cases.signals())


def with_test_set():
    signals = cases.signals()
    data = wb.Dataset(*signals.train, validation=signals.validation, test=cases.signals(1).validation)
    return released_7d5b598.small().replace(data=data)


def sweep(directory):
    return wb.sweep(table(), VARIANTS, seeds=1, directory=directory, progress=False)


def shrink(directory):
    return wb.shrink(with_test_set(), BUDGET, trials=2, seeds=1, directory=directory, progress=False)


def facts(run):
    weights = run.module.state_dict().values() if isinstance(run.experiment.model, wb.interop.TorchModel) else None
    bits = (
        released_7d5b598.digest(run.network)
        if weights is None
        else [tensor.flatten()[:4].tolist() for tensor in weights]
    )
    return {"status": run.status, "step": run.step, "val_loss": run.history["val_loss"].tolist(), "bits": bits}
