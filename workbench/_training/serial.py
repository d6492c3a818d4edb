"""An experiment as JSON and arrays: what a run's file holds of it, and what tells one experiment from another."""

import hashlib
from collections.abc import Callable
from typing import Any, cast

from numpy.typing import NDArray

from workbench._checks import whole_number
from workbench._data.dataset import Dataset
from workbench._files import container
from workbench._files.arrays import params_from_arrays, params_to_arrays
from workbench._files.container import Arrays
from workbench._files.network import description_to_json
from workbench._files.values import value_from_json, value_to_json
from workbench._graph.graph import Graph
from workbench._graph.parameters import checked_parameters
from workbench._ops.containers import Sequential
from workbench._pruning.serial import pruning_from_json, pruning_to_json
from workbench._training.absent import AbsentData
from workbench._training.experiment import Experiment
from workbench._training.network import Network
from workbench._training.optimizers import SGD, AdaGrad, AdamW, Cosine, RMSProp, StepDecay
from workbench._training.steps import Steps

_SETTINGS = {kind.__name__: kind for kind in (Steps, SGD, AdamW, RMSProp, AdaGrad, Cosine, StepDecay)}


def experiment_to_json(experiment: Experiment) -> tuple[dict[str, Any], Arrays]:
    """The arrays are those of the network that it starts from, if any."""
    model, graph, data = experiment.model, experiment._graph, experiment.data
    saved = description_to_json(graph, data.classes, data.encoder) | {
        "from_network": isinstance(model, Network),
        "data": {"train_size": experiment._train_size, "fingerprint": data._fingerprint},
        "steps": value_to_json(experiment.steps, _SETTINGS),
        "optimizer": value_to_json(experiment.optimizer, _SETTINGS),
        "pruning": pruning_to_json(experiment.pruning),
        "seed": experiment.seed,
    }
    if not isinstance(model, Network):
        return saved, {}
    return saved, params_to_arrays(graph, checked_parameters(graph, model.params), "start")


def experiment_from_json(
    saved: Any, arrays: Arrays, graph: Graph, classes: NDArray[Any] | None, encoder: Any
) -> Experiment:
    """Given what `description_from_json` made of it. Without its data or a user's criterion, which `reunited` adds."""
    steps = value_from_json(saved["steps"], _SETTINGS)
    train_size = whole_number("train_size", saved["data"]["train_size"], minimum=steps.batch_size)
    data = AbsentData(graph.input_shape, classes, encoder, train_size, str(saved["data"]["fingerprint"]))
    return Experiment(
        Network(graph, params_from_arrays(graph, arrays, "start"))
        if saved["from_network"]
        else cast(Sequential, graph.source),
        cast(Dataset, data),
        steps=steps,
        optimizer=value_from_json(saved["optimizer"], _SETTINGS),
        pruning=pruning_from_json(saved["pruning"]),
        seed=saved["seed"],
    )


def reunited(experiment: Experiment, data: Dataset | None, criterion: Callable[..., Any] | None) -> Experiment:
    changes: dict[str, Any] = {}
    if criterion is not None:
        changes["pruning"] = pruning_from_json(pruning_to_json(experiment.pruning), criterion)
    if data is not None:
        if not isinstance(data, Dataset):
            raise TypeError(f"data ({data!r:.60}) must be the Dataset that the run was trained on, or None")
        if difference := _difference(experiment, data):
            raise ValueError(f"data must be what the run was trained on, but is different: {difference}")
        changes["data"] = data
    return experiment.replace(**changes) if changes else experiment


def _difference(experiment: Experiment, data: Dataset) -> str | None:
    saved = experiment.data
    for what, then, now in (
        ("the shape of a sample", saved.input_shape, tuple(data.input_shape)),
        ("the task", saved._task, data._task),
        ("the list of classes", *(None if it.classes is None else it.classes.tolist() for it in (saved, data))),
        ("the number of training samples", experiment._train_size, len(data._train_samples)),
    ):
        if then != now:
            return f"{what} is {now!r:.80}, and was {then!r:.80}"
    if saved._fingerprint != data._fingerprint:
        return "its values, their order or the validation split have changed"
    return None


def experiment_key(experiment: Experiment) -> str | None:
    """A digest of everything that decides a run's result; None with a user's criterion, whose code could change."""
    if experiment.pruning is not None and not isinstance(experiment.pruning.criterion, str):
        return None
    # Folders of runs are named by it, so it must not follow the files' version.
    return hashlib.sha256(container.serialized("experiment", *experiment_to_json(experiment), version=1)).hexdigest()
