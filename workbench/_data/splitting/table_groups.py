"""Finds the identical and the overlapping rows of a table, before it is encoded."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._data.splitting.groups import Groups, found_groups
from workbench._data.tables.encoder import (
    CategoryColumn,
    Column,
    NumberColumn,
    WithheldColumn,
)
from workbench._data.tables.table import Table, find_column


class _SideBySide:
    """Columns that can be indexed as one matrix, without the memory for one. A missing number equals another."""

    ndim = 2

    def __init__(self, columns: Sequence[NDArray[Any]]) -> None:
        self._columns = columns
        self.shape = len(columns[0]), len(columns)

    def __getitem__(self, key: Any) -> NDArray[np.float64]:
        rows, columns = key if isinstance(key, tuple) else (key, slice(None))
        values = np.stack([column[rows] for column in self._columns[columns]], axis=1, dtype=np.float64)
        values[np.isnan(values)] = np.finfo(np.float64).max
        return values


def groups_in(table: Table, columns: Sequence[Column], rows: NDArray[np.intp] | slice) -> Groups | None:
    """The identical and the overlapping rows, judged by those columns before they are encoded."""
    numbers = [it.name for it in columns if isinstance(it, NumberColumn)]
    names = {
        it.name: find_column(it.name, table.columns, table.source, "the input")
        for it in columns
        if not isinstance(it, WithheldColumn)
    }
    values: list[NDArray[Any]] = [table.numbers(names[name])[rows] for name in numbers]
    values += [table.texts(names[it.name]).codes[rows] for it in columns if isinstance(it, CategoryColumn)]
    series: dict[str, list[int]] = {}
    for position, name in enumerate(numbers):  # Lags have names such as load_1 and load_2.
        series.setdefault(re.sub(r"[\d\W_]+|lag", "", name), []).append(position)
    return found_groups(_SideBySide(values), [range(len(numbers)), *series.values()])
