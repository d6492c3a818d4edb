"""Default channel pruning against the simple alternative: the same model, narrowed evenly and trained dense."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

import workbench as wb
from benchmarks.report import figure
from workbench import nn, optim
from workbench._views.tuner.model.notes import Quiet

SPARSITIES = (0.3, 0.5, 0.7, 0.8, 0.9, 0.95)
SEEDS = 5
POINTS_WORSE = 0.5
LOSS_RATIO = 1.005

Widths = Sequence[int]


def _hidden(widths: Widths) -> list[nn.Layer]:
    return [layer for width in widths for layer in (nn.Dense(width), nn.ReLU())]


def mlp(widths: Widths) -> nn.Sequential:
    return nn.Sequential([nn.Flatten(), *_hidden(widths), nn.Dense(10)])


def cnn(widths: Widths) -> nn.Sequential:
    features = [layer for width in widths[:2] for layer in (nn.Conv(width, 3, padding=1), nn.ReLU(), nn.MaxPool(2))]
    return nn.Sequential([*features, nn.Flatten(), *_hidden(widths[2:]), nn.Dense(10)])


def autoencoder(widths: Widths) -> nn.Sequential:
    return nn.Sequential([nn.Flatten(), *_hidden(widths), nn.Dense(784), nn.Sigmoid()])


class Model(NamedTuple):
    kind: str
    make: Callable[[Widths], nn.Sequential]
    widths: Widths

    def weights(self, widths: Widths) -> int:
        return int(self.make(widths).build((28, 28, 1)).summary()["weights"].sum())

    def narrowed(self, weights: int) -> Widths:
        """The widths, all scaled by one factor, that come nearest to so many weights."""
        factors = np.linspace(0, 1, 4 * max(self.widths) + 1)
        choices = sorted({tuple(max(1, round(width * factor)) for width in self.widths) for factor in factors})
        return min(choices, key=lambda widths: abs(self.weights(widths) - weights))


MODELS = [
    *(Model("MLP", mlp, widths) for widths in [(32, 16), (64, 32), (300, 100), (128,), (64, 256), (128,) * 4]),
    Model("CNN", cnn, (16, 32, 128)),
    Model("autoencoder", autoencoder, (128, 16, 128)),
]


def _data(model: Model) -> wb.Dataset:
    data = wb.datasets.fashion_mnist()
    if model.make is not autoencoder:
        return data
    train, validation = ((x, x.reshape(len(x), -1) / np.float32(255)) for x, _ in (data.train, data.validation))
    return wb.Dataset(*train, validation=validation)


def compare(model: Model, sparsities: Sequence[float], seeds: int, passes: int = 10) -> list[dict]:
    """For each sparsity: both models' widths, and their mean accuracy in percent or, for an autoencoder, loss."""
    steps, optimizer = wb.Steps(passes, batch_size=128), optim.AdamW(optim.Cosine(3e-3))
    experiment = wb.Experiment(model.make(model.widths), _data(model), steps=steps, optimizer=optimizer)
    variants, rows = {}, []
    for sparsity in sparsities:
        pruning = wb.Pruning(wb.Cubic(10 * passes, 60 * passes, sparsity, frequency=10), pattern="channel")
        narrowed = model.narrowed(experiment.replace(pruning=pruning).preview().cuts["alive"].iloc[-1])
        variants |= {
            f"pruned {sparsity}": pruning,
            f"narrowed {sparsity}": experiment.replace(model=model.make(narrowed)),
        }
        rows.append({"sparsity": sparsity, "narrowed widths": narrowed})
    # Quietly, since at these sparsities some bottlenecks cannot be avoided.
    sweep = wb.sweep(experiment, variants, seeds=seeds, progress=Quiet())
    is_loss = model.make is autoencoder
    means = sweep.summary(metric="val_loss" if is_loss else "val_accuracy")["mean"] * (1 if is_loss else 100)
    for row in rows:
        row |= {name: means[f"{name} {row['sparsity']}"] for name in ("pruned", "narrowed")}
        layers = sweep.runs[f"pruned {row['sparsity']}", 0].network.compact().summary().query("weights > 0")
        row["pruned widths"] = [shape[-1] for shape in layers["output_shape"]][:-1]
    return rows


def _joined(widths: Widths) -> str:
    return "-".join(map(str, widths))


def run(quick: bool) -> None:
    for model in MODELS:
        for row in compare(model, [0.9], seeds=1, passes=1) if quick else compare(model, SPARSITIES, SEEDS):
            label = f"{model.kind} {_joined(model.widths)} at {row['sparsity']:.0%}"
            note = ", ".join(
                f"{name} {_joined(row[f'{name} widths'])}: {row[name]:.4g}" for name in ("pruned", "narrowed")
            )
            if model.make is autoencoder:
                figure(
                    f"{label}, loss pruned / narrowed", row["pruned"] / row["narrowed"], at_most=LOSS_RATIO, note=note
                )
            else:
                figure(
                    f"{label}, pruned - narrowed",
                    row["pruned"] - row["narrowed"],
                    "points",
                    at_least=-POINTS_WORSE,
                    note=note,
                )
