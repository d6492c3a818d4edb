"""The envelope of every saved file: safetensors, with a kind, a version, a checksum and JSON in its metadata."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.numpy
from numpy.typing import DTypeLike, NDArray

from workbench._disk import FileKind, PathLike, checked_path
from workbench._files.foreign import advice_on_model, advice_on_onnx

VERSION = 3
Arrays = dict[str, NDArray[Any]]

_KEY = "pruning-workbench"
C_SUFFIXES = (".c", ".h", ".cc", ".cpp")
_OTHER_FORMATS = {
    ".onnx": "write ONNX with wb.interop.to_onnx(network, path)",
    ".tflite": "export with wb.interop.to_onnx or network.quantize(data).to_c(folder), as nothing here writes TFLite",
    **dict.fromkeys(C_SUFFIXES, "write C with network.quantize(data).to_c(folder)"),
}
_OPENING = b'{"__metadata__":{"' + _KEY.encode()
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_LOADERS = {
    "run": "load_run(path).network",
    **dict.fromkeys(("network", "quantized network"), "load_network(path)"),
}
_SIGNATURES = {
    b"PK\x03\x04": "a zip archive (as from torch.save or numpy.savez)",
    b"\x1f\x8b": "a gzip archive",
    b"\x93NUMPY": "a NumPy array",
    b"version https://git-lfs": "a Git LFS pointer (run git lfs pull)",
    **{b"\x80" + bytes([protocol]): "a pickle" for protocol in range(2, 6)},
}


def _checksum(kind: str, contents: Any, arrays: Arrays) -> str:
    listing = [[name, arrays[name].dtype.name, list(arrays[name].shape)] for name in sorted(arrays)]
    digest = hashlib.sha256(json.dumps([kind, contents, listing], sort_keys=True, separators=(",", ":")).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


def serialized(kind: str, contents: dict[str, Any], arrays: Arrays, *, version: int = VERSION) -> bytes:
    """The bytes of a file. Only the frozen digests in `keys.py` give another `version`."""
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    contents = json.loads(json.dumps(contents))  # as it will be read: tuples are lists, and keys are strings
    envelope = {"version": version, "kind": kind, "sha256": _checksum(kind, contents, arrays), "contents": contents}
    return bytes(safetensors.numpy.save(arrays, {_KEY: json.dumps(envelope, separators=(",", ":"))}))


def check_suffix(argument: str, path: PathLike) -> None:
    """Refuse a name that promises a format for deployment. ".pt" is allowed, since many name any checkpoint so."""
    suffix = checked_path(argument, path).suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise ValueError(
            f"{argument} ({str(path)!r}) must not end in {suffix}, because this writes a safetensors file; "
            f"end the name with .safetensors, or {_OTHER_FORMATS[suffix]}"
        )


def file_kind(kind: str) -> FileKind:
    """The files that hold that kind, in any version. One that is truncated counts if what is left of it fits."""
    opening = _OPENING + rb'":"{\"version\":,\"kind\":\"' + kind.encode() + rb"\""

    def recognizes(start: bytes) -> bool:
        is_length = len(start) >= _LENGTH_BYTES and int.from_bytes(start[:_LENGTH_BYTES], "little") <= _MAX_HEADER_BYTES
        without_version = re.sub(rb"\d", b"", start[_LENGTH_BYTES:])
        return is_length and opening.startswith(without_version[: len(opening)])

    return FileKind(f"a saved {kind}", recognizes)


def read(path: PathLike, kind: str) -> tuple[Any, Arrays]:
    """The JSON contents and the arrays of a whole, unaltered file of that kind."""
    return read_any(path, kind)[1:]


def read_any(path: PathLike, *kinds: str) -> tuple[str, Any, Arrays]:
    """The kind, the JSON contents and the arrays of a whole, unaltered file of one of those kinds."""
    path = checked_path("path", path)
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        header, header_end = _read_header(path, file, size)
        with blaming_file(path):
            envelope = json.loads(header.pop("__metadata__")[_KEY])
            version = envelope["version"]
            if type(version) is not int or version < 1:
                raise ValueError(f"its version is {version!r:.40}")
        if version > VERSION:
            raise ValueError(
                f"{path} was saved by a newer release of pruning-workbench, in format version {version}; "
                f"this release reads up to version {VERSION}, so upgrade it"
            )
        with blaming_file(path):
            full_size = header_end + max((int(entry["data_offsets"][1]) for entry in header.values()), default=0)
        if size < full_size:
            raise _truncated(path, size, f"the {full_size:,} that its header lists")
        file.seek(0)
        with blaming_file(path):
            if size > full_size:
                raise ValueError(f"{size - full_size:,} bytes follow the end of its last array")
            arrays = safetensors.numpy.load(file.read())
    with blaming_file(path):
        if _checksum(envelope["kind"], envelope["contents"], arrays) != envelope["sha256"]:
            raise ValueError("its content does not match its checksum")
        loader = _LOADERS[envelope["kind"]]
    if envelope["kind"] not in kinds:
        raise ValueError(f"{path} holds a {envelope['kind']}, not a {kinds[0]}; use {loader}")
    return envelope["kind"], envelope["contents"], arrays


def _read_header(path: Path, file: BinaryIO, size: int) -> tuple[dict[str, Any], int]:
    """The safetensors header, and where it ends.

    The library has one error for every bad header, but users need to know if a file is cut, damaged or not ours.
    """
    start = file.read(4096)
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    end = _LENGTH_BYTES + length
    header = None
    if end <= size and length <= _MAX_HEADER_BYTES:
        file.seek(_LENGTH_BYTES)
        with suppress(ValueError, RecursionError):
            header = json.loads(file.read(length))
    if isinstance(header, dict) and isinstance(metadata := header.get("__metadata__"), dict) and _KEY in metadata:
        return header, end
    if end > size or size == 0:
        opening = start[_LENGTH_BYTES : _LENGTH_BYTES + len(_OPENING)]
        if _OPENING.startswith(opening) and length <= _MAX_HEADER_BYTES:
            raise _truncated(path, size, "its header")
    if advice := advice_on_model(path) or advice_on_onnx(path):
        raise ValueError(f"{path} is not a pruning-workbench file: {advice}")
    if _KEY.encode() in start[:64]:
        raise ValueError(f"{path} is corrupted: its header cannot be read")
    format_name = next((name for signature, name in _SIGNATURES.items() if start.startswith(signature)), None)
    if isinstance(header, dict):
        format_name = "another program's safetensors file"
    raise ValueError(
        f"{path} is not a pruning-workbench file" + (f": it looks like {format_name}" if format_name else "")
    )


def _truncated(path: Path, size: int, wanted: str) -> ValueError:
    return ValueError(f"{path} is truncated: it has {size:,} bytes, fewer than {wanted}")


@contextmanager
def blaming_file(path: PathLike) -> Iterator[None]:
    """Report whatever is wrong with what a file holds as that file's fault."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{path} is corrupted: it has no usable {error}") from error
    except (
        ValueError,
        TypeError,
        IndexError,
        AttributeError,
        ArithmeticError,
        RecursionError,
        safetensors.SafetensorError,
    ) as error:
        raise ValueError(f"{path} is corrupted: {error}") from error


def take(arrays: Arrays, name: str, dtype: DTypeLike, shape: tuple[int, ...]) -> NDArray[Any]:
    """A private, writable copy of an array that has just that type and shape."""
    array = arrays[name]
    if array.dtype != dtype or array.shape != shape:
        raise ValueError(f"array {name!r} must be {np.dtype(dtype)} {shape}, not {array.dtype} {array.shape}")
    return array.copy()
