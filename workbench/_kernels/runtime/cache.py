"""Numba's disk cache, made to treat a damaged file as a missing one.

Numba hands whatever it finds to LLVM, which aborts the process on a zeroed sector, so each file has a checksum.
"""

import contextlib
import hashlib
import pickle
from pathlib import Path
from typing import Any

from numba.core import caching

from workbench._disk import make_writable_folder

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class _CheckedFiles(caching.IndexDataCacheFile):  # type: ignore[misc]
    def save(self, key: Any, data: Any) -> None:
        super().save(key, (key, data))

    def load(self, key: Any) -> Any:
        # A damaged index, or two processors that filled it at once, may point to the code of another key.
        saved_key, data = super().load(key) or (None, None)
        return data if saved_key == key else None

    def _load_index(self) -> Any:
        try:
            return {key: name for key, name in super()._load_index().items() if self._is_data_name(name)}
        except Exception:  # Unpickling damaged bytes can raise anything.
            return {}

    def _is_data_name(self, name: str) -> bool:
        return bool(name == self._data_name(int(name.split(".")[-2])))

    def _save_data(self, name: str, data: Any) -> None:
        content = self._dump(data)
        with self._open_for_write(self._data_path(name)) as file:
            file.write(content + hashlib.sha256(content).digest())

    def _load_data(self, name: str) -> Any:
        stored = Path(self._data_path(name)).read_bytes()
        content = stored[:-_CHECKSUM_BYTES]
        checksum = stored[-_CHECKSUM_BYTES:]
        return pickle.loads(content) if hashlib.sha256(content).digest() == checksum else None


class _TriesOnce:
    def ensure_cache_path(self: Any) -> None:
        make_writable_folder(self.get_cache_path())
        super().ensure_cache_path()  # type: ignore[misc]


class _CacheLocations(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = tuple(
        type(locator.__name__, (_TriesOnce, locator), {})
        for locator in caching.CompileResultCacheImpl._locator_classes  # noqa: SLF001
    )


class KernelCache(caching.FunctionCache):  # type: ignore[misc]
    """The disk cache of one kernel. Creating it raises RuntimeError where no cache folder can be written."""

    _impl_class = _CacheLocations

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file = _CheckedFiles(
            self.cache_path, self._impl.filename_base, self._impl.locator.get_source_stamp()
        )

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Unlike Numba's, this does not first import the whole compiler, which finished code does not need."""
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):  # The disk may be full.
            super().save_overload(signature, compiled)
