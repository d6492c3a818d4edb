"""Step 1: a file's bytes as UTF-8 with plain line ends, whatever they were saved as, and its lines as cells."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import chardet

from workbench._data.limits import MAX_CSV_BYTES, gibibytes

_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1\x15": "a Parquet file",
    b"\x93NUMPY": "a NumPy array",
}
# A table holds too little prose to tell code pages apart: given a choice, chardet takes "Tromsø" for Thai.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
BLANKS = " "
"""The separator of aligned columns. It stands for any run of spaces and tabs."""

_HEAD_BYTES = 1 << 16
_QUOTED = re.compile(rb'("[^"\n]*")')


def read_text(path: Path, encoding: str | None) -> bytes:
    """The file as UTF-8 without a byte-order mark, every line ending in a line feed alone."""
    if (size := path.stat().st_size) > MAX_CSV_BYTES:
        raise ValueError(
            f"{path.name} takes {gibibytes(size)}, over the limit of {gibibytes(MAX_CSV_BYTES)} for a CSV file; "
            "save its numbers with np.save and pass Dataset a memory-mapped array"
        )
    content = path.read_bytes()
    for start, kind in _NOT_TEXT.items():
        if content.startswith(start):
            raise ValueError(f"{path.name} is {kind}, not CSV text; read it with pandas and use Dataset.from_frame")
    content = _as_utf8(content, encoding, path.name).removeprefix(codecs.BOM_UTF8).removesuffix(b"\x1a")
    if b"\r" in content:
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if (nul := content.find(b"\0")) >= 0:
        line = content.count(b"\n", 0, nul) + 1
        raise ValueError(
            f"line {line} of {path.name} holds a NUL byte: the file is damaged, is not text, or needs encoding="
        )
    return content


def _as_utf8(content: bytes, encoding: str | None, source: str) -> bytes:
    if not encoding:
        detected = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS, compat_names=False)
        encoding = detected["encoding"] or "utf-8"  # None means binary, and the error should still name a line.
        if encoding == "ascii":  # It is UTF-8 already, and a large file is slow to copy twice.
            return content
    try:
        return content.decode(encoding).encode()
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(f"line {line} of {source} is not valid {encoding}; pass the right encoding=") from None
    except (LookupError, TypeError):
        raise ValueError(f"encoding ({encoding!r}) must name a text encoding for {source}, such as 'cp1252'") from None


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


def as_parsed(content: bytes, sep: str) -> bytes:
    """The text as the parsers take it under that separator."""
    content = _with_double_quotes(content, sep)
    return _with_plain_blanks(content) if sep == BLANKS else content


def _with_double_quotes(content: bytes, sep: str) -> bytes:
    """The text with single-quoted cells in double quotes. An apostrophe in one is doubled, escaped or in a word."""
    if b"'" not in content or sep == "'":
        return content
    marks = rb" \t" if sep == BLANKS else re.escape(sep.encode())
    spaces = b"" if sep == BLANKS else b" *"
    cell = re.compile(
        rb"""(?<![^%b\n])%b(?:"(?:[^"]|"")*+"|'((?:[^'\\\n]|''|\\'?|(?<=\w)'(?=\w))*)'%b(?![^%b\n]))"""
        % (marks, spaces, spaces, marks)
    )
    separator = re.compile(rb"(?<=\S)[ \t]+(?=\S)" if sep == BLANKS else marks)

    def width(line: bytes) -> int:
        return len(separator.findall(line))

    lines = cell.sub(b"x", content[:_HEAD_BYTES]).splitlines()
    usual = Counter(width(line) for line in lines if line.strip()).most_common(1)

    def requoted(found: re.Match[bytes]) -> bytes:
        if (text := found[1]) is None:
            return found[0]
        if separator.search(text):  # In a row that is full as it stands, these are two cells: '90s,the dogs'
            end = content.find(b"\n", found.end())
            line = content[content.rfind(b"\n", 0, found.start()) + 1 : end if end >= 0 else None]
            if usual and width(_QUOTED.sub(b"x", line)) == usual[0][0]:
                return found[0]
        return b'"%b"' % text.replace(b"''", b"'").replace(b"\\'", b"'").replace(b'"', b'""')

    return cell.sub(requoted, content)


def _with_plain_blanks(content: bytes) -> bytes:
    """Aligned text as the parsers take it: only spaces between cells, and none at the ends of a line."""
    if b"\t" in content:
        parts = _QUOTED.split(content)
        parts[::2] = [part.replace(b"\t", b" ") for part in parts[::2]]
        content = b"".join(parts)
    return b"\n".join(line.strip(b" ") for line in content.split(b"\n"))
