"""Overrides settings of PyTorch for a while: autocast, compiled code, the default device and cuDNN's algorithms."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar, cast

import torch

from workbench._forking import Lock

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_compiled(function: _Function) -> _Function:
    """A decorator like `torch.compiler.disable`, which puts off the slow import of the compiler to the first call."""
    return cast(_Function, torch._disable_dynamo(function))  # type: ignore[attr-defined]  # noqa: SLF001


@contextmanager
def without_autocast() -> Iterator[None]:
    """Switch autocast off. An autocast block caches its copies of the weights, and so would hide every update."""
    with ExitStack() as stack:
        for kind in ("cpu", "cuda", "mps"):
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        stack.callback(torch.clear_autocast_cache)  # A forward may have a block of its own, inside the caller's.
        yield


@contextmanager
def with_cpu_as_default() -> Iterator[None]:
    """Make new tensors on the CPU, where the user has called `torch.set_default_device`."""
    with nullcontext() if torch.empty(0).is_cpu else torch.device("cpu"):
        yield


class _Switch:
    """Holds a setting of the whole process. It counts its holders, as they may release it in any order."""

    def __init__(self, switch_on: Callable[[ExitStack], None]) -> None:
        self._switch_on = switch_on
        self._lock = Lock()
        self._holders = 0
        self._undo = ExitStack()

    def acquire(self) -> None:
        with self._lock:
            self._holders += 1
            if self._holders == 1:
                self._switch_on(self._undo)

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._undo.close()


def _force_eager(undo: ExitStack) -> None:
    if hasattr(torch.compiler, "set_stance"):
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        return
    # Before PyTorch 2.6 there is no such switch. Compiled functions turn the compiler on through this one.
    frames = sys.modules["torch._dynamo.eval_frame"]
    name = "_maybe_set_eval_frame" if hasattr(frames, "_maybe_set_eval_frame") else "set_eval_frame"
    turn_on = getattr(frames, name)
    setattr(frames, name, lambda _: turn_on(None))
    undo.callback(setattr, frames, name, turn_on)


def _fix_algorithms(undo: ExitStack) -> None:
    for name, value in (("deterministic", True), ("benchmark", False)):
        undo.callback(setattr, torch.backends.cudnn, name, getattr(torch.backends.cudnn, name))
        setattr(torch.backends.cudnn, name, value)


_eager = _Switch(_force_eager)
_fixed_algorithms = _Switch(_fix_algorithms)


@never_compiled
def _call_uncompiled(method: Callable[[], None]) -> None:
    method()


@contextmanager
def eager_mode() -> Iterator[None]:
    """Bypass compiled code without discarding it. Such code calls no hook that was added after it was compiled."""
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # Otherwise nothing has been compiled.
            _call_uncompiled(_eager.acquire)
            stack.callback(_call_uncompiled, _eager.release)
        yield


@contextmanager
def deterministic_convolutions(device: torch.device) -> Iterator[None]:
    """Keep cuDNN from choosing its algorithms by a timing, and from those that add in a different order each time."""
    with ExitStack() as stack:
        if device.type == "cuda":
            _fixed_algorithms.acquire()
            stack.callback(_fixed_algorithms.release)
        yield
