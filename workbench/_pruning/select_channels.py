"""The channel pattern, which prunes whole neurons and filters, with the weights that read them."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from workbench._forking import cached_property
from workbench._graph.channels import Channels, trace_channels
from workbench._graph.graph import Graph
from workbench._graph.node import Node, Units
from workbench._graph.store import Bools, Buffer, Doubles, Ints
from workbench._pruning.allocation import Allocation
from workbench._pruning.preview import bottlenecks
from workbench._pruning.selection import Forecast, LiveWeights, Selection, Selector


class _UnitCounts:
    """One layer's live weights, counted by the unit that they make (rows) and the unit that they read (columns)."""

    def __init__(self, mask: Bools, rows: Units, columns: Units | None) -> None:
        counts = mask.reshape(len(mask), -1, mask.shape[-1]).sum(axis=1, dtype=np.int32)
        counts, self.rows = _merged(counts, rows)
        merged, self.columns = _merged(counts.T, np.array([-1]) if columns is None else columns)
        self.counts = np.ascontiguousarray(merged.T)

    def cost(self, units: Sequence[int]) -> int:
        rows = [self.rows[unit] for unit in units if unit in self.rows]
        columns = [self.columns[unit] for unit in units if unit in self.columns]
        produced = sum(self.counts[row].sum() for row in rows)
        read = sum(self.counts[:, column].sum() for column in columns)
        return int(produced + read - sum(self.counts[row, column] for row in rows for column in columns))

    def remove(self, unit: int) -> None:
        if unit in self.rows:
            self.counts[self.rows[unit]] = 0
        if unit in self.columns:
            self.counts[:, self.columns[unit]] = 0

    def is_uniform(self) -> bool:
        """Whether only whole units have been pruned, so that the rest are all alike."""
        alive_units = self.counts[self.counts.any(axis=1)][:, self.counts.any(axis=0)]
        return bool((alive_units == alive_units[:1, :1]).all())


def _merged(counts: Ints, units: Units) -> tuple[Ints, dict[int, int]]:
    """`counts` with the rows of each unit added up, and each unit's place."""
    order = np.argsort(units, kind="stable")
    distinct, starts = np.unique(units[order], return_index=True)
    merged = counts[order] if len(distinct) == len(units) else np.add.reduceat(counts[order], starts)
    return merged, {unit: place for place, unit in enumerate(distinct.tolist())}


@dataclass(frozen=True)
class _Family:
    """Removable units that the same layers (`producers`) produce alike, and all the `layers` that they touch."""

    units: Units
    channels_per_unit: int
    producers: list[int]
    layers: list[int]


# A change to what this chooses must raise the channel rule in _files/migrations.py.
class _Removal:
    """Removes units a bundle at a time: the weakest of the family with the highest priority, which ignores scores."""

    def __init__(self, selector: "ChannelSelector", masks: Sequence[Bools], scores: Doubles | None) -> None:
        self._selector = selector
        self.unit_counts = [_UnitCounts(mask, *units) for mask, units in zip(masks, selector.layer_units, strict=True)]
        self.alive = [int(table.counts.sum()) for table in self.unit_counts]
        self.floored: set[int] = set()
        weights = np.zeros(len(selector.channels.fixed))
        for table in self.unit_counts:
            weights[list(table.rows)] += table.counts.sum(axis=1)
            if -1 not in table.columns:
                weights[list(table.columns)] += table.counts.sum(axis=0)
        self.alive_at_start = weights > 0
        self.removed_units = np.zeros(len(weights), bool)
        alive_units = [family.units[self.alive_at_start[family.units]] for family in selector.families]
        self._costs_at_start = [weights[units] for units in alive_units]
        if scores is not None:
            alive_units = [units[np.argsort(-scores[units], kind="stable")] for units in alive_units]
        self._queues: list[list[int]] = [units.tolist() for units in alive_units]  # the weakest last
        self._survivors = [len(units) for units in alive_units]

    def has_equal_costs(self) -> bool:
        """Whether, before any removal, it makes no difference to the counts which unit of a family goes."""
        return all(table.is_uniform() for table in self.unit_counts) and all(
            (costs == costs[:1]).all() for costs in self._costs_at_start
        )

    def _priority(self, index: int) -> tuple[bool, float, int]:
        allocation = self._selector.allocation
        family = self._selector.families[index]
        width = self._survivors[index] * family.channels_per_unit
        is_ragged = width % self._selector.multiple_of > 0
        # Of families that tie, the earlier shrinks first, since that thins the later one as well.
        if allocation.is_global:
            # A channel is worth 1 / width**3 and saves weights / width, so a narrow or a cheap layer is left alone.
            return is_ragged, sum(self.alive[layer] for layer in family.layers) * width**2, -index
        alive = sum(self.alive[layer] for layer in family.producers)
        return is_ragged, alive / sum(allocation.shares[layer] for layer in family.producers), -index

    def _bundle_size(self, index: int) -> int:
        """The fewest units that leave the family's width a multiple."""
        multiple = self._selector.multiple_of
        grain = multiple // math.gcd(multiple, self._selector.families[index].channels_per_unit)
        return self._survivors[index] % grain or grain

    def _can_shrink(self, index: int) -> bool:
        size = self._bundle_size(index)
        return size <= len(self._queues[index]) and (size < self._survivors[index] or self._selector.multiple_of == 1)

    def take(self, budget: int) -> list[int]:
        """Remove bundles until the next would pass `budget` weights, and return what each cost."""
        floors = self._selector.floors
        spent = []
        candidates = set(filter(self._can_shrink, range(len(self._queues))))
        while budget > 0 and candidates:
            index = max(candidates, key=self._priority)
            family = self._selector.families[index]
            queue = self._queues[index]
            units = queue[-self._bundle_size(index) :]
            costs = {layer: self.unit_counts[layer].cost(units) for layer in family.layers}
            total = sum(costs.values())
            at_floor = [layer for layer, cost in costs.items() if cost and self.alive[layer] - cost < floors[layer]]
            if total > budget and not at_floor:
                break
            del queue[-len(units) :]
            self.floored.update(at_floor)
            if not at_floor:
                self._remove(index, units, costs)
                budget -= total
                spent.append(total)
            if not self._can_shrink(index):
                candidates.remove(index)
        return spent

    def _remove(self, index: int, units: list[int], costs: dict[int, int]) -> None:
        for layer, cost in costs.items():
            for unit in units:
                self.unit_counts[layer].remove(unit)
            self.alive[layer] -= cost
        self.removed_units[units] = True
        self._survivors[index] -= len(units)
        if self._survivors[index] == 1:
            producers = self._selector.families[index].producers
            self.floored.update(layer for layer in producers if self.unit_counts[layer].counts.any(axis=1).sum() <= 1)


class ChannelSelector(Selector):
    """Selects whole units.

    Even a final cut stops at the first unit that does not fit: cheaper ones would empty a small layer for little.
    """

    def __init__(
        self,
        allocation: Allocation,
        floors: Ints,
        graph: Graph,
        nodes: Sequence[Node],
        masks: Sequence[Bools],
        *,
        multiple_of: int,
        frozen: Collection[str],
    ) -> None:
        super().__init__(allocation, floors)
        self._graph = graph
        self._nodes = nodes
        self._start_masks = masks
        self.multiple_of = multiple_of
        self.channels: Channels = trace_channels(graph)
        self.layer_units = [(self.channels.outputs[node.name], self.channels.columns(node)) for node in nodes]
        self._cleared_with_unit = [
            (node.name, key)
            for node in graph.nodes
            if node.learns and node.name not in frozen and Buffer.BIAS in node.parameter_shapes
            for key in (Buffer.WEIGHTS, Buffer.BIAS)
            if node.parameter_shapes[key] == node.output_shape[-1:]
        ]
        # An excluded layer keeps what it reads too: a channel that is still read would train its bias back to life.
        self._removable = ~self.channels.fixed
        for node in graph.weighted:
            if node not in nodes:
                self._removable[self.channels.inputs(node)] = False
                self._removable[self.channels.outputs[node.name]] = False

    @cached_property
    def families(self) -> list[_Family]:
        """The families of removable units, in the order in which the network produces them."""
        count = len(self._removable)
        produced = np.array([np.bincount(rows, minlength=count) for rows, _ in self.layer_units])
        read = np.array([np.bincount(self.channels.inputs(node), minlength=count) for node in self._nodes])
        by_producers: dict[bytes, list[int]] = {}
        for unit in np.flatnonzero(self._removable & produced.any(axis=0)).tolist():
            by_producers.setdefault(produced[:, unit].tobytes(), []).append(unit)
        families = []
        for units in by_producers.values():
            producers = np.flatnonzero(produced[:, units].any(axis=1)).tolist()
            layers = np.flatnonzero((produced + read)[:, units].any(axis=1)).tolist()
            channels = np.concatenate([produced[:, units[0]], read[:, units[0]]])
            families.append(_Family(np.array(units), math.gcd(*channels.tolist()), producers, layers))
        return families

    def _unit_scores(self, layers: list[LiveWeights]) -> Doubles:
        """The mean score of the live weights that make each unit. One without any goes first."""
        sums = np.zeros(len(self._removable))
        counts = np.zeros(len(self._removable))
        for layer, (rows, _) in zip(layers, self.layer_units, strict=True):
            starts = np.searchsorted(layer.positions, np.arange(len(rows) + 1) * layer.mask[0].size)
            lengths = np.diff(starts)
            if len(filled := np.flatnonzero(lengths)):
                np.add.at(sums, rows[filled], np.add.reduceat(layer.scores, starts[filled], dtype=np.float64))
                np.add.at(counts, rows, lengths)
        return np.where(counts > 0, sums / np.maximum(counts, 1), -np.inf)

    def select(self, layers: list[LiveWeights], sparsity: float, final: bool) -> Selection:
        removal = _Removal(self, [layer.mask for layer in layers], self._unit_scores(layers))
        removal.take(self._surplus(layers, sparsity))
        removed_units = removal.removed_units
        masks = {}
        for index, (layer, (rows, columns)) in enumerate(zip(layers, self.layer_units, strict=True)):
            if removal.alive[index] < len(layer.scores):
                masks[index] = layer.mask.copy() if columns is None else layer.mask & ~removed_units[columns]
                masks[index][removed_units[rows]] = False
        cleared = {(name, key): removed_units[self.channels.outputs[name]] for name, key in self._cleared_with_unit}
        return Selection(masks, removal.floored, {key: entries for key, entries in cleared.items() if entries.any()})

    def forecast(self, sparsities: Doubles, final: Bools) -> Forecast:
        """The outcome of the cuts, in one pass: a family's units are alike, and earlier cuts only pause the order."""
        start = int(self.allocation.start.sum())
        surpluses = start - self.allocation.wanted(sparsities)
        removal = _Removal(self, self._start_masks, None)
        is_exact = removal.has_equal_costs()
        removed = np.cumsum([0, *removal.take(int(surpluses[-1]))])
        alive = start - removed[np.searchsorted(removed, surpluses, side="right") - 1]
        narrow_layers = bottlenecks(
            self._graph, self.channels, removal.removed_units, removal.alive_at_start & ~removal.removed_units
        )
        if is_exact:
            floored = {layer for layer in removal.floored if removal.alive[layer] < self.allocation.start[layer]}
            return Forecast(alive, floored, bottlenecks=narrow_layers)
        return Forecast(alive, set(), "the channels differ in size, and the scores decide which go", narrow_layers)
