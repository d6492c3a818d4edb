"""Turns a few free choices into a design that fills the budget, by the footprints of stand-ins that never train."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from workbench._engines.protocol import State
from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._graph.store import Buffer, Doubles, Marks, Params
from workbench._network.budget import load, usage_of
from workbench._network.network import for_data
from workbench._ops.linear import Dense
from workbench._pruning.pruner import Pruner
from workbench._pruning.pruning import Pruning
from workbench._pruning.schedules import OneShot
from workbench._runs.experiment import Experiment, setup_of
from workbench._studies.shrink.widths import Widths
from workbench._training.graph_setup import GraphSetup

_T = TypeVar("_T")
Limits = Mapping[str, float]

_HALVINGS = 11
_FULL_ENOUGH = 0.97
_DENSE_FROM = {True: 0.28, False: 0.48}
"""By whether it is a Dense layer: the density from which the C gains nothing from its zeros."""
_FEWEST_WEIGHTS_A_CHANNEL = 2
_INSTRUCTIONS_AN_OUTPUT = 12
_MOST_OVERHEAD = 0.7
_BARELY_WIDER = 1.4


class Design(NamedTuple):
    widths: tuple[int, ...]
    pruning: Pruning | None = None
    """With a schedule of one step."""


def without_ram(limits: Limits) -> Limits:
    """Those that are sums over the layers, and that single weights bear on."""
    return {name: limit for name, limit in limits.items() if name != "ram_bytes"}


def _highest(fitting: Callable[[float], _T | None], low: float, high: float) -> _T | None:
    """What `fitting` gives at the highest point where it gives anything."""
    if (best := fitting(high)) is not None or (best := fitting(low)) is None:
        return best
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        if (found := fitting(middle)) is None:
            high = middle
        else:
            low = middle
            best = found
    return best


def _spread(mask: Marks, count: int, rng: np.random.Generator) -> Marks:
    """That many of the live weights. They reach as many channels as they can, as that costs the most."""
    scores = rng.random(mask.shape, np.float32)
    each = np.arange(max(len(mask), min(mask.shape[-1], count)))
    scores.reshape(len(mask), -1, mask.shape[-1])[each % len(mask), 0, each % mask.shape[-1]] += 1
    thinner = np.zeros(mask.size, bool)
    thinner[np.argpartition(-(scores * mask).ravel(), count - 1)[:count]] = True
    return thinner.reshape(mask.shape) & mask


class _Cut:
    """What a `Pruner` asks of a session, for a cut by magnitude."""

    def __init__(self, graph: Graph, params: Params) -> None:
        self._stores = {node.name: params[node.name] for node in graph.weighted}

    def weights(self) -> dict[str, Any]:
        return {name: (store[Buffer.WEIGHTS], store[Buffer.MASK]) for name, store in self._stores.items()}

    def probe(self, step: int, batch: Any) -> Any:
        raise NotImplementedError

    dense_gradients = probe


class BudgetFitter:
    """`options` holds what the user's own pruning excludes, and its floor.

    A footprint also counts the encoder, the class names and the targets' scales, and those come from the `original`.
    """

    def __init__(self, widths: Widths, limits: Limits, options: Pruning, original: Experiment) -> None:
        setup = setup_of(original)
        assert isinstance(setup, GraphSetup)
        self._setup = setup
        self._widths = widths
        self._limits = limits
        self._options = options
        self._frozen = setup.frozen
        self._usages: dict[Design, dict[str, int]] = {}
        self.original_usage = self.usage(Design(widths.full))
        self._binding = {name: limit for name, limit in limits.items() if self.original_usage[name] > limit}

    def _stand_in(self, widths: Sequence[int]) -> tuple[Graph, Params]:
        """With weights of the sizes that training leaves, none of which rounds to 0."""
        graph, params = self._widths.narrowed(widths)
        rng = np.random.default_rng(0)
        for node in graph.weighted:
            store = params[node.name]
            sizes = 0.1 + np.abs(rng.standard_normal(store[Buffer.MASK].shape, np.float32))
            store[Buffer.WEIGHTS] = sizes * store[Buffer.MASK]
        return graph, params

    def _pruner(self, graph: Graph, params: Params, pruning: Pruning) -> Pruner:
        masks = {node.name: params[node.name][Buffer.MASK] for node in graph.weighted}
        return Pruner(pruning, graph, masks, total_steps=1, seed=0, frozen=self._frozen)

    def usage(self, design: Design) -> dict[str, int]:
        if design not in self._usages:
            graph, params = self._stand_in(design.widths)
            if design.pruning is not None:
                edit = self._pruner(graph, params, design.pruning).edit(_Cut(graph, params), 0, np.empty(0, np.int64))
                rng = np.random.default_rng(0)
                state = State(params)
                if design.pruning.pattern == "channel":
                    state.apply(edit)
                else:
                    for name, mask in edit.masks.items():
                        params[name][Buffer.MASK] = _spread(params[name][Buffer.MASK], int(mask.sum()), rng)
            network = for_data(graph, params, self._setup.data)
            network.encoder = self._setup.encoder
            self._usages[design] = usage_of(network)
        return self._usages[design]

    def _if_within(self, design: Design, limits: Limits) -> Design | None:
        return design if load(self.usage(design), limits) <= 1 else None

    def _prunable(self, graph: Graph) -> list[Node]:
        return [it for it in graph.weighted if it.name not in self._frozen and it.name not in self._options.exclude]

    @property
    def smallest_designs(self) -> list[Design]:
        """The smallest dense design, and then the smallest sparse one if there is any."""
        dense = Design((1,) * len(self._widths.full))
        return [dense, dense._replace(pruning=self._options.replace(schedule=OneShot(0, 1.0)))][: 1 + self.can_thin]

    @property
    def can_thin(self) -> bool:
        return bool(self._prunable(self._widths.graph))

    @property
    def gains_from_sparsity(self) -> bool:
        """Single weights do not shrink the arena."""
        return self.can_thin and bool(without_ram(self._binding))

    def _price(self, node: Node) -> float:
        """Roughly, the share of the binding limits that a layer's weights take."""
        multiplies = node.weight_count * node.weight_uses
        work = multiplies + _INSTRUCTIONS_AN_OUTPUT * math.prod(node.output_shape)
        costs = {"flash_bytes": node.weight_count, "instructions": work, "multiplies": multiplies}
        return sum(costs.get(name, 0) / limit for name, limit in self._binding.items())

    def _family_prices(self) -> Doubles:
        ram = self._binding.get("ram_bytes", math.inf)
        prices = [
            math.fsum(map(self._price, {*it.makers, *it.readers}))
            + max(math.prod(n.output_shape) for n in it.makers) / ram
            for it in self._widths.families
        ]
        return np.maximum(prices, 1e-9)

    def dense(self, thrift: float, leanings: Sequence[float], limits: Limits | None = None) -> Design | None:
        """Widths in proportion to the original's, times the `leanings`, over their prices to the power `thrift`."""
        limits = limits or self._limits
        full = np.array(self._widths.full, np.int64)
        prices = self._family_prices()
        shares = np.array(leanings) * prices**-thrift
        shares /= shares.min(initial=math.inf)

        def scaled(log_scale: float) -> Design | None:
            widths = np.clip(np.rint(full * shares * math.exp(log_scale)), 1, full).astype(int)
            return self._if_within(Design(tuple(widths.tolist())), limits)

        design = _highest(scaled, -math.log((full * shares).max(initial=1)), 0.0)
        for family in np.argsort(prices, kind="stable").tolist():  # Whole channels leave some of the budget over.
            if design is not None and load(self.usage(design), without_ram(limits)) < _FULL_ENOUGH:
                design = self._widened(design, family, limits)
        return design

    def _widened(self, design: Design, family: int, limits: Limits) -> Design:
        before = design.widths[:family]
        after = design.widths[family + 1 :]

        def with_width(width: float) -> Design | None:
            return self._if_within(Design((*before, round(width), *after)), limits)

        return _highest(with_width, design.widths[family], self._widths.full[family]) or design

    def _wider(self, thrift: float, leanings: Sequence[float], times: float, *, with_ram: bool) -> tuple[int, ...]:
        limits = {name: it * (times if with_ram or name != "ram_bytes" else 1) for name, it in self._limits.items()}
        return (self.dense(thrift, leanings, limits) or self.smallest_designs[0]).widths

    def sparse(self, thrift: float, leanings: Sequence[float], times: float, tilt: float) -> Design | None:
        """Dense, it would take `times` the budget. Its densities go as its layers' prices to the power -`tilt`."""
        while True:
            widths = self._wider(thrift, leanings, times, with_ram=False)
            may_starve = max(widths, default=1) == 1 or times < 1e-3
            design = self.thinned(widths, tilt, may_starve=may_starve)
            if may_starve or (design is not None and (times < _BARELY_WIDER or self._leaves_room(widths))):
                return design
            times *= 0.75 if times > _BARELY_WIDER else 0.5

    def _leaves_room(self, widths: tuple[int, ...]) -> bool:
        """For weights. A convolution's channel costs instructions even with none, and too many leave nothing."""
        layers = self._prunable(self._widths.narrowed(widths)[0])
        rows = {it.name: it.output_shape[-1] / it.weight_count for it in layers}
        sparsity = 1 - sum(it.output_shape[-1] for it in layers) / sum(it.weight_count for it in layers)
        bare = Design(widths, self._options.replace(schedule=OneShot(0, sparsity), allocation=rows, min_density=0))
        return load(self.usage(bare), without_ram(self._limits)) < _MOST_OVERHEAD

    def thinned(
        self, widths: tuple[int, ...], tilt: float, correction: float = 1.0, *, may_starve: bool = False
    ) -> Design | None:
        """`correction` scales the limits that single weights bear on."""
        layers = self._prunable(self._widths.narrowed(widths)[0])
        sizes = np.array([it.weight_count for it in layers])
        shares = np.array([self._price(it) ** -tilt for it in layers])
        fewest = np.array([1 if may_starve else _FEWEST_WEIGHTS_A_CHANNEL * it.output_shape[-1] for it in layers])
        least = np.maximum(fewest / sizes, self._options.min_density)
        limits = {name: it * (1 if name == "ram_bytes" else correction) for name, it in self._limits.items()}

        def at(log_scale: float) -> Design | None:
            densities = np.maximum(shares / shares.min() * math.exp(log_scale), least)
            thin = {
                node.name: float(f"{density:.3g}")
                for node, density in zip(layers, densities, strict=True)
                if density < _DENSE_FROM[isinstance(node.op, Dense)] or (density < 1 and "multiplies" in self._binding)
            }
            if not thin:
                return self._if_within(Design(widths), self._limits)
            weights = {node.name: node.weight_count for node in layers if node.name in thin}
            sparsity = 1 - sum(weights[name] * it for name, it in thin.items()) / sum(weights.values())
            exclude = [*self._options.exclude, *(node.name for node in layers if node.name not in thin)]
            pruning = self._options.replace(schedule=OneShot(0, round(sparsity, 5)), allocation=thin, exclude=exclude)
            return self._if_within(Design(widths, pruning), limits)

        return _highest(at, -math.log((sizes * shares / shares.min()).max()), 0.0)

    def by_channel(self, thrift: float, leanings: Sequence[float], times: float) -> Design | None:
        """A model that takes `times` the budget, and loses channels as it trains."""
        widths = self._wider(thrift, leanings, times, with_ram=True)
        # A global cut spares convolutions, where the instructions and the RAM go.
        allocation = "global" if self._binding.keys() == {"flash_bytes"} else "uniform"

        def at(log_density: float) -> Design | None:
            schedule = OneShot(0, round(1 - math.exp(log_density), 4))
            pruning = self._options.replace(schedule=schedule, pattern="channel", allocation=allocation)
            return self._if_within(Design(widths, pruning), self._limits)

        try:
            design = _highest(at, -math.log(100 * times), 0.0)
        except ValueError:  # No channel can go.
            return None
        return design if design and design.pruning and design.pruning.schedule.final_sparsity else None
