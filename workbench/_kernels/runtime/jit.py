"""The decorators behind all compiled code."""

import ctypes
import hashlib
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar, cast, get_args, get_type_hints

import numba.extending
from numba import types
from numba.core import event
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock

from workbench._forking import around_fork
from workbench._kernels.runtime.cache import KernelCache

Arguments = TypeVar("Arguments")
_Item = TypeVar("_Item", covariant=True)
_Function = TypeVar("_Function", bound=Callable[..., Any])

_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)
_on_compile: ContextVar[Callable[[], object] | None] = ContextVar("on_compile", default=None)

# A fork waits for the compiler, which a child could not take over halfway.
around_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


class Pointer(Protocol[_Item]):
    def __getitem__(self, index: int, /) -> _Item: ...


@cache
def _sources_digest() -> str:
    """A hash of Numba's version and of every source file of `_kernels`, in all its subfolders."""
    # Two versions of Numba on one checkout would otherwise keep overwriting each other's files.
    digest = hashlib.sha256(numba.__version__.encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


@contextmanager
def on_compile(callback: Callable[[], object]) -> Iterator[None]:
    """Call back, in this thread, before each kernel that is compiled and not merely loaded from the cache."""
    token = _on_compile.set(callback)
    try:
        yield
    finally:
        _on_compile.reset(token)


class _FirstPass(event.Listener):  # type: ignore[misc]
    """Calls back at the first compiler pass, which Numba runs only when its cache misses."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._callback = _on_compile.get()

    def on_start(self, event: object) -> None:
        if self._callback is not None and threading.get_ident() == self._thread:
            callback = self._callback
            self._callback = None
            callback()

    def on_end(self, event: object) -> None:
        pass


class Kernel(Generic[Arguments]):
    """A decorator for `f(arguments: Pointer[SomeNamedTuple], task, tasks, step)`, which compiles it on first use.

    Every field of the tuple is an int64: a size or an address. The call does part `task` of `tasks`.
    """

    def __init__(self, function: Callable[[Pointer[Arguments], int, int, int], None]) -> None:
        self._function = function
        self._compiled: Any = None

    @property
    def address(self) -> int:
        if self._compiled is None:
            with global_compiler_lock:
                if self._compiled is None:
                    self._compiled = self._compile()
        return int(self._compiled.address)

    @property
    def from_python(self) -> Callable[[int, int, int, int], None]:
        """The kernel as a function of its arguments' address and three integers. It releases the GIL."""
        return _SIGNATURE(self.address)

    def _compile(self) -> Any:
        function = self._function
        (record,) = get_args(get_type_hints(function)["arguments"])
        fields = types.NamedUniTuple(types.int64, len(record._fields), record)
        signature = (types.CPointer(fields), types.int64, types.int64, types.int64), types.void
        # Numba names cache files after the function and sees no change in a callee's file, so the name has a hash.
        function.__qualname__ = f"{function.__name__}_{_sources_digest()}"
        compiled: Any = CFunc(function, signature, locals={}, options={"error_model": "numpy", "_nrt": False})
        with suppress(RuntimeError):  # No cache folder can be written.
            compiled._cache = KernelCache(function)  # noqa: SLF001
        with event.install_listener("numba:run_pass", _FirstPass()):
            compiled.compile()
        return compiled


_INLINING = {
    "forceinline": True,
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,
}


def inlined(function: _Function) -> _Function:
    """Decorate a function to be inlined in kernels. Vectors pass in registers, and constant arguments fold away."""
    return cast(_Function, numba.extending.register_jitable(**_INLINING)(function))


def inlined_by_size(function: _Function) -> _Function:
    """Like `inlined`, for a function that is given its vectors' size. It is compiled for each set of constants."""
    return cast(_Function, numba.njit(**_INLINING)(function))
