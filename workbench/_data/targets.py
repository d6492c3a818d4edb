"""A user's labels, and the class indices or float32 rows that the engine trains on."""

import numbers
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._data.inputs import as_array, check_finite
from workbench._notices import quoted

CLASSIFICATION = "classification"
REGRESSION = "regression"
MULTILABEL = "multilabel"
MAX_GUESSED_CLASSES = 20


def checked_labels(y: Any, name: str) -> NDArray[Any]:
    """Return `y` as an array of strings, booleans or finite numbers, with nothing missing."""
    labels = as_array(y, name)
    if labels.ndim == 0:
        raise TypeError(f"{name} must be an array with one label a sample, not {type(y).__name__}")
    if labels.dtype.kind == "U" and isinstance(y, list | tuple):
        labels = np.array(y, dtype=object)  # NumPy would turn the NaN of ["a", nan] into the class "nan"
    if labels.dtype.kind in "OT":
        labels = _from_objects(labels.astype(object), name)
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8")
    if labels.dtype.kind not in "biufU":
        raise TypeError(f"{name} must hold strings, booleans or real numbers, not {labels.dtype}")
    if 0 in labels.shape[1:]:
        raise ValueError(f"{name} must have shape (samples,) or (samples, *outputs), not {labels.shape}")
    check_finite(labels, name)
    return labels


def resolve_task(task: object, labels: NDArray[Any], name: str, *, likely_quantities: bool = False) -> str:
    """The task asked for or, where the labels leave no doubt, the one that they imply."""
    if task is not None:
        if not isinstance(task, str) or task not in (CLASSIFICATION, REGRESSION, MULTILABEL):
            raise ValueError(f"task ({task!r:.60}) must be {CLASSIFICATION!r}, {REGRESSION!r}, {MULTILABEL!r} or None")
        return task
    if labels.ndim > 2 or (labels.dtype.kind == "f" and (labels != np.rint(labels)).any()):
        return REGRESSION
    if labels.ndim == 2 and labels.shape[1] > 1:
        if likely_quantities and not np.isin(labels, (0, 1)).all():
            return REGRESSION
        one_column = "y.argmax(axis=1)" if name == "y" else "one column of labels"
        raise ValueError(
            f"{name} has {labels.shape[1]} columns and no fractional number: for one-hot classes pass {one_column}, "
            'for several outputs pass task="regression", and for several labels to a row task="multilabel"'
        )
    if labels.dtype.kind == "U" and len(_sampled_distinct(labels)) <= MAX_GUESSED_CLASSES:
        return CLASSIFICATION
    distinct = len(_distinct(labels))
    if distinct <= MAX_GUESSED_CLASSES:
        return CLASSIFICATION
    if labels.dtype.kind != "U":
        if likely_quantities:
            return REGRESSION
        raise ValueError(
            f"{name} holds {distinct} distinct whole numbers, which could be classes or quantities; "
            'pass task="classification" or task="regression"'
        )
    if distinct > len(labels) / 2:
        raise ValueError(
            f"{name} holds {distinct} distinct strings in {len(labels)} rows, such as {labels.flat[0].item()!r:.60}, "
            'which looks like an identifier or free text; if they are classes pass task="classification"'
        )
    return CLASSIFICATION


def find_classes(parts: Sequence[tuple[str, NDArray[Any]]]) -> NDArray[Any]:
    """The sorted distinct labels of the named parts of a data set."""
    first_name, first = parts[0]
    for name, labels in parts[1:]:
        _check_same_kind(labels, name, first, first_name)
    classes = np.unique(np.concatenate([_distinct(_one_label_per_row(labels, name)) for name, labels in parts]))
    if len(classes) < 2:
        raise ValueError(f"{first_name} must hold at least two classes, but every label is {classes[0].item()!r}")
    classes.flags.writeable = False
    return classes


def regression_targets(y: Any, name: str) -> NDArray[Any]:
    """A regression's targets as (samples, *outputs), in their own type."""
    labels = checked_labels(y, name)
    if labels.dtype.kind == "U":
        raise TypeError(f"{name} must hold numbers for regression, not text such as {_preview(labels.ravel()[:1])}")
    return labels[:, None] if labels.ndim == 1 else labels


def multilabel_targets(y: Any, name: str, width: int | None = None) -> NDArray[np.bool_]:
    """Multi-label targets as booleans of shape (samples, labels)."""
    labels = checked_labels(y, name)
    labels = labels[:, None] if labels.ndim == 1 else labels
    if labels.ndim > 2 or width not in (None, labels.shape[1]):
        raise ValueError(f"{name} (shape {labels.shape}) must have shape (samples, {width or 'labels'})")
    if (wrong := (labels != 0) & (labels != 1)).any():
        row, column = np.argwhere(wrong)[0]
        raise ValueError(
            f"{name} must hold only 0 and 1 for a multi-label task, "
            f"but row {row}, column {column} is {labels[row, column].item()!r:.60}"
        )
    return np.array(labels, bool, order="C")


def encode_targets(y: Any, classes: NDArray[Any] | None, name: str = "y") -> NDArray[Any]:
    """int32 positions in `classes`, or float32 (samples, *outputs) if `classes` is None."""
    if classes is None:
        return np.array(regression_targets(y, name), dtype=np.float32, order="C")
    labels = _one_label_per_row(checked_labels(y, name), name)
    if len(labels) == 0:
        return np.empty(0, np.int32)
    classes = np.asarray(classes)
    _check_same_kind(labels, name, classes, "the classes")
    order = np.argsort(classes)
    positions = order[np.searchsorted(classes[order], labels).clip(max=len(classes) - 1)]
    unknown = classes[positions] != labels
    if unknown.any():
        raise ValueError(
            f"{name} holds {_preview(np.unique(labels[unknown]))}, not among the classes {_preview(classes)}"
        )
    return np.asarray(positions, dtype=np.int32)


def classes_to_json(classes: NDArray[Any] | None) -> list[Any] | None:
    """The classes as a list of JSON strings, booleans or numbers."""
    return None if classes is None else list(np.asarray(classes).tolist())


def classes_from_json(saved: Any) -> NDArray[Any] | None:
    """Undo `classes_to_json`, refusing anything that it could not have written."""
    if saved is None:
        return None
    kinds = {type(label) for label in saved} if isinstance(saved, list) else set()
    if kinds not in ({str}, {bool}, {int}, {float}, {int, float}) or len(set(saved)) != len(saved):
        raise ValueError(f"classes must be a list of distinct labels of one type, not {saved!r:.80}")
    classes = checked_labels(saved, "classes")
    classes.flags.writeable = False
    return classes


def absent_classes(labels: NDArray[Any], classes: NDArray[Any]) -> NDArray[Any]:
    """The classes that none of the labels has."""
    unsampled = classes[~np.isin(classes, _sampled_distinct(labels))]
    return unsampled[~np.isin(unsampled, _distinct(labels))] if len(unsampled) else unsampled


def _sampled_distinct(labels: NDArray[Any]) -> NDArray[Any]:
    """The distinct labels among a thousand from all over."""
    return np.unique(labels.ravel()[:: labels.size // 1000 + 1])


def _distinct(labels: NDArray[Any]) -> NDArray[Any]:
    """The sorted distinct labels. Only a sample and the labels that it missed are sorted, since strings sort slowly."""
    labels = labels.ravel()
    common = _sampled_distinct(labels)
    found = common[np.searchsorted(common, labels).clip(max=len(common) - 1)] == labels
    return np.union1d(common, labels[~found])


def _one_label_per_row(labels: NDArray[Any], name: str) -> NDArray[Any]:
    if labels.ndim > 2 or (labels.ndim == 2 and labels.shape[1] > 1):
        raise ValueError(
            f"{name} must have one class a sample, not shape {labels.shape}; for one-hot rows pass their argmax(axis=1)"
        )
    return labels.reshape(-1)


def _check_same_kind(labels: NDArray[Any], name: str, others: NDArray[Any], others_name: str) -> None:
    if (labels.dtype.kind == "U") != (others.dtype.kind == "U"):
        raise TypeError(
            f"{name} must hold labels like those of {others_name}, {_preview(np.unique(others))}, "
            f"not {_preview(np.unique(labels))}"
        )


def _from_objects(labels: NDArray[Any], name: str) -> NDArray[Any]:
    """An array of objects as one of strings or of numbers."""
    values = labels.ravel().tolist()
    kinds = set(map(type, values))
    for family in (str, bytes, numbers.Real | np.bool_):
        if all(issubclass(kind, family) for kind in kinds):
            array = np.array(values).reshape(labels.shape)
            return array.astype(np.float64) if array.dtype == object else array
    if all(issubclass(kind, numbers.Real | Decimal) for kind in kinds):  # as a database gives them
        return labels.astype(np.float64)
    is_text = isinstance(values[0], str)
    index, offender = next(
        (index, value)
        for index, value in enumerate(values)
        if not isinstance(value, str if is_text else numbers.Real | np.bool_)
    )
    raise ValueError(
        f"{name} must hold only strings or only numbers, with none missing, "
        f"but {name}[{index // max(1, labels[:1].size)}] is {offender!r:.60}"
    )


def _preview(labels: NDArray[Any]) -> str:
    return f"[{quoted(labels[:11].tolist())}]"
