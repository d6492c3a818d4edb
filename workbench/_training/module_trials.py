"""What running a user's module on a data set has shown. Each trial is made once for a `TorchModel`."""

from collections.abc import Callable
from typing import TypeVar, cast

import numpy as np

from workbench._data.dataset import Dataset, fingerprint_of, goal_of, samples_of
from workbench._data.goal import Goal
from workbench._engines.torch.held import Habits, same_answers
from workbench._graph.outline import Outline
from workbench._graph.shapes import Shape
from workbench._graph.store import Buffer, Doubles, Params
from workbench._training import scoring
from workbench._training.answers import Ending
from workbench._training.torch_model import TorchModel, findings_of, held_by

_T = TypeVar("_T")
LAST_LAYER = "last layer"


def found(model: TorchModel, key: object, find: Callable[[], _T]) -> _T:
    findings = findings_of(model)
    if key not in findings:
        findings[key] = find()
    return cast(_T, findings[key])


def habits_of(model: TorchModel, data: Dataset, batch_size: int | None) -> Habits:
    """Without a `batch_size` it is not tried in training."""
    from workbench._engines.torch.trial import try_out

    key = ("habits", fingerprint_of(data), goal_of(data).task, batch_size)
    return found(model, key, lambda: try_out(held_by(model), samples_of(data)[0], goal_of(data), batch_size))


def _output_shape(model: TorchModel, habits: Habits) -> Shape:
    shape = habits.output_shape or (1,)
    return (*shape[1:], shape[0]) if held_by(model).channels_first else shape


def ending_of(model: TorchModel, habits: Habits, goal: Goal) -> Ending:
    return Ending(_output_shape(model, habits), "logits" if goal.classes is None else habits.heads[False])


def with_rescaled_layer(outline: Outline, params: Params, layer: str, factor: Doubles, shift: Doubles) -> Params:
    """Numbers with which that layer gives its outputs times `factor`, plus `shift`."""
    by_path = {path: slot.name for slot in outline.slots for path in slot.paths}
    weight, bias = (by_path[f"{layer}{leaf}"] for leaf in ("weight", "bias"))
    changed = params | {name: params[name].copy() for name in (weight, bias)}
    weights, biases = (params[name][Buffer.WEIGHTS] for name in (weight, bias))
    changed[weight][Buffer.WEIGHTS] = np.ascontiguousarray((weights.T * factor).T, np.float32)
    changed[bias][Buffer.WEIGHTS] = (biases * factor + shift).astype(np.float32)
    return changed


def last_layer(model: TorchModel, data: Dataset, habits: Habits) -> str:
    """The path, with its last dot, of the layer whose outputs are the module's."""
    from workbench._engines.torch.runner import Runner

    held, width = held_by(model), _output_shape(model, habits)[-1]
    samples, factor, shift = next(scoring.pieces(samples_of(data)[0], 8)), np.linspace(2, 3, width), -np.ones(width)
    shapes = {path: slot.our_shape for slot in held.outline.slots for path in slot.paths}
    wanted = (Runner(held, held.start, habits).predict(samples) * factor + shift).astype(np.float32)
    for layer in (path.removesuffix("weight") for path in reversed(shapes) if path.endswith("weight")):
        if shapes[f"{layer}weight"][:1] == shapes.get(f"{layer}bias") == (width,):
            params = with_rescaled_layer(held.outline, held.start, layer, factor, shift)
            if same_answers(wanted, Runner(held, params, habits).predict(samples)):
                return layer
    raise ValueError(
        f"with scale_targets=True, {held.outline.class_name} must end in a linear or convolution layer with a bias, "
        "through which run.module gives the targets their units; end it so, or scale the targets yourself"
    )
