"""Folders to write in."""

import os
import secrets
from pathlib import Path


def make_writable_folder(folder: str | os.PathLike[str]) -> None:
    """Make the folder if it is missing, and raise OSError unless a file can be made in it.

    On Windows `os.access` overlooks a folder's permissions, and `tempfile`, which trusts it, then tries two billion
    names. So this comes before anything that gives the folder to `tempfile`.
    """
    os.makedirs(folder, exist_ok=True)
    probe = Path(folder, f".{secrets.token_hex(8)}.probe")
    probe.touch(exist_ok=False)
    probe.unlink()
