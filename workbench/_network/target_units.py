"""Fits the units of a model and of its data to each other, so that a trained model loses nothing that it knows."""

from dataclasses import replace

import numpy as np

from workbench._data.dataset import Dataset, samples_of, spec_of
from workbench._data.matching import matched
from workbench._data.part import Samples
from workbench._data.targets import CLASSIFICATION, quantities
from workbench._data.task_spec import Scaling
from workbench._data.variants import with_encoder, with_spec
from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._graph.store import Doubles, Floats
from workbench._network.network import Network, traits_of
from workbench._network.predicting import graph_of, predictions_of, spec_of_network
from workbench._network.raw_inputs import without_standardising
from workbench._ops.activations import Activation, function_of
from workbench._ops.containers import without_last
from workbench._ops.dropout import Dropout
from workbench._ops.linear import Weighted
from workbench._ops.reshape import Move
from workbench._ops.softmax import Softmax
from workbench._ops.target_scale import rescaled, with_scale

_SAMPLES = 256
_CLEARLY_LESS = 0.6
_FAR_FROM_ZERO = 20
_HUGE = 1e9
_BOUNDED = 1e4  # An activation whose answer to a huge input is less has a bound there.
_MARGIN = 0.1  # A sigmoid only nears its bounds.
_FAR_WORSE = 10
_EXPLAINS_SOME = 0.9  # The targets' mean has a loss of 1.


def some_samples(data: Dataset) -> Samples:
    samples = samples_of(data)[0]
    picks = slice(None, None, -(-len(samples) // _SAMPLES))
    return Samples(samples.source, samples.rows[picks], samples.targets[picks])


def _loss(values: Floats | Doubles, samples: Samples) -> float:
    return float(np.mean((values.astype(np.float64) - samples.targets) ** 2))


def as_read_by(network: Network, data: Dataset) -> Dataset:
    """The data in the encoding, the type and the classes that the network has learnt."""
    data = matched(data, spec_of_network(network), network.encoder)
    if network.encoder is not None or data.encoder is None:
        return data
    raw = with_encoder(data, without_standardising(data.encoder))
    return raw if _unexplained(network, raw) < _CLEARLY_LESS * min(1, _unexplained(network, data)) else data


def _unexplained(network: Network, data: Dataset) -> float:
    """The network's loss on some samples, as a share of that of the best constant answer."""
    from scipy.special import entr  # It is slow to import.

    spec = spec_of(data)
    graph = graph_of(network)
    samples = some_samples(data)
    targets = samples.targets
    if spec.task == CLASSIFICATION:
        fits = len(graph.output_shape) == 1 and max(graph.output_shape[0], 2) == len(np.asarray(spec.classes))
        constant = entr(np.bincount(targets) / len(targets)).sum()
    else:
        fits = graph.output_shape == targets.shape[1:]
        shares = targets.mean(axis=0)
        constant = np.mean(entr(shares) + entr(1 - shares) if spec.is_multilabel else targets.var(axis=0))
    if not fits or graph.input_shape != data.input_shape or not constant:
        return 1  # The setup says what is wrong.
    with np.errstate(all="ignore"):
        return float(predictions_of(network, spec, samples.source[samples.rows]).loss(targets) / constant)


def predicts_in_own_units(outputs: Floats, samples: Samples, scaling: Scaling) -> bool:
    """Otherwise its outputs are near 1 in size, as those of a new model are, and stand for standardised targets."""
    as_they_are = _loss(outputs, samples)
    standardised = _loss(scaling.standardised(outputs), samples)
    return standardised < min(_EXPLAINS_SOME, as_they_are) or _FAR_WORSE * standardised < as_they_are


def ending_in_scale(network: Network, data: Dataset) -> Network:
    """One whose last node is the data's own target scale, so that all before it can train."""
    spec = spec_of_network(network)
    scaling = spec_of(data).scaling
    graph = graph_of(network)
    params = network.params
    assert scaling is not None
    if spec.scaling == scaling:
        return network
    samples = some_samples(data)
    if (graph.input_shape, graph.output_shape) != (data.input_shape, samples.targets.shape[1:]):
        return network  # The setup says what is wrong.
    outputs = network.predict(samples.source[samples.rows])
    if spec.scaling is None:
        factor, shift = scaling.backward
        keeps_predictions = predicts_in_own_units(outputs, samples, scaling)
    else:
        graph, params = without_last(graph, params)
        factor = np.divide(spec.scaling.scale, scaling.scale)
        shift = scaling.standardised(np.array(spec.scaling.mean))
        keeps_predictions = _loss(scaling.standardised(outputs), samples) < _FAR_WORSE  # Or these are other targets.
    if keeps_predictions:
        graph, params = rescaled(graph, params, factor, shift)
    graph, params = with_scale(graph, params, *scaling.forward)
    spec = replace(spec, classes=None, is_multilabel=False, scaling=scaling)
    return Network(graph, params, encoder=network.encoder, _spec=spec, _traits=traits_of(network))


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
    targets = quantities(data.train[1], "y")
    scaling = _scaling_for(last, targets.reshape(-1, targets.shape[-1]).astype(np.float64), spec.scaling)
    return with_spec(data, replace(spec, scaling=scaling, scales_by_default=False))


def _scaling_for(last: Node, targets: Doubles, standard: Scaling) -> Scaling | None:
    """A scaling that puts each column of targets within the last node's reach, or None if they fill it already."""
    least = targets.min(axis=0)
    most = targets.max(axis=0)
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
    is_within = low <= least.min() and most.max() <= high
    if has_floor and has_ceiling:
        if is_within and (most - least).min() > _MARGIN * (high - low):
            return None
        scale = np.where(most > least, most - least, 1) / ((1 - 2 * _MARGIN) * (high - low))
        return _scaling((least + most - scale * (low + high)) / 2, scale)
    if is_within and is_near_zero:
        return _scaling(0 * size, size)
    scale = 3 * deviation
    if has_floor:
        return _scaling(least - scale * (low + _MARGIN), scale)
    return _scaling(most - scale * (high - _MARGIN), scale) if has_ceiling else standard


def _scaling(mean: Doubles, scale: Doubles) -> Scaling:
    return Scaling(*(tuple(it.astype(np.float32).tolist()) for it in (mean, scale)))
