"""The policy that a `Pruning` stands for, on one model and for one run."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._forking import cached_property
from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._graph.store import Bools, Doubles, Ints
from workbench._notices import distinct_percentages
from workbench._ops.feature_order import FeatureOrders, is_loaded_by_name
from workbench._pruning.allocation import Allocation
from workbench._pruning.criteria import ScoredLayer, live_scores, needs_probe
from workbench._pruning.policy import Decisions, Edit, MagnitudeCuts, Observable, Weights
from workbench._pruning.preview import Preview, make_preview
from workbench._pruning.pruning import NM, Block, Pruning
from workbench._pruning.regrowth import REGROW_METHODS, Regrowth
from workbench._pruning.schedules import cut_steps, sparsities_at
from workbench._pruning.select_blocks import BlockSelector
from workbench._pruning.select_channels import ChannelSelector
from workbench._pruning.select_weights import NMSelector, WeightSelector
from workbench._pruning.selection import Forecast, LiveWeights, Selector

_NOTABLE_SHORTFALL = 0.005  # whole groups rarely meet a target exactly; a smaller miss is left to the preview
_NOTABLE_CHANNEL_SHORTFALL = 0.05  # one neuron of a small layer is several percent


def _check_names(argument: str, names: Iterable[str], valid: list[str]) -> None:
    for name in names:
        if name not in valid:
            raise ValueError(
                f"{argument} names {name!r}, which is no Dense or Conv layer of the model; "
                f"those are {', '.join(map(repr, valid))}"
            )


class _Reordering(NamedTuple):
    orders: FeatureOrders
    node: Node


# A change to which layers are reordered must raise the pattern rule in _files/migrations.py.
def _reordered_layers(pruning: Pruning, graph: Graph | None, layers: Iterable[str]) -> dict[str, _Reordering]:
    if graph is None or not isinstance(pruning.pattern, Block | NM) or not is_loaded_by_name(graph):
        return {}
    orders = FeatureOrders(graph)
    return {name: _Reordering(orders, graph[name]) for name in layers if orders.affects(graph[name])}


class Pruner:
    """The `Policy` of a `Pruning`. A cut depends only on its arguments, the seed and the step.

    `masks` are those of step 0, for every layer that can be pruned. Only the pattern "channel" needs a `graph`.
    """

    def __init__(
        self,
        pruning: Pruning,
        graph: Graph | None,
        masks: Mapping[str, Bools],
        *,
        total_steps: int,
        seed: int,
        frozen: Collection[str] = (),
    ) -> None:
        self.pruning = pruning
        self.total_steps = total_steps
        self.seed = seed
        self._weighted = list(masks)
        if not self._weighted:
            raise ValueError("pruning needs a model with a Dense or Conv layer")
        _check_names("exclude", pruning.exclude, self._weighted)
        if isinstance(pruning.allocation, Mapping):
            _check_names("allocation", pruning.allocation, self._weighted)
            if named := [name for name in pruning.allocation if name in frozen]:
                raise ValueError(f"allocation gives a density to layer {named[0]!r}, which is frozen")
        self.layers = tuple(name for name in self._weighted if name not in pruning.exclude and name not in frozen)
        if not self.layers:
            arguments = f"exclude ({pruning.exclude})" + (f" and frozen ({frozen})" if frozen else "")
            raise ValueError(f"{arguments} must leave a layer to prune; for a dense run use pruning=None")
        self._frozen = frozen
        self.reordered = _reordered_layers(pruning, graph, self.layers)
        """The layers whose pattern lies on their weights as exported, in an order that is not theirs here."""

        start = np.array([np.count_nonzero(masks[name]) for name in self.layers], np.int64)
        shapes = {name: masks[name].shape for name in self.layers}
        self._allocation = Allocation(pruning.allocation, shapes, start)
        self._start_alive = int(start.sum())
        self.weight_count = int(self._allocation.sizes.sum())
        # Rounded first, because 0.1 * 30 is a little over 3.
        floors = [max(1, math.ceil(round(pruning.min_density * size, 6))) for size in self._allocation.sizes.tolist()]
        self._floors: Ints = np.minimum(floors, start)
        self._selector = self._make_selector(graph, [self._exported(name, masks[name]) for name in self.layers])
        self._effective_floors = {name: int(floor) for name, floor in zip(self.layers, self._floors, strict=True)}

    def _exported(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        if name not in self.reordered:
            return array
        orders, node = self.reordered[name]
        return orders.to_channels_first(node, array)

    def _as_exported(self, name: str, live: LiveWeights) -> LiveWeights:
        if name not in self.reordered:
            return live
        scores = np.zeros(live.mask.shape, live.scores.dtype)
        scores.put(live.positions, live.scores)
        mask = self._exported(name, live.mask)
        return LiveWeights(mask, self._exported(name, scores)[mask])

    def _make_selector(self, graph: Graph | None, masks: list[Bools]) -> Selector:
        pattern = self.pruning.pattern
        allocation = self.pruning.allocation
        if isinstance(pattern, NM):
            return NMSelector(self._allocation, self._floors, pattern, masks)
        if isinstance(pattern, Block):
            return BlockSelector(self._allocation, self._floors, pattern, masks)
        if pattern == "unstructured":
            return WeightSelector(self._allocation, self._floors)
        assert graph is not None
        nodes = [graph[name] for name in self.layers]
        multiple = self.pruning.multiple_of
        selector = ChannelSelector(
            self._allocation, self._floors, graph, nodes, masks, multiple_of=multiple, frozen=self._frozen
        )
        producers = {self.layers[layer] for family in selector.families for layer in family.producers}
        reason = (
            "the model's inputs and outputs always stay, as does all that a frozen or excluded layer reads or makes"
        )
        if not producers:
            raise ValueError(f"pattern ('channel') finds no neuron or filter to remove in this model: {reason}")
        for name in allocation if isinstance(allocation, Mapping) else ():
            if name not in producers:
                raise ValueError(f"allocation for layer {name!r} has no meaning with pattern 'channel': {reason}")
        return selector

    @cached_property
    def cuts(self) -> Ints:
        return cut_steps(self.pruning.schedule, self.total_steps)

    @cached_property
    def regrowth(self) -> Regrowth | None:
        regrow = self.pruning.regrow
        first_cut = self.pruning.schedule.start_step
        return None if regrow is None else Regrowth(regrow, first_cut, self.total_steps, self.seed)

    @cached_property
    def steps(self) -> Ints:
        return self.cuts if self.regrowth is None else np.union1d(self.cuts, self.regrowth.steps)

    @cached_property
    def _sparsities(self) -> Doubles:
        return sparsities_at(self.pruning.schedule, self.cuts)

    @cached_property
    def _targets(self) -> Ints:
        """The number of weights that each cut should leave."""
        return self._allocation.wanted(self._sparsities)

    @cached_property
    def _final_target(self) -> int:
        return int(self._allocation.wanted(np.array([self.pruning.schedule.final_sparsity]))[0])

    @property
    def magnitude_cuts(self) -> MagnitudeCuts | None:
        if self.pruning.criterion != "magnitude" or self.pruning.pattern != "unstructured" or self.pruning.regrow:
            return None
        floors = dict(zip(self.layers, self._floors.tolist(), strict=True))
        groups = [floors] if self._allocation.is_global else [{name: floor} for name, floor in floors.items()]
        return MagnitudeCuts(groups, self._alive_targets)

    def _alive_targets(self, first: int, stop: int) -> Ints:
        cuts = slice(*self.cuts.searchsorted((first, stop)))
        targets = np.full((stop - first, 1 if self._allocation.is_global else len(self.layers)), -1, np.int64)
        if self._allocation.is_global:
            targets[self.cuts[cuts] - first, 0] = np.maximum(self._targets[cuts], self._floors.sum())
        elif cuts.start < cuts.stop:
            targets[self.cuts[cuts] - first] = self._allocation.quotas(self._sparsities[cuts], self._floors)
        return targets

    @property
    def decisions(self) -> Decisions:
        """A row for each cut (its count, and whether it is final) and each regrowth update (its method and share).

        An update changes no count, so it must have a row of its own: after it, equal counts no longer mean equal masks.
        """
        options = (field.name for field in dataclasses.fields(self.pruning) if field.name not in ("schedule", "regrow"))
        final = (self._targets == self._final_target) & isinstance(self._selector, BlockSelector)
        cuts_any = np.diff(self._targets, prepend=self._start_alive) < 0
        rows = np.column_stack([self.cuts, self._targets, final])[cuts_any]
        if (regrowth := self.regrowth) is not None:
            method = np.full(len(regrowth.steps), -1 - list(REGROW_METHODS).index(regrowth.regrow.by))
            rows = np.concatenate([rows, np.column_stack([regrowth.steps, method, regrowth.shares.view(np.int64)])])
            rows = rows[np.argsort(rows[:, 0], kind="stable")]
        return Decisions((self.seed, [getattr(self.pruning, name) for name in options]), rows)

    def edit(self, session: Observable, step: int, batch: Ints) -> Edit:
        weights = session.weights()
        index = int(np.searchsorted(self.cuts, step))
        is_cut = index < len(self.cuts) and self.cuts[index] == step
        edit = self._cut(session, weights, index, batch) if is_cut else Edit()
        if self.regrowth is None or not self.regrowth.share_at(step):
            return edit
        gradients = session.dense_gradients(step, batch) if self.regrowth.regrow.by == "gradient" else {}
        masks = dict(edit.masks)
        for name in self.layers:
            values, before = weights[name]
            layer_index = self._weighted.index(name)
            moved = self.regrowth.moved(step, layer_index, values, before, masks.get(name, before), gradients.get(name))
            if moved is not before:
                masks[name] = moved
        return Edit(masks)

    def _cut(self, session: Observable, weights: Weights, index: int, batch: Ints) -> Edit:
        step = int(self.cuts[index])
        wanted = int(self._targets[index])
        alive = sum(np.count_nonzero(weights[name][1]) for name in self.layers)
        if wanted >= alive or (index > 0 and wanted == self._targets[index - 1]):
            return Edit()
        probe = session.probe(step, batch) if needs_probe(self.pruning.criterion) else None
        layers = []
        for name in self.layers:
            values, mask = weights[name]
            layer = ScoredLayer(name, step, values, mask, probe, (self._weighted.index(name), self.seed))
            layers.append(self._as_exported(name, LiveWeights(mask, live_scores(self.pruning.criterion, layer))))
        selection = self._selector.select(layers, self._sparsities[index], final=wanted == self._final_target)
        # Only `floor_warnings` reads this: a count alone does not show a floor of whole groups.
        for position in selection.floored:
            name = self.layers[position]
            count = int(np.count_nonzero(selection.masks.get(position, layers[position].mask)))
            self._effective_floors[name] = max(count, self._effective_floors[name])
        masks = {self.layers[layer]: mask for layer, mask in selection.masks.items()}
        for name in masks.keys() & self.reordered.keys():
            orders, node = self.reordered[name]
            masks[name] = orders.to_channels_last(node, masks[name])
        return Edit(masks, selection.cleared)

    def floor_warnings(self, alive: Mapping[str, int]) -> list[str]:
        """A message for each layer that pruning has taken down to its floor; the same one however often asked."""
        return [
            self._floor_warning(name, "is")
            for name, start in zip(self.layers, self._allocation.start, strict=True)
            if alive[name] <= self._effective_floors[name] and alive[name] < start
        ]

    def _floor_warning(self, name: str, verb: str) -> str:
        pattern = self.pruning.pattern
        min_density = self.pruning.min_density
        if min_density * self._allocation.sizes[self.layers.index(name)] > 1:
            return f"Layer {name!r} {verb} held at its floor, min_density={min_density:g}."
        group = "block" if isinstance(pattern, Block) else "channel" if pattern == "channel" else "weight"
        return (
            f"Layer {name!r} {verb} held at its floor of one {group}, which lets almost nothing through; "
            "set min_density, exclude the layer or choose another allocation."
        )

    @cached_property
    def _forecast(self) -> Forecast:
        if not len(self.cuts):
            return Forecast(np.zeros(0, np.int64), set())
        return self._selector.forecast(self._sparsities, self._targets == self._final_target)

    def _shortfall_warnings(self, *, notable_only: bool) -> list[str]:
        schedule = self.pruning.schedule
        forecast = self._forecast
        alive = int(forecast.alive[-1]) if len(forecast.alive) else self._start_alive
        sparsity = 1 - alive / self.weight_count
        reached, target = distinct_percentages(sparsity, schedule.final_sparsity, 2)
        reached = f"about {reached}" if forecast.uncertainty else reached
        missed = alive - self._final_target
        if schedule.end_step > self.total_steps:
            ending = f": sparsity will reach {reached}, not {target}" if missed > 0 else ""
            return [
                f"The run ends at step {self.total_steps}, before the schedule does (step {schedule.end_step}){ending}."
            ]
        pattern = self.pruning.pattern
        is_rounding = not forecast.floored and (pattern == "channel" or isinstance(pattern, Block))
        notable = _NOTABLE_CHANNEL_SHORTFALL if is_rounding and pattern == "channel" else _NOTABLE_SHORTFALL
        is_small = missed <= notable * self.weight_count
        is_invisible = f"{sparsity:.2%}" == f"{schedule.final_sparsity:.2%}" and missed <= 0.01 * alive
        if missed <= 0 or is_invisible or (is_small and notable_only):
            return []
        if is_small and is_rounding:
            groups = "channels" if pattern == "channel" else "blocks"
            return [
                f"Sparsity will reach {reached}, a little under the target of {target}, since only whole {groups} go."
            ]
        if self._final_target < self._floors.sum() and (forecast.floored or self.pruning.pattern == "unstructured"):
            cause = f"the layers' floors (min_density={self.pruning.min_density:g}, and at least one weight)"
        else:
            multiple = f" at multiple_of={self.pruning.multiple_of}" if self.pruning.multiple_of > 1 else ""
            cause = f"pattern {self.pruning.pattern!r}{multiple}{' and the floors' if forecast.floored else ''}"
        return [
            f"The target of {target} is unreachable with {cause}: "
            f"sparsity will reach {reached}, with {missed:,} more weight{'' if missed == 1 else 's'} alive."
        ]

    def start_warnings(self) -> list[str]:
        """The warnings before training: of a sparsity that the run will not reach, or a layer left too narrow."""
        return self._shortfall_warnings(notable_only=True) + self._bottleneck_warnings() + self._regrowth_warnings()

    def _regrowth_warnings(self) -> list[str]:
        return self.regrowth.warnings() if self.regrowth else []

    def _bottleneck_warnings(self) -> list[str]:
        estimated = self._forecast.uncertainty is not None
        return [
            bottleneck.warning(self.pruning.allocation, estimated=estimated)
            for bottleneck in self._forecast.bottlenecks
        ]

    def preview(self) -> Preview:
        forecast = self._forecast
        pattern = self.pruning.pattern
        warnings = (
            self._shortfall_warnings(notable_only=False) + self._bottleneck_warnings() + self._regrowth_warnings()
        )
        if len(self.cuts) and self.cuts[-1] == self.total_steps:
            warnings.append(
                f"The last cut is at the run's end (step {self.total_steps}): no steps are left to recover."
            )
        warnings += [self._floor_warning(self.layers[layer], "will be") for layer in sorted(forecast.floored)]
        if isinstance(self._selector, NMSelector) and isinstance(pattern, NM) and not warnings:
            complete = self.pruning.schedule.final_sparsity >= 1 - pattern.keep / pattern.of
            if complete and forecast.alive[-1] > self._selector.at_pattern.sum():
                warnings.append(
                    f"Some groups will not reach {pattern!r}, because weights pruned before the run count toward "
                    "the target; raise final_sparsity to complete the pattern."
                )
        if forecast.uncertainty:
            warnings.append(f"These counts are estimates, as they cannot be known beforehand: {forecast.uncertainty}.")
        preview = make_preview(self.cuts, forecast.alive, self.weight_count, self._start_alive, warnings)
        return dataclasses.replace(preview, _regrowth=self.regrowth.describe() if self.regrowth else None)
