"""From a float network and samples to integers, with a check that those keep its answers."""

import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from workbench._data.dataset import Dataset, UnloadedData, samples_of, spec_of
from workbench._data.inputs import engine_ready
from workbench._data.task_spec import TaskSpec
from workbench._device.firmware import Firmware
from workbench._engines.native.inference import Inference, observe
from workbench._engines.native.integers import IntegerInference
from workbench._files.network import Description
from workbench._files.quantized import Quantized
from workbench._graph.graph import Graph
from workbench._graph.interpreter import needed_inputs
from workbench._graph.parameters import check_shapes, checked_parameters
from workbench._graph.store import Buffer, Floats, Params
from workbench._network.fidelity import fidelity
from workbench._quant.allowance import allowance
from workbench._quant.calibration import Calibration, Instruments
from workbench._quant.folding import Folded, fold
from workbench._quant.integers import IntegerModel, check_sizes
from workbench._quant.layer_errors import LayerErrors
from workbench._quant.negligible import input_weights, without_negligible
from workbench._quant.ranges import check_size
from workbench._quant.sampling import drawn_rows

Reader = Callable[[Any, str], NDArray[Any]]
"""Makes a network's inputs of a user's samples, which its errors call by that name."""

_MOST_JUDGED_VALUES = 2**22
_FEWEST_JUDGED_SAMPLES = 64
_MOST_TRACED_SAMPLES = 64
_MOST_TRACED_VALUES = 2**19


def _check(graph: Graph, params: Params) -> None:
    check_sizes(graph)
    check_shapes(graph, params)
    for node in graph.nodes:
        store = params[node.name]
        for key in node.parameter_shapes:
            counted = store.get(Buffer.MASK, True) if key == Buffer.WEIGHTS else True
            if not (finite := np.isfinite(store[key])).all() and np.logical_and(counted, ~finite).any():
                raise ValueError(
                    f"the network must be finite, but {key.name} of layer {node.name!r} holds NaN or infinity"
                )


def prepared(description: Description, params: Params) -> tuple[Folded, IntegerModel]:
    """All that needs no data: the graph that a device runs, and the largest model that calibration may make of it."""
    graph, spec, encoder = description
    _check(graph, params)
    params, outputs = without_negligible(graph, checked_parameters(graph, params))
    folded = fold(graph, params)
    return folded, allowance(folded, spec, outputs, has_encoder=encoder is not None)


def _samples(description: Description, data: Any, read: Reader) -> tuple[NDArray[Any], TaskSpec, NDArray[Any] | None]:
    """Inputs in a random order, the goal to judge the outputs by, and their targets if the data has any that fit."""
    rng = np.random.default_rng(0)
    if not isinstance(data, Dataset | UnloadedData):
        x = read(data, "data")
        if not len(x):
            raise ValueError(f"data (shape {x.shape}) must hold at least one sample to calibrate on")
        return engine_ready(rng.permutation(x[drawn_rows(x, np.arange(len(x)), None)])), description.spec, None
    dataset = cast(Dataset, data)  # If it is not loaded, reading it says how to load it.
    samples, _ = samples_of(dataset)
    drawn = drawn_rows(samples.source, samples.rows, samples.targets)
    x = read(samples.source[samples.rows[drawn]], "data")  # The whole may not fit in memory.
    order = rng.permutation(len(x))
    return x[order], *_labelled(description, spec_of(dataset), samples.targets[drawn[order]])


def _labelled(description: Description, given: TaskSpec, targets: NDArray[Any]) -> tuple[TaskSpec, NDArray[Any] | None]:
    graph, spec, _ = description
    if given.classes is None:
        if spec.classes is not None or targets.shape[1:] != graph.output_shape:
            return spec, None
        values = targets if given.scaling is None else given.scaling.restored(targets)
        return spec, values if spec.scaling is None else spec.scaling.standardised(values)
    if spec.classes is not None:
        return spec, targets if spec.task == given.task and np.array_equal(spec.classes, given.classes) else None
    # An imported classifier does not know its classes.
    widths = {len(given.classes), 1 if len(given.classes) == 2 and not given.is_multilabel else 0}
    return (given, targets) if len(graph.output_shape) == 1 and graph.output_shape[0] in widths else (spec, None)


def _without_unread(graph: Graph, params: Params, x: NDArray[Any]) -> NDArray[Any]:
    """A channel that the network ignores becomes a copy of one that it reads, so that it takes none of the range."""
    is_read = input_weights(graph, params) > 0
    if not is_read.all():
        is_read |= needed_inputs(graph, params).reshape(-1, len(is_read)).any(axis=0)
    return x if is_read.all() else x.take(np.where(is_read, np.arange(len(is_read)), is_read.argmax()), axis=-1)


def _outputs(model: IntegerModel, x: NDArray[Any]) -> Floats:
    return model.real_outputs(IntegerInference(model).predict(x))


def quantized(description: Description, params: Params, data: Any, read: Reader) -> Quantized:
    graph, spec, encoder = description
    samples, judged_spec, targets = _samples(description, data, read)
    folded, allowed = prepared(description, params)
    samples = _without_unread(graph, checked_parameters(graph, params), samples)
    check_size(samples, "data has")
    most = max(_FEWEST_JUDGED_SAMPLES, _MOST_JUDGED_VALUES // math.prod(graph.output_shape))
    judged = drawn_rows(samples, np.arange(len(samples)), targets, most)  # All, unless the outputs are large.
    x = samples if len(judged) == len(samples) else samples[judged]
    exact = Inference(graph).predict(params, x)
    check_size(exact, f"layer {graph.output.name!r} gives")
    judge = fidelity(graph, params, judged_spec, x, exact, None if targets is None else targets[judged])
    instruments = Instruments(
        observe=observe,
        observe_integers=lambda model, inputs: IntegerInference(model).observe(inputs),
        costs=lambda model: np.array([*Firmware(model, spec, encoder).totals().values()]),
        outputs=lambda model: _outputs(model, x),
        errors=judge.errors,
    )
    calibration = Calibration(folded, allowed, samples, instruments)
    layers = LayerErrors(calibration.choice, calibration.model)
    errors = layers.in_own_outputs(observe)
    if (damage := judge.damage(calibration.outputs)) is None:
        return Quantized(calibration.model, spec, encoder, errors)

    values = graph.output_count + math.prod(graph.input_shape)
    rows = damage.rows[: int(np.clip(_MOST_TRACED_VALUES // values, 1, _MOST_TRACED_SAMPLES))]
    effects = layers.in_model_outputs(x[rows], lambda outputs: judge.error(outputs, rows))
    culprit = max(effects, key=effects.__getitem__)
    message = (
        f"The int8 network does not keep the float network's answers: {damage.description}. Most is lost at layer "
        f"{culprit!r}, whose inputs, weights or outputs differ too much in size for 8 bits. Remove any faulty "
        "samples, standardise the inputs or take their logarithm, or train with a BatchNorm after that layer."
    )
    errors = {name: max(error, effects.get(name, 0)) for name, error in errors.items()}
    return Quantized(calibration.model, spec, encoder, errors, (message,))
