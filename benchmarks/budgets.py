"""What `wb.shrink` finds, with its default search, and what the emulator says of it."""

import tempfile
import time
from pathlib import Path

import pandas as pd

import workbench as wb
from benchmarks.report import figure, remark
from tests.device.building import BUILDS, measured, taken
from tests.models import small_cnn
from workbench import nn, optim


def _mlp(*widths: int) -> nn.Sequential:
    hidden = (layer for width in widths[:-1] for layer in (nn.Dense(width), nn.ReLU()))
    return nn.Sequential([nn.Flatten(), *hidden, nn.Dense(widths[-1])])


def _cases() -> dict[str, tuple[nn.Sequential, wb.Dataset, wb.Steps, wb.Budget]]:
    fashion, sets = wb.datasets.fashion_mnist(), wb.datasets
    convolutions = [nn.Conv(32, 3), nn.ReLU(), nn.Conv(32, 3), nn.ReLU()]
    return {
        "MLP": (_mlp(128, 64, 10), fashion, wb.Steps(20), wb.Budget(flash_bytes=8_000)),
        "CNN": (small_cnn()[0], fashion, wb.Steps(20), wb.Budget(instructions=500_000, ram_bytes=16_000)),
        "table": (_mlp(64, 32, 2), sets.breast_cancer(), wb.Steps(40, batch_size=32), wb.Budget(flash_bytes=2_500)),
        "signal": (
            nn.Sequential([*convolutions, nn.AdaptiveAvgPool(1), nn.Flatten(), nn.Dense(9)]),
            sets.japanese_vowels(),
            wb.Steps(80, batch_size=32),
            wb.Budget(instructions=30_000),
        ),
    }


def run(quick: bool) -> None:
    for name, (model, data, steps, budget) in _cases().items():
        steps = wb.Steps(1, batch_size=32, batches_per_superbatch=20) if quick else steps
        experiment = wb.Experiment(model, data, steps=steps, optimizer=optim.AdamW(optim.Cosine(3e-3)))
        start = time.perf_counter()
        found = wb.shrink(experiment, budget, **{"trials": 2} if quick else {}, progress=False)
        figure(f"{name}: the search", time.perf_counter() - start, "s", at_most=120 if name == "MLP" else None)
        original, narrow, best = 100 * found.confirmation.summary(metric="test_accuracy")["mean"]
        figure("  original", original, "%")
        figure("  narrow", narrow, "%", at_least=80.5 if name == "MLP" else None)
        figure("  best", best, "%", at_least=83.5 if name == "MLP" else None)
        figure("  lead", best - narrow, "points", at_least=1.5 if name == "MLP" else 0)
        rivals = {"narrow": found.narrow, "best": found.best}
        runs = wb.sweep(experiment, rivals, seeds=range(100, 102 if quick else 110), progress=False).runs
        scores = {key: run.network.quantize(data).evaluate(*data.validation)["accuracy"] for key, run in runs.items()}
        narrow, best = 100 * pd.Series(scores).groupby(level=0, sort=False).mean()
        note = f"{best:.2f}% against {narrow:.2f}%"
        figure("  lead on ten more seeds", best - narrow, "points", at_least=1.5 if name == "MLP" else None, note=note)
        with tempfile.TemporaryDirectory() as folder:
            quantized = found.network.quantize(data)
            flash, ram = map(max, zip(*(taken(quantized, Path(folder), **it) for it in BUILDS), strict=True))
            instructions = measured(quantized, Path(folder)).instructions
        used = {"flash_bytes": flash, "ram_bytes": ram, "instructions": instructions}
        for cost, amount in used.items():
            figure(f"  {cost}, on the emulator", amount, at_most=getattr(budget, cost))
        figure("  trials that fit", int(found.table["fits"].sum()), note=f"of {len(found.table)}")
        for line in repr(found).splitlines()[1:]:
            remark(f"  {line}")
