"""Ten times the steps, the samples or the weights."""

import statistics
import time
from dataclasses import replace

import psutil

import workbench as wb
from benchmarks.contest import seeds
from benchmarks.jobs import BATCH_SIZE, MLP, Job, job_data
from benchmarks.report import figure
from benchmarks.timing import in_own_process
from workbench import nn


def run(quick: bool) -> None:
    data = job_data(quick)
    base = MLP.with_batches(2 if quick else 47)
    longer = base.with_batches(10 * base.batches)

    short, long = (_measure(job, job.experiment(data), quick) for job in (base, longer))
    _compare(f"Steps, {base.total_steps:,} to {longer.total_steps:,}", short, long, at_most=12)
    # Two processes that do the same differ by a few megabytes.
    note = f"{short[1] / 1e6:.0f} MB to {long[1] / 1e6:.0f} MB resident"
    figure("  growth of the process's memory", (long[1] - short[1]) / 1e6, "MB", at_most=5, note=note)

    tenth = wb.Dataset(*_first_tenth(data.train), validation=_first_tenth(data.validation))
    passes = []
    for part in (tenth, data):
        job = replace(MLP, superbatches=4, window=(468, 1404)).with_batches(len(part.train[1]) // BATCH_SIZE)
        passes.append(_measure(job, job.experiment(part), quick))
    _compare(f"Samples, {len(tenth.train[1]):,} to {len(data.train[1]):,}, four passes", *passes, at_most=12)

    wide = nn.Sequential([nn.Flatten(), nn.Dense(3000), nn.ReLU(), nn.Dense(100), nn.ReLU(), nn.Dense(10)])
    # Uniform, since a global cut would all but empty the wide model's second layer.
    uniform = base.experiment(data).replace(pruning=base.experiment(data).pruning.replace(allocation="uniform"))
    light, heavy = (_measure(base, uniform.replace(model=model), quick) for model in (base.model, wide))
    before, after = (model.build(data.input_shape).summary()["weights"].sum() for model in (base.model, wide))
    _compare(f"Weights, {before:,} to {after:,}", light, heavy, at_most=None)


def _first_tenth(pair: tuple) -> tuple:
    return tuple(array[: len(array) // 10].copy() for array in pair)


def _compare(label: str, small: tuple[float, int], large: tuple[float, int], *, at_most: float | None) -> None:
    figure(label, large[0] / small[0], "x time", at_most=at_most, note=f"{small[0]:.2f} s to {large[0]:.2f} s")


def _measure(job: Job, experiment: wb.Experiment, quick: bool) -> tuple[float, int]:
    return in_own_process(_seconds_and_memory, job.warm_up(), experiment, len(seeds(quick)))


def _seconds_and_memory(warm_up: Job, experiment: wb.Experiment, repeats: int) -> tuple[float, int]:
    """The median time of the runs, and the most memory that was resident at any report of the first."""
    few = warm_up.experiment(experiment.data)
    experiment.replace(steps=few.steps, pruning=experiment.pruning.replace(schedule=few.pruning.schedule)).run(
        progress=False
    )
    process, times, resident = psutil.Process(), [], []
    for _ in range(repeats):
        resident.append([])
        start = time.perf_counter()
        experiment.run(progress=lambda _: resident[-1].append(process.memory_info().rss))
        times.append(time.perf_counter() - start)
    return statistics.median(times), max(resident[0])
