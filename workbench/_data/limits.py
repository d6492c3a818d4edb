"""How much the readers accept. Past these sizes, data belongs in a memory-mapped array."""

import os
from pathlib import Path

MAX_CSV_BYTES = 1 << 30
MAX_COLUMNS = 10_000
MAX_ARRAY_BYTES = 4 << 30
MAX_CATEGORIES = 100
MAX_DECLARED_CATEGORIES = 1_000


def existing_file(path: object) -> Path:
    """The path of an ordinary file: a pipe or a device has no size to check, and may never end."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a Path, not {type(path).__name__}")
    file = Path(path).expanduser()
    if not file.exists():
        raise FileNotFoundError(f"there is no file {file}")
    if not file.is_file():
        raise ValueError(f"path must be an ordinary file, but {file} is a folder, pipe or device")
    return file


def gibibytes(size: int) -> str:
    """A size for a message."""
    return f"{size / (1 << 30):,.2f} GiB"
