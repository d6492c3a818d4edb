"""What running a user's module on a data set has shown. Each trial is made once for a `TorchModel`."""

from collections.abc import Callable
from typing import TypeVar, cast

import numpy as np

from workbench._data.dataset import Dataset, fingerprint_of, samples_of, spec_of
from workbench._data.task_spec import TaskSpec
from workbench._engines.torch.module_info import ModuleTraits, same_outputs
from workbench._graph.outline import Outline
from workbench._graph.shapes import Shape
from workbench._graph.store import Buffer, Doubles, Params
from workbench._network.predictions import OutputHead
from workbench._training.pieces import pieces
from workbench._training.torch_model import TorchModel, findings_of, module_info_of

_T = TypeVar("_T")
# The keys of the findings that a run's file holds, since they cannot be found again without the module.
LAST_LAYER = "last layer"
CHANNEL_GRAPH = "channel graph"
INITIAL_OUTPUTS = "initial outputs"


def memoized(model: TorchModel, key: object, compute: Callable[[], _T]) -> _T:
    """The result of `compute`, which is called only once for that model and key."""
    findings = findings_of(model)
    if key not in findings:
        findings[key] = compute()
    return cast(_T, findings[key])


def module_traits_of(model: TorchModel, data: Dataset, batch_size: int | None) -> ModuleTraits:
    """The traits that the module shows on the data. Without a `batch_size` it is not tried in training mode."""
    from workbench._engines.torch.inspection.dry_run import detect_traits

    key = ("traits", fingerprint_of(data), spec_of(data).task, batch_size)
    return memoized(
        model, key, lambda: detect_traits(module_info_of(model), samples_of(data)[0], spec_of(data), batch_size)
    )


def _output_shape(model: TorchModel, traits: ModuleTraits) -> Shape:
    shape = traits.output_shape or (1,)
    return (*shape[1:], shape[0]) if module_info_of(model).channels_first else shape


def output_head_of(model: TorchModel, traits: ModuleTraits, spec: TaskSpec) -> OutputHead:
    return OutputHead(_output_shape(model, traits), "logits" if spec.classes is None else traits.heads[False])


def with_rescaled_layer(outline: Outline, params: Params, layer: str, factor: Doubles, shift: Doubles) -> Params:
    """Parameters with which that layer gives its outputs times `factor`, plus `shift`."""
    by_path = {path: slot.name for slot in outline.slots for path in slot.paths}
    weight = by_path[f"{layer}weight"]
    values = {weight: (params[weight][Buffer.WEIGHTS].T * factor).T}
    if shift.any() or f"{layer}bias" in by_path:
        bias = by_path[f"{layer}bias"]
        values[bias] = params[bias][Buffer.WEIGHTS] * factor + shift
    changed = params | {name: params[name].copy() for name in values}
    for name, array in values.items():
        changed[name][Buffer.WEIGHTS] = np.ascontiguousarray(array, np.float32)
    return changed


def last_layer(model: TorchModel, data: Dataset, traits: ModuleTraits, *, shifts: bool) -> str | None:
    """The path, with its last dot, of the layer through which the module's outputs can be multiplied, and shifted."""
    return memoized(model, (LAST_LAYER, data.input_shape, shifts), lambda: _last_layer(model, data, traits, shifts))


def _last_layer(model: TorchModel, data: Dataset, traits: ModuleTraits, shifts: bool) -> str | None:
    """Rescale each layer of the output's width, from the last, until the outputs change as they should."""
    from workbench._engines.torch.runner import Runner

    info = module_info_of(model)
    width = _output_shape(model, traits)[-1]
    samples = next(pieces(samples_of(data)[0], 8))
    outputs = Runner(info, info.start, traits).predict(samples)
    factor = np.resize([2.0, 4.0, 8.0], width)  # Powers of two scale exactly, even where a GPU rounds the weights.
    shift = np.full(width, -1 - 4.0 * np.abs(outputs).max() if shifts else 0)  # far enough for a ReLU to show
    expected = (outputs * factor + shift).astype(np.float32)
    shapes = {path: slot.channels_last_shape for slot in info.outline.slots for path in slot.paths}
    for layer in (path.removesuffix("weight") for path in reversed(shapes) if path.endswith("weight")):
        bias_shape = shapes.get(f"{layer}bias", None if shifts else (width,))
        if shapes[f"{layer}weight"][:1] == bias_shape == (width,):
            params = with_rescaled_layer(info.outline, info.start, layer, factor, shift)
            if same_outputs(expected, Runner(info, params, traits).predict(samples)):
                return layer
    return None
