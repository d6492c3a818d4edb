"""Reads a small JSON document as people save it."""

import json
import os
from pathlib import Path
from typing import Any

MAX_BYTES = 16 * 2**20


def read_json(path: str | os.PathLike[str]) -> Any:
    with Path(path).expanduser().open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES // 2**20} MiB, the limit for a config")
    # Everything that we read from a config is ASCII, so a stray byte in some title need not stop us.
    return parse_json(content.decode(json.detect_encoding(content), errors="replace"), str(path))


def parse_json(text: str, source: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_contradictions)
    except json.JSONDecodeError as error:
        found = repr(text[error.pos : error.pos + 20]) if error.pos < len(text) else "the end of the text"
        raise ValueError(f"{source} is not valid JSON: {error.msg} on line {error.lineno}, at {found}") from None
    except RecursionError:
        raise ValueError(f"{source} is nested too deeply to be a config") from None
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def _without_contradictions(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if entries.setdefault(key, value) is not value and entries[key] != value:
            raise ValueError(f"{key!r} is given twice, as {entries[key]!r:.40} and {value!r:.40}")
    return entries
