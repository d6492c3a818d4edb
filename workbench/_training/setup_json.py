"""A setup as JSON and arrays: what a run's file holds of its experiment, and what tells one from another."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from workbench._checks import whole_number
from workbench._data.dataset import Dataset, fingerprint_of
from workbench._data.targets import CLASSIFICATION, REGRESSION, classes_to_json
from workbench._data.unloaded import UnloadedData
from workbench._files import container
from workbench._files.arrays import params_from_arrays, params_to_arrays
from workbench._files.container import Arrays
from workbench._files.network import Description
from workbench._files.values import from_json, pruning_from_json, pruning_to_json, to_json
from workbench._graph.parameters import checked_parameters
from workbench._pruning.criteria import MissingCriterion
from workbench._training.experiment_setup import Setup
from workbench._training.network import Network
from workbench._training.optimizers import Optimizer
from workbench._training.steps import Steps


def description_of(setup: Setup) -> Description:
    return Description(setup.graph, setup.data.classes, setup.data.encoder)


def setup_to_json(setup: Setup) -> tuple[dict[str, Any], Arrays]:
    """The arrays are those of the network that it starts from, if any."""
    saved = description_of(setup).to_json() | {
        "from_network": isinstance(setup.model, Network),
        "data": {"train_size": setup.train_size, "fingerprint": fingerprint_of(setup.data)},
        "steps": to_json(setup.steps),
        "optimizer": to_json(setup.optimizer),
        "pruning": pruning_to_json(setup.pruning),
        "seed": setup.seed,
    }
    if not isinstance(setup.model, Network):
        return saved, {}
    return saved, params_to_arrays(setup.graph, checked_parameters(setup.graph, setup.model.params), "start")


def setup_from_json(saved: Any, arrays: Arrays, description: Description) -> Setup:
    """Without its data or a user's criterion, which `reunited` adds."""
    (graph, classes, encoder), steps = description, from_json(saved["steps"], Steps)
    train_size = whole_number("train_size", saved["data"]["train_size"], minimum=steps.batch_size)
    data: Any = UnloadedData(graph.input_shape, classes, encoder, train_size, str(saved["data"]["fingerprint"]))
    model: Any = Network(graph, params_from_arrays(graph, arrays, "start")) if saved["from_network"] else graph.source
    optimizer, pruning = from_json(saved["optimizer"], Optimizer), pruning_from_json(saved["pruning"])
    return Setup(model, data, steps, optimizer, pruning, saved["seed"]).checked()


def reunited(setup: Setup, data: Dataset | None, criterion: Callable[..., Any] | None) -> Setup:
    if criterion is not None:
        if not callable(criterion):
            raise TypeError(f"criterion ({criterion!r}) must be the function that the run was pruned with")
        if setup.pruning is None or not isinstance(setup.pruning.criterion, MissingCriterion):
            raise ValueError(
                f"criterion ({criterion!r}) must be left out: the run was not pruned with a user's function"
            )
        setup = replace(setup, pruning=setup.pruning.replace(criterion=criterion))
    if data is None:
        return setup
    if not isinstance(data, Dataset):
        raise TypeError(f"data ({data!r:.60}) must be the Dataset that the run was trained on, or None")
    if difference := _difference(setup, replace(setup, data=data)):
        raise ValueError(f"data must be what the run was trained on, but is different: {difference}")
    return replace(setup, data=data)


def _difference(saved: Setup, given: Setup) -> str | None:
    both = saved.data, given.data
    for what, then, now in (
        ("the shape of a sample", *(it.input_shape for it in both)),
        ("the task", *(REGRESSION if it.classes is None else CLASSIFICATION for it in both)),
        ("the list of classes", *(classes_to_json(it.classes) for it in both)),
        ("the number of training samples", saved.train_size, given.train_size),
    ):
        if then != now:
            return f"{what} is {now!r:.80}, and was {then!r:.80}"
    if fingerprint_of(saved.data) != fingerprint_of(given.data):
        return "its values, their order or the validation split have changed"
    return None


def setup_key(setup: Setup) -> str | None:
    """A digest of everything that decides a run's result; None with a user's criterion, whose code could change."""
    if setup.pruning is not None and not isinstance(setup.pruning.criterion, str):
        return None
    # Folders of runs are named by it, so it must not follow the files' version.
    return hashlib.sha256(container.serialized("experiment", *setup_to_json(setup), version=1)).hexdigest()
