"""Whole neurons and filters, with the weights that read them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from workbench._forking import cached_property
from workbench._graph.channels import Channels, trace_channels
from workbench._graph.graph import Graph
from workbench._graph.node import Node, Units
from workbench._graph.store import Buffer, Doubles, Ints, Marks
from workbench._pruning.allocation import Allocation
from workbench._pruning.preview import bottlenecks
from workbench._pruning.selection import Forecast, Live, Selection, Selector

CHANNEL_RULE = 2
"""Numbers the ways in which releases have chosen channels. A file that does not say was pruned by the first."""


class _Tally:
    """One layer's live weights, counted by the unit that they make (rows) and the unit that they read (columns)."""

    def __init__(self, mask: Marks, rows: Units, columns: Units | None) -> None:
        counts = mask.reshape(len(mask), -1, mask.shape[-1]).sum(axis=1, dtype=np.int32)
        counts, self.rows = _merged(counts, rows)
        merged, self.columns = _merged(counts.T, np.array([-1]) if columns is None else columns)
        self.counts = np.ascontiguousarray(merged.T)

    def cost(self, unit: int) -> int:
        row, column = self.rows.get(unit), self.columns.get(unit)
        made = 0 if row is None else self.counts[row].sum()
        read = 0 if column is None else self.counts[:, column].sum()
        return int(made + read - (0 if row is None or column is None else self.counts[row, column]))

    def remove(self, unit: int) -> None:
        if unit in self.rows:
            self.counts[self.rows[unit]] = 0
        if unit in self.columns:
            self.counts[:, self.columns[unit]] = 0

    def is_full(self) -> bool:
        """Whether only whole units have been pruned, so that the rest are all alike."""
        living = self.counts[self.counts.any(axis=1)][:, self.counts.any(axis=0)]
        return bool((living == living[:1, :1]).all())


def _merged(counts: Ints, units: Units) -> tuple[Ints, dict[int, int]]:
    """`counts` with the rows of each unit added up, and each unit's place."""
    order = np.argsort(units, kind="stable")
    distinct, starts = np.unique(units[order], return_index=True)
    merged = counts[order] if len(distinct) == len(units) else np.add.reduceat(counts[order], starts)
    return merged, {unit: place for place, unit in enumerate(distinct.tolist())}


@dataclass(frozen=True)
class _Family:
    """Removable units that are channels of the same arrays, with the layers that make them and that they touch."""

    units: Units
    channels_a_unit: int
    makers: list[int]
    layers: list[int]


class _Removal:
    """Takes units one at a time: the weakest of the family whose turn it is. The scores have no say in the turns."""

    def __init__(self, selector: "ChannelSelector", masks: Sequence[Marks], scores: Doubles | None) -> None:
        self._selector = selector
        self.tallies = [_Tally(mask, *units) for mask, units in zip(masks, selector.layer_units, strict=True)]
        self.alive = [int(tally.counts.sum()) for tally in self.tallies]
        self.held: set[int] = set()
        weights = np.zeros(len(selector.channels.fixed))
        for tally in self.tallies:
            weights[list(tally.rows)] += tally.counts.sum(axis=1)
            if -1 not in tally.columns:
                weights[list(tally.columns)] += tally.counts.sum(axis=0)
        self.living_at_start = weights > 0
        self.gone = np.zeros(len(weights), bool)
        living = [family.units[self.living_at_start[family.units]] for family in selector.families]
        self._costs_at_start = [weights[units] for units in living]
        if scores is not None:
            living = [units[np.argsort(-scores[units], kind="stable")] for units in living]
        self._queues: list[list[int]] = [units.tolist() for units in living]  # the weakest last
        self._survivors = [len(units) for units in living]

    def is_even(self) -> bool:
        """Whether, before any removal, it makes no difference to the counts which unit of a family goes."""
        return all(tally.is_full() for tally in self.tallies) and all(
            (costs == costs[:1]).all() for costs in self._costs_at_start
        )

    def _urgency(self, index: int) -> tuple[float, int]:
        allocation, family = self._selector.allocation, self._selector.families[index]
        # Of families that are level the earlier gives first, since that thins the later one as well.
        if allocation.is_global:
            # A channel is worth 1 / width**3 and saves weights / width, so a narrow or a cheap layer is left alone.
            width = self._survivors[index] * family.channels_a_unit
            return sum(self.alive[layer] for layer in family.layers) * width**2, -index
        alive = sum(self.alive[layer] for layer in family.makers)
        return alive / sum(allocation.shares[layer] for layer in family.makers), -index

    def take(self, budget: int) -> list[int]:
        """Remove units until the next would pass `budget` weights, and return what each cost."""
        floors, spent = self._selector.floors, []
        while budget > 0 and (waiting := [index for index, queue in enumerate(self._queues) if queue]):
            index = max(waiting, key=self._urgency)
            unit = self._queues[index][-1]
            costs = {layer: self.tallies[layer].cost(unit) for layer in self._selector.families[index].layers}
            total = sum(costs.values())
            at_floor = [layer for layer, cost in costs.items() if cost and self.alive[layer] - cost < floors[layer]]
            if total > budget and not at_floor:
                break
            self._queues[index].pop()
            self.held.update(at_floor)
            if at_floor:
                continue
            for layer, cost in costs.items():
                self.tallies[layer].remove(unit)
                self.alive[layer] -= cost
            self.gone[unit] = True
            self._survivors[index] -= 1
            if self._survivors[index] == 1:
                self.held.update(self._selector.families[index].makers)
            budget -= total
            spent.append(total)
        return spent


class ChannelSelector(Selector):
    """Even a final cut stops at the first unit that does not fit: cheaper ones would empty a small layer for little."""

    def __init__(
        self, allocation: Allocation, floors: Ints, graph: Graph, nodes: Sequence[Node], masks: Sequence[Marks]
    ) -> None:
        super().__init__(allocation, floors)
        self._graph, self._start_masks = graph, masks
        self.channels: Channels = trace_channels(graph)
        self.layer_units = [(self.channels.outputs[node.name], self.channels.columns(node)) for node in nodes]
        self._cleared_with_unit = [
            (node.name, key)
            for node in graph.nodes
            for key in (Buffer.WEIGHTS, Buffer.BIAS)
            if node.parameter_shapes.get(key) == node.output_shape[-1:]
        ]
        # An excluded layer keeps what it reads too: a channel that is still read would train its bias back to life.
        self._removable = ~self.channels.fixed
        for node in graph.weighted:
            if node not in nodes:
                self._removable[self.channels.inputs(node)] = False
                self._removable[self.channels.outputs[node.name]] = False

    @cached_property
    def families(self) -> list[_Family]:
        family_of = self.channels.family
        families = []
        for family in np.unique(family_of[self._removable]):
            makers = [layer for layer, (rows, _) in enumerate(self.layer_units) if family_of[rows[0]] == family]
            readers = [
                layer
                for layer, (_, columns) in enumerate(self.layer_units)
                if columns is not None and family_of[columns[0]] == family
            ]
            units = np.flatnonzero(self._removable & (family_of == family))
            channels_a_unit = min(np.count_nonzero(self.layer_units[layer][0] == units[0]) for layer in makers)
            families.append(_Family(units, int(channels_a_unit), makers, sorted({*makers, *readers})))
        return families

    def _unit_scores(self, layers: list[Live]) -> Doubles:
        """The mean score of the live weights that make each unit. One without any goes first."""
        sums, counts = np.zeros((2, len(self._removable)))
        for layer, (rows, _) in zip(layers, self.layer_units, strict=True):
            starts = np.searchsorted(layer.positions, np.arange(len(rows) + 1) * layer.mask[0].size)
            lengths = np.diff(starts)
            if len(filled := np.flatnonzero(lengths)):
                np.add.at(sums, rows[filled], np.add.reduceat(layer.scores, starts[filled], dtype=np.float64))
                np.add.at(counts, rows, lengths)
        return np.where(counts > 0, sums / np.maximum(counts, 1), -np.inf)

    def select(self, layers: list[Live], sparsity: float, final: bool) -> Selection:
        removal = _Removal(self, [layer.mask for layer in layers], self._unit_scores(layers))
        removal.take(self._surplus(layers, sparsity))
        gone, masks = removal.gone, {}
        for index, (layer, (rows, columns)) in enumerate(zip(layers, self.layer_units, strict=True)):
            if removal.alive[index] < len(layer.positions):
                masks[index] = layer.mask.copy() if columns is None else layer.mask & ~gone[columns]
                masks[index][gone[rows]] = False
        cleared = {(name, key): gone[self.channels.outputs[name]] for name, key in self._cleared_with_unit}
        return Selection(masks, removal.held, {key: entries for key, entries in cleared.items() if entries.any()})

    def forecast(self, sparsities: Doubles, final: Marks) -> Forecast:
        """Units of one family are alike, and earlier cuts only pause the sequence, so one pass gives every count."""
        start = int(self.allocation.start.sum())
        surpluses = start - self.allocation.wanted(sparsities)
        removal = _Removal(self, self._start_masks, None)
        known = removal.is_even()
        removed = np.cumsum([0, *removal.take(int(surpluses[-1]))])
        alive = start - removed[np.searchsorted(removed, surpluses, side="right") - 1]
        narrow = bottlenecks(self._graph, self.channels, removal.gone, removal.living_at_start & ~removal.gone)
        if known:
            held = {layer for layer in removal.held if removal.alive[layer] < self.allocation.start[layer]}
            return Forecast(alive, held, bottlenecks=narrow)
        return Forecast(alive, set(), "the channels differ in size, and the scores decide which go", narrow)
