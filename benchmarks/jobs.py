"""The two standard jobs: LeNet-300-100 and a small CNN, pruned while they train on all of Fashion-MNIST."""

import functools
import time
import warnings
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

import workbench as wb
from tests.models import lenet, small_cnn
from workbench import nn, optim

BATCH_SIZE = 128
PEAK_RATE = 3e-3
WEIGHT_DECAY = 0.01

warnings.filterwarnings("ignore", ".*On the validation data the model")  # Warm-ups and quick jobs learn little.
warnings.filterwarnings("ignore", ".*is held at its floor")


@dataclass(frozen=True)
class Job:
    """A job in plain numbers, which the workbench and its peers each carry out in their own way."""

    name: str
    superbatches: int
    window: tuple[int, int]
    batches: int = 468
    sparsity: float = 0.95
    frequency: int = 50
    quick: bool = False  # Train on the bundled sample.
    sparse_start: str | None = None  # Ours only: a random mask from step 0 that is "fixed", or regrows by that.

    @property
    def model(self) -> nn.Sequential:
        return (lenet if self.name == "MLP" else small_cnn)()[0]

    @property
    def total_steps(self) -> int:
        return self.superbatches * self.batches

    def cuts(self) -> dict[int, float]:
        """The sparsity to cut to, by step."""
        start, end = self.window
        steps = [*range(start, end, self.frequency), end] if self.sparsity else []
        return {step: self.sparsity * (1 - (1 - (step - start) / (end - start)) ** 3) for step in steps}

    def with_batches(self, batches: int) -> "Job":
        """The same job with superbatches of another length, and the window moved to match."""
        start, end = (step * batches // self.batches for step in self.window)
        return replace(self, batches=batches, window=(start, end))

    def sized(self, quick: bool) -> "Job":
        return replace(self.with_batches(5), quick=True) if quick else self

    def warm_up(self) -> "Job":
        """A few steps that meet every kernel of the job, so that none is loaded or compiled while the clock runs."""
        return replace(self, superbatches=1, batches=12, window=(2, 10), frequency=1)

    def experiment(self, data: wb.Dataset | None = None, seed: int = 0) -> wb.Experiment:
        schedule = wb.Cubic(*self.window, self.sparsity, frequency=self.frequency)
        pruning = wb.Pruning(schedule)
        if self.sparse_start:
            regrow = (
                None
                if self.sparse_start == "fixed"
                else wb.Regrow(by=self.sparse_start, every=min(100, self.batches // 3))
            )
            pruning = wb.Pruning(wb.OneShot(0, self.sparsity), criterion="random", allocation="erk", regrow=regrow)
        return wb.Experiment(
            self.model,
            job_data(self.quick) if data is None else data,
            steps=wb.Steps(self.superbatches, batch_size=BATCH_SIZE, batches_per_superbatch=self.batches),
            optimizer=optim.AdamW(optim.Cosine(PEAK_RATE), weight_decay=WEIGHT_DECAY),
            pruning=pruning if self.sparsity else None,
            seed=seed,
        )


MLP = Job("MLP", superbatches=10, window=(468, 2808))
CNN = Job("CNN", superbatches=4, window=(187, 1123))


class Outcome(NamedTuple):
    seconds: float
    accuracy: float
    sparsity: float
    network: wb.Network | None = None  # Ours only.


@functools.cache
def job_data(quick: bool = False) -> wb.Dataset:
    """All 60,000 training images, validated on the 10,000 test images; if quick, the bundled sample."""
    if quick:
        return wb.datasets.fashion_mnist()
    full = wb.datasets.fashion_mnist(full=True)
    x, y = (np.concatenate(parts) for parts in zip(full.train, full.validation, strict=True))
    return wb.Dataset(x, y, validation=full.test)


def _standard_job(
    job: Job,
    data: wb.Dataset | None = None,
    *,
    sparsity: float = 0.95,
    frequency: int = 50,
    seed: int = 0,
    quick: bool = False,
) -> wb.Experiment:
    return replace(job.sized(quick), sparsity=sparsity, frequency=frequency).experiment(data, seed)


mlp_job = functools.partial(_standard_job, MLP)
cnn_job = functools.partial(_standard_job, CNN)


def train(job: Job, data: wb.Dataset, seed: int, threads: int | None = None) -> Outcome:
    """Time a whole job here, cuts and validation included."""
    if threads is not None:
        wb.set_threads(threads)
    job.warm_up().experiment(data).run(progress=False)
    start = time.perf_counter()
    run = job.experiment(data, seed).run(progress=False)
    seconds = time.perf_counter() - start
    last = run.history.iloc[-1]
    return Outcome(seconds, last["val_accuracy"], last["sparsity"], run.network)
