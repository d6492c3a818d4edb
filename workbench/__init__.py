"""Prune neural networks in a notebook, on kernels in which a pruned weight costs nothing."""

import importlib
from typing import TYPE_CHECKING, Any

_HOMES = {
    "Dataset": "workbench._data.dataset",
    "set_threads": "workbench._kernels.threads",
    "Buffer": "workbench._model.store",
    "ParamStore": "workbench._model.store",
    "load_network": "workbench._network.file",
    "Network": "workbench._network.network",
    "NM": "workbench._pruning.patterns",
    "Block": "workbench._pruning.patterns",
    "Pruning": "workbench._pruning.pruning",
    "Cubic": "workbench._pruning.schedules",
    "Iterative": "workbench._pruning.schedules",
    "Linear": "workbench._pruning.schedules",
    "OneShot": "workbench._pruning.schedules",
    "Piecewise": "workbench._pruning.schedules",
    "Polynomial": "workbench._pruning.schedules",
    "Schedule": "workbench._pruning.schedules",
    "frontier": "workbench._studies.frontier",
    "search": "workbench._studies.search",
    "Sweep": "workbench._studies.sweep",
    "sweep": "workbench._studies.sweep",
    "DivergedError": "workbench._training.errors",
    "Experiment": "workbench._training.experiment",
    "load_run": "workbench._training.file",
    "BatchReport": "workbench._training.reports",
    "SuperbatchReport": "workbench._training.reports",
    "Run": "workbench._training.run",
    "Steps": "workbench._training.steps",
    "plot_runs": "workbench._views.figures",
    "Inspector": "workbench._views.inspector",
    "set_palette": "workbench._views.terminal",
    "Tuner": "workbench._views.tuner.tuner",
}


def __getattr__(name: str) -> Any:
    if name in ("datasets", "interop", "nn", "optim"):
        return importlib.import_module(f"workbench.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'workbench' has no attribute {name!r}")


__all__ = [*_HOMES, "datasets", "interop", "nn", "optim"]


def __dir__() -> list[str]:
    return __all__
