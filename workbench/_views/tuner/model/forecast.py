"""What the controls' settings would take on a device, before they have trained."""

import math
from dataclasses import replace
from functools import lru_cache

import numpy as np

from workbench._pruning.pruning import Pruning
from workbench._pruning.schedules import OneShot
from workbench._runs.experiment import Experiment, setup_of
from workbench._training.frozen_session import FrozenSession
from workbench._training.setup import Setup
from workbench._views.tuner.model.run_list import RunList


def _options(pruning: Pruning) -> Pruning:
    return pruning.replace(schedule=OneShot(0, 0), regrow=None)


def _nines(sparsity: float) -> float:
    return -math.log10(max(1 - sparsity, 1e-9))


class Forecast:
    """It cuts the starting weights at once, and corrects that by how far it was off for the most similar run."""

    def __init__(self, experiment: Experiment, runs: RunList) -> None:
        setup = setup_of(experiment)
        self._runs = runs
        self._after_cut = lru_cache(64)(lambda pruning: _costs_after_cut(setup, pruning))

    def costs(self, pruning: Pruning, sparsity: float) -> dict[str, float]:
        """Exact for settings that have trained."""
        if (trained := self._runs.find(pruning)) is not None and trained.figures:
            return trained.figures
        # By magnitude, a sudden cut of untrained weights would empty whole layers, as no real run does.
        options = _options(pruning).replace(criterion="random" if pruning.criterion == "random" else "lamp")
        guess = self._after_cut(options.replace(schedule=OneShot(0, sparsity)))
        runs = (it for it in self._runs.entries if it.figures and not it.is_fitted)
        similar = [it.figures for it in runs if it.pruning and _options(it.pruning) == _options(pruning)]
        nearest = min(similar, key=lambda it: abs(_nines(it["sparsity"]) - _nines(sparsity)), default=None)
        if nearest is None:
            return guess
        its_guess = self._after_cut(options.replace(schedule=OneShot(0, nearest["sparsity"])))
        trust = max(0.0, 1 - abs(_nines(nearest["sparsity"]) - _nines(sparsity)))
        return {name: cost * (max(nearest[name], 1) / max(its_guess[name], 1)) ** trust for name, cost in guess.items()}


def _costs_after_cut(setup: Setup, pruning: Pruning) -> dict[str, float]:
    setup, params = replace(setup, pruning=pruning), setup.backend.initial_state().params
    assert setup.pruner is not None
    costs = setup.backend.costs(
        setup.edited(params, setup.pruner.edit(FrozenSession(setup, params), 0, np.empty(0, np.int64)))
    )
    assert costs is not None
    return {"multiplies": sum(costs.multiplies.values()), **costs.footprint}
