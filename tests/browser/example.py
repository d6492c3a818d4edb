"""The Tuner's example, as a notebook cell."""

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
