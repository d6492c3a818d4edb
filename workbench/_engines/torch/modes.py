"""Sets aside, for a while, the ways of running PyTorch that a user has switched on: autocast and compiled code."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar, cast

import torch

from workbench._forking import Lock

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_compiled(function: _Function) -> _Function:
    """`torch.compiler.disable`, which leaves the slow import of the compiler to the function's first call."""
    return cast(_Function, torch._disable_dynamo(function))  # type: ignore[attr-defined]  # noqa: SLF001


@contextmanager
def without_autocast() -> Iterator[None]:
    """An autocast block keeps its copies of the weights until it ends, and so would hide every update."""
    with ExitStack() as stack:
        for kind in ("cpu", "cuda", "mps"):
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        stack.callback(torch.clear_autocast_cache)  # A forward may have a block of its own, inside the caller's.
        yield


class _EagerSwitch:
    """The switch belongs to the process, and those who hold it need not let go in the order in which they came."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._holders = 0
        self._undo = ExitStack()

    @never_compiled
    def hold(self) -> None:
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
def eagerly() -> Iterator[None]:
    """Compiled code calls no hook that was added after it was compiled. Within this it is bypassed, and kept."""
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # Otherwise nothing has been compiled.
            _eager.hold()
            stack.callback(_eager.release)
        yield
