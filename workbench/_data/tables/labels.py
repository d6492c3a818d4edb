"""Reads a table's target columns."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._data.cells import missing_among, mostly_numbers, spelling_key
from workbench._data.tables.fitting import lookalike_warnings
from workbench._data.tables.table import NotNumbersError, Table
from workbench._data.targets import CLASSIFICATION, MULTILABEL, REGRESSION, checked_labels
from workbench._notices import counted, listed, quoted, warn

_MAX_LABEL_LENGTH = 200
_TYPO_SHARE = 0.05


def take_labels(table: Table, targets: list[str], task: str | None) -> tuple[Table, NDArray[Any], NDArray[np.bool_]]:
    """The input columns and the labels of the rows that have every target, and a mask of those rows."""
    if len(table) == 0:
        raise ValueError(f"{table.source} must not be empty, but has no rows")
    is_single = len(targets) == 1 and task != MULTILABEL
    read = _read_labels if is_single else _read_one_of_several
    columns = [read(table, target, task) for target in targets]
    for target, (values, has_label) in zip(targets, columns, strict=True):
        if len(values) == 0:
            raise ValueError(f"the target, column {target!r} of {table.source}, is empty in every row")
        if absent := len(has_label) - len(values):
            first = table.locate(int(table.columns[target].index[int(has_label.argmin())]))
            warn(f"Dropped {counted(absent, 'row')} of {table.source} with no {target!r}, the first at {first}.")
    present = np.logical_and.reduce([has_label for _, has_label in columns])
    if not present.any():
        raise ValueError(f"no row of {table.source} has a value in each of the target columns, {quoted(targets)}")
    labels = (
        columns[0][0] if is_single else np.stack([values[present[has_label]] for values, has_label in columns], axis=1)
    )
    inputs = table.without(targets).keep_rows(present)
    inputs.decimal = table.decimal or (table.inferred_decimal if table.from_file else None)
    return inputs, checked_labels(labels, f"column {targets[0]!r}"), present


def _read_one_of_several(table: Table, target: str, task: str | None) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """The values of one of several target columns, and a mask of their rows."""
    try:
        values, present = _number_labels(table, target)
    except NotNumbersError as error:
        raise ValueError(f"{error}; several targets must all be numbers, or true and false") from None
    if task == MULTILABEL and (wrong := (values != 0) & (values != 1)).any():
        place = table.place(target, int(np.flatnonzero(present)[wrong.argmax()]))
        raise ValueError(f"{place} is {values[wrong][0]}, and the labels of a multi-label task must be 0 or 1")
    return values, present


def _read_labels(table: Table, target: str, task: str | None) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """The labels that are present, and a mask of their rows. A DataFrame's keep their type; a file's are parsed."""
    column = table.columns[target]
    if not table.from_file and (task != REGRESSION or table.is_numeric(target)):
        present = column.notna().to_numpy()
        if not table.is_numeric(target):
            codes, values = table.texts(target)
            _check_lengths(values, target)
            present = np.array([value != "" for value in values])[codes]
        return np.asarray(column[present].to_numpy()), present
    numeric = table.is_numeric(target) or table.holds_booleans(target) or mostly_numbers(table.sample(target))
    if numeric or task == REGRESSION:
        try:
            return _number_labels(table, target)
        except NotNumbersError as error:
            if task != CLASSIFICATION:
                raise ValueError(f'{error}; correct it, or pass task="classification" if it is a class') from None
    codes, values = table.texts(target)
    _check_lengths(values, target)
    missing = missing_among(values)
    present = np.array([value not in missing for value in values])[codes]
    counts = dict(zip(values, np.bincount(codes[present], minlength=len(values)).tolist(), strict=True))
    intended = _typos({value: count for value, count in counts.items() if count}, target, task)
    return np.array([intended.get(value, value) for value in values])[codes[present]], present


def _typos(counts: dict[str, int], target: str, task: str | None) -> dict[str, str]:
    """The rare labels that are another spelling of a common one, such as 'yes.' of 'Yes', and what each means."""
    usual = {spelling_key(label): label for label in sorted(counts, key=counts.__getitem__)}
    intended = {label: usual[spelling_key(label)] for label in counts if label != usual[spelling_key(label)]}
    typos = {
        label: other
        for label, other in intended.items()
        if counts[label] <= max(1, _TYPO_SHARE * counts[other]) < counts[other]
    }
    if typos:
        pairs = listed(f"{label!r} as {other!r}" for label, other in typos.items())
        warn(f"Column {target!r} has values that look alike, and the rare ones are read as the usual: {pairs}.")
    for notice in lookalike_warnings([label for label in counts if label not in typos], target):
        if task != CLASSIFICATION:
            label = next(label for label in intended if label not in typos)
            raise ValueError(
                f"the target, column {target!r}, has the labels {quoted([intended[label], label])}, which look alike; "
                'spell each class in one way, or pass task="classification" if they are different classes'
            )
        warn(notice)
    return typos


def _number_labels(table: Table, target: str) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    values = table.numbers(target)
    present = ~np.isnan(values)
    values = values[present]
    if not table.is_numeric(target) and table.holds_booleans(target):
        return values.astype(bool), present
    whole = (values == np.rint(values)).all() and (np.abs(values) <= 2**53).all()
    return (values.astype(np.int64) if whole else values), present


def _check_lengths(values: list[str], target: str) -> None:
    # In an array of strings, every row takes the room of the longest.
    if (longest := max(map(len, values))) > _MAX_LABEL_LENGTH:
        raise ValueError(
            f"the target, column {target!r}, looks like free text: it has a label of {longest:,} characters, "
            f"over the limit of {_MAX_LABEL_LENGTH}"
        )
