"""A text file's bytes as UTF-8 with plain line ends, whatever they were saved as."""

import codecs
import re
from pathlib import Path

from workbench._data.limits import MAX_CSV_BYTES, gibibytes

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1\x15": "a Parquet file",
    b"\x93NUMPY": "a NumPy array",
}
_PROBE_BYTES = 1 << 16
_NON_ASCII = re.compile(rb"[\x80-\xff]+")
# Western words have an accent here and there. Other alphabets, read as Windows-1252, have nothing else.
_FOREIGN_WORD = re.compile(rb"[\xc0-\xff]{4}|[A-Za-z][\xa3\xa5\xaf\xb1\xb3\xb9\xbc\xbe\xbf][a-z]")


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
        raise ValueError(
            f"line {_line_at(content, nul)} of {path.name} holds a NUL byte: the file is damaged, is not text, "
            "or needs encoding="
        )
    return content


def _as_utf8(content: bytes, encoding: str | None, source: str) -> bytes:
    known = encoding or _marked_encoding(content)
    if known is None and content.isascii():
        return content
    try:
        return _decoded(content, known or "utf-8", source)
    except UnicodeDecodeError as error:
        if known is None and _is_western(content):
            return _decoded(content, "cp1252", source)
        line = content[: error.start].decode(known or "utf-8", "replace").count("\n") + 1
        raise ValueError(
            f"line {line} of {source} is not valid {known or 'UTF-8, nor like Windows-1252'}; "
            f"pass the right encoding={_suggestion(content, error.start)}"
        ) from None


def _decoded(content: bytes, encoding: str, source: str) -> bytes:
    try:
        return content.decode(encoding).encode()
    except (LookupError, TypeError):
        raise ValueError(f"encoding ({encoding!r}) must name a text encoding for {source}, such as 'cp1252'") from None


def _marked_encoding(content: bytes) -> str | None:
    """The encoding shown by a byte-order mark, or by the zero bytes of UTF-16 without one."""
    for mark, encoding in _MARKS.items():
        if content.startswith(mark):
            return encoding
    head = content[:1024]
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 4 and min(even, odd) < len(head) // 16 + 1:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _is_western(content: bytes) -> bool:
    """Whether bytes that are not UTF-8 make sense as Windows-1252, rather than another code page or a mixture."""
    if any(undefined in content for undefined in b"\x81\x8d\x8f\x90\x9d"):
        return False
    first = _NON_ASCII.search(content)
    probe = content[max(0, first.start() - 1) :][:_PROBE_BYTES] if first else b""
    runs = _NON_ASCII.findall(probe)
    partly_utf8 = any("\N{REPLACEMENT CHARACTER}" not in run.decode("utf-8", "replace") for run in runs)
    return not partly_utf8 and not _FOREIGN_WORD.search(probe) and all(len(run) <= 4 for run in runs)


def _suggestion(content: bytes, near: int) -> str:
    from charset_normalizer import from_bytes

    start = content.rfind(b"\n", 0, near) + 1
    stop = content.find(b"\n", start + _PROBE_BYTES)
    best = from_bytes(content[start : stop if stop > 0 else start + 2 * _PROBE_BYTES]).best()
    return f" (it may be {best.encoding!r})" if best else ""


def _line_at(content: bytes, offset: int) -> int:
    return content.count(b"\n", 0, offset) + 1
