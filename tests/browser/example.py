"""The Tuner's examples, as notebook cells."""

EXAMPLE = """\
import workbench as wb
from workbench import nn, optim

model = nn.Sequential([nn.Flatten(), nn.Dense(300), nn.ReLU(), nn.Dense(100), nn.ReLU(), nn.Dense(10)])
experiment = wb.Experiment(
    model,
    wb.datasets.fashion_mnist(),
    steps=wb.Steps(superbatches=10, batch_size=128),
    optimizer=optim.AdamW(optim.Cosine(3e-3)),
    pruning=wb.Pruning(wb.Cubic(100, 600, 0.95, frequency=10)),
)
"""

HOUSES = """\
import numpy as np
import pandas as pd
import workbench as wb
from workbench import nn, optim
from workbench._views.tuner.jobs import studies

studies.FIT_TRIALS = 3
x = np.random.default_rng(0).normal(size=(600, 6))
pd.DataFrame(x).add_prefix("c").assign(price=1e5 * (3 + x[:, 0] * x[:, 1] + x[:, 2])).to_csv("houses.csv", index=False)
experiment = wb.Experiment(
    nn.Sequential([nn.Dense(64), nn.ReLU(), nn.Dense(32), nn.ReLU(), nn.Dense(1)]),
    wb.Dataset.from_csv("houses.csv", "price"),
    steps=wb.Steps(20, batch_size=32),
    optimizer=optim.AdamW(optim.Cosine(0.3)),
)
"""
