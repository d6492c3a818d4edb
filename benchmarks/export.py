"""What channel pruning and compact() save in an ONNX file of DS-CNN, and in onnxruntime's time for it."""

import statistics
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

import workbench as wb
from benchmarks.report import figure, remark
from benchmarks.timing import median_seconds
from tests.models import ds_cnn

SPARSITY = 0.75
MUST_FALL = 0.99


def run(quick: bool) -> None:
    model, input_shape = ds_cnn()
    # Sizes and times depend on the shapes alone, so noise can stand in for spectrograms.
    rng = np.random.default_rng(0)
    data = wb.Dataset(rng.standard_normal((120, *input_shape), np.float32), np.arange(120) % 12)
    experiment = wb.Experiment(model, data, steps=wb.Steps(1, batch_size=32))
    # Uniform, as the magnitudes of untrained weights say nothing about which layers matter.
    pruning = wb.Pruning(wb.OneShot(1, SPARSITY), pattern="channel", allocation="uniform")
    pruned = experiment.replace(pruning=pruning).run(progress=False).network
    networks = {"dense": experiment.run(progress=False).network, "compacted": pruned.compact()}
    remark(f"{pruned.sparsity:.1%} of the weights pruned by channel")

    with tempfile.TemporaryDirectory() as folder:
        files = {}
        for label, network in networks.items():
            wb.interop.to_onnx(network, path := Path(folder) / f"{label}.onnx")
            files[label] = path.read_bytes()
    _report("file", {label: len(content) / 1000 for label, content in files.items()}, "kB")
    for batch_size in (1, 4 if quick else 256):
        x = rng.standard_normal((batch_size, input_shape[-1], *input_shape[:-1]), np.float32)
        rounds = [
            {label: _milliseconds(content, x, 0.01 if quick else 0.3) for label, content in files.items()}
            for _ in range(1 if quick else 5)
        ]
        medians = {label: statistics.median(times[label] for times in rounds) for label in files}
        _report(f"onnxruntime, batch {batch_size}", medians, "ms")


def _milliseconds(content: bytes, x: np.ndarray, budget: float) -> float:
    """In a session of its own, so that no other session's threads spin beside it."""
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return 1000 * median_seconds(lambda: session.run(None, {"input": x}), budget)


def _report(what: str, values: dict[str, float], unit: str) -> None:
    for label, value in values.items():
        figure(f"DS-CNN {what}, {label}", value, unit)
    figure(f"DS-CNN {what}, compacted / dense", values["compacted"] / values["dense"], at_most=MUST_FALL)
