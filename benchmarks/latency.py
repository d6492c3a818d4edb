"""Calls that a user waits for: `predict` and `preview`."""

import functools
from dataclasses import replace

import workbench as wb
from benchmarks.contest import trained_network
from benchmarks.jobs import CNN, MLP, job_data
from benchmarks.report import figure, rounded
from benchmarks.timing import median_seconds


def run_predict(quick: bool) -> None:
    images, _ = job_data(quick).validation
    for job in (MLP.sized(quick), CNN.sized(quick)):
        networks = job.model.build(images.shape[1:]), trained_network(job)
        dense_multiplies, multiplies = (network.summary()["multiplies"].sum() for network in networks)
        for batch_size, at_least in ((256, 3), (1, None)):
            calls = [functools.partial(network.predict, images[:batch_size]) for network in networks]
            dense, sparse = (median_seconds(call, 0.01 if quick else 0.25) for call in calls)
            note = f"{rounded(sparse * 1e6)} us against {rounded(dense * 1e6)} us"
            note += f", with {multiplies / dense_multiplies:.0%} of the multiplies"
            label = f"{job.name} job's network at 95% against dense, batch {batch_size}"
            figure(label, dense / sparse, "x", at_least=at_least, note=note)


def run_preview(quick: bool) -> None:
    million = replace(MLP, superbatches=1, batches=1_100_000, window=(0, 10_000 if quick else 1_000_000), frequency=1)
    for label, job, at_most in (
        ("MLP job", MLP, 50),
        ("CNN job", CNN, 50),
        ("MLP job with a cut at every step", replace(MLP, frequency=1), 50),
        (f"A cut at each of {million.window[1]:,} steps", million, None),
    ):
        preview = functools.partial(_preview_anew, job.experiment(job_data(quick)))
        figure(label, median_seconds(preview, 0.1) * 1e3, "ms", at_most=at_most)


def _preview_anew(experiment: wb.Experiment) -> object:
    """As after a slider's move: a new experiment, so that nothing is remembered from the last call."""
    return experiment.replace(pruning=experiment.pruning.replace()).preview().cuts
