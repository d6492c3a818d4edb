"""Switches off autocast and compiled code for a while, where a user has switched them on."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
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


class _EagerSwitch:
    """Forces eager mode for the whole process. It counts its holders, as they may release it in any order."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._holders = 0
        self._undo = ExitStack()

    @never_compiled
    def acquire(self) -> None:
        with self._lock:
            self._holders += 1
            if self._holders > 1:
                return
            if hasattr(torch.compiler, "set_stance"):
                self._undo.enter_context(torch.compiler.set_stance("force_eager"))
                return
            # Before PyTorch 2.6 there is no such switch. Compiled functions turn the compiler on through this one.
            frames = sys.modules["torch._dynamo.eval_frame"]
            name = "_maybe_set_eval_frame" if hasattr(frames, "_maybe_set_eval_frame") else "set_eval_frame"
            turn_on = getattr(frames, name)
            setattr(frames, name, lambda _: turn_on(None))
            self._undo.callback(setattr, frames, name, turn_on)

    @never_compiled
    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._undo.close()


_eager = _EagerSwitch()


@contextmanager
def eager_mode() -> Iterator[None]:
    """Bypass compiled code without discarding it. Such code calls no hook that was added after it was compiled."""
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # Otherwise nothing has been compiled.
            _eager.acquire()
            stack.callback(_eager.release)
        yield
