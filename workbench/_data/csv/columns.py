"""A spreadsheet's last row may sum the others up, and would pass for a sample."""

import re
from collections.abc import Collection

import numpy as np

from workbench._data.tables.table import Table
from workbench._notices import warn

_TOTALS = re.compile(r"(grand |sub)?totals?:?|sum(me)?:?|gesamt:?", re.I)
_AVERAGES = re.compile(r"(average|mean):?", re.I)
_ROUNDING = 0.005  # of a sum, whose terms were rounded for display


def without_totals(table: Table, unread: Collection[str | None]) -> Table:
    """Drop a last row that is called a total and holds the sums. The numbers in columns `unread` do not count."""
    last = len(table) - 1
    for name, column in table.columns.items():
        cell = column.iloc[-1] if last > 0 else None
        word = cell.strip() if isinstance(cell, str) else ""
        if _AVERAGES.fullmatch(word) and (column == cell).sum() == 1:
            found = f"{table.place(name, last)} holds {cell!r}"
            warn(f"The last row is used as a sample, but {found}; if it is a row of averages, delete it.")
        elif _TOTALS.fullmatch(word):
            found = f"{table.place(name, last)} holds {cell!r}"
            are_sums, stand_out = _compared_with_sums(table, [other for other in table.columns if other not in unread])
            if are_sums:
                warn(f"Dropped the last row: {found}, and its numbers are the sums of the rows above.")
                return table.keep_rows(np.arange(len(table)) < last)
            if stand_out:
                warn(f"The last row is used as a sample, but {found}; if it is a row of totals, delete it.")
    return table


def _compared_with_sums(table: Table, names: list[str]) -> tuple[bool, bool]:
    """Whether all of the last row's numbers are the sums above them, and whether any is far beyond its column."""
    are_sums, stand_out = [], False
    for name in names:
        try:
            numbers = table.numbers(name)
        except ValueError:  # Words; or a slip, which is reported when the column is encoded.
            continue
        above, last = np.nan_to_num(numbers[:-1]), numbers[-1]
        if not np.isnan(last) and (last or above.any()):
            are_sums.append(np.isclose(last, above.sum(), rtol=_ROUNDING, atol=1e-9 * np.abs(above).sum()))
            stand_out |= bool(abs(last) > 2 * np.abs(above).max())
    return bool(are_sums) and all(are_sums), stand_out
