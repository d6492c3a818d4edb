"""What a model is to predict, and so what its outputs mean. Data sets, networks and their files all carry one."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from workbench._checks import flag, real_number
from workbench._data.cells import text_of
from workbench._data.targets import (
    CLASSIFICATION,
    MULTILABEL,
    REGRESSION,
    absent_classes,
    classes_from_json,
    classes_to_json,
    encode_targets,
    find_classes,
    multilabel_targets,
    regression_targets,
)
from workbench._graph.store import Doubles
from workbench._notices import quoted, warn

_MAX_UNSCALED_SIZE = 20
_RARE_SHARE = 1 / 3


class Scaling(NamedTuple):
    """The mean and scale of each target, along the last axis. All are float32 numbers, as a network holds them."""

    mean: tuple[float, ...]
    scale: tuple[float, ...]

    @classmethod
    def of(cls, values: NDArray[Any]) -> Self:
        columns = values.reshape(-1, values.shape[-1])
        mean = columns.mean(axis=0, dtype=np.float64).astype(np.float32)
        spread = columns.std(axis=0, dtype=np.float64).astype(np.float32)
        is_constant = (columns.min(axis=0) == columns.max(axis=0)) | (spread < 1e-30)
        return cls(tuple(mean.tolist()), tuple(np.where(is_constant, 1, spread).tolist()))

    def standardised(self, values: NDArray[Any]) -> Doubles:
        return np.asarray((values - np.array(self.mean)) / self.scale)

    def restored(self, values: NDArray[Any]) -> Doubles:
        return np.asarray(values * np.array(self.scale) + self.mean)

    @property
    def forward(self) -> tuple[Doubles, Doubles]:
        """The factor and shift of `restored`."""
        return np.array(self.scale), np.array(self.mean)

    @property
    def backward(self) -> tuple[Doubles, Doubles]:
        """The factor and shift of `standardised`."""
        return 1 / np.array(self.scale), -np.array(self.mean) / self.scale


@dataclass(frozen=True, eq=False)
class TaskSpec:
    """The task, its classes or target columns, and what training data has shown of its inputs and targets."""

    classes: NDArray[Any] | None = None
    """The classes, or with `is_multilabel` the names of the labels; None for a regression."""
    is_multilabel: bool = False
    columns: tuple[str, ...] | None = None
    """The names of a regression's targets, if they are several columns of a table."""
    scaling: Scaling | None = None
    positive: int | None = None
    """The index of the positive one of two classes, if training data has shown it."""
    byte_inputs: bool | None = None
    """Whether a whole number among the inputs means value / 255, if training data has shown it."""
    scales_by_default: bool = False
    """Whether nobody asked for `scaling`, so that an experiment may fit it to its model."""

    @property
    def task(self) -> str:
        return REGRESSION if self.classes is None else MULTILABEL if self.is_multilabel else CLASSIFICATION

    def is_binary(self, width: int) -> bool:
        """Whether each of `width` outputs is a binary decision of its own."""
        return self.classes is not None and (self.is_multilabel or width == 1)

    def check_width(self, width: int) -> None:
        if self.classes is not None and len(self.classes) > max(width, 2):
            raise ValueError(f"it lists {len(self.classes)} classes for {width} outputs")
        for targets in (self.classes if self.is_multilabel else None, self.columns, *(self.scaling or ())):
            if targets is not None and len(targets) != width:
                raise ValueError(f"it lists {len(targets)} targets for {width} outputs")

    def in_order(self, y: Any) -> Any:
        """`y`, with its columns in the targets' order if it is a DataFrame that has them by name."""
        is_named = self.task == MULTILABEL and np.asarray(self.classes).dtype.kind == "U"
        return by_name(y, np.asarray(self.classes).tolist() if is_named else self.columns)

    def encode(self, y: Any, name: str = "y") -> NDArray[Any]:
        """What engines train on: int32 positions in `classes`, a mark for each label, or float32 values."""
        y = self.in_order(y)
        if self.classes is not None and self.is_multilabel:
            return multilabel_targets(y, name, len(self.classes))
        if self.scaling is None:
            return encode_targets(y, self.classes, name)
        values = regression_targets(y, name)
        width = len(self.scaling.mean)
        if values.shape[-1] != width:
            raise ValueError(f"{name} must have {width} values a sample, not {values.shape[-1]}")
        return np.asarray(self.scaling.standardised(values), np.float32, order="C")

    @property
    def without_observed(self) -> Self:
        """The spec without what was only observed in the data. The digests that name saved runs are of this."""
        return replace(self, positive=None, byte_inputs=None)

    def with_byte_inputs(self, byte_inputs: bool | None) -> Self:
        return replace(self, byte_inputs=byte_inputs)

    def to_json(self) -> dict[str, Any]:
        optional = {
            "multilabel": self.task == MULTILABEL,
            "target_columns": self.columns and list(self.columns),
            "target_scaling": self.scaling and {name: list(value) for name, value in self.scaling._asdict().items()},
        }
        saved = {"classes": classes_to_json(self.classes)} | {key: value for key, value in optional.items() if value}
        observed = {"positive": self.positive, "byte_inputs": self.byte_inputs}
        return saved | {key: value for key, value in observed.items() if value is not None}

    @classmethod
    def from_json(cls, saved: Any) -> Self:
        columns = saved.get("target_columns")
        scaling = saved.get("target_scaling")
        if scaling is not None:
            mean = tuple(real_number("each mean", value) for value in scaling["mean"])
            scaling = Scaling(mean, tuple(real_number("each scale", value, above=0) for value in scaling["scale"]))
        classes = classes_from_json(saved["classes"])
        is_multilabel = flag("multilabel", saved.get("multilabel", False))
        if (classes is None and is_multilabel) or (classes is not None and (columns or scaling)):
            raise ValueError("it describes both a classifier and a regression")
        positive = saved.get("positive")
        if positive is not None and (type(positive) is not int or positive not in (0, 1)):
            raise ValueError(f"positive ({positive!r:.60}) must be 0 or 1")
        byte_inputs = flag("byte_inputs", saved["byte_inputs"]) if "byte_inputs" in saved else None
        return cls(classes, is_multilabel, columns and tuple(map(str, columns)), scaling, positive, byte_inputs)


def column_names(y: Any) -> list[str] | None:
    """The column names of `y`, if it is a DataFrame whose columns have distinct names that are not integers."""
    pandas = sys.modules.get("pandas")  # Without it there is no DataFrame, and it is slow to import.
    if pandas is None or not isinstance(y, pandas.DataFrame) or y.columns.dtype.kind in "iu":
        return None
    names = [text_of(name) for name in y.columns]
    return names if len(set(names)) == len(names) else None


def by_name(y: Any, names: Sequence[str] | None) -> Any:
    """Those columns of `y`, if it is a DataFrame that has them all; else `y` as it is."""
    given = column_names(y)
    if names is None or given is None or not set(names) <= set(given):
        return y
    return y.iloc[:, [given.index(name) for name in names]]


def spec_for(
    task: str, parts: Sequence[tuple[str, NDArray[Any]]], names: Sequence[str] | None, scale_targets: bool | None
) -> TaskSpec:
    """The spec of a data set, from the labels of its named parts. The first part is the training set."""
    if scale_targets and task != REGRESSION:
        raise ValueError(
            f'scale_targets (True) is for a regression, and the task is {task}; pass task="regression" if the '
            "targets are quantities"
        )
    if task == REGRESSION:
        values, *_ = [regression_targets(labels, name) for name, labels in parts]
        by_default = scale_targets is None and _is_far_from_one(values, names)
        scaling = Scaling.of(values) if scale_targets or by_default else None
        return TaskSpec(columns=tuple(names) if names else None, scaling=scaling, scales_by_default=by_default)
    if task == MULTILABEL:
        marks, *_ = [multilabel_targets(labels, name) for name, labels in parts]
        classes = np.array(names or range(marks.shape[1]))
        classes.flags.writeable = False
        unseen = classes[~marks.any(axis=0)]
    else:
        classes = find_classes(parts)
        unseen = absent_classes(parts[0][1], classes)
    if len(unseen):
        warn(f"No training row has the label {quoted(unseen.tolist())}, so no network can learn it.")
    if task == MULTILABEL or len(classes) > 2:
        return TaskSpec(classes, task == MULTILABEL)
    # 1 and True are the positive class, but the order of "fault" and "fine" says nothing.
    first_is_rare = classes.dtype.kind == "U" and np.mean(parts[0][1] == classes[0]) < _RARE_SHARE
    return TaskSpec(classes, positive=0 if first_is_rare else 1)


def _is_far_from_one(values: NDArray[Any], names: Sequence[str] | None) -> bool:
    """Whether some target has a size that networks learn badly."""
    mean, spread = map(np.array, Scaling.of(values))
    is_small = spread < 1 / _MAX_UNSCALED_SIZE
    smallness_matters = bool(names) or is_small.mean() >= 0.5  # The corners of an image hardly vary, and need not.
    return bool(((np.maximum(abs(mean), spread) > _MAX_UNSCALED_SIZE) | (is_small & smallness_matters)).any())
