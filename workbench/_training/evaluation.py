"""Scores a model on held-out samples as its experiment would: with that one's class weights and metrics."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._data.dataset import samples_of
from workbench._data.part import Samples
from workbench._data.task_spec import TaskSpec
from workbench._graph.store import Params
from workbench._network.predicting import check_target_shape, graph_of, labelled_samples
from workbench._network.predictions import OutputHead, Predictions, head_of
from workbench._network.quantized import QuantizedNetwork
from workbench._network.scores import Scores, score_predictions
from workbench._training.pieces import combined, pieces
from workbench._training.setup import Setup

_INT8_PIECE_SIZE = 4096


def engine_predictions(spec: TaskSpec, outputs: NDArray[Any], output: OutputHead) -> Predictions:
    """The predictions in an engine's outputs, which are on the scale that the model trains on."""
    return Predictions(spec, outputs if spec.scaling is None else spec.scaling.restored(outputs), output.head)


def score_samples(setup: Setup, params: Params, samples: Samples, y: Any) -> Scores:
    """Score the model with those parameters on encoded samples, whose labels the user knows as `y`."""
    backend = setup.backend
    output = backend.output_head(samples)
    check_target_shape(output.shape, setup.spec, samples.targets)
    rule = setup.validation_rule(output)
    evaluate = backend.evaluator(params, samples, rule)
    loss, outputs = combined([(piece, evaluate(piece)) for piece in pieces(samples, backend.piece_size)], rule)
    assert outputs is not None
    if not rule.total_weight(samples.targets):
        loss = math.nan
    predictions = engine_predictions(setup.spec, outputs, output)
    return score_predictions(predictions, samples.targets, y, setup.metrics, loss=loss)


def score_validation(setup: Setup, params: Params) -> Scores:
    return score_samples(setup, params, samples_of(setup.data)[1], setup.data.validation[1])


def score_inputs(setup: Setup, params: Params, x: Any, y: Any) -> Scores:
    """Score the model with those parameters on a user's own inputs and labels."""
    samples = labelled_samples(setup.backend.input_shape, setup.spec, setup.backend.encoder, x, y)
    return score_samples(setup, params, samples, y)


def score_quantized(setup: Setup, quantized: QuantizedNetwork, samples: Samples, y: Any) -> Scores:
    """Score the int8 form of the model, on the scales of a run's history."""
    outputs = [quantized.predict(piece.source[piece.rows]) for piece in pieces(samples, _INT8_PIECE_SIZE)]
    predictions = Predictions(setup.spec, np.concatenate(outputs), head_of(graph_of(quantized), setup.spec))
    weights = setup.validation_rule(setup.backend.output_head()).weights
    return score_predictions(predictions, samples.targets, y, setup.metrics, class_weights=weights)
