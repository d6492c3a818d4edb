"""Decides what each column of a table is, and learns its encoding from the training rows."""

import re
from collections import Counter
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from workbench._data.cells import is_number, missing_among, mostly_numbers, spelling_key
from workbench._data.limits import MAX_CATEGORIES, MAX_DECLARED_CATEGORIES
from workbench._data.tables.encoder import CategoryColumn, Encoder, NumberColumn
from workbench._data.tables.table import NotNumbersError, Table
from workbench._notices import listed, quoted, warn

_FEW_VALUES = 20
_MIN_CODES = 5
_LETTERS_AND_DIGITS = re.compile(r"(?=.*\d).*[^\W\d_]")
_NUMBER_AND_UNIT = re.compile(r"[-+]?[\d.,]+\s*(\D.*)")
_IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[\W_])(id|idx|index|key|no|nr|row|serial)\.?$|^id[\W_]|^#$|^unnamed: \d+$|^row.?n\w*$)|[a-z]I[Dd]$"
)


class _UnusableError(Exception):
    """Says why a column cannot be an input."""


class EncoderFit:
    """The encoding of each column that can be an input, learnt from some rows. Only `encoder` gives the warnings.

    The numbers in the columns `kept` are never taken for identifiers.
    """

    def __init__(self, table: Table, rows: NDArray[np.int64], kept: Collection[str]) -> None:
        self._source = table.source
        self._left_out: dict[str, str] = {}
        self._warnings: list[str] = []
        self.columns: list[NumberColumn | CategoryColumn] = []
        for name in table.columns:
            try:
                column = _fit_column(table, name, rows, self._warnings)
                if isinstance(column, NumberColumn) and name not in kept:
                    _refuse_identifier(table, name, rows)
                self.columns.append(column)
            except _UnusableError as reason:
                self._left_out[name] = str(reason)

    def leave_out_counters(self, names: Collection[str]) -> None:
        self.columns = [column for column in self.columns if column.name not in names]
        for name in names:
            self._left_out[name] = f"{name!r} counts the rows; if it is a measurement, pass drop={{{name!r}: False}}"

    def encoder(self) -> Encoder:
        left_out = [f"{name!r} ({reason})" for name, reason in self._left_out.items()]
        if not self.columns:
            reasons = f": left out {listed(left_out)}" if left_out else " beside the target"
            raise ValueError(f"{self._source} has no column to use as an input{reasons}")
        for notice in self._warnings:
            warn(notice)
        if left_out:
            warn(f"Left out of the inputs: {listed(left_out, 30)}. Name such columns in drop= to silence this.")
        return Encoder(self.columns)


def lookalike_warnings(values: Collection[str], name: str) -> list[str]:
    """A warning of categories such as 'Yes' and 'yes', which may or may not be meant as one, if there are any."""
    spellings = Counter(map(spelling_key, values))
    if alike := sorted((value for value in values if spellings[spelling_key(value)] > 1), key=spelling_key):
        return [f"Column {name!r} has values that look alike, but are kept as different categories: {quoted(alike)}."]
    return []


def _fit_column(table: Table, name: str, rows: NDArray[np.int64], warnings: list[str]) -> NumberColumn | CategoryColumn:
    dtype = table.columns[name].dtype
    if dtype.name == "category":
        return _fit_categories(table, name, rows, warnings, declared=True)
    if dtype.kind in "mMc":
        raise _UnusableError(f"of type {dtype}; derive plain numbers from it")
    if table.is_numeric(name) or table.holds_booleans(name):
        return _fit_numbers(table, name, rows)
    sample = table.sample(name)
    if mostly_numbers(sample):
        try:
            return _fit_numbers(table, name, rows)
        except NotNumbersError as error:
            if codes := _codes_among(table.texts(name).values):
                return _fit_codes(table, name, rows, warnings, codes)
            # A few values, each of them common, are levels such as 1, 2 and 3+. Otherwise the text is a typo.
            if len(table.texts(name).values) > min(_FEW_VALUES, len(table) // 4):
                raise ValueError(
                    f"{error}; correct or empty the cell, or drop the column. "
                    'If it holds categories, pass Dataset.from_frame a column of dtype "category"'
                ) from None
            warnings.append(f"The column is read as categories, since {error}.")
    elif len(set(sample)) > 2 * MAX_CATEGORIES:  # Spares a million identifiers from being counted.
        raise _UnusableError(_many_values(f"over {2 * MAX_CATEGORIES}"))
    return _fit_categories(table, name, rows, warnings, declared=False)


def _codes_among(values: list[str]) -> list[str]:
    """The cells that mix letters and digits, if they are too many to be typos and too varied to be one unit."""
    mixed = [value for value in values if _LETTERS_AND_DIGITS.match(value) and not is_number(value)]
    with_unit = [found[1].casefold() for value in mixed if (found := _NUMBER_AND_UNIT.fullmatch(value))]
    is_unit = len(with_unit) == len(mixed) and len(set(with_unit)) == 1
    return mixed if len(mixed) >= _MIN_CODES and len(values) > _FEW_VALUES and not is_unit else []


def _fit_codes(
    table: Table, name: str, rows: NDArray[np.int64], warnings: list[str], codes: list[str]
) -> CategoryColumn:
    try:
        column = _fit_categories(table, name, rows, warnings, declared=False)
    except _UnusableError:
        raise _UnusableError(f"codes such as {quoted(codes[:1])}, like an identifier") from None
    warnings.append(f"Column {name!r} is read as categories, since it holds codes such as {quoted(codes[:1])}.")
    return column


def _fit_numbers(table: Table, name: str, rows: NDArray[np.int64]) -> NumberColumn:
    values = table.numbers(name)[rows]
    if (missing := np.isnan(values)).any():
        values = values[~missing]
    if len(values) == 0:
        raise _UnusableError("empty in every training row")
    if values.min() == values.max():
        return NumberColumn(name, float(values[0]), 1.0, float(values[0]))
    return NumberColumn(name, float(values.mean()), float(values.std()) or 1.0, _median(values))


def _median(values: NDArray[np.float64]) -> float:
    """The median, which reorders `values`. NumPy vectorises a partition at one place, but not those of np.median."""
    middle = len(values) // 2
    values.partition(middle)
    return float(values[middle] if len(values) % 2 else (values[:middle].max() + values[middle]) / 2)


def _refuse_identifier(table: Table, name: str, rows: NDArray[np.int64]) -> None:
    """Refuse whole numbers under an identifier's name that nearly all differ, or count up as in joined tables."""
    if _IDENTIFIER_NAME.search(name):
        column = table.numbers(name)
        values = column[rows][~np.isnan(column[rows])]
        distinct = len(np.unique(values))
        counts_up = distinct > _FEW_VALUES and (np.diff(column) == 1).mean() > 0.9
        if (values == np.rint(values)).all() and (distinct > max(3, 0.9 * len(values)) or counts_up):
            raise _UnusableError("an identifier, by its name and its distinct whole numbers")


def _fit_categories(
    table: Table, name: str, rows: NDArray[np.int64], warnings: list[str], *, declared: bool
) -> CategoryColumn:
    codes, values = table.texts(name)
    missing = {""} if declared else missing_among(values)
    tally = np.bincount(codes[rows], minlength=len(values)).tolist()
    counts = {
        value: count for value, count in sorted(zip(values, tally, strict=True)) if count and value not in missing
    }
    if not counts:
        raise _UnusableError("empty in every training row")
    present = sum(counts.values())
    if declared and len(counts) > MAX_DECLARED_CATEGORIES:
        raise _UnusableError(f"{len(counts):,} categories, over the limit of {MAX_DECLARED_CATEGORIES:,}")
    rarely_repeats = len(counts) > max(_FEW_VALUES, present / 2) or len(counts) == present > 5
    if not declared and (len(counts) > MAX_CATEGORIES or rarely_repeats):
        raise _UnusableError(_many_values(f"{len(counts):,}"))
    warnings += lookalike_warnings(counts, name)
    return CategoryColumn(name, tuple(counts), max(counts, key=counts.__getitem__))


def _many_values(count: str) -> str:
    return f"{count} distinct values, like an identifier, a date or free text"
