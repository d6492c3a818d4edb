"""Scores beside loss and accuracy: scikit-learn's by name, and the user's own functions."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._checks import as_unicode
from workbench._data.targets import REGRESSION, quantities
from workbench._data.task_spec import TaskSpec
from workbench._graph.store import Doubles
from workbench._network.predictions import Predictions
from workbench._notices import quoted

Function = Callable[[Any, Any], float]
Metrics = tuple[str, ...] | Mapping[str, str | Function]
"""Names alone; or, with a function among them, each name with its function or with itself."""
MetricsLike = str | Iterable[str | Mapping[str, Function]] | Mapping[str, str | Function]


class _UndefinedError(Exception):
    """Says why."""


def _sklearn() -> Any:
    from sklearn import metrics  # It takes longer to import than all the rest.

    return metrics


def recalls(targets: NDArray[Any], answers: Predictions) -> Doubles:
    """For each class or label; NaN for one that no sample has."""
    positions = np.arange(len(answers.spec.classes))  # type: ignore[arg-type]
    if not answers.spec.is_multilabel:
        options = {"labels": positions, "average": None, "zero_division": np.nan}
        return np.asarray(_sklearn().recall_score(targets, answers.guesses, **options))
    return _by_label(_sklearn().recall_score, targets, answers.guesses, zero_division=np.nan)


def _by_label(score: Callable[..., float], marks: NDArray[Any], given: NDArray[Any], **options: Any) -> Doubles:
    """scikit-learn would take a single column of labels for two classes."""
    return np.array([score(column, own, **options) for column, own in zip(marks.T, given.T, strict=True)])


def _both_answers(marks: NDArray[np.bool_], classes: NDArray[Any]) -> NDArray[np.bool_]:
    for who, columns in (("no sample", ~marks.any(axis=0)), ("every sample", marks.all(axis=0))):
        if columns.any():
            raise _UndefinedError(f"{who} has the label {quoted(classes[columns].tolist(), 5)}")
    return marks


def _ranked(score: Callable[..., float], targets: NDArray[Any], answers: Predictions) -> float:
    """The mean over the classes or labels, each against the rest. Of two classes, only one counts."""
    classes = np.asarray(answers.spec.classes)
    chances = answers.chances
    marks = targets
    if not answers.spec.is_multilabel:
        marks = targets[:, None] == np.arange(len(classes))
    _both_answers(marks, classes)
    if len(classes) == 2 and not answers.spec.is_multilabel:
        positive = [1 if answers.spec.positive is None else answers.spec.positive]
        marks = marks[:, positive]
        chances = chances[:, positive]
    return float(_by_label(score, marks, chances).mean())


def _balanced_accuracy(targets: NDArray[Any], answers: Predictions) -> float:
    if not answers.spec.is_multilabel:
        return float(np.nanmean(recalls(targets, answers)))  # scikit-learn's own warns of a class that is only guessed.
    marks = _both_answers(targets, np.asarray(answers.spec.classes))
    return float(_by_label(_sklearn().balanced_accuracy_score, marks, answers.guesses).mean())


def _f1_macro(targets: NDArray[Any], answers: Predictions) -> float:
    if answers.spec.is_multilabel:
        return float(_by_label(_sklearn().f1_score, targets, answers.guesses, zero_division=0).mean())
    return float(_sklearn().f1_score(targets, answers.guesses, average="macro", zero_division=0))


def _worst_recall(targets: NDArray[Any], answers: Predictions) -> float:
    if answers.spec.is_multilabel and not targets.any():
        raise _UndefinedError("no sample has any label")
    return float(np.nanmin(recalls(targets, answers)))


def _by_target(values: NDArray[Any], answers: Predictions) -> list[Doubles]:
    """A map's positions count as samples."""
    return [it.reshape(-1, it.shape[-1]).astype(np.float64) for it in (values, answers.outputs)]


def _r2(values: NDArray[Any], answers: Predictions) -> float:
    true, given = _by_target(values, answers)
    if (true == true[0]).all(axis=0).any():
        raise _UndefinedError("a target has only one value")
    return float(_sklearn().r2_score(true, given))


class _Named(NamedTuple):
    title: str
    score: Callable[[NDArray[Any], Predictions], float]
    is_for_regression: bool = False
    is_share: bool = False
    is_error: bool = False


_NAMED = {
    "balanced_accuracy": _Named("balanced accuracy", _balanced_accuracy, is_share=True),
    "f1_macro": _Named("macro F1", _f1_macro),
    "roc_auc": _Named("ROC AUC", lambda *given: _ranked(_sklearn().roc_auc_score, *given)),
    "average_precision": _Named(
        "average precision", lambda *given: _ranked(_sklearn().average_precision_score, *given)
    ),
    "worst_recall": _Named("worst recall", _worst_recall, is_share=True),
    "mae": _Named("MAE", lambda *given: _sklearn().mean_absolute_error(*_by_target(*given)), True, is_error=True),
    "rmse": _Named("RMSE", lambda *given: _sklearn().root_mean_squared_error(*_by_target(*given)), True, is_error=True),
    "r2": _Named("R\N{SUPERSCRIPT TWO}", _r2, True),
}
_TAKEN = ("loss", "accuracy", "alive", "multiplies", "sparsity", "file_bytes", "seconds", "label")


def title_of(name: str) -> str:
    return _NAMED[name].title if name in _NAMED else name


def is_share(name: str) -> bool:
    """Whether it reads best as a percentage."""
    return name == "accuracy" or (name in _NAMED and _NAMED[name].is_share)


def is_error(name: str) -> bool:
    """Whether lower is better."""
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
    found: dict[str, str | Function] = {}
    for item in [metrics] if isinstance(metrics, str | Mapping) else metrics:
        if not isinstance(item, str | Mapping):
            raise TypeError(f'each of metrics ({item!r:.60}) must be a name, or a dict such as {{"profit": function}}')
        for name, how in item.items() if isinstance(item, Mapping) else [(item, item)]:
            if isinstance(name, str) and isinstance(how, str) and how == name:
                _check_named(name, spec)
            else:
                _check_function(name, how)
            if found.setdefault(str(name), how) != how:
                raise ValueError(f"metrics gives the name {name!r} to two functions")
    return found if any(map(callable, found.values())) else tuple(found)


def _check_named(name: str, spec: TaskSpec) -> None:
    suited = [known for known, it in _NAMED.items() if it.is_for_regression == (spec.task == REGRESSION)]
    if name in ("loss", "accuracy"):
        raise ValueError(f"metrics must leave out {name!r}, which is always reported")
    if name not in suited:
        problem = f"does not suit the task, {spec.task}" if name in _NAMED else "is not known"
        raise ValueError(f"metrics names {name!r:.60}, which {problem}; choose among {quoted(suited)}")


def _check_function(name: object, function: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a name in metrics ({name!r:.60}) must be a string")
    if not callable(function):
        raise TypeError(f"metrics[{name!r:.60}] ({function!r:.60}) must be a function of y and the model's outputs")
    if not name or as_unicode(name) != name or name in _NAMED or name in _TAKEN:
        raise ValueError(f"a function in metrics must have a valid name that is not taken, unlike {name!r:.60}")


def functions_in(metrics: Metrics) -> dict[str, Function]:
    return {name: it for name, it in metrics.items() if callable(it)} if isinstance(metrics, Mapping) else {}


def measured(
    metrics: Metrics, y: Any, targets: NDArray[Any], answers: Predictions
) -> tuple[dict[str, float], list[str]]:
    """Each metric's value, and a warning for each that has none. `y` is the user's form of `targets`."""
    values = {}
    warnings = []
    functions = functions_in(metrics)
    y = np.asarray(answers.spec.in_order(y)) if metrics else y
    for name in metrics:
        try:
            if name in functions:
                values[name] = _users_score(name, functions[name], y, answers)
            elif not np.isfinite(answers.outputs).all():
                raise _UndefinedError("the model's outputs are not all finite")
            else:
                truth = quantities(y, "y") if answers.spec.classes is None else targets
                values[name] = float(_NAMED[name].score(truth, answers))
        except _UndefinedError as error:
            values[name] = math.nan
            warnings.append(f"The metric {name!r} is NaN, as {error}.")
    return values, warnings


def _users_score(name: str, function: Function, y: NDArray[Any], answers: Predictions) -> float:
    try:
        value = function(y.copy(), answers.outputs.astype(np.float32))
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
