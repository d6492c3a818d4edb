"""Step 2: which lines are rows of data, with the checks that pandas lacks: it pads a short row without a word."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from workbench._data.csv.layout import Layout, find_layout
from workbench._data.csv.text import Record, as_parsed, records


def find_rows(text: bytes, source: str, target: object, sep: str | None, header: bool | None) -> "Rows":
    """The rows of a file. The first are checked here, and the others once pandas has shown which are suspect."""
    layout = find_layout(text, target, sep, header, source)
    rows = Rows(as_parsed(text, layout.sep), layout, source)
    if not layout.rows:
        rows.check_all()
        raise ValueError(f"{source} has no rows below its header on line {layout.lines_above}")
    for record in layout.rows[:-1]:  # The last may be cut short by the end of the sample.
        rows.check(record)
    return rows


def _line_label(lines: Sequence[int], row: int) -> str:
    return f"line {lines[row]}"


@dataclass(frozen=True)
class Rows:
    """The lines of a file below its header."""

    content: bytes
    layout: Layout
    source: str

    def lines(self) -> io.BytesIO:
        stream = io.BytesIO(self.content)
        for _ in range(self.layout.lines_above):
            stream.readline()
        return stream

    def has_leading_spaces(self) -> bool:
        """Whether any cell may start with a space."""
        first = self.content.find(b" ", self.lines().tell())
        starts = (b"\n ", f"{self.layout.sep} ".encode())
        return first >= 0 and any(self.content.find(start, max(0, first - 1)) >= 0 for start in starts)

    def records(self) -> Iterator[Record]:
        return records(self.lines(), self.layout.sep, self.source, self.layout.lines_above + 1)

    def locator(self, count: int) -> Callable[[int], str]:
        """A function that names the line on which each of `count` records starts. It does not keep the file's text."""
        if b'"' in self.content and self._line_count() != count:
            return partial(_line_label, [record.line for record in self.records()])
        first = self.layout.lines_above + 1
        return partial(_line_label, range(first, first + count))

    def check_all(self) -> int:
        """Refuse the first faulty row. Returns the most cells in a row, empty ones at its end included."""
        widest = len(self.layout.names)
        for record in self.records():
            self.check(record)
            widest = max(widest, len(record.cells))
        return widest

    def check_suspects(self, suspects: NDArray[np.bool_]) -> None:
        """Check the rows marked in `suspects`, which has one for each record; all, if some record spans lines."""
        if b'"' in self.content and self._line_count() != len(suspects):
            self.check_all()
        elif suspects.any():
            sep = self.layout.sep
            wanted = len(self.layout.names) - 1
            mark = sep.encode()
            for line in compress(self.lines(), suspects.tolist()):
                plainly_fine = line.count(mark) == wanted and b'"' not in line and sep != " "
                if not plainly_fine and self._fault(next(records([line], sep, self.source))):
                    self.check_all()

    def check(self, record: Record) -> None:
        if fault := self._fault(record):
            raise ValueError(f"line {record.line} of {self.source} {fault}")

    def _line_count(self) -> int:
        return self.content.count(b"\n") + (not self.content.endswith(b"\n")) - self.layout.lines_above

    def _fault(self, record: Record) -> str | None:
        width = len(self.layout.names)
        sep = self.layout.sep
        if record.last_line > record.line and width > 2:
            for cell in record.cells:
                if "\n" in cell and cell.count(sep) >= (width - 1) * cell.count("\n"):
                    return f"opens a quote that swallows the rows down to line {record.last_line}; close it"
        if len(record.cells) == width or not record.filled:
            return None
        count = f"has {len(record.cells)} cell{'s' * (len(record.cells) > 1)}"
        header = self.layout.width_rule
        if len(record.cells) < width:
            return f"{count}, but {header}; complete the row or delete it: {sep.join(record.cells)!r:.80}"
        if any(cell.strip() for cell in record.cells[width:]):
            return f"{count}, but {header}; name every column, and put quotes round a cell that holds {sep!r}"
        return None
