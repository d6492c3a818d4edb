"""Prune a neural network until it fits a microcontroller, and export it as C.

Describe a model with the layers in `workbench.nn`, or import one with `workbench.interop`. Put the model and a
`Dataset` into an `Experiment`. Then call `shrink` to find the best model within a `Budget`, open a `Tuner` to prune by
hand in a notebook, or call `Experiment.run` to train once. `Network.quantize` converts a trained network to integers,
and `QuantizedNetwork.to_library` writes its C.
"""

import importlib
from typing import TYPE_CHECKING, Any

from workbench import datasets, nn, optim
from workbench._data.dataset import Dataset
from workbench._data.signals.log_mel import LogMel
from workbench._device.budget import Budget
from workbench._device.target import Target
from workbench._graph.store import Buffer, ParamStore
from workbench._kernels.runtime.threads import set_threads
from workbench._network.network import Network, load_network
from workbench._network.quantized import QuantizedNetwork
from workbench._pruning.pruning import NM, Block, Pruning
from workbench._pruning.regrowth import Regrow
from workbench._pruning.schedules import Cubic, Iterative, Linear, OneShot, Piecewise, Polynomial, Schedule
from workbench._runs.experiment import Experiment, Run, load_run
from workbench._studies.comparison import compare
from workbench._studies.search import search
from workbench._studies.sensitivity import sensitivity
from workbench._studies.shrink.search import shrink
from workbench._studies.sweep import Sweep, frontier, sweep
from workbench._training.loss import Loss
from workbench._training.one_shot import prune
from workbench._training.record import DivergedError
from workbench._training.reports import BatchReport, SuperbatchReport
from workbench._training.steps import Steps
from workbench._training.task import interrupted

if TYPE_CHECKING:
    from workbench import interop
    from workbench._progress.terminal import set_palette
    from workbench._views.figures import plot_runs
    from workbench._views.inspector import Inspector
    from workbench._views.tuner.tuner import Tuner

__all__ = [
    "NM",
    "BatchReport",
    "Block",
    "Budget",
    "Buffer",
    "Cubic",
    "Dataset",
    "DivergedError",
    "Experiment",
    "Inspector",
    "Iterative",
    "Linear",
    "LogMel",
    "Loss",
    "Network",
    "OneShot",
    "ParamStore",
    "Piecewise",
    "Polynomial",
    "Pruning",
    "QuantizedNetwork",
    "Regrow",
    "Run",
    "Schedule",
    "Steps",
    "SuperbatchReport",
    "Sweep",
    "Target",
    "Tuner",
    "compare",
    "datasets",
    "frontier",
    "interop",
    "interrupted",
    "load_network",
    "load_run",
    "nn",
    "optim",
    "plot_runs",
    "prune",
    "search",
    "sensitivity",
    "set_palette",
    "set_threads",
    "shrink",
    "sweep",
]

# Loaded on first use, so that importing the package loads no plotting or widget library.
_VIEWS = {
    "plot_runs": "workbench._views.figures",
    "Inspector": "workbench._views.inspector",
    "set_palette": "workbench._progress.terminal",
    "Tuner": "workbench._views.tuner.tuner",
}


def __getattr__(name: str) -> Any:
    if name == "interop":
        return importlib.import_module("workbench.interop")
    if name in _VIEWS:
        return getattr(importlib.import_module(_VIEWS[name]), name)
    raise AttributeError(f"module 'workbench' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
