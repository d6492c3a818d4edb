"""Reads a CSV file into a table: pandas parses, and whatever it might misread is kept as text for a closer look."""

from __future__ import annotations

import os
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from workbench._checks import flag
from workbench._data.csv.columns import without_totals
from workbench._data.csv.layout import find_layout
from workbench._data.csv.rows import Body
from workbench._data.csv.text import BLANKS, read_text, with_plain_blanks
from workbench._data.limits import MAX_COLUMNS, existing_file
from workbench._data.tables.cells import MISSING_NUMBER, mostly_numbers, text_of
from workbench._data.tables.names import match_column
from workbench._data.tables.table import Table, frame_table, infer_decimal

# No file holds this, so while the decimal mark is unknown pandas parses whole numbers and leaves the rest as text.
_NO_DECIMAL_MARK = "\x01"


@dataclass(frozen=True)
class CsvReader:
    """The options of `Dataset.from_csv`, which hold for its validation and test files too."""

    target: str | int
    drop: Sequence[str | int]
    header: bool | None
    sep: str | None
    decimal: str | None
    encoding: str | None

    def __post_init__(self) -> None:
        if self.header is not None:
            object.__setattr__(self, "header", flag("header", self.header))
        if self.sep == r"\s+":  # as pandas spells it
            object.__setattr__(self, "sep", BLANKS)
        sep = self.sep
        if sep is not None and not (isinstance(sep, str) and len(sep) == 1 and sep.isascii() and sep not in '"\r\n\0'):
            raise ValueError(f"sep ({sep!r}) must be one ASCII character, such as ',', ';' or '\\t'")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal ({self.decimal!r}) must be '.' or ','")

    def read_other(self, other: Any, role: str) -> Table:
        """A validation or test table, from a path or a DataFrame."""
        return self.read(other) if isinstance(other, str | os.PathLike) else frame_table(other, role)

    def read(self, path: str | os.PathLike[str]) -> Table:
        file = existing_file(path)
        content = read_text(file, self.encoding)
        layout = find_layout(content, self.target, self.sep, self.header, file.name)
        body = Body(with_plain_blanks(content) if layout.sep == BLANKS else content, layout, file.name)
        if not layout.rows:
            body.check_all_rows()
            raise ValueError(f"{file.name} has no rows below its header on line {layout.lines_above}")
        for record in layout.rows[:-1]:  # The last may be cut short by the end of the sample.
            body.check_row(record)

        dropped = {match_column(name, layout.names, file.name) for name in self.drop}
        samples = {
            name: [text_of(row.cells[position]) for row in layout.rows if position < len(row.cells)]
            for position, name in enumerate(layout.names)
        }
        numeric = {name: cells for name, cells in samples.items() if mostly_numbers(cells)}
        telling = {name: cells for name, cells in numeric.items() if name not in dropped}
        point_is_usual = layout.sep == ","
        decimal = self.decimal or infer_decimal(telling, point_is_usual)[0]

        columns = _read_columns(body, numeric, decimal)
        table = Table(columns, file.name, body.locator(), True, decimal, point_is_usual)
        table = table.keep_rows(~_blank_rows(table))
        unnamed = [name for name in table.columns if name.startswith("Unnamed: ")]
        table = table.without(name for name in unnamed if name not in dropped and table.columns[name].isna().all())
        return without_totals(table, dropped)


def _read_columns(body: Body, numeric: Collection[str], decimal: str | None) -> dict[str, pd.Series[Any]]:
    """Every record of the body, blank ones too. A column is numbers if pandas can parse all of it, else text."""
    names = body.layout.names
    as_numbers = {position for position, name in enumerate(names) if name in numeric}
    width = max(len(names), len(next(body.records()).cells), *(len(row.cells) for row in body.layout.rows))
    try:
        frame = _parse(body, width, as_numbers, decimal)
    except pd.errors.ParserError:
        width = body.check_all_rows()
        try:
            frame = _parse(body, width, as_numbers, decimal)
        except pd.errors.ParserError as error:
            *_, last = body.records()
            raise ValueError(f"line {last.line} of {body.source} opens a quote that is never closed") from error
    if mixed := {position for position in as_numbers if frame[position].dtype.kind not in "iuf"}:
        frame = _parse(body, width, as_numbers - mixed, decimal)
    # A short row lacks its last cell, and a long one has something beyond it.
    suspects = frame[len(names) - 1].isna().to_numpy()
    for position in range(len(names), width):
        suspects = suspects | frame[position].notna().to_numpy()
    body.check_rows(suspects)
    return {name: frame[position] for position, name in enumerate(names)}


def _parse(body: Body, width: int, as_numbers: set[int], decimal: str | None) -> pd.DataFrame:
    if width > 2 * MAX_COLUMNS:
        raise ValueError(f"{body.source} has a row of {width:,} cells, over the limit of {MAX_COLUMNS:,} columns")
    missing: Any = {position: MISSING_NUMBER if position in as_numbers else [""] for position in range(width)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # Such a column is read again, as text.
        return pd.read_csv(
            body.lines(),
            sep=body.layout.sep,
            header=None,
            names=range(width),
            dtype={position: object for position in range(width) if position not in as_numbers},
            decimal=decimal or _NO_DECIMAL_MARK,
            na_values=missing,
            keep_default_na=False,
            skipinitialspace=body.has_leading_spaces(),  # It costs pandas half as much time again.
            skip_blank_lines=False,
        )


def _blank_rows(table: Table) -> NDArray[np.bool_]:
    rows = np.arange(len(table))
    for column in sorted(table.columns.values(), key=lambda column: column.dtype.kind == "O"):
        if not len(rows):
            break
        cells = column.to_numpy()[rows]
        empty = pd.isna(cells)
        if cells.dtype.kind == "O":
            empty[~empty] = [cell.isspace() for cell in cells[~empty]]
        rows = rows[empty]
    blank = np.zeros(len(table), dtype=bool)
    blank[rows] = True
    return blank
