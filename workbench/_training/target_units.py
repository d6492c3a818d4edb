"""Starts a model on standardised targets. One that has learnt them in their own units must not lose that."""

from dataclasses import replace

import numpy as np

from workbench._data.dataset import Dataset, goal_of, samples_of
from workbench._data.goal import Scaling
from workbench._data.part import Samples
from workbench._graph.store import Doubles, Floats
from workbench._ops.target_scale import rescaled, with_scale, without_scale
from workbench._training.network import Network
from workbench._training.predicting import goal_of_network, graph_of

_SAMPLES = 256
_FAR_WORSE = 10
_EXPLAINS_SOME = 0.9  # The targets' mean has a loss of 1.


def some_samples(data: Dataset) -> Samples:
    samples = samples_of(data)[0]
    picks = slice(None, None, -(-len(samples) // _SAMPLES))
    return Samples(samples.source, samples.rows[picks], samples.targets[picks])


def _loss(values: Floats | Doubles, samples: Samples) -> float:
    return float(np.mean((values.astype(np.float64) - samples.targets) ** 2))


def predicts_in_own_units(outputs: Floats, samples: Samples, scaling: Scaling) -> bool:
    """Otherwise its outputs are near 1 in size, as those of a new model are, and stand for standardised targets."""
    as_they_are, standardised = _loss(outputs, samples), _loss(scaling.standardised(outputs), samples)
    return standardised < min(_EXPLAINS_SOME, as_they_are) or _FAR_WORSE * standardised < as_they_are


def ending_in_scale(network: Network, data: Dataset) -> Network:
    """One whose last node is the data's own target scale, so that all before it can train."""
    goal, scaling, graph, params = goal_of_network(network), goal_of(data).scaling, graph_of(network), network.params
    assert scaling is not None
    if goal.scaling == scaling:
        return network
    samples = some_samples(data)
    if (graph.input_shape, graph.output_shape) != (data.input_shape, samples.targets.shape[1:]):
        return network  # The setup says what is wrong.
    outputs = network.predict(samples.source[samples.rows])
    if goal.scaling is None:
        factor, shift = scaling.backward
        keeps_predictions = predicts_in_own_units(outputs, samples, scaling)
    else:
        graph, params = without_scale(graph, params)
        factor, shift = np.divide(goal.scaling.scale, scaling.scale), scaling.standardised(np.array(goal.scaling.mean))
        keeps_predictions = _loss(scaling.standardised(outputs), samples) < _FAR_WORSE  # Or these are other targets.
    if keeps_predictions:
        graph, params = rescaled(graph, params, factor, shift)
    graph, params = with_scale(graph, params, *scaling.forward)
    return Network(graph, params, encoder=network.encoder, _goal=replace(goal, classes=None, scaling=scaling))
