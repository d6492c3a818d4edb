"""Reads named arrays from a .npz file, checking their headers before any data."""

import math
import os
import zipfile
import zlib
from collections.abc import Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from workbench._data.limits import MAX_ARRAY_BYTES, existing_file, gibibytes
from workbench._notices import quoted


def is_name_pair(value: object) -> bool:
    """Whether `value` names two arrays of the file, rather than being data or a share."""
    return isinstance(value, tuple | list) and len(value) == 2 and all(isinstance(name, str) for name in value)


def read_arrays(path: str | os.PathLike[str], names: Sequence[str]) -> tuple[NDArray[Any], ...]:
    """The arrays of those names, in that order."""
    file = existing_file(path)
    if not zipfile.is_zipfile(file):
        hint = '; open a .npy file with np.load(path, mmap_mode="r") and pass it to Dataset'
        raise ValueError(f"{file} is not a .npz file, or is cut short{hint if file.suffix == '.npy' else ''}")
    try:
        with zipfile.ZipFile(file) as archive:
            return tuple(_read_array(archive, name) for name in names)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(f"{file} is damaged: {error}") from error
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None


def _read_array(archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    present = [member.removesuffix(".npy") for member in archive.namelist() if member.endswith(".npy")]
    if not isinstance(name, str) or name not in present:
        raise ValueError(f"no array is named {name!r:.60}; choose x= and y= among [{quoted(present)}]")
    with archive.open(f"{name}.npy") as stream:
        shape, dtype = _read_header(stream)
        if dtype.hasobject:
            raise ValueError(
                f"the array {name!r} holds pickled Python objects, which are never loaded; "
                "save it as numbers or with .astype(str)"
            )
        size = math.prod(shape) * dtype.itemsize
        if size > MAX_ARRAY_BYTES:
            raise ValueError(
                f"the array {name!r} takes {gibibytes(size)}, over the limit of {gibibytes(MAX_ARRAY_BYTES)}; "
                'save it with np.save and open it with np.load(path, mmap_mode="r")'
            )
        if size > archive.getinfo(f"{name}.npy").file_size:
            raise EOFError(f"the array {name!r} is shorter than its shape {shape} needs")
        stream.seek(0)
        return np.asarray(np.lib.format.read_array(stream, allow_pickle=False))


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    if np.lib.format.read_magic(stream) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
    return shape, dtype
