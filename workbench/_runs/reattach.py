"""Gives a loaded run what its file does not hold: the data and the user's code. Each is checked against the file."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from workbench._data.dataset import Dataset, fingerprint_of, is_split_by_groups, samples_of, spec_of
from workbench._data.matching import data_for_network
from workbench._data.targets import classes_to_json
from workbench._data.variants import with_spec
from workbench._engines.torch.module_info import ModuleInfo, same_outputs
from workbench._files.migrations import SPLIT_ADVICE
from workbench._network.metrics import MetricsLike, checked_metrics, functions_in
from workbench._pruning.criteria import MissingCriterion
from workbench._training.backends.module import ModuleBackend
from workbench._training.backends.module_trials import LAST_LAYER
from workbench._training.setup import Setup
from workbench._training.torch_model import TorchModel, findings_of, model_of, module_info_of


def with_data_and_criterion(setup: Setup, data: Dataset | None, criterion: Callable[..., Any] | None) -> Setup:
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
    data = _read_as_saved(data, setup)
    if difference := _data_difference(setup, replace(setup, data=data)):
        advice = f". {SPLIT_ADVICE}" if is_split_by_groups(data) else ""
        raise ValueError(f"data must be what the run was trained on, but is different: {difference}{advice}")
    return replace(setup, data=data)


def with_metric_functions(setup: Setup, metrics: MetricsLike) -> Setup:
    """The setup with the user's own metrics, of which a file holds only the names."""
    given = functions_in(checked_metrics(metrics, setup.spec))
    missing = functions_in(setup.metrics)
    if unknown := [name for name in given if name not in missing]:
        raise ValueError(f"metrics names {unknown[0]!r}, but the run's own functions were named {list(missing)}")
    return replace(setup, metrics={**setup.metrics, **given}) if isinstance(setup.metrics, Mapping) else setup


def _read_as_saved(data: Dataset, saved: Setup) -> Dataset:
    """The data with the run's own encoding and scale of targets, which need not be those that it has by default."""
    with contextlib.suppress(ValueError):  # Then it is another table, and the caller says how it differs.
        data = data_for_network(data, saved.spec, saved.data.encoder)
    now = spec_of(data)
    then = saved.spec
    is_alike = (now.task, now.columns) == (then.task, then.columns)
    is_alike &= classes_to_json(now.classes) == classes_to_json(then.classes)
    if not is_alike or (then.scaling and samples_of(data)[0].targets.shape[-1] != len(then.scaling.mean)):
        return data
    observed = {name: value for name in ("positive", "byte_inputs") if (value := getattr(then, name)) is not None}
    return with_spec(data, replace(now, scaling=then.scaling, scales_by_default=False, **observed))


def _data_difference(saved: Setup, given: Setup) -> str | None:
    """The first way in which the given data differs from the run's, in words."""
    both = saved.data, given.data
    for what, then, now in (
        ("the shape of a sample", *(it.input_shape for it in both)),
        ("the task", *(spec_of(it).task for it in both)),
        ("the list of classes", *(classes_to_json(it.classes) for it in both)),
        ("the list of targets", *(spec_of(it).columns for it in both)),
        ("the number of training samples", saved.train_size, given.train_size),
    ):
        if then != now:
            return f"{what} is {now!r:.80}, and was {then!r:.80}"
    if fingerprint_of(saved.data) != fingerprint_of(given.data):
        return "its values, their order or the validation split have changed"
    return None


def with_model(setup: Setup, model: object) -> Setup:
    """The setup with the user's module, but with the run's starting weights, so that branches start where it did."""
    if model is None:
        return setup
    if not isinstance(model, TorchModel):
        raise TypeError(f"model ({model!r:.60}) must be a wb.interop.TorchModel(module), or None")
    backend = setup.backend
    if not isinstance(backend, ModuleBackend):
        raise ValueError(f"model ({model!r}) must be left out: the run is not of a TorchModel, and its file holds all")
    given = module_info_of(model)
    saved = backend.info
    if difference := _module_difference(saved, given):
        raise _other_model(saved, difference)
    if given.start != saved.start:
        model = model_of(replace(given, start=saved.start), findings_of(setup.model))
    if (layer := backend.last_layer) is not None:
        findings_of(model).setdefault(LAST_LAYER, layer)
    saved_outputs = backend.initial_outputs
    if setup.has_data and saved_outputs is not None:
        outputs = replace(backend, model=model).initial_outputs
        if outputs is not None and not same_outputs(saved_outputs, outputs):
            raise _other_model(saved, "with the same tensors, its forward gives other outputs")
    return replace(setup, model=model)


def _module_difference(saved: ModuleInfo, given: ModuleInfo) -> str | None:
    """The first way in which a module's tensors or options differ from the saved ones, in words."""
    if given.module is None:
        return "it comes from a run that was loaded without its model"
    if difference := given.outline.difference_from(saved.outline):
        return difference
    for name in ("channels_first", "input_dtype"):
        if getattr(given, name) != getattr(saved, name):
            return f"{name} is {getattr(given, name)}, and was {getattr(saved, name)}"
    return None


def _other_model(saved: ModuleInfo, difference: str) -> ValueError:
    return ValueError(f"model must be the {saved.outline.class_name} that the run trained, but {difference}")
