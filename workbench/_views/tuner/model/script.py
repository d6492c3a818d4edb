"""Writes the Python that reproduces a run."""

import ast
import keyword
from typing import Any

from workbench import nn, optim
from workbench._checks import one_of
from workbench._data.dataset import source_code_of
from workbench._device.budget import Budget, limits_of
from workbench._device.target import Target
from workbench._files.values import pruning_from_json, pruning_to_json, target_from_json, target_to_json
from workbench._network.metrics import functions_in
from workbench._network.network import Network
from workbench._pruning.criteria import function_name
from workbench._pruning.pruning import Pruning
from workbench._pruning.schedules import SCHEDULES
from workbench._quant.bits import Bits
from workbench._runs.experiment import Experiment, setup_of
from workbench._training.loss import Loss, is_default
from workbench._training.torch_model import TorchModel, module_info_of

_LINE_LENGTH = 104
_RESERVED = {
    "wb",
    "nn",
    "optim",
    "model",
    "network",
    "module",
    "torch",
    "data",
    "experiment",
    "run",
    "teacher",
    "metrics",
    "target",
    "bits",
    "budget",
    "footprint",
    "original",
    "found",
    "pruned",
}
_OTHER_CLASSES = {"Block", "NM", "Steps", "Budget", "Target"}
_SEARCH_OPTIONS = ("trials", "metric", "bits")


def script(experiment: Experiment, *, until_step: int | None = None, location: str | None = None) -> str:
    """Code that leaves `experiment` and `run` defined. A comment names each thing that it cannot rebuild.

    `location` is where to find the experiment, if the user has not made its network.
    """
    lines = [*_experiment_code(experiment, experiment.pruning, "experiment", location), _run_code(until_step)]
    if isinstance(experiment.model, TorchModel):
        lines.append("pruned = run.module  # A copy of your module, whose pruned weights are zeros.")
    return "\n".join([*lines, ""])


def search_to_json(experiment: Experiment, budget: Budget, winner: str, **options: object) -> dict[str, Any]:
    """All that `search_script` needs to repeat a call of `shrink`, apart from the Tuner's experiment."""
    saved = {"pruning": pruning_to_json(experiment.pruning), "limits": limits_of(budget), "winner": winner}
    return saved | target_to_json(budget.target) | {"options": options}


def search_script(experiment: Experiment, search: dict[str, Any], *, until_step: int | None = None) -> str | None:
    """Code that finds a fitted model again and trains it, or None if `search` is not from `search_to_json`.

    Such a model starts from some channels of the trained original, which only the search can pick.
    """
    try:
        pruning = pruning_from_json(search["pruning"])
        budget = Budget(**search["limits"], target=target_from_json(search))
        options = [f"{name}={it!r}" for name in _SEARCH_OPTIONS if (it := search["options"].get(name)) is not None]
        winner = one_of("winner", search["winner"], ("best", "narrow"))
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
    lines = [
        *_experiment_code(experiment, pruning, "original", None),
        "# The search is seeded, so on the same machine it finds the same model again.",
        *("found = wb.shrink(", *_indented(["original", _qualified(budget), *options]), ")"),
        f"experiment = found.{winner}",
        _run_code(until_step),
    ]
    return "\n".join([*lines, ""])


def device_script(target: Target, bits: Bits, budget: Budget | None) -> str:
    """Code that follows `script`, and counts what the run's network costs on a device."""
    lines = ["", f"target = wb.{target!r}", f"bits = {bits!a}"]
    lines.append("footprint = run.network.footprint(target=target, bits=bits)")
    if budget is not None:
        limits = ", ".join(f"{name}={limit!r}" for name, limit in limits_of(budget).items())
        lines.append(f"budget = wb.Budget({limits}, target=target)")
    lines.append("# To export: run.network.quantize(experiment.data, bits=bits).to_c('model', target=target)")
    return "\n".join([*lines, ""])


def _run_code(until_step: int | None) -> str:
    return f"run = experiment.run({'' if until_step is None else f'until_step={until_step}'})"


def _experiment_code(experiment: Experiment, pruning: Pruning | None, variable: str, location: str | None) -> list[str]:
    """The lines, from the imports on, that give a variable the experiment with that pruning."""
    needs = []
    body = []
    if isinstance(experiment.model, Network):
        source = f"{location}.model" if location else "the Network that training started from"
        needs.append(f"network: {source}")
        body.append("model = network")
    elif isinstance(experiment.model, TorchModel):
        needs.append("module: your PyTorch module, with the weights that training started from")
        body.append(_torch_model(experiment.model))
    else:
        layers = [_qualified(layer) for layer in experiment.model.layers]
        name = "" if experiment.model.name is None else f", name={experiment.model.name!r}"
        line = f"model = nn.Sequential([{', '.join(layers)}]{name})"
        body += [line] if len(line) <= _LINE_LENGTH else ["model = nn.Sequential([", *_indented(layers), f"]{name})"]
    if (data := source_code_of(experiment.data)) is None:
        needs.append("data: your Dataset")
    elif not data.startswith("wb.datasets."):
        body = [f"data = {data}", *body]
        data = None
    arguments = ["model", data or "data", f"steps={_qualified(experiment.steps)}"]
    arguments.append(f"optimizer={_qualified(experiment.optimizer)}")
    if pruning is not None:
        arguments.append(f"pruning={_pruning(pruning, needs)}")
    arguments.append(f"seed={experiment.seed}")
    if not is_default(experiment.loss):
        arguments.append(f"loss={_loss(experiment.loss, needs)}")
    if metrics := setup_of(experiment).metrics:
        needs += [f"metrics: {', '.join(map(ascii, metrics))}, with your functions"] * bool(functions_in(metrics))
        arguments.append(f"metrics={'metrics' if functions_in(metrics) else list(metrics)}")
    if experiment.frozen:
        arguments.append(f"frozen={list(experiment.frozen)!r}")
    body += [f"{variable} = wb.Experiment(", *_indented(arguments), ")"]
    modules = "nn, optim" if isinstance(experiment.model, nn.Sequential) else "optim"
    head = ["import workbench as wb", f"from workbench import {modules}", "", *(f"# Needs {need}." for need in needs)]
    if isinstance(experiment.model, TorchModel) and module_info_of(experiment.model).input_dtype != "float32":
        head[:0] = ["import torch", ""]
    return [*head, *body]


def _torch_model(model: TorchModel) -> str:
    module_info = module_info_of(model)
    arguments = ["module"]
    if module_info.device != "cpu":
        arguments.append(f"device={module_info.device!r}")
    if not module_info.channels_first:
        arguments.append("channels_first=False")
    if module_info.input_dtype != "float32":
        arguments.append(f"input_dtype=torch.{module_info.input_dtype}")
    return f"model = wb.interop.TorchModel({', '.join(arguments)})"


def _loss(loss: Loss, needs: list[str]) -> str:
    plain = f"wb.{loss.replace(teacher=None)!r}"
    if loss.teacher is None:
        return plain
    needs.append("teacher: the Network or TorchModel to learn from")
    return f"{plain[:-1]}{'' if plain.endswith('Loss()') else ', '}teacher=teacher)"


def _pruning(pruning: Pruning, needs: list[str]) -> str:
    arguments = [_qualified(pruning.schedule)]
    if callable(pruning.criterion):
        name = function_name(pruning.criterion)
        name = name if name.isidentifier() and not keyword.iskeyword(name) and name not in _RESERVED else "criterion"
        needs.append(f"{name}: your scoring function")
        arguments.append(f"criterion={name}")
    elif pruning.criterion != "magnitude":
        arguments.append(f"criterion={pruning.criterion!r}")
    if pruning.allocation != "global":
        allocation = pruning.allocation if isinstance(pruning.allocation, str) else dict(pruning.allocation)
        arguments.append(f"allocation={allocation!r}")
    if pruning.pattern != "unstructured":
        arguments.append(f"pattern={_qualified(pruning.pattern)}")
    arguments += [f"{name}={value!r}" for name in ("exclude", "min_density") if (value := getattr(pruning, name))]
    if pruning.multiple_of > 1:
        arguments.append(f"multiple_of={pruning.multiple_of}")
    if pruning.regrow is not None:
        arguments.append(f"regrow=wb.{pruning.regrow!r}")
    return f"wb.Pruning({', '.join(arguments)})"


def _qualified(value: object) -> str:
    """A value's repr with `wb.`, `nn.` or `optim.` before each class of ours. Parsing keeps users' names out of it."""
    tree = ast.parse(repr(value), mode="eval")
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            name = node.func.id
            if name in SCHEDULES or name in _OTHER_CLASSES or hasattr(nn, name) or hasattr(optim, name):
                node.func.id = f"{'nn' if hasattr(nn, name) else 'optim' if hasattr(optim, name) else 'wb'}.{name}"
    return ast.unparse(tree)


def _indented(items: list[str]) -> list[str]:
    return [f"    {item}," for item in items]
