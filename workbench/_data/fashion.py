"""The four files of the full Fashion-MNIST: found on disk or downloaded, and verified either way."""

import gzip
import hashlib
import math
import os
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._disk import make_writable_folder

DEBIAN_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
BASE_URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"


class IdxFile(NamedTuple):
    """One of the set's files. `sha256` is of the decompressed bytes, since Debian recompresses the files."""

    name: str
    shape: tuple[int, ...]
    sha256: str


FILES = (
    IdxFile(
        "train-images-idx3-ubyte",
        (60_000, 28, 28),
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    ),
    IdxFile("train-labels-idx1-ubyte", (60_000,), "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9"),
    IdxFile(
        "t10k-images-idx3-ubyte",
        (10_000, 28, 28),
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    ),
    IdxFile("t10k-labels-idx1-ubyte", (10_000,), "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34"),
)


def read_full_set(directory: str | os.PathLike[str] | None) -> list[NDArray[np.uint8]]:
    """The arrays of `FILES`. What is missing is downloaded to `directory`, or else to the user's cache."""
    if directory is not None:
        folder = Path(directory).expanduser()
    elif all(_on_disk(file, DEBIAN_DIRECTORY) for file in FILES):
        folder = DEBIAN_DIRECTORY
    else:
        import pooch

        folder = Path(pooch.os_cache("pruning-workbench")) / "fashion-mnist"
    return [_load(file, folder) for file in FILES]


def _on_disk(file: IdxFile, folder: Path) -> Path | None:
    return next((path for path in (folder / f"{file.name}.gz", folder / file.name) if path.is_file()), None)


def _load(file: IdxFile, folder: Path) -> NDArray[np.uint8]:
    path = _on_disk(file, folder) or _download(file, folder)
    array = _verified(file, path)
    if array is None:
        raise ValueError(
            f"{path} is damaged or is not Fashion-MNIST's {file.name} (MNIST's files have the same names); "
            "delete it or pass another directory"
        )
    return array


def _verified(file: IdxFile, path: Path) -> NDArray[np.uint8] | None:
    """The file's array, or None if its content does not have the expected digest."""
    header = 4 + 4 * len(file.shape)
    with path.open("rb") as stream:
        compressed = stream.read(2) == b"\x1f\x8b"
    try:
        with gzip.open(path) if compressed else path.open("rb") as stream:
            content = stream.read(header + math.prod(file.shape) + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        return None
    if hashlib.sha256(content).hexdigest() != file.sha256:
        return None
    return np.frombuffer(content, np.uint8, offset=header).reshape(file.shape)


def _download(file: IdxFile, folder: Path) -> Path:
    import pooch

    url = f"{BASE_URL}{file.name}.gz"

    # pooch moves the temporary file into place only if this returns, so a bad download leaves nothing behind.
    def fetch_and_verify(source: str, temporary: str, owner: Any) -> None:
        pooch.HTTPDownloader(timeout=30)(source, temporary, owner)
        if _verified(file, Path(temporary)) is None:
            raise OSError("the content does not have the expected SHA-256 digest")

    try:
        make_writable_folder(folder)
        # A Pooch, unlike pooch.retrieve, does not tell the user that a file with no digest of its own is unchecked.
        cache = pooch.Pooch(folder, BASE_URL, registry={f"{file.name}.gz": None})
        return Path(cache.fetch(f"{file.name}.gz", downloader=fetch_and_verify))
    except OSError as error:
        raise OSError(
            f"could not download {url} to {folder}: {error}. Put the four Fashion-MNIST files in a folder and pass "
            "it as directory=, or install Debian's dataset-fashion-mnist"
        ) from error
