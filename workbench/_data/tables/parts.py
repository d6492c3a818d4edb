"""From a table with its target columns to the encoded parts of a data set."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._checks import flag, whole_number
from workbench._data.cells import missing_among, mostly_numbers
from workbench._data.goal import by_name
from workbench._data.part import Part, checked_part, is_share, split_rows, with_labels_like
from workbench._data.tables.encoder import Encoder, encode, encode_by_input, gather_rows
from workbench._data.tables.fitting import fit_encoder, warn_of_lookalikes
from workbench._data.tables.table import NotNumbersError, Table, TableRows, find_column, frame_table
from workbench._data.targets import CLASSIFICATION, MULTILABEL, REGRESSION, checked_labels, resolve_task
from workbench._notices import counted, quoted, warn

_LONGEST_LABEL = 200


def column_list(drop: Any) -> list[Any]:
    """`drop` as a list; one name alone is not a list of its letters."""
    return list(drop) if isinstance(drop, Iterable) and not isinstance(drop, str) else [drop]


def target_list(target: Any) -> list[Any]:
    names = column_list(target)
    if not names:
        raise ValueError("target ([]) must name at least one column")
    return names


def encode_table(
    table: Table,
    targets: Iterable[Hashable],
    drop: Iterable[Hashable],
    validation: Any,
    test: Any,
    task: str | None,
    scale_targets: bool | None,
    seed: int,
    read_other: Callable[[Any, str], Table],
) -> tuple[Part, Part, Part | None, str, Encoder, list[str] | None, bool | None]:
    """The arguments of `Dataset._from_parts`. `read_other` opens a validation or test table."""
    seed, share = whole_number("seed", seed), is_share(validation)
    scales = None if scale_targets is None else flag("scale_targets", scale_targets)
    names = [find_column(target, table.columns, table.source, "target") for target in targets]
    dropped = [find_column(name, table.columns, table.source, "drop") for name in column_list(drop)]
    for target in names:
        if target in dropped:
            raise ValueError(f"drop must not name the target, {target!r}")
        if names.count(target) > 1:
            raise ValueError(f"target must name each column once, but has {target!r} more often")
    if len(names) > 1 and task == CLASSIFICATION:
        raise ValueError(
            f'target ({quoted(names)}) must be one column for task="classification"; '
            'for columns of 0 and 1 pass task="multilabel"'
        )
    if task is None and len(names) == 1 and table.columns[names[0]].dtype.name == "category":
        task = CLASSIFICATION
    inputs, labels = _take_labels(table.without(dropped), names, task)
    name = f"column {names[0]!r}" if len(names) == 1 else "the target"
    task = resolve_task(task, labels, name, likely_quantities=scales or len(names) > 1)

    def other_part(other: Any, role: str) -> Part:
        if isinstance(other, tuple | list) and len(other) == 2:
            rows, y = frame_table(other[0], f"{role} x"), by_name(other[1], names)
        else:
            rows = read_other(other, role)
            rows, y = _take_labels(rows, [find_column(it, rows.columns, rows.source, "target") for it in names], task)
        part = checked_part(encode(encoder, rows), y, f"{role} x", f"{role} y")
        cells = TableRows(replace(rows), np.arange(len(rows)))
        return replace(with_labels_like(part, labels, role).snapshot(), cells=cells)

    if share:
        train_rows, validation_rows = split_rows(labels, name, task, float(validation), seed)
        encoder = fit_encoder(inputs, train_rows)
        by_input = encode_by_input(encoder, inputs)
        kept = replace(inputs)
        train, held_out = (
            Part(gather_rows(by_input, rows), labels[rows], cells=TableRows(kept, rows))
            for rows in (train_rows, validation_rows)
        )
    else:
        encoder = fit_encoder(inputs, np.arange(len(labels), dtype=np.int64))
        train = Part(encode(encoder, inputs), labels.copy(), cells=TableRows(replace(inputs), np.arange(len(labels))))
        held_out = other_part(validation, "validation")
    kept_names = names if len(names) > 1 or task == MULTILABEL else None
    return train, held_out, None if test is None else other_part(test, "test"), task, encoder, kept_names, scales


def encoded_again(parts: Iterable[Part], encoder: Encoder) -> list[Part]:
    """The parts of a table's data set, with the inputs that another encoder makes of their cells."""
    encoded: dict[Table, NDArray[np.float32]] = {}
    again = []
    for part in parts:
        assert part.cells is not None
        table, rows = part.cells
        if table not in encoded:
            encoded[table] = encode_by_input(encoder, replace(table))  # The copy takes the parsed columns with it.
        again.append(replace(part, source=gather_rows(encoded[table], rows)))
    return again


def _take_labels(table: Table, targets: list[str], task: str | None) -> tuple[Table, NDArray[Any]]:
    """The other columns and the labels, of the rows that have all theirs."""
    if len(table) == 0:
        raise ValueError(f"{table.source} must not be empty, but has no rows")
    is_one = len(targets) == 1 and task != MULTILABEL
    read = [_read_labels(table, it, task) if is_one else _read_one_of_several(table, it, task) for it in targets]
    for target, (values, there) in zip(targets, read, strict=True):
        if len(values) == 0:
            raise ValueError(f"the target, column {target!r} of {table.source}, is empty in every row")
        if absent := len(there) - len(values):
            first = table.locate(int(table.columns[target].index[int(there.argmin())]))
            warn(f"Dropped {counted(absent, 'row')} of {table.source} with no {target!r}, the first at {first}.")
    present = np.logical_and.reduce([there for _, there in read])
    if not present.any():
        raise ValueError(f"no row of {table.source} has a value in each of the target columns, {quoted(targets)}")
    labels = read[0][0] if is_one else np.stack([values[present[there]] for values, there in read], axis=1)
    inputs = table.without(targets).keep_rows(present)
    inputs.decimal = table.decimal or (table.inferred_decimal if table.from_file else None)
    return inputs, checked_labels(labels, f"column {targets[0]!r}")


def _read_one_of_several(table: Table, target: str, task: str | None) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    try:
        values, present = _number_labels(table, target)
    except NotNumbersError as error:
        raise ValueError(f"{error}; several targets must all be numbers, or true and false") from None
    if task == MULTILABEL and (wrong := (values != 0) & (values != 1)).any():
        place = table.place(target, int(np.flatnonzero(present)[wrong.argmax()]))
        raise ValueError(f"{place} is {values[wrong][0]}, and the labels of a multi-label task must be 0 or 1")
    return values, present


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
