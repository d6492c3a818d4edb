"""Pruning with no training, allocation by sensitivity, and training sparse from the start."""

import functools
import statistics
import time
import warnings
from dataclasses import replace

import workbench as wb
from benchmarks.contest import OURS, alternate, mean_accuracy, median_time, seeds
from benchmarks.jobs import MLP
from benchmarks.report import figure, remark
from tests.models import lenet, small_cnn
from workbench import optim


@functools.cache
def _dense(name: str, seed: int, quick: bool) -> wb.Run:
    model, passes = (lenet()[0], 10) if name == "MLP" else (small_cnn()[0], 6)
    steps, optimizer = wb.Steps(1 if quick else passes), optim.AdamW(optim.Cosine(3e-3))
    experiment = wb.Experiment(model, wb.datasets.fashion_mnist(), steps=steps, optimizer=optimizer, seed=seed)
    return experiment.run(progress=False)


def _accuracy(network: wb.Network, data: wb.Dataset) -> float:
    return 100 * network.evaluate(*data.validation)["accuracy"]


def _pruned(run: wb.Run, sparsity: float, **options) -> tuple[float, float]:
    """Accuracy and seconds."""
    network, data, start = run.network, run.experiment.data, time.perf_counter()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Layer .* (floor|bottleneck)")
        pruned = wb.prune(network, sparsity, data=data, **options)
    seconds = time.perf_counter() - start
    return _accuracy(pruned, data), seconds


def run_one_shot(quick: bool) -> None:
    ways = {"cut only": {"repair": False}, "repaired": {}, "obs": {"criterion": "obs"}}
    for name in ("MLP", "CNN"):
        runs = [_dense(name, seed, quick) for seed in seeds(quick)]
        dense = statistics.mean(_accuracy(run.network, run.experiment.data) for run in runs)
        figure(f"{name}, dense", dense, "%")
        for pattern in ("unstructured", "channel"):
            for sparsity in (0.95,) if quick else (0.8, 0.9, 0.95):
                for way, options in ways.items():
                    accuracies, times = zip(
                        *(_pruned(it, sparsity, pattern=pattern, **options) for it in runs), strict=True
                    )
                    label, accuracy = f"{name}, {pattern}, {sparsity:.0%}, {way}", statistics.mean(accuracies)
                    figure(label, accuracy, "%", note=f"{statistics.median(times):.1f} s")
                    if (name, pattern, way) == ("MLP", "unstructured", "repaired") and sparsity < 0.95:
                        figure("  lost", dense - accuracy, "points", at_most=0.5 if sparsity == 0.8 else 2)
                        figure("  time", max(times), "s", at_most=2)


def run_sensitivity(quick: bool) -> None:
    for name in ("MLP", "CNN"):
        runs = [_dense(name, seed, quick) for seed in seeds(quick)]
        start = time.perf_counter()
        found = [wb.sensitivity(run.network, run.experiment.data, progress=False) for run in runs]
        figure(f"{name}: sensitivity", (time.perf_counter() - start) / len(runs), "s")
    for sparsity in (0.9, 0.95, 0.98):
        for allocation in ("global", "erk", "sensitivity"):
            scores = []
            for run, layers in zip(runs, found, strict=True):
                chosen = layers.allocation(sparsity) if allocation == "sensitivity" else allocation
                pruning = wb.Pruning(wb.Cubic(0, 140, sparsity, frequency=10), allocation=chosen)
                tuned = run.experiment.replace(model=run.network, steps=wb.Steps(1 if quick else 3), pruning=pruning)
                one_shot = [_pruned(run, sparsity, allocation=chosen, repair=it)[0] for it in (False, True)]
                scores.append([*one_shot, _accuracy(tuned.run(progress=False).network, tuned.data)])
            cut, repaired, trained = map(statistics.mean, zip(*scores, strict=True))
            remark(f"CNN, {sparsity:.0%}, {allocation}: cut {cut:.1f}, repaired {repaired:.1f}, trained {trained:.1f}")


def run_regrowth(quick: bool, peers: bool) -> None:
    ways = (None, "fixed", "gradient", "random")
    for sparsity in (0.95, 0.99):
        job = replace(MLP.sized(quick), sparsity=sparsity)
        entries = [(OURS, replace(job, sparse_start=way)) for way in ways]
        outcomes = alternate(entries + [("JAX", job)] * (peers and sparsity == 0.95))
        cubic, fixed, by_gradient, at_random = map(mean_accuracy, outcomes[:4])
        for way, own in zip([*ways, "JAX"], outcomes, strict=False):
            each = ", ".join(f"{it.seconds:.2f}" for it in own)
            figure(f"{sparsity:.0%}, {way or 'cubic'}", mean_accuracy(own), "%", note=f"{each} s")
        if sparsity == 0.99:
            figure("  by gradient, over the fixed mask", by_gradient - fixed, "points", at_least=1.5)
            continue
        figure("  at random, under the cubic schedule", cubic - at_random, "points", at_most=1)
        if peers:
            figure(
                "  at random, against JAX", median_time(outcomes[4]) / median_time(outcomes[3]), "x faster", at_least=7
            )
