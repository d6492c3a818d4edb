"""What a Tuner's runs are judged by: a score, and perhaps a device's budget."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from workbench._device.budget import Budget, cost_types, limits_of, load
from workbench._device.target import Target, checked_target
from workbench._network.network import with_target
from workbench._runs.experiment import Experiment, setup_of
from workbench._studies.plan import checked_score, score_columns
from workbench._studies.shrink.search import default_metric
from workbench._training.backends.base import Costs
from workbench._views.tuner.model.formatting import COST_TITLES


@dataclass(frozen=True)
class Objective:
    scores: tuple[str, ...]
    """The columns of a history that apply to the task."""
    metric: str | None
    """The score that the user chose. With a budget there always is one, so that the chart shows what a fit goes by."""
    budget: Budget | None
    target: Target
    """The processor of every figure."""
    costs: tuple[str, ...]
    """The names of the costs that are known for this model."""
    stated_target: Target | None = None
    """The target as the user gave it, in the budget or in the panel. It may leave the kernels open."""
    stated_metric: str | None = None
    bits: int | None = None
    """The width of the weights. None means what a network remembers, or else 8, and lets a fit choose."""

    @classmethod
    def of(cls, experiment: Experiment, budget: object, metric: object) -> Self:
        if not isinstance(budget, Budget | None):
            raise TypeError(f"budget ({budget!r:.60}) must be a Budget, such as Budget(flash_bytes=16_000), or None")
        setup = setup_of(experiment)
        target = checked_target(budget and budget.target, setup.target)
        known = setup.backend.costs(setup.backend.initial_state().params)
        costs: tuple[str, ...] = ()
        if known is not None:
            costs = tuple(cost_types(target)) if known.footprint(target) else ("multiplies",)
        if budget is not None and not limits_of(budget).keys() <= set(costs):
            why = "from_torch cannot read its module" if known is None else "it is too large for the C"
            raise ValueError(f"budget ({budget!r}) cannot be checked for this model, as {why}")
        classifies = experiment.data.classes is not None
        scores = tuple(name for name in score_columns([experiment]) if classifies or name != "val_accuracy")
        stated = None if metric is None else checked_score([experiment], "metric", metric)
        column = _metric(experiment, stated, budget)
        return cls(scores, column, budget, target, costs, budget.target if budget else None, stated)

    def on_device(
        self, experiment: Experiment, core: str, mhz: float | None, bits: int | None, limits: Mapping[str, float]
    ) -> Self:
        """This objective for another device. Raises ValueError for a clock rate or a limit that is out of range."""
        stated = (self.stated_target or Target()).replace(core=core, mhz=mhz)
        target = checked_target(stated, setup_of(experiment).target)
        options: dict[str, Any] = {**limits, "target": stated}
        budget = Budget(**options) if limits else None
        costs = tuple(cost_types(target)) if self.has_footprint else self.costs
        metric = _metric(experiment, self.stated_metric, budget)
        return replace(self, metric=metric, budget=budget, target=target, costs=costs, stated_target=stated, bits=bits)

    def target_for(self, experiment: Experiment) -> Target:
        """The target of one run. A fitted model keeps the kernels that it was found with, unless the budget says."""
        return checked_target(self.stated_target or self.target.replace(prefer=None), setup_of(experiment).target)

    @property
    def has_footprint(self) -> bool:
        return "flash_bytes" in self.costs

    @property
    def chart_metric(self) -> str:
        return self.metric or "val_loss"

    @property
    def comparison_metric(self) -> str:
        """The score by which a run is compared with the dense baseline."""
        return self.metric or ("val_accuracy" if "val_accuracy" in self.scores else "val_loss")

    @property
    def sort_columns(self) -> dict[str, str]:
        """The figures by which runs can be sorted, by their names in the menu."""
        costs = {title: name for name, title in COST_TITLES.items() if name in self.costs}
        scores = {name.removeprefix("val_"): name for name in (*self.scores, "sparsity")}
        return scores | {title: name for title, name in costs.items() if title not in scores}

    @property
    def limits(self) -> dict[str, float]:
        return {} if self.budget is None else limits_of(self.budget)

    def fits(self, metrics: Mapping[str, float]) -> bool:
        return bool(self.limits) and load({name: metrics.get(name, math.inf) for name in self.limits}, self.limits) <= 1


def _metric(experiment: Experiment, stated: str | None, budget: Budget | None) -> str | None:
    if stated is None and budget is not None:
        return checked_score([experiment], "metric", default_metric(experiment))
    return stated


def device_costs(costs: Costs, target: Target, bits: int | None) -> dict[str, float]:
    """A network's multiplies, and its footprint if it has one. Without `bits` it has those that it remembers."""
    built = costs if bits is None else costs._replace(network=with_target(costs.network, target, bits))
    return {"multiplies": sum(costs.multiplies.values()), **built.footprint(target)}
