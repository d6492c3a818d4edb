"""Pooling on plain arrays, beside PyTorch and beside the time that memory alone takes."""

import functools
import itertools
import math
import statistics
from typing import NamedTuple

import numba
import numpy as np

from benchmarks.report import figure, rounded
from benchmarks.timing import in_own_process, median_seconds
from workbench import nn


class Case(NamedTuple):
    shape: tuple[int, ...]  # Channels-last, with the batch.
    kind: str
    sizes: tuple[int, ...]  # Kernel, stride and padding; for an adaptive pool, the output size.
    with_indices: bool = False

    def __str__(self) -> str:
        window = "to {}" if self.kind == "adaptive" else "k{} s{} p{}"
        indices = ", indices" if self.with_indices else ""
        return f"{'x'.join(map(str, self.shape))} {self.kind} {window.format(*self.sizes)}{indices}"

    def layer(self) -> nn.Layer:
        if self.kind == "adaptive":
            return nn.AdaptiveAvgPool(*self.sizes)
        kernel_size, stride, padding = self.sizes
        return (nn.MaxPool if self.kind == "max" else nn.AvgPool)(kernel_size, stride=stride, padding=padding)

    def input(self) -> np.ndarray:
        return np.random.default_rng(0).random(self.shape, dtype=np.float32)


_HALVE, _OVERLAP = (2, 2, 0), (3, 2, 1)
_CASES = [
    Case((64, 1024, 64), "max", _OVERLAP),
    Case((64, 1024, 64), "average", _HALVE),
    Case((64, 1024, 64), "adaptive", (10,)),
    Case((32, 56, 56, 64), "max", _OVERLAP, with_indices=True),
    Case((32, 56, 56, 64), "average", _HALVE),
    Case((32, 56, 56, 64), "adaptive", (5,)),
    Case((16, 28, 28, 512), "max", _HALVE, with_indices=True),
    Case((16, 14, 14, 1024), "adaptive", (7,)),
    Case((16, 14, 14, 1024), "adaptive", (1,)),
    Case((32, 224, 224, 3), "max", _HALVE),
    Case((32, 224, 224, 3), "average", _HALVE),
    Case((4, 32, 32, 32, 32), "max", _HALVE),
    Case((4, 32, 32, 32, 32), "average", _OVERLAP),
    Case((4, 32, 32, 32, 32), "adaptive", (5,)),
]


def _drawn_cases(count: int = 30, seed: int = 0) -> list[Case]:
    """Ranks 1 to 3, odd sizes, windows of 2 to 4, channels that fill no vector, and 0.1 to 4 million values."""
    rng, cases = np.random.default_rng(seed), []
    for rank in itertools.islice(itertools.cycle((1, 2, 3)), count):
        channels = round(2 ** rng.uniform(0, 8))
        channels += channels % 8 == 0
        sizes = rng.integers(*[(50, 1000), (5, 50), (3, 13)][rank - 1], rank) * 2 + 1
        batch = max(1, round(2 ** rng.uniform(17, 22) / (channels * sizes.prod())))
        kernel, kind = int(rng.integers(2, 5)), str(rng.choice(["max", "average"]))
        window = kernel, int(rng.choice([kernel, kernel, 2, 1])), int(rng.integers(0, 2))
        cases.append(Case((batch, *sizes.tolist(), channels), kind, window, kind == "max" and bool(rng.integers(2))))
    return cases


def run_chosen(quick: bool, peers: bool = True) -> None:
    _compare(_CASES, quick, peers, mean_at_least=3)


def run_drawn(quick: bool, peers: bool = True) -> None:
    _compare(_drawn_cases(3 if quick else 30), quick, peers, mean_at_least=2.5)


def _compare(cases: list[Case], quick: bool, peers: bool, *, mean_at_least: float) -> None:
    cases = [case._replace(shape=(1, *case.shape[1:])) for case in cases] if quick else cases
    budget = 0.0 if quick else 0.05
    labels = [f"{case}, {direction}" for case in cases for direction in ("forward", "backward")]
    timers = (_time_ours, _time_memory, _time_torch)[: 3 if peers else 2]
    rounds = [[in_own_process(_time_all, timer, cases, budget) for timer in timers] for _ in range(1 if quick else 7)]
    ours, limits, *others = np.median(rounds, axis=0)
    if not peers:
        for label, seconds, limit in zip(labels, ours, limits, strict=True):
            figure(label, seconds * 1e3, "ms", note=f"memory alone {rounded(limit * 1e3)}")
        return
    (theirs,) = others
    for label, *times in zip(labels, ours, theirs, limits, strict=True):
        note = "{} ms, PyTorch {}, memory alone {}".format(*(rounded(seconds * 1e3) for seconds in times))
        figure(label, times[1] / times[0], "x", at_least=1, note=note)
    mean = statistics.geometric_mean(np.divide(theirs, ours))
    figure("Geometric mean against PyTorch", mean, "x", at_least=mean_at_least)
    figure("The same for memory alone", statistics.geometric_mean(np.divide(theirs, limits)), "x")


def _time_all(timer, cases: list[Case], budget: float) -> list[float]:
    return [seconds for case in cases for seconds in timer(case, budget)]


def _time_ours(case: Case, budget: float) -> tuple[float, float]:
    layer, x = case.layer(), case.input()
    forward = functools.partial(layer.forward, x, **({"with_indices": True} if case.with_indices else {}))
    if case.kind == "max":  # PyTorch's backward pass starts from saved indices too.
        y, indices = layer.forward(x, with_indices=True)
        source = {"indices": indices}
    else:
        y, source = forward(), {}
    return median_seconds(forward, budget), median_seconds(lambda: layer.backward(y, x.shape, **source), budget)


def _time_torch(case: Case, budget: float) -> tuple[float, float]:
    from benchmarks.peers import with_torch

    return with_torch.pooling_seconds(case.input(), case.kind, case.sizes, case.with_indices, budget)


@numba.njit(parallel=True)
def _read_and_write(source, destination):
    seen = 0
    for index in numba.prange(source.size):
        seen += source[index]
    for index in numba.prange(destination.size):
        destination[index] = seen


def _time_memory(case: Case, budget: float) -> tuple[float, float]:
    """Merely read the input and write the output, on all cores, into arrays that are already mapped."""
    outputs = case.shape[0] * math.prod(case.layer().output_shape(case.shape[1:])) * (2 if case.with_indices else 1)
    # Summed as 64-bit integers, which need neither widening nor an order.
    large, small = np.ones(math.prod(case.shape) // 2, np.int64), np.ones(outputs // 2, np.int64)
    forward, backward = (functools.partial(_read_and_write, *pair) for pair in ((large, small), (small, large)))
    return median_seconds(forward, budget), median_seconds(backward, budget)
