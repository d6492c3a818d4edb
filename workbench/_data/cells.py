"""What the text of one cell means: a missing value, a number in some notation, or a category."""

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

# "None" and "-" are missing only among numbers: among words they are as often a category.
MISSING_TEXT = frozenset({"", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"})
MISSING_NUMBER = MISSING_TEXT | {"na", "NAN", "None", "none", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "."}
BOOLEANS = {"true": 1.0, "false": 0.0}

_BLANK_GROUPING = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_TO_ASCII = _FULL_WIDTH | {ord("\N{MINUS SIGN}"): ord("-")}
_INVISIBLE = dict.fromkeys(map(ord, "\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}\N{SOFT HYPHEN}"))
_UNIT = re.compile(r"^([-+]?)([$€£¥₹])\s*|\s*([$€£¥₹%])$")
_DIGITS = {
    ".": rf"\d+|[1-9]\d{{0,2}}(?:[,{_BLANK_GROUPING}]\d{{3}})+|[1-9]\d?(?:,\d\d)+,\d{{3}}",
    ",": rf"\d+|[1-9]\d{{0,2}}(?:[.{_BLANK_GROUPING}]\d{{3}})+",
}
_NOTATION = {
    mark: re.compile(rf"[-+]?(?:(?:(?:{digits})(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?|inf(?:inity)?)", re.I)
    for mark, digits in _DIGITS.items()
}
_PLAIN = {mark: re.compile(rf"-?\d+(?:[{mark}]\d+)?") for mark in ".,"}
_TO_PYTHON = {".": str.maketrans("", "", "," + _BLANK_GROUPING), ",": str.maketrans(",", ".", "." + _BLANK_GROUPING)}


class Number(NamedTuple):
    """A parsed number and its unit, which is a currency sign, "%" or empty."""

    value: float
    unit: str


def text_of(value: object) -> str:
    """A cell as a category, so that 3, 3.0 and " 3" are one, however a reader typed them."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    text = str(value)
    return (text if text.isascii() else unicodedata.normalize("NFC", text).translate(_INVISIBLE)).strip()


def spelling_key(text: str) -> str:
    """The key that a category shares with its typos: it ignores case, width, spacing and final punctuation."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".,;:")


def parse_number(text: str, decimal: str) -> Number | None:
    """The number written with that decimal mark, or None if the text is not one.

    >>> parse_number("1.234,5 €", ","), parse_number("12.5%", ".").value, parse_number("1,5", ".")
    (Number(value=1234.5, unit='€'), 0.125, None)
    """
    if _PLAIN[decimal].fullmatch(text):
        return Number(float(text.replace(",", ".")), "")
    text = text if text.isascii() else text.translate(_TO_ASCII)
    unit = ""
    if text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1]}"
    elif text.endswith("-") and decimal in text:  # as accounting systems write it; a bare "3-" may be a grade
        text = f"-{text[:-1]}"
    if found := _UNIT.search(text):
        text = text[: found.start()] + (found[1] or "") + text[found.end() :]
        unit = found[2] or found[3]
    if not _NOTATION[decimal].fullmatch(text):
        return None
    value = float(text.translate(_TO_PYTHON[decimal]))
    return Number(value / 100 if unit == "%" else value, unit)


def is_number(text: str) -> bool:
    """Whether the text is a number with either decimal mark."""
    return any(parse_number(text, mark) for mark in ".,")


def mostly_numbers(texts: Iterable[str]) -> bool:
    """Whether at least half of the cells that are not missing are numbers."""
    votes = [is_number(text) for text in texts if text not in MISSING_NUMBER]
    return bool(votes) and 2 * sum(votes) >= len(votes)


def decimal_shown_by(text: str) -> str | None:
    """The only decimal mark under which the text is a number; "?" if it is two different numbers, as 1.234 is."""
    if "." not in text and "," not in text:
        return None
    with_point = parse_number(text, ".")
    with_comma = parse_number(text, ",")
    if with_point and with_comma:
        return "?"
    return "." if with_point else "," if with_comma else None


def missing_among(texts: Iterable[str]) -> frozenset[str]:
    """The texts that mean a missing value in a column of words. Among codes such as EU and US, NA is a code."""
    others = set(texts) - MISSING_TEXT
    codes = all(text.isupper() for text in others) and any(len(text) == 2 for text in others - {"NO", "OK"})
    return MISSING_TEXT - {"NA"} if codes else MISSING_TEXT
