"""Turns a table's rows into a network's inputs, the same way in training and ever after."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._data.cells import MISSING_TEXT, parse_number, text_of
from workbench._data.limits import MAX_ARRAY_BYTES, MAX_DECLARED_CATEGORIES, gibibytes
from workbench._data.tables.table import Table, find_column, frame_table
from workbench._extras import pd
from workbench._kernels.runtime.threads import thread_count
from workbench._notices import counted, listed, quoted, warn

_MISSING = -1
_UNSEEN = -2
_BLOCK_ROWS = 1024
_CHUNK_ROWS = 32 * _BLOCK_ROWS


@dataclass(frozen=True)
class NumberColumn:
    """A column of numbers, which gives one input: (value - mean) / scale. A missing value is `fill`."""

    name: str
    mean: float
    scale: float
    fill: float

    def inputs(self) -> list[tuple[str, str | None, float, float, float]]:
        return [(self.name, None, self.mean, self.scale, self.fill)]

    def write(self, table: Table, name: str, out: NDArray[np.float32]) -> int:
        """Fill `out`, (1, rows), from the table's column `name`; return how many values were missing."""
        values = table.numbers(name)
        missing = np.isnan(values)
        with np.errstate(over="ignore"):
            for start in range(0, len(values), _CHUNK_ROWS):  # The differences then stay in the cache.
                part = slice(start, start + _CHUNK_ROWS)
                np.divide(values[part] - self.mean, self.scale, out=out[0, part], casting="same_kind")
        out[0, missing] = (self.fill - self.mean) / self.scale
        if not np.isfinite(out).all():
            row = int(np.isfinite(out[0]).argmin())
            raise ValueError(f"{table.place(name, row)} is {values[row]}, too far from the training rows for float32")
        return int(np.count_nonzero(missing))


@dataclass(frozen=True)
class CategoryColumn:
    """A column of categories, one-hot encoded. A missing value is `fill`; an unknown one sets no input."""

    name: str
    categories: tuple[str, ...]
    fill: str

    def inputs(self) -> list[tuple[str, str | None, float, float, float]]:
        return [(self.name, category, 0.0, 1.0, float(category == self.fill)) for category in self.categories]

    def write(self, table: Table, name: str, out: NDArray[np.float32]) -> int:
        """Fill `out`, (categories, rows), from the table's column `name`; return how many values were missing."""
        codes, values = table.texts(name)
        known = dict.fromkeys(MISSING_TEXT, _MISSING) | {text: index for index, text in enumerate(self.categories)}
        if table.is_numeric(name):  # A reader has made 1 of "01", as no cell of this table is a word.
            numbers = {text: parse_number(text, ".") for text in self.categories}
            known = {text_of(number.value): known[text] for text, number in numbers.items() if number} | known
        positions = np.array([known.get(text, _UNSEEN) for text in values], dtype=np.int16)[codes]
        missing = positions == _MISSING
        positions[missing] = known[self.fill]
        for position, one_hot in enumerate(out):
            np.equal(positions, position, out=one_hot)
        if unseen := int(np.count_nonzero(positions == _UNSEEN)):
            warn(
                f"Column {name!r} of {table.source} has {counted(unseen, 'value')} that no "
                f"training row has, encoded as none of its categories: "
                f"{quoted((text for text in values if text not in known), 5)}."
            )
        return int(np.count_nonzero(missing))


@dataclass(frozen=True)
class WithheldColumn:
    """A column of categories that the network does not use, and that an export has not named. Its inputs are 0."""

    name: str
    width: int

    def inputs(self) -> list[tuple[str, str | None, float, float, float]]:
        return [(self.name, "", 0.0, 1.0, 0.0)] * self.width


Column = NumberColumn | CategoryColumn | WithheldColumn


class Encoder:
    """The encoder of a table, which turns its rows into a network's inputs.

    You get one from `Dataset.encoder` or `Network.encoder`, and call it as `encoder(frame)`. Its `table` shows what it
    does to each column.
    """

    def __init__(self, columns: Iterable[Column]) -> None:
        self._columns = tuple(columns)

    def __call__(self, frame: pd.DataFrame) -> NDArray[np.float32]:
        """Encode the rows of a DataFrame.

        Warnings count the missing values that were filled, and name the categories that no training row had.

        Args:
            frame: The rows. Its columns are found by name, and those that are not inputs are ignored.

        Returns:
            A float32 array of shape (rows, inputs).

        Raises:
            TypeError: If `frame` is not a DataFrame.
            ValueError: If a column is missing, a column of numbers holds something else, or the result would take over
                4 GiB.
        """
        return encode(self, frame_table(frame, "frame"))

    @property
    def table(self) -> pd.DataFrame:
        """A DataFrame with a row for each input, in order, and the columns `column, category, mean, scale, fill`.

        An input is (value - mean) / scale. The value is the column's number or, if there is a category, 1 when the
        column holds it and 0 when not. Where the cell is missing, the value is `fill`.
        """
        rows = [row for column in self._columns for row in column.inputs()]
        table = pd.DataFrame(rows, columns=["column", "category", "mean", "scale", "fill"])
        # As text, pandas 3 would turn None into NaN, and pandas 2 would not.
        table["category"] = pd.Series([row[1] for row in rows], dtype=object)
        return table

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Encoder) and self._columns == other._columns

    def __hash__(self) -> int:
        return hash(self._columns)

    def __repr__(self) -> str:
        return f"<Encoder: {counted(len(self._columns), 'column')} to {counted(input_count(self), 'input')}>"


def columns_of(encoder: Encoder) -> tuple[Column, ...]:
    return encoder._columns  # noqa: SLF001


def input_count(encoder: Encoder) -> int:
    return sum(len(column.inputs()) for column in columns_of(encoder))


def encode(encoder: Encoder, table: Table) -> NDArray[np.float32]:
    return gather_rows(encode_by_input(encoder, table), np.arange(len(table)))


def encode_by_input(encoder: Encoder, table: Table) -> NDArray[np.float32]:
    """The inputs as (inputs, rows): a column is written several times faster along memory than across it."""
    columns = columns_of(encoder)
    width = input_count(encoder)
    needed = [column.name for column in columns if not isinstance(column, WithheldColumn)]
    names = {name: find_column(name, table.columns, table.source, "the input") for name in needed}
    if shared := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise ValueError(f"{table.source} has one column, {shared[0]!r}, for two inputs of nearly the same name")
    if (size := 4 * len(table) * width) > MAX_ARRAY_BYTES:
        raise ValueError(
            f"{len(table):,} rows of {width:,} inputs would take {gibibytes(size)}, over the limit of "
            f"{gibibytes(MAX_ARRAY_BYTES)}; use fewer rows, or drop columns with many categories"
        )
    x = np.empty((width, len(table)), np.float32)
    start = 0
    filled = {}
    for column in columns:
        stop = start + len(column.inputs())
        if isinstance(column, WithheldColumn):
            x[start:stop] = 0
        else:
            filled[names[column.name]] = column.write(table, names[column.name], x[start:stop])
        start = stop
    if total := sum(filled.values()):
        counts = listed(f"{count:,} in {name!r}" for name, count in filled.items() if count)
        warn(
            f"Filled {counted(total, 'missing value')} of {table.source} with the training rows' median or "
            f"commonest category: {counts}."
        )
    return x


def gather_rows(by_input: NDArray[np.float32], rows: NDArray[np.intp]) -> NDArray[np.float32]:
    """Those rows as (rows, inputs), transposed in blocks that stay in the cache."""
    x = np.empty((len(rows), len(by_input)), np.float32)

    def fill(first: int) -> None:
        for start in range(first, min(first + _CHUNK_ROWS, len(rows)), _BLOCK_ROWS):
            x[start : start + _BLOCK_ROWS] = by_input.take(rows[start : start + _BLOCK_ROWS], axis=1).T

    if len(rows) <= _CHUNK_ROWS:
        fill(0)
    else:
        with ThreadPoolExecutor(thread_count()) as pool:
            list(pool.map(fill, range(0, len(rows), _CHUNK_ROWS)))
    return x


def without_unused(encoder: Encoder, used_inputs: Iterable[int] | NDArray[Any]) -> Encoder:
    """The encoder without the categories of each column that has no used input. It takes positions, or a mask."""
    used = np.zeros(input_count(encoder), bool)
    used[list(used_inputs)] = True
    columns = []
    start = 0
    for column in columns_of(encoder):
        width = len(column.inputs())
        is_withheld = isinstance(column, CategoryColumn) and not used[start : start + width].any()
        columns.append(WithheldColumn(column.name, width) if is_withheld else column)
        start += width
    return Encoder(columns)


def encoder_from_records(records: Any) -> Encoder:
    """Undo `encoder.table.to_dict("records")`, refusing anything that it could not have given."""
    columns: list[dict[str, Any]] = []
    try:
        for name, group in groupby(records, itemgetter("column")):
            inputs = list(group)
            categories = [record["category"] for record in inputs]
            if categories == [None]:
                columns.append({"name": name} | {key: float(inputs[0][key]) for key in ("mean", "scale", "fill")})
            elif set(categories) == {""}:
                columns.append({"name": name, "width": len(inputs)})
            else:
                [fill] = (record["category"] for record in inputs if record["fill"])
                columns.append({"name": name, "categories": categories, "fill": fill})
    except (KeyError, TypeError, ValueError, OverflowError):
        raise ValueError(
            f"an encoding must list each input's column, category, mean, scale and fill, not {records!r:.80}"
        ) from None
    return table_encoder_from_json({"columns": columns})


def table_encoder_to_json(encoder: Encoder) -> dict[str, Any]:
    """The encoder as plain JSON values."""
    columns = [dataclasses.asdict(column) for column in columns_of(encoder)]
    for column in columns:
        if "categories" in column:
            column["categories"] = list(column["categories"])
    return {"columns": columns}


def table_encoder_from_json(saved: Any) -> Encoder:
    """Undo `table_encoder_to_json`, refusing anything that it could not have written."""
    match saved:
        case {"columns": [_, *_] as entries}:
            columns = [_column_from_json(entry) for entry in entries]
            if len({column.name for column in columns}) == len(columns):
                return Encoder(columns)
    raise ValueError(f"an encoder must list its columns, each once, not {saved!r:.80}")


def _column_from_json(saved: Any) -> Column:
    match saved:
        case {"name": str(name), "mean": float(mean), "scale": float(scale), "fill": float(fill)}:
            if scale > 0 and all(map(math.isfinite, (mean, scale, fill))):
                return NumberColumn(name, mean, scale, fill)
        case {"name": str(name), "categories": list(categories), "fill": str(commonest)}:
            texts = {category for category in categories if isinstance(category, str)}
            if len(texts) == len(categories) <= MAX_DECLARED_CATEGORIES and commonest in texts:
                return CategoryColumn(name, tuple(categories), commonest)
        case {"name": str(name), "width": int(width)} if 0 < width <= MAX_DECLARED_CATEGORIES:
            return WithheldColumn(name, width)
    raise ValueError(f"an encoder's column is not valid: {saved!r:.120}")
