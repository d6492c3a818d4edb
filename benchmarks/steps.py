"""Single training steps: sparse against dense, against the machine's peak, and on shapes beyond the standard jobs."""

import statistics
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Executor
from functools import partial

import numpy as np
import pandas as pd

import workbench as wb
from benchmarks import hardware
from benchmarks.contest import trained_network
from benchmarks.jobs import BATCH_SIZE, CNN, MLP
from benchmarks.report import figure, rounded
from benchmarks.timing import own_process
from tests.models import ds_cnn, inception, lenet, mobilenet_v3, resnet8, small_cnn, tcn
from workbench import nn

Shape = tuple[int, ...]
Case = tuple[nn.Sequential, Shape, int]
"""A model, the shape of its input, and the batch size."""


def _mlp(inputs: int, *widths: int) -> tuple[nn.Sequential, Shape]:
    return nn.Sequential([layer for width in widths for layer in (nn.Dense(width), nn.ReLU())][:-1]), (inputs,)


def _cnn(shape: Shape, kernel_size: int, *widths: int) -> tuple[nn.Sequential, Shape]:
    blocks = [(nn.Conv(width, kernel_size, padding=kernel_size // 2), nn.ReLU(), nn.MaxPool(2)) for width in widths]
    head = [nn.Flatten(), nn.Dense(64), nn.ReLU(), nn.Dense(10)]
    return nn.Sequential([layer for block in blocks for layer in block] + head), shape


_SHAPES = {
    "MLP 16-64-32-32-5": (*_mlp(16, 64, 32, 32, 5), 1024),
    "MLP 784-2048-2048-10": (*_mlp(784, 2048, 2048, 10), 128),
    "1D CNN on 128 x 9": (*_cnn((128, 9), 5, 32, 64), 128),
    "3D CNN on 16 x 16 x 16": (*_cnn((16, 16, 16, 1), 3, 8, 16), 128),
    "DS-CNN": (*ds_cnn(), 128),
    "ResNet-8": (*resnet8(), 128),
    "LeNet-300-100": (*lenet(), 32),
    "The CNN job's model": (*small_cnn(), 32),
}
_BRANCHED = {"Inception": (*inception(), 128), "MobileNetV3": (*mobilenet_v3(), 128), "TCN": (*tcn(), 128)}
_TARGETS = {"DS-CNN": (3.5, 6), "ResNet-8": (2.2, 6), "MobileNetV3": (3.5, 4.5)}
"""Times as fast as PyTorch, dense and at 90%, for the models that devices really run."""
_SPARSE = "every layer 90% sparse"
_SPARSITIES = {"dense": 0, _SPARSE: 0.9}
_KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**32), "MALLOC_MMAP_THRESHOLD_": str(2**32)}
"""By default glibc often hands PyTorch's arrays back to the system, and each step then pays for new pages."""


def random_data(shape: Shape, classes: int, samples: int) -> wb.Dataset:
    """Noise to train on, with next to nothing to validate."""
    x, y = np.random.default_rng(0).random((samples, *shape), dtype=np.float32), np.arange(samples) % classes
    return wb.Dataset(x, y, validation=(x[:1], y[:1]), task="classification")


def step_seconds(
    model: nn.Sequential | wb.Network, data: wb.Dataset, batch_size: int, budget: float, sparsity: float = 0
) -> float:
    """One AdamW step, the gathering of its batch included. `sparsity` is that of every layer."""
    pruning = wb.Pruning(wb.OneShot(0, sparsity), allocation="uniform") if sparsity else None
    steps = wb.Steps(1, batch_size=batch_size, batches_per_superbatch=10_000_000)  # It is stopped long before.
    marks, enough = [], threading.Event()

    # Timed between reports within a superbatch, so that neither validation nor a snapshot counts as a step.
    def mark(report: wb.BatchReport) -> None:
        marks.append((time.perf_counter(), report.batches_done))
        if len(marks) >= 5 and marks[-1][0] - marks[1][0] >= budget:
            enough.set()

    run = wb.Experiment(model, data, steps=steps, pruning=pruning).run(progress=mark, background=True)
    while run.status == "running" and not enough.wait(0.2):
        pass
    run.stop()
    run.wait()
    seconds, batches = np.diff(marks[1:], axis=0).T
    return float(np.median(seconds / batches))


def run_step(quick: bool) -> None:
    budget = 0.01 if quick else 0.6
    peak = hardware.peak_flops(0.005 if quick else 0.1)
    figure("Peak of this machine: multiply-adds in registers, all cores", peak / 1e9, "GFLOP/s")
    for job, at_most in ((MLP.sized(quick), 0.333), (CNN.sized(quick), None)):
        data = job.experiment().data
        dense = job.model.build(data.input_shape)
        seconds = []
        for state, network in (("dense", dense), ("as the job leaves it, 95% sparse", trained_network(job))):
            seconds.append(step_seconds(network, data, BATCH_SIZE, budget))
            flops = _operations_a_step(network) / seconds[-1]
            note = f"{flops / 1e9:.0f} GFLOP/s on live weights, {flops / peak:.0%} of the peak"
            figure(f"{job.name} step, {state}", seconds[-1] * 1e6, "us", note=note)
        figure(f"{job.name} step, sparse against dense", seconds[1] / seconds[0], "x time", at_most=at_most)


def _operations_a_step(network: wb.Network) -> int:
    """Forward and both gradients, less the gradient of the input, which training does not need."""
    first, *rest = (int(count) for count in network.summary()["multiplies"] if count > 0)
    return 2 * BATCH_SIZE * (2 * first + 3 * sum(rest))


def _torch_step(case: Case, budget: float) -> float:
    from benchmarks.peers import with_torch

    seconds = with_torch.step_seconds(*case, budget)
    time.sleep(budget / 4)  # Its threads spin for a moment before they sleep.
    return seconds


def _rounds(case: Case, peers: Mapping[str, Executor], count: int, budget: float) -> pd.DataFrame:
    """Seconds a step, with a row for each round. A round is short, since a virtual machine's speed drifts."""
    model, shape, batch_size = case
    data = random_data(shape, model.output_shape(shape)[0], max(64, 8 * batch_size))
    timers = {name: partial(step_seconds, model, data, batch_size, budget, it) for name, it in _SPARSITIES.items()}
    timers |= {name: lambda peer=peer: peer.submit(_torch_step, case, budget).result() for name, peer in peers.items()}
    turns = [list(timers)[:: (-1) ** index] for index in range(count)]
    return pd.DataFrame([{name: timers[name]() for name in turn} for turn in turns])


def _report_shape(label: str, rounds: pd.DataFrame, state: str, at_least: float) -> None:
    ours, theirs = (rounded(rounds[column].median() * 1e3) for column in (state, "PyTorch"))
    ratios = rounds.div(rounds[state], axis=0)
    low, middle, high = ratios["PyTorch"].quantile([0.25, 0.5, 0.75])
    note = f"quartiles {low:.2f} and {high:.2f}; {ours} ms against PyTorch's dense {theirs} ms"
    figure(label, middle, "x", at_least=at_least, note=note)
    if "kept" in ratios:
        figure("  if glibc keeps the memory that PyTorch frees", ratios["kept"].median(), "x")


def run_shapes(quick: bool, peers: bool = True) -> None:
    budget = 0.001 if quick else 0.2
    sparse_leads = []
    with own_process() as plain, own_process(_KEEP_MEMORY) as kept:
        for name, (model, shape, batch_size) in (_SHAPES | _BRANCHED).items():
            case = model, shape, 4 if quick else batch_size
            others = {"PyTorch": plain} | ({"kept": kept} if name in _TARGETS else {})
            rounds = _rounds(case, others if peers else {}, 1 if quick else 21 if name in _TARGETS else 7, budget)
            for state, at_least in zip(_SPARSITIES, _TARGETS.get(name, (1, 2)), strict=True):
                label = f"{name}, batch {case[2]}, {state}"
                if peers:
                    _report_shape(label, rounds, state, at_least)
                else:
                    figure(label, rounds[state].median() * 1e3, "ms")
            if peers and name in _SHAPES:
                sparse_leads.append((rounds["PyTorch"] / rounds[_SPARSE]).median())
    if peers:
        mean = statistics.geometric_mean(sparse_leads)
        figure(f"Geometric mean of the first {len(_SHAPES)} at 90%", mean, "x", at_least=4)
