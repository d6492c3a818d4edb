"""What the peers share: the data as they like it, the order of batches, the learning rate and the choice of masks."""

import numpy as np

import workbench as wb
from benchmarks.jobs import BATCH_SIZE, PEAK_RATE, Job


def as_arrays(data: wb.Dataset) -> list[np.ndarray]:
    """Training x and y, then validation x and y: float32 pixels and class indices, ready before the clock starts."""
    arrays = []
    for x, y in (data.train, data.validation):
        indices = np.argmax(np.asarray(y)[:, None] == np.asarray(data.classes), axis=1)
        arrays += [np.divide(x, 255, dtype=np.float32), indices]
    return arrays


def shuffled_batches(job: Job, samples: int, seed: int) -> np.ndarray:
    """The rows of each step's batch."""
    rng = np.random.default_rng(seed)
    per_pass = samples // BATCH_SIZE
    passes = [rng.permutation(samples)[: per_pass * BATCH_SIZE] for _ in range(-(-job.total_steps // per_pass))]
    return np.concatenate(passes).reshape(-1, BATCH_SIZE)[: job.total_steps]


def cosine_rates(job: Job) -> np.ndarray:
    return PEAK_RATE * 0.5 * (1 + np.cos(np.pi * np.arange(job.total_steps) / job.total_steps))


def magnitude_threshold(weights: list[np.ndarray], sparsity: float) -> float:
    """The magnitude up to which weights go. Those pruned before are 0, so they stay pruned."""
    magnitudes = np.concatenate([layer.ravel() for layer in weights])
    wanted = round(sparsity * magnitudes.size)
    # np.partition can be slow on many equal values, so it sees only the live ones.
    live = np.abs(magnitudes[magnitudes != 0])
    more = wanted - (magnitudes.size - live.size)
    return float(np.partition(live, more - 1)[more - 1]) if more > 0 else 0.0


def sparsity_of(weights: list[np.ndarray]) -> float:
    return 1 - sum(map(np.count_nonzero, weights)) / sum(layer.size for layer in weights)
