"""Notices a classifier that ignores a class, or is no better than a constant answer. Accuracy can hide both."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._graph.store import Floats
from workbench._network.predictions import Predictions
from workbench._notices import quoted

POOR_MODEL = "On the validation data the model"
_RARE = 0.5  # of an even share


def guessing_warnings(targets: NDArray[Any], answers: Predictions, weights: Floats | None) -> list[str]:
    """Samples count by their class weights: with those, a good model may well be wrong more often than a constant."""
    if (classes := answers.spec.classes) is None:
        return []
    count = len(classes)
    guesses = answers.guesses
    worth = np.ones(count) if weights is None else weights[:count].astype(np.float64)
    if answers.spec.is_multilabel:
        present = targets.sum(axis=0)
        guessed = guesses.any(axis=0)
        right = (targets & guesses).sum(axis=0) @ worth + np.count_nonzero(~targets & ~guesses)
        constant = np.maximum(present * worth, len(targets) - present).sum()
        is_rare = present < _RARE * len(targets) / 2
        commonest = "each label's commoner answer"
    else:
        present = np.bincount(targets, minlength=count)
        guessed = np.bincount(guesses, minlength=count) > 0
        right = np.bincount(targets[targets == guesses], minlength=count) @ worth
        constant = (present * worth).max()
        is_rare = present < _RARE * len(targets) / count
        commonest = quoted([classes[(present * worth).argmax()].item()])
    is_ignored = (present * worth > 0) & ~guessed
    is_beatable = constant < (present @ worth + (np.count_nonzero(~targets) if targets.ndim == 2 else 0)) * (1 - 1e-9)
    faults = [f"never predicts {quoted(classes[is_ignored].tolist(), 5)}"] * bool(is_ignored.any())
    faults += [f"does no better than always guessing {commonest}"] * bool(is_beatable and right <= constant)
    if not faults:
        return []
    remedy = "Train for longer or at another learning rate, or prune less."
    if weights is None and (is_rare & (is_ignored if is_ignored.any() else present > 0)).any():
        remedy = (
            'Give rare classes weight with loss=wb.Loss(class_weight="balanced"), '
            'and judge by metrics=["balanced_accuracy"].'
        )
    return [f"{POOR_MODEL} {', and '.join(faults)}. {remedy}"]
