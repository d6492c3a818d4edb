"""Scores beside loss and accuracy: scikit-learn's by name, and the user's own functions."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._checks import as_unicode
from workbench._data.targets import REGRESSION, regression_targets
from workbench._data.task_spec import TaskSpec
from workbench._graph.store import Doubles
from workbench._network.predictions import Predictions
from workbench._notices import quoted

Function = Callable[[Any, Any], float]
Metrics = tuple[str, ...] | Mapping[str, str | Function]
"""Checked metrics: a tuple of names or, if any is a function, a dict of each name to its function or to itself."""
MetricsLike = str | Iterable[str | Mapping[str, Function]] | Mapping[str, str | Function]


class _UndefinedError(Exception):
    """A metric has no value on these samples. The message says why."""


def _sklearn() -> Any:
    from sklearn import metrics  # It takes longer to import than all the rest.

    return metrics


def recalls(targets: NDArray[Any], predictions: Predictions) -> Doubles:
    """The recall of each class or label; NaN for one that no sample has."""
    positions = np.arange(len(predictions.spec.classes))  # type: ignore[arg-type]
    if not predictions.spec.is_multilabel:
        options = {"labels": positions, "average": None, "zero_division": np.nan}
        return np.asarray(_sklearn().recall_score(targets, predictions.predicted, **options))
    return _per_label(_sklearn().recall_score, targets, predictions.predicted, zero_division=np.nan)


def _per_label(
    score: Callable[..., float], indicators: NDArray[Any], predicted: NDArray[Any], **options: Any
) -> Doubles:
    """The score of each label by itself: scikit-learn would take a single column of labels for two classes."""
    return np.array([score(truth, column, **options) for truth, column in zip(indicators.T, predicted.T, strict=True)])


def _checked_indicators(indicators: NDArray[np.bool_], classes: NDArray[Any]) -> NDArray[np.bool_]:
    """The (samples, labels) indicators, if each label is present in some samples and absent in others."""
    for which, columns in (("no sample", ~indicators.any(axis=0)), ("every sample", indicators.all(axis=0))):
        if columns.any():
            raise _UndefinedError(f"{which} has the label {quoted(classes[columns].tolist(), 5)}")
    return indicators


def _one_vs_rest(score: Callable[..., float], targets: NDArray[Any], predictions: Predictions) -> float:
    """The mean over the classes or labels, each against the rest. Of two classes, only one counts."""
    classes = np.asarray(predictions.spec.classes)
    probabilities = predictions.probabilities
    indicators = targets
    if not predictions.spec.is_multilabel:
        indicators = targets[:, None] == np.arange(len(classes))
    _checked_indicators(indicators, classes)
    if len(classes) == 2 and not predictions.spec.is_multilabel:
        positive = [1 if predictions.spec.positive is None else predictions.spec.positive]
        indicators = indicators[:, positive]
        probabilities = probabilities[:, positive]
    return float(_per_label(score, indicators, probabilities).mean())


def _balanced_accuracy(targets: NDArray[Any], predictions: Predictions) -> float:
    if not predictions.spec.is_multilabel:
        # scikit-learn's own function warns of a class that is predicted but has no sample.
        return float(np.nanmean(recalls(targets, predictions)))
    indicators = _checked_indicators(targets, np.asarray(predictions.spec.classes))
    return float(_per_label(_sklearn().balanced_accuracy_score, indicators, predictions.predicted).mean())


def _f1_macro(targets: NDArray[Any], predictions: Predictions) -> float:
    if predictions.spec.is_multilabel:
        return float(_per_label(_sklearn().f1_score, targets, predictions.predicted, zero_division=0).mean())
    return float(_sklearn().f1_score(targets, predictions.predicted, average="macro", zero_division=0))


def _worst_recall(targets: NDArray[Any], predictions: Predictions) -> float:
    if predictions.spec.is_multilabel and not targets.any():
        raise _UndefinedError("no sample has any label")
    return float(np.nanmin(recalls(targets, predictions)))


def _as_columns(values: NDArray[Any], predictions: Predictions) -> list[Doubles]:
    """The true and the predicted values, with a column for each target. A map's positions count as samples."""
    return [it.reshape(-1, it.shape[-1]).astype(np.float64) for it in (values, predictions.outputs)]


def _r2(values: NDArray[Any], predictions: Predictions) -> float:
    true, predicted = _as_columns(values, predictions)
    if (true == true[0]).all(axis=0).any():
        raise _UndefinedError("a target has only one value")
    return float(_sklearn().r2_score(true, predicted))


class _NamedMetric(NamedTuple):
    title: str
    score: Callable[[NDArray[Any], Predictions], float]
    is_for_regression: bool = False
    is_share: bool = False
    is_error: bool = False


_NAMED = {
    "balanced_accuracy": _NamedMetric("balanced accuracy", _balanced_accuracy, is_share=True),
    "f1_macro": _NamedMetric("macro F1", _f1_macro),
    "roc_auc": _NamedMetric("ROC AUC", lambda *args: _one_vs_rest(_sklearn().roc_auc_score, *args)),
    "average_precision": _NamedMetric(
        "average precision", lambda *args: _one_vs_rest(_sklearn().average_precision_score, *args)
    ),
    "worst_recall": _NamedMetric("worst recall", _worst_recall, is_share=True),
    "mae": _NamedMetric(
        "MAE", lambda *args: _sklearn().mean_absolute_error(*_as_columns(*args)), is_for_regression=True, is_error=True
    ),
    "rmse": _NamedMetric(
        "RMSE",
        lambda *args: _sklearn().root_mean_squared_error(*_as_columns(*args)),
        is_for_regression=True,
        is_error=True,
    ),
    "r2": _NamedMetric("R\N{SUPERSCRIPT TWO}", _r2, is_for_regression=True),
}
_RESERVED_NAMES = ("loss", "accuracy", "alive", "multiplies", "sparsity", "file_bytes", "seconds", "label")


def title_of(name: str) -> str:
    return _NAMED[name].title if name in _NAMED else name


def is_share(name: str) -> bool:
    """Whether the score reads best as a percentage."""
    return name == "accuracy" or (name in _NAMED and _NAMED[name].is_share)


def is_error(name: str) -> bool:
    """Whether a lower value of the score is better."""
    return name == "loss" or (name in _NAMED and _NAMED[name].is_error)


@dataclass(frozen=True)
class MissingFunction:
    """Takes the place of a user's function in a run that was read from a file."""

    def __repr__(self) -> str:
        return "<function not loaded>"

    def __call__(self, y: Any, outputs: Any) -> float:
        raise _UndefinedError("a run's file holds no functions; give it again, as in load_run(path, data, metrics=...)")


def checked_metrics(metrics: object, spec: TaskSpec) -> Metrics:
    if not isinstance(metrics, Iterable):
        hint = '; give a function its name, as in {"profit": function}' if callable(metrics) else ""
        raise TypeError(f"metrics ({metrics!r:.60}) must be a list of names, or a dict of names to functions{hint}")
    checked: dict[str, str | Function] = {}
    for item in [metrics] if isinstance(metrics, str | Mapping) else metrics:
        if not isinstance(item, str | Mapping):
            raise TypeError(f'each of metrics ({item!r:.60}) must be a name, or a dict such as {{"profit": function}}')
        for name, function in item.items() if isinstance(item, Mapping) else [(item, item)]:
            if isinstance(name, str) and isinstance(function, str) and function == name:
                _check_named(name, spec)
            else:
                _check_function(name, function)
            if checked.setdefault(str(name), function) != function:
                raise ValueError(f"metrics gives the name {name!r} to two functions")
    return checked if any(map(callable, checked.values())) else tuple(checked)


def _check_named(name: str, spec: TaskSpec) -> None:
    suitable = [known for known, metric in _NAMED.items() if metric.is_for_regression == (spec.task == REGRESSION)]
    if name in ("loss", "accuracy"):
        raise ValueError(f"metrics must leave out {name!r}, which is always reported")
    if name not in suitable:
        problem = f"does not suit the task, {spec.task}" if name in _NAMED else "is not known"
        raise ValueError(f"metrics names {name!r:.60}, which {problem}; choose among {quoted(suitable)}")


def _check_function(name: object, function: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a name in metrics ({name!r:.60}) must be a string")
    if not callable(function):
        raise TypeError(f"metrics[{name!r:.60}] ({function!r:.60}) must be a function of y and the model's outputs")
    if not name or as_unicode(name) != name or name in _NAMED or name in _RESERVED_NAMES:
        raise ValueError(f"a function in metrics must have a valid name that is not taken, unlike {name!r:.60}")


def functions_in(metrics: Metrics) -> dict[str, Function]:
    """The user's own functions among the metrics, by name."""
    return {name: it for name, it in metrics.items() if callable(it)} if isinstance(metrics, Mapping) else {}


def metric_values(
    metrics: Metrics, y: Any, targets: NDArray[Any], predictions: Predictions
) -> tuple[dict[str, float], list[str]]:
    """Each metric's value, and a warning for each that has none. `y` is the user's form of `targets`."""
    values = {}
    warnings = []
    functions = functions_in(metrics)
    y = np.asarray(predictions.spec.in_order(y)) if metrics else y
    for name in metrics:
        try:
            if name in functions:
                values[name] = _call_user_metric(name, functions[name], y, predictions)
            elif not np.isfinite(predictions.outputs).all():
                raise _UndefinedError("the model's outputs are not all finite")
            else:
                truth = regression_targets(y, "y") if predictions.spec.classes is None else targets
                values[name] = float(_NAMED[name].score(truth, predictions))
        except _UndefinedError as error:
            values[name] = math.nan
            warnings.append(f"The metric {name!r} is NaN, as {error}.")
    return values, warnings


def _call_user_metric(name: str, function: Function, y: NDArray[Any], predictions: Predictions) -> float:
    try:
        value = function(y.copy(), predictions.outputs.astype(np.float32))
    except Exception as error:
        error.add_note(f"Raised by the metric {name!r}.")
        raise
    if getattr(value, "shape", None) == ():
        value = value.item()  # type: ignore[attr-defined]
    if not isinstance(value, numbers.Real):
        raise TypeError(f"the metric {name!r} must return one number, not {value!r:.60}")
    if not math.isfinite(value):
        raise _UndefinedError("its function returned no finite number")
    return float(value)
