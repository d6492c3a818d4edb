"""Scores predictions. Training, `evaluate` and every study get their loss, accuracy and metrics here."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from workbench._network.metrics import Metrics, metric_values
from workbench._network.predictions import Predictions


class Scores(NamedTuple):
    values: dict[str, float]
    """The "loss", the "accuracy" and each metric, in that order."""
    warnings: list[str]
    """A warning for each metric that is undefined, and so NaN."""


def score_predictions(
    predictions: Predictions,
    targets: NDArray[Any],
    y: Any,
    metrics: Metrics,
    *,
    class_weights: NDArray[Any] | None = None,
    loss: float | None = None,
) -> Scores:
    """Score predictions against `targets`, which are the user's labels `y` as encoded.

    An engine that has computed the `loss` already passes it in, so that it has the bits of a run's history.
    """
    values, warnings = metric_values(metrics, y, targets, predictions)
    if loss is None:
        loss = predictions.loss(targets, class_weights)
    return Scores({"loss": loss, "accuracy": predictions.accuracy(targets)} | values, warnings)
