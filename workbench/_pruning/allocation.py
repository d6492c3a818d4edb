"""Allocation: turns a sparsity into the number of weights that each layer keeps."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from workbench._graph.store import Doubles, Ints

_MIN_RELATIVE_DENSITY = 1e-12  # a smaller relative density means the same: that layer gives all it can before any other


def relative_densities(allocation: str | Mapping[str, float], shapes: Mapping[str, Sequence[int]]) -> Doubles:
    if isinstance(allocation, Mapping):
        densities = np.array([allocation.get(name, 1.0) for name in shapes])
        return np.asarray(np.maximum(densities / densities.max(), _MIN_RELATIVE_DENSITY))
    if allocation == "erk":  # Evci et al., 2020
        return np.array([sum(shape) / math.prod(shape) for shape in shapes.values()])
    return np.ones(len(shapes))


def apportion(totals: Ints, shares: Doubles, minimums: Ints, maximums: Ints) -> Ints:
    """Divide each total among the layers in proportion to `shares`, within bounds: (totals, layers).

    This is Webster's method, under which no layer's count rises as the total falls. Rounding by largest remainder
    lacks that property, and a pruned weight cannot be given back.
    """
    totals = np.clip(totals, minimums.sum(), maximums.sum())
    breakpoints = np.sort(np.concatenate([minimums / shares, maximums / shares]))
    totals_at_breakpoints = np.clip(breakpoints[:, None] * shares, minimums, maximums).sum(axis=1)
    # Start safely short of each total, then hand out the last few weights one at a time.
    scales = np.interp(totals - len(shares), totals_at_breakpoints, breakpoints)
    counts: Ints = np.clip(np.rint(scales[:, None] * shares), minimums, maximums).astype(np.int64)
    missing = totals - counts.sum(axis=1)
    rows = np.arange(len(totals))
    for handed_out in range(missing.max(initial=0)):
        next_in_line = np.where(counts < maximums, (counts + 0.5) / shares, np.inf).argmin(axis=1)
        counts[rows, next_in_line] += missing > handed_out
    return counts


def _kept_counts(sparsities: Doubles, size: int) -> Ints:
    return size - np.rint(sparsities * size).astype(np.int64)


class Allocation:
    """The weights that each layer keeps. They depend only on the sparsity and the masks at the start of the run."""

    def __init__(self, kind: str | Mapping[str, float], shapes: Mapping[str, Sequence[int]], start: Ints) -> None:
        self.is_global = kind == "global"
        self.is_uniform = kind == "uniform"
        self.sizes = np.array([math.prod(shape) for shape in shapes.values()], np.int64)
        self.shares: Doubles = self.sizes * relative_densities(kind, shapes)
        self.start = start

    def wanted(self, sparsities: Doubles) -> Ints:
        """The total number of weights to keep at each sparsity, before floors and patterns apply."""
        if self.is_uniform:
            kept: Ints = self._uniform(sparsities).sum(axis=0)
            return kept
        return np.minimum(_kept_counts(sparsities, int(self.sizes.sum())), int(self.start.sum()))

    def quotas(self, sparsities: Doubles, minimums: Ints) -> Ints:
        """The weights to keep in each layer: (sparsities, layers). What one cannot give comes from the others."""
        if not self.is_uniform:
            totals, which = np.unique(self.wanted(sparsities), return_inverse=True)
            return apportion(totals, self.shares, minimums, self.start)[which]
        quotas = np.ascontiguousarray(self._uniform(sparsities).T)
        under_floor = (quotas < minimums).any(axis=1)
        if under_floor.any():
            totals, which = np.unique(quotas[under_floor].sum(axis=1), return_inverse=True)
            quotas[under_floor] = apportion(totals, self.shares, minimums, self.start)[which]
        return quotas

    def _uniform(self, sparsities: Doubles) -> Ints:
        return np.minimum([_kept_counts(sparsities, size) for size in self.sizes.tolist()], self.start[:, None])
