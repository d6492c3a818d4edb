"""Step 3: pandas parses the rows into columns. Whatever it might misread is kept as text, for a closer look."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from workbench._data.cells import MISSING_NUMBER, mostly_numbers, text_of
from workbench._data.csv.rows import Rows
from workbench._data.limits import MAX_COLUMNS
from workbench._data.tables.table import Table, infer_decimal, match_column
from workbench._extras import pd
from workbench._notices import warn

_TOTALS = re.compile(r"(grand |sub)?totals?:?|sum(me)?:?|gesamt:?", re.I)
_AVERAGES = re.compile(r"(average|mean):?", re.I)
_SUM_TOLERANCE = 0.005  # of a sum, whose terms were rounded for display


# No file holds this, so while the decimal mark is unknown pandas parses whole numbers and leaves the rest as text.
_NO_DECIMAL_MARK = "\x01"


def read_columns(rows: Rows, drop: Sequence[str | int], decimal: str | None) -> Table:
    names = rows.layout.names
    point_is_usual = rows.layout.sep == ","
    dropped = {match_column(name, names, rows.source) for name in drop}
    samples = {
        name: [text_of(row.cells[position]) for row in rows.layout.rows if position < len(row.cells)]
        for position, name in enumerate(names)
    }
    numeric = {name: cells for name, cells in samples.items() if mostly_numbers(cells)}
    kept_numeric = {name: cells for name, cells in numeric.items() if name not in dropped}
    decimal = decimal or infer_decimal(kept_numeric, point_is_usual)[0]
    frame = _checked_frame(rows, numeric, decimal)
    locate = rows.locator(len(frame))
    frame = _without_blank_rows(frame)
    columns = {
        name: column
        for name, (_, column) in zip(names, frame.items(), strict=False)
        if name in dropped or not name.startswith("Unnamed: ") or column.notna().any()
    }
    return _without_totals(Table(columns, rows.source, locate, True, decimal, point_is_usual), dropped)


def _checked_frame(rows: Rows, numeric: Collection[str], decimal: str | None) -> pd.DataFrame:
    """A DataFrame of every row, blank ones too. A column is numbers if pandas can parse all of it, else text."""
    names = rows.layout.names
    as_numbers = {position for position, name in enumerate(names) if name in numeric}
    width = max(len(names), len(next(rows.records()).cells), *(len(row.cells) for row in rows.layout.rows))
    try:
        frame = _parse(rows, width, as_numbers, decimal)
    except pd.errors.ParserError:
        width = rows.check_all()
        try:
            frame = _parse(rows, width, as_numbers, decimal)
        except pd.errors.ParserError as error:
            *_, last = rows.records()
            raise ValueError(f"line {last.line} of {rows.source} opens a quote that is never closed") from error
    if mixed := {position for position in as_numbers if frame[position].dtype.kind not in "iuf"}:
        frame = _parse(rows, width, as_numbers - mixed, decimal)
    # A short row lacks its last cell, and a long one has something beyond it.
    suspects = frame[len(names) - 1].isna().to_numpy()
    for position in range(len(names), width):
        suspects = suspects | frame[position].notna().to_numpy()
    rows.check_suspects(suspects)
    return frame


def _parse(rows: Rows, width: int, as_numbers: set[int], decimal: str | None) -> pd.DataFrame:
    if width > 2 * MAX_COLUMNS:
        raise ValueError(f"{rows.source} has a row of {width:,} cells, over the limit of {MAX_COLUMNS:,} columns")
    missing: Any = {position: MISSING_NUMBER if position in as_numbers else [""] for position in range(width)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # Such a column is read again, as text.
        return pd.read_csv(
            rows.lines(),
            sep=rows.layout.sep,
            header=None,
            names=range(width),
            dtype={position: object for position in range(width) if position not in as_numbers},
            decimal=decimal or _NO_DECIMAL_MARK,
            na_values=missing,
            keep_default_na=False,
            skipinitialspace=rows.has_leading_spaces(),  # It costs pandas half as much time again.
            skip_blank_lines=False,
        )


def _without_blank_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """The frame without the rows that are empty or white space. It looks at few cells of a full table."""
    blank = frame.index
    for _, column in sorted(frame.items(), key=lambda item: item[1].dtype == object):
        cells = column if len(blank) == len(frame) else column[blank]
        blank = blank[cells.isna() | (cells.dtype == object and cells.str.isspace().eq(True))]
        if blank.empty:
            return frame
    return frame.drop(blank)


def _without_totals(table: Table, ignored: Collection[str | None]) -> Table:
    """Drop the last rows that are called totals or averages, and are. Numbers in columns `ignored` do not count."""
    last = len(table) - 1
    for name, column in table.columns.items():
        cell = column.iloc[-1] if last > 0 else None
        word = cell.strip() if isinstance(cell, str) else ""
        is_average = bool(_AVERAGES.fullmatch(word)) and (column == cell).sum() == 1
        if is_average or _TOTALS.fullmatch(word):
            found = f"{table.place(name, last)} holds {cell!r}"
            agree, has_outlier = _compare_last_row(
                table, [other for other in table.columns if other not in ignored], is_average
            )
            if agree:
                kind = "means" if is_average else "sums"
                warn(f"Dropped the last row: {found}, and its numbers are the {kind} of the rows above.")
                return _without_totals(table.keep_rows(np.arange(len(table)) < last), ignored)
            if is_average or has_outlier:
                kind = "averages" if is_average else "totals"
                warn(f"The last row is used as a sample, but {found}; if it is a row of {kind}, delete it.")
    return table


def _compare_last_row(table: Table, names: list[str], with_means: bool) -> tuple[bool, bool]:
    """Whether the last row's numbers are the sums or means above them, and whether any is far beyond its column."""
    agree = []
    has_outlier = False
    for name in names:
        try:
            numbers = table.numbers(name)
        except ValueError:  # Words; or a typo, which is reported when the column is encoded.
            continue
        above = numbers[:-1][~np.isnan(numbers[:-1])]
        last = numbers[-1]
        if not np.isnan(last) and (last or above.any()):
            if with_means and len(above):
                agree.append(np.isclose(last, above.mean(), rtol=_SUM_TOLERANCE, atol=0.02 * above.std()))
            else:
                agree.append(np.isclose(last, above.sum(), rtol=_SUM_TOLERANCE, atol=1e-9 * np.abs(above).sum()))
            has_outlier |= bool(abs(last) > 2 * np.abs(above).max(initial=0))
    return bool(agree) and all(agree), has_outlier
