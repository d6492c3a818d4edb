"""Finds a CSV file's separator and header, from its first lines and the name of the target."""

import contextlib
import csv
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from workbench._data.cells import is_number, text_of
from workbench._data.limits import MAX_COLUMNS
from workbench._data.names import name_key, no_such_column
from workbench._data.table import checked_names

_SEPARATORS = (",", ";", "\t", "|")
_HEAD_BYTES = 1 << 20
_HEAD_RECORDS = 300
_HEADER_WITHIN = 100


class Record(NamedTuple):
    """One row's cells, and the lines (counted from 1) on which it starts and ends."""

    cells: list[str]
    line: int
    last_line: int

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


@dataclass(frozen=True)
class Layout:
    """`names` ends at the last named column; `rows` are the first records below the header."""

    sep: str
    names: list[str]
    header: Record
    rows: list[Record]


def records(lines: Iterable[bytes], sep: str, source: str, first_line: int = 1) -> Iterator[Record]:
    """The records of these lines, divided as pandas divides them."""
    reader = csv.reader(map(bytes.decode, lines), delimiter=sep, skipinitialspace=True)
    line = first_line
    try:
        for cells in reader:
            yield Record(cells, line, first_line + reader.line_num - 1)
            line = first_line + reader.line_num
    except csv.Error:
        raise ValueError(
            f"line {line} of {source} has a cell of over {csv.field_size_limit():,} characters, "
            "or a quote that is never closed"
        ) from None


def find_layout(content: bytes, target: object, sep: str | None, source: str) -> Layout:
    """The header is the first row that names the target, under a separator that also fits the rows below it."""
    lines = _head(content, source)
    heads = {option: _first_records(lines, option, source) for option in ((sep,) if sep else _SEPARATORS)}
    headers = {option: at for option, head in heads.items() if (at := _find_header(head, target)) is not None}
    if len(headers) > 1:
        fit = {option: _fit(heads[option], at) for option, at in headers.items()}
        headers = {option: at for option, at in headers.items() if fit[option] == max(fit.values())}
    if len(headers) > 1:
        raise ValueError(f"{source} could be separated by {' or '.join(map(repr, headers))}; pass sep=")
    if not headers:
        raise _no_header(lines, target, sep, source)
    ((sep, at),) = headers.items()
    head = heads[sep]
    header, above = head[at], head[at - 1] if at else None
    if above and above.filled >= header.filled > 2 and any(is_number(cell.strip()) for cell in above.cells):
        raise ValueError(
            f"line {header.line} of {source} names the target {target!r}, but line {above.line} above it looks "
            "like data; the file must begin with a header that names its columns"
        )
    return Layout(
        sep, checked_names(_names(header), f"the header on line {header.line} of {source}"), header, head[at + 1 :]
    )


def _head(content: bytes, source: str) -> list[bytes]:
    lines = content[:_HEAD_BYTES].splitlines(keepends=True)
    if len(content) > _HEAD_BYTES:
        lines.pop()
        if not lines:
            raise ValueError(
                f"line 1 of {source} is over the limit of 1 MiB; a table has {MAX_COLUMNS:,} columns at most"
            )
    if not any(line.strip() for line in lines):
        raise ValueError(f"{source} is empty")
    return lines


def _first_records(lines: list[bytes], sep: str, source: str) -> list[Record]:
    found: list[Record] = []
    # Under a wrong separator any record may be endless. Under the right one, the full read reports it.
    with contextlib.suppress(ValueError):
        found.extend(islice((record for record in records(lines, sep, source) if record.filled), _HEAD_RECORDS))
    return found


def _find_header(head: list[Record], target: object) -> int | None:
    key = name_key(target)
    usual = _usual_width(head)
    naming = [
        at
        for at, record in enumerate(head[:_HEADER_WITHIN])
        if record.filled > 1 and any(name_key(name) == key for name in _names(record))
    ]
    # A title may mention the target too, but it is narrower than the table.
    wide = (at for at in naming if len(head[at].cells) >= usual and 2 * head[at].filled > head[-1].filled)
    return next(wide, naming[0] if naming else None)


def _usual_width(head: list[Record]) -> int:
    widths = Counter(len(record.cells) for record in head if record.filled > 1)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _fit(head: list[Record], at: int) -> float:
    """The share of rows that are as wide as the header."""
    return sum(len(record.cells) == len(head[at].cells) for record in head[at:]) / len(head[at:])


def _names(header: Record) -> list[str]:
    names = [text_of(cell) for cell in header.cells]
    names[0] = names[0].removeprefix("# ")  # as np.savetxt writes a header
    while names and not names[-1]:
        names.pop()
    return [name or f"Unnamed: {position}" for position, name in enumerate(names)]


def _no_header(lines: list[bytes], target: object, sep: str | None, source: str) -> ValueError:
    """The error for a target that no line names, with the columns that the file seems to have."""
    try:
        sample = io.StringIO(b"".join(lines[:50]).decode()).read(4096)
        sep = sep or csv.Sniffer().sniff(sample, "".join(_SEPARATORS)).delimiter
    except csv.Error:
        sep = max(_SEPARATORS, key=sample.count)
    head = _first_records(lines, sep, source)
    header = next((record for record in head if len(record.cells) == _usual_width(head) and record.filled > 1), None)
    if header is None:
        return ValueError(
            f"{source} has no header of two or more columns, one of them {target!r}, separated by {sep!r}; "
            "if another character separates them, pass sep="
        )
    return no_such_column(target, _names(header), f"{source} (line {header.line}, separated by {sep!r})", "target")
