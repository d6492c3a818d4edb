"""The unstructured and N:M patterns, which prune single weights."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench._forking import cached_property
from workbench._graph.store import Bools, Doubles, Ints
from workbench._pruning.allocation import Allocation
from workbench._pruning.criteria import Scores
from workbench._pruning.live import PIECE, Positions, with_pruned
from workbench._pruning.pruning import NM
from workbench._pruning.selection import Forecast, LiveWeights, Selection, Selector

_SAMPLE_STRIDE = 61  # a prime, so that it meets every column of a layer


def _nth_lowest(scores: Sequence[Scores], count: int) -> "np.floating[Any]":
    """The `count`th lowest score. Of many scores, only those that a sample puts near it are copied and ranked."""
    total = sum(map(len, scores))
    if total > PIECE:
        sample = np.sort(np.concatenate([layer_scores[::_SAMPLE_STRIDE] for layer_scores in scores]))
        place = count * len(sample) // total
        margin = 3 * math.isqrt(len(sample))
        low, high = sample.take([place - margin, place + margin], mode="clip")
        low = low if place > margin else -np.inf
        high = high if place + margin < len(sample) else np.inf
        pieces = [
            layer_scores[first : first + PIECE]
            for layer_scores in scores
            for first in range(0, len(layer_scores), PIECE)
        ]
        below = sum(int(np.count_nonzero(piece < low)) for piece in pieces)
        near = [piece.compress((piece >= low) & (piece <= high)) for piece in pieces]
        if below < count <= below + sum(map(len, near)):
            scores = near
            count = count - below
    pooled = np.concatenate(scores)
    pooled.partition(count - 1)
    threshold: np.floating[Any] = pooled[count - 1]
    return threshold


def weakest(scores: Sequence[Scores], count: int) -> list[Bools]:
    """Masks of the `count` lowest scores of all the lists. Of equal scores the last go first."""
    if count <= 0 or count >= sum(map(len, scores)):
        return [np.full(len(layer_scores), count > 0) for layer_scores in scores]
    threshold = _nth_lowest(scores, count)
    chosen = [layer_scores <= threshold for layer_scores in scores]
    excess = sum(map(np.count_nonzero, chosen)) - count
    for layer_scores, mask in zip(scores, chosen, strict=True):
        if excess:
            ties = np.flatnonzero(layer_scores == threshold)[:excess]
            mask[ties] = False
            excess -= len(ties)
    return chosen


def weakest_overall(scores: Sequence[Scores], count: int, limits: Sequence[int]) -> list[Bools]:
    """Masks of the `count` lowest scores of all layers, with no more in a layer than its limit."""
    chosen: dict[int, Bools] = {}
    while contenders := [layer for layer in range(len(scores)) if layer not in chosen]:
        mask = dict(zip(contenders, weakest([scores[layer] for layer in contenders], count), strict=True))
        over = [layer for layer in contenders if np.count_nonzero(mask[layer]) > limits[layer]]
        if not over:
            chosen |= mask
        for layer in over:
            (chosen[layer],) = weakest([scores[layer]], limits[layer])
            count -= limits[layer]
    return [chosen[layer] for layer in range(len(scores))]


class WeightSelector(Selector):
    @cached_property
    def minimums(self) -> Ints:
        """The fewest weights that each layer can be left with."""
        return self.floors

    def _candidates(self, layer: LiveWeights) -> tuple[Bools, Scores]:
        return layer.mask, layer.scores

    def select(self, layers: list[LiveWeights], sparsity: float, final: bool) -> Selection:
        candidates, scores = zip(*map(self._candidates, layers), strict=True)
        alive = np.array([len(layer.scores) for layer in layers])
        if self.allocation.is_global:
            limits = np.maximum(alive - self.minimums, 0).tolist()
            chosen = weakest_overall(scores, self._surplus(layers, sparsity), limits)
        else:
            counts = alive - self.allocation.quotas(np.array([sparsity]), self.minimums)[0]
            chosen = [
                weakest([layer_scores], count)[0] for layer_scores, count in zip(scores, counts.tolist(), strict=True)
            ]
        masks = {}
        for index, layer in enumerate(layers):
            to_prune = chosen.pop(0)  # Popping frees as much memory as the new mask takes.
            if to_prune.any():
                masks[index] = with_pruned(layer.mask, candidates[index], to_prune)
        return Selection(masks)

    def forecast(self, sparsities: Doubles, final: Bools) -> Forecast:
        alive = np.maximum(self.allocation.wanted(sparsities), self.minimums.sum())
        at_minimum = self._ending_at(self.minimums, sparsities[-1])
        return Forecast(alive, {layer for layer in at_minimum if self.minimums[layer] == self.floors[layer]})


class NMSelector(WeightSelector):
    """Selects single weights as the unstructured pattern does, but never the best `keep` of a group."""

    def __init__(self, allocation: Allocation, floors: Ints, pattern: NM, masks: Sequence[Bools]) -> None:
        super().__init__(allocation, floors)
        self._pattern = pattern
        self._start_masks = masks

    @cached_property
    def at_pattern(self) -> Ints:
        """The weights left in each layer once no group has more than `keep`."""
        counts = []
        for mask in self._start_masks:
            matrix = mask.reshape(len(mask), -1)
            starts = np.arange(0, matrix.shape[1], self._pattern.of)
            counts.append(np.minimum(np.add.reduceat(matrix, starts, axis=1, dtype=np.int64), self._pattern.keep).sum())
        return np.array(counts, np.int64)

    @cached_property
    def minimums(self) -> Ints:
        return np.maximum(self.floors, self.at_pattern)

    def _candidates(self, layer: LiveWeights) -> tuple[Bools, Scores]:
        rows = len(layer.mask)
        columns = layer.mask[0].size
        size = min(self._pattern.of, columns)
        padded = -(-columns // size) * size
        slots = (
            layer.positions if padded == columns else layer.positions + layer.positions // columns * (padded - columns)
        )
        scores = np.full(rows * padded, -np.inf, layer.scores.dtype)
        scores[slots] = layer.scores
        outranked = _ranks(scores.reshape(-1, size)).take(slots) >= self._pattern.keep
        return with_pruned(layer.mask, layer.mask, ~outranked), layer.scores[outranked]


def _ranks(groups: Scores) -> Positions:
    """Each score's rank in its group, from 0 for the highest. Of equal scores the first ranks highest."""
    size = groups.shape[1]
    if size > 16:
        return np.argsort(np.argsort(-groups, axis=1, kind="stable"), axis=1)
    members = np.ascontiguousarray(groups.T)  # comparing whole columns beats sorting many tiny rows
    ranks = np.zeros(members.shape, np.uint8)
    for first in range(size - 1):
        later_wins = members[first + 1 :] > members[first]
        ranks[first] += later_wins.sum(axis=0, dtype=np.uint8)
        ranks[first + 1 :] += ~later_wins
    return ranks.T.astype(np.intp, order="C")
