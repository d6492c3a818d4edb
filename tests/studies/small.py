"""A problem small enough to train hundreds of times."""

import numpy as np

import workbench as wb
from workbench import nn, optim


def data(seed=0, rows=320, **options):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 12)).astype(np.float32)
    return wb.Dataset(x, (x @ rng.normal(size=(12, 3))).argmax(axis=1), **options)


def cubic(sparsity=0.8, start=8, **options):
    return wb.Pruning(wb.Cubic(start, 30, sparsity, frequency=2), **options)


def experiment(**changes):
    """40 steps, in 4 superbatches, on 360 weights."""
    settings = {
        "model": nn.Sequential([nn.Dense(24), nn.ReLU(), nn.Dense(3)]),
        "data": data(),
        "steps": wb.Steps(4, batch_size=32, batches_per_superbatch=10),
        "optimizer": optim.AdamW(2e-2),
        "pruning": cubic(),
    }
    return wb.Experiment(**(settings | changes))


def endless():
    return experiment(steps=wb.Steps(10_000, batch_size=32, batches_per_superbatch=100_000))


def variants():
    return {"dense": None, "cubic": cubic(), "late": cubic(start=20), "one shot": wb.Pruning(wb.OneShot(39, 0.95))}


def without_times(table):
    return table.drop(columns="seconds")
