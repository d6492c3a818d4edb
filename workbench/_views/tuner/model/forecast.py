"""What the controls' settings would take on a device, before they have trained."""

import math
from dataclasses import replace
from functools import lru_cache

import numpy as np

from workbench._device.target import Target
from workbench._pruning.pruning import Pruning
from workbench._pruning.schedules import OneShot
from workbench._runs.experiment import Experiment, setup_of
from workbench._training.frozen_session import FrozenSession
from workbench._training.setup import Setup
from workbench._views.tuner.model.objective import device_costs
from workbench._views.tuner.model.run_list import RunList


def _options(pruning: Pruning) -> Pruning:
    """The pruning without its schedule and its regrowth."""
    return pruning.replace(schedule=OneShot(0, 0), regrow=None)


def _log_compression(sparsity: float) -> float:
    return -math.log10(max(1 - sparsity, 1e-9))


class Forecast:
    """Estimates costs from the footprint of the starting weights, pruned in one step.

    The estimate is corrected by how far it was off for the most similar run that has trained.
    """

    def __init__(self, experiment: Experiment, runs: RunList, target: Target, bits: int | None) -> None:
        setup = setup_of(experiment)
        self._runs = runs
        self._after_cut = lru_cache(64)(lambda pruning: _costs_after_cut(setup, pruning, target, bits))

    def costs(self, pruning: Pruning, sparsity: float) -> dict[str, float]:
        """The multiplies and the footprint that a pruning should give."""
        # By magnitude, a sudden cut of untrained weights would empty whole layers, as no real run does.
        options = _options(pruning).replace(criterion="random" if pruning.criterion == "random" else "lamp")
        estimate = self._after_cut(options.replace(schedule=OneShot(0, sparsity)))
        runs = (entry for entry in self._runs.entries if entry.metrics and not entry.is_fitted)
        similar = [run.metrics for run in runs if run.pruning and _options(run.pruning) == _options(pruning)]

        def distance(metrics: dict[str, float]) -> float:
            return abs(_log_compression(metrics["sparsity"]) - _log_compression(sparsity))

        nearest = min(similar, key=distance, default=None)
        if nearest is None:
            return estimate
        nearest_estimate = self._after_cut(options.replace(schedule=OneShot(0, nearest["sparsity"])))
        weight = max(0.0, 1 - distance(nearest))
        return {
            name: cost
            * (nearest[name] / nearest_estimate[name] if nearest[name] and nearest_estimate[name] else 1) ** weight
            for name, cost in estimate.items()
        }


def _costs_after_cut(setup: Setup, pruning: Pruning, target: Target, bits: int | None) -> dict[str, float]:
    params = setup.backend.initial_state().params
    setup = replace(setup, pruning=pruning)
    assert setup.pruner is not None
    edit = setup.pruner.edit(FrozenSession(setup, params), 0, np.empty(0, np.int64))
    costs = setup.backend.costs(setup.edited(params, edit))
    assert costs is not None
    return device_costs(costs, target, bits)
