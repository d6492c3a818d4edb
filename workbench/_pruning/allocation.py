"""How much from each layer: a sparsity turned into counts of weights to keep."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from workbench._graph.store import Doubles, Ints

_WIDEST_RATIO = 1e-12  # a smaller relative density means the same: that layer gives all it can before any other


def relative_densities(allocation: str | Mapping[str, float], shapes: Mapping[str, Sequence[int]]) -> Doubles:
    if isinstance(allocation, Mapping):
        densities = np.array([allocation.get(name, 1.0) for name in shapes])
        return np.asarray(np.maximum(densities / densities.max(), _WIDEST_RATIO))
    if allocation == "erk":  # Evci et al., 2020
        return np.array([sum(shape) / math.prod(shape) for shape in shapes.values()])
    return np.ones(len(shapes))


def apportion(totals: Ints, shares: Doubles, least: Ints, most: Ints) -> Ints:
    """Divide each total among the layers in proportion to `shares`, within bounds: (totals, layers).

    This is Webster's method, under which no layer's count rises as the total falls. Rounding by largest remainder
    lacks that property, and a pruned weight cannot be given back.
    """
    totals = np.clip(totals, least.sum(), most.sum())
    bends = np.sort(np.concatenate([least / shares, most / shares]))
    totals_at_bends = np.clip(bends[:, None] * shares, least, most).sum(axis=1)
    # Start safely short of each total, then hand out the last few weights one at a time.
    scales = np.interp(totals - len(shares), totals_at_bends, bends)
    counts: Ints = np.clip(np.rint(scales[:, None] * shares), least, most).astype(np.int64)
    missing = totals - counts.sum(axis=1)
    rows = np.arange(len(totals))
    for handed_out in range(missing.max(initial=0)):
        next_in_line = np.where(counts < most, (counts + 0.5) / shares, np.inf).argmin(axis=1)
        counts[rows, next_in_line] += missing > handed_out
    return counts


def _kept(sparsities: Doubles, size: int) -> Ints:
    return size - np.rint(sparsities * size).astype(np.int64)


class Allocation:
    """Counts that depend only on the sparsity and on the masks at the start of the run."""

    def __init__(self, kind: str | Mapping[str, float], shapes: Mapping[str, Sequence[int]], start: Ints) -> None:
        self.is_global = kind == "global"
        self.is_uniform = kind == "uniform"
        self.sizes = np.array([math.prod(shape) for shape in shapes.values()], np.int64)
        self.shares: Doubles = self.sizes * relative_densities(kind, shapes)
        self.start = start

    def wanted(self, sparsities: Doubles) -> Ints:
        """The weights to keep in all, before floors and patterns have their say."""
        if self.is_uniform:
            kept: Ints = self._uniform(sparsities).sum(axis=0)
            return kept
        return np.minimum(_kept(sparsities, int(self.sizes.sum())), int(self.start.sum()))

    def quotas(self, sparsities: Doubles, least: Ints) -> Ints:
        """The weights to keep in each layer: (sparsities, layers). What one cannot give comes from the others."""
        if not self.is_uniform:
            totals, which = np.unique(self.wanted(sparsities), return_inverse=True)
            return apportion(totals, self.shares, least, self.start)[which]
        quotas = np.ascontiguousarray(self._uniform(sparsities).T)
        if (held := (quotas < least).any(axis=1)).any():
            totals, which = np.unique(quotas[held].sum(axis=1), return_inverse=True)
            quotas[held] = apportion(totals, self.shares, least, self.start)[which]
        return quotas

    def _uniform(self, sparsities: Doubles) -> Ints:
        return np.minimum([_kept(sparsities, size) for size in self.sizes.tolist()], self.start[:, None])
