"""Many runs: what a sweep saves over its runs one by one, and what a search gains over the cubic schedule."""

import statistics
import time

import workbench as wb
from benchmarks.jobs import MLP, job_data, mlp_job
from benchmarks.report import figure, remark
from workbench._studies.statistics import interval


def twelve_schedules(job: wb.Experiment) -> dict[str, wb.Pruning]:
    """Three shapes in the job's window, each to four sparsities. They share only the steps before the window."""
    cubic = job.pruning.schedule
    start, end = cubic.start_step, cubic.end_step
    shapes = {
        "cubic": cubic,
        "linear": wb.Linear(start, end, 0.9, frequency=cubic.frequency),
        "iterative": wb.Iterative(start, end, 0.9, rounds=5),
    }
    return {
        f"{name} {sparsity:.0%}": wb.Pruning(shape.replace(final_sparsity=sparsity))
        for name, shape in shapes.items()
        for sparsity in (0.9, 0.95, 0.98, 0.99)
    }


def run_sweep(quick: bool) -> None:
    job = mlp_job(quick=quick)
    variants, seeds = twelve_schedules(job), range(1 if quick else 3)
    warm_up = MLP.warm_up().experiment(job_data(quick))
    wb.sweep(warm_up, {"warm-up": warm_up.pruning}, seeds=1, progress=False)

    singly, swept = [], []
    for _ in range(1 if quick else 3):
        start = time.perf_counter()
        losses = [
            job.replace(pruning=pruning, seed=seed).run(progress=False).history["val_loss"].iloc[-1]
            for pruning in variants.values()
            for seed in seeds
        ]
        middle = time.perf_counter()
        table = wb.sweep(job, variants, seeds=seeds, progress=False).table
        singly.append(middle - start)
        swept.append(time.perf_counter() - middle)
        if table["val_loss"].tolist() != losses:
            raise RuntimeError("the sweep's losses differ from those of its runs one by one")

    size = f"{len(variants)} schedules x {len(seeds)} seeds"
    figure(f"MLP job, {size}, one by one", statistics.median(singly), "s")
    figure(f"MLP job, {size}, as a sweep", statistics.median(swept), "s")
    ratio = statistics.median(ours / theirs for ours, theirs in zip(swept, singly, strict=True))
    figure("sweep against its runs one by one", ratio, "times", at_most=0.9, note="the losses are identical")


def run_search(quick: bool) -> None:
    # Not the jobs' usual data, which validates on the test images: the search must never see those.
    data = wb.datasets.fashion_mnist(full=not quick)
    x_test, y_test = data.validation if quick else data.test
    trials = 2 if quick else 40

    start = time.perf_counter()
    found = wb.search(mlp_job(data, sparsity=0.98, quick=quick), trials=trials, seeds=1 if quick else 3, progress=False)
    figure(f"MLP job at 98%, search of {trials} trials, with confirmation", time.perf_counter() - start, "s")
    remark(f"best: {found.best.pruning.schedule!r}")

    scores = {key: run.evaluate(x_test, y_test) for key, run in found.confirmation.runs.items()}
    fresh = sorted({seed for _, seed in scores})
    for name, label in (("cubic", "original"), ("best", "best")):
        accuracy = statistics.fmean(scores[label, seed]["accuracy"] for seed in fresh)
        figure(f"test accuracy on {len(fresh)} fresh seeds, {name} schedule", 100 * accuracy, "%")
    for label, metric, scale, unit in (
        ("gain in accuracy", "accuracy", 100, "points"),
        ("change in loss", "loss", 1, ""),
    ):
        mean, low, high = interval(
            [scale * (scores["best", seed][metric] - scores["original", seed][metric]) for seed in fresh]
        )
        figure(f"{label} on the test split", mean, unit, note=f"95% interval {low:+.3f} to {high:+.3f}")


def run(quick: bool) -> None:
    run_sweep(quick)
    run_search(quick)
