"""Notices a classifier that ignores a class, or is no better than a constant answer. Accuracy can hide both."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._graph.store import Floats
from workbench._network.predictions import Predictions
from workbench._notices import quoted

POOR_MODEL = "On the validation data the model"
_RARE = 0.5  # of an even share


def baseline_warnings(targets: NDArray[Any], predictions: Predictions, weights: Floats | None) -> list[str]:
    """A warning if the classifier never predicts some class, or does not beat the majority class.

    Samples count by their class weights: with those, a good model may well be wrong more often than a constant.
    """
    if (classes := predictions.spec.classes) is None:
        return []
    count = len(classes)
    predicted = predictions.predicted
    class_weights = np.ones(count) if weights is None else weights[:count].astype(np.float64)
    if predictions.spec.is_multilabel:
        support = targets.sum(axis=0)
        is_predicted = predicted.any(axis=0)
        model_score = (targets & predicted).sum(axis=0) @ class_weights + np.count_nonzero(~targets & ~predicted)
        constant_score = np.maximum(support * class_weights, len(targets) - support).sum()
        is_rare = support < _RARE * len(targets) / 2
        majority = "each label's commoner answer"
    else:
        support = np.bincount(targets, minlength=count)
        is_predicted = np.bincount(predicted, minlength=count) > 0
        model_score = np.bincount(targets[targets == predicted], minlength=count) @ class_weights
        constant_score = (support * class_weights).max()
        is_rare = support < _RARE * len(targets) / count
        majority = quoted([classes[(support * class_weights).argmax()].item()])
    is_ignored = (support * class_weights > 0) & ~is_predicted
    perfect_score = support @ class_weights + (np.count_nonzero(~targets) if targets.ndim == 2 else 0)
    is_beatable = constant_score < perfect_score * (1 - 1e-9)
    faults = []
    if is_ignored.any():
        faults.append(f"never predicts {quoted(classes[is_ignored].tolist(), 5)}")
    if is_beatable and model_score <= constant_score:
        faults.append(f"does no better than always guessing {majority}")
    if not faults:
        return []
    remedy = "Train for longer or at another learning rate, or prune less."
    is_affected = is_ignored if is_ignored.any() else support > 0
    if weights is None and (is_rare & is_affected).any():
        remedy = (
            'Give rare classes weight with loss=wb.Loss(class_weight="balanced"), '
            'and judge by metrics=["balanced_accuracy"].'
        )
    return [f"{POOR_MODEL} {', and '.join(faults)}. {remedy}"]
