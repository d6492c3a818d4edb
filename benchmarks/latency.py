"""Calls that a user waits for: `predict`, a predictor and `preview`."""

import functools
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import workbench as wb
from benchmarks.contest import trained_network
from benchmarks.jobs import CNN, MLP, job_data
from benchmarks.report import figure, rounded
from benchmarks.timing import in_own_process, median_seconds


def run_predict(quick: bool) -> None:
    mlp, cnn = MLP.sized(quick), CNN.sized(quick)
    images, _ = job_data(quick).validation
    every_layer = wb.Pruning(wb.OneShot(0, 0.95), allocation="uniform")
    uniform_cnn = cnn.warm_up().experiment().replace(pruning=every_layer).run(progress=False).network
    for label, job, pruned, target in (
        ("MLP, 95% sparse as the job leaves it", mlp, trained_network(mlp), 3),
        ("CNN, every layer 95% sparse", cnn, uniform_cnn, 3),
        # A global cut spares the small convolutions, which do most of the multiplying.
        ("CNN, 95% sparse as the job leaves it", cnn, trained_network(cnn), None),
    ):
        networks = job.model.build(images.shape[1:]), pruned
        dense_multiplies, multiplies = (network.summary()["multiplies"].sum() for network in networks)
        for batch_size, at_least in ((256, target), (1, None)):
            calls = [functools.partial(network.predict, images[:batch_size]) for network in networks]
            dense, sparse = (median_seconds(call, 0.01 if quick else 0.25) for call in calls)
            note = f"{rounded(sparse * 1e6)} us against {rounded(dense * 1e6)} us dense"
            note += f", with {multiplies / dense_multiplies:.0%} of the multiplies"
            figure(f"{label}, batch {batch_size}", dense / sparse, "x", at_least=at_least, note=note)


def run_one_sample(quick: bool) -> None:
    images, budget = job_data(quick).validation[0][:64].astype(np.float32) / 255, 0.01 if quick else 0.2
    every_layer = wb.Pruning(wb.OneShot(0, 0.95), allocation="uniform")
    for job in (MLP.sized(quick), CNN.sized(quick)):
        for label, pruning, target in (("unpruned", None, 1), ("every layer 95% sparse", every_layer, 2)):
            network = job.warm_up().experiment().replace(pruning=pruning).run(progress=False).network
            rounds = [
                [in_own_process(timer, network, images, budget) for timer in (_time_ours, _time_onnxruntime)]
                for _ in range(1 if quick else 3)
            ]
            (predictor, predict), (theirs, _) = np.median(rounds, axis=0) * 1e6
            note = f"{rounded(predictor)} us against {rounded(theirs)} us; predict takes {rounded(predict)} us"
            figure(f"{job.name}, {label}", theirs / predictor, "x", at_least=target, note=note)


def _seconds_a_call(predict, images: np.ndarray, budget: float) -> float:
    samples = list(images[:, None])
    return median_seconds(lambda: [predict(sample) for sample in samples], budget) / len(samples)


def _time_ours(network: wb.Network, images: np.ndarray, budget: float) -> list[float]:
    return [_seconds_a_call(predict, images, budget) for predict in (network.predictor(), network.predict)]


def _time_onnxruntime(network: wb.Network, images: np.ndarray, budget: float) -> list[float]:
    """Of the compacted network, on all cores and on one: the quicker first."""
    import onnxruntime

    times = []
    with tempfile.TemporaryDirectory() as folder:
        wb.interop.to_onnx(network.compact(), path := Path(folder, "model.onnx"))
        for threads in (0, 1):
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = threads
            session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
            first = np.ascontiguousarray(images.transpose(0, 3, 1, 2))
            times.append(_seconds_a_call(lambda x, session=session: session.run(None, {"input": x}), first, budget))
    return sorted(times)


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
