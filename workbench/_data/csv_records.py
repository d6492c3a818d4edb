"""A CSV file's lines, divided into cells as pandas divides them."""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

BLANKS = " "
"""The separator of aligned columns. It stands for any run of spaces and tabs."""

_QUOTED = re.compile(rb'("[^"\n]*")')


class Record(NamedTuple):
    """One row's cells, and the lines (counted from 1) on which it starts and ends."""

    cells: list[str]
    line: int
    last_line: int

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def records(lines: Iterable[bytes], sep: str, source: str, first_line: int = 1) -> Iterator[Record]:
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


def with_plain_blanks(content: bytes) -> bytes:
    """Aligned text as the parsers take it: only spaces between cells, and none at the ends of a line."""
    if b"\t" in content:
        parts = _QUOTED.split(content)
        parts[::2] = [part.replace(b"\t", b" ") for part in parts[::2]]
        content = b"".join(parts)
    return b"\n".join(line.strip(b" ") for line in content.split(b"\n"))
