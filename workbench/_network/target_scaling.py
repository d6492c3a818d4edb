"""Matches the scale of a regression's targets to its model: to what that can reach, and to what it has learnt."""

from dataclasses import replace

import numpy as np

from workbench._data.dataset import Dataset, spec_of
from workbench._data.part import Samples
from workbench._data.targets import regression_targets
from workbench._data.task_spec import Scaling
from workbench._data.variants import with_spec
from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._graph.store import Doubles, Floats
from workbench._network.input_encoding import spaced_samples
from workbench._network.network import Network, traits_of
from workbench._network.predicting import deployment_of, graph_of, spec_of_network
from workbench._ops.activations import Activation, function_of
from workbench._ops.containers import without_last
from workbench._ops.dropout import Dropout
from workbench._ops.linear import Weighted
from workbench._ops.reshape import Move
from workbench._ops.softmax import Softmax
from workbench._ops.target_scale import rescaled, with_scale

_FAR_FROM_ZERO = 20
_HUGE = 1e9
_BOUNDED = 1e4  # An activation whose output for a huge input is smaller has a bound there.
_MARGIN = 0.1  # A sigmoid only nears its bounds.
_FAR_WORSE = 10
_EXPLAINS_SOME = 0.9  # The targets' mean has a loss of 1.


def _mse(values: Floats | Doubles, samples: Samples) -> float:
    return float(np.mean((values.astype(np.float64) - samples.targets) ** 2))


def predicts_in_own_units(outputs: Floats, samples: Samples, scaling: Scaling) -> bool:
    """Whether a model's outputs are in the user's units. If not, they are near 1 in size, as a new model's are."""
    raw_error = _mse(outputs, samples)
    standardised_error = _mse(scaling.standardised(outputs), samples)
    return standardised_error < min(_EXPLAINS_SOME, raw_error) or _FAR_WORSE * standardised_error < raw_error


def with_target_scale(network: Network, data: Dataset) -> Network:
    """The network with the data's own target scale as its last node, so that all before that can train."""
    spec = spec_of_network(network)
    scaling = spec_of(data).scaling
    graph = graph_of(network)
    params = network.params
    assert scaling is not None
    if spec.scaling == scaling:
        return network
    samples = spaced_samples(data)
    if (graph.input_shape, graph.output_shape) != (data.input_shape, samples.targets.shape[1:]):
        return network  # The experiment's checks say what is wrong.
    outputs = network.predict(samples.source[samples.rows])
    if spec.scaling is None:
        factor, shift = scaling.backward
        keeps_predictions = predicts_in_own_units(outputs, samples, scaling)
    else:
        graph, params = without_last(graph, params)
        factor = np.divide(spec.scaling.scale, scaling.scale)
        shift = scaling.standardised(np.array(spec.scaling.mean))
        # A far larger error means that it was trained on other targets.
        keeps_predictions = _mse(scaling.standardised(outputs), samples) < _FAR_WORSE
    if keeps_predictions:
        graph, params = rescaled(graph, params, factor, shift)
    graph, params = with_scale(graph, params, *scaling.forward)
    spec = replace(spec, classes=None, is_multilabel=False, scaling=scaling)
    return Network(
        graph,
        params,
        encoder=network.encoder,
        _spec=spec,
        _traits=traits_of(network),
        _deployment=deployment_of(network),
    )


def with_reachable_targets(data: Dataset, graph: Graph) -> Dataset:
    """The data on a scale that the model's last layer can reach: a ReLU, say, gives no standardised target under 0."""
    spec = spec_of(data)
    last = graph.output
    if spec.scaling is None:
        return data
    while isinstance(last.op, Move | Dropout):
        (last,) = last.inputs
    if isinstance(last.op, Softmax):
        return with_spec(data, replace(spec, scaling=None, scales_by_default=False))
    if not spec.scales_by_default:
        return data
    targets = regression_targets(data.train[1], "y")
    scaling = _scaling_for(last, targets.reshape(-1, targets.shape[-1]).astype(np.float64), spec.scaling)
    return with_spec(data, replace(spec, scaling=scaling, scales_by_default=False))


def _scaling_for(last: Node, targets: Doubles, standard: Scaling) -> Scaling | None:
    """A scaling that puts each column of targets within the last node's reach, or None if they fill it already."""
    smallest = targets.min(axis=0)
    largest = targets.max(axis=0)
    deviation = np.array(standard.scale)
    size = np.hypot(standard.mean, deviation)
    # Without a shift, the scale fits into the weights of a user's module that ends in a ReLU or has no last bias.
    is_near_zero = (_FAR_FROM_ZERO * deviation > size).all()
    if not isinstance(last.op, Activation):
        lacks_bias = isinstance(last.op, Weighted) and not last.op.bias
        return _scaling(0 * size, size) if lacks_bias and is_near_zero else standard
    reached = function_of(last.op)(np.array([-_HUGE, 0, _HUGE]))
    low = reached.min()
    high = reached.max()
    has_floor = low > -_BOUNDED
    has_ceiling = high < _BOUNDED
    is_within = low <= smallest.min() and largest.max() <= high
    if has_floor and has_ceiling:
        if is_within and (largest - smallest).min() > _MARGIN * (high - low):
            return None
        scale = np.where(largest > smallest, largest - smallest, 1) / ((1 - 2 * _MARGIN) * (high - low))
        return _scaling((smallest + largest - scale * (low + high)) / 2, scale)
    if is_within and is_near_zero:
        return _scaling(0 * size, size)
    scale = 3 * deviation
    if has_floor:
        return _scaling(smallest - scale * (low + _MARGIN), scale)
    return _scaling(largest - scale * (high - _MARGIN), scale) if has_ceiling else standard


def _scaling(mean: Doubles, scale: Doubles) -> Scaling:
    return Scaling(*(tuple(it.astype(np.float32).tolist()) for it in (mean, scale)))
