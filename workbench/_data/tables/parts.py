"""From a table with a target column to the encoded parts of a data set."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._checks import whole_number
from workbench._data.part import Part, checked_part, is_share, split_rows
from workbench._data.tables.cells import missing_among, mostly_numbers
from workbench._data.tables.encoder import Encoder, encode, encode_by_input, gather_rows
from workbench._data.tables.fitting import fit_encoder, warn_of_lookalikes
from workbench._data.tables.table import NotNumbersError, Table, find_column, frame_table
from workbench._data.targets import CLASSIFICATION, REGRESSION, checked_labels, resolve_task
from workbench._notices import counted, warn

_LONGEST_LABEL = 200


def column_list(drop: Any) -> list[Any]:
    """`drop` as a list; one name alone is not a list of its letters."""
    return list(drop) if isinstance(drop, Iterable) and not isinstance(drop, str) else [drop]


def encode_table(
    table: Table,
    target: Hashable,
    drop: Iterable[Hashable],
    validation: Any,
    test: Any,
    task: str | None,
    seed: int,
    read_other: Callable[[Any, str], Table],
) -> tuple[Part, Part, Part | None, str, Encoder]:
    """The arguments of `Dataset._from_parts`. `read_other` opens a validation or test table."""
    seed, share = whole_number("seed", seed), is_share(validation)
    target = find_column(target, table.columns, table.source, "target")
    dropped = [find_column(name, table.columns, table.source, "drop") for name in column_list(drop)]
    if target in dropped:
        raise ValueError(f"drop must not name the target, {target!r}")
    if task is None and table.columns[target].dtype.name == "category":
        task = CLASSIFICATION
    inputs, labels = _take_labels(table.without(dropped), target, task)
    name = f"column {target!r}"
    task = resolve_task(task, labels, name)

    def other_part(other: Any, role: str) -> Part:
        if isinstance(other, tuple | list) and len(other) == 2:
            rows, y = frame_table(other[0], f"{role} x"), other[1]
        else:
            rows = read_other(other, role)
            rows, y = _take_labels(rows, find_column(target, rows.columns, rows.source, "target"), task)
        return checked_part(encode(encoder, rows), y, f"{role} x", f"{role} y").snapshot()

    if share:
        train_rows, validation_rows = split_rows(labels, name, task, float(validation), seed)
        encoder = fit_encoder(inputs, train_rows)
        by_input = encode_by_input(encoder, inputs)
        del table, inputs  # A file's columns make room for the rows.
        train, held_out = (Part(gather_rows(by_input, rows), labels[rows]) for rows in (train_rows, validation_rows))
    else:
        encoder = fit_encoder(inputs, np.arange(len(labels), dtype=np.int64))
        train, held_out = Part(encode(encoder, inputs), labels.copy()), other_part(validation, "validation")
    return train, held_out, None if test is None else other_part(test, "test"), task, encoder


def _take_labels(table: Table, target: str, task: str | None) -> tuple[Table, NDArray[Any]]:
    """The other columns and the labels, of the rows that have one."""
    if len(table) == 0:
        raise ValueError(f"{table.source} must not be empty, but has no rows")
    labels, present = _read_labels(table, target, task)
    if len(labels) == 0:
        raise ValueError(f"the target, column {target!r} of {table.source}, is empty in every row")
    if absent := len(present) - len(labels):
        first = table.locate(int(table.columns[target].index[int(present.argmin())]))
        warn(f"Dropped {counted(absent, 'row')} of {table.source} with no {target!r}, the first at {first}.")
    inputs = table.without([target]).keep_rows(present)
    inputs.decimal = table.decimal or (table.inferred_decimal if table.from_file else None)
    return inputs, checked_labels(labels, f"column {target!r}")


def _read_labels(table: Table, target: str, task: str | None) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """The labels that are there, and which rows have one. A DataFrame's keep their type; a file's are parsed."""
    column = table.columns[target]
    if not table.from_file and (task != REGRESSION or table.is_numeric(target)):
        present = column.notna().to_numpy()
        if not table.is_numeric(target):
            codes, values = table.texts(target)
            _check_lengths(values, target)
            present = np.array([value != "" for value in values])[codes]
        return np.asarray(column[present].to_numpy()), present
    numeric = table.is_numeric(target) or table.holds_truths(target) or mostly_numbers(table.sample(target))
    if numeric or task == REGRESSION:
        try:
            return _number_labels(table, target)
        except NotNumbersError as error:
            if task != CLASSIFICATION:
                raise ValueError(f'{error}; correct it, or pass task="classification" if it is a class') from None
    codes, values = table.texts(target)
    _check_lengths(values, target)
    missing = missing_among(values)
    warn_of_lookalikes([value for value in values if value not in missing], target)
    present = np.array([value not in missing for value in values])[codes]
    return np.array(values)[codes[present]], present


def _number_labels(table: Table, target: str) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    values = table.numbers(target)
    present = ~np.isnan(values)
    values = values[present]
    if not table.is_numeric(target) and table.holds_truths(target):
        return values.astype(bool), present
    whole = (values == np.rint(values)).all() and (np.abs(values) <= 2**53).all()
    return (values.astype(np.int64) if whole else values), present


def _check_lengths(values: list[str], target: str) -> None:
    # In an array of strings, every row takes the room of the longest.
    if (longest := max(map(len, values))) > _LONGEST_LABEL:
        raise ValueError(
            f"the target, column {target!r}, looks like free text: it has a label of {longest:,} characters, "
            f"over the limit of {_LONGEST_LABEL}"
        )
