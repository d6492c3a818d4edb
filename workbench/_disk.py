"""Writing to disk. A file replaces only an earlier one of its own kind, and does so whole or not at all."""

import codecs
import contextlib
import os
import secrets
import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

PathLike = str | os.PathLike[str]

_RETRY_SECONDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.3)
_START_BYTES = 4096


class FileKind(NamedTuple):
    """A kind of file that this package writes: its name for messages, and a test of a file's first bytes."""

    name: str
    recognizes: Callable[[bytes], bool]


def starting_with(name: str, *openings: bytes) -> FileKind:
    """The kind whose files begin in one of those ways. An editor may have put a byte order mark before that."""
    return FileKind(name, lambda start: start.removeprefix(codecs.BOM_UTF8).startswith(openings))


def checked_path(name: str, path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} ({path!r:.60}) must be a file name")
    return Path(path).expanduser()


def checked_destination(name: str, path: object) -> Path:
    """The real place to write: behind any link, and the same if the working directory changes later."""
    destination = checked_path(name, path).resolve()
    if destination.exists() and not destination.is_file():
        raise ValueError(f"{name} ({str(path)!r}) must name a file, not a folder or a device")
    if not destination.parent.is_dir():
        raise FileNotFoundError(f"{name} ({str(path)!r}) must be in a folder that exists")
    if not os.access(destination.parent, os.W_OK):
        raise PermissionError(f"{name} ({str(path)!r}) must be in a folder that can be written to")
    return destination


def check_replaceable(path: Path, kind: FileKind) -> None:
    """Raise FileExistsError if the file holds anything but what this package writes as that kind."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        if (start := file.read(_START_BYTES)) and not kind.recognizes(start):
            raise FileExistsError(
                f"{path} exists and is not {kind.name} that pruning-workbench wrote, so nothing was written; "
                "choose another name, or move or delete that file"
            )


def write_atomically(path: PathLike, content: bytes, kind: FileKind) -> None:
    write_together({path: content}, kind)


def write_together(contents: Mapping[PathLike, bytes], kind: FileKind) -> None:
    """Write files of one kind. None takes its place until all are on the disk, or if any would replace another kind."""
    destinations = [checked_destination("path", path) for path in contents]
    for destination in destinations:
        check_replaceable(destination, kind)
    partials = {path: path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.partial") for path in destinations}
    try:
        for (destination, partial), content in zip(partials.items(), contents.values(), strict=True):
            with partial.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            with contextlib.suppress(OSError):
                shutil.copymode(destination, partial)
        for destination, partial in partials.items():
            _replace(partial, destination)
    except OSError as error:
        reason = f"{error.strerror or error}; nothing was saved, and any earlier file is as it was"
        raise OSError(error.errno, reason, str(destination)) from error
    finally:
        for partial in partials.values():
            with contextlib.suppress(OSError):
                partial.unlink()
    _sync_folder(destination.parent)


def _replace(partial: Path, destination: Path) -> None:
    """Move the file into place, with retries: Windows refuses while a virus scanner or a reader has either open."""
    for seconds in _RETRY_SECONDS:
        with contextlib.suppress(PermissionError):
            partial.replace(destination)
            return
        time.sleep(seconds)
    partial.replace(destination)


def _sync_folder(folder: Path) -> None:
    """Make the new name survive a power cut. Windows and some network drives cannot."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def make_writable_folder(folder: str | os.PathLike[str]) -> None:
    """Make the folder if it is missing, and raise OSError unless a file can be made in it.

    On Windows `os.access` overlooks a folder's permissions, and `tempfile`, which trusts it, then tries two billion
    names. So this comes before anything that gives the folder to `tempfile`.
    """
    os.makedirs(folder, exist_ok=True)
    probe = Path(folder, f".{secrets.token_hex(8)}.probe")
    probe.touch(exist_ok=False)
    probe.unlink()
