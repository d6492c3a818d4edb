"""The block pattern, which prunes whole blocks of a layer's weights as a matrix of (outputs, the rest)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._forking import cached_property
from workbench._graph.store import Bools, Doubles, Ints
from workbench._pruning.allocation import Allocation
from workbench._pruning.live import Positions
from workbench._pruning.pruning import Block
from workbench._pruning.selection import Forecast, LiveWeights, Selection, Selector


class _Blocks:
    """The blocks of all layers, in one row, as a cut removes them."""

    def __init__(self, sizes: list[Ints], sums: list[Doubles], room: Ints) -> None:
        self.sizes = np.concatenate(sizes)
        self.scores = np.concatenate(sums) / np.maximum(self.sizes, 1)
        self.layer = np.repeat(np.arange(len(sizes)), [len(layer) for layer in sizes])
        self.alive = self.sizes > 0
        self.room = room
        self.floored: set[int] = set()

    def _queue(self, candidates: Bools, count: int | None) -> Positions:
        """The weakest `count` blocks or more, weakest first; of equal scores the last first."""
        blocks = np.flatnonzero(candidates)[::-1]
        scores = self.scores[blocks]
        if count is not None and count < len(blocks):
            blocks = blocks[scores <= np.partition(scores, count)[count]]
        return blocks[np.argsort(self.scores[blocks], kind="stable")]

    def remove(self, budget: int, final: bool, layer: int | None = None) -> int:
        """Remove up to `budget` weights, from one layer or from all. Returns how many went."""
        remaining = budget
        candidates = self.alive.copy() if layer is None else self.alive & (self.layer == layer)
        while remaining > 0 and len(queue := self._queue(candidates, remaining)):
            sizes = self.sizes[queue]
            layers = self.layer[queue]
            over_floor = np.zeros(len(queue), bool)
            for index in np.flatnonzero(np.bincount(layers, sizes, len(self.room)) > self.room):
                in_layer = layers == index
                over_floor[in_layer] = np.cumsum(sizes[in_layer]) > self.room[index]
            over_budget = np.cumsum(sizes) > remaining
            stop = int(np.append(over_floor | over_budget, True).argmax())
            self.alive[queue[:stop]] = False
            candidates[queue[:stop]] = False
            self.room -= np.bincount(layers[:stop], sizes[:stop], len(self.room)).astype(np.int64)
            remaining -= int(sizes[:stop].sum())
            if stop == len(queue):
                continue
            if over_floor[stop]:
                if not over_budget[stop]:
                    self.floored.add(int(layers[stop]))
                candidates &= (self.layer != layers[stop]) | (self.sizes <= self.room[layers[stop]])
            elif final:
                candidates &= self.sizes <= remaining
            else:
                break
        return budget - remaining


class BlockSelector(Selector):
    def __init__(self, allocation: Allocation, floors: Ints, pattern: Block, masks: Sequence[Bools]) -> None:
        super().__init__(allocation, floors)
        self._pattern = pattern
        self._start_masks = masks

    def _block_shape(self, mask: Bools) -> tuple[int, int]:
        return min(self._pattern.rows, len(mask)), min(self._pattern.cols, mask[0].size)

    def _block_sums(self, values: NDArray[Any], dtype: type) -> NDArray[Any]:
        height, width = self._block_shape(values)
        matrix = values.reshape(len(values), -1)
        rows: NDArray[Any] = np.zeros((-(-len(matrix) // height), matrix.shape[1]), dtype)
        for offset in range(height):
            part = matrix[offset::height]
            rows[: len(part)] += part
        return np.add.reduceat(rows, np.arange(0, matrix.shape[1], width), axis=1).ravel()

    def _score_sums(self, layer: LiveWeights) -> Doubles:
        scores = np.zeros(layer.mask.shape)
        scores.reshape(-1)[layer.positions] = layer.scores
        return self._block_sums(scores, np.float64)

    def _masked(self, mask: Bools, alive: Bools) -> Bools:
        height, width = self._block_shape(mask)
        rows = len(mask)
        columns = mask[0].size
        grid = alive.reshape(-(-rows // height), -1).repeat(width, axis=1).repeat(height, axis=0)
        return mask & grid[:rows, :columns].reshape(mask.shape)

    @cached_property
    def _start_sizes(self) -> list[list[int]]:
        """The sizes in which each layer's live blocks come."""
        counts = (np.bincount(self._block_sums(mask, np.int64)) for mask in self._start_masks)
        return [(np.flatnonzero(count[1:]) + 1).tolist() for count in counts]

    @cached_property
    def _grains(self) -> Ints:
        """Each layer's grain: its count of live weights changes in multiples of that."""
        return np.array([math.gcd(*sizes) or 1 for sizes in self._start_sizes], np.int64)

    @cached_property
    def _minimums(self) -> Ints:
        return _rounded_up(self.floors, self._grains)

    def select(self, layers: list[LiveWeights], sparsity: float, final: bool) -> Selection:
        alive = np.array([len(layer.scores) for layer in layers])
        sizes = [self._block_sums(layer.mask, np.int64) for layer in layers]
        blocks = _Blocks(sizes, [self._score_sums(layer) for layer in layers], np.maximum(alive - self.floors, 0))
        surplus = self._surplus(layers, sparsity)
        if self.allocation.is_global:
            blocks.remove(surplus, final)
        else:
            for index, quota in enumerate(self.allocation.quotas(np.array([sparsity]), self._minimums)[0]):
                surplus -= blocks.remove(min(surplus, int(alive[index] - quota)), final, index)
            if final and not self.allocation.is_uniform:
                blocks.remove(surplus, final)  # what rounding to whole blocks left over
        masks = {}
        for index, layer in enumerate(layers):
            survivors = blocks.alive[blocks.layer == index]
            if np.count_nonzero(survivors) < np.count_nonzero(sizes[index]):
                masks[index] = self._masked(layer.mask, survivors)
                if np.count_nonzero(masks[index]) <= self._minimums[index] or survivors.sum() == 1:
                    blocks.floored.add(index)
        return Selection(masks, blocks.floored)

    def forecast(self, sparsities: Doubles, final: Bools) -> Forecast:
        allocation = self.allocation
        every_size = {size for sizes in self._start_sizes for size in sizes}
        alive = np.maximum(_rounded_up(allocation.wanted(sparsities), math.gcd(*every_size) or 1), self._minimums.sum())
        if not allocation.is_global:
            by_layer = _rounded_up(allocation.quotas(sparsities, self._minimums), self._grains).sum(axis=1)
            alive = by_layer if allocation.is_uniform else np.where(final, alive, by_layer)
        mixed = any(len(sizes) > 1 for sizes in self._start_sizes) if allocation.is_uniform else len(every_size) > 1
        uncertainty = "the blocks differ in size, and the scores decide which go" if mixed else None
        return Forecast(alive, self._ending_at(self._minimums, sparsities[-1]), uncertainty)


def _rounded_up(counts: Ints, grain: Ints | int) -> Ints:
    return -(-counts // grain) * grain
