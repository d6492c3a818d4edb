"""Final accuracy of the standard jobs, over several seeds, beside what PyTorch reaches."""

import statistics
from collections import defaultdict
from dataclasses import replace

import workbench as wb
from benchmarks.contest import OURS, alternate, mean_accuracy, outcome_of, seeds
from benchmarks.jobs import CNN, MLP
from benchmarks.report import figure
from workbench._studies.statistics import interval

# Reference accuracies in percent: the same jobs in PyTorch 2.13, mean of three seeds.
_CUBIC = {0: 89.4, 0.9: 88.8, 0.95: 88.1, 0.98: 87.1, 0.99: 86.0}
_ONE_SHOT = {0.9: 87.4, 0.95: 84.1, 0.98: 71.7, 0.99: 50.7}


def run(quick: bool) -> None:
    mlp = MLP.sized(quick)
    # The speed sections time these two on the same seeds; the others branch from one run a seed.
    timed = [0, mlp.sparsity]
    outcomes = alternate([(OURS, replace(mlp, sparsity=sparsity)) for sparsity in timed])
    cubic = dict(zip(timed, map(mean_accuracy, outcomes), strict=True))
    untimed = [sparsity for sparsity in _CUBIC if sparsity not in timed]
    cubic |= _accuracies(quick, [wb.Cubic(*mlp.window, sparsity, frequency=mlp.frequency) for sparsity in untimed])
    for sparsity, reference in _CUBIC.items():
        _show(f"MLP job, cubic to {sparsity:.0%}", cubic[sparsity], reference, below=0.6)

    one_shot = _accuracies(quick, [wb.OneShot(mlp.window[1], sparsity) for sparsity in _ONE_SHOT])
    for sparsity, reference in _ONE_SHOT.items():
        margin = 1.5 if sparsity <= 0.95 else None  # Beyond that, seeds differ by many points.
        _show(f"MLP job, one shot to {sparsity:.0%}", one_shot[sparsity], reference, below=margin, above=margin)


def run_cnn(quick: bool, peers: bool = True) -> None:
    """Its seeds differ by half a point, so three of them cannot show a gap of that size."""
    found = {}
    for library in (OURS, "PyTorch")[: 1 + peers]:
        runs = [outcome_of(library, CNN.sized(quick), seed) for seed in range(2 if quick else 10)]
        found[library] = mean, _, high = interval([100 * run.accuracy for run in runs])
        figure(f"CNN job: {library}", mean, "%", note=f"95% interval +-{high - mean:.2f}")
    if peers:
        figure("CNN job: against PyTorch", found[OURS].mean - found["PyTorch"].mean, "points", at_least=-0.25)


def _accuracies(quick: bool, schedules: list[wb.Schedule]) -> dict[float, float]:
    found = defaultdict(list)
    for seed in seeds(quick):
        first, *others = map(wb.Pruning, schedules)
        trunk = MLP.sized(quick).experiment(seed=seed).replace(pruning=first).run(progress=False)
        runs = [trunk, *(trunk.branch(pruning, progress=False) for pruning in others)]
        for schedule, finished in zip(schedules, runs, strict=True):
            found[schedule.final_sparsity].append(100 * finished.history["val_accuracy"].iloc[-1])
    return {sparsity: statistics.mean(values) for sparsity, values in found.items()}


def _show(label: str, accuracy: float, reference: float, *, below: float | None, above: float | None = None) -> None:
    at_least = None if below is None else round(reference - below, 2)
    at_most = None if above is None else round(reference + above, 2)
    figure(label, accuracy, "%", at_least=at_least, at_most=at_most, note=f"PyTorch {reference}")
